"""Writing out a program's repeats. An operation is then only the number of the row it copies."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from meshsim.errors import WorkloadError, name_ranks
from meshsim.topology.network import Flags, Floats, Ints
from meshsim.workloads.actions import Repeat
from meshsim.workloads.indices import numbered, offsets, runs
from meshsim.workloads.program import Block, Program, within_limit
from meshsim_kernels.waits import NONE, Indices


class Subset(NamedTuple):
    """Some of one of the program's sets of groups."""

    origin: int
    which: Ints


class Unrolled(NamedTuple):
    """`rows` has a block's rows once for each set of ranks that runs it, and no repeats.

    Its `groups` are numbers of `parts`. Its `after` counts operations ahead of the one that waits,
    so it holds for every copy.
    """

    rows: Block
    parts: list[Subset]
    row: Indices  # by operation
    label: Indices  # the name of the outermost repeat that it is in


class _Shape(NamedTuple):
    """How a block unrolls. It is the same for all ranks that have a part in the same rows."""

    plain: Flags | slice
    waits: tuple[Ints, Ints]
    copied: Ints  # for each operation, a place in: those of each distinct repeat, then plain rows
    label: Indices


def unroll(program: Program) -> Unrolled:
    within_limit(program.lengths()[-1])
    unroller = _Unroller(program)
    row, label = unroller.copies(len(program.blocks) - 1, NONE)
    *columns, counts, after = map(_joined, zip(*unroller.rows, strict=True))
    action, amount, parts, stream, name = columns
    used, parts = numbered(parts)
    rows = Block(action, amount, parts, stream, name, offsets(counts), after)
    return Unrolled(rows, [unroller.parts[i] for i in used], row, label)


def _joined(arrays: Sequence[NDArray[Any]]) -> NDArray[Any]:
    return arrays[0] if len(arrays) == 1 else np.concatenate(arrays)


class _Unroller:
    def __init__(self, program: Program) -> None:
        self.rows: list[tuple[Ints | Floats, ...]] = []
        self.parts = [Subset(i, np.arange(len(each))) for i, each in enumerate(program.groups)]
        self._program = program
        self._count = 0
        self._is_repeat = program.actions_that(Repeat)
        self._copies: dict[tuple[int, int], tuple[Indices, Indices]] = {}
        self._within: dict[tuple[int, int], int] = {}
        self._uses: dict[int, tuple[list[int], Ints, list[list[int]], Ints]] = {}
        self._shapes: dict[tuple[object, ...], _Shape] = {}

    def copies(self, number: int, ranks: int) -> tuple[Indices, Indices]:
        """The row and the label of each operation of one block, run by some ranks or by all."""
        if (number, ranks) not in self._copies:
            self._copies[number, ranks] = self._written_out(number, ranks)
        return self._copies[number, ranks]

    def _written_out(self, number: int, ranks: int) -> tuple[Indices, Indices]:
        block = self._program.blocks[number]
        sets, set_of, calls, call_of = self._used_in(number)
        parts = {groups: self._part(groups, ranks) for groups in sets}
        pieces = [self._repeated(action, parts[groups], times) for action, groups, times in calls]
        part_of = np.array([*parts.values()], int)[set_of]
        sizes = [len(p[0]) for p in pieces]
        key = number, *sizes, *(part == NONE for part in parts.values())
        if key not in self._shapes:
            self._shapes[key] = self._shape(block, part_of != NONE, np.array(sizes, int), call_of)
        plain, waits, copied, outer = self._shapes[key]
        columns = block.action, block.amount, part_of, block.stream, block.name
        self.rows.append((*(column[plain] for column in columns), *waits))
        own = np.arange(self._count, self._count + len(waits[0]), dtype=np.int32)
        self._count += len(own)
        if not pieces:
            return own, outer
        rows, labels = map(np.concatenate, zip(*pieces, (own, 0 * own), strict=True))
        return rows[copied], np.where(outer > 0, outer, labels[copied])

    def _used_in(self, number: int) -> tuple[list[int], Ints, list[list[int]], Ints]:
        """A block's distinct sets of groups and distinct repeats, and which each row has."""
        if number not in self._uses:
            block = self._program.blocks[number]
            sets, set_of = numbered(block.groups)
            calls: dict[tuple[int, ...], int] = {}
            repeats = np.flatnonzero(self._is_repeat[block.action])
            columns = (
                column[repeats].astype(int).tolist()
                for column in (block.action, block.groups, block.amount)
            )
            call_of = np.array(
                [calls.setdefault(call, len(calls)) for call in zip(*columns, strict=True)], int
            )
            self._uses[number] = sets.tolist(), set_of, list(map(list, calls)), call_of
        return self._uses[number]

    def _shape(self, block: Block, present: Flags, sizes: Ints, call_of: Ints) -> _Shape:
        repeats = self._is_repeat[block.action]
        plain = present & ~repeats
        if plain.all():
            counts = np.diff(block.after_starts)
            rows = np.arange(len(plain))
            ahead = block.after - np.repeat(rows, counts)
            return _Shape(slice(None), (counts, ahead), rows, np.zeros(len(plain), np.int32))
        lengths = plain.astype(np.int64)
        starts = sizes.sum() + np.cumsum(plain) - 1
        lengths[repeats] = sizes[call_of]
        starts[repeats] = offsets(sizes)[call_of]
        places = offsets(lengths)
        waiter = np.repeat(np.arange(len(plain)), np.diff(block.after_starts))
        kept = plain[waiter] & (lengths[block.after] > 0)
        # To wait for a repeat is to wait for its last operation.
        ahead = places[block.after[kept] + 1] - 1 - places[waiter[kept]]
        waits = np.bincount(waiter[kept], minlength=len(plain))[plain], ahead
        labels = np.repeat((block.name * repeats).astype(np.int32), lengths)
        return _Shape(plain, waits, runs(starts, lengths), labels)

    def _repeated(self, action: int, ranks: int, times: int) -> tuple[Indices, Indices]:
        repeat = self._program.actions[action]
        assert isinstance(repeat, Repeat)
        if ranks == NONE or not times:
            return np.empty(0, np.int32), np.empty(0, np.int32)
        rows, labels = self.copies(repeat.block, ranks)
        return (rows, labels) if times == 1 else (np.tile(rows, times), np.tile(labels, times))

    def _part(self, groups: int, ranks: int) -> int:
        """Those of some groups that lie among some ranks, or NONE if none does."""
        whole = self._program.groups[groups]
        if ranks == NONE or not len(whole):
            return groups if len(whole) else NONE
        if (groups, ranks) not in self._within:
            origin, which = self.parts[ranks]
            present = np.zeros(self._program.ranks, bool)
            members = self._program.groups[origin][which]
            present[members] = True
            inside = np.count_nonzero(present[whole], axis=1)
            if len(cut := whole[inside % whole.shape[1] > 0]):
                raise WorkloadError(
                    f"a repeat on {name_ranks(members.ravel().tolist())} has only part of the "
                    f"group of {name_ranks(cut[0].tolist())}. Give it all of that, or none."
                )
            part = Subset(groups, np.flatnonzero(inside))
            self._within[groups, ranks] = self._numbered(part, ranks)
        return self._within[groups, ranks]

    def _numbered(self, part: Subset, ranks: int) -> int:
        for known in (part.origin, ranks):
            origin, which = self.parts[known]
            if origin == part.origin and len(which) == len(part.which):
                return known
        self.parts.append(part)
        return len(self.parts) - 1 if len(part.which) else NONE
