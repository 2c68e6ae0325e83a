"""Managed arrays."""

import operator
from collections.abc import Iterator
from dataclasses import replace
from typing import TYPE_CHECKING, Any, Literal, SupportsIndex, overload

import numpy as np
from numpy.typing import ArrayLike, DTypeLike, NDArray

from . import _core, _streams
from ._dataset import Source
from ._errors import InvalidInputError
from ._layout import Layout
from ._lease import Lease, dlpack_device
from ._numbers import count
from ._rows import is_list, row_numbers
from ._stats import Stats
from ._view import View, host_array

if TYPE_CHECKING:
    from ._manager import Manager

Mode = Literal["read", "write", "overwrite"]
Advice = Literal["read_mostly", "preferred_location", "accessed_by", "pin"]
Rows = list[Any] | range | NDArray[Any]
Location = int | Literal["host"]

_RESIDENCES = ("untouched", "in_place", "resident", "elsewhere")
# Long copies go in pieces, and Ctrl-C is heard between two.
_PIECE_BYTES = 8 << 20


class Array:
    """An array that may be larger than the device's budget. A `Manager` makes it.

    The host uses it through views, and kernels through leases. `array[i:j]` is some of its rows,
    with no copy, and `array[indices]` is a NumPy array of the rows in a list, array, tensor or
    mask. A `device` is a CUDA ordinal, and is the manager's first if left out.
    """

    def __init__(
        self,
        manager: "Manager",
        buffer: _core.Buffer,
        layout: Layout,
        source: tuple[Source, int] | None = None,
    ) -> None:
        self._manager = manager
        self._buffer = buffer
        self._layout = layout
        # The files behind a read-only array, and where among their bytes it starts.
        self._source = source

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
        """Whether it is backed by a read-only file."""
        return self._buffer.read_only

    def __len__(self) -> int:
        if not self.shape:
            raise TypeError("an array with no axes has no length")
        return self.shape[0]

    @overload
    def __getitem__(self, rows: Rows) -> NDArray[Any]: ...  # type: ignore[overload-overlap]

    @overload
    def __getitem__(self, rows: slice | SupportsIndex) -> "Array": ...

    def __getitem__(self, rows: Rows | slice | SupportsIndex) -> "Array | NDArray[Any]":
        return self._read_rows(row_numbers(rows, len(self))) if is_list(rows) else self._part(rows)

    def _read_rows(self, rows: NDArray[np.int64]) -> NDArray[Any]:
        layout = self._layout.of_rows(rows.shape)
        if layout.nbytes == 0:
            return np.empty(layout.shape, layout.dtype)
        read = self._buffer.read_rows(rows.tobytes(), self._layout.row_bytes)
        items = np.ndarray(layout.shape, layout.dtype, read, layout.prefix, layout.strides)
        return np.asarray(items, order="C")

    def _part(self, rows: object) -> "Array":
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
            first, layout = row % len(self) * layout.row_bytes, replace(layout, shape=rest)
            if len(rest) == 1:
                first, layout = first + layout.prefix, replace(layout, prefix=0)
        else:
            raise TypeError(f"index an array by a row, a slice or a list, not {rows!r}")
        source = self._source and (self._source[0], self._source[1] + first)
        return Array(self._manager, self._buffer.part(first, first + layout.nbytes), layout, source)

    def __getitems__(self, rows: list[int]) -> list[Any]:
        """How PyTorch's `DataLoader` asks for a batch."""
        return list(self[rows])

    def __copy__(self) -> "Array":
        return Array(self._manager, self._buffer, self._layout, self._source)

    def __reduce__(self) -> tuple[Any, ...]:
        if self._source is None:
            raise TypeError(
                "only the array of a read-only file pickles; pickle its numpy() instead"
            )
        return self._manager._pickled(*self._source, self._layout)

    def __setitem__(self, rows: Rows | slice | SupportsIndex, values: ArrayLike) -> None:
        if self._layout.bfloat16 and getattr(values, "dtype", None) != np.uint16:
            raise TypeError("NumPy has no bfloat16: assign its bits as uint16, or use a lease")
        # Converted first, so that values which do not fit leave the array as it was.
        items = np.asarray(values, self.dtype)
        if is_list(rows):
            self._write_rows(row_numbers(rows, len(self)), items)
        else:
            part = self._part(rows)
            part._assign(np.broadcast_to(items, part.shape))

    def _pieces(self, *outer: int) -> Iterator[tuple["Array", tuple[Any, ...]]]:
        """Short parts, each with its NumPy index, which begins with `outer`."""
        if self.nbytes <= _PIECE_BYTES:
            yield self, (*outer, ...)
        elif rows := _PIECE_BYTES // self._layout.row_bytes:
            for start in range(0, len(self), rows):
                yield self._part(slice(start, start + rows)), (*outer, slice(start, start + rows))
        else:
            for row in range(len(self)):
                yield from self._part(row)._pieces(*outer, row)

    def _assign(self, items: NDArray[Any]) -> None:
        """After an interrupt, each item is the old one or the new. A refusal changes none."""
        self._buffer.check_writable()
        if self.nbytes > _PIECE_BYTES and self._buffer.may_fill_host():
            with self.write() as view:
                for _, at in self._pieces():
                    view[at] = items[at]
            return
        for part, at in self._pieces():
            if part._layout.prefix:
                with part.write() as view:
                    view[...] = items[at]
            elif part.nbytes:
                dense = np.ascontiguousarray(items[at], self.dtype)
                part._buffer.assign(dense.ctypes.data)

    def _write_rows(self, rows: NDArray[np.int64], items: NDArray[Any]) -> None:
        """Takes a view for each page's rows. Of repeated rows the last counts, as in NumPy."""
        rest = self.shape[1:]
        items = np.broadcast_to(items, rows.shape + rest).reshape(rows.size, *rest)
        rows = rows.ravel()
        order = np.argsort(rows, kind="stable")
        pages = rows[order] * self._layout.row_bytes // self._manager.page_size
        for places in np.split(order, np.flatnonzero(np.diff(pages)) + 1) if rows.size else []:
            first, last = rows[places[0]], rows[places[-1]]
            with self._part(slice(first, last + 1)).write() as view:
                view[rows[places] - first] = items[places]

    def numpy(self) -> NDArray[Any]:
        """A copy in ordinary host memory."""
        items = np.empty(self.shape, self.dtype)
        for part, at in self._pieces():
            layout, values = part._layout, items[at]
            raw = np.empty(part.nbytes, np.uint8) if layout.prefix else values
            part._buffer.copy_to(raw.ctypes.data)
            if layout.prefix and values.size:
                values[...] = np.ndarray(part.shape, part.dtype, raw, layout.prefix, layout.strides)
        return items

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

    def lease(
        self,
        mode: Mode = "read",
        *,
        rows: ArrayLike | None = None,
        stream: Any = None,
        device: int | None = None,
    ) -> Lease:
        """Starts bringing the array to the device, and makes `stream` wait for it.

        `stream` is PyTorch's or CuPy's, or the handle of one that outlives the lease; by default
        it is the legacy default stream. What exceeds the budget is used from host memory.

        With `rows`, only their pages are leased. The lease still has the whole array's shape, so
        index it as usual, but kernels may touch only those rows.
        """
        manager, (index, handle, lasting) = self._manager, self._queue(stream, device)
        if rows is None:
            lease = self._buffer.lease(mode, index, handle, lasting)
        else:
            row_bytes = self._layout.row_bytes
            listed = row_numbers(rows, len(self)).tobytes() if row_bytes else b""
            lease = self._buffer.lease_rows(mode, listed, row_bytes or 1, index, handle, lasting)
        lease.keep(stream)
        where = dlpack_device(manager.backend, manager.devices[index])
        return Lease(lease, self._layout, mode, where, handle)

    def gather(
        self,
        rows: ArrayLike,
        *,
        out: "Array | None" = None,
        stream: Any = None,
        device: int | None = None,
    ) -> "Array":
        """Like `array[rows]`, but queues the copy on the device, into `out` or a new array.

        It is the fast way to scattered rows, and of a file it reads only those.
        """
        numbers = row_numbers(rows, len(self))
        layout = self._layout.of_rows(numbers.shape or (1,))
        if out is None:
            out = Array(self._manager, self._manager._core.alloc(layout.nbytes), layout)
        elif not isinstance(out, Array):
            raise TypeError(f"out must be a um.Array, not {type(out).__name__}")
        elif out._layout != layout:
            raise InvalidInputError(
                f"the rows need an array of shape {layout.shape} and {layout.dtype}"
                f"{' from an earlier gather' if layout.prefix else ''}, and out is {out!r}"
            )
        if layout.nbytes:
            queue = self._queue(stream, device)
            self._buffer.gather(numbers.tobytes(), self._layout.row_bytes, out._buffer, *queue)
        return out

    def _queue(self, stream: Any, device: int | None) -> tuple[int, int, bool]:
        """The device's index, the stream's handle, and whether that stream lasts for good."""
        handle = _streams.handle_of(stream)
        if self._manager.backend == "sim":
            handle = _streams.LEGACY
        return self._manager._index(device), handle, handle == _streams.LEGACY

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

    def flush(self) -> None:
        """Returns when the disk has these rows, if their home is a writable file."""
        self._buffer.flush()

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
        return [
            _RESIDENCES[place] for place in self._buffer.residency(self._manager._index(device))
        ]

    def stats(self) -> Stats:
        """The counters of the whole array that these rows are part of."""
        return Stats(**self._buffer.stats())

    def _locate(self, at: Location | None) -> int | None:
        return None if at == "host" else self._manager._index(at)

    def __repr__(self) -> str:
        dtype = "bfloat16" if self._layout.bfloat16 else self.dtype
        return f"um.Array(shape={self.shape}, dtype={dtype}, on {self._manager.backend})"
