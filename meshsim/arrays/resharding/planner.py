"""`plan_reshard` and `reshard`."""

import dataclasses
from collections.abc import Hashable, Sequence
from typing import Any

from meshsim.arrays.array import ShardedArray
from meshsim.arrays.resharding.factors import factored
from meshsim.arrays.resharding.moves import Move
from meshsim.arrays.resharding.plan import ReshardPlan, ReshardStep
from meshsim.arrays.resharding.prices import Prices
from meshsim.arrays.resharding.request import Cuts, ReshardRequest, ReshardStage
from meshsim.arrays.resharding.search import Budget, Search
from meshsim.arrays.tiling import Tiling, tiling
from meshsim.errors import ShardingError, unknown
from meshsim.schedules.collectives import check_reduction
from meshsim.sharding import Mesh, NamedSharding, PartitionSpec
from meshsim.sharding.mesh import axis_sizes_of, mesh_key
from meshsim.support.caches import remember
from meshsim.topology.parts import memo_of
from meshsim.units import Quantity, parse_size
from meshsim_kernels.garbage import collector_paused

OBJECTIVES = ("time", "bytes")


def plan_reshard(
    x: ShardedArray,
    spec: PartitionSpec,
    mesh: Mesh | None = None,
    objective: str = "time",
    memory_limit: Quantity | None = None,
) -> ReshardPlan:
    """Find the cheapest way to give an array another spec, or another mesh.

    Args:
        x: The array, which may be abstract. Its data is not read.
        spec: The spec to reach. Where it has `P.UNCONSTRAINED`, the planner chooses.
        mesh: Another mesh on the same topology to move it to. None keeps the array's own.
        objective: What to make least: predicted "time", or the "bytes" that move.
        memory_limit: The largest tile that a device may hold on the way, in bytes or as text such
            as "1GiB". None is the least possible: the larger of the source's tile and the target's.

    Returns:
        The plan. Print it to see each step with its predicted time.

    Raises:
        ShardingError: If the spec does not fit the array or the mesh, the meshes are on different
            topologies, or no plan keeps within the limit.

    Example:
        >>> from meshsim import P, abstract
        >>> x = abstract((1024, 1024), "float32", Mesh({"x": 4, "y": 2}), P("x", unreduced={"y"}))
        >>> plan = plan_reshard(x, P("y", "x"))
        >>> [step.kind for step in plan.steps], plan.bytes_moved, plan.peak_bytes
        (['reduce_scatter', 'exchange'], 7340032, 1048576)
    """
    if not isinstance(x, ShardedArray):
        raise ShardingError(
            f"resharding takes a ShardedArray, not {type(x).__name__}. "
            "Use shard(array, mesh, spec)."
        )
    target = NamedSharding(x.mesh if mesh is None else mesh, spec)
    if target.mesh.topology != x.mesh.topology:
        raise ShardingError(
            f"the array is on {x.mesh.topology!r}, but the new mesh is on "
            f"{target.mesh.topology!r}. Give both meshes the same topology=."
        )
    if objective not in OBJECTIVES:
        raise ShardingError(unknown("objective", objective, OBJECTIVES))
    if target.spec.unreduced:
        check_reduction("sum", x.dtype, ShardingError)
    limit = None if memory_limit is None else parse_size(memory_limit)
    return cached_plan(x.mesh, x._tiling, target.spec, target.mesh, objective, limit)


def reshard(
    x: ShardedArray,
    spec: PartitionSpec,
    mesh: Mesh | None = None,
    objective: str = "time",
    memory_limit: Quantity | None = None,
) -> ShardedArray:
    """Give an array another spec or mesh, by the steps that `plan_reshard` finds.

    Args:
        x: The array, which may be abstract.
        spec: The spec to reach. Where it has `P.UNCONSTRAINED`, the planner chooses.
        mesh: Another mesh on the same topology to move it to. None keeps the array's own.
        objective: What to make least: predicted "time", or the "bytes" that move.
        memory_limit: The largest tile that a device may hold on the way, in bytes or as text such
            as "1GiB". None is the least possible: the larger of the source's tile and the target's.

    Returns:
        The same value, in its new place. Its bits do not depend on the plan.

    Raises:
        ShardingError: If the spec does not fit the array or the mesh, the meshes are on different
            topologies, or no plan keeps within the limit.

    Example:
        >>> from meshsim import P, shard
        >>> x = shard([[1, 2], [3, 4]], Mesh({"x": 2}), P("x"))
        >>> [s.data.tolist() for s in reshard(x, P(None, "x")).shards]
        [[[1], [3]], [[2], [4]]]
    """
    return plan_reshard(x, spec, mesh, objective, memory_limit).run(x)


def cached_plan(
    source_mesh: Mesh,
    source: Tiling,
    spec: PartitionSpec,
    mesh: Mesh,
    objective: str = "time",
    limit: int | None = None,
) -> ReshardPlan:
    plans: dict[Hashable, Any] = remember(memo_of(mesh.topology), ReshardPlan, dict)
    key = (mesh_key(source_mesh), source, spec, mesh_key(mesh), objective, limit)
    return remember(
        plans, key, lambda: _plan(ReshardRequest(source_mesh, source, mesh, spec, objective, limit))
    )


def _plan(request: ReshardRequest) -> ReshardPlan:
    source = request.source
    cuts = request.likely_cuts
    prices = Prices(request)
    moves = _local_moves(request)
    if moves is None:
        prices, moves, cuts = _searched(request)
    moves = _with_slices_merged(moves)
    target = tiling(source.shape, source.dtype, request.resolved(cuts), axis_sizes_of(request.mesh))
    steps = [_step(prices, move) for move in moves]
    if steps:
        steps[-1] = dataclasses.replace(steps[-1], mesh=request.mesh, _tiling=target)
    ends = NamedSharding(request.source_mesh, source.spec), NamedSharding(request.mesh, target.spec)
    return ReshardPlan(*ends, tuple(steps), source, target, prices.request, moves)


@collector_paused()
def _searched(request: ReshardRequest) -> tuple[Prices, tuple[Move, ...], Cuts]:
    """The best moves, what priced them, and the target's cuts."""
    search = Search(request, Budget(moves=20_000, collectives=2**16, exchanges=2**15))
    path = search.shortest()
    assert path is not None
    prices = search.prices
    cuts = path.stage.cuts
    # Two more graphs are searched only for something better: that of the target that was chosen,
    # which has more landings near it, and the far larger one of split axes.
    settled = dataclasses.replace(request, spec=request.resolved(cuts))
    others = [settled] if request.open_dimensions else []
    if request.start.arrived and (finer := factored(settled)):
        others.append(finer)
    for other in others:
        search = Search(other, Budget(moves=2_000, collectives=2**14, exchanges=2**13))
        if better := search.shortest(to_beat=path.cost):
            prices = search.prices
            path = better
    return prices, path.moves, cuts


def _local_moves(request: ReshardRequest) -> tuple[Move, ...] | None:
    """If every device already holds its new tile, there is nothing to search for."""
    start = request.start
    end = ReshardStage(request.likely_cuts, request.unreduced, True)
    if request.pending(start) or request.filled:
        return None
    overlap = Prices(request).overlap(start, end)
    if overlap.bytes_moved:
        return None
    same_tiles = overlap.source.tiling.held_bytes == overlap.target.tiling.held_bytes
    return () if same_tiles else (Move("exchange", (), start, end),)


def _with_slices_merged(moves: Sequence[Move]) -> tuple[Move, ...]:
    merged: list[Move] = []
    for move in moves:
        if merged and merged[-1].kind == move.kind == "slice":
            merged[-1] = merged[-1]._replace(axes=merged[-1].axes + move.axes, after=move.after)
        else:
            merged.append(move)
    return tuple(merged)


def _step(prices: Prices, move: Move) -> ReshardStep:
    request = prices.request
    axes, estimate = prices.quote(move)
    kind: str = move.kind
    if kind == "exchange" and not estimate:
        kind = "slice"
    elif estimate and estimate.collective == "permute":
        kind = "permute"
    mesh = request.mesh_of(move.after)
    after = request.tiling_of(move.after)
    return ReshardStep(kind, axes, mesh, prices.bytes_moved(move), estimate, after)
