"""Kernels under a device's roofline."""

from collections import defaultdict
from collections.abc import Iterable, Mapping

import numpy as np
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.ticker import NullFormatter

from meshsim.compute import Attention, KernelEstimate, Matmul, estimate
from meshsim.compute.dtypes import rate_of
from meshsim.compute.kernels import Kernel
from meshsim.errors import FormatError, counted
from meshsim.sharding import Mesh
from meshsim.topology import DeviceType, Topology
from meshsim.units import format_bandwidth
from meshsim.viz.canvas import axes_for, describe, legend
from meshsim.viz.colors import CATEGORIES, DASHES, EMPTY, INK, MARKERS, MUTED
from meshsim.viz.labels import short

Kernels = Kernel | Iterable[Kernel]

_TERA = 1e12


def roofline(
    kernels: Kernels | Mapping[str, Kernels],
    on: DeviceType | Topology | Mesh,
    *,
    ax: Axes | None = None,
) -> Axes:
    """Draw kernels' predicted FLOP/s against their FLOPs for each byte, under the device's limits.

    Left of a roof's corner, memory limits a kernel. Right of it, arithmetic does. A kernel with no
    arithmetic, such as a `MemoryBound`, has no place, and is counted in the note.

    Args:
        kernels: One kernel or several, or a mapping from up to seven names to one or several each.
        on: A device type, or a topology or mesh of one type of device.
        ax: The axes to draw on. By default, those of a new figure.

    Returns:
        The axes. Along x are FLOPs for each byte, and along y FLOP/s.

    Raises:
        FormatError: If no kernel does arithmetic, or there are too many names or types of device.
        TopologyError: If the device lists no FLOP/s or no memory bandwidth.

    Example:
        >>> from meshsim import hardware
        >>> batches = [Matmul(tokens, 8192, 8192) for tokens in (1, 16, 256, 4096)]
        >>> roofline(batches, hardware("dgx-h100")).get_title()
        'Roofline of h100'
    """
    series = {
        name: [estimate(kernel, on) for kernel in listed]
        for name, listed in _by_name(kernels).items()
    }
    every = [each for estimates in series.values() for each in estimates]
    placed = [each for each in every if each.op.flops]
    if not placed:
        raise FormatError("viz.roofline needs a kernel that does arithmetic, such as a Matmul.")
    device, *others = dict.fromkeys(each.device_type for each in placed)
    if others:
        raise FormatError(
            f"viz.roofline draws one type of device, not both {device.name} and {others[0].name}."
        )

    ax = axes_for(ax, 8.5, 4.3)
    key = _draw_roofs(ax, device, placed)
    for (name, estimates), color, marker in zip(series.items(), CATEGORIES, MARKERS, strict=False):
        if points := [_point(each) for each in estimates if each.op.flops]:
            (key[name],) = ax.plot(*np.transpose(points), marker, color=color, mec=INK, gid=name)
    ax.set(xscale="log", yscale="log")
    ax.margins(x=0)
    ax.xaxis.set(major_formatter=lambda x, _: f"{x:,.10g}", minor_formatter=NullFormatter())
    ax.yaxis.set(major_formatter=lambda y, _: f"{y / _TERA:,.10g}", minor_formatter=NullFormatter())
    ax.grid(color=EMPTY)
    legend(ax, key)

    bases = dict.fromkeys(phrase for each in placed for phrase in each.basis.split("; "))
    note = f"Roofs are the data sheet's. Points are predicted: {'; '.join(bases)}."
    if left_out := len(every) - len(placed):
        note += f" Left out, for doing no arithmetic: {counted(left_out, 'kernel')}."
    x = "arithmetic intensity (FLOPs for each byte)"
    describe(ax, f"Roofline of {short(device.name)}", note, x, "predicted speed (TFLOP/s)")
    return ax


def _by_name(kernels: Kernels | Mapping[str, Kernels]) -> dict[str, list[Kernel]]:
    """Kernels that were given no names go by their kind."""
    series: dict[str, list[Kernel]] = defaultdict(list)
    if isinstance(kernels, Mapping):
        for name, given in kernels.items():
            series[short(name, 48)] += _listed(given)
    else:
        for kernel in _listed(kernels):
            series[type(kernel).__name__].append(kernel)
    if len(series) > len(CATEGORIES):
        raise FormatError(
            f"viz.roofline has colours for {len(CATEGORIES)} names, not for {len(series):,}. "
            "Put several kernels under one name."
        )
    return series


def _listed(kernels: Kernels) -> list[Kernel]:
    return list(kernels) if isinstance(kernels, Iterable) else [kernels]


def _point(predicted: KernelEstimate) -> tuple[float, float]:
    return predicted.op.flops / predicted.op.nbytes, predicted.op.flops / predicted.time


def _draw_roofs(ax: Axes, device: DeviceType, placed: list[KernelEstimate]) -> dict[str, Artist]:
    """One for each dtype that is computed in. Returns their entries in the key."""
    bandwidth = device.memory_bandwidth
    assert bandwidth  # or no kernel could have been timed
    dtypes = {each.op.dtype for each in placed if isinstance(each.op, Matmul | Attention)}
    peaks = {dtype: rate_of(dtype, device).peak for dtype in sorted(dtypes)}
    across = [_point(each)[0] for each in placed] + [peak / bandwidth for peak in peaks.values()]
    left, right = min(1, min(across) / 2), 4 * max(across)
    key: dict[str, Artist] = {}
    corner = max(peaks.values()) / bandwidth
    (key[f"memory, {format_bandwidth(bandwidth)}"],) = ax.plot(
        [left, corner], [left * bandwidth, corner * bandwidth], color=MUTED, gid="memory"
    )
    for i, (dtype, peak) in enumerate(peaks.items()):
        corner = peak / bandwidth
        name = f"{dtype}, {peak / _TERA:,.4g} TFLOP/s\nfrom {corner:,.4g} FLOPs a byte"
        dashes = DASHES[i % len(DASHES)]
        (key[name],) = ax.plot([corner, right], [peak, peak], color=INK, ls=dashes, gid=dtype)
    return key
