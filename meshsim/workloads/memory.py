"""Live memory: what each rank holds, as a run's allocations and frees come and go."""

from collections.abc import Iterator
from functools import cached_property
from typing import NamedTuple

import numpy as np

from meshsim.topology.network import Floats, Ints
from meshsim.workloads.actions import Hold
from meshsim.workloads.engine import Run
from meshsim.workloads.indices import alike


class Ledger(NamedTuple):
    """Ranks that hold the same. Floats cannot wrap around, and are exact up to 8 PiB a device."""

    devices: Ints
    tasks: Ints  # in the order in which they happen
    changes: Floats

    @property
    def peak(self) -> int:
        return int(np.cumsum(self.changes).max(initial=0))


class LiveMemory:
    def __init__(self, run: Run) -> None:
        self._run = run
        rows = run.priced.rows
        self._holds = run.priced.rows_that(Hold)
        # What waits for nothing has been there all along, wherever it was written.
        self._comes_later = (rows.stream > 0) | (np.diff(rows.after_starts) > 0)

    def peaks(self) -> dict[int, int]:
        """By device, for those that hold anything."""
        peaks: dict[int, int] = {}
        for ledger in self._ledgers:
            if peak := ledger.peak:
                peaks |= dict.fromkeys(ledger.devices.tolist(), peak)
        return dict(sorted(peaks.items()))

    @cached_property
    def fullest(self) -> Ledger:
        none = np.empty(0, np.int64)
        nothing = Ledger(np.zeros(1, np.int64), none, np.empty(0))
        return max(
            self._ledgers, key=lambda each: (each.peak, -each.devices.min()), default=nothing
        )

    def series(self) -> list[tuple[float, int]]:
        """The fullest rank's live bytes: at the start, and after each change."""
        _, tasks, changes = self.fullest
        later = self._comes_later[self._run.row[tasks]]
        times = self._run.end[tasks[later]].tolist()
        live = np.cumsum(changes)[later].tolist()
        return [(0.0, int(changes[~later].sum())), *zip(times, map(int, live), strict=True)]

    def at_peak(self) -> dict[str, int]:
        """What the fullest rank holds at its peak, by the names of the allocations."""
        _, tasks, changes = self.fullest
        until = int(np.cumsum(changes).argmax()) + 1 if len(tasks) else 0
        priced = self._run.priced
        held = np.bincount(priced.rows.name[self._run.row[tasks[:until]]], changes[:until])
        return {priced.program.texts[name]: int(held[name]) for name in np.flatnonzero(held)}

    @cached_property
    def _ledgers(self) -> list[Ledger]:
        if not self._holds.any():
            return []
        kind_of = self._run.priced.symmetry.kind_of
        return [ledger for ranks in alike(kind_of) for ledger in self._of_kind(ranks)]

    def _of_kind(self, ranks: Ints) -> Iterator[Ledger]:
        """Ranks of one kind allocate at the same times, but their shards may differ in size."""
        run = self._run
        rows = run.priced.rows
        tasks = run.tasks_of(run.priced.symmetry.kind_of[ranks[0]])
        tasks = tasks[self._holds[run.row[tasks]]]
        # At one instant, the order is that in which they were written.
        tasks = tasks[np.lexsort([self._comes_later[run.row[tasks]], run.end[tasks]])]
        row = run.row[tasks]
        keys = rows.action[row] * len(run.priced.groups) + rows.groups[row]
        _, first, which = np.unique(keys, return_index=True, return_inverse=True)
        by_rank = enumerate(map(self._sizes, row[first]))
        uneven = {i: sizes[ranks] for i, sizes in by_rank if sizes is not None}
        for same in alike(*uneven.values()) if uneven else [np.arange(len(ranks))]:
            sizes = np.ones(len(first))
            sizes[list(uneven)] = [each[same[0]] for each in uneven.values()]
            changes = rows.amount[row] * sizes[which]
            devices = run.priced.hardware.devices[ranks[same]]
            yield Ledger(devices, tasks[changes != 0], changes[changes != 0])

    def _sizes(self, row: int) -> Ints | None:
        """By rank, if ranks differ."""
        priced = self._run.priced
        action = priced.program.actions[priced.rows.action[row]]
        if not isinstance(action, Hold) or action.sizes is None:
            return None
        sizes = np.zeros(priced.program.ranks, np.int64)
        origin = priced.parts[priced.rows.groups[row]].origin
        sizes[priced.program.groups[origin][:, 0]] = action.sizes
        return sizes
