"""The switch does the arithmetic and the copying, as with NVLS and SHARP.

Each rank streams its row up once, while the sums stream back down. A ring sends about twice that.

Time of an all-reduce in k chunks: (k + 1) (latency of one link + size / k / bandwidth).
"""

import numpy as np

from meshsim.schedules.algorithms.phases import from_spreading
from meshsim.schedules.patterns import Pairs, Send, Step, TransferIndex
from meshsim.schedules.request import ScheduleRequest
from meshsim.schedules.schedule import Schedule
from meshsim.schedules.switches import nearest_reducer
from meshsim.topology.network import Ints


def in_switch(request: ScheduleRequest) -> Schedule:
    if request.topology is not None:
        nearest_reducer(request.topology, request.members[None])  # raises if there is none
    n = request.ranks
    k = request.chunks or 1
    if n == 1:
        return request._schedule([], chunks=k)
    if request.collective == "all_reduce":
        return request._schedule([_all_reduce(n, k)], chunks=k, switches=1)
    if request.collective in ("broadcast", "reduce"):
        steps = from_spreading(request.collective, [_broadcast(n, k, request.root)])
        return request._schedule(steps, chunks=k, switches=1)
    steps = from_spreading(request.collective, [_all_gather(n, k)])
    return request._schedule(steps, chunks=n * k, switches=1)


def _all_reduce(n: int, k: int) -> Step:
    """In turn s, every rank adds its chunk s in the switch. One step later, the sum comes down."""
    ranks = np.arange(n)
    switch = n
    up = Send(Pairs(src=ranks, dst=switch, delay=0), chunk=lambda t: t.turn, reduce=True)
    down = Send(Pairs(src=switch, dst=ranks, delay=1), chunk=lambda t: t.turn)
    return Step(up, down, repeat=k)


def _broadcast(n: int, k: int, root: int) -> Step:
    others = np.delete(np.arange(n), root)
    switch = n
    up = Send(Pairs(src=root, dst=switch, delay=0), chunk=lambda t: t.turn)
    down = Send(Pairs(src=switch, dst=others, delay=1), chunk=lambda t: t.turn)
    return Step(up, down, repeat=k)


def _all_gather(n: int, k: int) -> Step:
    """A part has k chunks. In each turn a rank sends one of its own, and gets one of each other."""
    ranks = np.arange(n)
    switch = n

    def of_another_rank(t: TransferIndex) -> Ints:
        owner: Ints = (t.dst + 1 + t.item) % n
        return owner * k + t.turn

    up = Send(Pairs(src=ranks, dst=switch, delay=0), chunk=lambda t: t.src * k + t.turn)
    down = Send(Pairs(src=switch, dst=ranks, delay=1), chunk=of_another_rank, count=n - 1)
    return Step(up, down, repeat=k)
