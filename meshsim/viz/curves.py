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
from meshsim.viz.canvas import all_of, axes_for, describe, legend
from meshsim.viz.colors import CATEGORIES, INK, MUTED
from meshsim.viz.labels import short
from meshsim.viz.measured import band, dots
from meshsim.viz.scales import bandwidth_axis, size_axis, sizes_across, time_axis

_USUALLY_SHOWN = 5
_DASHES = ("-", "--", "-.", ":")  # so that curves which coincide can both be seen
_TIE = 1 + 1e-9

Algorithm = str | Schedule
Pricer = Callable[[int, Algorithm], Estimate]


class _Reading(NamedTuple):
    """What goes up the page: how it comes from a collective, its ranks, a size and a time."""

    plot: str
    of: Callable[[str, int, int, float], float]
    scale: Callable[[Axes], str]  # sets the axis up, and returns its label


def _busbw(collective: str, ranks: int, nbytes: int, time: float) -> float:
    return nbytes / time * bus_factor(collective, ranks) if time else 0.0


_TIME = _Reading("time_by_size", lambda *row: row[-1], time_axis)
_BUSBW = _Reading("bandwidth_by_size", _busbw, bandwidth_axis)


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

    >>> from meshsim import hardware
    >>> time_by_size("all_reduce", hardware("dgx-a100", nodes=4)).get_ylabel()
    'predicted time (us)'

    By default the algorithms are the best of those that "auto" chooses among. `sizes` has the
    smallest and the largest. Of `measured`, the rows for this collective and group size are drawn.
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
    """Draw the same as `time_by_size`, as the bus bandwidth that nccl-tests prints."""
    return _compare(_BUSBW, collective, on, axis, algorithms, sizes, root, measured, ax)


def _compare(
    reading: _Reading,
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
    points = _matching(goal, all_of(measured, Measurement, reading.plot))
    sizes = sizes_across([*_checked_span(span), *(m.nbytes for m in points)])

    def price(nbytes: int, algorithm: Algorithm) -> Estimate:
        return cheapest(goal, nbytes, placement, algorithm)

    chosen = _contenders(price, sizes) if algorithms is None else _checked_algorithms(algorithms)
    estimates = [[price(size, each) for size in sizes] for each in chosen]
    ax = axes_for(ax, 8.5, 4.3)
    key: dict[str, Artist] = {}
    of = partial(reading.of, collective, goal.ranks)
    for i, (algorithm, row) in enumerate(zip(chosen, estimates, strict=True)):
        name = short(algorithm if isinstance(algorithm, str) else algorithm.algorithm)
        name += f" ({i + 1})" * (name in key)
        color, dashes = CATEGORIES[i % len(CATEGORIES)], _DASHES[i % len(_DASHES)]
        values = [of(e.nbytes, e.time) for e in row]
        (key[name],) = ax.plot(sizes, values, color=color, linestyle=dashes, gid=name)
    times = [[e.time for e in row] for row in estimates]
    if placement.topology.calibration:
        fastest = [estimates[best][i] for i, best in enumerate(_fastest(times))]
        ends = [[of(e.nbytes, end) for end in e.interval] for e in fastest]
        key["80% of runs of the fastest"] = band(ax, sizes, ends, MUTED)
    crossovers = _crossovers(price, chosen, sizes, times)
    notes = [_mark(ax, crossovers, list(key))] if len(chosen) > 1 else []
    if points:
        key["measured"] = dots(ax, [(m.nbytes, of(m.nbytes, m.time)) for m in points], INK)
    legend(ax, key)
    groups = len(placement.groups)
    title = (
        f"{collective} among {counted(goal.ranks, 'device')}"
        f"{f', in each of {groups:,} groups at once,' * (groups > 1)} "
        f"on {short(placement.topology.name, 60)}"
    )
    notes.append(f"Lines rest on {estimates[0][0].basis}.")
    describe(ax, title, " ".join(notes), size_axis(ax, sizes), f"predicted {reading.scale(ax)}")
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


def _contenders(price: Pricer, sizes: Sequence[int]) -> list[Algorithm]:
    """Each algorithm that is the fastest at some size, and then those that come closest."""
    names = list(
        dict.fromkeys(each.algorithm for each in alternatives_of(price(sizes[0], "auto")).options)
    )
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
        while old != new and high - low > 1:
            middle = (low + high) // 2
            is_past = price(middle, chosen[new]).time < price(middle, chosen[old]).time
            low, high = (low, middle) if is_past else (middle, high)
        found += [(high, new)] * (old != new)
    return found


def _mark(ax: Axes, crossovers: list[tuple[int, int]], names: list[str]) -> str:
    """Draw the crossovers, and put them in words."""
    (_, first), *later = crossovers
    if not later:
        return f"{names[first]} is the fastest at every size."
    for size, _ in later:
        ax.axvline(size, color=MUTED, linewidth=0.8, linestyle=":", gid="crossover")
    changes = "".join(f", then {names[i]} from {format_size(size)}" for size, i in later)
    return f"Dotted uprights are crossovers. The fastest is {names[first]}{changes}."
