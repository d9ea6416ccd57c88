"""Writing a workload by hand, one operation at a time."""

import math
import operator
from collections.abc import Iterable, Sequence
from typing import TypeAlias

import numpy as np
from numpy.typing import ArrayLike

from meshsim.compute.kernels import Kernel
from meshsim.errors import WorkloadError, whole_number
from meshsim.schedules import Schedule
from meshsim.schedules.goal import Goal
from meshsim.schedules.registry import find_algorithm
from meshsim.topology.network import device_count
from meshsim.units import Quantity, parse_size, parse_time
from meshsim.workloads.actions import (
    COMMUNICATION_STREAM,
    COMPUTE_STREAM,
    HOLD,
    SECONDS,
    Action,
    Communicate,
    Compute,
    Repeat,
)
from meshsim.workloads.checks import (
    checked_algorithm,
    checked_groups,
    checked_text,
    require_known_rows,
)
from meshsim.workloads.program import MAX_OPERATIONS, Draft, within_limit
from meshsim.workloads.workload import Workload

After: TypeAlias = Iterable[int] | int | None

_SEND = Communicate("send")


class WorkloadBuilder:
    """Writes a workload by hand, one operation at a time.

    Each method adds an operation and returns its number, which others can be `after`. On a rank,
    the operations of one stream run in the order in which they were added. One starts when its
    stream is free, and those of `after` that run on that rank have ended. A collective or a send
    starts when all its ranks have reached it.

    Args:
        ranks: How many the workload has.
        sustained: Whether it stands for a long load, such as a training run, under which kernels
            are slower than in a short burst.

    Raises:
        TopologyError: If `ranks` is no whole number from 1 to 1,048,576.

    Example:
        >>> from meshsim import predict, topology
        >>> b = WorkloadBuilder(4)
        >>> x = b.compute("10ms")
        >>> g = b.collective("all_gather", "4GB", after=[x], algorithm="ring")
        >>> y = b.compute("20ms")  # on another stream, so it runs beside the all-gather
        >>> predict(b.build(), topology.switch(4, "100GB/s", 0))
        <Trace: 1 collective, predicted 40 ms>
    """

    def __init__(self, ranks: int, *, sustained: bool = False) -> None:
        self._ranks = device_count(ranks, "the number of ranks")
        self._sustained = bool(sustained)
        self._draft = Draft()
        self._length = 0
        self._everyone = np.arange(self._ranks)
        self._numbers: dict[object, int] = {}
        self._allocations: dict[int, tuple[int, int, str]] = {}
        self._included: dict[Workload, Repeat] = {}

    def compute(
        self,
        work: Kernel | Quantity,
        ranks: ArrayLike | None = None,
        *,
        after: After = (),
        stream: str = COMPUTE_STREAM,
        name: str | None = None,
    ) -> int:
        """Add work that each rank does by itself.

        Args:
            work: A kernel of `meshsim.compute`, or a time in seconds or as text such as "10ms".
            ranks: Those that do it. None is all.
            after: The numbers of the operations that must end first.
            stream: The queue that it waits its turn in. Different streams run side by side.
            name: What a trace calls it. None describes what it does.

        Returns:
            The operation's number, for `after`.

        Raises:
            WorkloadError: If a rank is out of range or is given twice.
            FormatError: If `work` is neither a kernel nor a time.
        """
        action = SECONDS
        amount = 1.0
        if isinstance(work, Kernel):
            action = Compute((work,), work.flops)
        else:
            amount = work if type(work) is float and 0 <= work < math.inf else parse_time(work)
        return self._add(action, amount, self._local(ranks), stream, name, after)

    def collective(
        self,
        collective: str,
        nbytes: Quantity,
        groups: ArrayLike | None = None,
        *,
        after: After = (),
        stream: str = COMMUNICATION_STREAM,
        name: str | None = None,
        axis: str | None = None,
        algorithm: str | Schedule = "auto",
        root: int = 0,
        pairs: Iterable[Iterable[int]] | None = None,
    ) -> int:
        """Add a collective, which runs in all its groups at once.

        Args:
            collective: Its name, such as "all_reduce".
            nbytes: The size of the buffer, as for `estimate`.
            groups: A row of ranks for each group. None is one group of all ranks.
            after: The numbers of the operations that must end first.
            stream: The queue that it waits its turn in. Different streams run side by side.
            name: What a trace calls it. None describes what it does.
            axis: Names the groups, for reports and for `Workload.resized`.
            algorithm: A name from `algorithms`, or a Schedule. "auto" takes the fastest that the
                machine's library offers.
            root: The position in the group of the rank that a rooted collective starts or ends at.
            pairs: For "permute", each source and its destination, as positions in the group.

        Returns:
            The operation's number, for `after`.

        Raises:
            WorkloadError: If a rank is out of range or is given twice, or the groups differ in
                size.
            ScheduleError: If the collective, algorithm, root or pairs are unknown or do not suit
                the groups.
            FormatError: If `nbytes` is no size.
        """
        number = self._groups(groups, "the ranks of groups", alone=False)
        goal = Goal.checked(collective, self._draft.groups[number].shape[1], root, pairs)
        if isinstance(algorithm := checked_algorithm(algorithm, goal), str) and algorithm != "auto":
            find_algorithm(algorithm, goal.collective)
        label = () if axis is None else checked_text(axis, "axis")
        action = Communicate(goal.collective, goal.root, goal.pairs, algorithm, axis=label)
        size = parse_size(nbytes) * (goal.collective != "barrier")
        return self._add(action, size, number, stream, name, after)

    def send(
        self,
        src: int,
        dst: int,
        nbytes: Quantity,
        *,
        after: After = (),
        stream: str = COMMUNICATION_STREAM,
        name: str | None = None,
    ) -> int:
        """Add a message from one rank to another. Both take part.

        Args:
            src: The rank that sends.
            dst: The rank that receives.
            nbytes: Its size, in bytes or as text such as "1GiB".
            after: The numbers of the operations that must end first.
            stream: The queue that it waits its turn in. Different streams run side by side.
            name: What a trace calls it. None describes what it does.

        Returns:
            The operation's number, for `after`.

        Raises:
            WorkloadError: If a rank is out of range, or both are the same.
            FormatError: If `nbytes` is no size.
        """
        ends = [
            whole_number(r, "a send's rank", WorkloadError, 0, self._ranks - 1) for r in (src, dst)
        ]
        number = self._groups(ends, "the two ends of a send", alone=False)
        return self._add(_SEND, parse_size(nbytes), number, stream, name, after)

    def allocate(
        self,
        nbytes: Quantity,
        ranks: ArrayLike | None = None,
        *,
        after: After = (),
        stream: str | None = None,
        name: str | None = None,
    ) -> int:
        """Take memory until it is freed. That takes no time.

        Args:
            nbytes: How much on each rank, in bytes or as text such as "1GiB".
            ranks: Those that take it. None is all.
            after: The numbers of the operations that must end first.
            stream: The queue that it waits its turn in. None is "compute" or, with `after`, no
                stream, so that it holds nothing up.
            name: What a trace calls the memory.

        Returns:
            The operation's number, for `free` and for `after`.

        Raises:
            WorkloadError: If a rank is out of range or is given twice.
            FormatError: If `nbytes` is no size.
        """
        size = parse_size(nbytes)
        groups = self._local(ranks)
        number = self._hold(size, groups, stream, name, _numbers(after))
        self._allocations[number] = size, groups, name or ""
        return number

    def free(
        self,
        allocation: int,
        *,
        after: After = (),
        stream: str | None = None,
        name: str | None = None,
    ) -> int:
        """Give back the memory that `allocate` took.

        Args:
            allocation: The number that `allocate` returned.
            after: The numbers of the operations that must end first.
            stream: The queue that it waits its turn in. None is as for `allocate`.
            name: What a trace calls it. None is the allocation's name.

        Returns:
            The operation's number, for `after`.

        Raises:
            WorkloadError: If that operation is no allocation, or is freed already.
        """
        if not isinstance(allocation, int | np.integer) or allocation not in self._allocations:
            raise WorkloadError(f"operation {allocation!r} is no allocation, or is freed already.")
        size, groups, called = self._allocations[allocation]
        number = self._hold(-size, groups, stream, name or called, _numbers(after), allocation)
        del self._allocations[allocation]
        return number

    def repeat(
        self,
        workload: Workload,
        times: int,
        ranks: ArrayLike | None = None,
        *,
        name: str | None = None,
    ) -> int:
        """Add all of another workload many times over, as if written out, but stored once.

        Only its streams order one copy after another.

        Args:
            workload: What to repeat. It has no more ranks than this one.
            times: How many copies to add.
            ranks: Those whose part of it is kept. None is all.
            name: A label that a trace adds to the names of its compute.

        Returns:
            A number that stands for the last operation of the last copy.

        Raises:
            WorkloadError: If it has too many ranks, or the copies pass the limit on operations.
        """
        if not isinstance(workload, Workload) or workload.ranks > self._ranks:
            raise WorkloadError(
                f"repeat takes a Workload of at most {self._ranks:,} ranks, not {workload!r}."
            )
        times = whole_number(times, "times", WorkloadError, 0, MAX_OPERATIONS)
        length = times * workload._program.lengths()[-1]
        within_limit(self._length + length)
        if workload not in self._included:
            self._included[workload] = self._draft.include(workload._program)
        number = self._add(self._included[workload], times, self._local(ranks), "", name, ())
        self._length += length - 1
        return number

    def build(self) -> Workload:
        """Make a workload of the operations so far. More can be added afterwards.

        Returns:
            The workload, for `predict`.

        Raises:
            WorkloadError: If an operation is `after` one that was never added.
        """
        program = self._draft.program(self._ranks)
        require_known_rows(program.blocks[-1].after, len(self._draft))
        notes = dict.fromkeys(note for each in self._included for note in each.notes)
        return Workload(program._replace(sustained=self._sustained, notes=tuple(notes)))

    def _hold(
        self,
        size: int,
        groups: int,
        stream: str | None,
        name: str | None,
        after: Sequence[int],
        *more: int,
    ) -> int:
        stream = ("" if after else COMPUTE_STREAM) if stream is None else stream
        return self._add(HOLD, size, groups, stream, name, [*after, *more])

    def _add(
        self,
        action: Action,
        amount: float,
        groups: int,
        stream: str,
        name: str | None,
        after: After,
    ) -> int:
        within_limit(self._length + 1)
        texts = checked_text(stream, "stream"), "" if name is None else checked_text(name, "name")
        number = self._draft.add(action, amount, groups, *texts, _numbers(after))
        self._length += 1
        return number

    def _local(self, ranks: ArrayLike | None) -> int:
        return self._groups(ranks, "ranks", alone=True)

    def _groups(self, given: ArrayLike | None, what: str, alone: bool) -> int:
        """A loop gives the same ranks again and again, so they are checked once."""
        key: object = None
        if given is None:
            key = alone
        elif isinstance(given, list | tuple) and all(type(rank) is int for rank in given):
            key = alone, *given
        elif isinstance(given, np.ndarray) and given.size <= 2**12:
            key = alone, given.dtype, given.shape, given.tobytes()
        if key is None or key not in self._numbers:
            ranks = self._everyone if given is None else checked_groups(given, self._ranks, what)
            self._numbers[key] = self._draft.number_of(
                np.sort(ranks, axis=None) if alone else np.atleast_2d(ranks)
            )
        return self._numbers[key]


def _numbers(after: After) -> Sequence[int]:
    try:
        listed = () if after is None else (after,) if isinstance(after, int | np.integer) else after
        numbers = list(map(operator.index, listed))
    except TypeError:
        numbers = [-1]
    if numbers and not 0 <= min(numbers) <= max(numbers) < MAX_OPERATIONS:
        raise WorkloadError(f"after lists the numbers that a builder returned, not {after!r:.200}.")
    return numbers
