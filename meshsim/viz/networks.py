"""A topology in its own shape, with its links coloured by kind or by load."""

import itertools
import re
from typing import Any, NamedTuple

import numpy as np
from matplotlib.axes import Axes
from matplotlib.cm import ScalarMappable
from matplotlib.collections import LineCollection, PatchCollection
from matplotlib.colors import Normalize
from matplotlib.lines import Line2D
from matplotlib.patches import Circle

from meshsim.cost.estimates import Estimate
from meshsim.cost.messages import bytes_by_link
from meshsim.errors import counted
from meshsim.topology import Topology
from meshsim.topology.network import Floats, Ints, Network
from meshsim.topology.parts import network_of
from meshsim.topology.reports import from_to
from meshsim.units import format_bandwidth, format_time
from meshsim.viz.bytes_sent import Priced, sent_in
from meshsim.viz.canvas import (
    as_diagram,
    axes_for,
    colorbar,
    describe,
    fill,
    in_units,
    legend,
    nothing_to_draw,
    require,
)
from meshsim.viz.colors import CATEGORIES, EMPTY, FAINT, HEAT, INK, MUTED, device_color, ink_on
from meshsim.viz.labels import WHITE_BACKING, Box, label_boxes, short
from meshsim.viz.network_layouts import NetworkLayout, around_a_circle, as_a_torus, by_springs
from meshsim.viz.sampling import TIMES
from meshsim.viz.tiered_layout import in_tiers

_DEVICE_HEIGHT = 0.84
_SWITCH_HEIGHT = 0.66
_CAPTION_HEIGHT = 0.8
_MARGIN = (0.7, 1.1)
_LARGEST = (10.5, 6.0)  # inches
_NARROWEST = 4.8
_USUAL_COLORS = dict(zip(("nvlink", "network", "pcie"), CATEGORIES, strict=False))
_MOST_LABELLED = 256


def topology(topology: Topology, *, ax: Axes | None = None) -> Axes:
    """Draw a topology's devices, switches and links, with a colour for each kind and bandwidth.

    In a large one, like parts are drawn as one. The rarest sort of link, such as a slowed one, is
    kept apart.

    Args:
        topology: A shape, a machine, or a graph of your own.
        ax: The axes to draw on. By default, those of a new figure.

    Returns:
        The axes.

    Example:
        >>> from meshsim import hardware
        >>> [text.get_text() for text in topology(hardware("dgx-h100")).get_legend().get_texts()]
        ['nvlink, 450 GB/s']
    """
    require(topology, Topology, "topology")
    network = network_of(topology)
    sort = _sorts_of_link(network)
    _, examples = np.unique(sort, return_index=True)
    colors = _colors_of([network.link(link).kind for link in examples])
    ax, layout = _draw_nodes(ax, network, int(examples[-1]) if len(examples) else None)
    links = _draw_links(ax, network, layout, sort)  # so a rare one is on top
    links.lines.set_color([colors[each] for each in sort[links.link]])

    key = {}
    for each, example in enumerate(examples[: len(CATEGORIES)]):
        rates = network.bandwidth[sort == each]
        rate = from_to((rates.min(), rates.max()), format_bandwidth)
        name = f"{short(network.link(example).kind)}, {rate}"
        key[name] = Line2D([], [], color=colors[each], linewidth=2)
    if key:
        legend(ax, key)
    notes = ["Dots are devices, by rank. Bandwidths are of one link, each way.", *layout.notes]
    describe(ax, f"{short(topology.name, 80)}: {counted(topology.size, 'device')}", " ".join(notes))
    return ax


def _sorts_of_link(network: Network) -> Ints:
    """By link, a number for its kind and, if there are few, its bandwidth. The commonest is 0."""
    speeds, speed = np.unique(network.bandwidth, return_inverse=True)
    code = network.kind * len(speeds) + speed
    if len(np.unique(code)) > len(CATEGORIES):
        code = network.kind
    _, sort, counts = np.unique(code, return_inverse=True, return_counts=True)
    return np.argsort(np.argsort(-counts, kind="stable"))[sort]


def _colors_of(kinds: list[str]) -> list[str]:
    """The first of each usual kind has the same colour in every plot. Others take what is left."""
    usual = {kind: color for kind, color in _USUAL_COLORS.items() if kind in kinds}
    spare = itertools.cycle([color for color in CATEGORIES if color not in usual.values()])
    return [usual.pop(kind) if kind in usual else next(spare) for kind in kinds]


def link_load(priced: Priced, *, ax: Axes | None = None) -> Axes:
    """Draw how long each link is busy, and ring the bottleneck.

    Args:
        priced: An estimate, a simulation or a trace.
        ax: The axes to draw on. By default, those of a new figure.

    Returns:
        The axes.

    Raises:
        TopologyError: If a trace ran on several topologies, or was measured and so has no routes.

    Example:
        >>> import meshsim as ms
        >>> slowed = ms.topology.ring(8).degrade(2, 3, 0.1)
        >>> link_load(ms.estimate("all_gather", "1GB", slowed, algorithm="ring")).get_title()
        'Link load: all_gather of 953.7 MiB by ring, on ring(8)'
    """
    title, topology, batches = sent_in(priced, "link_load")
    if topology is None:
        return nothing_to_draw(ax, "No communication was traced.")
    network = network_of(topology)
    busy = bytes_by_link(topology, batches) / network.bandwidth
    worst = _bottleneck(priced, network, busy)
    ax, layout = _draw_nodes(ax, network, worst)
    links = _draw_links(ax, network, layout, busy)
    most = busy.max(initial=0) or 1
    shares = (busy[links.link] / most).tolist()
    links.lines.set_color([HEAT(share) if share else FAINT for share in shares])
    links.lines.set_linewidth([links.width * (0.6 + 0.8 * share) for share in shares])
    notes = ["No link is used."]
    if worst is not None:
        bar = colorbar(ax, ScalarMappable(Normalize(0, most), HEAT), "")
        bar.set_label(f"time that a link is busy ({in_units(bar.ax.yaxis, most, format_time)})")
        _draw_ring(
            ax, layout, *sorted(layout.symbol_of[[network.tail[worst], network.head[worst]]])
        )
        notes = [
            _note_on_the_bottleneck(network, busy, worst),
            "A line shows its busiest link and direction. Grey is idle.",
        ]
    title = f"Link load: {title}, on {short(topology.name, 60)}"
    describe(ax, title, " ".join(notes + layout.notes))
    return ax


def _note_on_the_bottleneck(network: Network, busy: Floats, worst: int) -> str:
    link = network.link(worst)
    link = link._replace(src=short(link.src), dst=short(link.dst), kind=short(link.kind))
    note = f"Ringed is the bottleneck: {link}, busy for {format_time(busy[worst])} at full speed"
    if equals := int(np.isclose(busy, busy[worst], rtol=1e-6, atol=0).sum()) - 1:
        note += ", as is one more" if equals == 1 else f", as are {equals:,} more"
    return f"{note}."


def _bottleneck(priced: Priced, network: Network, busy: Floats) -> int | None:
    """The link that an estimate names, or else the busiest."""
    if isinstance(priced, Estimate) and (named := priced.bottleneck):
        is_named = network.tail == network.index[named.src]
        busy = busy * (is_named & (network.head == network.index[named.dst]))
    return int(np.argmax(busy >= busy.max() * (1 - 1e-9))) if busy.any() else None


def _layout_of(network: Network, link: int | None) -> NetworkLayout:
    if sum(extent > 1 for extent, _ in network.torus) > 1:
        return as_a_torus(network)
    if network.torus:
        return around_a_circle(network) if any(w for _, w in network.torus) else as_a_torus(network)
    return (
        in_tiers(network, _device_near(network, link))
        or by_springs(network)
        or around_a_circle(network)
    )


def _device_near(network: Network, link: int | None) -> int:
    reached = np.zeros(len(network.names), bool)
    reached[0 if link is None else [network.tail[link], network.head[link]]] = True
    for _ in network.names:
        if reached[: network.devices].any():
            break
        reached[network.head[reached[network.tail]]] = True
    return int(reached[: network.devices].argmax())


def _draw_nodes(ax: Axes | None, network: Network, focus: int | None) -> tuple[Axes, NetworkLayout]:
    layout = _layout_of(network, focus)
    x, y = layout.centres.T
    low = np.array([(x - layout.widths / 2).min(), y.min()]) - _MARGIN
    high = np.array([(x + layout.widths / 2).max(), y.max()]) + _MARGIN
    for box, _ in layout.frames:
        low = np.minimum(low, (box.x, box.y))
        high = np.maximum(high, (box.x + box.width, box.y + box.height + _CAPTION_HEIGHT))
    layout.inches = min(layout.inches, *(_LARGEST / (high - low)))
    spare = max(0, _NARROWEST / layout.inches - (high - low)[0]) / 2  # room for the title
    low[0], high[0] = low[0] - spare, high[0] + spare
    width, height = (high - low) * layout.inches
    ax = axes_for(ax, width + 1.7, height + 1.45)
    as_diagram(ax, Box(*low, *(high - low)))
    ax.set_aspect("equal")

    frames = [box for box, _ in layout.frames]
    fill(ax, frames, EMPTY, "frames", zorder=0)
    captions = [Box(box.x, box.y + box.height, box.width, _CAPTION_HEIGHT) for box in frames]
    wordings = [[short(text, 48), short(text.split(":")[0], 16)] for _, text in layout.frames]
    label_boxes(ax, captions, wordings, alike=False, bbox=WHITE_BACKING)
    _, first, counts = np.unique(layout.symbol_of, return_index=True, return_counts=True)
    is_device = first < network.devices
    _draw_devices(ax, layout, first[is_device], counts[is_device])
    boxes = [
        Box(x - width / 2, y - _SWITCH_HEIGHT / 2, width, _SWITCH_HEIGHT)
        for (x, y), width in zip(layout.centres[~is_device], layout.widths[~is_device], strict=True)
    ]
    fill(ax, boxes, "white", "switches", edgecolors=MUTED, linewidths=0.8, zorder=3)
    names = (network.names[node] for node in first[~is_device])
    label_boxes(
        ax, boxes, list(map(_switch_names, names, counts[~is_device])), alike=False, fontsize=8
    )
    return ax, layout


def _draw_devices(ax: Axes, layout: NetworkLayout, first: Ints, counts: Ints) -> None:
    centres = layout.centres[: len(first)]
    colors = [
        device_color(rank) if n == 1 else "white" for rank, n in zip(first, counts, strict=True)
    ]
    is_labelled = len(first) <= _MOST_LABELLED
    dots = [Circle(centre, _DEVICE_HEIGHT / (2 if is_labelled else 3.5)) for centre in centres]
    style: dict[str, Any] = {"edgecolors": MUTED, "linewidths": 0.6, "zorder": 3, "gid": "devices"}
    ax.add_collection(PatchCollection(dots, facecolors=colors, **style), autolim=False)
    if is_labelled:
        boxes = [Box(x - 0.48, y - 0.48, 0.96, 0.96) for x, y in centres]
        label_boxes(
            ax, boxes, layout.device_labels(first, counts), list(map(ink_on, colors)), alike=False
        )


def _switch_names(name: object, count: int) -> list[str]:
    """Wordings from long to short."""
    family = short(re.sub(r"[\d.]+$", "", str(name)), 12)
    if count == 1:
        return [short(name), family, ""]
    return [f"{count:,} {TIMES} {family}", f"{TIMES}{count}", ""]


class _Links(NamedTuple):
    """One line for each two linked symbols. It stands for the link that matters most."""

    lines: LineCollection
    link: Ints
    width: float


def _draw_links(ax: Axes, network: Network, layout: NetworkLayout, importance: Any) -> _Links:
    count = len(layout.centres)
    ends = layout.symbol_of[network.tail], layout.symbol_of[network.head]
    pair = np.minimum(*ends) * count + np.maximum(*ends)
    most = np.full(count**2, -np.inf)
    np.maximum.at(most, pair, importance.astype(float))
    best = np.flatnonzero(importance == most[pair])
    chosen = np.full(count**2, -1)
    chosen[pair[best]] = best
    paths = []
    links = []
    for link in sorted(chosen[chosen >= 0].tolist(), key=importance.__getitem__):
        parts = _paths(layout, *divmod(int(pair[link]), count))
        paths += parts
        links += [link] * len(parts)
    width = float(np.clip(5 * layout.inches, 1.7, 2.0)) * (1 if len(paths) < 6 * count else 0.5)
    lines = LineCollection(paths, linewidths=width, zorder=2, gid="links")
    ax.add_collection(lines, autolim=False)
    return _Links(lines, np.array(links, np.int64), width)


def _paths(layout: NetworkLayout, first: int, second: int) -> list[Any]:
    """Links within one symbol are a rim around it."""
    if first != second:
        return layout.paths(first, second)
    turn = np.linspace(0, 2 * np.pi, 21)
    return [
        layout.centres[first]
        + 0.55 * _DEVICE_HEIGHT * np.column_stack([np.cos(turn), np.sin(turn)])
    ]


def _draw_ring(ax: Axes, layout: NetworkLayout, first: int, second: int) -> None:
    path = np.array(_paths(layout, first, second)[0])
    middle = (
        path[[(len(path) - 1) // 2, len(path) // 2]].mean(axis=0)
        if first != second
        else layout.centres[first]
    )
    ring = Circle(
        middle, max(0.4, 0.11 / layout.inches), fill=False, color=INK, linewidth=1.8, zorder=6
    )
    ax.add_artist(ring).set_gid("bottleneck")
