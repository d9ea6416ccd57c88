"""Recursive halving, then doubling (Rabenseifner, 2004).

Halving is a reduce-scatter: give the rank half-way across the half of the row that it will be
responsible for, then do the same within your own half. It is the doubling all-gather, backwards.

Time of an all-reduce: 2 log2 n latency + 2 (n - 1) / n size / bandwidth.
"""

import numpy as np

from meshsim.schedules.algorithms.phases import from_spreading
from meshsim.schedules.algorithms.recursive_doubling import (
    doubling_all_gather,
    doubling_swaps,
    pair_off,
    with_stand_ins,
)
from meshsim.schedules.patterns import backwards
from meshsim.schedules.request import ScheduleRequest
from meshsim.schedules.schedule import Schedule


def halving_doubling(request: ScheduleRequest) -> Schedule:
    if request.collective != "all_reduce":
        steps = from_spreading(request.collective, doubling_all_gather(request.ranks))
        return request._schedule(steps, chunks=request.ranks)
    # Nobody owns a part at the end, so the row can be cut evenly among the active ranks.
    active, idle = pair_off(request.ranks)
    chunks = len(active)
    doubling = doubling_swaps(active, bounds=np.arange(chunks + 1))
    halving = backwards(doubling)
    return request._schedule(with_stand_ins(halving + doubling, idle, chunks), chunks)
