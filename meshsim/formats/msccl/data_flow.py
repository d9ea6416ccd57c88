"""The data flow of a program: each value that it makes, from what, and how soon."""

from collections.abc import Hashable
from dataclasses import dataclass

from meshsim.formats.msccl.execution import Executed, Place
from meshsim.formats.msccl.program import (
    BUFFERS,
    KINDS,
    Buffers,
    Cell,
    ThreadBlock,
    WrongProgramError,
)

# Messages travel at multiples of this, and work inside a GPU happens in between. So that work
# never puts one rank's messages out of step with another's.
ROUND = 2**22


@dataclass(eq=False, slots=True)
class ChunkValue:
    """A chunk on a rank: a copy of `source`, added to `base` if it has one; or else an input."""

    rank: int
    home: int  # the slot of the row that the program keeps it in, or -1
    time: int = -1  # of the transfer that makes it
    order: int = 0  # among the transfers of that time
    source: "ChunkValue | None" = None
    base: "ChunkValue | None" = None
    is_shared: bool = False  # it has been read, or has a second name
    is_staging: bool = False  # it is only there for a writer's safety, and may be left out
    first_rank: int = 0  # where its data started
    terms: int = 1  # how many inputs are added up in it


@dataclass(slots=True)
class _Sent:
    """A chunk on its way, from this value on the sender."""

    value: ChunkValue
    time: int
    order: int


class DataFlow:
    """Follows the instructions, in an order in which they can happen.

    A message goes in the first round in which its data is there and its block is free. A block
    sends one message a round, which keeps a pipeline a pipeline.
    """

    def __init__(self, buffers: Buffers, events: list[Executed]) -> None:
        self.buffers = buffers
        self.values: list[ChunkValue] = []
        self.held: dict[Hashable, ChunkValue] = {}
        for rank in range(buffers.ranks):
            for chunk, slot in enumerate(buffers.span("i", rank)):
                self.values.append(value := ChunkValue(rank, slot, first_rank=rank))
                self.held[buffers.memory(rank, ("i", chunk))] = value
        self._messages: dict[Place, list[_Sent]] = {}
        self._free_at: dict[Place, int] = {}  # when what follows an instruction may start
        self._last_send: dict[ThreadBlock, int] = {}
        for event in events:
            self._carry_out(event)

    def _carry_out(self, event: Executed) -> None:
        (block, index), instruction, awaited, sender = event
        kind = KINDS[instruction.type]
        origin = instruction.origin
        now = max(
            self._free_at.get((block, index - 1), 0), self._free_at[awaited] if awaited else 0
        )
        now = origin[0] * ROUND if origin else now
        results: list[ChunkValue] = []
        for i in range(instruction.count):
            src, dst = ((buffer, at + i) for buffer, at in (instruction.src, instruction.dst))
            order = origin[1] + i if origin else len(self.values)
            operand = self._read(event.place, src) if kind.reads_src else None
            if sender:
                arrival = self._messages[sender][i]
                kept_in = dst if kind.writes_dst else src
                overwrites = kind.writes_dst and src == dst
                results.append(self._make(block.rank, kept_in, arrival, operand, overwrites))
            elif operand:
                results.append(
                    operand if kind.sends else self._locally(event, dst, operand, now, order)
                )
            if kind.writes_dst:
                self.held[self.buffers.memory(block.rank, dst)] = results[-1]
        # What is made locally holds up only what reads it, so a run of additions is one step.
        is_local = not (kind.sends or kind.receives)
        now = max([now, *(value.time + (not is_local) for value in results)])
        if kind.sends:
            earliest = now if origin else max(now, self._last_send.get(block, -1) + 1)
            now = self._last_send[block] = -(-earliest // ROUND) * ROUND
            first = origin[1] if origin else len(self.values)
            self._messages[event.place] = [_Sent(v, now, first + i) for i, v in enumerate(results)]
            for value in results:
                value.is_shared = True
        self._free_at[event.place] = now

    def _read(self, place: Place, cell: Cell) -> ChunkValue:
        block, index = place
        if value := self.held.get(self.buffers.memory(block.rank, cell)):
            return value
        raise WrongProgramError(
            f"{block.name(index)} reads chunk {cell[1]} of the {BUFFERS[cell[0]]}, which nothing "
            "has written."
        )

    def _locally(
        self, event: Executed, dst: Cell, operand: ChunkValue, now: int, order: int
    ) -> ChunkValue:
        rank = event.place[0].rank
        origin = event.instruction.origin
        base = self._read(event.place, dst) if KINDS[event.instruction.type].reads_dst else None
        if not (base or origin) and operand.home == self.buffers.slot(rank, dst):
            operand.is_shared = True
            return operand  # from the input to the same place in the output
        if origin and operand.source and not operand.base and operand.time == now:
            # The writer let it wait in scratch, so the two instructions are one transfer.
            operand.is_staging = True
            return self._make(rank, dst, _Sent(operand.source, now, order), base, True)
        operand.is_shared = True
        return self._make(rank, dst, _Sent(operand, max(now, operand.time + 1), order), base, True)

    def _make(
        self, rank: int, cell: Cell | None, sent: _Sent, base: ChunkValue | None, overwrites: bool
    ) -> ChunkValue:
        """The value that `sent` makes on arrival. If `overwrites`, `base` is read no more."""
        home = self.buffers.slot(rank, cell) if cell else -1
        value = ChunkValue(rank, home, sent.time, sent.order, sent.value, base)
        value.first_rank = sent.value.first_rank
        value.terms = sent.value.terms
        if base:
            # Several chunks may be added to one at the same time, if nothing sees the sums between.
            earliest = base.time if overwrites and not base.is_shared else base.time + 1
            if value.time < earliest and sent.value.rank != rank:
                value.source = self._make(rank, None, sent, None, False)  # it waits in scratch
            value.time = max(value.time, earliest)
            if value.time == base.time:
                value.order = max(value.order, base.order)
            value.terms = min(value.terms + base.terms, self.buffers.ranks)
            base.is_shared = True
        self.values.append(value)
        return value
