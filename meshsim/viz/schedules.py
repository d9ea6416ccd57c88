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
from meshsim.viz.chunk_panels import Panels, panels_of
from meshsim.viz.labels import Box, label_boxes, set_ticks, short
from meshsim.viz.sampling import spread

_MOST_PANELS = 16
_MOST_FRAMES = 32
_MOST_ACROSS = 4
# As shares of a panel.
_BETWEEN = 0.12
_HEADING = 0.2
_FRAME_MILLISECONDS = 900


def schedule(
    schedule: Schedule, steps: Iterable[int] | None = None, *, ax: Axes | None = None
) -> Axes:
    """Draw a panel of every rank's chunks at the start, and after each step.

    Args:
        schedule: An algorithm, written out for some ranks.
        steps: Up to 32 steps to draw, with 0 for the start. By default it is all of them or, of a
            long schedule, an even sample.
        ax: The axes to draw on. By default, those of a new figure.

    Returns:
        The axes.

    Raises:
        ScheduleError: If there is no such step, or the schedule sends too many chunks to draw.

    Example:
        >>> import meshsim as ms
        >>> schedule(ms.schedule("all_reduce", "ring", 4)).get_title()
        'all_reduce by ring on 4 ranks: 6 steps'
    """
    require(schedule, Schedule, "schedule")
    panels = panels_of(schedule)
    chosen = _chosen(schedule, steps, _MOST_PANELS if panels.is_detailed else _MOST_PANELS // 2)
    down = math.ceil(len(chosen) / _MOST_ACROSS)
    across = math.ceil(len(chosen) / down)
    wide, high = panels.inches
    ax = axes_for(ax, max(5.5, 1 + across * wide * 1.12), 1.5 + down * high * (1 + _HEADING))
    places = [
        Box(i % across * (1 + _BETWEEN), i // across * (1 + _HEADING), 1, 1)
        for i in range(len(chosen))
    ]
    for state, place in zip(panels.states(chosen), places, strict=True):
        panels.draw(ax, state, place)
        _draw_heading(ax, panels.heading(state), place)
    panels.add_key(ax)
    _draw_frame(ax, schedule, panels, places)
    return ax


def _chosen(schedule: Schedule, steps: Iterable[int] | None, most: int) -> list[int]:
    if steps is None:
        return list(spread(schedule.steps + 1, most).tolist())
    listed = steps if isinstance(steps, Iterable) else [steps]
    chosen = {whole_number(step, "a step", ScheduleError, 0, schedule.steps) for step in listed}
    if not 0 < len(chosen) <= _MOST_FRAMES:
        raise ScheduleError(f"steps must name from 1 to {_MOST_FRAMES} steps, not {len(chosen):,}.")
    return sorted(chosen)


def _draw_heading(ax: Axes, wordings: list[str], place: Box) -> None:
    label_boxes(ax, [Box(place.x, place.y - 0.8 * _HEADING, 1, 0.8 * _HEADING)], [wordings])


def _draw_frame(ax: Axes, schedule: Schedule, panels: Panels, places: Sequence[Box]) -> None:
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
    """Show the panels of `viz.schedule` one after another.

    Args:
        schedule: An algorithm, written out for some ranks. Of a long one, 32 steps are sampled.
        ax: The axes to draw on. To play it in a window, pass axes from pyplot.

    Returns:
        An animation, which plays as the value of a notebook's cell. `.save("ring.gif")` writes it.

    Raises:
        ScheduleError: If the schedule sends too many chunks to draw.

    Example:
        >>> import meshsim as ms
        >>> animate(ms.schedule("all_gather", "ring", 4)).save("ring.gif")  # doctest: +SKIP
    """
    require(schedule, Schedule, "animate")
    panels = panels_of(schedule)
    place = Box(0, 0, 1, 1)
    states = list(panels.states(_chosen(schedule, None, _MOST_FRAMES)))
    with offscreen():  # or else a notebook would show the first frame a second time
        axes = axes_for(ax, 5, 4.6)
    panels.add_key(axes)
    _draw_frame(axes, schedule, panels, [place])
    lasting = set(axes.get_children())

    def show(frame: int) -> list[Artist]:
        for artist in set(axes.get_children()) - lasting:
            artist.remove()
        panels.draw(axes, states[frame], place)
        _draw_heading(axes, panels.heading(states[frame]), place)
        return []

    show(0)
    figure = axes.figure.figure
    assert isinstance(figure, Figure)
    if ax is None:  # laying out each frame anew is slow, and would let the picture jump
        figure.draw_without_rendering()
        figure.set_layout_engine("none")
    return _Animation(figure, show, len(states), interval=_FRAME_MILLISECONDS)
