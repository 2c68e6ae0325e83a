"""Letting transformers read a model's files, so that its rules are the only ones."""

import functools
import json
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from os import PathLike
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from .. import _core
from .._errors import InvalidInputError, UnsupportedError
from . import _safetensors
from ._shelf import Shelf

_SETTINGS = ("config.json", "generation_config.json")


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
        load = functools.partial(
            type(model).from_pretrained,
            config=model.config,
            dtype=model.dtype,
            ignore_mismatched_sizes=True,
            output_loading_info=True,
        )
        with shelf.collecting(), torch.device("cpu"), naming_damaged_files(files):
            loaded = None
            if isinstance(files, str | PathLike) and Path(files).is_dir():
                # Then its files have other names, or listing them says what is wrong.
                with suppress(OSError, ValueError, KeyError):
                    loaded = load(files)
            if loaded is None:
                with tempfile.TemporaryDirectory() as folder:
                    _link_as_checkpoint(files, Path(folder), model.config)
                    loaded = load(folder)
        self._twin, report = loaded
        if getattr(self._twin, "hf_quantizer", None) is not None:
            raise UnsupportedError(
                "loading a quantized checkpoint changes the model's layers; "
                "use um.torch.from_pretrained"
            )
        self._absent = {*report["missing_keys"], *(name for name, *_ in report["mismatched_keys"])}

    def tensors(self) -> dict[str, Tensor]:
        """What the files gave it, by the model's names. Tied ones are one object."""
        state = self._twin.state_dict(keep_vars=True)
        return {name: tensor for name, tensor in state.items() if name not in self._absent}

    def hand_over(self) -> None:
        """Gives the model what loading has settled, other than its weights."""
        if self._model.can_generate():
            own, settings = self._model.generation_config, self._twin.generation_config
            # What the user has changed stays.
            default = vars(type(own).from_model_config(self._model.config))
            for name, value in vars(own).items():
                if not name.startswith("_") and value != default.get(name):
                    setattr(settings, name, value)
            self._model.generation_config = settings
        for name in ("all_tied_weights_keys", "_weight_conversions"):
            if hasattr(self._twin, name):
                setattr(self._model, name, getattr(self._twin, name))


def _link_as_checkpoint(files: _safetensors.Files, folder: Path, config: Any) -> None:
    """Makes a folder as transformers saves one, of links to files and to their settings."""
    paths = {name: path for name, (path, _) in _safetensors.tensors_in(files).items()}
    links = {path: f"{at}.safetensors" for at, path in enumerate(dict.fromkeys(paths.values()))}
    if not links:
        raise InvalidInputError(f"there are no tensors in {files}")
    index = {"metadata": {}, "weight_map": {name: links[path] for name, path in paths.items()}}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    home = next(iter(links)).parent
    links |= {home / name: name for name in _SETTINGS if (home / name).is_file()}
    if home / "config.json" not in links:
        config.save_pretrained(folder)
    for path, name in links.items():
        (folder / name).symlink_to(path)
