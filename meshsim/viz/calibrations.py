"""Measured times, and how a topology's predictions compare with them."""

from collections import defaultdict
from collections.abc import Iterable, Sequence

import numpy as np
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.lines import Line2D

from meshsim.cost.estimates import cheapest
from meshsim.cost.fitting import first_nodes, relative_errors
from meshsim.cost.measurements import Measurement
from meshsim.errors import FormatError, counted
from meshsim.schedules.goal import Goal
from meshsim.topology import Topology
from meshsim.viz.canvas import all_of, axes_for, describe, legend, require
from meshsim.viz.colors import CATEGORIES
from meshsim.viz.labels import short
from meshsim.viz.sampling import spread
from meshsim.viz.scales import size_axis, sizes_across, time_axis


def dots(ax: Axes, points: list[tuple[int, float]], color: str) -> Line2D:
    """Measured points. A logarithmic axis has no size of 0, so that is drawn at 1 byte."""
    sizes, values = zip(*points, strict=True)
    (line,) = ax.plot(np.maximum(sizes, 1), values, "o", c=color, markersize=3.5, gid="measured")
    return line


def band(ax: Axes, sizes: Sequence[int], ends: Sequence[Sequence[float]], color: str) -> Artist:
    """Shade between the two ends of an interval at each size."""
    low, high = zip(*ends, strict=True)
    return ax.fill_between(sizes, low, high, color=color, alpha=0.2, linewidth=0, gid="interval")


def calibration(
    topology: Topology, measurements: Iterable[Measurement], *, ax: Axes | None = None
) -> Axes:
    """Draw measured times as points and a topology's predictions as lines, a colour for each run.

    A run is one collective on one number of nodes and devices. Up to seven are drawn.

    Args:
        topology: The machine that predicts, before or after `calibrate`.
        measurements: Measured collectives, as from nccl-tests or a profile.
        ax: The axes to draw on. By default, those of a new figure.

    Returns:
        The axes. Along x are bytes, and along y seconds.

    Raises:
        FormatError: If there is no measurement.

    Example:
        >>> from meshsim import hardware
        >>> run = [Measurement("all_reduce", 1, 8, "1G", "4ms")]
        >>> calibration(hardware("dgx-h100"), run).get_title()
        'Predicted and measured on dgx-h100...: median error ...%'
    """
    require(topology, Topology, "calibration")
    listed = all_of(measurements, Measurement, "calibration")
    if not listed:
        raise FormatError("viz.calibration needs at least one measurement.")
    runs = defaultdict(list)
    for m in listed:
        runs[m.collective, m.nodes, m.devices_per_node, m.algorithm].append(m)
    error = np.median(np.abs(relative_errors(topology, listed)))
    ax = axes_for(ax, 8.5, 4.3)
    key: dict[str, Artist] = {}
    for place_in_order, color in zip(spread(len(runs), len(CATEGORIES)), CATEGORIES, strict=False):
        collective, nodes, each, algorithm = run = sorted(runs)[place_in_order]
        placement = first_nodes(topology, nodes, each)
        sizes = sizes_across(m.nbytes for m in runs[run])
        goal = Goal(collective, placement.ranks, 0, None)
        name = f"{collective}, {counted(nodes, 'node')} of {each}"
        if algorithm != "auto":
            name += f", {short(algorithm)}"
        estimates = [cheapest(goal, size, placement, algorithm) for size in sizes]
        ax.plot(sizes, [e.time for e in estimates], color=color, gid=name)
        if topology.calibration:
            band(ax, sizes, [e.interval for e in estimates], color)
        dots(ax, [(m.nbytes, m.time) for m in runs[run]], color)
        key[name] = Line2D([], [], color=color, marker="o", markersize=3.5)
    legend(ax, key)
    note = "Points are measured, and lines are predicted."
    if topology.calibration:
        note += " Bands hold 80% of runs on such machines."
    if len(key) < len(runs):
        note += f" These are {len(key)} of {len(runs):,} runs; the error is of all."
    title = f"Predicted and measured on {short(topology.name, 60)}: median error {error:.1%}"
    x = size_axis(ax, sizes_across(m.nbytes for m in listed))
    describe(ax, title, note, x, time_axis(ax))
    return ax
