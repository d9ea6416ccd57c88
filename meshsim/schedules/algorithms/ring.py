"""The ring: each rank only ever sends to the next.

In an all-gather, a rank sends its own part, then passes on each part that it receives. After n - 1
steps everyone has everything. A reduce-scatter sends each part once around in the same way, and
every rank adds its share as the part goes by. An all-reduce is one after the other.

Time of an all-reduce: 2 (n - 1) (latency + size / n / bandwidth).
"""

import numpy as np

from meshsim.schedules.channels import ring_orders
from meshsim.schedules.patterns import Send, Step, Transfers, shift
from meshsim.schedules.request import ScheduleRequest
from meshsim.schedules.schedule import Schedule
from meshsim.topology.network import Ints


def ring(request: ScheduleRequest) -> Schedule:
    return around_rings(request, ring_orders(request))


def around_rings(request: ScheduleRequest, orders: Ints) -> Schedule:
    """Each row of `orders` is a ring, or channel, that carries one chunk of every part."""
    channels, n = orders.shape

    def pass_along(behind: int, reduce: bool) -> Step:
        """Start with the part of the rank `behind` places back, and go one further each turn."""

        def chunk(t: Transfers) -> Ints:
            channel, position = np.divmod(t.pair, n)
            owner = orders[channel, (position - behind - t.turn) % n]
            return np.asarray(owner * channels + channel)

        return Step(Send(shift(orders), chunk, reduce=reduce), repeat=n - 1)

    steps = []
    if request.collective != "all_gather":
        # A part sets out just after its owner, so that its last stop is the owner.
        steps.append(pass_along(behind=1, reduce=True))
    if request.collective != "reduce_scatter":
        steps.append(pass_along(behind=0, reduce=False))
    return request._schedule(steps, chunks=n * channels)
