"""Lesson 8: sharded matmuls."""

import math
from numbers import Integral

import numpy as np

import meshsim as ms
from checks import WrongAnswerError, exercise, require, require_close
from meshsim import P
from meshsim.compute import Matmul

TOKENS = 8192
D_MODEL = 8192
D_HIDDEN = 28672


@exercise
def silent_product(spec: object) -> None:
    require(isinstance(spec, P), "The answer is a spec, such as P('dp', None).")
    mesh = ms.Mesh({"dp": 2, "tp": 4})
    x = ms.abstract((16, 32), "float32", mesh, P("dp", "tp"))
    try:
        up = ms.abstract((32, 128), "float32", mesh, spec)
    except ms.ShardingError as error:
        raise WrongAnswerError(str(error)) from None
    share = math.prod(up.shards[0].shape) / up.size
    require(share == 1 / 4, f"A device holds {share:.0%} of it. Which axis has four devices?")
    with ms.trace() as trace:
        x @ up
    sent = " and ".join(event.collective for event in trace.events)
    require(not sent, f"That needs {sent}. Which of its dimensions meets the columns of x?")


@exercise
def swapped_specs(factor: object) -> None:
    mesh = ms.Mesh({"tp": 4}, ms.topology.switch(4, latency=0))

    def seconds(up_spec: P, down_spec: P) -> float:
        x = ms.abstract((TOKENS, D_MODEL), "bfloat16", mesh, P())
        up = ms.abstract((D_MODEL, D_HIDDEN), "bfloat16", mesh, up_spec)
        down = ms.abstract((D_HIDDEN, D_MODEL), "bfloat16", mesh, down_spec)
        with ms.trace() as trace:
            hidden = x @ up
            if hidden.spec.unreduced:
                hidden = ms.all_reduce(hidden, "tp")
            ms.reshard(np.maximum(hidden, 0) @ down, P())
        return trace.time

    by_rows, by_columns = P("tp", None), P(None, "tp")
    right = seconds(by_rows, by_columns) / seconds(by_columns, by_rows)
    require_close(factor, right, "What shape has each array that they move? Use the table's units.")


@exercise
def widest_group(devices: object) -> None:
    require(
        isinstance(devices, Integral) and 2 <= devices <= 1024,
        "The answer is a whole number of devices, from 2 to 1,024.",
    )
    chip = ms.topology.DeviceType("ideal", memory_bandwidth="4TB/s", flops={"bfloat16": 989e12})
    both_products = 2 * ms.compute.estimate(Matmul(TOKENS, D_HIDDEN, D_MODEL), chip).time

    def compute_bound(n: int) -> bool:
        switch = ms.topology.switch(n, "450GB/s", latency=0)
        all_reduce = ms.estimate("all_reduce", 2 * TOKENS * D_MODEL, switch, algorithm="ring")
        return all_reduce.time <= both_products / n

    hint = "Write both times in terms of n, and keep the all-reduce's (n - 1) / n."
    require(compute_bound(devices), f"On {devices} the all-reduce takes longer. {hint}")
    require(not compute_bound(devices + 1), f"There is room for more than {devices}. {hint}")
