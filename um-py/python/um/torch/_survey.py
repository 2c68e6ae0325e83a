"""Sorting a model's weights into those to page, and those that stay PyTorch's own."""

import torch
from torch import Tensor, nn

from .._errors import InvalidInputError, UnsupportedError
from ._block import as_bytes
from ._mappings import MappedFiles
from ._shelf import is_shelved
from ._weights import Group, Weight, adapter_weights, is_plain, locate, overlapping, weights_of

# Smaller buffers stay ordinary tensors: they tend to be state, such as running means.
_PAGED_BUFFER_BYTES = 1 << 20
_TRAINED_SHARE_OF_BUDGET = 4


def check_new(model: nn.Module) -> None:
    """Refuses a model with a weight that is offloaded already, or cannot be."""
    for weight in weights_of(model):
        name, tensor = weight.names[0], weight.get()
        if is_shelved(tensor):
            continue
        if locate(tensor):
            raise InvalidInputError(
                f"{name} is offloaded already; call um.torch.restore(model) first, or "
                "um.torch.manager_of(model).set_budget() to change the budget"
            )
        if not is_plain(tensor):
            raise UnsupportedError(
                f"cannot page {name} ({type(tensor).__name__}, {tensor.layout}, {tensor.dtype}): "
                "only dense tensors, and subclasses with __tensor_flatten__, can be offloaded; "
                "run the program under `um exec` instead"
            )


def check_filled(model: nn.Module) -> None:
    for weight in weights_of(model):
        if weight.get().is_meta:
            raise InvalidInputError(
                f"{weight.names[0]} is a meta tensor with no data; give files= that hold it"
            )


def survey(model: nn.Module, budget: int, from_files: bool) -> tuple[list[Group], list[Group]]:
    """The groups to page, in the model's order, and those to copy to the device."""
    weights = weights_of(model)
    position = {weight: at for at, weight in enumerate(weights)}
    trained = _trained(model, weights, budget)
    paged: list[Group] = []
    ordinary: list[Group] = []
    for group in sorted(overlapping(weights), key=lambda group: position[group.members[0][0]]):
        members = [weight for weight, _ in group.members]
        least = 1 if any(weight.is_parameter for weight in members) else _PAGED_BUFFER_BYTES
        is_paged = group.nbytes >= least and trained.isdisjoint(members)
        (paged if is_paged else ordinary).append(group)
    if from_files:
        files = MappedFiles()
        for group in paged:
            group.file = None if group.shelved else files.find(source(group))
    return paged, ordinary


def _trained(model: nn.Module, weights: list[Weight], budget: int) -> set[Weight]:
    """PEFT's adapters, and the few parameters that are left to train in a frozen model."""
    adapters = adapter_weights(model)
    free, frozen = [], 0
    for weight in weights:
        tensor = weight.get()
        if tensor.requires_grad:
            free.append(weight)
        elif isinstance(tensor, nn.Parameter) and tensor.is_floating_point():
            frozen += tensor.nbytes
    nbytes = sum(weight.get().nbytes for weight in free)
    few = nbytes < frozen and (adapters or nbytes <= budget // _TRAINED_SHARE_OF_BUDGET)
    return {*(free if few else []), *(each for each in weights if id(each.get()) in adapters)}


def source(group: Group) -> Tensor:
    """The group's bytes, where they are now."""
    if group.nbytes == 0:
        return torch.empty(0, dtype=torch.uint8, device="cpu")
    if group.shelved:
        return as_bytes(group.shelved.copy())
    storage = group.members[0][0].get().untyped_storage()
    return as_bytes(storage)[group.start : group.start + group.nbytes]
