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
    """Split into (position in a tile, which tile).

    >>> print(logical_divide(Layout(12), 4))
    (4, 3):(1, 4)

    Law: the first mode is `composition(layout, tiler)`, and the tiles cover all of `layout`.
    The last tile overhangs if the sizes do not divide.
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
    """Repeat `layout` at the places that `tiler` lists: (position in a copy, which copy).

    >>> print(logical_product(Layout(2), 3))
    (2, 3):(1, 2)

    Law: the first mode is `layout`, and copies at different places do not meet.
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
    """`logical_divide`, regrouped as ((tile modes), (the other modes)).

    >>> print(zipped_divide(Layout((4, 6)), (2, 3)))
    ((2, 3), (2, 2)):((6, 1), (12, 3))
    """
    return _zipped(logical_divide, layout, tiler)


def zipped_product(layout: Layout, tiler: Profile) -> Layout:
    """`logical_product`, regrouped as ((modes of a copy), (the other modes))."""
    return _zipped(logical_product, layout, tiler)


def tiled_divide(layout: Layout, tiler: Profile) -> Layout:
    """`zipped_divide`, with its second mode unpacked."""
    tile, rest = zipped_divide(layout, tiler)
    return make_layout([tile, *rest])


def tiled_product(layout: Layout, tiler: Profile) -> Layout:
    """`zipped_product`, with its second mode unpacked."""
    copy, rest = zipped_product(layout, tiler)
    return make_layout([copy, *rest])
