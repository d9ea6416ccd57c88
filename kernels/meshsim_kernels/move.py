"""The copy kernel: nests of strided loops over bytes, so one compilation serves every dtype.

A nest is an array of rows (extent, source stride, target stride), outermost loop first, under a
first row of (bytes in each contiguous run, source offset, target offset).
"""

import numpy as np

from meshsim_kernels.jit import Bytes, Ints, helper, lean_kernel
from meshsim_kernels.stores import STREAM_FROM_BYTES, finish_streaming, memcpy, stream
from meshsim_kernels.threads import run_in_parts

LONG_RUN = 256  # bytes; anything shorter wastes much of the cache lines that it touches


@helper
def _copy_runs(target: int, source: int, run: int, count: int, loop: Ints) -> None:
    source_stride, target_stride = loop[1], loop[2]
    for i in range(count):
        memcpy(target + i * target_stride, source + i * source_stride, run)


@helper
def _sweep(target: int, source: int, run: int, count: int, loop: Ints, large: bool) -> None:
    """The innermost loop. With a constant length, memcpy compiles to one load and one store."""
    if large and run >= LONG_RUN:
        for i in range(count):
            stream(target + i * loop[2], source + i * loop[1], run)
    elif run == 1:
        _copy_runs(target, source, 1, count, loop)
    elif run == 2:
        _copy_runs(target, source, 2, count, loop)
    elif run == 4:
        _copy_runs(target, source, 4, count, loop)
    elif run == 8:
        _copy_runs(target, source, 8, count, loop)
    else:
        _copy_runs(target, source, run, count, loop)


@lean_kernel
def _copy_nests(source: Bytes, target: Bytes, nests: Ints, part: int, parts: int) -> None:
    for nest in nests:
        run = nest[0, 0]
        inner = nest[-1]
        runs = 1
        for loop in range(1, len(nest)):
            runs *= nest[loop, 0]
        position = runs * part // parts
        stop = runs * (part + 1) // parts
        skip = 0
        if runs < 16 * parts:  # too few to share out evenly, so each thread takes a part of each
            position = 0
            stop = runs
            skip = run * part // parts
            run = run * (part + 1) // parts - skip
        while position < stop:
            read = np.int64(source.ctypes.data) + nest[0, 1] + skip
            write = np.int64(target.ctypes.data) + nest[0, 2] + skip
            rest = position
            for loop in range(len(nest) - 1, 0, -1):
                rest, index = divmod(rest, nest[loop, 0])
                read += index * nest[loop, 1]
                write += index * nest[loop, 2]
            count = min(inner[0] - position % inner[0], stop - position)
            _sweep(write, read, run, count, inner, len(target) >= STREAM_FROM_BYTES)
            position += count
    finish_streaming()


def copy(source: Bytes, target: Bytes, nests: Ints) -> None:
    """Run `nests`, an array of nests that each have at least one loop. No bounds are checked."""
    run_in_parts(_copy_nests, len(target), source, target, nests)
