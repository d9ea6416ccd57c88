"""`calibrate`: fitting a device's constants to measured kernels."""

import collections
from collections.abc import Iterable
from typing import Any

import numpy as np

from meshsim.compute.kernels import Kernel, Matmul, kind_of
from meshsim.compute.timing import fitted_terms, seconds, total
from meshsim.compute.work import KernelWork, work_of
from meshsim.errors import FormatError, TopologyError, WorkloadError
from meshsim.topology import DeviceType
from meshsim.topology.device import fit_of, with_fit
from meshsim.topology.kernel_fit import Constants, KernelFit, limits
from meshsim.topology.network import Floats
from meshsim.units import Quantity, format_time, parse_time

FITTED = tuple(name for name in Constants._fields if name not in ("sustained", "interference"))

# Errors of the logarithm of a time. One far past the noise is an outlier, and counts little.
_WIDE_NOISE = 0.5
_MOST_NOISE = 0.05
_LEAST_NOISE = 0.01

_LONG = 300e-6  # seconds: a kernel that is much longer counts twice as much as a short one
_LEAST_WEIGHT = 30  # of all the measurements together, so that even one outweighs the prior


def calibrate(
    device_type: DeviceType, measurements: Iterable[tuple[Kernel, Quantity]]
) -> DeviceType:
    """Fit a device type's constants to kernels that were timed on it.

    Args:
        device_type: Its constants are where the fit starts, or typical ones if it is ideal. Those
            that the measurements say nothing about stay there, as do `sustained` and
            `interference`.
        measurements: Pairs of a kernel and its time in a short burst, in seconds or as text such
            as "41us".

    Returns:
        A device type with the same data sheet, and the fitted constants.

    Raises:
        WorkloadError: If there is no measurement, one is malformed, or most are over twice as
            fast as the data sheet allows or 300 times as slow as expected.
        TopologyError: If it is no device type, or its data sheet lacks a figure that is needed.

    Example:
        >>> from meshsim.compute import estimate
        >>> toy = DeviceType("toy", memory_bandwidth="1TB/s", flops={"bfloat16": 1e14})
        >>> op = Matmul(8192, 8192, 8192)
        >>> estimate(op, calibrate(toy, [(op, "20ms")]))
        <Matmul on toy: predicted 20 ms, arithmetic bound; fitted to 1 kernel of toy>
    """
    if not isinstance(device_type, DeviceType):
        raise TopologyError(
            f"calibrate takes a DeviceType, such as hardware('dgx-h100').device_type(0), "
            f"not {device_type!r}."
        )
    ops, times = _checked(measurements)
    start = fit_of(device_type) or KernelFit({})
    _require_plausible(ops, times, with_fit(device_type, start))
    constants = _fit(_Data(ops, times, device_type), start.constants)
    kernels = collections.Counter(map(kind_of, ops))
    origin = start.measured_on or device_type.name
    return with_fit(device_type, KernelFit(constants._asdict(), origin, kernels))


def _checked(measurements: Iterable[tuple[Kernel, Quantity]]) -> tuple[list[Kernel], Floats]:
    example = "such as [(Matmul(4096, 4096, 4096), 180e-6)]"
    if not isinstance(measurements, Iterable):
        raise WorkloadError(f"measurements are a list of pairs, {example}, not {measurements!r}.")
    ops = []
    times = []
    for index, pair in enumerate(measurements):
        if not (isinstance(pair, tuple | list) and len(pair) == 2 and isinstance(pair[0], Kernel)):
            raise WorkloadError(
                f"measurements are pairs of a kernel and its seconds, {example}, "
                f"and number {index} is {pair!r}."
            )
        try:
            time = parse_time(pair[1])
        except FormatError as error:
            raise WorkloadError(f"measurement {index}, of {pair[0]}: {error}") from None
        if time == 0:
            raise WorkloadError(f"measurement {index}, of {pair[0]}: a time must be above zero.")
        ops.append(pair[0])
        times.append(time)
    if not ops:
        raise WorkloadError(f"calibrate needs at least one measurement, {example}.")
    return ops, np.array(times)


def _require_plausible(ops: list[Kernel], times: Floats, device: DeviceType) -> None:
    """A cache can let a few kernels beat the data sheet, but not most of them, and not by much."""
    ideal = with_fit(device, None)
    if np.median([seconds(op, ideal) for op in ops] / times) > 2:
        raise WorkloadError(
            f"most of these kernels took less than half of what the data sheet of {device.name} "
            "allows. Check its FLOP/s and bandwidth, and that the timer waited for the device."
        )
    slowdown = np.median(times / [max(seconds(op, device), 1e-6) for op in ops])
    if slowdown > 300:
        raise WorkloadError(
            f"these kernels took {slowdown:,.0f} times as long as expected on {device.name}, with "
            f"a median of {format_time(float(np.median(times)))}. Times are in seconds."
        )


class _Data:
    """The measurements as one array of work for each kind of kernel."""

    def __init__(self, ops: list[Kernel], times: Floats, device: DeviceType) -> None:
        works = [work_of(op, device) for op in ops]
        self.times = times
        self.groups: list[tuple[list[int], KernelWork]] = []
        for kind in dict.fromkeys(map(type, works)):
            rows = [i for i, work in enumerate(works) if type(work) is kind]
            columns: Any = np.array([works[i] for i in rows], float).T
            self.groups.append((rows, kind(*columns)))
        # Long kernels and matmuls are where a program's time goes.
        is_matmul = np.array([isinstance(op, Matmul) for op in ops])
        self.weights = (1 + times / (times + _LONG)) * np.where(is_matmul, 2, 1)
        self.weights *= max(1, _LEAST_WEIGHT / self.weights.sum())

    def errors(self, constants: Constants) -> Floats:
        """The logarithm of predicted over measured."""
        predicted = np.empty_like(self.times)
        for rows, work in self.groups:
            predicted[rows] = total(fitted_terms(work, constants))
        return np.log(np.maximum(predicted, 1e-15) / self.times)


def _fit(data: _Data, prior: Constants) -> Constants:
    """The most probable constants, with Cauchy noise and a log-normal belief about each."""
    from scipy.optimize import least_squares

    at_prior = data.errors(prior)

    def matters(name: str) -> bool:
        halved = prior._replace(**{name: getattr(prior, name) / 2})
        return not np.array_equal(data.errors(halved), at_prior)

    names = [name for name in FITTED if matters(name)]
    if not names:
        return prior
    believed = np.log([getattr(prior, name) for name in names])
    spread = np.array([0.5 if name.endswith("efficiency") else 1.0 for name in names])
    least, most = np.array([limits(name) for name in names]).T
    with np.errstate(divide="ignore"):
        low = np.log(least)
        high = np.log(most)

    def constants_at(logs: Floats) -> Constants:
        values = np.clip(np.exp(logs), least, most)
        return prior._replace(**dict(zip(names, values.tolist(), strict=True)))

    def residuals(logs: Floats, noise: float) -> Floats:
        errors = data.errors(constants_at(logs))
        misfit = np.sign(errors) * np.sqrt(data.weights * np.log1p((errors / noise) ** 2))
        return np.concatenate([misfit, (logs - believed) / spread])

    # From far away every kernel looks like an outlier, so the noise starts wide and then narrows.
    logs = np.clip(believed, low + 1e-3, high - 1e-3)
    noise = _WIDE_NOISE
    for _ in range(3):
        logs = least_squares(residuals, logs, bounds=(low, high), args=(noise,), ftol=1e-6).x
        typical_error = np.median(np.abs(data.errors(constants_at(logs))))
        noise = float(np.clip(typical_error, _LEAST_NOISE, _MOST_NOISE))
    return constants_at(logs)
