"""Which device holds which block of an array."""

import itertools
from typing import NamedTuple

import numpy as np
from matplotlib.axes import Axes

from meshsim.arrays.array import ShardedArray, tiling_of
from meshsim.arrays.tiling import Tiling, tiling
from meshsim.errors import ShardingError, name_ranks
from meshsim.sharding import Mesh, NamedSharding, PartitionSpec
from meshsim.sharding.named_sharding import Shape, checked_shape
from meshsim.sharding.spec import abbreviated
from meshsim.viz.canvas import as_diagram, axes_for, describe, fill, outline, require
from meshsim.viz.colors import MUTED, device_color, ink_on
from meshsim.viz.grids import axis_list, axis_sizes, place_along
from meshsim.viz.labels import WHITE_BACKING, Box, label_boxes, set_ticks, short
from meshsim.viz.sampling import GAP, GAP_NOTE, bare_ranks, dots_for, elided

MOST_BLOCKS = 8  # along one side
_MOST_PANELS = 4
_MOST_STRIPES = 64  # across a panel
_BETWEEN = 0.16  # the room between two panels, as a share of one


class _Extent(NamedTuple):
    """A block along one side of a panel: its number or GAP, and where it lies from 0 to 1."""

    block: int
    start: float
    length: float


class Blocks:
    """An array as flat panels: one for each partial sum, and each block of its other dimensions."""

    def __init__(self, mesh: Mesh, tiled: Tiling) -> None:
        self.tiled = tiled
        counts = [len(lengths) for lengths in tiled.lengths]
        by_cuts = sorted(range(len(counts)), key=counts.__getitem__)
        # The two dimensions with most blocks run down and across. A vector has no `down`.
        self.down, self.across = [None, None, *sorted(by_cuts[-2:])][-2:]
        self.others = sorted(by_cuts[:-2])
        apart = [name for dim in self.others for name in tiled.cuts[dim]] + [*tiled.partial_axes]
        sides = [() if dim is None else tiled.cuts[dim] for dim in (self.down, self.across)]
        self.replicated = [name for name in mesh.axis_names if name not in tiled.block_axes]
        order = (apart, *sides, self.replicated)
        # By panel, row and column, the ranks that hold the block.
        self.holders = mesh.groups([*itertools.chain(*order)]).reshape([*map(tiled.count, order)])
        self.count = self.holders[..., 0].size
        self.is_elided = False

    def extents(self, dim: int | None, most: int) -> list[_Extent]:
        lengths = np.ones(1) if dim is None else self.tiled.lengths[dim]
        filled = np.flatnonzero(lengths)
        blocks = [GAP if i == GAP else int(filled[i]) for i in elided(len(filled), most)]
        self.is_elided |= GAP in blocks
        sizes = np.array([lengths[0] * 0.7 if i == GAP else lengths[i] for i in blocks], float)
        sizes /= sizes.sum()
        return list(map(_Extent, blocks, np.cumsum(sizes) - sizes, sizes))

    def draw(self, ax: Axes, panel: int, area: Box, most: int) -> None:
        blocks: list[Box] = []
        wordings: list[list[str]] = []
        stripes: list[Box] = []
        colors: list[str] = []
        gaps: list[tuple[Box, list[str]]] = []
        columns = self.extents(self.across, most)
        for row, column in itertools.product(self.extents(self.down, most), columns):
            x, y = area.x + area.width * column.start, area.y + area.height * row.start
            box = Box(x, y, area.width * column.length, area.height * row.length)
            if GAP in (row.block, column.block):
                gaps.append((box, [dots_for(row.block, column.block)]))
                continue
            ranks = self.holders[panel, row.block, column.block].tolist()
            striped = ranks[: _MOST_STRIPES // len(columns)]
            width = box.width / len(striped)
            stripes += [box._replace(x=x + i * width, width=width) for i in range(len(striped))]
            colors += map(device_color, striped)
            blocks.append(box)
            briefest = f"{ranks[0]}…" if len(ranks) > 1 else str(ranks[0])
            wordings.append([name_ranks(ranks), bare_ranks(ranks), briefest])
        fill(ax, stripes, colors, "holders", edgecolors="white", linewidths=0.6)
        outline(ax, blocks, "blocks")
        if len(stripes) == len(blocks):
            label_boxes(ax, blocks, wordings, list(map(ink_on, colors)))
        else:
            label_boxes(ax, blocks, wordings, bbox=WHITE_BACKING)
        label_boxes(ax, [box for box, _ in gaps], [dots for _, dots in gaps], [MUTED] * len(gaps))

    def panels(self, most: int) -> list[int]:
        shown = elided(len(self.holders), most)
        self.is_elided |= GAP in shown
        return shown

    def heading(self, panel: int) -> str:
        tiled = self.tiled
        block, piece = divmod(panel, tiled.pieces)
        places = np.unravel_index(block, [len(tiled.lengths[dim]) for dim in self.others] or [1])
        parts = [
            f"{tiled.ends[dim][i] - tiled.lengths[dim][i]}:{tiled.ends[dim][i]} of dimension {dim}"
            for dim, i in zip(self.others, places, strict=False)
            if len(tiled.lengths[dim]) > 1
        ]
        if tiled.pieces > 1:
            parts.append(f"partial sum {place_along(tiled.mesh_shape, tiled.partial_axes, piece)}")
        return ", ".join(parts)

    def sign_before(self, panel: int) -> str:
        """What stands between a panel and the one before it."""
        return "+" if self.tiled.pieces > 1 and (panel == GAP or panel % self.tiled.pieces) else ""

    def ticks(self, dim: int | None, start: float) -> dict[float, str]:
        """The indices at which blocks meet."""
        if dim is None:
            return {}
        ticks = {start: "0"}
        extents = self.extents(dim, MOST_BLOCKS)
        for extent in extents:
            block = extents[-1].block - 1 if extent.block == GAP else extent.block
            ticks[start + extent.start + extent.length] = str(self.tiled.ends[dim][block])
        return ticks

    def side(self, dim: int | None) -> str:
        if dim is None:
            return ""
        cuts = self.tiled.cuts[dim]
        return f"dimension {dim}, cut by {axis_list(cuts)}" if cuts else f"dimension {dim}"


def sharding(
    x: ShardedArray | NamedSharding, shape: Shape | None = None, *, ax: Axes | None = None
) -> Axes:
    """Draw an array's blocks to scale, in the colours of the devices that hold them.

    Replicas are stripes, and partial sums are panels that add up.

    Args:
        x: An array, or a sharding alone.
        shape: The shape of the array, if `x` is a sharding.
        ax: The axes to draw on. By default, those of a new figure.

    Returns:
        The axes.

    Raises:
        ShardingError: If a sharding comes with no shape, or an array with one.

    Example:
        >>> from meshsim import P
        >>> sharding(NamedSharding(Mesh({"x": 2, "y": 2}), P("x")), (5, 4)).get_ylabel()
        'dimension 0, cut by x'
    """
    require(x, (ShardedArray, NamedSharding), "sharding")
    if isinstance(x, ShardedArray) and shape is None:
        tiled = tiling_of(x)
        what = f"{short(x.dtype)}{list(x.shape)}"
    elif isinstance(x, NamedSharding) and shape is not None:
        tiled = tiling(checked_shape(shape), np.dtype("u1"), x.spec, tuple(x.mesh.shape.items()))
        what = str(list(tiled.shape))
    else:
        raise ShardingError("viz.sharding takes an array alone, or a NamedSharding and a shape.")
    blocks = Blocks(x.mesh, tiled)
    panels = blocks.panels(_MOST_PANELS)
    widths = [_BETWEEN + (0.15 if panel == GAP else 1) for panel in panels]
    *lefts, right = np.cumsum([0, *widths]).tolist()
    rows, columns = (len(blocks.extents(d, MOST_BLOCKS)) for d in (blocks.down, blocks.across))
    width = min(11, max(4.8, 1 + max(2.4, 0.75 * columns) * right))
    ax = axes_for(ax, width, 2.2 if blocks.down is None else max(3.3, 1.7 + 0.32 * rows))
    heading = (0.3 if blocks.down is None else 0.12) * (len(panels) > 1)
    as_diagram(ax, Box(0, -heading, right - _BETWEEN, 1 + heading))
    ticks: dict[float, str] = {}
    for panel, left, room in zip(panels, lefts, widths, strict=True):
        if left:
            sign = Box(left - _BETWEEN, 0, _BETWEEN, 1)
            label_boxes(ax, [sign], [[blocks.sign_before(panel)]], fontsize=15)
        if panel == GAP:
            label_boxes(ax, [Box(left, 0, room - _BETWEEN, 1)], [["⋯"]], [MUTED])
            continue
        blocks.draw(ax, panel, Box(left, 0, 1, 1), MOST_BLOCKS)
        if heading:
            label_boxes(ax, [Box(left, -heading, 1, heading)], [[blocks.heading(panel)]])
        ticks |= blocks.ticks(blocks.across, left)
    set_ticks(ax.xaxis, ticks)
    set_ticks(ax.yaxis, blocks.ticks(blocks.down, 0))
    ax.tick_params(length=3)
    title = f"{what} as {spec_label(x.spec)} on {axis_sizes(x.mesh.shape)}"
    describe(ax, title, _note(x.mesh, blocks), blocks.side(blocks.across), blocks.side(blocks.down))
    return ax


def spec_label(spec: PartitionSpec) -> str:
    return short(abbreviated(spec), 80)


def _note(mesh: Mesh, blocks: Blocks) -> str:
    tiled = blocks.tiled
    copies = blocks.holders.shape[-1]
    largest = list(tiled.largest_block)
    smallest = [int(lengths[lengths > 0].min(initial=lengths[0])) for lengths in tiled.lengths]
    sizes = f"{largest}" if smallest == largest else f"uneven, from {largest} down to {smallest}"
    sentences = [f"Shards are {sizes}."]
    if copies > 1:
        along = axis_list(blocks.replicated)
        sentences.append(f"Stripes are replicas: {copies:,} of each block, along {along}.")
    if len(idle := mesh.ranks[tiled.bytes_by_position == 0]):
        sentences.append(f"There is nothing on {name_ranks(idle.tolist())}.")
    if blocks.is_elided:
        sentences.append(GAP_NOTE)
    return " ".join(sentences)
