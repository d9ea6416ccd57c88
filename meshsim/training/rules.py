"""Which plans can be priced, and which of those a piece of software would run.

The rules are those of megatron-core 0.16, and of torchtitan 0.4 with the schedules of torch 2.13.
"""

from collections.abc import Callable, Iterator
from typing import TypeAlias

from meshsim.models.attention_blocks import GroupedAttention, LinearAttention
from meshsim.models.divisions import Division, failure, of_model, with_nearest
from meshsim.models.parallelism import Parallelism, divisors, expert_tp_of
from meshsim.models.transformer import distinct_layers, expert_blocks
from meshsim.training.job import Job
from meshsim.training.pipeline import MAX_PASSES

# The field of the plan that is at fault, and what the software does not do.
Refusals: TypeAlias = Iterator[tuple[str, str]]


def require(job: Job, plan: Parallelism) -> None:
    """Raise ShardingError for a plan that makes no sense, with the nearest that does."""
    if reason := objection(job, plan):
        raise with_nearest(reason, plan, divisors(job.batch), lambda near: not objection(job, near))


def objection(job: Job, plan: Parallelism) -> str | None:
    """Why the plan makes no sense for this job, if it does not."""
    return split_objection(job, plan) or choice_objection(job, plan)


def split_objection(job: Job, plan: Parallelism) -> str | None:
    """What is wrong with the sizes of its axes."""
    divisions = ("seq", job.seq, "cp", plan.cp), ("batch", job.batch, "dp", plan.dp)
    return job.allocation.objection(plan) or failure([*of_model(job.model, plan), *divisions])


def choice_objection(job: Job, plan: Parallelism) -> str | None:
    """What is wrong with the rest of it."""
    if failed := failure(_divisions(job, plan)):
        return failed
    layers = job.model.layers
    chunks = plan.pp * plan.interleave
    microbatches = job.microbatches(plan)
    # A chunk at either end may hold just the embedding or the head, as in Llama 3.
    if chunks > layers + 2:
        return (
            f"there are too few layers for pp x interleave: {layers} / ({plan.pp} x "
            f"{plan.interleave}) is less than one. Lower pp or interleave."
        )
    if plan.schedule == "dualpipe" and plan.pp > 1:
        if plan.interleave > 2:
            return f"DualPipe has an interleave of 1, or of 2 for its V, not {plan.interleave}."
        if microbatches < 2 * plan.pp:
            return (
                f"DualPipe needs two microbatches for each stage, and batch / (dp x microbatch x "
                f"pp) = {microbatches} / {plan.pp} is less."
            )
    if 2 * microbatches * chunks > MAX_PASSES:
        return (
            f"the step has {2 * microbatches * chunks:,} passes, and the limit is "
            f"{MAX_PASSES:,}. Use a larger microbatch. Note that batch counts sequences."
        )
    return None


def _divisions(job: Job, plan: Parallelism) -> Iterator[Division]:
    if plan.sequence_parallel:
        yield "seq / cp", job.seq // plan.cp, "tp, under sequence_parallel,", plan.tp
    yield "batch / dp", job.batch // plan.dp, "microbatch", plan.microbatch
    microbatches = job.microbatches(plan)
    what = "the number of microbatches, batch / (dp x microbatch)"
    if plan.schedule == "dualpipe" and plan.pp > 1 and plan.interleave == 1:
        yield "pp", plan.pp, "DualPipe's number of directions", 2
        yield what, microbatches, "DualPipe's number of directions", 2
    # Rounds of pp microbatches always do. torch takes longer ones too, if they are all alike.
    in_rounds = plan.interleave > 1 and plan.schedule in ("1f1b", "zero_bubble")
    if in_rounds and microbatches % max(1, microbatches // plan.pp):
        yield what, microbatches, "pp", plan.pp


def refusals(job: Job, plan: Parallelism) -> Refusals:
    """Why the job's software would not run a plan that can be priced."""
    if job.software.follows:
        yield from _RULES[job.software.follows](job, plan)
        if plan.cp > 1 and job.seq % (2 * plan.cp):
            yield "cp", "cp unless 2 x cp divides seq"


def _megatron(job: Job, plan: Parallelism) -> Refusals:
    if expert_blocks(job.model) and plan.tp > 1 and not plan.sequence_parallel:
        yield "sequence_parallel", "experts with tp > 1 and no sequence parallelism"
    if plan.pp > 1 and plan.schedule != "1f1b":
        yield "schedule", f"the {plan.schedule} schedule"
    elif plan.interleave > 1 and job.microbatches(plan) % plan.pp:
        yield "interleave", "interleaving unless pp divides the number of microbatches"
    blocks = (layer.attention for layer in distinct_layers(job.model))
    if plan.cp > 1 and any(isinstance(block, LinearAttention) for block in blocks):
        yield "cp", "linear attention with cp > 1"


def _torchtitan(job: Job, plan: Parallelism) -> Refusals:
    model = job.model
    for block in (layer.attention for layer in distinct_layers(model)):
        if isinstance(block, GroupedAttention) and block.kv_heads % plan.tp:
            yield "tp", "a tp above kv_heads"
    if expert_blocks(model) and plan.ep < plan.tp:
        yield "ep", "experts with ep below tp"
    if expert_blocks(model) and expert_tp_of(plan) > 1:
        yield "expert_tp", "experts that are split by tp"
    if plan.zero == 1 and plan.dp * plan.cp > 1:
        yield "zero", "ZeRO 1"
    if plan.pp > 1:
        if model.tied:
            yield "pp", "a pipeline with tied embeddings"
        if plan.schedule in ("zero_bubble", "dualpipe") and plan.interleave == 1:
            yield "schedule", f"the {plan.schedule} schedule with one chunk to a stage"
        if plan.schedule == "1f1b" and plan.interleave == 1 and job.microbatches(plan) < plan.pp:
            yield "microbatch", "1F1B with fewer microbatches than stages"


def _nanotron(job: Job, plan: Parallelism) -> Refusals:
    """From the choices of its published sweep, and not from its source."""
    if plan.zero > 1:
        yield "zero", f"ZeRO {plan.zero}"
    if plan.interleave > 1:
        yield "interleave", "interleaving"
    if plan.pp > 1 and plan.schedule not in ("1f1b", "gpipe"):
        yield "schedule", f"the {plan.schedule} schedule"


_RULES: dict[str, Callable[[Job, Parallelism], Refusals]] = {
    "megatron": _megatron,
    "torchtitan": _torchtitan,
    "nanotron": _nanotron,
}
