"""Dividing a layout into tiles, and repeating a tile into a larger layout.

A tiler is a layout, an integer n (which means n:1), None (which leaves a mode alone), or a tuple
of tilers, one for each leading mode.
"""

import math
from collections.abc import Callable

from meshsim.errors import LayoutError
from meshsim.layout.compose import composition
from meshsim.layout.core import (
    Layout,
    Profile,
    as_layout,
    by_mode,
    filter,
    make_layout,
    merge_modes,
    modes_of,
)
from meshsim.layout.inverse import complement, gaps, right_inverse


def logical_divide(layout: Layout, tiler: Profile) -> Layout:
    """Split a layout into tiles.

    The law is that the first mode is `composition(layout, tiler)`, and the tiles cover all of
    `layout`. The last tile overhangs if the sizes do not divide.

    Args:
        layout: The one to split.
        tiler: The positions of one tile. An integer n means `n:1`, a tuple splits mode by mode,
            and None leaves its mode alone.

    Returns:
        A layout of (position in a tile, which tile); for a tuple, each mode is such a pair.

    Raises:
        LayoutError: If copies of the tile cannot cover the layout, or no layout obeys the law.

    Example:
        >>> print(logical_divide(Layout(12), 4))
        (4, 3):(1, 4)
    """
    layout = as_layout(layout)
    if tiler is None:
        return layout
    if isinstance(tiler, tuple):
        return by_mode(logical_divide, layout, tiler)
    tile = as_layout(tiler)
    if layout.size() == 0:
        return make_layout(tile, Layout(0))
    tiles = make_layout(tile, complement(tile, layout.size()))
    covered = right_inverse(filter(tiles)).size()
    if covered < layout.size():
        raise LayoutError(
            f"cannot divide {layout} by {tile}: no copy of the tile can cover position {covered}."
        )
    return composition(layout, tiles)


def logical_product(layout: Layout, tiler: Profile) -> Layout:
    """Repeat a layout.

    The law is that the first mode is `layout`, and copies at different places do not meet.

    Args:
        layout: The one to copy.
        tiler: The places of the copies, counted among those where a copy fits. An integer n means
            `n:1`, a tuple repeats mode by mode, and None leaves its mode alone.

    Returns:
        A layout of (position in a copy, which copy); for a tuple, each mode is such a pair.

    Raises:
        LayoutError: If the tiler has more modes than the layout, or no layout obeys the law.

    Example:
        >>> print(logical_product(Layout(2), 3))
        (2, 3):(1, 2)
    """
    layout = as_layout(layout)
    if tiler is None:
        return layout
    if isinstance(tiler, tuple):
        return by_mode(logical_product, layout, tiler)
    places = as_layout(tiler)
    try:
        filling, period = gaps(layout)
    except LayoutError:
        # Its modes interleave. Copies still fit below its finest step, and past its end.
        finest = math.gcd(*(stride for extent, stride in modes_of(layout) if extent > 1)) or 1
        filling = [(finest, 1)]
        period = layout.cosize() - 1 + finest
    repeats = max(
        -(-layout.size() * places.cosize() // period),
        -(-places.cosize() // merge_modes(filling).size()),  # more, if some gaps stay open
        2 if any(stride < 0 and extent > 1 for extent, stride in modes_of(places)) else 1,
    )
    return make_layout(layout, composition(merge_modes([(repeats, period), *filling]), places))


def _zipped(split: Callable[[Layout, Profile], Layout], layout: Layout, tiler: Profile) -> Layout:
    """Split mode by mode, then gather all the first halves and all the second halves."""
    if tiler is None:
        return make_layout(Layout(1, 0), layout)
    if not isinstance(tiler, tuple):
        return split(layout, tiler)
    modes = list(by_mode(lambda mode, part: _zipped(split, mode, part), layout, tiler))
    halved, untouched = modes[: len(tiler)], modes[len(tiler) :]
    firsts = make_layout([mode[0] for mode in halved])
    return make_layout(firsts, make_layout([mode[1] for mode in halved] + untouched))


def zipped_divide(layout: Layout, tiler: Profile) -> Layout:
    """Split a layout into tiles, and gather the modes of a tile into one.

    Args:
        layout: The one to split.
        tiler: One tile, as for `logical_divide`.

    Returns:
        A layout of ((modes of a tile), (the other modes)).

    Raises:
        LayoutError: Where `logical_divide` does.

    Example:
        >>> print(zipped_divide(Layout((4, 6)), (2, 3)))
        ((2, 3), (2, 2)):((6, 1), (12, 3))
    """
    return _zipped(logical_divide, layout, tiler)


def zipped_product(layout: Layout, tiler: Profile) -> Layout:
    """Repeat a layout, and gather the modes of a copy into one.

    Args:
        layout: The one to copy.
        tiler: The places of the copies, as for `logical_product`.

    Returns:
        A layout of ((modes of a copy), (the other modes)).

    Raises:
        LayoutError: Where `logical_product` does.
    """
    return _zipped(logical_product, layout, tiler)


def tiled_divide(layout: Layout, tiler: Profile) -> Layout:
    """As `zipped_divide`, with the second mode unpacked.

    Args:
        layout: The one to split.
        tiler: One tile, as for `logical_divide`.

    Returns:
        A layout of ((modes of a tile), another mode, another, ...).

    Raises:
        LayoutError: Where `logical_divide` does.

    Example:
        >>> print(tiled_divide(Layout((4, 6)), (2, 3)))
        ((2, 3), 2, 2):((6, 1), 12, 3)
    """
    tile, rest = zipped_divide(layout, tiler)
    return make_layout([tile, *rest])


def tiled_product(layout: Layout, tiler: Profile) -> Layout:
    """As `zipped_product`, with the second mode unpacked.

    Args:
        layout: The one to copy.
        tiler: The places of the copies, as for `logical_product`.

    Returns:
        A layout of ((modes of a copy), another mode, another, ...).

    Raises:
        LayoutError: Where `logical_product` does.
    """
    copy, rest = zipped_product(layout, tiler)
    return make_layout([copy, *rest])
