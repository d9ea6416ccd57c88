"""The machine file format (docs/formats.md), and building a topology from it."""

import dataclasses
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import yaml

from meshsim.errors import FormatError, MeshsimError, TopologyError, unknown, whole_number
from meshsim.support.files import read_text
from meshsim.topology.calibration import checked_fabric
from meshsim.topology.chips import from_data_sheet
from meshsim.topology.clusters import (
    LINK_LATENCY,
    NIC_LATENCY,
    NODES_PER_LEAF,
    FabricDesign,
    NodeDesign,
    full_mesh,
    nearest_nics,
    per_node,
    wire_cluster,
)
from meshsim.topology.device import DeviceType
from meshsim.topology.machines.pods import TorusDesign
from meshsim.topology.network import Ints, Network, cable, within_edge_limit
from meshsim.topology.tiers import Tier, Tiers, checked_tiers
from meshsim.topology.topology import Topology
from meshsim.units import Quantity, parse_time

VERSION = 1
MAX_FILE_BYTES = 2**18


@dataclass(frozen=True)
class Machine:
    """A design for a cluster or for a torus, which can be built at any size."""

    name: str
    description: str
    device_type: DeviceType
    design: tuple[NodeDesign, FabricDesign] | TorusDesign
    like: str | None  # the built-in machine whose calibration and kernel constants it borrows
    fabric: str | None  # the kind of network between its nodes, if it names one

    def with_device(self, device_type: DeviceType) -> "Machine":
        design = self.design
        if not isinstance(design, TorusDesign):
            design = dataclasses.replace(design[0], device_type=device_type), design[1]
        return dataclasses.replace(self, device_type=device_type, design=design)

    def build(
        self,
        nodes: int,
        devices: int | None,
        nics: int | None,
        nic_bandwidth: Quantity | None,
        oversubscription: float,
        shape: Sequence[int] | None,
        tiers: Tiers | None,
    ) -> Topology:
        if isinstance(self.design, TorusDesign):
            unused = devices, nics, nic_bandwidth, tiers
            if (nodes, oversubscription) != (1, 1) or any(each is not None for each in unused):
                raise TopologyError(
                    f"{self.name} is a torus, with no nodes, NICs or switches to choose. "
                    f"Size it by shape alone, such as shape={self.design.smallest}."
                )
            built = self.design.build(self.name, shape, self.device_type)
            return built._with(name=built.name.replace("torus", self.name))
        if shape is not None:
            raise TopologyError(f"{self.name} is sized by nodes, and only a torus by shape.")
        node, fabric = self.node_and_fabric(devices, nics, nic_bandwidth)
        levels = checked_tiers(tiers, fabric.tiers[0].nodes, oversubscription)
        network = wire_cluster(nodes, node, dataclasses.replace(fabric, tiers=levels))
        return self.topology(network, f"{self.name}({nodes}x{node.devices})")

    def node_and_fabric(
        self, devices: int | None, nics: int | None, nic_bandwidth: Quantity | None
    ) -> tuple[NodeDesign, FabricDesign]:
        """Its own, with those of the three changed that are given."""
        if isinstance(self.design, TorusDesign):
            raise TopologyError(
                f"{self.name} is a torus, so it has no nodes to put under switches."
            )
        node, fabric = self.design
        if nics is not None:
            nic_links = nearest_nics(node.devices, per_node(nics, "nics_per_node"))
            node = dataclasses.replace(node, nic_links=nic_links)
        if devices is not None:
            what = f"devices_per_node of {self.name}"
            node = node.first(whole_number(devices, what, TopologyError, 1, node.devices))
        link = fabric.link
        if nic_bandwidth is not None:
            link = cable(nic_bandwidth, link.latency, link.kind, "nic_bandwidth")
            # A faster NIC would come with a slot that can feed it.
            slot = node.pcie._replace(bandwidth=max(node.pcie.bandwidth, link.bandwidth))
            node = dataclasses.replace(node, pcie=slot)
        return node, dataclasses.replace(fabric, link=link)

    def topology(self, network: Network, name: str) -> Topology:
        """The ideal topology of a network of its nodes, routed as a machine is."""
        built = Topology._of(network, name, pxn=True)
        if network.forwards[0]:  # a list of direct links may leave a device out
            built._require_connected()
        return built


def read_yaml(path: str | os.PathLike[str]) -> Any:
    """The one document of a small YAML file."""
    try:
        return yaml.load(read_text(path, MAX_FILE_BYTES), _Loader)
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        raise FormatError(f"{path}, line {line}: not valid YAML ({error.problem}).") from None
    except (yaml.YAMLError, RecursionError) as error:
        raise FormatError(f"{path} is not valid YAML: {' '.join(str(error).split())}") from None


class _Loader(yaml.SafeLoader):
    """Refuses a repeated key, where PyYAML would keep the last, and aliases, which can explode."""

    def compose_node(self, parent: Any, index: Any) -> Any:
        if self.check_event(yaml.AliasEvent):
            raise yaml.MarkedYAMLError(problem="aliases are not read", problem_mark=self.get_mark())
        return super().compose_node(parent, index)

    def construct_object(self, node: yaml.Node, deep: bool = False) -> Any:
        """PyYAML lets Python's own errors out for a scalar such as the date 2024-13-45."""
        try:
            value = super().construct_object(node, deep)
            if isinstance(value, int):
                float(value)  # overflows for a whole number too long to compute with, or print
        except (ValueError, KeyError, AttributeError, IndexError, OverflowError):
            problem = f"{str(node.value)[:40]!r} cannot be read as {node.tag.rpartition(':')[2]}"
            raise yaml.MarkedYAMLError(problem=problem, problem_mark=node.start_mark) from None
        return value

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> Any:
        seen = set()
        for key, _ in node.value:
            if str(key.value) in seen:
                problem = f"{key.value!r} appears twice"
                raise yaml.MarkedYAMLError(problem=problem, problem_mark=key.start_mark)
            seen.add(str(key.value))
        return super().construct_mapping(node, deep)


def _section(where: str, given: Any, required: str, **defaults: Any) -> dict[str, Any]:
    """A mapping's entries over the defaults, with nothing missing and nothing unknown."""
    if not isinstance(given, Mapping):
        raise FormatError(f"{where} must be a mapping with {', '.join(required.split())}.")
    allowed = [*required.split(), *defaults, "sources"]
    for key in given:
        if key not in allowed:
            raise FormatError(f"in {where}, {unknown('key', key, allowed)}")
    for key in required.split():
        if key not in given:
            raise FormatError(f"{where} lacks {key!r}.")
    for key, default in defaults.items():
        if isinstance(default, bool) and not isinstance(given.get(key, default), bool):
            raise FormatError(f"in {where}, {key} must be true or false, not {given[key]!r}.")
    return defaults | dict(given)


def _direct_links(wiring: Any, devices: int, links: int) -> Ints | None:
    if wiring == "switch":
        return None
    if wiring == "mesh":
        within_edge_limit(devices * (devices - 1) * links)
        return np.repeat(full_mesh(devices), links, axis=0)
    if not (isinstance(wiring, list) and all(isinstance(p, list) and len(p) == 2 for p in wiring)):
        raise FormatError(f"wiring is switch, mesh, or a list of [device, device], not {wiring!r}.")
    ends = [
        whole_number(n, "a wired device", FormatError, 0, devices - 1) for p in wiring for n in p
    ]
    if any(first == second for first, second in wiring):
        raise FormatError("wiring joins a device to itself.")
    within_edge_limit(len(ends) * links)
    return np.repeat(np.array(ends, np.int64).reshape(-1, 2), links, axis=0)


def _cluster(top: Mapping[str, Any], device_type: DeviceType) -> tuple[NodeDesign, FabricDesign]:
    node = _section(
        "node",
        top["node"],
        "devices wiring link_bandwidth",
        links=1,
        latency=LINK_LATENCY,
        kind="nvlink",
        switch_reduces=False,
        nodes_per_switch=1,
    )
    network = _section(
        "network",
        top["network"],
        "nics nic_bandwidth",
        pcie_bandwidth=None,
        latency=NIC_LATENCY,
        uplink_latency=None,
        fabric=None,
        nodes_per_leaf=NODES_PER_LEAF,
        rail_optimised=True,
        leaves_reduce=False,
    )
    devices = per_node(node["devices"], "node.devices")
    links = per_node(node["links"], "node.links")
    link = cable(node["link_bandwidth"], node["latency"], node["kind"], "node")
    direct_links = _direct_links(node["wiring"], devices, links)
    sharing = per_node(node["nodes_per_switch"], "node.nodes_per_switch")
    if direct_links is None:
        link = link._replace(bandwidth=link.bandwidth * links)
    elif sharing > 1:
        raise FormatError("nodes_per_switch needs wiring: switch.")
    nic = cable(network["nic_bandwidth"], network["latency"], "network")
    pcie = nic.bandwidth if network["pcie_bandwidth"] is None else network["pcie_bandwidth"]
    design = NodeDesign(
        devices=devices,
        device_type=device_type,
        link=link,
        direct_links=direct_links,
        nic_links=nearest_nics(devices, per_node(network["nics"], "network.nics")),
        pcie=cable(pcie, 0, "pcie"),
        switch_reduces=node["switch_reduces"],
        nodes_per_switch=sharing,
    )
    per_leaf = per_node(network["nodes_per_leaf"], "network.nodes_per_leaf")
    uplink = None if network["uplink_latency"] is None else parse_time(network["uplink_latency"])
    fabric = FabricDesign(
        link=nic,
        tiers=(Tier(per_leaf, oversubscription=1),),
        rail_optimised=network["rail_optimised"],
        leaves_reduce=network["leaves_reduce"],
        uplink_latency=uplink,
    )
    return design, fabric


def _torus(given: Any) -> TorusDesign:
    required = "link_bandwidth smallest largest"
    torus = _section("torus", given, required, latency="1us", cube=None, rewired=False)
    smallest, largest = (
        tuple(per_node(n, f"an extent of torus.{key}") for n in torus[key])
        for key in ("smallest", "largest")
    )
    cube = None if torus["cube"] is None else per_node(torus["cube"], "torus.cube")
    link = cable(torus["link_bandwidth"], torus["latency"], "ici")
    return TorusDesign(link, smallest, largest, cube, torus["rewired"])


def read_machine(path: str | os.PathLike[str]) -> Machine:
    document = read_yaml(path)
    try:
        is_torus = isinstance(document, Mapping) and "torus" in document
        required = "version name device " + ("torus" if is_torus else "node network")
        top = _section("the file", document, required, description="", like=None)
        if top["version"] != VERSION:
            raise FormatError(f"its version is {top['version']!r}; this meshsim reads {VERSION}.")
        device = _section(
            "device", top["device"], "name", memory=None, memory_bandwidth=None, tflops={}
        )
        device_type = from_data_sheet(device)
        design = _torus(top["torus"]) if is_torus else _cluster(top, device_type)
        fabric = None if is_torus else checked_fabric(top["network"].get("fabric"))
    except (MeshsimError, TypeError, ValueError) as error:
        raise FormatError(f"{path}: {error}") from None
    name = str(top["name"])
    description = str(top["description"])
    return Machine(name, description, device_type, design, top["like"], fabric)
