"""The times of a pass: from its trace or, for a search, from the prices of its operations.

Nothing in a pass overlaps, so the two agree, but where stages lie differently on the network.
"""

import math
from typing import NamedTuple

from meshsim.inference.passes import Batch, PricedKernel
from meshsim.inference.pool import Pool, ServedPart
from meshsim.inference.workloads import TRANSFER
from meshsim.models.operations import Transfer
from meshsim.workloads.traces import Trace


class Timing(NamedTuple):
    whole: float
    stage: float  # for which the busiest stage is at work
    transfer: float = 0.0  # of the cache, which is part of the whole


def traced(pool: Pool, trace: Trace) -> Timing:
    stages = pool.ranks.devices[pool.ranks.groups("pp")[0]].tolist()
    transfer = sum(span.end - span.start for span in trace.critical_path if span.name == TRANSFER)
    return Timing(trace.time, max(_at_work(trace, device) for device in stages), transfer)


def _at_work(trace: Trace, device: int) -> float:
    """Without the sends that take its results away. The legs of an exchange run at once."""
    total = until = 0.0
    for span in trace.spans:
        is_send = span.name == TRANSFER or span.name.startswith("permute")
        if span.kind != "waiting" and not is_send and device in span.ranks:
            total += max(0.0, span.end - max(span.start, until))
            until = max(until, span.end)
    return total


def screened(pool: Pool, batch: Batch, is_prefill: bool) -> Timing:
    parts = pool.parts(batch)
    software = pool.service.software
    each = [_seconds(pool, part) for part in parts]
    stages = [sum(each[part] * n for part, n in counts.items()) for counts in pool.counts]
    sends = (len(stages) - 1) * _transfer(pool, pool.send(batch)) if len(stages) > 1 else 0.0
    if is_prefill:
        whole = float(software.request_time) + max(sum(stages) + sends, pool.issuing(parts))
    else:
        whole = float(software.step_time) + sum(stages) + sends
    return Timing(whole, max(stages))


def _seconds(pool: Pool, part: ServedPart) -> float:
    return part.gaps + sum(
        math.prod(pool.factor_of(item)) if isinstance(item, PricedKernel) else _transfer(pool, item)
        for item in part.items
    )


def _transfer(pool: Pool, transfer: Transfer) -> float:
    return max(map(pool.ranks.seconds, pool.ranks.legs(transfer)))
