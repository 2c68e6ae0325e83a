"""Keeps torch.compile's CUDA graphs working under the allocator that `um exec` chooses.

Inductor's graph trees need PyTorch's own pool. Its plain graphs do not, and no variable selects
them. PyTorch calls `prepare` when it is imported, long before Inductor's settings are.
"""

from __future__ import annotations

import importlib.util
import sys
from importlib.machinery import ModuleSpec
from types import ModuleType

SETTINGS = "torch._inductor.config"


class PlainGraphs:
    """An import hook that changes one setting as its module is loaded."""

    def find_spec(self, name: str, *_: object) -> ModuleSpec | None:
        if name != SETTINGS:
            return None
        sys.meta_path.remove(self)  # type: ignore[arg-type]
        spec = importlib.util.find_spec(name)
        if spec and spec.loader:
            load = spec.loader.exec_module

            def load_and_set(module: ModuleType) -> None:
                load(module)
                module.triton.cudagraph_trees = False

            spec.loader.exec_module = load_and_set  # type: ignore[method-assign]
        return spec


def prepare() -> None:
    sys.meta_path.insert(0, PlainGraphs())  # type: ignore[arg-type]
