"""What a layout leaves out, and how to undo it."""

from typing import overload

from meshsim.errors import LayoutError, whole_number
from meshsim.layout.compose import composition
from meshsim.layout.core import Layout, Mode, as_layout, coalesce, make_layout, merge_modes
from meshsim.layout.int_tuple import IntTuple, flatten, suffix_product


def _by_stride(layout: Layout) -> list[tuple[int, int, int]]:
    """(stride, extent, step in position) of each mode that moves, smallest stride first."""
    steps = flatten(suffix_product(layout.shape))
    modes = zip(flatten(layout.stride), flatten(layout.shape), steps, strict=True)
    return sorted(mode for mode in modes if mode[1] != 1)


def gaps(layout: Layout) -> tuple[list[Mode], int]:
    """The modes that fit between those of `layout`, and the period at which both can repeat."""
    if layout.size() == 0:
        raise LayoutError(f"{layout} is empty, so it has no complement.")
    filling: list[Mode] = []
    period = 1
    for stride, extent, _ in _by_stride(layout):
        if stride == 0:
            continue
        if stride < period:
            raise LayoutError(
                f"{layout} has no complement: the stride {stride} is below {period}, "
                "where the modes of smaller stride end."
            )
        filling.insert(0, (stride // period, period))
        period = extent * stride
    return filling, period


def complement(layout: Layout | IntTuple, max_idx: int = 1) -> Layout:
    """Find the offsets at which copies of a layout fill the indices below `max_idx`.

    The law is that the offsets increase, no two copies meet, and the last reaches `max_idx - 1`.
    A gap that is too narrow for a whole copy stays open.

    Args:
        layout: The one to copy, or a shape.
        max_idx: How many indices to fill. By default only the layout's own gaps are filled.

    Returns:
        The layout of the offsets.

    Raises:
        LayoutError: If the layout is empty, its modes interleave, a stride is negative, or
            `max_idx` is below 1.

    Example:
        >>> print(complement(Layout(4, 2), 24))
        (3, 2):(8, 1)
    """
    layout = as_layout(layout)
    max_idx = whole_number(max_idx, "complement's max_idx", LayoutError)
    filling, period = gaps(layout)
    reach = layout.cosize() + merge_modes(filling).cosize() - 1
    repeats = 1 + max(0, -(-(max_idx - reach) // period))
    return merge_modes([(repeats, period), *filling])


@overload
def right_inverse(layout: None) -> None: ...
@overload
def right_inverse(layout: Layout | IntTuple) -> Layout: ...
def right_inverse(layout: Layout | IntTuple | None) -> Layout | None:
    """Find the positions of the indices 0, 1, 2, ... Law: `layout(result(i)) == i`.

    Args:
        layout: The one to invert, or a shape.

    Returns:
        A layout that stops at the first gap in the indices, or sooner if any repeat or are
        negative. None gives None.

    Example:
        >>> print(right_inverse(Layout((2, 4, 6), (4, 1, 8))))
        (6, 8):(1, 6)
    """
    if layout is None:
        return None
    if not isinstance(layout, Layout | tuple):
        return Layout(layout)
    layout = as_layout(layout)
    if layout.size() == 0:
        return Layout(0)
    modes: list[Mode] = []
    reached = 1
    for stride, extent, step in _by_stride(layout):
        if stride != reached:
            break
        modes.insert(0, (extent, step))
        reached *= extent
    return merge_modes(modes)


@overload
def left_inverse(layout: None) -> None: ...
@overload
def left_inverse(layout: Layout | IntTuple) -> Layout: ...
def left_inverse(layout: Layout | IntTuple | None) -> Layout | None:
    """Undo a layout. Law: `result(layout(i)) == i` for each `i` below the size of `layout`.

    Args:
        layout: One whose indices do not repeat, or a shape.

    Returns:
        The layout from each index back to its position. None gives None.

    Raises:
        LayoutError: If indices repeat or fall below zero. It may also refuse a layout whose
            strides do not each divide the next.

    Example:
        >>> print(left_inverse(Layout((2, 2), (3, 1))))
        (2, 3):(2, 1)
    """
    if not isinstance(layout, Layout) or layout.size() == 0:
        return right_inverse(layout)
    modes = _by_stride(layout)
    if modes and modes[0][0] <= 0:
        raise LayoutError(
            f"{layout} has no left inverse: with the stride {modes[0][0]}, "
            "its indices repeat or fall below zero."
        )
    for attempt in (_invert_with_complement, _invert_by_digits):
        try:
            inverse = attempt(layout)
            if coalesce(composition(inverse, layout)) == coalesce(Layout(layout.size())):
                return inverse
        except LayoutError:
            continue
    strides = [stride for stride, _, _ in modes]
    raise LayoutError(
        f"found no left inverse of {layout}: its modes overlap, "
        f"or its strides {strides} do not each divide the next."
    )


def _invert_with_complement(layout: Layout) -> Layout:
    """Fill the gaps, and invert the whole. This works when the gaps can be filled."""
    return right_inverse(make_layout(complement(layout), layout))


def _invert_by_digits(layout: Layout) -> Layout:
    """Read an index as a number whose places are the strides: each digit is a coordinate."""
    digits: list[Mode] = []
    place = 1
    step_of_place = 0
    for stride, _, step in _by_stride(layout):
        base = stride // place
        digits.insert(0, (base, step_of_place))
        place = place * base
        step_of_place = step
    return merge_modes([(max(2, -(-layout.cosize() // place)), step_of_place), *digits])
