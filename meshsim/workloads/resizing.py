"""The same job, data parallel over more or fewer ranks."""

import math
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from meshsim.errors import WorkloadError, name_ranks, unknown
from meshsim.topology.network import Ints, device_count
from meshsim.workloads.actions import Action, Communicate, Hold
from meshsim.workloads.checks import checked_groups
from meshsim.workloads.program import Program


class Stretch(NamedTuple):
    """An axis of `old` ranks, `stride` apart, that is to have `new`."""

    stride: int
    old: int
    new: int

    def place(self, ranks: Ints) -> Ints:
        return ranks // self.stride % self.old

    def moved(self, ranks: Ints, place: Ints) -> Ints:
        """The new numbers of ranks, when they are put at new places along the axis."""
        outer = ranks // (self.stride * self.old)
        inner = ranks % self.stride
        return (outer * self.new + place) * self.stride + inner


def resized(program: Program, ranks: int, axis: str | ArrayLike | None) -> Program:
    ranks = device_count(ranks, "the number of ranks")
    stride, old = (1, program.ranks) if axis is None else _axis(program, axis)
    if ranks % (across := program.ranks // old):
        raise WorkloadError(
            f"each place along that axis has {across:,} ranks, and {ranks:,} % {across:,} = "
            f"{ranks % across:,}. Try {-(-ranks // across) * across:,} ranks."
        )
    if ranks == program.ranks:
        return program
    stretch = Stretch(stride, old, ranks // across)
    actions: dict[Action, int] = {}
    groups: dict[tuple[int, bool], tuple[int, Ints, Ints]] = {}

    def changed(action_number: int, groups_number: int) -> tuple[int, int]:
        action = program.actions[action_number]
        before = program.groups[groups_number]
        grows = _grows(action, before, stretch)
        if (key := (groups_number, grows)) not in groups:
            groups[key] = len(groups), *(_grown if grows else _repeated)(before, stretch)
        number, after, sources = groups[key]
        return actions.setdefault(_adapted(action, before, after, sources), len(actions)), number

    blocks = []
    for block in program.blocks:
        uses, which = np.unique(
            block.action * len(program.groups) + block.groups, return_inverse=True
        )
        pairs = [changed(*divmod(use, len(program.groups))) for use in uses.tolist()]
        action, group = np.array(pairs, np.int64).reshape(-1, 2)[which].T.copy()
        blocks.append(block._replace(action=action, groups=group))
    named = dict(program.axes)
    name = axis if isinstance(axis, str) else next(iter(named)) if len(named) == 1 else None
    return program._replace(
        ranks=ranks,
        actions=tuple(actions),
        groups=tuple(after for _, after, _ in groups.values()),
        blocks=tuple(blocks),
        axes=tuple((named | {name: stretch.new}).items()) if name and name in named else (),
        devices=None,
    )


def _axis(program: Program, axis: str | ArrayLike) -> tuple[int, int]:
    """The stride and the size of an axis of the mesh, or of the groups that are given."""
    if isinstance(axis, str) and axis in (sizes := dict(program.axes)):
        stride = math.prod(list(sizes.values())[list(sizes).index(axis) + 1 :])
        size = sizes[axis]
    else:
        given = _groups_named(program, axis) if isinstance(axis, str) else axis
        groups = np.sort(np.atleast_2d(checked_groups(given, program.ranks, "the ranks of axis")))
        size = groups.shape[1]
        stride = int(groups[0, 1] - groups[0, 0]) if size > 1 else 1
        places = Stretch(stride, size, size).place(groups)
        if (
            program.ranks % (stride * size)
            or (np.diff(groups) != stride).any()
            or places[:, 0].any()
        ):
            raise WorkloadError(f"{name_ranks(groups[0].tolist())} do not lie along a mesh's axis.")
    if size == 1:
        raise WorkloadError("that axis has one rank, so its collectives are not in the workload.")
    return stride, size


def _groups_named(program: Program, axis: str) -> Ints:
    found: dict[object, Ints] = {}
    for block in program.blocks:
        for number, groups in set(zip(block.action.tolist(), block.groups.tolist(), strict=True)):
            if isinstance(action := program.actions[number], Communicate) and action.axis:
                found[action.axis] = program.groups[groups]
    if axis not in found:
        names = dict.fromkeys([*dict(program.axes), *(a for a in found if isinstance(a, str))])
        raise WorkloadError(
            f"{unknown('axis', axis, names)} Name it with collective(..., axis={axis!r}), or pass "
            f"its groups, as in axis=mesh.groups({axis!r})."
        )
    return found[axis]


def _grows(action: Action, groups: Ints, stretch: Stretch) -> bool:
    """Whether it is a collective whose groups each hold the whole axis."""
    if not isinstance(action, Communicate) or action.collective == "send" or not len(groups):
        return False
    places = np.sort(stretch.place(groups))
    return bool((np.count_nonzero(np.diff(places), axis=1) == stretch.old - 1).all())


def _grown(groups: Ints, stretch: Stretch) -> tuple[Ints, Ints]:
    """A group may run along other axes too, before this one and after it."""
    for ordered in (groups, np.sort(groups)):
        inner = int((np.append(stretch.place(ordered[0]), 1) > 0).argmax())
        if inner and groups.shape[1] % (stretch.old * inner) == 0:
            grid = ordered.reshape(len(groups), -1, stretch.old, inner)
            first = grid[:, :, :1]
            places = np.arange(max(stretch.old, stretch.new))[:, None]
            if (grid == first + places[: stretch.old] * stretch.stride).all():
                grown = stretch.moved(first, places[: stretch.new]).reshape(len(groups), -1)
                return grown, np.arange(len(groups))
    raise WorkloadError(f"the group of {name_ranks(groups[0].tolist())} is too irregular to grow.")


def _repeated(groups: Ints, stretch: Stretch) -> tuple[Ints, Ints]:
    """The new groups, and which old one each is a copy of."""
    copies = np.arange(-(-stretch.new // stretch.old))[:, None, None]
    places = stretch.place(groups) + copies * stretch.old
    kept = (places < stretch.new).all(axis=2)
    if len(cut := np.argwhere((places < stretch.new).any(axis=2) & ~kept)):
        raise WorkloadError(
            f"that size would cut the group of {name_ranks(groups[cut[0, 1]].tolist())} in two. "
            "Choose one that holds whole groups, or name the axis to resize."
        )
    after = stretch.moved(groups, places)[kept]
    sources = np.nonzero(kept)[1]
    order = np.argsort(after[:, 0])
    return after[order], sources[order]


def _adapted(action: Action, before: Ints, after: Ints, sources: Ints) -> Action:
    if isinstance(action, Hold) and action.sizes is not None:
        return Hold(action.sizes[sources])
    if not isinstance(action, Communicate):
        return action
    if after.shape[1] == before.shape[1]:
        moved = action.moved and action.moved * len(after) // len(before)
        return replace(action, moved=moved, peers=())
    if action.pairs is not None or not isinstance(action.algorithm, str):
        raise WorkloadError(
            f"a {action.collective} with its own pairs, sizes or schedule is written for "
            f"{before.shape[1]:,} ranks, and cannot be resized to {after.shape[1]:,}."
        )
    return replace(
        action, root=action.root % after.shape[1], moved=None if action.moved else action.moved
    )
