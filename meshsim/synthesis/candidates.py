"""Schedules to try, from coarse ones with few steps to fine ones that fill the links."""

import functools
import math
from collections.abc import Callable, Iterator

import numpy as np

from meshsim.schedules import Schedule
from meshsim.schedules.goal import Goal
from meshsim.schedules.listing import schedule_of
from meshsim.schedules.transfer_table import TransferTable
from meshsim.synthesis.flows import balance_flows, fewest_transfers, plan_of_flows, with_slots
from meshsim.synthesis.hops import Hops
from meshsim.synthesis.plans import ChunkPlan
from meshsim.synthesis.timetable import in_fewest_steps, in_least_time
from meshsim.synthesis.trees import pack_trees, plan_of_trees, roots_of
from meshsim.topology.network import Ints

NAME = "synthesized"

# A *cut* is so many chunks for each root, or pair. Powers of two divide the usual buffers.
_CUTS = (1, 4, 16, 32, 64, 128, 256)
_CUTS_OF_ONE_ROOT = (1, 4, 16, 64, 256, 1024)
_MOST_TRANSFERS = 2**19
_SMALLEST_CHUNK = 16  # bytes
_ENOUGH_TREES = 256  # in all, to fill a cut; past that, chunks share a tree
_FEWEST_TREES = 16  # of each root
# *Haste* is what a step costs against crowding: from the fewest steps, to the most bandwidth.
_HASTES_OF_TREES = (1000.0, 4.0, 1.0, 0.1)
_HASTES_OF_FLOWS = (0.3, 0.01)


class CandidateSchedules:
    """Makes the schedules of each cut. `tick` is that of a `TimeLimit`."""

    def __init__(self, goal: Goal, hops: Hops, nbytes: int, tick: Callable[[], float]) -> None:
        self._goal = goal
        self._hops = hops
        self._nbytes = max(1, nbytes)
        self._tick = tick
        self._is_flow = goal.collective == "all_to_all"
        self._roots = len(roots_of(goal))
        self._hastes: tuple[float, ...] = _HASTES_OF_FLOWS if self._is_flow else _HASTES_OF_TREES
        self._forest = functools.cache(functools.partial(pack_trees, goal, hops, tick=tick))
        self._flows = functools.cache(functools.partial(balance_flows, hops, tick=tick))

    def cuts(self) -> list[int]:
        """Those that are worth trying at this size."""
        transfers = self._roots * (self._goal.ranks - 1)
        if self._is_flow:
            transfers = fewest_transfers(self._hops)
        most_by_size = max(1, self._nbytes / self._roots / _SMALLEST_CHUNK)
        most = min(_MOST_TRANSFERS / transfers, most_by_size)
        ladder = _CUTS if self._roots > 1 else _CUTS_OF_ONE_ROOT
        return [cut for cut in ladder if cut <= most]

    def of_cut(self, cut: int, with_fewest_steps: bool) -> Iterator[Schedule]:
        """Each that is the quickest so far by a rough count and, if asked, the shortest."""
        least = math.inf
        best = self._hastes[-1]
        for haste in reversed(self._hastes):
            plan = self._plan(cut, haste)
            timed = in_least_time(plan, self._hops, self._nbytes, self._tick)
            if timed.time < least:
                least = timed.time
                best = haste
                yield self._schedule(plan, timed.step)
        if with_fewest_steps:
            yield self._schedule(plan, in_fewest_steps(plan, self._hops, self._nbytes).step)
        if cut > 1:  # finer cuts aim at bandwidth, so they never call for more haste
            self._hastes = self._hastes[self._hastes.index(best) :]

    def _plan(self, cut: int, haste: float) -> ChunkPlan:
        if self._is_flow:
            return plan_of_flows(self._hops, self._flows(haste), cut)
        few = cut * self._roots <= _ENOUGH_TREES
        trees = cut if few else min(cut, max(_FEWEST_TREES, cut // 4))
        return plan_of_trees(self._goal, self._hops, self._forest(trees, haste), cut)

    def _schedule(self, plan: ChunkPlan, step: Ints) -> Schedule:
        src, dst = self._hops.src[plan.hop], self._hops.dst[plan.hop]
        table = TransferTable(step, src, dst, plan.chunk, plan.chunk, plan.reduce)
        if self._is_flow:
            table = with_slots(plan, table, self._goal.ranks)
        order = np.lexsort((table.chunk, table.dst, table.src, table.reduce, table.step))
        return schedule_of(self._goal, table.take(order), plan.chunks, NAME)
