"""Running a program's control flow: an order in which its instructions can happen.

A block runs its instructions in order. One may wait for an instruction of another block on its
GPU, and a receive waits for the oldest message of its peer and channel. Nothing else orders them,
so two that touch one chunk with no chain of such waits between them are a race.
"""

from collections import defaultdict, deque
from collections.abc import Hashable, Iterator
from typing import NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from meshsim.formats.msccl.program import (
    BUFFERS,
    KINDS,
    Cell,
    Instruction,
    MscclProgram,
    ThreadBlock,
    WrongProgramError,
)

Place: TypeAlias = tuple[ThreadBlock, int]  # of an instruction


class Executed(NamedTuple):
    place: Place
    instruction: Instruction
    awaited: Place | None
    sender: Place | None  # of what it receives


def _chunk(cell: Cell) -> str:
    return f"chunk {cell[1]} of the {BUFFERS[cell[0]]}"


def _subject(block: ThreadBlock, index: int) -> str:
    """The instruction, and the chunk that it is about."""
    reads, writes = block.instructions[index].cells()
    about = [f" ({_chunk(cell)})" for cell in (writes or reads)[:1]]
    return "".join([block.name(index), *about])


def _check_waits(program: MscclProgram) -> None:
    connections: dict[Hashable, ThreadBlock] = {}
    for block in (block for own in program.blocks for block in own):
        own = program.blocks[block.rank]
        for index, instruction in enumerate(block.instructions):
            kind = KINDS[instruction.type]
            ways = []
            if kind.sends:
                ways.append(("send to", block.send))
            if kind.receives:
                ways.append(("receive from", block.recv))
            for verb, peer in ways:
                first = connections.setdefault((block.rank, verb, peer, block.channel), block)
                if first is not block:
                    raise WrongProgramError(
                        f"blocks {first.id} and {block.id} of rank {block.rank} both {verb} rank "
                        f"{peer} on channel {block.channel}, so their chunks can swap."
                    )
            if instruction.waits_for is None:
                continue
            other, step = instruction.waits_for
            exists = other < len(own) and 0 <= step < len(own[other].instructions)
            if not (exists and own[other].instructions[step].signals):
                why = 'lacks hasdep="1"' if exists else "does not exist"
                raise WrongProgramError(
                    f"it hangs: {_subject(block, index)} waits for step {step} of block {other}, "
                    f"which {why}."
                )


def events_of(program: MscclProgram) -> list[Executed]:
    """Every instruction, after all that it waits for. Queues are taken to have no limit."""
    _check_waits(program)
    done = {block: 0 for own in program.blocks for block in own}
    queues: dict[Hashable, deque[Place]] = defaultdict(deque)
    blocked: dict[Hashable, list[ThreadBlock]] = defaultdict(list)  # by a place or a connection
    running = deque(done)
    events = []
    while running:
        block = running.popleft()
        if (index := done[block]) == len(block.instructions):
            continue
        instruction = block.instructions[index]
        awaited = None
        kind = KINDS[instruction.type]
        inbox = (block.recv, block.rank, block.channel)
        if instruction.waits_for:
            awaited = program.blocks[block.rank][instruction.waits_for[0]], instruction.waits_for[1]
        if awaited and done[awaited[0]] <= awaited[1]:
            blocked[awaited].append(block)
        elif kind.receives and not queues[inbox]:
            blocked[inbox].append(block)
        else:
            sender = queues[inbox].popleft() if kind.receives else None
            if sender and (sent := sender[0].instructions[sender[1]].count) != instruction.count:
                raise WrongProgramError(
                    f"{_subject(block, index)} receives {instruction.count} chunks, but "
                    f"{_subject(*sender)} sends it {sent}."
                )
            events.append(Executed((block, index), instruction, awaited, sender))
            done[block] += 1
            running.extend([block, *blocked.pop((block, index), ())])
            if kind.sends:
                queues[outbox := (block.rank, block.send, block.channel)].append((block, index))
                running.extend(blocked.pop(outbox, ()))
    _require_all_done(program, done)
    if unreceived := next(filter(None, queues.values()), None):
        block, index = unreceived[0]
        raise WrongProgramError(
            f"{_subject(block, index)} sends to rank {block.send}, which never receives it."
        )
    return events


def _require_all_done(program: MscclProgram, done: dict[ThreadBlock, int]) -> None:
    """Follow the waits from a stuck block, to the one that is the cause or closes a circle."""
    stuck = [block for block, count in done.items() if count < len(block.instructions)]
    if not stuck:
        return
    senders = {(block.rank, block.send, block.channel): block for block in stuck}
    block: ThreadBlock | None = stuck[0]
    seen = set()
    while block and block not in seen:
        seen.add(last := block)
        own = program.blocks[last.rank]
        awaited = last.instructions[done[last]].waits_for
        if awaited and done[own[awaited[0]]] <= awaited[1]:
            block = own[awaited[0]]
            what = f"step {awaited[1]} of block {awaited[0]}"
        else:
            block = senders.get((last.recv, last.rank, last.channel))
            what = f"a message from rank {last.recv} on channel {last.channel}"
    why = "and those waits go round in a circle" if block else "which is never sent"
    raise WrongProgramError(f"it hangs: {_subject(last, done[last])} waits for {what}, {why}.")


def races(program: MscclProgram, events: list[Executed]) -> Iterator[tuple[Place, Place, Cell]]:
    """Each instruction that touches a chunk without waiting for one that it clashes with.

    A vector clock has, for each block, how many of its instructions are known to have ended.
    """
    number = {block: i for i, block in enumerate(b for own in program.blocks for b in own)}
    longest = max((len(block.instructions) for block in number), default=0)
    start = np.zeros(len(number), np.min_scalar_type(longest))
    clocks: dict[ThreadBlock, NDArray[np.integer]] = {}
    kept: dict[Place, NDArray[np.integer]] = {}
    last_use = {cause: e.place for e in events for cause in (e.awaited, e.sender) if cause}
    writer: dict[Hashable, Place] = {}
    readers: dict[Hashable, list[Place]] = defaultdict(list)
    for place, instruction, awaited, sender in events:
        block, index = place
        clock = clocks.pop(block, start)
        for cause in filter(None, (awaited, sender)):
            clock = np.maximum(clock, kept.pop(cause) if last_use[cause] == place else kept[cause])
            clock[number[cause[0]]] = max(clock[number[cause[0]]], cause[1] + 1)
        if index + 1 < len(block.instructions):
            clocks[block] = clock
        if place in last_use:
            kept[place] = clock
        ends = {
            program.buffers.memory(block.rank, end) for end in (instruction.src, instruction.dst)
        }
        if instruction.type == "cpy" and len(ends) == 1:
            continue  # in place, the copy from the input to the output changes nothing
        for is_write, cells in enumerate(instruction.cells()):
            for cell in cells:
                key = program.buffers.memory(block.rank, cell)
                earlier = [writer[key]] if key in writer else []
                if is_write:
                    earlier = earlier + readers.pop(key, [])
                    writer[key] = place
                else:
                    readers[key].append(place)
                for other, step in earlier:
                    if other is not block and clock[number[other]] <= step:
                        yield (other, step), place, cell


def require_no_race(program: MscclProgram, events: list[Executed]) -> None:
    if race := next(races(program, events), None):
        (other, step), (block, index), cell = race
        raise WrongProgramError(
            f"there is a race for {_chunk(cell)} of rank {block.rank}: step {index} of block "
            f"{block.id} and step {step} of block {other.id} both use it, one writes it, and "
            "neither waits for the other."
        )
