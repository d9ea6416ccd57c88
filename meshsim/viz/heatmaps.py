"""Grids of coloured values: who sends how much to whom, and the results of a sweep."""

import math
import numbers
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import ListedColormap, LogNorm, Normalize
from matplotlib.image import AxesImage
from matplotlib.patches import Patch
from matplotlib.ticker import MaxNLocator

from meshsim.cost.messages import bytes_by_pair
from meshsim.errors import FormatError, unknown
from meshsim.support.tables import one_line
from meshsim.sweeps import Table
from meshsim.topology.network import Floats
from meshsim.topology.parts import network_of
from meshsim.units import format_bandwidth, format_size, format_time
from meshsim.viz.bytes_sent import Priced, sent_in
from meshsim.viz.canvas import (
    axes_for,
    colorbar,
    describe,
    in_units,
    legend,
    nothing_to_draw,
    require,
)
from meshsim.viz.colors import AMOUNT, CATEGORIES, EMPTY, MUTED, ink_on
from meshsim.viz.labels import Box, label_boxes, set_ticks, short
from meshsim.viz.sampling import run_length, spread
from meshsim.workloads.traces import Trace

_MOST_ROWS = 64
_MOST_CELLS_LABELLED = 256
_MOST_CELLS = 2**22
_WIDE_RANGE = 100  # values further apart than this get a logarithmic scale
_FORMS = {"s": format_time, "B": format_size, "B/s": format_bandwidth}


def traffic(priced: Priced, *, ax: Axes | None = None) -> Axes:
    """Draw the bytes that each rank sends to each other. Past 64 ranks, neighbours share a cell.

    Args:
        priced: An estimate, a simulation or a trace.
        ax: The axes to draw on. By default, those of a new figure.

    Returns:
        The axes, with senders down and receivers across.

    Raises:
        TopologyError: If a trace ran on several topologies.

    Example:
        >>> import meshsim as ms
        >>> e = ms.estimate("all_gather", 12, ms.topology.switch(3), algorithm="ring")
        >>> traffic(e).images[0].get_array().filled(0).tolist()
        [[0.0, 8.0, 0.0], [0.0, 0.0, 8.0], [8.0, 0.0, 0.0]]
    """
    title, topology, batches = sent_in(priced, "traffic")
    if topology is None:
        return nothing_to_draw(ax, "No communication was traced.")
    merged = run_length(topology.size, _MOST_ROWS)
    nodes = np.arange(len(network_of(topology).names))
    rows = math.ceil(topology.size / merged)
    matrix = bytes_by_pair(batches, np.where(nodes < topology.size, nodes // merged, rows))
    has_switches = len(matrix) > rows and bool(matrix[rows].any() or matrix[:, rows].any())
    matrix = matrix[: rows + has_switches, : rows + has_switches]

    ax = axes_for(ax, 5.8, 5.0)
    image = _draw_cells(ax, np.where(matrix > 0, matrix, np.nan), format_size, from_zero=True)
    if matrix.any():
        _color_key(ax, image, "sent", format_size)
    most_ticks = 16 if topology.size <= 100 else 8
    ticks = {float(row): str(row * merged) for row in range(0, rows, run_length(rows, most_ticks))}
    ticks |= {float(rows): "sw"} if has_switches else {}
    set_ticks(ax.xaxis, ticks)
    set_ticks(ax.yaxis, ticks)
    notes = [f"{format_size(matrix.sum())} in all. Grey is none."]
    if merged > 1:
        notes.append(f"A cell adds up {merged:,} senders and {merged:,} receivers.")
    if has_switches:
        notes.append("The last row and column, sw, are switches that reduce or copy.")
    if isinstance(priced, Trace) and priced.is_measured:
        notes.append("A profile names no algorithm, so each payload is spread evenly on its group.")
    title = f"Traffic: {title}, on {short(topology.name, 60)}"
    describe(ax, title, " ".join(notes), "receiving rank", "sending rank")
    return ax


def heatmap(
    table: Table,
    value: str | None = None,
    *,
    x: str | None = None,
    y: str | None = None,
    unit: str = "",
    ax: Axes | None = None,
) -> Axes:
    """Draw one column of a sweep against two others.

    Args:
        table: What `sweep` returned, or any table.
        value: The column to colour by. By default it is the first result. Text gets a colour each.
        x: The column that runs across. By default it is the last parameter that varies.
        y: The column that runs down. By default it is the one before that.
        unit: That of the values. "s", "B" and "B/s" get prefixes.
        ax: The axes to draw on. By default, those of a new figure.

    Returns:
        The axes.

    Raises:
        FormatError: If a column is unknown, or several rows fall in one cell.

    Example:
        >>> from meshsim import sweep
        >>> grid = {"size": [1, 2], "rate": [4, 8]}
        >>> table = sweep(lambda size, rate: {"time": size / rate}, grid)
        >>> [text.get_text() for text in heatmap(table, unit="s").texts]
        ['250 ms', '125 ms', '500 ms', '250 ms']
    """
    require(table, Table, "heatmap")
    if not len(table):
        return nothing_to_draw(ax, "The table is empty.")
    value, x, y = _columns(table, value, x, y)
    columns, across = _numbered(table, x)
    rows, down = _numbered(table, y)
    if len(set(zip(down, across, strict=True))) < len(table):
        raise FormatError(
            f"several rows have the same {x!r} and {y!r}, so a cell would have several values. "
            "Keep one of each, as in Table(row for row in table if row['nodes'] == 2)."
        )
    if len(rows) * len(columns) > _MOST_CELLS:
        raise FormatError(f"{len(rows):,} by {len(columns):,} cells are past {_MOST_CELLS:,}.")

    ax = axes_for(ax, min(10, 3.2 + 0.7 * len(columns)), min(6.5, 1.7 + 0.36 * len(rows)))
    cells = np.full((len(rows), len(columns)), np.nan)
    given = table[value]
    if all(isinstance(each, numbers.Real | None) and not isinstance(each, bool) for each in given):
        cells[down, across] = np.array(given, float)
        form = _FORMS.get(unit) if not (cells < 0).any() else None
        image = _draw_cells(ax, cells, form or _number)
        if np.isfinite(cells).any():
            what = f"{short(value)} ({short(unit)})" if unit and not form else short(value)
            _color_key(ax, image, what, form)
    else:
        names, codes = _numbered(table, value)
        cells[down, across] = np.where([each is None for each in given], np.nan, codes)
        _draw_categories(ax, cells, names)
    for axis, labels in ((ax.xaxis, columns), (ax.yaxis, rows)):
        set_ticks(axis, {float(i): labels[i] for i in spread(len(labels), _MOST_ROWS).tolist()})
    note = "" if np.isfinite(cells).all() else "Grey cells failed, or have no value."
    x, y = (short(name) if name else "" for name in (x, y))
    describe(ax, f"{short(value)} by {' and '.join(filter(None, (y, x)))}", note, x, y)
    return ax


def _columns(
    table: Table, value: str | None, x: str | None, y: str | None
) -> tuple[str, str, str | None]:
    for name in (value, x, y):
        if name is not None and name not in table.columns:
            raise FormatError(unknown("column", name, table.columns))
    parameters = [name for name in table.parameters or table.columns[:2] if name != value]
    free = [name for name in parameters if name not in (x, y)]
    free = [name for name in free if len(_numbered(table, name)[0]) > 1] or free
    x = x or (free.pop() if free else None)
    y = y or (free.pop() if free else None)
    results = [name for name in table.columns if name not in (*parameters, x, y, "error")]
    if x is None or not (value or results):
        raise FormatError(f"a heat map needs a column for x and one to colour, of {table.columns}.")
    return value or results[0], x, y


def _numbered(table: Table, column: str | None) -> tuple[list[str], list[int]]:
    """The distinct values as labels, in order of appearance, and which one each row has."""
    seen: dict[str, int] = {}
    values = [""] * len(table) if column is None else table[column]
    codes = [seen.setdefault(one_line(each), len(seen)) for each in values]
    labels = dict(zip(codes, values, strict=True)).values()
    return [_label(each) for each in labels], codes


def _label(value: Any) -> str:
    if isinstance(value, float):
        return _number(value)
    return short(one_line(getattr(value, "name", value)), 24)


def _number(value: float) -> str:
    return f"{value:,.0f}" if 1e3 <= abs(value) < 1e7 else f"{value:.3g}"


def _draw_cells(
    ax: Axes, cells: Floats, form: Callable[[float], str], from_zero: bool = False
) -> AxesImage:
    known = cells[np.isfinite(cells)]
    low, high = (known.min(), known.max()) if len(known) else (0, 1)
    is_wide = low > 0 and high > _WIDE_RANGE * low
    norm = LogNorm(low, high) if is_wide else Normalize(0 if from_zero else low, high)
    return _show(ax, cells, AMOUNT, norm, form)


def _draw_categories(ax: Axes, cells: Floats, names: Sequence[str]) -> None:
    """The commonest values get colours of their own, and the others share one."""
    counts = np.bincount(cells[np.isfinite(cells)].astype(int), minlength=len(names))
    common = sorted(np.argsort(-counts, kind="stable")[: len(CATEGORIES)].tolist())
    own = dict(zip((code for code in common if counts[code]), CATEGORIES, strict=False))
    colors = ListedColormap([own.get(code, MUTED) for code in range(len(names))])
    _show(ax, cells, colors, Normalize(-0.5, len(names) - 0.5), lambda code: names[int(code)])
    key = {names[code]: Patch(color=color) for code, color in own.items()}
    if np.count_nonzero(counts) > len(own):
        key["others"] = Patch(color=MUTED)
    legend(ax, key)


def _show(
    ax: Axes, cells: Floats, colors: ListedColormap, norm: Normalize, form: Callable[[float], str]
) -> AxesImage:
    image = ax.imshow(
        cells, colors.with_extremes(bad=EMPTY), norm, aspect="auto", interpolation="nearest"
    )
    ax.grid(False)
    ax.spines[:].set_visible(False)
    if cells.size <= _MOST_CELLS_LABELLED:
        places = np.argwhere(np.isfinite(cells)).tolist()
        label_boxes(
            ax,
            [Box(x - 0.5, y - 0.5, 1, 1) for y, x in places],
            [[form(cells[y, x])] for y, x in places],
            [ink_on(colors(norm(cells[y, x]))) for y, x in places],
        )
    return image


def _color_key(ax: Axes, image: AxesImage, what: str, form: Callable[[float], str] | None) -> None:
    """A form of None is for plain numbers."""
    bar = colorbar(ax, image, what)
    low, high = image.get_clim()
    if isinstance(image.norm, LogNorm):
        base = 2 if form is format_size else 10
        powers = range(math.ceil(math.log(low, base)), math.floor(math.log(high, base)) + 1)
        ticks = [float(base) ** power for power in powers[:: math.ceil(len(powers) / 6)]]
        bar.set_ticks(ticks, labels=list(map(form or _number, ticks)))
        bar.minorticks_off()
    elif form:
        bar.set_label(f"{what} ({in_units(bar.ax.yaxis, high, form)})")
    else:
        bar.ax.yaxis.set(major_locator=MaxNLocator(6), major_formatter=lambda v, _: _number(v))
