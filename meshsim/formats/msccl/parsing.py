"""From XML to a program, with every number checked."""

import contextlib
from collections.abc import Iterator
from typing import TYPE_CHECKING

from meshsim.errors import FormatError
from meshsim.formats.msccl.program import (
    BUFFERS,
    KINDS,
    NAMES,
    Buffers,
    Instruction,
    MscclProgram,
    ThreadBlock,
)
from meshsim.formats.xml_files import number_of, text_of
from meshsim.schedules.collectives import PARTITIONED

if TYPE_CHECKING:
    from xml.etree.ElementTree import Element

MAX_BLOCKS = 2**15
MAX_CHUNKS = 2**21  # in the rows of all ranks; and that all instructions act on
_COLLECTIVES = {
    spelled: name for name, each in NAMES.items() for spelled in (each, each.replace("_", ""))
}


@contextlib.contextmanager
def _at(where: str) -> Iterator[None]:
    try:
        yield
    except FormatError as error:
        raise FormatError(f"{where}: {error}") from None


def _numbered(parent: "Element", tag: str, key: str) -> list["Element"]:
    """The children, in the order of their numbers, which must run from 0 with none left out."""
    found = {number_of(child, key, 0, MAX_CHUNKS): child for child in parent.findall(tag)}
    for number in range(len(parent.findall(tag))):
        if number not in found:
            raise FormatError(
                f'there is no <{tag} {key}="{number}">. They count from 0, once each.'
            )
    return [found[number] for number in range(len(found))]


def _buffers(algo: "Element", collective: str | None) -> Buffers:
    if collective is None:
        if algo.get("coll", "custom") == "custom":
            raise FormatError("it does not name its collective. Pass collective=.")
        collective = _COLLECTIVES[text_of(algo, "coll", _COLLECTIVES)]
    ranks = number_of(algo, "ngpus", 1, MAX_BLOCKS, default=len(algo.findall("gpu")) or None)
    chunks = number_of(algo, "nchunksperloop", 1, MAX_CHUNKS // ranks)
    if collective in PARTITIONED and chunks % ranks:
        raise FormatError(
            f"{collective} gives each rank an equal part, but nchunksperloop % ngpus = "
            f"{chunks} % {ranks} = {chunks % ranks}."
        )
    return Buffers(collective, ranks, chunks, bool(number_of(algo, "inplace", 0, 1, default=0)))


def _instruction(step: "Element", block: ThreadBlock, sizes: dict[str, int]) -> Instruction:
    kind = KINDS[name := text_of(step, "type", KINDS)]
    src, dst = (
        (text_of(step, f"{end}buf", BUFFERS), number_of(step, f"{end}off", -1, MAX_CHUNKS))
        for end in ("src", "dst")
    )
    count = number_of(step, "cnt", 0, MAX_CHUNKS) if any(kind) else 0
    for (buffer, first), is_used in ((src, kind.reads_src), (dst, kind.writes_dst)):
        if is_used and not 0 <= first <= sizes[buffer] - count:
            raise FormatError(
                f"it uses chunk {first if first < 0 else first + count - 1} of the "
                f"{BUFFERS[buffer]} buffer, which has {sizes[buffer]}."
            )
    for does, peer, verb in ((kind.sends, block.send, "send"), (kind.receives, block.recv, "recv")):
        if does and peer < 0:
            raise FormatError(f'it is of type {name}, but its block has {verb}="-1".')
    awaited = (
        number_of(step, "depid", -1, MAX_BLOCKS, -1),
        number_of(step, "deps", -1, MAX_CHUNKS, -1),
    )
    origin = number_of(step, "round", 0, 2**31, -1), number_of(step, "order", 0, 2**31, -1)
    return Instruction(
        name,
        src,
        dst,
        count,
        waits_for=awaited if awaited[0] >= 0 else None,
        signals=bool(number_of(step, "hasdep", 0, 1, default=0)),
        origin=origin if min(origin) >= 0 else None,
    )


def _blocks(gpu: "Element", rank: int, buffers: Buffers) -> list[ThreadBlock]:
    with _at(f"rank {rank}"):
        sizes = {buffer: len(buffers.span(buffer, rank)) for buffer in "io"}
        for buffer, size in sizes.items():
            if (declared := number_of(gpu, f"{buffer}_chunks", 0, MAX_CHUNKS)) not in (0, size):
                raise FormatError(
                    f"{buffer}_chunks is {declared}, but the {BUFFERS[buffer]} of this "
                    f"{buffers.collective} has {size} of the {buffers.chunks} chunks."
                )
        sizes["s"] = number_of(gpu, "s_chunks", 0, MAX_CHUNKS)
        elements = _numbered(gpu, "tb", "id")
    blocks = []
    for number, tb in enumerate(elements):
        with _at(f"rank {rank}, block {number}"):
            send, recv = (number_of(tb, end, -1, buffers.ranks - 1) for end in ("send", "recv"))
            if rank in (send, recv):
                raise FormatError("it has its own rank as a peer.")
            blocks.append(
                block := ThreadBlock(rank, number, send, recv, number_of(tb, "chan", -1, 2**16))
            )
            steps = _numbered(tb, "step", "s")
        for index, step in enumerate(steps):
            with _at(block.name(index)):
                block.instructions.append(_instruction(step, block, sizes))
    return blocks


def parse(algo: "Element", collective: str | None) -> MscclProgram:
    """`collective` takes the place of the one that the file names."""
    buffers = _buffers(algo, collective)
    gpus = _numbered(algo, "gpu", "id")
    if len(gpus) != buffers.ranks:
        raise FormatError(f"ngpus is {buffers.ranks}, but there are {len(gpus)} <gpu> elements.")
    if (count := len(algo.findall("gpu/tb"))) > MAX_BLOCKS:
        raise FormatError(f"it has {count:,} thread blocks, and the limit is {MAX_BLOCKS:,}.")
    blocks = [_blocks(gpu, rank, buffers) for rank, gpu in enumerate(gpus)]
    handled = sum(each.count for own in blocks for block in own for each in block.instructions)
    if handled > MAX_CHUNKS:
        raise FormatError(f"its steps act on {handled:,} chunks, and the limit is {MAX_CHUNKS:,}.")
    return MscclProgram(algo.get("name") or "msccl", buffers, blocks)
