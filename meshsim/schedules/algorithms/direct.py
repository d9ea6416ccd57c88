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
    from_root = Pairs(src=request.root, dst=np.delete(ranks, request.root))
    # Each case says how data spreads out. `from_spreading` turns that round for those that gather.
    match collective:
        case "all_gather" | "reduce_scatter" | "all_reduce":
            send = Send(AllPairs(ranks), chunk=lambda t: t.src)
        case "all_to_all":
            send = Send(AllPairs(ranks), chunk=lambda t: t.dst, into=lambda t: t.src)
        case "broadcast" | "reduce":
            send = Send(from_root, chunk=lambda t: 0)
        case "scatter" | "gather":
            send = Send(from_root, chunk=lambda t: t.dst)
        case "barrier":
            arrive = Send(AllPairs(ranks), chunk=lambda t: 0, reduce=True)
            return request._schedule([Step(arrive)], chunks=1)
        case "permute" if request._goal.pairs is not None:
            src, dst = np.reshape(request._goal.pairs, (-1, 2)).T
            send = Send(Pairs(src, dst), chunk=lambda t: 0)
        case _:  # send_recv, and a permute that lists no pairs
            send = Send(shift(ranks), chunk=lambda t: 0)
    chunks = len(ranks) if collective in (*PARTITIONED, "all_reduce") else 1
    return request._schedule(from_spreading(collective, [Step(send)]), chunks)
