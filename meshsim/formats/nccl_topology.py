"""A topology from NCCL's or RCCL's XML: a dump, or the hint file that a cloud ships."""

import itertools
import os
from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np

from meshsim.errors import FormatError, TopologyError, whole_number
from meshsim.formats.nccl_tree import Item, bus_id, read_tree
from meshsim.formats.nics import nic_for, nics_in_use
from meshsim.formats.notes import ReaderNotes, bandwidth_of
from meshsim.formats.xml_files import number_of
from meshsim.topology import DeviceType, Topology
from meshsim.topology.network import Ints, device_count
from meshsim.topology.servers import ANY_GPU, Part, Server, wire_servers
from meshsim.units import Quantity

_NVSWITCH_CLASS = "0x068000"
_MOST_LINKS = 255
_PCIE_4 = 31.5e9
# One link in each direction, by the data sheets: NVLink from each compute capability up, and xGMI.
_NVLINK = {0: 20e9, 70: 25e9, 86: 14.0625e9, 87: 25e9, 100: 50e9}
_XGMI = {"94": 64e9, "95": 76.8e9}
_OTHER_XGMI = 50e9
# To a switch, on the boards that the clouds' hint files describe: A100 up to PCIe 4.0, then H100.
_LINKS_OF_A100 = 12
_LINKS_OF_H100 = 18
_AMD = "0x1002"


def _listed_links(gpus: list[Item], notes: ReaderNotes) -> tuple[Ints, Ints]:
    """Between each two GPUs; and from each to the NVLink switches, which act as one."""
    place = {gpu.bus: i for i, gpu in enumerate(gpus)}
    direct = np.zeros((len(gpus), len(gpus)), np.int64)
    switched = np.zeros(len(gpus), np.int64)
    for i, gpu in enumerate(gpus):
        for link in (each for each in gpu.element if each.tag in ("nvlink", "xgmi")):
            count = number_of(link, "count", 0, _MOST_LINKS)
            peer = place.get(bus_id(link.get("target")))
            if peer is not None and peer != i:
                direct[i, peer] += count
            elif link.get("tclass") == _NVSWITCH_CLASS:
                switched[i] += count
            else:
                notes.add(
                    "Links that lead to a CPU, or to a GPU that the file lacks, are left out."
                )
    return np.maximum(direct, direct.T), switched


def _gpu_links(
    gpus: list[Item], slot: float, nvlinks: int | None, notes: ReaderNotes
) -> tuple[Ints, list[Ints]]:
    direct, switched = _listed_links(gpus, notes)
    is_hint = gpus[0].element.tag == "pci" or gpus[0].element.get("sm") is None
    is_amd = gpus[0].element.get("vendor") == _AMD or gpus[0].element.get("class", "")[:4] == "0x12"
    if direct.any() or switched.any():
        if nvlinks is not None:
            raise FormatError("it lists the links of its GPUs, so leave out nvlinks=.")
    elif nvlinks is not None:
        switched[:] = whole_number(nvlinks, "nvlinks", TopologyError, 0, _MOST_LINKS)
    elif is_hint and len(gpus) > 1 and is_amd:
        notes.assume("an xGMI link between each two GPUs", "nvlinks")
        direct = 1 - np.eye(len(gpus), dtype=np.int64)
    elif is_hint and len(gpus) > 1:
        switched[:] = _LINKS_OF_H100 if slot > 1.5 * _PCIE_4 else _LINKS_OF_A100
        notes.assume(f"{switched[0]} NVLinks from each GPU to a switch", "nvlinks")
    return direct, [switched] if switched.any() else []


def _usual_link(gpu: Item, is_direct: bool) -> tuple[float, str]:
    element = gpu.element
    if element.find("xgmi") is not None:
        chip = element.get("gcn", "").removeprefix("gfx")[:2]
        return _XGMI.get(chip, _OTHER_XGMI), "for an xGMI link"
    if element.tag == "pci" and is_direct:
        return _XGMI["94"], "for an xGMI link"
    capability = max(0, number_of(element, "sm", -1, 2**16, default=80))
    return _NVLINK[max(first for first in _NVLINK if first <= capability)], "for an NVLink"


def _named_nics(host: Item) -> dict[str, Item]:
    named: dict[str, Item] = {}
    for number, nic in enumerate(host.walk("nic")):
        name = nic.element.get("name") or f"NIC{number}"
        named[f"{name}:{number}" if name in named else name] = nic  # the ports of one card
    return named


class _Trees:
    """Turns items into parts. `names` has the GPUs and the NICs that are in use."""

    def __init__(self, names: dict[Item, int | str], speeds: dict[str, float], slot: float) -> None:
        self._names = names
        self._speeds = speeds
        self._slot = slot
        self._numbers = itertools.count()
        self.has_guessed = False

    def parts(self, items: list[Item], only: float | None) -> Iterator[Part]:
        """`only` is the bandwidth of every link, in place of the file's."""
        for item in items:
            below = tuple(self.parts(item.below, only))
            if item.kind == "socket" and below:
                yield Part(f"socket.{items.index(item)}", below=below)
            elif below or item in self._names:
                name = f"pci.{next(self._numbers)}" if below else self._names[item]
                yield Part(name, only or item.link or self._ample(item), below)

    def _ample(self, item: Item) -> float:
        """For a link that has no speed, one that holds nothing back."""
        self.has_guessed |= item.element.tag == "pci" or item.kind == "gpu"
        ports = (self._speeds[str(self._names[n])] for n in item.walk("nic") if n in self._names)
        return max(self._slot, sum(ports) + self._slot * len(list(item.walk("gpu"))))


def read_nccl_topology(
    path: str | os.PathLike[str],
    nodes: int = 1,
    *,
    nvlink_bandwidth: Quantity | None = None,
    nvlinks: int | None = None,
    pcie_bandwidth: Quantity | None = None,
    socket_bandwidth: Quantity | None = None,
    nic_bandwidth: Quantity | None = None,
    nics: Iterable[str] | int | None = None,
    oversubscription: float | None = None,
    device_type: DeviceType = ANY_GPU,
) -> Topology:
    """Read a host's wiring from NCCL's or RCCL's XML, and build a cluster of such hosts.

    Bandwidths are for each direction, in bytes a second or as text such as "25GB/s". What neither
    the file nor an argument gives is assumed, and named in a warning and in the result's `notes`.

    Args:
        path: A dump from NCCL_TOPO_DUMP_FILE, or a cloud's hint file for NCCL_TOPO_FILE.
        nodes: How many such hosts the cluster has.
        nvlink_bandwidth: That of one NVLink or xGMI link. None goes by the GPUs' generation.
        nvlinks: How many lead from each GPU to an NVLink switch, for a hint file, which lists none.
            0 is PCIe only.
        pcie_bandwidth: That of each PCIe link, in place of the file's.
        socket_bandwidth: From a NUMA node to the others. None is that of a GPU's PCIe link.
        nic_bandwidth: That of each NIC, in place of the file's.
        nics: The names of those that carry traffic between nodes. None is all. For a file that
            lists none, how many there are.
        oversubscription: A leaf switch's bandwidth down over its bandwidth up: 4 means 4:1. None is
            1.
        device_type: The GPUs' memory and speed. The default has no FLOP/s, so pass one if kernels
            are to be timed.

    Returns:
        An ideal topology, with a rail for each NIC.

    Raises:
        FormatError: If the file is damaged, declares entities, has no GPU, or contradicts `nics` or
            `nvlinks`.
        TopologyError: If a count or a bandwidth is out of range.
    """
    host = read_tree(path)
    nodes = device_count(nodes, "nodes")
    notes = ReaderNotes(path)
    listed = _named_nics(host)
    used = nics_in_use(str(path), list(listed), nics, nodes)
    only = None if pcie_bandwidth is None else bandwidth_of(pcie_bandwidth, "pcie_bandwidth")
    try:
        gpus = sorted(
            host.walk("gpu"), key=lambda g: (number_of(g.element, "dev", -1, 2**16, 0), g.bus)
        )
        slot = only or max(gpu.link or 0 for gpu in gpus) or _PCIE_4
        direct, switches = _gpu_links(gpus, slot, nvlinks, notes)
        link, of = _usual_link(gpus[0], bool(direct.any()))
        speeds = {name: _nic_speed(listed.get(name), nic_bandwidth, slot, notes) for name in used}
    except FormatError as error:
        raise FormatError(f"{path}: {error}") from None
    notes.check_switches(switches)
    if switches or direct.any():
        link = notes.bandwidth(nvlink_bandwidth, "nvlink_bandwidth", link, of)

    names: dict[Item, int | str] = {gpu: i for i, gpu in enumerate(gpus)}
    trees = _Trees(names | {listed[name]: name for name in used if listed}, speeds, slot)
    sockets = list(trees.parts(host.below, only))
    between = slot
    if trees.has_guessed:
        notes.assume("PCIe links that have no speed hold nothing back", "pcie_bandwidth")
    if len(sockets) > 1:
        between = notes.bandwidth(socket_bandwidth, "socket_bandwidth", slot, "out of a socket")
    server = Server(
        direct, switches, link, sockets, between, speeds, slot if used and not listed else None
    )
    ratio = notes.oversubscription(oversubscription, nodes)
    return notes.on(wire_servers(server, nodes, ratio, device_type, Path(path).stem))


def _nic_speed(nic: Item | None, given: Quantity | None, slot: float, notes: ReaderNotes) -> float:
    megabits = number_of(nic.element, "speed", -1, 2**31, default=0) if nic else 0
    if given is None and megabits > 0:
        return megabits * 1e6 / 8
    return notes.bandwidth(given, "nic_bandwidth", nic_for((nic and nic.link) or slot), "for a NIC")
