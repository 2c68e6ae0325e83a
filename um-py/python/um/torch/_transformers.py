"""Letting transformers read a model's files, so that its rules are the only ones."""

import copy
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from os import PathLike
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from .. import _core
from .._errors import InvalidInputError, UnsupportedError
from . import _safetensors
from ._shelf import Shelf


def is_pretrained_model(model: nn.Module) -> bool:
    library = sys.modules.get("transformers")
    return library is not None and isinstance(model, library.PreTrainedModel)


@contextmanager
def naming_damaged_files(folder: object) -> Iterator[None]:
    """The safetensors package does not say which file it could not read."""
    try:
        yield
    except Exception as error:
        if type(error).__name__ == "SafetensorError" and isinstance(folder, str | PathLike):
            for path in sorted(Path(folder).glob("*.safetensors")):
                _core.safetensors(path)
        raise


class Twin:
    """A model of the same class and configuration, as `from_pretrained` loads it from the files."""

    def __init__(self, model: Any, files: _safetensors.Files, shelf: Shelf) -> None:
        self._model = model
        settings = {
            "config": model.config,
            "dtype": model.dtype,
            "ignore_mismatched_sizes": True,
            "output_loading_info": True,
        }
        load, loaded = type(model).from_pretrained, None
        with shelf.collecting(), torch.device("cpu"), naming_damaged_files(files):
            if isinstance(files, str | PathLike) and Path(files).is_dir():
                self._folder = Path(files)
                try:
                    loaded = load(files, **settings)
                except (OSError, ValueError, KeyError):
                    # Its files have other names, or else listing them says what is wrong.
                    _safetensors.shards(files)
            if loaded is None:
                tensors = _safetensors.tensors_in(files)
                self._folder = next((path.parent for path, _ in tensors.values()), Path("/"))
                state = {name: tensor for name, (_, tensor) in tensors.items()}
                loaded = load(None, state_dict=state, **settings)
        self._twin, report = loaded
        if getattr(self._twin, "hf_quantizer", None) is not None:
            raise UnsupportedError(
                "loading a quantized checkpoint changes the model's layers; "
                "use um.torch.from_pretrained"
            )
        self._absent = {*report["missing_keys"], *(name for name, *_ in report["mismatched_keys"])}
        self._generation = self._generation_config()

    def tensors(self) -> dict[str, Tensor]:
        """What the files gave it, by the model's names. Tied ones are one object."""
        state = self._twin.state_dict(keep_vars=True)
        return {name: tensor for name, tensor in state.items() if name not in self._absent}

    def _generation_config(self) -> Any:
        """The folder's, with any changes that have been made to the model's."""
        from transformers import GenerationConfig

        path = self._folder / "generation_config.json"
        if not (self._model.can_generate() and path.is_file()):
            return None
        try:
            merged = GenerationConfig.from_pretrained(self._folder)
        except (OSError, ValueError) as cause:
            raise InvalidInputError(f"cannot read {path}: {cause}") from None
        default = vars(GenerationConfig.from_model_config(self._model.config))
        for name, value in vars(self._model.generation_config).items():
            if not name.startswith("_") and value != default.get(name):
                setattr(merged, name, copy.deepcopy(value))
        return merged

    def hand_over(self) -> None:
        """Gives the model what loading has settled, other than its weights."""
        if self._generation is not None:
            self._model.generation_config = self._generation
        for name in ("all_tied_weights_keys", "_weight_conversions"):
            if hasattr(self._twin, name):
                setattr(self._model, name, getattr(self._twin, name))
