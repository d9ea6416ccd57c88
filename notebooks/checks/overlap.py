"""Lesson 10: overlap and pipelines."""

import math
from numbers import Real

import numpy as np

import meshsim as ms
from checks import exercise, require, require_close


def _network(bandwidth="50GB/s"):
    return ms.topology.switch(8, bandwidth, latency=0)


@exercise
def least_microbatches(answer):
    require(isinstance(answer, Real) and answer >= 1, "The answer is a number of microbatches.")
    stages = 8
    counts = np.arange(1, 1000)
    least = counts[(stages - 1) / (counts + stages - 1) < 0.08][0]
    bubble = (stages - 1) / (answer + stages - 1)
    require(answer >= least, f"With {answer} microbatches, the bubble is {bubble:.2%} of the step.")
    require(answer == least, "Fewer will do. The step includes the bubble, as well as the work.")


@exercise
def tokens_to_hide_the_gather(answer):
    weights = 10**9
    gather = ms.estimate("all_gather", 2 * weights, _network()).time
    compute_per_token = 2 * weights / 400e12
    hint = "Set the two times equal. What share of a layer's bytes does a device have to receive?"
    require_close(answer, gather / compute_per_token, hint)


def _layers(trace):
    """When each layer is gathered, and when it is computed."""
    computes = [span for span in trace.spans if span.kind == "compute"]
    require(
        [(event.collective, event.nbytes, event.groups.size) for event in trace.events]
        == [("all_gather", 400e6, 8)] * 4,
        'There should be four all-gathers of "400MB", among all 8 ranks.',
    )
    require(
        len(computes) == 4 and all(math.isclose(span.end - span.start, 0.01) for span in computes),
        "There should be four computes of 10 ms, on all 8 ranks.",
    )
    return [sorted(each, key=lambda one: one.start) for each in (trace.events, computes)]


@exercise
def prefetching(workload):
    require(isinstance(workload, ms.Workload), "The answer is what `builder.build()` returns.")
    rounding = 1e-9
    # A missing wait shows only on a network that is slow enough, or fast enough.
    for bandwidth in ("5GB/s", "500GB/s"):
        gathers, computes = _layers(ms.predict(workload, _network(bandwidth)))
        for layer in range(4):
            require(
                computes[layer].start >= gathers[layer].end - rounding,
                f"At {bandwidth}, layer {layer} is computed before its weights have arrived.",
            )
            require(
                layer < 2 or gathers[layer].start >= computes[layer - 2].end - rounding,
                f"At {bandwidth}, the gather of layer {layer} starts while two layers are held. "
                "What should it wait for?",
            )
    trace = ms.predict(workload, _network())
    gathers, _ = _layers(trace)
    require(
        trace.exposed_communication <= gathers[0].end - gathers[0].start + rounding,
        f"{ms.units.format_time(trace.exposed_communication)} are exposed, which is more than "
        "the first gather. A gather should run beside the compute of the layer before.",
    )
