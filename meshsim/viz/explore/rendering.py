"""Plots as PNG files, quickly enough to follow a control."""

import io
from collections.abc import Callable, Iterable, Sequence

import numpy as np
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure
from PIL import Image

from meshsim.viz.canvas import offscreen

_DPI = 100


def rendered(plot: Callable[[], Axes]) -> bytes:
    """A plot as a PNG. It is drawn once, where `savefig` would draw it twice."""
    return Backdrop(plot).under([])


class Backdrop:
    """A plot that is drawn once, and then copied under marks that move."""

    def __init__(self, plot: Callable[[], Axes]) -> None:
        with offscreen():
            self.ax = plot()
        figure = self.ax.figure
        assert isinstance(figure, Figure)
        figure.set(dpi=_DPI, facecolor="white")
        self.ax.autoscale(False)
        canvas = FigureCanvasAgg(figure)
        canvas.draw()  # type: ignore[no-untyped-call]
        self._pixels = np.asarray(canvas.buffer_rgba())  # type: ignore[no-untyped-call]
        self._unmarked = self._pixels.copy()

    def under(self, marks: Iterable[Artist]) -> bytes:
        """The PNG with these marks, which were added to `ax` and are now taken off it."""
        self._pixels[:] = self._unmarked
        for mark in marks:
            self.ax.draw_artist(mark)
            mark.remove()
        return _png(Image.fromarray(self._pixels))


def as_one_picture(pictures: Sequence[bytes], side_by_side: bool) -> bytes:
    """Several PNGs as one: in a row, or else in a column."""
    images = [Image.open(io.BytesIO(picture)) for picture in pictures]
    widths, heights = zip(*(image.size for image in images), strict=True)
    size = (sum(widths), max(heights)) if side_by_side else (max(widths), sum(heights))
    page = Image.new("RGB", size, "white")
    for i, image in enumerate(images):
        page.paste(image, (sum(widths[:i]), 0) if side_by_side else (0, sum(heights[:i])))
    return _png(page)


def _png(image: Image.Image) -> bytes:
    file = io.BytesIO()
    image.convert("RGB").save(file, "png", compress_level=3)
    return file.getvalue()
