"""What a search for serving plans returns."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, overload

from meshsim.inference.service import Service
from meshsim.inference.serving import Serving
from meshsim.sweeps.running import SEARCH_INTERRUPTED
from meshsim.sweeps.table import Record, Tabular, View
from meshsim.units import format_size, format_time

_MOST_SHOWN = 20
_SIZES = ("dp", "tp", "pp", "ep")
_HEADER = (
    "#",
    *_SIZES,
    "GPUs",
    "concurrency",
    "ttft",
    "tpot",
    "tokens/s/GPU",
    "tokens/s/user",
    "memory",
)
_COLUMNS = (
    *(*_SIZES, "expert_tp", "devices", "concurrency", "ttft", "tpot"),
    *("tokens_per_second", "tokens_per_second_per_gpu", "tokens_per_second_per_user", "memory"),
)


class Limits(NamedTuple):
    """In seconds. Infinity is none."""

    ttft: float
    tpot: float

    def excess(self, point: Serving) -> float:
        """It meets them if this is at most 1."""
        return max(point.ttft / self.ttft, point.tpot / self.tpot)


@dataclass(frozen=True, repr=False)
class Ranking(Tabular, Sequence[Serving]):
    """The points that fit and meet the limits, by most tokens a second for each GPU.

    It is a sequence of `Serving`, and it displays and converts like a `Table`.

    Attributes:
        closest: If it is empty, the point that misses the limits by least or, if none fits, the one
            that needs the least memory. Otherwise None.
        considered: How many points were priced.
        interrupted: Whether Ctrl-C stopped the search.
    """

    _service: Service
    _limits: Limits
    _points: Sequence[Serving]
    closest: Serving | None
    considered: int
    interrupted: bool

    @property
    def front(self) -> "Ranking":
        """The points that no other beats in tokens a second both for each GPU and for each user."""
        front: list[Serving] = []
        for point in sorted(self._points, key=merit):
            if not front or point.tpot < front[-1].tpot:
                front.append(point)
        return replace(self, _points=front)

    @property
    def columns(self) -> tuple[str, ...]:
        """The keys of each record: the sizes of the plan, and the predictions."""
        return _COLUMNS

    def to_records(self) -> list[Record]:
        """List the points as plain data.

        Returns:
            A new dict for each point, with the keys of `columns`, in seconds and bytes.
        """
        return [record_of(point) for point in self._points]

    def __len__(self) -> int:
        return len(self._points)

    @overload
    def __getitem__(self, key: int) -> Serving: ...
    @overload
    def __getitem__(self, key: slice) -> "Ranking": ...
    def __getitem__(self, key: int | slice) -> "Serving | Ranking":
        if isinstance(key, slice):
            return replace(self, _points=self._points[key])
        if self.closest:
            raise IndexError(self._nothing_does(self.closest))
        return self._points[key]

    def _view(self, most: int = _MOST_SHOWN) -> View:
        rows = [
            (
                str(place),
                *(str(getattr(point.plan, size)) for size in _SIZES),
                *(f"{count:,}" for count in (point.devices, point.concurrency)),
                *map(format_time, (point.ttft, point.tpot)),
                f"{point.tokens_per_second_per_gpu:,.1f}",
                f"{point.tokens_per_second_per_user:,.1f}",
                format_size(point.memory.total),
            )
            for place, point in enumerate(self._points[:most], start=1)
        ]
        notes = []
        if len(self) > len(rows):
            notes.append(f"... and {len(self) - len(rows):,} more.")
        if self.closest:
            notes.append(self._nothing_does(self.closest))
        if self.interrupted:
            notes.append(SEARCH_INTERRUPTED)
        return View(_HEADER, rows, ">" * len(_HEADER), notes or ([] if rows else ["No points."]))

    def _nothing_does(self, closest: Serving) -> str:
        which = f"The closest is {closest.plan} at a concurrency of {closest.concurrency:,}"
        if not closest.fits:
            kind = max(closest.memory, key=closest.memory.__getitem__)
            return (
                f"No plan fits {self._service}. {which}, which needs "
                f"{format_size(closest.memory.total)} of a device's {format_size(closest.capacity)}"
                f", with {format_size(closest.memory[kind])} for {kind}. Use more devices, or a "
                "narrower dtype."
            )
        misses = [
            f"a {name} of {format_time(getattr(closest, name))} against {format_time(limit)}"
            for name, limit in self._limits._asdict().items()
            if getattr(closest, name) > limit
        ]
        return (
            f"No plan meets the limits for {self._service}. {which}, with {' and '.join(misses)}."
        )


def merit(point: Serving) -> tuple[float, float, int]:
    return -point.tokens_per_second_per_gpu, point.tpot, point.memory.total


def record_of(point: Serving) -> Record:
    cells = vars(point.plan) | point._asdict()
    cells |= {"devices": point.devices, "concurrency": point.concurrency}
    return {column: cells[column] for column in _COLUMNS}


def service_of(ranking: Ranking) -> Service:
    return ranking._service


def limits_of(ranking: Ranking) -> Limits:
    return ranking._limits
