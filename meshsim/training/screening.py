"""A time that a step cannot beat, and that is quick to work out. A search screens plans with it.

It reads the operations that the workload is written from, at their prices alone. What it leaves out
only slows a step: transfers that share links, and compute that buckets and sends slow down.
"""

import math
from collections import Counter
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import numpy as np

from meshsim.models.layers import BACKWARD, FORWARD, OF_INPUT, Part
from meshsim.models.operations import OfWeights, Overlap, Pass, Transfer
from meshsim.models.parallelism import Parallelism
from meshsim.models.placement import Ranks
from meshsim.models.software import overlapped, slowest_pace
from meshsim.support.caches import remember
from meshsim.topology.network import Floats, Ints
from meshsim.training.job import Job
from meshsim.training.pipeline import Durations, Pipeline
from meshsim.training.program import StepProgram
from meshsim.training.routes import Route, route_of
from meshsim.workloads.pricing import interference

ROUNDING = 1e-9  # times that differ by less than this share are equal


def kernel_bound(job: Job, plan: Parallelism) -> float:
    """The first bound: the kernels that must run one after another, with no transfers."""
    pace = slowest_pace(job.software, plan.dp * plan.cp)
    in_series = job.pipeline(plan).in_series @ job.compute_seconds(job.parts(plan))
    return float(max(in_series)) * pace * (1 - ROUNDING)


class _Times(NamedTuple):
    """Those of some parts. The last index of each is the order of axes."""

    alone: Floats  # by part and kind of pass
    steady: Floats  # the same, with the gradients of the layer before on their way
    both_ways: Floats  # by part
    gradients: Floats | None  # by part, what `_with_gradients` gives, if they trail its passes
    rest: Floats  # the other fields of Durations

    def durations(self, order: int) -> Durations:
        parts = tuple(map(tuple, self.steady[..., order].tolist()))
        return Durations(parts, *self.rest[:, order].tolist())


class Screen:
    """For plans with the same sizes of axes. Each time is an array, by the order of those axes."""

    def __init__(self, job: Job, orders: Sequence[Parallelism]) -> None:
        self.orders = orders
        self._job = job
        self._zeros = np.zeros(len(orders))
        self._ranks = [Ranks(plan, job.allocation, job.software) for plan in orders]
        self._lost = interference(job.topology, job.device, job.software.interference)
        self._pace = slowest_pace(job.software, orders[0].dp * orders[0].cp)
        self._routes: dict[str, tuple[list[Route], Ints]] = {}
        self._transfers: dict[Transfer, Floats] = {}
        self._once: dict[Hashable, Any] = {}  # what many plans have in common
        self._known: dict[tuple[int, bool], tuple[Pass, tuple[Floats, Floats]]] = {}
        self._by_parts: dict[tuple[Part, ...], _Times] = {}

    def rough_bound(self, parts: tuple[Part, ...], pipeline: Pipeline) -> float:
        """Of all orders: the parts that must run one after another, with their transfers."""
        in_series = pipeline.in_series @ self._both_ways(parts)
        return float(in_series.max(axis=0).min()) * (1 - ROUNDING)

    def bounds(self, program: StepProgram, below: float | None = None) -> list[tuple[float, int]]:
        """(time, order), least first: for each order that may be `below`, or else be the best."""
        pipeline = program.pipeline
        limit = math.inf if below is None else below
        if (times := self._by_parts.get(program.parts)) is None:
            times = self._by_parts[program.parts] = self._times(program)
        around = self._sync(program, times, FORWARD, 0) + self._update(program)
        reduce = {s.first: self._sync(program, times, BACKWARD, s.first) for s in pipeline.kinds}
        # No schedule is quicker than the parts that must run one after another.
        rough = (pipeline.in_series @ times.both_ways).max(axis=0)
        if times.gradients is not None:
            rough = np.maximum(rough, self._sending_gradients(pipeline, times.gradients))
        rough = rough + around
        found = []
        for order in np.argsort(rough, kind="stable").tolist():
            if rough[order] >= limit:
                break
            finishes = pipeline.finishes(times.durations(order))
            time = around[order] + max(finishes[stage] + reduce[stage][order] for stage in reduce)
            time = float(max(time, rough[order]))
            found.append((time, order))
            if below is None:
                limit = min(limit, time)
        return sorted(found)

    def _times(self, program: StepProgram) -> _Times:
        embedding, *layers, head = alone = self._alone(program.parts)
        send = self._transfer(program.send) if program.plan.pp > 1 else self._zeros
        is_hidden = "pp" in overlapped(program.software)
        held = self._zeros if is_hidden else send
        lag = send if is_hidden else self._zeros
        steady = layers
        gradients = None
        last = program.parts[1].passes[BACKWARD][-1]
        if isinstance(last, Overlap) and last.trails and len(embedding) == 2:
            # A chunk's first layer has no gradients trailing beside it, and each later one has.
            gradients = np.array([self._with_gradients(part) for part in program.parts])
            if len(layers) == 1:
                steady = [self._passes(program.parts[1], trailing=True)]
        head_start = steady[0][BACKWARD] - layers[0][BACKWARD]
        rest = np.array([self._played(program.receive)[0], held, lag, head_start])
        both_ways = self._both_ways(program.parts)
        return _Times(alone, np.array([embedding, *steady, head]), both_ways, gradients, rest)

    def _alone(self, parts: tuple[Part, ...]) -> Floats:
        """By part and kind of pass."""
        return remember(self._once, parts, lambda: np.array([self._passes(p) for p in parts]))

    def _both_ways(self, parts: tuple[Part, ...]) -> Floats:
        """By part: forward and backward, whether that is whole or split."""
        alone = self._alone(parts)
        backward = alone[:, BACKWARD]
        if alone.shape[1] > OF_INPUT:
            backward = np.minimum(backward, alone[:, OF_INPUT:].sum(axis=1))
        return np.asarray(alone[:, FORWARD] + backward)

    def _with_gradients(self, part: Part) -> tuple[Floats, Floats, Floats]:
        """The time of its two passes, how much of that is bare compute, and its gradients' time."""
        last = part.passes[BACKWARD][-1]
        time, bare = np.sum([self._of_part(items) for items in part.passes], axis=0)
        after = last.after if isinstance(last, Overlap) and last.trails else ()
        return time, bare, sum(map(self._transfer, after), self._zeros)

    def _sending_gradients(self, pipeline: Pipeline, by_part: Floats) -> Floats:
        """Under ZeRO 2 and 3, a stage's gradients leave one at a time, after each backward pass.

        At best they go while other transfers do. For the rest of their time they slow its compute.
        """
        counts = np.array([kind.counts for kind in pipeline.kinds]) * pipeline.microbatches
        time, bare, sending = (counts @ by_part[:, column] for column in range(3))
        slowed = time + self._lost * np.maximum(sending - (time - bare), 0)
        return np.asarray(np.maximum(slowed, sending).max(axis=0))

    def _sync(self, program: StepProgram, times: _Times, direction: int, stage: int) -> Floats:
        """The earliest bucket cannot hide: it is the first to be needed, and the last done."""
        plan = program.plan
        pipeline = program.pipeline
        key = direction, stage, plan.interleave, plan.schedule, plan.zero, plan.sequence_parallel
        exposed, first, total = remember(
            self._once, key, lambda: self._syncs(program, direction, stage)
        )
        if first is None:
            return exposed
        beside = pipeline.counts[pipeline.chunks_of[stage, 0]] @ times.alone[:, direction]
        return np.asarray(exposed + np.maximum(first, total - beside))

    def _syncs(
        self, program: StepProgram, direction: int, stage: int
    ) -> tuple[Floats, Floats | None, Floats]:
        """What blocks; and of the buckets of the stage's first chunk, the earliest and all."""
        exposed = self._played(program.blocking_sync(direction, stage))[0]
        if not program.overlaps_sync(direction):
            return exposed, None, self._zeros
        counts = Counter(program.buckets(program.pipeline.chunks_of[stage, 0]))
        times = [self._played(program.sync(direction, each.weights))[0] for each in counts]
        return exposed, times[0], np.dot(list(counts.values()), times)

    def _update(self, program: StepProgram) -> Floats:
        plan = program.plan
        kinds = program.pipeline.kinds
        times = (self._played(program.update(each.first))[0] for each in kinds)
        key = plan.interleave, plan.schedule, plan.zero
        return remember(self._once, key, lambda: np.asarray(np.max(list(times), axis=0)))

    def _passes(self, part: Part, trailing: bool = False) -> Floats:
        """By kind of pass."""
        played = np.array([self._of_part(items, trailing)[0] for items in part.passes])
        return np.asarray(np.maximum(played, np.array(part.issuing(self._job.software))[:, None]))

    def _of_part(self, items: Pass, trailing: bool = False) -> tuple[Floats, Floats]:
        """Each stage of ZeRO wraps the very same pass, which is too long to hash."""
        if (key := (id(items), trailing)) not in self._known:
            self._known[key] = items, self._played(items, trailing)
        return self._known[key][1]

    def _played(self, items: Pass, trailing: bool = False) -> tuple[Floats, Floats]:
        """The time of a pass, and how much of that is compute with no transfer beside it."""
        time = self._zeros
        bare = self._zeros
        kernels = 0.0
        for item in items:
            if isinstance(item, Transfer):
                time = time + self._transfer(item)
            elif isinstance(item, Overlap):
                inner, free = self._of_part(item.work)
                transfers = item.before
                if trailing or not item.trails:
                    transfers += item.after
                sending = sum(map(self._transfer, transfers), self._zeros)
                beside = np.minimum(np.maximum(sending - inner + free, 0), free / (1 - self._lost))
                time = time + np.maximum(sending, inner + self._lost * beside)
                bare = bare + free - (1 - self._lost) * beside
            elif not isinstance(item, OfWeights):  # a settled pass has none
                kernels += self._job.kernel_seconds(item)
        return time + self._pace * kernels, bare + self._pace * kernels

    def _transfer(self, transfer: Transfer) -> Floats:
        if transfer not in self._transfers:
            if (key := transfer.among) not in self._routes:
                found = [route_of(self._job, ranks, key) for ranks in self._ranks]
                distinct = list(dict.fromkeys(found))
                self._routes[key] = distinct, np.array(list(map(distinct.index, found)))
            routes, which = self._routes[key]
            self._transfers[transfer] = np.array([each.time(transfer) for each in routes])[which]
        return self._transfers[transfer]
