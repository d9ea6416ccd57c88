"""The plans that a search found, and its front: those that no other beats in both of two ways."""

import math
import textwrap
from collections.abc import Sequence

from matplotlib.artist import Artist
from matplotlib.axes import Axes

from meshsim import inference, training
from meshsim.errors import counted
from meshsim.inference.ranking import limits_of, service_of
from meshsim.training.ranking import job_of, points_of
from meshsim.training.reports import job_title
from meshsim.units import format_size, format_time
from meshsim.viz.breakdowns import plan_label, serving_plan_label
from meshsim.viz.canvas import axes_for, describe, in_units, legend, nothing_to_draw, require
from meshsim.viz.colors import CATEGORIES, FAINT, INK, MARKERS, MUTED
from meshsim.viz.labels import short
from meshsim.viz.sampling import spread

Prediction = training.Step | inference.Serving

_SLOWEST_SHOWN = 3  # times the fastest, unless the front goes further
_MOST_NAMED = 6


def front(ranking: training.Ranking | inference.Ranking, *, ax: Axes | None = None) -> Axes:
    """Draw the time and memory of a search's plans, and join those that nothing beats on both.

    For a search of serving plans, the two are tokens a second for each user and for each GPU.

    Args:
        ranking: What `training.search` or `inference.search` returned. If nothing in it fits, the
            plan that comes closest is drawn.
        ax: The axes to draw on. By default, those of a new figure.

    Returns:
        The axes. For training, along x are bytes and along y seconds.

    Example:
        >>> import meshsim as ms
        >>> found = ms.training.search("llama3-8b", ms.hardware("dgx-h100"), 8, 4096, tp=8)
        >>> front(found).get_xlabel()
        'memory of the fullest device (GiB)'
    """
    require(ranking, (training.Ranking, inference.Ranking), "front")
    if isinstance(ranking, inference.Ranking):
        return _serving_front(ranking, ax)
    return _training_front(ranking, ax)


def places_of(predictions: Sequence[Prediction]) -> tuple[list[float], list[float]]:
    """Where they are drawn: each x, and each y."""
    points = [
        (each.memory.total, each.time)
        if isinstance(each, training.Step)
        else (each.tokens_per_second_per_user, each.tokens_per_second_per_gpu)
        for each in predictions
    ]
    return [x for x, _ in points], [y for _, y in points]


def _training_front(ranking: training.Ranking, ax: Axes | None) -> Axes:
    closest = ranking.closest
    best = [] if closest else list(ranking.front)
    points = [(closest.memory.total, closest.time)] if closest else points_of(ranking)
    memories = [memory for memory, _ in points]
    times = [time for _, time in points]
    ax = axes_for(ax, 10, 4.4)
    key: dict[str, Artist] = {}
    what = f"{counted(len(points), 'plan')} that fit" if best else "the closest to fitting"
    key[what] = ax.scatter(memories, times, s=10, color=FAINT if best else INK, gid="plans", lw=0)
    if best:
        (line,) = ax.step(*places_of(best), where="pre", color=INK, linewidth=1, gid="front")
        key["the front: none is both faster and smaller"] = line
    named = [best[place] for place in spread(len(best), _MOST_NAMED)]
    for step, color, marker in zip(named, CATEGORIES, MARKERS, strict=False):
        (key[plan_label(step.plan)],) = ax.plot(*places_of([step]), marker, color=color, mec=INK)
    capacity = job_of(ranking).capacity
    key[f"a device's memory, {format_size(capacity)}"] = ax.axvline(capacity, c=MUTED, ls="--")
    legend(ax, key)

    fastest = min(times, default=1)
    slowest = min(max(times, default=1), _SLOWEST_SHOWN * fastest)
    slowest = max([slowest, *(step.time for step in best)])
    margin = 0.05 * max(slowest - fastest, 0.2 * fastest)
    largest = max([capacity, *memories])
    ax.set(xlim=(0, 1.04 * largest), ylim=(fastest - margin, slowest + margin))
    note = "A plan off the front may be drawn at the time that screening found it cannot beat."
    if above := sum(time > slowest + margin for time in times):
        note += f" Above the top are {counted(above, 'slower plan')}."
    describe(
        ax,
        short(job_title(job_of(ranking)), 160),
        note,
        f"memory of the fullest device ({in_units(ax.xaxis, largest, format_size)})",
        f"predicted time of a step ({in_units(ax.yaxis, slowest, format_time)})",
    )
    return ax


def _serving_front(ranking: inference.Ranking, ax: Axes | None) -> Axes:
    points = [ranking.closest] if ranking.closest else list(ranking)
    if not points:
        return nothing_to_draw(ax, "There are no points.")
    best = [] if ranking.closest else list(ranking.front)
    ax = axes_for(ax, 10, 4.4)
    key: dict[str, Artist] = {}
    what = f"{counted(len(points), 'point')} within the limits" if best else "the closest miss"
    color = FAINT if best else INK
    key[what] = ax.scatter(*places_of(points), s=12, color=color, gid="points", linewidths=0)
    if best:
        (line,) = ax.plot(*places_of(best), color=INK, linewidth=1, gid="front")
        key["the front: none is better in both"] = line
    plans = dict.fromkeys(point.plan for point in best)
    for plan, color, marker in zip(plans, CATEGORIES, MARKERS, strict=False):
        own = places_of([point for point in best if point.plan == plan])
        (key[serving_plan_label(plan)],) = ax.plot(*own, marker, color=color, mec=INK)
    if math.isfinite(tpot := limits_of(ranking).tpot):
        key["the limit on tpot"] = ax.axvline(1 / tpot, c=MUTED, ls="--")
    legend(ax, key)
    ax.set_xlim(left=0)
    ax.set_ylim(bottom=0)
    describe(
        ax,
        textwrap.fill(short(str(service_of(ranking)), 160), 70),
        "Each point is a plan at one concurrency. More requests move it up and to the left.",
        "predicted tokens a second for each user",
        "predicted tokens a second for each GPU",
    )
    return ax
