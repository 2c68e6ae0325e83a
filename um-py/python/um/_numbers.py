"""Checks of the numbers that users pass, so that each mistake is named in their terms."""

import operator
from typing import SupportsIndex

from . import _core
from ._errors import InvalidInputError

Size = int | str


def count(value: SupportsIndex, what: str) -> int:
    """A whole number that fits 63 bits."""
    if isinstance(value, bool) or not isinstance(value, SupportsIndex):
        raise TypeError(f"{what} must be an int, not {value!r}")
    number = operator.index(value)
    if not 0 <= number < 1 << 63:
        raise InvalidInputError(f"{what} must be from 0 to 2**63 - 1, not {number}")
    return number


def size(value: Size, what: str) -> int:
    """A number of bytes, from an int or from text such as "10GiB"."""
    if isinstance(value, str):
        return _core.parse_size(value)
    if not isinstance(value, SupportsIndex):
        raise TypeError(f"{what} must be an int of bytes or text like '10GiB', not {value!r}")
    return count(value, what)


def optional_count(value: SupportsIndex | None, what: str) -> int | None:
    return None if value is None else count(value, what)


def optional_size(value: Size | None, what: str) -> int | None:
    return None if value is None else size(value, what)
