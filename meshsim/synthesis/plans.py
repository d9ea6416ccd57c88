"""A plan: the way that each chunk takes, before anything is said of when."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from meshsim.topology.network import Flags, Floats, Ints


@dataclass(frozen=True, eq=False)
class ChunkPlan:
    """Arrays are by transfer.

    A *stop* is a chunk at one point of its way. A transfer may leave its `source` stop once all
    the transfers whose `target` that is have arrived.
    """

    chunks: int  # in a rank's row
    hop: Ints
    chunk: Ints  # which one it is, in the row that it started in
    source: Ints
    target: Ints
    reduce: Flags
    turn: Floats  # from 0 to 1: how far its chunk is through those that start at the same rank

    @cached_property
    def arrivals(self) -> Ints:
        """By stop, the transfers that lead to it."""
        return np.bincount(self.target, minlength=self.source.max() + 1)

    @cached_property
    def backwards(self) -> "ChunkPlan":
        """The same transfers over the same links, each waiting for those that it should precede."""
        return replace(self, source=self.target, target=self.source)

    @cached_property
    def ahead(self) -> Ints:
        """By transfer, the most hops that its chunk still has to make after it."""
        height = np.zeros(len(self.arrivals), np.int64)
        hops = 0
        longer = np.arange(len(self.hop))
        while len(longer):
            hops += 1
            height[self.source[longer]] = hops
            longer = longer[height[self.target[longer]] == hops]
        return height[self.target]
