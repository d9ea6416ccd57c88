"""Which real switch does the reducing."""

import numpy as np

from meshsim.errors import ScheduleError
from meshsim.support.caches import remember
from meshsim.topology import Topology
from meshsim.topology.network import Ints, Network
from meshsim.topology.parts import memo_of, network_of, search_router_of

_MAX_SEARCHED_SWITCHES = 256


def nearest_reducer(topology: Topology, members: Ints) -> Ints:
    """For each row of devices, the node of the reducing switch that is nearest to all of them."""
    network = network_of(topology)
    if not network.reduces[network.devices :].any():
        raise ScheduleError(f"no switch of {topology.name} can reduce")
    adjacent = neighbouring_reducer(topology)[members]
    chosen = np.where(adjacent.min(axis=1) == adjacent.max(axis=1), adjacent[:, 0], -1)
    if chosen.min() < 0:
        reducers = remember(memo_of(topology), _far_reaching, lambda: _far_reaching(network))
        chosen = np.where(chosen < 0, _search(topology, members, reducers), chosen)
    if chosen.min() < 0:
        raise ScheduleError(f"no switch of {topology.name} that can reduce reaches a whole group")
    return chosen


def neighbouring_reducer(topology: Topology) -> Ints:
    """By device, a reducing switch that it has a link to, or -1."""
    return remember(memo_of(topology), _neighbouring, lambda: _neighbouring(network_of(topology)))


def _neighbouring(network: Network) -> Ints:
    links = (network.tail < network.devices) & (network.head >= network.devices)
    links &= network.reduces[network.head]
    reducer = np.full(network.devices, -1)
    reducer[network.tail[links]] = network.head[links]
    return reducer


def _far_reaching(network: Network) -> Ints:
    """The reducing switches that can serve more than the devices around them."""
    is_switch = np.arange(len(network.names)) >= network.devices
    links = (is_switch & network.reduces)[network.tail]
    leads_on = (is_switch | network.forwards)[network.head[links]]
    return np.flatnonzero(np.bincount(network.tail[links][leads_on]))


def _search(topology: Topology, members: Ints, reducers: Ints) -> Ints:
    if len(reducers) > _MAX_SEARCHED_SWITCHES:
        raise ScheduleError(
            f"a group is not on one reducing switch, and {len(reducers):,} others are too many to "
            f"search (the limit is {_MAX_SEARCHED_SWITCHES})"
        )
    chosen = np.full(len(members), -1)
    best = np.full(len(members), np.inf)
    for switch in reducers.tolist():
        router = search_router_of(topology)
        out = router.hops_from(switch)[members]
        back = router.hops_from(switch, backward=True)[members]
        hops = np.where(np.minimum(out, back) < 0, np.inf, out + back).sum(axis=1)
        chosen = np.where(hops < best, switch, chosen)
        best = np.minimum(hops, best)
    return chosen
