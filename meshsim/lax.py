"""JAX's names for the collectives, for use inside `shard_map` or `spmd`.

They take JAX's arguments, nested tuples and dicts of arrays included, and give its shapes and
dtypes. Rounding and NaN follow meshsim's rules, and arrays of 64-bit dtypes stay 64-bit.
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
    """This device's position along an axis. In a tuple of axes, the first is the major one."""
    return Index(_communicator("axis_index", axis_name).rank)


def axis_size(axis_name: Axis) -> int:
    """The number of devices along an axis."""
    return _communicator("axis_size", axis_name).world_size


def _summable(x: Array) -> Array:
    return x.astype(np.int32) if x.dtype == bool else x


def psum(x: Any, axis_name: Axis, *, axis_index_groups: Groups = None) -> Any:
    """The sum over an axis. Bools are counted, as int32. `psum(1, axis)` is its size, for free.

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
    """The mean over an axis. That of integers is their sum, divided as a float."""
    comm = _communicator("pmean", axis_name, axis_index_groups)

    def mean(leaf: Any) -> Any:
        array = _summable(array_of(leaf, "pmean"))
        if array.dtype.kind not in "iu":
            return comm.all_reduce(array, "mean")
        total = comm.all_reduce(array).astype(np.float64 if array.itemsize == 8 else np.float32)
        return np.divide(total, comm.world_size, out=total)

    return _each(mean, x)


def pmax(x: Any, axis_name: Axis, *, axis_index_groups: Groups = None) -> Any:
    """The maximum over an axis. NaN propagates, where JAX on the CPU drops it."""
    comm = _communicator("pmax", axis_name, axis_index_groups)
    return _each(lambda leaf: comm.all_reduce(leaf, "max"), x)


def pmin(x: Any, axis_name: Axis, *, axis_index_groups: Groups = None) -> Any:
    """The minimum over an axis. NaN propagates, where JAX on the CPU drops it."""
    comm = _communicator("pmin", axis_name, axis_index_groups)
    return _each(lambda leaf: comm.all_reduce(leaf, "min"), x)


def ppermute(x: Any, axis_name: Axis, perm: Iterable[Iterable[int]]) -> Any:
    """Send by (source, destination) pairs of `axis_index`. One that gets nothing gets zeros."""
    comm = _communicator("ppermute", axis_name)
    pairs = list(perm)
    return _each(lambda leaf: comm.permute(leaf, pairs), x)


def pshuffle(x: Any, axis_name: Axis, perm: Sequence[int]) -> Any:
    """Device i gets the `x` of device `perm[i]`."""
    if sorted(perm) != list(range(len(perm))):
        raise ShardingError(f"pshuffle's perm must have each index from 0 once, not {perm!r}.")
    return ppermute(x, axis_name, zip(perm, range(len(perm)), strict=True))


def pbroadcast(x: Any, axis_name: Axis, source: int) -> Any:
    """Every device gets the `x` of the one at `source`."""
    comm = _communicator("pbroadcast", axis_name)
    return _each(lambda leaf: comm.broadcast(leaf, source), x)


def _require_choice(to: str, *choices: str) -> None:
    if to not in choices:
        raise ShardingError(unknown("value of to=", to, choices))


def pcast(x: Any, axis_name: Axis, *, to: str) -> Any:
    """It changes only the type that JAX tracks, so here it gives `x` as it is."""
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
    """All devices' blocks, stacked on a new dimension `axis` or, if `tiled`, joined along it.

    `to` is the type that JAX gives the result, and changes no value.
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
    """This device's part of the sum. Unless `tiled`, the scattered dimension is dropped."""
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
    """Cut `split_axis` among the devices, and stack what arrives on `concat_axis`, or join it."""
    comm = _communicator("all_to_all", axis_name, axis_index_groups)

    def exchange(leaf: Any) -> Array:
        pieces = _cut(leaf, split_axis, comm.world_size, tiled, "split_axis")
        return _joined(comm.all_to_all(pieces), concat_axis, tiled, "concat_axis")

    return map_leaves(exchange, x)


def pswapaxes(x: Any, axis_name: Axis, axis: int, *, axis_index_groups: Groups = None) -> Any:
    """Swap a dimension with the mesh axis, which must be as long."""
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
    """A copy of `output`, with runs of rows from each device's `operand` written into it.

    The four lists have the same number of entries for each device, in order. The run of entry i has
    `send_sizes[i]` rows from `input_offsets[i]`, and its receiver puts it at `output_offsets[i]`.
    `recv_sizes` are the lengths of the runs that arrive. The offsets take a second all-to-all.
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
