"""Streams as frameworks name them. A handle is used only while its owner is kept alive."""

import functools
import sys
from typing import Any

from . import _core
from ._numbers import count

LEGACY = 1
PER_THREAD = 2


def handle_of(stream: Any) -> int:
    """The `CUstream` of a PyTorch, CuPy or cuda-python stream, or of a number. None is LEGACY."""
    if stream is None:
        return LEGACY
    if hasattr(stream, "__cuda_stream__"):
        stream = stream.__cuda_stream__()[1]
    number = getattr(stream, "cuda_stream", getattr(stream, "ptr", stream))
    return count(number, "a stream that is not PyTorch's or CuPy's") or LEGACY


def current(ordinal: int) -> dict[int, object]:
    """The current streams of the frameworks in use on a device, by handle."""
    streams = []
    if (torch := sys.modules.get("torch")) and torch.cuda.is_initialized():
        streams.append(torch.cuda.current_stream(ordinal))
    if cupy := sys.modules.get("cupy"):
        streams.append(cupy.cuda.get_current_stream(ordinal))
    return {handle_of(stream): stream for stream in streams}


@functools.cache
def follow_record_stream() -> object:
    """Makes `Tensor.record_stream` reach leases. PyTorch skips memory that it did not allocate."""
    torch = sys.modules["torch"]
    key = torch._C.DispatchKey.BackendSelect

    def record_stream(keys: Any, tensor: Any, stream: Any) -> None:
        torch.ops.aten.record_stream.default.redispatch(keys.remove(key), tensor, stream)
        if (
            tensor.is_cuda
            and type(tensor) in (torch.Tensor, torch.nn.Parameter)
            and tensor.layout == torch.strided
        ):
            named = {
                name: getattr(stream, name) for name in ("stream_id", "device_index", "device_type")
            }
            handle = handle_of(torch.cuda.Stream(**named))
            _core.record_stream(tensor.untyped_storage().data_ptr(), handle)

    # Every call passes this key, and PyTorch has no kernel of its own there.
    library = torch.library.Library("aten", "IMPL")
    library.impl("record_stream", record_stream, key.name, with_keyset=True)
    return library
