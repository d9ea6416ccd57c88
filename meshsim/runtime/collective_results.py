"""What each collective makes of its members' data.

Each function takes the calls in group order. It returns a result for each, none of which is a view
of an input, and the sizes that price it. Ranks that get the same value share one array.
"""

import functools
from collections import defaultdict
from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np

from meshsim.arrays.buffers import uninitialised
from meshsim.runtime.groups import Group
from meshsim.runtime.ranks import Call
from meshsim.runtime.signatures import Array
from meshsim.runtime.traffic import goal_of
from meshsim_kernels.reduce import reduce_apart, reducer

Combined: TypeAlias = tuple[list[Any], Any]

# Below this many bytes an array, it is quicker to stack them than to look up their addresses.
_STACK_BELOW = 4096


def reduced(arrays: list[Array], op: str) -> Array:
    """One pass in order, by the kernel that the whole-mesh collectives use."""
    first = arrays[0]
    if not first.size:
        return first.copy()
    target = uninitialised(first.nbytes)
    if first.nbytes < _STACK_BELOW:
        reduce, order = _stack_reducer(first.dtype, op, len(arrays))
        reduce(np.frombuffer(b"".join([x.tobytes() for x in arrays]), np.uint8), target, order)
    else:
        reduce_apart(
            [np.require(x, None, ["C", "A"]) for x in arrays], target, first.dtype.name, op
        )
    return np.ndarray(first.shape, first.dtype, target)


@functools.lru_cache(maxsize=256)
def _stack_reducer(dtype: np.dtype[Any], op: str, count: int) -> tuple[Callable[..., None], Array]:
    return reducer(dtype.name, op), np.arange(count)[None]


def _by_schedule(calls: list[Call], buffers: list[list[Array]]) -> list[Array]:
    """Each rank's row after the named algorithm, which rounds at each hop."""
    signature = calls[0].signature
    group = calls[0].group
    schedule = group.placement.schedule(goal_of(signature, group), signature.algorithm or "")
    rows = [own[0] if len(own) == 1 else reduced(own, _op(calls)) for own in buffers]
    return schedule.run(rows, _op(calls))


def _op(calls: list[Call]) -> str:
    return calls[0].signature.reduction or "sum"


def _reduce_whole(calls: list[Call]) -> list[Array]:
    if calls[0].signature.algorithm != "auto":
        return _by_schedule(calls, [call.data for call in calls])
    return [reduced([x for call in calls for x in call.data], _op(calls))] * len(calls)


def _at_root(calls: list[Call], result: Any) -> list[Any]:
    return [result if call.position == call.signature.root else None for call in calls]


def _root(calls: list[Call]) -> Call:
    return calls[calls[0].signature.root or 0]


def all_reduce(calls: list[Call]) -> Combined:
    results = _reduce_whole(calls)
    return results, results[0].nbytes


def reduce(calls: list[Call]) -> Combined:
    result = _reduce_whole(calls)[_root(calls).position]
    return _at_root(calls, result), result.nbytes


def reduce_scatter(calls: list[Call]) -> Combined:
    """A call's data has a list of pieces for each local buffer."""
    model: list[Array] = calls[0].data[0]
    if calls[0].signature.algorithm == "auto":
        by_owner = zip(*(pieces for call in calls for pieces in call.data), strict=True)
        results = [reduced(list(pieces), _op(calls)) for pieces in by_owner]
    else:
        rows = _by_schedule(calls, [[_padded(each) for each in call.data] for call in calls])
        results = [rows[i][i, : x.size].reshape(x.shape).copy() for i, x in enumerate(model)]
    return results, [piece.nbytes for piece in model]


def _padded(pieces: list[Array]) -> Array:
    row = np.zeros((len(pieces), max(piece.size for piece in pieces)), pieces[0].dtype)
    for part, piece in zip(row, pieces, strict=True):
        part[: piece.size] = piece.reshape(-1)
    return row


def broadcast(calls: list[Call]) -> Combined:
    value = _root(calls).data[0].copy()
    return [value] * len(calls), value.nbytes


def all_gather(calls: list[Call]) -> Combined:
    pieces = [x.copy() for call in calls for x in call.data]
    return [pieces] * len(calls), [sum(x.nbytes for x in call.data) for call in calls]


def gather(calls: list[Call]) -> Combined:
    results, sizes = all_gather(calls)
    return _at_root(calls, results[0]), sizes


def scatter(calls: list[Call]) -> Combined:
    pieces = _root(calls).data
    return [piece.copy() for piece in pieces], [piece.nbytes for piece in pieces]


def all_to_all(calls: list[Call]) -> Combined:
    by_receiver = zip(*(call.data for call in calls), strict=True)
    results = [[piece.copy() for piece in pieces] for pieces in by_receiver]
    return results, [[piece.nbytes for piece in call.data] for call in calls]


def permute(calls: list[Call]) -> Combined:
    sender_to = goal_of(calls[0].signature, calls[0].group).sender_to
    model = calls[0].data[0]
    results = [
        calls[sender_to[i]].data[0].copy() if i in sender_to else np.zeros(model.shape, model.dtype)
        for i in range(len(calls))
    ]
    return results, model.nbytes


def barrier(calls: list[Call]) -> Combined:
    return [None] * len(calls), 0


def split(calls: list[Call]) -> Combined:
    """A call's data is its colour and its key."""
    parent = calls[0].group
    by_color = defaultdict(list)
    for call in sorted((c for c in calls if c.data[0] is not None), key=lambda c: c.data[1]):
        by_color[call.data[0]].append(call.rank.number)
    groups = {color: Group(parent.mesh, members, "split") for color, members in by_color.items()}
    return [groups.get(call.data[0]) for call in calls], None


def clone(calls: list[Call]) -> Combined:
    parent = calls[0].group
    twin = Group(parent.mesh, parent.members, parent.name, parent.axes)
    twin.is_clone = True
    return [twin] * len(calls), None


def agree(calls: list[Call]) -> Combined:
    """Whether all gave the same constant. A compiler would know that, so it is free."""
    return [all(call.data == calls[0].data for call in calls)] * len(calls), None


COMBINERS: dict[str, Callable[[list[Call]], Combined]] = {
    "send_recv": permute,
    **{
        each.__name__: each
        for each in (all_reduce, reduce, reduce_scatter, broadcast, all_gather, gather, scatter)
    },
    **{each.__name__: each for each in (all_to_all, permute, barrier, split, clone, agree)},
}
