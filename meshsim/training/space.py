"""The plans that a search goes through."""

import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import fields
from typing import Any, NamedTuple, TypeAlias

from meshsim.errors import ShardingError
from meshsim.models.choices import ONE_VALUE, values_to_try
from meshsim.models.parallelism import AXES, RECOMPUTE, Parallelism, changed_plan, divisors
from meshsim.models.transformer import distinct_layers, expert_blocks
from meshsim.training import rules
from meshsim.training.job import MAX_BATCH, Job

# Unless asked to, a search takes cp past this only while each device keeps so many tokens.
_SMALL_CP = 8
_FEWEST_TOKENS = 1024
_SMALL_TP = 8  # and tp past this only while each device has key-value heads of its own

# A search plays thousands of pipelines, microbatch by microbatch.
MAX_SEARCHED_BATCH = 2**18

# Plans that differ only in their stage of ZeRO. They have the same kernels and activations.
Family: TypeAlias = list[Parallelism]


class Split(NamedTuple):
    """The sizes of a plan's groups."""

    dp: int
    tp: int
    pp: int
    cp: int
    ep: int
    replicas: int
    expert_tp: int | None

    def plan(self, **rest: Any) -> Parallelism:
        return Parallelism(**self._asdict(), **rest)


def split_of(plan: Parallelism) -> Split:
    return Split(plan.dp, plan.tp, plan.pp, plan.cp, plan.ep, plan.replicas, plan.expert_tp)


class Space:
    """Every valid plan that uses all of the job's devices, narrowed by what the user has `given`.

    If the software was not `chosen`, its rules give way to the values that are asked for.
    """

    def __init__(self, job: Job, given: Mapping[str, Any], chosen: bool = False) -> None:
        if job.batch > MAX_SEARCHED_BATCH:
            raise ShardingError(
                f"a search takes a batch of at most {MAX_SEARCHED_BATCH:,} sequences, not "
                f"{job.batch:,}. If that counts tokens, divide it by seq."
            )
        self._given = values_to_try(given, [each.name for each in fields(Parallelism)])
        self._software = {name: self._given.get(name, [None])[0] for name in ONE_VALUE[1:]}
        self.job = job.under(Parallelism(**self._software))
        asked = {name for name, values in self._given.items() if len(values) == 1}
        self._waived = set() if chosen else asked | {"schedule"}

    def splits(self) -> list[Split]:
        """The ways to share out the devices. If there is none, the error says why."""
        job = self.job
        given = self._given
        devices = len(job.allocation.devices)
        model = job.model
        largest_cp = max(_SMALL_CP, job.seq // _FEWEST_TOKENS)
        blocks = [layer.attention for layer in distinct_layers(model)]
        largest_tp = max(_SMALL_TP, *(getattr(block, "kv_heads", 1) for block in blocks))
        has_whole_experts = bool(expert_blocks(model)) and job.software.follows == "torchtitan"
        sizes = itertools.product(
            given.get("tp", [n for n in divisors(model.heads) if n <= largest_tp]),
            given.get("pp", [n for n in divisors(devices) if n <= model.layers]),
            given.get("cp", [n for n in divisors(job.seq) if n <= largest_cp]),
            given.get("ep", divisors(model.experts)),
            given.get("replicas", [1]),
            given.get("expert_tp", [1 if has_whole_experts else None]),
        )
        found: list[Split] = []
        refused: list[Parallelism] = []
        for tp, pp, cp, *rest in sizes:
            dp, left = divmod(devices, tp * pp * cp)
            if left or dp not in given.get("dp", [dp]):
                continue
            split = Split(dp, tp, pp, cp, *rest)
            try:
                split.plan(order=given.get("order", [AXES])[0])
            except ShardingError:
                continue
            if any(self.families(split)):
                found.append(split)
            elif not found:
                refused += next(self._candidates(split), [])[:1]
        if not found:
            raise ShardingError(
                f"no plan uses all {devices:,} devices of {job.topology.name} for a batch of "
                f"{job.batch:,}. {self._nearest_miss(refused) if refused else self._no_split()}"
            )
        return found

    def families(self, split: Split) -> Iterator[Family]:
        """The valid plans with these sizes, each in the default order."""
        if rules.split_objection(self.job, split.plan()):
            return
        for family in self._candidates(split):
            if rules.choice_objection(self.job, family[0]):  # ZeRO has no part in that
                continue
            if accepted := [plan for plan in family if not self._refusal(plan)]:
                yield accepted

    def orders(self, split: Split) -> list[Parallelism]:
        """A plan with these sizes for each order of its axes, the default one first."""
        return [split.plan(order=order, zero=1) for order in self.orders_of_axes(split)]

    def orders_of_axes(self, split: Split) -> list[tuple[str, ...]]:
        return self._given.get("order") or list(itertools.permutations(split.plan().shape))

    def _refusal(self, plan: Parallelism) -> str | None:
        for name, what in rules.refusals(self.job, plan):
            if name not in self._waived:
                return f"{self.job.software.name} does not run {what}."
        return None

    def _candidates(self, split: Split) -> Iterator[Family]:
        job = self.job
        given = self._given
        # The chunks must come out even, if the embedding and the head may each stand for a layer.
        totals = (job.model.layers + ends for ends in range(3))
        even = {v for n in totals if n % split.pp == 0 for v in divisors(n // split.pp)}
        schedules = given.get("schedule", ["1f1b"])
        even |= {2} if {"zero_bubble", "dualpipe"} & {*schedules} else set()
        # Selective recomputation of attention saves next to nothing if that keeps no scores.
        is_futile = job.software.flash_attention and job.software.selective == "attention"
        plain = split.plan(**self._software)
        choices = {
            "microbatch": divisors(max(1, job.batch // split.dp)),
            "interleave": sorted({1, *even}) if split.pp > 1 else [1],
            "recompute": ("none", "full") if is_futile else RECOMPUTE,
            "sequence_parallel": (False, True) if split.tp > 1 else [False],
        }
        options = {name: given.get(name, usual) for name, usual in choices.items()}
        options["schedule"] = schedules if split.pp > 1 else schedules[:1]
        zeros = given.get("zero", range(4) if split.dp * split.cp > 1 else [0])
        zeros = [zero for zero in zeros if zero or split.replicas == 1]
        for values in itertools.product(*options.values()):
            plan = changed_plan(plain, **dict(zip(options, values, strict=True)))
            if zeros and (plan.pp > 1 or plan.interleave == 1):
                yield [changed_plan(plan, zero=zero) for zero in zeros]

    def _nearest_miss(self, refused: Sequence[Parallelism]) -> str:
        """If a larger batch would make some plan valid, that is the one to tell of."""
        job = self.job

        def batch_for(plan: Parallelism) -> float:
            unit = plan.dp * plan.microbatch * (plan.pp if plan.interleave > 1 else 1)
            batch = -(-job.batch // unit) * unit
            return (
                math.inf
                if batch > MAX_BATCH or rules.objection(job._with(batch, job.software), plan)
                else batch
            )

        for plan in refused:
            if not rules.objection(job, plan):
                return f"For instance, for {plan}, {self._refusal(plan)} Try other software."
        plan = min(refused, key=batch_for)
        remedy = f" Or try a batch of {batch_for(plan):,}." if batch_for(plan) < math.inf else ""
        return f"For instance, in {plan}, {rules.objection(job, plan)}{remedy}"

    def _no_split(self) -> str:
        given = ", ".join(f"{name} in {values}" for name, values in self._given.items())
        return (
            f"dp x tp x pp x cp must make that number, tp must divide heads "
            f"({self.job.model.heads}), ep must divide dp x cp x tp, replicas must divide dp and "
            f"come with ZeRO, and an order must name every axis above 1. "
            f"The search was given {given}."
        )
