"""The one-pass reduction: rows of elements, combined in order and rounded once."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numba import carray
from numpy.typing import NDArray

from meshsim_kernels.arithmetic import arithmetic
from meshsim_kernels.jit import Bytes, Ints, kernel
from meshsim_kernels.stores import STREAM_FROM_BYTES, finish_streaming, pointer_to, stream
from meshsim_kernels.threads import run_in_parts

# Running totals for this many bytes of a row stay in the first-level cache.
_TILE_BYTES = 16384


@functools.cache
def _row_reducer(dtype: str, op: str) -> tuple[Callable[..., None], np.dtype[Any]]:
    """A kernel for this dtype and reduction alone, and the dtype that it sees elements as.

    Source row r starts `r * spacing` bytes after the start of `source`.
    """
    stored, wide, widen, combine, finish, narrow, _ = arithmetic(dtype, op)
    tile = _TILE_BYTES // np.dtype(wide).itemsize

    def reduce_rows(
        source: Bytes, spacing: int, target: NDArray[Any], groups: Ints, part: int, parts: int
    ) -> None:
        rows, count = groups.shape
        length = len(target) // rows
        totals, rounded = np.empty(min(tile, length), wide), np.empty(min(tile, length), stored)
        position = len(target) * part // parts
        stop = len(target) * (part + 1) // parts
        while position < stop:
            group = groups[position // length]
            column = position % length
            width = min(tile, length - column, stop - position)
            first = np.int64(source.ctypes.data) + column * target.itemsize
            # Reading four rows at a time keeps more memory requests in flight.
            for member in range(0, count - 3, 4):
                a = carray(pointer_to(first + group[member] * spacing), width, stored)
                b = carray(pointer_to(first + group[member + 1] * spacing), width, stored)
                c = carray(pointer_to(first + group[member + 2] * spacing), width, stored)
                d = carray(pointer_to(first + group[member + 3] * spacing), width, stored)
                for i in range(width):
                    total = combine(totals[i], widen(a[i])) if member else widen(a[i])
                    total = combine(combine(total, widen(b[i])), widen(c[i]))
                    totals[i] = combine(total, widen(d[i]))
            for member in range(count - count % 4, count):
                a = carray(pointer_to(first + group[member] * spacing), width, stored)
                for i in range(width):
                    totals[i] = combine(totals[i], widen(a[i])) if member else widen(a[i])
            result = rounded if target.nbytes >= STREAM_FROM_BYTES else target[position:]
            for i in range(width):
                result[i] = narrow(finish(totals[i], count))
            if target.nbytes >= STREAM_FROM_BYTES:
                stream(target[position:].ctypes.data, rounded.ctypes.data, width * target.itemsize)
            position += width
        finish_streaming()

    return kernel(reduce_rows, f"{dtype}_{op}"), np.dtype(stored)


def reducer(dtype: str, op: str) -> Callable[[Bytes, Bytes, Ints], None]:
    """A function of (source, target, groups), in which both buffers are rows of one length.

    Row `g` of the target becomes the reduction of the source rows `groups[g]`, from first to last.
    """
    compiled, stored = _row_reducer(dtype, op)

    def reduce(source: Bytes, target: Bytes, groups: Ints) -> None:
        row = len(target) // len(groups)
        run_in_parts(compiled, len(source), source, row, target.view(stored), groups)

    return reduce


def reduce_apart(rows: Sequence[NDArray[Any]], target: Bytes, dtype: str, op: str) -> None:
    """Reduce arrays where they lie. Each is contiguous and aligned, and as long as the target."""
    compiled, stored = _row_reducer(dtype, op)
    offsets = np.array([[row.ctypes.data for row in rows]], np.int64)
    offsets -= offsets[0, 0]
    first = rows[0].reshape(-1).view(np.uint8)
    first.setflags(write=False)
    run_in_parts(compiled, len(rows) * len(target), first, 1, target.view(stored), offsets)
