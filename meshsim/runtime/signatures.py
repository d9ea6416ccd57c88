"""The signature of a call, which is all of it but its data, and the types of that data."""

from collections.abc import Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from meshsim.schedules import Schedule
from meshsim.schedules.collectives import RankPairs

Array: TypeAlias = NDArray[Any]
Out: TypeAlias = Array | Sequence[Array] | None


class Signature(NamedTuple):
    """What the ranks of a collective must agree on. None agrees with anything."""

    operation: str
    label: str | None = None
    reduction: str | None = None
    root: int | None = None
    dtype: np.dtype[Any] | None = None
    shape: tuple[int, ...] | None = None
    split: tuple[tuple[int, ...], ...] | None = None  # the shape of each piece
    pairs: RankPairs | None = None
    buffers: int | None = None  # how many local buffers
    algorithm: str | Schedule | None = None
