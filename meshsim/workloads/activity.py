"""What ranks were doing during a run: as spans, as events, and as shares of their time."""

from collections import Counter, defaultdict
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import replace
from functools import cached_property

import numpy as np

from meshsim.cost.estimates import Estimate
from meshsim.topology.network import Flags, Floats, Ints
from meshsim.workloads.actions import LAUNCHING, ON_HOST, Action, Communicate, Compute, Delay
from meshsim.workloads.engine import Run
from meshsim.workloads.indices import alike, first_alike, numbered
from meshsim.workloads.pricing import estimate_of
from meshsim.workloads.timeline import Activity, Event, Span, title
from meshsim_kernels.waits import NONE

COMPUTE = "compute"
HOST = ON_HOST
IDLE = "waiting for other ranks"
AS_MEASURED = "as measured"

_ROUNDING = 1e-10  # of the time so far: a shorter gap is no wait


class Activities:
    def __init__(self, run: Run) -> None:
        self.run = run
        priced = run.priced
        self._computes = priced.rows_that(Compute)[run.row]
        self._transfers = priced.is_transfer[run.job]
        self._delays = priced.rows_that(Delay)[run.row]
        flops = [each.flops if isinstance(each, Compute) else 0 for each in priced.program.actions]
        self._flops = np.array(flops, float)[priced.rows.action]
        self._estimates: dict[Hashable, Estimate] = {}

    @cached_property
    def like(self) -> Ints:
        """By row, the first that reads the same, so that a loop's rows are described only once."""
        priced = self.run.priced
        rows = priced.rows
        nbytes = (rows.amount * priced.rows_that(Communicate)).astype(np.int64)
        return first_alike(rows.action, rows.groups, rows.name, nbytes)

    def _jobs_like(self, tasks: Ints) -> Ints:
        first_job = self.run.priced.first_job
        row = self.run.row[tasks]
        return np.asarray(self.run.job[tasks] - first_job[row] + first_job[self.like[row]])

    def estimate(self, row: int) -> Estimate | None:
        """None if it keeps a measured time."""
        priced = self.run.priced
        rows = priced.rows
        if priced.keeps_time[row]:
            return None
        nbytes = int(rows.amount[row])
        placement = priced.placement(rows.groups[row])
        if (key := (rows.action.item(row), nbytes, placement)) not in self._estimates:
            self._estimates[key] = estimate_of(self.transfer(row), nbytes, placement)
        return self._estimates[key]

    def bytes_moved(self, row: int) -> int:
        """By one operation."""
        priced = self.run.priced
        part = priced.rows.groups[row]
        origin = priced.program.groups[priced.parts[int(part)].origin]
        whole = self.transfer(row).bytes_moved(int(priced.rows.amount[row]), *origin.shape)
        return whole * len(priced.groups[part]) // len(origin)

    def transfer_rows(self) -> Iterator[tuple[int, int]]:
        """Each distinct row that communicates, and how many operations copy it."""
        priced = self.run.priced
        counts = np.bincount(self.like[priced.row_of], minlength=len(self.like))
        rows = np.flatnonzero(counts * priced.is_transfer[priced.first_job[:-1]])
        return zip(rows.tolist(), counts[rows].tolist(), strict=True)

    def bytes_by_purpose(self) -> Counter[str]:
        moved = Counter[str]()
        for row, count in self.transfer_rows():
            moved[_purpose(self.transfer(row))] += count * self.bytes_moved(row)
        return moved

    def flops(self) -> float:
        priced = self.run.priced
        ranks = np.array([each.size for each in priced.groups], int)[priced.rows.groups]
        return float((self._flops * ranks)[priced.row_of].sum())

    def exposed_communication(self, within: tuple[float, float] | None = None) -> float:
        spent, lost = self.spending(self.last_kind, within=within)
        return sum(spent[purpose] for purpose in lost) + spent[IDLE]

    def spans(self) -> list[Span]:
        run = self.run
        priced = run.priced
        has_flops = self._flops[run.row] > 0
        shown = self._transfers | self._computes & ((run.end > run.start) | has_flops)
        spans = self._spans_of(np.flatnonzero(shown))
        for ranks in alike(priced.symmetry.kind_of):
            spans += self._waits(priced.symmetry.kind_of[ranks[0]], priced.hardware.devices[ranks])
        return sorted(spans, key=lambda span: span.start)

    def critical_tasks(self) -> Ints:
        """From the last task, back through what each one had to wait for longest."""
        run = self.run
        tasks = []
        task = len(run.end) - 1 - int(run.end[::-1].argmax()) if len(run.end) else NONE
        while task != NONE:
            tasks.append(task)
            task = run.cause.item(task)
        path = np.array(tasks[::-1], np.int64)
        return path[run.end[path] > run.start[path]]

    def critical_path(self) -> list[Span]:
        return self._spans_of(self.critical_tasks())

    def events(self) -> list[Event]:
        """One for all the groups that do the same at the same time."""
        run = self.run
        together = defaultdict[Hashable, list[Event]](list)
        tasks = np.flatnonzero(self._transfers)
        tasks = tasks[np.argsort(run.start[tasks], kind="stable")]
        jobs = self._jobs_like(tasks).tolist()
        kinds = {job: self._event(job) for job in set(jobs)}
        columns = (each[tasks].tolist() for each in (run.start, run.end, run.operation))
        for job, start, end, operation in zip(jobs, *columns, strict=True):
            what, rest = kinds[job]
            # A per-rank program's messages are an operation each, but have their line in common.
            key = (what, rest[-1], rest[-2].shape[1]) if rest[-1] else operation
            when = f"{start:.9e} {end:.9e}" if rest[-1] else (start, end)
            together[key, when].append(Event(*what, start, end, *rest))
        return [each[0] if len(each) == 1 else _joined(each) for each in together.values()]

    @cached_property
    def last_kind(self) -> int:
        """Of the kinds of rank that end last, the one that computes longest."""
        run = self.run
        symmetry = run.priced.symmetry
        teams = np.unique(run.priced.costs.team[run.job[run.end >= run.time * (1 - _ROUNDING)]])
        starts = symmetry.kind_starts
        kinds = {k for t in teams for k in symmetry.team_kinds[starts[t] : starts[t + 1]].tolist()}
        return max(sorted(kinds), key=self.work, default=0)

    def work(self, kind: int) -> float:
        """The seconds of a kind's compute, were nothing to slow it."""
        run = self.run
        tasks = run.tasks_of(kind)
        return float(run.priced.costs.seconds[run.job[tasks[self._computes[tasks]]]].sum())

    def spending(
        self, kind: int, first: Sequence[str] = (), within: tuple[float, float] | None = None
    ) -> tuple[dict[str, float], ...]:
        """Where the run's time goes on one kind of rank, and what transfers take from its compute.

        The two add up to the run's time, or to that `within` two times. A moment counts for
        compute, or else for a transfer's purpose (those in `first` before others), or else for
        a delay's purpose (the host last), or else as idle.
        """
        run = self.run
        tasks = run.tasks_of(kind)
        tasks = tasks[run.end[tasks] > run.start[tasks]]
        held_up = self._held_up(kind)
        moments = [np.array([0.0, run.time]), run.start[tasks], run.end[tasks], *held_up]
        cuts = np.unique(np.concatenate(moments))
        lengths = np.diff(np.clip(cuts, *(within or (0.0, run.time))))
        speed = run.priced.costs.speed[run.job[tasks]].min(initial=1.0)

        def between(start: Floats, end: Floats) -> Flags:
            begun, ended = np.searchsorted(cuts, start), np.searchsorted(cuts, end)
            changes = np.bincount(begun, None, len(cuts)) - np.bincount(ended, None, len(cuts))
            return np.asarray(np.cumsum(changes)[:-1] > 0)

        def during(some: Ints) -> Flags:
            return between(run.start[some], run.end[some])

        transfers = tasks[self._transfers[tasks]]
        actions, which = numbered(run.priced.rows.action[run.row[transfers]])
        purposes = np.array([_purpose(run.priced.program.actions[a]) for a in actions], object)
        computing = during(tasks[self._computes[tasks]])
        unclaimed = np.ones(len(lengths), bool)
        spent = {}
        lost = {}
        for purpose in dict.fromkeys([*first, *purposes]):
            claimed = during(transfers[(purposes == purpose)[which]]) & unclaimed
            spent[purpose] = float(lengths @ (claimed & ~computing))
            lost[purpose] = float(lengths @ (claimed & computing) * (1 - speed))
            unclaimed &= ~claimed
        spent[COMPUTE] = float(lengths @ computing) - sum(lost.values())
        idle = unclaimed & ~computing
        excused = idle & ~between(*held_up)
        for purpose in dict.fromkeys([*(p for p in self._delay_actions if p != HOST), HOST]):
            claimed = during(tasks[self.delays_for(purpose)[run.row[tasks]]]) & excused & idle
            spent[purpose] = float(lengths @ claimed)
            idle &= ~claimed
        spent[IDLE] = float(lengths @ idle)
        return spent, lost

    @cached_property
    def _delay_actions(self) -> dict[str, int]:
        actions = enumerate(self.run.priced.program.actions)
        return {each.purpose: number for number, each in actions if isinstance(each, Delay)}

    def delays_for(self, purpose: str) -> Flags:
        """By row."""
        return np.asarray(self.run.priced.rows.action == self._delay_actions.get(purpose, NONE))

    def _held_up(self, kind: int) -> tuple[Floats, Floats]:
        """From when to when a transfer that was launched waits for other ranks to launch theirs."""
        if LAUNCHING not in self._delay_actions:
            return np.empty(0), np.empty(0)
        run = self.run
        earlier, later = run.edges
        tasks = run.tasks_of(kind)
        is_launch = np.zeros(len(run.end), bool)
        is_launch[tasks] = self.delays_for(LAUNCHING)[run.row[tasks]]
        waits = is_launch[earlier] & self._transfers[later]
        return run.end[earlier[waits]], run.start[later[waits]]

    def transfer(self, row: int) -> Communicate:
        action = self.run.priced.program.actions[self.run.priced.rows.action[row]]
        assert isinstance(action, Communicate)
        return action

    def _spans_of(self, tasks: Ints) -> list[Span]:
        run = self.run
        priced = run.priced
        labels = priced.label_of[run.operation[tasks]] * ~self._transfers[tasks]
        keys = self._jobs_like(tasks) * len(priced.program.texts) + labels
        _, first, which = np.unique(keys, return_index=True, return_inverse=True)
        teams = priced.costs.team[run.job[tasks[first]]].tolist()
        devices = {team: run.groups(team).ravel() for team in set(teams)}
        kinds = []
        for task, label, team in zip(tasks[first], labels[first], teams, strict=True):
            is_work = self._computes[task]
            is_transfer = self._transfers[task]
            kind: Activity = "compute" if is_work else "communication" if is_transfer else "waiting"
            flops = self._flops.item(run.row[task])
            kinds.append((kind, run.name(run.row[task], label), devices[team], flops))
        columns = (
            map(kinds.__getitem__, which.tolist()),
            run.start[tasks].tolist(),
            run.end[tasks].tolist(),
        )
        return [
            Span(kind, name, start, end, ranks, flops)
            for (kind, name, ranks, flops), start, end in zip(*columns, strict=True)
        ]

    def _waits(self, kind: int, devices: Ints) -> list[Span]:
        """The gaps in a rank's work. A transfer with no compute beside it is no wait, but work."""
        run = self.run
        tasks = run.tasks_of(kind)
        lasting = tasks[run.end[tasks] > run.start[tasks]]
        computes = lasting[self._computes[lasting]]
        transfers = lasting[self._transfers[lasting]]
        begin, until = _gaps(run.start[computes], run.end[computes], np.inf)
        gap = np.searchsorted(begin, run.start[transfers] * (1 + _ROUNDING), "right") - 1
        alone = (gap >= 0) & (run.end[transfers] <= until[gap] * (1 + _ROUNDING))
        work = np.concatenate([computes, transfers[alone]])
        begin, until = _gaps(run.start[work], run.end[work], run.end[tasks].max(initial=0))

        # A wait takes its name from the next to end of the transfers and the delays that have one.
        is_named = self._delays[tasks] & (run.priced.rows.name[run.row[tasks]] > 0)
        named = np.concatenate([tasks[is_named], transfers])
        named = named[np.argsort(run.end[named], kind="stable")]
        ends = np.append(self.like[run.row[named]], NONE)[np.searchsorted(run.end[named], until)]
        names = {row: "wait" if row == NONE else run.name(row) for row in set(ends.tolist())}
        columns = zip(ends.tolist(), begin.tolist(), until.tolist(), strict=True)
        return [Span("waiting", names[i], start, end, devices) for i, start, end in columns]

    def _event(
        self, job: int
    ) -> tuple[
        tuple[str, str | tuple[str, ...], int, str], tuple[int, Estimate | None, Ints, str | None]
    ]:
        """The fields that come before an event's times, and those that come after."""
        priced = self.run.priced
        row = int(priced.job_row[job])
        team = priced.costs.team[job]
        action = self.transfer(row)
        estimate = self.estimate(row)
        # Teams share the payload by their numbers of groups, in whole bytes that add up.
        total = self.bytes_moved(row)
        count = len(priced.groups[priced.rows.groups[row]])
        numbers = np.arange(count)[priced.symmetry.teams[team].which]
        moved = total // count * len(numbers) + int(np.count_nonzero(numbers < total % count))
        nbytes = estimate.nbytes if estimate else int(priced.rows.amount[row])
        what = (
            action.collective,
            action.axis,
            nbytes,
            estimate.algorithm if estimate else AS_MEASURED,
        )
        return what, (moved, estimate, self.run.groups(team), action.site)


def _purpose(action: Action) -> str:
    assert isinstance(action, Communicate)
    return action.purpose or title(action.collective, action.axis)


def _gaps(start: Floats, end: Floats, last: float) -> tuple[Floats, Floats]:
    """The starts and ends of the times from 0 to `last` that no interval covers."""
    order = np.argsort(start)
    begin = np.append(0.0, np.maximum.accumulate(end[order]))
    until = np.append(start[order], last)
    is_gap = until > begin * (1 + _ROUNDING)
    return begin[is_gap], until[is_gap]


def _joined(events: list[Event]) -> Event:
    groups = np.concatenate([event.groups for event in events])
    moved = sum(event.bytes_moved for event in events)
    return replace(events[0], bytes_moved=moved, groups=groups[np.lexsort(groups.T[::-1])])
