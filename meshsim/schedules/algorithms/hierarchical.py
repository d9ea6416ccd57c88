"""One level of the network after another, so that each slower one carries only what it must.

An all-reduce first reduce-scatters inside each host. Then the k-th devices of the hosts, which
share a rail, reduce-scatter their m-th of the row: under each leaf, then between leaves, and so on
up. The all-gathers come back down the same way.

Time of an all-reduce on h hosts of m devices:
2 (m - 1) (latency + size / m / fast) + 2 (h - 1) (latency + size / (m h) / slow).
"""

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
    linked = [_linked_peers(network, request.members[line]) for line in _first_lines(grid)]
    meshes = [d for d, extent in enumerate(grid.shape) if 1 < linked[d] == extent - 1]
    both_ways = any(peers > 1 and d not in meshes for d, peers in enumerate(linked))
    return by_dimension(request, grid, (1, -1) if both_ways else (1,), meshes)


def _nested(request: ScheduleRequest) -> Ints:
    """The ranks, with a dimension for each level that they fill evenly, the innermost last."""
    topology = request._required_topology()
    if request.hosts is not None and np.ptp(counts := request._grouped_by(request.hosts).sizes):
        raise ScheduleError(
            "it needs as many ranks on each host, "
            f"but one has {counts.min()} and another {counts.max()}"
        )
    keys = [request.members]
    sizes = [1]
    for level in hierarchy_of(topology)[1:]:  # from NVLink domains up
        counts = np.unique(part := level[request.members], return_counts=True)[1]
        if sizes[-1] < counts.min() == counts.max() < request.ranks:
            keys.append(part)
            sizes.append(int(counts[0]))
    if request.hosts is None and len(sizes) == 1:
        raise ScheduleError(f"{topology.name} has no hosts, and no leaves that they fill evenly")
    sizes.append(request.ranks)
    return np.lexsort(keys).reshape(np.floor_divide(sizes[1:], sizes[:-1])[::-1])


def _first_lines(grid: Ints) -> list[Ints]:
    return [np.moveaxis(grid, d, -1).reshape(-1, n)[0] for d, n in enumerate(grid.shape)]


def _linked_peers(network: Network, line: Ints) -> int:
    return int(np.isin(line[1:], network.head[network.tail == line[0]]).sum())
