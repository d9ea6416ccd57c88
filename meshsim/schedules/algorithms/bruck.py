"""Bruck's algorithm: send 1 rank ahead, then 2, then 4. Any count takes ceil(log2 n) steps.

In an all-to-all, a part that must travel d ranks ahead takes the steps that are the binary digits
of d. It is forwarded up to log2 n times, which trades bandwidth for latency.

Time of an all-to-all: log2 n (latency + size / 2 / bandwidth).
"""

import numpy as np

from meshsim.schedules.algorithms.phases import from_spreading
from meshsim.schedules.patterns import Pairs, Send, Step, powers_of_two_below, shift
from meshsim.schedules.request import ScheduleRequest
from meshsim.schedules.schedule import Schedule


def bruck(request: ScheduleRequest) -> Schedule:
    n = request.ranks
    if request.collective == "barrier":
        return request._schedule(_barrier(n), chunks=1)
    if request.collective == "all_to_all":
        return request._schedule(_all_to_all(n), chunks=n)
    return request._schedule(from_spreading(request.collective, _all_gather(n)), chunks=n)


def _barrier(n: int) -> list[Step]:
    """Each rank passes on whom it has heard from, which doubles in each step."""
    return [
        Step(Send(shift(np.arange(n), distance), chunk=lambda t: 0, reduce=True))
        for distance in powers_of_two_below(n)
    ]


def _all_gather(n: int) -> list[Step]:
    steps = []
    for distance in powers_of_two_below(n):
        # A rank has the parts of the `distance` ranks up to itself. It sends those still lacking.
        ahead = shift(np.arange(n), distance)
        lacking = min(distance, n - distance)
        steps.append(Step(Send(ahead, chunk=lambda t: (t.src - t.item) % n, count=lacking)))
    return steps


def _all_to_all(n: int) -> list[Step]:
    """Every rank keeps the part on a journey of j ranks in the slot j ahead of its own."""
    ranks = np.arange(n)

    def forward(distance: int) -> Step:
        journeys = np.flatnonzero(np.arange(n) & distance)  # those with this binary digit
        send = Send(
            shift(ranks, distance),
            chunk=lambda t: (t.src + journeys[t.item]) % n,
            into=lambda t: (t.dst + journeys[t.item]) % n,
            count=len(journeys),
        )
        return Step(send)

    # At the end, what has come j ranks belongs in the slot j behind.
    reorder = Send(
        Pairs(src=ranks, dst=ranks),
        chunk=lambda t: (t.src + t.item) % n,
        into=lambda t: (t.src - t.item) % n,
        count=n,
    )
    steps = [forward(distance) for distance in powers_of_two_below(n)]
    return [*steps, Step(reorder)]
