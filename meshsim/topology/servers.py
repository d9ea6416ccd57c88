"""A server as a tool describes it: GPU links, PCIe trees, sockets and NICs. And a cluster of them.

Every reader of one host's topology fills in a `Server`, and this is the one place that wires it.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from meshsim.topology.clusters import (
    LINK_LATENCY,
    NIC_LATENCY,
    NODES_PER_LEAF,
    FabricDesign,
    nearest_nics,
    wire_leaves,
)
from meshsim.topology.device import DeviceType
from meshsim.topology.network import Ints, Wiring, cable, device_count
from meshsim.topology.tiers import checked_tier
from meshsim.topology.topology import Topology

ANY_GPU = DeviceType("gpu")
MAX_PARTS = 256  # GPUs and NICs that a file may list


class Part(NamedTuple):
    """Of a PCIe tree: a GPU by its number, a NIC by its name, or a hub with parts below it.

    A hub is named like "pix.0", which on host 3 is "pix3.0".
    """

    name: int | str
    bandwidth: float = math.inf  # of its link upwards
    below: tuple["Part", ...] = ()


@dataclass(frozen=True, eq=False)
class Server:
    """Bandwidths are of one link, in each direction."""

    direct: Ints  # by two GPUs, the links between them
    switches: Sequence[Ints]  # for each NVLink switch, by GPU, its links to it
    link_bandwidth: float
    sockets: Sequence[Part]
    socket_bandwidth: float  # from a socket to all the others
    nics: Mapping[str, float]
    # If the trees lack the NICs, neighbouring GPUs share each one, over a link as fast as this.
    slot_bandwidth: float | None = None


def wire_servers(
    server: Server, nodes: int, oversubscription: float, device_type: DeviceType, name: str
) -> Topology:
    """An ideal cluster of such servers, with a rail for each NIC."""
    nodes = device_count(nodes, "nodes")
    size = len(server.direct)
    tiers = (checked_tier(NODES_PER_LEAF, oversubscription),)
    hosts = np.arange(device_count(nodes * size)) // size
    wiring = Wiring(len(hosts), device_type, hosts, forwards=not server.switches)
    gpus = wiring.devices.reshape(nodes, size)
    _wire_gpu_links(wiring, gpus, server)

    names = [f"{nic.lower()}.{host}" for host in range(nodes) for nic in server.nics]
    nics = wiring.switches(names, np.repeat(np.arange(nodes), len(server.nics))).reshape(nodes, -1)
    if nodes > 1:
        speeds = list(server.nics.values())
        fabric = FabricDesign(cable(max(speeds), NIC_LATENCY, "network"), tiers)
        wire_leaves(wiring, nics, np.arange(len(speeds)), fabric, speeds)
    if server.slot_bandwidth:
        gpu, nic = nearest_nics(size, len(server.nics)).T
        slot = cable(server.slot_bandwidth, LINK_LATENCY, "pcie")
        wiring.connect(gpus[:, gpu], nics[:, nic], slot)
    ports: dict[int | str, Ints] = dict(enumerate(gpus.T))
    ports.update(zip(server.nics, nics.T, strict=True))
    sockets = tuple(each._replace(bandwidth=server.socket_bandwidth) for each in server.sockets)
    _wire_tree(wiring, Part("sys.0", below=sockets), ports)
    return Topology._of(wiring.network(), f"{name}({nodes}x{size})")


def _wire_gpu_links(wiring: Wiring, gpus: Ints, server: Server) -> None:
    link = cable(server.link_bandwidth, LINK_LATENCY, "nvlink")
    hosts = np.arange(len(gpus))
    for number, links in enumerate(server.switches):
        suffix = f".{number}" if len(server.switches) > 1 else ""
        hubs = wiring.switches([f"nvswitch{host}{suffix}" for host in hosts], hosts)
        for count in np.unique(links[links > 0]).tolist():
            spoke = link._replace(bandwidth=link.bandwidth * count)
            wiring.connect(gpus[:, links == count], hubs[:, None], spoke)
    pairs = np.nonzero(np.triu(server.direct))
    first, second = (np.repeat(end, server.direct[pairs]) for end in pairs)
    wiring.connect(gpus[:, first], gpus[:, second], link._replace(latency=2 * link.latency))


def _wire_tree(wiring: Wiring, part: Part, ports: Mapping[int | str, Ints]) -> tuple[Ints, float]:
    """Returns the part's node on each host, and its bandwidth upwards."""
    if not part.below:
        return ports[part.name], part.bandwidth
    below = [_wire_tree(wiring, each, ports) for each in part.below]
    if len(below) == 1:  # a hub over one part is only a link, which may be the narrower
        return below[0][0], min(below[0][1], part.bandwidth)
    hosts = np.arange(len(ports[0]))
    kind, number = str(part.name).split(".")
    hubs = wiring.switches([f"{kind}{host}.{number}" for host in hosts], hosts)
    for nodes, bandwidth in below:
        wiring.connect(nodes, hubs, cable(bandwidth, LINK_LATENCY, "pcie"))
    return hubs, part.bandwidth
