"""What one step of a schedule puts on the links, with every group running it at once."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from meshsim.cost.placement import Placement, are_remote
from meshsim.schedules.patterns import AllPairs, Step
from meshsim.support.caches import digest, remember
from meshsim.topology.network import Flags, Floats, Ints
from meshsim.topology.parts import router_of
from meshsim.topology.routing import FEW_PAIRS, pairs_of
from meshsim_kernels.loads import new_tally, stage_peaks
from meshsim_kernels.routes import Routes

# Up to this many transfers, a cycle of shifts is priced shift by shift, and beyond it in aggregate.
MAX_LISTED_SHIFTS = 2**18
_MAX_KEPT_ROUTES = 2**17  # more are found again for a second look, which spares memory


class StepLoad(NamedTuple):
    """Times are for chunks of one byte. A *stage* is the pairs of a pipeline with one delay."""

    peaks: Floats  # by stage and kind of link: the time that the busiest such link takes
    steady: Floats  # by kind: the same with all stages at once
    busiest: Ints  # by kind: which bundle that is
    # By pair, in the group where it is worst. Pairs that are not listed are given as one.
    latency: Floats
    remote: Floats | Flags  # whether it leaves its host; if they are not listed, the share that do

    def times(self, factor: int) -> "StepLoad":
        return self._replace(peaks=self.peaks * factor, steady=self.steady * factor)


class Routed(NamedTuple):
    step: Step
    pairs: Ints | None  # `listed_pairs` in order of delay, or None if they are priced in aggregate
    load: StepLoad


def listed_pairs(step: Step) -> Ints:
    """Four rows, with a column for each pair: source, destination, delay and chunks sent."""
    columns = []
    for send in step.sends:
        pairs = send.pattern.listed()
        columns.append([pairs.src, pairs.dst, pairs.delay, np.broadcast_to(send.count, len(pairs))])
    return np.concatenate(columns, axis=1)


def routed(step: Step, endpoints: Ints, placement: Placement) -> Routed:
    """Patterns recur, within an algorithm and between them, so each is routed only once."""
    pattern = step.sends[0].pattern
    count = step.sends[0].count
    if isinstance(pattern, AllPairs) and len(pattern) * len(endpoints) > (
        MAX_LISTED_SHIFTS if pattern.shift_by_shift else FEW_PAIRS
    ):
        groups = endpoints[:, pattern.groups].reshape(-1, pattern.groups.shape[1])
        load = remember(
            placement.memo, digest(pattern.groups), lambda: _all_pairs(groups, placement)
        )
        shifts = step.depth + 1  # each is taken to be an equal part of all pairs
        load = load._replace(peaks=np.tile(load.peaks / shifts, (shifts, 1)))
        return Routed(step, None, load.times(int(count)))
    pairs = listed_pairs(step)
    if step.depth:
        pairs = np.take(pairs, np.argsort(pairs[2], kind="stable"), axis=1)
    unit = int(np.gcd.reduce(pairs[3]))
    scaled = pairs if unit == 1 else pairs // np.array([[1], [1], [1], [unit]])
    key = digest(scaled), digest(endpoints[:, placement.ranks :])
    load = remember(placement.memo, key, lambda: _listed(scaled, endpoints, placement))
    return Routed(step, pairs, load.times(unit))


def _listed(pairs: Ints, endpoints: Ints, placement: Placement) -> StepLoad:
    src, dst, delay, count = pairs
    by_rank = np.ascontiguousarray(endpoints.T[:, placement.unlike_groups])
    router = router_of(placement.topology)
    groups = by_rank.shape[1]
    stages = int(delay[-1]) + 1
    bounds = np.searchsorted(delay, np.arange(stages + 1)) * groups
    links = (router.bandwidth, router.kind)
    tally = new_tally(len(router.bandwidth))
    size = len(src) if router.batch is None else max(1, router.batch // groups)
    latency = np.empty(len(src))

    def batches() -> Iterator[tuple[Routes, Floats, int]]:
        """Some routes, what each carries, and how many came before them."""
        for first in range(0, len(src), size):
            batch = slice(first, first + size)
            routes = placement.routes(pairs_of(by_rank[src[batch]], by_rank[dst[batch]]))
            latency[batch] = routes.latency.reshape(-1, groups).max(axis=1)
            yield routes, np.repeat(count[batch].astype(float), groups), first * groups

    kept = list(batches()) if router.batch is None or bounds[-1] <= _MAX_KEPT_ROUTES else None

    def peaks_within(bounds: Ints) -> tuple[Floats, Ints]:
        shape = (len(bounds) - 1, len(router.network.kind_names) or 1)
        peaks = np.zeros(shape)
        busiest = np.zeros(shape, np.int64)
        for routes, amounts, done in kept or batches():
            stage_peaks(routes, amounts, bounds - done, *links, tally, peaks, busiest)
        return peaks, busiest

    steady, busiest = peaks_within(bounds[[0, -1]])
    sides = placement.sides[by_rank]
    return StepLoad(
        peaks=steady if stages == 1 else peaks_within(bounds)[0],
        steady=steady[0],
        busiest=busiest[0],
        latency=latency,
        remote=are_remote(sides[src], sides[dst]).max(axis=1),
    )


def _all_pairs(groups: Ints, placement: Placement) -> StepLoad:
    router = router_of(placement.topology)
    load, latency = router.all_pairs(groups)
    seconds = load / router.bandwidth
    kinds = range(len(router.network.kind_names))
    busiest = np.array([np.argmax(seconds * (router.kind == kind)) for kind in kinds])
    steady = seconds[busiest] * (router.kind[busiest] == kinds)
    remote = placement.leaves_host(pairs_of(groups[:, :1], groups[:, 1:])).mean()
    return StepLoad(steady[None], steady, busiest, np.array([latency]), np.array([remote]))
