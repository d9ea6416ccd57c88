"""The ring: each rank only ever sends to the next.

A row is cut into n chunks. In a reduce-scatter each chunk goes round the ring, and every rank adds
its own share as it goes by. Chunk c sets out from rank c + 1, so its sum is complete at rank c.
In an all-gather each chunk goes round from there, and is copied. An all-reduce does both.

Time of an all-reduce: 2 (n - 1) (latency + size / n / bandwidth).

Written one transfer at a time, it is:

>>> import meshsim as ms
>>> n = 4
>>> by_hand = ms.ScheduleBuilder("all_reduce", ranks=n, chunks=n)
>>> for s in range(n - 1):
...     for r in range(n):
...         by_hand.reduce(src=r, dst=(r + 1) % n, chunk=(r - s - 1) % n)
...     by_hand.step()
>>> for s in range(n - 1):
...     for r in range(n):
...         by_hand.copy(src=r, dst=(r + 1) % n, chunk=(r - s) % n)
...     by_hand.step()
>>> by_hand.build().verify()

`ring_steps` says the same with arrays in place of the loops, so that a million ranks can be priced:

>>> list(by_hand.build().transfers()) == list(ms.schedule("all_reduce", "ring", n).transfers())
True
"""

import numpy as np

from meshsim.schedules.channels import on_channels, ring_orders
from meshsim.schedules.patterns import Pairs, Send, Step
from meshsim.schedules.request import ScheduleRequest
from meshsim.schedules.schedule import Schedule


def ring_steps(collective: str, n: int) -> list[Step]:
    """The ring 0 -> 1 -> ... -> n - 1 -> 0. Of a transfer t, r is `t.src` and s is `t.turn`."""
    r = np.arange(n)
    to_next = Pairs(src=r, dst=(r + 1) % n)

    # In step s, rank r sends chunk (r - s - 1) % n to rank r + 1, who adds it to its own.
    add = Send(to_next, chunk=lambda t: (t.src - t.turn - 1) % n, reduce=True)
    reduce_scatter = Step(add, repeat=n - 1)

    # In step s, rank r sends chunk (r - s) % n to rank r + 1, who keeps a copy.
    copy = Send(to_next, chunk=lambda t: (t.src - t.turn) % n)
    all_gather = Step(copy, repeat=n - 1)

    if collective == "reduce_scatter":
        return [reduce_scatter]
    if collective == "all_gather":
        return [all_gather]
    return [reduce_scatter, all_gather]


def ring(request: ScheduleRequest) -> Schedule:
    """On a real machine several rings, or channels, share the data, so that all links are used."""
    orders = ring_orders(request)
    steps = on_channels(ring_steps(request.collective, request.ranks), orders)
    return request._schedule(steps, chunks=request.ranks * len(orders))
