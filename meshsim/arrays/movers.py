"""Functions from one tiling's buffer to a new buffer of another's.

All the thinking is done when one is made. A call allocates, and runs a kernel.
"""

import functools
from collections.abc import Callable
from typing import TypeAlias

import numpy as np

from meshsim.arrays.buffers import uninitialised, zeroed
from meshsim.arrays.retile import retile_nests
from meshsim.arrays.tiling import Tiling
from meshsim.topology.network import Ints
from meshsim_kernels.jit import Bytes
from meshsim_kernels.move import copy
from meshsim_kernels.reduce import reducer

Mover: TypeAlias = Callable[[Bytes], Bytes]


def _copier(nests: Ints, nbytes: int, allocate: Callable[[int], Bytes]) -> Mover:
    def move(source: Bytes) -> Bytes:
        target = allocate(nbytes)
        copy(source, target, nests)
        return target

    return move


@functools.lru_cache(maxsize=1024)
def retiler(source: Tiling, target: Tiling) -> Mover:
    """If the target has more pieces than the source, the others are zeros."""
    if target.pieces == source.pieces:
        return _copier(retile_nests(source, target), target.nbytes, uninitialised)
    first_piece = target.with_spec(target.spec.update(unreduced=source.spec.unreduced))
    return _copier(retile_nests(source, first_piece), target.nbytes, zeroed)


def block_copier(tiling: Tiling, sources: Ints, targets: Ints) -> Mover:
    """Block `targets[i]` takes the bytes of block `sources[i]`. The others are zeros."""
    nests = np.zeros((len(sources), 2, 3), np.int64)
    offsets = tiling.offsets
    nests[:, 0] = np.column_stack([np.diff(offsets)[sources], offsets[sources], offsets[targets]])
    nests[:, 1, 0] = 1
    return _copier(
        nests, tiling.nbytes, uninitialised if len(targets) == len(offsets) - 1 else zeroed
    )


def piece_groups(source: Tiling, axes: tuple[str, ...]) -> Ints:
    """The numbers of the pieces that a reduction over `axes` combines, a row for each result."""
    return source.with_spec(source.spec.update(partitions=())).groups(axes)


@functools.lru_cache(maxsize=1024)
def piece_reducer(source: Tiling, target: Tiling, axes: tuple[str, ...], op: str) -> Mover:
    """Reduce whole pieces, which are contiguous, and then retile what little is left."""
    reduced = source.with_spec(source.spec.update(unreduced=target.spec.unreduced))
    groups = piece_groups(source, axes)
    nbytes = reduced.nbytes
    reduce = reducer(source.dtype.name, op)

    def move(buffer: Bytes) -> Bytes:
        result = uninitialised(nbytes)
        reduce(buffer, result, groups)
        return result

    nests = retile_nests(reduced, target)
    if np.array_equal(nests[..., 1], nests[..., 2]):  # every byte would stay where it is
        return move
    retile = _copier(nests, nbytes, uninitialised)
    return lambda buffer: retile(move(buffer))
