"""A group: the ranks of a communicator, and their calls that have not yet been matched."""

import math
from collections import OrderedDict, defaultdict
from collections.abc import Hashable, Sequence
from functools import cached_property
from typing import Any, TypeAlias

import numpy as np

from meshsim.cost.placement import Placement, placement_of
from meshsim.errors import ShardingError, name_ranks, whole_number
from meshsim.layout.core import Layout, indices_of
from meshsim.sharding import Mesh

Call: TypeAlias = Any  # a group only keeps them, and `ranks` says what they are
Address: TypeAlias = tuple[int | None, int | None, int | None]  # None is any


class Group:
    """`members` count in mesh order. `axes` are those that it lies along, if it was made so."""

    def __init__(
        self,
        mesh: Mesh,
        members: Sequence[int],
        name: str | tuple[str, ...] | None = None,
        axes: tuple[str, ...] | None = None,
        family: "Group | None" = None,
    ) -> None:
        self.mesh = mesh
        self.members = members
        self.axes = axes
        self.size = len(members)
        self.name = name or (axes[0] if axes and len(axes) == 1 else axes or ())
        # Groups that are taken from one world, or from one clone, are shared within that family.
        self.family: Group = family or self
        self.is_clone = False
        self.is_broken = False
        self.subgroups: dict[Hashable, Group] = {}
        # Of create_world: by name, then new rank.
        self.forming_worlds: dict[str, dict[int, Call]] = {}
        self.collectives_called = [0] * self.size
        self.arrivals: dict[int, dict[int, Call]] = {}  # by number, then by position
        # Both by (receiver, sender, tag), oldest first. A receive has the number of its arrival.
        self.sends: dict[Address, OrderedDict[Call, int]] = defaultdict(OrderedDict)
        self.receives: dict[Address, OrderedDict[Call, int]] = defaultdict(OrderedDict)
        self.receives_made = 0

    @cached_property
    def position_of(self) -> dict[int, int]:
        return {member: position for position, member in enumerate(self.members)}

    def along(self, axes: tuple[str, ...], member: int) -> "Group":
        """The group of the members that differ from one only along `axes`."""
        if axes == self.family.axes:
            return self.family
        sizes = self.mesh.shape
        strides = {name: math.prod(list(sizes.values())[i + 1 :]) for i, name in enumerate(sizes)}
        first = member - sum(member // strides[name] % sizes[name] * strides[name] for name in axes)
        if (key := (axes, first)) not in self.family.subgroups:
            along = Layout(
                tuple(sizes[name] for name in axes), tuple(strides[name] for name in axes)
            )
            members = (first + indices_of(along)).tolist()
            self.family.subgroups[key] = Group(self.mesh, members, None, axes, self.family)
        return self.family.subgroups[key]

    def subset(
        self, positions: Sequence[int], name: str | tuple[str, ...], key: Hashable
    ) -> "Group":
        """The group of some members. All who ask with one `key` get the same."""
        if key not in self.subgroups:
            self.subgroups[key] = Group(self.mesh, [self.members[i] for i in positions], name)
        return self.subgroups[key]

    @cached_property
    def placement(self) -> Placement:
        return placement_of(self.mesh.topology, self.mesh.ranks[self.members][None])

    def checked_position(self, value: object, what: str) -> int:
        """A root or a peer. It may be an array of one element."""
        if type(value) is int and 0 <= value < self.size:
            return value
        value = single(value)
        if isinstance(value, int) and value >= self.size and value in self.position_of:
            raise ShardingError(
                f"{what}={value} is not a rank of {self}, whose ranks count from 0 to "
                f"{self.size - 1}. Global rank {value} is rank {self.position_of[value]} of this "
                f"group, so pass {what}={self.position_of[value]}."
            )
        return whole_number(value, f"{what}, a rank of {self},", ShardingError, 0, self.size - 1)

    @property
    def title(self) -> str:
        title = f"group {self.name!r}"
        return f"a clone of {title}" if self.family.is_clone else title

    def __str__(self) -> str:
        return f"{self.title} ({name_ranks(self.members)})"


def single(value: object) -> object:
    """The element of an array that has only one. Anything else stays as it is."""
    return value.item() if isinstance(value, np.ndarray | np.generic) and value.size == 1 else value
