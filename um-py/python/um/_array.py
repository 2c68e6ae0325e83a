"""Managed arrays."""

import operator
from collections.abc import Iterator
from dataclasses import replace
from typing import TYPE_CHECKING, Any, Literal, SupportsIndex

import numpy as np
from numpy.typing import ArrayLike, DTypeLike, NDArray

from . import _core, _streams
from ._errors import InvalidInputError
from ._layout import Layout
from ._lease import Lease, dlpack_device
from ._numbers import count
from ._stats import Stats
from ._view import View, host_array

if TYPE_CHECKING:
    from ._manager import Manager

Mode = Literal["read", "write", "overwrite"]
Advice = Literal["read_mostly", "preferred_location", "accessed_by", "pin"]
Location = int | Literal["host"]


class Array:
    """An array that may be larger than the device's budget. A `Manager` makes it.

    The host uses it through views, and kernels through leases. `array[i:j]` is some of its rows,
    with no copy. A `device` is a CUDA ordinal, and is the manager's first if left out.
    """

    def __init__(self, manager: "Manager", buffer: _core.Buffer, layout: Layout) -> None:
        self._manager = manager
        self._buffer = buffer
        self._layout = layout

    @property
    def manager(self) -> "Manager":
        """The manager whose budget it shares."""
        return self._manager

    @property
    def shape(self) -> tuple[int, ...]:
        """The length of each axis."""
        return self._layout.shape

    @property
    def dtype(self) -> np.dtype[Any]:
        """The type of its items on the host. A bfloat16 array shows its bits, as uint16."""
        return self._layout.dtype

    @property
    def nbytes(self) -> int:
        """The size that it takes on a device."""
        return self._buffer.nbytes

    @property
    def read_only(self) -> bool:
        """Whether it is backed by a file."""
        return self._buffer.read_only

    def __len__(self) -> int:
        if not self.shape:
            raise TypeError("an array with no axes has no length")
        return self.shape[0]

    def __getitem__(self, rows: slice | SupportsIndex) -> "Array":
        layout, rest = self._layout, self.shape[1:]
        if isinstance(rows, slice):
            start, stop, step = rows.indices(len(self))
            if step != 1:
                raise InvalidInputError(f"rows must be adjacent, so the step cannot be {step}")
            stop = max(start, stop)
            first, layout = start * layout.row_bytes, replace(layout, shape=(stop - start, *rest))
        elif isinstance(rows, SupportsIndex) and not isinstance(rows, bool):
            if not -len(self) <= (row := operator.index(rows)) < len(self):
                raise IndexError(f"there is no row {row} among {len(self)}")
            first = row % len(self) * layout.row_bytes + layout.prefix
            layout = replace(layout, shape=rest, prefix=0)
        else:
            raise TypeError(f"index an array by a row or a slice, not {rows!r}; a view takes more")
        return Array(self._manager, self._buffer.part(first, first + layout.nbytes), layout)

    def __setitem__(self, rows: slice | SupportsIndex, values: ArrayLike) -> None:
        part = self[rows]
        if part._layout.bfloat16 and getattr(values, "dtype", None) != np.uint16:
            raise TypeError("NumPy has no bfloat16: assign its bits as uint16, or use a lease")
        # Converted first, so that values which do not fit leave the array as it was.
        items = np.broadcast_to(np.asarray(values, part.dtype), part.shape)
        host_array(part._buffer, part._layout, "overwrite")[...] = items

    def numpy(self) -> NDArray[Any]:
        """A copy in ordinary host memory."""
        return self.read().numpy().copy()

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> NDArray[Any]:
        if copy is False:
            raise InvalidInputError("only a view gives the items with no copy; call read()")
        return np.asarray(self.numpy(), dtype)

    def read(self) -> View:
        """A host view to read, once the kernels that write the array have ended."""
        return View(host_array(self._buffer, self._layout, "read"))

    def write(self) -> View:
        """A host view to read and write, once the kernels that use the array have ended."""
        return View(host_array(self._buffer, self._layout, "write"))

    def overwrite(self) -> View:
        """Like `write`, but it starts as zeros and nothing is copied back from the device."""
        return View(host_array(self._buffer, self._layout, "overwrite"))

    def lease(self, mode: Mode = "read", *, stream: Any = None, device: int | None = None) -> Lease:
        """Starts bringing the array to the device, and makes `stream` wait for it.

        `stream` is PyTorch's or CuPy's, or the handle of one that outlives the lease; by default
        it is the legacy default stream. What exceeds the budget is used from host memory.
        """
        manager, handle = self._manager, _streams.handle_of(stream)
        index = manager._index(device)
        if manager.backend == "sim":
            handle = _streams.LEGACY
        lease = self._buffer.lease(mode, index, handle, handle == _streams.LEGACY)
        lease.keep(stream)
        where = dlpack_device(manager.backend, manager.devices[index])
        return Lease(lease, self._layout, mode, where, handle)

    def chunks(
        self,
        rows: int | None = None,
        mode: Mode = "read",
        *,
        stream: Any = None,
        device: int | None = None,
    ) -> Iterator[Lease]:
        """Leases `rows` rows at a time, in order. Each lease ends when the next is asked for.

        By default a chunk is about two pages, which lets copies overlap kernels.
        """
        if rows is None:
            rows = max(1, 2 * self._manager.page_size // max(1, self._layout.row_bytes))
        if count(rows, "rows") == 0:
            raise InvalidInputError("a chunk needs at least one row")
        for start in range(0, len(self), rows):
            with self[start : start + rows].lease(mode, stream=stream, device=device) as lease:
                yield lease

    def prefetch(self, to: Location | None = None) -> None:
        """Starts bringing the array to a device, as far as the budget allows, or to "host"."""
        self._buffer.prefetch(self._locate(to))

    def evict(self) -> None:
        """Starts taking its pages off every device, apart from those leased or pinned."""
        self._buffer.evict()

    def discard(self) -> None:
        """Makes it read as zero with no copy, and frees its pages."""
        self._buffer.discard()

    def advise(self, advice: Advice, at: Location | None = None) -> None:
        """Sets a standing hint on its pages. Advice never changes data."""
        self._buffer.advise(advice, self._locate(at), True)

    def unadvise(self, advice: Advice, at: Location | None = None) -> None:
        """Takes a hint back."""
        self._buffer.advise(advice, self._locate(at), False)

    def residency(self, device: int | None = None) -> list[str]:
        """Where each page is: "resident", "in_place", "elsewhere" or "untouched"."""
        return self._buffer.residency(self._manager._index(device))

    def stats(self) -> Stats:
        """The counters of the whole array that these rows are part of."""
        return Stats(**self._buffer.stats())

    def _locate(self, at: Location | None) -> int | None:
        return None if at == "host" else self._manager._index(at)

    def __repr__(self) -> str:
        dtype = "bfloat16" if self._layout.bfloat16 else self.dtype
        return f"um.Array(shape={self.shape}, dtype={dtype}, on {self._manager.backend})"
