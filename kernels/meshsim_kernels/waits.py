"""From the operations of a workload to the graph of what waits for what.

Ranks that do the same are one *kind*. A *task* is an operation on kinds of rank that start it
together: one kind if it is local, and all the kinds in a group if it communicates.
"""

from typing import NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from meshsim_kernels.jit import Ints, helper, lean_kernel

Indices: TypeAlias = NDArray[np.int32]

NONE = -1


class Operations(NamedTuple):
    """Operation i is a copy of row `row[i]`, and its tasks count from `first_task[i]`."""

    row: Indices
    first_task: Indices
    stream: Ints  # by row; 0 is none
    groups: Ints
    after_starts: Ints  # row r waits for after[after_starts[r] : after_starts[r + 1]]
    after: Ints  # how far ahead each of those operations is; negative if it is behind


class Members(NamedTuple):
    """The kinds of rank in each set of groups g, ascending, from starts[g] to starts[g + 1]."""

    starts: Ints
    kind: Ints
    team: Ints  # which of an operation's tasks that kind takes part in


class Waits(NamedTuple):
    """The waits for one task are a linked list."""

    awaited: Indices  # by task: how many of those that it waits for have not ended
    first: Indices  # by task: its list
    next: Indices  # by wait
    earlier: Indices
    later: Indices
    length: Ints  # one element


def new_waits(tasks: int, most_waits: int) -> Waits:
    return Waits(
        awaited=np.zeros(tasks, np.int32),
        first=np.full(tasks, NONE, np.int32),
        next=np.empty(most_waits, np.int32),
        earlier=np.empty(most_waits, np.int32),
        later=np.empty(most_waits, np.int32),
        length=np.zeros(1, np.int64),
    )


@helper
def _add(waits: Waits, earlier: int, later: int) -> None:
    newest = waits.first[earlier]
    wait = waits.length[0]
    if newest == NONE or waits.later[newest] != later:
        waits.earlier[wait] = earlier
        waits.later[wait] = later
        waits.next[wait] = newest
        waits.first[earlier] = wait
        waits.awaited[later] += 1
        waits.length[0] += 1


@helper
def _team_of(members: Members, groups: int, kind: int) -> int:
    """By bisection. NONE if ranks of that kind are not in those groups."""
    low = members.starts[groups]
    high = members.starts[groups + 1] - 1
    while low < high:
        middle = (low + high) >> 1
        if members.kind[middle] < kind:
            low = middle + 1
        else:
            high = middle
    return int(members.team[low]) if members.kind[low] == kind else NONE


@lean_kernel
def find_waits(ops: Operations, members: Members, latest: Indices, waits: Waits) -> None:
    """On each rank, a task waits for the one before it on its stream, and for all it is after.

    `latest` is zeros by stream and kind, and comes to hold one more than the latest task.
    """
    for op, row in enumerate(ops.row):
        stream, groups = ops.stream[row], ops.groups[row]
        for member in range(members.starts[groups], members.starts[groups + 1]):
            kind = members.kind[member]
            task = ops.first_task[op] + members.team[member]
            if stream:
                if latest[stream, kind]:
                    _add(waits, latest[stream, kind] - 1, task)
                latest[stream, kind] = task + 1
            for i in range(ops.after_starts[row], ops.after_starts[row + 1]):
                other = op + ops.after[i]
                team = _team_of(members, ops.groups[ops.row[other]], kind)
                if team != NONE:
                    _add(waits, ops.first_task[other] + team, task)
