"""Direct sends: each device gets what it lacks of its new tile, from the nearest that has it."""

from functools import cached_property
from typing import NamedTuple

import numpy as np

from meshsim.arrays.resharding.replicas import nearest_holders
from meshsim.arrays.spec_rules import Axes
from meshsim.arrays.tiling import Tiling
from meshsim.sharding import Mesh
from meshsim.topology.network import Ints


class Side(NamedTuple):
    """Where an array is, before or after."""

    mesh: Mesh
    tiling: Tiling
    partial_axes: Axes  # in the same order on both sides

    def intervals(self, dimension: int) -> tuple[Ints, Ints]:
        """By mesh position, where the tile starts and stops along a dimension."""
        tiling = self.tiling
        block = tiling.position_along(tiling.cuts[dimension])
        stops = tiling.ends[dimension][block]
        return stops - tiling.lengths[dimension][block], stops


class Sends(NamedTuple):
    """The topology's device `src[i]` sends `nbytes[i]` to `dst[i]`."""

    src: Ints
    dst: Ints
    nbytes: Ints


class TileOverlap:
    """How the target's tiles lie over the source's. Arrays are by position in the target's mesh."""

    def __init__(self, source: Side, target: Side) -> None:
        self.source = source
        self.target = target
        self._wanted = [target.intervals(d) for d in range(len(target.tiling.shape))]
        self._piece = target.tiling.position_along(target.partial_axes)

    @cached_property
    def _own(self) -> Ints:
        """The same device's position in the source's mesh, or -1 if it holds none of this piece."""
        source = self.source
        by_rank = np.full(source.mesh.topology.size, -1)
        by_rank[source.mesh.ranks] = np.arange(source.mesh.size)
        own = by_rank[self.target.mesh.ranks]
        same_piece = source.tiling.position_along(source.partial_axes)[own] == self._piece
        return np.where(same_piece, own, -1)

    @cached_property
    def lacking(self) -> Ints:
        """The bytes of its new tile that each device does not hold."""
        held = (self._own >= 0) * self.source.tiling.dtype.itemsize
        for d, (start, stop) in enumerate(self._wanted):
            begin, end = (each[self._own] for each in self.source.intervals(d))
            held = held * np.maximum(np.minimum(stop, end) - np.maximum(start, begin), 0)
        return np.asarray(self.target.tiling.bytes_by_position - held)

    @cached_property
    def bytes_moved(self) -> int:
        """No plan can move less."""
        may_overflow = self.target.tiling.held_bytes >= 2**63
        return sum(self.lacking.tolist()) if may_overflow else int(self.lacking.sum())

    @cached_property
    def _runs(self) -> list[tuple[Ints, Ints, Ints]]:
        """By dimension: the non-empty blocks, the first of them that a tile meets, and how many."""
        runs = []
        tiling = self.source.tiling
        for (start, stop), lengths, ends in zip(
            self._wanted, tiling.lengths, tiling.ends, strict=True
        ):
            blocks = np.flatnonzero(lengths)
            first = np.searchsorted(ends[blocks], start, "right")
            beyond = np.searchsorted((ends - lengths)[blocks], stop)
            runs.append((blocks, first, (beyond - first) * (stop > start)))
        return runs

    @cached_property
    def pairs(self) -> int:
        """How many pairs of tiles overlap. There are at most that many transfers."""
        met = np.ones(self.target.mesh.size, np.int64)
        for _, _, count in self._runs:
            met = met * count
        return int(met.sum())

    def transfers(self) -> Sends:
        source = self.source
        tiling = source.tiling
        position = np.flatnonzero(self.lacking)
        block = self._piece[position]
        nbytes = np.full(len(position), tiling.dtype.itemsize)
        for d, (blocks, first, count) in enumerate(self._runs):
            # Each row so far becomes one row for each block that it meets along this dimension.
            repeats = count[position]
            row = np.repeat(np.arange(len(position)), repeats)
            nth = np.arange(len(row)) - (np.cumsum(repeats) - repeats)[row]
            position, block, nbytes = position[row], block[row], nbytes[row]
            met = blocks[first[position] + nth]
            start, stop = (each[position] for each in self._wanted[d])
            end = tiling.ends[d][met]
            length = tiling.lengths[d][met]
            nbytes = nbytes * (np.minimum(stop, end) - np.maximum(start, end - length))
            block = block * len(tiling.lengths[d]) + met
        held = tiling.position_along(source.partial_axes + sum(tiling.cuts, ()))
        own = self._own[position]
        lacks = (own < 0) | (held[own] != block)
        block = block[lacks]
        dst = self.target.mesh.ranks[position[lacks]]
        holders = source.mesh.ranks[np.argsort(held, kind="stable")].reshape(held.max() + 1, -1)
        src = nearest_holders(source.mesh.topology, holders, block, dst, self._lanes())
        return Sends(src, dst, nbytes[lacks])

    def _lanes(self) -> Ints:
        """By rank, the position along the axes that replicate on both sides."""
        source = self.source
        target = self.target
        used = source.tiling.block_axes + target.tiling.block_axes
        lanes = np.zeros(source.mesh.topology.size, np.int64)
        if source.mesh == target.mesh:
            idle = [name for name in source.mesh.axis_names if name not in used]
            lanes[source.mesh.ranks] = source.tiling.position_along(idle)
        return lanes
