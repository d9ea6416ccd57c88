"""`read_msccl`: a program's values, given slots, are a schedule."""

import math
import os
from collections import Counter

from meshsim.errors import FormatError, MeshsimError, ScheduleError, unknown
from meshsim.formats.msccl.data_flow import ChunkValue, DataFlow
from meshsim.formats.msccl.execution import Executed, events_of, require_no_race
from meshsim.formats.msccl.parsing import parse
from meshsim.formats.msccl.program import NAMES, MscclProgram, WrongProgramError
from meshsim.formats.xml_files import number_of, read_xml
from meshsim.schedules import Schedule
from meshsim.schedules.goal import Goal
from meshsim.schedules.listing import schedule_of
from meshsim.schedules.transfer_table import TransferTable, table_of_rows

MAX_FILE_BYTES = 2**26


def read_msccl(
    path: str | os.PathLike[str], *, collective: str | None = None, root: int | None = None
) -> Schedule:
    """Read a program for MSCCL or RCCL, and prove it. `write_msccl` has an example.

    Args:
        path: The XML file, which may be gzipped if it ends in .gz.
        collective: What it computes, for a file whose `coll` is "custom".
        root: That of a broadcast or a reduce. None finds it from where the data goes.

    Returns:
        A verified schedule, under the file's `name`.

    Raises:
        FormatError: If the file is damaged.
        ScheduleError: If the program hangs, races or ends with the wrong data. That error is a
            FormatError too, and names the rank and the chunk.
    """
    if collective is not None and collective not in NAMES:
        raise FormatError(unknown("collective of MSCCL", collective, NAMES))
    algo = read_xml(path, "algo", "an MSCCL program", MAX_FILE_BYTES)
    try:
        program = parse(algo, collective)
        events = events_of(program)
        if program.buffers.inplace and number_of(algo, "outofplace", 0, 1, default=0):
            apart = program.buffers._replace(inplace=False)  # it claims to work both ways
            _schedule(program._replace(buffers=apart), events, root)
        return _schedule(program, events, root)
    except MeshsimError as error:
        kind = WrongProgramError if isinstance(error, ScheduleError) else FormatError
        raise kind(f"{path}: {error}") from None


def _schedule(program: MscclProgram, events: list[Executed], root: int | None) -> Schedule:
    require_no_race(program, events)
    buffers = program.buffers
    flow = DataFlow(program.buffers, events)
    goal = Goal.checked(
        buffers.collective, buffers.ranks, _root(flow) if root is None else root, None
    )
    table = _transfers(flow.values, _outputs(flow, goal), buffers.chunks)
    schedule = schedule_of(goal, table, buffers.chunks, program.name)
    schedule.verify()
    return schedule


def _root(flow: DataFlow) -> int:
    """The format has no place for it."""
    buffers = flow.buffers
    cells = (buffers.memory(rank, ("o", 0)) for rank in range(buffers.ranks))
    ends = [flow.held[cell] for cell in cells if cell in flow.held]
    if ends and buffers.collective == "broadcast":
        return Counter(value.first_rank for value in ends).most_common(1)[0][0]
    if ends and buffers.collective == "reduce":
        return max(ends, key=lambda value: value.terms).rank
    return 0


def _outputs(flow: DataFlow, goal: Goal) -> list[tuple[ChunkValue, int]]:
    """What the collective promises, each with the slot that it must end in."""
    buffers = flow.buffers
    outputs = []
    for rank in [goal.root] if goal.collective == "reduce" else range(goal.ranks):
        for chunk, slot in enumerate(buffers.span("o", rank)):
            if (value := flow.held.get(buffers.memory(rank, ("o", chunk)))) is None:
                raise WrongProgramError(
                    f"this is no {goal.collective}: chunk {slot} of rank {rank} is never written."
                )
            outputs.append((value, slot))
    return outputs


def _transfers(
    values: list[ChunkValue], outputs: list[tuple[ChunkValue, int]], chunks: int
) -> TransferTable:
    """Each value goes in its home or, if what is there is still needed, in new scratch.

    That happens since a schedule has one row for both the input and the output, and since a
    message lands when it is sent, not when its receiver gets round to it.
    """
    values = sorted(values, key=lambda value: (value.time, value.order))
    needed: dict[ChunkValue | None, float] = {}
    for value in values:
        needed[value.source] = needed[value.base] = value.time
    needed |= {value: math.inf for value, _ in outputs}
    values = [value for value in values if value in needed or not value.is_staging]
    first_spare = max(chunks, *(value.home + 1 for value in values))
    spares: Counter[int] = Counter()
    slots: dict[ChunkValue, int] = {}
    tenants: dict[tuple[int, int], ChunkValue] = {}
    rows: list[tuple[int, ...]] = []

    def is_free(slot: int, value: ChunkValue) -> bool:
        tenant = tenants.get((value.rank, slot))
        return not tenant or (tenant.time < value.time and needed.get(tenant, 0) <= value.time)

    for value in values:
        rank = value.rank
        time = value.time
        base = value.base
        at_home = value.home >= 0 and is_free(value.home, value)
        in_place = base and (base.time == time or is_free(slots[base], value))
        # A sum stays where it is, unless that would cost a copy into the row later.
        if base and in_place and not (at_home and value.home < chunks and base.time < time):
            slot = slots[base]
        elif at_home:
            slot = value.home
        else:
            slot = first_spare + spares[rank]
            spares[rank] += 1
        slots[value] = slot
        tenants[rank, slot] = value
        if base and slots[base] != slot:
            rows.append((time, rank, rank, slots[base], slot, False))
        if source := value.source:
            rows.append((time, source.rank, rank, slots[source], slot, base is not None))
    last = values[-1].time + 1
    for value, slot in outputs:
        if slots[value] != slot:
            rows.append((last, value.rank, value.rank, slots[value], slot, False))
    return table_of_rows(rows)
