"""An allocator for unchanged PyTorch programs."""

import functools
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from .. import _hooks
from .._manager import Manager
from .._numbers import Size
from ._site import current_ordinal


@functools.cache
def _pluggable() -> object:
    # Cached for good: PyTorch calls it to free a tensor's memory after the tensor's pool has gone.
    hooks = torch.cuda.CUDAPluggableAllocator(_hooks.LIBRARY, "um_torch_alloc", "um_torch_free")
    return hooks.allocator()


def mem_pool(manager: Manager) -> torch.cuda.MemPool:
    """A pool that uses the device while the manager's budget lasts, and host memory after that.

    On each device, every pool of um's allocates from the manager that was given last.
    """
    _hooks.serve(manager)
    return torch.cuda.MemPool(_pluggable())


@contextmanager
def allocator(budget: Size | None = None, *, manager: Manager | None = None) -> Iterator[Manager]:
    """Takes PyTorch's allocations on the current device in the block from a `mem_pool`.

    Unlike `torch.cuda.use_mem_pool` it covers every thread, and so the backward pass.
    """
    ordinal = current_ordinal()
    manager = _hooks.given_or_new(budget, manager, devices=[ordinal])
    manager._index(ordinal)
    pool = mem_pool(manager)
    torch._C._cuda_beginAllocateToPool(ordinal, pool.id)
    try:
        yield manager
    finally:
        torch._C._cuda_endAllocateToPool(ordinal, pool.id)
        torch._C._cuda_releasePool(ordinal, pool.id)
