"""Operations on each element: NumPy's ufuncs, `where` and `astype`."""

import numbers
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from meshsim.arrays.array import ShardedArray
from meshsim.arrays.computing.apply import LocalBlock, apply
from meshsim.arrays.computing.operation import Operation, UnsupportedError, on_one_mesh
from meshsim.errors import ShardingError
from meshsim.support.memory import native_dtype

# The sets of arguments that each is linear in. x + 1 is not linear: every piece would get the 1.
_LINEAR_IN: dict[str, tuple[tuple[int, ...], ...]] = {
    "add": ((0, 1),),
    "subtract": ((0, 1),),
    "multiply": ((0,), (1,)),
    "divide": ((0,),),
    "negative": ((0,),),
    "positive": ((0,),),
    "conjugate": ((0,),),
    "where": ((1, 2),),
}


def _is_scalar(value: object) -> bool:
    return isinstance(value, numbers.Number | np.generic)


def elementwise(
    name: str, function: Callable[..., NDArray[Any]], values: Sequence[Any], flops: int = 1
) -> ShardedArray:
    """Scalars are passed as they are, so that NumPy's rules for dtypes hold."""
    places = [i for i, value in enumerate(values) if not _is_scalar(value)]
    arrays = on_one_mesh(name, [values[i] for i in places])
    arguments = [value if _is_scalar(value) else None for value in values]

    def call(blocks: Sequence[NDArray[Any]]) -> NDArray[Any]:
        given = dict(zip(places, blocks, strict=True))
        return function(*(given.get(i, scalar) for i, scalar in enumerate(arguments)))

    def local(*blocks: LocalBlock) -> NDArray[Any]:
        return call([block.data for block in blocks])

    try:
        dtype = call([np.empty(0, x.dtype) for x in arrays]).dtype
    except TypeError as cause:
        raise UnsupportedError(f"{name} cannot take these dtypes: {cause}") from None
    shape = _broadcast_shape(name, [x.shape for x in arrays])
    # Dimensions are matched from the last. One that is stretched must be on every device.
    inputs = tuple(
        tuple(d if x.shape[d] == shape[d] else None for d in range(-x.ndim, 0)) for x in arrays
    )
    linear_in = tuple(
        tuple(map(places.index, group))
        for group in _LINEAR_IN.get(name, ())
        if set(group) <= set(places)
    )
    if not all(np.isfinite(each) for each in arguments if isinstance(each, float | np.floating)):
        linear_in = ()  # a piece that is zero would become NaN
    output = tuple(range(-len(shape), 0))
    dtype = native_dtype(dtype, ShardingError)
    return apply(Operation(name, inputs, output, shape, dtype, linear_in, flops), arrays, local)


def _broadcast_shape(name: str, shapes: list[tuple[int, ...]]) -> tuple[int, ...]:
    try:
        return np.broadcast_shapes(*shapes)
    except ValueError:
        listed = " and ".join(map(str, shapes))
        raise ShardingError(f"{name} cannot broadcast the shapes {listed} together.") from None


def where(condition: Any, x: Any, y: Any, /) -> ShardedArray:
    return elementwise("where", np.where, [condition, x, y], flops=0)


def astype(x: ShardedArray, dtype: DTypeLike, /) -> ShardedArray:
    dtype = native_dtype(dtype, ShardingError)
    if dtype == x.dtype:
        return x
    return elementwise("astype", lambda block: block.astype(dtype), [x], flops=0)
