"""Lists of rows, as NumPy's indexing takes them."""

from typing import Any

import numpy as np
from numpy.typing import NDArray


def is_list(index: object) -> bool:
    """Whether an index names any number of rows, rather than one row or a slice."""
    return isinstance(index, list | range) or getattr(index, "ndim", 0) > 0


def row_numbers(index: Any, length: int) -> NDArray[np.int64]:
    """The rows that a list, array, tensor or mask names among `length`, in the index's shape."""
    if hasattr(index, "__cuda_array_interface__"):
        index = index.cpu() if hasattr(index, "cpu") else index.get()
    rows = np.asarray(index)
    if rows.dtype == bool:
        if rows.shape != (length,):
            raise IndexError(f"a mask of shape {rows.shape} does not fit {length} rows")
        return np.flatnonzero(rows).astype(np.int64, copy=False)
    if rows.size == 0:
        return np.empty(rows.shape, np.int64)
    if rows.dtype.kind not in "iu":
        raise IndexError(f"row numbers must be integers of at most 64 bits, not {rows.dtype}")
    least, most = int(rows.min()), int(rows.max())
    if least < -length or most >= length:
        row, at = (most, rows.argmax()) if most >= length else (least, rows.argmin())
        raise IndexError(f"there is no row {row} among {length}; it is index {at} of the list")
    numbers = rows.astype(np.int64, copy=False)
    return np.where(numbers < 0, numbers + length, numbers) if least < 0 else numbers
