"""Blocks: the managed bytes behind one weight, or behind several that overlap."""

import tempfile
import weakref
from collections.abc import Iterator
from dataclasses import dataclass

import torch

from .. import _core
from .._layout import Layout
from .._lease import dlpack_device
from .._view import host_array
from ._site import HostSite, Site

# A copy goes to a temporary file if it would leave less of the host's memory than this.
_SPARE_HOST_BYTES = 2 << 30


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


class Block:
    """Managed bytes. While the storage that `hold` gave lives, they stay on the device."""

    def __init__(
        self, site: Site, whole: _core.Buffer, start: int, nbytes: int, *, small: bool = False
    ) -> None:
        """`whole` starts on a page."""
        self.site = site
        # Where operations on its paged tensors run.
        self.place: Site | HostSite = site
        self.whole, self.start = whole, start
        self.buffer = whole.part(start, start + nbytes)
        self.small = small
        # The size of one expert, if it is a stack of them.
        self.expert_bytes = 0
        # Views are worked out on this, with no lease.
        self.twin = torch.UntypedStorage(nbytes, device="meta")
        self.last_copy: weakref.ref[torch.UntypedStorage] | None = None
        self._held: weakref.ref[torch.UntypedStorage] | None = None

    def pages(self) -> list[tuple[_core.Buffer, int]]:
        page = self.site.manager.page_size
        last = (self.start + self.buffer.nbytes - 1) // page
        return [(self.whole, number) for number in range(self.start // page, last + 1)]

    def held(self) -> torch.UntypedStorage | None:
        return self._held() if self._held else None

    def hold(self) -> torch.UntypedStorage:
        """Brings the bytes to the device, for plain tensors that any stream may use.

        The caller synchronizes the manager before other streams use them.
        """
        site = self.site
        # The advice gets every page a frame, and the lease then keeps them.
        self.buffer.advise("pin", site.index, True)
        try:
            lease = site.lease(self.buffer, "read" if self.buffer.read_only else "write")
        finally:
            self.buffer.advise("pin", site.index, False)
        lease.outlast_device()
        layout = _bytes_of(self.buffer).dlpack(dlpack_device(site.manager.backend, site.ordinal))
        storage = torch.from_dlpack(lease.dlpack(layout, False, True)).untyped_storage()
        self._held = weakref.ref(storage)
        return storage

    def fill(self, source: torch.Tensor, *, on_device: bool = False) -> None:
        """Sets the bytes to those of a uint8 tensor. They stay on its side, unless `on_device`."""
        if (storage := self.held()) is not None:
            as_bytes(storage).copy_(source)
            return
        place = self.site if on_device or source.is_cuda else HostSite()
        for span, part in self._pieces():
            access = place.lease(part, "overwrite")
            try:
                as_bytes(storage_at(access.address, part.nbytes, place.device)).copy_(source[span])
            finally:
                access.release()

    def copy(self) -> torch.UntypedStorage:
        """The bytes on the CPU, apart from the manager and from any file that they came from."""
        nbytes = self.buffer.nbytes
        if nbytes + _SPARE_HOST_BYTES <= _core.host_room() or self.small:
            copy = torch.empty(nbytes, dtype=torch.uint8, device="cpu")
            for span, piece in self._read():
                copy[span] = piece
            return copy.untyped_storage()
        with tempfile.NamedTemporaryFile() as file:
            for _, piece in self._read():
                file.write(piece.cpu().numpy())
            file.flush()
            return torch.UntypedStorage.from_file(file.name, False, nbytes)

    def differs_from_file(self) -> bool:
        """Whether held bytes have been written, which paging them from a file would undo."""
        if not self.buffer.read_only or (storage := self.held()) is None:
            return False
        held = as_bytes(storage)
        return any(not held[span].cpu().equal(_copy_of(part)) for span, part in self._pieces())

    def _read(self) -> Iterator[tuple[slice, torch.Tensor]]:
        storage = self.held()
        for span, part in self._pieces():
            yield span, _copy_of(part) if storage is None else as_bytes(storage)[span]

    def _pieces(self) -> Iterator[tuple[slice, _core.Buffer]]:
        """Parts of a page's size, since the host limit may not hold the whole."""
        step, nbytes = self.site.manager.page_size, self.buffer.nbytes
        for start in range(0, nbytes, step):
            yield slice(start, start + step), self.buffer.part(start, min(start + step, nbytes))


def _bytes_of(buffer: _core.Buffer) -> Layout:
    return Layout.of(buffer.nbytes, "uint8")


def _copy_of(part: _core.Buffer) -> torch.Tensor:
    return torch.from_numpy(host_array(part, _bytes_of(part), "read").copy())


def storage_at(address: int, nbytes: int, device: torch.device) -> torch.UntypedStorage:
    """A storage that owns nothing, and is usable only under a lease or view of its bytes."""
    return torch._C._construct_storage_from_data_pointer(address, device, nbytes)


def as_bytes(storage: torch.UntypedStorage) -> torch.Tensor:
    return Geometry(torch.uint8, (storage.nbytes(),), (1,), 0).over(storage)


def same_bits(one: torch.Tensor, other: torch.Tensor) -> bool:
    """Unlike `torch.equal`, it tells the two zeros apart, and takes a NaN to equal itself."""
    bits = (each.contiguous().view(-1).view(torch.uint8) for each in (one, other))
    return (one.dtype, one.shape) == (other.dtype, other.shape) and torch.equal(*bits)
