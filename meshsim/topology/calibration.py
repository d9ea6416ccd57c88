"""The calibration record: what a library and a fabric add to ideal links, and the evidence."""

import math
import numbers
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

from meshsim.errors import TopologyError, counted, unknown, whole_number
from meshsim.topology.parameters import FITTED, HELD, NOT_IN_VERSION_1, with_held

VERSION = 2
FABRICS = {"infiniband": "InfiniBand", "roce": "RoCE", "efa": "EFA", "slingshot": "Slingshot"}


def checked_fabric(name: object) -> str | None:
    if name is not None and not (isinstance(name, str) and name in FABRICS):
        raise TopologyError(unknown("fabric", name, FABRICS))
    return name


class Coverage(NamedTuple):
    """A collective that was measured, and on how many nodes."""

    collective: str
    fewest_nodes: int
    most_nodes: int


@dataclass(frozen=True)
class Calibration:
    """Parameters of a library and a fabric, and the evidence for them. `calibrate` makes one.

    Attributes:
        library: "nccl" or "xla", which decides what parameters there are.
        coverage: For each collective that was measured: its name, and the fewest and the most
            nodes that it ran on.
        measurements: How many timings it was fitted to. A borrowed one has 0.
        error_before: The median of `abs(predicted / measured - 1)` over those, before the fit.
            None if there were none.
        error_after: The same after the fit.
        unfixed: The parameters that the measurements left near where they started.
        fabric: The kind of network whose published runs it starts from, such as "infiniband".
    """

    library: str
    _values: tuple[tuple[str, float], ...]
    coverage: tuple[Coverage, ...] = ()
    measurements: int = 0
    error_before: float | None = None
    error_after: float | None = None
    unfixed: tuple[str, ...] = ()
    fabric: str | None = None  # the kind of network whose published runs it starts from
    _chip: str | None = None  # that the measurements were of, if they are the published ones
    _fabric_measurements: int = 0

    @property
    def parameters(self) -> dict[str, float]:
        """By name: seconds, bytes a second, or a fraction."""
        return dict(self._values)

    @cached_property
    def _constants(self) -> dict[str, float]:
        return with_held(self.library, self.parameters)

    @property
    def to_measure(self) -> dict[str, tuple[str, ...]]:
        """Runs that would add most, each with the parameters that it would fix."""
        runs: dict[str, tuple[str, ...]] = {}
        for name in self.unfixed:
            shown_by = FITTED[self.library][name].shown_by
            runs[shown_by] = (*runs.get(shown_by, ()), name)
        return dict(sorted(runs.items(), key=lambda run: -len(run[1])))

    def _as_json(self) -> dict[str, Any]:
        return {
            "version": VERSION,
            "library": self.library,
            "chip": self._chip,
            "fabric": self.fabric,
            "measurements": self.measurements,
            "fabric_measurements": self._fabric_measurements,
            "error_before": self.error_before,
            "error_after": self.error_after,
            "coverage": {each.collective: each[1:] for each in self.coverage},
            "unfixed": self.unfixed,
            "parameters": self.parameters,
        }

    @classmethod
    def _from_json(cls, saved: Mapping[str, Any]) -> "Calibration":
        if (library := saved["library"]) not in FITTED:
            raise TopologyError(unknown("library", library, FITTED))
        version = saved.get("version", 1)
        if whole_number(version, "a calibration's version", TopologyError, 1, VERSION) == 1:
            saved = _migrated(saved)
        for name in saved["unfixed"]:
            if name not in FITTED[library]:
                raise TopologyError(unknown("unfixed parameter", name, FITTED[library]))
        return cls(
            library=library,
            _values=_checked_values(library, saved["parameters"]),
            coverage=tuple(
                Coverage(str(collective), _count(fewest), _count(most))
                for collective, (fewest, most) in saved["coverage"].items()
            ),
            measurements=_count(saved["measurements"]),
            error_before=None if saved["error_before"] is None else float(saved["error_before"]),
            error_after=None if saved["error_after"] is None else float(saved["error_after"]),
            unfixed=tuple(saved["unfixed"]),
            fabric=checked_fabric(saved["fabric"]),
            _chip=None if saved["chip"] is None else str(saved["chip"]),
            _fabric_measurements=_count(saved["fabric_measurements"]),
        )

    def __str__(self) -> str:
        return "\n".join([repr(self), *advice_lines(self)])

    def __repr__(self) -> str:
        fitted = counted(self.measurements, "measurement")
        if self.error_before is not None and self.error_after is not None:
            fitted += (
                f", median error {self.error_before:.1%} before and {self.error_after:.1%} after"
            )
        if self.unfixed:
            fitted += f"; {counted(len(self.unfixed), 'parameter')} not fixed"
        fabric = f" on {self.fabric}" if self.fabric else ""
        return f"<Calibration for {self.library}{fabric}: {fitted}>"


def _count(value: object) -> int:
    return whole_number(value, "a count in a calibration", TopologyError, 0)


def _checked_values(library: str, given: Mapping[str, Any]) -> tuple[tuple[str, float], ...]:
    known = FITTED[library] | HELD[library]
    for name, value in given.items():
        if name not in known:
            raise TopologyError(unknown("calibration parameter", name, known))
        most = 1 if known[name].most <= 1 else math.inf
        is_number = isinstance(value, numbers.Real) and 0 <= float(value) <= min(most, 1e300)
        is_divisor = name.endswith(("efficiency", "bytes", "overlap"))
        may_be_zero = name in HELD[library] and not is_divisor
        if not is_number or not (value or may_be_zero):
            limit = "finite" if most == math.inf else f"at most {most:g}"
            raise TopologyError(f"{name} must be above zero and {limit}, not {value!r}.")
    needed = FITTED[library].keys() | given.keys()
    return tuple((name, float(given[name])) for name in known if name in needed)


def _migrated(saved: Mapping[str, Any]) -> dict[str, Any]:
    """It keeps every parameter that it had, and the terms that it lacked are switched off."""
    parameters = saved["parameters"] | NOT_IN_VERSION_1[saved["library"]]
    added = {"unfixed": (), "fabric": None, "chip": None, "fabric_measurements": 0}
    return {**saved, **added, "parameters": parameters}


# What other packages may ask of a calibration. Methods would be promised to users too.


def advice_lines(calibration: Calibration) -> list[str]:
    """What to measure next, to print. There are no lines if every parameter was fixed."""
    lines = [f"  {run}: {', '.join(names)}" for run, names in calibration.to_measure.items()]
    heading = "The measurements could not fix every parameter. Measure next:"
    return [heading, *lines] if lines else []


def constants_of(calibration: Calibration) -> dict[str, float]:
    """All that pricing needs by name: its fitted parameters, and those that are held."""
    return calibration._constants


def fitted_to(calibration: Calibration, across_fabric: bool) -> str:
    """The measurements behind it, in words. The fabric's count if traffic crosses the fabric."""
    words = f"a calibration fitted to {counted(calibration.measurements, 'measurement')}"
    if calibration._chip:
        words += f" of {calibration._chip}"
    if across_fabric and calibration.fabric:
        count = calibration._fabric_measurements
        words += f" and {count:,} published ones across {FABRICS[calibration.fabric]}"
    return words
