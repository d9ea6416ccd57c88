"""Lesson 11: planning a training run."""

from dataclasses import replace

import meshsim as ms
from checks import WrongAnswerError, exercise, require, require_close
from meshsim.training import Parallelism, Software, step
from meshsim.units import format_size, format_time

SOFTWARE = replace(Software.named("megatron-core"), gradient_dtype="bfloat16")


def _step(plan, **network):
    require(isinstance(plan, Parallelism), "The answer is a plan: a `Parallelism`.")
    try:
        return step("llama3-70b", plan, ms.hardware("dgx-h100", 16, **network), 128, 4096, SOFTWARE)
    except ms.MeshsimError as error:
        raise WrongAnswerError(str(error)) from None


def _require_fit(predicted):
    require(predicted.fits, f"It needs {format_size(predicted.memory.total)}, and does not fit.")


@exercise
def state_under_zero_2(answer):
    cluster = ms.hardware("dgx-h100", nodes=2)
    memory = step("llama3-8b", Parallelism(dp=16, zero=2), cluster, 16, 4096, SOFTWARE).memory
    right = memory.weights + memory.gradients + memory.optimizer
    require_close(answer, right, "Which of the 2 + 2 + 12 bytes does ZeRO 2 divide by dp?")


@exercise
def half_the_bubble(plan):
    deep = Parallelism(tp=8, pp=16, microbatch=4, zero=1, sequence_parallel=True)
    after = _step(plan)
    require(
        (plan.dp, plan.tp, plan.pp, plan.microbatch) == (1, 8, 16, 4),
        "Keep dp=1, tp=8, pp=16 and microbatch=4.",
    )
    share = after.breakdown["bubble"] / _step(deep).breakdown["bubble"]
    hint = "How could the first microbatch reach the last stage sooner?"
    require(share <= 0.5, f"The bubble is {share:.0%} of what it was. {hint}")
    _require_fit(after)


@exercise
def plan_for_a_slow_network(plan):
    network = {"nics_per_node": 1, "nic_bandwidth": "100Gb/s"}
    yours = _step(plan, **network)
    _require_fit(yours)
    rivals = [
        Parallelism(dp=16 // pp, tp=8, pp=pp, zero=1, sequence_parallel=True) for pp in (4, 8, 16)
    ]
    best = min(_step(rival, **network).time for rival in rivals)
    parts = ", ".join(
        f"{part} {format_time(time)}" for part, time in yours.breakdown.items() if time
    )
    require(
        yours.time <= 1.1 * best,
        f"It takes a predicted {format_time(yours.time)} ({parts}), and {format_time(best)} is "
        "possible. Which axis sends the least between nodes, and what makes it send more?",
    )
