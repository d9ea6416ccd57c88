"""A job: a model, a cluster, a batch and its software. It keeps what its plans have in common."""

import math
import numbers
from collections.abc import Hashable
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from meshsim.compute.dtypes import dtype_name, rate_of
from meshsim.compute.kernels import Kernel
from meshsim.compute.timing import seconds
from meshsim.errors import ShardingError, whole_number
from meshsim.models.allocation import Allocation
from meshsim.models.layers import BACKWARD, FORWARD, Part, Parts
from meshsim.models.operations import Transfer, in_order
from meshsim.models.parallelism import Parallelism, changed_plan, expert_tp_of
from meshsim.models.share import Recipe
from meshsim.models.software import Software, software_for
from meshsim.models.transformer import Transformer, layer_kinds
from meshsim.support.caches import remember
from meshsim.topology import Topology
from meshsim.topology.network import Floats
from meshsim.training.pipeline import Pipeline

MAX_BATCH = 2**24
MAX_SEQ = 2**26

_MOST_PARTS = 2048  # kept at once. The search for a dense model needs about a thousand.


class Job:
    """All that a step is predicted from, but its plan."""

    def __init__(
        self,
        model: Transformer,
        topology: Topology,
        batch: int,
        seq: int,
        software: Software | str | None = None,
        dtype: DTypeLike = "bfloat16",
        ranks: ArrayLike | None = None,
        imbalance: float = 1.0,
    ) -> None:
        self.model = model
        self.topology = topology
        self.batch = whole_number(batch, "batch, in sequences,", ShardingError, 1, MAX_BATCH)
        self.seq = whole_number(seq, "seq, in tokens,", ShardingError, 1, MAX_SEQ)
        self.allocation = Allocation(topology, ranks)
        self.device = self.allocation.device
        self.capacity = self.allocation.capacity
        self.software = software_for(software, model, self.device)
        self.dtype = dtype_name(dtype)
        if not self.dtype.startswith(("float4", "float8", "float16", "bfloat16")):
            raise ShardingError(
                f"a step's dtype is bfloat16, float16, float8 or float4, not {self.dtype}."
            )
        if not (isinstance(imbalance, numbers.Real) and 1 <= float(imbalance) < math.inf):
            raise ShardingError(
                "imbalance is the tokens of the fullest device of ep over the mean, so it is a "
                f"number of at least 1, not {imbalance!r}."
            )
        self.imbalance: float = float(imbalance)
        self.peak: float = rate_of(self.dtype, self.device).peak
        self._recipe: Recipe = Recipe(model, self.seq, self.software, self.dtype, self.imbalance)
        self.routes: dict[Hashable, Any] = {}  # the screen's
        self._kernels: dict[Kernel, float] = {}
        self._compute: dict[Hashable, Any] = {}
        self._parts: dict[Hashable, Any] = {}
        self._pipelines: dict[Hashable, Any] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return Job, (self.model, self.topology, self.batch, self.seq, self.software, *self._rest)

    @property
    def _rest(self) -> tuple[str, tuple[int, ...] | None, float]:
        return self.dtype, self.allocation.chosen, self.imbalance

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Job) and self.__reduce__() == other.__reduce__()

    def __hash__(self) -> int:
        return hash((self.model, self.batch, self.seq))

    def under(self, plan: Parallelism) -> "Job":
        """With what the plan says of attention and overlap, in place of what the software does."""
        given = {name: getattr(plan, name) for name in ("flash_attention", "overlap")}
        software = replace(self.software, **{k: v for k, v in given.items() if v is not None})
        return self if software == self.software else self._with(self.batch, software)

    def _with(self, batch: int, software: Software) -> "Job":
        return Job(self.model, self.topology, batch, self.seq, software, *self._rest)

    def kernel_seconds(self, kernel: Kernel) -> float:
        if (time := self._kernels.get(kernel)) is None:
            time = self._kernels[kernel] = seconds(kernel, self.device, sustained=True)
        return time

    def compute_seconds(self, parts: Parts) -> Floats:
        """By part: the kernels of a forward and a backward pass."""

        def of_part(part: Part) -> float:
            items = in_order(part.passes[FORWARD] + part.passes[BACKWARD])
            return sum(self.kernel_seconds(k) for k in items if not isinstance(k, Transfer))

        return remember(self._compute, parts, lambda: np.array([of_part(p) for p in parts.plain]))

    def microbatches(self, plan: Parallelism) -> int:
        """How many each pipeline works through."""
        return self.batch // (plan.dp * plan.microbatch)

    def moves_as(self, plan: Parallelism) -> int:
        """The stage of ZeRO whose transfers the plan makes."""
        return min(plan.zero, 1) if self.software.gathers_once and plan.pp > 1 else plan.zero

    def parts(self, plan: Parallelism) -> Parts:
        # Of dp and pp, parts know only whether there is anyone else along them.
        copies = plan.dp // plan.replicas * plan.cp
        split = expert_tp_of(plan)
        others = copies > 1, copies * plan.tp > plan.ep * split, plan.pp > 1 and plan.schedule
        axes = plan.tp, plan.cp, plan.ep, split
        key = axes, others, plan.microbatch, plan.recompute, plan.sequence_parallel

        def make() -> Parts:
            return Parts(self._recipe, changed_plan(plan, zero=1))

        return remember(self._parts, key, make, _MOST_PARTS)

    def pipeline(self, plan: Parallelism) -> Pipeline:
        schedule = plan.schedule if plan.pp > 1 else "1f1b"
        key = plan.pp, plan.interleave, self.microbatches(plan), schedule
        return remember(self._pipelines, key, lambda: Pipeline(layer_kinds(self.model), *key))
