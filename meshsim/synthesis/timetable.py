"""Putting a plan's transfers into steps.

A step lasts as long as its busiest link, so each is filled until all links are about as busy.
Many short steps keep the narrowest links busy from first to last, and few long ones save latency.
"""

import functools
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from meshsim.synthesis.hops import Hops
from meshsim.synthesis.plans import ChunkPlan
from meshsim.topology.network import Floats, Ints
from meshsim_kernels.packing import fill_step

_MOST_STEPS = 256
_CHUNKS_A_STEP = 32  # into a rank, as a first guess: with fewer, unequal links end unevenly
_STRETCHES = 1 + 0.11 * np.arange(4)  # of a step, one of which may suit whole chunks better
_URGENCY = 30.0  # how fast a link stops mattering as its work falls below the busiest's
_TAPER = 0.25  # a tapered step lasts this share of the time to the nearer end,
_SHORTEST = 1 / 16  # plus this share of a full step
_FAIR = 0.3  # the weight of the hops ahead of a chunk, against its turn
_MOST_REVERSALS = 6
_GAIN = 0.998  # a change is progress if it takes less than this share of the time


class Timetable(NamedTuple):
    time: float  # roughly: the sum over steps of the busiest link and the slowest hop
    step: Ints  # by transfer


class _Style(NamedTuple):
    steps: int  # of full length, if nothing had to wait
    tapers: bool  # whether steps are short while the pipeline fills and drains
    farthest_first: bool  # or else chunks mostly take turns

    def length(self, total: float, elapsed: float, left: float) -> float:
        """Of the next step."""
        full = total / self.steps
        return min(full, _SHORTEST * full + _TAPER * min(elapsed, left)) if self.tapers else full

    def order(self, plan: ChunkPlan) -> Ints:
        if self.farthest_first:
            return np.lexsort((plan.turn, -plan.ahead))
        return np.argsort(plan.turn - _FAIR * plan.ahead / max(1, plan.ahead.max()), kind="stable")

    def neighbours(self) -> Iterator["_Style"]:
        yield self._replace(farthest_first=not self.farthest_first)
        yield self._replace(steps=max(1, self.steps // 2))
        yield self._replace(steps=min(_MOST_STEPS, self.steps * 2))
        yield self._replace(tapers=not self.tapers)


def _loads(plan: ChunkPlan, hops: Hops, nbytes: float) -> Floats:
    return hops.load(np.bincount(plan.hop, minlength=len(hops.src)), nbytes / plan.chunks)


def _timetable(plan: ChunkPlan, hops: Hops, nbytes: float, style: _Style, order: Ints) -> Timetable:
    """Step after step, send those that are ready and fit, in this order."""
    routes = hops.routes(nbytes / plan.chunks)
    left = _loads(plan, hops, nbytes)
    hop, source, target = plan.hop[order], plan.source[order], plan.target[order]
    awaited = np.append(plan.arrivals, 1)
    step = np.empty_like(order)
    total = left.max()
    gap = hops.latency[hop].mean()
    elapsed = 0.0
    number = 0
    while len(ready := np.flatnonzero((awaited == 0).take(source))):
        budgets = style.length(total, elapsed, left.max()) * _STRETCHES
        loads = np.zeros((len(budgets), len(left)))
        taken = np.empty((len(budgets), len(ready)), bool)
        fill_step(routes, hop[ready], budgets, loads, taken)
        lasts = loads.max(axis=1)
        urgency = np.exp(_URGENCY * (left / left.max() - 1))  # by link
        best = (loads @ urgency / (lasts + gap)).argmax()
        sent = ready[taken[best]]
        step[order[sent]] = number
        source[sent] = len(plan.arrivals)  # a stop that nothing ever reaches
        np.subtract.at(awaited, target[sent], 1)
        left -= loads[best]
        elapsed += lasts[best] + hops.latency[hop[sent]].max()
        number += 1
    return Timetable(float(elapsed), step)


def in_fewest_steps(plan: ChunkPlan, hops: Hops, nbytes: float) -> Timetable:
    """Each transfer goes as soon as its chunk is there."""
    style = _Style(1, tapers=False, farthest_first=True)
    return _timetable(plan, hops, nbytes, style, style.order(plan))


def in_least_time(
    plan: ChunkPlan, hops: Hops, nbytes: float, tick: Callable[[], float]
) -> Timetable:
    """Climb from a guess at the number of steps, and then tighten the result."""

    @functools.cache
    def timed(style: _Style) -> Timetable:
        tick()
        return _timetable(plan, hops, nbytes, style, style.order(plan))

    # In k steps, about 1 / k of the time is lost to waiting, and k latencies are paid.
    busiest = _loads(plan, hops, nbytes).max()
    by_latency = (busiest / max(hops.latency[plan.hop].mean(), busiest / _MOST_STEPS**2)) ** 0.5
    by_chunks = len(plan.hop) / hops.ranks / _CHUNKS_A_STEP
    guess = 2 ** int(np.log2(max(1, min(by_latency, by_chunks))))
    better: _Style | None = _Style(guess, tapers=guess >= 16, farthest_first=True)
    while better:
        style = better
        to_beat = timed(better).time * _GAIN
        better = next((each for each in style.neighbours() if timed(each).time < to_beat), None)

    # Timed from its end, a plan shows which transfers cannot wait, and those then go first.
    best = latest = timed(style)
    for reversal in range(_MOST_REVERSALS):
        tick()
        is_backwards = reversal % 2 == 0
        before = best.time
        order = np.argsort(-latest.step, kind="stable")
        latest = _timetable(plan.backwards if is_backwards else plan, hops, nbytes, style, order)
        if latest.time < best.time:
            best = latest._replace(step=latest.step.max() - latest.step) if is_backwards else latest
        if not is_backwards and best.time > _GAIN * before:
            break
    return best
