"""Composition: the layout that applies one layout to the indices of another."""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from meshsim.errors import LayoutError
from meshsim.layout.core import (
    Layout,
    Mode,
    Profile,
    as_layout,
    by_mode,
    coalesce,
    indices_of,
    make_layout,
    merge_modes,
    modes_of,
)

MAX_ENUMERATED = 2**22


def composition(outer: Layout, inner: Profile) -> Layout:
    """Apply one layout to the indices of another. Law: `result(i) == outer(inner(i))`.

    Args:
        outer: The one applied last. Past its size, its first mode goes on.
        inner: The one applied first. An integer n means `n:1`, a tuple composes mode by mode,
            and None leaves its mode alone.

    Returns:
        A layout with a mode for each mode of `inner`.

    Raises:
        LayoutError: If no layout of that shape obeys the law, or telling would take a list of
            over 4,194,304 values.

    Example:
        >>> print(composition(Layout((2, 10), (4, 16)), Layout((4, 3), (5, 1))))
        ((2, 2), 3):((4, 80), 16)
    """
    outer = as_layout(outer)
    if inner is None:
        return outer
    if isinstance(inner, tuple):
        return by_mode(composition, outer, inner)
    inner = as_layout(inner)
    if inner.size() == 0:
        return inner
    if outer.size() == 0:
        raise LayoutError(f"cannot compose {outer} with {inner}: the first is empty.")

    radix = _radix(outer, inner)
    pieces = [_split_at_carries(mode, radix) for mode in modes_of(inner)]
    if _never_carries([piece for mode in pieces for piece in mode], radix):
        leaves = [
            merge_modes((extent, _evaluate(radix, step)) for extent, step in mode)
            for mode in pieces
        ]
    else:
        leaves = _fit_to_values(outer, inner, radix)
    return _nest_like(inner, leaves, outer)


def _radix(outer: Layout, inner: Layout) -> list[Mode]:
    """The modes of `outer`, read as the places of a mixed-radix number whose first is endless."""
    first, *rest = modes_of(outer) or [(1, 0)]
    overruns = inner.cosize() > outer.size() or any(step < 0 for _, step in modes_of(inner))
    if overruns and first[0] == 1:
        # Coalescing would drop the very mode that takes the overflow. Any extent keeps it.
        first = (2, first[1])
    return modes_of(merge_modes([first, *rest]))


def _digits(radix: list[Mode], position: Any) -> list[Any]:
    """A position as one digit for each place, the slowest first."""
    digits = []
    for extent, _ in reversed(radix[1:]):
        digits.append(position % extent)
        position = position // extent
    return [position, *reversed(digits)]


def _evaluate(radix: list[Mode], position: Any) -> Any:
    """The outer layout at a position, or at an array of them."""
    places = zip(_digits(radix, position), radix, strict=True)
    return sum(digit * stride for digit, (_, stride) in places)


def _split_at_carries(mode: Mode, radix: list[Mode]) -> list[Mode]:
    """Cut a mode where its steps roll over into the next place of the radix."""
    extent, step = mode
    pieces: list[Mode] = []
    place = 1
    for base, _ in reversed(radix[1:]):
        place *= base
        if step > 0 and place % step == 0:
            run = place // step
            if 1 < run < extent and extent % run == 0:
                pieces.insert(0, (run, step))
                extent = extent // run
                step = place
    return [(extent, step), *pieces]


def _never_carries(pieces: list[Mode], radix: list[Mode]) -> bool:
    """If no digit can overflow, digits add up, so the outer layout is linear on these modes."""
    highest = [0] * len(radix)
    for extent, step in pieces:
        for place, digit in enumerate(_digits(radix, step)):
            highest[place] += (extent - 1) * digit
    return all(digit < base for digit, (base, _) in zip(highest[1:], radix[1:], strict=True))


def _fit_to_values(outer: Layout, inner: Layout, radix: list[Mode]) -> list[Layout]:
    """Carries can cancel out, so before refusing, list the values and look for their layout."""
    refusal = f"cannot compose {outer} with {inner}: its steps carry from mode to mode"
    if inner.size() > MAX_ENUMERATED:
        raise LayoutError(f"{refusal}, and it has more than {MAX_ENUMERATED:,} values to check.")
    widest = inner.cosize() * outer.size() * max(1, *(abs(stride) for _, stride in radix))
    dtype = np.int64 if widest * inner.size() < 2**62 else object

    def values(layout: Layout) -> NDArray[Any]:
        return np.asarray(_evaluate(radix, indices_of(layout, dtype)))

    leaves = [_read_modes(values(Layout(*mode))) for mode in modes_of(inner)]
    wanted = values(inner)
    found = indices_of(make_layout(leaves), dtype)
    if len(wrong := np.flatnonzero(wanted != found)):
        at = int(wrong[0])
        raise LayoutError(
            f"{refusal}. Position {at} must give {wanted[at]}, but the strides that the other "
            f"positions fix give {found[at]}, so no layout of shape {inner.shape} fits."
        )
    return leaves


def _read_modes(values: NDArray[Any]) -> Layout:
    """The only coalesced layout that could list `values`. The caller checks that it does."""
    modes: list[Mode] = []
    while len(values) > 1:
        breaks = np.flatnonzero(np.diff(values) != values[1])
        run = int(breaks[0]) + 1 if len(breaks) else len(values)
        if len(values) % run:
            run = len(values)
        modes.insert(0, (run, int(values[1])))
        values = values[::run]
    return merge_modes(modes)


def _nest_like(inner: Layout, leaves: list[Layout], outer: Layout) -> Layout:
    """Put the composed leaves, which this uses up, in the places of the leaves of `inner`."""
    if isinstance(inner.shape, tuple):
        return make_layout([_nest_like(mode, leaves, outer) for mode in inner])
    leaf = leaves.pop(0)
    if inner.shape != 1:
        return leaf
    # Any stride is lawful on an extent of 1. This is the one that PyTorch gives.
    (_, first_stride), *rest = modes_of(coalesce(outer))
    first_place = math.prod(extent for extent, _ in rest)
    return Layout(1, -(-inner(1) // first_place) * first_stride)
