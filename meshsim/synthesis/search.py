"""`synthesize`: try schedules made for the network against the built-in ones, and keep the best."""

import math
from collections.abc import Iterator

import numpy as np

from meshsim.cost.choices import LIBRARY_SENDS
from meshsim.cost.estimates import Estimate, best_built_in, cheapest
from meshsim.cost.placement import Placement, place
from meshsim.cost.schedule_summary import summarise
from meshsim.cost.simulation import simulation_of
from meshsim.errors import ScheduleError
from meshsim.schedules import Schedule
from meshsim.schedules.goal import Goal
from meshsim.schedules.listing import table_of
from meshsim.sharding.mesh import Axis, Mesh
from meshsim.synthesis.candidates import CandidateSchedules
from meshsim.synthesis.hops import hops_of
from meshsim.synthesis.time_limit import TimeLimit
from meshsim.topology import Topology
from meshsim.units import Quantity, parse_size, parse_time

COLLECTIVES = ("all_gather", "reduce_scatter", "all_reduce", "broadcast", "reduce", "all_to_all")
MAX_RANKS = 512
MAX_PAIRS = 2**21  # in all groups together

_SEARCHING = 0.7  # the share of the time limit at which the search ends
_CHECKING = 0.9  # and at which simulating its results does
_NEAR = 1.01  # times the lower bound: good enough to stop at
_FAR = 1.04  # and poor enough to go on, past what MSCCL can load
_WORTH_IT = 0.995  # a schedule of more chunks must take less than this share of the time
_TOO_FEW = 2**6  # sends and receives of a rank, for a finer cut to be judged by this one
_LOADABLE = 3300  # of them, which with their waits stays within what MSCCL can load
_LOCKSTEP_EXCESS = 1.15  # an estimate is seldom more than this times the simulated time


def synthesize(
    collective: str,
    on: Topology | Mesh,
    nbytes: Quantity,
    axis: Axis | None = None,
    *,
    root: int = 0,
    time_limit: Quantity | None = 60,
    progress: bool = True,
) -> Schedule:
    """Make a schedule for this network and size, and prove it.

    Args:
        collective: "all_gather", "reduce_scatter", "all_reduce", "broadcast", "reduce" or
            "all_to_all".
        on: A topology for all its devices, or a mesh.
        nbytes: The size to aim at, in bytes or as text, as for `estimate`. A large one gets many
            chunks that fill the narrowest cut, and a small one gets few steps.
        axis: The mesh axis, or several. All its groups run the one schedule, and share links.
            By default the whole mesh is one group.
        root: Of a broadcast or a reduce, as a position in the group.
        time_limit: Seconds, or text such as "500ms", after which the best so far is taken; or
            None. A search that is not cut short always gives the same schedule.
        progress: Whether a search of over a second shows a bar.

    Returns:
        A schedule whose estimate is no slower than that of any built-in algorithm. If nothing
        beats the best of those, it is that one, under its own name.

    Raises:
        ScheduleError: For another collective, a group of over 512 ranks, or over 2,097,152 pairs
            in all groups.
        ShardingError: If the mesh has no such axis.
        FormatError: If the size or the time limit cannot be read.

    Example:
        >>> import meshsim as ms
        >>> grid = ms.topology.torus((3, 4), wrap=False)
        >>> made = synthesize("all_gather", grid, "1GiB")
        >>> e = ms.estimate("all_gather", "1GiB", grid, algorithm=made)
        >>> e.algorithm, e.lower_bound / e.time > 0.98
        ('synthesized', True)
    """
    placement = place(on, axis)
    size = parse_size(nbytes)
    goal = Goal.checked(collective, placement.ranks, root, None)
    _check(goal, placement)
    seconds = math.inf if time_limit is None else parse_time(time_limit)
    with TimeLimit(seconds, progress) as clock:
        built_in = best_built_in(goal, size, placement)
        found: list[Estimate] = []
        if goal.ranks > 1 and built_in.time > built_in.lower_bound * (1 + 1e-9):
            with clock.until(_SEARCHING):
                for each in _search(goal, placement, built_in, clock):
                    found.append(each)
        proved = placement.schedule(goal, _winner(built_in, found, placement, clock))
        clock.finish()
    return proved


def _check(goal: Goal, placement: Placement) -> None:
    if goal.collective not in COLLECTIVES:
        raise ScheduleError(
            f"synthesize makes no {goal.collective}. It makes: {', '.join(COLLECTIVES)}."
        )
    if goal.ranks > MAX_RANKS:
        raise ScheduleError(
            f"synthesize takes groups of up to {MAX_RANKS} ranks, and this one has "
            f"{goal.ranks:,}. Pass a mesh and one of its axes."
        )
    if (pairs := placement.groups.size * (goal.ranks - 1)) > MAX_PAIRS:
        raise ScheduleError(
            f"synthesize routes each pair of each group, which makes {pairs:,}, and the limit is "
            f"{MAX_PAIRS:,}. Pass a mesh of fewer groups."
        )


def _search(
    goal: Goal, placement: Placement, built_in: Estimate, clock: TimeLimit
) -> Iterator[Estimate]:
    """Cut ever finer, until the bound is near, that stops helping, or MSCCL could not load it."""
    clock.tick()
    like = summarise(placement.schedule(goal, LIBRARY_SENDS), placement)
    candidates = CandidateSchedules(goal, hops_of(placement, like), built_in.nbytes, clock.tick)
    # A library can charge far more for a step than the rough count does.
    has_library = placement.topology.calibration is not None
    # Where the bound can be reached, getting near it comes before being loadable.
    can_reach = goal.collective in ("all_gather", "reduce_scatter") and not has_library
    cuts = candidates.cuts()
    bound = built_in.lower_bound
    best = math.inf
    in_vain = 0
    work_by_cut = 0.0
    for number, cut in enumerate(cuts):
        if work_by_cut * cut > _LOADABLE and not (can_reach and best > _FAR * bound):
            return
        clock.done = number / len(cuts)
        before = best
        work = 0
        for schedule in candidates.of_cut(cut, with_fewest_steps=has_library):
            priced = cheapest(goal, built_in.nbytes, placement, schedule)
            yield priced
            best = min(best, priced.time)
            work = max(work, _most_work(schedule))
        in_vain = 0 if best < _WORTH_IT * before or work < _TOO_FEW else in_vain + 1
        work_by_cut = work / cut
        if in_vain == 2 or best <= _NEAR * bound:
            return


def _most_work(schedule: Schedule) -> int:
    """The sends and receives of the rank that has most."""
    table = table_of(schedule, "count")
    return int(np.bincount(np.append(table.src, table.dst)).max())


def _winner(
    built_in: Estimate, found: list[Estimate], placement: Placement, clock: TimeLimit
) -> Schedule:
    """Of those whose estimate is no slower than the built-in one's, the quickest event by event.

    Lockstep hides what ranks that run ahead do to a shared link, so `simulate` has the last word.
    """
    improving = [built_in]
    for each in found:
        share = 1 - 1e-9 if improving[-1] is built_in else _WORTH_IT
        if each.time < share * improving[-1].time:
            improving.append(each)
    if len(improving) == 1:
        return built_in.schedule
    times: dict[Schedule, float] = {}
    with clock.until(_CHECKING):
        for each in reversed(improving):
            if each.time > _LOCKSTEP_EXCESS * min(times.values(), default=math.inf):
                break
            run = simulation_of(each.schedule, each.nbytes, placement, False, clock.tick)
            times[each.schedule] = run.time
    return min(times, key=times.__getitem__, default=improving[-1].schedule)
