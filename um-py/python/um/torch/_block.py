"""Blocks: the managed bytes behind one weight, or behind several that overlap."""

import mmap
import weakref
from dataclasses import dataclass
from pathlib import Path

import torch

from .. import _core
from .._errors import UnsupportedError
from .._layout import Layout
from .._lease import dlpack_device
from .._manager import Manager
from .._view import host_array


@dataclass(frozen=True)
class Geometry:
    """Where a tensor's items lie in some bytes. `offset` and `strides` count items."""

    dtype: torch.dtype
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int

    @staticmethod
    def of(tensor: torch.Tensor, shift: int = 0) -> "Geometry":
        """A tensor's place in its storage, moved by `shift` bytes."""
        offset = tensor.storage_offset() + shift // tensor.dtype.itemsize
        return Geometry(tensor.dtype, tuple(tensor.shape), tensor.stride(), offset)

    def extent(self) -> tuple[int, int]:
        """The first byte, and the one after the last."""
        if 0 in self.shape:
            return 0, 0
        last = sum((n - 1) * stride for n, stride in zip(self.shape, self.strides, strict=True))
        return self.offset * self.dtype.itemsize, (self.offset + last + 1) * self.dtype.itemsize

    def over(self, storage: torch.UntypedStorage, start: int = 0) -> torch.Tensor:
        """The tensor, given a storage that holds the bytes from `start` on."""
        offset = self.offset - start // self.dtype.itemsize
        empty = torch.empty(0, dtype=self.dtype, device=storage.device)
        return empty.set_(storage, offset, self.shape, self.strides)


class Site:
    """One device of a manager, as PyTorch sees it. The simulator's devices are the CPU."""

    def __init__(self, manager: Manager, ordinal: int | None) -> None:
        self.manager = manager
        self.index = manager._index(ordinal)
        self._ordinal = manager.devices[self.index]
        self._on_gpu = manager.backend != "sim"
        self.device = torch.device("cuda", self._ordinal) if self._on_gpu else torch.device("cpu")
        if self._on_gpu:
            torch.cuda.init()

    def lease(self, part: _core.Buffer, mode: str) -> _core.Lease:
        """Leases for the current stream. PyTorch never destroys the streams that it makes."""
        if not self._on_gpu:
            return part.lease(mode, self.index, 0, True)
        if torch._C._cuda_isCurrentStreamCapturing():
            raise UnsupportedError(
                "a CUDA graph cannot capture a paged weight, since its replays would take no lease"
            )
        return part.lease(mode, self.index, torch._C._cuda_getCurrentRawStream(self._ordinal), True)

    def storage(self, lease: _core.Lease, nbytes: int, *, holds: bool) -> torch.UntypedStorage:
        """The leased bytes. Unless it `holds` the lease, it is usable only under some lease."""
        layout = Layout.of(nbytes, "uint8").dlpack(
            dlpack_device(self.manager.backend, self._ordinal)
        )
        return torch.from_dlpack(lease.dlpack(layout, False, holds)).untyped_storage()


class Block:
    """Managed bytes. While the storage that `hold` gave lives, they stay on the device."""

    def __init__(
        self, site: Site, buffer: _core.Buffer, small: bool, file: tuple[Path, int] | None = None
    ) -> None:
        self.site = site
        self.buffer = buffer
        self.small = small
        self.file = file
        # Views are worked out on this, with no lease.
        self.twin = torch.UntypedStorage(buffer.nbytes, device="meta")
        self.last_copy: weakref.ref[torch.UntypedStorage] | None = None
        self._held: weakref.ref[torch.UntypedStorage] | None = None
        self._opened_as = _stamp(file[0]) if file else None

    def held(self) -> torch.UntypedStorage | None:
        return self._held() if self._held else None

    def hold(self) -> torch.UntypedStorage:
        """Brings the bytes to the device, for plain tensors that any stream may use.

        The caller synchronizes the manager before other streams use them.
        """
        index = self.site.index
        # The advice gets every page a frame, and the lease then keeps them.
        self.buffer.advise("pin", index, True)
        try:
            lease = self.site.lease(self.buffer, "read" if self.file else "write")
        finally:
            self.buffer.advise("pin", index, False)
        lease.outlast_device()
        storage = self.site.storage(lease, self.buffer.nbytes, holds=True)
        self._held = weakref.ref(storage)
        return storage

    def fill(self, source: torch.Tensor) -> None:
        """Sets the bytes to those of a uint8 tensor."""
        if (storage := self.held()) is not None:
            as_bytes(storage).copy_(source)
        elif source.is_cuda:
            lease = self.site.lease(self.buffer, "overwrite")
            try:
                as_bytes(self.site.storage(lease, self.buffer.nbytes, holds=False)).copy_(source)
            finally:
                lease.release()
        else:
            torch.from_numpy(host_array(self.buffer, self._layout(), "overwrite")).copy_(source)

    def copy(self) -> torch.UntypedStorage:
        """The bytes on the CPU, apart from the manager. A file's cost no memory until written."""
        if (storage := self.held()) is not None:
            return as_bytes(storage).to("cpu", copy=True).untyped_storage()
        # If the path now names another file, only the buffer still has the right one open.
        if self.file and _stamp(self.file[0]) == self._opened_as:
            return map_privately(*self.file, self.buffer.nbytes).untyped_storage()
        return self._read().untyped_storage()

    def differs_from_file(self) -> bool:
        """Whether held bytes have been written, which paging them from a file would undo."""
        if not self.file or (storage := self.held()) is None:
            return False
        return not torch.equal(as_bytes(storage).cpu(), self._read())

    def _read(self) -> torch.Tensor:
        copy = torch.empty(self.buffer.nbytes, dtype=torch.uint8, device="cpu")
        copy.numpy()[:] = host_array(self.buffer, self._layout(), "read")
        return copy

    def _layout(self) -> Layout:
        return Layout.of(self.buffer.nbytes, "uint8")


def _stamp(path: Path) -> tuple[int, ...] | None:
    try:
        status = path.stat()
    except OSError:
        return None
    return status.st_ino, status.st_size, status.st_mtime_ns


def as_bytes(storage: torch.UntypedStorage) -> torch.Tensor:
    return Geometry(torch.uint8, (storage.nbytes(),), (1,), 0).over(storage)


def map_privately(path: Path, offset: int, nbytes: int) -> torch.Tensor:
    """Some of a file's bytes, as a tensor whose writes stay in memory."""
    skip = offset % mmap.ALLOCATIONGRANULARITY
    with path.open("rb") as file:
        mapping = mmap.mmap(
            file.fileno(), skip + nbytes, access=mmap.ACCESS_COPY, offset=offset - skip
        )
    items = torch.frombuffer(mapping, dtype=torch.uint8, offset=skip)
    # CPU kernels need items at their natural alignment, which a file does not promise.
    return items if offset % 8 == 0 else items.clone()
