"""The pipelined chain: the root streams chunks to the next rank, which streams them on.

Once the pipeline is full, every link is busy at once, so a long chain is barely slower than a
short one. The chains follow the same channels as the ring.

Time of a broadcast in k chunks: (n - 2 + k) (latency + size / k / bandwidth).
"""

import numpy as np

from meshsim.schedules.algorithms.phases import from_spreading
from meshsim.schedules.channels import ring_orders
from meshsim.schedules.patterns import Pairs, Send, Step
from meshsim.schedules.request import ScheduleRequest
from meshsim.schedules.schedule import Schedule


def chain(request: ScheduleRequest) -> Schedule:
    n = request.ranks
    k = request.chunks or 1
    chains = np.array([np.roll(o, -np.argmax(o == request.root)) for o in ring_orders(request)])
    links = Pairs(chains[:, :-1], chains[:, 1:], delay=np.arange(n - 1))
    stream = Step(Send(links, lambda t: t.pair // (n - 1) * k + t.turn), repeat=k)
    return request._schedule(from_spreading(request.collective, [stream]), chunks=len(chains) * k)
