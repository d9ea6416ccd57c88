"""The event loop of the flow simulator.

A transfer waits out its latency, and then flows at its fair share until its bytes are through. An
endpoint starts the sends of a step when its sends and receives of all earlier steps have ended.
"""

from typing import NamedTuple

import numpy as np

from meshsim_kernels.heap import Heap, pop, set_due
from meshsim_kernels.jit import Floats, Ints, helper, kernel, lean_kernel
from meshsim_kernels.routes import Routes
from meshsim_kernels.sharing import Sharing, join, leave, share_out

# Events this close, relative to the clock, differ only by rounding and are handled as one.
SIMULTANEOUS = 1e-11


class Transfers(NamedTuple):
    """Transfers, in order of step. A route has one sender, so it carries one at a time."""

    step: Ints
    route: Ints
    latency: Floats
    size: Floats  # by route, as are the next two
    sender: Ints
    receiver: Ints


class Progress(NamedTuple):
    start: Floats  # by transfer
    end: Floats  # negative until it has ended
    agenda: Ints  # the transfers of endpoint e, in order, from agenda_starts[e] to the next
    agenda_starts: Ints
    unfinished: Ints  # by endpoint, its first place in the agenda that has not ended
    unseen: Ints  # and its first that has not been considered for starting
    transfer: Ints  # by route, the one that it is carrying
    rate: Floats  # 0 while it waits out its latency
    finish: Floats
    ended: Ints  # one element: how many transfers


def new_progress(work: Transfers, endpoints: int) -> Progress:
    transfers, routes = len(work.step), len(work.size)
    return Progress(
        start=np.empty(transfers),
        end=np.full(transfers, -1.0),
        agenda=np.empty(2 * transfers, np.int64),
        agenda_starts=np.zeros(endpoints + 1, np.int64),
        unfinished=np.empty(endpoints, np.int64),
        unseen=np.empty(endpoints, np.int64),
        transfer=np.empty(routes, np.int64),
        rate=np.empty(routes),
        finish=np.empty(routes),
        ended=np.zeros(1, np.int64),
    )


@kernel
def run_unshared(
    work: Transfers, routes: Routes, bandwidth: Floats, start: Floats, end: Floats, endpoints: int
) -> bool:
    """Time the transfers step by step, with no events. False, at once, if two meet on a link.

    Rings and many other schedules give each transfer its links to itself, so its rate is known.
    """
    seconds = np.zeros(len(work.size))
    for route in range(len(seconds)):
        for entry in range(routes.starts[route], routes.starts[route + 1]):
            alone = work.size[route] / (bandwidth[routes.links[entry]] / routes.shares[entry])
            seconds[route] = max(seconds[route], alone)
    ready = np.zeros(endpoints)
    free_at = np.zeros(len(bandwidth))
    first = 0
    for transfer, route in enumerate(work.route):
        while work.step[first] < work.step[transfer]:
            for endpoint in (work.sender[work.route[first]], work.receiver[work.route[first]]):
                ready[endpoint] = max(ready[endpoint], end[first])
            first += 1
        start[transfer] = ready[work.sender[route]]
        flows_from = start[transfer] + work.latency[transfer]
        end[transfer] = flows_from + seconds[route]
        for entry in range(routes.starts[route], routes.starts[route + 1]):
            if free_at[routes.links[entry]] > flows_from * (1 + SIMULTANEOUS):
                return False
            free_at[routes.links[entry]] = end[transfer]
    return True


@helper
def _start_what_is_ready(
    work: Transfers, p: Progress, heap: Heap, endpoint: int, now: float
) -> None:
    first = p.unfinished[endpoint]
    stop = p.agenda_starts[endpoint + 1]
    while first < stop and p.end[p.agenda[first]] >= 0:
        first += 1
    p.unfinished[endpoint] = first
    place = max(first, p.unseen[endpoint])
    while place < stop and work.step[p.agenda[place]] == work.step[p.agenda[first]]:
        transfer = p.agenda[place]
        route = work.route[transfer]
        if work.sender[route] == endpoint:
            p.start[transfer] = now
            p.transfer[route] = transfer
            p.rate[route] = 0.0
            set_due(heap, route, now + work.latency[transfer])
        place += 1
    p.unseen[endpoint] = place


@lean_kernel
def begin(work: Transfers, p: Progress, heap: Heap) -> None:
    """Draw up each endpoint's agenda, and start its first step."""
    for route in work.route:
        p.agenda_starts[work.sender[route] + 1] += 1
        p.agenda_starts[work.receiver[route] + 1] += work.receiver[route] != work.sender[route]
    for endpoint in range(len(p.unseen)):
        p.agenda_starts[endpoint + 1] += p.agenda_starts[endpoint]
        p.unseen[endpoint] = p.agenda_starts[endpoint]
    for transfer, route in enumerate(work.route):
        for endpoint in (work.sender[route], work.receiver[route]):
            p.agenda[p.unseen[endpoint]] = transfer
            p.unseen[endpoint] += 1
            if work.receiver[route] == work.sender[route]:
                break
    for endpoint in range(len(p.unseen)):
        p.unseen[endpoint] = p.unfinished[endpoint] = p.agenda_starts[endpoint]
        _start_what_is_ready(work, p, heap, endpoint, 0.0)


@lean_kernel
def advance(
    work: Transfers, routes: Routes, p: Progress, s: Sharing, heap: Heap, budget: int
) -> None:
    """Handle events until none is left, or about `budget` flows have been looked at."""
    while heap.size[0] and budget > 0:
        now = heap.due[0]
        while heap.size[0] and heap.due[0] <= now * (1 + SIMULTANEOUS):
            route = pop(heap)
            budget -= 1
            if p.rate[route]:
                leave(s, routes, route)
            elif work.size[route] and routes.starts[route] < routes.starts[route + 1]:
                join(s, routes, route)
                continue
            p.end[p.transfer[route]] = now
            p.ended[0] += 1
            for endpoint in (work.sender[route], work.receiver[route]):
                _start_what_is_ready(work, p, heap, endpoint, now)
        budget -= retime_flows(routes, work.size, p.rate, p.finish, s, heap, now)


@helper
def retime_flows(
    routes: Routes, size: Floats, rate: Floats, finish: Floats, s: Sharing, heap: Heap, now: float
) -> int:
    """Share the links out again, and move the ends of the flows. Returns how many it looked at."""
    flows = share_out(s, routes)
    for i in range(flows):
        route = s.listed_flows[i]
        if s.rate[route] != rate[route]:
            left = (finish[route] - now) * rate[route] if rate[route] else size[route]
            rate[route] = s.rate[route]
            finish[route] = now + left / s.rate[route]
            set_due(heap, route, finish[route])
    return flows
