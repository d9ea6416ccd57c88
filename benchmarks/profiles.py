"""How well profiles replay, and how fast they are read.

    python benchmarks/profiles.py FOLDER

FOLDER has a folder of Kineto traces for each job, and a FACTS.csv with the figures of each job's
first file: gpu_span_us, compute_busy_us and exposed_nccl_us.
"""

import csv
import gzip
import json
import sys
import tempfile
import time
from pathlib import Path

from timing import in_new_process, peak_memory, print_machine, verdict

import meshsim as ms

REPEATED = "ddp_a100_1of2"
GPU_AND_CALLS = ("kernel", "gpu_memcpy", "gpu_memset", "cuda_runtime")


def accuracy(folder):
    print("| profile | span | largest difference from the facts | replay | without stalls |")
    print("|---|--:|--:|--:|--:|")
    worst = 0.0
    with open(folder / "FACTS.csv") as file:
        jobs = list(csv.DictReader(file))
    for facts in jobs:
        first = min((folder / facts["set"]).iterdir())
        profile = ms.formats.read_kineto(first)
        trace = profile.measured
        found = trace.time, trace.clocks[profile.ranks[0]].compute, trace.exposed_communication
        known = (facts[key] for key in ("gpu_span_us", "compute_busy_us", "exposed_nccl_us"))
        off = max(abs(a * 1e6 - float(b)) for a, b in zip(found, known, strict=True))
        worst = max(worst, replay_row(f"{facts['set']}, first file", profile, f"{off:.3f} us"))
        if facts["files"] != "1":
            try:
                whole = ms.formats.read_kineto(first.parent)
            except ms.FormatError:
                print(f"| {facts['set']}, all files | refused | | | |")
                continue
            transfers = ms.units.format_time(sum(each.time for each in whole.measurements))
            name = f"{facts['set']}, all files ({transfers} of transfers)"
            worst = max(worst, replay_row(name, whole, ""))
    print()
    verdict("worst replay, in percent", 100 * worst, 3, at_most=True)


def replay_row(name, profile, off):
    span = profile.measured.time
    errors = [profile.replay(stalls=stalls).time / span - 1 for stalls in (True, False)]
    print(
        f"| {name} | {ms.units.format_time(span)} | {off} | {errors[0]:+.2%} | {errors[1]:+.2%} |"
    )
    return abs(errors[0])


def write_repeated(document, events, megabytes, path):
    """The same steps again and again, each time later and with new correlation ids."""
    timed = [event for event in events if event["ph"] == "X" and event["cat"] != "Trace"]
    length = max(e["ts"] + e["dur"] for e in timed) - min(e["ts"] for e in timed) + 100
    listed, size = [], 0
    for copy in range(10**6):
        for event in events:
            moved = event | {"ts": event["ts"] + copy * length}
            if "correlation" in (args := event.get("args", {})):
                moved["args"] = args | {"correlation": args["correlation"] + copy * 10**7}
            listed.append(json.dumps(moved))
            size += len(listed[-1]) + 1
            if size > megabytes * 1e6:
                head = json.dumps({"distributedInfo": document["distributedInfo"]})[:-1]
                path.write_text(f'{head}, "traceEvents": [{",".join(listed)}]}}')
                return len(listed)


def read_and_replay(path, warm_up):
    ms.formats.read_kineto(warm_up).replay()
    start = time.perf_counter()
    ms.formats.read_kineto(path).replay()
    ours, memory = time.perf_counter() - start, peak_memory()
    start = time.perf_counter()
    json.loads(Path(path).read_text())
    print(ours, memory, time.perf_counter() - start)


def speed(folder):
    document = json.loads(gzip.decompress(min((folder / REPEATED).iterdir()).read_bytes()))
    everything = document["traceEvents"]
    only_work = [event for event in everything if event.get("cat") in GPU_AND_CALLS]
    print("\n| file | events | read and replayed in | peak memory | `json.loads` alone |")
    print("|---|--:|--:|--:|--:|")
    results = {}
    with tempfile.TemporaryDirectory() as scratch:
        path, small = Path(scratch, "large.json"), Path(scratch, "small.json")
        write_repeated(document, only_work, 3, small)
        for name, events, megabytes in (
            ("10 MB", everything, 10),
            ("100 MB", everything, 100),
            ("100 MB, of only kernels and CUDA's calls", only_work, 100),
        ):
            count = write_repeated(document, events, megabytes, path)
            runs = [in_new_process([__file__, str(path), str(small)]).split() for _ in range(3)]
            ours, memory, peer = results[name] = sorted([*map(float, run)] for run in runs)[1]
            print(f"| {name} | {count:,} | {ours:.2f} s | {memory / 1e9:.2f} GB | {peer:.2f} s |")
    print()
    verdict("seconds for 100 MB", max(each[0] for each in results.values()), 10, at_most=True)
    verdict("gigabytes", max(each[1] for each in results.values()) / 1e9, 1.5, at_most=True)
    verdict("time for ten times the events", results["100 MB"][0] / results["10 MB"][0], 12, True)


if __name__ == "__main__":
    if len(sys.argv) == 3:
        read_and_replay(*sys.argv[1:])
    else:
        print_machine()
        accuracy(Path(sys.argv[1]))
        speed(Path(sys.argv[1]))
