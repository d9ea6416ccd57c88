"""Where a network's nodes go on the page.

A *symbol* is a dot for a device or a box for a switch. In a large network, many nodes share one.
"""

import math
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from meshsim.topology.network import Floats, Ints, Network
from meshsim.viz.labels import Box
from meshsim.viz.sampling import run_length

DOT_WIDTH = 0.8
BOX_WIDTH = 1.5

_MOST_AROUND = 32
_MOST_BY_SPRINGS = 40
_MOST_ALONG = 16  # one side of a torus
_MOST_SLICES = 8


@dataclass
class NetworkLayout:
    """A picture of a network, before its links are drawn. A device takes about one unit."""

    symbol_of: Ints  # by node
    centres: Floats  # by symbol: x and y
    widths: Floats  # by symbol; a switch above many devices is drawn wide
    inches: float = 0.42  # for one unit
    frames: list[tuple[Box, str]] = field(default_factory=list)  # captioned boxes, such as hosts
    notes: list[str] = field(default_factory=list)

    def paths(self, first: int, second: int) -> list[Any]:
        """The lines that stand for a link between two symbols."""
        return [self.centres[[first, second]]]

    def device_labels(self, first: Ints, counts: Ints) -> list[list[str]]:
        """Wordings for each symbol of devices, given its lowest rank and how many it has."""
        return [[str(rank)] for rank in first.tolist()]


def renumbered(keys: Any) -> Ints:
    """Number the distinct keys from 0, in order."""
    return np.unique(keys, return_inverse=True)[1].astype(np.int64)


def _note_on_merging(devices: int) -> str:
    return f"A dot is {devices:,} devices, named by the first, and its rim is the links among them."


def around_a_circle(network: Network) -> NetworkLayout:
    """Devices on a circle, and switches on a smaller one. Neighbours merge if they are many."""
    devices = network.devices
    switches = len(network.names) - devices
    devices_in_a_dot = run_length(devices, _MOST_AROUND)
    outer = np.arange(devices) // devices_in_a_dot
    inner = np.arange(switches) // run_length(switches, _MOST_AROUND // 2)
    counts = [int(outer[-1]) + 1, int(inner.max(initial=-1)) + 1]
    radius = max(min(3.0, 0.4 * devices), 1.25 * counts[0] / math.tau, 3.2 * counts[1] / math.tau)
    turns = np.concatenate([(np.arange(n) + 0.5) / n - 0.5 / counts[0] for n in counts if n])
    radii = np.repeat([radius + 1.2 * bool(switches), radius], counts) * (len(turns) > 1)
    angles = math.tau * turns
    centres = radii[:, None] * np.column_stack([np.sin(angles), -np.cos(angles)])
    widths = np.repeat([DOT_WIDTH, BOX_WIDTH], counts)
    layout = NetworkLayout(np.append(outer, counts[0] + inner), centres, widths)
    if devices_in_a_dot > 1:
        layout.notes.append(_note_on_merging(devices_in_a_dot))
    return layout


def by_springs(network: Network) -> NetworkLayout | None:
    """For a small, sparse graph of no known shape: linked nodes near each other."""
    import networkx as nx

    nodes = len(network.names)
    if not 3 < nodes <= _MOST_BY_SPRINGS:
        return None
    graph = nx.empty_graph(nodes)
    graph.add_edges_from(zip(network.tail.tolist(), network.head.tolist(), strict=True))
    if nx.density(graph) > 0.45 or not nx.is_connected(graph):
        return None
    centres = np.array(list(nx.kamada_kawai_layout(graph).values()))
    apart = np.linalg.norm(centres - centres[:, None], axis=-1)[np.triu_indices(nodes, 1)].min()
    if apart < 0.15:  # some nodes would hide others
        return None
    widths = np.where(np.arange(nodes) < network.devices, DOT_WIDTH, BOX_WIDTH)
    return NetworkLayout(np.arange(nodes), centres * 1.7 / apart, widths)


@dataclass
class _TorusLayout(NetworkLayout):
    """A torus as flat grids. A link that wraps, or leaves its grid, is a stub at each end."""

    shape: tuple[int, int, int] = (1, 1, 1)

    def paths(self, first: int, second: int) -> list[Any]:
        ends = self.centres[[first, second]]
        change = np.diff(np.unravel_index([first, second], self.shape)).ravel()
        if not change[0] and np.abs(change).sum() == 1:
            return [ends]
        if not change[0]:
            stub = -0.95 * np.sign(change[:0:-1])
        else:
            stub = np.array([0.5, -0.5]) * (-1 if change[0] == self.shape[0] - 1 > 1 else 1)
        return [[ends[0], ends[0] + stub], [ends[1], ends[1] - stub]]


def as_a_torus(network: Network) -> NetworkLayout:
    """The last two dimensions run down and across, and the others number the slices."""
    extents = [extent for extent, _ in network.torus if extent > 1]
    *others, down, across = [1, 1, *extents]
    if set(extents) == {2} and len(extents) in (3, 4):
        return _as_a_cube(len(extents))
    whole = math.prod(others), down, across
    most = _MOST_ALONG if whole[0] == 1 else _MOST_ALONG // 2
    runs = [run_length(*each) for each in zip(whole, (_MOST_SLICES, most, most), strict=True)]
    slices, rows, columns = (-(-extent // run) for extent, run in zip(whole, runs, strict=True))
    places = np.unravel_index(np.arange(network.devices), whole)
    shape = slices, rows, columns
    symbol_of = np.ravel_multi_index([p // run for p, run in zip(places, runs, strict=True)], shape)

    pitch = 1.5
    side_by_side = slices if slices * columns <= 16 else min(slices, 4)
    z, y, x = np.unravel_index(np.arange(math.prod(shape)), shape)
    width, height = pitch * columns + 0.9, pitch * rows + 0.9
    corners = np.column_stack(
        [z % side_by_side * (width + 0.4), z // side_by_side * (height + 1.4)]
    )
    centres = corners + pitch * np.column_stack([x, y]) + 1.2
    layout = _TorusLayout(symbol_of, centres, np.full(len(z), DOT_WIDTH), shape=shape)
    if any(wraps for _, wraps in network.torus[-2:]):
        layout.notes.append("Stubs at an edge wrap around.")
    if slices > 1:
        layout.notes.append("Slanted stubs join a slice to others.")
        for i, (left, top) in enumerate(corners[:: rows * columns].tolist()):
            last = min((i + 1) * runs[0], whole[0]) - 1
            caption = f"slice {last}" if last == i * runs[0] else f"slices {i * runs[0]}-{last}"
            layout.frames.append((Box(left, top, width, height), caption))
    if max(runs) > 1:
        layout.notes.append(_note_on_merging(math.prod(runs)))
    return layout


def _as_a_cube(dimensions: int) -> NetworkLayout:
    ranks = np.arange(2**dimensions)
    bits = ranks[:, None] >> np.arange(dimensions) & 1
    directions = np.array([[4.0, 0], [0, 4.0], [1.5, -1.3], [7.0, 0.9]])[:dimensions]
    return NetworkLayout(ranks, bits @ directions, np.full(len(ranks), DOT_WIDTH))
