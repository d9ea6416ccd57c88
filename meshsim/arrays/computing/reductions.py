"""Sum, mean, max and min along dimensions. Each device first reduces what it holds."""

import math
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from meshsim.arrays.array import ShardedArray
from meshsim.arrays.collective_plans import plan_reduction
from meshsim.arrays.collectives import all_reduce
from meshsim.arrays.computing.apply import LocalBlock, apply
from meshsim.arrays.computing.implicit import require_permission
from meshsim.arrays.computing.operation import Operation, accumulator, checked_dimensions
from meshsim.arrays.operators import Dimensions
from meshsim.errors import ShardingError
from meshsim.schedules.collectives import check_reduction
from meshsim.support.memory import native_dtype


def _reduction(
    name: str, x: ShardedArray, along: tuple[int, ...], keepdims: bool, dtype: np.dtype[Any]
) -> Operation:
    check_reduction(name, dtype, ShardingError)
    labels = tuple(range(x.ndim))
    output = tuple(None if d in along else d for d in labels if keepdims or d not in along)
    shape = tuple(1 if d is None else x.shape[d] for d in output)
    linear_in = ((0,),) if name in ("sum", "mean") else ()
    return Operation(name, (labels,), output, shape, dtype, linear_in, flops=1)


def _total(
    name: str, x: ShardedArray, axis: Dimensions, dtype: DTypeLike | None, keepdims: bool
) -> ShardedArray:
    """The axes that cut the dimensions that go are left unreduced."""
    along = checked_dimensions(name, x, axis)
    if dtype is None and x.dtype.kind in "biu":
        dtype = np.float64 if name == "mean" else np.empty(0, x.dtype).sum().dtype
    dtype = x.dtype if dtype is None else native_dtype(dtype, ShardingError)
    op = _reduction(name, x, along, keepdims, dtype)
    count = math.prod(x.shape[d] for d in along)

    def local(block: LocalBlock) -> Any:
        total = block.data.sum(along, accumulator(op.dtype), keepdims=keepdims)
        return total / count if name == "mean" else total

    return apply(op, [x], local)


def total(
    a: ShardedArray, axis: Dimensions = None, dtype: Any = None, *, keepdims: bool = False
) -> ShardedArray:
    return _total("sum", a, axis, dtype, keepdims)


def mean(
    a: ShardedArray, axis: Dimensions = None, dtype: Any = None, *, keepdims: bool = False
) -> ShardedArray:
    return _total("mean", a, axis, dtype, keepdims)


def _extreme(name: str, x: ShardedArray, axis: Dimensions, keepdims: bool) -> ShardedArray:
    """Unreduced pieces mean a sum, so these pieces are combined at once."""
    along = checked_dimensions(name, x, axis)
    if any(x.shape[d] == 0 for d in along):
        raise ShardingError(f"{name} over dimensions {along} of shape {x.shape} has no elements.")
    op = _reduction(name, x, along, keepdims, x.dtype)

    def local(block: LocalBlock) -> Any:
        if not block.data.size:
            return _loser(name, x.dtype)
        return getattr(block.data, name)(along, keepdims=keepdims)

    pieces = apply(op, [x], local)
    if not (axes := pieces._tiling.partial_axes):
        return pieces
    nbytes = plan_reduction("all_reduce", pieces._tiling, axes, name, 0).bytes_moved
    how = f"all_reduce over {','.join(axes)}, since {x.spec} cuts a dimension that it reduces"
    require_permission(name, nbytes, how, "Gather that dimension first, or reshard")
    return all_reduce(pieces, axes, name)


def _loser(name: str, dtype: np.dtype[Any]) -> NDArray[Any]:
    """What a device with an empty shard puts forward: a value that every other one beats."""
    ends: list[Any] = [-np.inf, np.inf]
    if dtype.kind == "b":
        ends = [False, True]
    elif dtype.kind in "iu":
        ends = [np.iinfo(dtype).min, np.iinfo(dtype).max]
    elif dtype.kind == "c":
        ends = [complex(end, end) for end in ends]
    elif dtype.name == "float8_e4m3fn":  # it has no infinity
        ends = [-448.0, 448.0]
    return np.array(ends[name == "min"], dtype)


def maximum(a: ShardedArray, axis: Dimensions = None, *, keepdims: bool = False) -> ShardedArray:
    return _extreme("max", a, axis, keepdims)


def minimum(a: ShardedArray, axis: Dimensions = None, *, keepdims: bool = False) -> ShardedArray:
    return _extreme("min", a, axis, keepdims)
