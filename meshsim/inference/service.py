"""A service: a model, its requests, its dtypes and its engine, whatever the plan."""

import math
from dataclasses import dataclass, replace
from functools import cached_property

from numpy.typing import DTypeLike

from meshsim.compute.dtypes import BITS, dtype_name
from meshsim.errors import ShardingError, whole_number
from meshsim.models import catalogue
from meshsim.models.allocation import Allocation
from meshsim.models.divisions import failure, of_model, with_nearest
from meshsim.models.parallelism import Parallelism, changed_plan
from meshsim.models.software import Software, engine_for
from meshsim.models.transformer import Transformer, expert_blocks
from meshsim.topology import Topology

MAX_LEN = 2**26
MAX_CONCURRENCY = 2**24


@dataclass(frozen=True)
class Service:
    model: Transformer
    topology: Topology
    input_len: int
    output_len: int
    dtype: str
    kv_dtype: str
    software: Software

    @cached_property
    def allocation(self) -> Allocation:
        return Allocation(self.topology)

    @property
    def dense_dtype(self) -> str:
        """Where a model has experts, published checkpoints take only those below 8 bits."""
        return "bfloat16" if expert_blocks(self.model) and BITS[self.dtype] < 8 else self.dtype

    def objection(self, plan: Parallelism, allocation: Allocation) -> str | None:
        """Why the plan makes no sense for serving, if it does not."""
        if plan.cp > 1:
            return f"serving has no context parallelism, and cp is {plan.cp}."
        if plan.pp > self.model.layers:
            return f"there are too few layers for pp: {self.model.layers} / {plan.pp} is below one."
        return allocation.objection(plan) or failure(of_model(self.model, as_served(plan)))

    def checked(self, plan: Parallelism, allocation: Allocation) -> Parallelism:
        if not isinstance(plan, Parallelism):
            raise ShardingError(
                f"a plan is a Parallelism, such as Parallelism(tp=8), not {plan!r}."
            )
        if reason := self.objection(plan, allocation):
            dps = {plan.dp, *(2**n for n in range(plan.dp.bit_length() + 2))}
            raise with_nearest(reason, plan, dps, lambda near: not self.objection(near, allocation))
        return replace(as_served(plan))

    def __str__(self) -> str:
        return (
            f"{self.model.name} ({self.model.parameters / 1e9:.4g}B parameters) in {self.dtype} on "
            f"{self.topology.name}, with {self.input_len:,} tokens in and {self.output_len:,} out"
        )


def as_served(plan: Parallelism) -> Parallelism:
    """An engine keeps one copy of the experts in a group of tp. What ep leaves splits each."""
    split = plan.expert_tp or plan.tp // math.gcd(plan.tp, plan.ep // math.gcd(plan.ep, plan.dp))
    return changed_plan(plan, zero=0, replicas=1, expert_tp=None if split == plan.tp else split)


def service_of(
    model: catalogue.ModelLike,
    topology: Topology,
    input_len: int,
    output_len: int,
    dtype: DTypeLike,
    kv_dtype: DTypeLike | None,
    software: Software | str | None,
) -> Service:
    weights = _dtype(dtype, "dtype")
    usual = "float8" if BITS[weights] <= 8 else weights
    return Service(
        catalogue.model(model),
        topology,
        whole_number(input_len, "input_len, in tokens,", ShardingError, 1, MAX_LEN),
        whole_number(output_len, "output_len, in tokens,", ShardingError, 1, MAX_LEN),
        weights,
        _dtype(usual if kv_dtype is None else kv_dtype, "kv_dtype"),
        engine_for(software),
    )


def _dtype(given: DTypeLike, what: str) -> str:
    name = dtype_name(given)
    if not (4 <= BITS[name] <= 32 and "float" in name) and name not in ("int4", "int8"):
        raise ShardingError(f"{what} is a float of 4 to 32 bits, int8 or int4, not {name}.")
    return name
