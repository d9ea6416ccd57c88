"""Running a schedule on real buffers."""

import math
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from meshsim.errors import ScheduleError
from meshsim.schedules.collectives import PARTITIONED, REDUCING, check_reduction
from meshsim.schedules.goal import Goal
from meshsim.schedules.transfer_table import TransferTable
from meshsim.support.memory import as_native, require_host_memory
from meshsim_kernels.hops import divide, run_hops


def _checked_rows(goal: Goal, buffers: Sequence[ArrayLike]) -> list[NDArray[Any]]:
    rows = [as_native(buffer, ScheduleError) for buffer in buffers]
    if len(rows) != goal.ranks:
        raise ScheduleError(f"this schedule runs on {goal.ranks} buffers, not {len(rows)}.")
    for rank, row in enumerate(rows):
        if (row.shape, row.dtype) != (rows[0].shape, rows[0].dtype):
            raise ScheduleError(
                f"every rank needs the same row, but rank 0 has {rows[0].dtype}{rows[0].shape} "
                f"and rank {rank} has {row.dtype}{row.shape}."
            )
    if goal.collective == "all_to_all" and (left := rows[0].size % goal.ranks):
        raise ScheduleError(
            f"all_to_all swaps equal parts, but {rows[0].size} % {goal.ranks} = {left}. "
            f"Pad the buffers to {rows[0].size - left + goal.ranks} elements."
        )
    return rows


def run_on_buffers(
    goal: Goal,
    chunks: int,
    slots: tuple[int, int],
    tables: Iterable[TransferTable],
    buffers: Sequence[ArrayLike],
    op: str,
) -> list[NDArray[Any]]:
    """`slots` is (endpoints, chunks with scratch)."""
    rows = _checked_rows(goal, buffers)
    dtype = rows[0].dtype
    length = rows[0].size
    if goal.collective == "barrier":
        return [row.copy() for row in rows]
    if goal.collective in REDUCING:
        check_reduction(op, dtype, ScheduleError)

    # Pad each part, so that all chunks are one width and any can land in any other.
    parts = goal.ranks if goal.collective in PARTITIONED else 1
    part = -(-length // parts)
    width = -(-length // chunks)
    require_host_memory(math.prod(slots) * width * dtype.itemsize, "this schedule's buffers")
    state = np.zeros((*slots, width), dtype)
    padded = state[: goal.ranks, :chunks].reshape(goal.ranks, parts, chunks // parts * width)
    whole, rest = divmod(length, part or 1)
    for rank, row in enumerate(map(np.ravel, rows)):
        padded[rank, :whole, :part] = row[: whole * part].reshape(whole, part)
        padded[rank, whole : whole + 1, :rest] = row[whole * part :]

    empty = np.ones(slots, bool)
    empty[: goal.ranks, :chunks] = False
    for table in tables:
        _run_table(state, empty.ravel(), table, op)
    if op == "mean" and goal.collective in REDUCING:
        divide(state, goal.ranks)
    if goal.pairs is not None:
        get_nothing = [rank for rank in range(goal.ranks) if rank not in goal.sender_to]
        state[get_nothing] = np.zeros((), dtype)
    return [row[:, :part].flatten()[:length].reshape(rows[0].shape) for row in padded]


def _run_table(
    state: NDArray[Any], empty: NDArray[np.bool_], table: TransferTable, op: str
) -> None:
    _, per_row, width = state.shape
    sources = table.src * per_row + table.chunk
    targets = table.dst * per_row + table.into
    # The first chunk to reach an empty slot has nothing to be reduced with.
    reduces = table.reduce.copy()
    arrivals = np.flatnonzero(empty[targets])
    _, first_arrivals = np.unique(targets[arrivals], return_index=True)
    reduces[arrivals[first_arrivals]] = False
    empty[targets] = False
    if reduces.any():
        check_reduction(op, state.dtype, ScheduleError)
    starts = np.flatnonzero(np.diff(table.step, prepend=-1, append=-1))
    if state.nbytes and len(sources):
        run_hops(state.reshape(-1, width), starts, sources, targets, reduces, op)
