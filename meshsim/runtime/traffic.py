"""What a finished collective or message put on the network, as an operation of a workload."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from meshsim.cost.exchanges import direct_sends
from meshsim.runtime.groups import Group
from meshsim.runtime.signatures import Signature
from meshsim.schedules import Schedule
from meshsim.schedules.goal import Goal
from meshsim.support.call_sites import CallSite
from meshsim.topology.network import Ints
from meshsim.workloads.actions import Communicate
from meshsim.workloads.recording import Step

_BY_SENDS = ("all_to_all", "gather", "scatter")


def goal_of(signature: Signature, group: Group) -> Goal:
    return Goal(signature.operation, group.size, signature.root or 0, signature.pairs)


@dataclass(eq=False)
class Traffic:
    """`sizes` has the bytes of the one buffer, of each rank's piece, or of each pair's."""

    signature: Signature
    group: Group
    site: CallSite
    sizes: int | Sequence[int] | Sequence[Sequence[int]]
    ends: tuple[int, int] | None = None  # of a message: the positions of sender and receiver
    copies: Ints | None = None  # if it stands for the same in several groups: a row for each

    @property
    def rows(self) -> Ints:
        return np.array([self.members]) if self.copies is None else self.copies

    @property
    def members(self) -> Sequence[int]:
        return [self.group.members[end] for end in self.ends] if self.ends else self.group.members

    @property
    def is_free(self) -> bool:
        """Whether it stays on one device."""
        return self.ends[0] == self.ends[1] if self.ends else self.group.size == 1

    @cached_property
    def what(self) -> tuple[Communicate, int]:
        """The action, and its bytes."""
        signature = self.signature
        sizes = np.asarray(self.sizes, np.int64)
        root = self.signature.root or 0
        algorithm: str | Schedule = signature.algorithm or "auto"
        # Libraries pad uneven pieces to the largest, unless they send each by itself.
        nbytes = int(sizes.max()) * (self.group.size if sizes.ndim else 1)
        moved = None
        if np.ptp(sizes) and signature.operation not in _BY_SENDS:
            moved = (self.group.size - 1) * int(sizes.sum())
        elif np.ptp(sizes):
            moved = int(sizes.sum() - (sizes.trace() if sizes.ndim == 2 else sizes[root]))
            if algorithm == "auto":
                nbytes = int(max(sizes.sum(0).max(), sizes.sum(-1).max()))
                algorithm = self._direct_sends(nbytes, sizes)
        action = Communicate(signature.operation, root, signature.pairs, algorithm, in_step=False)
        return replace(action, axis=self.group.name, site=str(self.site), moved=moved), nbytes

    def step(self, devices: Ints) -> Step:
        """In each row of `devices`."""
        action, nbytes = self.what
        return Step(
            replace(action, moved=action.moved and action.moved * len(devices)), nbytes, devices
        )

    def _direct_sends(self, nbytes: int, sizes: Ints) -> Schedule:
        collective = self.signature.operation
        size = self.group.size
        everyone = np.arange(size)
        root = np.full(size, self.signature.root or 0)
        if collective == "gather":
            src, dst = everyone, root
        elif collective == "scatter":
            src, dst = root, everyone
        else:
            src, dst = np.indices(sizes.shape).reshape(2, -1)
        return direct_sends(collective, nbytes, size, src, dst, sizes.ravel())
