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
    if is_int(x):
        return int(x)
    if not is_tuple(x):
        raise LayoutError(f"expected an integer or a tuple, not the {type(x).__name__} {x!r}.")
    return tuple(checked(item, deeper(depth)) for item in x)


def _paired(caller: str, *tuples: Any) -> Iterator[tuple[Any, ...]]:
    """Zip tuples that must be of one length."""
    for x in tuples:
        flatten(x)  # refuses nesting past the limit before the caller recurses into it
    if not all(is_tuple(x) and len(x) == len(tuples[0]) for x in tuples):
        shown = " and ".join(map(repr, tuples))
        raise LayoutError(f"{caller} needs tuples that nest alike, and {shown} do not.")
    return zip(*tuples, strict=True)


def _leaves(x: Any, depth: int) -> Iterator[Any]:
    if is_tuple(x):
        for item in x:
            yield from _leaves(item, deeper(depth))
    else:
        yield x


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
    return tuple(_leaves(t, 0))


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
            match_structure(x, y) for x, y in _paired("match_structure", a, b)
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
    return sum(inner_product(x, y) for x, y in _paired("inner_product", a, b))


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
        return tuple(elem_scale(x, y) for x, y in _paired("elem_scale", a, b))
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
        return tuple(shape_div(x, y) for x, y in _paired("shape_div", a, b))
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
        return tuple(suffix_product(x, y) for x, y in _paired("suffix_product", a, init))
    if not isinstance(a, tuple):
        return init
    return tuple(suffix_product(mode, init * product(a[i + 1 :])) for i, mode in enumerate(a))


def idx2crd(idx: IntTuple, shape: IntTuple, stride: IntTuple | None = None) -> IntTuple:
    """Find the coordinate of an index in a layout that has no gaps.

    Args:
        idx: The index. A tuple has one for each mode.
        shape: The layout's extents.
        stride: Its strides, which are row-major by default.

    Returns:
        The coordinate, nested like `shape`.

    Raises:
        LayoutError: If they do not nest alike, an extent is 0, or a longer mode has stride 0.

    Example:
        >>> idx2crd(5, (2, 3))
        (1, 2)
    """
    stride = suffix_product(shape) if stride is None else stride
    if isinstance(idx, tuple):
        return tuple(idx2crd(*mode) for mode in _paired("idx2crd", idx, shape, stride))
    if isinstance(shape, tuple) or isinstance(stride, tuple):
        return tuple(idx2crd(idx, *mode) for mode in _paired("idx2crd", shape, stride))
    if shape == 1:
        return 0
    if shape == 0 or stride == 0:
        raise LayoutError(f"idx2crd: an index gives no coordinate in the mode {shape}:{stride}.")
    return idx // stride % shape


def crd2idx(crd: Coordinate, shape: IntTuple, stride: IntTuple | None = None) -> int:
    """Find the index of a coordinate.

    Args:
        crd: The coordinate. None counts as 0, and an integer stands for a row-major position in
            its mode. What overflows goes to the first mode, which is treated as endless.
        shape: The layout's extents.
        stride: Its strides, which are row-major by default.

    Returns:
        The inner product of the full coordinate with the strides.

    Raises:
        LayoutError: If they do not nest alike, or the coordinate has a leaf of another type.

    Example:
        >>> crd2idx((1, 2), (2, 3))
        5
    """
    stride = suffix_product(shape) if stride is None else stride
    if isinstance(crd, tuple):
        return sum(crd2idx(*mode) for mode in _paired("crd2idx", crd, shape, stride))
    if crd is None:
        return 0
    if not is_int(crd):
        raise LayoutError(f"a coordinate is made of integers and None, not {crd!r}.")
    if not isinstance(shape, tuple) and not isinstance(stride, tuple):
        return int(crd) * stride
    modes = list(_paired("crd2idx", shape, stride))
    index = 0
    for mode_shape, mode_stride in reversed(modes[1:]):
        if product(mode_shape) == 0:
            raise LayoutError(f"the shape {shape} is empty, so it has no position {crd}.")
        crd, digit = divmod(crd, product(mode_shape))
        index += crd2idx(digit, mode_shape, mode_stride)
    return index + crd2idx(crd, *modes[0]) if modes else 0


def crd2crd(crd: IntTuple, dst_shape: IntTuple, src_shape: IntTuple | None = None) -> IntTuple:
    """Write a coordinate for another shape.

    Args:
        crd: The coordinate, or a row-major position.
        dst_shape: The shape to write it for.
        src_shape: The shape that it is in. It is needed only where a tuple becomes one integer.

    Returns:
        The coordinate of the same position, nested like `dst_shape`.

    Raises:
        LayoutError: If `src_shape` is needed and missing, the nesting does not match, or an
            integer is past an extent that is not nested.

    Example:
        >>> crd2crd(5, (2, 3)), crd2crd((1, 2), 6, (2, 3))
        ((1, 2), 5)
    """
    if not isinstance(crd, tuple):
        if not isinstance(dst_shape, tuple) and crd >= dst_shape:
            raise LayoutError(f"crd2crd: the coordinate {crd} is outside the extent {dst_shape}.")
        return idx2crd(crd, dst_shape) if isinstance(dst_shape, tuple) else crd
    if not isinstance(dst_shape, tuple):
        if src_shape is None:
            raise LayoutError(f"crd2crd needs src_shape to turn {crd} into one integer.")
        return crd2idx(crd, src_shape)
    by_mode = isinstance(src_shape, tuple) and len(src_shape) == len(crd)
    sources = src_shape if by_mode else (None,) * len(crd)
    return tuple(crd2crd(*mode) for mode in _paired("crd2crd", crd, dst_shape, sources))


def slice_(crd: Coordinate, trg: IntTuple) -> tuple[IntTuple, ...]:
    """Pick modes out of an integer tuple.

    Args:
        crd: A coordinate with None for each mode to keep.
        trg: The shape or stride to pick from.

    Returns:
        The parts of `trg` that stand where `crd` has None.

    Raises:
        LayoutError: If `trg` lacks the nesting of `crd`.

    Example:
        >>> slice_((0, (None, 1), None), (2, (3, 4), 5))
        (3, 5)
    """
    if isinstance(crd, tuple):
        return tuple(kept for mode in _paired("slice_", crd, trg) for kept in slice_(*mode))
    return (trg,) if crd is None else ()
