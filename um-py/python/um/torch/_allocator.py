"""An allocator for unchanged PyTorch programs.

PyTorch caches a pool's freed blocks, and gives them back only once the pool has no user. So
`allocator` gives up its claims on the pool while it goes on allocating from it, and keeps it in
being with one small tensor. `empty_cache` then covers the pool, and runs before the host is used.
"""

import ctypes
import functools
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from .. import _core, _hooks
from .._manager import Manager
from .._numbers import Size
from ._site import current_ordinal

_Alloc = ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int, ctypes.c_void_p)
_um_alloc = _Alloc(_hooks.address("um_torch_alloc"))
# The open `allocator` blocks on each device, innermost last.
_blocks: dict[int, list[tuple[Manager, torch.cuda.MemPool]]] = {}


def _allocate(size: int, ordinal: int) -> int | None:
    manager, pool = _blocks[ordinal][-1]

    def cached() -> tuple[int, int]:
        segments = [(each["active_size"], each["total_size"]) for each in pool.snapshot()]
        used = sum(total for active, total in segments if active)
        return used, sum(total for _, total in segments) - used

    return _hooks.allocate_after_reclaiming(
        manager,
        ordinal,
        size,
        allocate=lambda: _um_alloc(size, ordinal, None),
        cached=cached,
        give_back=torch.cuda.empty_cache,
    )


@functools.cache
def _pluggable(reclaiming: bool) -> object:
    # Cached for good: PyTorch calls it to free a tensor's memory after the tensor's pool has gone.
    alloc = _core.torch_hook(_allocate) if reclaiming else _hooks.address("um_torch_alloc")
    return torch._C._cuda_customAllocator(alloc, _hooks.address("um_torch_free"))


def _unlock_while_allocating() -> None:
    """`_allocate` takes the interpreter's lock, which must not be waited for under PyTorch's."""
    settings = torch.cuda.memory._snapshot()["allocator_settings"]
    if not settings["release_lock_on_cudamalloc"]:
        wanted = [settings["PYTORCH_CUDA_ALLOC_CONF"], "release_lock_on_cudamalloc:True"]
        change = getattr(torch._C, "_accelerator_setAllocatorSettings", None)
        (change or torch.cuda.memory._set_allocator_settings)(",".join(filter(None, wanted)))


def mem_pool(manager: Manager) -> torch.cuda.MemPool:
    """A pool that uses the device while the manager's budget lasts, and host memory after that.

    On each device, every pool of um's allocates from the manager that was given last. PyTorch keeps
    its freed blocks until it is deleted.
    """
    _hooks.serve(manager)
    return torch.cuda.MemPool(_pluggable(False))


@contextmanager
def allocator(budget: Size | None = None, *, manager: Manager | None = None) -> Iterator[Manager]:
    """Takes PyTorch's allocations on the current device in the block from um.

    Unlike a `mem_pool` it covers every thread, and so the backward pass, and it gives freed blocks
    back before it uses host memory.
    """
    ordinal = current_ordinal()
    manager = _hooks.given_or_new(budget, manager, devices=[ordinal])
    manager._index(ordinal)
    _hooks.serve(manager)
    pool = torch.cuda.MemPool(_pluggable(True))
    # Its destructor would give up its claim a second time.
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(pool))
    _unlock_while_allocating()
    blocks, anchor = _blocks.setdefault(ordinal, []), None
    blocks.append((manager, pool))
    torch._C._cuda_beginAllocateToPool(ordinal, pool.id)
    try:
        anchor = torch.empty(1, dtype=torch.uint8, device=torch.device("cuda", ordinal))
        for _ in range(pool.use_count()):
            torch._C._cuda_releasePool(ordinal, pool.id)
        yield manager
    finally:
        torch._C._cuda_endAllocateToPool(ordinal, pool.id)
        blocks.remove((manager, pool))
        del anchor
        torch.cuda.empty_cache()
        if blocks:
            _hooks.serve(blocks[-1][0])
