"""The manager."""

import functools
import io
import os
import warnings
import weakref
from collections.abc import Sequence
from typing import Any, Literal, Protocol

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from . import _core, _dataset
from ._array import Array
from ._dataset import Path, Source
from ._errors import InvalidInputError
from ._layout import Layout, Shape
from ._numbers import Size, count, optional_count, optional_size, size
from ._stats import Stats

# The managers whose arrays have been pickled, by process and id.
_PICKLED: "weakref.WeakValueDictionary[tuple[int, int], Manager]" = weakref.WeakValueDictionary()


@functools.cache
def _warn_once(why: str) -> None:
    warnings.warn(
        f"um is running on its simulator, on the CPU: {why}. "
        'Set UM_BACKEND=sim or backend="sim" if that is what you want.',
        RuntimeWarning,
        stacklevel=3,
    )


class Tenant(Protocol):
    """Something that keeps its pages on a device only while every tenant's pages fit there."""

    device_index: int
    footprint: int

    def start_paging(self) -> None: ...


class Manager:
    """A budget on one or more devices, and the arrays and models that share it.

    Sizes are bytes, or text such as "10GiB". `backend`, `budget`, `pack`, `record` and
    `synchronous` default to the variables UM_BACKEND, UM_BUDGET, UM_PACK, UM_RECORD and
    UM_SYNCHRONOUS.
    Pages that `host_limit` has no room for go to a file in `spill_dir`, or in UM_SPILL_DIR.
    """

    def __init__(
        self,
        budget: Size | None = None,
        *,
        backend: Literal["auto", "sim", "cuda", "cuda-managed"] | None = None,
        devices: Sequence[int] = (0,),
        page_size: Size | None = None,
        policy: str = "auto",
        prefetch: str = "auto",
        depth: int | None = None,
        seed: int = 0,
        host_limit: Size | None = None,
        pinned_limit: Size | None = None,
        pack: Literal["auto", "on", "off"] | None = None,
        spill_dir: Path | None = None,
        synchronous: bool | None = None,
        record: Path | None = None,
    ) -> None:
        if not isinstance(policy, str):
            raise TypeError("a manager takes a policy's name; a Python policy runs in um.replay")
        self._devices = tuple(count(ordinal, "a device") for ordinal in devices)
        settings = {
            "backend": backend,
            "devices": self._devices,
            "budget": optional_size(budget, "budget"),
            "page_size": optional_size(page_size, "page_size"),
            "policy": policy,
            "prefetch": prefetch,
            "depth": optional_count(depth, "depth"),
            "seed": count(seed, "seed"),
            "host_limit": optional_size(host_limit, "host_limit"),
            "pinned_limit": optional_size(pinned_limit, "pinned_limit"),
            "pack": pack,
            "spill_dir": spill_dir,
            "synchronous": synchronous,
            "record": record,
        }
        self._core = _core.Manager(settings)
        if self._core.fallback:
            _warn_once(self._core.fallback)
        self._backend, self._policy, self._prefetch, self._page_size = self._core.settings()
        self._tenants: weakref.WeakSet[Tenant] = weakref.WeakSet()

    @property
    def backend(self) -> str:
        """One of "cuda", "cuda-managed" and "sim"."""
        return self._backend

    @property
    def devices(self) -> tuple[int, ...]:
        """The CUDA ordinals of its devices."""
        return self._devices

    @property
    def page_size(self) -> int:
        """The size of a page in bytes."""
        return self._page_size

    def budget(self, device: int | None = None) -> int:
        """A device's budget in effect, in bytes."""
        return self._core.budget(self._index(device))

    def set_budget(self, budget: Size, device: int | None = None) -> None:
        """Changes a device's budget, and frees the memory beyond it.

        Offloaded models that no longer fit start paging. It raises `OutOfMemoryError` if more than
        `budget` is leased or pinned.
        """
        index, limit = self._index(device), size(budget, "budget")
        self._make_room(index, limit)
        self._core.set_budget(index, limit)

    def zeros(self, shape: Shape, dtype: DTypeLike = "float32") -> Array:
        """An array of zeros, which costs no memory until it is used. "bfloat16" is a dtype too."""
        layout = Layout.of(shape, dtype)
        return Array(self, self._core.alloc(layout.nbytes), layout)

    def array(self, values: ArrayLike, dtype: DTypeLike | None = None) -> Array:
        """An array with a copy of `values`."""
        if str(dtype) == "bfloat16":
            raise TypeError("NumPy has no bfloat16: make it with zeros(), and fill it by a lease")
        items = np.asarray(values, dtype)
        array = self.zeros(items.shape, items.dtype.newbyteorder("="))
        array._assign(items)
        return array

    def create(self, path: Path, shape: Shape, dtype: DTypeLike = "float32") -> Array:
        """An array of zeros whose home is a new file, in place of any other at `path`.

        The file has NumPy's header if its name ends in .npy, and otherwise the items alone. It has
        every write after `flush()`, or once the array and its parts have been deleted.
        """
        layout, header = Layout.of(shape, dtype), io.BytesIO()
        if os.fspath(path).lower().endswith(".npy"):
            if layout.bfloat16:
                raise InvalidInputError(f"{path}: .npy has no bfloat16; use uint16 or another name")
            fields = {"descr": layout.dtype.str, "fortran_order": False, "shape": layout.shape}
            np.lib.format.write_array_header_1_0(header, fields)
        return Array(self, self._core.create_file(path, header.getvalue(), layout.nbytes), layout)

    def open(
        self, path: Path | Sequence[Path], tensor: str | None = None, *, writable: bool = False
    ) -> Array:
        """The array in a file, or in a folder, pattern or list of shards, paged from the files.

        It reads .npy, .npz, .safetensors, .fvecs, .bvecs, .fbin, .u8bin and .i8bin, and with
        pyarrow Parquet and Arrow. `tensor` names one of a file's arrays or columns. A `writable`
        array updates its file as one from `create` does; that must be one file, and not .npz.
        """
        if writable:
            table, layout = _dataset.open_native(path, tensor)
            return Array(self, self._core.map_dataset_mut(table), layout)
        source, layout = _dataset.find(path, tensor)
        return self._map(source, 0, layout)

    def map_file(
        self, path: Path, shape: Shape, dtype: DTypeLike, offset: int = 0, *, writable: bool = False
    ) -> Array:
        """The items at byte `offset` of any file, paged from the file, and back if `writable`."""
        layout, offset = Layout.of(shape, dtype), count(offset, "offset")
        if writable:
            return Array(self, self._core.map_file_mut(path, offset, layout.nbytes), layout)
        return self._map(Source.of([(path, offset, layout.nbytes)]), 0, layout)

    def _map(self, source: Source, first: int, layout: Layout) -> Array:
        buffer = self._core.map_pieces(source.pieces).part(first, first + layout.nbytes)
        return Array(self, buffer, layout, (source, first))

    def _pickled(self, source: Source, first: int, layout: Layout) -> tuple[Any, ...]:
        _PICKLED[key := (os.getpid(), id(self))] = self
        return _unpickle, (key, source, first, layout)

    def stats(self) -> Stats:
        """The counters so far."""
        host, device = self._core.waits()
        return Stats(**self._core.stats(), host_wait_seconds=host, device_wait_seconds=device)

    def synchronize(self) -> None:
        """Waits for every migration, and for all work on its devices."""
        self._core.synchronize()

    def finish_recording(self) -> None:
        """Ends the recording, if there is one, so that its file is complete."""
        self._core.finish_recording()

    def _index(self, device: int | None) -> int:
        if device is None:
            return 0
        if count(device, "a device") not in self._devices:
            raise InvalidInputError(f"device {device} is not among the manager's {self._devices}")
        return self._devices.index(device)

    def _make_room(self, index: int, room: int) -> bool:
        """Whether a device's tenants fit in `room` bytes. If not, they all start paging."""
        tenants = [tenant for tenant in self._tenants if tenant.device_index == index]
        fit = sum(tenant.footprint for tenant in tenants) <= room
        if not fit:
            for tenant in tenants:
                tenant.start_paging()
        return fit

    def __repr__(self) -> str:
        return (
            f"um.Manager({_core.format_size(self.budget())!r}, backend={self.backend!r}, "
            f"page_size={_core.format_size(self.page_size)!r}, policy={self._policy!r}, "
            f"prefetch={self._prefetch!r})"
        )


@functools.cache
def _host_manager(_process: int) -> Manager:
    """For a worker, which must not start the GPU or take a share of it."""
    return Manager("64MiB", backend="sim")


def _unpickle(key: tuple[int, int], source: Source, first: int, layout: Layout) -> Array:
    source.check()
    own = _PICKLED.get(key) if key[0] == os.getpid() else None
    return (own or _host_manager(os.getpid()))._map(source, first, layout)
