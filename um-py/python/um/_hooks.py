"""The allocator hooks that the extension module exports to PyTorch and CuPy."""

import ctypes
from collections.abc import Callable
from typing import TypeVar

from . import _core
from ._errors import InvalidInputError, UnavailableError
from ._manager import Manager
from ._numbers import Size

Memory = TypeVar("Memory")


def address(hook: str) -> int:
    return ctypes.cast(getattr(ctypes.CDLL(_core.__file__), hook), ctypes.c_void_p).value or 0


def last_error() -> str:
    """Why this thread's latest allocation failed."""
    text = ctypes.CFUNCTYPE(ctypes.c_char_p)(address("um_last_error"))()
    return (text or b"").decode()


def given_or_new(budget: Size | None, manager: Manager | None, **settings: object) -> Manager:
    """The manager that a call's `budget` and `manager` arguments stand for."""
    if manager is None:
        return Manager(budget, **settings)  # type: ignore[arg-type]
    if not isinstance(manager, Manager):
        raise TypeError(f"manager must be a um.Manager, not {manager!r}")
    if budget is not None:
        raise InvalidInputError("give a budget or a manager, not both: a manager has its own")
    return manager


def serve(manager: Manager) -> None:
    """Makes the hooks allocate from `manager`, on its devices."""
    if manager.backend == "sim":
        why = manager._core.fallback or "the manager is on sim"
        raise UnavailableError(f"a framework's allocator needs a GPU: {why}")
    manager._core.serve_hooks()


def allocate_after_reclaiming(
    manager: Manager,
    ordinal: int,
    size: int,
    *,
    allocate: Callable[[], Memory | None],
    cached: Callable[[], tuple[int, int]],
    give_back: Callable[[], None],
) -> Memory | None:
    """Allocates for a framework's pool, which gives its freed blocks back before the host is used.

    `cached` gives the bytes of the pool's blocks that are in use, and of those that are free.
    """
    budget = manager.budget(ordinal)
    if manager.stats().resident_bytes + size > budget:
        used, free = cached()
        # Where the host is needed anyway, a few free blocks are worth more than making them anew.
        if free and (used + size <= budget or free > used // 4):
            give_back()
    if (memory := allocate()) is None and cached()[1]:
        give_back()
        memory = allocate()
    return memory
