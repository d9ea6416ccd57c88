"""Slicing and joining along a dimension that may be cut.

The result is cut by the same axes, so its blocks have new bounds. Only the elements that change
device are sent.
"""

import itertools
import numbers
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from meshsim.arrays.array import ShardedArray, data_of
from meshsim.arrays.computing.apply import LocalBlock, map_blocks, placed_operands
from meshsim.arrays.computing.implicit import require_permission
from meshsim.arrays.computing.operation import (
    Operation,
    checked_dimension,
    common_dtype,
    on_one_mesh,
)
from meshsim.arrays.computing.shapes import reshape
from meshsim.arrays.movers import retiler
from meshsim.arrays.tiling import Tiling
from meshsim.arrays.tracking import record_collective, record_kernel
from meshsim.compute import MemoryBound
from meshsim.cost.exchanges import direct_sends
from meshsim.cost.placement import place
from meshsim.errors import ShardingError, whole_number
from meshsim.schedules.schedule import schedule_goal
from meshsim.topology.network import Ints
from meshsim.workloads.recording import ACTIVE
from meshsim_kernels.jit import Bytes

MAX_SECTIONS = 2**16

_EVERYWHERE = -1  # in place of a block's number: every device of the group has these elements


class ArraySlice(NamedTuple):
    array: ShardedArray
    taken: slice


def concatenate(arrays: Sequence[Any], /, axis: int | None = 0) -> ShardedArray:
    parts = on_one_mesh("concatenate", list(arrays))
    if axis is None:
        parts = [reshape(x, -1) for x in parts]
        axis = 0
    d = checked_dimension("concatenate", parts[0], axis)
    if len({(x.ndim, x.shape[:d], x.shape[d + 1 :]) for x in parts}) > 1:
        shapes = ", ".join(str(x.shape) for x in parts)
        raise ShardingError(f"concatenate needs shapes that differ only along axis {d}: {shapes}.")
    return join("concatenate", [ArraySlice(x, slice(None)) for x in parts], d)


def array_split(ary: ShardedArray, indices_or_sections: Any, axis: int = 0) -> list[ShardedArray]:
    d = checked_dimension("split", ary, axis)
    if isinstance(indices_or_sections, numbers.Number):
        sections = whole_number(
            indices_or_sections, "the number of sections", ShardingError, 1, MAX_SECTIONS
        )
        each, longer = divmod(ary.shape[d], sections)
        indices_or_sections = [i * each + min(i, longer) for i in range(1, sections)]
    if len(cuts := list(itertools.islice(indices_or_sections, MAX_SECTIONS))) == MAX_SECTIONS:
        raise ShardingError(f"split makes at most {MAX_SECTIONS:,} sections, each an array.")
    bounds = itertools.pairwise([None, *cuts, None])
    return [join("split", [ArraySlice(ary, slice(*pair))], d) for pair in bounds]


def split(ary: ShardedArray, indices_or_sections: Any, axis: int = 0) -> list[ShardedArray]:
    size = ary.shape[checked_dimension("split", ary, axis)]
    sections = indices_or_sections
    if isinstance(sections, numbers.Integral) and sections and size % int(sections):
        raise ShardingError(
            f"split cannot make equal sections, as {size} % {sections} = {size % int(sections)}. "
            "Use np.array_split."
        )
    return array_split(ary, sections, axis)


def join(name: str, parts: Sequence[ArraySlice], d: int) -> ShardedArray:
    """A slice of each part along dimension `d`, one after another."""
    arrays = [part.array for part in parts]
    ranges = [range(x.shape[d])[taken] for x, taken in parts]
    shape = (*arrays[0].shape[:d], sum(map(len, ranges)), *arrays[0].shape[d + 1 :])
    labels = tuple(range(len(shape)))
    everyone = tuple(range(len(parts)))
    dtype = common_dtype(name, arrays)
    op = Operation(name, (labels,) * len(parts), labels, shape, dtype, linear_in=(everyone,))
    placed, target = placed_operands(op, arrays)
    mesh = placed[0].mesh
    axes = target.cuts[d]

    holders = [
        (np.array([_EVERYWHERE]), np.array([len(taken)]))
        if set(axes).isdisjoint(given._tiling.block_axes) and _is_local(given, x)
        else _holders(x._tiling.ends[d], taken)
        for given, x, taken in zip(arrays, placed, ranges, strict=True)
    ]
    blocks, lengths = np.concatenate(holders, axis=1)
    src, dst, counts = _sends(blocks, lengths, target.ends[d])
    nbytes = int(counts.sum()) * target.held_bytes // max(shape[d], 1)
    how = f"direct sends over {','.join(axes)}, to even out the blocks of dimension {d}"
    require_permission(name, nbytes, how, "Gather that dimension first, or reshard")

    buffer = None
    if not any(x.is_abstract for x in placed):
        buffer = _joined_data(placed, [part.taken for part in parts], d, target)
    result = ShardedArray(mesh, target, buffer)
    if ACTIVE.get():
        if nbytes:
            across = target.tile_bytes // target.largest_block[d]
            placement = place(mesh, axes)
            size = target.tile_bytes
            sends = direct_sends("all_to_all", size, placement.ranks, src, dst, counts * across)
            record_collective(
                schedule_goal(sends), size, nbytes, (mesh, tuple(axes), placement), sends
            )
        record_kernel(name, mesh, MemoryBound(2 * target.tile_bytes), 0)
    return result


def _is_local(given: ShardedArray, placed: ShardedArray) -> bool:
    """Whether an operand was only cut further, so that devices still have what they had."""
    pairs = zip(given._tiling.cuts, placed._tiling.cuts, strict=True)
    same_pieces = given.spec.unreduced == placed.spec.unreduced
    return same_pieces and all(after[: len(before)] == before for before, after in pairs)


def _holders(ends: Ints, taken: range) -> tuple[Ints, Ints]:
    """The blocks in the order that a slice meets them, and how many elements it takes of each."""
    direction = 1 if taken.step > 0 else -1
    rising = taken[::direction]
    below = np.clip(-((rising.start - ends) // rising.step), 0, len(rising))
    return np.arange(len(ends))[::direction], np.diff(below, prepend=0)[::direction]


def _sends(holders: Ints, lengths: Ints, new_ends: Ints) -> tuple[Ints, Ints, Ints]:
    """Lay runs of elements over the new blocks: the source, destination and count of each send."""
    old_ends = np.cumsum(lengths)
    bounds = np.union1d(np.append(old_ends, 0), new_ends)
    src = holders[np.searchsorted(old_ends, bounds[1:])]
    dst = np.searchsorted(new_ends, bounds[1:])
    travels = (src != dst) & (src != _EVERYWHERE)
    pairs, which = np.unique((src * len(new_ends) + dst)[travels], return_inverse=True)
    counts = np.zeros(len(pairs), np.int64)
    np.add.at(counts, which, np.diff(bounds)[travels])
    return pairs // len(new_ends), pairs % len(new_ends), counts


def _joined_data(
    arrays: Sequence[ShardedArray], slices: Sequence[slice], d: int, target: Tiling
) -> Bytes:
    """On the host, it is simplest to make that dimension whole, and to cut it again after."""

    def local(*blocks: LocalBlock) -> Any:
        pairs = zip(blocks, slices, strict=True)
        return np.concatenate([b.data[(slice(None),) * d + (taken,)] for b, taken in pairs], d)

    if not target.cuts[d]:
        return map_blocks(local, [(x._tiling, data_of(x)) for x in arrays], target)
    spec = target.spec.update(partitions=(*target.cuts[:d], (), *target.cuts[d + 1 :]))
    wholes = [(x._tiling.with_spec(spec), x) for x in arrays]
    sources = [(whole, retiler(x._tiling, whole)(data_of(x))) for whole, x in wholes]
    joined = map_blocks(local, sources, target.with_spec(spec))
    joined.setflags(write=False)
    return retiler(target.with_spec(spec), target)(joined)
