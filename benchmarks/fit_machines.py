"""Write the calibrations that ship with meshsim: python benchmarks/fit_machines.py TIMES.csv

The intervals need a fit without each source, which takes some minutes. With --keep-intervals they
stay as they are.
"""

import json
import sys
from typing import Any

import numpy as np
from published import Parts, Row, estimates, fit, folds_of, held_out, intervals, read_rows

import meshsim as ms
from meshsim.cost.evidence import reach
from meshsim.cost.fitting import coverage_of, estimate_of
from meshsim.topology.calibration import FABRICS, VERSION
from meshsim.topology.machines import machine
from meshsim.topology.machines.shipped import FILE, shipped

# The only TPU timings known: jax-ml/scaling-book, sharding.md, on a v5e axis of 4 with no wrap.
TPU_V5E = [
    ms.Measurement("all_gather", 1, 4, "32MiB", "680us"),
    ms.Measurement("all_gather", 1, 4, "128KiB", "8us"),
]
_OF_A_CHIP = ("library", "measurements", "error_before", "error_after", "coverage", "parameters")


def tpu() -> dict[str, Any]:
    slice_ = machine("tpu-v5e").build(1, None, None, None, 1, (8, 4), None)
    calibration = ms.calibrate(slice_, TPU_V5E).calibration
    assert calibration
    return {key: calibration._as_json()[key] for key in _OF_A_CHIP}


def chip(name: str, rows: list[Row], parts: Parts) -> dict[str, Any]:
    mine = [row for row in rows if row.chip == name]
    measured = [row.measurement for row in mine]
    ideal = [estimate_of(row.measurement, row.placement) for row in mine]
    before, after = (
        round(
            np.median([abs(e.time / m.time - 1) for e, m in zip(found, measured, strict=True)]), 5
        )
        for found in (ideal, estimates(mine, parts))
    )
    coverage = {each.collective: each[1:] for each in coverage_of(measured)}
    figures = ("nccl", len(mine), before, after, coverage, parts[name])
    return dict(zip(_OF_A_CHIP, figures, strict=True))


if __name__ == "__main__":
    named = [row for row in read_rows(sys.argv[1]) if row.hardware]
    rows, parts = [row for row in named if row.is_fitted], fit(named)
    reaches = [reach(row.placement) for row in rows]
    across = [row.fabric for row in rows if row.placement.domains > 1]
    chips = {name: chip(name, rows, parts) for name in parts if name not in FABRICS}
    document = {
        "version": VERSION,
        "chips": chips | {"tpu-v5e": tpu()},
        "fabrics": {
            name: {"measurements": across.count(name), "parameters": parts[name]}
            for name in FABRICS
        },
        "measured": {
            where: sorted({r.measurement.collective for r in rows if reach(r.placement) == where})
            for where in sorted(set(reaches))
        },
        "intervals": shipped()["intervals"]
        if "--keep-intervals" in sys.argv
        else intervals(held_out(named, folds_of(named)[0])),
    }
    FILE.write_text(json.dumps(document, indent=1) + "\n")
