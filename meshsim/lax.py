"""JAX's names for the collectives, for use inside `shard_map` or `spmd`.

They take JAX's arguments, nested tuples and dicts of arrays included, and give its shapes and
dtypes. Rounding and NaN follow meshsim's rules, and arrays of 64-bit dtypes stay 64-bit.

Each raises MeshsimError outside a program, and ShardingError for an axis that the mesh lacks.
"""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeAlias

import numpy as np

from meshsim.errors import ShardingError, unknown, whole_number
from meshsim.runtime.buffers import array_of
from meshsim.runtime.communicator import Communicator, communicator_of, meet, running_communicator
from meshsim.runtime.endpoint import group_of, rank_of
from meshsim.runtime.pytrees import map_leaves
from meshsim.runtime.scalars import Index, as_scalar, is_number, narrowed
from meshsim.runtime.terms import Array, Terms
from meshsim.sharding.mesh import Axis
from meshsim.workloads.indices import runs

__all__ = [
    "all_gather",
    "all_to_all",
    "axis_index",
    "axis_size",
    "pbroadcast",
    "pcast",
    "pmax",
    "pmean",
    "pmin",
    "ppermute",
    "pshuffle",
    "psum",
    "psum_scatter",
    "pswapaxes",
    "ragged_all_to_all",
]

__tracebackhide__ = True

Groups: TypeAlias = Sequence[Sequence[int]] | None


def _communicator(call: str, axis_name: Axis, groups: Groups = None) -> Communicator:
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


def _each(call: Callable[[Any], Any], tree: Any) -> Any:
    """On every leaf, with Python's numbers in the dtypes that JAX gives them."""
    return map_leaves(
        lambda x: as_scalar(call(narrowed(x))) if is_number(x) else call(narrowed(x)), tree
    )


def axis_index(axis_name: Axis) -> np.int32:
    """Find where this device is along an axis.

    Args:
        axis_name: A mesh axis, or a tuple of them, of which the first is the major one.

    Returns:
        Its position from 0, as an int32 that mixes with arrays as JAX's does.
    """
    return Index(_communicator("axis_index", axis_name).rank)


def axis_size(axis_name: Axis) -> int:
    """Count the devices along an axis.

    Args:
        axis_name: A mesh axis, or a tuple of them.

    Returns:
        The axis's size, or the product of their sizes.
    """
    return _communicator("axis_size", axis_name).world_size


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
    comm = _communicator("psum", axis_name, axis_index_groups)

    def total(leaf: Any) -> Any:
        if type(leaf) in (bool, int, float, complex) and meet(comm, Terms("agree"), leaf):
            return leaf * comm.world_size
        return _each(lambda each: comm.all_reduce(_summable(array_of(each, "psum"))), leaf)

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
    comm = _communicator("pmean", axis_name, axis_index_groups)

    def mean(leaf: Any) -> Any:
        array = _summable(array_of(leaf, "pmean"))
        if array.dtype.kind not in "iu":
            return comm.all_reduce(array, "mean")
        total = comm.all_reduce(array).astype(np.float64 if array.itemsize == 8 else np.float32)
        return np.divide(total, comm.world_size, out=total)

    return _each(mean, x)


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
    comm = _communicator("pmax", axis_name, axis_index_groups)
    return _each(lambda leaf: comm.all_reduce(leaf, "max"), x)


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
    comm = _communicator("pmin", axis_name, axis_index_groups)
    return _each(lambda leaf: comm.all_reduce(leaf, "min"), x)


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
    comm = _communicator("ppermute", axis_name)
    pairs = list(perm)
    return _each(lambda leaf: comm.permute(leaf, pairs), x)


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
    comm = _communicator("pbroadcast", axis_name)
    return _each(lambda leaf: comm.broadcast(leaf, source), x)


def _require_choice(to: str, *choices: str) -> None:
    if to not in choices:
        raise ShardingError(unknown("value of to=", to, choices))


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
    _communicator("pcast", axis_name)
    _require_choice(to, "varying", "unreduced", "reduced")
    return x


def _dimension(axis: int, ndim: int, what: str) -> int:
    if not ndim:
        raise ShardingError(f"{what} must be a dimension, but the array has none.")
    return whole_number(axis, what, ShardingError, -ndim, ndim - 1) % ndim


def _cut(leaf: Any, axis: int, count: int, tiled: bool, what: str) -> list[Array]:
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


def _joined(pieces: list[Array], axis: int, tiled: bool, what: str) -> Array:
    axis = _dimension(axis, pieces[0].ndim + (not tiled), what)
    try:
        return np.concatenate(pieces, axis) if tiled else np.stack(pieces, axis)
    except ValueError:
        shapes = sorted({piece.shape for piece in pieces})[:4]
        raise ShardingError(
            f"blocks of shapes {shapes} cannot be joined on {what}={axis}."
        ) from None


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
    _require_choice(to, "varying", "invarying", "reduced")
    comm = _communicator("all_gather", axis_name, axis_index_groups)
    if axis_name == ():
        return x
    return _each(lambda leaf: _joined(comm.all_gather(leaf), axis, tiled, "axis"), x)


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
    comm = _communicator("psum_scatter", axis_name, axis_index_groups)
    if axis_name == ():
        return x

    def part(leaf: Any) -> Any:
        pieces = _cut(leaf, scatter_dimension, comm.world_size, tiled, "scatter_dimension")
        return comm.reduce_scatter(pieces)

    return map_leaves(part, x)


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
    comm = _communicator("all_to_all", axis_name, axis_index_groups)

    def exchange(leaf: Any) -> Array:
        pieces = _cut(leaf, split_axis, comm.world_size, tiled, "split_axis")
        return _joined(comm.all_to_all(pieces), concat_axis, tiled, "concat_axis")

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
    comm = _communicator("ragged_all_to_all", axis_name, axis_index_groups)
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
