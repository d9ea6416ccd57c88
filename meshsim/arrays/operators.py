"""Operators and methods. Each calls NumPy, whose protocols lead to `computing`."""

from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, Self, TypeAlias

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin
from numpy.typing import DTypeLike

Dimensions: TypeAlias = int | Sequence[int] | None

# `computing` is built on the class that this one is a base of, so it enters its functions here.
PROTOCOLS: dict[str, Callable[..., Any]] = {}


class NumpyMethods(NDArrayOperatorsMixin):
    """The methods mean what NumPy's do."""

    __slots__ = ()

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **options: Any) -> Any:
        return PROTOCOLS["ufunc"](ufunc, method, inputs, options)

    def __array_function__(
        self,
        function: Callable[..., Any],
        types: Collection[type],
        args: Sequence[Any],
        options: Mapping[str, Any],
    ) -> Any:
        return PROTOCOLS["function"](function, args, options)

    def _numpy(self, function: Callable[..., Any], *args: Any, **options: Any) -> Self:
        result: Self = function(self, *args, **options)
        return result

    def __getitem__(self, key: Any) -> Self:
        return self._numpy(PROTOCOLS["getitem"], key)

    def sum(
        self, axis: Dimensions = None, dtype: DTypeLike | None = None, *, keepdims: bool = False
    ) -> Self:
        """Add up elements, as NumPy does.

        Args:
            axis: The dimensions to reduce: the array's, not the mesh's. None is all of them.
            dtype: That of the result. None follows NumPy's rule.
            keepdims: Whether they stay, with length 1.

        Returns:
            The sums. A mesh axis that cut a summed dimension is left unreduced, so nothing moves.
        """
        return self._numpy(np.sum, axis, dtype, keepdims=keepdims)

    def mean(
        self, axis: Dimensions = None, dtype: DTypeLike | None = None, *, keepdims: bool = False
    ) -> Self:
        """Average elements, as NumPy does.

        Args:
            axis: The dimensions to reduce: the array's, not the mesh's. None is all of them.
            dtype: That of the result. None follows NumPy's rule.
            keepdims: Whether they stay, with length 1.

        Returns:
            The means. A mesh axis that cut such a dimension is left unreduced, as by `sum`.
        """
        return self._numpy(np.mean, axis, dtype, keepdims=keepdims)

    def max(self, axis: Dimensions = None, *, keepdims: bool = False) -> Self:
        """Find the largest elements, as NumPy does.

        Args:
            axis: The dimensions to reduce: the array's, not the mesh's. None is all of them.
            keepdims: Whether they stay, with length 1.

        Returns:
            The maxima. Over a dimension that is cut, they cost an all-reduce.
        """
        return self._numpy(np.max, axis, keepdims=keepdims)

    def min(self, axis: Dimensions = None, *, keepdims: bool = False) -> Self:
        """Find the smallest elements, as NumPy does.

        Args:
            axis: The dimensions to reduce: the array's, not the mesh's. None is all of them.
            keepdims: Whether they stay, with length 1.

        Returns:
            The minima. Over a dimension that is cut, they cost an all-reduce.
        """
        return self._numpy(np.min, axis, keepdims=keepdims)

    def transpose(self, *axes: Dimensions) -> Self:
        """Reorder the dimensions. Each takes its cuts along, so nothing moves between devices.

        Args:
            *axes: The old dimensions in their new order. With none, the order is reversed.

        Returns:
            The array, with its shape and its spec in that order.
        """
        return self._numpy(np.transpose, axes[0] if len(axes) == 1 else axes or None)

    @property
    def T(self) -> Self:
        """The array with its dimensions in reverse order."""
        return self.transpose()

    def swapaxes(self, axis1: int, axis2: int) -> Self:
        """Swap two dimensions. Nothing moves between devices.

        Args:
            axis1: A dimension of the array.
            axis2: The one that it changes places with.

        Returns:
            The array, with those two entries of its shape and its spec swapped.
        """
        return self._numpy(np.swapaxes, axis1, axis2)

    def reshape(self, *shape: int | Sequence[int]) -> Self:
        """Give the elements another shape, in row-major order.

        Args:
            *shape: The new lengths. One may be -1, for whatever is left.

        Returns:
            The array in that shape. It is resharded first if its cuts do not carry over.
        """
        return self._numpy(np.reshape, shape[0] if len(shape) == 1 else shape)

    def astype(self, dtype: DTypeLike) -> Self:
        """Convert the elements.

        Args:
            dtype: What to convert them to, such as "bfloat16".

        Returns:
            An array of the same shape.
        """
        return self._numpy(np.astype, dtype)

    def take(self, indices: Any, axis: int | None = None) -> Self:
        """Pick entries along a dimension, as an embedding table is looked up.

        Args:
            indices: The integers to pick, in a plain or a sharded array.
            axis: The dimension that they index. None indexes the flattened array.

        Returns:
            An array with the dimensions of `indices` in the place of that one.
        """
        return self._numpy(np.take, indices, axis)

    # Like np.asarray, these bring the value to the host. That is no part of the simulated program.
    def __bool__(self) -> bool:
        return bool(np.asarray(self))

    def __int__(self) -> int:
        return int(np.asarray(self))

    def __float__(self) -> float:
        return float(np.asarray(self))

    def _not_in_place(self, other: object) -> Self:
        """Arrays are immutable, so Python falls back to reading `x += y` as `x = x + y`."""
        return NotImplemented  # type: ignore[no-any-return]

    __iadd__ = __isub__ = __imul__ = __imatmul__ = __itruediv__ = __ifloordiv__ = _not_in_place
    __imod__ = __ipow__ = __ilshift__ = __irshift__ = __iand__ = __ixor__ = __ior__ = _not_in_place
