"""The arrays that a call takes, and those that it fills."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from meshsim.errors import ShardingError
from meshsim.runtime.dataless import PLACEHOLDER, is_dataless
from meshsim.runtime.signatures import Array, Out
from meshsim.support.memory import as_native

# Small arrays of these need no checks, which would take longer than the call.
_PLAIN = frozenset(map(np.dtype, "?bhilBHILefdFD"))
_SMALL = 2**20


class LocalBuffers(tuple[Array, ...]):
    """Several arrays of one rank that take part in one call, in place, as in Caffe2.

    Args:
        arrays: Writable arrays of one shape and dtype. Each counts as one more contribution.

    Raises:
        ShardingError: If there are none, one is read-only, or their shapes or dtypes differ.

    Example:
        >>> from meshsim import spmd
        >>> def program(comm):
        ...     a, b = np.array([1]), np.array([10])
        ...     comm.all_reduce(LocalBuffers([a, b]))
        ...     return a.item(), b.item()
        >>> spmd(program, 2)
        [(22, 22), (22, 22)]
    """

    __slots__ = ()

    def __new__(cls, arrays: Iterable[Array]) -> "LocalBuffers":
        buffers = [writable(array, "a local buffer") for array in arrays]
        if len({describe(buffer) for buffer in buffers}) != 1:
            found = ", ".join(map(describe, buffers[:8])) or "none"
            raise ShardingError(f"LocalBuffers takes arrays of one shape and dtype. Got {found}.")
        return super().__new__(cls, buffers)


def describe(array: Array) -> str:
    return f"{array.dtype.newbyteorder('=')}{list(array.shape)}"


def writable(out: object, what: str) -> Array:
    if not (isinstance(out, np.ndarray) and out.flags.writeable):
        found = "a read-only one" if isinstance(out, np.ndarray) else type(out).__name__
        raise ShardingError(f"{what} is written to, so must be a writable ndarray, not {found}.")
    return out


def array_of(x: object, call: str) -> Array:
    if type(x) is np.ndarray and x.dtype in _PLAIN and x.nbytes < _SMALL:
        return x
    if x is None or isinstance(x, LocalBuffers):
        raise ShardingError(
            f"{call} takes an array here, not {x if x is None else 'LocalBuffers'}."
        )
    if isinstance(x, np.ndarray) and is_dataless(x):
        return x
    return as_native(x, ShardingError)  # type: ignore[arg-type]


def arrays_of(x: object, call: str) -> list[Array]:
    """One array, or each of several local buffers."""
    if isinstance(x, LocalBuffers):
        return [array_of(each, call) for each in x]
    return [array_of(x, call)]


def pieces_of(xs: Any, count: int, call: str) -> list[Array]:
    """One array for each rank, all of one dtype. An empty list of numbers has no dtype to keep."""
    if not isinstance(xs, Iterable) or getattr(xs, "ndim", 1) == 0:
        raise ShardingError(f"{call} takes a list with one piece for each rank, not {xs!r}.")
    given = list(xs)
    if len(given) != count:
        way = "split" if len(given) % count == 0 else "array_split"
        raise ShardingError(
            f"{call} takes one piece for each of {count:,} ranks, but got {len(given):,}. "
            f"To cut an array, use np.{way}(x, {count})."
        )
    pieces = [array_of(each, call) for each in given]
    typed = [p for p, each in zip(pieces, given, strict=True) if p.size or hasattr(each, "dtype")]
    if len(dtypes := {piece.dtype for piece in typed or pieces}) > 1:
        names = " and ".join(sorted(map(str, dtypes)))
        raise ShardingError(f"the pieces of one {call} must have one dtype, not {names}.")
    dtype = dtypes.pop()
    return [piece.astype(dtype, copy=False) for piece in pieces]


def even_pieces(array: Array, count: int) -> list[Array]:
    """Views of a local buffer, one for each rank."""
    if not array.ndim or len(array) % count:
        raise ShardingError(
            f"a local buffer of shape {array.shape} cannot be cut into {count:,} equal pieces "
            "along its first dimension. Pad it, or pass a list of pieces."
        )
    return np.split(array, count)


def checked_out(out: object, pieces: int | None) -> Out:
    """A result of one array goes into one. One of `pieces` goes into a list, or end to end."""
    if pieces is None or not isinstance(out, Sequence):
        return writable(out, "out")
    if len(out) != pieces:
        raise ShardingError(f"out must be one array or a list of {pieces:,}, not of {len(out):,}.")
    return [writable(each, "out") for each in out]


def fits(array: Array, out: Array) -> bool:
    return array.shape == out.shape and (
        array.dtype is out.dtype or np.can_cast(array.dtype, out.dtype, "equiv")
    )


def fill(out: Out, result: Array | list[Array]) -> None:
    """Copy a result that is known to fit. One array goes into each of several local buffers."""
    if isinstance(out, np.ndarray) and isinstance(result, np.ndarray):
        if not is_dataless(out):
            out[...] = PLACEHOLDER if is_dataless(result) else result
    elif isinstance(out, np.ndarray) and isinstance(result, list):
        flat = [piece.reshape(-1) for piece in result]
        if out.flags.c_contiguous:
            np.concatenate(flat, out=out.reshape(-1))
        else:
            out[...] = np.concatenate(flat).reshape(out.shape)
    else:
        targets = leaves(out)
        sources = result if isinstance(result, list) else [result] * len(targets)
        for target, source in zip(targets, sources, strict=True):
            fill(target, source)


def leaves(data: Any) -> list[Array]:
    """The arrays in an array, or in nested lists of them."""
    if isinstance(data, list | tuple):
        return [leaf for each in data for leaf in leaves(each)]
    return [data] if isinstance(data, np.ndarray) else []


def copy_of(data: Any) -> Any:
    """Of an array, or of nested lists of them. A dataless one has nothing to copy."""
    if isinstance(data, list):
        return [copy_of(each) for each in data]
    return data.copy() if isinstance(data, np.ndarray) and not is_dataless(data) else data
