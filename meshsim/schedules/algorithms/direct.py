"""Direct exchange: everything goes straight to where it is needed, all in one step.

Time of an all-to-all through a switch: latency + (n - 1) / n size / bandwidth.
"""

import numpy as np

from meshsim.schedules.algorithms.phases import from_spreading
from meshsim.schedules.collectives import PARTITIONED
from meshsim.schedules.patterns import AllPairs, Pairs, Send, Step, shift
from meshsim.schedules.request import ScheduleRequest
from meshsim.schedules.schedule import Schedule


def direct(request: ScheduleRequest) -> Schedule:
    collective = request.collective
    ranks = np.arange(request.ranks)
    from_root = Pairs(request.root, np.delete(ranks, request.root))
    match collective:
        case "all_gather" | "reduce_scatter" | "all_reduce":
            send = Send(AllPairs(ranks), lambda t: t.src)
        case "all_to_all":
            send = Send(AllPairs(ranks), lambda t: t.dst, into=lambda t: t.src)
        case "broadcast" | "reduce":
            send = Send(from_root, lambda t: 0)
        case "scatter" | "gather":
            send = Send(from_root, lambda t: t.dst)
        case "barrier":
            arrive = Send(AllPairs(ranks), lambda t: 0, reduce=True)
            return request._schedule([Step(arrive)], chunks=1)
        case _:
            pairs = request._goal.pairs
            chosen = shift(ranks) if pairs is None else Pairs(*np.reshape(pairs, (-1, 2)).T)
            send = Send(chosen, lambda t: 0)
    chunks = len(ranks) if collective in (*PARTITIONED, "all_reduce") else 1
    return request._schedule(from_spreading(collective, [Step(send)]), chunks)
