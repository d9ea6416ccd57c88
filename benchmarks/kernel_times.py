"""Reading a CSV of measured kernels, for fit_kernels.py and kernel_accuracy.py."""

import csv
from collections import defaultdict
from pathlib import Path
from typing import NamedTuple

import meshsim as ms
from meshsim.compute import Attention, Matmul, MemoryBound, calibrate
from meshsim.compute.kernels import Kernel
from meshsim.topology import DeviceType
from meshsim.topology.device import with_fit

MACHINES = {
    "v100": "dgx-1",
    "a100": "dgx-a100",
    "h100": "dgx-h100",
    "h200": "dgx-h200",
    "b200": "dgx-b200",
    "gb200": "gb200-nvl72",
    "mi300x": "mi300x",
}

# It is in no built-in machine. From stas00/ml-engineering at 0074473, compute/accelerator/README.md
L40S = DeviceType("l40s", "48GB", "0.86TB/s", {"bfloat16": 362e12, "float8_e4m3fn": 733e12})

# These reach a third to a half of the bandwidth. A MemoryBound stands for a well-written kernel.
OLD_KERNELS = ("vidur_rmsnorm", "vidur_swiglu")


class Row(NamedTuple):
    op: Kernel
    seconds: float
    source: str


def _kernel(row: dict[str, str]) -> Kernel:
    def sizes(*names: str) -> list[int]:
        return [int(row[name]) for name in names]

    if row["op"] == "matmul":
        return Matmul(*sizes("m", "n", "k"), row["dtype"], *sizes("batch"))
    if row["op"] == "memory_bound":
        return MemoryBound(*sizes("nbytes"))
    shape = sizes("batch", "heads", "seq", "head_dim", "kv_heads", "kv_seq")
    return Attention(*shape, causal=row["causal"] == "1", dtype=row["dtype"])


def read(path: Path) -> dict[str, list[Row]]:
    """The rows of each device."""
    rows = defaultdict(list)
    with path.open(encoding="utf-8", newline="") as file:
        for row in csv.DictReader(file):
            if not row["source"].startswith(OLD_KERNELS):
                seconds = float(row["time_us"]) * 1e-6
                rows[row["device"]].append(Row(_kernel(row), seconds, row["source"]))
    return {device: rows[device] for device in (*MACHINES, "l40s") if device in rows}


def fit(device: str, rows: list[Row]) -> DeviceType:
    """Calibrate from the data sheet alone, so that no earlier fit leaks in."""
    sheet = L40S if device == "l40s" else ms.hardware(MACHINES[device]).device_type(0)
    return calibrate(with_fit(sheet, None), [(row.op, row.seconds) for row in rows])
