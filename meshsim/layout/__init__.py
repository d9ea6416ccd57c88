"""The layout algebra: functions from coordinates to indices, and ways to combine them.

>>> grid = Layout((2, 3))
>>> print(grid, grid(1, 2))
(2, 3):(3, 1) 5
>>> print(composition(Layout(12, 2), grid))
(2, 3):(6, 2)

The algebra is CuTe's, with the last mode fastest as in PyTorch. Every result obeys the law in
its docstring, or the call raises `LayoutError`.
"""

from meshsim.layout.compose import composition
from meshsim.layout.coordinates import crd2crd, crd2idx, idx2crd, slice_
from meshsim.layout.core import (
    Layout,
    LayoutBase,
    coalesce,
    cosize,
    filter,
    is_layout,
    make_layout,
    mirror,
    size,
    slice_and_offset,
)
from meshsim.layout.int_tuple import (
    Integer,
    IntTuple,
    as_tuple,
    elem_scale,
    flatten,
    has_none,
    inner_product,
    is_int,
    is_tuple,
    match_structure,
    product,
    shape_div,
    signum,
    suffix_product,
    tuple_max,
)
from meshsim.layout.inverse import complement, left_inverse, right_inverse
from meshsim.layout.tile import (
    logical_divide,
    logical_product,
    tiled_divide,
    tiled_product,
    zipped_divide,
    zipped_product,
)

__all__ = [
    "IntTuple",
    "Integer",
    "Layout",
    "LayoutBase",
    "as_tuple",
    "coalesce",
    "complement",
    "composition",
    "cosize",
    "crd2crd",
    "crd2idx",
    "elem_scale",
    "filter",
    "flatten",
    "has_none",
    "idx2crd",
    "inner_product",
    "is_int",
    "is_layout",
    "is_tuple",
    "left_inverse",
    "logical_divide",
    "logical_product",
    "make_layout",
    "match_structure",
    "mirror",
    "product",
    "right_inverse",
    "shape_div",
    "signum",
    "size",
    "slice_",
    "slice_and_offset",
    "suffix_product",
    "tiled_divide",
    "tiled_product",
    "tuple_max",
    "zipped_divide",
    "zipped_product",
]
