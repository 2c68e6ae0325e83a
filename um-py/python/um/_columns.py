"""A column of Parquet or Arrow files as a table. It needs pyarrow.

An uncompressed Arrow file holds each batch's values as they are, so they are paged from it. Other
columns are decoded a batch at a time, and passed on to be stored.
"""

import os
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from ._errors import FileError, InvalidInputError
from ._layout import Layout

# Parquet is decoded this many rows at a time.
_BATCH_ROWS = 4096
_MAX_LISTED = 12


def _stored(kind: Any) -> Any:
    return getattr(kind, "storage_type", kind)


def _is_list(kind: Any) -> bool:
    tests = pa.types.is_list, pa.types.is_large_list, pa.types.is_fixed_size_list
    return any(test(_stored(kind)) for test in tests)


def _is_numeric(kind: Any) -> bool:
    if _is_list(kind):
        return _is_numeric(_stored(kind).value_type)
    tests = pa.types.is_integer, pa.types.is_floating, pa.types.is_boolean
    return any(test(kind) for test in tests)


def _choose(schema: Any, name: str | None) -> str:
    """The named column; or else the only one, or the only one of vectors."""
    vectors = [each.name for each in schema if _is_list(each.type) and _is_numeric(each.type)]
    choices = [name] if name is not None else schema.names if len(schema) == 1 else vectors
    if len(choices) != 1 or schema.names.count(choices[0]) != 1:
        listed = ", ".join(f"{each.name!r} ({each.type})" for each in list(schema)[:_MAX_LISTED])
        more = ", and more" if len(schema) > _MAX_LISTED else ""
        cause = "name the column with tensor=" if name is None else f"there is no column {name!r}"
        if name in schema.names:
            cause = f"several columns are named {name!r}"
        raise InvalidInputError(f"{cause}. It has {listed}{more}")
    if not _is_numeric(kind := schema.field(choices[0]).type):
        raise InvalidInputError(f"column {choices[0]!r} holds {kind}, not numbers or lists of them")
    return choices[0]


def _batches(path: str, name: str | None) -> Iterator[tuple[Any, Any]]:
    """The column in parts, each with the file's mapping if it may lie in one."""
    if path.lower().endswith((".parquet", ".pq")):
        with pq.ParquetFile(path, buffer_size=1 << 20, pre_buffer=False) as file:
            if file.metadata.num_rows:
                name = _choose(file.schema_arrow, name)
                for batch in file.iter_batches(_BATCH_ROWS, columns=[name]):
                    yield batch.column(name), None
        return
    with pa.memory_map(path) as mapping:
        whole = mapping.read_buffer()
        # Arrow has a format for files and one for streams, and `datasets` saves the latter.
        if whole[:6].to_pybytes() == b"ARROW1":
            reader = pa.ipc.open_file(whole)
            batches = map(reader.get_batch, range(reader.num_record_batches))
        else:
            batches = pa.ipc.open_stream(whole)
        for batch in batches:
            if batch.num_rows:
                yield batch.column(_choose(batch.schema, name)), whole


def _flatten(part: Any, first: int, lengths: list[int]) -> tuple[Any, tuple[int, ...]]:
    """The values of the rows from `first` on, and a row's shape.

    `lengths` has the length of the lists at each depth, and is filled in by the first row.
    """
    rows, kind, depth = len(part), part.type, 0
    while True:
        part, each = getattr(part, "storage", part), max(1, len(part) // rows)
        if part.null_count:
            row = first + pc.index(part.is_null(), True).as_py() // each
            raise InvalidInputError(
                f"row {row} {'holds a' if depth else 'is'} null; drop or fill it"
            )
        if not _is_list(part.type):
            break
        found = pc.list_value_length(part).to_numpy()
        if depth == len(lengths):
            lengths.append(int(found[0]) if found.size else 0)
        if (odd := np.flatnonzero(found != lengths[depth])).size:
            raise InvalidInputError(
                f"the rows are ragged: row {first + odd[0] // each} has a list of {found[odd[0]]} "
                f"where row 0 has one of {lengths[depth]}"
            )
        part, depth = part.flatten(), depth + 1
    if not isinstance(kind, pa.FixedShapeTensorType):
        return part, tuple(lengths)
    if kind.permutation and kind.permutation != sorted(kind.permutation):
        raise InvalidInputError("the tensors' axes are permuted; save them in C order")
    return part, tuple(kind.shape)


def open_column(
    paths: list[str], name: str | None, store: Callable[[memoryview], tuple[str, int, int]]
) -> tuple[list[tuple[str, int, int]], Layout]:
    """Where the rows lie, and their layout. `store` takes those that had to be decoded."""
    pieces: list[tuple[str, int, int]] = []
    rows = 0
    kinds: dict[tuple[tuple[int, ...], np.dtype[Any]], str] = {}
    for path in paths:
        first = rows
        lengths: list[int] = []
        try:
            for part, whole in _batches(path, name) if os.path.getsize(path) else ():
                values, shape = _flatten(part, rows - first, lengths)
                items = values.to_numpy(zero_copy_only=False)
                kinds.setdefault((shape, items.dtype), path)
                offset = -1 if whole is None else items.ctypes.data - whole.address
                mapped = offset >= 0 and offset + items.nbytes <= whole.size
                piece = (path, offset, items.nbytes) if mapped else store(items.data)
                if pieces and pieces[-1][0] == piece[0] and sum(pieces[-1][1:]) == piece[1]:
                    piece = (piece[0], pieces[-1][1], pieces.pop()[2] + piece[2])
                pieces.append(piece)
                rows += len(part)
        except (FileError, MemoryError):
            raise
        except (InvalidInputError, pa.ArrowException, OSError) as error:
            raise InvalidInputError(f"{path}: {error}") from error
        if len(kinds) > 1:
            one, other = (
                f"{at} has rows of shape {s} and type {t}" for (s, t), at in kinds.items()
            )
            raise InvalidInputError(f"the shards disagree: {other}, and {one}")
    if not any(size for _, _, size in pieces):
        raise InvalidInputError(f"{paths[0]}: the table is empty")
    ((shape, dtype),) = kinds
    return pieces, Layout.of((rows, *shape), dtype)
