"""What a workload is made of, and the unchecked way to write one that all front ends share."""

from array import array
from collections.abc import Callable, Hashable, Sequence
from typing import NamedTuple

import numpy as np

from meshsim.errors import WorkloadError
from meshsim.support.caches import digest
from meshsim.topology.network import Flags, Floats, Ints
from meshsim.workloads.actions import Action, Repeat
from meshsim.workloads.indices import offsets

MAX_OPERATIONS = 2**24


class Block(NamedTuple):
    """Operations, a row each. Rows point into the program's tables, so they are only numbers."""

    action: Ints
    amount: Floats
    groups: Ints
    stream: Ints  # a text; the empty one, which is number 0, means none
    name: Ints
    after_starts: Ints  # row r waits for the rows after[after_starts[r] : after_starts[r + 1]]
    after: Ints


class Program(NamedTuple):
    """The last block is the one that runs. A local operation has groups of one rank each."""

    ranks: int
    actions: tuple[Action, ...]
    groups: tuple[Ints, ...]
    texts: tuple[str, ...]
    blocks: tuple[Block, ...]
    axes: tuple[tuple[str, int], ...] = ()  # of the mesh that it was written for
    devices: Ints | None = None  # where it was recorded, if not with rank r on device r
    sustained: bool = False
    interference: float | None = None  # in place of the device's
    notes: tuple[str, ...] = ()  # what its source left open, and what was assumed

    def actions_that(self, kind: type) -> Flags:
        return np.array([isinstance(action, kind) for action in self.actions], bool)

    def lengths(self) -> list[int]:
        """How many operations each block has, with its repeats written out."""
        lengths: list[int] = []
        called = np.array([a.block if isinstance(a, Repeat) else -1 for a in self.actions], int)
        for block in self.blocks:
            inner = called[block.action]
            calls = np.bincount(inner[inner >= 0], block.amount[inner >= 0]).tolist()
            repeated = sum(int(times) * lengths[i] for i, times in enumerate(calls))
            lengths.append(repeated + int(np.count_nonzero(inner < 0)))
        return lengths


def within_limit(count: int, what: str = "operations") -> None:
    if count > MAX_OPERATIONS:
        raise WorkloadError(
            f"the workload has {count:,} {what}, and the limit is {MAX_OPERATIONS:,}. "
            "Take fewer steps of it."
        )


class Draft:
    """A program being written. Each distinct action, set of groups and text is kept once."""

    def __init__(self) -> None:
        self.groups: list[Ints] = []
        self._group_numbers: dict[Hashable, int] = {}
        self._actions: dict[Action, int] = {}
        self._texts = {"": 0}
        self._blocks: list[Block] = []
        self._rows, self._after = array("d"), array("q")

    def __len__(self) -> int:
        return len(self._rows) // 6

    def number_of(self, groups: Ints, tag: Hashable = None) -> int:
        """For rows of ranks or, from a flat array, ranks that each act alone."""
        groups = groups[:, None] if groups.ndim == 1 else groups
        number = self._group_numbers.setdefault((digest(groups), tag), len(self.groups))
        if number == len(self.groups):
            self.groups.append(groups)
        return number

    def action(self, action: Action) -> int:
        return self._actions.setdefault(action, len(self._actions))

    def text(self, text: str) -> int:
        return self._texts.setdefault(text, len(self._texts))

    def add(
        self,
        action: Action,
        amount: float,
        groups: int,
        stream: str = "",
        name: str = "",
        after: Sequence[int] = (),
    ) -> int:
        """Returns the new row."""
        row = [self.action(action), amount, groups, self.text(stream), self.text(name), len(after)]
        self._rows.fromlist(row)
        self._after.extend(after)
        return len(self._rows) // 6 - 1

    def extend(self, rows: Block) -> None:
        """Add many rows at once."""
        table = np.column_stack([*rows[:5], np.diff(rows.after_starts)])
        self._rows.frombytes(table.astype(float).tobytes())
        self._after.frombytes(rows.after.astype(np.int64).tobytes())

    def block(self, write: Callable[[], object]) -> Repeat:
        """The rows that `write` adds make a block of their own, which the result repeats."""
        outer = self._rows, self._after
        self._rows, self._after = array("d"), array("q")
        write()
        self._blocks.append(self._open_block())
        self._rows, self._after = outer
        return Repeat(len(self._blocks) - 1)

    def include(self, program: Program) -> Repeat:
        """Take in all the blocks of another program."""
        first = len(self._blocks)
        moved = (Repeat(first + a.block) if isinstance(a, Repeat) else a for a in program.actions)
        actions = np.array(list(map(self.action, moved)), int)
        texts = np.array(list(map(self.text, program.texts)))
        groups = np.array(list(map(self.number_of, program.groups)), int)
        for action, amount, used, stream, name, *waits in program.blocks:
            named = texts[stream], texts[name]
            self._blocks.append(Block(actions[action], amount, groups[used], *named, *waits))
        return Repeat(len(self._blocks) - 1)

    def program(self, ranks: int) -> Program:
        blocks = (*self._blocks, self._open_block())
        return Program(ranks, tuple(self._actions), tuple(self.groups), tuple(self._texts), blocks)

    def _open_block(self) -> Block:
        columns = np.array(self._rows).reshape(-1, 6).T
        action, groups, stream, name, waits = columns[[0, 2, 3, 4, 5]].astype(np.int64, order="C")
        after = np.array(self._after, np.int64)
        return Block(action, columns[1].copy(), groups, stream, name, offsets(waits), after)
