"""What a search returns."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import overload

from meshsim.models.parallelism import Parallelism
from meshsim.sweeps.running import SEARCH_INTERRUPTED
from meshsim.sweeps.table import Record, Tabular, View
from meshsim.training import reports
from meshsim.training.contest import Contest, front_of
from meshsim.training.job import Job
from meshsim.training.steps import Step
from meshsim.units import format_size, format_time

_MOST_SHOWN = 20
_CHOICES = ("dp", "tp", "pp", "cp", "ep", "microbatch", "interleave", "zero", "recompute")
_RARE = {"schedule": "1f1b", "replicas": 1, "expert_tp": None}  # shown where one is not this
_HEADER = (
    *("#", "dp", "tp", "pp", "cp", "ep", "micro", "interleave", "zero", "recompute", "sp"),
    *("order", "predicted", "MFU", "memory"),
)
_COLUMNS = (
    *(*_CHOICES, "sequence_parallel", "order"),
    *("time", "mfu", "tokens_per_second", "memory", "screened"),
    *_RARE,
)


class Standings(Sequence[Step]):
    """All the steps of a contest. A slice is a list."""

    def __init__(self, contest: Contest) -> None:
        self.contest = contest

    def __len__(self) -> int:
        return len(self.contest.shortlist)

    @overload
    def __getitem__(self, key: int) -> Step: ...
    @overload
    def __getitem__(self, key: slice) -> list[Step]: ...
    def __getitem__(self, key: int | slice) -> Step | list[Step]:
        places = range(len(self))[key]
        if isinstance(places, int):
            return self.contest.at(places)
        if places:
            self.contest.at(max(places[0], places[-1]))  # all at once, with a progress bar
        return [self.contest.at(place) for place in places]

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Sequence) and self[:] == other[:]


@dataclass(frozen=True, repr=False)
class Ranking(Tabular, Sequence[Step]):
    """The steps that fit, fastest first, as `search` returns them.

    It is a sequence of `Step`, and it displays and converts like a `Table`. The engine times steps
    as they are asked for. Far down a long ranking, steps are in the order of the times that
    screening found they cannot beat. A record has that time, and says `screened`, where the step's
    own `time` would have to be worked out.

    Attributes:
        closest: If nothing fits, so that it is empty, the step that needs the least memory.
            Otherwise None.
        considered: The valid plans, each counted once for each order of its axes.
        interrupted: Whether Ctrl-C stopped the search.
    """

    _job: Job
    _steps: Sequence[Step]
    closest: Step | None
    considered: int
    interrupted: bool

    @property
    def front(self) -> "Ranking":
        """The steps that no other beats on both time and memory, from fastest to smallest."""
        steps = self._steps
        return self._with(
            steps.contest.front() if isinstance(steps, Standings) else front_of(steps)
        )

    @property
    def columns(self) -> tuple[str, ...]:
        """The keys of each record: the fields of the plan, and the predictions."""
        return _COLUMNS

    def to_records(self) -> list[Record]:
        """List the steps as plain data.

        Returns:
            A new dict for each step, with the keys of `columns`, in seconds and bytes.
        """
        return [record_of(step) for step in self._steps[:]]

    def __len__(self) -> int:
        return len(self._steps)

    @overload
    def __getitem__(self, key: int) -> Step: ...
    @overload
    def __getitem__(self, key: slice) -> "Ranking": ...
    def __getitem__(self, key: int | slice) -> "Step | Ranking":
        if isinstance(key, slice):
            return self._with(self._steps[key])
        if self.closest:
            raise IndexError(self._nothing_fits(self.closest))
        return self._steps[key]

    def _with(self, steps: Sequence[Step]) -> "Ranking":
        return replace(self, _steps=steps)

    def _view(self, most: int = _MOST_SHOWN) -> View:
        shown = self._steps[:most]
        rare = [k for k, v in _RARE.items() if any(getattr(s.plan, k) != v for s in shown)]
        rows = [
            (
                str(place),
                *(str(getattr(step.plan, choice)) for choice in _CHOICES),
                "yes" if step.plan.sequence_parallel else "no",
                ",".join(step.plan.shape),
                format_time(step.time),
                f"{step.mfu:.1%}",
                format_size(step.memory.total),
                *(str(getattr(step.plan, name) or "") for name in rare),
            )
            for place, step in enumerate(shown, start=1)
        ]
        notes = []
        if len(self) > len(shown):
            notes.append(f"... and {len(self) - len(shown):,} more that fit.")
        if self.closest:
            notes.append(self._nothing_fits(self.closest))
        if self.interrupted:
            notes.append(SEARCH_INTERRUPTED)
        align = ">" * 9 + "<<<>>>" + ">" * len(rare)
        return View((*_HEADER, *rare), rows, align, notes or ([] if rows else ["No steps."]))

    def _nothing_fits(self, closest: Step) -> str:
        kind = max(closest.memory, key=closest.memory.__getitem__)
        return (
            f"No plan fits {reports.job_title(self._job)}. The closest is {closest.plan}, which "
            f"needs {format_size(closest.memory.total)} of a device's "
            f"{format_size(closest.capacity)}, with {format_size(closest.memory[kind])} for "
            f"{kind}. Use more devices, or ones with more memory."
        )


def record_of(step: Step) -> Record:
    screened = step._screened()
    cells = vars(step.plan) | (screened or step)._asdict()
    cells |= {"order": ",".join(step.plan.shape), "screened": bool(screened)}
    return {column: cells[column] for column in _COLUMNS}


def comparison(best: Step, other: Step) -> str:
    """What `other` changes, and what that loses and gains."""
    extra = {what: other.breakdown[what] - seconds for what, seconds in best.breakdown.items()}
    worst = max(extra, key=extra.__getitem__)
    kindest = min(extra, key=extra.__getitem__)
    change = f"with {', '.join(_changes(best.plan, other.plan))}"
    if extra[worst] <= 1e-9 * best.time:
        return f"{change}, takes as long"
    loss = f"{change}, loses {format_time(extra[worst])} to {reports.SPENT_ON[worst]}"
    if -extra[kindest] < 0.1 * extra[worst]:
        return loss
    return f"{loss}, and saves {format_time(-extra[kindest])} on {reports.SPENT_ON[kindest]}"


def _changes(old: Parallelism, new: Parallelism) -> Sequence[str]:
    changed = [name for name, value in vars(new).items() if value != vars(old)[name]]
    named = [f"{name}={vars(new)[name]}" for name in changed if name != "order"]
    return named or [f"the order {','.join(new.shape)}"]


def points_of(ranking: Ranking) -> list[tuple[int, float]]:
    """The memory and time of each, with no more played than have been."""
    if isinstance(ranking._steps, Standings):
        return ranking._steps.contest.points()
    return [(step.memory.total, step.time) for step in ranking._steps]


def best_on_each_mesh(ranking: Ranking, count: int) -> Ranking:
    """For the `count` best choices of axis sizes. The very fastest plans differ only in details."""
    assert isinstance(ranking._steps, Standings)
    return ranking._with(ranking._steps.contest.best_by_split(count))


def job_of(result: Ranking | Step) -> Job:
    return result._job
