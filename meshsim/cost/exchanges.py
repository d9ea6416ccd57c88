"""The price of transfers that are known only by their sizes."""

from dataclasses import dataclass, fields
from typing import Any

from meshsim.cost.bounds import Bound
from meshsim.cost.choices import LIBRARY_SENDS
from meshsim.cost.estimates import Estimate, cheapest
from meshsim.cost.placement import Placement
from meshsim.errors import ScheduleError
from meshsim.schedules import Schedule
from meshsim.schedules.goal import Goal
from meshsim.schedules.patterns import Pairs, Step
from meshsim.schedules.structure import unnamed_chunks
from meshsim.topology.network import Ints


@dataclass(frozen=True, eq=False, repr=False)
class Outline(Schedule):
    """It says who sends how much, but not which chunks. So it can be priced, but not run."""

    _fan_in: int = 0

    @property
    def _priced_steps(self) -> tuple[Step, ...]:
        return self._steps

    def __reduce__(self) -> tuple[Any, ...]:
        return Outline, tuple(getattr(self, each.name) for each in fields(self))


@dataclass(frozen=True, eq=False, repr=False)
class Exchange(Estimate):
    """The price of an Outline."""

    @property
    def schedule(self) -> Schedule:
        raise ScheduleError("only the sizes of these transfers are known, and no schedule.")

    @property
    def _bound(self) -> Bound:
        return Bound(0.0, "none is worked out for transfers that follow no schedule")


def direct_sends(
    collective: str, nbytes: int, ranks: int, src: Ints, dst: Ints, sizes: Ints
) -> Outline:
    """Member `src[i]` sends `sizes[i]` bytes to member `dst[i]`, all at once. A chunk is a byte.

    `collective` is one that libraries do by sends: "all_to_all", "gather", "scatter" or "permute".
    `nbytes` is the size to report, which is that of the largest buffer.
    """
    travels = (src != dst) & (sizes > 0)
    step = Step(unnamed_chunks(Pairs(src[travels], dst[travels]), sizes[travels]))
    goal = Goal(collective, ranks, 0, None)
    return Outline(goal, tuple(filter(len, [step])), max(nbytes, 1), 0, 0, LIBRARY_SENDS)


def estimate_outline(outline: Outline, nbytes: int, placement: Placement) -> Estimate:
    priced = cheapest(outline._goal, nbytes, placement, outline)
    return Exchange(*(getattr(priced, each.name) for each in fields(priced)))
