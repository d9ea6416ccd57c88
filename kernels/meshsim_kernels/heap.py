"""A binary heap of items by due time, in which an item's time can change."""

from typing import NamedTuple

import numpy as np

from meshsim_kernels.jit import Floats, Ints, helper


class Heap(NamedTuple):
    items: Ints  # by position; the first is the earliest
    due: Floats  # by position
    position: Ints  # by item; -1 if it is not in the heap
    size: Ints  # one element


def new_heap(items: int) -> Heap:
    return Heap(
        np.empty(items, np.int64), np.empty(items), np.full(items, -1), np.zeros(1, np.int64)
    )


@helper
def _put(heap: Heap, position: int, item: int, due: float) -> None:
    heap.items[position] = item
    heap.due[position] = due
    heap.position[item] = position


@helper
def set_due(heap: Heap, item: int, due: float) -> None:
    """Add an item, or move it."""
    position = heap.position[item]
    if position < 0:
        position = heap.size[0]
        heap.size[0] += 1
    while position > 0 and due < heap.due[(position - 1) >> 1]:
        parent = (position - 1) >> 1
        _put(heap, position, heap.items[parent], heap.due[parent])
        position = parent
    while 2 * position + 1 < heap.size[0]:
        child = 2 * position + 1
        if child + 1 < heap.size[0] and heap.due[child + 1] < heap.due[child]:
            child += 1
        if due <= heap.due[child]:
            break
        _put(heap, position, heap.items[child], heap.due[child])
        position = child
    _put(heap, position, item, due)


@helper
def pop(heap: Heap) -> int:
    """Remove the earliest item."""
    earliest = heap.items[0]
    last = heap.size[0] - 1
    heap.size[0] = last
    if last:
        heap.position[heap.items[last]] = 0
        set_due(heap, heap.items[last], heap.due[last])
    heap.position[earliest] = -1
    return int(earliest)
