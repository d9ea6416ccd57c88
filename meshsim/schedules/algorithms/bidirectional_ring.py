"""Two rings that run in opposite directions, each with half of the data.

Where links are full duplex and join neighbours, that halves the ring's bandwidth term.
"""

import numpy as np

from meshsim.schedules.algorithms.ring import ring_steps
from meshsim.schedules.channels import on_channels, ring_orders
from meshsim.schedules.request import ScheduleRequest
from meshsim.schedules.schedule import Schedule


def bidirectional_ring(request: ScheduleRequest) -> Schedule:
    clockwise = ring_orders(request)
    anticlockwise = clockwise[:, ::-1]
    orders = np.concatenate([clockwise, anticlockwise])
    steps = on_channels(ring_steps(request.collective, request.ranks), orders)
    return request._schedule(steps, chunks=request.ranks * len(orders))
