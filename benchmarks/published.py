"""The published timings, and fitting the built-in machines to them.

The CSV has the columns source, hardware, nodes, devices_per_node, collective, bytes, time_us and
algorithm. It is other people's data, so it is not part of the project.
"""

import csv
import functools
import statistics
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

import meshsim as ms
from meshsim.cost.candidates import candidates_for
from meshsim.cost.estimates import Estimate
from meshsim.cost.evidence import REGIMES, reach
from meshsim.cost.fitting import estimate_of
from meshsim.cost.placement import Placement, place
from meshsim.cost.solver import Unknowns, solve
from meshsim.topology import Calibration
from meshsim.topology.calibration import FABRICS
from meshsim.topology.machines import machine
from meshsim.topology.machines.shipped import chip_of
from meshsim.topology.parameters import FITTED

LARGE = 2**26
NCCL = FITTED["nccl"]

# Its own notes say that it is a congested cluster, timed from Python.
CONGESTED = "ultrascale_p5"
# Each call of this run took 220 us or more, four times the floor of the other RoCE run. That is one
# site's, so only the rows in which it is under a tenth of the time are fitted. All are scored.
HIGH_FLOOR, HIGH_FLOOR_FROM = "hisohara_mi300x_2n", 2**29
# The CSV names the nearest built-in machine, whose usual fabric may not be the one that was used.
FABRIC_OF_SOURCE = {"gcp_a3ultra_ag": "roce"}

# Chips of one generation run the same kernels, so each starts from the other's fit.
LIKE = {"h200": "h100", "gh200": "h100", "gb200": "b200"}
# Where a chip starts, from the caps on a channel in NCCL 2.30.7 (src/graph/tuning.cc): a tree's on
# more than two nodes over that on two, and LL128's over Simple's.
_GENERATIONS = {
    ("v100",): (0.54, 0.75),
    ("a100",): (0.75, 0.83),
    ("h100", "h200", "gh200"): (0.87, 0.93),
    ("b200", "gb200"): (0.56, 0.57),
}
FROM_NCCL = {
    (name, chip): value
    for chips, values in _GENERATIONS.items()
    for name, value in zip(("tree_efficiency", "ll128_efficiency"), values, strict=True)
    for chip in chips
}
# A parameter's spread between chips or fabrics, between chips of one generation, and that of the
# mean of all, as shares of how far it might be off for a machine of which nothing is known.
BETWEEN, WITHIN, OF_MEAN = 0.7, 0.25, 0.5
NARROW = {"link_efficiency": 0.25, "pcie_efficiency": 0.01, "network_efficiency": 1 / 12}
NARROW |= {"copy_bandwidth": 0.5, "simple_ramp": 0.5, "tree_ramp": 0.5}


class Row(NamedTuple):
    hardware: str
    measurement: ms.Measurement

    @property
    def chip(self) -> str:
        return chip_of(self.hardware)

    @property
    def fabric(self) -> str:
        fabric = FABRIC_OF_SOURCE.get(self.measurement.source) or machine(self.hardware).fabric
        assert fabric
        return fabric

    @property
    def placement(self) -> Placement:
        m = self.measurement
        return place(_ideal(self.hardware, m.nodes, m.devices_per_node), None)

    @property
    def is_fitted(self) -> bool:
        m = self.measurement
        return m.source != CONGESTED and (m.source != HIGH_FLOOR or m.nbytes >= HIGH_FLOOR_FROM)


@functools.cache
def _ideal(name: str, nodes: int, devices: int) -> ms.Topology:
    return machine(name).build(nodes, devices, None, None, 1, None, None)


def read_rows(path: str) -> list[Row]:
    with open(path, newline="", encoding="utf-8") as file:
        return [
            Row(
                row["hardware"],
                ms.Measurement(
                    row["collective"],
                    int(row["nodes"]),
                    int(row["devices_per_node"]),
                    int(row["bytes"]),
                    row["time_us"] + "us",
                    row["algorithm"] or "auto",
                    row["source"],
                ),
            )
            for row in csv.DictReader(file)
        ]


Parts = Mapping[str, dict[str, float]]  # by chip and by fabric, its parameters


def fit(rows: Iterable[Row]) -> Parts:
    """Fit all chips and fabrics at once. Each is pulled towards the others, so they share data."""
    rows = [row for row in rows if row.is_fitted]
    names = (name for name in ms.topology.machine_names() if machine(name).fabric)
    chips = sorted(set(map(chip_of, names)))
    start, pulls = {}, []
    for name, belief in NCCL.items():
        spread = belief.spread * NARROW.get(name, 1)
        start[name, None] = belief.typical
        pulls.append(((name, None), None, OF_MEAN * spread))
        for owner in FABRICS if belief.of_fabric else chips:
            start[name, owner] = FROM_NCCL.get((name, owner), belief.typical)
            share = WITHIN if owner in LIKE else BETWEEN
            pulls.append(((name, owner), (name, LIKE.get(owner)), share * spread))
    index = {key: place for place, key in enumerate(start)}
    pull = np.zeros((len(index), len(index)))
    for row, (key, towards, spread) in enumerate(pulls):
        pull[row, index[key]] = 1 / spread
        if towards:
            pull[row, index[towards]] = -1 / spread

    owners = [(row.chip, row.fabric) for row in rows]
    columns = {
        name: np.array([index[name, both[belief.of_fabric]] for both in owners])
        for name, belief in NCCL.items()
    }
    most = np.log([NCCL[name].most for name, _ in start])
    unknowns = Unknowns(columns, np.log(list(start.values())), most, pull, {})
    found = solve(candidates_for("nccl", ((r.placement, r.measurement) for r in rows)), unknowns)
    parts = defaultdict(dict)
    for (name, owner), value in zip(start, np.exp(found.x), strict=True):
        if owner:
            parts[owner][name] = float(f"{value:.4g}")
    return parts


def estimates(rows: Iterable[Row], parts: Parts | None = None) -> list[Estimate]:
    """What a user would get for each row, with the shipped calibration unless parts are given."""
    placements, found = {}, []
    for row in rows:
        m = row.measurement
        if (key := (row.hardware, m.nodes, m.devices_per_node, row.fabric)) not in placements:
            if parts:
                values = tuple((parts[row.chip] | parts[row.fabric]).items())
                built = row.placement.topology._with(calibration=Calibration("nccl", values))
            else:
                built = ms.hardware(*key[:3], fabric=row.fabric)
            placements[key] = place(built, None)
        found.append(estimate_of(m, placements[key]))
    return found


def score(rows: Iterable[Row], times: Iterable[float], smallest: int = 0) -> float:
    """The mean over sources of each source's median absolute error, in percent."""
    errors = defaultdict(list)
    for (_, m), time in zip(rows, times, strict=True):
        if m.nbytes >= smallest:
            errors[m.source].append(abs(time / m.time - 1))
    return (
        100 * statistics.mean(map(statistics.median, errors.values())) if errors else float("nan")
    )


Predicted = list[tuple[Row, Estimate]]


def folds_of(rows: Sequence[Row]) -> tuple[list[list[Row]], list[list[Row]]]:
    """Each source of the machines that have several, and each machine's largest node count."""
    sources, largest = [], []
    for name in dict.fromkeys(row.hardware for row in rows):
        mine = [r for r in rows if r.hardware == name and r.measurement.source != CONGESTED]
        names = dict.fromkeys(row.measurement.source for row in mine)
        if len(names) > 1:
            sources += [[row for row in mine if row.measurement.source == each] for each in names]
        if len(nodes := {row.measurement.nodes for row in mine}) > 1:
            largest.append([row for row in mine if row.measurement.nodes == max(nodes)])
    return sources, largest


def held_out(rows: Sequence[Row], folds: Sequence[list[Row]]) -> Predicted:
    """Fit everything anew without each fold in turn, and predict the fold."""
    found = []
    for fold in folds:
        left_out = set(map(id, fold))
        parts = fit(row for row in rows if id(row) not in left_out)
        found += zip(fold, estimates(fold, parts), strict=True)
    return found


def intervals(predicted: Predicted) -> dict[str, list[list[float]]]:
    """By reach and regime, the factors on a prediction between which 80% of runs fell.

    It is the narrowest such range that holds the prediction. Each source weighs as the square root
    of its rows, since they err together.
    """
    ratios = defaultdict(lambda: defaultdict(list))
    for row, e in predicted:
        regime = int(np.abs(np.subtract(REGIMES, e._streaming_share)).argmin())
        ratios[reach(e._placement), regime][row.measurement.source].append(
            row.measurement.time / e.time
        )
    found = defaultdict(list)
    for (where, _), sources in sorted(ratios.items()):
        ratio = np.concatenate(list(sources.values()))
        weight = np.concatenate([[len(each) ** -0.5] * len(each) for each in sources.values()])
        order = np.argsort(ratio)
        ratio, upto = ratio[order], np.cumsum(weight[order]) / weight.sum()
        last = np.searchsorted(upto, np.append(0, upto[:-1]) + 0.8)
        enough = last < len(ratio)
        low, high = np.minimum(ratio[enough], 1), np.maximum(ratio[last[enough]], 1)
        best = (high / low).argmin()
        found[where].append([round(float(low[best]), 3), round(float(high[best]), 3)])
    return dict(found)
