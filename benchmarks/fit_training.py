"""Fit what only whole steps can show: python benchmarks/fit_training.py RUNS RECENT_RUNS CONFIGS/

It writes each device's `sustained`, and prints the figures for meshsim/models/software.py.
"""

import json
import sys
from pathlib import Path

import training_recent_fit
import training_recent_runs
from training_runs import fit, read_runs

TARGET = Path(__file__).parents[1] / "meshsim" / "topology" / "machines" / "sustained.json"

if __name__ == "__main__":
    older = fit([run for run in read_runs(sys.argv[1]) if run.device == "a100"])
    print(f"a100 under megatron-2021: {older}")
    devices, (runs, _) = {"a100": older.sustained}, training_recent_runs.read_runs(*sys.argv[2:4])
    for problem in training_recent_fit.PROBLEMS:
        for (owner, name), value in training_recent_fit.fit(problem, runs).items():
            print(f"{owner}: {name}={value}")
            devices |= {owner: value} if name == "sustained" else {}
    TARGET.write_text(json.dumps({"version": 1, "devices": devices}, indent=1) + "\n")
