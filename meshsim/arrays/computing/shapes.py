"""Transposing and reshaping. Mesh axes follow the elements that they cut."""

import math
import numbers
from collections.abc import Sequence
from typing import Any

from meshsim.arrays.array import ShardedArray
from meshsim.arrays.computing.alignment import result_spec
from meshsim.arrays.computing.apply import apply
from meshsim.arrays.computing.implicit import moved
from meshsim.arrays.computing.operation import Operation, checked_dimension, checked_dimensions
from meshsim.arrays.operators import Dimensions
from meshsim.arrays.resharding import plan_reshard
from meshsim.arrays.resharding.request import Cuts, appended
from meshsim.arrays.spec_rules import Axes
from meshsim.arrays.tiling import Tiling, tiling
from meshsim.errors import ShardingError
from meshsim.sharding.mesh import axis_sizes_of
from meshsim.sharding.named_sharding import checked_shape


def transpose(a: ShardedArray, axes: Dimensions = None) -> ShardedArray:
    labels = tuple(range(a.ndim))
    order = labels[::-1] if axes is None else checked_dimensions("transpose", a, axes)
    if len(order) != a.ndim:
        raise ShardingError(f"transpose needs each dimension of {a.shape} once, not {axes}.")
    shape = tuple(a.shape[d] for d in order)
    op = Operation("transpose", (labels,), order, shape, a.dtype, linear_in=((0,),))
    return apply(op, [a], lambda block: block.data.transpose(order))


def swapaxes(a: ShardedArray, axis1: int, axis2: int) -> ShardedArray:
    first, second = (checked_dimension("swapaxes", a, axis) for axis in (axis1, axis2))
    return transpose(a, [{first: second, second: first}.get(d, d) for d in range(a.ndim)])


def view(x: ShardedArray, shape: tuple[int, ...], cuts: Sequence[Axes]) -> ShardedArray:
    """The same blocks under another shape. That takes no time and no memory."""
    spec = result_spec(cuts, x.spec.unreduced, [x._tiling], [x._tiling])
    return ShardedArray(
        x.mesh, tiling(shape, x.dtype, spec, axis_sizes_of(x.mesh)), x._buffer, x._owner
    )


def reshape(a: ShardedArray, /, shape: Any) -> ShardedArray:
    """Axes that cannot follow are gathered or, if cheaper, first move to where they can."""
    shape = _checked_new_shape(a, shape)
    source = a._tiling
    kept = _following(source, source.cuts, shape)[0]
    if kept != source.cuts:
        pairs = zip(source.cuts, kept, strict=True)
        lost = tuple(name for before, after in pairs for name in before[len(after) :])
        options = [kept, *(appended(kept, d, lost) for d in range(a.ndim))]
        specs = [
            a.spec.update(partitions=cuts)
            for cuts in options
            if _following(source, cuts, shape)[0] == cuts
        ]
        a = moved("reshape", a, min(specs, key=lambda s: plan_reshard(a, s).time), "its operand")
    return view(a, shape, _following(source, a._tiling.cuts, shape)[1])


def _following(source: Tiling, cuts: Cuts, shape: tuple[int, ...]) -> tuple[Cuts, Cuts]:
    """The cuts that leave each device the same elements in both shapes: the old, and the new.

    In the flat array, an axis splits each of so many equal runs into its own number of parts. It
    can follow to a new dimension that would next split those same runs, and evenly.
    """
    new: list[Axes] = [()] * len(shape)
    old: list[Axes] = [()] * len(cuts)
    for d, axes in enumerate(cuts if source.piece_bytes else ()):
        runs = math.prod(source.shape[:d])
        twins = (j for j, n in enumerate(shape) if n == source.shape[d] and not new[j])
        for j in twins:  # a dimension that stays as it is may be cut unevenly
            if math.prod(shape[:j]) == runs and not old[d]:
                old[d] = new[j] = axes
        if old[d]:
            continue
        for name in axes:
            homes = [
                j
                for j, size in enumerate(shape)
                if math.prod(shape[:j]) * source.count(new[j]) == runs * source.count(old[d])
                and size % source.count((*new[j], name)) == 0
            ]
            if not homes or source.shape[d] % source.count((*old[d], name)):
                break
            old[d] += (name,)
            new[homes[0]] += (name,)
    return tuple(old), tuple(new)


def _checked_new_shape(x: ShardedArray, shape: Any) -> tuple[int, ...]:
    sizes = list(shape) if isinstance(shape, Sequence) else [shape]
    unknown = [d for d, n in enumerate(sizes) if isinstance(n, numbers.Integral) and n == -1]
    for d in unknown:
        sizes[d] = 1
    known = math.prod(checked_shape(sizes))
    if len(unknown) == 1 and known:
        sizes[unknown[0]] = x.size // known
    if len(unknown) > (known > 0) or math.prod(sizes) != x.size:
        raise ShardingError(f"cannot reshape the {x.size:,} elements of {x.shape} to {shape}.")
    return checked_shape(sizes)
