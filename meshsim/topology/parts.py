"""What other packages may ask of a topology. Methods would be promised to users too."""

from collections.abc import Hashable, Iterable
from typing import Any

from meshsim.topology.calibration import Calibration
from meshsim.topology.hosts import devices_on, only_devices
from meshsim.topology.network import Ints, Network
from meshsim.topology.routing import Router, SearchRouter
from meshsim.topology.topology import Topology


def network_of(topology: Topology) -> Network:
    """Its nodes and links, as arrays. They are shared, so leave them as they are."""
    return topology._network


def router_of(topology: Topology) -> Router:
    """What routes messages between its devices, in the quickest way that its shape allows."""
    return topology._router


def search_router_of(topology: Topology) -> SearchRouter:
    """The router that searches link by link. It also counts the hops to and from switches."""
    return topology._search_router


def hashes_routes(topology: Topology) -> bool:
    """Whether a pair takes one of the paths that tie, and does not spread over them."""
    return topology._seed is not None


def hierarchy_of(topology: Topology) -> list[Ints]:
    """For each level, from hosts up to the highest switches, which part each node is in."""
    return topology._levels


def memo_of(topology: Topology) -> dict[Hashable, Any]:
    """Where to keep what is derived from a topology, so that it dies with it."""
    return topology._memo


def checked_rank(topology: Topology, device: Hashable) -> int:
    """The rank that a number, a Device or a name in the graph stands for, or a TopologyError."""
    return topology._rank(device)


def topology_of(network: Network, name: str) -> Topology:
    """An ideal topology of a network that is known to be connected."""
    return Topology._of(network, name)


def with_name(topology: Topology, name: str) -> Topology:
    """A copy that reports call by another name."""
    return topology._with(name=name)


def with_calibration(topology: Topology, calibration: Calibration) -> Topology:
    """A copy with another calibration. `Topology.ideal` takes one off."""
    return topology._with(calibration=calibration)


def with_notes(topology: Topology, notes: Iterable[str]) -> Topology:
    """A copy with these sentences as its `notes`, in place of any that it had."""
    return topology._with(notes=tuple(notes))


def only_on(topology: Topology, hosts: str) -> Topology:
    """What a job on these hosts sees: their devices, numbered from 0, and the switches between."""
    devices = devices_on(topology._network, hosts)
    network = only_devices(topology._network, devices)
    part = topology._with(network=network, name=f"{hosts} of {topology.name}")
    part._require_connected("without the other hosts, ")
    return part
