"""Arrays and models larger than the GPU, paged under a hard budget and a policy of your choice.

`um.torch` and `um.cupy` load their frameworks, and so are imported at first use.
"""

import importlib
from types import ModuleType
from typing import TYPE_CHECKING

from . import _core
from ._array import Array
from ._core import policies, prefetchers
from ._errors import (
    ConflictError,
    DeviceError,
    Error,
    FileError,
    InvalidInputError,
    OutOfMemoryError,
    PolicyError,
    ReadOnlyError,
    UnavailableError,
    UnsupportedError,
)
from ._lease import Lease
from ._manager import Manager
from ._replay import Outcome, Policy, replay
from ._stats import Stats
from ._view import View

__version__ = _core.VERSION
__all__ = [
    "Array",
    "ConflictError",
    "DeviceError",
    "Error",
    "FileError",
    "InvalidInputError",
    "Lease",
    "Manager",
    "OutOfMemoryError",
    "Outcome",
    "Policy",
    "PolicyError",
    "ReadOnlyError",
    "Stats",
    "UnavailableError",
    "UnsupportedError",
    "View",
    "policies",
    "prefetchers",
    "replay",
]

if TYPE_CHECKING:
    from . import cupy as cupy
    from . import torch as torch
else:

    def __getattr__(name: str) -> ModuleType:
        if name in ("torch", "cupy"):
            return importlib.import_module(f"{__name__}.{name}")
        raise AttributeError(f"module 'um' has no attribute {name!r}")
