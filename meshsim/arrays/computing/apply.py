"""Doing an operation: place its operands, compute each distinct block once, and tell the trace."""

import math
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from meshsim.arrays.array import ShardedArray, data_of, global_value
from meshsim.arrays.buffers import uninitialised
from meshsim.arrays.computing.alignment import align
from meshsim.arrays.computing.implicit import moved
from meshsim.arrays.computing.operation import Operation, accumulator
from meshsim.arrays.tiling import Tiling
from meshsim.arrays.tracking import record_kernel
from meshsim.compute import Matmul, MemoryBound
from meshsim.sharding import PartitionSpec
from meshsim.support.memory import require_host_memory
from meshsim.workloads.recording import ACTIVE
from meshsim_kernels.jit import Bytes


class LocalBlock(NamedTuple):
    """What a device holds of an operand."""

    data: NDArray[Any]
    where: tuple[slice, ...]  # in the global array


def apply(
    op: Operation,
    operands: Sequence[ShardedArray],
    local: Callable[..., ArrayLike],
    out_spec: PartitionSpec | None = None,
) -> ShardedArray:
    """`local` is what one device does: from a block of each operand to the result's block."""
    placed, target = placed_operands(op, operands, out_spec)
    buffer = None
    if not any(x.is_abstract for x in placed):
        is_pending = op.flops and op.linear_in and target.pieces > 1
        compute = _pending_sum if is_pending else _computed
        buffer = compute(local, placed, target)
    result = ShardedArray(placed[0].mesh, target, buffer)
    if ACTIVE.get():
        _record(op, placed, result)
    del placed  # the copies that were made for this operation are free before its result moves
    return result if out_spec is None else moved(op.name, result, out_spec, "its result")


def placed_operands(
    op: Operation, operands: Sequence[ShardedArray], out_spec: PartitionSpec | None = None
) -> tuple[list[ShardedArray], Tiling]:
    """The operands where the operation needs them, and the tiling of its result."""
    # One array may be several operands, as in x * x. That is not linear in x, and x moves once.
    names = [id(x) for x in operands]

    def has_no_repeat(group: tuple[int, ...]) -> bool:
        members = {names[i] for i in group}
        return sum(name in members for name in names) == len(group)

    op = op._replace(linear_in=tuple(filter(has_no_repeat, op.linear_in)))
    needed, target = align(op, operands[0].mesh, tuple(x._tiling for x in operands), out_spec)
    placed: dict[tuple[int, Tiling], ShardedArray] = {}
    for i, (x, tiling) in enumerate(zip(operands, needed, strict=True)):
        x._track()
        if (id(x), tiling) not in placed:
            placed[id(x), tiling] = moved(op.name, x, tiling.spec, f"operand {i}")
    return [placed[id(x), tiling] for x, tiling in zip(operands, needed, strict=True)], target


def map_blocks(
    local: Callable[..., ArrayLike], sources: Sequence[tuple[Tiling, Bytes]], target: Tiling
) -> Bytes:
    require_host_memory(target.nbytes, f"a result of shape {target.shape} as {target.spec}")
    buffer = uninitialised(target.nbytes)
    # Devices that share a block of the result share their operands too, so one speaks for all.
    blocks, speakers = np.unique(target.block_of, return_index=True)
    for block, position in zip(blocks.tolist(), speakers.tolist(), strict=True):
        if (result := _block(target, buffer, block).data).size:
            result[...] = local(*(_block(t, data, t.block_of[position]) for t, data in sources))
    return buffer


def _computed(
    local: Callable[..., ArrayLike], operands: Sequence[ShardedArray], target: Tiling
) -> Bytes:
    return map_blocks(local, [(x._tiling, data_of(x)) for x in operands], target)


def _pending_sum(
    local: Callable[..., ArrayLike], operands: Sequence[ShardedArray], target: Tiling
) -> Bytes:
    """A result in parts, which add up to what the operation gives on whole operands.

    With floats, (a + b) * c is a * c + b * c only if c is finite and nothing overflows or cancels.
    Where that fails, the first part gets the whole value and the others zero. So neither the spec
    nor the communication depends on the values.
    """
    if "float" not in target.dtype.name and target.dtype.kind != "c":
        return _computed(local, operands, target)
    with np.errstate(all="ignore"):  # only what goes wrong for the whole deserves a warning
        buffer = _computed(local, operands, target)
        parts = [_block(target, buffer, block) for block in np.unique(target.block_of).tolist()]
        had_parts = any(x._tiling.pieces > 1 for x in operands)
        if not had_parts and all(np.isfinite(part.data).all() for part in parts):
            return buffer
        total = global_value(target, buffer)
    whole = np.empty(target.shape, target.dtype)
    everywhere = [tuple(slice(0, n) for n in x.shape) for x in operands]
    whole[...] = local(*map(LocalBlock, map(np.asarray, operands), everywhere))
    if (wrong := _differ(total, whole)).any():
        for number, (data, where) in enumerate(parts):
            is_of_first_part = number < len(target.indices)
            np.copyto(
                data, whole[where] if is_of_first_part else data.dtype.type(0), where=wrong[where]
            )
    return buffer


def _differ(found: NDArray[Any], expected: NDArray[Any]) -> NDArray[np.bool_]:
    """By more than rounding: two steps of a narrow float, or half the digits of a wide one."""
    import ml_dtypes  # slow to import, and only needed here

    step = float(ml_dtypes.finfo(found.dtype).eps)
    dtype = accumulator(found.dtype)
    tolerance = step**0.5 if dtype == found.dtype else 2 * step
    with np.errstate(all="ignore"):
        return np.asarray(
            ~np.isclose(found.astype(dtype), expected.astype(dtype), tolerance, 0, True)
        )


def _block(tiling: Tiling, buffer: Bytes, block: int) -> LocalBlock:
    where = tiling.indices[block % len(tiling.indices)]
    shape = [part.stop - part.start for part in where]
    return LocalBlock(np.ndarray(shape, tiling.dtype, buffer, tiling.offsets[block]), where)


def _record(op: Operation, operands: Sequence[ShardedArray], result: ShardedArray) -> None:
    """The work of the busiest device, which has the largest block of everything."""
    lengths = {
        label: length
        for labels, x in zip(op.inputs, operands, strict=True)
        for label, length in zip(labels, x._tiling.largest_block, strict=True)
        if label is not None
    }
    flops = op.flops * math.prod(lengths.values())
    if len(op.inputs) == 2 and op.flops == 2:
        record_kernel(op.name, result.mesh, _as_matmul(op, lengths), flops)
        return
    written = result._tiling.tile_bytes
    distinct = {id(x): x._tiling.tile_bytes for x in operands}
    read = written if op.selects else sum(distinct.values())
    record_kernel(op.name, result.mesh, MemoryBound(read + written), flops)


def _as_matmul(op: Operation, lengths: Mapping[Hashable, int]) -> Matmul:
    """Any contraction of two operands is a batch of products, once its labels are grouped."""
    left, right = (set(labels) - {None} for labels in op.inputs)
    shared = left & right
    kept = set(op.output)
    parts = left - shared, right - shared, shared - kept, shared & kept
    m, n, k, batch = (math.prod(lengths[label] for label in part) for part in parts)
    return Matmul(m, n, k, op.dtype, batch)
