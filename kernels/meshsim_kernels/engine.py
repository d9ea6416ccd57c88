"""The event loop that times every workload.

A task starts when all that it waits for have ended, and first spends its fixed seconds. A transfer
then goes through its phases, each a flow that shares links max-min fairly with all the others.
Compute runs slower while its ranks take part in a transfer.
"""

from typing import NamedTuple

import numpy as np

from meshsim_kernels.events import SIMULTANEOUS
from meshsim_kernels.heap import Heap, pop, set_due
from meshsim_kernels.jit import Flags, Floats, Ints, helper, lean_kernel
from meshsim_kernels.routes import Routes
from meshsim_kernels.sharing import Sharing, join, leave, share_out
from meshsim_kernels.waits import NONE, Indices, Waits


class Costs(NamedTuple):
    """Tasks that repeat one another have one *job*, by which the first seven are indexed."""

    seconds: Floats
    alone: Floats  # of a transfer: all its seconds, if it shares no link
    speed: Floats  # beside a transfer, as a share of its speed alone
    is_transfer: Flags
    team: Ints
    nbytes: Floats
    plan: Ints
    kind_starts: Ints  # team t has the kinds of rank kinds[kind_starts[t] : kind_starts[t + 1]]
    kinds: Ints
    phase_starts: Ints  # and so for the phases of a plan
    phase_route: Ints
    phase_size: Floats  # for each of the job's bytes
    one_share: Floats  # what `Routes.shares` is when a single task is on the route


class Clocks(NamedTuple):
    job: Indices  # by task
    start: Floats
    end: Floats  # negative until it has ended
    cause: Indices  # the task whose end started it
    phase: Indices  # NONE during its fixed seconds
    neighbour: Indices  # the next in its list: of those on one route, or computing on one kind
    flowing: Ints  # by route: its list
    flows: Ints  # how long that is
    rate: Floats  # of each task on it
    computing: Ints  # by kind of rank: its list
    transfers: Ints  # how many it takes part in now


def new_clocks(job: Indices, routes: int, kinds: int) -> Clocks:
    return Clocks(
        job=job,
        start=np.zeros(len(job)),
        end=np.full(len(job), -1.0),
        cause=np.empty(len(job), np.int32),
        phase=np.full(len(job), NONE, np.int32),
        neighbour=np.empty(len(job), np.int32),
        flowing=np.full(routes, NONE),
        flows=np.zeros(routes, np.int64),
        rate=np.zeros(routes),
        computing=np.full(kinds, NONE),
        transfers=np.zeros(kinds, np.int64),
    )


@helper
def _enlist(c: Clocks, lists: Ints, which: int, task: int) -> None:
    c.neighbour[task] = lists[which]
    lists[which] = task


@helper
def _delist(c: Clocks, lists: Ints, which: int, task: int) -> None:
    before = lists[which]
    if before == task:
        lists[which] = c.neighbour[task]
        return
    while c.neighbour[before] != task:
        before = c.neighbour[before]
    c.neighbour[before] = c.neighbour[task]


@helper
def _count_transfer(costs: Costs, c: Clocks, heap: Heap, job: int, change: int, now: float) -> None:
    """A rank's first transfer slows its compute, and the end of its last lets that recover."""
    team = costs.team[job]
    for i in range(costs.kind_starts[team], costs.kind_starts[team + 1]):
        kind = costs.kinds[i]
        c.transfers[kind] += change
        task = c.computing[kind] if c.transfers[kind] == (change > 0) else NONE
        while task != NONE:
            left = heap.due[heap.position[task]] - now
            speed = costs.speed[c.job[task]]
            set_due(heap, task, now + (left / speed if change > 0 else left * speed))
            task = c.neighbour[task]


@helper
def _count_flow(costs: Costs, routes: Routes, c: Clocks, s: Sharing, route: int, by: int) -> None:
    """To the links, n tasks on one route are one flow that loads them n times as much."""
    if c.flows[route]:
        leave(s, routes, route)
    c.flows[route] += by
    if c.flows[route]:
        for entry in range(routes.starts[route], routes.starts[route + 1]):
            routes.shares[entry] = c.flows[route] * costs.one_share[entry]
        join(s, routes, route)


@helper
def _start(costs: Costs, c: Clocks, heap: Heap, task: int, cause: int, now: float) -> None:
    job = c.job[task]
    c.start[task] = now
    c.cause[task] = cause
    seconds = costs.seconds[job]
    if costs.is_transfer[job]:
        _count_transfer(costs, c, heap, job, 1, now)
    elif costs.speed[job] < 1:
        kind = costs.kinds[costs.kind_starts[costs.team[job]]]
        _enlist(c, c.computing, kind, task)
        if c.transfers[kind]:
            seconds /= costs.speed[job]
    set_due(heap, task, now + seconds)


@helper
def _next_phase(costs: Costs, routes: Routes, c: Clocks, s: Sharing, task: int) -> bool:
    """Move a transfer on. False if it has no phase left."""
    plan = costs.plan[c.job[task]]
    phase = c.phase[task]
    if phase == NONE:
        phase = costs.phase_starts[plan]
    else:
        _delist(c, c.flowing, costs.phase_route[phase], task)
        _count_flow(costs, routes, c, s, costs.phase_route[phase], -1)
        phase += 1
    if phase == costs.phase_starts[plan + 1]:
        return False
    c.phase[task] = phase
    _enlist(c, c.flowing, costs.phase_route[phase], task)
    _count_flow(costs, routes, c, s, costs.phase_route[phase], 1)
    return True


@helper
def _retime(costs: Costs, routes: Routes, c: Clocks, s: Sharing, heap: Heap, now: float) -> int:
    """Share the links out again, and move the ends of the flows. Returns how many it looked at."""
    seen = 0
    for i in range(share_out(s, routes)):
        route = s.listed_flows[i]
        task, rate = c.flowing[route], s.rate[route]
        while task != NONE:
            if heap.position[task] < 0:  # it has just joined
                left = costs.nbytes[c.job[task]] * costs.phase_size[c.phase[task]]
                due = now + left / rate
                alone = c.start[task] + costs.alone[c.job[task]]
                # Rounding must not tell an undisturbed transfer from its estimate.
                set_due(heap, task, alone if abs(due - alone) < 1e-13 * due else due)
            elif rate != c.rate[route]:
                left = (heap.due[heap.position[task]] - now) * c.rate[route]
                set_due(heap, task, now + left / rate)
            task = c.neighbour[task]
            seen = seen + 1
        c.rate[route] = rate
    return seen


@lean_kernel
def begin(costs: Costs, waits: Waits, c: Clocks, heap: Heap) -> None:
    """Start all that waits for nothing."""
    for task in range(len(c.job)):
        if not waits.awaited[task]:
            _start(costs, c, heap, task, NONE, 0.0)


@lean_kernel
def advance(
    costs: Costs, routes: Routes, waits: Waits, c: Clocks, s: Sharing, heap: Heap, budget: int
) -> None:
    """Handle events until none is left, or about `budget` tasks have been looked at."""
    while heap.size[0] and budget > 0:
        now = heap.due[0]
        while heap.size[0] and heap.due[0] <= now * (1 + SIMULTANEOUS):
            task = pop(heap)
            job = c.job[task]
            budget = budget - 1
            if costs.is_transfer[job]:
                if _next_phase(costs, routes, c, s, task):
                    continue
                _count_transfer(costs, c, heap, job, -1, now)
            elif costs.speed[job] < 1:
                _delist(c, c.computing, costs.kinds[costs.kind_starts[costs.team[job]]], task)
            c.end[task] = now
            wait = waits.first[task]
            while wait != NONE:
                later = waits.later[wait]
                waits.awaited[later] -= 1
                if not waits.awaited[later]:
                    _start(costs, c, heap, later, task, now)
                wait = waits.next[wait]
        if s.listed[0]:
            budget -= _retime(costs, routes, c, s, heap, now)
