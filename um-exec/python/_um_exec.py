"""Keeps torch.compile working under the allocator that `um exec` chooses.

Inductor's CUDA graphs need PyTorch's own pool, and no variable turns them off. PyTorch calls
`prepare` when it is imported, long before Inductor's settings are.
"""

from __future__ import annotations

import contextlib
import importlib.util
import sys
from importlib.machinery import ModuleSpec
from types import ModuleType

SETTINGS = "torch._inductor.config"


class WithoutGraphs:
    """An import hook that forces one setting as its module is loaded."""

    def find_spec(self, name: str, *_: object) -> ModuleSpec | None:
        if name != SETTINGS:
            return None
        sys.meta_path.remove(self)
        spec = importlib.util.find_spec(name)
        if spec and spec.loader:
            load = spec.loader.exec_module

            def load_and_set(module: ModuleType) -> None:
                load(module)
                # A forced value outranks the one that a mode such as "reduce-overhead" sets.
                with contextlib.suppress(AttributeError, KeyError):
                    if sys.modules["torch"].cuda.get_allocator_backend() == "cudaMallocAsync":
                        module._config["triton.cudagraphs"].env_value_force = False

            spec.loader.exec_module = load_and_set  # type: ignore[method-assign]
        return spec


def prepare() -> None:
    sys.meta_path.insert(0, WithoutGraphs())
