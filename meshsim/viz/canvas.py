"""What every plot has: axes, a title, a note, a key, and rectangles."""

import contextlib
import io
import math
import textwrap
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextvars import ContextVar
from typing import Any

import numpy as np
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.cm import ScalarMappable
from matplotlib.collections import PolyCollection
from matplotlib.colorbar import Colorbar
from matplotlib.figure import Figure
from matplotlib.legend import Legend
from matplotlib.ticker import FuncFormatter, MultipleLocator

from meshsim.errors import FormatError
from meshsim.units import format_size
from meshsim.viz.colors import INK, MUTED
from meshsim.viz.labels import FONT_SIZE, PLAIN, Box, extent

_OFFSCREEN = ContextVar("offscreen", default=False)
_TITLE_SIZE = 10.5
_NOTE_SIZE = 8.0
_DPI = 100


def require(given: object, kinds: type | tuple[type, ...], plot: str) -> None:
    """Refuse what a plot cannot draw."""
    if not isinstance(given, kinds):
        listed = kinds if isinstance(kinds, tuple) else (kinds,)
        names = " or ".join(dict.fromkeys(kind.__name__ for kind in listed))
        raise FormatError(f"viz.{plot} draws this: {names}. It was given {type(given).__name__}.")


def all_of(given: object, kinds: type | tuple[type, ...], plot: str) -> list[Any]:
    """One or several, as a list."""
    listed = list(given) if isinstance(given, Iterable) else [given]
    for each in listed:
        require(each, kinds, plot)
    return listed


@contextlib.contextmanager
def offscreen() -> Iterator[None]:
    """Keep new figures away from pyplot, which would show them and hold on to them."""
    token = _OFFSCREEN.set(True)
    try:
        yield
    finally:
        _OFFSCREEN.reset(token)


def image_of(draw: Callable[[], Axes], kind: str) -> bytes:
    """A plot as the contents of a file of that kind, such as "png"."""
    with offscreen():
        figure = draw().figure
    assert isinstance(figure, Figure)
    figure.savefig(file := io.BytesIO(), format=kind, dpi=_DPI, facecolor="white")
    return file.getvalue()


def axes_for(ax: Axes | None, width: float, height: float) -> Axes:
    """The caller's axes, or new ones on a figure of so many inches."""
    if ax is None:
        if _OFFSCREEN.get():
            ax = Figure((width, height), layout="constrained").add_subplot()
        else:
            from matplotlib import pyplot  # here, because it looks for a window system

            ax = pyplot.figure(figsize=(width, height), layout="constrained").add_subplot()
    if not isinstance(ax, Axes):
        raise FormatError(f"ax must be one matplotlib Axes, not {type(ax).__name__}.")
    ax.tick_params(labelsize=FONT_SIZE)
    ax.spines[["top", "right"]].set_visible(False)
    return ax


def nothing_to_draw(ax: Axes | None, why: str) -> Axes:
    """An empty plot that says why it is."""
    ax = axes_for(ax, 6, 1.2)
    as_diagram(ax, Box(0, 0, 1, 1))
    describe(ax, why)
    return ax


def as_diagram(ax: Axes, area: Box) -> None:
    """Show `area` with no frame and no ticks, and with y running down the page."""
    ax.set(xlim=(area.x, area.x + area.width), ylim=(area.y + area.height, area.y))
    ax.set(xticks=[], yticks=[], frame_on=False)
    ax.tick_params(length=0)
    ax.grid(False)


def describe(
    ax: Axes, title: str, note: str = "", x: str = "", y: str = "", under: Artist | None = None
) -> None:
    """Name the plot and its axes. The note goes at the bottom, and says how to read it."""
    # It starts at the left, so that a long one runs on over the key and not off the page.
    title = _wrapped(ax, title, _TITLE_SIZE)
    ax.set_title(title, x=0, y=1, ha="left", fontsize=_TITLE_SIZE, color=INK, **PLAIN)
    ax.set_xlabel(x, fontsize=FONT_SIZE, **PLAIN)
    ax.set_ylabel(y, fontsize=FONT_SIZE, **PLAIN)
    if note:
        ax.annotate(
            _wrapped(ax, note, _NOTE_SIZE),
            (0, 0),
            (0, -6),
            xycoords=("axes fraction", under or ax.xaxis.label),
            textcoords="offset points",
            annotation_clip=False,
            va="top",
            fontsize=_NOTE_SIZE,
            color=MUTED,
            zorder=6,
            gid="note",
            **PLAIN,
        )


def _wrapped(ax: Axes, text: str, size: float) -> str:
    room = ax.bbox.width * 72 / ax.figure.dpi / size
    lines = (
        textwrap.fill(line, max(16, int(len(line) * room / extent(line)[0])))
        for line in text.splitlines()
    )
    return "\n".join(lines)


def legend(ax: Axes, entries: Mapping[str, Artist], **style: Any) -> Legend:
    """A key beside the plot, where it hides nothing."""
    style = {"loc": "upper left", "bbox_to_anchor": (1, 1), **style}
    # The labels are set afterwards, since matplotlib drops those that start with "_".
    key = ax.legend(entries.values(), [" "] * len(entries), frameon=False, fontsize=8.5, **style)
    for text, label in zip(key.get_texts(), entries, strict=True):
        text.set(text=label, **PLAIN)
    return key


def colorbar(ax: Axes, colors: ScalarMappable, label: str) -> Colorbar:
    bar = ax.figure.colorbar(colors, ax=ax, fraction=0.04, pad=0.02, aspect=30)
    bar.ax.tick_params(labelsize=FONT_SIZE)
    bar.set_label(label, fontsize=FONT_SIZE, **PLAIN)
    return bar


def corners_of(boxes: Sequence[Box] | Any) -> list[Any]:
    """The four corners of each, for a PolyCollection."""
    x, y, width, height = np.reshape(boxes, (-1, 4)).T
    corners = np.array([[x, y], [x + width, y], [x + width, y + height], [x, y + height]])
    return list(corners.transpose(2, 0, 1))


def fill(ax: Axes, boxes: Sequence[Box] | Any, colors: Any, gid: str, **style: Any) -> None:
    """Draw rectangles. `gid` names them, for whoever wants to restyle or check them."""
    style = {"linewidths": 0, **style}
    shapes = PolyCollection(corners_of(boxes), facecolors=colors, gid=gid, **style)
    ax.add_collection(shapes, autolim=False)


def outline(ax: Axes, boxes: Sequence[Box], gid: str, width: float = 1.2, color: str = INK) -> None:
    fill(ax, boxes, "none", gid, edgecolors=color, linewidths=width, zorder=3, clip_on=False)


def in_units(axis: Axis, largest: float, form: Callable[[float], str]) -> str:
    """Number an axis in the unit that `form` picks for `largest`, and return that unit.

    The data stays in seconds or bytes, so that users can add to the plot.
    """
    number, unit = form(largest or 1).split()
    base = 1024 if form is format_size else 1000
    scale = base ** round(math.log((largest or 1) / float(number), base))
    axis.set_major_formatter(FuncFormatter(lambda value, _: f"{value / scale:.4g}"))
    if form is format_size:
        axis.set_major_locator(MultipleLocator(2 ** math.ceil(math.log2(max(1, largest / 6)))))
    return unit
