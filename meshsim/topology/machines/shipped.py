"""The calibrations that come with meshsim: a part for each chip, and one for each fabric."""

import functools
import json
from pathlib import Path
from typing import Any

from meshsim.topology.calibration import Calibration
from meshsim.topology.parameters import FITTED

FILE = Path(__file__).with_name("calibrations.json")  # benchmarks/fit_machines.py writes it

# The rest of the built-in machines are named after their chips.
_CHIPS = {
    "dgx-1": "v100",
    "dgx-a100": "a100",
    "dgx-a100-40gb": "a100",
    "aws-p4d": "a100",
    "dgx-h100": "h100",
    "aws-p5": "h100",
    "h800": "h100",
    "dgx-h200": "h200",
    "gh200-slingshot": "gh200",
    "dgx-b200": "b200",
    "gb200-nvl72": "gb200",
    "tpu-v4": "tpu-v5e",
    "tpu-v5p": "tpu-v5e",
    "tpu-v6e": "tpu-v5e",
}


def chip_of(machine: str) -> str:
    """The chip whose library part a built-in machine has."""
    return _CHIPS.get(machine, machine)


@functools.cache
def shipped() -> Any:
    return json.loads(FILE.read_text(encoding="utf-8"))


def calibration_of(chip: str | None, fabric: str | None, borrowed: bool = False) -> Calibration:
    """With no chip, the library's typical values. If `borrowed`, the evidence stays behind."""
    saved = dict(shipped()["chips"][chip] if chip else {"library": "nccl"})
    typical = {name: each.typical for name, each in FITTED[saved["library"]].items()}
    network = shipped()["fabrics"][fabric] if fabric else {"parameters": {}, "measurements": 0}
    saved["parameters"] = typical | saved.get("parameters", {}) | network["parameters"]
    saved["fabric_measurements"] = network["measurements"]
    if borrowed or not chip:
        saved |= {"measurements": 0, "coverage": {}, "error_before": None, "error_after": None}
    labels = {"version": shipped()["version"], "chip": chip, "fabric": fabric, "unfixed": ()}
    return Calibration._from_json(saved | labels)
