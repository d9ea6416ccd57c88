"""The axes of curves against size. Each function sets one up, and returns its label."""

import math
from collections.abc import Iterable, Sequence

import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import LogLocator, NullFormatter, NullLocator

from meshsim.units import format_bandwidth, format_size
from meshsim.viz.canvas import in_units
from meshsim.viz.colors import EMPTY
from meshsim.viz.labels import set_ticks

_POINTS = 100


def sizes_across(sizes: Iterable[int]) -> list[int]:
    """Sizes to draw a curve through, from the smallest of these to the largest, or around one."""
    positive = [max(1, size) for size in sizes]
    low, high = min(positive), max(positive)
    if high < 4 * low:
        low, high = max(1, low // 2), 2 * high
    return sorted({round(size) for size in np.geomspace(float(low), float(high), _POINTS)})


def size_axis(ax: Axes, sizes: Sequence[int]) -> str:
    ax.set_xscale("log", base=2)
    ax.set_xlim(sizes[0] / 1.2, sizes[-1] * 1.2)
    ax.xaxis.set_minor_locator(NullLocator())
    powers = range(math.ceil(math.log2(sizes[0])), sizes[-1].bit_length())
    every = next(step for step in (1, 2, 5, 10) if len(powers) <= 9 * step)
    set_ticks(ax.xaxis, {2.0**p: format_size(2**p) for p in powers if p % every == 0})
    ax.grid(color=EMPTY)
    return "size (bytes)"


def time_axis(ax: Axes) -> str:
    if ax.dataLim.ymax > 0:  # on one device, everything is free
        ax.set_yscale("log")
        low, high = ax.get_ylim()
        ax.yaxis.set_major_locator(LogLocator(subs=(1,) if high > 100 * low else (1, 2, 5)))
        ax.yaxis.set_minor_formatter(NullFormatter())
    ax.yaxis.set_major_formatter(lambda seconds, _: f"{seconds * 1e6:,.10g}")
    return "time (us)"


def bandwidth_axis(ax: Axes) -> str:
    ax.set_ylim(bottom=0)
    return f"bus bandwidth ({in_units(ax.yaxis, ax.dataLim.ymax, format_bandwidth)})"
