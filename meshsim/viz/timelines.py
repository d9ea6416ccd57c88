"""What each rank does when."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

import numpy as np
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.collections import LineCollection, PolyCollection
from matplotlib.lines import Line2D
from matplotlib.patches import Patch

from meshsim.topology.network import Floats
from meshsim.training.workload import PASS_NAMES
from meshsim.units import format_time
from meshsim.viz.canvas import (
    all_of,
    axes_for,
    corners_of,
    describe,
    fill,
    in_units,
    legend,
    nothing_to_draw,
    outline,
)
from meshsim.viz.colors import BLUES, CATEGORIES, FAINT, INK, MUTED, device_color, ink_on
from meshsim.viz.labels import FONT_SIZE, PLAIN, Box, label_boxes, set_ticks, short
from meshsim.viz.lanes import COMPUTE, WAITING, Label, Lane, Rows
from meshsim.viz.sampling import bare_ranks
from meshsim.workloads.traces import Trace, outcome_of

_MOST_ROWS = 16
_MOST_ROWS_OF_STREAMS = 4
_MOST_BARS = 300  # in one lane; past that, its time is cut into slices
_SLICES = 400
_ROW_HEIGHT = 0.8
_OTHER = "other communication"
_OF_COMPUTE = dict(zip((COMPUTE, *PASS_NAMES), BLUES, strict=True))
_OF_COMMUNICATION = [color for color in CATEGORIES if color not in BLUES]


class _Strip(NamedTuple):
    """A lane, and where it lies down the page."""

    lane: Lane
    top: float
    height: float

    def box(self, label: Label) -> Box:
        return Box(label.start, self.top, label.end - label.start, self.height)


class _Page:
    """Rows one under another, each one unit high."""

    def __init__(self) -> None:
        self.height = 0
        self.strips: list[_Strip] = []
        self.ticks: dict[float, str] = {}
        self.headings: dict[int, str] = {}
        self.lone_ranks: dict[int, int] = {}

    def add_heading(self, text: str) -> None:
        self.headings[self.height] = text
        self.height += 1

    def add_row(self, ranks: list[int], lanes: Sequence[Lane], stream: str = "") -> None:
        top = self.height - _ROW_HEIGHT / 2
        each = _ROW_HEIGHT / len(lanes)
        self.strips += [_Strip(lane, top + i * each, each) for i, lane in enumerate(lanes)]
        name = short(bare_ranks(ranks))
        self.ticks[self.height] = f"{name}: {short(stream, 24)}" if stream else name
        if len(ranks) == 1:
            self.lone_ranks[self.height] = ranks[0]
        self.height += 1


def timeline(
    trace: Trace | Iterable[Trace] | Mapping[str, Trace],
    *,
    streams: bool = False,
    critical_path: bool = False,
    ax: Axes | None = None,
) -> Axes:
    """Draw what each rank does over time.

    A training step's forward and backward passes have their own shades, and their microbatches'
    numbers, so a pipeline's schedule can be read off.

    Args:
        trace: A trace, or several to draw on one axis of time, such as a measured and a predicted.
            A mapping gives them names.
        streams: Whether each stream of a rank gets a row of its own.
        critical_path: Whether to underline what sets the trace's time.
        ax: The axes to draw on. By default, those of a new figure.

    Returns:
        The axes. Along x are seconds.

    Example:
        >>> import meshsim as ms
        >>> with ms.trace() as t:
        ...     _ = ms.spmd(lambda comm: comm.compute(1.0 + comm.rank), 2)
        >>> timeline(t).get_title()
        'Timeline: predicted 2 s'
    """
    traces = all_of(trace.values() if isinstance(trace, Mapping) else trace, Trace, "timeline")
    if not (time := max((each.time for each in traces), default=0)):
        return nothing_to_draw(ax, "Nothing that takes time was traced.")
    names = list(trace) if isinstance(trace, Mapping) else [""] * len(traces)
    page, notes = _laid_out(traces, names, streams, critical_path)
    colors = _colors(page.strips)
    entries = len(set(colors.values())) + critical_path
    has_two_lanes = len(page.strips) > len(page.ticks)
    inches = max(1.1 + 0.2 * entries, 1.4 + (0.36 if has_two_lanes else 0.26) * page.height)
    ax = axes_for(ax, 9.5, inches)

    key = _draw_activities(ax, page.strips, colors, time)
    _draw_labels(ax, page.strips, colors)
    if critical_path:
        key["the critical path"] = _underline(ax, page.strips)
    if any(_is_crowded(strip.lane, time) for strip in page.strips):
        notes.append("Where bars are crowded, height is the share of the time.")
    if any(strip.lane.passes for strip in page.strips):
        notes.append("Numbers are microbatches.")
    _draw_margin(ax, page, time)
    legend(ax, key)

    times = " or ".join(sorted({_origin(each) for each in traces}))
    title = f"Timeline: {times} {format_time(time)}" if len(traces) == 1 else "Timelines"
    x = f"{times} time ({in_units(ax.xaxis, time, format_time)})"
    describe(ax, title, " ".join(notes), x, "ranks and streams" if streams else "ranks")
    return ax


def _origin(trace: Trace) -> str:
    return "measured" if trace.is_measured else "predicted"


def _laid_out(
    traces: list[Trace], names: list[str], streams: bool, critical_path: bool
) -> tuple[_Page, list[str]]:
    page = _Page()
    notes = []
    most = _MOST_ROWS_OF_STREAMS if streams else max(4, _MOST_ROWS // len(traces))
    for trace, name in zip(traces, names, strict=True):
        if name or len(traces) > 1:
            where = short(outcome_of(trace).run.priced.hardware.topology.name, 60)
            heading = f"{_origin(trace)} {format_time(trace.time)} on {where}"
            page.add_heading(f"{short(name)}: {heading}" if name else heading)
        rows = Rows(trace, most, streams, critical_path)
        notes += rows.notes
        for ranks, lanes in rows.rows:
            if streams:
                for lane in lanes:
                    page.add_row(ranks.tolist(), [lane], lane.stream)
            else:
                page.add_row(ranks.tolist(), lanes)
    return page, list(dict.fromkeys(notes))


def _colors(strips: Sequence[_Strip]) -> dict[str, str]:
    """By activity, in the order of the key. The longest communication has colours of its own."""
    seconds: dict[str, float] = defaultdict(float)
    for strip in strips:
        for activity, times in strip.lane.times.items():
            seconds[activity] += np.diff(times).sum()
    transfers = [name for name in seconds if name not in (*_OF_COMPUTE, WAITING)]
    transfers.sort(key=seconds.__getitem__, reverse=True)
    colors = _OF_COMPUTE | dict.fromkeys(transfers, MUTED) | {WAITING: FAINT}
    colors |= zip(transfers, _OF_COMMUNICATION, strict=False)
    return {activity: color for activity, color in colors.items() if activity in seconds}


def _is_crowded(lane: Lane, time: float) -> bool:
    return sum(map(len, lane.times.values())) > _MOST_BARS or lane.has_overlaps(time)


def _draw_activities(
    ax: Axes, strips: Sequence[_Strip], colors: Mapping[str, str], time: float
) -> dict[str, Artist]:
    """Returns the entries of the key."""
    shapes: dict[str, list[Floats]] = {activity: [] for activity in colors}
    for strip in strips:
        activities = [each for each in colors if each in strip.lane.times]
        if _is_crowded(strip.lane, time):
            for activity, shape in zip(activities, _stacked(strip, activities, time), strict=True):
                shapes[activity].append(shape)
            continue
        for activity in activities:
            start, end = strip.lane.times[activity].T
            boxes = np.broadcast_arrays(start, strip.top, end - start, strip.height)
            shapes[activity] += corners_of(np.column_stack(boxes))
    key: dict[str, Artist] = {}
    for activity, color in colors.items():
        drawn = PolyCollection(
            shapes[activity], facecolors=color, linewidths=0, gid=activity, snap=False
        )
        ax.add_collection(drawn, autolim=False)
        key[_OTHER if color == MUTED else activity] = Patch(color=color)
    return key


def _stacked(strip: _Strip, activities: Sequence[str], time: float) -> list[Floats]:
    """A polygon for each activity, as high as its share of each slice of time."""
    cuts = np.linspace(0, time, _SLICES + 1)
    shares = [np.zeros(_SLICES)]
    for activity in activities:
        times = strip.lane.times[activity]
        lengths = np.diff(times).ravel()
        totals = np.cumsum(lengths)
        so_far = np.interp(cuts, times.ravel(), np.column_stack([totals - lengths, totals]).ravel())
        shares.append(np.diff(so_far) / np.diff(cuts))
    levels = np.cumsum(shares, axis=0)
    levels /= np.maximum(1, levels[-1])  # where several streams share the lane
    x = np.repeat(cuts, 2)[1:-1]
    y = np.repeat(strip.top + strip.height * (1 - levels), 2, axis=1)
    return [
        np.column_stack([np.append(x, x[::-1]), np.append(y[i], y[i + 1, ::-1])])
        for i in range(len(activities))
    ]


def _draw_labels(ax: Axes, strips: Sequence[_Strip], colors: Mapping[str, str]) -> None:
    labels = [(s, label) for s in strips for label in (*s.lane.labels, *s.lane.passes)]
    boxes = [strip.box(label) for strip, label in labels]
    outline(ax, boxes, "labelled", 0.6, "white")
    label_boxes(
        ax,
        boxes,
        [label.wordings for _, label in labels],
        [ink_on(colors[label.activity]) for _, label in labels],
        alike=False,
        fontsize=8,
    )


def _underline(ax: Axes, strips: Sequence[_Strip]) -> Artist:
    lines = []
    for strip in strips:
        y = strip.top + 1.08 * strip.height
        lines += [[(start, y), (end, y)] for start, end in strip.lane.critical.tolist()]
    drawn = LineCollection(lines, colors=INK, linewidths=2.2, zorder=4, gid="critical path")
    ax.add_collection(drawn, autolim=False)
    return Line2D([], [], color=INK, linewidth=2.2)


def _draw_margin(ax: Axes, page: _Page, time: float) -> None:
    """The rows' names, and a device's colour beside a row that is its own."""
    width = 0.012 * time
    swatches = [Box(-1.5 * width, y - _ROW_HEIGHT / 2, width, _ROW_HEIGHT) for y in page.lone_ranks]
    fill(ax, swatches, list(map(device_color, page.lone_ranks.values())), "ranks")
    for y, heading in page.headings.items():
        ax.text(0, y + 0.35, heading, va="bottom", fontsize=FONT_SIZE, color=INK, **PLAIN)
    ax.set(xlim=(-2 * width if swatches else 0, time), ylim=(page.height - 0.4, -0.6))
    ax.spines["left"].set_visible(False)
    ax.tick_params(axis="y", length=0)
    set_ticks(ax.yaxis, page.ticks)
