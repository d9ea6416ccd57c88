"""The six collectives that act on a whole mesh at once."""

from collections.abc import Iterable

from meshsim.arrays import collective_plans
from meshsim.arrays.array import ShardedArray
from meshsim.arrays.scheduled import reduce_by_schedule
from meshsim.arrays.tiling import Tiling
from meshsim.arrays.tracking import record_collective
from meshsim.cost.placement import place
from meshsim.errors import ShardingError
from meshsim.schedules import Schedule
from meshsim.schedules.collectives import checked_pairs
from meshsim.sharding.mesh import Axis, axis_names_in
from meshsim.workloads.recording import ACTIVE


def _operands(x: ShardedArray, axis: Axis) -> tuple[Tiling, str | tuple[str, ...]]:
    """The array and the axis, as keys for the cache of plans."""
    if not isinstance(x, ShardedArray):
        raise ShardingError(
            f"a collective takes a ShardedArray, not {type(x).__name__}. "
            "Use shard(array, mesh, spec)."
        )
    return x._tiling, axis if isinstance(axis, str) else axis_names_in(axis, x._mesh.axis_names)


def _perform(
    x: ShardedArray, plan: collective_plans.CollectivePlan, algorithm: str | Schedule
) -> ShardedArray:
    buffer = x._buffer
    schedule = None
    if algorithm != "auto":
        schedule = place(x._mesh, plan.axes).schedule(plan.goal, algorithm)
    if buffer is not None and schedule and plan.op:
        buffer = reduce_by_schedule(plan, schedule, plan.op, buffer)
    elif buffer is not None:
        # A proved schedule that only copies puts the same bytes in the same places.
        buffer = plan.move(buffer)
    if not ACTIVE.get():
        return ShardedArray(x._mesh, plan.target, buffer)
    x._track()
    result = ShardedArray(x._mesh, plan.target, buffer)  # it takes memory from the start
    where = x._mesh, plan.axes, place(x._mesh, plan.axes)
    record_collective(plan.goal, plan.nbytes, plan.bytes_moved, where, algorithm)
    return result


def all_gather(x: ShardedArray, axis: Axis, algorithm: str | Schedule = "auto") -> ShardedArray:
    """Join the shards along a mesh axis, so that every device of a group has them all.

    Args:
        x: An array that `axis` cuts.
        axis: A mesh axis, or a tuple of them. Devices that differ only along it form a group.
        algorithm: A name from `algorithms`, or a Schedule, for a trace to price. "auto" takes the
            fastest that the machine's library offers.

    Returns:
        The same value, with `axis` gone from its spec.

    Raises:
        ShardingError: If the axis cuts no dimension, or is major to one that is to stay.
        ScheduleError: If the algorithm is unknown, or does not fit the collective or the group.

    Example:
        >>> from meshsim import Mesh, P, shard
        >>> all_gather(shard([[1, 2], [3, 4]], Mesh({"x": 2, "y": 2}), P("x", "y")), "x").spec
        PartitionSpec(None, 'y')
    """
    return _perform(x, collective_plans.plan_all_gather(*_operands(x, axis)), algorithm)


def all_reduce(
    x: ShardedArray, axis: Axis, op: str = "sum", algorithm: str | Schedule = "auto"
) -> ShardedArray:
    """Combine the pieces along an unreduced axis, so that every device has the result.

    Args:
        x: An array whose spec has `axis` in `unreduced`.
        axis: A mesh axis, or a tuple of them. Devices that differ only along it form a group.
        op: "sum", "prod", "min" or "max"; for floats also "mean"; for integers and bools also
            "band", "bor" or "bxor".
        algorithm: A name from `algorithms`, or a Schedule. The data then follows it, and rounds at
            each hop. "auto" reduces in one pass in group order, and a trace prices the fastest that
            the machine's library offers.

    Returns:
        The reduction, replicated along `axis`.

    Raises:
        ShardingError: If the axis is not unreduced, or the dtype has no such `op`.
        ScheduleError: If the algorithm is unknown, or does not fit the collective or the group.

    Example:
        >>> from meshsim import Mesh, P, from_shards
        >>> x = from_shards([[1, 5], [3, 2]], Mesh({"x": 2}), P(unreduced={"x"}))
        >>> all_reduce(x, "x", op="max").shards[0].data.tolist()
        [3, 5]
    """
    return _perform(
        x, collective_plans.plan_reduction("all_reduce", *_operands(x, axis), op, 0), algorithm
    )


def reduce_scatter(
    x: ShardedArray, axis: Axis, dim: int = 0, op: str = "sum", algorithm: str | Schedule = "auto"
) -> ShardedArray:
    """Combine the pieces along an unreduced axis, and leave each device one part of the result.

    Args:
        x: An array whose spec has `axis` in `unreduced`.
        axis: A mesh axis, or a tuple of them. Devices that differ only along it form a group.
        dim: The dimension to cut the result along.
        op: "sum", "prod", "min" or "max"; for floats also "mean"; for integers and bools also
            "band", "bor" or "bxor".
        algorithm: A name from `algorithms`, or a Schedule. The data then follows it, and rounds at
            each hop. "auto" reduces in one pass in group order, and a trace prices the fastest that
            the machine's library offers.

    Returns:
        The reduction, with `axis` as the minor axis of `dim`.

    Raises:
        ShardingError: If the axis is not unreduced, the array has no such `dim`, or the dtype has
            no such `op`.
        ScheduleError: If the algorithm is unknown, or does not fit the collective or the group.

    Example:
        >>> from meshsim import Mesh, P, from_shards
        >>> x = from_shards([[1, 5], [3, 2]], Mesh({"x": 2}), P(unreduced={"x"}))
        >>> [s.data.tolist() for s in reduce_scatter(x, "x").shards]
        [[4], [7]]
    """
    plan = collective_plans.plan_reduction("reduce_scatter", *_operands(x, axis), op, dim)
    return _perform(x, plan, algorithm)


def all_to_all(
    x: ShardedArray, axis: Axis, dim: int, algorithm: str | Schedule = "auto"
) -> ShardedArray:
    """Move a mesh axis from the dimension that it cuts to another.

    Args:
        x: An array that `axis` cuts.
        axis: A mesh axis, or a tuple of them. Devices that differ only along it form a group.
        dim: The dimension that the axis is to cut instead.
        algorithm: A name from `algorithms`, or a Schedule, for a trace to price. "auto" takes the
            fastest that the machine's library offers.

    Returns:
        The same value, with `axis` as the minor axis of `dim`.

    Raises:
        ShardingError: If the axis cuts no dimension, already cuts `dim`, or is major to one that is
            to stay.
        ScheduleError: If the algorithm is unknown, or does not fit the collective or the group.

    Example:
        >>> from meshsim import Mesh, P, shard
        >>> x = shard([[1, 2], [3, 4]], Mesh({"x": 2}), P("x"))
        >>> [s.data.tolist() for s in all_to_all(x, "x", dim=1).shards]
        [[[1], [3]], [[2], [4]]]
    """
    return _perform(x, collective_plans.plan_all_to_all(*_operands(x, axis), dim), algorithm)


def broadcast(
    x: ShardedArray, axis: Axis, root: int = 0, algorithm: str | Schedule = "auto"
) -> ShardedArray:
    """Give every device the shard of its group's root.

    Args:
        x: An array whose shards along `axis` have one shape.
        axis: A mesh axis, or a tuple of them. Devices that differ only along it form a group.
        root: The sender's position in its group, from 0.
        algorithm: A name from `algorithms`, or a Schedule, for a trace to price. "auto" takes the
            fastest that the machine's library offers.

    Returns:
        An array of the same shape and spec.

    Raises:
        ShardingError: If the root is not in the group, or the shards are uneven.
        ScheduleError: If the algorithm is unknown, or does not fit the collective or the group.

    Example:
        >>> from meshsim import Mesh, P, shard
        >>> x = shard([7, 8], Mesh({"x": 2}), P("x"))
        >>> [s.data.tolist() for s in broadcast(x, "x", root=1).shards]
        [[8], [8]]
    """
    return _perform(x, collective_plans.plan_broadcast(*_operands(x, axis), root), algorithm)


def permute(
    x: ShardedArray, axis: Axis, pairs: Iterable[Iterable[int]], algorithm: str | Schedule = "auto"
) -> ShardedArray:
    """Send whole shards from device to device, in every group alike.

    Args:
        x: An array that is not replicated along `axis`.
        axis: A mesh axis, or a tuple of them. Devices that differ only along it form a group.
        pairs: The (source, destination) positions in a group. None may send or receive twice.
        algorithm: A name from `algorithms`, or a Schedule, for a trace to price. "auto" takes the
            fastest that the machine's library offers.

    Returns:
        An array of the same shape and spec. A device that gets nothing holds zeros.

    Raises:
        ShardingError: If the pairs are malformed, the array is replicated along the axis, or a
            shard would take the place of one of another shape.
        ScheduleError: If the algorithm is unknown, or does not fit the collective or the group.

    Example:
        >>> from meshsim import Mesh, P, shard
        >>> x = shard([7, 8], Mesh({"x": 2}), P("x"))
        >>> [s.data.tolist() for s in permute(x, "x", [(0, 1)]).shards]
        [[0], [7]]
    """
    tiling, axis = _operands(x, axis)
    axes = axis_names_in(axis, x._mesh.axis_names)
    checked = checked_pairs(pairs, tiling.count(axes), ShardingError)
    return _perform(x, collective_plans.plan_permute(tiling, axes, checked), algorithm)
