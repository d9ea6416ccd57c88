"""Between schedules and tables that list every chunk sent."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from meshsim.schedules.goal import Goal
from meshsim.schedules.patterns import Pairs, Send, Step, TransferIndex
from meshsim.schedules.schedule import MAX_LISTED, Schedule, tables_of
from meshsim.schedules.transfer_table import TransferTable, by_step, join
from meshsim.topology.network import Ints


@dataclass(frozen=True, eq=False)
class _Listed:
    """The chunk rule that looks each pair up in a list."""

    chunks: Ints

    def __call__(self, t: TransferIndex) -> Ints:
        return self.chunks[t.pair]


def _sends(rows: TransferTable) -> Iterator[Send]:
    for run in np.split(np.arange(len(rows.step)), np.flatnonzero(np.diff(rows.reduce)) + 1):
        _, src, dst, chunk, into, reduce = rows.take(run)
        yield Send(Pairs(src, dst), _Listed(chunk), into=_Listed(into), reduce=bool(reduce[0]))


def steps_of(table: TransferTable) -> tuple[Step, ...]:
    """Each row is a message of its own. Steps with no rows are left out."""
    return tuple(Step(*_sends(rows)) for rows in by_step(table))


def schedule_of(goal: Goal, table: TransferTable, chunks: int, algorithm: str) -> Schedule:
    """The schedule that sends these rows, with as much scratch as they use."""
    slots = max(table.chunk.max(initial=0), table.into.max(initial=0)) + 1
    scratch = max(0, int(slots) - chunks)
    return Schedule(goal, steps_of(table), chunks, scratch, algorithm=algorithm)


def table_of(schedule: Schedule, verb: str) -> TransferTable:
    """All of a schedule's rows. `verb` says what cannot be done if there are too many."""
    return join(list(tables_of(schedule, MAX_LISTED, verb)))
