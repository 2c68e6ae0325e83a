"""The two ways in: a model that exists, and one that is still in its files."""

import importlib
from os import PathLike
from typing import Any

import torch
from torch import nn

from .._errors import InvalidInputError
from .._manager import Manager
from .._numbers import Size
from . import _files
from ._offload import Model, components, page, rearranging, restore
from ._safetensors import Files
from ._shelf import Shelf
from ._site import Target
from ._survey import check_filled, check_new
from ._transformers import naming_damaged_files
from ._weights import declared


def offload(
    model: Model,
    budget: Size | None = None,
    *,
    manager: Manager | None = None,
    files: Files | None = None,
    device: int | None = None,
) -> Model:
    """Puts a model on the GPU, with at most `budget` of its weights there at once.

    The model, or diffusers pipeline, is changed in place and returned. Models that are given one
    `manager` share its budget. With `files` (safetensors files, their index or their folder) the
    weights are paged from there, and the model may be a meta model. `device` is a CUDA ordinal.
    With no GPU, the model runs on the CPU under the simulator.
    """
    target, whole = Target(budget, manager, device), nn.ModuleList(components(model))
    for weight in declared(whole):
        target.expect(weight.slots[0][0], weight.get())
    if files is None:
        _page_all(model, target, from_files=False)
        return model
    if not isinstance(model, nn.Module):
        raise InvalidInputError("files= is for one model; load a pipeline with from_pretrained")
    check_new(model)
    with rearranging(), _files.loaded(model, files, Shelf(target)):
        _page_all(model, target, from_files=True)
    return model


def from_pretrained(
    name_or_folder: str | PathLike[str],
    cls: Any = None,
    budget: Size | None = None,
    *,
    manager: Manager | None = None,
    device: int | None = None,
    **kwargs: Any,
) -> Any:
    """What `cls.from_pretrained(name_or_folder, **kwargs)` gives, offloaded.

    `cls` is a class of transformers or diffusers, and by default `AutoModelForCausalLM`. Tensors
    that it leaves as they are in the files are paged from there. Those that it converts go to um's
    memory one at a time. `budget`, `manager` and `device` are as for `offload`.
    """
    target = Target(budget, manager, device)
    if kwargs.get("device_map") is not None:
        raise InvalidInputError("leave out device_map: um places the weights, within the budget")
    if cls is None:
        cls = importlib.import_module("transformers").AutoModelForCausalLM
    if not callable(getattr(cls, "from_pretrained", None)):
        raise TypeError(f"cls must be a class with a from_pretrained method, not {cls!r}")
    with (
        torch.inference_mode(False),
        Shelf(target).collecting(),
        naming_damaged_files(name_or_folder),
    ):
        loaded = cls.from_pretrained(name_or_folder, **kwargs)
    # With output_loading_info=True, the model comes first.
    _page_all(loaded[0] if isinstance(loaded, tuple) else loaded, target, from_files=True)
    return loaded


def _page_all(model: Any, target: Target, *, from_files: bool) -> None:
    parts = components(model)
    for part in parts:
        check_new(part)
        check_filled(part)
    done = []
    try:
        for part in parts:
            origin = next((weight.device for weight in part.parameters()), "cpu")
            check_new(part)
            page(part, target.site(), from_files=from_files, in_pipeline=part is not model)
            done.append((part, origin))
    except BaseException:
        for part, origin in done:
            restore(part, origin)
        raise
