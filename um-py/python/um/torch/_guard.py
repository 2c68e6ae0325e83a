"""The tensor that stands for a paged weight, and leases it for each operation.

A `PagedTensor` has no memory of its own. The plain tensor at its address is given to an operation
only under a lease, and no alias of it is returned: a view of a paged tensor is a paged tensor.

`__torch_dispatch__` sees every operation, and alone is enough. `__torch_function__` is a short cut
for the few that models spend their time in.
"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.utils._pytree import tree_leaves, tree_map_only

from .. import _core
from .._errors import UnsupportedError
from ._block import Block, Geometry

# Given no `out` or `max_norm`, these write to no argument and return no alias of one.
_PURE = frozenset(
    [
        *(functional.linear, functional.embedding, functional.layer_norm, functional.rms_norm),
        *(functional.group_norm, torch.conv1d, torch.conv2d, torch.conv3d, torch.addmm),
        *(torch.matmul, torch.mul, torch.add, Tensor.matmul, Tensor.mul, Tensor.add),
    ]
)
_ADDRESS_TAKERS = frozenset(
    [
        Tensor.data_ptr,
        getattr(Tensor, "const_data_ptr", None),
        Tensor.__dlpack__,
        Tensor.__cuda_array_interface__.__get__,
    ]
)
_HOST_READERS = frozenset([Tensor.tolist, Tensor.numpy, Tensor.__array__])
_SET_DATA = Tensor.data.__set__
# These views set a flag on the tensor, which a geometry does not carry.
_FLAG_VIEWS = frozenset([torch.ops.aten._conj.default, torch.ops.aten._neg_view.default])
_is_tracing, _dispatch_modes = torch._C._get_tracing_state, torch._C._len_torch_dispatch_stack
_RESTORE_FIRST = "call um.torch.restore(model) first"
_NO_ADDRESS = (
    "a paged weight has an address only during a PyTorch operation on it; "
    f"use weight.clone(), or {_RESTORE_FIRST}"
)


class PagedTensor(Tensor):
    """An offloaded weight, or a view of one."""

    _block: Block
    _geometry: Geometry
    # The bytes that it spans, which for one expert of many are few of the block's.
    _part: _core.Buffer
    _plain: Tensor | None

    @staticmethod
    def __new__(cls: type["PagedTensor"], block: Block, geometry: Geometry) -> "PagedTensor":
        # Autograd gives a view its base's version counter, which an inference tensor cannot take.
        with torch.inference_mode(False):
            self = Tensor._make_wrapper_subclass(
                cls,
                geometry.shape,
                strides=geometry.strides,
                storage_offset=geometry.offset,
                dtype=geometry.dtype,
                device=block.site.device,
            )
        _bar_storage(self)
        self._block, self._geometry, self._plain = block, geometry, None
        self._part = block.buffer.part(*geometry.extent())
        return self

    def _open(self) -> tuple[_core.Lease, Tensor]:
        """Leases it to read, and gives the plain tensor to use until that lease is released."""
        site = self._block.site
        lease = site.lease(self._part, "read")
        if self._plain is None:
            # Made under a lease, because PyTorch may ask the driver about the address.
            with torch.inference_mode(False), torch._C.DisableTorchFunctionSubclass():
                storage = site.storage(lease, self._part.nbytes, holds=False)
                plain = self._geometry.over(storage, self._geometry.extent()[0])
                # matmul chooses its kernel by this flag, even with gradients off.
                self._plain = plain.requires_grad_(self.requires_grad)
        return lease, self._plain

    @classmethod
    def __torch_function__(
        cls,
        func: Callable[..., Any],
        types: tuple[type, ...],
        args: tuple[Any, ...] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        kwargs = kwargs or {}
        if (
            func in _PURE
            # Autograd, the tracer and dispatch modes may keep the tensors that they see.
            and not (torch.is_grad_enabled() or _is_tracing() or _dispatch_modes())
            and not (kwargs and ("out" in kwargs or kwargs.get("max_norm") is not None))
        ):
            leases: list[_core.Lease] = []
            try:
                args = tuple([_use(a, leases) if type(a) is cls else a for a in args])
                if kwargs:
                    kwargs = {
                        k: _use(a, leases) if type(a) is cls else a for k, a in kwargs.items()
                    }
                if leases:
                    return func(*args, **kwargs)
            finally:
                for lease in leases:
                    lease.release()
        elif func in _ADDRESS_TAKERS:
            raise UnsupportedError(_NO_ADDRESS)
        elif func in _HOST_READERS:
            return func(args[0].detach().clone(), *args[1:], **kwargs)
        elif func == _SET_DATA:
            return _set_data(*args)
        with torch._C.DisableTorchFunctionSubclass():
            return func(*args, **kwargs)

    @classmethod
    def __torch_dispatch__(
        cls,
        func: Any,
        types: tuple[type, ...],
        args: tuple[Any, ...] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        kwargs = kwargs or {}
        if func.is_view and func not in _FLAG_VIEWS and type(args[0]) is cls:
            # Such as `reshape` and `to`, which may turn out to be copies.
            if (result := func.decompose(*args, **kwargs)) is not NotImplemented:
                return result
            block = args[0]._block
            views = func(args[0]._geometry.over(block.twin), *args[1:], **kwargs)
            return tree_map_only(Tensor, lambda view: cls(block, Geometry.of(view)), views)
        return _run(func, args, kwargs)

    def __repr__(self, *, tensor_contents: object = None) -> str:
        return f"PagedTensor(shape={self._geometry.shape}, {self.dtype}, on {self.device})"

    def _ordinary(self) -> Tensor:
        """A copy that owes nothing to um, and is a parameter if this is."""
        clone = self.detach().clone()
        if isinstance(self, torch.nn.Parameter):
            return torch.nn.Parameter(clone, self.requires_grad)
        return clone

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        return memo.setdefault(id(self), self._ordinary())

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self._ordinary().__reduce_ex__(protocol)


def _bar_storage(tensor: PagedTensor) -> None:
    """Gives an exception, not a null pointer, to code that goes straight to the storage.

    Extensions do, and so does a plain tensor whose `data` is set to a paged one.
    """
    if bar := getattr(torch._C, "_set_storage_data_ptr_access_error_msg", None):
        with torch._C.DisableTorchFunctionSubclass():
            bar(tensor.untyped_storage()._cdata, _NO_ADDRESS)
    else:
        # A build without CUDA can bar only writable pointers.
        torch._C._set_throw_on_mutable_data_ptr(tensor)


def _use(tensor: PagedTensor, leases: list[_core.Lease]) -> Tensor:
    lease, plain = tensor._open()
    leases.append(lease)
    return plain


def _set_data(target: Tensor, value: Tensor) -> None:
    """Allows only the assignment that changes nothing, which `model.to(its_device)` makes."""
    if not (
        type(target) is type(value) is PagedTensor
        and (target._block, target._geometry) == (value._block, value._geometry)
    ):
        raise UnsupportedError(f"a paged weight cannot be moved, cast or rebound; {_RESTORE_FIRST}")


def _written(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Iterator[PagedTensor]:
    for position, formal in enumerate(func._schema.arguments):
        if formal.alias_info is not None and formal.alias_info.is_write:
            given = args[position] if position < len(args) else kwargs.get(formal.name)
            yield from (leaf for leaf in tree_leaves(given) if type(leaf) is PagedTensor)


def _run(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Runs any operation on plain tensors, under leases."""
    if torch.Tag.inplace_view in func.tags:
        raise UnsupportedError(f"{func} would rebind or reshape a paged weight; {_RESTORE_FIRST}")
    with ExitStack() as leases:
        # A write lease excludes all others, so it covers its block and serves every view of it.
        writable: dict[Block, torch.UntypedStorage] = {}
        for block in {tensor._block for tensor in _written(func, args, kwargs)}:
            lease = block.site.lease(block.buffer, "write")
            leases.callback(lease.release)
            writable[block] = block.site.storage(lease, block.buffer.nbytes, holds=False)
        lent: list[tuple[Tensor, PagedTensor]] = []

        def unwrap(tensor: PagedTensor) -> Tensor:
            if tensor._block in writable:
                plain = tensor._geometry.over(writable[tensor._block])
            else:
                lease, plain = tensor._open()
                leases.callback(lease.release)
            lent.append((plain, tensor))
            return plain

        def guard(result: Tensor) -> Tensor:
            # A schema need not declare an alias: `_unsafe_view` does not.
            for plain, tensor in lent:
                if result is plain:
                    return tensor
            for plain, tensor in lent:
                if torch._C._is_alias_of(result, plain):
                    if result.is_conj() or result.is_neg():
                        return result.clone()
                    start = 0 if tensor._block in writable else tensor._geometry.extent()[0]
                    return PagedTensor(tensor._block, Geometry.of(result, start))
            return result

        args, kwargs = tree_map_only(PagedTensor, unwrap, (args, kwargs))
        return tree_map_only(Tensor, guard, func(*args, **kwargs))
