"""Dimension by dimension on a torus, so that every message goes to a neighbour.

There are two channels unless the request says otherwise: one ring each way.

Time of an all-reduce on an a x b torus:
2 (b - 1) (latency + size / (2 b) / bandwidth) + 2 (a - 1) (latency + size / (2 a b) / bandwidth).
"""

import math

import numpy as np

from meshsim.errors import ScheduleError
from meshsim.schedules.algorithms.grid import by_dimension
from meshsim.schedules.request import ScheduleRequest
from meshsim.schedules.schedule import Schedule
from meshsim.topology.parts import network_of


def torus(request: ScheduleRequest) -> Schedule:
    topology = request._required_topology()
    extents = [extent for extent, _ in network_of(topology).torus]
    if not extents:
        raise ScheduleError(f"{topology.name} is not a torus")
    coordinates = np.unravel_index(request.members, extents)
    shape = [len(np.unique(along_axis)) for along_axis in coordinates]
    if math.prod(shape) != request.ranks:
        raise ScheduleError(f"the ranks do not fill a grid within {topology.name}")
    grid = np.argsort(request.members).reshape(shape)
    directions = tuple(-1 if channel % 2 else 1 for channel in range(request.channels or 2))
    return by_dimension(request, grid, directions)
