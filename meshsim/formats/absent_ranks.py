"""When files hold only some ranks of a job, the others are taken to do the same."""

import numpy as np

from meshsim.topology.network import Ints


def twins(present: Ints, ranks: int) -> Ints:
    """For each rank, the one that it copies: that whose number has the most bits in common.

    >>> twins(np.array([0, 1]), 6).tolist(), twins(np.array([0, 4]), 8).tolist()
    ([0, 1, 0, 1, 0, 1], [0, 0, 0, 0, 4, 4, 4, 4])
    """
    everyone = np.arange(ranks)
    if len(present) == ranks:
        return everyone
    twin = np.full(ranks, present[0])
    fewest = np.full(ranks, np.inf)
    for rank in present:
        differing = np.bitwise_count(everyone ^ rank)
        twin[differing < fewest] = rank
        fewest = np.minimum(fewest, differing)
    return twin


def groups_like(members: Ints, twin: Ints) -> Ints:
    """A group, and those of its shape whose ranks are absent and copy its own.

    >>> groups_like(np.array([0, 2]), twins(np.array([0]), 8)).tolist()
    [[0, 2], [1, 3], [4, 6], [5, 7]]
    """
    offsets = members - members.min()
    groups = [members]
    is_free = np.isin(twin, members) & (twin != np.arange(len(twin)))
    is_free[members] = False
    for first in np.flatnonzero(is_free[: len(twin) - offsets.max()]).tolist():
        if is_free[first] and is_free[first + offsets].all():
            is_free[first + offsets] = False
            groups.append(first + offsets)
    return np.array(sorted(groups, key=min))
