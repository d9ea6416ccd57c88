"""How much memory is in use, over time."""

import numpy as np
from matplotlib.axes import Axes

from meshsim.topology.network import Floats
from meshsim.units import format_size, format_time
from meshsim.viz.canvas import axes_for, describe, in_units, legend, nothing_to_draw, require
from meshsim.viz.colors import INK, MUTED, device_color
from meshsim.workloads.traces import Trace, memory_limit_of, outcome_of

_SLICES = 500


def memory(trace: Trace, *, ax: Axes | None = None) -> Axes:
    """Draw the live bytes on the fullest device, over predicted time.

    Args:
        trace: A trace that allocates memory.
        ax: The axes to draw on. By default, those of a new figure.

    Returns:
        The axes. Along x are seconds, and along y bytes.

    Example:
        >>> import meshsim as ms
        >>> x = ms.abstract(1024, "uint8", ms.Mesh({"x": 4}), ms.P("x"))
        >>> with ms.trace() as t:
        ...     y = ms.all_gather(x, "x")
        >>> memory(t).get_title()
        'Memory of rank 0, the fullest device: 1.25 KiB at its peak'
    """
    require(trace, Trace, "memory")
    if not (peak := trace.peak_memory):
        return nothing_to_draw(ax, "The trace allocates no memory.")
    rank = int(outcome_of(trace).memory.fullest.devices.min())
    series = trace.memory_series
    times, held = _thinned(*np.array([*series, (trace.time, series[-1][1])], float).T)
    ax = axes_for(ax, 7, 3.2)
    ax.fill_between(times, held, step="post", color=device_color(rank), alpha=0.3, linewidth=0)
    (line,) = ax.step(times, held, where="post", color=INK, lw=0.9, gid="memory", clip_on=False)
    (mark,) = ax.plot(times[held.argmax()], peak, "v", color=INK, gid="peak", clip_on=False)
    key = {"in use": line, f"peak, {format_size(peak)}": mark}
    if (limit := memory_limit_of(trace)) is not None:
        key[f"limit, {format_size(limit)}"] = ax.axhline(limit, color=MUTED, linestyle="--")
    legend(ax, key)
    top = max(peak, limit or 0)
    ax.set(xlim=(0, trace.time or 1), ylim=(0, 1.08 * top))
    describe(
        ax,
        f"Memory of rank {rank}, the fullest device: {format_size(peak)} at its peak",
        "It counts what the workload allocates, from then until it is freed.",
        f"predicted time ({in_units(ax.xaxis, trace.time, format_time)})",
        f"memory ({in_units(ax.yaxis, top, format_size)})",
    )
    return ax


def _thinned(times: Floats, held: Floats) -> tuple[Floats, Floats]:
    """Of very many changes, the lowest, the highest and the last in each slice of time."""
    if len(times) <= 3 * _SLICES:
        return times, held
    kept = {0}
    firsts = np.unique(np.searchsorted(times, np.linspace(0, times[-1], _SLICES)))
    for first, piece in zip(firsts, np.split(held, firsts[1:]), strict=True):
        kept |= {first + piece.argmin(), first + piece.argmax(), first + len(piece) - 1}
    return times[sorted(kept)], held[sorted(kept)]
