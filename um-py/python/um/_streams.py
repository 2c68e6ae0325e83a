"""Streams as frameworks name them. A handle is used only while its owner is kept alive."""

import sys
from typing import Any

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
