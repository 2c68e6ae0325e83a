"""Taking converted weights off a loader's hands one by one, so that RAM never holds them all."""

import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn

from .. import _core
from ._block import Block, Geometry, as_bytes
from ._guard import PagedTensor
from ._placement import SMALL_BYTES, alignment, round_up
from ._site import HostSite, Target, expert_bytes
from ._weights import is_plain, is_wrapper, rebuilt, successor

# Address space alone, until it is used.
_CHUNK_BYTES = 4 << 30
# Without this, transformers' threads convert every tensor as fast as they can.
_ONE_AT_A_TIME = "HF_DEACTIVATE_ASYNC_LOAD"


class Shelf:
    """Managed memory that weights go to before the model's size is known."""

    def __init__(self, target: Target) -> None:
        self.target = target
        self._chunk: _core.Buffer | None = None
        self._used = 0

    def put(self, module: nn.Module, tensor: Tensor) -> Tensor:
        """A CPU tensor that stands for this one, if its memory is worth freeing."""
        if not (is_plain(tensor) and tensor.is_cpu):
            return tensor
        # Storage that cannot be resized is a mapped file's. Loaders rebind the data of biases.
        if (
            tensor.nbytes <= SMALL_BYTES
            or tensor.ndim < 2
            or not tensor.untyped_storage().resizable()
        ):
            return tensor
        start, end = Geometry.of(tensor).extent()
        if end - start > tensor.nbytes:
            return self.put(module, tensor.contiguous())
        site = self.target.site()
        page = site.manager.page_size
        at = round_up(self._used, alignment(expert_bytes(module, tensor), page))
        if self._chunk is None or at + end - start > self._chunk.nbytes:
            self._chunk = site.manager._core.alloc(round_up(max(end - start, _CHUNK_BYTES), page))
            at = 0
        self._used = at + end - start
        block = Block(site, self._chunk, at, end - start)
        # By way of the device, so that a model that fits takes no host memory.
        block.fill(as_bytes(tensor.untyped_storage())[start:end], on_device=True)
        block.place = HostSite()
        return PagedTensor(block, Geometry.of(tensor, -start))

    @contextmanager
    def collecting(self) -> Iterator[None]:
        """Shelves the parameters that this thread loads into meta models."""
        thread = threading.get_ident()

        def collect(module: nn.Module, name: str, parameter: nn.Parameter) -> Tensor | None:
            if threading.get_ident() != thread:
                return None
            self.target.expect(module, parameter)
            old = module._parameters.get(name)
            if old is None or not (old.is_meta or is_wrapper(parameter)):
                return None
            with torch.no_grad():
                shelved = rebuilt(parameter, lambda tensor: self.put(module, tensor))
                return None if shelved is parameter else successor(parameter, shelved)

        earlier = os.environ.get(_ONE_AT_A_TIME)
        os.environ[_ONE_AT_A_TIME] = "1"
        try:
            with nn.modules.module.register_module_parameter_registration_hook(collect):
                yield
        finally:
            if earlier is None:
                os.environ.pop(_ONE_AT_A_TIME, None)
            else:
                os.environ[_ONE_AT_A_TIME] = earlier


def is_shelved(tensor: Tensor) -> bool:
    return type(tensor) is PagedTensor and isinstance(tensor._block.place, HostSite)
