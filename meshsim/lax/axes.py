"""Asking about a mesh axis. None of this communicates."""

from typing import Any

import numpy as np

from meshsim.lax.arguments import communicator_along, require_choice
from meshsim.runtime.jax_scalars import Index
from meshsim.sharding.mesh import Axis

__tracebackhide__ = True


def axis_index(axis_name: Axis) -> np.int32:
    """Find where this device is along an axis.

    Args:
        axis_name: A mesh axis, or a tuple of them, of which the first is the major one.

    Returns:
        Its position from 0, as an int32 that mixes with arrays as JAX's does.
    """
    return Index(communicator_along("axis_index", axis_name).rank)


def axis_size(axis_name: Axis) -> int:
    """Count the devices along an axis.

    Args:
        axis_name: A mesh axis, or a tuple of them.

    Returns:
        The axis's size, or the product of their sizes.
    """
    return communicator_along("axis_size", axis_name).world_size


def pcast(x: Any, axis_name: Axis, *, to: str) -> Any:
    """Accept JAX's change of an array's type. meshsim tracks no such type, so nothing happens.

    Args:
        x: This device's array, or nested tuples, lists and dicts of arrays.
        axis_name: A mesh axis, or a tuple of them.
        to: "varying", "unreduced" or "reduced".

    Returns:
        `x` itself.

    Raises:
        ShardingError: If `to` is none of those.
    """
    communicator_along("pcast", axis_name)
    require_choice(to, "varying", "unreduced", "reduced")
    return x
