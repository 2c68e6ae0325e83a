"""Offloading a model, and undoing it.

While all the models of a device fit its budget, their weights are plain tensors whose storages hold
leases. Otherwise they are paged tensors. So no tensor ever points at memory that could be unmapped.
"""

import gc
import importlib.util
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from .._errors import InvalidInputError, OutOfMemoryError
from .._manager import Manager
from . import _modules
from ._block import Block, Geometry, as_bytes
from ._guard import PagedTensor
from ._placement import lay_out
from ._shelf import is_shelved
from ._site import Site
from ._survey import source, survey
from ._weights import Group, Weight, holders, locate, rewrap, weights_of

Model = TypeVar("Model")

# By each module that has offloaded weights in or below it.
_offloads: "weakref.WeakKeyDictionary[nn.Module, _Offload]" = weakref.WeakKeyDictionary()


def components(model: Any) -> list[nn.Module]:
    """A model itself, or the models of a pipeline."""
    if isinstance(model, nn.Module):
        return [model]
    parts = getattr(model, "components", None)
    found = (
        [each for each in parts.values() if isinstance(each, nn.Module)]
        if isinstance(parts, dict)
        else []
    )
    if not found:
        raise TypeError(
            f"only a torch.nn.Module or a pipeline can be offloaded, not {type(model).__name__}"
        )
    return list(dict.fromkeys(found))


class _Offload:
    """One model's share of a manager. It lives as long as any part of the model."""

    def __init__(self, site: Site, footprint: int, in_pipeline: bool) -> None:
        self.site = site
        self.device_index = site.index
        self.footprint = footprint
        self._in_pipeline = in_pipeline
        self._modules: list[weakref.ref[nn.Module]] = []
        self._detachers: list[Callable[[], None]] = []

    def attach(self, model: nn.Module) -> None:
        for module in model.modules():
            if module is model or any(map(_is_any, (module.parameters(), module.buffers()))):
                _offloads[module] = self
                self._modules.append(weakref.ref(module))
                self._detachers.append(_modules.attach(module, _recast))

    def detach(self) -> None:
        self.site.manager._tenants.discard(self)
        for module in self.modules():
            _offloads.pop(module, None)
        for detach in self._detachers:
            detach()

    def modules(self) -> list[nn.Module]:
        """Those that are still alive, each before its children."""
        return [module for weak in self._modules if (module := weak()) is not None]

    def _outermost(self) -> nn.Module:
        modules = self.modules()
        inner = {child for module in modules for child in module.children()}
        tops = [module for module in modules if module not in inner]
        return tops[0] if len(tops) == 1 else nn.ModuleList(tops)

    def start_paging(self) -> None:
        changed = []
        for weight in weights_of(self._outermost()):
            if (place := locate(weight.get())) is not None:
                block = place[0]
                if block.held() is not None and not block.small and not block.differs_from_file():
                    changed.append((weight, *place))
        with rearranging():
            for weight, block, geometry in changed:
                weight.put(PagedTensor(block, geometry), frozen=True)
            if any(block.held() is not None for _, block, _ in changed):
                gc.collect()
            # Someone else still has these plain tensors, so they stay on the device.
            for weight, block, geometry in changed:
                if block.held() is not None:
                    _install(weight, block, geometry)

    def recast(self, model: nn.Module, convert: _modules.Conversion) -> bool:
        """Offloads a model anew as another type, if it fits or its pipeline may cast it."""
        paged = any(type(weight.get()) is PagedTensor for weight in weights_of(model))
        if model is not self._outermost() or (paged and not self._in_pipeline):
            return False
        restore(model)
        try:
            model._apply(convert)
        finally:
            page(model, self.site, in_pipeline=self._in_pipeline)
        return True


def _is_any(tensors: Iterator[Tensor]) -> bool:
    return next(tensors, None) is not None


def _recast(model: nn.Module, convert: _modules.Conversion) -> bool:
    return model in _offloads and _offloads[model].recast(model, convert)


def _install(weight: Weight, block: Block, geometry: Geometry) -> None:
    storage = block.held()
    tensor = PagedTensor(block, geometry) if storage is None else geometry.over(storage)
    weight.put(tensor, frozen=True)


@contextmanager
def rearranging() -> Iterator[None]:
    """The mode in which weights are made, whatever the caller's."""
    with torch.inference_mode(False), torch.no_grad():
        yield


@rearranging()
def page(
    model: nn.Module, site: Site, *, from_files: bool = False, in_pipeline: bool = False
) -> None:
    """Moves a model to a site. Tensors that map files stay in them, if `from_files`."""
    manager = site.manager
    budget = manager._core.budget(site.index)
    rewrap(model)
    groups, ordinary = survey(model, budget, from_files)
    blocks, footprint = lay_out(site, groups)
    fits = manager._make_room(site.index, budget - footprint)

    # A failure puts these back. They take no memory of their own.
    kept = [
        (weight, weight.get())
        for group in groups
        if group.file or group.shelved
        for weight, _ in group.members
    ]
    origins = [(weight, weight.get().device) for weight in weights_of(model)]
    try:
        # One at a time, so that each weight's old memory is freed as its new memory is filled.
        for group in _with_progress(list(blocks)):
            _load(group, blocks[group], fits)
        for group in ordinary:
            _copy_to_device(group, site.device)
        manager.synchronize()
    except BaseException:
        for weight, tensor in kept:
            weight.assign(tensor)
        _move_out(model, origins)
        raise
    rewrap(model, frozen=True)
    state = _Offload(site, footprint, in_pipeline)
    state.attach(model)
    manager._tenants.add(state)


def _with_progress(groups: list[Group]) -> Iterator[Group]:
    """Shows a bar on a terminal once it has taken a second, if tqdm is installed."""
    if importlib.util.find_spec("tqdm") is None:
        yield from groups
        return
    from tqdm.auto import tqdm

    total = sum(group.nbytes for group in groups)
    with tqdm(
        desc="Offloading", total=total, unit="B", unit_scale=True, delay=1, disable=None
    ) as bar:
        for group in groups:
            yield group
            bar.update(group.nbytes)


def _load(group: Group, block: Block, fits: bool) -> None:
    if fits or block.small:
        try:
            storage = block.hold()
            holders[storage] = block
        except OutOfMemoryError:
            pass  # Other arrays have pinned the budget, so this block is paged.
    if block.small or not (group.file or group.shelved):
        block.fill(source(group))
    for weight, geometry in group.members:
        _install(weight, block, geometry)


def _copy_to_device(group: Group, device: torch.device) -> None:
    copy = source(group).to(device, copy=True).untyped_storage()
    for weight, geometry in group.members:
        _move(weight, geometry.over(copy))


def _move(weight: Weight, tensor: Tensor) -> None:
    """As `Module.to` does, it keeps a parameter's identity, which an optimizer may rely on."""
    if type(old := weight.get()) is nn.Parameter and old.requires_grad and not old.is_inference():
        old.data = tensor
        if old.grad is not None:
            old.grad.data = old.grad.to(tensor.device)
    else:
        weight.put(tensor)


def _move_out(model: nn.Module, destinations: list[tuple[Weight, torch.device]]) -> None:
    """Makes weights ordinary tensors. All are copied first, so that a failure changes none."""
    copies: dict[Block, torch.UntypedStorage] = {}
    replaced, moved = [], []
    for weight, device in destinations:
        if (place := locate(weight.get())) is not None and not is_shelved(weight.get()):
            block, geometry = place
            if block not in copies:
                copies[block] = as_bytes(block.copy()).to(device).untyped_storage()
            replaced.append((weight, geometry.over(copies[block])))
        elif weight.get().device != device:
            moved.append((weight, weight.get().detach().to(device)))
    for weight, tensor in replaced:
        weight.put(tensor)
    for weight, tensor in moved:
        _move(weight, tensor)
    rewrap(model)


def _offloads_in(model: Any) -> list[_Offload]:
    modules = [module for part in components(model) for module in part.modules()]
    found = dict.fromkeys(_offloads[module] for module in modules if module in _offloads)
    if not found:
        raise InvalidInputError("this model is not one that was given to um.torch.offload")
    return list(found)


def manager_of(model: Any) -> Manager:
    """The manager of an offloaded model or pipeline, for its statistics and its budget."""
    return _offloads_in(model)[0].site.manager


def restore(model: Model, device: str | torch.device = "cpu") -> Model:
    """Undoes `offload`: every parameter and buffer becomes an ordinary tensor on `device`."""
    states, whole = _offloads_in(model), nn.ModuleList(components(model))
    inside = set(whole.modules())
    for module in (module for state in states for module in state.modules()):
        if module not in inside and any(map(locate, module.parameters(recurse=False))):
            raise InvalidInputError("this is only a part of an offloaded model; restore the whole")
    with rearranging():
        _move_out(whole, [(weight, torch.device(device)) for weight in weights_of(whole)])
    for state in states:
        state.detach()
    for module in inside:
        if isinstance(module, nn.RNNBase):
            module.flatten_parameters()
    return model
