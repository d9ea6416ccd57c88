"""The ways to do a collective on a placement, each priced once for all sizes."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial

from meshsim.cost import library_overheads
from meshsim.cost.choices import offered
from meshsim.cost.placement import Placement
from meshsim.cost.prices import Price
from meshsim.cost.schedule_summary import ScheduleSummary, summarise
from meshsim.errors import ScheduleError
from meshsim.schedules import Schedule
from meshsim.schedules.goal import Goal
from meshsim.schedules.registry import Algorithm, algorithms_for, find_algorithm, require_goal
from meshsim.schedules.schedule import recipe_of
from meshsim.support.caches import remember
from meshsim.topology.calibration import constants_of
from meshsim.topology.routing import RoutingLimitError


@dataclass(frozen=True, eq=False)
class Option:
    algorithm: str
    price: Price
    write: Callable[[int | None], Schedule]  # given the number of pipeline chunks, if it is open

    def schedule(self, cut: int) -> Schedule:
        chunks = self.price.summary.chunks
        return self.write(None if chunks is None else int(chunks[cut]))

    @property
    def protocol(self) -> str | None:
        return self.price.overheads.protocol if self.price.overheads else None

    @property
    def label(self) -> str:
        return f"{self.algorithm} ({self.protocol})" if self.protocol else self.algorithm


@dataclass(frozen=True, eq=False)
class Alternatives:
    options: tuple[Option, ...]
    refusals: tuple[str, ...] = ()  # why each of the other algorithms is not here


def _as_it_is(schedule: Schedule, chunks: int | None) -> Schedule:
    return schedule


def _of_schedule(schedule: Schedule, placement: Placement) -> Alternatives:
    """One option on ideal links, and one for each protocol under a calibration."""
    found = summarise(schedule, placement)
    prices = []
    if known := placement.topology.calibration:
        for protocol in library_overheads.protocols(known.library, found):
            prices.append(
                Price(found, library_overheads.overheads(constants_of(known), found, protocol))
            )
    # A recipe is smaller to keep than the schedule that it writes.
    write = recipe_of(schedule) or partial(_as_it_is, schedule)
    return Alternatives(
        tuple(Option(schedule.algorithm, p, write) for p in prices or [Price(found, None)])
    )


def _of_algorithm(algorithm: Algorithm, goal: Goal, placement: Placement) -> Alternatives:
    def make() -> Alternatives:
        return _of_schedule(algorithm.build(placement.request(goal)), placement)

    return remember(placement.memo, (goal, algorithm), make)


def _of_all_that_fit(
    candidates: Iterable[Algorithm], goal: Goal, placement: Placement
) -> Alternatives:
    options: list[Option] = []
    refusals = []
    for algorithm in candidates:
        try:
            options += _of_algorithm(algorithm, goal, placement).options
        except (ScheduleError, RoutingLimitError) as error:
            named = str(error).startswith(algorithm.name)
            refusals.append(str(error) if named else f"{algorithm.name} is not priced: {error}")
    if not options:
        raise ScheduleError(f"no algorithm can do this {goal.collective}. {' '.join(refusals)}")
    return Alternatives(tuple(options), tuple(refusals))


def _of_library(library: str | None, goal: Goal, placement: Placement) -> Alternatives:
    """What the library chooses among or, with none, every algorithm."""
    candidates = algorithms_for(goal.collective)
    if library:
        names = offered(library, goal, placement)
        candidates = tuple(each for each in candidates if each.name in names)
    return remember(
        placement.memo, (goal, candidates), lambda: _of_all_that_fit(candidates, goal, placement)
    )


def alternatives_for(goal: Goal, placement: Placement, algorithm: str | Schedule) -> Alternatives:
    if not isinstance(algorithm, str):
        require_goal(algorithm, goal)
        return remember(placement.memo, algorithm, lambda: _of_schedule(algorithm, placement))
    if algorithm != "auto":
        return _of_algorithm(find_algorithm(algorithm, goal.collective), goal, placement)
    known = placement.topology.calibration
    return _of_library(known.library if known else None, goal, placement)


def built_in_that_fit(goal: Goal, placement: Placement) -> list[str]:
    """Their names, whether or not a machine's library would use them."""
    built_in = (each for each in algorithms_for(goal.collective) if each.built_in)
    options = _of_all_that_fit(built_in, goal, placement).options
    return list(dict.fromkeys(option.algorithm for option in options))


def summaries_offered(
    library: str, goal: Goal, placement: Placement, algorithm: str
) -> list[ScheduleSummary]:
    """Of the algorithms that a measurement with this library may have used."""
    auto = algorithm == "auto"
    found = (
        _of_library(library, goal, placement)
        if auto
        else alternatives_for(goal, placement, algorithm)
    )
    return list(dict.fromkeys(option.price.summary for option in found.options))
