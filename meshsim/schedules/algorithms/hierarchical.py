"""One level of the network after another, so that each slower one carries only what it must.

An all-reduce first reduce-scatters inside each host. Then the k-th devices of the hosts, which
share a rail, reduce-scatter their m-th of the row: under each leaf, then between leaves, and so on
up. The all-gathers come back down the same way.

Time of an all-reduce on h hosts of m devices:
2 (m - 1) (latency + size / m / fast) + 2 (h - 1) (latency + size / (m h) / slow).
"""

import itertools

import numpy as np

from meshsim.errors import ScheduleError
from meshsim.schedules.algorithms.grid import by_dimension
from meshsim.schedules.request import ScheduleRequest
from meshsim.schedules.schedule import Schedule
from meshsim.topology.network import Ints, Network
from meshsim.topology.parts import hierarchy_of, network_of


def hierarchical(request: ScheduleRequest) -> Schedule:
    grid = _nested(request)
    network = network_of(request._required_topology())
    # Where the first rank has links straight to its peers, use them all.
    directions: tuple[int, ...] = (1,)
    meshes = []
    for dimension, extent in enumerate(grid.shape):
        first_line = np.moveaxis(grid, dimension, -1).reshape(-1, extent)[0]
        peers = _linked_peers(network, request.members[first_line])
        if peers > 1 and peers == extent - 1:
            meshes.append(dimension)
        elif peers > 1:
            directions = (1, -1)
    return by_dimension(request, grid, directions, meshes)


def _nested(request: ScheduleRequest) -> Ints:
    """The ranks, with a dimension for each level that they fill evenly, the innermost last."""
    topology = request._required_topology()
    if request.hosts is not None:
        counts = request._grouped_by(request.hosts).sizes
        if counts.min() != counts.max():
            raise ScheduleError(
                "it needs as many ranks on each host, "
                f"but one has {counts.min()} and another {counts.max()}"
            )
    keys = [request.members]  # to sort the ranks by, the innermost first
    sizes = [1]  # the ranks in one part of each level
    for level in hierarchy_of(topology)[1:]:  # from NVLink domains up
        part = level[request.members]
        _, counts = np.unique(part, return_counts=True)
        if sizes[-1] < counts.min() == counts.max() < request.ranks:
            keys.append(part)
            sizes.append(int(counts[0]))
    if request.hosts is None and len(sizes) == 1:
        raise ScheduleError(f"{topology.name} has no hosts, and no leaves that they fill evenly")
    sizes.append(request.ranks)
    extents = [outer // inner for inner, outer in itertools.pairwise(sizes)]
    return np.lexsort(keys).reshape(extents[::-1])


def _linked_peers(network: Network, line: Ints) -> int:
    """To how many of the others the first of these devices has a link."""
    neighbours = network.head[network.tail == line[0]]
    return int(np.isin(line[1:], neighbours).sum())
