"""`x[...]` and `take`."""

import numbers
from typing import Any

import numpy as np

from meshsim.arrays.array import ShardedArray
from meshsim.arrays.computing.apply import LocalBlock, apply
from meshsim.arrays.computing.joining import ArraySlice, join
from meshsim.arrays.computing.operation import (
    IndexingError,
    Operation,
    UnsupportedError,
    checked_dimension,
    on_one_mesh,
)
from meshsim.arrays.computing.shapes import reshape, view
from meshsim.support.memory import as_native
from meshsim_kernels.arithmetic import REDUCTIONS


def take(a: ShardedArray, indices: Any, axis: int | None = None) -> ShardedArray:
    """Along a dimension that is cut, each device looks up what it has and leaves zeros elsewhere.

    So the result is unreduced, as that of Megatron's vocabulary-parallel embedding is.
    """
    if axis is None:
        a = reshape(a, -1)
        axis = 0
    d = checked_dimension("take", a, axis)
    size = a.shape[d]
    a, positions = on_one_mesh("take", [a, _checked_indices(indices, d, size)])
    own = tuple(range(a.ndim))
    theirs = tuple(range(-positions.ndim, 0))
    op = Operation(
        "take",
        (own, theirs),
        (*own[:d], *theirs, *own[d + 1 :]),
        (*a.shape[:d], *positions.shape, *a.shape[d + 1 :]),
        a.dtype,
        linear_in=((0,),),
        whole=frozenset(() if a.dtype.name in REDUCTIONS else (d,)),
        selects=True,
    )

    def local(table: LocalBlock, wanted: LocalBlock) -> Any:
        held = table.where[d]
        data = table.data
        at = wanted.data.astype(np.int64) % size - held.start
        if data.shape[d] == size:
            return np.take(data, at, d)
        found = np.zeros((*data.shape[:d], *at.shape, *data.shape[d + 1 :]), data.dtype)
        here = (at >= 0) & (at < data.shape[d])
        found[(slice(None),) * d + (here,)] = np.take(data, at[here], d)
        return found

    return apply(op, [a, positions], local)


def _checked_indices(indices: Any, d: int, size: int) -> Any:
    if not isinstance(indices, ShardedArray):
        indices = as_native(indices, IndexingError)
        indices = indices if indices.size else indices.astype(np.int64)  # [] is float64
    if indices.dtype.kind not in "iu":
        raise UnsupportedError(
            f"indices must be integers, not {indices.dtype}. In place of a mask, use np.where."
        )
    if indices.size and not getattr(indices, "is_abstract", False):
        values = np.asarray(indices)
        for index in (int(values.min()), int(values.max())):
            _require_in_range(index, d, size)
    return indices


def _require_in_range(index: int, d: int, size: int) -> None:
    if not -size <= index < size:
        raise IndexingError(f"index {index} is outside dimension {d}, whose size is {size}.")


def _is_integer(entry: object) -> bool:
    return isinstance(entry, numbers.Integral) and not isinstance(entry, bool)


def getitem(x: ShardedArray, key: Any) -> ShardedArray:
    """Slices, integers, None, the ellipsis, and at most one array of integers."""
    entries = _spelled_out(x, key if isinstance(key, tuple) else (key,))
    by_dimension = [entry for entry in entries if entry is not None]
    for d, entry in enumerate(by_dimension):
        if _is_integer(entry):
            _require_in_range(int(entry), d, x.shape[d])
    # Dimensions that are not cut go first: they need no communication, and leave less to send.
    for d in sorted(range(x.ndim), key=lambda d: bool(x._tiling.cuts[d])):
        if _is_integer(entry := by_dimension[d]):
            x = take(x, [entry], d)
        elif isinstance(entry, slice) and _selection(entry, x.shape[d]) != range(x.shape[d]):
            x = join("slice", [ArraySlice(x, entry)], d)
    sizes = iter(zip(x.shape, x._tiling.cuts, strict=True))
    every = [((1, ()) if entry is None else next(sizes), entry) for entry in entries]
    kept = [(dimension, entry) for dimension, entry in every if not _is_integer(entry)]
    x = view(x, tuple(size for (size, _), _ in kept), [cuts for (_, cuts), _ in kept])
    for d, (_, entry) in enumerate(kept):
        if not isinstance(entry, slice | None):
            x = take(x, entry, d)
    return x


def _selection(entry: slice, size: int) -> range:
    try:
        return range(size)[entry]
    except (TypeError, ValueError) as cause:
        raise IndexingError(f"cannot index by {entry}: {cause}.") from None


def _spelled_out(x: ShardedArray, key: tuple[Any, ...]) -> list[Any]:
    """An entry for each dimension, and each None."""
    picks = [i for i, e in enumerate(key) if e is not ... and not isinstance(e, slice | None)]
    arrays = sum(not _is_integer(key[i]) for i in picks)
    if arrays > 1 or (arrays and picks[-1] - picks[0] >= len(picks)):
        raise UnsupportedError(
            "an index may have one array of integers, with any plain integers next to it. "
            "Index one dimension at a time, or use take."
        )
    ellipses = [i for i, entry in enumerate(key) if entry is ...]
    rest = x.ndim - sum(entry is not None and entry is not ... for entry in key)
    if rest < 0 or len(ellipses) > 1:
        raise IndexingError(
            f"an index for the shape {x.shape} may have {x.ndim} entries, "
            "besides None and one '...'."
        )
    at = ellipses[0] if ellipses else len(key)
    return [*key[:at], *[slice(None)] * rest, *key[at + 1 :]]
