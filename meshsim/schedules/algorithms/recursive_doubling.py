"""Recursive doubling: swap all you have with the rank 1 away, then 2 away, then 4, and so on.

It needs a power of two. With other counts, some ranks first hand their data to a neighbour, sit
out the swaps, and get the result at the end.

Time of an all-reduce: log2 n (latency + size / bandwidth).
"""

import numpy as np

from meshsim.schedules.patterns import Pairs, Send, Step, xor
from meshsim.schedules.request import ScheduleRequest
from meshsim.schedules.schedule import Schedule
from meshsim.topology.network import Ints


def pair_off(n: int) -> tuple[Ints, Ints]:
    """The power of two of ranks that take part, and the others, each just after its stand-in."""
    active = np.arange(1 << (n.bit_length() - 1))
    spare = n - len(active)
    return active + np.minimum(active, spare), 2 * np.arange(spare) + 1


def doubling_swaps(active: Ints, bounds: Ints) -> list[Step]:
    """All-gather, where the i-th active rank starts with the chunks from bounds[i] to the next."""

    def swap(distance: int) -> Step:
        block = np.arange(len(active)) // distance * distance
        first = bounds[block]
        count = bounds[block + distance] - bounds[block]
        return Step(Send(xor(active, distance), lambda t: first[t.pair] + t.item, count))

    return [swap(1 << level) for level in range(len(active).bit_length() - 1)]


def doubling_all_gather(n: int) -> list[Step]:
    active, idle = pair_off(n)
    return [
        Step(Send(Pairs(idle, idle - 1), lambda t: t.src)),
        *doubling_swaps(active, np.append(active, n)),
        Step(Send(Pairs(idle - 1, idle), lambda t: (t.dst + 1 + t.item) % n, count=n - 1)),
    ]


def with_stand_ins(idle: Ints, chunks: int, all_reduce: list[Step]) -> list[Step]:
    """Extend an all-reduce of the active ranks to the idle ones."""
    hand_over = Send(Pairs(idle, idle - 1), lambda t: t.item, chunks, reduce=True)
    hand_back = Send(Pairs(idle - 1, idle), lambda t: t.item, chunks)
    return [Step(hand_over), *all_reduce, Step(hand_back)]


def recursive_doubling(request: ScheduleRequest) -> Schedule:
    if request.collective == "all_gather":
        return request._schedule(doubling_all_gather(request.ranks), chunks=request.ranks)
    active, idle = pair_off(request.ranks)
    levels = range(len(active).bit_length() - 1)
    swaps = [Step(Send(xor(active, 1 << level), lambda t: 0, reduce=True)) for level in levels]
    return request._schedule(with_stand_ins(idle, 1, swaps), chunks=1)
