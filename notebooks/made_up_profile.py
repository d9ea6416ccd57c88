"""Write a made-up profile of a data-parallel step, in the format of PyTorch's profiler.

No GPU ran this: every duration is invented. Times are in microseconds, as in a real profile.
"""

import json
from pathlib import Path

FORWARD = 20_000
BACKWARD = 10_000  # of one bucket's layers
OPTIMIZER = 5_000
BUCKETS = 4
BUCKET_BYTES = 2**28
COMPUTE_STREAM = 7
NCCL_STREAM = 20


def write_profile(folder, slowness, transfer=9_000):
    """A file for each rank, whose kernels take `slowness[rank]` times as long as they should."""
    ranks = len(slowness)
    reduced = _ends_of_all_reduces(max(slowness), transfer)
    for rank, factor in enumerate(slowness):
        document = {
            "distributedInfo": {"backend": "nccl", "rank": rank, "world_size": ranks},
            "traceEvents": _events(factor, reduced, ranks),
        }
        Path(folder, f"rank{rank}.json").write_text(json.dumps(document))


def _ends_of_all_reduces(slowest, transfer):
    """A transfer starts once the slowest rank has filled its bucket, and the last one has ended."""
    ends = [0]
    for bucket in range(1, BUCKETS + 1):
        filled = slowest * (FORWARD + bucket * BACKWARD)
        ends.append(max(filled, ends[-1]) + transfer)
    return ends[1:]


def _events(factor, reduced, ranks):
    """The host runs far ahead of the GPU, so all its calls come before the first kernel."""
    events = []

    def add(category, name, thread, start, end, **args):
        event = {"ph": "X", "cat": category, "name": name, "pid": 0, "tid": thread}
        events.append(event | {"ts": 1000 + start, "dur": end - start, "args": args})

    def call(name):
        number = len(events)
        start = 10 * number - 1000
        add("cuda_runtime", name, 1, start, start + 5, correlation=number)
        return number

    def launch(name, stream, start, end, **args):
        add("kernel", name, stream, start, end, correlation=call("cudaLaunchKernel"), **args)

    def wait(stream, awaited):
        record = call("cudaEventRecord")
        number = call("cudaStreamWaitEvent")
        start = 10 * number - 1000
        link = {"wait_on_stream": awaited, "wait_on_cuda_event_record_corr_id": record}
        name = "Stream Wait Event"
        add("cuda_sync", name, stream, start, start + 5, correlation=number, stream=stream, **link)

    all_reduce = {
        "Collective name": "allreduce",
        "In msg nelems": BUCKET_BYTES // 2,
        "dtype": "BFloat16",
        "Group size": ranks,
    }
    now = factor * FORWARD
    launch("forward", COMPUTE_STREAM, 0, now)
    previous = 0
    for end in reduced:
        launch("backward", COMPUTE_STREAM, now, now + factor * BACKWARD)
        now += factor * BACKWARD
        wait(NCCL_STREAM, COMPUTE_STREAM)
        launch("ncclDevKernel_AllReduce", NCCL_STREAM, max(now, previous), end, **all_reduce)
        previous = end
    wait(COMPUTE_STREAM, NCCL_STREAM)
    launch("optimizer", COMPUTE_STREAM, previous, previous + factor * OPTIMIZER)
    return events
