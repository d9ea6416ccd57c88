"""Grids of numbered cells: a layout's indices, and a mesh's ranks."""

import math
from collections.abc import Callable, Mapping, Sequence

import numpy as np
from matplotlib.axes import Axes
from matplotlib.typing import ColorType

from meshsim.errors import counted
from meshsim.layout import Layout, idx2crd, make_layout
from meshsim.sharding.mesh import Axis, Mesh, axis_names_in
from meshsim.topology.parts import network_of
from meshsim.viz.canvas import as_diagram, axes_for, describe, fill, outline, require
from meshsim.viz.colors import AMOUNT, MUTED, device_color, ink_on
from meshsim.viz.labels import Box, label_boxes, set_ticks, short
from meshsim.viz.sampling import GAP, GAP_NOTE, dots_for, elided

_MOST_CELLS = 16  # along one side
_MOST_PANELS = 4
_MARGIN = 0.12  # around a cell, which leaves room for the outline of its group


def layout(layout: Layout, *, ax: Axes | None = None) -> Axes:
    """Draw the index of each coordinate. The last mode runs across, and the others down.

    Args:
        layout: The layout. Of a long mode, the first coordinates and the last are drawn.
        ax: The axes to draw on. By default, those of a new figure.

    Returns:
        The axes.

    Example:
        >>> layout(Layout((2, 3), (1, 2))).get_title()
        '(2, 3):(1, 2)'
    """
    require(layout, Layout, "layout")
    *leading, across = list(layout) or [layout]
    down = leading[0] if len(leading) == 1 else make_layout(leading)
    rows, columns = (elided(mode.size(), _MOST_CELLS) for mode in (down, across))
    indices = {
        (y, x): down(row) + across(column)
        for y, row in enumerate(rows)
        for x, column in enumerate(columns)
        if GAP not in (row, column)
    }
    lowest, highest = min(indices.values(), default=0), max(indices.values(), default=0)
    wide = max(0.45, 0.1 * len(str(highest)))
    ax = axes_for(ax, max(4.2, 1.2 + wide * len(columns)), 1.4 + 0.36 * len(rows))
    as_diagram(ax, Box(0, 0, max(1, len(columns)), max(1, len(rows))))
    _draw_cells(ax, indices, lambda i: AMOUNT((i - lowest) / max(1, highest - lowest)), 0.03)
    _draw_gaps(ax, rows, columns)
    set_ticks(ax.xaxis, _ticks(columns, lambda i: str(idx2crd(i, across.shape))))
    set_ticks(ax.yaxis, _ticks(rows, lambda i: str(idx2crd(i, down.shape))) if leading else {})
    modes = "" if not leading else "mode 0" if len(leading) == 1 else f"modes 0-{len(leading) - 1}"
    note = "Each cell has the index of its coordinate."
    if GAP in rows + columns:
        note += f" {GAP_NOTE}"
    describe(ax, short(layout, 120), note, f"mode {len(leading)}", modes)
    return ax


def mesh(mesh: Mesh, axis: Axis | None = None, *, ax: Axes | None = None) -> Axes:
    """Draw the rank at each place in a mesh.

    Args:
        mesh: The mesh. Of a long axis, the first places and the last are drawn.
        axis: An axis, or several, whose groups are outlined.
        ax: The axes to draw on. By default, those of a new figure.

    Returns:
        The axes.

    Raises:
        ShardingError: If the mesh has no such axis.

    Example:
        >>> mesh(Mesh({"dp": 2, "tp": 4}), "dp").get_title()
        '4 groups of 2 along dp'
    """
    require(mesh, Mesh, "mesh")
    along = () if axis is None else axis_names_in(axis, mesh.axis_names)
    apart, down, across = _directions(mesh.axis_names, along)
    counts = [math.prod(mesh.shape[name] for name in names) for names in (apart, down, across)]
    ranks = mesh.groups((*apart, *down, *across)).reshape(counts)
    panels = elided(counts[0], _MOST_PANELS)
    most = _MOST_CELLS if len(panels) == 1 else _MOST_CELLS // 2
    rows, columns = elided(counts[1], most), elided(counts[2], most)
    widths = [1.0 if panel == GAP else len(columns) + 0.5 for panel in panels]
    *lefts, right = np.cumsum([0, *widths]).tolist()
    heading = 0.7 if apart else 0

    wide = min(0.55, 9.5 / right)
    ax = axes_for(ax, max(4.0, 1 + wide * right), 1.5 + min(wide, 0.42) * (len(rows) + heading))
    as_diagram(ax, Box(0, -heading, right - 0.5, len(rows) + heading))
    cells: dict[tuple[int, float], int] = {}
    ticks: dict[float, str] = {}
    groups = []
    for panel, left in zip(panels, lefts, strict=True):
        if panel == GAP:
            label_boxes(ax, [Box(left - 0.5, 0, 1.5, len(rows))], [["⋯"]], [MUTED])
            continue
        ys, xs = ([i for i, at in enumerate(shown) if at != GAP] for shown in (rows, columns))
        cells |= {(y, left + x): int(ranks[panel, rows[y], columns[x]]) for y in ys for x in xs}
        if along and along == across:
            groups += [Box(left + 0.05, y + 0.05, len(columns) - 0.1, 0.9) for y in ys]
        elif along:
            groups += [Box(left + x + 0.05, 0.05, 0.9, len(rows) - 0.1) for x in xs]
        if apart:
            place = place_along(mesh.shape, apart, panel)
            label_boxes(ax, [Box(left, -heading, len(columns), heading)], [[place]])
        _draw_gaps(ax, rows, columns, left)
        ticks |= _ticks(columns, lambda i: _coordinate(mesh.shape, across, i), left)
    _draw_cells(ax, cells, device_color, _MARGIN)
    outline(ax, groups, "groups")
    set_ticks(ax.xaxis, ticks)
    set_ticks(ax.yaxis, _ticks(rows, lambda i: _coordinate(mesh.shape, down, i)) if down else {})
    title, note = _title_and_note(mesh, along)
    if GAP in panels + rows + columns:
        note += f" {GAP_NOTE}"
    describe(ax, title, note, axis_list(across), axis_list(down))
    return ax


def axis_list(names: Sequence[str]) -> str:
    return short(", ".join(map(short, names)), 60)


def axis_sizes(shape: Mapping[str, int]) -> str:
    """As in "dp=2, tp=4"."""
    return short(", ".join(f"{short(name)}={size}" for name, size in shape.items()), 100)


def place_along(shape: Mapping[str, int], names: Sequence[str], position: int) -> str:
    """A row-major position along some axes, as in "dp=1, tp=0"."""
    place = np.unravel_index(position, [shape[name] for name in names])
    return axis_sizes(dict(zip(names, map(int, place), strict=True)))


def _coordinate(shape: Mapping[str, int], names: Sequence[str], position: int) -> str:
    return ",".join(map(str, np.unravel_index(position, [shape[name] for name in names])))


def _directions(names: tuple[str, ...], along: tuple[str, ...]) -> list[tuple[str, ...]]:
    """The axes that number the panels, the rows and the columns. A group is a row or a column."""
    others = tuple(name for name in names if name not in along)
    if not along:
        return [names[:-2], names[-2:-1], names[-1:]]
    if names[-1] in along:
        return [others[:-1], others[-1:], along]
    return [others[:-1], along, others[-1:]]


def _title_and_note(mesh: Mesh, along: tuple[str, ...]) -> tuple[str, str]:
    note = f"Each cell is a device, with its rank in {short(mesh.topology.name, 60)}."
    if not along:
        return f"Mesh {axis_sizes(mesh.shape)}", note
    groups = mesh.groups(along)
    hosts = np.sort(network_of(mesh.topology).host[groups])
    spanned = 1 + int(np.count_nonzero(np.diff(hosts), axis=1).max())
    if hosts.min() >= 0:
        note += (
            f" A group spans up to {spanned:,} nodes." if spanned > 1 else " A group spans 1 node."
        )
    return f"{counted(len(groups), 'group')} of {groups.shape[1]:,} along {axis_list(along)}", note


def _draw_cells(
    ax: Axes,
    numbers: Mapping[tuple[int, float], int] | Mapping[tuple[int, int], int],
    color_of: Callable[[int], ColorType],
    margin: float,
) -> None:
    side = 1 - 2 * margin
    colors = [color_of(number) for number in numbers.values()]
    boxes = [Box(x + margin, y + margin, side, side) for y, x in numbers]
    fill(ax, boxes, colors, "cells")
    label_boxes(ax, boxes, [[str(n)] for n in numbers.values()], list(map(ink_on, colors)))


def _draw_gaps(ax: Axes, rows: list[int], columns: list[int], left: float = 0) -> None:
    gaps = {
        Box(left + x, y, 1, 1): [dots_for(row, column)]
        for y, row in enumerate(rows)
        for x, column in enumerate(columns)
        if GAP in (row, column)
    }
    label_boxes(ax, list(gaps), list(gaps.values()), [MUTED] * len(gaps))


def _ticks(shown: list[int], name: Callable[[int], str], left: float = 0) -> dict[float, str]:
    return {left + i + 0.5: name(at) for i, at in enumerate(shown) if at != GAP}
