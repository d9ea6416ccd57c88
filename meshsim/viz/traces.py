"""Traces: what each rank does when, and how much memory is in use."""

import re
from collections import Counter, defaultdict
from collections.abc import Sequence

import numpy as np
from matplotlib.axes import Axes
from matplotlib.patches import Patch

from meshsim.topology.network import Floats
from meshsim.units import format_size, format_time
from meshsim.viz.canvas import (
    axes_for,
    describe,
    fill,
    in_units,
    legend,
    nothing_to_draw,
    require,
)
from meshsim.viz.colors import CATEGORIES, FAINT, INK, MUTED, device_color, ink_on
from meshsim.viz.labels import Box, label_boxes, set_ticks, short
from meshsim.viz.summaries import bare_ranks, spread
from meshsim.workloads.timeline import Span, Timeline, timelines
from meshsim.workloads.traces import Trace, memory_limit_of, outcome_of

_MOST_ROWS = 16
_MOST_BARS = 300  # of one colour in one row
_WIDEST_UNLABELLED = 0.06  # of the whole time
_OTHER = "other communication"
_SIZE_IN_A_NAME = re.compile(r" \([^(]*\)$")


def timeline(trace: Trace, *, ax: Axes | None = None) -> Axes:
    """Draw what each rank does over time.

    >>> import meshsim as ms
    >>> with ms.trace() as t:
    ...     _ = ms.spmd(lambda comm: comm.compute(1.0 + comm.rank), 2)
    >>> timeline(t).get_title()
    'Timeline: predicted 2 s'
    """
    require(trace, Trace, "timeline")
    if not trace.time:
        return nothing_to_draw(ax, "Nothing that takes time was traced.")
    rows, notes = _rows(timelines(trace.spans))
    activity = _activities([span for row in rows for span in row.spans])
    kinds = [
        name for name in dict.fromkeys(activity.values()) if name not in ("compute", "waiting")
    ]
    colors = {"compute": CATEGORIES[0], **dict(zip(kinds, CATEGORIES[1:], strict=False))}
    colors |= {_OTHER: MUTED, "waiting": FAINT}
    by_row = [_intervals(row, activity) for row in rows]
    has_lanes = any(_overlap(list(row.values())) for row in by_row)

    ax = axes_for(ax, 9.5, max(1.2 + 0.2 * len(kinds), 1.5 + (0.26 + 0.1 * has_lanes) * len(rows)))
    boxes: dict[str, list[Floats]] = defaultdict(list)
    for y, row in enumerate(by_row):
        for name, intervals in row.items():
            start, end = _thinned(intervals, trace.time).T
            is_lower = has_lanes and name in kinds
            top, height = y - 0.4 + 0.4 * is_lower, 0.4 if has_lanes else 0.8
            boxes[name].append(
                np.column_stack(np.broadcast_arrays(start, top, end - start, height))
            )
    for name in (shown := [name for name in colors if name in boxes]):
        fill(ax, np.concatenate(boxes[name]), colors[name], name, snap=False)
    if not has_lanes:
        _label_spans(ax, rows, {key: colors[name] for key, name in activity.items()}, trace.time)
    margin = 0.012 * trace.time
    swatches = [(y, int(row.ranks[0])) for y, row in enumerate(rows) if len(row.ranks) == 1]
    marks = [Box(-1.5 * margin, y - 0.4, margin, 0.8) for y, _ in swatches]
    fill(ax, marks, [device_color(rank) for _, rank in swatches], "ranks")

    ax.set(xlim=(-2 * margin * bool(marks), trace.time), ylim=(len(rows) - 0.4, -0.6))
    ax.spines["left"].set_visible(False)
    ax.tick_params(axis="y", length=0)
    set_ticks(ax.yaxis, {y: short(bare_ranks(row.ranks.tolist())) for y, row in enumerate(rows)})
    legend(ax, {name: Patch(color=colors[name]) for name in shown})
    notes += ["Communication has the lower half of a row, since it overlaps."] * has_lanes
    times = "measured" if trace.is_measured else "predicted"
    x = f"{times} time ({in_units(ax.xaxis, trace.time, format_time)})"
    describe(ax, f"Timeline: {times} {format_time(trace.time)}", " ".join(notes), x, "ranks")
    return ax


def _rows(alike: list[Timeline]) -> tuple[list[Timeline], list[str]]:
    """A row for each rank if they are few, or else for ranks that do the same, or else a sample."""
    ranks = sum(len(each.ranks) for each in alike)
    if ranks <= _MOST_ROWS:
        rows = [Timeline(rank, each.spans) for each in alike for rank in each.ranks[:, None]]
        return sorted(rows, key=lambda row: row.ranks[0]), []
    if len(alike) <= _MOST_ROWS:
        return alike, ["Ranks that do the same at the same times share a row."]
    work = [sum(s.time for s in each.spans if s.kind == "compute") for each in alike]
    kept = sorted({*spread(len(alike), _MOST_ROWS - 1).tolist(), int(np.argmax(work))})
    shown = sum(len(alike[i].ranks) for i in kept)
    note = f"A sample of {shown:,} of the {ranks:,} ranks, with the one that computes longest."
    return [alike[i] for i in kept], [note]


def _activities(spans: Sequence[Span]) -> dict[tuple[str, str], str]:
    """By a span's kind and name, its entry in the key. The longest communication comes first."""
    seconds: dict[tuple[str, str], float] = defaultdict(float)
    for span in spans:
        seconds[span.kind, span.name] += span.time
    names = {
        (kind, name): short(_SIZE_IN_A_NAME.sub("", name), 40) if kind == "communication" else kind
        for kind, name in seconds
    }
    totals: Counter[str] = Counter()
    for key, name in names.items():
        totals.update({name: seconds[key]} if key[0] == "communication" else {})
    longest = [name for name, _ in totals.most_common(len(CATEGORIES) - 1)]
    place = {name: i for i, name in enumerate([*longest, "compute", "waiting"])}
    ordered = sorted(names.items(), key=lambda item: place.get(item[1], len(place)))
    return {key: name if name in place else _OTHER for key, name in ordered}


def _intervals(row: Timeline, activity: dict[tuple[str, str], str]) -> dict[str, Floats]:
    """By entry in the key, rows of (start, end)."""
    found = defaultdict(list)
    for span in row.spans:
        found[activity[span.kind, span.name]].append((span.start, span.end))
    return {name: np.array(intervals) for name, intervals in found.items()}


def _disjoint(intervals: Floats) -> Floats:
    """The same times, in order, with each interval cut to begin after those before it."""
    start, end = intervals[np.argsort(intervals[:, 0])].T
    reached = np.maximum.accumulate(end)
    return np.column_stack([np.maximum(start, np.append(0, reached[:-1])), reached])


def _overlap(activities: Sequence[Floats]) -> bool:
    apart = sum(np.diff(_disjoint(each)).sum() for each in activities)
    return bool(apart > np.diff(_disjoint(np.concatenate(activities))).sum() * (1 + 1e-6))


def _thinned(intervals: Floats, time: float) -> Floats:
    """Bars too thin to see become one for each slice of time, as long as they were together."""
    if len(intervals) <= _MOST_BARS:
        return intervals
    intervals, slices = _disjoint(intervals), np.linspace(0, time, 3 * _MOST_BARS + 1)
    ends = np.cumsum(lengths := np.diff(intervals).ravel())
    so_far = np.interp(slices, intervals.ravel(), np.column_stack([ends - lengths, ends]).ravel())
    busy = np.diff(so_far)
    return np.column_stack([slices[:-1], slices[:-1] + busy])[busy > 0]


def _label_spans(
    ax: Axes, rows: Sequence[Timeline], colors: dict[tuple[str, str], str], time: float
) -> None:
    wide = [
        (y, span)
        for y, row in enumerate(rows)
        for span in row.spans
        if span.time > _WIDEST_UNLABELLED * time
    ]
    label_boxes(
        ax,
        [Box(span.start, y - 0.4, span.time, 0.8) for y, span in wide],
        [_wordings(span) for _, span in wide],
        [ink_on(colors[span.kind, span.name]) for _, span in wide],
        alike=False,
        fontsize=8,
    )


def _wordings(span: Span) -> list[str]:
    name = "waiting" if span.kind == "waiting" else short(span.name, 48)
    return [f"{name}: {format_time(span.time)}", format_time(span.time)]


def memory(trace: Trace, *, ax: Axes | None = None) -> Axes:
    """Draw the live bytes on the fullest device, over predicted time.

    >>> import meshsim as ms
    >>> x = ms.abstract(1024, "uint8", ms.Mesh({"x": 4}), ms.P("x"))
    >>> with ms.trace() as t:
    ...     y = ms.all_gather(x, "x")
    >>> memory(t).get_title()
    'Memory of rank 0, the fullest device: 1.25 KiB at its peak'
    """
    require(trace, Trace, "memory")
    if not (peak := trace.peak_memory):
        return nothing_to_draw(ax, "The trace allocates no memory.")
    rank, limit = int(outcome_of(trace).memory.fullest.devices.min()), memory_limit_of(trace)
    series = trace.memory_series
    times, held = np.array([*series, (trace.time, series[-1][1])], float).T
    ax = axes_for(ax, 7, 3.2)
    color, top = device_color(rank), max(peak, limit or 0)
    ax.fill_between(times, held, step="post", color=color, alpha=0.25, linewidth=0)
    (line,) = ax.step(times, held, where="post", color=color, gid="memory", clip_on=False)
    (mark,) = ax.plot(times[held.argmax()], peak, "v", color=INK, gid="peak", clip_on=False)
    key = {"in use": line, f"peak, {format_size(peak)}": mark}
    if limit is not None:
        key[f"limit, {format_size(limit)}"] = ax.axhline(limit, color=MUTED, linestyle="--")
    legend(ax, key)
    ax.set(xlim=(0, trace.time or 1), ylim=(0, 1.08 * top))
    describe(
        ax,
        f"Memory of rank {rank}, the fullest device: {format_size(peak)} at its peak",
        "It counts what the workload allocates, from then until it is freed.",
        f"predicted time ({in_units(ax.xaxis, trace.time, format_time)})",
        f"memory ({in_units(ax.yaxis, top, format_size)})",
    )
    return ax
