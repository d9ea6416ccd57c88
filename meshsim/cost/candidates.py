"""Each way in which a library may have run some measurements, as arrays to price at once."""

import collections
from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import fields, replace
from typing import Any, NamedTuple

import numpy as np

from meshsim.cost import library_overheads
from meshsim.cost.measurements import Measurement
from meshsim.cost.options import summaries_offered
from meshsim.cost.placement import Placement
from meshsim.cost.prices import Price
from meshsim.cost.schedule_summary import ScheduleSummary
from meshsim.schedules.goal import Goal
from meshsim.topology.network import Floats, Ints
from meshsim.topology.parameters import with_held

_KINDS = ("link", "pcie", "network")  # a library tells no others apart
_SHARED = ("collective", "kinds", "chunks", "busiest")


class Stacked(NamedTuple):
    """Candidates of one collective and protocol. Each figure of `summary` has an entry for each."""

    protocol: str | None
    summary: ScheduleSummary
    sizes: Floats
    option: Ints  # in order; an option is one algorithm under one protocol, with all its cuts
    row: Ints  # the measurement

    def take(self, which: Ints) -> "Stacked":
        own = (each.name for each in fields(ScheduleSummary) if each.name not in _SHARED)
        figures = {name: getattr(self.summary, name)[which] for name in own}
        rest = (self.sizes[which], self.option[which], self.row[which])
        return Stacked(self.protocol, replace(self.summary, **figures), *rest)


class Candidates(NamedTuple):
    library: str
    measurements: Sequence[Measurement]
    batches: list[Stacked]
    first_alike: Ints  # by measurement, the first one of the same run and size

    def of_rows(self, rows: Ints) -> "Candidates":
        """Those of some measurements, which are given in rising order and numbered anew."""
        kept = [batch.take(np.flatnonzero(np.isin(batch.row, rows))) for batch in self.batches]
        batches = [batch._replace(row=np.searchsorted(rows, batch.row)) for batch in kept]
        measurements = [self.measurements[row] for row in rows]
        return Candidates(self.library, measurements, batches, np.arange(len(rows)))

    def _times(self, batch: Stacked, values: Mapping[str, Any]) -> Floats:
        own = {name: v[..., batch.row] if np.ndim(v) else v for name, v in values.items()}
        overheads = library_overheads.overheads(
            with_held(self.library, own), batch.summary, batch.protocol
        )
        return Price(batch.summary, overheads).by_cut(batch.sizes)

    def contenders(self, values: Mapping[str, Any], within: float) -> "Candidates":
        """The fastest cut of each option that is within a factor of its measurement's best."""
        times = [self._times(batch, values) for batch in self.batches]
        best = np.full(len(self.measurements), np.inf)
        batches = []
        for batch, own in zip(self.batches, times, strict=True):
            np.minimum.at(best, batch.row, own)
        for batch, own in zip(self.batches, times, strict=True):
            fastest = np.lexsort([own, batch.option])[_firsts(batch.option)]
            if len(kept := fastest[own[fastest] <= within * best[batch.row[fastest]]]):
                batches.append(batch.take(kept))
        return self._replace(batches=batches)

    def log_times(self, values: Mapping[str, Any], sharpness: float) -> Floats:
        """By measurement, a smooth minimum over its options. Values have a last axis of those."""
        firsts = [_firsts(batch.option) for batch in self.batches]
        row = np.concatenate([b.row[each] for b, each in zip(self.batches, firsts, strict=True)])
        fastest = [
            np.minimum.reduceat(self._times(batch, values), each, axis=-1)
            for batch, each in zip(self.batches, firsts, strict=True)
        ]
        order = np.argsort(row, kind="stable")
        times = np.log(np.concatenate(fastest, axis=-1))[..., order]
        return np.logaddexp.reduceat(-sharpness * times, _firsts(row[order]), axis=-1) / -sharpness


def _firsts(labels: Ints) -> Ints:
    return np.flatnonzero(np.diff(labels, prepend=-1))


def candidates_for(library: str, runs: Iterable[tuple[Placement, Measurement]]) -> Candidates:
    measurements = []
    series = collections.defaultdict(list)
    firsts: dict[Hashable, int] = {}
    first_alike = []
    for row, (placement, m) in enumerate(runs):
        measurements.append(m)
        first_alike.append(firsts.setdefault((placement, m.collective, m.algorithm, m.nbytes), row))
        series[placement, m.collective, m.algorithm].append(row)
    sizes = np.array([m.nbytes * (m.collective != "barrier") for m in measurements], float)
    alike = collections.defaultdict(list)
    for (placement, collective, algorithm), rows in series.items():
        goal = Goal(collective, placement.ranks, 0, None)
        for summary in summaries_offered(library, goal, placement, algorithm):
            width = 4 ** (((summary.loads.shape[1] - 1).bit_length() + 1) // 2)
            for protocol in library_overheads.protocols(library, summary):
                alike[protocol, collective, width].append((summary, np.array(rows)))
    batches = [_batch(key[0], key[2], listed, sizes) for key, listed in alike.items()]
    return Candidates(library, measurements, batches, np.array(first_alike))


def _batch(
    protocol: str | None, width: int, listed: list[tuple[ScheduleSummary, Ints]], sizes: Floats
) -> Stacked:
    """A candidate for each row and cut. Loads are padded to `width` sets of steps."""
    columns: dict[str, list[Any]] = collections.defaultdict(list)
    for summary, rows in listed:
        cuts, steps, _ = summary.loads.shape
        loads = np.zeros((cuts, width, len(_KINDS)))
        for kind, column in zip(summary.kinds, np.moveaxis(summary.loads, -1, 0), strict=True):
            merged = loads[:, :steps, _KINDS.index(kind) if kind in _KINDS else 0]
            np.maximum(merged, column, out=merged)
        cut = np.tile(np.arange(cuts), len(rows))
        columns["cut"].append(cut)
        columns["row"].append(np.repeat(rows, cuts))
        columns["loads"].append(loads[cut])
        for each in fields(ScheduleSummary):
            if each.name not in (*_SHARED, "loads"):
                columns[each.name].append(np.broadcast_to(getattr(summary, each.name), cuts)[cut])
    joined: dict[str, Any] = {name: np.concatenate(parts) for name, parts in columns.items()}
    row = joined.pop("row")
    option = np.cumsum(joined.pop("cut") == 0)
    return Stacked(protocol, replace(summary, kinds=_KINDS, **joined), sizes[row], option, row)
