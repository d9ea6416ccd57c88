"""Named hosts of one design, under the switches that their scheduler lists."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from meshsim.topology.clusters import FabricDesign, NodeDesign, add_nics, wire_nodes, wire_slots
from meshsim.topology.network import Network


class Switch(NamedTuple):
    """It has hosts below it, or other switches."""

    hosts: Sequence[str] = ()
    switches: Sequence[str] = ()


def _racks(switches: Mapping[str, Switch], per_rack: int) -> dict[str, int]:
    """By host, in the order of listing, its NVLink domain. None spans two switches."""
    racks: dict[str, int] = {}
    count = 0
    for switch in switches.values():
        new = [host for host in switch.hosts if host not in racks]
        racks.update((host, count + place // per_rack) for place, host in enumerate(new))
        count += -(-len(new) // per_rack)
    return racks


def wire_switched_hosts(
    switches: Mapping[str, Switch],
    heights: Mapping[str, int],
    node: NodeDesign,
    fabric: FabricDesign,
    oversubscription: Sequence[float],
) -> Network:
    """`heights` is 0 for a leaf, and indexes `oversubscription`.

    What is below several switches shares its bandwidth equally among them.
    """
    racks = _racks(switches, node.nodes_per_switch)
    wiring = wire_nodes(np.array(list(racks.values())), node)
    nics = add_nics(wiring, node)
    place = {host: i for i, host in enumerate(racks)}
    wire_slots(wiring, nics, node)
    below = {name: np.array([place[h] for h in each.hosts], int) for name, each in switches.items()}
    leaves_above = np.bincount(np.concatenate(list(below.values())))
    above: dict[str, list[str]] = {name: [] for name in switches}
    for name, switch in switches.items():
        for child in switch.switches:
            above[child].append(name)

    order = sorted(switches, key=heights.__getitem__)
    hub = {
        name: wiring.switches([name], reduces=fabric.leaves_reduce and not heights[name])
        for name in order
    }
    down = dict.fromkeys(switches, 0.0)
    for name in order:
        for ways in np.unique(leaves_above[below[name]]).tolist():
            ports = nics[below[name][leaves_above[below[name]] == ways]]
            link = fabric.link._replace(bandwidth=fabric.link.bandwidth / ways)
            wiring.connect(ports, hub[name], link)
            down[name] += ports.size * link.bandwidth
        for parent in above[name]:
            share = down[name] / oversubscription[heights[name]] / len(above[name])
            wiring.connect(hub[name], hub[parent], fabric.uplink._replace(bandwidth=share))
            down[parent] += share
    return replace(wiring.network(), host_names=tuple(racks))
