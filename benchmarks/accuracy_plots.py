"""The plots of docs/accuracy.md."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure
from published import Predicted

MODEL, BASELINE, MEASURED = "#0072B2", "#E69F00", "#000000"
CURVES = (
    ("dgxc_h100", 1, "dgx-h100, 8 GPUs"),
    ("zhang_ndmv4", 2, "dgx-a100, 2 nodes"),
    ("alps_ofi1.9.2", 32, "gh200-slingshot, 32 nodes"),
)


def draw(folder: Path, fitted: Predicted, baseline: Sequence[float], held_out: Predicted) -> None:
    rows, model = [row for row, _ in fitted], [e.time for _, e in fitted]
    left_out = [row for row, _ in held_out], [e.time for _, e in held_out]
    figure = Figure(figsize=(11, 3.8), layout="constrained")
    panels = (
        ("Alpha-beta baseline", rows, baseline, BASELINE),
        ("meshsim, on the rows fitted", rows, model, MODEL),
        ("meshsim, source left out of the fit", *left_out, MODEL),
    )
    for ax, (title, shown, times, colour) in zip(
        figure.subplots(1, 3, sharey=True), panels, strict=True
    ):
        measured = [row.measurement.time * 1e6 for row in shown]
        ax.loglog(measured, np.multiply(times, 1e6), ".", color=colour, markersize=3, alpha=0.5)
        ax.plot([3, 6e5], [3, 6e5], color=MEASURED, linewidth=0.7)
        ax.set(title=title, xlabel="measured time (us)", ylabel="predicted time (us)")
        ax.label_outer()
    figure.savefig(folder / "predicted_against_measured.png", dpi=90)

    figure = Figure(figsize=(11, 3.6), layout="constrained")
    for ax, (source, nodes, title) in zip(figure.subplots(1, 3, sharey=True), CURVES, strict=True):
        points = [
            (m.nbytes, *np.multiply([m.time, e.time, *e.interval, plain], 1e6))
            for ((_, m), e), plain in zip(fitted, baseline, strict=True)
            if (m.source, m.nodes) == (source, nodes)
        ]
        sizes, measured, ours, low, high, plain = np.transpose(sorted(points))
        ax.fill_between(sizes, low, high, color=MODEL, alpha=0.2, linewidth=0, label="80% of runs")
        ax.loglog(sizes, measured, "o", color=MEASURED, markersize=3, label="measured")
        ax.loglog(sizes, ours, color=MODEL, label="meshsim, predicted")
        ax.loglog(sizes, plain, "--", color=BASELINE, label="alpha-beta baseline")
        ax.set(title=f"all_reduce on {title}", xlabel="size (bytes)", ylabel="time (us)")
        ax.label_outer()
    figure.axes[0].legend()
    figure.savefig(folder / "all_reduce_curves.png", dpi=90)
