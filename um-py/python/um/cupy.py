"""An allocator for unchanged CuPy programs."""

import weakref
from collections.abc import Iterator
from contextlib import contextmanager

import cupy

from . import _hooks
from ._errors import OutOfMemoryError
from ._manager import Manager
from ._numbers import Size

__all__ = ["allocator", "memory_pool"]


class _OutOfMemoryError(cupy.cuda.memory.OutOfMemoryError, OutOfMemoryError):
    """Handlers of CuPy's error and of um's both catch it."""

    def __str__(self) -> str:
        return f"{super().__str__()} {self.__cause__}"


class _Pool(cupy.cuda.MemoryPool):
    """Unlike its base, it can be referred to weakly."""


def memory_pool(manager: Manager) -> cupy.cuda.MemoryPool:
    """A pool that uses the device while the manager's budget lasts, and host memory after that.

    It gives freed blocks back first. On each device, every pool of um's allocates from the manager
    that was given last.
    """
    _hooks.serve(manager)
    alloc, free = _hooks.address("um_cupy_alloc"), _hooks.address("um_cupy_free")
    hooks = cupy.cuda.CFunctionAllocator(0, alloc, free, None)

    def malloc(size: int) -> cupy.cuda.MemoryPointer:
        def allocate() -> "cupy.cuda.MemoryPointer | None":
            memory = hooks.malloc(size)
            # CuPy would hand the null pointer to kernels.
            return memory if memory.ptr or not size else None

        ordinal = cupy.cuda.runtime.getDevice()
        if ordinal not in manager.devices:
            memory = allocate()
        else:
            memory = _hooks.allocate_after_reclaiming(
                manager,
                ordinal,
                size,
                allocate=allocate,
                cached=lambda: (weak.used_bytes(), weak.free_bytes()),
                give_back=weak.free_all_blocks,
            )
        if memory is None:
            cause = OutOfMemoryError(_hooks.last_error())
            raise _OutOfMemoryError(size, weak.used_bytes()) from cause
        return memory

    pool = _Pool(malloc)
    weak = weakref.proxy(pool)
    return pool


@contextmanager
def allocator(budget: Size | None = None, *, manager: Manager | None = None) -> Iterator[Manager]:
    """Takes CuPy's allocations in the block, on every thread, from a `memory_pool`."""
    manager = _hooks.given_or_new(budget, manager, devices=[cupy.cuda.runtime.getDevice()])
    pool, earlier = memory_pool(manager), cupy.cuda.get_allocator()
    cupy.cuda.set_allocator(pool.malloc)
    try:
        yield manager
    finally:
        cupy.cuda.set_allocator(earlier)
        pool.free_all_blocks()
