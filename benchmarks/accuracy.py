"""Predicted against published times: python benchmarks/accuracy.py TIMES.csv [FOLDER_FOR_PLOTS]

It prints the tables of docs/accuracy.md, and redraws that page's plots if given a folder. It fits
everything anew for each left-out set of rows, which takes about ten minutes.
"""

import statistics
import sys
from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from pathlib import Path

import numpy as np
from accuracy_plots import draw
from published import (
    CONGESTED,
    HIGH_FLOOR,
    LARGE,
    Predicted,
    Row,
    estimates,
    fit,
    folds_of,
    held_out,
    intervals,
    read_rows,
    score,
)
from timing import verdict

import meshsim as ms
from meshsim.cost.estimates import cheapest
from meshsim.cost.fitting import relative_errors
from meshsim.schedules.goal import Goal

NCCL_LAUNCH = 6.6e-6  # of the ring, in NCCL's own model
SIZES = {
    "under 64 KiB": 2**16,
    "64 KiB to 4 MiB": 2**22,
    "4 to 64 MiB": LARGE,
    "from 64 MiB": 2**63,
}
# An all-reduce of 8 GiB, in coreweave/nccl-tests: trays, and GB/s. The second is not in the CSV.
RACKS = ((18, 835), (32, 793), (360, 381))


def alpha_beta(row: Row) -> float:
    """The baseline: a launch cost, then a ring on data-sheet links, or what stands in for one."""
    plain = {"broadcast": "chain", "reduce": "chain", "all_to_all": "direct", "send_recv": "direct"}
    m, placement = row.measurement, row.placement
    goal = Goal(m.collective, placement.ranks, 0, None)
    return NCCL_LAUNCH + cheapest(goal, m.nbytes, placement, plain.get(m.collective, "ring")).time


def scores(predicted: Predicted) -> list[float]:
    """Over all sizes and from 64 MiB, and then the same for the baseline."""
    rows = [row for row, _ in predicted]
    both = [e.time for _, e in predicted], list(map(alpha_beta, rows))
    return [score(rows, times, smallest) for times in both for smallest in (0, LARGE)]


def print_table(title: str, key: Callable[[Row], Hashable], predicted: Predicted) -> None:
    groups = defaultdict(list)
    for row, estimate in predicted:
        groups[key(row)].append((row, estimate))
    print(f"\n| {title} | rows | all sizes | from 64 MiB | baseline | baseline from 64 MiB |")
    print("|---|--:|--:|--:|--:|--:|")
    for label, entries in groups.items():
        cells = ["" if np.isnan(error) else f"{error:.1f}%" for error in scores(entries)]
        print(f"| {label} | {len(entries)} | {' | '.join(cells)} |")


def report(what: str, predicted: Predicted, *targets: float) -> None:
    ours, baseline = np.reshape(scores(predicted), (2, 2))
    for sizes, error, plain, target in zip(
        ("all sizes", "from 64 MiB"), ours, baseline, targets, strict=True
    ):
        verdict(f"{what}, {sizes} (baseline {plain:.1f}%), in %", error, target, at_most=True)


def check_intervals(predicted: Predicted) -> None:
    """Each source is held against intervals that come from the other sources' errors alone."""
    inside, widths = defaultdict(list), []
    for source in dict.fromkeys(row.measurement.source for row, _ in predicted):
        factors = intervals([each for each in predicted if each[0].measurement.source != source])
        for row, e in (each for each in predicted if each[0].measurement.source == source):
            low, high = e._interval_by(factors)
            inside[row.placement.domains > 1].append(low <= row.measurement.time <= high)
            widths.append(high / low)
    for where, hits in (("inside a node", inside[False]), ("across nodes", inside[True])):
        print(f"{np.mean(hits):.1%} of {len(hits):,} left-out runs {where} are in their interval")
    verdict(
        "Left-out runs in their interval, in %", 100 * np.mean(inside[False] + inside[True]), 70
    )
    verdict("Its high end over its low end, median", statistics.median(widths), 1.6, at_most=True)


def check_racks() -> None:
    for trays, measured in RACKS:
        busbw = ms.estimate("all_reduce", "8GiB", ms.hardware("gb200-nvl72", trays)).busbw / 1e9
        label = f"{trays} GB200 trays: {busbw:.0f} GB/s against {measured}, off by %"
        verdict(label, 100 * abs(busbw / measured - 1), 20, at_most=True)


def from_fewer_nodes(rows: Sequence[Row]) -> None:
    """The Slingshot runs are first taken out of the built-in calibration."""
    alps = [m for name, m in rows if name == "gh200-slingshot"]
    parts = fit(row for row in rows if row.hardware not in ("", "gh200-slingshot"))
    unseen = ms.topology.Calibration("nccl", tuple((parts["gh200"] | parts["slingshot"]).items()))
    for name, start in (
        ("the machine", ms.hardware("gh200-slingshot", 32)._with(calibration=unseen)),
        ("a plain cluster", ms.topology.cluster(32, 4, "mesh", "150GB/s", 4, "200Gb/s")),
    ):
        fitted = ms.calibrate(start, [m for m in alps if m.nodes in (2, 8)])
        before, after = (
            100 * np.median(np.abs(relative_errors(each, [m for m in alps if m.nodes == 32])))
            for each in (start, fitted)
        )
        label = f"32 GH200 nodes from 2 and 8, on {name} ({before:.0f}% before), in %"
        verdict(label, after, 15, at_most=True)


def pcie_machines(rows: Sequence[Row]) -> None:
    print("\n| PCIe source | rows | before | after |\n|---|--:|--:|--:|")
    for source in dict.fromkeys(m.source for name, m in rows if not name):
        mine = [m for _, m in rows if m.source == source]
        # Their wiring is unpublished, so take one switch with PCIe 5.0 links.
        devices = max(m.devices_per_node for m in mine)
        blank = ms.topology.cluster(1, devices, link_bandwidth="63GB/s")
        found = ms.calibrate(blank, mine).calibration
        assert found
        print(f"| {source} | {len(mine)} | {found.error_before:.1%} | {found.error_after:.1%} |")


def size_class(row: Row) -> str:
    return next(label for label, limit in SIZES.items() if row.measurement.nbytes < limit)


if __name__ == "__main__":
    every_row = read_rows(sys.argv[1])
    named = sorted(
        (row for row in every_row if row.hardware), key=lambda r: (r.hardware, r.measurement.nbytes)
    )
    shipped = list(zip(named, estimates(named), strict=True))
    fitted = [each for each in shipped if each[0].is_fitted]
    by_source, by_nodes = (held_out(named, folds) for folds in folds_of(named))
    report("Fitted", fitted, 7, 4)
    report("One source left out", by_source, 9, 3.5)
    report("Largest node count left out", by_nodes, 12, 6)
    for what, predicted, targets in (("source", by_source, (9, 3.5)), ("count", by_nodes, (12, 6))):
        rest = [each for each in predicted if each[0].measurement.source != HIGH_FLOOR]
        report(f"One {what} left out, but for {HIGH_FLOOR}", rest, *targets)
    check_intervals(by_source)
    check_racks()
    from_fewer_nodes(every_row)
    print_table("machine", lambda row: row.hardware, fitted)
    print_table("collective", lambda row: row.measurement.collective, fitted)
    print_table("size", size_class, fitted)
    print_table("source left out", lambda r: f"{r.measurement.source} ({r.hardware})", by_source)
    print_table("left out", lambda row: f"{row.hardware}, {row.measurement.nodes} nodes", by_nodes)
    congested = [each for each in shipped if each[0].measurement.source == CONGESTED]
    print_table("never fitted", lambda row: row.measurement.source, congested)
    pcie_machines(every_row)
    if len(sys.argv) > 2:
        draw(Path(sys.argv[2]), fitted, [alpha_beta(row) for row, _ in fitted], by_source)
