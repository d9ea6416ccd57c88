"""What the functions of `lax` share: finding a group, and cutting and joining arrays."""

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import numpy as np

from meshsim.errors import ShardingError, unknown, whole_number
from meshsim.runtime.buffers import array_of
from meshsim.runtime.communicator import Communicator, communicator_of, running_communicator
from meshsim.runtime.endpoint import group_of, rank_of
from meshsim.runtime.jax_scalars import as_scalar, is_number, narrowed
from meshsim.runtime.pytrees import map_leaves
from meshsim.runtime.signatures import Array
from meshsim.sharding.mesh import Axis

__tracebackhide__ = True

Groups: TypeAlias = Sequence[Sequence[int]] | None


def communicator_along(call: str, axis_name: Axis, groups: Groups = None) -> Communicator:
    comm = running_communicator(f"lax.{call}")[axis_name]
    if groups is None:
        return comm
    listed = tuple(tuple(np.ravel(group).tolist()) for group in groups)
    if sorted(index for group in listed for index in group) != list(range(comm.world_size)):
        raise ShardingError(
            f"axis_index_groups must have each index of {axis_name!r}, from 0 to "
            f"{comm.world_size - 1}, exactly once. Got {groups!r}."
        )
    mine = next(group for group in listed if comm.rank in group)
    name = axis_name if isinstance(axis_name, str) else ",".join(axis_name)
    return communicator_of(rank_of(comm), group_of(comm).subset(mine, name, mine))


def on_each_leaf(call: Callable[[Any], Any], tree: Any) -> Any:
    """On every leaf, with Python's numbers in the dtypes that JAX gives them."""
    return map_leaves(
        lambda x: as_scalar(call(narrowed(x))) if is_number(x) else call(narrowed(x)), tree
    )


def require_choice(to: str, *choices: str) -> None:
    if to not in choices:
        raise ShardingError(unknown("value of to=", to, choices))


def _dimension(axis: int, ndim: int, what: str) -> int:
    if not ndim:
        raise ShardingError(f"{what} must be a dimension, but the array has none.")
    return whole_number(axis, what, ShardingError, -ndim, ndim - 1) % ndim


def cut(leaf: Any, axis: int, count: int, tiled: bool, what: str) -> list[Array]:
    """A piece for each device. Untiled, they lose the dimension."""
    array = array_of(leaf, what)
    axis = _dimension(axis, array.ndim, what)
    size = array.shape[axis]
    if size % count if tiled else size != count:
        need = f"a multiple of {count}" if tiled else f"{count}, or with tiled=True a multiple"
        raise ShardingError(
            f"{what}={axis} of shape {array.shape} has size {size}, but the axis has {count} "
            f"devices, so it must be {need}."
        )
    pieces = np.split(array, count, axis)
    return pieces if tiled else [piece.squeeze(axis) for piece in pieces]


def joined(pieces: list[Array], axis: int, tiled: bool, what: str) -> Array:
    axis = _dimension(axis, pieces[0].ndim + (not tiled), what)
    try:
        return np.concatenate(pieces, axis) if tiled else np.stack(pieces, axis)
    except ValueError:
        shapes = sorted({piece.shape for piece in pieces})[:4]
        raise ShardingError(
            f"blocks of shapes {shapes} cannot be joined on {what}={axis}."
        ) from None
