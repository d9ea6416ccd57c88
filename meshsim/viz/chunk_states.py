"""Who holds which chunk after each step of a schedule, worked out on numbers in place of data."""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from meshsim.schedules import Schedule
from meshsim.schedules.schedule import MAX_RUN, tables_of
from meshsim.schedules.transfer_table import TransferTable, by_step, join
from meshsim.topology.network import Flags, Ints


class ChunkState(NamedTuple):
    """After so many steps: what is in each rank's slot for each chunk, and what was just sent."""

    step: int
    slots: Ints
    sent: TransferTable


def matters_at_first(schedule: Schedule) -> Flags:
    """By rank and chunk, whether it starts with data that the collective uses."""
    rank, chunk = np.ogrid[: schedule.ranks, : schedule.chunks]
    used: Any = True
    if schedule.collective in ("all_gather", "gather"):
        used = chunk // max(1, schedule.chunks // schedule.ranks) == rank
    elif schedule.collective in ("broadcast", "scatter"):
        used = rank == schedule.root
    return np.broadcast_to(used, (schedule.ranks, schedule.chunks))


def play(
    schedule: Schedule,
    first: Ints,
    combine: np.ufunc,
    steps: Sequence[int],
    columns: Ints,
) -> Iterator[ChunkState]:
    """Start each slot that matters with `first`, and the others with 0.

    A reduction is `combine`. For each of `steps`, this gives the slots in `columns`.
    """
    tables = tables_of(schedule, MAX_RUN, "draw")
    shape = schedule.ranks + schedule.switches, schedule.chunks + schedule.scratch
    slots: NDArray[Any] = np.zeros(shape, np.float32 if combine is np.add else np.int32)
    np.copyto(slots[: schedule.ranks, : schedule.chunks], first, where=matters_at_first(schedule))
    flat = slots.ravel()
    wanted = iter(sorted(steps))
    step = next(wanted, None)
    latest = join([])
    for sent in itertools.chain(itertools.chain.from_iterable(map(by_step, tables)), [None]):
        while step is not None and (sent is None or sent.step[0] >= step):
            is_last = len(latest.step) and latest.step[0] == step - 1
            yield ChunkState(step, slots[:, columns], latest if is_last else join([]))
            step = next(wanted, None)
        if step is None or sent is None:
            return
        values = flat[sent.src * shape[1] + sent.chunk]
        into = sent.dst * shape[1] + sent.into
        flat[into[~sent.reduce]] = values[~sent.reduce]
        combine.at(flat, into[sent.reduce], values[sent.reduce])
        latest = sent
