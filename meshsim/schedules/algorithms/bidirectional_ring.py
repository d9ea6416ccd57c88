"""Two rings that run in opposite directions, each with half of the data.

Where links are full duplex and join neighbours, that halves the ring's bandwidth term.
"""

import numpy as np

from meshsim.schedules.algorithms.ring import around_rings
from meshsim.schedules.channels import ring_orders
from meshsim.schedules.request import ScheduleRequest
from meshsim.schedules.schedule import Schedule


def bidirectional_ring(request: ScheduleRequest) -> Schedule:
    orders = ring_orders(request)
    return around_rings(request, np.concatenate([orders, orders[:, ::-1]]))
