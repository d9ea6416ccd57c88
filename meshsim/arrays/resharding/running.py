"""Taking an array's data through the moves of a plan."""

from collections.abc import Iterator, Sequence

import numpy as np

from meshsim.arrays.movers import Mover, piece_reducer, retiler
from meshsim.arrays.resharding.moves import REDUCTIONS, Move
from meshsim.arrays.resharding.request import ReshardRequest
from meshsim.arrays.tiling import Tiling
from meshsim.support.memory import require_host_memory
from meshsim_kernels.jit import Bytes


def mover(request: ReshardRequest, moves: Sequence[Move]) -> Mover:
    movers = list(_movers(request, moves))
    if not moves and request.kept:
        movers = [_piece_sorter(request)]

    def move(buffer: Bytes) -> Bytes:
        for each in movers:
            buffer = each(buffer)
            buffer.setflags(write=False)  # the kernels are compiled to read such buffers
        return buffer

    return move


def _movers(request: ReshardRequest, moves: Sequence[Move]) -> Iterator[Mover]:
    """The first reduction adds up the pieces of all in one pass, in mesh order.

    The plan depends on the topology, and the bits of the result must not.
    """
    before = request.tiling_of(request.start)
    has_summed = False
    for move in moves:
        after = request.tiling_of(move.after)
        if has_summed or move.kind in REDUCTIONS:
            after = after.without_partials(request.pending(move.after))
        if move.kind in REDUCTIONS and not has_summed:
            axes = tuple(name for name in before.partial_axes if name not in after.partial_axes)
            yield piece_reducer(before, after, axes, "sum")
            has_summed = True
        elif move.kind == "zero_fill":
            yield retiler(before, _whole(before))
            yield _zero_filler(before, after)
            yield retiler(_whole(after), after)
        elif move.kind == "exchange":
            # Blocks need not nest, so on the host they go by way of whole pieces.
            yield retiler(before, _whole(before))
            if request.kept and not move.before.arrived:
                yield _piece_sorter(request)
            yield retiler(_whole(after), after)
        else:
            yield retiler(before, after)
        before = after


def _whole(tiling: Tiling) -> Tiling:
    return tiling.with_spec(tiling.spec.update(partitions=()))


def _piece_sorter(request: ReshardRequest) -> Mover:
    """Pieces lie in the order of their mesh's axes, which another mesh may have changed."""
    before = [request.kept[name] for name in request.sizes[0] if name in request.kept]
    order = [before.index(name) for name in request.sizes[1] if name in before]
    shape = (*(request.sizes[1][name] for name in before), request.source.piece_bytes)
    return lambda buffer: buffer.reshape(shape).transpose(*order, -1).ravel()


def _zero_filler(before: Tiling, after: Tiling) -> Mover:
    """Between whole pieces. Each element goes to the piece of the first device that holds it."""
    require_host_memory(after.nbytes, f"{after.pieces:,} partial sums of shape {after.shape}")
    axes = after.partial_axes
    # The dimensions are the unreduced axes, the array's own, and the bytes of an element.
    grid = np.indices((*after.sizes(axes), *after.shape, 1), sparse=True)
    holder = dict.fromkeys(axes, np.zeros((), np.int64))
    for d, cuts in enumerate(before.cuts):
        block = np.searchsorted(before.ends[d], grid[len(axes) + d], "right")
        for i, name in enumerate(cuts):
            holder[name] = block // before.count(cuts[i + 1 :]) % before.mesh_shape[name]
    new = [name not in before.partial_axes for name in axes]
    pieces = [1 if is_new else size for is_new, size in zip(new, after.sizes(axes), strict=True)]

    def fill(buffer: Bytes) -> Bytes:
        filled = buffer.reshape(*pieces, *after.shape, after.dtype.itemsize)
        for i in np.flatnonzero(new):
            filled = filled * (grid[i] == holder[axes[i]])
        return filled.ravel()

    return fill
