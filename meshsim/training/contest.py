"""Plans in order of the engine's times, found as they are asked for.

A screened plan has a time that it cannot beat. The engine plays the plan whose bound is least, and
a played step is next in the order once no bound is below it. So the best need only a few runs.
"""

import heapq
import itertools
import math
from collections.abc import Sequence
from functools import partial

from meshsim.models.parallelism import Parallelism, changed_plan
from meshsim.training.memory import Memory
from meshsim.training.program import StepProgram
from meshsim.training.screening import ROUNDING
from meshsim.training.shortlist import Shortlist
from meshsim.training.space import Split, split_of
from meshsim.training.steps import Step, time_of
from meshsim.training.workload import operations_in

# The engine ranks plans of so many operations in all, which takes a few minutes. A plan counts
# for some more than it has, since it must be written down and priced.
_BUDGET = 3 * 2**26
_OVERHEAD = 2**16
# Among more than a few plans, another order of axes is played only if its bound is this far below
# the time to beat, and this far above the last one that was played.
_FEW = 256
_WORTH_TRYING = 0.03
_APART = 0.01


class Contest:
    """The *finalists* are the first plans of the shortlist, as many as the engine has time for."""

    def __init__(self, shortlist: Shortlist) -> None:
        self.shortlist = shortlist
        is_few = len(shortlist) <= _FEW
        self._worth_trying = ROUNDING if is_few else _WORTH_TRYING
        self._apart = ROUNDING if is_few else _APART
        self._finalists: set[int] = set()  # those found so far. All plans go by their numbers.
        self._budget = _BUDGET
        self._played: dict[int, Step] = {}  # each in the best order that has been tried
        self._untried: dict[int, list[tuple[float, Parallelism]]] = {}  # with bounds, least first
        self._entered = 0  # how many of the shortlist are waiting or ranked
        self._waiting: list[tuple[float, int, int]] = []  # a heap of time, memory and place
        self._ranked: list[int] = []

    def at(self, place: int) -> Step:
        """Past the finalists, plans follow in the order of their bounds, and are timed if asked."""
        self._play_up_to(place)
        while place >= len(self._ranked):
            if self._waiting and self._waiting[0][0] < self._next_bound() * (1 - ROUNDING):
                self._rank_the_leader()
            else:
                self._enter_the_next()
        number = self._ranked[place]
        if number in self._finalists:
            return self._step(number)
        plan, memory, bound, _ = self.shortlist.entries[number]
        return Step._untimed(plan, bound, memory, self.shortlist.job)

    def front(self) -> list[Step]:
        """A plan is played only if no smaller one is known to be as quick as its bound."""
        shortlist = self.shortlist
        self._find_finalists(len(shortlist))
        sizes = [entry.memory.total for entry in shortlist.entries]
        found: list[Step] = []
        least = math.inf  # of the bounds of all smaller plans
        smallest_first = sorted(range(len(sizes)), key=sizes.__getitem__)
        for _, alike in itertools.groupby(smallest_first, sizes.__getitem__):
            to_beat = found[0].time if found else math.inf
            for bound, number in sorted((shortlist.bound(n, to_beat), n) for n in alike):
                to_beat = found[0].time if found else math.inf
                if bound < (to_beat if number in self._finalists else least):
                    found = front_of([*found, self._step(number)])
                least = min(least, bound)
        return found

    def best_by_split(self, count: int) -> list[Step]:
        """The best step of each of the `count` best splits."""
        best: dict[Split, Step] = {}
        for number in map(self._enrol, range(len(self.shortlist))):
            plan, _, bound, _ = self.shortlist.entries[number]
            if len(best) >= count and bound > sorted(s.time for s in best.values())[count - 1]:
                break
            split = split_of(plan)
            if split not in best or bound <= best[split].time:
                step = self._step(number)
                best[split] = min(best.get(split, step), step, key=_merit)
        return sorted(best.values(), key=_merit)[:count]

    def points(self) -> list[tuple[int, float]]:
        """The memory of every plan, and its time or, if it has not been played, its bound."""
        self.shortlist.screen_all()
        if 0 < len(self.shortlist) <= _FEW:
            self._find_finalists(_FEW)
            self.shortlist.run([partial(self._step, n) for n in self._finalists], "timing plans")
        times = {number: step.time for number, step in self._played.items()}
        points = [
            (entry.memory.total, times.get(number, entry.bound))
            for number, entry in enumerate(self.shortlist.entries)
        ]
        return sorted(points, key=lambda point: point[::-1])

    def _enter_the_next(self) -> None:
        """A finalist waits with its time or, if that is less, the bound of an untried order."""
        number = self._enrol(self._entered)
        if number in self._finalists:
            time, memory = _merit(self._first_step(number))
            least = min([time, *(bound for bound, _ in self._untried.get(number, []))])
            heapq.heappush(self._waiting, (least, memory, self._entered))
        else:
            self._ranked.append(number)
        self._entered += 1

    def _rank_the_leader(self) -> None:
        """Unless its other orders, now that they are tried, are not as quick as their bounds."""
        least, _, place = self._waiting[0]
        number = self.shortlist.at(place)
        step = self._step(number)
        if step.time > least:
            heapq.heapreplace(self._waiting, (*_merit(step), place))
        else:
            heapq.heappop(self._waiting)
            self._ranked.append(number)

    def _next_bound(self) -> float:
        """No plan that is still to enter can beat this."""
        if self._entered == len(self.shortlist):
            return math.inf
        return self.shortlist.bound(self.shortlist.at(self._entered))

    def _enrol(self, place: int) -> int:
        """The number of the plan at a place of the shortlist, which may now become a finalist."""
        number = self.shortlist.at(place)
        if place == len(self._finalists) and self._budget > 0:
            program = StepProgram(self.shortlist.job, self.shortlist.entries[number].plan)
            self._budget -= operations_in(program) + _OVERHEAD
            self._finalists.add(number)
        return number

    def _find_finalists(self, most: int) -> None:
        def find(place: int) -> None:
            if self._budget > 0:
                self._enrol(place)

        places = range(len(self._finalists), min(most, len(self.shortlist), _BUDGET // _OVERHEAD))
        if places and self._budget > 0:
            self.shortlist.run([partial(find, place) for place in places], "screening plans")

    def _play_up_to(self, count: int) -> None:
        """Do at once, with progress bars, what the first `count` places are sure to need."""
        if count > len(self.shortlist) // 2 and count > self._entered + 1:
            self.shortlist.screen_all()
        self._find_finalists(count)
        places = range(self._entered, min(count, len(self._finalists)))
        if len(places) > 1:
            calls = [partial(self._first_step, self.shortlist.at(place)) for place in places]
            self.shortlist.run(calls, "timing plans")

    def _step(self, number: int) -> Step:
        """In the best order of its axes."""
        best = self._first_step(number)
        for bound, plan in self._untried.get(number, []):
            if bound < best.time * (1 - self._worth_trying):
                tried = self._play(plan, best.memory)
                if tried.time < best.time * (1 - ROUNDING):
                    best = tried
        self._played[number] = best
        self._untried.pop(number, None)
        return best

    def _first_step(self, number: int) -> Step:
        """In the order that the screen likes best, unless others have been tried already."""
        if number not in self._played:
            entry = self.shortlist.entries[number]
            step = self._play(entry.plan, entry.memory)
            if number in self._finalists:
                self._untried[number] = self._other_orders(number, step.time)
            self._played[number] = step
        return self._played[number]

    def _play(self, plan: Parallelism, memory: Memory) -> Step:
        job = self.shortlist.job
        return Step(plan, time_of(job, plan), memory, job)

    def _other_orders(self, number: int, to_beat: float) -> list[tuple[float, Parallelism]]:
        """Those that are worth trying. Orders that the screen cannot tell apart count as one."""
        plan, _, last, _ = self.shortlist.entries[number]
        screen = self.shortlist.screen_for(plan)
        limit = to_beat * (1 - self._worth_trying)
        others = []
        for bound, order in screen.bounds(StepProgram(self.shortlist.job, plan), limit):
            if last * (1 + self._apart) < bound < limit:
                others.append((bound, changed_plan(plan, order=screen.orders[order].order)))
                last = bound
        return others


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
