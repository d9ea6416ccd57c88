"""The Workload: a program's operations and what they wait for, on no hardware in particular."""

import os

from numpy.typing import ArrayLike

from meshsim.errors import counted
from meshsim.workloads import resizing, storage
from meshsim.workloads.program import Program


class Workload:
    """A program's operations and what each waits for, on no hardware in particular.

    Get one from a `WorkloadBuilder`, a trace or a file, and time it with `predict`.

    Example:
        >>> import meshsim as ms
        >>> with ms.trace() as t:
        ...     _ = ms.spmd(lambda comm: comm.all_reduce([1.0] * 1024), 4)
        >>> t.workload.resized(64).ranks
        64
    """

    def __init__(self, _program: Program) -> None:
        self._program = _program

    @property
    def ranks(self) -> int:
        """How many devices it needs."""
        return self._program.ranks

    @property
    def notes(self) -> tuple[str, ...]:
        """Of one that was read from a file: what that left open, and what was assumed."""
        return self._program.notes

    def resized(self, ranks: int, axis: str | ArrayLike | None = None) -> "Workload":
        """Make the same job data parallel over more or fewer ranks.

        Sizes stay as they are, as under DDP and FSDP.

        Args:
            ranks: How many it is to have in all.
            axis: The name of an axis, or its groups as from `mesh.groups`. Collectives along it
                grow, and all else is repeated. With None, those grow that hold every rank.

        Returns:
            A new workload.

        Raises:
            WorkloadError: If the axis is unknown, or the job cannot be stretched along it to that
                size.
            TopologyError: If `ranks` is no whole number from 1 to 1,048,576.
        """
        return Workload(resizing.resized(self._program, ranks, axis))

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write it as versioned JSON, for `load`.

        Args:
            path: The file. One already there is replaced whole, or left as it was.

        Raises:
            OSError: If it cannot be written.
        """
        storage.save(path, self._program)

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> "Workload":
        """Read a workload back.

        Args:
            path: A file that `save` wrote.

        Returns:
            The workload that was saved.

        Raises:
            FormatError: If the file cannot be read, or holds no valid workload.
        """
        return cls(storage.load(path))

    def __str__(self) -> str:
        return "\n".join([repr(self), *self.notes])

    def __repr__(self) -> str:
        operations = counted(self._program.lengths()[-1], "operation")
        return f"<Workload: {operations} on {counted(self.ranks, 'rank')}>"


def program_of(workload: Workload) -> Program:
    """For the front ends that write a workload out in another format."""
    return workload._program
