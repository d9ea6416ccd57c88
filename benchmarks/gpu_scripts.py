"""examples/llama_fsdp.py with shapes only: how long it takes here, and how near it comes.

python benchmarks/gpu_scripts.py speed
python benchmarks/gpu_scripts.py accuracy recent_training_runs.csv
"""

import argparse
import csv
import os
import re
import resource
import runpy
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import meshsim as ms

LLAMA = Path(__file__).parents[1] / "examples" / "llama_fsdp.py"
MACHINE = Path(__file__).with_name("grand-teton.yaml")
GIB = 2**30


def run(ranks, *options, arguments=()):
    command = [sys.executable, "-m", "meshsim", "run", f"--ranks={ranks}", f"--hardware={MACHINE}"]
    command += ["--shapes-only", *options, LLAMA, "--size=8b", *arguments]
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout


def tracked_peak(size, ranks):
    """By torch's FSDPMemTracker, on fake CPU tensors and a fake group, with nothing of meshsim."""
    import torch
    import torch.distributed as dist
    from torch._subclasses.fake_tensor import FakeTensorMode
    from torch.distributed._tools.fsdp2_mem_tracker import FSDPMemTracker
    from torch.testing._internal.distributed.fake_pg import FakeStore

    llama = runpy.run_path(str(LLAMA))
    size = llama["SIZES"][size]
    dist.init_process_group("fake", rank=0, world_size=ranks, store=FakeStore())
    try:
        mesh = dist.init_device_mesh("cpu", (ranks, 1), mesh_dim_names=("dp", "tp"))
        model = llama["sharded_model"](size, mesh, torch.bfloat16)
        with FakeTensorMode(allow_non_fake_inputs=True):
            for module in model.modules():  # to_empty cannot turn meta parameters into fake ones
                for name, weight in module.named_parameters(recurse=False):
                    setattr(
                        module, name, torch.nn.Parameter(torch.empty_like(weight, device="cpu"))
                    )
            model._apply(lambda weight: weight)
            optimizer = torch.optim.AdamW(model.parameters(), fused=True)
            ids, turns = torch.zeros(2, size.context, dtype=int), llama["rotations"](size, "cpu")

            def step():
                optimizer.zero_grad()
                llama["mean_loss"](model(ids, turns), ids).backward()
                optimizer.step()

            step()  # or the tracker would count the whole tensors on which DTensor plans
            optimizer.zero_grad()
            tracker = FSDPMemTracker(model, optimizer)
            tracker.track_inputs((ids, turns))
            with tracker:
                step()
        return tracker.get_tracker_snapshot("peak")[torch.device("cpu")]["Total"]
    finally:
        dist.destroy_process_group()


def speed():
    start = time.perf_counter()
    out = run(1024)
    seconds, peak = (
        time.perf_counter() - start,
        resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss,
    )
    print(*re.findall(r"^(?:A steady|It ran).*", out, re.MULTILINE), sep="\n")
    load = os.getloadavg()[0]
    print(
        f"3 steps on 1,024 ranks: {seconds:.1f} s, {peak / 2**20:.2f} GiB, at a load of {load:.1f}"
    )


def compared(what, found, reference, unit):
    print(f"  {what:34}{found:7.2f} {unit:4}against {reference:6.2f}  {found / reference - 1:+.1%}")


def accuracy(path):
    with open(path, encoding="utf-8") as file:
        rows = list(csv.DictReader(file))
    wanted = "torchtitan_2024-12", "Llama-3.1-8B", "8192", "bfloat16"
    for row in rows:
        if (row["source"], row["model"], row["seq"], row["dtype"]) != wanted:
            continue
        ranks, compiles = int(row["n_gpus"]), "compile" in row["software"]
        with tempfile.TemporaryDirectory() as folder:
            out = run(ranks, f"--save={folder}/step", arguments=["--compile"] * compiles)
            t = ms.predict(ms.Workload.load(f"{folder}/step"), ms.hardware(MACHINE, ranks // 8))
        reserved = float(re.search(r"([\d.]+) GiB reserved", out)[1])
        print(f"{ranks} GPUs, {row['software']}")
        compared(
            "predicted step, and published", t.steady_step.time, float(row["step_time_s"]), "s"
        )
        compared("reserved, and published", reserved, float(row["peak_memory_gib"]), "GiB")
        compared(
            "allocated, and published reserved",
            t.peak_memory / GIB,
            float(row["peak_memory_gib"]),
            "GiB",
        )
        if not compiles:
            compared(
                "allocated, and FSDPMemTracker",
                t.peak_memory / GIB,
                tracked_peak("8b", ranks) / GIB,
                "GiB",
            )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    commands = parser.add_subparsers(dest="command", required=True)
    commands.add_parser("speed")
    commands.add_parser("accuracy").add_argument("runs", help="a table of published training runs")
    args = parser.parse_args()
    speed() if args.command == "speed" else accuracy(args.runs)
