"""What each move costs on the topology."""

from typing import NamedTuple, TypeAlias

import numpy as np

from meshsim.arrays.resharding.moves import LOCAL, Move, shared_depth
from meshsim.arrays.resharding.overlap import Side, TileOverlap
from meshsim.arrays.resharding.request import ReshardRequest, ReshardStage
from meshsim.arrays.spec_rules import Axes
from meshsim.cost.estimates import Estimate, cheapest
from meshsim.cost.exchanges import direct_sends, estimate_outline
from meshsim.cost.placement import Placement, place, placement_of
from meshsim.schedules.goal import Goal
from meshsim.sharding import Mesh
from meshsim.sharding.mesh import mesh_key, rank_strides
from meshsim.support.caches import remember
from meshsim.topology.parts import memo_of

# An exchange with more transfers than this is not routed one by one.
MAX_ROUTED_TRANSFERS = 2**16
_LEAST_WORK_OF_AN_EXCHANGE = 2**9

# A collective's name, its axes, whether it is on the target's mesh, and its bytes.
_Key: TypeAlias = tuple[str, frozenset[str], bool, int]


class Quote(NamedTuple):
    axes: Axes
    estimate: Estimate | None  # None if nothing moves


class Prices:
    def __init__(self, request: ReshardRequest) -> None:
        self.request = request
        self._overlaps: dict[tuple[ReshardStage, ReshardStage], TileOverlap] = {}
        self._routed: set[tuple[str, frozenset[str]]] = set()
        self._quotes: dict[object, Quote] = {}
        self._keys: dict[Move, _Key] = request.table("price keys")

    def overlap(self, before: ReshardStage, after: ReshardStage) -> TileOverlap:
        """Of two stages with the same partial sums."""
        if (before, after) not in self._overlaps:
            self._overlaps[before, after] = TileOverlap(self._side(before), self._side(after))
        return self._overlaps[before, after]

    def _side(self, stage: ReshardStage) -> Side:
        request = self.request
        kept = tuple(request.kept.values() if stage.arrived else request.kept)
        partial_axes = kept + tuple(sorted(stage.unreduced.difference(kept)))
        return Side(request.mesh_of(stage), request.tiling_of(stage), partial_axes)

    def bytes_moved(self, move: Move) -> int:
        """Counted as the collectives of the same names count it."""
        if move.kind in LOCAL:
            return 0
        if move.kind in ("all_to_all", "exchange"):
            return self.overlap(move.before, move.after).bytes_moved
        before = self._held_bytes(move.before)
        after = self._held_bytes(move.after)
        if move.kind == "all_gather":
            return after - before
        n = self.request.count(move.axes, move.before.arrived)
        return (2 if move.kind == "all_reduce" else 1) * (n - 1) * before // n

    def _held_bytes(self, stage: ReshardStage) -> int:
        request = self.request
        blocks = request.count(sum(stage.cuts, ()), stage.arrived)
        return request.source.piece_bytes * request.mesh_of(stage).size // blocks

    def work(self, move: Move) -> int:
        """Roughly how many transfers must be routed to price a move, in a new process."""
        if move.kind in LOCAL or (move.kind, frozenset(move.axes)) in self._routed:
            return 0
        devices = self.request.mesh_of(move.before).size
        if move.kind != "exchange":
            return devices
        pairs = self.overlap(move.before, move.after).pairs
        return _LEAST_WORK_OF_AN_EXCHANGE + (pairs if pairs <= MAX_ROUTED_TRANSFERS else devices)

    def quote(self, move: Move) -> Quote:
        if move.kind in LOCAL or not self.request.source.piece_bytes:
            return Quote(move.axes, None)
        if move.kind == "exchange":
            if move not in self._quotes:
                self._quotes[move] = self._exchange(move)
            return self._quotes[move]
        request = self.request
        key = self._key(move)
        if key not in self._quotes:
            mesh = request.mesh_of(move.before)
            axes = in_rank_order(mesh, move.axes)
            self._routed.add(key[:2])
            self._quotes[key] = Quote(axes, _collective(move.kind, key[-1], place(mesh, axes)))
        return self._quotes[key]

    def known_seconds(self, move: Move) -> float | None:
        """Its price, if that takes no work: it is local, or a collective like one priced before."""
        if move.kind in LOCAL:
            return 0.0
        quote = None if move.kind == "exchange" else self._quotes.get(self._key(move))
        return quote.estimate.time if quote and quote.estimate else None

    def _key(self, move: Move) -> _Key:
        """What a collective's price depends on."""
        if (key := self._keys.get(move)) is None:
            kind, axes, (before, _, arrived), after = move
            request = self.request
            # A library pads uneven parts to the largest, and each is the finer of the two blocks.
            parts = 1 if kind == "all_reduce" else request.count(axes, arrived)
            finer = tuple(
                map(max, request.grid(before, arrived), request.grid(after.cuts, arrived))
            )
            nbytes = parts * request.tile_bytes(finer)
            key = self._keys[move] = kind, frozenset(axes), arrived, nbytes
        return key

    def _exchange(self, move: Move) -> Quote:
        overlap = self.overlap(move.before, move.after)
        axes = self._axes_involved(move)
        if not overlap.bytes_moved:
            return Quote(axes, None)
        source = overlap.source
        target = overlap.target
        ranks = np.flatnonzero(np.bincount(np.concatenate([source.mesh.ranks, target.mesh.ranks])))
        everyone = placement_of(target.mesh.topology, ranks[None])
        if overlap.pairs > max(MAX_ROUTED_TRANSFERS, len(ranks)):
            # Each device has many peers, so take an all-to-all that is as hard on the busiest.
            group = place(target.mesh, axes) if move.before.arrived else everyone
            busiest = max(int(overlap.lacking.max()), overlap.bytes_moved // source.mesh.size)
            nbytes = busiest * group.ranks // (group.ranks - 1)
            return Quote(axes, _collective("all_to_all", nbytes, group))
        src, dst, sizes = overlap.transfers()
        one_to_one = all(np.bincount(ends).max() == 1 for ends in (src, dst))
        nbytes = max(source.tiling.tile_bytes, target.tiling.tile_bytes)
        collective = "permute" if one_to_one and sizes.max() == nbytes else "all_to_all"
        src, dst = np.searchsorted(ranks, src), np.searchsorted(ranks, dst)
        sends = direct_sends(collective, nbytes, len(ranks), src, dst, sizes)
        return Quote(axes, estimate_outline(sends, nbytes, everyone))

    def _axes_involved(self, move: Move) -> Axes:
        """Those whose place changes. Between meshes, that is all of the target's."""
        mesh = self.request.mesh
        if not move.before.arrived:
            return mesh.axis_names
        involved: set[str] = set()
        for before, after in zip(move.before.cuts, move.after.cuts, strict=True):
            depth = shared_depth(before, after)
            involved.update(before[depth:], after[depth:])
        return tuple(name for name in mesh.axis_names if name in involved)


def _collective(name: str, nbytes: int, placement: Placement) -> Estimate:
    return cheapest(Goal(name, placement.ranks, 0, None), nbytes, placement, "auto")


def in_rank_order(mesh: Mesh, axes: Axes) -> Axes:
    """The order that makes a group's neighbours nearest in rank, as a library lays a ring."""
    key = mesh_key(mesh), rank_strides
    stride = remember(memo_of(mesh.topology), key, lambda: rank_strides(mesh))
    return tuple(sorted(axes, key=lambda name: (-stride[name], name)))
