"""Keeping `nn.Module`'s own methods right on an offloaded model.

Everything here is attached to the modules, and so to their deep copies. It acts only on weights
that are offloaded, which a copy's are not.
"""

import functools
import itertools
import warnings
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from .._errors import ReadOnlyError, UnsupportedError
from ._guard import READ_ONLY, RESTORE_FIRST, PagedTensor
from ._weights import declared, inner_tensors, is_wrapper, locate, rebuilt, weights_of

Conversion = Callable[[Tensor], Tensor]
# Casts a whole model's weights and says so, or says that it cannot.
Recast = Callable[[nn.Module, Conversion], bool]


def attach(module: nn.Module, recast: Recast) -> Callable[[], None]:
    """Guards a module that has offloaded weights in or below it. The result undoes that."""
    hook = module.register_load_state_dict_pre_hook(_check_writable)
    overrides: dict[str, object] = {
        "_apply": _Method(functools.partial(_apply, recast), module),
        "_save_to_state_dict": _Method(_save_copies, module),
    }
    if isinstance(module, nn.RNNBase):
        # It would move the weights into one allocation of PyTorch's. cuDNN copies them instead.
        overrides["flatten_parameters"] = _do_nothing
        warnings.filterwarnings("ignore", "RNN module weights are not part of single contiguous")
    vars(module).update(overrides)
    names, weak = list(overrides), weakref.ref(module)

    def detach() -> None:
        hook.remove()
        if (module := weak()) is not None:
            for name in names:
                del vars(module)[name]

    return detach


def _do_nothing() -> None:
    pass


class _Method:
    """A function bound to one module. It is weak, so that a dropped model is freed at once."""

    def __init__(self, function: Callable[..., Any], module: nn.Module) -> None:
        self._function, self._module = function, weakref.ref(module)

    def __reduce__(self) -> tuple[Any, ...]:
        return _Method, (self._function, self._module())

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._function(self._module(), *args, **kwargs)


def _is_offloaded(tensor: Tensor | None) -> bool:
    return any(map(locate, inner_tensors(tensor)))


def _apply(
    recast: Recast, module: nn.Module, convert: Conversion, *args: Any, **kwargs: Any
) -> Any:
    """What `to` and `half` use. It looks at every weight before it changes any."""
    offloaded = {
        id(weight.get()): weight for weight in declared(module) if _is_offloaded(weight.get())
    }
    changes = {_change(weight.get(), convert): weight.names[0] for weight in offloaded.values()}
    changes.pop(None, None)
    if not changes:
        return type(module)._apply(
            module, lambda each: each if id(each) in offloaded else convert(each), *args, **kwargs
        )
    if list(changes) == ["cast"] and recast(module, convert):
        return module
    change, name = changes.popitem()
    raise UnsupportedError(f"the offloaded weight {name} cannot be {change}; {RESTORE_FIRST}")


def _change(weight: Tensor, convert: Conversion) -> str | None:
    """What a conversion would do to a weight, found by trying it on a tiny one."""
    whole = torch.empty_strided(weight.shape, weight.stride(), dtype=weight.dtype, device="meta")
    probe = torch.empty_like(whole[(slice(2),) * whole.ndim], device=weight.device)
    address = probe.data_ptr()
    if (result := convert(probe)).device != probe.device:
        return "moved"
    if result.dtype != probe.dtype:
        return "cast"
    return None if result.data_ptr() == address else "rearranged"


def _check_writable(
    module: nn.Module, state: dict[str, Any], prefix: str, metadata: dict[str, Any], *_: object
) -> None:
    """Refuses `load_state_dict` before it has copied anything."""
    if metadata.get("assign_to_params_buffers"):
        return
    for weight in weights_of(module):
        if type(tensor := weight.get()) is PagedTensor and tensor._block.buffer.read_only:
            # An inner tensor is loaded under its own name, or under its wrapper's.
            inner = not isinstance(weight.slots[0][0], nn.Module)
            names = weight.names + [name.rpartition(".")[0] for name in weight.names if inner]
            if any(prefix + name in state for name in names):
                raise ReadOnlyError(f"{prefix}{weight.names[0]} {READ_ONLY}")


def _save_copies(module: nn.Module, state: dict[str, Any], prefix: str, keep_vars: bool) -> None:
    """Gives `state_dict()` ordinary CPU tensors, which any saver can take. Tied ones stay tied."""
    save = type(module)._save_to_state_dict
    # A layer that takes its quantized weight apart expects ordinary tensors inside.
    takes_apart = save is not nn.Module._save_to_state_dict
    made: list[Tensor] = []

    def copy(tensor: Tensor) -> Tensor:
        if (place := locate(tensor)) is None:
            return tensor.cpu()
        block, geometry = place
        storage = block.last_copy() if block.last_copy else None
        tensors = (each for each in itertools.chain(made, state.values()) if type(each) is Tensor)
        if storage is None or not any(each.untyped_storage() is storage for each in tensors):
            storage = block.copy()
            block.last_copy = weakref.ref(storage)
        made.append(geometry.over(storage))
        return made[-1]

    def saved(name: str, tensor: Tensor | None) -> Tensor | None:
        wanted = not keep_vars or (takes_apart and is_wrapper(tensor))
        if wanted and _is_offloaded(tensor) and name not in module._non_persistent_buffers_set:
            return rebuilt(tensor, copy)
        return tensor

    stand_in = object.__new__(type(module))
    vars(stand_in).update(vars(module))
    for table in ("_parameters", "_buffers"):
        vars(stand_in)[table] = {
            name: saved(name, each) for name, each in vars(module)[table].items()
        }
    save(stand_in, state, prefix, keep_vars)
