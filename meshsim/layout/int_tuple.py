"""Integer tuples: an integer, or a tuple of integer tuples. Shapes and strides are made of them."""

import math
import numbers
from abc import ABC
from collections.abc import Iterator
from typing import Any, TypeAlias, TypeGuard

from meshsim.errors import LayoutError

IntTuple: TypeAlias = int | tuple["IntTuple", ...]
Coordinate: TypeAlias = int | tuple["Coordinate", ...] | None

MAX_DEPTH = 32


class Integer(ABC):  # noqa: B024 (it exists for isinstance alone)
    """Matches Python's and NumPy's integers, but not bool."""

    @classmethod
    def __subclasshook__(cls, other: type) -> bool:
        return other is not bool and issubclass(other, numbers.Integral)


def is_int(x: object) -> TypeGuard[int]:
    """Tell whether a value can be a leaf of an integer tuple.

    Args:
        x: Any value.

    Returns:
        Whether it is one of Python's or NumPy's integers, other than a bool.
    """
    return type(x) is int or isinstance(x, Integer)


def is_tuple(x: object) -> TypeGuard[tuple[Any, ...]]:
    """Tell whether a value has modes.

    Args:
        x: Any value.

    Returns:
        Whether it is a tuple. A list is not.
    """
    return isinstance(x, tuple)


def deeper(depth: int) -> int:
    """One more level of nesting, within the limit."""
    if depth >= MAX_DEPTH:
        raise LayoutError(f"tuples may nest at most {MAX_DEPTH} deep.")
    return depth + 1


def checked(x: object, depth: int = 0) -> IntTuple:
    """`x` with plain ints at its leaves, if it is an integer tuple."""
    if isinstance(x, tuple):
        depth = deeper(depth)
        return tuple([checked(item, depth) for item in x])
    if not is_int(x):
        raise LayoutError(f"expected an integer or a tuple, not the {type(x).__name__} {x!r}.")
    return int(x)


def paired(caller: str, *tuples: Any) -> Iterator[tuple[Any, ...]]:
    """Zip tuples that must be of one length."""
    for x in tuples:
        flatten(x)  # refuses nesting past the limit before the caller recurses into it
    if not all(is_tuple(x) and len(x) == len(tuples[0]) for x in tuples):
        shown = " and ".join(map(repr, tuples))
        raise LayoutError(f"{caller} needs tuples that nest alike, and {shown} do not.")
    return zip(*tuples, strict=True)


def _leaves(x: Any, depth: int) -> tuple[Any, ...]:
    if not isinstance(x, tuple):
        return (x,)
    depth = deeper(depth)
    leaves: list[Any] = []
    for item in x:
        if isinstance(item, tuple):
            leaves += _leaves(item, depth)
        else:
            leaves.append(item)
    return tuple(leaves)


def as_tuple(x: IntTuple) -> tuple[IntTuple, ...]:
    """List the modes of an integer tuple.

    Args:
        x: An integer counts as one mode.

    Returns:
        `x` itself if it is a tuple, else a tuple of `x` alone.
    """
    return x if isinstance(x, tuple) else (x,)


def flatten(t: IntTuple) -> tuple[int, ...]:
    """Remove the nesting.

    Args:
        t: An integer, or tuples up to 32 deep.

    Returns:
        The leaves, in order.

    Example:
        >>> flatten((2, (3, (4,))))
        (2, 3, 4)
    """
    return _leaves(t, 0)


def has_none(a: Coordinate) -> bool:
    """Tell whether a coordinate is a slice.

    Args:
        a: The coordinate, nested or not.

    Returns:
        Whether any leaf is None.
    """
    return any(leaf is None for leaf in _leaves(a, 0))


def match_structure(a: IntTuple, b: IntTuple) -> bool:
    """Tell whether two integer tuples could be a shape and its stride.

    Args:
        a: One of them.
        b: The other.

    Returns:
        Whether they nest alike, with integers at their leaves.
    """
    if isinstance(a, tuple) and isinstance(b, tuple):
        return len(a) == len(b) and all(
            match_structure(x, y) for x, y in paired("match_structure", a, b)
        )
    return is_int(a) and is_int(b)


def signum(a: int) -> int:
    """Take the sign of a number.

    Args:
        a: The number, such as a stride.

    Returns:
        -1, 0 or 1.
    """
    return int(a > 0) - int(a < 0)


def product(a: IntTuple) -> int:
    """Multiply all the leaves.

    Args:
        a: An integer tuple, such as a shape.

    Returns:
        Their product, which is 1 if there are none.

    Raises:
        LayoutError: If a leaf is no integer.
    """
    return math.prod(flatten(checked(a)))


def tuple_max(a: IntTuple) -> int:
    """Find the largest leaf.

    Args:
        a: An integer tuple, such as a shape.

    Returns:
        That leaf, from any depth.

    Raises:
        LayoutError: If there is no leaf.
    """
    if not (leaves := flatten(a)):
        raise LayoutError(f"tuple_max needs at least one integer, and {a} has none.")
    return max(leaves)


def inner_product(a: IntTuple, b: IntTuple) -> int:
    """Multiply matching leaves, and add the products up.

    Args:
        a: An integer tuple, such as a coordinate.
        b: One that nests alike, such as a stride.

    Returns:
        The sum.

    Raises:
        LayoutError: If they do not nest alike.
    """
    if is_int(a) and is_int(b):
        return a * b
    return sum(inner_product(x, y) for x, y in paired("inner_product", a, b))


def elem_scale(a: IntTuple, b: IntTuple) -> IntTuple:
    """Multiply each leaf of `a` by the product of what stands in its place in `b`.

    Args:
        a: The integer tuple to scale.
        b: The factors. It may nest deeper than `a`.

    Returns:
        The products, nested like `a`.

    Raises:
        LayoutError: If `b` lacks the nesting of `a`.

    Example:
        >>> elem_scale((2, 3), (10, (4, 5)))
        (20, 60)
    """
    if isinstance(a, tuple):
        return tuple(elem_scale(x, y) for x, y in paired("elem_scale", a, b))
    return a * product(b)


def shape_div(a: IntTuple, b: IntTuple) -> IntTuple:
    """Divide a shape, using up its modes from the left.

    Args:
        a: The shape.
        b: The divisor. A tuple divides mode by mode.

    Returns:
        What is left of each extent, nested like `a`.

    Raises:
        LayoutError: If neither of an extent and its divisor divides the other.

    Example:
        >>> shape_div((4, 6), 2), shape_div((4, 6), 8)
        ((2, 6), (1, 3))
    """
    if not isinstance(a, tuple):
        divisor = product(b)
        if divisor == 0 or (a % divisor and divisor % a):
            raise LayoutError(f"shape_div: neither of {a} and {divisor} divides the other.")
        return (a + divisor - 1) // divisor
    if isinstance(b, tuple):
        return tuple(shape_div(x, y) for x, y in paired("shape_div", a, b))
    quotients = []
    for mode in a:
        extent = product(mode)
        quotients.append(shape_div(mode, b))
        b = shape_div(b, extent)
    return tuple(quotients)


def suffix_product(a: IntTuple, init: IntTuple = 1) -> IntTuple:
    """Work out row-major strides.

    Args:
        a: The shape.
        init: The stride of the last mode; 1 leaves no gaps. A tuple gives one for each mode.

    Returns:
        For each leaf, `init` times the product of the leaves after it.

    Example:
        >>> suffix_product((2, (3, 4)))
        (12, (4, 1))
    """
    if isinstance(init, tuple):
        return tuple(suffix_product(x, y) for x, y in paired("suffix_product", a, init))
    if not isinstance(a, tuple):
        return init
    return tuple(suffix_product(mode, init * product(a[i + 1 :])) for i, mode in enumerate(a))
