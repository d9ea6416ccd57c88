"""Devices, and the kinds of chip that they are."""

import math
import numbers
import re
from collections.abc import Hashable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from meshsim.errors import TopologyError, whole_number
from meshsim.topology.kernel_fit import KernelFit
from meshsim.units import Quantity, parse_bandwidth, parse_size

_NAME = re.compile(r"\w[\w.\- ]*")


def _checked_name(name: object) -> str:
    if not (isinstance(name, str) and _NAME.fullmatch(name)):
        raise TopologyError(
            f"a device type is named with letters, digits, '.', '-' and spaces, not {name!r}. "
            "For text such as 'h100:3', use Device.parse."
        )
    return name


@dataclass(frozen=True, init=False, repr=False)
class DeviceType:
    """A kind of chip: its data sheet, and the constants of its kernels' times.

    A figure that is left out is not known, which matters only to what needs it.

    Args:
        name: Letters, digits, ".", "-" and spaces, such as "h100".
        memory: Its capacity, in bytes or as text such as "80GB".
        memory_bandwidth: The peak, in bytes a second or as text such as "3.35TB/s".
        flops: The peak dense FLOP/s, by dtype name.
        fit: Constants to set by hand, by name, with typical values for the rest. Without any the
            device is an ideal roofline. `compute.calibrate` fits them to measurements.

    Raises:
        TopologyError: If the name, a rate of FLOP/s or a constant is bad.
        FormatError: If the memory or its bandwidth cannot be read.

    Example:
        >>> DeviceType("toy", "16GB", "1TB/s", flops={"bfloat16": 1e14}).memory
        16000000000
    """

    name: str
    memory: int | None
    memory_bandwidth: float | None
    _flops: tuple[tuple[str, float], ...]
    _fit: KernelFit | None

    def __init__(
        self,
        name: str,
        memory: Quantity | None = None,
        memory_bandwidth: Quantity | None = None,
        flops: Mapping[str, float] | None = None,
        fit: KernelFit | Mapping[str, float] | None = None,
    ) -> None:
        if not isinstance(flops, Mapping | None):
            raise TopologyError(f"flops maps dtype names to FLOP/s, and {flops!r} is no mapping.")
        rates = dict(flops or {})
        for dtype, rate in rates.items():
            if not (isinstance(rate, numbers.Real) and 0 < float(rate) < math.inf):
                raise TopologyError(f"the FLOP/s of {dtype} must be above zero, not {rate!r}.")
        bandwidth = None if memory_bandwidth is None else parse_bandwidth(memory_bandwidth)
        object.__setattr__(self, "name", _checked_name(name))
        object.__setattr__(self, "memory", None if memory is None else parse_size(memory))
        object.__setattr__(self, "memory_bandwidth", bandwidth)
        rows = sorted((str(dtype), float(rate)) for dtype, rate in rates.items())
        object.__setattr__(self, "_flops", tuple(rows))
        if isinstance(fit, Mapping) and not fit:
            fit = None  # as the `constants` of an ideal device are
        elif not isinstance(fit, KernelFit | None):
            fit = KernelFit(fit)
        object.__setattr__(self, "_fit", fit)

    @property
    def flops(self) -> dict[str, float]:
        """Peak FLOP/s by dtype name."""
        return dict(self._flops)

    @property
    def constants(self) -> dict[str, float]:
        """The constants of its kernels' times by name. An ideal device has none."""
        return self._fit.constants._asdict() if self._fit else {}

    def _with_constants(self, **changes: float) -> "DeviceType":
        """The same with some constants changed. An ideal device gets typical ones for the rest."""
        fit = self._fit or KernelFit({})
        return with_fit(self, KernelFit(self.constants | changes, fit.measured_on, fit.kernels))

    @cached_property
    def _memo(self) -> dict[Hashable, Any]:
        """Where higher layers keep what they derive from this device type."""
        return {}

    def __reduce__(self) -> tuple[Any, ...]:
        return DeviceType, (self.name, self.memory, self.memory_bandwidth, self.flops, self._fit)

    def __repr__(self) -> str:
        sheet = f"{self.name!r}, {self.memory}, {self.memory_bandwidth}, {self.flops}"
        return f"DeviceType({sheet}, {self._fit})" if self._fit else f"DeviceType({sheet})"


DEFAULT_TYPE = DeviceType("cpu")


@dataclass(frozen=True, order=True, init=False, repr=False)
class Device:
    """One device. Devices sort by type, and then by ordinal.

    Args:
        type: Its kind of chip, of which only the name is kept. The default is that of the
            devices of a generic shape.
        ordinal: Its rank in its topology, not in its host.

    Raises:
        TopologyError: If the name is not that of a device type, or the ordinal is negative.

    Example:
        >>> Device.parse("h100:3") == Device("h100", 3), str(Device())
        (True, 'cpu:0')
    """

    type: str
    ordinal: int

    def __init__(self, type: str | DeviceType = DEFAULT_TYPE.name, ordinal: int = 0) -> None:
        name = type.name if isinstance(type, DeviceType) else _checked_name(type)
        object.__setattr__(self, "type", name)
        object.__setattr__(self, "ordinal", whole_number(ordinal, "an ordinal", TopologyError, 0))

    @classmethod
    def parse(cls, text: str) -> "Device":
        """Read a device as `str` writes it.

        Args:
            text: "type:ordinal", or a type alone for ordinal 0.

        Returns:
            The device that it names.

        Raises:
            TopologyError: If the text has another form.
        """
        match = re.fullmatch(r"([^:]+)(?::(\d{1,18}))?", str(text).strip())
        if not match:
            raise TopologyError(f"a device is written like 'h100:3', not {text!r}.")
        return cls(match[1], int(match[2] or 0))

    def __str__(self) -> str:
        return f"{self.type}:{self.ordinal}"

    def __repr__(self) -> str:
        return f"Device({self.type!r}, {self.ordinal})"


def device_of(*values: object) -> Device | None:
    """Find where some values live.

    Args:
        *values: Devices, things with a `device` attribute, and lists or tuples of them. Anything
            else is passed over.

    Returns:
        The device of the first that lives on one, or None.

    Example:
        >>> device_of(1.0, [None, Device("h100", 3)])
        Device('h100', 3)
    """
    found: object
    for value in values:
        if isinstance(value, list | tuple):
            found = device_of(*value)
        else:
            found = getattr(value, "device", value)
        if isinstance(found, Device):
            return found
    return None


# What other packages may ask of a device type. Methods would be promised to users too.


def fit_of(device: DeviceType) -> KernelFit | None:
    """The constants of its kernels' times, with their evidence. An ideal device has none."""
    return device._fit


def with_fit(device: DeviceType, fit: KernelFit | None) -> DeviceType:
    """The same data sheet with another fit or, with None, as an ideal roofline."""
    return DeviceType(device.name, device.memory, device.memory_bandwidth, device.flops, fit)


def fit_origin(device: DeviceType) -> str | None:
    """The device that the constants first came from, which may be this one. None if ideal."""
    if device._fit is None:
        return None
    return device._fit.measured_on or device.name


def device_memo(device: DeviceType) -> dict[Hashable, Any]:
    """Where to keep what is derived from a device type, so that it dies with it."""
    return device._memo
