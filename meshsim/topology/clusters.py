"""Clusters: nodes of devices with fast links inside, and NICs onto tiers of switches."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from meshsim.errors import TopologyError, unknown, whole_number
from meshsim.topology.device import DEFAULT_TYPE, DeviceType
from meshsim.topology.names import Numbered
from meshsim.topology.network import (
    Cable,
    Ints,
    Network,
    Wiring,
    cable,
    device_count,
    within_edge_limit,
)
from meshsim.topology.tiers import Tier, Tiers, checked_tiers, join_leaves
from meshsim.topology.topology import Topology
from meshsim.units import Quantity

MAX_PER_NODE = 4096

# No vendor publishes these. A route has two such links, which add up to NCCL's quickest hop.
LINK_LATENCY = "0.3us"
NIC_LATENCY = "1.35us"
NODES_PER_LEAF = 32


@dataclass(frozen=True)
class NodeDesign:
    """One node of a cluster."""

    devices: int
    device_type: DeviceType
    link: Cable
    direct_links: Ints | None  # rows of two devices, once for each link; None for a switch
    nic_links: Ints  # rows of (device, NIC)
    pcie: Cable
    switch_reduces: bool = False
    nodes_per_switch: int = 1

    def first(self, devices: int) -> "NodeDesign":
        """The same node with only its first so many devices, and their NICs."""
        direct = self.direct_links
        return replace(
            self,
            devices=devices,
            direct_links=None if direct is None else direct[direct.max(axis=1) < devices],
            nic_links=self.nic_links[self.nic_links[:, 0] < devices],
        )


@dataclass(frozen=True)
class FabricDesign:
    """The network between nodes."""

    link: Cable
    tiers: tuple[Tier, ...]
    rail_optimised: bool = True
    spines: int | None = None
    leaves_reduce: bool = False
    uplink_latency: float | None = None  # of a link between switches, if not that of `link`

    @property
    def uplink(self) -> Cable:
        latency = self.link.latency if self.uplink_latency is None else self.uplink_latency
        return self.link._replace(latency=latency)


def nearest_nics(devices: int, nics: int) -> Ints:
    """Rows of (device, NIC). Neighbours share a NIC if there are few, and split them if many."""
    slots = np.arange(max(devices, nics))
    return np.stack([slots * devices // len(slots), slots * nics // len(slots)], axis=1)


def full_mesh(devices: int) -> Ints:
    """Rows of each two devices."""
    return np.stack(np.triu_indices(devices, 1), axis=1)


def _rails(node: NodeDesign) -> Ints:
    """By NIC, its rail, which has leaves of its own. The NICs of one device are on one rail."""
    device, nic = node.nic_links.T
    _, first_link = np.unique(nic, return_index=True)
    return np.unique(device[first_link], return_inverse=True)[1]


def wire_cluster(nodes: int, node: NodeDesign, fabric: FabricDesign) -> Network:
    """So many such nodes on the fabric. A *rack* is the nodes that share an NVLink switch."""
    racks = np.arange(device_count(nodes, "nodes")) // node.nodes_per_switch
    wiring = wire_nodes(racks, node)
    if racks[-1] > 0:  # one rack alone needs no network
        nics = add_nics(wiring, node)
        rail = _rails(node) if fabric.rail_optimised else np.zeros(nics.shape[1], np.int64)
        wire_leaves(wiring, nics, rail, fabric)
        wire_slots(wiring, nics, node)
    per_pod = fabric.tiers[0].nodes
    shares_nvlink = per_pod % node.nodes_per_switch != 0
    return wiring.network().with_pods_of(0 if shares_nvlink else per_pod * node.devices)


def wire_nodes(racks: Ints, node: NodeDesign) -> Wiring:
    """The devices and their fast links. `racks` has, in order, each node's NVLink switch."""
    hosts = np.arange(device_count(len(racks) * node.devices)) // node.devices
    wiring = Wiring(len(hosts), node.device_type, hosts, forwards=node.direct_links is not None)
    if node.direct_links is not None:
        devices = wiring.devices.reshape(len(racks), -1)
        first, second = node.direct_links.T
        wiring.connect(devices[:, first], devices[:, second], node.link)
    elif node.devices * np.bincount(racks).max() > 1:
        numbers = np.arange(racks[-1] + 1)
        host = numbers if node.nodes_per_switch == 1 else -1
        names = Numbered("nvswitch", len(numbers))
        hubs = wiring.numbered_switches(names, host, node.switch_reduces)
        wiring.connect(wiring.devices, hubs[racks[hosts]], node.link)
    return wiring


def add_nics(wiring: Wiring, node: NodeDesign) -> Ints:
    """Returns a row of NICs for each node."""
    nodes = len(wiring.devices) // node.devices
    count = len(np.unique(node.nic_links[:, 1]))
    within_edge_limit(3 * nodes * count)
    hosts = np.repeat(np.arange(nodes), count)
    return wiring.numbered_switches(Numbered("nic", nodes, count), hosts).reshape(nodes, -1)


def wire_slots(wiring: Wiring, nics: Ints, node: NodeDesign) -> None:
    """Join each device to its NICs."""
    devices = wiring.devices.reshape(len(nics), -1)
    nic = np.unique(node.nic_links[:, 1], return_inverse=True)[1]
    wiring.connect(devices[:, node.nic_links[:, 0]], nics[:, nic], node.pcie)


def wire_leaves(
    wiring: Wiring, nics: Ints, rail: Ints, fabric: FabricDesign, speeds: Sequence[float] = ()
) -> None:
    """Join the NICs, a row for each node, to leaves and spines.

    Column k is on `rail[k]`, and is as fast as `speeds[k]` if that is not the fabric's link.
    """
    per_leaf = min(len(nics), fabric.tiers[0].nodes)
    pods = -(-len(nics) // per_leaf)
    rails = int(rail.max()) + 1
    names = [f"leaf{pod}.{i}" for pod in range(pods) for i in range(rails)]
    leaves = wiring.switches(names, reduces=fabric.leaves_reduce).reshape(pods, rails)
    above = leaves[np.arange(len(nics))[:, None] // per_leaf, rail]
    by_column = np.broadcast_to(speeds or fabric.link.bandwidth, len(rail))
    for speed in np.unique(by_column).tolist():
        these = by_column == speed if speeds else slice(None)
        wiring.connect(nics[:, these], above[:, these], fabric.link._replace(bandwidth=speed))
    ports = per_leaf * int(np.bincount(rail).max())
    join_leaves(wiring, leaves, ports, fabric.uplink, fabric.tiers, fabric.spines)


def cluster(
    nodes: int = 1,
    devices_per_node: int = 8,
    intra: str = "switch",
    link_bandwidth: Quantity = "300GB/s",
    nics_per_node: int | None = None,
    nic_bandwidth: Quantity = "400Gb/s",
    *,
    link_latency: Quantity = LINK_LATENCY,
    nic_latency: Quantity = NIC_LATENCY,
    nodes_per_leaf: int = NODES_PER_LEAF,
    rail_optimised: bool = True,
    oversubscription: float = 1,
    tiers: Tiers | None = None,
    spines: int | None = None,
    switch_reduces: bool = False,
    leaves_reduce: bool = False,
    device_type: DeviceType = DEFAULT_TYPE,
) -> Topology:
    """Design a cluster: nodes with fast links inside, and NICs onto leaf and spine switches.

    Bandwidths are in each direction, in bytes a second or as text. Latencies are those of one
    link, in seconds or as text. The defaults are like the nodes of a GPU cluster.

    Args:
        nodes: The number of hosts. One alone has no NICs.
        devices_per_node: The devices of each host, up to 4,096.
        intra: How those are joined: by a "switch", or as a full "mesh".
        link_bandwidth: From a device to its node's switch or, in a mesh, to each other device.
        nics_per_node: By default, one for each device. Neighbours share a NIC if there are fewer.
        nic_bandwidth: Of one NIC, and of its PCIe slot.
        link_latency: Inside a node. Two of the default add up to NCCL's quickest hop there.
        nic_latency: On the network. Two of the default add up to NCCL's quickest hop there.
        nodes_per_leaf: The hosts below one leaf switch.
        rail_optimised: Whether the k-th NICs of those hosts have a leaf of their own. Otherwise
            all their NICs share one.
        oversubscription: A leaf's bandwidth down over its bandwidth up. At 1 the spines hold
            nothing up.
        tiers: More levels of switches, as for `hardware`. It takes the place of `nodes_per_leaf`
            and `oversubscription`.
        spines: How many share a leaf's bandwidth up. By default, the fewest whose links are no
            faster than a NIC.
        switch_reduces: Whether a node's switch can add, as with NVLS.
        leaves_reduce: Whether the leaves can add, as with SHARP.
        device_type: The chip. The default has no data sheet, so it cannot time kernels.

    Returns:
        An ideal topology, ranked node after node.

    Raises:
        TopologyError: If a count, a link's figures or `intra` is bad, the tiers do not nest, or
            the network is too large.

    Example:
        >>> cluster(nodes=2, devices_per_node=4).route(1, 5)
        [1, 'nic0.1', 'leaf0.1', 'nic1.1', 5]
    """
    if intra not in ("switch", "mesh"):
        raise TopologyError(unknown("intra", intra, ["switch", "mesh"]))
    devices = per_node(devices_per_node, "devices_per_node")
    nics = devices if nics_per_node is None else per_node(nics_per_node, "nics_per_node")
    network = cable(nic_bandwidth, nic_latency, "network", "nic_bandwidth and nic_latency")
    node = NodeDesign(
        devices=devices,
        device_type=device_type,
        link=cable(link_bandwidth, link_latency, "nvlink", "link_bandwidth and link_latency"),
        direct_links=full_mesh(devices) if intra == "mesh" else None,
        nic_links=nearest_nics(devices, nics),
        pcie=Cable(network.bandwidth, 0.0, "pcie"),
        switch_reduces=switch_reduces,
    )
    per_leaf = device_count(nodes_per_leaf, "nodes_per_leaf")
    levels = checked_tiers(tiers, per_leaf, oversubscription)
    fabric = FabricDesign(network, levels, bool(rail_optimised), spines, leaves_reduce)
    return Topology._of(wire_cluster(nodes, node, fabric), f"cluster({nodes}x{devices})")


def per_node(value: object, what: str) -> int:
    """A count of things in one node."""
    return whole_number(value, what, TopologyError, 1, MAX_PER_NODE)
