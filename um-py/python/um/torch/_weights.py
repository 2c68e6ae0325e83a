"""A model's weights: finding them, replacing them, and grouping those that share memory.

A quantized weight is a *wrapper*: a tensor subclass that keeps its numbers in inner tensors, and
names them by `__tensor_flatten__`. Those inner tensors are what is paged.
"""

import functools
import weakref
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import is_traceable_wrapper_subclass

from .._errors import UnsupportedError
from ._block import Block, Geometry
from ._guard import PagedTensor

# The blocks behind the storages of plain offloaded tensors.
holders: "weakref.WeakKeyDictionary[torch.UntypedStorage, Block]" = weakref.WeakKeyDictionary()

_OWN_ATTRIBUTES = {"_block", "_geometry", "_part", "_operand", "_is_param"}


def locate(tensor: object) -> tuple[Block, Geometry] | None:
    """Where an offloaded tensor is."""
    if type(tensor) is PagedTensor:
        return tensor._block, tensor._geometry
    if isinstance(tensor, Tensor) and is_plain(tensor):
        block = holders.get(tensor.untyped_storage())
        return (block, Geometry.of(tensor)) if block else None
    return None


def is_wrapper(tensor: object) -> bool:
    return is_traceable_wrapper_subclass(tensor)


def is_plain(tensor: Tensor) -> bool:
    return (
        type(tensor) in (Tensor, nn.Parameter)
        and tensor.layout == torch.strided
        and not (tensor.is_quantized or tensor.is_nested or tensor.is_conj() or tensor.is_neg())
    )


@dataclass(eq=False)
class Weight:
    """A parameter, a buffer or an inner tensor of one, with every name that it is tied to."""

    is_parameter: bool
    # Each holder is a module or a wrapper.
    slots: list[tuple[Any, str]] = field(default_factory=list)
    names: list[str] = field(default_factory=list)

    def get(self) -> Tensor:
        holder, name = self.slots[0]
        if not isinstance(holder, nn.Module):
            return getattr(holder, name)
        return (holder._parameters if self.is_parameter else holder._buffers)[name]

    def put(self, tensor: Tensor, *, frozen: bool = False) -> None:
        """Replaces it under every name. Training a `frozen` parameter raises an exception."""
        self.assign(successor(self.get(), tensor, self.names[0] if frozen else None))

    def assign(self, tensor: Tensor) -> None:
        for holder, name in self.slots:
            setattr(holder, name, tensor)


def successor(old: Tensor, tensor: Tensor, frozen_as: str | None = None) -> Tensor:
    """`tensor`, made fit to take the place of `old`."""
    if isinstance(old, nn.Parameter):
        # A file's integers can replace a meta model's floats.
        differentiable = tensor.is_floating_point() or tensor.is_complex()
        tensor = nn.Parameter(tensor, differentiable)
        if frozen_as and differentiable:
            tensor.register_hook(_Refusal(frozen_as))
        tensor.requires_grad_(old.requires_grad and differentiable)
    # Libraries leave marks on weights, such as that one has been initialised.
    for name, mark in vars(old).items():
        if name not in _OWN_ATTRIBUTES:
            vars(tensor).setdefault(name, mark)
    return tensor


@dataclass
class _Refusal:
    name: str
    __torch_unserializable__ = True

    def __call__(self, gradient: Tensor) -> None:
        raise UnsupportedError(
            f"the offloaded weight {self.name} cannot be trained; freeze it with "
            "requires_grad_(False), call um.torch.restore(model), or leave the model as it is and "
            "run the program under `um exec`"
        )


def declared(model: nn.Module) -> list[Weight]:
    """Parameters and buffers, in the model's order, which is mostly the order of use."""
    found: dict[int, Weight] = {}
    for prefix, module in model.named_modules(remove_duplicate=False):
        for table in (module._parameters, module._buffers):
            for name, tensor in table.items():
                if tensor is not None:
                    weight = found.setdefault(id(tensor), Weight(table is module._parameters))
                    weight.slots.append((module, name))
                    weight.names.append(f"{prefix}.{name}" if prefix else name)
    return list(found.values())


def _inner_weights(weight: Weight) -> Iterator[Weight]:
    if not is_wrapper(outer := weight.get()):
        yield weight
        return
    for name in outer.__tensor_flatten__()[0]:
        names = [f"{each}.{name}" for each in weight.names]
        yield from _inner_weights(Weight(weight.is_parameter, [(outer, name)], names))


def weights_of(model: nn.Module) -> list[Weight]:
    """Every tensor of a model that holds numbers."""
    return [inner for weight in declared(model) for inner in _inner_weights(weight)]


def adapter_weights(model: nn.Module) -> set[int]:
    """The identities of the tensors that PEFT has added to a model."""
    found: set[int] = set()
    for module in model.modules():
        for name in getattr(module, "adapter_layer_names", ()):
            # A wrapper of a layer gives dotted names.
            adapters = functools.reduce(
                lambda at, step: getattr(at, step, None), name.split("."), module
            )
            if isinstance(adapters, nn.Module):
                found.update(map(id, [*adapters.parameters(), *adapters.buffers()]))
    return found


def inner_tensors(tensor: Tensor) -> Iterator[Tensor]:
    """The tensor itself or, for a wrapper, the tensors that hold its numbers."""
    if not is_wrapper(tensor):
        yield tensor
        return
    for name in tensor.__tensor_flatten__()[0]:
        yield from inner_tensors(getattr(tensor, name))


def rebuilt(tensor: Tensor, change: Callable[[Tensor], Tensor]) -> Tensor:
    """`change` of a tensor or, for a wrapper, a new one with its inner tensors changed."""
    if not is_wrapper(tensor):
        return change(tensor)
    names, settings = tensor.__tensor_flatten__()
    inner = {name: rebuilt(getattr(tensor, name), change) for name in names}
    return type(tensor).__tensor_unflatten__(inner, settings, tensor.size(), tensor.stride())


def rewrap(model: nn.Module, *, frozen: bool = False) -> None:
    """Gives the model wrappers of its own, on the device that their inner tensors are on."""
    for weight in declared(model):
        if is_wrapper(weight.get()):
            weight.put(rebuilt(weight.get(), lambda inner: inner), frozen=frozen)


@dataclass(eq=False)
class Group:
    """Bytes that will be one block, and the weights in them."""

    nbytes: int
    members: list[tuple[Weight, Geometry]]
    # Where they start in the first member's storage.
    start: int = 0
    # Their file and offset, if they are to be paged from there.
    file: tuple[Path, int] | None = None
    # The block that has them already, if a loader handed them over.
    shelved: Block | None = None


def overlapping(weights: list[Weight]) -> Iterator[Group]:
    """Groups weights, so that those which share bytes go on sharing them."""
    storages: dict[int, list[tuple[tuple[int, int], Weight]]] = {}
    shelved: dict[Block, Group] = {}
    for weight in weights:
        if type(tensor := weight.get()) is PagedTensor:
            block = tensor._block
            group = shelved.setdefault(block, Group(block.buffer.nbytes, [], shelved=block))
            group.members.append((weight, tensor._geometry))
        else:
            spans = storages.setdefault(tensor.untyped_storage()._cdata, [])
            spans.append((Geometry.of(tensor).extent(), weight))
    yield from shelved.values()
    for spans in storages.values():
        runs: list[tuple[int, int, list[Weight]]] = []
        for (start, end), weight in sorted(spans, key=lambda span: span[0]):
            if runs and start < runs[-1][1]:
                first, last, members = runs.pop()
                runs.append((first, max(last, end), [*members, weight]))
            else:
                runs.append((start, end, [weight]))
        for start, end, members in runs:
            start -= start % max(weight.get().dtype.itemsize for weight in members)
            places = [(weight, Geometry.of(weight.get(), -start)) for weight in members]
            yield Group(end - start, places, start)
