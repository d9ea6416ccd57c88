"""The Schedule: who sends what, step by step."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

from numpy.typing import ArrayLike, NDArray

from meshsim.errors import ScheduleError, counted
from meshsim.schedules.goal import Goal
from meshsim.schedules.patterns import Step
from meshsim.schedules.proof import prove
from meshsim.schedules.runner import run_on_buffers
from meshsim.schedules.structure import fan_in, with_pipelines
from meshsim.schedules.transfer_table import TransferTable, chunks_in, join, tabulate
from meshsim.support.display import picture

MAX_RUN = 2**26
MAX_LISTED = 2**23
_MAX_KEPT = 2**16  # chunks sent, up to which the whole table of them is cached


class Transfer(NamedTuple):
    """In `step`, `src` sends its `chunk`, and `dst` copies or reduces it into its chunk `into`."""

    step: int
    src: int
    dst: int
    chunk: int
    into: int
    reduce: bool


@dataclass(frozen=True, eq=False, repr=False)
class Schedule:
    """An algorithm, written out for a number of ranks. Make one with `schedule` or a builder.

    Attributes:
        chunks: How many pieces each rank's row is cut into.
        scratch: How many more chunks each rank has, which start empty.
        switches: How many endpoints are switches. They are numbered from `ranks` up, and their
            rows start empty.
        algorithm: The name of the algorithm, or "custom" if it came straight from a builder.

    Example:
        >>> import meshsim as ms
        >>> ring = ms.schedule("all_reduce", "ring", 3)
        >>> ring.verify()
        >>> ring.run([[1, 2], [10, 20], [100, 200]])[0].tolist()
        [111, 222]
    """

    _goal: Goal
    _steps: tuple[Step, ...]
    chunks: int
    scratch: int = 0
    switches: int = 0
    algorithm: str = "custom"
    # Builds it again, given a number of pipeline chunks or None. Rules cannot be pickled; this can.
    _recipe: Callable[[int | None], "Schedule"] | None = field(default=None)
    _cut_to_suit: bool = False  # a pipeline whose number of chunks was left open

    @property
    def collective(self) -> str:
        """The name of what it is to achieve, such as "all_reduce"."""
        return self._goal.collective

    @property
    def ranks(self) -> int:
        """The size of the group that it is written for."""
        return self._goal.ranks

    @property
    def root(self) -> int:
        """The rank that a broadcast or scatter starts from, or a reduce or gather ends at."""
        return self._goal.root

    @property
    def steps(self) -> int:
        """The number of steps."""
        return sum(map(len, self._steps))

    def transfers(self) -> Iterator[Transfer]:
        """List every chunk sent, step by step.

        Yields:
            Named tuples of `(step, src, dst, chunk, into, reduce)`: in `step`, `src` sends its
            `chunk`, and `dst` copies or reduces it into its chunk `into`.

        Raises:
            ScheduleError: If there are over 8,388,608.
        """
        for table in tables_of(self, MAX_LISTED, "list"):
            yield from map(Transfer, *(column.tolist() for column in table))

    def verify(self) -> None:
        """Prove that each rank ends with the right chunks, each contribution counted once.

        Raises:
            ScheduleError: If not, naming a rank, a chunk and a contributor. Also if a copy
                overwrites what its own step wrote, or over 8,388,608 chunks are sent.
        """
        prove(self._goal, self.chunks, tables_of(self, MAX_LISTED, "prove"))

    def run(self, buffers: Sequence[ArrayLike], op: str = "sum") -> list[NDArray[Any]]:
        """Play the schedule on real numbers, with rounding at every hop.

        Args:
            buffers: Each rank's whole row, all of one shape and dtype. A rank's own part is
                `ceil(length / ranks)` elements of the flattened row.
            op: How chunks are reduced: "sum", "prod", "min", "max", "mean", "band", "bor" or
                "bxor".

        Returns:
            Each rank's row afterwards, as a new array. Where the collective promises nothing,
            such as off the root of a reduce, a row holds what was left there.

        Raises:
            ScheduleError: If the buffers differ or are not one for each rank, the parts of an
                all-to-all are unequal, the dtype lacks `op`, or over 67,108,864 chunks are sent.
            OutOfMemoryError: If the rows would take over half of the host's memory.
        """
        shape = (self.ranks + self.switches, self.chunks + self.scratch)
        tables = tables_of(self, MAX_RUN, "run")
        return run_on_buffers(self._goal, self.chunks, shape, tables, buffers, op)

    @cached_property
    def _priced_steps(self) -> tuple[Step, ...]:
        """The steps to price. Those of a builder are plain, and may spell out a pipeline.

        The subclass in cost/exchanges.py overrides this and `_fan_in`.
        """
        return self._steps if self._recipe else with_pipelines(self._steps)

    @cached_property
    def _fan_in(self) -> int:
        return fan_in(self._steps, self.ranks)

    @cached_property
    def _chunks_handled(self) -> int:
        sent = sum(step.repeat * chunks_in(send) for step in self._steps for send in step.sends)
        return max(sent, self.ranks * self.chunks)

    @cached_property
    def _whole_table(self) -> TransferTable:
        return join(list(tabulate(self._steps)))

    def __reduce__(self) -> tuple[Any, ...]:
        if self._recipe:
            return self._recipe, (None,)
        parts = (self._goal, self._steps, self.chunks, self.scratch, self.switches, self.algorithm)
        return Schedule, parts

    def _repr_png_(self) -> bytes | None:
        """Drawing plays every transfer, so a large schedule displays as text."""
        return picture("schedule", self) if self._chunks_handled <= _MAX_KEPT else None

    def __repr__(self) -> str:
        return (
            f"<Schedule {self.collective} by {self.algorithm}: "
            f"{counted(self.ranks, 'rank')}, {counted(self.chunks, 'chunk')}, "
            f"{counted(self.steps, 'step')}>"
        )


def require_proof(schedule: Schedule) -> None:
    """Verify a user's schedule, once. The built-in algorithms are proved by the tests."""
    if not schedule._recipe and "_proved" not in schedule.__dict__:
        schedule.verify()
        schedule.__dict__["_proved"] = True


def tables_of(schedule: Schedule, limit: int, verb: str) -> Iterable[TransferTable]:
    """Every chunk sent, in batches. `verb` names what is refused past the limit."""
    if (count := schedule._chunks_handled) > limit:
        raise ScheduleError(
            f"cannot {verb} {schedule}: it handles {count:,} chunks, and the limit is {limit:,}. "
            "`estimate` and `abstract` arrays price it at any size."
        )
    return [schedule._whole_table] if count <= _MAX_KEPT else tabulate(schedule._steps)


# What other packages may ask of a schedule. Methods would be promised to users too.


def schedule_goal(schedule: Schedule) -> Goal:
    """What it is to achieve: the collective, its ranks, and its root or pairs."""
    return schedule._goal


def written_steps(schedule: Schedule) -> tuple[Step, ...]:
    """Its steps as their author wrote them."""
    return schedule._steps


def priced_steps(schedule: Schedule) -> tuple[Step, ...]:
    """As `written_steps`, but a pipeline that a builder wrote out is one repeated step."""
    return schedule._priced_steps


def fan_in_of(schedule: Schedule) -> int:
    """The most messages that are reduced into one chunk in one step: 1 in a ring, 2 in a tree."""
    return schedule._fan_in


def is_cut_to_suit(schedule: Schedule) -> bool:
    """Whether it is a pipeline whose number of chunks was left open, to suit each size."""
    return schedule._cut_to_suit


def recipe_of(schedule: Schedule) -> Callable[[int | None], Schedule] | None:
    """What builds it again, given a number of pipeline chunks. A builder's has none."""
    return schedule._recipe
