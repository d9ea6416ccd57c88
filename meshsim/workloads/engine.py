"""Playing a priced workload: when each task starts and ends."""

from functools import cached_property

import numpy as np

from meshsim.errors import DeadlockError, WorkloadError, name_ranks
from meshsim.topology.network import Floats, Ints
from meshsim.workloads.actions import Communicate, Compute, Delay, Hold
from meshsim.workloads.indices import numbered, offsets, runs, sorting
from meshsim.workloads.links import without_slack
from meshsim.workloads.pricing import Priced
from meshsim.workloads.program import MAX_OPERATIONS
from meshsim.workloads.timeline import title
from meshsim_kernels.engine import Costs, advance, begin, new_clocks
from meshsim_kernels.heap import new_heap
from meshsim_kernels.sharing import new_sharing
from meshsim_kernels.waits import NONE, Indices, Operations, Waits, find_waits, new_waits

MAX_WAITS = 8 * MAX_OPERATIONS

_SLICE = 2**19  # the kernel returns to Python after this much work, for Ctrl-C
_MOST_NAMED = 12


class Run:
    """Arrays by task. `costs` and `bandwidth`, a factor for each link, replace the priced ones."""

    def __init__(
        self, priced: Priced, costs: Costs | None = None, bandwidth: Floats | None = None
    ) -> None:
        self.priced = priced
        costs = costs or priced.costs
        if len(priced.job_row) == len(priced.rows.action):  # each operation is one task
            self._first_task = np.arange(len(priced.row_of) + 1)
            self.job = priced.row_of
        else:
            teams = np.diff(priced.first_job)[priced.row_of]
            self._first_task = offsets(teams)
            self.job = runs(priced.first_job[priced.row_of], teams).astype(np.int32)
        waits = self._waits()
        bandwidth = np.ones(len(priced.links.counts)) if bandwidth is None else bandwidth
        routes = without_slack(priced.links.routes, bandwidth)
        costs = costs._replace(one_share=routes.shares.copy())
        sharing = new_sharing(routes, bandwidth)
        heap = new_heap(len(self.job))
        clocks = new_clocks(self.job, len(routes.latency), priced.symmetry.kinds)
        begin(costs, waits, clocks, heap)
        while heap.size[0]:
            advance(costs, routes, waits, clocks, sharing, heap, _SLICE)
        self.start, self.end, self.cause = clocks.start, clocks.end, clocks.cause
        if self.end.min(initial=0) < 0:
            raise self._deadlock()
        self.time = float(self.end.max(initial=0))

    @cached_property
    def row(self) -> Ints:
        return self.priced.job_row[self.job]

    @cached_property
    def operation(self) -> Ints:
        return np.repeat(np.arange(len(self.priced.row_of)), np.diff(self._first_task))

    @cached_property
    def edges(self) -> tuple[Indices, Indices]:
        """Each task of the second array waits for the one at its place in the first."""
        waits = self._waits()
        return waits.earlier[: waits.length[0]], waits.later[: waits.length[0]]

    def tasks_of(self, kind: int) -> Ints:
        """All that ranks of one kind take part in, in the order in which it was written."""
        tasks, starts = self._tasks_by_kind
        return tasks[starts[kind] : starts[kind + 1]]

    @cached_property
    def _tasks_by_kind(self) -> tuple[Ints, Ints]:
        symmetry = self.priced.symmetry
        team = self.priced.costs.team[self.job]
        counts = np.diff(symmetry.kind_starts)[team]
        kinds = symmetry.team_kinds[runs(symmetry.kind_starts[team], counts)]
        tasks = np.repeat(np.arange(len(team)), counts)[sorting(kinds, symmetry.kinds)]
        return tasks, offsets(np.bincount(kinds, minlength=symmetry.kinds))

    def groups(self, team: int) -> Ints:
        """The devices of a team, a row for each group."""
        groups, which = self.priced.symmetry.teams[team]
        return self.priced.hardware.devices[self.priced.groups[groups][which]]

    def name(self, row: int, label: int = 0) -> str:
        """What the user called an operation, or else what it does."""
        program = self.priced.program
        rows = self.priced.rows
        action = program.actions[rows.action[row]]
        name = program.texts[rows.name[row]]
        if isinstance(action, Communicate):
            return name or title(action.collective, action.axis, int(rows.amount[row]))
        if isinstance(action, Hold):
            return name or ("free" if rows.amount[row] < 0 else "allocate")
        if isinstance(action, Delay):
            return name or "wait"
        kernels = action.kernels if isinstance(action, Compute) else ()
        what = type(kernels[0]).__name__ if kernels else "compute"
        return f"{name or what} {program.texts[label]}".rstrip()

    def _waits(self) -> Waits:
        priced = self.priced
        rows = priced.rows
        members = priced.symmetry.members
        streams, stream = numbered(np.append(0, rows.stream))  # so that none stays number 0
        each = np.diff(members.starts)[rows.groups] * (1 + np.diff(rows.after_starts))
        most = int(each.take(priced.row_of).sum())
        if (needed := max(most, len(streams) * priced.symmetry.kinds)) > MAX_WAITS:
            raise WorkloadError(
                f"the workload has {needed:,} waits or streams on ranks that differ, and the "
                f"limit is {MAX_WAITS:,}. Take fewer steps of it."
            )
        first_task = self._first_task.astype(np.int32)
        ops = Operations(priced.row_of, first_task, stream[1:], rows.groups, *rows[5:])
        waits = new_waits(len(self.job), most)
        find_waits(ops, members, np.zeros((len(streams), priced.symmetry.kinds), np.int32), waits)
        return waits

    def _deadlock(self) -> DeadlockError:
        """Each task that never ended waits for another such, so following those finds a circle."""
        earlier, later = self.edges
        stuck = self.end[earlier] < 0
        awaits = np.full(len(self.end), NONE)
        awaits[later[stuck]] = earlier[stuck]
        task = int(self.end.argmin())
        path: dict[int, int] = {}
        while task not in path:
            path[task] = len(path)
            task = int(awaits[task])
        circle = list(path)[path[task] :]
        lines = []
        for task in circle[:_MOST_NAMED]:
            op = self.operation[task]
            team = self.priced.costs.team[self.job[task]]
            ranks = name_ranks(self.groups(team).ravel().tolist())
            name = self.name(self.row[task], self.priced.label_of[op])
            lines.append(f"  operation {op}, {name}, on {ranks}")
        if len(circle) > _MOST_NAMED:
            lines.append(f"  ... and {len(circle) - _MOST_NAMED:,} more")
        headline = "each of these operations waits for the next, and the last for the first:"
        return DeadlockError("\n".join([headline, *lines]))
