"""The allocator hooks that the extension module exports to PyTorch and CuPy."""

import ctypes

from . import _core
from ._errors import InvalidInputError, UnavailableError
from ._manager import Manager
from ._numbers import Size

LIBRARY = _core.__file__


def address(hook: str) -> int:
    return ctypes.cast(getattr(ctypes.CDLL(LIBRARY), hook), ctypes.c_void_p).value or 0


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
