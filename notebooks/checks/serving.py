"""Lesson 14: serving."""

import bisect

import meshsim as ms
from checks import exercise, require_close
from meshsim.inference import Parallelism, Software, serve

CHIP = ms.topology.DeviceType("roofline", "80GB", "3.35TB/s", {"bfloat16": 989e12})
FREE = Software("free", step_time=0, kernel_gap=0, matmul_factor=1, prefill_share=1, overhead=0)


def _on_the_roofline(input_len, output_len, batch):
    ideal = ms.topology.switch(2, device_type=CHIP)
    return serve("llama3-8b", Parallelism(), ideal, input_len, output_len, batch, software=FREE)


@exercise
def cache_on_one_gpu(answer):
    cluster = ms.hardware("dgx-h100", nodes=2)
    served = serve("llama3-70b", Parallelism(tp=16), cluster, 32768 - 512, 512, concurrency=1)
    hint = "With 8 heads on 16 GPUs, how many heads does each GPU keep?"
    require_close(answer, served.memory.kv_cache, hint)


@exercise
def context_where_the_cache_wins(answer):
    parts = _on_the_roofline(input_len=1000, output_len=2, batch=1024).breakdown
    hint = (
        "For one more request, compare the time of its arithmetic with that of reading its cache."
    )
    require_close(answer, 1001 * parts["arithmetic"] / parts["cache"], hint, within=0.1)


@exercise
def largest_batch(answer):
    def tpot(batch):
        return _on_the_roofline(4096, 256, batch).tpot

    right = bisect.bisect(range(1, 128), 20e-3, key=tpot)
    hint = "tpot has three parts: the weights, the caches, and the other requests' prefills."
    require_close(answer, right, hint, within=0.1)
