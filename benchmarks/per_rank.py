"""Per-rank programs, beside gloo on loopback, PyTorch's threaded test group, and another release.

python benchmarks/per_rank.py [OTHER] [--only-loop]

OTHER is the interpreter of an environment that has the other release, or a PYTHONPATH to find it.
"""

import argparse
import json
import os
import sys
import tempfile
import threading
import time

import numpy as np
from timing import in_new_process, print_machine, race, seconds, verdict

import meshsim as ms
from meshsim.units import format_time

CALLS = 100


def small_test(comm):
    assert comm.all_reduce(np.full(64, comm.rank, "float32"))[0] == 6


def small_test_on_gloo(rank, rendezvous):
    import torch
    import torch.distributed as dist

    dist.init_process_group("gloo", f"file://{rendezvous}", rank=rank, world_size=4)
    x = torch.full((64,), float(rank))
    dist.all_reduce(x)
    assert x[0] == 6
    dist.destroy_process_group()


def spawn_gloo():
    import torch.multiprocessing

    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.spawn(small_test_on_gloo, (f"{folder}/store",), nprocs=4)


def timed_loop(barrier, all_reduce, calls=CALLS):
    barrier()
    start = time.perf_counter()
    for _ in range(calls):
        all_reduce()
    barrier()
    return (time.perf_counter() - start) / calls


def loop_in_meshsim(ranks, calls=CALLS):
    def program(comm):
        x = np.zeros(64, "float32")
        return timed_loop(comm.barrier, lambda: comm.all_reduce(x, out=x), calls)

    return ms.spmd(program, ranks)[0]


def loop_in_threaded_group(ranks):
    import torch
    import torch.distributed as dist
    from torch.testing._internal.distributed import multi_threaded_pg

    store, times = dist.HashStore(), []

    def program(rank):
        dist.init_process_group("threaded", rank=rank, world_size=ranks, store=store)
        x = torch.zeros(64)
        times.append(timed_loop(dist.barrier, lambda: dist.all_reduce(x)))
        dist.destroy_process_group()

    multi_threaded_pg._install_threaded_pg()
    torch._C._distributed_c10d._set_thread_isolation_mode(True)
    threads = [threading.Thread(target=program, args=(rank,)) for rank in range(ranks)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    torch._C._distributed_c10d._set_thread_isolation_mode(False)
    multi_threaded_pg._uninstall_threaded_pg()
    return float(np.median(times))


def report_loop():
    """Which meshsim this process has, and a call's seconds by the clock and of CPU."""
    loop_in_meshsim(8)
    samples = []
    for _ in range(9):
        start = time.process_time()
        samples.append((loop_in_meshsim(8, 300), (time.process_time() - start) / 300))
    print(json.dumps([ms.__file__, *np.median(samples, axis=0)]))


def beside_release(other):
    theirs = {"python": other, "PYTHONPATH": ""} if os.path.isfile(other) else {"PYTHONPATH": other}
    rounds = [
        [json.loads(in_new_process([__file__, "--report-loop"], **how)) for how in ({}, theirs)]
        for _ in range(5)
    ]
    if rounds[0][0][0] == rounds[0][1][0]:
        sys.exit(f"{other} leads to this same meshsim, {ms.__file__}.")
    for column, measure in ((1, "by the clock"), (2, "in CPU time")):
        ours, old = np.median([[each[column] for each in pair] for pair in rounds], axis=0)
        print(
            f"8 ranks, a call {measure}: {format_time(ours)}, the other release {format_time(old)}"
        )
        verdict("lead over the other release", old / ours, 1.8)


def beside_torch():
    import torch.distributed  # noqa: F401 (so that no timing includes it)

    ours = race({"ours": lambda: ms.spmd(small_test, 4)})["ours"]
    gloo = seconds(spawn_gloo)
    print(f"a 4-rank test: meshsim {format_time(ours)}, gloo {format_time(gloo)}")
    verdict("lead over gloo", gloo / ours, 100)

    for ranks in (8, 64):
        pairs = [(loop_in_meshsim(ranks), loop_in_threaded_group(ranks)) for _ in range(5)]
        ours, theirs = np.median(pairs, axis=0)
        print(f"{ranks} ranks, a call: meshsim {format_time(ours)}, threaded {format_time(theirs)}")
        verdict("lead over the threaded group", theirs / ours, 2)


def by_size():
    print("\n| ranks | start, 10 all-reduces, end | for each rank |\n|--:|--:|--:|")
    for ranks in (64, 256, 1024, 4096):
        whole = min(seconds(lambda n=ranks: loop_in_meshsim(n, 10)) for _ in range(2))
        print(f"| {ranks:,} | {format_time(whole)} | {format_time(whole / ranks)} |")


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("other", nargs="?")
    parser.add_argument("--only-loop", action="store_true", help="compare only with OTHER")
    parser.add_argument("--report-loop", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.report_loop:
        return report_loop()
    print_machine()
    if options.other:
        beside_release(options.other)
    if not options.only_loop:
        beside_torch()
        by_size()


if __name__ == "__main__":
    main()
