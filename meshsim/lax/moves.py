"""The collectives that only move values."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from meshsim.errors import ShardingError
from meshsim.lax.arguments import (
    Groups,
    communicator_along,
    cut,
    joined,
    on_each_leaf,
    require_choice,
)
from meshsim.runtime.buffers import array_of
from meshsim.runtime.pytrees import map_leaves
from meshsim.runtime.signatures import Array
from meshsim.sharding.mesh import Axis
from meshsim.workloads.indices import runs

__tracebackhide__ = True


def ppermute(x: Any, axis_name: Axis, perm: Iterable[Iterable[int]]) -> Any:
    """Send arrays from device to device along an axis.

    Args:
        x: This device's array, or nested tuples, lists and dicts of arrays.
        axis_name: A mesh axis, or a tuple of them.
        perm: The (source, destination) pairs of `axis_index`, the same on every device.

    Returns:
        What was sent to this device, or zeros if nothing was.

    Raises:
        ShardingError: If a position is not on the axis, or sends or receives twice.

    Example:
        >>> from meshsim import spmd
        >>> spmd(lambda comm: int(ppermute(comm.rank + 10, "world", [(0, 1), (1, 2)])), 3)
        [0, 10, 11]
    """
    comm = communicator_along("ppermute", axis_name)
    pairs = list(perm)
    return on_each_leaf(lambda leaf: comm.permute(leaf, pairs), x)


def pshuffle(x: Any, axis_name: Axis, perm: Sequence[int]) -> Any:
    """Reorder the arrays of the devices along an axis.

    Args:
        x: This device's array, or nested tuples, lists and dicts of arrays.
        axis_name: A mesh axis, or a tuple of them.
        perm: For each position, the one that it receives from.

    Returns:
        On device i, the `x` of device `perm[i]`.

    Raises:
        ShardingError: If `perm` does not have each index from 0 once.
    """
    if sorted(perm) != list(range(len(perm))):
        raise ShardingError(f"pshuffle's perm must have each index from 0 once, not {perm!r}.")
    return ppermute(x, axis_name, zip(perm, range(len(perm)), strict=True))


def pbroadcast(x: Any, axis_name: Axis, source: int) -> Any:
    """Give every device along an axis the array of one of them.

    Args:
        x: This device's array, or nested tuples, lists and dicts of arrays.
        axis_name: A mesh axis, or a tuple of them.
        source: The sender's `axis_index`.

    Returns:
        The sender's `x`.

    Raises:
        ShardingError: If the source is not on the axis.
    """
    comm = communicator_along("pbroadcast", axis_name)
    return on_each_leaf(lambda leaf: comm.broadcast(leaf, source), x)


def all_gather(
    x: Any,
    axis_name: Axis,
    *,
    axis_index_groups: Groups = None,
    axis: int = 0,
    tiled: bool = False,
    to: str = "varying",
) -> Any:
    """Give every device along an axis the blocks of all.

    Args:
        x: This device's array, or nested tuples, lists and dicts of arrays.
        axis_name: A mesh axis, or a tuple of them.
        axis_index_groups: Lists of positions that split the axis into smaller groups. None is the
            whole axis.
        axis: The dimension of the result along which the blocks lie.
        tiled: Whether to join them along a dimension that they have, and not stack them on a new
            one.
        to: The type that JAX gives the result: "varying", "invarying" or "reduced". It changes no
            value.

    Returns:
        The blocks, in order of `axis_index`.

    Raises:
        ShardingError: If there is no such dimension, or the blocks cannot be joined along it.

    Example:
        >>> from meshsim import spmd
        >>> spmd(lambda comm: all_gather(np.full(2, comm.rank), "world").tolist(), 2)[0]
        [[0, 0], [1, 1]]
    """
    require_choice(to, "varying", "invarying", "reduced")
    comm = communicator_along("all_gather", axis_name, axis_index_groups)
    if axis_name == ():
        return x
    return on_each_leaf(lambda leaf: joined(comm.all_gather(leaf), axis, tiled, "axis"), x)


def all_to_all(
    x: Any,
    axis_name: Axis,
    split_axis: int,
    concat_axis: int,
    *,
    axis_index_groups: Groups = None,
    tiled: bool = False,
) -> Any:
    """Cut an array into a piece for each device, and put together the pieces that arrive.

    Args:
        x: This device's array, or nested tuples, lists and dicts of arrays.
        axis_name: A mesh axis, or a tuple of them.
        split_axis: The dimension that is cut among the devices.
        concat_axis: The dimension of the result along which the arrivals lie.
        axis_index_groups: Lists of positions that split the axis into smaller groups. None is the
            whole axis.
        tiled: If so, both dimensions stay, and the one shrinks as the other grows. Otherwise the
            first must be as long as the axis and is dropped, and the second is new.

    Returns:
        The pieces for this device, in order of their senders.

    Raises:
        ShardingError: If a dimension is missing, or has the wrong length.

    Example:
        >>> from meshsim import spmd
        >>> spmd(lambda c: all_to_all(np.arange(2) + 10 * c.rank, "world", 0, 0).tolist(), 2)
        [[0, 10], [1, 11]]
    """
    comm = communicator_along("all_to_all", axis_name, axis_index_groups)

    def exchange(leaf: Any) -> Array:
        pieces = cut(leaf, split_axis, comm.world_size, tiled, "split_axis")
        return joined(comm.all_to_all(pieces), concat_axis, tiled, "concat_axis")

    return map_leaves(exchange, x)


def pswapaxes(x: Any, axis_name: Axis, axis: int, *, axis_index_groups: Groups = None) -> Any:
    """Swap a dimension with a mesh axis: an all-to-all.

    Args:
        x: This device's array, or nested tuples, lists and dicts of arrays.
        axis_name: A mesh axis, or a tuple of them.
        axis: A dimension that is as long as the mesh axis.
        axis_index_groups: Lists of positions that split the axis into smaller groups. None is the
            whole axis.

    Returns:
        An array of the same shape. On device i, its entry j is entry i of device j.

    Raises:
        ShardingError: If there is no such dimension, or it has the wrong length.
    """
    return all_to_all(x, axis_name, axis, axis, axis_index_groups=axis_index_groups)


def ragged_all_to_all(
    operand: Any,
    output: Any,
    input_offsets: Any,
    send_sizes: Any,
    output_offsets: Any,
    recv_sizes: Any,
    *,
    axis_name: Axis,
    axis_index_groups: Groups = None,
) -> Array:
    """Exchange runs of rows whose lengths differ, as tokens are sent to their experts.

    The four lists have one entry for each run: the same number of runs for each device, in order of
    device. The offsets take a second all-to-all.

    Args:
        operand: The rows that this device sends from.
        output: The rows that the result starts as. It is not changed.
        input_offsets: Where in `operand` each run starts.
        send_sizes: How many rows each run has.
        output_offsets: Where in its receiver's `output` each run goes.
        recv_sizes: How many rows each run that arrives here has.
        axis_name: A mesh axis, or a tuple of them.
        axis_index_groups: Lists of positions that split the axis into smaller groups. None is the
            whole axis.

    Returns:
        A copy of `output`, with the runs that arrived written into it.

    Raises:
        ShardingError: If the lists differ in length, a run lies outside its array, or a device
            sends another number of rows than is expected.
    """
    comm = communicator_along("ragged_all_to_all", axis_name, axis_index_groups)
    call = "ragged_all_to_all"
    rows = array_of(operand, call)
    result = array_of(output, call).copy()
    lists = [
        array_of(each, call) for each in (input_offsets, send_sizes, output_offsets, recv_sizes)
    ]
    if (
        len({each.shape for each in lists}) > 1
        or lists[0].ndim != 1
        or lists[0].size % comm.world_size
    ):
        raise ShardingError(
            f"{call}'s offsets and sizes must have one length, a multiple of {comm.world_size}. "
            f"Their shapes are {[each.shape for each in lists]}."
        )
    starts, sizes, places, expected = (each.reshape(comm.world_size, -1) for each in lists)
    taken = [_rows_in(*each, len(rows), "operand") for each in zip(starts, sizes, strict=True)]
    arrived = comm.all_to_all([rows[each] for each in taken])
    for source, (data, at) in enumerate(zip(arrived, comm.all_to_all(places), strict=True)):
        if len(data) != expected[source].sum():
            raise ShardingError(
                f"{call}'s recv_sizes expect {expected[source].sum()} rows from device {source}, "
                f"which sent {len(data)}."
            )
        result[_rows_in(at, expected[source], len(result), "output")] = data
    return result


def _rows_in(starts: Array, sizes: Array, length: int, what: str) -> Array:
    if ((starts < 0) | (sizes < 0) | ((starts + sizes > length) & (sizes > 0))).any():
        raise ShardingError(
            f"runs of {sizes.tolist()} rows from {starts.tolist()} do not lie in the {length} rows "
            f"of ragged_all_to_all's {what}."
        )
    return runs(starts.astype(np.int64), sizes.astype(np.int64))
