"""Ways to show thousands of things in the room for a few."""

import math
from collections.abc import Iterable

import numpy as np

from meshsim.errors import name_ranks
from meshsim.topology.network import Ints

GAP = -1
TIMES = "\N{MULTIPLICATION SIGN}"
GAP_NOTE = "Dots stand for what is left out."


def elided(count: int, most: int) -> list[int]:
    """The first few and the last, with a GAP between them if there are more than `most`.

    >>> elided(3, 4), elided(100, 4)
    ([0, 1, 2], [0, 1, -1, 99])
    """
    return list(range(count)) if count <= most else [*range(most - 2), GAP, count - 1]


def dots_for(row: int, column: int) -> str:
    """What stands in a grid where its row, its column or both are a GAP."""
    return "⋱" if row == column else "⋮" if row == GAP else "⋯"


def spread(count: int, most: int) -> Ints:
    """Evenly spaced ones, from the first to the last.

    >>> spread(101, 5).tolist()
    [0, 25, 50, 75, 100]
    """
    return np.linspace(0, count - 1, min(count, most)).round().astype(np.int64)


def run_length(count: int, most: int) -> int:
    """How many neighbours to merge so that at most `most` are left: a power of two.

    >>> run_length(16, 16), run_length(500, 16)
    (1, 32)
    """
    return 1 << (max(1, math.ceil(count / most)) - 1).bit_length()


def bare_ranks(ranks: Iterable[int]) -> str:
    """Ranks in a few numbers, as in "0-7, 9"."""
    return name_ranks(ranks).split(" ", 1)[1]
