"""Time and bus bandwidth against size."""

import itertools
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
from matplotlib.artist import Artist
from matplotlib.axes import Axes

from meshsim.cost.estimates import Estimate, alternatives_of, cheapest
from meshsim.cost.measurements import Measurement
from meshsim.cost.placement import place
from meshsim.errors import FormatError, counted
from meshsim.schedules import Schedule
from meshsim.schedules.collectives import bus_factor
from meshsim.schedules.goal import Goal
from meshsim.sharding.mesh import Axis, Mesh
from meshsim.topology import Topology
from meshsim.units import Quantity, format_size, parse_size
from meshsim.viz.calibrations import band, dots
from meshsim.viz.canvas import all_of, axes_for, describe, legend
from meshsim.viz.colors import CATEGORIES, DASHES, INK, MUTED
from meshsim.viz.labels import short
from meshsim.viz.scales import bandwidth_axis, size_axis, sizes_across, time_axis

_USUALLY_SHOWN = 5
_TIE = 1 + 1e-9

Algorithm = str | Schedule
Pricer = Callable[[int, Algorithm], Estimate]


class _YAxis(NamedTuple):
    """What goes up the page: how it comes from a collective, its ranks, a size and a time."""

    plot: str
    value: Callable[[str, int, int, float], float]
    scale: Callable[[Axes], str]  # sets the axis up, and returns its label


def _busbw(collective: str, ranks: int, nbytes: int, time: float) -> float:
    return nbytes / time * bus_factor(collective, ranks) if time else 0.0


def _time(collective: str, ranks: int, nbytes: int, time: float) -> float:
    return time


_TIME = _YAxis("time_by_size", _time, time_axis)
_BUSBW = _YAxis("bandwidth_by_size", _busbw, bandwidth_axis)


def time_by_size(
    collective: str,
    on: Topology | Mesh,
    axis: Axis | None = None,
    *,
    algorithms: Iterable[Algorithm] | None = None,
    sizes: tuple[Quantity, Quantity] = ("1KiB", "1GiB"),
    root: int = 0,
    measured: Iterable[Measurement] = (),
    ax: Axes | None = None,
) -> Axes:
    """Draw each algorithm's predicted time against size, and mark where the fastest changes.

    On a real machine, a band holds 80% of the runs of the fastest.

    Args:
        collective: Its name, such as "all_reduce".
        on: A topology, or a mesh.
        axis: The axis of the mesh along which it runs. By default all devices are one group.
        algorithms: Names or schedules. By default, the best of those that "auto" chooses among.
        sizes: The smallest and the largest, in bytes or with a unit.
        root: The rank that a broadcast or a scatter starts from, or a reduce or a gather ends on.
        measured: Measurements. Those of this collective and this size of group are drawn as points.
        ax: The axes to draw on. By default, those of a new figure.

    Returns:
        The axes. Along x are bytes, and along y seconds.

    Raises:
        FormatError: If `algorithms` is empty, `sizes` is no pair, or no measurement matches.
        ScheduleError: If the collective is unknown, or an algorithm does not fit.

    Example:
        >>> from meshsim import hardware
        >>> time_by_size("all_reduce", hardware("dgx-a100", nodes=4)).get_ylabel()
        'predicted time (us)'
    """
    return _compare(_TIME, collective, on, axis, algorithms, sizes, root, measured, ax)


def bandwidth_by_size(
    collective: str,
    on: Topology | Mesh,
    axis: Axis | None = None,
    *,
    algorithms: Iterable[Algorithm] | None = None,
    sizes: tuple[Quantity, Quantity] = ("1KiB", "1GiB"),
    root: int = 0,
    measured: Iterable[Measurement] = (),
    ax: Axes | None = None,
) -> Axes:
    """Draw the same as `time_by_size`, as the bus bandwidth that nccl-tests prints.

    Args:
        collective: Its name, such as "all_reduce".
        on: A topology, or a mesh.
        axis: The axis of the mesh along which it runs. By default all devices are one group.
        algorithms: Names or schedules. By default, the best of those that "auto" chooses among.
        sizes: The smallest and the largest, in bytes or with a unit.
        root: The rank that a broadcast or a scatter starts from, or a reduce or a gather ends on.
        measured: Measurements. Those of this collective and this size of group are drawn as points.
        ax: The axes to draw on. By default, those of a new figure.

    Returns:
        The axes. Along x are bytes, and along y bytes a second.

    Raises:
        FormatError: If `algorithms` is empty, `sizes` is no pair, or no measurement matches.
        ScheduleError: If the collective is unknown, or an algorithm does not fit.

    Example:
        >>> from meshsim import hardware
        >>> bandwidth_by_size("all_gather", hardware("dgx-a100")).get_ylabel()
        'predicted bus bandwidth (GB/s)'
    """
    return _compare(_BUSBW, collective, on, axis, algorithms, sizes, root, measured, ax)


def _compare(
    y_axis: _YAxis,
    collective: str,
    on: Topology | Mesh,
    axis: Axis | None,
    algorithms: Iterable[Algorithm] | None,
    span: tuple[Quantity, Quantity],
    root: int,
    measured: Iterable[Measurement],
    ax: Axes | None,
) -> Axes:
    placement = place(on, axis)
    goal = Goal.checked(collective, placement.ranks, root, None)
    points = _matching(goal, all_of(measured, Measurement, y_axis.plot))
    sizes = sizes_across([*_checked_span(span), *(m.nbytes for m in points)])

    def price(nbytes: int, algorithm: Algorithm) -> Estimate:
        return cheapest(goal, nbytes, placement, algorithm)

    chosen = (
        _best_algorithms(price, sizes) if algorithms is None else _checked_algorithms(algorithms)
    )
    estimates = [[price(size, each) for size in sizes] for each in chosen]
    ax = axes_for(ax, 8.5, 4.3)
    key: dict[str, Artist] = {}
    value = partial(y_axis.value, collective, goal.ranks)
    for i, (algorithm, row) in enumerate(zip(chosen, estimates, strict=True)):
        name = short(algorithm if isinstance(algorithm, str) else algorithm.algorithm)
        if name in key:
            name += f" ({i + 1})"
        color = CATEGORIES[i % len(CATEGORIES)]
        dashes = DASHES[i % len(DASHES)]
        values = [value(e.nbytes, e.time) for e in row]
        (key[name],) = ax.plot(sizes, values, color=color, linestyle=dashes, gid=name)
    times = [[e.time for e in row] for row in estimates]
    if placement.topology.calibration:
        fastest = [estimates[best][i] for i, best in enumerate(_fastest(times))]
        ends = [[value(e.nbytes, end) for end in e.interval] for e in fastest]
        key["80% of runs of the fastest"] = band(ax, sizes, ends, MUTED)
    crossovers = _crossovers(price, chosen, sizes, times)
    notes = [_mark_crossovers(ax, crossovers, list(key))] if len(chosen) > 1 else []
    if points:
        key["measured"] = dots(ax, [(m.nbytes, value(m.nbytes, m.time)) for m in points], INK)
    legend(ax, key)
    groups = len(placement.groups)
    title = f"{collective} among {counted(goal.ranks, 'device')}"
    if groups > 1:
        title += f", in each of {groups:,} groups at once,"
    title += f" on {short(placement.topology.name, 60)}"
    notes.append(f"Lines rest on {estimates[0][0].basis}.")
    describe(ax, title, " ".join(notes), size_axis(ax, sizes), f"predicted {y_axis.scale(ax)}")
    return ax


def _checked_algorithms(algorithms: Iterable[Algorithm]) -> list[Algorithm]:
    listed = [algorithms] if isinstance(algorithms, str | Schedule) else list(algorithms)
    if not listed:
        raise FormatError("algorithms is empty. Name some, or leave it out for the best.")
    return list(listed)


def _checked_span(span: tuple[Quantity, Quantity]) -> list[int]:
    if not isinstance(span, tuple | list) or len(span) != 2:
        raise FormatError(f"sizes has the smallest and the largest, as in (8, '1G'), not {span!r}.")
    return [parse_size(size) for size in span]


def _matching(goal: Goal, measurements: list[Measurement]) -> list[Measurement]:
    runs = [(m.collective, m.nodes * m.devices_per_node) for m in measurements]
    wanted = goal.collective, goal.ranks
    matching = [m for m, run in zip(measurements, runs, strict=True) if run == wanted]
    if measurements and not matching:
        found = ", ".join(f"{name} on {ranks}" for name, ranks in sorted(set(runs))[:8])
        raise FormatError(
            f"no measurement is of {goal.collective} on {goal.ranks} devices. There are: {found}."
        )
    return matching


def _best_algorithms(price: Pricer, sizes: Sequence[int]) -> list[Algorithm]:
    """Each algorithm that is the fastest at some size, and then those that come closest."""
    options = alternatives_of(price(sizes[0], "auto")).options
    names = list(dict.fromkeys(option.algorithm for option in options))
    times = np.array([[price(size, name).time for size in sizes] for name in names])
    winners = set(_fastest(times.tolist()))
    behind = (times / np.maximum(times.min(axis=0), 1e-300)).min(axis=1)
    ranked = sorted(range(len(names)), key=lambda i: (i not in winners, behind[i].round(9)))
    return [names[i] for i in sorted(ranked[: max(_USUALLY_SHOWN, len(winners))])]


def _fastest(times: Sequence[Sequence[float]]) -> list[int]:
    """By size, which row is lowest. In a tie the first wins, as it does for "auto"."""
    return list(map(int, np.argmax(times <= np.min(times, axis=0) * _TIE, axis=0)))


def _crossovers(
    price: Pricer, chosen: Sequence[Algorithm], sizes: Sequence[int], times: list[list[float]]
) -> list[tuple[int, int]]:
    """(size, which algorithm is the fastest from there on), found to the byte by bisection."""
    fastest = _fastest(times)
    found = [(sizes[0], fastest[0])]
    for (low, old), (high, new) in itertools.pairwise(zip(sizes, fastest, strict=True)):
        if old == new:
            continue
        while high - low > 1:
            middle = (low + high) // 2
            is_past = price(middle, chosen[new]).time < price(middle, chosen[old]).time
            low, high = (low, middle) if is_past else (middle, high)
        found.append((high, new))
    return found


def _mark_crossovers(ax: Axes, crossovers: list[tuple[int, int]], names: list[str]) -> str:
    """Draw the crossovers, and put them in words."""
    (_, first), *later = crossovers
    if not later:
        return f"{names[first]} is the fastest at every size."
    for size, _ in later:
        ax.axvline(size, color=MUTED, linewidth=0.8, linestyle=":", gid="crossover")
    changes = "".join(f", then {names[i]} from {format_size(size)}" for size, i in later)
    return f"Dotted uprights are crossovers. The fastest is {names[first]}{changes}."
