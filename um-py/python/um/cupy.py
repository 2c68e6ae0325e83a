"""An allocator for unchanged CuPy programs."""

from collections.abc import Iterator
from contextlib import contextmanager

import cupy

from . import _hooks
from ._errors import OutOfMemoryError
from ._manager import Manager
from ._numbers import Size

__all__ = ["allocator", "memory_pool"]


def memory_pool(manager: Manager) -> cupy.cuda.MemoryPool:
    """A pool that uses the device while the manager's budget lasts, and host memory after that.

    On each device, every pool of um's allocates from the manager that was given last.
    """
    _hooks.serve(manager)
    alloc, free = _hooks.address("um_cupy_alloc"), _hooks.address("um_cupy_free")
    hooks = cupy.cuda.CFunctionAllocator(0, alloc, free, None)

    def malloc(size: int) -> cupy.cuda.MemoryPointer:
        memory = hooks.malloc(size)
        # CuPy would hand the null pointer to kernels.
        if size and not memory.ptr:
            raise OutOfMemoryError(_hooks.last_error())
        return memory

    return cupy.cuda.MemoryPool(malloc)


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
