"""The loops that copy an array from one tiling to another.

Along each dimension, one tiling must cut the other's blocks further. Then a region whose blocks are
all alike has a layout in the source and one of the same shape in the target, and the two together
are a loop nest for the copy kernel. Evenly cut arrays are a single region.
"""

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from meshsim.arrays.tiling import Tiling
from meshsim.layout import Layout, make_layout
from meshsim.layout.core import modes_of
from meshsim.sharding.cuts import Level, even_regions
from meshsim.topology.network import Ints
from meshsim_kernels.move import LONG_RUN

# How many runs a tile has along its inner side. Short ones must stay in the cache until their lines
# are used up. Long ones are each a stream, and the prefetcher can follow only so many.
_SHORT_RUNS_A_TILE = 128
_LONG_RUNS_A_TILE = 8


class CopyLoop(NamedTuple):
    extent: int
    source: int  # strides, in bytes
    target: int


def retile_nests(source: Tiling, target: Tiling) -> Ints:
    """Nests for the copy kernel. Both tilings have the same number of pieces."""
    finer = [max(a, b, key=len) for a, b in zip(source.cuts, target.cuts, strict=True)]
    regions = [
        even_regions(n, source.sizes(axes)) for n, axes in zip(source.shape, finer, strict=True)
    ]
    nests: list[list[CopyLoop]] = []
    for region in itertools.product(*regions) if source.nbytes else ():
        read, read_at = _region_layout(source, region)
        write, write_at = _region_layout(target, region)
        loops = [
            CopyLoop(n, a, b)
            for (n, a), (_, b) in zip(modes_of(read), modes_of(write), strict=True)
        ]
        nests += _cache_blocked(CopyLoop(1, read_at, write_at), _merged(loops))
    depth = max(map(len, nests), default=2)
    padded = [
        [head, *[CopyLoop(1, 0, 0)] * (depth - 1 - len(loops)), *loops] for head, *loops in nests
    ]
    return np.array(padded, np.int64).reshape(-1, depth, 3)


def _region_layout(tiling: Tiling, region: Sequence[tuple[Level, ...]]) -> tuple[Layout, int]:
    """Where the bytes of a region are: a layout, with a mode for each cut, and an offset."""
    shape = tiling.shape
    itemsize = tiling.dtype.itemsize
    block = [
        levels[len(axes) - 1].length if axes else size
        for size, axes, levels in zip(shape, tiling.cuts, region, strict=True)
    ]
    modes = [Layout(tiling.pieces, tiling.piece_bytes)]
    offset = 0
    for d, levels in enumerate(region):
        # A step along d passes a slice of this block or, between blocks, of all that follow it.
        within = math.prod(block[d + 1 :]) * itemsize
        between = math.prod(block[:d]) * math.prod(shape[d + 1 :]) * itemsize
        for depth, level in enumerate(levels):
            step = between if depth < len(tiling.cuts[d]) else within
            modes.append(Layout(level.chunks, level.length * step))
            offset += level.offset * step
        modes.append(Layout(levels[-1].length if levels else shape[d], within))
    return make_layout(*modes, Layout(itemsize)), offset


def _merged(loops: list[CopyLoop]) -> list[CopyLoop]:
    """Order the loops to write from start to end, and coalesce both layouts at once."""
    merged = [CopyLoop(1, 1, 1)]
    for loop in sorted((loop for loop in loops if loop.extent > 1), key=lambda loop: loop.target):
        inner = merged[-1]
        if (loop.source, loop.target) == (inner.extent * inner.source, inner.extent * inner.target):
            merged[-1] = inner._replace(extent=inner.extent * loop.extent)
        else:
            merged.append(loop)
    return merged[::-1]


def _cache_blocked(start: CopyLoop, loops: list[CopyLoop]) -> Iterator[list[CopyLoop]]:
    """If one loop reads in order and another writes in order, the copy is best done in tiles."""
    *outer, run = loops
    head = start._replace(extent=run.extent)
    reader = min(range(len(outer)), key=lambda i: outer[i].source, default=0)
    if reader >= len(outer) - 1:
        yield [head, *(outer or [CopyLoop(1, 0, 0)])]
        return
    tiled = outer.pop()
    other = outer.pop(reader)
    tile = _LONG_RUNS_A_TILE
    if run.extent < LONG_RUN:  # then the overhead of a short inner loop would show
        other, tiled = sorted([tiled, other])
        tile = _SHORT_RUNS_A_TILE
    tiles, rest = divmod(tiled.extent, tile)
    if tiles:
        across = CopyLoop(tiles, tile * tiled.source, tile * tiled.target)
        yield [head, *outer, across, other, tiled._replace(extent=tile)]
    if rest:
        done = tiles * tile
        head = CopyLoop(
            run.extent, head.source + done * tiled.source, head.target + done * tiled.target
        )
        yield [head, *outer, other, tiled._replace(extent=rest)]
