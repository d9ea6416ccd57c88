"""The graph that the planner searches: from each stage, the moves that lead on."""

import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property, lru_cache
from typing import Literal, NamedTuple, TypeAlias

from meshsim.arrays.resharding.request import Cuts, ReshardRequest, ReshardStage, appended
from meshsim.arrays.spec_rules import Axes

Kind = Literal[
    "slice", "zero_fill", "all_gather", "all_to_all", "all_reduce", "reduce_scatter", "exchange"
]

LOCAL = ("slice", "zero_fill")
REDUCTIONS = ("all_reduce", "reduce_scatter")

# With more ways than this to choose the axes of one collective, only the obvious ones are tried.
_MOST_CHOICES = 32


class Move(NamedTuple):
    kind: Kind
    axes: Axes
    before: ReshardStage
    after: ReshardStage


# A move in brief: its kind, its axes, and the cuts that it leaves.
_Way: TypeAlias = tuple[Kind, Axes, Cuts]


class MoveGraph:
    def __init__(self, request: ReshardRequest) -> None:
        self.request = request
        self._order = {name: i for axes in request.cuts for i, name in enumerate(axes)}
        self._gathered: dict[Cuts, list[_Way]] = {}
        self._made: dict[ReshardStage, dict[_Way, tuple[int, Move]]] = request.table("moves", 2**11)
        self._aims: dict[Axes, tuple[Axes, dict[int, Axes]]] = {}

    def is_goal(self, stage: ReshardStage) -> bool:
        request = self.request
        if not stage.arrived or stage.unreduced != request.unreduced:
            return False
        if not request.open_dimensions:
            return stage.cuts == request.cuts
        return all(
            set(have) <= set(request.spare) if d in request.open_dimensions else have == want
            for d, (have, want) in enumerate(zip(stage.cuts, request.cuts, strict=True))
        )

    def is_on_a_sure_way(self, stage: ReshardStage) -> bool:
        """Whether it is on the way that always works, or one move from the target."""
        if self.request.pending(stage):
            return False
        return stage.cuts == self.request.start.cuts or (
            stage.arrived and all(map(are_nested, stage.cuts, self.request.likely_cuts))
        )

    def moves(self, stage: ReshardStage, last: Kind | None) -> tuple[list[Move], int]:
        """The moves whose tiles keep within the limit, and how many were looked at.

        `last` is the kind of move that led here.
        """
        request = self.request
        if stage.unreduced & request.filled and stage.arrived:
            return [], 0  # filling with zeros comes last
        limit = request.limit
        ways = [*self._slices(stage), *self._reductions(stage), *self._gathers(stage)]
        moves = []
        made = self._made.setdefault(stage, {})
        for way in ways:
            tile, move = made.get(way) or made.setdefault(way, self._tile_and_move(stage, way))
            if tile <= limit:
                moves.append(move)
        if request.pending(stage):
            return moves, len(ways)
        others = [*self._zero_fills(stage), *self._exchanges(stage, last, ways)]
        moves += [move for move in others if request.tile_of(move.after.cuts) <= limit]
        return moves, len(ways) + len(others)

    def _tile_and_move(self, stage: ReshardStage, way: _Way) -> tuple[int, Move]:
        kind, axes, cuts = way
        unreduced = stage.unreduced.difference(axes) if kind in REDUCTIONS else stage.unreduced
        after = ReshardStage(cuts, unreduced, stage.arrived)
        return self.request.tile_of(cuts, stage.arrived), Move(kind, axes, stage, after)

    def _exchanges(
        self, stage: ReshardStage, last: Kind | None, ways: list[_Way]
    ) -> Iterator[Move]:
        """Direct sends can go anywhere, but cost far more to price than the other `ways`.

        So they go only to landings that those miss, and only from the start or after a reduction,
        unless they just permute whole tiles.
        """
        if last == "exchange":
            return
        request = self.request
        landings = self.landings
        if last is not None and last not in REDUCTIONS:
            grid = request.grid(stage.cuts, stage.arrived)
            landings = [each for each in landings if request.grid(each.cuts) == grid]
        if landings and stage.arrived and stage.unreduced == request.carried:
            covered = {stage.cuts, *(cuts for _, _, cuts in ways)}
            landings = [each for each in landings if each.cuts not in covered]
        for landing in landings:
            yield Move("exchange", (), stage, landing)

    @cached_property
    def landings(self) -> list[ReshardStage]:
        """The targets, and the likeliest one cut further by axes that an all-gather takes away."""
        request = self.request
        taken = request.carried.union(*request.likely_cuts)
        options = [request.likely_cuts]
        for axes in _subsets([name for name in request.sizes[1] if name not in taken]):
            cuts = request.likely_cuts
            for name in axes if cuts else ():
                cuts = self._with_finest_cut(cuts, name)
            options.append(cuts)
        options += itertools.islice(self._resolutions(), _MOST_CHOICES)
        return [ReshardStage(cuts, request.carried, True) for cuts in dict.fromkeys(options)]

    def _resolutions(self) -> Iterator[Cuts]:
        """What the target may be if it is unconstrained. Those that use the most axes are first."""
        request = self.request
        dimensions = request.open_dimensions
        if not dimensions:
            return
        for count in range(len(request.spare), -1, -1):
            for axes in itertools.permutations(request.spare, count):
                # The dimensions are in order, so that no way comes twice.
                for homes in itertools.combinations_with_replacement(dimensions, count):
                    cuts = request.cuts
                    for d, name in zip(homes, axes, strict=True):
                        cuts = appended(cuts, d, (name,))
                    yield cuts

    def _with_finest_cut(self, cuts: Cuts, name: str) -> Cuts:
        request = self.request

        def merit(d: int) -> tuple[int, bool]:
            tile = request.tile_of(appended(cuts, d, (name,)))
            return tile, name not in request.start.cuts[d]

        return appended(cuts, min(range(len(cuts)), key=merit), (name,))

    def _slices(self, stage: ReshardStage) -> Iterator[_Way]:
        used = stage.unreduced.union(*stage.cuts)
        for name in self.request.sizes[stage.arrived]:
            if name not in used:
                for cuts in _appended_to_each(stage.cuts, (name,), tuple(range(len(stage.cuts)))):
                    yield "slice", (name,), cuts

    def _reductions(self, stage: ReshardStage) -> Iterator[_Way]:
        pending = self.request.pending(stage)
        for axes in _subsets([a for a in self.request.sizes[stage.arrived] if a in pending]):
            yield "all_reduce", axes, stage.cuts
            for cuts in self._placements(stage.cuts, axes, tuple(range(len(stage.cuts)))):
                yield "reduce_scatter", axes, cuts

    def _gathers(self, stage: ReshardStage) -> list[_Way]:
        """Minor axes leave their dimensions: for good, or for other dimensions."""
        if not stage.arrived:
            return []
        # The same cuts come with each choice of partial sums.
        if stage.cuts not in self._gathered:
            ways = self._gathered[stage.cuts] = []
            target = self.request.likely_cuts if _has_many(stage.cuts) else ()
            for cuts, axes, untouched in _removals(stage.cuts, target):
                ways.append(("all_gather", axes, cuts))
                if untouched:
                    for placed in self._placements(cuts, axes, untouched):
                        ways.append(("all_to_all", axes, placed))
        return self._gathered[stage.cuts]

    def _placements(self, cuts: Cuts, axes: Axes, dimensions: tuple[int, ...]) -> Sequence[Cuts]:
        """Ways to add minor axes: all to one dimension, or each where the target has it."""
        if axes not in self._aims:
            ordered = tuple(sorted(axes, key=lambda name: self._order.get(name, math.inf)))
            wanted = (tuple(name for name in each if name in axes) for each in self.request.cuts)
            self._aims[axes] = ordered, {d: each for d, each in enumerate(wanted) if each}
        ordered, homes = self._aims[axes]
        ways = _appended_to_each(cuts, ordered, dimensions)
        if len(homes) > 1 and sum(len(homes.get(d, ())) for d in dimensions) == len(axes):
            return [*ways, tuple(each + homes.get(d, ()) for d, each in enumerate(cuts))]
        return ways

    def _zero_fills(self, stage: ReshardStage) -> Iterator[Move]:
        """A replicated or minor axis becomes unreduced: a device keeps its part, among zeros."""
        request = self.request
        if request.filled and stage.arrived:
            cuts = tuple(tuple(a for a in axes if a not in request.filled) for axes in stage.cuts)
            after = ReshardStage(cuts, request.unreduced, True)
            if all(map(are_nested, stage.cuts, cuts)) and self.is_goal(after):
                axes = tuple(name for name in request.sizes[1] if name in request.filled)
                yield Move("zero_fill", axes, stage, after)


@lru_cache(maxsize=2**13)
def _appended_to_each(cuts: Cuts, axes: Axes, dimensions: tuple[int, ...]) -> tuple[Cuts, ...]:
    """Cached, since every search on a mesh meets much the same cuts."""
    return tuple(appended(cuts, d, axes) for d in dimensions)


def _has_many(cuts: Cuts) -> bool:
    return math.prod(len(axes) + 1 for axes in cuts) > _MOST_CHOICES


@lru_cache(maxsize=2**12)
def _removals(before: Cuts, target: Cuts) -> list[tuple[Cuts, Axes, tuple[int, ...]]]:
    """Ways to take minor axes away: what stays, what goes, and the dimensions that lose none."""
    choices = [range(len(axes) + 1) for axes in before]
    full = tuple(map(len, before))
    kept: Iterable[tuple[int, ...]] = itertools.product(*choices)
    if _has_many(before):
        kept = [(*full[:d], n, *full[d + 1 :]) for d, each in enumerate(choices) for n in each]
        kept.append(tuple(map(shared_depth, before, target)))
    return [
        (
            tuple(axes[:n] for axes, n in zip(before, depths, strict=True)),
            tuple(name for axes, n in zip(before, depths, strict=True) for name in axes[n:]),
            tuple(d for d, n in enumerate(depths) if n == full[d]),
        )
        for depths in kept
        if depths != full
    ]


def are_nested(first: Axes, second: Axes) -> bool:
    """Whether one of two ways to cut a dimension only cuts the other's blocks further."""
    return first[: len(second)] == second[: len(first)]


def shared_depth(first: Axes, second: Axes) -> int:
    """How many major axes two ways to cut a dimension have in common."""
    pairs = zip(first, second, strict=False)
    return next((i for i, (a, b) in enumerate(pairs) if a != b), min(len(first), len(second)))


def _subsets(axes: list[str]) -> list[Axes]:
    if 2 ** len(axes) > _MOST_CHOICES:
        return [*((name,) for name in axes), tuple(axes)]
    return [each for n in range(len(axes)) for each in itertools.combinations(axes, n + 1)]
