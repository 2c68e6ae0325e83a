"""The tensors of safetensors files, mapped into memory."""

import json
import mmap
from collections.abc import Sequence
from os import PathLike
from pathlib import Path

import torch

from .. import _core
from .._errors import InvalidInputError

Files = str | PathLike[str] | Sequence[str | PathLike[str]]

_TYPES = {
    **{"BOOL": torch.bool, "C64": torch.complex64, "BF16": torch.bfloat16},
    **{"F8_E4M3": torch.float8_e4m3fn, "F8_E5M2": torch.float8_e5m2},
    **{"F8_E4M3FNUZ": torch.float8_e4m3fnuz, "F8_E5M2FNUZ": torch.float8_e5m2fnuz},
    **{"F8_E8M0": torch.float8_e8m0fnu, "F4": torch.float4_e2m1fn_x2},
    **{f"F{bits}": getattr(torch, f"float{bits}") for bits in (16, 32, 64)},
    **{f"I{bits}": getattr(torch, f"int{bits}") for bits in (8, 16, 32, 64)},
    **{f"U{bits}": getattr(torch, f"uint{bits}") for bits in (8, 16, 32, 64)},
}
# Linux refuses a private mapping larger than memory without it. Python names it from 3.13.
_MAP_NORESERVE = 0x4000


def shards(files: Files) -> list[Path]:
    """The files that a list, an index or a folder stands for."""
    if not isinstance(files, str | PathLike):
        return list(dict.fromkeys(shard for each in files for shard in shards(each)))
    path = Path(files).absolute()
    if path.is_dir():
        # Saving a whole model over shards leaves their index behind.
        indexes = sorted(path.glob("*.safetensors.index.json"))
        named = [whole if (whole := _whole_file(index)).is_file() else index for index in indexes]
        if not (found := named or sorted(path.glob("*.safetensors"))):
            raise InvalidInputError(f"{path} has no .safetensors files")
        return shards(found)
    if not path.is_file():
        raise InvalidInputError(f"{path} is not a file or a folder")
    if path.suffix != ".json":
        return [path]
    try:
        names = set(json.loads(path.read_bytes())["weight_map"].values())
        listed = [path.parent / name for name in sorted(names)]
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError) as cause:
        raise InvalidInputError(f"{path} is not an index with a weight_map: {cause!r}") from None
    for shard in listed:
        if not shard.is_file():
            raise InvalidInputError(f"{path} lists {shard.name}, which is missing")
    return listed


def _whole_file(index: Path) -> Path:
    return index.with_name(index.name.removesuffix(".index.json"))


def tensors_in(files: Files) -> dict[str, tuple[Path, torch.Tensor]]:
    """Each tensor's file, and a tensor that maps it. Nothing but the headers is read."""
    found: dict[str, tuple[Path, torch.Tensor]] = {}
    for path in shards(files):
        listed = _core.safetensors(path)
        with path.open("rb") as file:
            mapping = mmap.mmap(file.fileno(), 0, flags=mmap.MAP_PRIVATE | _MAP_NORESERVE)
        for name, kind, shape, start, end in listed:
            if name in found:
                raise InvalidInputError(
                    f"{name} is in both {found[name][0]} and {path}; list one model's files"
                )
            if kind not in _TYPES:
                raise InvalidInputError(
                    f"{name} in {path} has the type {kind}, which PyTorch lacks"
                )
            if kind == "F4":
                shape[-1] //= 2
            if start == end:
                tensor = torch.empty(shape, dtype=_TYPES[kind], device="cpu")
            else:
                data = torch.frombuffer(mapping, dtype=torch.uint8, offset=start, count=end - start)
                tensor = data.view(_TYPES[kind]).view(shape)
            found[name] = path, tensor
    return found
