"""`write_msccl`: a schedule as XML."""

import os
import warnings
from pathlib import Path
from xml.etree import ElementTree

from meshsim.errors import FormatError, ScheduleError, unknown
from meshsim.formats.msccl.moves import BufferMove, moves_of
from meshsim.formats.msccl.program import NAMES, Buffers, Instruction, ThreadBlock
from meshsim.formats.msccl.thread_blocks import RuntimeLimits, blocks_of, limits_passed, scratch_of
from meshsim.schedules import Schedule
from meshsim.support.files import write_atomically
from meshsim.units import Quantity, parse_size

NOT_RUN = "No file that meshsim has written has been run on a GPU."

# From the tighter to the looser: RCCL of 2024, and microsoft/msccl.
_LIMITS = {
    "rccl": RuntimeLimits(steps=64, blocks=64),
    "msccl": RuntimeLimits(steps=256, blocks=216),
}
_PROTOCOLS = ("Simple", "LL", "LL128")
_LONGEST_NAME = 63


def write_msccl(
    schedule: Schedule,
    path: str | os.PathLike[str],
    *,
    runtime: str | None = None,
    inplace: bool | None = None,
    protocol: str = "Simple",
    sizes: tuple[Quantity, Quantity] = (0, "1TiB"),
) -> None:
    """Prove a schedule, and write it for MSCCL or RCCL. No such file has been run on a GPU.

    Args:
        schedule: An all-reduce, all-gather, reduce-scatter, all-to-all, broadcast or reduce.
        path: The XML file. One that is already there is replaced whole, or left as it was.
        runtime: "msccl" or "rccl", whose limits it must keep to. With None it keeps to both if it
            can, and warns if only to MSCCL's. They spell reduce-scatter differently, so for RCCL
            say so.
        inplace: Whether it is for calls whose input and output overlap. With None all are, except
            an all-to-all.
        protocol: How NCCL is to move the data: "Simple", "LL" or "LL128".
        sizes: The least and the most bytes for which the runtime is to use it. The default covers
            any real call.

    Raises:
        ScheduleError: If the schedule is wrong, passes a limit of the runtime, or reduces in a
            switch.
        FormatError: If the runtime or protocol is unknown, the sizes are out of order, or the path
            ends in .gz.

    Example:
        >>> import tempfile, meshsim as ms
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     write_msccl(ms.schedule("all_reduce", "ring", 4), f"{folder}/ring.xml")
        ...     ms.formats.read_msccl(f"{folder}/ring.xml")
        <Schedule all_reduce by ring: 4 ranks, 4 chunks, 6 steps>
    """
    _check(schedule, runtime, protocol)
    if Path(path).suffix.lower() == ".gz":
        raise FormatError(f"the runtimes read plain XML, so {path} should end in .xml.")
    least, most = map(parse_size, sizes)
    if least > most:
        raise FormatError(f"sizes is the least and then the most bytes, not {sizes!r}.")
    schedule.verify()
    inplace = schedule.collective != "all_to_all" if inplace is None else bool(inplace)
    buffers = Buffers(schedule.collective, schedule.ranks, schedule.chunks, inplace)
    blocks = _within_limits(schedule, moves_of(schedule, buffers), buffers, runtime)
    name = NAMES[schedule.collective]
    algo = _element(
        None,
        "algo",
        name="".join(filter(str.isprintable, schedule.algorithm))[:_LONGEST_NAME],
        proto=protocol,
        nchannels=max((block.channel + 1 for own in blocks for block in own), default=1),
        nchunksperloop=schedule.chunks,
        ngpus=schedule.ranks,
        coll=name.replace("_", "") if runtime == "rccl" else name,
        inplace=int(inplace),
        outofplace=int(not inplace),
        minBytes=least,
        maxBytes=most,
    )
    for rank, own in enumerate(blocks):
        _add_gpu(algo, rank, own, buffers)
    ElementTree.indent(algo)
    root = f" Its root is rank {schedule.root}." if name in ("broadcast", "reduce") else ""
    # The runtimes' own small parser takes no <?xml?> line.
    text = ElementTree.tostring(algo, "unicode")
    write_atomically(path, f"<!-- Proved by meshsim.{root} {NOT_RUN} -->\n{text}\n")


def _check(schedule: Schedule, runtime: str | None, protocol: str) -> None:
    if not isinstance(schedule, Schedule):
        raise ScheduleError(f"write_msccl takes a Schedule and then a path, not {schedule!r}.")
    if schedule.collective not in NAMES:
        raise ScheduleError(f"MSCCL has no {schedule.collective}. It has: {', '.join(NAMES)}.")
    if schedule.switches:
        raise ScheduleError(f"{schedule} sends to a switch, and MSCCL only sends between GPUs.")
    if runtime not in (None, *_LIMITS):
        raise FormatError(unknown("runtime", runtime, _LIMITS))
    if protocol not in _PROTOCOLS:
        raise FormatError(unknown("protocol", protocol, _PROTOCOLS))


def _within_limits(
    schedule: Schedule, moves: list[BufferMove], buffers: Buffers, runtime: str | None
) -> list[list[ThreadBlock]]:
    refusals: list[str] = []
    for name in [runtime] if runtime else _LIMITS:
        blocks = blocks_of(moves, buffers, _LIMITS[name])
        if passed := "; ".join(limits_passed(blocks, buffers, _LIMITS[name])):
            refusals.append(f"{name.upper()} cannot load it: {passed}.")
            continue
        if refusals:
            warnings.warn(f"{schedule} is written for MSCCL. {refusals[0]}", stacklevel=3)
        return blocks
    raise ScheduleError(f"{schedule} is too large. {' '.join(refusals)}")


def _element(
    parent: ElementTree.Element | None, tag: str, /, **attributes: object
) -> ElementTree.Element:
    element = ElementTree.Element(tag, {key: str(value) for key, value in attributes.items()})
    if parent is not None:
        parent.append(element)
    return element


def _add_gpu(
    algo: ElementTree.Element, rank: int, blocks: list[ThreadBlock], buffers: Buffers
) -> None:
    sizes = {f"{buffer}_chunks": len(buffers.span(buffer, rank)) for buffer in "io"}
    gpu = _element(algo, "gpu", id=rank, **sizes, s_chunks=scratch_of(blocks))
    for block in blocks:
        tb = _element(gpu, "tb", id=block.id, send=block.send, recv=block.recv, chan=block.channel)
        for index, instruction in enumerate(block.instructions):
            _element(tb, "step", s=index, **_attributes(instruction))


def _attributes(instruction: Instruction) -> dict[str, object]:
    names = ("type", "srcbuf", "srcoff", "dstbuf", "dstoff", "cnt", "depid", "deps", "hasdep")
    values = (
        instruction.type,
        *instruction.src,
        *instruction.dst,
        instruction.count,
        *(instruction.waits_for or (-1, -1)),
        int(instruction.signals),
        *(instruction.origin or ()),
    )
    return dict(zip((*names, "round", "order"), values, strict=False))
