"""Bruck's algorithm: send 1 rank ahead, then 2, then 4. Any count takes ceil(log2 n) steps.

In an all-to-all, a part that must travel d ranks ahead takes the steps that are the binary digits
of d. It is forwarded up to log2 n times, which trades bandwidth for latency.

Time of an all-to-all: log2 n (latency + size / 2 / bandwidth).
"""

import numpy as np

from meshsim.schedules.algorithms.phases import from_spreading
from meshsim.schedules.patterns import Pairs, Send, Step, shift
from meshsim.schedules.request import ScheduleRequest
from meshsim.schedules.schedule import Schedule


def bruck(request: ScheduleRequest) -> Schedule:
    n = request.ranks
    ranks = np.arange(request.ranks)
    distances = [1 << level for level in range((n - 1).bit_length())]

    def all_gather(d: int) -> Step:
        """A rank has the parts of the d ranks up to itself. Send those that are still lacking."""
        return Step(Send(shift(ranks, d), lambda t: (t.src - t.item) % n, count=min(d, n - d)))

    def forward(d: int) -> Step:
        """Every rank keeps the part on a journey of length j in the slot j ahead of its own."""
        journeys = ranks[ranks & d != 0]
        send = Send(
            shift(ranks, d),
            chunk=lambda t: (t.src + journeys[t.item]) % n,
            into=lambda t: (t.dst + journeys[t.item]) % n,
            count=len(journeys),
        )
        return Step(send)

    if request.collective == "barrier":
        steps = [Step(Send(shift(ranks, d), lambda t: 0, reduce=True)) for d in distances]
        return request._schedule(steps, chunks=1)
    if request.collective != "all_to_all":
        steps = from_spreading(request.collective, [all_gather(d) for d in distances])
        return request._schedule(steps, chunks=n)
    # What has come j ranks belongs in the slot j behind.
    reorder = Send(
        Pairs(ranks, ranks),
        chunk=lambda t: (t.src + t.item) % n,
        into=lambda t: (t.src - t.item) % n,
        count=n,
    )
    return request._schedule([*map(forward, distances), Step(reorder)], chunks=n)
