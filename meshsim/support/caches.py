"""Remembering what has been worked out."""

import hashlib
from collections.abc import Callable, Hashable
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

Value = TypeVar("Value")

_MAX_REMEMBERED = 512


def remember(
    memo: dict[Hashable, Any], key: Hashable, make: Callable[[], Value], most: int = _MAX_REMEMBERED
) -> Value:
    """A cache that lives on its owner, so that it keeps no large topology alive.

    When it holds `most` values, it forgets them all.
    """
    value: Value | None = memo.get(key)
    if value is None:
        if len(memo) >= most:
            memo.clear()
        value = memo[key] = make()
    return value


def digest(array: NDArray[Any]) -> Hashable:
    """A short key for the contents of an array."""
    data = np.ascontiguousarray(array).data
    return hashlib.sha1(data, usedforsecurity=False).digest(), array.shape
