"""The record of a device's fit: the constants of its kernels' times, and the evidence for them."""

import math
import numbers
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from meshsim.errors import TopologyError, unknown, whole_number

KINDS = ("matmul", "prefill", "decode", "memory_bound")


class Constants(NamedTuple):
    """Each with a typical value. compute/timing.py has the formula that uses them."""

    # Seconds that even an empty kernel takes.
    launch: float = 2e-6  # of a memory-bound kernel
    matmul_launch: float = 2.5e-6
    attention_launch: float = 1e-5

    # Shares of the data sheet's FLOP/s.
    matmul_efficiency: float = 0.75  # on the tensor cores
    vector_efficiency: float = 0.8  # off them, in 32 bits or more
    attention_efficiency: float = 0.6
    narrow_efficiency: float = 0.85  # what is left each time that the dtype halves below 16 bits

    # Shares of the data sheet's memory bandwidth.
    memory_efficiency: float = 0.88  # streaming through memory in order
    operand_efficiency: float = 0.8  # reading a matmul's operands tile by tile

    # Work besides the products. A cost in FLOPs is the time of so many 16-bit FLOPs at the peak.
    idle_tiles: float = 40.0  # the tiles that the last, partly filled wave has room for
    output_flops: float = 250.0  # to start, convert and store one element of a matmul's result
    softmax_flops: float = 400.0  # to exponentiate one score
    query_flops: float = 200_000.0  # to start and finish one query of one head
    prepare_passes: float = 2.0  # over the activations, to quantise or rotate them

    # Short kernels on their own cannot show these two.
    sustained: float = 0.9  # the share of the arithmetic rate that a long load keeps
    interference: float = 0.2  # the share of its speed that compute loses beside communication


def limits(name: str) -> tuple[float, float]:
    """The least and the most that a constant can be."""
    if name.endswith("efficiency") or name == "sustained":
        return 0.001, 1.0
    if name == "interference":
        return 0.0, 0.999
    return 0.0, math.inf


def _checked(constants: Mapping[str, float]) -> Constants:
    if not isinstance(constants, Mapping):
        raise TopologyError(f"a fit maps names to constants, and {constants!r} is no mapping.")
    for name, value in constants.items():
        if name not in Constants._fields:
            raise TopologyError(unknown("kernel constant", name, Constants._fields))
        least, most = limits(name)
        is_number = isinstance(value, numbers.Real) and not isinstance(value, bool)
        if not (is_number and math.isfinite(value) and least <= value <= most):
            span = f"from {least:g} to {most:g}" if most < math.inf else f"of at least {least:g}"
            raise TopologyError(f"the constant {name} must be a number {span}, not {value!r}.")
    return Constants(**{name: float(value) for name, value in constants.items()})


@dataclass(frozen=True, init=False, repr=False)
class KernelFit:
    """Constants, the device that they first came from, and how many kernels vouch for them here.

    >>> fit = KernelFit({"launch": 4e-6}, "h100", {"matmul": 200})
    >>> fit.constants.launch, fit.kernels, fit.borrowed().kernels
    (4e-06, {'matmul': 200}, {})
    """

    constants: Constants
    measured_on: str | None  # None if they were set by hand
    _kernels: tuple[tuple[str, int], ...]

    def __init__(
        self,
        constants: Mapping[str, float],
        measured_on: str | None = None,
        kernels: Mapping[str, int] | None = None,
    ) -> None:
        counts = dict(kernels or {})
        for kind in counts:
            if kind not in KINDS:
                raise TopologyError(unknown("kind of kernel", kind, KINDS))
        rows = [
            (kind, whole_number(counts[kind], f"the count of {kind} kernels", TopologyError))
            for kind in KINDS
            if kind in counts
        ]
        object.__setattr__(self, "constants", _checked(constants))
        object.__setattr__(self, "measured_on", str(measured_on) if measured_on else None)
        object.__setattr__(self, "_kernels", tuple(rows))

    @property
    def kernels(self) -> dict[str, int]:
        """By kind, how many measured kernels of this very device the constants were fitted to."""
        return dict(self._kernels)

    def borrowed(self) -> "KernelFit":
        """The constants carry over to another device, but the evidence for them does not."""
        return KernelFit(self.constants._asdict(), self.measured_on)

    def _as_json(self) -> dict[str, Any]:
        constants = self.constants._asdict()
        return {"constants": constants, "measured_on": self.measured_on, "kernels": self.kernels}

    def __repr__(self) -> str:
        return f"KernelFit({self.constants._asdict()}, {self.measured_on!r}, {self.kernels})"
