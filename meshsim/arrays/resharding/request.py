"""What the planner is asked, and the stages that it passes through."""

import math
from collections.abc import Hashable, Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from meshsim.arrays.resharding.shared_tables import shared_table
from meshsim.arrays.spec_rules import Axes
from meshsim.arrays.tiling import Tiling, tiling
from meshsim.errors import ShardingError
from meshsim.sharding import Mesh, P, PartitionSpec
from meshsim.sharding.mesh import axis_sizes_of
from meshsim.sharding.named_sharding import axes_by_dimension
from meshsim.units import format_size

Cuts: TypeAlias = tuple[Axes, ...]  # for each dimension, the axes that cut it, major first
Grid: TypeAlias = tuple[int, ...]  # for each dimension, the number of blocks


class ReshardStage(NamedTuple):
    """A sharding on the way. It leaves out axes of size 1, which change nothing."""

    cuts: Cuts
    unreduced: frozenset[str]
    arrived: bool  # on the target's mesh, as every stage is if that is the source's


@dataclass(frozen=True, eq=False)
class ReshardRequest:
    """An array's place and its target, with what follows from them whatever the plan."""

    source_mesh: Mesh
    source: Tiling
    mesh: Mesh
    spec: PartitionSpec
    objective: str
    memory_limit: int | None

    @cached_property
    def sizes(self) -> tuple[dict[str, int], dict[str, int]]:
        """The axes that have more than one device: of the source's mesh, and of the target's."""
        before, after = (
            {name: size for name, size in axis_sizes_of(mesh) if size > 1}
            for mesh in (self.source_mesh, self.mesh)
        )
        return before, after

    @cached_property
    def start(self) -> ReshardStage:
        known = self.sizes[0].keys()
        cuts = tuple(tuple(a for a in axes if a in known) for axes in self.source.cuts)
        unreduced = self.source.spec.unreduced.intersection(known)
        return ReshardStage(cuts, unreduced, self.source_mesh == self.mesh)

    @cached_property
    def open_dimensions(self) -> list[int]:
        return [d for d, entry in enumerate(self.spec) if entry is P.UNCONSTRAINED]

    @cached_property
    def cuts(self) -> Cuts:
        """The target's, with none on an unconstrained dimension."""
        entries = [None if entry is P.UNCONSTRAINED else entry for entry in self.spec]
        cuts = axes_by_dimension(self.spec.update(partitions=entries), len(self.source.shape))
        return tuple(tuple(a for a in axes if a in self.sizes[1]) for axes in cuts)

    @cached_property
    def unreduced(self) -> frozenset[str]:
        return self.spec.unreduced.intersection(self.sizes[1])

    @cached_property
    def kept(self) -> dict[str, str]:
        """The source's axes whose partial sums stay as they are, with their names in the target.

        An axis is itself on another mesh if its groups are the same, or else its name and size.
        """
        before, after = self.sizes
        pairs = [(a, b) for a in before for b in after if before[a] == after[b]]
        pairs = [(a, b) for a, b in pairs if a in self.start.unreduced and b in self.unreduced]
        alike = [
            (a, b)
            for a, b in pairs
            if np.array_equal(_sorted_groups(self.source_mesh, a), _sorted_groups(self.mesh, b))
        ]
        kept: dict[str, str] = {}
        for a, b in alike + [(a, b) for a, b in pairs if a == b]:
            if a not in kept and b not in kept.values():
                kept[a] = b
        return kept

    @cached_property
    def carried(self) -> frozenset[str]:
        return frozenset(self.kept.values())

    @cached_property
    def filled(self) -> frozenset[str]:
        """The axes that become unreduced, by filling with zeros."""
        return self.unreduced - self.carried

    @cached_property
    def spare(self) -> Axes:
        """The axes that an unconstrained dimension may take."""
        taken = self.unreduced.union(self.spec.reduced, *self.cuts)
        return tuple(name for name in self.sizes[1] if name not in taken)

    def pending(self, stage: ReshardStage) -> frozenset[str]:
        """The axes that are still to be reduced."""
        return stage.unreduced.difference(self.unreduced if stage.arrived else self.kept)

    def mesh_of(self, stage: ReshardStage) -> Mesh:
        return self.mesh if stage.arrived else self.source_mesh

    def tiling_of(self, stage: ReshardStage) -> Tiling:
        spec = P(*stage.cuts, unreduced=stage.unreduced)
        return tiling(
            self.source.shape, self.source.dtype, spec, axis_sizes_of(self.mesh_of(stage))
        )

    def table(self, name: Hashable, most: int = 2**15) -> dict[Any, Any]:
        """A cache that requests share if their arrays' sizes and their meshes' shapes agree."""
        meshes = axis_sizes_of(self.source_mesh), axis_sizes_of(self.mesh)
        return shared_table((self.source.shape, self.source.dtype.itemsize, meshes), name, most)

    def count(self, axes: Iterable[str], arrived: bool = True) -> int:
        return math.prod(map(self.sizes[arrived].__getitem__, axes))

    def grid(self, cuts: Cuts, arrived: bool = True) -> Grid:
        if (grid := self._grids[arrived].get(cuts)) is None:
            size_of = self.sizes[arrived].__getitem__
            grid = tuple([math.prod(map(size_of, axes)) for axes in cuts])
            self._grids[arrived][cuts] = grid
        return grid

    @cached_property
    def _grids(self) -> tuple[dict[Cuts, Grid], ...]:
        return self.table("grids before"), self.table("grids after")

    def tile_of(self, cuts: Cuts, arrived: bool = True) -> int:
        """The bytes of the largest block. The search asks this of every move, so it is kept."""
        if (tile := self._tiles[arrived].get(cuts)) is None:
            tile = self._tiles[arrived][cuts] = self.tile_bytes(self.grid(cuts, arrived))
        return tile

    @cached_property
    def _tiles(self) -> tuple[dict[Cuts, int], ...]:
        return self.table("tiles before"), self.table("tiles after")

    def tile_bytes(self, grid: Grid) -> int:
        """The largest block is ceil(size / blocks) long, in whatever order axes cut it."""
        lengths = [-(-size // n) for size, n in zip(self.source.shape, grid, strict=True)]
        return math.prod(lengths) * self.source.dtype.itemsize

    @cached_property
    def limit(self) -> int:
        """The largest tile that a stage may have."""
        if self.memory_limit is None:
            return max(self.source.tile_bytes, self.tile_of(self.cuts))
        return self.memory_limit

    @cached_property
    def likely_cuts(self) -> Cuts:
        """The target's, if unconstrained dimensions keep what they can. They fit the limit."""
        cuts = list(self.cuts)
        for d in self.open_dimensions:
            cuts[d] = tuple(name for name in self.start.cuts[d] if name in self.spare)
        if self.tile_of(tuple(cuts)) > self.limit:
            cuts = list(self._finest_cuts())
        least = max(self.source.tile_bytes, self.tile_of(tuple(cuts)))
        if least > self.limit:
            least = max(self.source.tile_bytes, self.tile_of(self._finest_cuts()))
            which = "source" if least == self.source.tile_bytes else "target"
            raise ShardingError(
                f"no plan from {self.source.spec} to {self.spec} keeps within a memory_limit of "
                f"{self.limit:,} bytes. The least possible is {least:,} bytes "
                f"({format_size(least)}), which is the {which}'s own tile."
            )
        return tuple(cuts)

    def _finest_cuts(self) -> Cuts:
        """The target's, with the spare axes placed so that its tile is smallest."""
        if not self.open_dimensions:
            return self.cuts
        options = [self.cuts]
        for name in self.spare:
            placed = [appended(cuts, d, (name,)) for cuts in options for d in self.open_dimensions]
            options = list({self.grid(cuts): cuts for cuts in placed}.values())
        return min(options, key=self.tile_of)

    def resolved(self, cuts: Cuts) -> PartitionSpec:
        """The target spec, with `cuts` in place of UNCONSTRAINED."""
        return self.spec.update(
            partitions=[cuts[d] if e is P.UNCONSTRAINED else e for d, e in enumerate(self.spec)]
        )


def appended(cuts: Cuts, dimension: int, axes: Axes) -> Cuts:
    """`cuts`, with `axes` as the minor axes of a dimension."""
    longer = list(cuts)
    longer[dimension] += axes
    return tuple(longer)


def _sorted_groups(mesh: Mesh, axis: str) -> np.ndarray:
    groups = mesh.groups(axis)
    return groups[groups[:, 0].argsort()]
