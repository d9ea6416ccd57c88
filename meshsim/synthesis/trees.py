"""Packing spanning trees: each chunk spreads down a tree of its own, or is reduced up one.

By Edmonds' theorem, enough trees fill the narrowest cut. They are found as circuits are routed on
a chip: each is taken up and grown again, away from the links that the others crowd, and the
price of crowding rises with each pass.
"""

from collections.abc import Callable

import numpy as np

from meshsim.schedules.goal import Goal
from meshsim.synthesis.hops import Hops
from meshsim.synthesis.plans import ChunkPlan
from meshsim.topology.network import Ints
from meshsim_kernels.packing import Forest, regrow

# The trees that each chunk passes through: 1 leads to its root, and 0 away from it.
_PHASES = {
    "all_gather": (0,),
    "broadcast": (0,),
    "reduce_scatter": (1,),
    "reduce": (1,),
    "all_reduce": (1, 0),
}
_SHARPNESS = (4.0, 4.0, 8.0, 8.0, 16.0, 16.0, 32.0, 32.0, 64.0, 64.0)  # by pass
_LENGTH_OF_A_HOP = 0.25  # besides its latency, which is counted in typical latencies
_WORK_BETWEEN_TICKS = 2**24


def roots_of(goal: Goal) -> list[int]:
    """The ranks that chunks spread from, or are reduced at."""
    return [goal.root] if goal.collective in ("broadcast", "reduce") else list(range(goal.ranks))


def pack_trees(
    goal: Goal, hops: Hops, count: int, haste: float, tick: Callable[[], float]
) -> Forest:
    """`count` trees for each root and phase. The more `haste`, the shallower they are."""
    phases = _PHASES[goal.collective]
    n = goal.ranks
    _, root, inward = np.array(np.meshgrid(range(count), roots_of(goal), phases, indexing="ij"))
    size = root.size
    links = hops.seconds.shape[1]
    forest = Forest(
        root.ravel(), inward.ravel(), np.full((size, n), -1), np.full(size, np.inf), np.zeros(links)
    )
    # A hop through another rank does no better than the two hops that it is made of.
    outward = np.where(hops.is_direct[hops.between], hops.between, -1)
    between = np.ascontiguousarray([outward, outward.T])
    typical = np.median(hops.latency[hops.is_direct]) or hops.latency.max() or 1.0
    routes = hops.routes(1.0)._replace(latency=_LENGTH_OF_A_HOP + hops.latency / typical)
    unit = np.zeros(links)
    np.maximum.at(unit, routes.links, routes.shares)
    batch = max(1, _WORK_BETWEEN_TICKS // (n * n + len(routes.links)))
    for sharpness in _SHARPNESS:
        for first in range(0, size, batch):
            tick()
            trees = np.arange(first, min(first + batch, size))
            regrow(routes, between, unit, forest, trees, sharpness, haste)
    return forest


def plan_of_trees(goal: Goal, hops: Hops, forest: Forest, per_root: int) -> ChunkPlan:
    """Each root has `per_root` chunks, shared equally among its trees."""
    phases = _PHASES[goal.collective]
    roots = np.array(roots_of(goal))
    n = goal.ranks
    trees = forest.hop.reshape(-1, len(roots), len(phases), n)
    by_chunk = np.repeat(trees, per_root // len(trees), axis=0)
    found = np.nonzero(by_chunk >= 0)
    place, owner, phase, _ = found
    hop = by_chunk[found]
    chunk = owner * per_root + place

    def stop_at(rank: Ints) -> Ints:
        """The phases of an all-reduce have stops of their own, and meet at the root."""
        own_phase = np.where(rank == roots[owner], 0, phase)
        return np.asarray((chunk * len(phases) + own_phase) * n + rank)

    source = stop_at(hops.src[hop])
    target = stop_at(hops.dst[hop])
    reduce = np.array(phases, bool)[phase]
    return ChunkPlan(len(roots) * per_root, hop, chunk, source, target, reduce, place / per_root)
