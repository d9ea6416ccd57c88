"""A schedule's transfers as moves between MSCCL's buffers, which can happen one after another."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass

from meshsim.formats.msccl.program import Buffers, Cell
from meshsim.schedules import Schedule
from meshsim.schedules.listing import table_of
from meshsim.schedules.transfer_table import TransferTable, by_step

_MOST_CHUNKS = 71  # of one instruction


@dataclass(slots=True)
class BufferMove:
    """`count` chunks go from `source` on one rank to `target` on another, added to any `base`."""

    src: int
    dst: int
    source: Cell
    target: Cell
    base: Cell | None = None
    origin: tuple[int, int] | None = None  # as for an instruction
    count: int = 1

    def goes_on_with(self, other: "BufferMove") -> bool:
        """Whether one instruction can do both."""

        def ahead(pair: tuple[object, int] | None) -> tuple[object, int] | None:
            return pair and (pair[0], pair[1] + self.count)

        # The runtimes fuse local additions by their first chunk alone, so those stay single.
        if self.count == _MOST_CHUNKS or (self.base and self.src == self.dst):
            return False
        mine = self.src, self.dst, *map(ahead, (self.source, self.target, self.base, self.origin))
        return mine == (other.src, other.dst, other.source, other.target, other.base, other.origin)


class _Memory:
    """Where each slot of each rank's row is. Out of place, the input is never written."""

    def __init__(self, schedule: Schedule, buffers: Buffers) -> None:
        self._schedule = schedule
        self._buffers = buffers
        self.written: set[tuple[int, int]] = set()
        self._spilled: list[dict[int, int]] = [{} for _ in range(buffers.ranks)]

    def has_output(self, rank: int) -> bool:
        return self._buffers.collective != "reduce" or rank == self._schedule.root

    def to_write(self, rank: int, slot: int) -> Cell:
        buffers = self._buffers
        if slot >= buffers.chunks:
            return "s", slot - buffers.chunks
        if buffers.inplace:
            return "o" if buffers.collective == "all_gather" else "i", slot
        if slot in (span := buffers.span("o", rank)) and self.has_output(rank):
            return "o", slot - span.start
        return self.spare(rank, slot)

    def to_read(self, rank: int, slot: int) -> Cell:
        span = self._buffers.span("i", rank)
        if self._buffers.inplace or (rank, slot) in self.written or slot not in span:
            return self.to_write(rank, slot)
        return "i", slot - span.start

    def spare(self, rank: int, key: int) -> Cell:
        """Scratch past the schedule's own, the same for the same key."""
        spilled = self._spilled[rank]
        return "s", self._schedule.scratch + spilled.setdefault(key, len(spilled))

    def is_empty(self, rank: int, slot: int) -> bool:
        return slot >= self._buffers.chunks and (rank, slot) not in self.written


def _moves_of_step(rows: TransferTable, first: int, memory: _Memory) -> Iterator[BufferMove]:
    """A step reads the state from before it, so what would overwrite that waits in scratch.

    So no receive waits for a send of its own step, which could hang if a connection were full.
    """
    listed = list(zip(*(column.tolist() for column in rows), strict=True))
    sources = [(src, memory.to_read(src, chunk)) for _, src, _, chunk, _, _ in listed]
    read = set(sources)
    staged: Counter[int] = Counter()
    afterwards = []
    for place, (step, src, dst, _, into, reduce) in enumerate(listed):
        base = memory.to_read(dst, into) if reduce and not memory.is_empty(dst, into) else None
        target = memory.to_write(dst, into)
        origin = (step, first + place)
        memory.written.add((dst, into))
        move = BufferMove(src, dst, sources[place][1], target, base, origin)
        if (dst, target) in read:
            staged[dst] += 1
            stage = memory.spare(dst, -staged[dst])
            afterwards.append(BufferMove(dst, dst, stage, target, base, origin))
            move.target = stage
            move.base = None
        elif src == dst and base and base != target:  # a local addition has no third operand
            yield BufferMove(dst, dst, base, target)
            move.base = target
        yield move
    yield from afterwards


def _unmerged(schedule: Schedule, buffers: Buffers) -> Iterator[BufferMove]:
    memory = _Memory(schedule, buffers)
    first = 0
    for rows in by_step(table_of(schedule, "export")):
        yield from _moves_of_step(rows, first, memory)
        first += len(rows.step)
    for rank in filter(memory.has_output, range(buffers.ranks)):
        for slot in buffers.span("o", rank):
            source = memory.to_read(rank, slot)
            target = memory.to_write(rank, slot)
            if source != target:
                yield BufferMove(rank, rank, source, target)


def moves_of(schedule: Schedule, buffers: Buffers) -> list[BufferMove]:
    moves: list[BufferMove] = []
    for move in _unmerged(schedule, buffers):
        if moves and moves[-1].goes_on_with(move):
            moves[-1].count += 1
        else:
            moves.append(move)
    return moves
