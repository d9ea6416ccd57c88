"""An MSCCL program: on each GPU, thread blocks that each carry out a list of instructions."""

from dataclasses import dataclass, field
from typing import NamedTuple, TypeAlias

from meshsim.errors import FormatError, ScheduleError

# As MSCCL spells them. RCCL has no underscore in any.
NAMES = {
    "all_reduce": "allreduce",
    "all_gather": "allgather",
    "reduce_scatter": "reduce_scatter",
    "all_to_all": "alltoall",
    "broadcast": "broadcast",
    "reduce": "reduce",
}
BUFFERS = {"i": "input", "o": "output", "s": "scratch"}

Cell: TypeAlias = tuple[str, int]  # a buffer, and a chunk of it


class WrongProgramError(FormatError, ScheduleError):
    """A file that is well formed, but hangs, races or computes something else."""


class Kind(NamedTuple):
    """What a type of instruction does. If it has two operands, it adds them."""

    receives: bool = False
    reads_src: bool = False
    reads_dst: bool = False
    writes_dst: bool = False
    sends: bool = False


KINDS = {
    "s": Kind(reads_src=True, sends=True),
    "r": Kind(receives=True, writes_dst=True),
    "rcs": Kind(receives=True, writes_dst=True, sends=True),
    "rrc": Kind(receives=True, reads_src=True, writes_dst=True),
    "rrs": Kind(receives=True, reads_src=True, sends=True),
    "rrcs": Kind(receives=True, reads_src=True, writes_dst=True, sends=True),
    "cpy": Kind(reads_src=True, writes_dst=True),
    "re": Kind(reads_src=True, reads_dst=True, writes_dst=True),
    "nop": Kind(),
}


@dataclass(slots=True)
class Instruction:
    """A <step>. It acts on `count` chunks in a row, from `src` and `dst`."""

    type: str
    src: Cell
    dst: Cell
    count: int
    waits_for: tuple[int, int] | None = None  # a block of the same GPU, and an instruction of it
    signals: bool = False  # that it has ended, without which none can wait for it
    # Where meshsim wrote the file: the step of the schedule, and the first chunk's place among
    # all its transfers. The runtimes pass over these.
    origin: tuple[int, int] | None = None

    def cells(self) -> tuple[list[Cell], list[Cell]]:
        """Those that it reads, and those that it writes."""
        kind = KINDS[self.type]
        src, dst = (
            [(name, at + i) for i in range(self.count)] for name, at in (self.src, self.dst)
        )
        reads = (src if kind.reads_src else []) + (dst if kind.reads_dst else [])
        return reads, dst if kind.writes_dst else []


@dataclass(eq=False)
class ThreadBlock:
    """A <tb>. It has at most one peer to send to and one to receive from, or else -1."""

    rank: int
    id: int
    send: int
    recv: int
    channel: int
    instructions: list[Instruction] = field(default_factory=list)

    def name(self, index: int) -> str:
        return f"rank {self.rank}, block {self.id}, step {index}"


class Buffers(NamedTuple):
    """How the input and the output lie in a schedule's row of `chunks`."""

    collective: str
    ranks: int
    chunks: int
    inplace: bool

    def span(self, buffer: str, rank: int) -> range:
        """The part of the row that "i" or "o" is."""
        part = self.chunks // self.ranks
        is_part = (self.collective, buffer) in (("all_gather", "i"), ("reduce_scatter", "o"))
        return range(rank * part, (rank + 1) * part) if is_part else range(self.chunks)

    def slot(self, rank: int, cell: Cell) -> int:
        """Its place in the row, which has the scratch after it."""
        buffer, chunk = cell
        return chunk + (self.chunks if buffer == "s" else self.span(buffer, rank).start)

    def memory(self, rank: int, cell: Cell) -> tuple[int, int, bool]:
        """Equal for two names of the same bytes. In place, the input and the output overlap."""
        return rank, self.slot(rank, cell), cell[0] == "o" and not self.inplace


class MscclProgram(NamedTuple):
    name: str
    buffers: Buffers
    blocks: list[list[ThreadBlock]]  # by rank and id
