"""Text that adapts to the room it has when it is drawn, so that it never overlaps at any size."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from matplotlib.axes import Axes
from matplotlib.axis import Axis, XAxis
from matplotlib.backend_bases import RendererBase
from matplotlib.font_manager import FontProperties
from matplotlib.text import Text
from matplotlib.textpath import text_to_path
from matplotlib.ticker import FixedLocator, FuncFormatter

from meshsim.viz.colors import INK

# Users' names are never read as TeX, whatever dollar signs they have.
PLAIN: dict[str, Any] = {"parse_math": False, "usetex": False}
FONT_SIZE = 9.0
WHITE_BACKING = {"boxstyle": "round,pad=0.15", "facecolor": "white", "linewidth": 0, "alpha": 0.9}

_SMALLEST_FONT = 6.0
_LINE_HEIGHT = 1.25
_LONGEST_NAME = 32


class Box(NamedTuple):
    """A rectangle in data coordinates, from its corner of lowest x and y."""

    x: float
    y: float
    width: float
    height: float

    @property
    def centre(self) -> tuple[float, float]:
        return self.x + self.width / 2, self.y + self.height / 2


def short(name: object, most: int = _LONGEST_NAME) -> str:
    """A user's name on one line, cut if it is long.

    >>> short("data\\nparallel replicas", 14)
    'data parallel…'
    """
    text = "".join(letter if letter.isprintable() else " " for letter in str(name)[: most + 1])
    return text if len(text) <= most else text[: most - 1] + "…"


@functools.cache
def _advance(letter: str) -> float:
    """The width of a letter with its spacing, in font sizes."""
    font = FontProperties(size=1)
    with_it, without = (
        text_to_path.get_text_width_height_descent(text, font, False)[0]
        for text in (f"|{letter}|", "||")
    )
    return with_it - without


def extent(text: str) -> tuple[float, float]:
    """Width and height in font sizes, with a margin."""
    lines = text.split("\n")
    return max(sum(map(_advance, line)) for line in lines) + 0.5, len(lines) * _LINE_HEIGHT


class _FittedText(Text):
    """Shows the first of its wordings that fits in its box, shrinking if need be, or else none."""

    def __init__(self, box: Box, wordings: Sequence[str], needs: Any, **style: Any) -> None:
        x, y = box.centre
        super().__init__(x, y, wordings[0], ha="center", va="center", **PLAIN, **style)
        self._box = box
        self._wordings = wordings
        self._needs = needs  # by wording, its width and height in font sizes
        self._largest = float(self.get_fontsize())
        self.set_in_layout(False)

    def draw(self, renderer: RendererBase) -> None:
        x, y, width, height = self._box
        corners = self.get_transform().transform([(x, y), (x + width, y + height)])
        room = np.ptp(corners, axis=0) / renderer.points_to_pixels(1.0)
        sizes = np.minimum((room / self._needs).min(axis=1), self._largest)
        fitting = np.flatnonzero(sizes >= _SMALLEST_FONT)
        self.set_text(self._wordings[fitting[0]] if len(fitting) else "")
        if len(fitting):
            self.set_fontsize(int(2 * sizes[fitting[0]]) / 2)
            super().draw(renderer)


def label_boxes(
    ax: Axes,
    boxes: Sequence[Box],
    wordings: Sequence[Sequence[str]],
    colors: Sequence[str] | None = None,
    *,
    alike: bool = True,
    **style: Any,
) -> None:
    """Write in each box. Its wordings go from long to short; with `alike`, all choose together."""
    if not boxes:
        return
    needs = [np.array([extent(text) for text in texts]) for texts in wordings]
    if alike:
        needs = [np.max(needs, axis=0)] * len(needs)
    style = {"fontsize": FONT_SIZE, "zorder": 5, "clip_on": True, **style}
    inks = colors or [INK] * len(boxes)
    for box, texts, need, ink in zip(boxes, wordings, needs, inks, strict=True):
        ax.add_artist(_FittedText(box, texts, need, color=ink, **style))


class _SpacedTicks(FixedLocator):
    """Leaves out each tick whose label would touch the one before."""

    def __init__(self, axis: Axis, labels: dict[float, str]) -> None:
        super().__init__(list(labels))
        self._axes = axis.axes
        self._side = 0 if isinstance(axis, XAxis) else 1
        self._labels = labels

    def __call__(self) -> list[float]:
        places = list(self._labels)
        pixels = self._axes.transData.transform(np.column_stack([places, places]))[:, self._side]
        points = np.abs(pixels - pixels[0]) * 72 / self._axes.figure.dpi
        kept = []
        free_from = -np.inf
        for place, point in zip(places, points, strict=True):
            half = extent(self._labels[place])[self._side] * FONT_SIZE / 2
            if point - half >= free_from:
                kept.append(place)
                free_from = point + half
        return kept

    def label(self, place: float, _: int | None) -> str:
        return self._labels.get(place, "")


def set_ticks(axis: Axis, labels: dict[float, str]) -> None:
    """Label these places, which are in order, as far as there is room."""
    axis.set_ticks(list(labels), list(labels.values()), **PLAIN)
    if labels:
        axis.set_major_locator(spaced := _SpacedTicks(axis, labels))
        axis.set_major_formatter(FuncFormatter(spaced.label))
