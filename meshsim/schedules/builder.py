"""Writing a schedule by hand, one transfer at a time."""

from collections.abc import Iterable

from meshsim.errors import ScheduleError, whole_number
from meshsim.schedules.collectives import PARTITIONED
from meshsim.schedules.goal import Goal
from meshsim.schedules.listing import steps_of
from meshsim.schedules.schedule import Schedule
from meshsim.schedules.transfer_table import table_of_rows


class ScheduleBuilder:
    """Write an algorithm as copies and reductions of chunks.

    Reducing into an empty chunk fills it. A transfer from a rank to itself is free.

    Args:
        collective: What the schedule is to achieve, such as "all_reduce".
        ranks: The size of the group.
        chunks: How many pieces each rank's row is cut into. Where each rank has a part of the
            row, as in an all-gather, it is a multiple of `ranks`.
        root: The rank that a broadcast or scatter starts from, or a reduce or gather ends at.
        scratch: How many more chunks each rank has. They are numbered from `chunks` up, and
            start empty.
        pairs: The (source, destination) pairs of a permute. By default each rank sends to the
            next.

    Raises:
        ScheduleError: If the collective is unknown, a number is out of range, the chunks do not
            make equal parts, or the pairs are bad.

    Example:
        >>> b = ScheduleBuilder("all_reduce", ranks=2, chunks=1)
        >>> b.reduce(0, 1, chunk=0)
        >>> b.reduce(1, 0, chunk=0)
        >>> [row.tolist() for row in b.build().run([[1, 2], [10, 20]])]
        [[11, 22], [11, 22]]
    """

    def __init__(
        self,
        collective: str,
        ranks: int,
        chunks: int,
        root: int = 0,
        scratch: int = 0,
        *,
        pairs: Iterable[Iterable[int]] | None = None,
    ) -> None:
        self._goal = Goal.checked(collective, ranks, root, pairs)
        self._chunks = whole_number(chunks, "chunks", ScheduleError)
        self._scratch = whole_number(scratch, "scratch", ScheduleError, 0)
        if collective in PARTITIONED and chunks % ranks:
            raise ScheduleError(
                f"{collective} gives each rank an equal part of the row, but {chunks} chunks % "
                f"{ranks} ranks = {chunks % ranks}. Use {chunks - chunks % ranks + ranks} chunks."
            )
        self._switches = 0
        self._step = 0
        self._rows: list[tuple[int, ...]] = []

    def copy(self, src: int, dst: int, chunk: int, into: int | None = None) -> None:
        """Send a chunk in this step, to replace one at the receiver.

        Args:
            src: The rank or switch that sends.
            dst: The one that receives.
            chunk: Which of the sender's chunks goes, as it was before this step.
            into: Which of the receiver's it replaces. By default, that of the same number.

        Raises:
            ScheduleError: If there is no such rank, switch or chunk.
        """
        self._add(src, dst, chunk, into, False)

    def reduce(self, src: int, dst: int, chunk: int, into: int | None = None) -> None:
        """Send a chunk in this step, to be added to one at the receiver.

        Args:
            src: The rank or switch that sends.
            dst: The one that receives, and adds or applies another reduction.
            chunk: Which of the sender's chunks goes, as it was before this step.
            into: Which of the receiver's it is added to. By default, that of the same number.

        Raises:
            ScheduleError: If there is no such rank, switch or chunk.
        """
        self._add(src, dst, chunk, into, True)

    def step(self) -> None:
        """End the step. Only later steps see what it delivers."""
        self._step += 1

    def switch(self) -> int:
        """Add an endpoint that stands for the reducing switch nearest to the ranks that use it.

        Returns:
            Its number, to pass as `src` or `dst`. Its chunks start empty.
        """
        self._switches += 1
        return self._goal.ranks + self._switches - 1

    def build(self) -> Schedule:
        """Make a schedule of the transfers so far.

        Returns:
            The schedule, without any empty steps. Call its `verify` to prove it.
        """
        steps = steps_of(table_of_rows(self._rows))
        return Schedule(self._goal, steps, self._chunks, self._scratch, self._switches)

    def _add(self, src: int, dst: int, chunk: int, into: int | None, reduce: bool) -> None:
        endpoint = self._goal.ranks + self._switches - 1
        slot = self._chunks + self._scratch - 1
        row = (
            whole_number(src, "src", ScheduleError, 0, endpoint),
            whole_number(dst, "dst", ScheduleError, 0, endpoint),
            whole_number(chunk, "chunk", ScheduleError, 0, slot),
            whole_number(chunk if into is None else into, "into", ScheduleError, 0, slot),
        )
        self._rows.append((self._step, *row, reduce))
