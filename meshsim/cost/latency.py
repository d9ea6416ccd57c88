"""What a schedule waits for besides bandwidth: the hops along its longest chain of messages.

A message sets out when all that its sender was sent has come. A stream does not stop for its
slowest hop, though. Round a ring a chunk meets each hop once, so a step costs the mean of them. The
later chunks of a pipeline follow the first, each one quickest hop behind the last.
"""

import itertools
from collections.abc import Hashable, Sequence
from typing import NamedTuple

import numpy as np

from meshsim.cost.step_loads import Routed
from meshsim.topology.network import Floats
from meshsim_kernels.chains import lengthen

WIRE, HOPS, REMOTE = range(3)  # a cost has seconds on the links, hops, and hops between hosts


class Waits(NamedTuple):
    """Of one step."""

    by_stage: Floats  # the cost that each stage adds to the longest chain, on its first turn
    circles: bool  # whether it goes round a ring, and so adds that on every turn
    moving: int  # the stages in which anything leaves its device
    quickest: float  # the least latency of any that does


def waits_of(steps: Sequence[Routed], endpoints: int, phases: int) -> list[Waits]:
    """`phases` is 2 for a collective that reduces and then spreads, and else 1."""
    arrival = np.zeros((3, endpoints))
    found = []
    for _, same in itertools.groupby(steps, _pattern):
        run = list(same)
        # A direct exchange has the same pairs in each phase, and is no ring for that.
        circles = not run[0].step.pipelined and sum(each.step.repeat for each in run) > phases
        found += [_waits(each, circles, arrival) for each in run]
    return found


def _pattern(routed: Routed) -> Hashable:
    """Equal for steps in which the same pairs send as much, in whatever order they are listed."""
    if routed.pairs is None or routed.step.pipelined or routed.step.depth:
        return id(routed)
    src, dst, _, count = routed.pairs.view(np.uint64)
    mixed = (src << np.uint64(32) | dst) * np.uint64(0x9E3779B97F4A7C15)
    return int(((mixed ^ (mixed >> np.uint64(31))) * mixed * count).sum())


def _waits(routed: Routed, circles: bool, arrival: Floats) -> Waits:
    step, pairs, load = routed
    stages = step.depth + 1
    before = arrival.max(axis=1)
    if pairs is None:
        by_stage = np.tile([load.latency[0], 1, np.ceil(load.remote[0])], (stages, 1))
        arrival[:] = (before + by_stage.sum(axis=0))[:, None]
        return Waits(by_stage, False, stages, load.latency[0])
    src, dst, delay, count = pairs
    costs = load.latency, (src != dst).astype(float), load.remote.astype(float)
    moved = count * costs[HOPS]
    if circles:
        by_stage = np.array([[cost @ moved for cost in costs]]) / max(moved.sum(), 1)
        arrival[:] = (before + step.repeat * by_stage).T
    else:
        bounds = np.searchsorted(delay, np.arange(stages + 1))
        by_stage = np.zeros((stages, 3))
        for _ in range(1 if step.pipelined else step.repeat):
            for part, cost in enumerate(costs):
                latest = lengthen(src, dst, cost, bounds, arrival[part])
                by_stage[:, part] += np.diff(latest, prepend=before[part])
                before[part] = latest[-1]
        by_stage /= 1 if step.pipelined else step.repeat
    moving = np.count_nonzero(np.bincount(delay, moved))
    return Waits(by_stage, circles, int(moving), float(load.latency[moved > 0].min(initial=np.inf)))


def quickest_hop(waits: Sequence[Waits]) -> float:
    return min((each.quickest for each in waits if each.moving), default=0.0)
