"""Matching collectives: the k-th of each member of a group meets the k-th of every other."""

import numpy as np

from meshsim.runtime import diagnosis
from meshsim.runtime.buffers import fits, leaves
from meshsim.runtime.collective_results import COMBINERS
from meshsim.runtime.ranks import Call
from meshsim.runtime.signatures import Array
from meshsim.runtime.traffic import Traffic

__tracebackhide__ = True


def arrive(call: Call) -> None:
    """The last to arrive checks that all agree, and works out everyone's result."""
    group = call.group
    call.number = number = group.collectives_called[call.position]
    group.collectives_called[call.position] += 1
    if (arrived := group.arrivals.get(number)) is None:
        arrived = group.arrivals[number] = {}
    arrived[call.position] = call
    if len(arrived) < group.size:
        return
    calls = [arrived[position] for position in range(group.size)]
    if error := diagnosis.disagreement(calls):
        raise error
    del group.arrivals[number]
    results, sizes = COMBINERS[call.signature.operation](calls)
    if call.signature.operation != "all_reduce":  # there, each rank has checked its own `out`
        for each, result in zip(calls, results, strict=True):
            if each.out is not None and result is not None:
                _require_room(each, result, calls)
    traffic = None if sizes is None else Traffic(call.signature, group, calls[0].site, sizes)
    for each, result in zip(calls, results, strict=True):
        each.complete(result, traffic)


def leave(call: Call) -> None:
    """Take a call back. The ranks that have arrived then wait for it in vain."""
    assert call.number is not None
    arrived = call.group.arrivals.get(call.number, {})
    if arrived.pop(call.position, None) and not arrived:
        del call.group.arrivals[call.number]


def _require_room(call: Call, result: Array | list[Array], calls: list[Call]) -> None:
    """A rank that gives `out` has said what it expects, and its peers may send something else."""
    rooms = leaves(call.out)
    if not isinstance(result, list):
        if not fits(result, rooms[0]):
            raise diagnosis.misfit(calls[call.signature.root or 0], result, call, rooms[0])
    elif isinstance(call.out, list):
        for i, (piece, room) in enumerate(zip(result, rooms, strict=True)):
            if not fits(piece, room):
                raise diagnosis.misfit(calls[i * len(calls) // len(result)], piece, call, room)
    else:
        joined = np.broadcast_to(np.empty((), result[0].dtype), sum(x.size for x in result))
        if joined.size != rooms[0].size or not fits(joined.reshape(rooms[0].shape), rooms[0]):
            raise diagnosis.misfit(None, joined, call, rooms[0])
