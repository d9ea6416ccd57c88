"""The pipelined chain: the root streams chunks to the next rank, which streams them on.

Once the pipeline is full, every link is busy at once, so a long chain is barely slower than a
short one. The chains follow the same channels as the ring.

Time of a broadcast in k chunks: (n - 2 + k) (latency + size / k / bandwidth).
"""

import numpy as np

from meshsim.schedules.algorithms.phases import from_spreading
from meshsim.schedules.channels import ring_orders
from meshsim.schedules.patterns import Pairs, Send, Step, TransferIndex
from meshsim.schedules.request import ScheduleRequest
from meshsim.schedules.schedule import Schedule
from meshsim.topology.network import Ints


def chain(request: ScheduleRequest) -> Schedule:
    n = request.ranks
    k = request.chunks or 1
    chains = np.array([_from_root(order, request.root) for order in ring_orders(request)])
    # Each rank sends to the next. Link i has to wait i steps for the first chunk to reach it.
    links = Pairs(src=chains[:, :-1], dst=chains[:, 1:], delay=np.arange(n - 1))

    def chunk(t: TransferIndex) -> Ints:
        """Each channel has k chunks of its own, and a link sends one of them in each turn."""
        channel = t.pair // (n - 1)
        return channel * k + t.turn

    broadcast = Step(Send(links, chunk), repeat=k)
    steps = from_spreading(request.collective, [broadcast])
    return request._schedule(steps, chunks=len(chains) * k)


def _from_root(ring: Ints, root: int) -> Ints:
    """A ring, cut open just before the root."""
    return np.roll(ring, -np.argmax(ring == root))
