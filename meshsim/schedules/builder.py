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

    >>> b = ScheduleBuilder("all_reduce", ranks=2, chunks=1)
    >>> b.reduce(0, 1, chunk=0)
    >>> b.reduce(1, 0, chunk=0)
    >>> [row.tolist() for row in b.build().run([[1, 2], [10, 20]])]
    [[11, 22], [11, 22]]

    Scratch chunks are numbered from `chunks` up. They start empty, as a switch's chunks do, and
    reducing into an empty chunk fills it. A transfer from a rank to itself is free.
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
        """Send a chunk, which replaces the same chunk at `dst`, or its chunk `into`."""
        self._add(src, dst, chunk, into, False)

    def reduce(self, src: int, dst: int, chunk: int, into: int | None = None) -> None:
        """Send a chunk, which is reduced into the same chunk at `dst`, or its chunk `into`."""
        self._add(src, dst, chunk, into, True)

    def step(self) -> None:
        """End the step. Only later steps see what it delivers."""
        self._step += 1

    def switch(self) -> int:
        """A new endpoint, which stands for the reducing switch nearest to the ranks that use it."""
        self._switches += 1
        return self._goal.ranks + self._switches - 1

    def build(self) -> Schedule:
        """The schedule so far. It is not checked until you call its `verify`."""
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
