"""Giving a model the tensors of its files, as CPU tensors that take no memory of their own."""

import functools
import inspect
import re
from collections.abc import Iterator
from contextlib import contextmanager
from os import PathLike
from typing import Any

import torch
from torch import Tensor, nn

from .._errors import InvalidInputError
from ._block import same_bits
from ._safetensors import Files, tensors_in
from ._shelf import Shelf
from ._transformers import Twin, is_pretrained_model
from ._weights import Weight, adapter_weights, declared, is_wrapper, successor

# What PEFT adds to the names of the base model's weights.
_PEFT_WRAPPING = re.compile(r"(^|(?<=\.))(base_layer|original_module|modules_to_save\.[^.]+)\.")
_FLOATS = (torch.float16, torch.bfloat16, torch.float32, torch.float64)


@contextmanager
def empty_weights() -> Iterator[None]:
    """Models made in the block get meta parameters, which take no memory, and real buffers.

    Under `torch.device("meta")` buffers are meta too, and those that no file holds are lost.
    """

    def to_meta(module: nn.Module, name: str, parameter: nn.Parameter) -> nn.Parameter:
        # One that is meta already is being tied.
        if parameter.is_meta:
            return parameter
        return nn.Parameter(parameter.to("meta"), parameter.requires_grad)

    with nn.modules.module.register_module_parameter_registration_hook(to_meta):
        yield


@contextmanager
def loaded(model: Any, files: Files, shelf: Shelf) -> Iterator[None]:
    """Puts the files' tensors in the model, and takes them out again if the block raises."""
    checkpoint, weights = _Checkpoint(model, files, shelf), declared(model)
    planned = [each for weight in weights for each in checkpoint.replacements(weight)]
    originals = [(weight, weight.get()) for weight in weights]
    try:
        for (module, name), tensor in planned:
            setattr(module, name, tensor)
        yield
    except BaseException:
        for weight, tensor in originals:
            weight.assign(tensor)
        raise
    if checkpoint.twin:
        checkpoint.twin.hand_over()


class _Checkpoint:
    """Finds a model's weights in files: as transformers would, and otherwise by their names."""

    def __init__(self, model: Any, files: Files, shelf: Shelf) -> None:
        self._files, self._shelf = files, shelf
        self._base = model.get_base_model() if hasattr(model, "get_base_model") else model
        inside = next(name for name, module in model.named_modules() if module is self._base)
        self._prefix = f"{inside}." if inside else ""
        self._adapters = adapter_weights(model)
        self.twin = None
        # A class that takes more than a configuration cannot be built again.
        if is_pretrained_model(self._base) and _takes_config_alone(type(self._base)):
            self.twin = Twin(self._base, files, shelf)
        self._twins = self.twin.tensors() if self.twin else {}
        self._successors: dict[int, Tensor] = {}

    @functools.cached_property
    def _stored(self) -> dict[str, tuple[Any, Tensor]]:
        return tensors_in(self._files)

    def replacements(self, weight: Weight) -> list[tuple[tuple[nn.Module, str], Tensor]]:
        """The new tensor under each of a weight's names. The files may untie them."""
        old = weight.get()
        names = [_PEFT_WRAPPING.sub("", name.removeprefix(self._prefix)) for name in weight.names]
        is_adapter = id(old) in self._adapters
        if is_adapter and not old.is_meta:
            return []
        found = [self._twins.get(name) for name in names]
        if (first := next((each for each in found if each is not None), None)) is None:
            if self.twin and not (weight.is_parameter or old.is_meta):
                return []
            first = self._by_name(weight, [*weight.names, *names])
        if first is None or is_wrapper(old):
            self._check_absent(weight, is_adapter)
            return []
        sources = [first if each is None else each for each in found]
        # PEFT's trainable copy of a layer starts equal to it, and must not share its memory.
        sources = [first.detach().clone()] * len(sources) if is_adapter else sources
        return [
            (slot, self._successor(weight, source, shared=not is_adapter))
            for slot, source in zip(weight.slots, sources, strict=True)
        ]

    def _by_name(self, weight: Weight, names: list[str]) -> Tensor | None:
        if prefix := getattr(self._base, "base_model_prefix", ""):
            names = names + [name.removeprefix(f"{prefix}.") for name in names]
            names += [f"{prefix}.{name}" for name in names]
        if not (present := [name for name in dict.fromkeys(names) if name in self._stored]):
            return None
        path, tensor = self._stored[present[0]]
        _check_shape(present[0], tensor, path, weight)
        for other in present[1:]:
            if other in weight.names and not same_bits(tensor, self._stored[other][1]):
                raise InvalidInputError(
                    f"{present[0]} and {other} are tied in the model, and differ in {path}"
                )
        return tensor

    def _successor(self, weight: Weight, source: Tensor, *, shared: bool) -> Tensor:
        if shared and id(source) in self._successors:
            return self._successors[id(source)]
        old, tensor = weight.get(), source.detach()
        _check_shape(weight.names[0], tensor, self._where(), weight)
        # transformers keeps a few weights in float32 when the rest are not.
        settled = isinstance(source, nn.Parameter) and old.dtype == self._base.dtype
        if old.dtype in _FLOATS and tensor.dtype in _FLOATS and not settled:
            tensor = self._shelf.put(weight.slots[0][0], tensor.to(old.dtype))
        tensor = successor(old, tensor)
        if shared:
            self._successors[id(source)] = tensor
        return tensor

    def _check_absent(self, weight: Weight, is_adapter: bool) -> None:
        name, old = weight.names[0], weight.get()
        if is_wrapper(old):
            raise InvalidInputError(f"{name} is quantized; use um.torch.from_pretrained")
        if old.is_meta:
            remedy = "give files= that hold it"
            if is_adapter:
                remedy = "add the adapters after offloading"
            elif not weight.is_parameter:
                remedy = "build the model under um.torch.empty_weights(), which keeps buffers"
            raise InvalidInputError(
                f"{name} is a meta tensor with no data, and is not in {self._where()}; {remedy}"
            )
        if weight.is_parameter:
            raise InvalidInputError(f"the parameter {name} is not in {self._where()}")

    def _where(self) -> str:
        files = [self._files] if isinstance(self._files, str | PathLike) else self._files
        return ", ".join(map(str, files))


def _takes_config_alone(cls: type) -> bool:
    try:
        inspect.signature(cls).bind(None)
    except TypeError:
        return False
    return True


def _check_shape(name: str, tensor: Tensor, where: object, weight: Weight) -> None:
    if tensor.shape != weight.get().shape:
        raise InvalidInputError(
            f"{name} has the shape {tuple(tensor.shape)} in {where}, "
            f"and {tuple(weight.get().shape)} in the model"
        )
