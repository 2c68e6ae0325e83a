"""Where paged tensors are used, as PyTorch sees it."""

import os
from typing import Protocol

import numpy as np
import torch
from numpy.typing import NDArray

from .. import _core, _hooks
from .._errors import UnsupportedError
from .._manager import Manager
from .._numbers import Size, optional_size

# A model's host code pauses between leases, and the copies under way must outlast the pause.
_DEPTH = 8
_SMALLEST_GPU_PAGE, _USUAL_GPU_PAGE = 2 << 20, 16 << 20
# The host pays for each page that it unpacks. The depth is halved, for as many bytes in flight.
_LARGE_GPU_PAGE = 2 * _USUAL_GPU_PAGE
_AMPLE_PAGES = 256


def current_ordinal() -> int:
    return torch.cuda.current_device() if torch.cuda.is_available() else 0


class Access(Protocol):
    """The right to use some bytes, until it is released."""

    @property
    def address(self) -> int: ...

    def release(self) -> None: ...


class Site:
    """One device of a manager. The simulator's devices are the CPU."""

    def __init__(self, manager: Manager, ordinal: int | None) -> None:
        self.manager = manager
        self.index = manager._index(ordinal)
        self.ordinal = manager.devices[self.index]
        self._on_gpu = manager.backend != "sim"
        self.device = torch.device("cuda", self.ordinal) if self._on_gpu else torch.device("cpu")
        if self._on_gpu:
            torch.cuda.init()

    def stream(self) -> int:
        """The current stream's handle. PyTorch never destroys the streams that it makes."""
        if not self._on_gpu:
            return 0
        stream = torch._C._cuda_getCurrentRawStream(self.ordinal)
        # The default stream cannot be captured.
        if stream and torch._C._cuda_isCurrentStreamCapturing():
            raise UnsupportedError(
                "a CUDA graph cannot capture a paged weight, since its replays would take no "
                "lease; run the program under `um exec`, without offloading"
            )
        return stream

    def lease(self, part: _core.Buffer, mode: str) -> _core.Lease:
        return part.lease(mode, self.index, self.stream(), True)

    def lease_rows(
        self, part: _core.Buffer, rows: NDArray[np.int64], row_bytes: int
    ) -> _core.Lease:
        return part.lease_rows("read", rows.tobytes(), row_bytes, self.index, self.stream(), True)


class HostSite:
    """The host, where a loader finds the weights that it has handed over."""

    device = torch.device("cpu")

    def lease(self, part: _core.Buffer, mode: str) -> Access:
        return _HostAccess(part.view(mode))


class _HostAccess:
    def __init__(self, view: _core.View) -> None:
        self.address, self._view = view.address, view

    def release(self) -> None:
        del self._view


def expert_bytes(module: object, tensor: torch.Tensor) -> int:
    """The size of one expert, if this weight of the module is a stack of them, and otherwise 0."""
    stacked = tensor.ndim == 3 and len(tensor) == getattr(module, "num_experts", None)
    return tensor.numel() * tensor.dtype.itemsize // len(tensor) if stacked else 0


class Target:
    """Where a model is to go. A manager is made late, so that its pages can suit the model."""

    def __init__(self, budget: Size | None, manager: Manager | None, device: int | None) -> None:
        if manager is not None:
            _hooks.given_or_new(budget, manager)
        self._budget, self._manager, self._device = optional_size(budget, "budget"), manager, device
        self._smallest_expert = _LARGE_GPU_PAGE
        self._site: Site | None = None

    def expect(self, module: object, tensor: torch.Tensor) -> None:
        """Notes a weight that will come."""
        if nbytes := expert_bytes(module, tensor):
            self._smallest_expert = min(self._smallest_expert, nbytes)

    def site(self) -> Site:
        if self._site is None:
            ordinal = current_ordinal() if self._device is None else self._device
            page = self._page_size(ordinal)
            depth = _DEPTH // 2 if page == _LARGE_GPU_PAGE else _DEPTH
            manager = self._manager or Manager(
                self._budget, devices=[ordinal], depth=depth, page_size=page
            )
            self._site = Site(manager, ordinal if ordinal in manager.devices else self._device)
        return self._site

    def _page_size(self, ordinal: int) -> int | None:
        """A page larger than an expert would move others with it."""
        if not 0 <= ordinal < torch.cuda.device_count():
            return None
        stated = self._budget or optional_size(os.environ.get("UM_BUDGET") or None, "UM_BUDGET")
        budget = stated or torch.cuda.mem_get_info(ordinal)[0]
        most = min(self._smallest_expert, budget // _AMPLE_PAGES)
        if self._smallest_expert >= _USUAL_GPU_PAGE:
            return _LARGE_GPU_PAGE if most == _LARGE_GPU_PAGE else None
        return 1 << most.bit_length() - 1 if most >= _SMALLEST_GPU_PAGE else _SMALLEST_GPU_PAGE
