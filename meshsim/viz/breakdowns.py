"""Where the time of a training step, or of a step of decoding, goes."""

import dataclasses
import textwrap
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from matplotlib.axes import Axes
from matplotlib.patches import Patch

from meshsim import inference
from meshsim.errors import FormatError
from meshsim.inference import Serving
from meshsim.training import Parallelism, Ranking, Step, reports
from meshsim.training.ranking import job_of
from meshsim.units import format_size, format_time
from meshsim.viz.canvas import all_of, axes_for, describe, fill, in_units, legend, nothing_to_draw
from meshsim.viz.colors import CATEGORIES, FAINT, ink_on
from meshsim.viz.grids import axis_sizes
from meshsim.viz.labels import Box, label_boxes, set_ticks, short

_MOST_BARS = 10
_ROOM_FOR_TOTALS = 0.36  # of the longest bar
_TRAINING_COLORS = {
    **dict(zip(("compute", "tp", "dp", "pp", "cp", "ep"), CATEGORIES, strict=False)),
    "bubble": FAINT,
}
_SERVING_COLORS = {
    **dict(zip(("arithmetic", "communication", "weights", "cache"), CATEGORIES, strict=False)),
    "overhead": FAINT,
}
_SPENT_ON = reports.SPENT_ON | {"weights": "reading weights", "cache": "reading the cache"}


class _Bar(NamedTuple):
    name: str
    seconds: Mapping[str, float]  # by part
    time: float
    summary: str


def breakdown(
    steps: Step | Serving | Iterable[Step] | Iterable[Serving], *, ax: Axes | None = None
) -> Axes:
    """Draw where the time of a training step goes or, for serving, that of a step of decoding.

    Args:
        steps: What `training.step` or `inference.serve` returned. Of several, or of a ranking, the
            first ten get a bar each.
        ax: The axes to draw on. By default, those of a new figure.

    Returns:
        The axes. Along x are seconds.

    Raises:
        FormatError: If training and serving are mixed.

    Example:
        >>> import meshsim as ms
        >>> plan, node = Parallelism(tp=8), ms.hardware("dgx-h100")
        >>> breakdown(ms.training.step("llama3-8b", plan, node, 8, 4096)).get_xlabel()
        'predicted time of a step (ms)'
    """
    if isinstance(steps, Ranking | inference.Ranking) and steps.closest:
        steps = steps.closest
    listed = all_of(steps, (Step, Serving), "breakdown")
    if not listed:
        return nothing_to_draw(ax, "There are no steps.")
    shown = listed[:_MOST_BARS]
    if all(isinstance(each, Step) for each in shown):
        bars = [_training_bar(step) for step in shown]
        colors = _TRAINING_COLORS
        jobs = {reports.job_title(job_of(step)) for step in shown}
        title = textwrap.fill(short(jobs.pop(), 160), 70) if len(jobs) == 1 else "Training steps"
        note = "This is the busiest stage. Communication that compute hides is left out."
    elif all(isinstance(each, Serving) for each in shown):
        bars = [_serving_bar(point) for point in shown]
        colors = _SERVING_COLORS
        models = ", ".join(dict.fromkeys(point.model.name for point in shown))
        title = f"A step of decoding: {short(models, 60)}"
        note = "Each kernel counts for what limits it. The tpot adds the other requests' prefills."
    else:
        raise FormatError("viz.breakdown draws steps of training or of serving, not both at once.")
    if len(shown) < len(listed):
        note += f" These are the first {len(shown)} of {len(listed):,}."
    ax = axes_for(ax, 10, 1.8 + 0.6 * len(bars))
    _draw_bars(ax, bars, colors)
    unit = in_units(ax.xaxis, max(bar.time for bar in bars), format_time)
    describe(ax, title, note, f"predicted time of a step ({unit})")
    return ax


def _training_bar(step: Step) -> _Bar:
    summary = f"{format_time(step.time)}, MFU {step.mfu:.0%}\n{_memory(step)}"
    return _Bar(plan_label(step.plan), step.breakdown, step.time, summary)


def _serving_bar(point: Serving) -> _Bar:
    name = f"{serving_plan_label(point.plan)}\n{point.concurrency:,} at once"
    time = point.decode.time
    summary = f"{format_time(time)}, tpot {format_time(point.tpot)}\n{_memory(point)}"
    return _Bar(name, point.breakdown, time, summary)


def _memory(each: Step | Serving) -> str:
    return format_size(each.memory.total) + (" a device" if each.fits else ": does not fit")


def _draw_bars(ax: Axes, bars: list[_Bar], colors: Mapping[str, str]) -> None:
    ends = [0.0] * len(bars)
    key = {}
    for part, color in colors.items():
        seconds = [bar.seconds[part] for bar in bars]
        if not any(seconds):
            continue
        boxes = [Box(end, y - 0.35, seconds[y], 0.7) for y, end in enumerate(ends)]
        ends = [box.x + box.width for box in boxes]
        fill(ax, boxes, color, part)
        shares = [[f"{bar.seconds[part] / bar.time:.0%}"] for bar in bars]
        label_boxes(ax, boxes, shares, [ink_on(color)] * len(boxes), alike=False)
        name = _SPENT_ON.get(part, part)
        key[f"{name}, {format_time(seconds[0])}" if len(bars) == 1 else name] = Patch(color=color)
    longest = max(bar.time for bar in bars)
    label_boxes(
        ax,
        [Box(bar.time, y - 0.5, _ROOM_FOR_TOTALS * longest, 1) for y, bar in enumerate(bars)],
        [[bar.summary, format_time(bar.time)] for bar in bars],
    )
    ax.set(xlim=(0, (1 + _ROOM_FOR_TOTALS) * longest), ylim=(len(bars) - 0.45, -0.55))
    set_ticks(ax.yaxis, {y: bar.name for y, bar in enumerate(bars)})
    legend(ax, key)


def plan_label(plan: Parallelism) -> str:
    """Its axes, outermost first, and then its other choices that are not the default."""
    changed = [
        f"{field.name}={getattr(plan, field.name)}"
        for field in dataclasses.fields(plan)
        if field.name not in (*plan.shape, "order")
        and getattr(plan, field.name) != getattr(Parallelism(), field.name)
    ]
    details = ", ".join(changed).replace("sequence_parallel=True", "sequence parallel")
    return "\n".join([axis_sizes(plan.shape) or "one device", *textwrap.wrap(details, 40)[:3]])


def serving_plan_label(plan: Parallelism) -> str:
    """Only the sizes that matter to serving."""
    sizes = {axis: getattr(plan, axis) for axis in ("dp", "tp", "pp", "ep")}
    return axis_sizes({axis: size for axis, size in sizes.items() if size > 1}) or "one device"
