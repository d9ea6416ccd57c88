"""What an operation does. Each also has an *amount*, whose meaning depends on its action."""

import math
import numbers
from dataclasses import dataclass
from typing import TypeAlias

from meshsim.compute.dtypes import dtype_name
from meshsim.compute.kernels import Kernel
from meshsim.errors import ShardingError, WorkloadError
from meshsim.schedules import Schedule
from meshsim.schedules.collectives import RankPairs
from meshsim.schedules.goal import Goal
from meshsim.topology.network import Ints

COMPUTE_STREAM = "compute"
COMMUNICATION_STREAM = "communication"

# What a delay's time is counted under.
ON_HOST = "the host"
LAUNCHING = "starting kernels"


def checked_flops(flops: object) -> float:
    if not (isinstance(flops, numbers.Real) and 0 <= float(flops) < math.inf):
        raise ShardingError(f"flops must be a number, and not below zero. Got {flops!r}.")
    return float(flops)


def checked_interference(share: object) -> float:
    if not (isinstance(share, numbers.Real) and 0 <= float(share) < 1):
        raise WorkloadError(f"interference is a share, from 0 to below 1, not {share!r}.")
    return float(share)


@dataclass(frozen=True)
class AtPeak:
    """Arithmetic of no known shape, which is taken to run at the data sheet's rate."""

    flops: float
    dtype: str

    def __post_init__(self) -> None:
        self.__dict__.update(flops=checked_flops(self.flops), dtype=dtype_name(self.dtype))


@dataclass(frozen=True)
class Compute:
    """Kernels, back to back, each taking `amount` times its estimate. With none, `amount` seconds.

    `flops` is for reports. If it is `optional`, a device that lists no rates does it for free.
    """

    kernels: tuple[Kernel | AtPeak, ...] = ()
    flops: float = 0.0
    optional: bool = False


@dataclass(frozen=True)
class Delay:
    """`amount` seconds that compute nothing, such as the host's. With none, it marks a wait."""

    purpose: str = ON_HOST


@dataclass(frozen=True)
class Communicate:
    """A collective of `amount` bytes in each group, or a "send" from first rank to second."""

    collective: str
    root: int = 0
    pairs: RankPairs | None = None
    algorithm: str | Schedule = "auto"
    across_nodes: str | None = None  # the algorithm that NCCL is held to if a group spans nodes
    in_step: bool = True  # if not, a group on slower links does not hold up those that do the same
    seconds: float | None = None  # a measured time, which it keeps; it is then on no link
    # The rest are for reports.
    axis: str | tuple[str, ...] = ()
    purpose: str | None = None  # what its time is counted under, if not its collective and axis
    site: str | None = None
    moved: int | None = None  # the payload of all groups, if shards are uneven
    peers: tuple[int, ...] = ()  # the others, if it is only one rank's part of a collective

    @property
    def is_send(self) -> bool:
        return (self.collective, self.algorithm, self.across_nodes) == ("send", "auto", None)

    def goal(self, ranks: int) -> Goal:
        if self.collective == "send":
            return Goal("permute", 2, 0, ((0, 1),))
        return Goal(self.collective, ranks, self.root, self.pairs)

    def bytes_moved(self, nbytes: int, groups: int, ranks: int) -> int:
        """What all devices together must receive, whatever the algorithm."""
        if self.moved is not None:
            return self.moved
        if not nbytes:
            return 0
        goal = self.goal(ranks)
        total = groups * nbytes
        match goal.collective:
            case "all_reduce":
                return 2 * (ranks - 1) * total
            case "gather" | "scatter":
                return (ranks - 1) * total // ranks
            case "permute" | "send_recv":
                return total * sum(src != dst for dst, src in goal.sender_to.items())
        return (ranks - 1) * total


@dataclass(frozen=True, eq=False)
class Hold:
    """Take `amount` bytes of memory, or give them back if it is negative.

    Where ranks differ, each takes `amount` times its own entry of `sizes`.
    """

    sizes: Ints | None = None


@dataclass(frozen=True)
class Repeat:
    """An earlier block, `amount` times over, as if written out here for this operation's ranks."""

    block: int


Action: TypeAlias = Compute | Delay | Communicate | Hold | Repeat

SECONDS = Compute()
DELAY = Delay()
HOLD = Hold()
