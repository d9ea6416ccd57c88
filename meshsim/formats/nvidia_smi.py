"""A topology from the matrix that `nvidia-smi topo -m` prints."""

import itertools
import os
from collections.abc import Iterable
from pathlib import Path

import numpy as np

from meshsim.errors import FormatError, unknown
from meshsim.formats.smi_matrix import PCIE_LEVELS, Matrix, read_matrix
from meshsim.topology import DeviceType, Topology
from meshsim.topology.clusters import (
    LINK_LATENCY,
    NIC_LATENCY,
    NODES_PER_LEAF,
    FabricDesign,
    nearest_nics,
    per_node,
    wire_leaves,
)
from meshsim.topology.network import Cable, Ints, Wiring, cable, device_count
from meshsim.topology.tiers import checked_tier
from meshsim.units import Quantity

_MOST_NVLINKS = 18  # of any GPU
_FEWEST_TO_A_SWITCH = 6  # the V100's
_GPU = DeviceType("gpu")


def _is_switched(path: str, matrix: Matrix, counts: Ints, stated: bool | None) -> bool:
    """NV12 can mean 12 links to a switch, or 12 to each peer. Usually only one is possible."""
    n, links = len(counts), int(counts.max())
    uniform = n > 1 and links > 0 and np.count_nonzero(counts == links) == n * (n - 1)
    where = f"{path}, line {matrix.line}"
    if stated and not uniform:
        raise FormatError(f"{where}: with nvswitch=True, each two GPUs must have the same NV#.")
    if stated is not None:
        return stated
    if not uniform or n == 2:
        return False
    if links > _FEWEST_TO_A_SWITCH or links * (n - 1) > _MOST_NVLINKS:
        return True
    if links < _FEWEST_TO_A_SWITCH:
        return False
    raise FormatError(
        f"{where}: NV{links} among {n} GPUs could be {links} links to each peer, as on GH200 and "
        "4-GPU H100 boards, or to a switch, as on a DGX-2. Pass nvswitch=False or nvswitch=True."
    )


def _wire_pcie(
    wiring: Wiring, matrix: Matrix, ports: dict[str, Ints], pcie: Cable, socket: Cable
) -> None:
    """Join what is nearest under one switch, then those under the next level, and so on."""
    branches = [({name}, nodes) for name, nodes in ports.items()]
    hosts = np.arange(len(branches[0][1]))
    for depth, level in enumerate(PCIE_LEVELS):
        clusters: list[list[tuple[set[str], Ints]]] = []
        for branch in branches:
            joined, apart = [branch], []
            for cluster in clusters:
                pairs = itertools.product(branch[0], set().union(*(names for names, _ in cluster)))
                near = any(matrix.cells.get(pair) in PCIE_LEVELS[: depth + 1] for pair in pairs)
                # NV# hides how two GPUs are joined by PCIe, so at the top, join whatever is left.
                if near or level == "SYS":
                    joined = cluster + joined
                else:
                    apart.append(cluster)
            clusters = [*apart, joined]
        branches = [cluster[0] for cluster in clusters if len(cluster) == 1]
        for i, cluster in enumerate(cluster for cluster in clusters if len(cluster) > 1):
            hub = wiring.switches([f"{level.lower()}{host}.{i}" for host in hosts], hosts)
            for names, nodes in cluster:
                wiring.connect(nodes, hub, socket if level == "SYS" and len(names) > 1 else pcie)
            branches.append((set().union(*(names for names, _ in cluster)), hub))


def read_nvidia_smi(
    path: str | os.PathLike[str],
    nodes: int = 1,
    *,
    nvlink_bandwidth: Quantity = "25GB/s",
    pcie_bandwidth: Quantity = "31GB/s",
    socket_bandwidth: Quantity | None = None,
    nic_bandwidth: Quantity = "200Gb/s",
    nics: Iterable[str] | int | None = None,
    nvswitch: bool | None = None,
    oversubscription: float = 1,
    device_type: DeviceType = _GPU,
) -> Topology:
    """An ideal cluster of `nodes` nodes, each wired as the matrix says.

    The matrix has no speeds, so check the defaults: one NVLink before Blackwell, PCIe 4.0 x16, and
    that again between sockets. `nics` names the NICs that carry traffic between nodes (all of
    them, by default) or, for a matrix with none, says how many there are.
    """
    matrix, nodes = read_matrix(path), device_count(nodes, "nodes")
    nvlink = cable(nvlink_bandwidth, LINK_LATENCY, "nvlink", "nvlink_bandwidth")
    pcie = cable(pcie_bandwidth, LINK_LATENCY, "pcie", "pcie_bandwidth")
    between = pcie_bandwidth if socket_bandwidth is None else socket_bandwidth
    socket = cable(between, LINK_LATENCY, "pcie", "socket_bandwidth")
    network = cable(nic_bandwidth, NIC_LATENCY, "network", "nic_bandwidth")
    fabric = FabricDesign(network, (checked_tier(NODES_PER_LEAF, oversubscription),))
    used = _nics_in_use(str(path), matrix, nics, nodes)

    cells = [[matrix.cells[a, b] for b in matrix.gpus] for a in matrix.gpus]
    counts = np.array([[int(c[2:]) if c.startswith("NV") else 0 for c in row] for row in cells])
    switched = _is_switched(str(path), matrix, counts, nvswitch)
    hosts = np.arange(device_count(nodes * len(counts))) // len(counts)
    wiring = Wiring(len(hosts), device_type, hosts, forwards=not switched)
    gpus = wiring.devices.reshape(nodes, -1)
    if switched:
        hubs = wiring.switches([f"nvswitch{host}" for host in range(nodes)], np.arange(nodes))
        wiring.connect(
            gpus, hubs[:, None], nvlink._replace(bandwidth=nvlink.bandwidth * counts.max())
        )
    else:
        first, second = (
            np.repeat(end, counts[np.nonzero(np.triu(counts))])
            for end in np.nonzero(np.triu(counts))
        )
        wiring.connect(gpus[:, first], gpus[:, second], nvlink._replace(latency=2 * nvlink.latency))

    names = [f"{name.lower()}.{host}" for host in range(nodes) for name in used]
    cards = wiring.switches(names, np.repeat(np.arange(nodes), len(used))).reshape(nodes, len(used))
    if nodes > 1:
        wire_leaves(wiring, cards, np.arange(len(used)), fabric)
    ports = dict(zip(matrix.gpus, gpus.T, strict=True))
    if isinstance(nics, int):
        gpu, card = nearest_nics(len(counts), nics).T
        wiring.connect(gpus[:, gpu], cards[:, card], pcie)
    else:
        ports |= dict(zip(used, cards.T, strict=True))
    _wire_pcie(wiring, matrix, ports, pcie, socket)
    return Topology._of(wiring.network(), f"{Path(path).stem}({nodes}x{len(counts)})")


def _nics_in_use(
    path: str, matrix: Matrix, nics: Iterable[str] | int | None, nodes: int
) -> list[str]:
    where = f"{path}, line {matrix.line}"
    if isinstance(nics, int) and matrix.nics:
        raise FormatError(
            f"{where}: the matrix lists its NICs, so give nics= names from {matrix.nics}."
        )
    if isinstance(nics, int):
        return [f"NIC{i}" for i in range(per_node(nics, "nics"))]
    used = (
        matrix.nics
        if nics is None
        else [nics]
        if isinstance(nics, str)
        else list(dict.fromkeys(nics))
    )
    for name in (name for name in used if name not in matrix.nics):
        raise FormatError(f"{where}: {unknown('NIC', name, matrix.nics)}")
    if nodes > 1 and not used:
        raise FormatError(f"{where}: no NIC joins the {nodes} nodes. Pass their number as nics=.")
    return used
