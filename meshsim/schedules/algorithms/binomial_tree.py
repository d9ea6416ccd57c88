"""The binomial tree: in each step, every rank that has the data gives it to one that has not.

The root first sends half-way round, then both send a quarter of the way, and so on. A scatter
sends only the parts that the receiver will keep or pass on.

Time of a broadcast: ceil(log2 n) (latency + size / bandwidth).
"""

import numpy as np

from meshsim.schedules.algorithms.phases import from_spreading
from meshsim.schedules.collectives import PARTITIONED
from meshsim.schedules.patterns import Pairs, Send, Step, powers_of_two_below
from meshsim.schedules.request import ScheduleRequest
from meshsim.schedules.schedule import Schedule


def binomial_tree(request: ScheduleRequest) -> Schedule:
    n = request.ranks
    root = request.root
    in_parts = request.collective in PARTITIONED
    spread = []
    for distance in reversed(powers_of_two_below(n)):
        # Counted from the root, ranks 0, 2 d, 4 d, ... have the data, and send it d ahead.
        receivers = np.arange(distance, n, 2 * distance)
        senders = receivers - distance
        pairs = Pairs(src=(root + senders) % n, dst=(root + receivers) % n)
        if in_parts:
            # The receiver's own part, and those of the ranks that it will serve.
            subtree = np.minimum(distance, n - receivers)
            send = Send(pairs, chunk=lambda t: (t.dst + t.item) % n, count=subtree)
        else:
            send = Send(pairs, chunk=lambda t: 0)
        spread.append(Step(send))
    steps = from_spreading(request.collective, spread)
    return request._schedule(steps, chunks=n if in_parts else 1)
