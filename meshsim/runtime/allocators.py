"""A caching allocator like PyTorch's for CUDA, to tell how much memory it would reserve.

It takes segments from the driver and keeps them. A request gets the smallest free piece that holds
it, and freed neighbours join again. Each stream has its own pools, of small and of large pieces.
"""

import bisect
from collections import defaultdict
from dataclasses import dataclass
from typing import TypeAlias

GRAIN = 512  # every size is rounded up to a multiple of this

_MIB = 2**20
_SMALL = _MIB
_SMALL_SEGMENT = 2 * _MIB
_MEDIUM = 10 * _MIB
_MEDIUM_SEGMENT = 20 * _MIB

Pool: TypeAlias = list[tuple[int, int, "Piece"]]  # the free pieces, by size and then by address


@dataclass(eq=False)
class Piece:
    pool: Pool
    address: int
    size: int
    is_free: bool = False
    before: "Piece | None" = None
    after: "Piece | None" = None


def rounded(nbytes: int, grain: int = GRAIN) -> int:
    return -(-nbytes // grain) * grain


class CachingAllocator:
    """`reserved` is what it has taken from the driver, and `peak` the most that that has been.

    >>> allocator = CachingAllocator(capacity=2**30)
    >>> allocator.give_back(allocator.take(30 * 2**20, "compute"))
    >>> _ = allocator.take(25 * 2**20, "compute"), allocator.take(25 * 2**20, "side")
    >>> allocator.reserved // 2**20
    56
    """

    def __init__(self, capacity: int) -> None:
        self.reserved = 0
        self.peak = 0
        self._end = 0
        self._capacity = capacity
        self._pools: dict[tuple[str, bool], Pool] = defaultdict(list)

    def take(self, size: int, stream: str) -> Piece:
        pool = self._pools[stream, size <= _SMALL]
        at = bisect.bisect_left(pool, (size,))
        piece = pool.pop(at)[2] if at < len(pool) else self._new_segment(pool, size)
        piece.is_free = False
        if (left := piece.size - size) > (0 if size <= _SMALL else _SMALL):
            rest = Piece(pool, piece.address + size, left, True, piece, piece.after)
            if piece.after:
                piece.after.before = rest
            piece.size = size
            piece.after = rest
            bisect.insort(pool, (rest.size, rest.address, rest))
        return piece

    def give_back(self, piece: Piece) -> None:
        for other in (piece.before, piece.after):
            if other and other.is_free:
                del piece.pool[bisect.bisect_left(piece.pool, (other.size, other.address))]
                first, last = (other, piece) if other is piece.before else (piece, other)
                piece.address = first.address
                piece.size = piece.size + other.size
                piece.before = first.before
                piece.after = last.after
        if piece.before:
            piece.before.after = piece
        if piece.after:
            piece.after.before = piece
        piece.is_free = True
        bisect.insort(piece.pool, (piece.size, piece.address, piece))

    def empty_cache(self) -> None:
        """Return the segments of which nothing is in use."""
        for pool in self._pools.values():
            self.reserved -= sum(
                size for size, _, piece in pool if not (piece.before or piece.after)
            )
            pool[:] = [entry for entry in pool if entry[2].before or entry[2].after]

    def _new_segment(self, pool: Pool, size: int) -> Piece:
        if size <= _SMALL:
            size = _SMALL_SEGMENT
        elif size < _MEDIUM:
            size = _MEDIUM_SEGMENT
        else:
            size = rounded(size, _SMALL_SEGMENT)
        if self.reserved + size > self._capacity:
            self.empty_cache()
        self.reserved = self.reserved + size
        self._end = self._end + size
        self.peak = max(self.peak, self.reserved)
        return Piece(pool, self._end - size, size)
