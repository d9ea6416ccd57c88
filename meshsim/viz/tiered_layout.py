"""A switched network in rows: devices at the bottom, then NICs, leaves and spines."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from meshsim.topology.network import Flags, Floats, Ints, Network, place_among_equals
from meshsim.viz.labels import Box
from meshsim.viz.network_layouts import BOX_WIDTH, DOT_WIDTH, NetworkLayout, renumbered
from meshsim.viz.sampling import TIMES, bare_ranks, run_length

_MOST_ACROSS = 32  # devices, of all units together
_MOST_IN_A_ROW = 16  # switches
_MOST_TIERS = 6
_RISE = 1.7  # from one row to the next


@dataclass
class _TieredLayout(NetworkLayout):
    def paths(self, first: int, second: int) -> list[Any]:
        """A link meets a wide switch where it is nearest. Within a row, it is an arc."""
        ends = self.centres[[first, second]]
        if ends[0, 1] == ends[1, 1]:
            turn = np.linspace(0, np.pi, 17)
            span = ends[1, 0] - ends[0, 0]
            depth = min(1.5, 0.45 + 0.15 * abs(span)) * (1 if ends[0, 1] == 0 else -1)
            return [
                ends[0] + np.column_stack([span * (1 - np.cos(turn)) / 2, depth * np.sin(turn)])
            ]
        wider = int(self.widths[second] > self.widths[first])
        reach = self.widths[(first, second)[wider]] / 2 - 0.4
        if reach > 0.5:
            ends[wider, 0] += np.clip(ends[1 - wider, 0] - ends[wider, 0], -reach, reach)
        return [ends]

    def device_labels(self, first: Ints, counts: Ints) -> list[list[str]]:
        pairs = zip(first.tolist(), counts.tolist(), strict=True)
        return [[str(rank), ""] if n == 1 else [f"{TIMES}{n}", "⋯"] for rank, n in pairs]


def in_tiers(network: Network, focus: int) -> NetworkLayout | None:
    """None if it is no hierarchy. The device `focus` and its neighbours keep their own symbols."""
    devices = network.devices
    tier = _tiers(network)
    is_hosted = network.host[:devices].min() >= 0
    is_level = (tier[network.tail] == tier[network.head]) & (network.host[network.tail] < 0)
    if not 0 < tier.max() <= _MOST_TIERS or tier.min() < 0 or (is_level.any() and not is_hosted):
        return None
    unit = _units(network) if is_hosted else renumbered(_lowest_above(network, tier < 1, tier == 1))
    unit = np.pad(unit, (0, len(tier) - len(unit)), constant_values=-1)
    group_of_unit = _groups(network, tier, unit, int(unit[focus]), is_hosted)
    group = np.where(unit >= 0, group_of_unit[unit], -1)

    # A switch that only devices reach, such as NVLink's, goes under them if others are above.
    is_switch = tier > 0
    has_uplink = np.zeros(len(tier), bool)
    has_uplink[network.tail[is_switch[network.head]]] = True
    row = np.where(is_switch & ~has_uplink & has_uplink[is_switch].any(), -1, tier)

    layout = _TieredLayout(np.full(len(tier), -1), np.empty((0, 2)), np.empty(0))
    _place_devices(layout, unit[:devices], group[:devices], focus)
    for switches in is_switch & (group >= 0), is_switch & (group < 0):  # in hosts, and then not
        for each in np.unique(row[switches]).tolist():
            _place_switches(layout, network, switches & (row == each), each, unit, group)
    if is_hosted:
        _frame_hosts(layout, network, unit, group)
    if len(layout.centres) < len(tier):
        layout.notes.append("Like parts are drawn as one, with their number.")
    return layout


def _tiers(network: Network) -> Ints:
    """By node, how many links it is from the nearest device; -1 if too many."""
    tier = np.where(np.arange(len(network.names)) < network.devices, 0, -1)
    for level in range(_MOST_TIERS):
        reached = network.head[tier[network.tail] == level]
        tier[reached[tier[reached] < 0]] = level + 1
    return tier


def _units(network: Network) -> Ints:
    """By node, its host, numbered among those that have devices; or else -1."""
    number = np.full(len(network.host_names) + 1, -1)
    hosts = np.unique(network.host[: network.devices])
    number[hosts] = np.arange(len(hosts))
    return number[network.host]


def _lowest_above(network: Network, below: Flags, above: Flags) -> Ints:
    """For each node of `below`, the first of `above` that it is linked to."""
    lowest = np.full(len(below), len(below))
    links = below[network.tail] & above[network.head]
    np.minimum.at(lowest, network.tail[links], network.head[links])
    return lowest[below]


def _groups(network: Network, tier: Ints, unit: Ints, focus: int, is_hosted: bool) -> Ints:
    """A unit is a host, or the devices of one leaf. If they are many, most are drawn as one.

    Apart from the focus, they go by where they meet it: at its leaf, at the switch above that, or
    further up. If all are under one leaf, a neighbour of the focus is drawn too.
    """
    units = np.arange(unit.max() + 1)
    if len(units) <= 4 or (len(units) <= 8 and network.devices <= _MOST_ACROSS):
        return units
    nowhere = len(unit)
    leaf = np.full(len(units), nowhere)
    parent = np.full(nowhere + 1, nowhere)
    if is_hosted:
        np.minimum.at(leaf, unit[unit >= 0], _lowest_above(network, unit >= 0, unit < 0))
        goes_up = tier[network.head] > tier[network.tail]
        np.minimum.at(parent, network.tail[goes_up], network.head[goes_up])
    distance = 2 + (leaf != leaf[focus]) * 1 + (parent[leaf] != parent[leaf[focus]])
    if (leaf == leaf[focus]).all():
        distance[np.flatnonzero(units != focus)[0]] = 1
    distance[focus] = 0
    first = np.full(distance.max() + 1, len(units))
    np.minimum.at(first, distance, units)
    return renumbered(first[distance])


def _add(layout: NetworkLayout, nodes: Any, symbol: Ints, x: Any, y: float, widths: Any) -> None:
    layout.symbol_of[nodes] = len(layout.centres) + symbol
    layout.centres = np.vstack([layout.centres, np.column_stack(np.broadcast_arrays(x, y))])
    layout.widths = np.append(layout.widths, np.broadcast_to(widths, len(x)))


def _most_in_a_group(group: Ints) -> int:
    return min(16, _MOST_ACROSS // (int(group.max()) + 1))


def _place_devices(layout: NetworkLayout, unit: Ints, group: Ints, focus: int) -> None:
    position = place_among_equals(unit)
    most = _most_in_a_group(group)
    if (last := position.max()) >= most:
        # The first few, the focus and the last stay apart, and the runs between them merge.
        is_apart = np.isin(np.arange(last + 1), [*range(most - 4), position[focus], last])
        position = np.cumsum(is_apart | np.roll(is_apart, 1))[position] - 1
    symbol = renumbered(group * (position.max() + 1) + position)
    group_of_symbol = np.zeros(symbol.max() + 1)
    group_of_symbol[symbol] = group
    _add(
        layout,
        slice(len(unit)),
        symbol,
        np.arange(symbol.max() + 1) + 0.7 * group_of_symbol,
        0,
        DOT_WIDTH,
    )


def _place_switches(
    layout: NetworkLayout, network: Network, nodes: Flags, row: int, unit: Ints, group: Ints
) -> None:
    """Each goes above the middle of what it is linked to, or evenly if that would crowd them."""
    # Each pair of one of these switches and a symbol below it.
    links = nodes[network.tail] & (layout.symbol_of[network.head] >= 0)
    placed = len(layout.centres)
    number = np.cumsum(nodes) - 1
    pairs = np.unique(number[network.tail[links]] * placed + layout.symbol_of[network.head[links]])
    switch, below = np.divmod(pairs, placed)

    symbol = np.arange(nodes.sum())
    is_hosted = group[nodes][0] >= 0
    if is_hosted:
        position = place_among_equals(unit[nodes])
        position //= run_length(position.max() + 1, _most_in_a_group(group))
        symbol = renumbered(group[nodes] * len(symbol) + position)
    elif len(symbol) > _MOST_IN_A_ROW // 2 or group.max() < unit.max():
        # Switches that are linked to the same symbols get the same sum.
        sums = np.bincount(switch, np.random.default_rng(0).random(placed)[below], len(symbol))
        _, first, kind = np.unique(sums, return_index=True, return_inverse=True)
        symbol = renumbered(first[kind])
        symbol //= run_length(symbol.max() + 1, _MOST_IN_A_ROW + 8)

    x = layout.centres[below, 0]
    low = np.full(symbol.max() + 1, x.max(initial=0))
    high = np.full(symbol.max() + 1, x.min(initial=0))
    np.minimum.at(low, symbol[switch], x)
    np.maximum.at(high, symbol[switch], x)
    group_of_symbol = np.zeros(len(low), np.int64)
    group_of_symbol[symbol] = group[nodes]
    middles, widths = np.empty((2, len(low)))
    for each in np.unique(group_of_symbol):
        own = group_of_symbol == each
        middles[own], widths[own] = _spans(low[own], high[own])
    if is_hosted and row > 2:  # so that the links from NICs pass it by
        widths = np.minimum(widths, BOX_WIDTH)

    rise = _RISE if is_hosted else 1.5 * _RISE
    y = layout.centres[:, 1].min() - rise if row > 0 else rise
    _add(layout, nodes, symbol, middles, y, widths)


def _spans(low: Floats, high: Floats) -> tuple[Floats, Floats]:
    """The middles and widths of boxes from `low` to `high` or, if those overlap, of even ones."""
    middles = (low + high) / 2
    order = np.argsort(middles, kind="stable")
    if (low[order][1:] > high[order][:-1]).all():
        return middles, high - low + 0.9
    edges = np.linspace(low.min() - 0.5, high.max() + 0.5, len(low) + 1)
    middles[order] = (edges[1:] + edges[:-1]) / 2
    return middles, np.minimum(1.75, 0.92 * np.diff(edges))


def _frame_hosts(layout: NetworkLayout, network: Network, unit: Ints, group: Ints) -> None:
    has_arcs = ((network.tail < network.devices) & (network.head < network.devices)).any()
    for each in range(group.max() + 1):
        x, y = layout.centres[np.unique(layout.symbol_of[group == each])].T
        names = [network.host_names[host] for host in np.unique(network.host[group == each])]
        caption = f"node {names[0]}" if len(names) == 1 else f"{len(names):,} nodes"
        numbers = [name for name in names if isinstance(name, int)]
        if 1 < len(names) == len(numbers):
            caption += f": {bare_ranks(numbers)}"
        bottom = max(y.max() + 0.6, 1.7 * has_arcs)
        box = Box(x.min() - 0.65, y.min() - 0.6, np.ptp(x) + 1.3, bottom - y.min() + 0.6)
        layout.frames.append((box, caption))
