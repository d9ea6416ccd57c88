"""Arrays that have a shape and a dtype, but no values, and so take no memory.

All are views of one huge sparse file. Nothing is meant to touch it, and what does reads zeros.
"""

import math
import mmap
import tempfile
from collections.abc import Sequence
from typing import Any

import numpy as np

from meshsim.errors import OutOfMemoryError
from meshsim.runtime.signatures import Array
from meshsim.units import format_size

PLACEHOLDER = 1  # what stands for a value that nobody has: it can be divided by, and is finite

_LARGEST = 2**40

_sparse_file: list[Array] = []


def dataless(shape: Sequence[int], dtype: np.dtype[Any], offset: int = 0) -> Array:
    """An array with no values. Those at different offsets have different addresses.

    >>> x = dataless((2**20, 2**16), np.dtype("float32"))
    >>> x.nbytes, is_dataless(x[5:].ravel()), is_dataless(np.zeros(3))
    (274877906944, True, False)
    """
    if (nbytes := math.prod(shape) * dtype.itemsize) > _LARGEST:
        raise OutOfMemoryError(
            f"one array would take {format_size(nbytes)}, and the limit for one without values is "
            f"{format_size(_LARGEST)}. Shard it."
        )
    if not _sparse_file:
        with tempfile.TemporaryFile() as file:
            file.truncate(2 * _LARGEST)
            _sparse_file.append(np.frombuffer(mmap.mmap(file.fileno(), 0), np.uint8))
    start = offset % _LARGEST
    return _sparse_file[0][start : start + nbytes].view(dtype).reshape(shape)


def is_dataless(array: Array) -> bool:
    return bool(_sparse_file) and array.base is _sparse_file[0]
