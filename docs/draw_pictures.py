"""Redraw docs/images: python docs/draw_pictures.py [TIMES.csv]

The plots of docs/accuracy.md are redrawn only if the published timings are given.
"""

import subprocess
import sys
from pathlib import Path

from matplotlib.figure import Figure

import meshsim as ms
from meshsim import P, viz

DOCS = Path(__file__).parent


def overview():
    mesh = ms.Mesh({"dp": 2, "tp": 4}, ms.hardware("dgx-h100", nodes=2, devices_per_node=4))
    w = ms.abstract((4096, 4096), "float32", mesh, P("dp", "tp"))
    with ms.trace() as t:
        ms.all_gather(w, "dp")
    figure = Figure((9.6, 4.2), layout="constrained")
    left, right = figure.subplots(1, 2)
    viz.sharding(w, ax=left)
    viz.link_load(t.events[0].estimate, ax=right)
    return figure


def reshard():
    mesh = ms.Mesh({"dp": 2, "tp": 4}, ms.hardware("dgx-h100"))
    x = ms.abstract((8192, 8192), "bfloat16", mesh, P("dp", unreduced={"tp"}))
    return viz.reshard(ms.plan_reshard(x, P("tp", "dp"))).figure


def schedule():
    return viz.schedule(ms.schedule("all_reduce", "ring", 4)).figure


def front():
    found = ms.training.search("llama3-8b", ms.hardware("dgx-h100", 2), batch=64, seq=8192, cp=1)
    return viz.front(found).figure


def serving():
    job = "llama3-70b", ms.hardware("dgx-h100", 2), 2048, 512, "2s", "30ms"
    return viz.front(ms.inference.search(*job, dtype="float8")).figure


if __name__ == "__main__":
    for draw in (overview, reshard, schedule, front, serving):
        draw().savefig(DOCS / "images" / f"{draw.__name__}.png", dpi=90)
    for timings in sys.argv[1:]:
        script = DOCS.parent / "benchmarks" / "accuracy.py"
        subprocess.run([sys.executable, script, timings, DOCS / "images"], check=True)
