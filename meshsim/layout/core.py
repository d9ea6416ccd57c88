"""The Layout type, and the operations that only rearrange its modes."""

import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any, TypeAlias, TypeGuard, overload

import numpy as np
from numpy.typing import NDArray

from meshsim.errors import LayoutError
from meshsim.layout.coordinates import crd2idx, slice_
from meshsim.layout.int_tuple import (
    Coordinate,
    IntTuple,
    as_tuple,
    checked,
    flatten,
    has_none,
    match_structure,
    suffix_product,
)
from meshsim.support.display import picture

Mode: TypeAlias = tuple[int, int]  # an extent and its stride
Profile: TypeAlias = "Layout | int | tuple[Profile, ...] | None"


class LayoutBase:
    """What `is_layout` looks for."""


@dataclass(frozen=True, init=False, repr=False)
class Layout(LayoutBase):
    """A function from the coordinates of `shape` to indices: their inner product with `stride`.

    Call it with a coordinate, or with one integer, which is a row-major position. None in a
    coordinate keeps that mode, and gives a layout. Indexing and iterating give its modes.

    Args:
        shape: The extent of each mode. A mode may itself be a tuple of modes.
        stride: How far the index moves for one step in each mode, nested like `shape`. The
            default is row-major, as arrays are in NumPy and PyTorch.

    Raises:
        LayoutError: If either is not made of integers and tuples, they nest differently or over
            32 deep, or an extent is negative.

    Example:
        >>> layout = Layout((2, 3), (1, 2))
        >>> [layout(i) for i in range(6)]
        [0, 2, 4, 1, 3, 5]
        >>> layout(None, 1)
        Layout((2,), (1,))
    """

    shape: IntTuple
    stride: IntTuple

    def __init__(self, shape: IntTuple, stride: IntTuple | None = None) -> None:
        shape = checked(shape)
        stride = suffix_product(shape) if stride is None else checked(stride)
        if not match_structure(shape, stride):
            raise LayoutError(f"the shape {shape} and the stride {stride} do not nest alike.")
        if any(extent < 0 for extent in flatten(shape)):
            raise LayoutError(f"the shape {shape} has a negative extent.")
        object.__setattr__(self, "shape", shape)
        object.__setattr__(self, "stride", stride)

    @overload
    def __call__(self, *crd: IntTuple) -> int: ...
    @overload
    def __call__(self, *crd: Coordinate) -> "int | Layout": ...
    def __call__(self, *crd: Coordinate) -> "int | Layout":
        """The index of a coordinate or, if it has None in it, the layout of those modes."""
        whole = crd[0] if len(crd) == 1 else crd
        if has_none(whole):
            return slice_and_offset(whole, self)[0]
        return crd2idx(whole, self.shape, self.stride)

    def __len__(self) -> int:
        return len(as_tuple(self.shape))

    def __getitem__(self, i: int) -> "Layout":
        return Layout(as_tuple(self.shape)[i], as_tuple(self.stride)[i])

    def __iter__(self) -> Iterator["Layout"]:
        return map(Layout, as_tuple(self.shape), as_tuple(self.stride))

    def size(self) -> int:
        """Count the coordinates.

        Returns:
            The product of the extents.
        """
        return math.prod(flatten(self.shape))

    def cosize(self) -> int:
        """Measure the room that the indices take.

        Returns:
            The length of the range from the lowest index to the highest, or 0 if there are none.
        """
        span = sum((extent - 1) * abs(stride) for extent, stride in modes_of(self))
        return span + 1 if self.size() else 0

    def __str__(self) -> str:
        return f"{self.shape}:{self.stride}"

    def __repr__(self) -> str:
        return f"Layout({self.shape}, {self.stride})"

    def _repr_png_(self) -> bytes:
        return picture("layout", self)


def is_layout(x: object) -> TypeGuard[Layout]:
    """Tell a layout from a shape.

    Args:
        x: Any value.

    Returns:
        Whether it is a `LayoutBase`, as every `Layout` is.
    """
    return isinstance(x, LayoutBase)


def as_layout(x: Layout | IntTuple) -> Layout:
    """A layout itself, or the row-major layout of a shape."""
    return x if isinstance(x, Layout) else Layout(x)


def modes_of(layout: Layout) -> list[Mode]:
    """The flattened modes, slowest first."""
    return list(zip(flatten(layout.shape), flatten(layout.stride), strict=True))


def indices_of(layout: Layout, dtype: type = np.int64) -> NDArray[Any]:
    """layout(0), layout(1), ... as one array."""
    indices: NDArray[Any] = np.zeros(1, dtype)
    for extent, stride in modes_of(layout):
        indices = np.add.outer(indices, np.arange(extent, dtype=dtype) * stride).ravel()
    return indices


def merge_modes(modes: Iterable[Mode]) -> Layout:
    """The layout with the fewest modes that maps positions as `modes` do."""
    merged: list[Mode] = []
    for extent, stride in modes:
        if extent == 1:
            continue
        if merged and merged[-1][1] == extent * stride:
            extent *= merged.pop()[0]
        merged.append((extent, stride))
    if len(merged) > 1:
        return Layout(*zip(*merged, strict=True))
    return Layout(*merged[0]) if merged else Layout(1, 0)


def by_mode(
    operation: Callable[[Layout, Any], Layout], layout: Layout, arguments: tuple[Any, ...]
) -> Layout:
    """Apply `operation` to the leading modes, one argument each, and keep the other modes."""
    flatten(arguments)  # refuses nesting past the limit before recursing into it
    modes = list(as_layout(layout))
    if len(arguments) > len(modes):
        raise LayoutError(f"{arguments} has {len(arguments)} modes; {layout} has {len(modes)}.")
    return make_layout([*map(operation, modes, arguments), *modes[len(arguments) :]])


def make_layout(*layouts: Layout | Iterable[Layout]) -> Layout:
    """Put layouts side by side.

    Args:
        *layouts: The modes, slowest first, passed one by one or as one iterable.

    Returns:
        A layout with one mode for each.

    Raises:
        LayoutError: If one of them is no layout.

    Example:
        >>> print(make_layout(Layout(2, 1), Layout((3, 4), (8, 2))))
        (2, (3, 4)):(1, (8, 2))
    """
    only = layouts[0] if len(layouts) == 1 else None
    given = only if isinstance(only, Iterable) and not is_layout(only) else layouts
    modes = []
    for mode in given:
        if not is_layout(mode):
            raise LayoutError(f"make_layout takes layouts, not {mode!r}.")
        modes.append(mode)
    return Layout(tuple(mode.shape for mode in modes), tuple(mode.stride for mode in modes))


def size(layout: Layout | IntTuple) -> int:
    """Count the coordinates of a layout or a shape.

    Args:
        layout: A layout, or only its shape.

    Returns:
        The product of the extents.

    Example:
        >>> size((2, (3, 4)))
        24
    """
    return as_layout(layout).size()


def cosize(layout: Layout) -> int:
    """Measure the room that a layout's indices take, with the gaps between them.

    Args:
        layout: Its strides may be negative.

    Returns:
        The length of the range from its lowest index to its highest, or 0 if it is empty.

    Example:
        >>> cosize(Layout(4, 2))  # 0, 2, 4, 6
        7
    """
    return as_layout(layout).cosize()


def coalesce(layout: Layout, profile: Profile = None) -> Layout:
    """Write a layout with the fewest modes. Law: `result(i) == layout(i)`.

    Args:
        layout: The one to simplify.
        profile: A tuple keeps the modes apart, and coalesces within each that it has an entry
            for. Only its nesting counts. By default all modes may merge.

    Returns:
        The same function, without modes of extent 1 or modes that continue one another.

    Raises:
        LayoutError: If `profile` has more modes than the layout.

    Example:
        >>> print(coalesce(Layout((2, 1, 4), (4, 9, 1))))
        8:1
    """
    if isinstance(profile, tuple):
        return by_mode(coalesce, layout, profile)
    return merge_modes(modes_of(as_layout(layout)))


def filter(layout: Layout, profile: Profile = None) -> Layout:
    """Drop the modes of stride 0, and coalesce. Law: the set of indices stays the same.

    Args:
        layout: One that may repeat its indices, as a replicated array's does.
        profile: A tuple filters mode by mode, as for `coalesce`.

    Returns:
        The layout without those repeats.

    Raises:
        LayoutError: If `profile` has more modes than the layout.

    Example:
        >>> print(filter(Layout((2, 3), (0, 1))))
        3:1
    """
    if isinstance(profile, tuple):
        return by_mode(filter, layout, profile)
    modes = modes_of(as_layout(layout))
    return merge_modes((extent, stride) for extent, stride in modes if stride or not extent)


def slice_and_offset(crd: Coordinate, layout: Layout) -> tuple[Layout, int]:
    """Fix some modes of a layout, and keep the others.

    Args:
        crd: A coordinate with None for each mode to keep.
        layout: The one to slice.

    Returns:
        The layout of the kept modes, and the index that the fixed ones add.

    Raises:
        LayoutError: If the coordinate does not nest like the layout.

    Example:
        >>> slice_and_offset((1, None), Layout((2, 3)))
        (Layout((3,), (1,)), 3)
    """
    kept = Layout(slice_(crd, layout.shape), slice_(crd, layout.stride))
    return kept, crd2idx(crd, layout.shape, layout.stride)


def mirror(layout: Layout) -> Layout:
    """Reverse the modes at every depth, which converts to and from column-major CuTe.

    Args:
        layout: One in either convention.

    Returns:
        The same in the other convention.

    Example:
        >>> print(mirror(Layout((2, (3, 4)), (1, (2, 6)))))
        ((4, 3), 2):((6, 2), 1)
    """
    layout = as_layout(layout)
    if not isinstance(layout.shape, tuple):
        return layout
    return make_layout([mirror(mode) for mode in layout][::-1])
