"""A mesh: devices arranged along named axes."""

import math
from collections.abc import Hashable, Mapping, Sequence
from functools import cached_property
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import ArrayLike

from meshsim.errors import LayoutError, ShardingError, unknown, whole_number
from meshsim.layout import Layout, coalesce, composition, make_layout
from meshsim.layout.core import indices_of
from meshsim.sharding.reports import rank_table
from meshsim.support.display import picture
from meshsim.topology import Device, Topology, switch
from meshsim.topology.network import MAX_DEVICES, Ints
from meshsim.topology.parts import with_name

Axis: TypeAlias = str | Sequence[str]

MAX_AXES = 24


def axis_names_in(axis: Axis, known: Sequence[str]) -> tuple[str, ...]:
    """One name or several, as a tuple of distinct names from `known`."""
    names = tuple(axis) if isinstance(axis, tuple | list) else (axis,)
    for i, name in enumerate(names):
        if not isinstance(name, str) or name not in known:
            raise ShardingError(unknown("mesh axis", name, known))
        if name in names[:i]:
            raise ShardingError(f"the mesh axis {name!r} is used twice in {names}. Name it once.")
    return tuple(map(str, names))


def _checked_shape(shape: Mapping[str, int]) -> dict[str, int]:
    if not isinstance(shape, Mapping) or not all(isinstance(n, str) and n for n in shape):
        raise ShardingError(f"a mesh maps axis names to sizes, as in {{'dp': 2}}, not {shape!r}.")
    if len(shape) > MAX_AXES:
        raise ShardingError(f"a mesh may have {MAX_AXES} axes, and this one has {len(shape)}.")
    sizes = {n: whole_number(shape[n], f"the size of axis {n!r}", ShardingError) for n in shape}
    if (size := math.prod(sizes.values())) > MAX_DEVICES:
        raise ShardingError(f"the mesh has {size:,} devices, and the limit is {MAX_DEVICES:,}.")
    return sizes


def _checked_ranks(ranks: ArrayLike, size: int) -> Ints:
    try:
        array = np.ravel(ranks)
    except ValueError:
        array = np.empty(0)
    if array.dtype.kind not in "iu" or len(array) != size:
        raise ShardingError(f"ranks must be {size:,} integers, one for each device of the mesh.")
    values, counts = np.unique(array, return_counts=True)
    for rank in (values[0], values[-1]):
        whole_number(int(rank), "a rank", ShardingError, 0, MAX_DEVICES - 1)
    if counts.max() > 1:
        raise ShardingError(f"rank {values[counts.argmax()]} is in the mesh twice.")
    return array.astype(np.int64)


class Mesh:
    """Devices of a topology, arranged along named axes. Immutable.

    Args:
        shape: The size of each axis by name. The last axis is the fastest, so its groups are
            neighbours: put the axis that talks most there.
        topology: The network that the devices are on. By default it is an ideal switch with
            links of 100 GB/s and 1 us, which is enough where only values matter.
        ranks: The topology's devices in mesh order. By default they are its first, in order.

    Attributes:
        axis_names: In order, slowest first.
        layout: From a coordinate to a position in `ranks` as they were first given, before any
            `select` or `transpose`. It has one mode for each axis.

    Raises:
        ShardingError: If a size is below 1, there are over 24 axes or 1,048,576 devices, the
            topology is too small, or `ranks` does not name one distinct device for each place.

    Example:
        >>> mesh = Mesh({"dp": 2, "tp": 3})
        >>> mesh.groups("dp").tolist()
        [[0, 3], [1, 4], [2, 5]]
        >>> mesh.select(dp=1).ranks.tolist()
        [3, 4, 5]
    """

    axis_names: tuple[str, ...]
    layout: Layout  # one mode for each axis, indexing the ranks that the root mesh was given
    topology: Topology
    _given_ranks: Ints

    def __init__(
        self,
        shape: Mapping[str, int],
        topology: Topology | None = None,
        ranks: ArrayLike | None = None,
    ) -> None:
        sizes = _checked_shape(shape)
        layout = Layout(tuple(sizes.values()))
        order = np.arange(layout.size()) if ranks is None else _checked_ranks(ranks, layout.size())
        needed = int(order.max()) + 1
        if topology is None:
            topology = with_name(switch(needed), "ideal switch (100 GB/s, 1 us a link)")
        if not isinstance(topology, Topology):
            raise ShardingError(
                f"topology must be a Topology, as from hardware(), not {topology!r}."
            )
        if needed > topology.size:
            raise ShardingError(
                f"the mesh {sizes} needs {needed:,} devices, but {topology.name} has "
                f"{topology.size:,}. Use more nodes, or a mesh of at most {topology.size:,}."
            )
        self.__dict__.update(
            axis_names=tuple(sizes), layout=layout, topology=topology, _given_ranks=order
        )

    @classmethod
    def _of(cls, modes: Mapping[str, Layout], topology: Topology, ranks: Ints) -> "Mesh":
        mesh = cls.__new__(cls)
        layout = make_layout(modes.values())
        mesh.__dict__.update(
            axis_names=tuple(modes), layout=layout, topology=topology, _given_ranks=ranks
        )
        return mesh

    @cached_property
    def _modes(self) -> dict[str, Layout]:
        return dict(zip(self.axis_names, self.layout, strict=True))

    @cached_property
    def _axes(self) -> tuple[tuple[str, int], ...]:
        return tuple((name, mode.size()) for name, mode in self._modes.items())

    @property
    def shape(self) -> dict[str, int]:
        """The size of each axis, in order."""
        return dict(self._axes)

    @cached_property
    def size(self) -> int:
        """The number of devices."""
        return self.layout.size()

    @cached_property
    def ranks(self) -> Ints:
        """The topology's ranks, flat and in mesh order."""
        ranks: Ints = self._given_ranks[indices_of(self.layout)]
        ranks.setflags(write=False)
        return ranks

    @cached_property
    def devices(self) -> tuple[Device, ...]:
        """The devices, in mesh order."""
        return tuple(Device(self.topology.device_type(rank), rank) for rank in self.ranks.tolist())

    def coordinate(self, rank: int) -> tuple[int, ...]:
        """Find a device in the mesh.

        Args:
            rank: Its rank in the topology.

        Returns:
            Its position along each axis.

        Raises:
            ShardingError: If it is not in this mesh.

        Example:
            >>> Mesh({"dp": 2, "tp": 3}).coordinate(5)
            (1, 2)
        """
        found = np.flatnonzero(self.ranks == whole_number(rank, "a rank", ShardingError, 0))
        if not len(found):
            raise ShardingError(f"rank {rank} is not in this mesh, whose ranks are {self.ranks}.")
        return tuple(map(int, np.unravel_index(found[0], tuple(self.shape.values()))))

    def groups(self, axis: Axis) -> Ints:
        """List the ranks that talk to each other in a collective along an axis.

        Args:
            axis: A name, or several with the major one first.

        Returns:
            Ranks of the topology, with one row for each group, in group order.

        Raises:
            ShardingError: If a name is unknown or repeated.
        """
        along = axis_names_in(axis, self.axis_names)
        across = make_layout(mode for name, mode in self._modes.items() if name not in along)
        layout = make_layout(across, make_layout(self._modes[name] for name in along))
        groups: Ints = self._given_ranks[indices_of(layout)].reshape(across.size(), -1)
        return groups

    def select(self, /, **coordinates: int) -> "Mesh":
        """Take the sub-mesh at given coordinates.

        Args:
            **coordinates: By axis name, the position to keep, from 0.

        Returns:
            A mesh of the other axes, on the same topology.

        Raises:
            ShardingError: If an axis is unknown, or a position is outside it.
        """
        offset = 0
        for name in axis_names_in(list(coordinates), self.axis_names):
            mode = self._modes[name]
            what = f"the coordinate on {name!r}"
            offset += mode(whole_number(coordinates[name], what, ShardingError, 0, mode.size() - 1))
        modes = {name: mode for name, mode in self._modes.items() if name not in coordinates}
        return self._of(modes, self.topology, self._given_ranks[offset:])

    def flatten(self, axes: Axis, name: str) -> "Mesh":
        """Join axes into one.

        Args:
            axes: Their names, the major one first. They need not be adjacent.
            name: That of the new axis, which stands where the earliest of them was.

        Returns:
            A mesh of the same devices.

        Raises:
            ShardingError: If an axis is unknown or repeated, there is none, or `name` is taken.

        Example:
            >>> Mesh({"a": 2, "b": 3, "c": 4}).flatten(("a", "c"), "ac").shape
            {'ac': 8, 'b': 3}
        """
        names = axis_names_in(axes, self.axis_names)
        if not names:
            raise ShardingError("flatten needs at least one axis.")
        joined = coalesce(make_layout(self._modes[each] for each in names))
        _checked_shape({name: 1})  # refuses a name that is not text
        return self._replace(names, {name: joined})

    def unflatten(self, axis: str, sizes: Mapping[str, int]) -> "Mesh":
        """Split an axis into several.

        Args:
            axis: The name of the one to split.
            sizes: The size of each new axis by name, the major one first.

        Returns:
            A mesh of the same devices.

        Raises:
            ShardingError: If the axis is unknown, the sizes do not multiply to its size, or a
                name is taken.

        Example:
            >>> Mesh({"x": 6}).unflatten("x", {"dp": 2, "tp": 3}).groups("tp").tolist()
            [[0, 1, 2], [3, 4, 5]]
        """
        (name,) = axis_names_in((axis,), self.axis_names)
        parts = _checked_shape(sizes)
        mode = self._modes[name]
        split = Layout(tuple(parts.values()))
        if split.size() != mode.size():
            raise ShardingError(
                f"cannot unflatten {name!r} of size {mode.size()} into {parts}, "
                f"whose product is {split.size()}."
            )
        try:
            modes = composition(mode, split)
        except LayoutError:
            # No strides do this (2x3 apart, split as 3x2), so list the ranks in their new order.
            return Mesh(self.shape, self.topology, self.ranks).unflatten(name, parts)
        return self._replace((name,), dict(zip(parts, modes, strict=True)))

    def transpose(self, *axes: str) -> "Mesh":
        """Put the axes in another order.

        Args:
            *axes: Every name, in the new order. With none the order is reversed, as in NumPy.

        Returns:
            A mesh with the same devices and the same groups.

        Raises:
            ShardingError: If a name is unknown, repeated or left out.
        """
        names = axis_names_in(axes, self.axis_names) or self.axis_names[::-1]
        if len(names) != len(self.axis_names):
            raise ShardingError(f"transpose needs every axis of {self.axis_names}, not {names}.")
        modes = {name: self._modes[name] for name in names}
        return self._of(modes, self.topology, self._given_ranks)

    def _replace(self, old: tuple[str, ...], new: dict[str, Layout]) -> "Mesh":
        """A mesh with the new axes where the first of the old ones was."""
        for name in new:
            if name in self._modes and name not in old:
                raise ShardingError(f"the mesh already has an axis {name!r}. Pick another name.")
        modes: dict[str, Layout] = {}
        for name, mode in self._modes.items():
            modes |= new if name in old else {name: mode}
        _checked_shape(dict.fromkeys(modes, 1))  # refuses too many axes
        return self._of(modes, self.topology, self._given_ranks)

    @cached_property
    def _key(self) -> Hashable:
        """Identifies the mesh within its topology."""
        return self._axes, self.ranks.tobytes()

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Mesh):
            return False
        return (self._key, self.topology) == (other._key, other.topology)

    def __hash__(self) -> int:
        return hash(self._key)

    def __setattr__(self, name: str, value: object) -> None:
        raise AttributeError("a Mesh is immutable")

    def __reduce__(self) -> tuple[Any, ...]:
        return Mesh._of, (self._modes, self.topology, self._given_ranks)

    def __str__(self) -> str:
        return f"{self!r}\n{rank_table(self.shape, self.ranks)}"

    def _repr_png_(self) -> bytes:
        return picture("mesh", self)

    def __repr__(self) -> str:
        if np.array_equal(self.ranks, np.arange(self.size)):
            return f"Mesh({self.shape}, {self.topology!r})"
        ranks = np.array2string(self.ranks, separator=", ", threshold=16)
        return f"Mesh({self.shape}, {self.topology!r}, ranks={ranks})"


# What other packages may ask of a mesh. Methods would be promised to users too.


def axis_sizes_of(mesh: Mesh) -> tuple[tuple[str, int], ...]:
    """Its shape as (name, size) pairs, which can be hashed."""
    return mesh._axes


def mesh_key(mesh: Mesh) -> Hashable:
    """What tells it from the other meshes of its topology: a key for that topology's memo."""
    return mesh._key


def first_group(mesh: Mesh, axis: str) -> Ints:
    """The first row of `mesh.groups(axis)`, without listing the others.

    >>> first_group(Mesh({"dp": 2, "tp": 3}).select(tp=1), "dp").tolist()
    [1, 4]
    """
    return mesh._given_ranks.take(indices_of(mesh._modes[axis]))


def rank_strides(mesh: Mesh) -> dict[str, int]:
    """By axis, how far apart in rank its first two devices are; 0 if it has only one.

    >>> rank_strides(Mesh({"dp": 2, "pp": 1, "tp": 3}))
    {'dp': 3, 'pp': 0, 'tp': 1}
    """
    ranks = mesh._given_ranks
    return {
        name: abs(int(ranks[mode(1)] - ranks[0])) if mode.size() > 1 else 0
        for name, mode in mesh._modes.items()
    }
