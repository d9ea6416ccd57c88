"""What each collective must achieve, whatever the algorithm."""

from collections.abc import Iterable
from typing import TypeAlias

import numpy as np

from meshsim.errors import MeshsimError, ScheduleError, unknown, whole_number
from meshsim_kernels.arithmetic import REDUCTIONS

COLLECTIVES = (
    "all_reduce",
    "all_gather",
    "reduce_scatter",
    "all_to_all",
    "broadcast",
    "reduce",
    "gather",
    "scatter",
    "send_recv",
    "permute",
    "barrier",
)
# These cut the row into one part for each rank.
PARTITIONED = ("all_gather", "reduce_scatter", "all_to_all", "gather", "scatter")
# Libraries have no algorithm for these. They post a send and a receive for each peer.
POINT_TO_POINT = ("all_to_all", "gather", "scatter", "send_recv", "permute")
REDUCING = ("all_reduce", "reduce_scatter", "reduce")
OPS = ("sum", "prod", "min", "max", "mean", "band", "bor", "bxor")

RankPairs: TypeAlias = tuple[tuple[int, int], ...]


def checked_collective(name: object) -> str:
    if not isinstance(name, str) or name not in COLLECTIVES:
        raise ScheduleError(unknown("collective", name, COLLECTIVES))
    return name


def bus_factor(collective: str, ranks: int) -> float:
    """Bus bandwidth over algorithm bandwidth, as nccl-tests defines them."""
    if collective == "all_reduce":
        return 2 * (ranks - 1) / ranks
    return (ranks - 1) / ranks if collective in PARTITIONED else 1.0


def check_reduction(op: object, dtype: np.dtype, error: type[Exception]) -> None:
    """Refuse a reduction that `dtype` does not have."""
    if not isinstance(op, str) or op not in OPS:
        raise error(unknown("reduction", op, OPS))
    if dtype.name not in REDUCTIONS:
        raise error(f"{dtype} can be moved but not reduced. These can: {', '.join(REDUCTIONS)}.")
    if op not in REDUCTIONS[dtype.name]:
        instead = "a float" if op == "mean" else "an integer"
        raise error(
            f"op={op!r} is not defined for {dtype}. Convert to {instead} dtype, "
            f"or use one of: {', '.join(REDUCTIONS[dtype.name])}."
        )


def checked_pairs(
    pairs: Iterable[Iterable[int]], ranks: int, error: type[MeshsimError]
) -> RankPairs:
    """(source, destination) pairs in which no rank sends twice or receives twice."""
    try:
        listed = [(src, dst) for src, dst in pairs]
    except (TypeError, ValueError):
        raise error(f"pairs must be a list of (source, destination), not {pairs!r}.") from None
    columns = []
    for side, role in enumerate(("source", "destination")):
        column = [whole_number(pair[side], f"a {role}", error, 0, ranks - 1) for pair in listed]
        if (counts := np.bincount(column, minlength=1)).max() > 1:
            raise error(f"{counts.argmax()} is the {role} of two pairs, and may be of only one.")
        columns.append(column)
    return tuple(sorted(zip(*columns, strict=True)))
