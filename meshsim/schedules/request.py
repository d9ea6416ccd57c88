"""What an algorithm is asked for, and what it may know of where its ranks are."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from meshsim.errors import ScheduleError
from meshsim.schedules.goal import Goal
from meshsim.schedules.patterns import Step
from meshsim.schedules.schedule import Schedule
from meshsim.topology import Topology
from meshsim.topology.network import Ints
from meshsim.topology.parts import network_of


class Groups(NamedTuple):
    """Ranks, group after group, and each group in the topology's order. Groups may be unequal."""

    ranks: Ints
    group: Ints  # of each entry of `ranks`
    position: Ints  # and its place in that group
    starts: Ints  # by group
    sizes: Ints


@dataclass(frozen=True, eq=False)
class ScheduleRequest:
    """The argument of an algorithm. Rank r of its schedule is device `members[r]` of `topology`."""

    _goal: Goal
    topology: Topology | None
    members: Ints
    chunks: int | None = None
    channels: int | None = None

    @property
    def collective(self) -> str:
        return self._goal.collective

    @property
    def ranks(self) -> int:
        return self._goal.ranks

    @property
    def root(self) -> int:
        return self._goal.root

    @cached_property
    def hosts(self) -> Ints | None:
        """The host of each rank, if all have one. A rack on one NVLink switch is one host."""
        if self.topology is None:
            return None
        hosts: Ints = network_of(self.topology).domain[self.members]
        return hosts if hosts.min() >= 0 else None

    def _schedule(
        self, steps: Sequence[Step], chunks: int, scratch: int = 0, switches: int = 0
    ) -> Schedule:
        """The answer to this request, without the steps in which nothing is sent."""
        return Schedule(self._goal, tuple(filter(len, steps)), chunks, scratch, switches)

    def _required_topology(self) -> Topology:
        if self.topology is None:
            raise ScheduleError("it follows a topology, so pass one in place of a number of ranks")
        return self.topology

    def _grouped_by(self, labels: Ints) -> Groups:
        ranks = np.lexsort((self.members, labels))
        sizes = np.unique(labels, return_counts=True)[1]
        group = np.repeat(np.arange(len(sizes)), sizes)
        starts = np.cumsum(sizes) - sizes
        return Groups(ranks, group, np.arange(self.ranks) - starts[group], starts, sizes)
