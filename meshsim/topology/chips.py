"""The device types of the built-in machines: their data sheets, and the fits that they carry."""

import functools
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import yaml

from meshsim.topology.device import DeviceType, with_fit
from meshsim.topology.kernel_fit import KernelFit

_FOLDER = Path(__file__).with_name("machines")
FITS_FILE = _FOLDER / "kernel_fits.json"  # benchmarks/fit_kernels.py writes it
SUSTAINED_FILE = _FOLDER / "sustained.json"  # short kernels cannot show this constant


class _Source(NamedTuple):
    kernels: str  # the entry of FITS_FILE
    sustained: str  # the entry of SUSTAINED_FILE
    borrowed: bool = False


_SOURCES = {
    "dgx-1": _Source("v100", "a100"),
    "dgx-a100": _Source("a100", "a100"),
    "dgx-a100-40gb": _Source("a100", "a100", borrowed=True),
    "aws-p4d": _Source("a100", "a100", borrowed=True),
    "dgx-h100": _Source("h100", "h100"),
    "aws-p5": _Source("h100", "h100"),
    "h800": _Source("h100", "h100", borrowed=True),
    "dgx-h200": _Source("h200", "h100"),
    "gh200-slingshot": _Source("h100", "h100", borrowed=True),
    "dgx-b200": _Source("b200", "b200"),
    "gb200-nvl72": _Source("gb200", "gb200"),
    "mi300x": _Source("mi300x", "h100"),
    # Each TPU borrows from the GPU that is nearest to it in FLOP/s.
    "tpu-v4": _Source("a100", "a100", borrowed=True),
    "tpu-v5e": _Source("a100", "a100", borrowed=True),
    "tpu-v5p": _Source("a100", "a100", borrowed=True),
    "tpu-v6e": _Source("h100", "h100", borrowed=True),
}

# The data sheets that version 1 of saved topologies holds, by machine: name, GB, TB/s, and the
# TFLOP/s of bfloat16, float16 and float32. They stay as they are when a machine's file changes.
_VERSION_1 = {
    "dgx-1": ("v100", 32, 0.9, None, 125, None),
    "dgx-a100": ("a100", 80, 2.039, 312, 312, 19.5),
    "aws-p4d": ("a100-40gb", 40, 1.555, 312, 312, 19.5),
    "dgx-h100": ("h100", 80, 3.35, 989, 989, 67),
    "dgx-h200": ("h200", 141, 4.8, 989, 989, 67),
    "gh200-slingshot": ("gh200", 96, 4, 989, 989, 67),
    "dgx-b200": ("b200", 180, 8, 2250, 2250, 75),
    "gb200-nvl72": ("gb200", 186, 8, 2500, 2500, 80),
    "mi300x": ("mi300x", 192, 5.3, 1307.4, 1307.4, 163.4),
    "tpu-v4": ("tpu-v4", 32, 1.2, 275, None, None),
    "tpu-v5e": ("tpu-v5e", 16, 0.81, 197, None, None),
    "tpu-v5p": ("tpu-v5p", 96, 2.8, 459, None, None),
    "tpu-v6e": ("tpu-v6e", 32, 1.6, 920, None, None),
}


def from_data_sheet(section: Mapping[str, Any]) -> DeviceType:
    """The ideal device type that the `device` section of a machine file describes."""
    flops = {dtype: float(rate) * 1e12 for dtype, rate in dict(section["tflops"]).items()}
    return DeviceType(section["name"], section["memory"], section["memory_bandwidth"], flops)


@functools.cache
def _devices_in(path: Path) -> Any:
    return json.loads(path.read_text(encoding="utf-8"))["devices"]


def shipped_fit(machine: str) -> KernelFit:
    """The fit of a built-in machine's device."""
    source = _SOURCES[machine]
    saved = _devices_in(FITS_FILE)[source.kernels]
    constants = saved["constants"] | {"sustained": _devices_in(SUSTAINED_FILE)[source.sustained]}
    fit = KernelFit(constants, source.kernels, saved["kernels"])
    return fit.borrowed() if source.borrowed else fit


def upgraded(saved: DeviceType) -> DeviceType:
    """Version 1 saved no fits. A device with a built-in one's data sheet becomes that one."""
    for machine, (name, memory, bandwidth, *rates) in _VERSION_1.items():
        listed = zip(("bfloat16", "float16", "float32"), rates, strict=True)
        flops = {dtype: rate * 1e12 for dtype, rate in listed if rate}
        if saved == DeviceType(name, f"{memory}GB", f"{bandwidth}TB/s", flops):
            document = yaml.safe_load((_FOLDER / f"{machine}.yaml").read_text(encoding="utf-8"))
            current = from_data_sheet(document["device"] | {"memory": saved.memory})
            return with_fit(current, shipped_fit(machine))
    return saved
