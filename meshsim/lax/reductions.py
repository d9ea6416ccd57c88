"""The collectives that combine values."""

from typing import Any

import numpy as np

from meshsim.lax.arguments import Groups, communicator_along, cut, on_each_leaf
from meshsim.runtime.buffers import array_of
from meshsim.runtime.communicator import meet
from meshsim.runtime.pytrees import map_leaves
from meshsim.runtime.signatures import Array, Signature
from meshsim.sharding.mesh import Axis

__tracebackhide__ = True


def _summable(x: Array) -> Array:
    return x.astype(np.int32) if x.dtype == bool else x


def psum(x: Any, axis_name: Axis, *, axis_index_groups: Groups = None) -> Any:
    """Add up an array over an axis: an all-reduce.

    Args:
        x: This device's array, or nested tuples, lists and dicts of arrays.
        axis_name: A mesh axis, or a tuple of them.
        axis_index_groups: Lists of positions that split the axis into smaller groups. None is the
            whole axis.

    Returns:
        The sum, on every device. Bools are counted, as int32. `psum(1, axis)` is the axis's size,
        and costs no communication.

    Example:
        >>> from meshsim import spmd
        >>> spmd(lambda comm: (psum(1, "world"), psum(np.array([comm.rank]), "world").item()), 3)[0]
        (3, 3)
    """
    comm = communicator_along("psum", axis_name, axis_index_groups)

    def total(leaf: Any) -> Any:
        if type(leaf) in (bool, int, float, complex) and meet(comm, Signature("agree"), leaf):
            return leaf * comm.world_size
        return on_each_leaf(lambda each: comm.all_reduce(_summable(array_of(each, "psum"))), leaf)

    return map_leaves(total, x)


def pmean(x: Any, axis_name: Axis, *, axis_index_groups: Groups = None) -> Any:
    """Average an array over an axis: an all-reduce.

    Args:
        x: This device's array, or nested tuples, lists and dicts of arrays.
        axis_name: A mesh axis, or a tuple of them.
        axis_index_groups: Lists of positions that split the axis into smaller groups. None is the
            whole axis.

    Returns:
        The mean, on every device. That of integers is their sum, divided as a float.
    """
    comm = communicator_along("pmean", axis_name, axis_index_groups)

    def mean(leaf: Any) -> Any:
        array = _summable(array_of(leaf, "pmean"))
        if array.dtype.kind not in "iu":
            return comm.all_reduce(array, "mean")
        total = comm.all_reduce(array).astype(np.float64 if array.itemsize == 8 else np.float32)
        return np.divide(total, comm.world_size, out=total)

    return on_each_leaf(mean, x)


def pmax(x: Any, axis_name: Axis, *, axis_index_groups: Groups = None) -> Any:
    """Take the elementwise maximum over an axis: an all-reduce.

    Args:
        x: This device's array, or nested tuples, lists and dicts of arrays.
        axis_name: A mesh axis, or a tuple of them.
        axis_index_groups: Lists of positions that split the axis into smaller groups. None is the
            whole axis.

    Returns:
        The maximum, on every device. NaN propagates, where JAX on the CPU drops it.
    """
    comm = communicator_along("pmax", axis_name, axis_index_groups)
    return on_each_leaf(lambda leaf: comm.all_reduce(leaf, "max"), x)


def pmin(x: Any, axis_name: Axis, *, axis_index_groups: Groups = None) -> Any:
    """Take the elementwise minimum over an axis: an all-reduce.

    Args:
        x: This device's array, or nested tuples, lists and dicts of arrays.
        axis_name: A mesh axis, or a tuple of them.
        axis_index_groups: Lists of positions that split the axis into smaller groups. None is the
            whole axis.

    Returns:
        The minimum, on every device. NaN propagates, where JAX on the CPU drops it.
    """
    comm = communicator_along("pmin", axis_name, axis_index_groups)
    return on_each_leaf(lambda leaf: comm.all_reduce(leaf, "min"), x)


def psum_scatter(
    x: Any,
    axis_name: Axis,
    *,
    scatter_dimension: int = 0,
    axis_index_groups: Groups = None,
    tiled: bool = False,
) -> Any:
    """Add up an array over an axis, and leave each device one part: a reduce-scatter.

    Args:
        x: This device's array, or nested tuples, lists and dicts of arrays.
        axis_name: A mesh axis, or a tuple of them.
        scatter_dimension: The dimension that is cut among the devices.
        axis_index_groups: Lists of positions that split the axis into smaller groups. None is the
            whole axis.
        tiled: If so, its length may be any multiple of the number of devices, and it stays.
            Otherwise it must be that number, and is dropped.

    Returns:
        This device's part of the sum.

    Raises:
        ShardingError: If there is no such dimension, or it has the wrong length.

    Example:
        >>> from meshsim import spmd
        >>> spmd(lambda comm: psum_scatter(np.arange(4), "world", tiled=True).tolist(), 2)
        [[0, 2], [4, 6]]
    """
    comm = communicator_along("psum_scatter", axis_name, axis_index_groups)
    if axis_name == ():
        return x

    def part(leaf: Any) -> Any:
        pieces = cut(leaf, scatter_dimension, comm.world_size, tiled, "scatter_dimension")
        return comm.reduce_scatter(pieces)

    return map_leaves(part, x)
