"""What each collective does to a spec, and why it sometimes cannot."""

from collections.abc import Sequence

import numpy as np

from meshsim.arrays.tiling import Tiling
from meshsim.errors import ShardingError, whole_number
from meshsim.sharding import PartitionSpec
from meshsim.topology.network import Ints

Axes = tuple[str, ...]


def event_axis(axes: Sequence[str]) -> str | Axes:
    """Axes as a user would write them: one name, or a tuple."""
    return axes[0] if len(axes) == 1 else tuple(axes)


def _named(axes: Sequence[str]) -> str:
    return repr(event_axis(axes))


def _dimension_of(tiling: Tiling, name: str) -> int | None:
    return next((d for d, cuts in enumerate(tiling.cuts) if name in cuts), None)


def checked_dimension(tiling: Tiling, dim: int) -> int:
    if not (ndim := len(tiling.shape)):
        raise ShardingError("an array with no dimensions cannot be cut. Use all_reduce.")
    return (
        whole_number(dim, f"dim, for shape {tiling.shape},", ShardingError, -ndim, ndim - 1) % ndim
    )


def without_cuts(call: str, tiling: Tiling, axes: Axes) -> PartitionSpec:
    """The spec once `axes` no longer cut their dimensions."""
    what = f"{call} over {_named(axes)}"
    for name in axes:
        if name in tiling.spec.unreduced:
            raise ShardingError(
                f"{what} needs shards, but {name!r} holds partial sums in {tiling.spec}. "
                f"Use all_reduce(x, {name!r}) or reduce_scatter(x, {name!r}, dim)."
            )
        if (dimension := _dimension_of(tiling, name)) is None:
            cutting = [each for cuts in tiling.cuts for each in cuts]
            instead = f"Use {call} over an axis that cuts it: {_named(cutting)}" if cutting else ""
            raise ShardingError(
                f"{what} needs shards, but {tiling.spec} is replicated along {name!r}. "
                f"{instead or f'Cut it first, with shard(array, mesh, P({name!r}))'}."
            )
        minor = tiling.cuts[dimension][tiling.cuts[dimension].index(name) :]
        if not set(minor) <= set(axes):
            raise ShardingError(
                f"{what} cannot keep {tiling.spec}: {name!r} is major to {_named(minor[1:])} on "
                f"dimension {dimension}, so the gathered blocks would not be adjacent. "
                f"Use {call} over {tuple(dict.fromkeys(minor + axes))}."
            )
    kept = [tuple(name for name in cuts if name not in axes) for cuts in tiling.cuts]
    return tiling.spec.update(partitions=kept[: len(tiling.spec)])


def without_partials(call: str, tiling: Tiling, axes: Axes) -> PartitionSpec:
    """The spec once `axes` are reduced."""
    for name in axes:
        if name not in tiling.spec.unreduced:
            instead = f"Make the array with unreduced={{{name!r}}} in its spec, by from_shards"
            if _dimension_of(tiling, name) is not None:
                instead = f"To join its shards, use all_gather(x, {name!r})"
            raise ShardingError(
                f"{call} over {_named(axes)} has no pieces to reduce: "
                f"{name!r} is not unreduced in {tiling.spec}. {instead}."
            )
    return tiling.spec.update(unreduced=tiling.spec.unreduced - set(axes))


def with_minor_cuts(tiling: Tiling, axes: Axes, dim: int) -> PartitionSpec:
    """The spec once `axes` cut the blocks of `dim` further."""
    cuts = [each + axes if d == dim else each for d, each in enumerate(tiling.cuts)]
    return tiling.spec.update(partitions=cuts[: max(len(tiling.spec), dim + 1)])


def require_other_dimension(tiling: Tiling, axes: Axes, dim: int) -> None:
    if name := next((name for name in axes if name in tiling.cuts[dim]), None):
        raise ShardingError(
            f"all_to_all moves an axis to another dimension, but {name!r} already cuts dimension "
            f"{dim} in {tiling.spec}. Use all_to_all with another dim, or permute."
        )


def require_no_replicas(tiling: Tiling, axes: Axes) -> None:
    for name in axes:
        if name not in tiling.block_axes:
            raise ShardingError(
                f"permute over {_named(axes)} would make replicas differ: {tiling.spec} is "
                f"replicated along {name!r}. Cut it first, with shard(array, mesh, P({name!r}))."
            )


def require_equal_blocks(call: str, tiling: Tiling, sources: Ints, targets: Ints) -> None:
    """Each block must have the shape of the one whose place it takes."""
    grid = (tiling.pieces, *map(len, tiling.lengths))
    places = zip(
        *(np.unravel_index(blocks, grid)[1:] for blocks in (sources, targets)), strict=True
    )
    for dimension, (lengths, (src, dst)) in enumerate(zip(tiling.lengths, places, strict=True)):
        for at in np.flatnonzero(lengths[src] != lengths[dst])[:1]:
            size = tiling.shape[dimension]
            axes = tiling.cuts[dimension]
            raise ShardingError(
                f"{call} would put a shard of shape {tiling.block_shape(sources[at])} in the place "
                f"of one of {tiling.block_shape(targets[at])}, since {size} % {len(lengths)} = "
                f"{size % len(lengths)}. Pad dimension {dimension} to "
                f"{size + -size % len(lengths)}, or use all_gather(x, {_named(axes)})."
            )
