"""A trace as the rows of a timeline. It reads the engine's arrays: spans would take seconds."""

import re
from typing import NamedTuple

import numpy as np

from meshsim.topology.network import Flags, Floats, Ints
from meshsim.training.workload import PASS_NAMES
from meshsim.units import format_time
from meshsim.viz.labels import short
from meshsim.viz.sampling import spread
from meshsim.workloads.actions import Compute
from meshsim.workloads.indices import alike
from meshsim.workloads.traces import Trace, outcome_of

COMPUTE, WAITING = "compute", "waiting"

_FEW_RANKS = 16
_FEW_TASKS = 500
_MOST_STREAMS = 8
_MOST_PASSES_NUMBERED = 128  # in all rows together, and a third of that fit in one
_NARROWEST_LABELLED = 0.06  # of the whole time
_LEAST_OVERLAP = 0.01  # of the whole time; less would not be seen
_ROUNDING = 1e-9
_SIZE_IN_A_NAME = re.compile(r" \([^(]*\)$")


class Label(NamedTuple):
    """Text for a stretch of a lane. Its wordings go from long to short."""

    start: float
    end: float
    activity: str
    wordings: list[str]


class Lane(NamedTuple):
    """One strip of a row. Times are arrays of (start, end), in order and apart."""

    stream: str
    times: dict[str, Floats]  # by activity: COMPUTE, WAITING, a pass, or a kind of communication
    labels: list[Label]
    passes: list[Label]
    critical: Floats

    def has_overlaps(self, whole: float) -> bool:
        """Whether bars of different activities would hide each other."""
        times = np.concatenate([np.empty((0, 2)), *self.times.values()])
        return bool(np.diff(times).sum() - _covered(times) > _LEAST_OVERLAP * whole)


class Row(NamedTuple):
    ranks: Ints
    lanes: list[Lane]


class Rows:
    """Picks the ranks to show, and sorts their tasks into lanes. `notes` says what it did."""

    def __init__(self, trace: Trace, most: int, by_stream: bool, critical_path: bool) -> None:
        self._activities = outcome_of(trace).activities
        self._run = run = self._activities.run
        self._computes = run.priced.rows_that(Compute)[run.row]
        self._is_drawn = (self._computes | run.priced.is_transfer[run.job]) & (run.end > run.start)
        self._is_critical = np.zeros(len(run.end), bool)
        if critical_path:
            self._is_critical[self._activities.critical_tasks()] = True
        self._names = [COMPUTE, *PASS_NAMES]
        self._activity_of_row = self._name_communication()
        self._activity_of_label = self._name_passes()
        self.notes: list[str] = []

        chosen = self._choose(most)
        self._most_passes = _MOST_PASSES_NUMBERED // max(3, len(chosen))
        if by_stream:
            split = self._by_stream
        elif any(self._overlap(tasks) > _LEAST_OVERLAP * run.time for _, tasks in chosen):
            self.notes.append("Communication has the lower half of a row, since it overlaps.")
            split = self._in_two_lanes
        else:
            split = self._in_one_lane
        self.rows = [Row(ranks, split(tasks)) for ranks, tasks in chosen]

    def _name_communication(self) -> Ints:
        """By row of the workload, its place in `_names`. Sizes do not tell transfers apart."""
        places = {name: place for place, name in enumerate(self._names)}
        activity = np.zeros(len(self._activities.like), np.int64)
        for row, _ in self._activities.transfer_rows():
            name = short(_SIZE_IN_A_NAME.sub("", self._run.name(row)), 40)
            name += " (communication)" if name in (COMPUTE, WAITING, *PASS_NAMES) else ""
            activity[row] = places.setdefault(name, len(places))
        self._names = list(places)
        return activity[self._activities.like]

    def _name_passes(self) -> Ints:
        """By label, such as "backward 3", its place in `_names`."""
        names = (text.rpartition(" ")[0] for text in self._run.priced.program.texts)
        return np.array([self._names.index(name) if name in PASS_NAMES else 0 for name in names])

    def _choose(self, most: int) -> list[tuple[Ints, Ints]]:
        """The ranks and tasks of each row: one rank, or ranks that do the same, or a sample."""
        priced = self._run.priced
        kinds = []
        for ranks in alike(priced.symmetry.kind_of):
            tasks = self._run.tasks_of(priced.symmetry.kind_of[ranks[0]])
            if self._run.end[tasks].any():
                kinds.append((np.sort(priced.hardware.devices[ranks]), tasks))
        count = sum(len(ranks) for ranks, _ in kinds)
        if count <= min(most, _FEW_RANKS) and len(self._run.end) <= _FEW_TASKS:
            kinds = [(rank, tasks) for ranks, tasks in kinds for rank in ranks[:, None]]
        kinds.sort(key=lambda kind: kind[0][0])
        if len(kinds) > most:
            busiest = np.argmax([self._seconds(tasks[self._computes[tasks]]) for _, tasks in kinds])
            kinds = [kinds[i] for i in sorted({*spread(len(kinds), most - 1), busiest})]
            shown = sum(len(ranks) for ranks, _ in kinds)
            self.notes.append(
                f"A sample of {shown:,} of the {count:,} ranks, with the one that computes longest."
            )
        elif len(kinds) < count:
            self.notes.append("Ranks that do the same at the same times share a row.")
        return kinds

    def _times(self, tasks: Ints) -> Floats:
        return np.column_stack([self._run.start[tasks], self._run.end[tasks]])

    def _seconds(self, tasks: Ints) -> float:
        return float((self._run.end[tasks] - self._run.start[tasks]).sum())

    def _overlap(self, tasks: Ints) -> float:
        """The seconds that transfers run beside compute, or beside each other."""
        tasks = tasks[self._is_drawn[tasks]]
        computing = _covered(self._times(tasks[self._computes[tasks]]))
        apart = computing + self._seconds(tasks[~self._computes[tasks]])
        return apart - _covered(self._times(tasks))

    def _in_one_lane(self, tasks: Ints) -> list[Lane]:
        return [self._with_waits(self._lane(tasks), tasks)]

    def _in_two_lanes(self, tasks: Ints) -> list[Lane]:
        is_transfer = self._run.priced.is_transfer[self._run.job[tasks]]
        upper = self._with_waits(self._lane(tasks[~is_transfer]), tasks)
        return [upper, self._lane(tasks[is_transfer])]

    def _by_stream(self, tasks: Ints) -> list[Lane]:
        """The busiest streams: those that compute, and then the others as they come."""
        priced = self._run.priced
        names = [*priced.program.texts, "communication", COMPUTE]
        stream = priced.rows.stream[self._run.row[tasks]]
        # A profile's operations wait for each other directly, and are on no stream.
        is_transfer = priced.is_transfer[self._run.job[tasks]]
        stream = np.where(stream > 0, stream, np.where(is_transfer, -2, -1))
        is_shown = self._is_drawn[tasks] | self._is_critical[tasks]
        used = dict.fromkeys(
            [*stream[is_shown & self._computes[tasks]].tolist(), *stream[is_shown].tolist()]
        )
        by_stream = {each: tasks[stream == each] for each in used}
        busiest = sorted(used, key=lambda each: -self._seconds(by_stream[each]))[:_MOST_STREAMS]
        note = f"These are the {_MOST_STREAMS} busiest streams of a rank."
        if len(busiest) < len(used) and note not in self.notes:
            self.notes.append(note)
        return [self._lane(by_stream[each], names[each]) for each in used if each in busiest]

    def _lane(self, tasks: Ints, stream: str = "") -> Lane:
        run = self._run
        critical = merged(self._times(tasks[self._is_critical[tasks]]))
        tasks = tasks[self._is_drawn[tasks]]
        times = self._times(tasks)
        label = np.where(self._computes[tasks], run.priced.label_of[run.operation[tasks]], 0)
        activity = self._activity_of_label[label] + self._activity_of_row[run.row[tasks]]
        used = np.flatnonzero(np.bincount(activity))
        by_activity = {self._names[each]: merged(times[activity == each]) for each in used}
        is_in_a_pass = self._activity_of_label[label] > 0
        labels = []
        wide = np.flatnonzero(_is_wide(times, run.time) & ~is_in_a_pass)
        start, end = times[wide].T
        beside = np.minimum.outer(end, end) - np.maximum.outer(start, start) > _ROUNDING * run.time
        for i in wide[beside.sum(axis=1) == 1]:  # each is beside itself
            name = short(run.name(run.row[tasks[i]], label[i]), 48)
            labels.append(_timed(times[i], self._names[activity[i]], name))
        passes = self._passes(times[is_in_a_pass], label[is_in_a_pass])
        return Lane(stream, by_activity, labels, passes, critical)

    def _passes(self, times: Floats, label: Ints) -> list[Label]:
        """Each run of kernels with one label, under the number of its microbatch."""
        firsts = np.flatnonzero(np.diff(label, prepend=-1))
        if len(firsts) > self._most_passes:
            return []
        passes = []
        for first, last in zip(firsts, np.append(firsts, len(label))[1:] - 1, strict=True):
            name, _, microbatch = self._run.priced.program.texts[label[first]].rpartition(" ")
            passes.append(Label(times[first, 0], times[last, 1], name, [short(microbatch)]))
        return passes

    def _with_waits(self, lane: Lane, tasks: Ints) -> Lane:
        """A rank waits where it neither computes nor communicates, until its last task ends."""
        busy = merged(self._times(tasks[self._is_drawn[tasks]]))
        waits = np.concatenate([[0], busy.ravel(), [self._run.end[tasks].max()]]).reshape(-1, 2)
        if len(waits := waits[waits[:, 1] > waits[:, 0] * (1 + _ROUNDING)]):
            lane.times[WAITING] = waits
            wide = waits[_is_wide(waits, self._run.time)]
            lane.labels.extend(_timed(wait, WAITING, WAITING) for wait in wide)
        return lane


def merged(times: Floats) -> Floats:
    """The same moments in order, with intervals that touch or overlap joined.

    >>> merged(np.array([[4.0, 5.0], [0.0, 2.0], [1.0, 3.0]])).tolist()
    [[0.0, 3.0], [4.0, 5.0]]
    """
    start, end = times[np.argsort(times[:, 0], kind="stable")].T
    reached = np.maximum.accumulate(end)
    is_first = start > np.append(-1, reached[:-1] * (1 + _ROUNDING))
    return np.column_stack([start[is_first], reached[np.roll(is_first, -1)]])


def _covered(times: Floats) -> float:
    return float(np.diff(merged(times)).sum())


def _is_wide(times: Floats, whole: float) -> Flags:
    return np.asarray(times[:, 1] - times[:, 0] > _NARROWEST_LABELLED * whole)


def _timed(time: Floats, activity: str, name: str) -> Label:
    start, end = time.tolist()
    length = format_time(end - start)
    return Label(start, end, activity, [f"{name}: {length}", length])
