"""Offloading a model, and undoing it.

While all the models of a device fit its budget, their weights are plain tensors whose storages hold
leases. Otherwise they are paged tensors. So no tensor ever points at memory that could be unmapped.
"""

import gc
import weakref
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from .. import _hooks
from .._errors import InvalidInputError, OutOfMemoryError
from .._manager import Manager
from .._numbers import Size
from . import _files
from ._allocator import current_ordinal
from ._block import Block, Geometry, Site, as_bytes, map_privately
from ._guard import PagedTensor
from ._packing import pack
from ._weights import Group, Weight, check_plain, overlapping, weights_of

Model = TypeVar("Model", bound=nn.Module)

# Smaller buffers stay ordinary tensors: they tend to be state, such as running means.
_PAGED_BUFFER_BYTES = 1 << 20
# A model's host code pauses between leases, and the copies under way must outlast the pause.
_DEPTH = 8

_offloads: "weakref.WeakKeyDictionary[nn.Module, _Offload]" = weakref.WeakKeyDictionary()
_holders: "weakref.WeakKeyDictionary[torch.UntypedStorage, Block]" = weakref.WeakKeyDictionary()


def _locate(tensor: Tensor) -> tuple[Block, Geometry] | None:
    """Where an offloaded tensor is."""
    if type(tensor) is PagedTensor:
        return tensor._block, tensor._geometry
    if type(tensor) in (Tensor, nn.Parameter) and tensor.layout == torch.strided:
        block = _holders.get(tensor.untyped_storage())
        return (block, Geometry.of(tensor)) if block else None
    return None


def _install(weight: Weight, block: Block, geometry: Geometry) -> None:
    storage = block.held()
    tensor = PagedTensor(block, geometry) if storage is None else geometry.over(storage)
    weight.put(tensor, frozen=True)


class _Offload:
    """One model's share of a manager. It lives as long as the model."""

    def __init__(self, model: nn.Module, site: Site, footprint: int) -> None:
        self.model = weakref.ref(model)
        self.manager = site.manager
        self.device_index = site.index
        self.footprint = footprint
        self.hooks: list[Any] = []

    def start_paging(self) -> None:
        if (model := self.model()) is None:
            return
        changed = []
        for weight in weights_of(model):
            if (place := _locate(weight.get())) is not None:
                block = place[0]
                if block.held() is not None and not block.small and not block.differs_from_file():
                    changed.append((weight, *place))
        with torch.inference_mode(False):
            for weight, block, geometry in changed:
                weight.put(PagedTensor(block, geometry), frozen=True)
            if any(block.held() is not None for _, block, _ in changed):
                gc.collect()
            # Someone else still has these plain tensors, so they stay on the device.
            for weight, block, geometry in changed:
                if block.held() is not None:
                    _install(weight, block, geometry)


def offload(
    model: Model,
    budget: Size | None = None,
    *,
    manager: Manager | None = None,
    files: _files.Files | None = None,
    device: int | None = None,
) -> Model:
    """Puts a model on the GPU for inference, with at most `budget` of its weights there at once.

    The model is changed in place, and returned. Models that are given one `manager` share its
    budget. With `files` (safetensors files, their index or their folder) the weights are paged from
    there, and the model may be a meta model. `device` is a CUDA ordinal. With no GPU, the model
    runs on the CPU under the simulator.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"only a torch.nn.Module can be offloaded, not {type(model).__name__}")
    with torch.inference_mode(False), torch.no_grad():
        groups, ordinary = _survey(model, files)
        ordinal = current_ordinal() if device is None else device
        manager = _hooks.given_or_new(budget, manager, devices=[ordinal], depth=_DEPTH)
        site = Site(manager, ordinal if ordinal in manager.devices else device)
        blocks, footprint = pack(site, groups)
        fits = manager._make_room(site.index, manager._core.budget(site.index) - footprint)

        state = _offloads[model] = _Offload(model, site, footprint)
        manager._tenants.add(state)
        origins = [(weight, weight.get().device) for weight in weights_of(model)]
        try:
            # One at a time, so that each weight's old memory is freed as its new memory is filled.
            for group, block in blocks.items():
                _load(group, block, fits)
            for group in ordinary:
                copy = _source(group).to(site.device, copy=True).untyped_storage()
                for weight, geometry in group.members:
                    weight.put(geometry.over(copy))
            manager.synchronize()
        except BaseException:
            _undo(model, origins)
            raise
        owners = {module for group in groups for w, _ in group.members for module, _ in w.slots}
        state.hooks = [module.register_state_dict_post_hook(_copy_state) for module in owners]
    return model


def _survey(model: nn.Module, files: _files.Files | None) -> tuple[list[Group], list[Group]]:
    """The groups to page, in the model's order, and those to copy to the device."""
    weights = weights_of(model)
    for weight in weights:
        if model in _offloads or _locate(weight.get()):
            raise InvalidInputError(
                f"{weight.names[0]} is offloaded already; call um.torch.restore(model) first, or "
                "um.torch.manager_of(model).set_budget() to change the budget"
            )
        check_plain(weight)
    groups = [] if files is None else _files.find(model, weights, files)
    in_files = {weight for group in groups for weight, _ in group.members}
    rest = [weight for weight in weights if weight not in in_files]
    for weight in rest:
        if weight.get().is_meta:
            remedy = "give files= that hold it"
            if files is not None and not weight.is_parameter:
                remedy = "build the model under um.torch.empty_weights(), which keeps buffers"
            raise InvalidInputError(f"{weight.names[0]} is a meta tensor with no data; {remedy}")
    position = {weight: at for at, weight in enumerate(weights)}
    groups += overlapping(rest)
    groups.sort(key=lambda group: min(position[weight] for weight, _ in group.members))

    def is_paged(group: Group) -> bool:
        has_parameter = any(weight.is_parameter for weight, _ in group.members)
        return group.nbytes >= (1 if has_parameter else _PAGED_BUFFER_BYTES)

    return [g for g in groups if is_paged(g)], [g for g in groups if not is_paged(g)]


def _source(group: Group) -> Tensor:
    """The group's bytes, where they are now."""
    if group.nbytes == 0:
        return torch.empty(0, dtype=torch.uint8, device="cpu")
    if group.file:
        return map_privately(*group.file, group.nbytes)
    storage = group.members[0][0].get().untyped_storage()
    return as_bytes(storage)[group.start : group.start + group.nbytes]


def _load(group: Group, block: Block, fits: bool) -> None:
    if fits or block.small:
        try:
            storage = block.hold()
            _holders[storage] = block
        except OutOfMemoryError:
            pass  # Other arrays have pinned the budget, so this block is paged.
    if not block.file:
        block.fill(_source(group))
    for weight, geometry in group.members:
        _install(weight, block, geometry)


def _copy_state(module: nn.Module, state: dict[str, Any], prefix: str, metadata: object) -> None:
    """Gives `state_dict()` ordinary CPU tensors, which any saver can take. Tied ones stay tied."""
    for name, weight in (module._parameters | module._buffers).items():
        entry = state.get(prefix + name)
        # With keep_vars=True the entry is the weight itself, as was asked.
        if entry is None or entry is weight or (place := _locate(entry)) is None:
            continue
        block, geometry = place
        storage = block.last_copy() if block.last_copy else None
        tensors = (each for each in state.values() if type(each) is Tensor)
        if storage is None or not any(each.untyped_storage() is storage for each in tensors):
            storage = block.copy()
            block.last_copy = weakref.ref(storage)
        state[prefix + name] = geometry.over(storage)


def _undo(model: nn.Module, destinations: list[tuple[Weight, torch.device]]) -> None:
    copies: dict[Block, torch.UntypedStorage] = {}
    for weight, device in destinations:
        if (place := _locate(weight.get())) is None:
            if weight.get().device != device:
                weight.put(weight.get().detach().to(device))
            continue
        block, geometry = place
        if block not in copies:
            # A copy of its own, since a mapped file could be rewritten.
            copies[block] = (
                as_bytes(block.copy()).to(device, copy=bool(block.file)).untyped_storage()
            )
        weight.put(geometry.over(copies[block]))
    state = _offloads.pop(model)
    state.manager._tenants.discard(state)
    for hook in state.hooks:
        hook.remove()


def manager_of(model: nn.Module) -> Manager:
    """The manager of an offloaded model, for its statistics and its budget."""
    if model not in _offloads:
        raise InvalidInputError("this model is not one that was given to um.torch.offload")
    return _offloads[model].manager


def restore(model: Model, device: str | torch.device = "cpu") -> Model:
    """Undoes `offload`: every parameter and buffer becomes an ordinary tensor on `device`."""
    manager_of(model)
    with torch.inference_mode(False), torch.no_grad():
        _undo(model, [(weight, torch.device(device)) for weight in weights_of(model)])
    return model
