"""Training steps: where the time of a plan goes, and the plans that a search found."""

import dataclasses
import textwrap
from collections.abc import Iterable

from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.patches import Patch

from meshsim import inference
from meshsim.errors import counted
from meshsim.training import Parallelism, Ranking, Step, reports
from meshsim.training.ranking import job_of, points_of
from meshsim.units import format_size, format_time
from meshsim.viz.canvas import (
    all_of,
    axes_for,
    describe,
    fill,
    in_units,
    legend,
    nothing_to_draw,
    require,
)
from meshsim.viz.colors import CATEGORIES, FAINT, INK, MUTED, ink_on
from meshsim.viz.grids import axis_sizes
from meshsim.viz.labels import Box, label_boxes, set_ticks, short
from meshsim.viz.serving import serving_front
from meshsim.viz.summaries import spread

_MOST_BARS = 10
_SLOWEST_SHOWN = 3  # times the fastest, unless the front goes further
_COLORS = dict(zip(("compute", "tp", "dp", "pp", "cp", "ep"), CATEGORIES, strict=False))
_COLORS["bubble"] = FAINT
_MARKERS = "osD^vPX"


def breakdown(steps: Step | Iterable[Step], *, ax: Axes | None = None) -> Axes:
    """Draw where the time of a training step goes. Several steps, or a ranking, get a bar each.

    >>> import meshsim as ms
    >>> plan, node = Parallelism(tp=8), ms.hardware("dgx-h100")
    >>> breakdown(ms.training.step("llama3-8b", plan, node, 8, 4096)).get_xlabel()
    'predicted time of a step (ms)'
    """
    if isinstance(steps, Ranking) and steps.closest:
        steps = steps.closest
    listed = all_of(steps, Step, "breakdown")
    if not listed:
        return nothing_to_draw(ax, "There are no steps.")
    shown = listed[:_MOST_BARS]
    longest = max(step.time for step in shown)
    ax = axes_for(ax, 10, 1.8 + 0.6 * len(shown))
    ends, key = [0.0] * len(shown), {}
    for part, color in _COLORS.items():
        seconds = [step.breakdown[part] for step in shown]
        if not any(seconds):
            continue
        boxes = [Box(end, y - 0.35, seconds[y], 0.7) for y, end in enumerate(ends)]
        fill(ax, boxes, color, part)
        shares = [[f"{spent / step.time:.0%}"] for spent, step in zip(seconds, shown, strict=True)]
        label_boxes(ax, boxes, shares, [ink_on(color)] * len(boxes), alike=False)
        name = reports.SPENT_ON[part] + f", {format_time(seconds[0])}" * (len(shown) == 1)
        ends, key[name] = [box.x + box.width for box in boxes], Patch(color=color)
    label_boxes(
        ax,
        [Box(step.time, y - 0.5, 0.36 * longest, 1) for y, step in enumerate(shown)],
        [[_verdict(step), format_time(step.time)] for step in shown],
    )
    ax.set(xlim=(0, 1.36 * longest), ylim=(len(shown) - 0.45, -0.55))
    set_ticks(ax.yaxis, {y: _plan_label(step.plan) for y, step in enumerate(shown)})
    legend(ax, key)
    jobs = {reports.job_title(job_of(step)) for step in shown}
    note = "The time is that of the busiest stage. Communication that compute hides is left out."
    note += f" These are the first {len(shown)} of {len(listed):,}." * (len(shown) < len(listed))
    x = f"predicted time of a step ({in_units(ax.xaxis, longest, format_time)})"
    title = textwrap.fill(short(jobs.pop(), 160), 70) if len(jobs) == 1 else "Training steps"
    describe(ax, title, note, x)
    return ax


def _verdict(step: Step) -> str:
    held = format_size(step.memory.total) + (" a device" if step.fits else ": does not fit")
    return f"{format_time(step.time)}, MFU {step.mfu:.0%}\n{held}"


def _plan_label(plan: Parallelism) -> str:
    """Its axes, outermost first, and then its other choices that are not the default."""
    changed = [
        f"{field.name}={getattr(plan, field.name)}"
        for field in dataclasses.fields(plan)
        if field.name not in (*plan.shape, "order")
        and getattr(plan, field.name) != getattr(Parallelism(), field.name)
    ]
    details = ", ".join(changed).replace("sequence_parallel=True", "sequence parallel")
    return "\n".join([axis_sizes(plan.shape) or "one device", *textwrap.wrap(details, 40)[:3]])


def front(ranking: Ranking | inference.Ranking, *, ax: Axes | None = None) -> Axes:
    """Draw the time and memory of a search's plans, and join those that nothing beats on both.

    For a search of serving plans, the two are tokens a second for each user and for each GPU.

    >>> import meshsim as ms
    >>> found = ms.training.search("llama3-8b", ms.hardware("dgx-h100"), 8, 4096, pp=1, cp=1)
    >>> front(found).get_xlabel()
    'memory of the fullest device (GiB)'
    """
    if isinstance(ranking, inference.Ranking):
        return serving_front(ranking, ax)
    require(ranking, Ranking, "front")
    best = [] if ranking.closest else list(ranking.front)
    points = [(s.memory.total, s.time)] if (s := ranking.closest) else points_of(ranking)
    memories, times = [memory for memory, _ in points], [time for _, time in points]
    ax = axes_for(ax, 10, 4.4)
    key: dict[str, Artist] = {}
    dots = ax.scatter(
        memories, times, s=10, color=FAINT if best else INK, gid="plans", linewidths=0
    )
    key[f"{counted(len(points), 'plan')} that fit" if best else "the closest to fitting"] = dots
    if best:
        (line,) = ax.step(*_places(best), where="pre", color=INK, linewidth=1, gid="front")
        key["the front: none is both faster and smaller"] = line
    for place, color, marker in zip(spread(len(best), 6), CATEGORIES, _MARKERS, strict=False):
        (mark,) = ax.plot(*_places([best[place]]), marker, color=color, markeredgecolor=INK)
        key[_plan_label(best[place].plan)] = mark
    capacity = job_of(ranking).capacity
    key[f"a device's memory, {format_size(capacity)}"] = ax.axvline(capacity, c=MUTED, ls="--")
    legend(ax, key)

    fastest = min(times, default=1)
    slowest = max([min(max(times, default=1), _SLOWEST_SHOWN * fastest), *_places(best)[1]])
    largest, room = max([capacity, *memories]), 0.05 * max(slowest - fastest, 0.2 * fastest)
    ax.set(xlim=(0, 1.04 * largest), ylim=(fastest - room, slowest + room))
    above = sum(time > slowest + room for time in times)
    describe(
        ax,
        short(reports.job_title(job_of(ranking)), 160),
        "A plan off the front may be drawn at the time that screening found it cannot beat."
        + f" Above the top are {counted(above, 'slower plan')}." * bool(above),
        f"memory of the fullest device ({in_units(ax.xaxis, largest, format_size)})",
        f"predicted time of a step ({in_units(ax.yaxis, slowest, format_time)})",
    )
    return ax


def _places(steps: list[Step]) -> tuple[list[int], list[float]]:
    return [step.memory.total for step in steps], [step.time for step in steps]
