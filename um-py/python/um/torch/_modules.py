"""Keeping `nn.Module`'s own methods right on an offloaded model.

Everything here is attached to the modules, and so to their deep copies. It acts only on weights
that are offloaded, which a copy's are not.
"""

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
    hooks = [
        module.register_state_dict_post_hook(_copy_state),
        module.register_load_state_dict_pre_hook(_check_writable),
    ]
    overrides: dict[str, object] = {"_apply": _GuardedApply(module, recast)}
    if isinstance(module, nn.RNNBase):
        # It would move the weights into one allocation of PyTorch's. cuDNN copies them instead.
        overrides["flatten_parameters"] = _do_nothing
        warnings.filterwarnings("ignore", "RNN module weights are not part of single contiguous")
    vars(module).update(overrides)
    names, weak = list(overrides), weakref.ref(module)

    def detach() -> None:
        for hook in hooks:
            hook.remove()
        if (module := weak()) is not None:
            for name in names:
                del vars(module)[name]

    return detach


def _do_nothing() -> None:
    pass


class _GuardedApply:
    """`Module._apply`, which `to` and `half` use, looking at every weight before it changes any."""

    def __init__(self, module: nn.Module, recast: Recast | None = None) -> None:
        self._module, self._recast = weakref.ref(module), recast

    def __reduce__(self) -> tuple[Any, ...]:
        return _GuardedApply, (self._module(),)

    def __call__(self, convert: Conversion, *args: Any, **kwargs: Any) -> Any:
        module: Any = self._module()
        offloaded = set()
        changes: dict[str | None, str] = {}
        for weight in declared(module):
            if any(map(locate, inner_tensors(weight.get()))):
                offloaded.add(id(weight.get()))
                changes.setdefault(_change(weight.get(), convert), weight.names[0])
        changes.pop(None, None)
        if not changes:
            return type(module)._apply(
                module,
                lambda each: each if id(each) in offloaded else convert(each),
                *args,
                **kwargs,
            )
        if list(changes) == ["cast"] and self._recast and self._recast(module, convert):
            return module
        change, name = next(iter(changes.items()))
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


def _copy_state(module: nn.Module, state: dict[str, Any], prefix: str, metadata: object) -> None:
    """Gives `state_dict()` ordinary CPU tensors, which any saver can take. Tied ones stay tied."""
    own = module._parameters | module._buffers
    # With keep_vars=True an entry is the weight itself, as was asked.
    kept = {id(each) for weight in own.values() for each in (weight, *inner_tensors(weight))}

    def copy(tensor: Tensor) -> Tensor:
        if (place := locate(tensor)) is None:
            return tensor.cpu()
        block, geometry = place
        storage = block.last_copy() if block.last_copy else None
        tensors = (each for each in state.values() if type(each) is Tensor)
        if storage is None or not any(each.untyped_storage() is storage for each in tensors):
            storage = block.copy()
            block.last_copy = weakref.ref(storage)
        return geometry.over(storage)

    for key in list(itertools.takewhile(lambda key: key.startswith(prefix), reversed(state))):
        entry = state[key]
        mine = key.removeprefix(prefix).partition(".")[0] in own and id(entry) not in kept
        if mine and (locate(entry) or is_wrapper(entry)):
            state[key] = rebuilt(entry, copy)
