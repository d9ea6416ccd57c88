"""Between the coordinates of a shape and indices. CuTe shortens the two words to crd and idx."""

from meshsim.errors import LayoutError
from meshsim.layout.int_tuple import Coordinate, IntTuple, is_int, paired, product, suffix_product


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
        return tuple(idx2crd(*mode) for mode in paired("idx2crd", idx, shape, stride))
    if isinstance(shape, tuple) or isinstance(stride, tuple):
        return tuple(idx2crd(idx, *mode) for mode in paired("idx2crd", shape, stride))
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
        return sum(crd2idx(*mode) for mode in paired("crd2idx", crd, shape, stride))
    if crd is None:
        return 0
    if not is_int(crd):
        raise LayoutError(f"a coordinate is made of integers and None, not {crd!r}.")
    if not isinstance(shape, tuple) and not isinstance(stride, tuple):
        return int(crd) * stride
    modes = list(paired("crd2idx", shape, stride))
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
    return tuple(crd2crd(*mode) for mode in paired("crd2crd", crd, dst_shape, sources))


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
        return tuple(kept for mode in paired("slice_", crd, trg) for kept in slice_(*mode))
    return (trg,) if crd is None else ()
