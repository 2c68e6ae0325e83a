"""A model's weights: finding them, replacing them, and grouping those that share memory."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

import torch
from torch import Tensor, nn

from .._errors import UnsupportedError
from ._block import Geometry

# Of CUDA's own allocations. cuBLAS may choose other kernels for less, and round differently.
ALIGNMENT = 256


@dataclass(eq=False)
class Weight:
    """A parameter or a buffer, with every name that it is tied to."""

    is_parameter: bool
    slots: list[tuple[nn.Module, str]] = field(default_factory=list)
    names: list[str] = field(default_factory=list)

    def get(self) -> Tensor:
        module, name = self.slots[0]
        return (module._parameters if self.is_parameter else module._buffers)[name]

    def put(self, tensor: Tensor, *, frozen: bool = False) -> None:
        """Replaces it under every name. Training a `frozen` parameter raises an exception."""
        old = self.get()
        if self.is_parameter:
            # A file's integers can replace a meta model's floats.
            differentiable = tensor.is_floating_point() or tensor.is_complex()
            tensor = nn.Parameter(tensor, differentiable)
            if frozen and differentiable:
                tensor.register_hook(_Refusal(self.names[0]))
            tensor.requires_grad_(old.requires_grad and differentiable)
        # Libraries leave marks on weights, such as that one has been initialised.
        vars(tensor).update({k: v for k, v in vars(old).items() if k not in _OWN_ATTRIBUTES})
        for module, name in self.slots:
            setattr(module, name, tensor)


_OWN_ATTRIBUTES = {"_block", "_geometry", "_part", "_plain", "_is_param"}


@dataclass
class _Refusal:
    name: str
    __torch_unserializable__ = True

    def __call__(self, gradient: Tensor) -> None:
        raise UnsupportedError(
            f"the offloaded weight {self.name} cannot be trained; freeze it with "
            "requires_grad_(False), call um.torch.restore(model), or train in um.torch.allocator()"
        )


def weights_of(model: nn.Module) -> list[Weight]:
    """In the order that the model declares them, which is mostly the order of use."""
    found: dict[int, Weight] = {}
    for prefix, module in model.named_modules(remove_duplicate=False):
        for table in (module._parameters, module._buffers):
            for name, tensor in table.items():
                if tensor is not None:
                    weight = found.setdefault(id(tensor), Weight(table is module._parameters))
                    weight.slots.append((module, name))
                    weight.names.append(f"{prefix}.{name}" if prefix else name)
    return list(found.values())


@dataclass(eq=False)
class Group:
    """Bytes that will be one block, and the weights in them."""

    nbytes: int
    members: list[tuple[Weight, Geometry]]
    # Their file and offset. With none, they are in the first member's storage, from `start`.
    file: tuple[Path, int] | None = None
    start: int = 0


def overlapping(weights: list[Weight]) -> Iterator[Group]:
    """Groups weights in memory, so that those which share bytes go on sharing them."""
    storages: dict[int, list[tuple[tuple[int, int], Weight]]] = {}
    for weight in weights:
        tensor = weight.get()
        spans = storages.setdefault(tensor.untyped_storage()._cdata, [])
        spans.append((Geometry.of(tensor).extent(), weight))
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
            yield Group(end - start, places, start=start)


def check_plain(weight: Weight) -> None:
    tensor = weight.get()
    if (
        type(tensor) not in (Tensor, nn.Parameter)
        or tensor.layout != torch.strided
        or tensor.is_quantized
        or tensor.is_nested
        or tensor.is_conj()
        or tensor.is_neg()
    ):
        raise UnsupportedError(
            f"cannot page {weight.names[0]} ({type(tensor).__name__}, {tensor.layout}, "
            f"{tensor.dtype}): only plain dense tensors can be offloaded"
        )
