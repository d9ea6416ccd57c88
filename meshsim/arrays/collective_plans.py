"""All that can be worked out about a collective before its data is seen. It is cached."""

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from meshsim.arrays import spec_rules
from meshsim.arrays.movers import Mover, block_copier, piece_reducer, retiler
from meshsim.arrays.tiling import Tiling
from meshsim.errors import ShardingError, whole_number
from meshsim.schedules.collectives import RankPairs, check_reduction
from meshsim.schedules.goal import Goal
from meshsim.sharding.mesh import Axis, axis_names_in
from meshsim.topology.network import Ints

# typed, so that a dim of True or 1.0 is refused whatever has been planned before
_cached = functools.lru_cache(maxsize=1024, typed=True)


@dataclass(frozen=True, eq=False)
class CollectivePlan:
    goal: Goal
    axes: tuple[str, ...]
    source: Tiling
    target: Tiling
    nbytes: int  # as in nccl-tests, with uneven shards padded to the largest
    count_moved: Callable[[], int]
    make_mover: Callable[[], Mover]  # an abstract array never needs one
    op: str | None = None

    @cached_property
    def bytes_moved(self) -> int:
        return self.count_moved()

    @cached_property
    def move(self) -> Mover:
        return self.make_mover()


def _group(collective: str, source: Tiling, axis: Axis) -> tuple[tuple[str, ...], Goal]:
    axes = axis_names_in(axis, tuple(source.mesh_shape))
    return axes, Goal(collective, source.count(axes), 0, None)


@_cached
def plan_all_gather(source: Tiling, axis: Axis) -> CollectivePlan:
    axes, goal = _group("all_gather", source, axis)
    target = source.with_spec(spec_rules.without_cuts("all_gather", source, axes))
    nbytes = goal.ranks * source.tile_bytes
    moved = target.held_bytes - source.held_bytes
    return CollectivePlan(
        goal, axes, source, target, nbytes, lambda: moved, lambda: retiler(source, target)
    )


@_cached
def plan_all_to_all(source: Tiling, axis: Axis, dim: int) -> CollectivePlan:
    axes, goal = _group("all_to_all", source, axis)
    gathered = source.with_spec(spec_rules.without_cuts("all_to_all", source, axes))
    dim = spec_rules.checked_dimension(source, dim)
    spec_rules.require_other_dimension(source, axes, dim)
    target = source.with_spec(spec_rules.with_minor_cuts(gathered, axes, dim))
    part = math.prod(map(min, source.largest_block, target.largest_block)) * source.dtype.itemsize

    def moved() -> int:
        return target.held_bytes - _bytes_that_stay(source, target)

    return CollectivePlan(
        goal, axes, source, target, goal.ranks * part, moved, lambda: retiler(source, target)
    )


def _bytes_that_stay(source: Tiling, target: Tiling) -> int:
    """What devices hold both before and after. Along a dimension, that is the finer block."""
    cutting = [name for cuts in source.cuts for name in cuts]
    place = dict(zip(cutting, np.indices(source.sizes(cutting), sparse=True), strict=True))
    overlap = np.ones((), np.int64)
    for d in range(len(source.shape)):
        finer = source if len(source.cuts[d]) > len(target.cuts[d]) else target
        lengths = finer.lengths[d].reshape(source.sizes(finer.cuts[d]))
        overlap = overlap * lengths[tuple(place[name] for name in finer.cuts[d])]
    copies = source.count([name for name in source.mesh_shape if name not in cutting])
    return int(overlap.sum()) * source.dtype.itemsize * copies


@_cached
def plan_reduction(
    collective: str, source: Tiling, axis: Axis, op: str, dim: int
) -> CollectivePlan:
    axes, goal = _group(collective, source, axis)
    target = source.with_spec(spec_rules.without_partials(collective, source, axes))
    check_reduction(op, source.dtype, ShardingError)
    n = goal.ranks
    nbytes = source.tile_bytes
    moved = 2 * (n - 1) * source.held_bytes // n
    if collective == "reduce_scatter":
        dim = spec_rules.checked_dimension(source, dim)
        target = source.with_spec(spec_rules.with_minor_cuts(target, axes, dim))
        nbytes = n * target.tile_bytes
        moved = moved // 2

    def mover() -> Mover:
        return piece_reducer(source, target, axes, op)

    return CollectivePlan(goal, axes, source, target, nbytes, lambda: moved, mover, op)


def _plan_block_copies(
    goal: Goal, axes: tuple[str, ...], tiling: Tiling, src: Ints, dst: Ints
) -> CollectivePlan:
    """In every group, member `dst[i]` takes the shard of member `src[i]`."""
    groups = tiling.groups(axes)
    sources = groups[:, src].ravel()
    targets = groups[:, dst].ravel()
    spec_rules.require_equal_blocks(goal.collective, tiling, sources, targets)
    targets, once = np.unique(targets, return_index=True)  # replicas share a block

    def moved() -> int:
        replicas = tiling.count(tuple(tiling.mesh_shape)) // groups.size
        return replicas * sum(np.diff(tiling.offsets)[groups[:, dst[src != dst]]].ravel().tolist())

    def mover() -> Mover:
        return block_copier(tiling, sources[once], targets)

    return CollectivePlan(goal, axes, tiling, tiling, tiling.tile_bytes, moved, mover)


@_cached
def plan_broadcast(source: Tiling, axis: Axis, root: int) -> CollectivePlan:
    axes, goal = _group("broadcast", source, axis)
    n = goal.ranks
    root = whole_number(root, f"root, a position along {axis!r},", ShardingError, 0, n - 1)
    goal = Goal("broadcast", n, root, None)
    return _plan_block_copies(goal, axes, source, np.full(n, root), np.arange(n))


@_cached
def plan_permute(source: Tiling, axes: tuple[str, ...], pairs: RankPairs) -> CollectivePlan:
    spec_rules.require_no_replicas(source, axes)
    src, dst = np.array(pairs, np.int64).reshape(-1, 2).T
    return _plan_block_copies(Goal("permute", source.count(axes), 0, pairs), axes, source, src, dst)
