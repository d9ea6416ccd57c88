"""A topology from the matrix that `nvidia-smi topo -m` prints."""

import os
from collections.abc import Iterable
from pathlib import Path

import numpy as np

from meshsim.errors import FormatError
from meshsim.formats.nics import nics_in_use
from meshsim.formats.notes import ReaderNotes, bandwidth_of
from meshsim.formats.pcie_levels import PCIE_LEVELS, sockets_of
from meshsim.formats.smi_matrix import SmiMatrix, read_matrix
from meshsim.topology import DeviceType, Topology
from meshsim.topology.levels import joined
from meshsim.topology.network import Ints, device_count
from meshsim.topology.servers import ANY_GPU, Server, wire_servers
from meshsim.units import Quantity

_MOST_NVLINKS = 18  # of any GPU
_FEWEST_TO_A_SWITCH = 6  # the V100's


def _is_switched(where: str, counts: Ints, is_whole: bool, stated: bool | None) -> bool:
    """NV12 can mean 12 links to a switch, or 12 to each peer. Usually only one is possible.

    `counts` is of the GPUs that NVLink joins, which are all of them if it `is_whole`.
    """
    n = len(counts)
    own = counts.max(axis=1)
    # Through a switch, two GPUs have as many links as the one of them that has fewer.
    fits = (counts == np.minimum.outer(own, own))[~np.eye(n, dtype=bool)].all()
    if stated and not fits:
        raise FormatError(f"{where}: with nvswitch=True, each two GPUs must have the same NV#.")
    if stated is not None:
        return stated
    if not fits or n == 2:
        return False
    if own.min() > _FEWEST_TO_A_SWITCH or counts.sum(axis=1).max() > _MOST_NVLINKS:
        return True
    if own.min() < _FEWEST_TO_A_SWITCH or not is_whole:
        return False
    raise FormatError(
        f"{where}: NV{own[0]} among {n} GPUs could be {own[0]} links to each peer, as on GH200 and "
        "4-GPU H100 boards, or to a switch, as on a DGX-2. Pass nvswitch=False or nvswitch=True."
    )


def _nvlinks(where: str, matrix: SmiMatrix, stated: bool | None) -> tuple[Ints, list[Ints]]:
    """The direct links, and the links to each switch."""
    cells = [[matrix.cells[a, b] for b in matrix.gpus] for a in matrix.gpus]
    counts = np.array([[int(c[2:]) if c.startswith("NV") else 0 for c in row] for row in cells])
    if stated and not counts.any():
        raise FormatError(f"{where}: with nvswitch=True, each two GPUs must have the same NV#.")
    island = joined(np.arange(len(counts)), *np.nonzero(counts))
    switches = []
    for number in np.flatnonzero(np.bincount(island) > 1):
        inside = island == number
        if _is_switched(where, counts[np.ix_(inside, inside)], bool(inside.all()), stated):
            switches.append(counts.max(axis=1) * inside)
            counts[inside] = 0
    return counts, switches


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
    device_type: DeviceType = ANY_GPU,
) -> Topology:
    """Read a host's wiring from `nvidia-smi topo -m`, and build a cluster of such hosts.

    The matrix has no speeds, so check the defaults. Bandwidths are for each direction, in bytes a
    second or as text such as "25GB/s". A GPU that has lost links to its NVLink switch is named in a
    warning, and in the result's `notes`.

    Args:
        path: The command's output, as it was printed or pasted.
        nodes: How many such hosts the cluster has.
        nvlink_bandwidth: That of one NVLink. The default holds from V100 to H200.
        pcie_bandwidth: That of each PCIe link. The default is PCIe 4.0 x16.
        socket_bandwidth: From a socket to the others. None is that of a PCIe link.
        nic_bandwidth: That of each NIC. The default is HDR InfiniBand.
        nics: The names of those that carry traffic between nodes. None is all. For a matrix that
            lists none, how many there are.
        nvswitch: Whether NV# counts links to a switch, and not to each peer. None works that out,
            which it can but for NV6 among 3 or 4 GPUs.
        oversubscription: A leaf switch's bandwidth down over its bandwidth up: 4 means 4:1.
        device_type: The GPUs' memory and speed. The default has no FLOP/s, so pass one if kernels
            are to be timed.

    Returns:
        An ideal topology, with a rail for each NIC.

    Raises:
        FormatError: If the matrix is damaged, is ambiguous, or contradicts `nics` or `nvswitch`.
        TopologyError: If a count or a bandwidth is out of range.
    """
    matrix = read_matrix(path)
    nodes = device_count(nodes, "nodes")
    notes = ReaderNotes(path)
    where = f"{path}, line {matrix.line}"
    pcie = bandwidth_of(pcie_bandwidth, "pcie_bandwidth")
    between = pcie_bandwidth if socket_bandwidth is None else socket_bandwidth
    used = nics_in_use(where, matrix.nics, nics, nodes)
    direct, switches = _nvlinks(where, matrix, nvswitch)
    notes.check_switches(switches)

    def level(*ends: int | str) -> str | None:
        a, b = (matrix.gpus[end] if isinstance(end, int) else end for end in ends)
        if (cell := matrix.cells.get((a, b))) in PCIE_LEVELS:
            return cell
        cores = {matrix.first_core.get(a), matrix.first_core.get(b)}
        return "SYS" if len(cores - {None}) == 2 else None

    server = Server(
        direct,
        switches,
        bandwidth_of(nvlink_bandwidth, "nvlink_bandwidth"),
        sockets_of([*range(len(direct)), *(used if matrix.nics else ())], level, pcie),
        bandwidth_of(between, "socket_bandwidth"),
        dict.fromkeys(used, bandwidth_of(nic_bandwidth, "nic_bandwidth")),
        slot_bandwidth=pcie if used and not matrix.nics else None,
    )
    return notes.on(wire_servers(server, nodes, oversubscription, device_type, Path(path).stem))
