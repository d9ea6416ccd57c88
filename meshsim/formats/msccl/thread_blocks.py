"""Dealing moves out to thread blocks, within the limits of a runtime.

Each block only sends to one peer, only receives from one, or only works locally. All keep the order
of the moves, so the earliest move that is left can always go ahead, however small the buffers are.
"""

import itertools
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterator
from typing import NamedTuple, TypeAlias

from meshsim.formats.msccl.moves import BufferMove
from meshsim.formats.msccl.program import Buffers, Instruction, ThreadBlock

_Pair: TypeAlias = tuple[int, int]
_BLOCKS_A_CHANNEL = 32
_NOTHING = ("i", -1)


class RuntimeLimits(NamedTuple):
    """Of a runtime, on each GPU."""

    steps: int  # of a block
    blocks: int
    channels: int = 32
    elements: int = 4095  # of XML
    chunks: int = 2**15  # of a buffer, since offsets have 16 bits


def _lanes(
    counts: dict[_Pair, int], blocks: list[list[ThreadBlock]]
) -> dict[_Pair, list[list[ThreadBlock]]]:
    """Make the blocks. A lane is a sender and its receiver on one channel, or one local block."""
    crowd: Counter[_Pair] = Counter()  # by rank and channel
    lanes = defaultdict(list)
    ranks = len(blocks)
    for src, dst in sorted(counts, key=lambda pair: ((pair[1] - pair[0]) % ranks, pair)):
        ends = [(src, -1, -1)] if src == dst else [(src, dst, -1), (dst, -1, src)]
        channels = (
            c for c in itertools.count() if max(crowd[src, c], crowd[dst, c]) < _BLOCKS_A_CHANNEL
        )
        for channel in itertools.islice(channels, counts[src, dst]):
            lane = [
                ThreadBlock(rank, len(blocks[rank]), send, recv, channel)
                for rank, send, recv in ends
            ]
            for block in lane:
                blocks[block.rank].append(block)
                crowd[block.rank, channel] += 1
            lanes[src, dst].append(lane)
    return lanes


def _instructions(move: BufferMove) -> list[Instruction]:
    """One for each block of a lane."""
    if move.src == move.dst:
        parts = [("re" if move.base else "cpy", move.source)]
    else:
        parts = [("s", move.source), ("rrc", move.base) if move.base else ("r", move.source)]
    return [
        Instruction(name, src, move.target, move.count, origin=move.origin) for name, src in parts
    ]


class _Waits:
    """Makes each instruction wait for those of other blocks that use its chunks before it."""

    def __init__(self, buffers: Buffers) -> None:
        self._buffers = buffers
        self._writer: dict[Hashable, dict[ThreadBlock, int]] = {}
        self._readers: dict[Hashable, dict[ThreadBlock, int]] = defaultdict(dict)
        self._waited: dict[tuple[ThreadBlock, ThreadBlock], int] = {}

    def append(self, block: ThreadBlock, instruction: Instruction) -> None:
        reads, writes = (
            [self._buffers.memory(block.rank, cell) for cell in cells]
            for cells in instruction.cells()
        )
        users = [self._writer.get(key, {}) for key in reads + writes]
        users += [self._readers.pop(key, {}) for key in writes]
        awaited: dict[ThreadBlock, int] = {}
        for other, index in (item for each in users for item in each.items()):
            if other is not block and index > self._waited.get((block, other), -1):
                awaited[other] = self._waited[block, other] = index
        # An instruction names one wait, so the others are empty instructions before it.
        steps = [
            *(Instruction("nop", _NOTHING, _NOTHING, 0) for _ in range(len(awaited) - 1)),
            instruction,
        ]
        for step, (other, index) in zip(steps, awaited.items(), strict=False):
            step.waits_for = (other.id, index)
            other.instructions[index].signals = True
        block.instructions += steps
        for key in reads:
            self._readers[key][block] = len(block.instructions) - 1
        for key in writes:
            self._writer[key] = {block: len(block.instructions) - 1}


def blocks_of(
    moves: list[BufferMove], buffers: Buffers, limits: RuntimeLimits
) -> list[list[ThreadBlock]]:
    """A pair of ranks takes more channels, in turns, until none of its blocks is too long."""
    sizes = Counter((move.src, move.dst) for move in moves)
    counts = {pair: -(-size // limits.steps) for pair, size in sizes.items()}
    while True:
        blocks: list[list[ThreadBlock]] = [[] for _ in range(buffers.ranks)]
        lanes = _lanes(counts, blocks)
        waits = _Waits(buffers)
        turns = {pair: itertools.cycle(own) for pair, own in lanes.items()}
        for move in moves:
            lane = next(turns[move.src, move.dst])
            for block, instruction in zip(lane, _instructions(move), strict=True):
                waits.append(block, instruction)
        before = dict(counts)
        for pair, own in lanes.items():
            longest = max(len(block.instructions) for lane in own for block in lane)
            counts[pair] = max(
                counts[pair], min(sizes[pair], -(-longest * len(own) // limits.steps))
            )
        if counts == before or max(map(len, blocks)) > limits.blocks:
            return blocks


def scratch_of(blocks: list[ThreadBlock]) -> int:
    """The chunks of scratch that one rank's blocks use."""
    cells = (cell for block in blocks for each in block.instructions for cell in each.cells()[1])
    return max((chunk + 1 for buffer, chunk in cells if buffer == "s"), default=0)


def limits_passed(
    blocks: list[list[ThreadBlock]], buffers: Buffers, limits: RuntimeLimits
) -> Iterator[str]:
    """A clause for each."""
    needs = {
        "thread blocks": (limits.blocks, list(map(len, blocks))),
        "steps in a thread block": (
            limits.steps,
            [max((len(block.instructions) for block in own), default=0) for own in blocks],
        ),
        "channels": (
            limits.channels,
            [max((block.channel + 1 for block in own), default=0) for own in blocks],
        ),
        # Each GPU keeps <algo>, every <gpu>, and its own blocks and steps.
        "XML elements": (
            limits.elements,
            [1 + buffers.ranks + sum(1 + len(b.instructions) for b in own) for own in blocks],
        ),
        "chunks in a buffer": (
            limits.chunks,
            [max(buffers.chunks, scratch_of(own)) for own in blocks],
        ),
    }
    for what, (limit, by_rank) in needs.items():
        if (most := max(by_rank)) > limit:
            yield f"rank {by_rank.index(most)} needs {most:,} {what}, and the limit is {limit:,}"
