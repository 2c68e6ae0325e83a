"""What PyTorch's operations do to their arguments, beyond what their schemas say."""

import functools
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

aten = torch.ops.aten

_LOOKUPS = frozenset(
    [aten.embedding, aten.embedding_bag, aten._embedding_bag, aten._embedding_bag_forward_only]
)
_GROUPED_PRODUCTS = frozenset(["aten::_grouped_mm", "transformers::grouped_mm_fallback"])
# A product reads a matrix about once for this many rows of its input.
_INPUTS_IN_TILE = 128


def is_collective(func: Any) -> bool:
    """Whether it may go on using its arguments after it returns."""
    return func.namespace in ("c10d", "_c10d_functional")


@functools.cache
def _written_formals(func: Any) -> list[tuple[int, str]]:
    def writes(formal: Any) -> bool:
        if func.namespace == "c10d":
            return not formal.name.startswith("input") and func._schema.name != "c10d::send"
        return formal.alias_info is not None and formal.alias_info.is_write

    return [(at, formal.name) for at, formal in enumerate(func._schema.arguments) if writes(formal)]


def written(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Iterator[Any]:
    """The arguments that a call may write."""
    for position, name in _written_formals(func):
        yield args[position] if position < len(args) else kwargs.get(name)
    # The normalisations update their running statistics while training, and do not declare it.
    if "_norm" in func._schema.name and "backward" not in func._schema.name:
        given = dict(zip((each.name for each in func._schema.arguments), args, strict=False))
        if given.get("training", given.get("use_input_stats", True)):
            yield [given.get("running_mean"), given.get("running_var")]


def can_finish(func: Any) -> bool:
    """Whether `finish` can wait for a collective, and leave its caller all that it may ask for."""
    batching = torch.distributed.distributed_c10d._world.pg_coalesce_state
    return not batching and func._schema.name != "c10d::recv_any_source_"


def finish(func: Any, result: Any, outputs: list[Tensor]) -> Any:
    """Orders what follows after a collective that writes `outputs`, and gives its result."""
    if func.namespace != "c10d":
        for output in outputs:
            torch.ops._c10d_functional.wait_tensor(output)
        return result
    boxed = result[-1] if isinstance(result, tuple) else result
    # There is no work if the collective was queued on the current stream.
    if isinstance(boxed, torch.ScriptObject) and (work := torch.distributed.Work.unbox(boxed)):
        work.wait()
    if func._schema.name != "c10d::recv_":
        return result
    # With Gloo, a second wait would be for another message.
    done = torch.futures.Future()
    done.set_result(None)
    return torch._C._distributed_c10d._create_work_from_future(done).boxed()


def table_position(func: Any, args: tuple[Any, ...]) -> int | None:
    """The position of the argument that the call reads only some rows of, if there is one."""
    packet = func.overloadpacket
    if packet in _LOOKUPS:
        return 0
    if func is aten.index_select.default:
        return 0 if args[1] in (0, -args[0].ndim) else None
    if func is aten.index.Tensor:
        first = args[1][0] if args[1] else None
        return 0 if first is not None and first.dtype in (torch.int32, torch.int64) else None
    if func._schema.name in _GROUPED_PRODUCTS and len(args) > 2 and args[2] is not None:
        # Rows of the input up to each offset meet one matrix of the stack.
        return 1 if (args[0].ndim, args[1].ndim) == (2, 3) else None
    return None


def reads_for(inputs: int) -> int:
    """About how often a product reads its matrix, for this many rows of input."""
    return max(1, -(-inputs // _INPUTS_IN_TILE))


def rows_read(func: Any, args: tuple[Any, ...], count: int) -> NDArray[np.int64]:
    """Which of that argument's `count` rows, once for each read. It waits for their numbers."""
    if func._schema.name in _GROUPED_PRODUCTS:
        inputs = np.diff(_numbers(args[2]), prepend=0)[:count].clip(0)
        return np.repeat(np.arange(len(inputs)), -(-inputs // _INPUTS_IN_TILE))
    least = 0
    if func is aten.index.Tensor:
        rows, least = _numbers(args[1][0]), -count
    else:
        rows = _numbers(args[2 if func is aten.index_select.default else 1])
    if (wrong := rows[(rows < least) | (rows >= count)]).size:
        raise IndexError(f"index {wrong[0]} is out of range for a weight of {count} rows")
    return rows % count


def _numbers(indices: Tensor) -> NDArray[np.int64]:
    return indices.cpu().numpy().astype(np.int64).reshape(-1)
