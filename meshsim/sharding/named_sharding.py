"""A spec on a mesh: which device holds which block of an array."""

import itertools
import math
import numbers
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np

from meshsim.errors import ShardingError, whole_number
from meshsim.layout import Layout, composition, make_layout, zipped_divide
from meshsim.layout.core import indices_of
from meshsim.sharding.cuts import block_lengths
from meshsim.sharding.mesh import Mesh, axis_names_in
from meshsim.sharding.spec import P, PartitionSpec, axes_of

Shape: TypeAlias = int | Sequence[int]

MAX_DIMENSIONS = 32


def checked_shape(shape: Shape) -> tuple[int, ...]:
    sizes = (shape,) if isinstance(shape, numbers.Integral) else shape
    if not isinstance(sizes, Sequence) or len(sizes) > MAX_DIMENSIONS:
        raise ShardingError(f"a shape is a tuple of up to {MAX_DIMENSIONS} sizes, not {shape!r}.")
    return tuple(whole_number(n, "a dimension", ShardingError, 0, 2**62) for n in sizes)


def axes_by_dimension(spec: PartitionSpec, ndim: int) -> tuple[tuple[str, ...], ...]:
    """The axes that cut each dimension of an array that is placed by `spec`."""
    if len(spec) > ndim:
        raise ShardingError(
            f"{spec} has {len(spec)} entries, but the array has {ndim} dimensions. "
            f"Give at most {ndim}."
        )
    if P.UNCONSTRAINED in spec:
        raise ShardingError(
            f"{spec} does not say where the data is. Replace UNCONSTRAINED by None or an axis."
        )
    return tuple(map(axes_of, spec)) + ((),) * (ndim - len(spec))


def block_numbers(mesh_shape: Mapping[str, int], axes: Sequence[str]) -> Layout:
    """From mesh position to the row-major position along `axes`. Other axes replicate: stride 0.

    >>> print(block_numbers({"x": 2, "y": 3, "z": 4}, ["z", "x"]))
    (2, 3, 4):(1, 0, 2)
    """
    modes = dict(zip(axes, Layout(tuple(mesh_shape[name] for name in axes)), strict=True))
    return make_layout(modes.get(name, Layout(size, 0)) for name, size in mesh_shape.items())


@dataclass(frozen=True, init=False)
class NamedSharding:
    """A spec on a mesh: which device holds which block of an array.

    Args:
        mesh: The devices, and the axes that the spec names.
        spec: Which axes cut each dimension. A tuple is read as the entries of one.

    Raises:
        ShardingError: If the spec names an axis twice, or one that the mesh lacks.

    Example:
        >>> NamedSharding(Mesh({"x": 2}), P(None, "x")).indices((2, 5))
        ((slice(0, 2, None), slice(0, 3, None)), (slice(0, 2, None), slice(3, 5, None)))
    """

    mesh: Mesh
    spec: PartitionSpec

    def __init__(self, mesh: Mesh, spec: PartitionSpec | tuple[Any, ...]) -> None:
        if not isinstance(mesh, Mesh):
            raise ShardingError(f"expected a Mesh, such as Mesh({{'x': 2}}), not {mesh!r}.")
        spec = P(*spec) if isinstance(spec, tuple) else spec
        if not isinstance(spec, PartitionSpec):
            raise ShardingError(f"expected a PartitionSpec, such as P('x', None), not {spec!r}.")
        cutting = [name for entry in spec for name in axes_of(entry)]
        axis_names_in([*cutting, *spec.unreduced, *spec.reduced], mesh.axis_names)
        object.__setattr__(self, "mesh", mesh)
        object.__setattr__(self, "spec", spec)

    def indices(self, shape: Shape) -> tuple[tuple[slice, ...], ...]:
        """Work out which block each device holds.

        An axis of n devices cuts a length into blocks of `ceil(length / n)`, so the last ones
        may be short or empty.

        Args:
            shape: That of the global array.

        Returns:
            For each device in mesh order, a slice for each dimension.

        Raises:
            ShardingError: If the spec has more entries than the shape, or an unconstrained one.
        """
        shape = checked_shape(shape)
        sizes = self.mesh.shape
        by_dimension = axes_by_dimension(self.spec, len(shape))
        slices = []
        for size, axes in zip(shape, by_dimension, strict=True):
            ends = np.cumsum(block_lengths(size, tuple(sizes[name] for name in axes))).tolist()
            slices.append([slice(*bounds) for bounds in itertools.pairwise([0, *ends])])
        blocks = list(itertools.product(*slices))
        numbering = block_numbers(sizes, [name for axes in by_dimension for name in axes])
        return tuple(blocks[number] for number in indices_of(numbering).tolist())

    def layout(self, shape: Shape) -> Layout:
        """Describe the placement of every element as one layout.

        Args:
            shape: That of the global array.

        Returns:
            The layout from (mesh position, position in the shard) to the row-major position in
            the global array. An axis that replicates has stride 0.

        Raises:
            ShardingError: If the shards are uneven, or where `indices` does.

        Example:
            >>> print(NamedSharding(Mesh({"x": 2, "y": 3}), P(None, "x")).layout((4, 10)))
            ((2, 3), (4, 5)):((5, 0), (10, 1))
        """
        shape = checked_shape(shape)
        sizes = self.mesh.shape
        by_dimension = axes_by_dimension(self.spec, len(shape))
        tile = []
        for dimension, (size, axes) in enumerate(zip(shape, by_dimension, strict=True)):
            count = math.prod(sizes[name] for name in axes)
            if size % count:
                raise ShardingError(
                    f"a layout needs even shards, but dimension {dimension} of {shape} is cut by "
                    f"{axes}, and {size} % {count} = {size % count}. Use indices(shape)."
                )
            tile.append(size // count)
        if 0 in shape:
            return make_layout(block_numbers(sizes, ()), Layout(tuple(tile)))
        within, blocks = zipped_divide(Layout(shape), tuple(tile))
        numbering = block_numbers(sizes, [name for axes in by_dimension for name in axes])
        return make_layout(composition(blocks, numbering), within)

    def is_equivalent(self, other: "NamedSharding", ndim: int) -> bool:
        """Compare placements, whatever the axes are called.

        Args:
            other: A sharding on this mesh or on another.
            ndim: The number of dimensions of the arrays to place.

        Returns:
            Whether both put the same data on the same devices, for any shape of that `ndim`.

        Raises:
            ShardingError: If a spec has more entries than `ndim`, or an unconstrained one.

        Example:
            >>> mesh = Mesh({"x": 2, "y": 1})
            >>> NamedSharding(mesh, P("x")).is_equivalent(NamedSharding(mesh, P("x", "y")), 2)
            True
        """
        same_devices = self.mesh.topology == other.mesh.topology
        return same_devices and self._placement(ndim) == other._placement(ndim)

    def _placement(self, ndim: int) -> list[Any]:
        """By rank, the place along each dimension's cuts, and among the partial sums."""
        sizes = self.mesh.shape
        by_rank = np.argsort(self.mesh.ranks)

        def place(axes: Sequence[str]) -> bytes:
            return indices_of(block_numbers(sizes, axes))[by_rank].tobytes()

        cuts = [
            [place([name]) for name in axes if sizes[name] > 1]
            for axes in axes_by_dimension(self.spec, ndim)
        ]
        sums = {place([name]) for name in self.spec.unreduced if sizes[name] > 1}
        return [self.mesh.ranks[by_rank].tobytes(), cuts, sums]
