"""Finding the parameters that best explain measured times.

It minimises a robust loss on log(predicted / measured), plus a pull towards what was believed
before. That pull is what decides the parameters that the measurements say nothing about.
"""

import collections
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from meshsim.cost.candidates import Candidates
from meshsim.cost.measurements import Measurement
from meshsim.support.progress import ProgressBar
from meshsim.topology.network import Floats, Ints

# How far independent runs of one machine are apart, at small sizes and from 64 MiB up.
_NOISE_SMALL, _NOISE_LARGE = 0.08, 0.025
_NOISE_ACROSS_NODES = 1.3  # times that
# The rows of one source err together, so each counts for less if it has more than this many.
_ROWS_A_SOURCE = 60
_MOST_WEIGHT = 3
# Taking the fastest protocol has kinks that trap a fit, so it starts with a smooth minimum, and a
# loss that is less ready to call a row an outlier. Each stage is (sharpness, outlier threshold).
# Smoothing can mislead too, so the fit is also tried from each later stage.
_STAGES = ((8.0, 4.0), (40.0, 1.5), (1000.0, 0.7))
_OUT_OF_ORDER = 0.05  # by this much counts as one deviation
_NUDGE = 1e-6
_NEGLIGIBLE = 1e-3  # an option with this weight in the smooth minimum


class Unknowns(NamedTuple):
    """The logarithms of some parameters, as one vector x."""

    columns: Mapping[str, Ints]  # by name and then by measurement, its place in x
    start: Floats
    most: Floats
    pull: Floats  # a matrix: pull @ (x - start) is how many deviations x is from the beliefs
    given: Mapping[str, float]  # constants that are not fitted
    rising: Sequence[int] = ()  # places in x, each of which is to be no less than the one before


class Solution(NamedTuple):
    x: Floats
    deviation: Floats  # the standard deviation that is left of each
    cost: float


def _weights(measurements: Sequence[Measurement]) -> tuple[Floats, Floats]:
    """Each row's noise, and how much it counts."""
    sizes = np.log2([max(1, m.nbytes) for m in measurements])
    noise = np.interp(sizes, (20, 26), (_NOISE_SMALL, _NOISE_LARGE))
    noise *= np.where([m.nodes > 1 for m in measurements], _NOISE_ACROSS_NODES, 1)
    counts = collections.Counter(m.source for m in measurements)
    rows = np.array([counts[m.source] for m in measurements])
    return noise, np.sqrt(np.minimum(_MOST_WEIGHT, _ROWS_A_SOURCE / rows))


def _distinct(candidates: Candidates, places: Ints) -> tuple[Ints, Ints]:
    """The first of each set of measurements that share a prediction, and the set of each one."""
    cases = np.vstack([candidates.first_alike, places])
    _, firsts, case = np.unique(cases, axis=1, return_index=True, return_inverse=True)
    in_order = np.sort(firsts)
    return in_order, np.searchsorted(in_order, firsts[case.ravel()])


def solve(candidates: Candidates, unknowns: Unknowns, progress: bool = False) -> Solution:
    from scipy.optimize import least_squares  # slow to import, and only needed here

    columns, start, most, pull, given, rising = unknowns
    order = -np.diff(np.eye(len(start))[list(rising)], axis=0) / _OUT_OF_ORDER
    measured = np.log([m.time for m in candidates.measurements])
    noise, weight = _weights(candidates.measurements)
    places = np.array(list(columns.values()))
    rows = np.arange(len(measured))
    firsts, case = _distinct(candidates, places)
    priced = candidates.of_rows(firsts)
    priced_places = places[:, firsts]
    bar = ProgressBar("fitting", len(_STAGES), progress)
    tries: list[Solution] = []

    def values(logs: Floats) -> dict[str, Any]:
        return dict(given) | dict(zip(columns, np.exp(logs), strict=True))

    def misfit(among: Candidates, logs: Floats, sharpness: float, threshold: float) -> Floats:
        z = (among.log_times(values(logs), sharpness)[..., case] - measured) / noise
        # Cauchy's loss, as a residual whose square is that loss.
        return np.asarray(np.sign(z) * threshold * np.sqrt(np.log1p((z / threshold) ** 2) * weight))

    def residuals(x: Floats, *stage: float) -> Floats:
        bar.show(len(tries))
        beliefs = pull @ (x - start), np.maximum(order @ x, 0)
        return np.concatenate([misfit(priced, x[priced_places], *stage), *beliefs])

    def jacobian(x: Floats, sharpness: float, threshold: float) -> Floats:
        """A row depends on one parameter of each name, so all of one name are nudged together."""
        nudges = _NUDGE * np.eye(len(places), len(places) + 1)
        logs = x[priced_places]
        near = priced.contenders(values(logs), within=_NEGLIGIBLE ** (-1 / sharpness))
        around = misfit(near, logs[:, None] - nudges[..., None], sharpness, threshold)
        slopes = np.zeros((len(measured), len(x)))
        slopes[rows, places] = (around[-1] - around[:-1]) / _NUDGE
        return np.vstack([slopes, pull, order * (order @ x > 0)[:, None]])

    def descend(stages: Sequence[tuple[float, float]]) -> Solution:
        x = np.minimum(start, most)
        bounds = (start - 12, np.minimum(start + 12, most))
        scale = 1 / np.abs(pull).max(axis=0)
        for stage in stages:
            found = least_squares(
                residuals, x, jacobian, bounds, x_scale=scale, ftol=1e-5, max_nfev=80, args=stage
            )
            x = found.x
        return Solution(x, np.sqrt(np.diag(np.linalg.inv(found.jac.T @ found.jac))), found.cost)

    with bar:
        for first in range(len(_STAGES)):
            tries.append(descend(_STAGES[first:]))
        bar.finish()
    return min(tries, key=lambda solution: solution.cost)
