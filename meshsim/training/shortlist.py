"""The plans that fit, in the order of their bounds, screened only as far as they are asked for.

A plan arrives with the time of its kernels alone. Whichever bound is least is then tightened, by
one level at a time, and a plan is next in the order when its last bound is still the least. Most
plans drop behind early, and their transfers are never routed.
"""

import heapq
import itertools
import math
from collections.abc import Callable, Iterable, Sequence
from enum import IntEnum
from functools import partial
from typing import NamedTuple

from meshsim.models.parallelism import Parallelism, changed_plan
from meshsim.sweeps.running import run_all
from meshsim.training.memory import Memory
from meshsim.training.program import StepProgram
from meshsim.training.screening import ROUNDING, Screen
from meshsim.training.space import Space, Split, split_of
from meshsim_kernels.garbage import collector_paused


class Tightness(IntEnum):
    """What a bound takes into account, beside all that the levels before it do."""

    KERNELS = 0
    TRANSFERS = 1  # those inside the layers
    ZERO = 2  # and those that ZeRO adds to each pass
    SCHEDULE = 3  # the pipeline pass by pass, and what moves once a step


class Candidate(NamedTuple):
    """A plan, and a time that it cannot beat. At the last level, it is in its likeliest order."""

    plan: Parallelism
    memory: Memory
    bound: float
    level: Tightness = Tightness.KERNELS


class Shortlist:
    """A plan is known by its number, which is its index in `entries`."""

    def __init__(self, space: Space, entries: Sequence[Candidate], progress: bool) -> None:
        self.job = space.job
        self.entries = list(entries)
        self.played = 0  # plans times orders that were screened pass by pass
        self._space = space
        self._progress = progress
        self._screens: dict[Split, Screen] = {}
        self._in_order: list[int] = []
        self._rest = sorted(map(self._rank, range(len(entries))))  # a heap

    def __len__(self) -> int:
        return len(self.entries)

    def __getstate__(self) -> dict[str, object]:
        return vars(self) | {"_screens": {}}  # they know passes by their addresses

    @collector_paused()
    def at(self, place: int) -> int:
        """The number of the plan whose last bound is at that place, from the least."""
        while place >= len(self._in_order):
            least = self._rest[0]
            number = least[-1]
            if least != self._rank(number):
                heapq.heapreplace(self._rest, self._rank(number))
            elif self.entries[number].level < Tightness.SCHEDULE:
                self._tighten(number)
            else:
                self._in_order.append(heapq.heappop(self._rest)[-1])
        return self._in_order[place]

    def bound(self, number: int, enough: float = math.inf) -> float:
        """A plan's last bound, or an earlier one if that already reaches `enough`."""
        while (entry := self.entries[number]).level < Tightness.SCHEDULE and entry.bound < enough:
            self._tighten(number)
        return entry.bound

    def screen_all(self) -> None:
        """Split after split, so that what the plans of one have in common need not be kept."""
        left = [n for n, entry in enumerate(self.entries) if entry.level < Tightness.SCHEDULE]
        by_split = itertools.groupby(left, lambda number: split_of(self.entries[number].plan))
        calls = [partial(self._screen_split, split, list(numbers)) for split, numbers in by_split]
        self.run(calls, "screening plans")

    def screen_for(self, plan: Parallelism) -> Screen:
        split = split_of(plan)
        if split not in self._screens:
            self._screens[split] = Screen(self.job, self._space.orders(split))
        return self._screens[split]

    def run(self, calls: Sequence[Callable[[], object]], title: str) -> None:
        """With a progress bar, if they take long."""
        _, errors, interrupted = run_all(calls, None, title, self._progress)
        if interrupted:
            raise KeyboardInterrupt
        if errors:
            raise errors[min(errors)]

    def _rank(self, number: int) -> tuple[float, int, int]:
        entry = self.entries[number]
        return entry.bound, entry.memory.total, number

    @collector_paused()
    def _screen_split(self, split: Split, numbers: Iterable[int]) -> None:
        for number in numbers:
            self.entries[number] = self._screened(self.entries[number])
        del self._screens[split]

    def _tighten(self, number: int) -> None:
        entry = self.entries[number]
        level = Tightness(entry.level + 1)
        if level == Tightness.SCHEDULE:
            self.entries[number] = self._screened(entry)
            return
        plan = entry.plan
        parts = self.job.parts(plan).under(
            self.job.moves_as(plan) if level == Tightness.ZERO else 0
        )
        bound = self.screen_for(plan).rough_bound(parts, self.job.pipeline(plan))
        self.entries[number] = Candidate(plan, entry.memory, bound, level)

    def _screened(self, entry: Candidate) -> Candidate:
        screen = self.screen_for(entry.plan)
        bounds = screen.bounds(StepProgram(self.job, entry.plan))
        self.played += len(bounds)
        least = bounds[0][0]
        # In a tie, the order nearer to the default wins.
        order = min(order for bound, order in bounds if bound <= least * (1 + ROUNDING))
        plan = changed_plan(entry.plan, order=screen.orders[order].order)
        return Candidate(plan, entry.memory, least, Tightness.SCHEDULE)
