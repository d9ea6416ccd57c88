"""Recursive doubling: swap all you have with the rank 1 away, then 2 away, then 4, and so on.

It needs a power of two. With other counts, some ranks first hand their data to a neighbour, sit
out the swaps, and get the result at the end.

Time of an all-reduce: log2 n (latency + size / bandwidth).
"""

import numpy as np

from meshsim.schedules.patterns import Pairs, Send, Step, powers_of_two_below, xor
from meshsim.schedules.request import ScheduleRequest
from meshsim.schedules.schedule import Schedule
from meshsim.topology.network import Ints


def recursive_doubling(request: ScheduleRequest) -> Schedule:
    if request.collective == "all_gather":
        return request._schedule(doubling_all_gather(request.ranks), chunks=request.ranks)
    active, idle = pair_off(request.ranks)
    # Partners swap their whole rows, and both add.
    swaps = [
        Step(Send(xor(active, distance), chunk=lambda t: 0, reduce=True))
        for distance in powers_of_two_below(len(active))
    ]
    return request._schedule(with_stand_ins(swaps, idle, chunks=1), chunks=1)


def pair_off(n: int) -> tuple[Ints, Ints]:
    """The power of two of ranks that take part, and the others, each just after its stand-in.

    >>> [ranks.tolist() for ranks in pair_off(6)]
    [[0, 2, 4, 5], [1, 3]]
    """
    places = np.arange(2 ** (n.bit_length() - 1))
    spare = n - len(places)
    active = places + np.minimum(places, spare)
    idle = 2 * np.arange(spare) + 1
    return active, idle


def with_stand_ins(all_reduce: list[Step], idle: Ints, chunks: int) -> list[Step]:
    """Extend an all-reduce of the active ranks to the idle ones."""
    stand_ins = idle - 1
    hand_over = Send(Pairs(idle, stand_ins), chunk=lambda t: t.item, count=chunks, reduce=True)
    hand_back = Send(Pairs(stand_ins, idle), chunk=lambda t: t.item, count=chunks)
    return [Step(hand_over), *all_reduce, Step(hand_back)]


def doubling_all_gather(n: int) -> list[Step]:
    active, idle = pair_off(n)
    stand_ins = idle - 1
    hand_over = Send(Pairs(idle, stand_ins), chunk=lambda t: t.src)
    swaps = doubling_swaps(active, bounds=np.append(active, n))
    # An idle rank gets every part but its own.
    hand_back = Send(Pairs(stand_ins, idle), chunk=lambda t: (t.dst + 1 + t.item) % n, count=n - 1)
    return [Step(hand_over), *swaps, Step(hand_back)]


def doubling_swaps(active: Ints, bounds: Ints) -> list[Step]:
    """All-gather, where the i-th active rank starts with the chunks from bounds[i] to the next."""

    def swap(distance: int) -> Step:
        # By now a rank has the chunks of its whole block of `distance` ranks, and sends them all.
        block = np.arange(len(active)) // distance * distance
        first = bounds[block]
        count = bounds[block + distance] - first
        partners = xor(active, distance)
        return Step(Send(partners, chunk=lambda t: first[t.pair] + t.item, count=count))

    return [swap(distance) for distance in powers_of_two_below(len(active))]
