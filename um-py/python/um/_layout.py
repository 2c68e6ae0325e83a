"""How an array's items lie in its bytes, and how NumPy and DLPack describe that."""

import math
from dataclasses import dataclass, replace
from typing import Any, SupportsIndex

import numpy as np
from numpy.typing import DTypeLike

from ._errors import InvalidInputError
from ._numbers import count

Shape = SupportsIndex | tuple[SupportsIndex, ...] | list[int]

_DLPACK_CODES = {"i": 0, "u": 1, "f": 2, "c": 5, "b": 6}
_DLPACK_BFLOAT = 4


@dataclass(frozen=True)
class Layout:
    """Items in C order. Each run of the last axis comes after `prefix` bytes that are not data."""

    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    # NumPy has no bfloat16, so the host sees its bits as uint16.
    bfloat16: bool = False
    prefix: int = 0

    @staticmethod
    def of(shape: Shape, dtype: DTypeLike, prefix: int = 0) -> "Layout":
        lengths = shape if isinstance(shape, tuple | list) else (shape,)
        bfloat16 = str(dtype) == "bfloat16"
        kind = np.dtype("uint16" if bfloat16 else dtype)
        if kind.kind not in _DLPACK_CODES or not kind.isnative or kind.char in "gG":
            raise InvalidInputError(
                f"a device cannot use items of {kind}; "
                "choose a bool, integer, float or complex type in this machine's byte order"
            )
        layout = Layout(tuple(count(n, "a length") for n in lengths), kind, bfloat16, prefix)
        count(layout.nbytes, f"the size of shape {layout.shape}")
        return layout

    def of_rows(self, shape: tuple[int, ...]) -> "Layout":
        """The layout of its rows when they are listed in this shape."""
        return replace(self, shape=shape + self.shape[1:])

    def _bytes_from(self, axis: int) -> int:
        """The size of one element of the axis before `axis`."""
        *outer, last = self.shape[axis:] or (1,)
        prefix = self.prefix if axis < len(self.shape) else 0
        return math.prod(outer) * (prefix + last * self.dtype.itemsize)

    @property
    def row_bytes(self) -> int:
        return self._bytes_from(1)

    @property
    def nbytes(self) -> int:
        return self._bytes_from(0)

    @property
    def strides(self) -> tuple[int, ...]:
        return tuple(self._bytes_from(axis + 1) for axis in range(len(self.shape)))

    def interface(self, address: int, read_only: bool) -> dict[str, Any]:
        """The fields that `__array_interface__` and `__cuda_array_interface__` share."""
        return {
            "version": 3,
            "shape": self.shape,
            "typestr": self.dtype.str,
            "strides": self.strides if self.prefix else None,
            "data": (address + self.prefix, read_only),
        }

    def dlpack(self, device: tuple[int, int]) -> tuple[Any, ...]:
        """What `_core.Lease.dlpack` takes."""
        item = self.dtype.itemsize
        code = _DLPACK_BFLOAT if self.bfloat16 else _DLPACK_CODES[self.dtype.kind]
        strides = [stride // item for stride in self.strides]
        return device, (code, 8 * item), self.prefix, list(self.shape), strides
