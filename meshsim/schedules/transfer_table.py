"""Writing patterns out as a table with one row for each chunk sent."""

import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from meshsim.schedules.patterns import Send, Step, TransferIndex
from meshsim.topology.network import Flags, Ints

_BATCH = 2**20


class TransferTable(NamedTuple):
    """Columns, ordered by step and then as written."""

    step: Ints
    src: Ints
    dst: Ints
    chunk: Ints
    into: Ints
    reduce: Flags

    def take(self, rows: Ints | slice) -> "TransferTable":
        return TransferTable._make(column[rows] for column in self)


def table_of_rows(rows: Sequence[Sequence[int]]) -> TransferTable:
    *columns, reduce = np.array(rows, np.int64).reshape(-1, len(TransferTable._fields)).T
    return TransferTable._make([*columns, reduce.astype(bool)])


def by_step(table: TransferTable) -> Iterator[TransferTable]:
    bounds = np.flatnonzero(np.diff(table.step, prepend=-1, append=-1)).tolist()
    for start, end in itertools.pairwise(bounds):
        yield table.take(slice(start, end))


def chunks_in(send: Send) -> int:
    """How many chunks one turn of it carries."""
    if isinstance(send.count, int):
        return send.count * len(send.pattern)
    return int(send.count.sum())


def tabulate(steps: Sequence[Step]) -> Iterator[TransferTable]:
    """Tables of whole steps, in order, each of a size that memory can hold."""
    start = 0
    for step in steps:
        # The turns of a pipeline overlap, so they cannot be taken a few at a time.
        batch = step.repeat if step.depth else max(1, _BATCH // sum(map(chunks_in, step.sends)))
        for first in range(0, step.repeat, batch):
            turns = np.arange(first, min(first + batch, step.repeat))[:, None]
            table = join([tabulate_send(send, start, turns) for send in step.sends])
            yield table.take(np.argsort(table.step, kind="stable"))
        start += len(step)


def join(tables: Sequence[TransferTable]) -> TransferTable:
    empty = table_of_rows([])  # so that no tables at all still give columns of the right dtypes
    return TransferTable._make(map(np.concatenate, zip(empty, *tables, strict=True)))


def tabulate_send(send: Send, start: int, turns: Ints, to: int | None = None) -> TransferTable:
    """A column of turns of one send or, with `to`, only what that rank receives in them."""
    pairs = send.pattern.listed()
    counts = np.broadcast_to(send.count, len(pairs))
    if to is not None:
        counts = np.where(pairs.dst == to, counts, 0)
    pair = np.repeat(np.arange(len(pairs)), counts)
    item = np.arange(len(pair)) - (np.cumsum(counts) - counts)[pair]
    t = TransferIndex(pairs.src[pair], pairs.dst[pair], pair, item, turns)
    chunk = send.chunk(t)
    into = chunk if send.into is None else send.into(t)
    step = start + pairs.delay[pair] + turns
    columns = np.broadcast_arrays(step, t.src, t.dst, chunk, into, send.reduce)
    return TransferTable._make(map(np.ravel, columns))
