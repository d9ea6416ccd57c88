"""The search for ways to serve DeepSeek-V3 on 72 GPUs, beside a loop over `serve`."""

import time

from timing import print_machine, verdict

import meshsim as ms
from meshsim.inference import search, serve

DEEPSEEK = {"model_type": "deepseek_v3"}  # whose defaults are V3's sizes
LENGTHS = 4096, 1024
SAMPLED = 12

if __name__ == "__main__":
    print_machine()
    search("llama3-8b", ms.hardware("dgx-a100", 2), 128, 128, pp=2, progress=False)[
        0
    ].explain()  # loads the kernels
    for name, nodes in (("gb200-nvl72", 18), ("dgx-h200", 9)):
        start = time.process_time()
        cluster = ms.hardware(name, nodes)  # new, so that no route is known yet
        found = search(DEEPSEEK, cluster, *LENGTHS, "4s", "50ms", dtype="float8", progress=False)
        elapsed, start = time.process_time() - start, time.process_time()
        sample = found[:: len(found) // SAMPLED]
        for point in sample:
            serve(DEEPSEEK, point.plan, cluster, *LENGTHS, point.concurrency, "float8")
        looped = (time.process_time() - start) / len(sample) * found.considered
        print(
            f"{cluster.name}: {found.considered:,} points, of which {len(found):,} meet the limits"
        )
        print(f"  a loop over serve would take {looped / elapsed:.0f}x as long")
        verdict("  CPU seconds", elapsed, 5, at_most=True)
