"""Small operations on arrays of indices."""

from collections.abc import Sequence

import numpy as np

from meshsim.topology.network import Ints


def offsets(lengths: np.typing.ArrayLike) -> Ints:
    """Where each of some runs starts, and then where the last one ends.

    >>> offsets([2, 0, 3]).tolist()
    [0, 2, 2, 5]
    """
    counts = np.asarray(lengths, np.int64)
    starts = np.zeros(len(counts) + 1, np.int64)
    counts.cumsum(out=starts[1:])
    return starts


def runs(starts: Ints, lengths: Ints) -> Ints:
    """Several ranges, end to end.

    >>> runs(np.array([5, 1]), np.array([2, 3])).tolist()
    [5, 6, 1, 2, 3]
    """
    if (lengths == 1).all():
        return starts
    firsts = offsets(lengths)
    return np.arange(firsts[-1]) + np.repeat(starts - firsts[:-1], lengths)


def numbered(values: Ints) -> tuple[Ints, Ints]:
    """The distinct values, none negative, and which each is. Small ones need no sorting.

    >>> [each.tolist() for each in numbered(np.array([7, 2, 7]))]
    [[2, 7], [1, 0, 1]]
    """
    if values.max(initial=0) > 4 * len(values) + 2**10:
        return np.unique(values, return_inverse=True)
    present = np.bincount(values) > 0
    if present.all():
        return np.arange(len(present)), values
    return np.flatnonzero(present), (np.cumsum(present) - 1)[values]


def alike(*columns: Ints) -> list[Ints]:
    """The indices of the entries that have the same value in every column, set by set.

    >>> [each.tolist() for each in alike(np.array([7, 2, 7]))]
    [[1], [0, 2]]
    """
    which = _numbered_together(columns)
    counts = np.bincount(which)
    return np.split(sorting(which, len(counts)), np.cumsum(counts))[:-1]


def sorting(values: Ints, limit: int) -> Ints:
    """The stable order of values from 0 to `limit`. NumPy sorts narrow integers in linear time."""
    return np.argsort(values.astype(np.min_scalar_type(limit)), kind="stable")


def first_alike(*columns: Ints) -> Ints:
    """For each entry, the first that has the same value in every column."""
    which = _numbered_together(columns)
    first = np.full(which.max(initial=0) + 1, len(which))
    np.minimum.at(first, which, np.arange(len(which)))
    return first[which]


def _numbered_together(columns: Sequence[Ints]) -> Ints:
    which = numbered(columns[0])[1]
    for column in columns[1:]:
        values, other = numbered(column)
        which = numbered(which * len(values) + other)[1]
    return which
