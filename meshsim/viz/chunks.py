"""A schedule: who holds which chunk after each step, as panels or as an animation."""

import base64
import math
import os
import tempfile
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from matplotlib.animation import FuncAnimation
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from meshsim.errors import ScheduleError, counted, whole_number
from meshsim.schedules import Schedule
from meshsim.support.files import replacing
from meshsim.viz.canvas import as_diagram, axes_for, describe, offscreen, require
from meshsim.viz.labels import Box, label_boxes, set_ticks, short
from meshsim.viz.panels import Panels, panels_of
from meshsim.viz.summaries import spread

_MOST_PANELS = 16
_MOST_FRAMES = 32
_ACROSS = 4
_BETWEEN, _HEADING = 0.12, 0.2  # as shares of a panel
_FRAME_MILLISECONDS = 900


def schedule(
    schedule: Schedule, steps: Iterable[int] | None = None, *, ax: Axes | None = None
) -> Axes:
    """Draw a panel of every rank's chunks at the start, and after each step.

    >>> import meshsim as ms
    >>> schedule(ms.schedule("all_reduce", "ring", 4)).get_title()
    'all_reduce by ring on 4 ranks: 6 steps'

    `steps` picks the panels, with 0 for the start. By default a long schedule is sampled evenly.
    """
    require(schedule, Schedule, "schedule")
    panels = panels_of(schedule)
    chosen = _chosen(schedule, steps, _MOST_PANELS if panels.is_detailed else _MOST_PANELS // 2)
    across = min(len(chosen), _ACROSS)
    down = math.ceil(len(chosen) / across)
    wide, high = panels.inches
    ax = axes_for(ax, max(5.5, 1 + across * wide * 1.12), 1.5 + down * high * (1 + _HEADING))
    places = [
        Box(i % across * (1 + _BETWEEN), i // across * (1 + _HEADING), 1, 1)
        for i in range(len(chosen))
    ]
    for moment, place in zip(panels.moments(chosen), places, strict=True):
        panels.draw(ax, moment, place)
        _head(ax, panels.heading(moment), place)
    panels.add_key(ax)
    _frame(ax, schedule, panels, places)
    return ax


def _chosen(schedule: Schedule, steps: Iterable[int] | None, most: int) -> list[int]:
    if steps is None:
        return list(spread(schedule.steps + 1, most).tolist())
    listed = steps if isinstance(steps, Iterable) else [steps]
    chosen = {whole_number(step, "a step", ScheduleError, 0, schedule.steps) for step in listed}
    if not 0 < len(chosen) <= _MOST_FRAMES:
        raise ScheduleError(f"steps must name from 1 to {_MOST_FRAMES} steps, not {len(chosen):,}.")
    return sorted(chosen)


def _head(ax: Axes, wordings: list[str], place: Box) -> None:
    label_boxes(ax, [Box(place.x, place.y - 0.8 * _HEADING, 1, 0.8 * _HEADING)], [wordings])


def _frame(ax: Axes, schedule: Schedule, panels: Panels, places: Sequence[Box]) -> None:
    lefts, tops = sorted({place.x for place in places}), sorted({place.y for place in places})
    as_diagram(ax, Box(0, -_HEADING, lefts[-1] + 1, tops[-1] + 1 + _HEADING))
    rows, columns = panels.ticks()
    set_ticks(ax.xaxis, {left + at: name for left in lefts for at, name in columns.items()})
    set_ticks(ax.yaxis, {top + at: name for top in tops for at, name in rows.items()})
    title = (
        f"{schedule.collective} by {short(schedule.algorithm)} on "
        f"{counted(schedule.ranks, 'rank')}: {counted(schedule.steps, 'step')}"
    )
    describe(ax, title, panels.note, "chunk", "rank")


class _Animation(FuncAnimation):
    """It plays as the value of a notebook's cell, and writes a GIF with no program but Python."""

    def save(self, filename: str | os.PathLike[str], *args: Any, **options: Any) -> None:
        if not args and Path(filename).suffix.lower() == ".gif":
            options.setdefault("writer", "pillow")
        if Path(filename).suffix.lower().startswith(".htm"):  # its frames may be files of its name
            return super().save(Path(filename), *args, **options)
        with replacing(filename) as draft:
            return super().save(draft, *args, **options)

    def __repr__(self) -> str:
        return "<An animation: save it, or let a notebook display it>"

    def _repr_html_(self) -> str:
        with tempfile.TemporaryDirectory() as folder:
            self.save(path := Path(folder, "steps.gif"), dpi=80)
            data = base64.b64encode(path.read_bytes()).decode()
        return f'<img alt="A schedule, step by step" src="data:image/gif;base64,{data}">'


def animate(schedule: Schedule, *, ax: Axes | None = None) -> FuncAnimation:
    """The panels of `viz.schedule`, one after another. `.save("ring.gif")` writes a GIF.

    It plays as the value of a notebook's cell. To play it in a window, pass an `ax` from pyplot.
    """
    require(schedule, Schedule, "animate")
    panels, place = panels_of(schedule), Box(0, 0, 1, 1)
    moments = list(panels.moments(_chosen(schedule, None, _MOST_FRAMES)))
    with offscreen():  # or else a notebook would show the first frame a second time
        axes = axes_for(ax, 5, 4.6)
    panels.add_key(axes)
    _frame(axes, schedule, panels, [place])
    lasting = set(axes.get_children())

    def show(frame: int) -> list[Artist]:
        for artist in set(axes.get_children()) - lasting:
            artist.remove()
        panels.draw(axes, moments[frame], place)
        _head(axes, panels.heading(moments[frame]), place)
        return []

    show(0)
    figure = axes.figure.figure
    assert isinstance(figure, Figure)
    if ax is None:  # laying out each frame anew is slow, and would let the picture jump
        figure.draw_without_rendering()
        figure.set_layout_engine("none")
    return _Animation(figure, show, len(moments), interval=_FRAME_MILLISECONDS)
