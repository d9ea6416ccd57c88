"""The whole search for Llama 3 405B on 16,384 H100s, beside a loop over `step`."""

import dataclasses
import itertools
import random
import time

from timing import peak_memory, print_machine, seconds, verdict

import meshsim as ms
from meshsim.training import search, step
from meshsim.units import format_size

CALCULON = 260  # plans a second, seen on a machine like this one. It is not run here.
JOBS = (("llama3-405b", 2048, 2048), ("llama3-70b", 64, 1024))  # model, nodes, batch
SEQ = 8192


def measure(model: str, nodes: int, batch: int) -> None:
    start = time.perf_counter()
    cluster = ms.hardware("dgx-h100", nodes)  # new, so that no route is known yet
    found = search(model, cluster, batch, SEQ, progress=False)
    elapsed = time.perf_counter() - start
    print(f"{model} on {cluster.size:,} devices: {found.considered:,} plans and orders")
    print(f"  the {len(found):,} plans that fit are known in {elapsed:.1f} s")
    best = seconds(lambda: found[0])
    print(f"  the best in {best:.1f} s more")
    print(f"  the best 20 in {seconds(lambda: found[:20]):.1f} s more")
    print(f"  and the front in {seconds(lambda: found.front):.1f} s more")

    # A plot of all plans needs the last bound of each.
    start = time.perf_counter()
    again = search(model, ms.hardware("dgx-h100", nodes), batch, SEQ, progress=False)
    shortlist = again._steps.contest.shortlist
    shortlist.screen_all()
    screening = time.perf_counter() - start
    rate = shortlist.played / screening
    print(f"  to screen them all takes {screening:.1f} s: {rate:,.0f} a second, pass by pass")

    # The loop finds the routes already known, and is spared the plans that do not fit.
    sample = random.Random(0).sample(shortlist.entries, 8)
    plans = [
        dataclasses.replace(each.plan, order=order)
        for each in sample
        for order in itertools.permutations(each.plan.shape)
    ]
    looped = seconds(lambda: [step(model, plan, cluster, batch, SEQ) for plan in plans])
    ratio = looped / len(sample) * len(found) / (elapsed + best)
    print(f"  a loop over step: {len(plans) / looped:,.0f} a second, {ratio:,.0f}x slower in all")
    verdict("  Screened, over Calculon's rate", rate / CALCULON, 10)


if __name__ == "__main__":
    print_machine()
    search("llama3-8b", ms.hardware("dgx-h100", 2), 16, SEQ, cp=1)[0]  # loads the kernels
    for job in JOBS:
        measure(*job)
    print(f"Peak memory: {format_size(peak_memory())}")
