"""The binomial tree: in each step, every rank that has the data gives it to one that has not.

The root first sends half-way round, then both send a quarter of the way, and so on. A scatter
sends only the parts that the receiver will keep or pass on.

Time of a broadcast: ceil(log2 n) (latency + size / bandwidth).
"""

import numpy as np

from meshsim.schedules.algorithms.phases import from_spreading
from meshsim.schedules.collectives import PARTITIONED
from meshsim.schedules.patterns import Pairs, Send, Step
from meshsim.schedules.request import ScheduleRequest
from meshsim.schedules.schedule import Schedule


def binomial_tree(request: ScheduleRequest) -> Schedule:
    n, root = request.ranks, request.root
    in_parts = request.collective in PARTITIONED
    spread = []
    for level in reversed(range((n - 1).bit_length())):
        distance = 1 << level
        receivers = np.arange(distance, n, 2 * distance)  # counted from the root
        pairs = Pairs((root + receivers - distance) % n, (root + receivers) % n)
        if in_parts:
            subtree = np.minimum(distance, n - receivers)
            spread.append(Step(Send(pairs, lambda t: (t.dst + t.item) % n, count=subtree)))
        else:
            spread.append(Step(Send(pairs, lambda t: 0)))
    steps = from_spreading(request.collective, spread)
    return request._schedule(steps, chunks=n if in_parts else 1)
