"""Host views. A NumPy array made from one keeps it open, so no array is ever left dangling."""

from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from . import _core
from ._errors import InvalidInputError
from ._layout import Layout


class _Base:
    """The `base` of a view's NumPy arrays."""

    def __init__(self, view: _core.View, layout: Layout, read_only: bool) -> None:
        self._view = view
        self.__array_interface__ = layout.interface(view.address, read_only)


def host_array(buffer: _core.Buffer, layout: Layout, mode: str) -> NDArray[Any]:
    """The bytes as a NumPy array that holds their view."""
    return np.asarray(_Base(buffer.view(mode), layout, mode == "read"))


class View(np.lib.mixins.NDArrayOperatorsMixin):
    """Host access to an array. Until it ends, it acts as the NumPy array that `numpy()` gives.

    It ends with its `with` block, or later if a NumPy array made from it is still alive.
    """

    def __init__(self, items: NDArray[Any]) -> None:
        self._items: NDArray[Any] | None = items

    def numpy(self) -> NDArray[Any]:
        """The items, with no copy."""
        if self._items is None:
            raise InvalidInputError("the view has ended; take a new one")
        return self._items

    def release(self) -> None:
        """Ends the view, as leaving its `with` block does."""
        self._items = None

    def __enter__(self) -> "View":
        self.numpy()
        return self

    def __exit__(self, *_: object) -> None:
        self.release()

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> NDArray[Any]:
        return np.array(self.numpy(), dtype) if copy else np.asarray(self.numpy(), dtype)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **options: Any) -> Any:
        def plain(values: tuple[Any, ...]) -> tuple[Any, ...]:
            return tuple(value.numpy() if isinstance(value, View) else value for value in values)

        options = dict(zip(options, plain(tuple(options.values())), strict=True))
        outputs = options.get("out", ())
        if outputs:
            options["out"] = plain(outputs)
        result = getattr(ufunc, method)(*plain(inputs), **options)
        # `view += 1` must leave the name bound to the view, or it would outlive its block.
        return outputs[0] if len(outputs) == 1 else result

    def __getattr__(self, name: str) -> Any:
        # NumPy would take `__array_interface__` from here, and not hold the array that it names.
        if name.startswith("_"):
            raise AttributeError(f"'View' object has no attribute {name!r}")
        return getattr(self.numpy(), name)

    def __getitem__(self, index: Any) -> Any:
        return self.numpy()[index]

    def __setitem__(self, index: Any, values: Any) -> None:
        self.numpy()[index] = values

    def __len__(self) -> int:
        return len(self.numpy())

    def __bool__(self) -> bool:
        return bool(self.numpy())

    def __repr__(self) -> str:
        return "um.View(ended)" if self._items is None else f"um.View({self._items!r})"
