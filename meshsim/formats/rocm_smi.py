"""A topology from the tables that `rocm-smi --showtopo` prints."""

import os
import re
from pathlib import Path
from typing import NamedTuple

import numpy as np

from meshsim.errors import FormatError
from meshsim.formats.nics import nic_for, nics_in_use
from meshsim.formats.notes import ReaderNotes
from meshsim.formats.pcie_levels import sockets_of
from meshsim.formats.terminal import read_lines, words_of
from meshsim.topology import DeviceType, Topology
from meshsim.topology.network import Ints, device_count
from meshsim.topology.servers import ANY_GPU, MAX_PARTS, Server, wire_servers
from meshsim.units import Quantity

_TITLE = re.compile(r"(Weight|Hops|Link Type)\s+between\s+two\s+GPUs|==\s*\w.*==", re.IGNORECASE)
_NUMA = re.compile(
    r"GPU\W{0,3}(\d{1,9})\W[^A-Z]*\(Topology\)\W+Numa\W+Node[^\w-]+(\d+)", re.IGNORECASE
)
_GPU = re.compile(r"GPU\d{1,9}")
_CELLS = {"weight": r"\d{1,9}", "hops": r"\d{1,9}", "link type": "XGMI|PCIE"}
_ONE_XGMI_HOP = 15  # in weight. The table of hops says 1 even where there are more.
_HOPS_ACROSS_SOCKETS = 3
# A link, in each direction, by AMD's data sheets. Only an MI300 or later has a mesh of over four.
_XGMI_OF_MI200 = 50e9
_XGMI_OF_MI300 = 64e9
_PCIE_OF_MI200, _PCIE_OF_MI300 = 31.5e9, 63e9  # 4.0 and 5.0, x16


class _Tables(NamedTuple):
    cells: dict[str, list[list[str]]]  # by title
    numa: dict[int, str]  # by the GPU's place in the tables

    def numbers(self, title: str) -> Ints:
        return np.array(self.cells[title], np.int64)


def _square(path: str, title: str, lines: list[tuple[int, list[str]]]) -> list[list[str]]:
    """`lines` are the header and the rows, each from its first GPU on."""
    (start, columns), *rows = lines
    if len(columns) > MAX_PARTS:
        raise FormatError(f"{path}, line {start}: a node may have {MAX_PARTS} GPUs.")
    if [words[0] for _, words in rows] != columns:
        raise FormatError(
            f"{path}, line {start}: the {title} table needs a row for each of its columns, in "
            f"order: {' '.join(columns)}. Paste it whole and unwrapped."
        )
    for place, (number, (name, *cells)) in enumerate(rows):
        if len(cells) != len(columns):
            raise FormatError(
                f"{path}, line {number}: {name} has {len(cells)} entries, and the header has "
                f"{len(columns)}."
            )
        for column, cell in enumerate(cells):
            where = f"{path}, line {number}: the {title} from {name} to {columns[column]} is {cell}"
            if not re.fullmatch("0" if column == place else _CELLS[title], cell):
                raise FormatError(f"{where}, which cannot be.")
            if (
                column < place
                and (back := rows[column][1][place + 1]) != cell
                and "XGMI" in (back, cell)
            ):
                raise FormatError(f"{where}, but the other way it is {back}.")
    return [words[1:] for _, words in rows]


def _read_tables(path: str) -> _Tables:
    sections: list[tuple[str, list[tuple[int, list[str]]]]] = [("", [])]
    numa = {}
    for number, line in read_lines(path):
        words = words_of(line.upper())
        first = next((i for i, word in enumerate(words) if _GPU.fullmatch(word)), None)
        if found := _NUMA.search(line):
            numa[f"GPU{int(found[1])}"] = found[2]
        elif _TITLE.search(line):
            titles = (title for title in _CELLS if f"{title} between" in " ".join(words).lower())
            sections.append((next(titles, ""), []))
        elif first is not None:
            sections[-1][1].append((number, words[first:]))
    cells: dict[str, list[list[str]]] = {}
    names: list[str] = []
    for title, lines in (section for section in sections if all(section)):
        table = _square(path, title, lines)
        names = names or lines[0][1]
        if cells.setdefault(title, table) != table or lines[0][1] != names:
            raise FormatError(
                f"{path}, line {lines[0][0]}: this {title} table does not match those above. Keep "
                "one node's output, and pass nodes= for a cluster of such nodes."
            )
    for title in ("weight", "link type"):
        if title not in cells:
            raise FormatError(f"{path} has no {title} table. Save all of `rocm-smi --showtopo`.")
    return _Tables(cells, {place: numa[name] for place, name in enumerate(names) if name in numa})


def _direct_links(path: str, tables: _Tables) -> Ints:
    is_xgmi = np.array(tables.cells["link type"]) == "XGMI"
    weight = tables.numbers("weight")
    direct = is_xgmi & (np.maximum(weight, weight.T) <= _ONE_XGMI_HOP)
    if (stranded := is_xgmi.any(axis=1) & ~direct.any(axis=1)).any():
        raise FormatError(
            f"{path}: row {stranded.argmax()} has XGMI peers, but none at a weight of "
            f"{_ONE_XGMI_HOP}, which marks a direct link. Read NCCL's topology file instead."
        )
    return np.asarray(direct, np.int64)


def read_rocm_smi(
    path: str | os.PathLike[str],
    nodes: int = 1,
    *,
    xgmi_bandwidth: Quantity | None = None,
    pcie_bandwidth: Quantity | None = None,
    socket_bandwidth: Quantity | None = None,
    nic_bandwidth: Quantity | None = None,
    nics: int | None = None,
    oversubscription: float | None = None,
    device_type: DeviceType = ANY_GPU,
) -> Topology:
    """Read a host's wiring from `rocm-smi --showtopo`, and build a cluster of such hosts.

    The output has no speeds and no NICs. What is left out here is assumed, and named in a warning
    and in the result's `notes`. Bandwidths are for each direction, in bytes a second or as text
    such as "25GB/s".

    Args:
        path: The command's whole output, for one host.
        nodes: How many such hosts the cluster has.
        xgmi_bandwidth: Between two GPUs that are linked directly. None is an MI200's or, in a mesh
            of over five GPUs, an MI300's.
        pcie_bandwidth: From a GPU to its socket. None is that of the same generation.
        socket_bandwidth: From a socket to the others. None is that of a PCIe link.
        nic_bandwidth: That of each NIC. None is the fastest common one that a PCIe link can feed.
        nics: How many a node has. None is one for each GPU, if there are several nodes.
        oversubscription: A leaf switch's bandwidth down over its bandwidth up: 4 means 4:1. None is
            1.
        device_type: The GPUs' memory and speed. The default has no FLOP/s, so pass one if kernels
            are to be timed.

    Returns:
        An ideal topology, with a rail for each NIC.

    Raises:
        FormatError: If a table is missing or damaged.
        TopologyError: If a count or a bandwidth is out of range.
    """
    tables = _read_tables(str(path))
    nodes = device_count(nodes, "nodes")
    notes = ReaderNotes(path)
    direct = _direct_links(str(path), tables)
    is_mi300 = direct.sum(axis=1).max() > 4
    link, slot = (_XGMI_OF_MI300, _PCIE_OF_MI300) if is_mi300 else (_XGMI_OF_MI200, _PCIE_OF_MI200)
    if direct.any():
        link = notes.bandwidth(xgmi_bandwidth, "xgmi_bandwidth", link, "between linked GPUs")
    slot = notes.bandwidth(pcie_bandwidth, "pcie_bandwidth", slot, "for a PCIe link")

    def level(a: int | str, b: int | str) -> str | None:
        i, j = int(a), int(b)
        if i in tables.numa and j in tables.numa:
            return "NODE" if tables.numa[i] == tables.numa[j] else "SYS"
        if tables.cells["link type"][i][j] == "XGMI" or "hops" not in tables.cells:
            return None
        return "SYS" if int(tables.cells["hops"][i][j]) >= _HOPS_ACROSS_SOCKETS else "NODE"

    sockets = sockets_of(range(len(direct)), level, slot)
    between = slot
    if len(sockets) > 1:
        between = notes.bandwidth(socket_bandwidth, "socket_bandwidth", slot, "out of a socket")
    if nics is None and nodes > 1:
        notes.assume("one NIC for each GPU", "nics")
        nics = len(direct)
    used = nics_in_use(str(path), (), nics, nodes)
    speed = (
        notes.bandwidth(nic_bandwidth, "nic_bandwidth", nic_for(slot), "for a NIC") if used else 0
    )
    server = Server(
        direct, (), link, sockets, between, dict.fromkeys(used, speed), slot if used else None
    )
    ratio = notes.oversubscription(oversubscription, nodes)
    return notes.on(wire_servers(server, nodes, ratio, device_type, Path(path).stem))
