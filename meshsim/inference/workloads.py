"""The two workloads, prefill and decode: one batch, through every stage."""

import itertools
from functools import partial

import numpy as np

from meshsim.inference.memory import Memory
from meshsim.inference.passes import Batch, PricedKernel
from meshsim.inference.pool import Pool, ServedPart
from meshsim.models.writing import Line, Sheet
from meshsim.topology.network import Ints
from meshsim.workloads.actions import COMPUTE_STREAM, DELAY, HOLD, SECONDS, Communicate, Compute
from meshsim.workloads.workload import Workload

TRANSFER = "the cache's transfer"


def decode(pool: Pool, batch: Batch, held: list[Memory]) -> Workload:
    sheet = _begun(pool, held, float(pool.service.software.step_time))
    _run(sheet, pool, batch, pool.parts(batch))
    return sheet.workload(sustained=True)


def prefill(pool: Pool, batch: Batch, held: list[Memory], to: Pool | None = None) -> Workload:
    """It takes at least as long as the host needs to issue it. The cache then goes `to` a pool."""
    wait = float(pool.service.software.request_time)
    parts = pool.parts(batch)
    sheet = _begun(pool, held, wait)
    last = sheet.stages[-1]
    issued = wait + pool.issuing(parts)
    host = sheet.draft.add(DELAY, issued, last, "", "held up by the host")
    _run(sheet, pool, batch, parts)
    sheet.draft.add(DELAY, 0.0, last, COMPUTE_STREAM, "", [host])
    if to is None:
        return sheet.workload(sustained=True)
    send = Communicate("permute", pairs=((0, 1),), purpose=TRANSFER)
    for stage, nbytes in enumerate(to.caches(batch.new)):
        for pairs in _rounds(pool, to, stage):
            groups = sheet.draft.number_of(pairs)
            sheet.draft.add(send, batch.requests * nbytes, groups, COMPUTE_STREAM, TRANSFER)
    return sheet.workload(sustained=True, others=to.ranks.devices)


def _begun(pool: Pool, held: list[Memory], wait: float) -> Sheet:
    sheet = Sheet(pool.ranks, pace=1.0)
    for ranks, memory in zip(sheet.stages, held, strict=True):
        for name, nbytes in memory.items():
            sheet.draft.add(HOLD, nbytes, ranks, "", name)
    sheet.draft.add(DELAY, wait, sheet.stages[0], COMPUTE_STREAM, "the engine")
    return sheet


def _run(sheet: Sheet, pool: Pool, batch: Batch, parts: list[ServedPart]) -> None:
    for stage, numbers in enumerate(pool.stages):
        if stage:
            action, nbytes, _ = pool.ranks.legs(pool.send(batch))[0]
            Line(sheet).add(action, nbytes, "", sheet.pairs(stage - 1, stage))
        for number, run in itertools.groupby(numbers):
            block = sheet.block(number, partial(_write, pool, parts[number]))
            sheet.draft.add(block, len([*run]), sheet.stages[stage])


def _write(pool: Pool, part: ServedPart, line: Line) -> None:
    """Each kernel is named for what limits it."""
    for item in part.items:
        if isinstance(item, PricedKernel):
            action = Compute((item.kernel,), item.kernel.flops)
            line.add(action, pool.factor_of(item)[1], pool.limit_of(item))
        else:
            line.transfer(item)
    line.add(SECONDS, part.gaps, "overhead")


def _rounds(source: Pool, target: Pool, stage: int) -> list[Ints]:
    """Each device of a stage gets its part of the cache from the one in the like place.

    Where several need the same sender, they take turns. Ranks of the target follow the source's.
    """
    senders, receivers = (
        pool.ranks.along(("pp", "dp", "ep", "tp")).reshape(pool.plan.pp, pool.plan.dp, pool.plan.tp)
        for pool in (source, target)
    )
    replicas = min(source.plan.dp, target.plan.dp)
    tp = target.plan.tp
    places = np.arange(tp) * source.plan.tp // tp
    sending = senders[((stage + 1) * source.plan.pp - 1) // target.plan.pp, :replicas, :][:, places]
    pairs = np.stack([sending, source.plan.devices + receivers[stage, :replicas]], axis=-1)
    turn = np.arange(tp) - np.searchsorted(places, places)
    return [pairs[:, turn == each].reshape(-1, 2) for each in range(turn.max() + 1)]
