"""Redraw docs/images: python docs/draw_pictures.py [TIMES.csv]

The plots of docs/accuracy.md are redrawn only if the published timings are given.
"""

import base64
import io
import subprocess
import sys
from pathlib import Path

from matplotlib.figure import Figure
from PIL import Image

import meshsim as ms
from meshsim import P, viz
from meshsim.compute import Attention, Matmul, MemoryBound
from meshsim.training import Parallelism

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


def roofline():
    tokens = [2**power for power in range(14)]
    kernels = {
        "matmul of 1 to 8,192 tokens": [Matmul(n, 8192, 8192) for n in tokens],
        "the same in float8": [Matmul(n, 8192, 8192, "float8") for n in tokens],
        "attention over a prompt": Attention(1, 32, 8192, 128, kv_heads=8, causal=True),
        "attention when decoding": Attention(64, 32, 1, 128, kv_heads=4, kv_seq=8192),
    }
    return viz.roofline(kernels, ms.hardware("dgx-h100")).figure


def streams():
    builder = ms.WorkloadBuilder(2)
    reduced = []
    for layer in range(4):
        done = [builder.compute(Matmul(8192, 8192, 8192), name=f"layer {layer}")]
        if layer == 1:
            done = [builder.compute(0.002, ranks=[1], name="a stall")]
        reduced.append(builder.collective("all_reduce", "256MiB", after=done))
    builder.compute(MemoryBound("4GB"), after=reduced, name="optimizer")
    trace = ms.predict(builder.build(), ms.hardware("dgx-h100"))
    return viz.timeline(trace, streams=True, critical_path=True).figure


def pipelines():
    job = ms.hardware("dgx-h100"), 8, 4096
    traces = {
        name: ms.training.step("llama3-8b", Parallelism(pp=4, schedule=name), *job).trace
        for name in ("gpipe", "1f1b", "zero_bubble")
    }
    return viz.timeline(traces).figure


def decoding():
    job = "llama3-70b", Parallelism(tp=8), ms.hardware("dgx-h100"), 4096, 512
    return viz.breakdown([ms.inference.serve(*job, requests) for requests in (1, 32, 256)]).figure


def tiers():
    cluster = ms.hardware("dgx-h100", 64, devices_per_node=4, tiers=[(4, 1), (16, 4)])
    return viz.link_load(ms.estimate("all_to_all", "1GiB", cluster)).figure


def synthesized():
    damaged = ms.topology.torus((4, 4)).without_link(0, 1).without_link(5, 9)
    return viz.schedule(ms.synthesize("all_gather", damaged, "1MiB"), steps=range(4)).figure


def explorer():
    return viz.explore.algorithms("all_reduce", ms.topology.switch(4), algorithm="ring")


def save(drawn, name):
    """With a palette, a plot takes a third of the bytes."""
    if isinstance(drawn, Figure):
        drawn.savefig(file := io.BytesIO(), format="png", dpi=90)
    else:
        file = io.BytesIO(base64.b64decode(drawn._repr_mimebundle_()["image/png"]))
    picture = Image.open(file).convert("RGB").quantize()
    picture.save(DOCS / "images" / f"{name}.png", optimize=True)


if __name__ == "__main__":
    gallery = roofline, streams, pipelines, decoding, tiers, synthesized, explorer
    for draw in (overview, reshard, schedule, front, serving, *gallery):
        save(draw(), draw.__name__)
    for timings in sys.argv[1:]:
        script = DOCS.parent / "benchmarks" / "accuracy.py"
        subprocess.run([sys.executable, script, timings, DOCS / "images"], check=True)
