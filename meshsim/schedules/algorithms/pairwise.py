"""Pairwise exchange: in step k, each rank sends straight to the rank k ahead.

It moves the same data as the direct exchange, but a rank has one message in flight at a time.

Time of an all-to-all: (n - 1) (latency + size / n / bandwidth).
"""

import numpy as np

from meshsim.schedules.algorithms.phases import from_spreading
from meshsim.schedules.patterns import AllPairs, Pairs, Send, Step
from meshsim.schedules.request import ScheduleRequest
from meshsim.schedules.schedule import Schedule


def pairwise(request: ScheduleRequest) -> Schedule:
    n = request.ranks
    ranks = np.arange(n)
    in_turn = AllPairs(ranks, shift_by_shift=True)
    if request.collective == "all_to_all":
        # Early arrivals would overwrite parts that are yet to be sent, so send from a copy.
        to_itself = Pairs(src=ranks, dst=ranks)
        set_aside = Send(to_itself, chunk=lambda t: t.item, into=lambda t: n + t.item, count=n)
        exchange = Send(in_turn, chunk=lambda t: n + t.dst, into=lambda t: t.src)
        return request._schedule([Step(set_aside), Step(exchange)], chunks=n, scratch=n)
    all_gather = Step(Send(in_turn, chunk=lambda t: t.src))  # each sends its own part
    return request._schedule(from_spreading(request.collective, [all_gather]), chunks=n)
