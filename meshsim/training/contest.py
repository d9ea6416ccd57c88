"""Plans in order of the engine's times, found as they are asked for.

A screened plan has a time that it cannot beat. The engine plays the plan whose bound is least, and
a played step is next in the order once no bound is below it. So the best need only a few runs.
"""

import heapq
import math
from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from meshsim.models.parallelism import Parallelism, changed_plan
from meshsim.sweeps.running import run_all
from meshsim.training.memory import Memory
from meshsim.training.program import Program
from meshsim.training.screening import Screen
from meshsim.training.space import Space, Split
from meshsim.training.steps import Step, step_of

_ROUNDING = 1e-9
# The engine ranks plans of so many operations in all, which takes a few minutes. A plan counts
# for some more than it has, since it must be written down and priced.
_BUDGET = 3 * 2**26
_OVERHEAD = 2**16
# Among more than a few plans, another order of axes is played only if its bound is this far below
# the time to beat, and this far above the last one that was played.
_FEW, _WORTH_TRYING, _APART = 256, 0.03, 0.01


class Entry(NamedTuple):
    """A plan, in the order of axes that the screen likes best."""

    bound: float
    memory: Memory
    plan: Parallelism
    operations: int


class Contest:
    def __init__(self, space: Space, entries: Sequence[Entry], progress: bool) -> None:
        self._space = space
        self._progress = progress
        self.entries = sorted(entries, key=lambda entry: (entry.bound, entry.memory.total))
        costs = np.cumsum([entry.operations + _OVERHEAD for entry in self.entries])
        self._finalists = min(len(entries), 1 + int(np.searchsorted(costs, _BUDGET)))
        self._played: dict[int, Step] = {}
        self._ranked: list[int] = []
        self._waiting: list[tuple[float, int, int]] = []  # a heap of time, memory and entry
        self._entered = 0
        self._screens: dict[Split, Screen] = {}

    def at(self, place: int) -> Step:
        """Past the finalists, plans follow in the order of their bounds, and are timed if asked."""
        self._play_up_to(place)
        while place >= len(self._ranked):
            number = self._entered
            bound = self.entries[number].bound if number < len(self.entries) else math.inf
            if self._waiting and self._waiting[0][0] < bound * (1 - _ROUNDING):
                self._ranked.append(heapq.heappop(self._waiting)[2])
                continue
            if number < self._finalists:
                heapq.heappush(self._waiting, (*_merit(self._step(number)), number))
            else:
                self._ranked.append(number)
            self._entered += 1
        if (number := self._ranked[place]) < self._finalists:
            return self._played[number]
        bound, memory, plan, _ = self.entries[number]
        return Step._untimed(plan, bound, memory, self._space.job)

    def front(self) -> list[Step]:
        """A plan is played only if no smaller one is known to be as quick as its bound."""
        found = list[Step]()
        least = math.inf
        for number in sorted(range(len(self.entries)), key=lambda n: self.entries[n].memory.total):
            bound = self.entries[number].bound
            to_beat = found[0].time if found else math.inf
            if bound < (to_beat if number < self._finalists else least):
                found = front_of([*found, self._step(number)])
            least = min(least, bound)
        return found

    def best_by_split(self, count: int) -> list[Step]:
        """The best step of each of the `count` best splits."""
        best: dict[Split, Step] = {}
        for number, (bound, _, plan, _) in enumerate(self.entries):
            if len(best) >= count and bound > sorted(s.time for s in best.values())[count - 1]:
                break
            if (split := _split(plan)) not in best or bound <= best[split].time:
                step = self._step(number)
                best[split] = min(best.get(split, step), step, key=_merit)
        return sorted(best.values(), key=_merit)[:count]

    def points(self) -> list[tuple[int, float]]:
        """The memory of every plan, and its time or, if it has not been played, its bound."""
        self._play_up_to(len(self.entries) if len(self.entries) <= _FEW else 0)
        times = {number: step.time for number, step in self._played.items()}
        points = [(e.memory.total, times.get(i, e.bound)) for i, e in enumerate(self.entries)]
        return sorted(points, key=lambda point: point[::-1])

    def _play_up_to(self, count: int) -> None:
        if len(numbers := range(self._entered, min(count, self._finalists))) > 1:
            calls = [partial(self._step, number) for number in numbers]
            if run_all(calls, None, "timing plans", self._progress).interrupted:
                raise KeyboardInterrupt

    def _step(self, number: int) -> Step:
        if number not in self._played:
            step = step_of(self._space.job, self.entries[number].plan)
            self._played[number] = (
                self._reordered(step, self.entries[number]) if number < self._finalists else step
            )
        return self._played[number]

    def _reordered(self, best: Step, entry: Entry) -> Step:
        """In the best order of its axes. Orders that the screen cannot tell apart count as one."""
        job = self._space.job
        (bound, _, plan, _) = entry
        if (split := _split(plan)) not in self._screens:
            self._screens[split] = Screen(job, self._space.orders(split))
        screen = self._screens[split]
        is_few = len(self.entries) <= _FEW
        below, apart = (_ROUNDING, _ROUNDING) if is_few else (_WORTH_TRYING, _APART)
        for other, order in screen.bounds(Program(job, plan), best.time * (1 - below)):
            if bound * (1 + apart) < other < best.time * (1 - below):
                bound = other
                tried = step_of(job, changed_plan(plan, order=screen.orders[order].order))
                best = tried if tried.time < best.time * (1 - _ROUNDING) else best
        return best


def _split(plan: Parallelism) -> Split:
    return Split._make(getattr(plan, axis) for axis in Split._fields)


def _merit(step: Step) -> tuple[float, int]:
    """In a tie, the smaller plan wins."""
    return step.time, step.memory.total


def front_of(steps: Sequence[Step]) -> list[Step]:
    """Those that no other beats on both time and memory, from fastest to smallest."""
    front: list[Step] = []
    for step in sorted(steps, key=_merit):
        if not front or step.memory.total < front[-1].memory.total:
            front.append(step)
    return front
