"""A resharding plan: its steps, its price, and how it reads."""

from dataclasses import dataclass
from functools import cached_property

from meshsim.arrays.array import ShardedArray
from meshsim.arrays.movers import Mover
from meshsim.arrays.resharding import running
from meshsim.arrays.resharding.moves import Move
from meshsim.arrays.resharding.request import ReshardRequest
from meshsim.arrays.spec_rules import Axes
from meshsim.arrays.tiling import Tiling
from meshsim.arrays.tracking import record_collective
from meshsim.cost.estimates import (
    Estimate,
    basis_lines,
    goal_of,
    priced_placement,
    written_schedule,
)
from meshsim.cost.exchanges import Exchange
from meshsim.errors import ShardingError
from meshsim.sharding import Mesh, NamedSharding, PartitionSpec
from meshsim.sharding.spec import abbreviated
from meshsim.support.display import picture
from meshsim.support.tables import text_table
from meshsim.units import format_size, format_time
from meshsim.workloads.recording import ACTIVE


@dataclass(frozen=True, eq=False, repr=False)
class ReshardStep:
    """One step of a plan, and the sharding that it leaves.

    Attributes:
        kind: A collective's name; "exchange", for direct sends; or "slice" or "zero_fill", which
            are local.
        axes: The mesh axes that it acts along.
        mesh: Where it leaves the array. If the plan splits an axis "x", this has its factors "x.0"
            and "x.1".
        bytes_moved: The payload that all devices together receive from other devices.
        estimate: Its price, or None if nothing moves.
    """

    kind: str
    axes: Axes
    mesh: Mesh
    bytes_moved: int
    estimate: Estimate | None  # None if nothing moves
    _tiling: Tiling

    @property
    def spec(self) -> PartitionSpec:
        """The array's spec after the step."""
        return self._tiling.spec

    @property
    def sharding(self) -> NamedSharding:
        """The array's mesh and spec after the step."""
        return NamedSharding(self.mesh, self.spec)

    @property
    def tile_bytes(self) -> int:
        """The largest tile that a device then holds."""
        return self._tiling.tile_bytes

    @property
    def time(self) -> float:
        """Predicted seconds."""
        return self.estimate.time if self.estimate else 0.0

    def __repr__(self) -> str:
        return (
            f"<{self.kind} over {','.join(self.axes)} to {self.spec}: "
            f"moves {format_size(self.bytes_moved)}, predicted {format_time(self.time)}>"
        )


@dataclass(frozen=True, eq=False, repr=False)
class ReshardPlan:
    """The steps from one sharding to another. `plan_reshard` makes one, and `run` follows it.

    Attributes:
        source: The sharding that it starts from.
        target: The one that it ends in, with the planner's choice for each `P.UNCONSTRAINED`.
        steps: In order, each with its `kind`, `axes`, `spec`, `sharding`, `tile_bytes`,
            `bytes_moved`, `time` and `estimate`. There are none if the array is already in place.
    """

    source: NamedSharding
    target: NamedSharding
    steps: tuple[ReshardStep, ...]
    _source: Tiling
    _target: Tiling
    _request: ReshardRequest  # the one that the steps answer, whose axes may be split
    _moves: tuple[Move, ...]

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of the array that it was made for."""
        return self._source.shape

    @property
    def time(self) -> float:
        """Predicted seconds."""
        return sum((step.time for step in self.steps), 0.0)

    @property
    def bytes_moved(self) -> int:
        """The payload that all devices together receive from other devices."""
        return sum(step.bytes_moved for step in self.steps)

    @property
    def peak_bytes(self) -> int:
        """The largest tile that a device holds at any stage, the first and last included."""
        return max([self._source.tile_bytes, *(step.tile_bytes for step in self.steps)])

    @cached_property
    def _move(self) -> Mover:
        return running.mover(self._request, self._moves)

    def __getstate__(self) -> dict[str, object]:
        return {name: value for name, value in vars(self).items() if name != "_move"}

    def run(self, x: ShardedArray) -> ShardedArray:
        """Follow the plan. An open trace records each step.

        Args:
            x: An array with the shape, dtype and sharding that the plan was made for.

        Returns:
            The same value, sharded as `target`.

        Raises:
            ShardingError: If the plan was made for another kind of array.
        """
        if not isinstance(x, ShardedArray) or not self._starts_from(x):
            raise ShardingError(
                f"this plan is for {array_label(self)} as {self.source.spec} on "
                f"{self.source.mesh!r}, not for {x if isinstance(x, ShardedArray) else type(x)!r}. "
                "Plan that anew."
            )
        buffer = None if x._buffer is None else self._move(x._buffer)
        if not self.steps:
            return ShardedArray(self.target.mesh, self._target, buffer, x._owner)
        if not ACTIVE.get():
            return ShardedArray(self.target.mesh, self._target, buffer)
        x._track()
        for step in self.steps:
            # The stage before is still held while this one fills.
            if step is self.steps[-1]:
                stage = ShardedArray(self.target.mesh, self._target, buffer)
            else:
                stage = ShardedArray(step.mesh, step._tiling, None)
            if priced := step.estimate:
                where = step.mesh, step.axes, priced_placement(priced)
                algorithm = written_schedule(priced) if isinstance(priced, Exchange) else "auto"
                record_collective(
                    goal_of(priced), priced.nbytes, step.bytes_moved, where, algorithm
                )
            x = stage
        return x

    def _starts_from(self, x: ShardedArray) -> bool:
        mine, theirs = (
            (each.shape, each.dtype, each.cuts, each.spec.unreduced)
            for each in (self._source, x._tiling)
        )
        return mine == theirs and x.mesh == self.source.mesh

    def __str__(self) -> str:
        source = self.source.mesh
        target = self.target.mesh
        lines = [f"{array_label(self)} on {source.shape}"]
        if target != source:
            lines[0] += f", to {target.shape}"
        split = self._request.mesh.shape
        if factors := [f"{name}={n}" for name, n in split.items() if name not in target.shape]:
            lines[0] += f", with the factors {', '.join(factors)}"
        first_tile = format_size(self._source.tile_bytes)
        rows = [("start", "", abbreviated(self.source.spec), first_tile, "", "")]
        for step in self.steps:
            axes = ",".join(step.axes)
            tile, moved = format_size(step.tile_bytes), format_size(step.bytes_moved)
            rows.append(
                (step.kind, axes, abbreviated(step.spec), tile, moved, format_time(step.time))
            )
        header = ("step", "axes", "spec", "tile", "moved", "predicted")
        lines.append(text_table(header, rows, "<<<>>>"))
        if not self.steps:
            return "\n".join(
                [*lines, f"That is {abbreviated(self.target.spec)} already: nothing moves."]
            )
        lines.append(
            f"Predicted {format_time(self.time)} in all, moving {format_size(self.bytes_moved)}, "
            f"with tiles of at most {format_size(self.peak_bytes)}."
        )
        return "\n".join(lines + basis_lines(s.estimate for s in self.steps if s.estimate))

    def __repr__(self) -> str:
        kinds = ", ".join(step.kind for step in self.steps) or "no step"
        return (
            f"<ReshardPlan from {self.source.spec} to {self.target.spec} by {kinds}: "
            f"moves {format_size(self.bytes_moved)}, predicted {format_time(self.time)}>"
        )

    def _repr_png_(self) -> bytes:
        return picture("reshard", self)


def array_label(plan: ReshardPlan) -> str:
    """Such as "float32[8, 4]"."""
    return f"{plan._source.dtype}{list(plan.shape)}"


def stages_of(plan: ReshardPlan) -> list[tuple[Mesh, Tiling]]:
    """How the array lies at the start, and after each step."""
    return [(plan.source.mesh, plan._source), *((step.mesh, step._tiling) for step in plan.steps)]
