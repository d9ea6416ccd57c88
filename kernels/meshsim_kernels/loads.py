"""From routes to the load on links."""

from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from meshsim_kernels.jit import Floats, Ints, helper, lean_kernel
from meshsim_kernels.routes import Routes

Kinds: TypeAlias = NDArray[np.unsignedinteger[Any]]


@lean_kernel
def add_loads(routes: Routes, amounts: Floats, load: Floats) -> None:
    """Add what each route puts on each link when it carries its amount."""
    for route in range(len(amounts)):
        for j in range(routes.starts[route], routes.starts[route + 1]):
            load[routes.links[j]] += amounts[route] * routes.shares[j]


class Tally(NamedTuple):
    """Loads that are being added up, with a list of the links that have any."""

    load: Floats
    links: NDArray[np.int32]  # in the order in which they were first loaded
    length: Ints  # its one entry is the length of that list


def new_tally(links: int) -> Tally:
    return Tally(np.zeros(links), np.empty(links, np.int32), np.zeros(1, np.int64))


@helper
def _add_to_tally(routes: Routes, amounts: Floats, first: int, stop: int, tally: Tally) -> None:
    """As `add_loads`, for the routes from `first` to `stop`."""
    count = tally.length[0]
    for route in range(first, stop):
        for j in range(routes.starts[route], routes.starts[route + 1]):
            link = routes.links[j]
            added = amounts[route] * routes.shares[j]
            if tally.load[link] == 0 and added > 0:
                tally.links[count] = link
                count += 1
            tally.load[link] += added
    tally.length[0] = count


@helper
def _take_peaks(tally: Tally, bandwidth: Floats, kind: Kinds, peaks: Floats, busiest: Ints) -> None:
    """Find the busiest link of each kind and its time, and empty the tally."""
    for link in tally.links[: tally.length[0]]:
        if tally.load[link] > peaks[kind[link]] * bandwidth[link]:
            peaks[kind[link]] = tally.load[link] / bandwidth[link]
            busiest[kind[link]] = link
        tally.load[link] = 0.0
    tally.length[0] = 0


@lean_kernel
def stage_peaks(
    routes: Routes,
    amounts: Floats,
    stages: Ints,
    bandwidth: Floats,
    kind: Kinds,
    tally: Tally,
    peaks: Floats,
    busiest: Ints,
) -> None:
    """Find the busiest link of kind k in stage s, `busiest[s, k]`, and its time, `peaks[s, k]`.

    Stage s is the routes from `stages[s]` to `stages[s + 1]`. It may have begun in an earlier batch
    of routes, or end in a later one: `tally` carries it over.
    """
    for stage in range(len(stages) - 1):
        first = stages[stage]
        stop = stages[stage + 1]
        _add_to_tally(routes, amounts, max(first, 0), min(stop, len(amounts)), tally)
        if 0 < stop <= len(amounts):
            _take_peaks(tally, bandwidth, kind, peaks[stage], busiest[stage])
