"""Weights that stay in their safetensors files."""

import json
import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from os import PathLike
from pathlib import Path

import torch
from torch import nn

from .._errors import InvalidInputError
from ._block import Geometry
from ._weights import Group, Weight

Files = str | PathLike[str] | Sequence[str | PathLike[str]]

# The format's own limit.
_LONGEST_HEADER = 100_000_000
_TYPES = {
    **{"BOOL": torch.bool, "C64": torch.complex64, "BF16": torch.bfloat16},
    **{"F8_E4M3": torch.float8_e4m3fn, "F8_E5M2": torch.float8_e5m2},
    **{f"F{bits}": getattr(torch, f"float{bits}") for bits in (16, 32, 64)},
    **{f"I{bits}": getattr(torch, f"int{bits}") for bits in (8, 16, 32, 64)},
    **{f"U{bits}": getattr(torch, f"uint{bits}") for bits in (8, 16, 32, 64)},
}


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


@dataclass(frozen=True)
class _Entry:
    path: Path
    offset: int
    dtype: torch.dtype
    shape: tuple[int, ...]

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


def _shards(files: Files) -> list[Path]:
    if not isinstance(files, str | PathLike):
        return [shard for each in files for shard in _shards(each)]
    path = Path(files).absolute()
    if path.is_dir():
        found = sorted(path.glob("*.safetensors.index.json")) or sorted(path.glob("*.safetensors"))
        if not found:
            raise InvalidInputError(f"{path} has no .safetensors files")
        return _shards(found)
    if not path.is_file():
        raise InvalidInputError(f"{path} is not a file or a folder")
    if path.suffix != ".json":
        return [path]
    try:
        names = set(json.loads(path.read_bytes())["weight_map"].values())
        shards = [path.parent / name for name in sorted(names)]
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError) as cause:
        raise InvalidInputError(f"{path} is not an index with a weight_map: {cause!r}") from None
    for shard in shards:
        if not shard.is_file():
            raise InvalidInputError(f"{path} lists {shard.name}, which is missing")
    return shards


def _entries(path: Path) -> dict[str, _Entry]:
    size, entries = path.stat().st_size, {}
    try:
        with path.open("rb") as file:
            length = int.from_bytes(file.read(8), "little")
            if length > min(_LONGEST_HEADER, size - 8):
                raise ValueError("it has no whole header")
            header = json.loads(file.read(length))
        header.pop("__metadata__", None)
        for name, fields in header.items():
            start, end = fields["data_offsets"]
            if not all(type(n) is int and n >= 0 for n in (start, end, *fields["shape"])):
                raise ValueError(f"{name} has a size that is not a whole number")
            if fields["dtype"] not in _TYPES:
                raise ValueError(f"{name} has the unsupported type {fields['dtype']}")
            entry = _Entry(path, 8 + length + start, _TYPES[fields["dtype"]], (*fields["shape"],))
            if entry.nbytes != end - start:
                raise ValueError(f"the shape of {name} does not match its offsets")
            if entry.offset + entry.nbytes > size:
                raise ValueError(f"it is truncated, and ends before {name} does")
            entries[name] = entry
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError) as cause:
        raise InvalidInputError(f"cannot read {path} as safetensors: {cause}") from None
    return entries


def find(model: nn.Module, weights: list[Weight], files: Files) -> list[Group]:
    """A group for each weight that the files hold. It has the type that it has there."""
    entries: dict[str, _Entry] = {}
    for path in dict.fromkeys(_shards(files)):
        for name, entry in _entries(path).items():
            if entries.setdefault(name, entry) is not entry:
                raise InvalidInputError(
                    f"{name} is in both {entries[name].path} and {path}; list one model's files"
                )
    # transformers saves a model with or without its head, and loads either into either.
    prefix = f"{getattr(model, 'base_model_prefix', '')}."
    groups = []
    for weight in weights:
        names = weight.names + [name.removeprefix(prefix) for name in weight.names]
        names += [prefix + name for name in weight.names]
        if (name := next((name for name in names if name in entries), "")) == "":
            if weight.is_parameter and not weight.get().is_meta:
                raise InvalidInputError(f"the parameter {weight.names[0]} is not in the files")
            continue
        entry, shape = entries[name], tuple(weight.get().shape)
        if entry.shape != shape:
            raise InvalidInputError(
                f"{name} has the shape {entry.shape} in {entry.path}, and {shape} in the model"
            )
        geometry = Geometry.of(torch.empty(shape, dtype=entry.dtype, device="meta"))
        groups.append(Group(entry.nbytes, [(weight, geometry)], (entry.path, entry.offset)))
    return groups
