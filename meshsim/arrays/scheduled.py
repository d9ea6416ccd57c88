"""Collectives on sharded arrays whose data follows a schedule."""

import numpy as np

from meshsim.arrays.collective_plans import CollectivePlan
from meshsim.arrays.movers import piece_groups, retiler
from meshsim.schedules import Schedule
from meshsim_kernels.jit import Bytes


def reduce_by_schedule(plan: CollectivePlan, schedule: Schedule, op: str, buffer: Bytes) -> Bytes:
    """Run the schedule once for each distinct group."""
    source = plan.source
    target = plan.target
    n = plan.goal.ranks
    scatters = plan.goal.collective == "reduce_scatter"
    # A row has one part for each of the result's blocks: n of them, or for an all-reduce only one.
    parts = target.groups(plan.axes)[:, : n if scatters else 1]
    bounds = target.offsets
    result = np.empty(target.nbytes, np.uint8)
    one_piece = [
        each.with_spec(each.spec.update(unreduced=frozenset())) for each in (source, target)
    ]
    retile = retiler(*one_piece)
    size = source.piece_bytes
    pieces = [retile(buffer[i * size : (i + 1) * size]) for i in range(source.pieces)]
    members = piece_groups(source, plan.axes)

    for blocks in parts.tolist():
        spans = [(int(bounds[block]), int(bounds[block + 1])) for block in blocks]
        if not (width := max(stop - start for start, stop in spans)):
            continue
        piece = spans[0][0] // size
        rows = np.zeros((n, len(spans), width), np.uint8)
        for row, member in zip(rows, members[piece], strict=True):
            for part, (start, stop) in zip(row, spans, strict=True):
                part[: stop - start] = pieces[member][start - piece * size : stop - piece * size]
        reduced = schedule.run(list(rows.view(source.dtype)), op)
        for rank, (start, stop) in enumerate(spans):
            result[start:stop] = reduced[rank][rank].view(np.uint8)[: stop - start]
    return result
