"""The flow simulator and the search for a training plan, beside another release.

Pass the folder in which that release is installed (`pip install --target`). Times are CPU seconds.
"""

import json
import statistics
import sys
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
from timing import in_new_process, print_machine, verdict

import meshsim as ms


def ring_on_unequal_links(ranks: int) -> Callable[[], object]:
    topology = ms.topology.switch(ranks, 50e9, 1e-6)
    for rank, factor in enumerate(np.random.default_rng(0).uniform(0.1, 1, ranks)):
        topology = topology.degrade(rank, "switch", factor)
    return lambda: ms.simulate(ms.schedule("all_reduce", "ring", ranks), "1GiB", topology)


def hashed_all_to_all(topology: ms.Topology) -> Callable[[], object]:
    schedule, hashed = (
        ms.schedule("all_to_all", "direct", topology.size),
        topology.with_routing("hash"),
    )
    return lambda: ms.simulate(schedule, "1GiB", hashed, progress=False)


def best_plan(devices: int) -> Callable[[], object]:
    cluster = ms.hardware("dgx-h100", devices // 8)
    return lambda: ms.training.search("llama3-70b", cluster, 2 * devices, 8192, progress=False)[0]


# What makes the call; the devices of a first call, which loads the kernels; those timed; repeats.
CASES = {
    "ring all-reduce": (ring_on_unequal_links, 8, 256, 15),
    "hashed, dgx-h100": (lambda n: hashed_all_to_all(ms.hardware("dgx-h100", n // 8)), 16, 256, 1),
    "hashed, fat tree": (lambda n: hashed_all_to_all(ms.topology.fat_tree(n, 16)), 32, 256, 1),
    "search": (best_plan, 32, 512, 1),
}


def measure(name: str) -> float:
    prepare, few, devices, repeats = CASES[name]
    prepare(few)()
    call, times = prepare(devices), []
    for _ in range(repeats):
        start = time.process_time()
        call()
        times.append(time.process_time() - start)
    return statistics.median(times)


def compare(folder: Path) -> None:
    ours, lead = {}, {}
    for name in CASES:
        command = [__file__, "--measure", name]
        peer, source = json.loads(in_new_process(command, PYTHONPATH=str(folder)))
        if not Path(source).is_relative_to(folder):
            raise SystemExit(f"{folder} has no meshsim in it.")
        ours[name], _ = json.loads(in_new_process(command))
        lead[name] = peer / ours[name]
        print(f"{name}: {ours[name]:.3g} s, the release {peer:.3g} s, {lead[name]:.1f}x")
    verdict("The ring, times as fast", lead["ring all-reduce"], 2.5)
    verdict("The search, times as fast", lead["search"], 3)
    slower = max(ours["hashed, dgx-h100"], ours["hashed, fat tree"])
    verdict("The slower hashed all-to-all in seconds", slower, 2, at_most=True)


if __name__ == "__main__":
    match sys.argv[1:]:
        case ["--measure", name]:
            print(json.dumps([measure(name), ms.__file__]))
        case [folder]:
            print_machine()
            compare(Path(folder).resolve())
        case _:
            raise SystemExit(__doc__)
