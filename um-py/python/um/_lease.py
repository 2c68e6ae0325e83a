"""Leases, and their export to other libraries."""

import sys
from typing import Any

from . import _core, _streams
from ._errors import InvalidInputError
from ._layout import Layout

_NO_WAIT = -1


def dlpack_device(backend: str, ordinal: int) -> tuple[int, int]:
    """DLPack's name for a device: kDLCPU for the simulator's, else kDLCUDA, even if managed."""
    return (1, 0) if backend == "sim" else (2, ordinal)


class Lease:
    """A stream's right to use an array on its device.

    Pass it to `from_dlpack`, queue the work, and leave the `with` block: there is no need to wait.
    A tensor made by DLPack keeps the lease open until it is deleted.
    """

    def __init__(
        self, lease: _core.Lease, layout: Layout, mode: str, device: tuple[int, int], stream: int
    ) -> None:
        self._lease = lease
        self._layout = layout
        self._mode = mode
        self._device = device
        self._stream = stream

    @property
    def shape(self) -> tuple[int, ...]:
        """The array's shape."""
        return self._layout.shape

    @property
    def ptr(self) -> int:
        """The first item's address on the device, for work on the lease's stream."""
        return self._lease.address + self._layout.prefix

    def release(self) -> None:
        """Ends the lease, as leaving its `with` block does."""
        self._lease.release()

    def __enter__(self) -> "Lease":
        _ = self.ptr
        return self

    def __exit__(self, *_: object) -> None:
        self.release()

    def __dlpack_device__(self) -> tuple[int, int]:
        return self._device

    def __dlpack__(
        self,
        *,
        stream: int | None = None,
        max_version: tuple[int, int] | None = None,
        dl_device: tuple[int, int] | None = None,
        copy: bool | None = None,
    ) -> Any:
        if copy or (dl_device is not None and tuple(dl_device) != self._device):
            raise BufferError("a lease is exported where it is, with no copy")
        if not self._on_gpu():
            if stream not in (None, _NO_WAIT):
                raise InvalidInputError("a lease on sim is CPU memory, so its stream must be None")
        elif stream == _NO_WAIT:
            self._lease.outlast_device()
        else:
            self._share(_streams.handle_of(stream))
        versioned = max_version is not None and max_version[0] >= 1
        return self._lease.dlpack(self._layout.dlpack(self._device), versioned, True)

    @property
    def __cuda_array_interface__(self) -> dict[str, Any]:
        """Unlike DLPack it has no deleter: what is made from it is valid until the lease ends."""
        if not self._on_gpu():
            raise AttributeError("a lease on sim is CPU memory; export it with from_dlpack")
        interface = self._layout.interface(self._lease.address, self._mode == "read")
        if self._layout.bfloat16:
            interface["typestr"] = "<V2"
        if self._layout.nbytes == 0:
            interface["data"] = (0, interface["data"][1])
        # The consumer does not name its stream, and PyTorch ignores ours.
        for handle in _streams.current(self._device[1]):
            self._share(handle)
        return interface | {"stream": self._stream}

    def _on_gpu(self) -> bool:
        return self._device[0] != 1

    def _share(self, handle: int) -> None:
        if "torch" in sys.modules:
            _streams.follow_record_stream()
            self._lease.note_export(self.ptr)
        if handle == self._stream:
            return
        owner = _streams.current(self._device[1]).get(handle)
        self._lease.keep(owner)
        self._lease.join(handle, owner is not None or handle <= _streams.PER_THREAD)

    def __repr__(self) -> str:
        return f"um.Lease({self._mode!r}, shape={self.shape})"
