"""A topology from Slurm's topology.conf: a tree of switches, or blocks."""

import graphlib
import itertools
import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

from meshsim.errors import FormatError, TopologyError, counted, unknown
from meshsim.formats.notes import ReaderNotes
from meshsim.formats.terminal import read_lines
from meshsim.topology import Topology, machines
from meshsim.topology.hosts import expand_hosts
from meshsim.topology.network import MAX_DEVICES
from meshsim.topology.switched_hosts import Switch, wire_switched_hosts
from meshsim.topology.tiers import checked_tier
from meshsim.units import Quantity

# By its first key, those that a line may have. Level and the last two of a block are what
# `scontrol show topology` adds.
_KEYS = {
    "switchname": ("SwitchName", "Nodes", "Switches", "LinkSpeed", "Level"),
    "blockname": ("BlockName", "Nodes", "BlockIndex", "BlockSize"),
    "blocksizes": ("BlockSizes",),
}
_ENTRY = re.compile(r'\s*(\w+)\s*=\s*("[^"]*"|(?!\w+\s*=)[^\s"=]*(?=\s|$)|)')
_LONGEST_LINE = 2**20
_TOP = "(top)"


def _statements(path: str | os.PathLike[str]) -> Iterator[tuple[str, dict[str, str]]]:
    """Where each is, and its values by lower-case key."""
    text = where = ""
    for number, line in [*read_lines(path, _LONGEST_LINE + 1), (0, "")]:
        where = where if text else f"{path}, line {number}"
        text += line.partition("#")[0].strip()
        if len(line) > _LONGEST_LINE:
            raise FormatError(f"{where} is past the limit of {_LONGEST_LINE:,} characters.")
        if text.endswith("\\"):
            text = text[:-1]
        elif text:
            yield where, _entries(where, text)
            text = ""


def _entries(where: str, text: str) -> dict[str, str]:
    entries = {}
    at = 0
    while at < len(text):
        if not (found := _ENTRY.match(text, at)):
            raise FormatError(f"{where}: expected Key=value, not {text[at:].strip()[:40]!r}.")
        if found[1].lower() in entries:
            raise FormatError(f"{where}: {found[1]} appears twice.")
        entries[found[1].lower()] = found[2].strip('"')
        at = found.end()
    first = next(iter(entries))
    if first not in _KEYS:
        raise FormatError(
            f"{where}: a line starts with SwitchName, BlockName or BlockSizes, not {text[:40]!r}. "
            "Only trees and blocks are read."
        )
    for key in entries:
        if key not in map(str.lower, _KEYS[first]):
            raise FormatError(f"{where}: {unknown('key', key, _KEYS[first])}")
    return entries


def _read_switches(path: str | os.PathLike[str], notes: ReaderNotes) -> dict[str, Switch]:
    switches: dict[str, Switch] = {}
    kinds = set()
    sizes = []
    room = MAX_DEVICES
    for where, entries in _statements(path):
        kind, name = next(iter(entries.items()))
        kinds.add(kind == "switchname")
        if len(kinds) > 1:
            raise FormatError(f"{where}: a file has switches or blocks, and this has both.")
        if kind == "blocksizes":
            if not re.fullmatch(r"[1-9]\d{0,8}(,[1-9]\d{0,8})*", name):
                raise FormatError(f"{where}: BlockSizes is numbers of nodes, such as 18,36.")
            sizes = [int(size) for size in name.split(",")]
            continue
        if not name or name in switches:
            raise FormatError(f"{where}: each needs a name of its own, and this is {name!r}.")
        if entries.get("switches") and "level" in entries:
            entries.pop("nodes", None)  # scontrol lists all that are below
        if kind == "switchname" and bool(entries.get("nodes")) == bool(entries.get("switches")):
            raise FormatError(f"{where}: {name} must have either Nodes= or Switches=.")
        try:
            below = [expand_hosts(entries.get(key, ""), room) for key in ("nodes", "switches")]
        except FormatError as error:
            raise FormatError(f"{where}: {error}") from None
        if not any(below):
            notes.add(f"The block {name} lists no nodes.")
        room -= sum(map(len, below))
        switches[name] = Switch(*(list(dict.fromkeys(names)) for names in below))
    if not any(switch.hosts for switch in switches.values()):
        raise FormatError(f"{path} lists no nodes, so it is no topology.conf.")
    return switches if True in kinds else _over_blocks(str(path), switches, sizes)


def _over_blocks(path: str, blocks: dict[str, Switch], sizes: list[int]) -> dict[str, Switch]:
    """A switch for each block, and one for each run of neighbours that makes a larger size."""
    block_of: dict[str, str] = {}
    for name, host in ((name, host) for name, block in blocks.items() for host in block.hosts):
        if block_of.setdefault(host, name) != name:
            raise FormatError(f"{path}: {host} is in the blocks {block_of[host]} and {name}.")
    switches = {name: block for name, block in blocks.items() if block.hosts}
    row = list(blocks)  # an empty block keeps its place
    for smaller, size in itertools.pairwise(sizes):
        ratio, left = divmod(size, smaller)
        if left or ratio.bit_count() != 1:
            raise FormatError(
                f"{path}: each of BlockSizes is a power of two times the one before, but "
                f"{size} / {smaller} = {size / smaller:g}."
            )
        if ratio > 1:
            runs = [row[first : first + ratio] for first in range(0, len(row), ratio)]
            row = [f"({size} nodes){number}" for number in range(len(runs))]
            for name, run in zip(row, runs, strict=True):
                if below := [each for each in run if each in switches]:
                    switches[name] = Switch(switches=below)
    return switches


def _heights(path: str | os.PathLike[str], switches: dict[str, Switch]) -> dict[str, int]:
    for name, child in ((name, c) for name, each in switches.items() for c in each.switches):
        if child not in switches:
            raise FormatError(
                f"{path}: {name} lists the {unknown('switch', child, list(switches)[:2000])}"
            )
    heights: dict[str, int] = {}
    below = {name: switch.switches for name, switch in switches.items()}
    try:
        for name in graphlib.TopologicalSorter(below).static_order():
            heights[name] = max((heights[child] + 1 for child in below[name]), default=0)
    except graphlib.CycleError as error:
        raise FormatError(
            f"{path}: a switch is below itself: {', '.join(error.args[1])}."
        ) from None
    return heights


def _unjoined_roots(switches: dict[str, Switch]) -> list[str]:
    """The switches with none above them, if no one network holds them together."""
    import networkx as nx

    # Two leaves that share a host are not joined by that, since a host forwards nothing.
    graph: nx.DiGraph[str] = nx.DiGraph()
    graph.add_nodes_from(switches)
    graph.add_edges_from((name, child) for name in switches for child in switches[name].switches)
    hosts = {host for switch in switches.values() for host in switch.hosts}
    for part in nx.weakly_connected_components(graph):
        if len({host for name in part for host in switches[name].hosts}) == len(hosts):
            return []
    return [name for name in switches if not graph.in_degree(name)]


def _by_height(given: float | Sequence[float] | None, levels: int) -> list[float]:
    listed = list(given) if isinstance(given, list | tuple) else [1 if given is None else given]
    if len(listed) > max(1, levels):
        raise TopologyError(
            f"oversubscription has {len(listed)} entries, but the file has "
            f"{counted(levels, 'level')} of switches with others above."
        )
    return [checked_tier(1, ratio).oversubscription for ratio in listed] + [1.0] * levels


def read_slurm_topology(
    path: str | os.PathLike[str],
    machine: str | os.PathLike[str],
    *,
    oversubscription: float | Sequence[float] | None = None,
    devices_per_node: int | None = None,
    nics_per_node: int | None = None,
    nic_bandwidth: Quantity | None = None,
    fabric: str | None = None,
) -> Topology:
    """Read a cluster's switches or blocks from Slurm.

    The file has no bandwidths, so what is assumed is named in a warning and in the result's
    `notes`.

    Args:
        path: A topology.conf, or the output of `scontrol show topology`.
        machine: What each node is: a name that `hardware` knows, or a machine's YAML file.
        oversubscription: A switch's bandwidth down over its bandwidth up. One number is that of the
            leaves, and a list has one for each level, leaves first. The rest are 1.
        devices_per_node: How many of a node's devices to use. None is all.
        nics_per_node: How many NICs a node has. None is the machine's own number.
        nic_bandwidth: That of each NIC, in bytes a second or as text such as "400Gb/s". None is the
            machine's own.
        fabric: The kind of network between nodes, as for `hardware`. None is the machine's own.

    Returns:
        A topology with the machine's calibration. Its `hosts` has the nodes' names in the file's
        order, and its `ranks_on` places a job on a node list.

    Raises:
        FormatError: If the file is damaged, or lists no nodes.
        TopologyError: If the machine is unknown, or an argument does not fit it or the file.
    """
    design = machines.machine(machine)
    notes = ReaderNotes(path)
    switches = _read_switches(path, notes)
    node, network = design.node_and_fabric(devices_per_node, nics_per_node, nic_bandwidth)
    heights = _heights(path, switches)
    if roots := _unjoined_roots(switches):
        notes.add(
            f"Assumed: one more switch, {_TOP}, joins the {len(roots):,} with none above them."
        )
        switches[_TOP] = Switch(switches=roots)
        heights[_TOP] = max(heights.values()) + 1
    levels = max(heights.values())
    if levels and oversubscription is None:
        notes.assume("each switch has as much bandwidth up as down", "oversubscription")
    if node.nodes_per_switch > 1:
        sharing = f"up to {node.nodes_per_switch} nodes in a row of one block or leaf"
        notes.add(f"Assumed: {sharing} share an NVLink switch.")
    wired = wire_switched_hosts(
        switches, heights, node, network, _by_height(oversubscription, levels)
    )
    name = f"{Path(path).stem}({len(wired.host_names)}x{node.devices} {design.name})"
    return notes.on(machines.calibrated(design.topology(wired, name), machine, fabric))
