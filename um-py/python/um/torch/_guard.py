"""The tensor that stands for a paged weight, and leases it for each operation.

A `PagedTensor` has no memory of its own. The plain tensor at its address is given to an operation
only under a lease, and no alias of it is returned: a view of a paged tensor is a paged tensor.

`__torch_dispatch__` sees every operation. `__torch_function__` is native code, a short cut for the
few that models spend their time in, and it hands the rest to `_call`.
"""

import functools
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from .. import _core
from .._errors import ReadOnlyError, UnsupportedError
from . import _effects
from ._block import Block, Geometry, same_bits, storage_at
from ._site import Access, Site

Function = TypeVar("Function", bound=Callable[..., Any])

aten = torch.ops.aten

# Given no `out`, these write to no argument and return no alias of one.
_PURE = frozenset(
    [
        *(functional.linear, functional.layer_norm, functional.rms_norm, functional.group_norm),
        *(torch.conv1d, torch.conv2d, torch.conv3d, torch.conv_transpose1d, torch.conv_transpose2d),
        *(torch.addmm, torch.mm, torch.bmm, torch.matmul, torch.mul, torch.add),
        *(Tensor.matmul, Tensor.mul, Tensor.add),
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
_FREEZERS = frozenset([Tensor.requires_grad_, Tensor.requires_grad.__set__])
# On a GPU these look at their weights' storage before they dispatch anything.
_RECURRENT = frozenset([torch.lstm, torch.gru, torch.rnn_tanh, torch.rnn_relu])
_SET_DATA = Tensor.data.__set__
# These views set a flag on the tensor, which a geometry does not carry.
_FLAG_VIEWS = frozenset([aten._conj.default, aten._neg_view.default])
# A table of at most this many pages is leased whole, which needs no wait for the indices.
_WHOLE_TABLE_PAGES = 2
# Rows of a file are read on the host if they come to at most this share of a page.
_FEW_ROWS_SHARE = 4

RESTORE_FIRST = "call um.torch.restore(model) first"
READ_ONLY = (
    "is paged from its file, and cannot be written; "
    "call um.torch.restore(model), and offload it again to page it from memory"
)
_NO_ADDRESS = (
    "a paged weight has an address only during a PyTorch operation on it; use weight.clone(), "
    f"or {RESTORE_FIRST}. For torch.compile and custom kernels, run the program under `um exec`"
)


def _uncompiled(function: Function) -> Function:
    """Hides a function and its callees from `torch.compile`, which knows nothing of leases.

    Unlike `torch.compiler.disable`, it costs nothing in a call, and does not import the compiler.
    """
    frames = torch._C._dynamo.eval_frame
    skip = frames._FrameAction.SKIP
    frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(skip, skip))
    return function


@_uncompiled
def _call(func: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any] | None) -> Any:
    """`__torch_function__`, for the calls that its short cut leaves."""
    kwargs = kwargs or {}
    if func in _ADDRESS_TAKERS:
        raise UnsupportedError(_NO_ADDRESS)
    if func in _HOST_READERS:
        return func(args[0].detach().clone(), *args[1:], **kwargs)
    if func == _SET_DATA:
        return _set_data(*args)
    if func in _FREEZERS:
        vars(args[0]).pop("_operand", None)
    elif func in _RECURRENT:
        args = _mapped(args, PagedTensor, Tensor.clone)
    # Autocast would keep its cast of every weight until its block ends.
    keeps_casts = torch.is_autocast_cache_enabled()
    torch.set_autocast_cache_enabled(False)
    try:
        with torch._C.DisableTorchFunctionSubclass():
            return func(*args, **kwargs)
    finally:
        torch.set_autocast_cache_enabled(keeps_casts)


class PagedTensor(Tensor):
    """An offloaded weight, or a view of one."""

    _block: Block
    _geometry: Geometry
    # The bytes that it spans, which for one expert of many are few of the block's.
    _part: _core.Buffer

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
                device=block.place.device,
            )
        _bar_storage(self)
        self._block, self._geometry = block, geometry
        self._part = block.buffer.part(*geometry.extent())
        return self

    def _at(self, address: int) -> Tensor:
        """The plain tensor, given where its bytes are."""
        storage = storage_at(address, self._part.nbytes, self._block.place.device)
        with torch.inference_mode(False), torch._C.DisableTorchFunctionSubclass():
            plain = self._geometry.over(storage, self._geometry.extent()[0])
            # matmul chooses its kernel by this flag, even with gradients off. Autocast keeps its
            # casts of tensors that have it, unless they are views.
            with torch.no_grad():
                return plain.requires_grad_(self.requires_grad)[...]

    @functools.cached_property
    @_uncompiled
    def _operand(self) -> _core.Operand | None:
        """What the short cut needs. On a device, paging never changes an address."""
        if not isinstance(site := self._block.place, Site) or self._is_one_expert():
            return None
        plain = self._at(self._part.address(site.index))
        return _core.Operand(self._part, site.index, site.stream, plain)

    def _is_one_expert(self) -> bool:
        return 0 < self._part.nbytes <= self._block.expert_bytes < self._block.buffer.nbytes

    def _open_expert(self, args: tuple[Any, ...]) -> tuple[Access, Tensor]:
        """Like `_open`, by index: the order of experts tells nothing of the next one."""
        inputs = (each for each in args if type(each) is Tensor and each.ndim > 1)
        reads = _effects.reads_for(max((each.shape[-2] for each in inputs), default=1))
        lease = self._block.site.lease_rows(
            self._part, np.zeros(reads, np.int64), self._part.nbytes
        )
        return lease, self._at(lease.address)

    def _open(self) -> tuple[Access, Tensor]:
        """Leases it to read, and gives the plain tensor to use until that lease is released."""
        operand, lease = self._operand, self._block.place.lease(self._part, "read")
        return lease, operand.plain if operand else self._at(lease.address)

    def _open_rows(self, func: Any, args: tuple[Any, ...]) -> tuple[Access, Tensor]:
        """Like `_open`, for a call that reads only some of its rows."""
        site, geometry, nbytes = self._block.site, self._geometry, self._part.nbytes
        if nbytes > _WHOLE_TABLE_PAGES * site.manager.page_size and (operand := self._operand):
            count, row_bytes = geometry.shape[0], geometry.strides[0] * geometry.dtype.itemsize
            # If it is some columns of a table, the table's rows start before its own.
            start = min(geometry.extent()[0], self._block.buffer.nbytes - count * row_bytes)
            if start >= 0 and nbytes <= count * row_bytes:
                table = self._block.buffer.part(start, start + count * row_bytes)
                rows = _effects.rows_read(func, args, count)
                return site.lease_rows(table, rows, row_bytes), operand.plain
        return self._open()

    def _embed_from_file(self, args: tuple[Any, ...]) -> Tensor | None:
        """`embedding` of a few rows of a file. A lease would take a whole frame for each."""
        indices, page = args[1], self._block.site.manager.page_size
        if not (
            self._block.buffer.read_only
            and self._part.nbytes > _WHOLE_TABLE_PAGES * page
            and self.ndim == 2
            and self.is_contiguous()
            and indices.dtype in (torch.int32, torch.int64)
            and indices.device == self.device
        ):
            return None
        count, width = self._geometry.shape
        row_bytes = width * self.dtype.itemsize
        if not 0 < indices.numel() * row_bytes <= page // _FEW_ROWS_SHARE:
            return None
        rows = _effects.rows_read(aten.embedding.default, args, count)
        read = torch.frombuffer(self._part.read_rows(rows.tobytes(), row_bytes), dtype=self.dtype)
        return read.view(*indices.shape, width).to(self.device, copy=True)

    # The tracer and dispatch modes may keep the tensors that they see.
    __torch_function__ = _core.Shortcut(
        _PURE,
        _call,
        torch.is_grad_enabled,
        [torch._C._get_tracing_state, torch._C._len_torch_dispatch_stack],
    )

    @classmethod
    @_uncompiled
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
            return _mapped(views, Tensor, lambda view: cls(block, Geometry.of(view)))
        if func is aten.embedding.default and type(args[0]) is cls:
            result = args[0]._embed_from_file(args)
            return _run(func, args, kwargs) if result is None else result
        if func is aten.record_stream.default:
            # Work on that stream reaches the weight only under leases of its own.
            return None
        if torch.Tag.inplace_view in func.tags:
            raise UnsupportedError(
                f"{func} would rebind or reshape a paged weight; {RESTORE_FIRST}"
            )
        return (_communicate if _effects.is_collective(func) else _run)(func, args, kwargs)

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


def _set_data(target: Tensor, value: Tensor) -> None:
    """Allows only the assignment that changes nothing, which `weight.data += x` ends with."""
    if not (
        type(target) is type(value) is PagedTensor
        and (target._block, target._geometry) == (value._block, value._geometry)
    ):
        raise UnsupportedError(f"a paged weight cannot be moved, cast or rebound; {RESTORE_FIRST}")


def _mapped(value: Any, kind: type, change: Callable[[Any], Any]) -> Any:
    """An operation's arguments or results, with those of a `kind` changed."""
    if type(value) in (list, tuple):
        return type(value)([_mapped(each, kind, change) for each in value])
    if type(value) is dict:
        return {name: _mapped(each, kind, change) for name, each in value.items()}
    return change(value) if isinstance(value, kind) else value


def _written(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Iterator[PagedTensor]:
    for argument in _effects.written(func, args, kwargs):
        found: list[PagedTensor] = []
        _mapped(argument, PagedTensor, found.append)
        yield from found


def _run(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Runs any operation on plain tensors, under leases."""
    leases: list[Access] = []
    # A write lease excludes all others, so it covers its block and serves every view of it.
    writable: dict[Block, torch.UntypedStorage] = {}
    lent: list[tuple[Tensor, PagedTensor]] = []

    def lend(tensor: PagedTensor, opened: tuple[Access, Tensor] | None = None) -> Tensor:
        if tensor._block in writable:
            plain = tensor._geometry.over(writable[tensor._block])
        else:
            if opened is None and tensor._is_one_expert():
                opened = tensor._open_expert(args)
            lease, plain = opened or tensor._open()
            leases.append(lease)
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

    try:
        for block in {tensor._block for tensor in _written(func, args, kwargs)}:
            if block.buffer.read_only:
                raise ReadOnlyError(f"this weight {READ_ONLY}")
            leases.append(block.place.lease(block.buffer, "write"))
            writable[block] = storage_at(
                leases[-1].address, block.buffer.nbytes, block.place.device
            )
        at = _effects.table_position(func, args)
        if at is not None and type(table := args[at]) is PagedTensor:
            args = (*args[:at], lend(table, table._open_rows(func, args)), *args[at + 1 :])
        args, kwargs = _mapped((args, kwargs), PagedTensor, lend)
        return _mapped(func(*args, **kwargs), Tensor, guard)
    finally:
        # One that an exception here leaves open ends when it is dropped.
        while leases:
            leases.pop().release()


def _communicate(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Runs a collective on copies, which it may keep. What it writes is in place on return."""
    targets = list(_written(func, args, kwargs))
    if targets and not _effects.can_finish(func):
        raise UnsupportedError(
            "a paged weight cannot be received in a batch, or from a rank that is not named; "
            "receive into a clone, and copy that"
        )
    copies: dict[int, Tensor] = {}

    def copy(tensor: PagedTensor) -> Tensor:
        return copies.setdefault(id(tensor), tensor.clone())

    args, kwargs = _mapped((args, kwargs), PagedTensor, copy)
    result = func(*args, **kwargs)
    if targets:
        result = _effects.finish(func, result, [copies[id(target)] for target in targets])
    for target in targets:
        # The root of a broadcast writes nothing, so its weights may be in files.
        if not (target._block.buffer.read_only and same_bits(target, copies[id(target)])):
            target.copy_(copies[id(target)])
    originals = {id(copies[id(target)]): target for target in targets}
    return _mapped(result, Tensor, lambda tensor: originals.get(id(tensor), tensor))
