"""The switch does the arithmetic and the copying, as with NVLS and SHARP.

Each rank streams its row up once, while the sums stream back down. A ring sends about twice that.

Time of an all-reduce in k chunks: (k + 1) (latency of one link + size / k / bandwidth).
"""

import numpy as np

from meshsim.schedules.algorithms.phases import from_spreading
from meshsim.schedules.patterns import Pairs, Send, Step
from meshsim.schedules.request import ScheduleRequest
from meshsim.schedules.schedule import Schedule
from meshsim.schedules.switches import nearest_reducer


def in_switch(request: ScheduleRequest) -> Schedule:
    if request.topology is not None:
        nearest_reducer(request.topology, request.members[None])
    n = request.ranks
    k = request.chunks or 1
    ranks = np.arange(request.ranks)
    switch = n
    if n == 1:
        return request._schedule([], chunks=k)
    if request.collective == "all_reduce":
        up = Send(Pairs(ranks, switch, delay=0), lambda t: t.turn, reduce=True)
        down = Send(Pairs(switch, ranks, delay=1), lambda t: t.turn)
        return request._schedule([Step(up, down, repeat=k)], chunks=k, switches=1)
    if request.collective in ("broadcast", "reduce"):
        chunks = k
        up = Send(Pairs(request.root, switch, delay=0), lambda t: t.turn)
        down = Send(Pairs(switch, np.delete(ranks, request.root), delay=1), lambda t: t.turn)
    else:
        chunks = n * k
        up = Send(Pairs(ranks, switch, delay=0), lambda t: t.src * k + t.turn)
        to_all = Pairs(switch, ranks, delay=1)
        down = Send(to_all, lambda t: (t.dst + 1 + t.item) % n * k + t.turn, count=n - 1)
    steps = from_spreading(request.collective, [Step(up, down, repeat=k)])
    return request._schedule(steps, chunks, switches=1)
