"""A pool: the devices of one plan. It says what each stage holds, and what each runs in a pass."""

import itertools
from collections import Counter
from functools import cached_property
from typing import NamedTuple

from meshsim.compute import MemoryBound
from meshsim.compute.timing import seconds
from meshsim.compute.work import arithmetic_seconds, memory_seconds
from meshsim.inference import memory
from meshsim.inference.memory import Memory
from meshsim.inference.passes import Batch, Forward, Items, PricedKernel
from meshsim.inference.ranks import EngineRanks
from meshsim.inference.service import Service
from meshsim.models.allocation import Allocation
from meshsim.models.blocks import Experts
from meshsim.models.operations import HALF, Transfer
from meshsim.models.parallelism import Parallelism, group_sizes
from meshsim.models.transformer import (
    deal_layers,
    distinct_layers,
    embedding_parameters,
    head_parameters,
    layer_kinds,
)


class ServedPart(NamedTuple):
    """The embedding, a layer or the head, in one pass."""

    items: tuple[PricedKernel | Transfer, ...]
    operations: int  # that the host issues
    gaps: float  # the seconds in which the device does nothing that has an estimate


class Pool:
    def __init__(self, service: Service, plan: Parallelism, allocation: Allocation) -> None:
        self.service = service
        self.plan = plan
        self.ranks = EngineRanks(plan, allocation, service.software)
        model = service.model
        kinds = iter(layer_kinds(model))
        # By stage, its parts in order. The embedding is part 0, and the head the last.
        self.stages = [
            [kind + 1 for kind in itertools.islice(kinds, layers)]
            for layers in deal_layers(model.layers, plan.pp)
        ]
        self.stages[0].insert(0, 0)
        self.stages[-1].append(len(distinct_layers(model)) + 1)
        self.counts = [Counter(parts) for parts in self.stages]

    def __reduce__(self) -> tuple[object, ...]:
        return Pool, (self.service, self.plan, self.ranks.allocation)

    def parts(self, batch: Batch) -> list[ServedPart]:
        forward = Forward(self.service, self.plan, batch)
        software = self.service.software
        sizes = group_sizes(self.plan)

        def part(items: Items, routes: bool = False) -> ServedPart:
            kept = [x for x in items if isinstance(x, PricedKernel) or sizes[x.among] > 1]
            gaps = len(kept) * float(software.kernel_gap) + routes * float(software.routing_gap)
            # In a CUDA graph the small kernels have no launch of their own, so they count as one.
            small = [x for x in kept if isinstance(x, PricedKernel) and x.reads == "overhead"]
            nbytes = sum(each.kernel.nbytes for each in small)
            merged = PricedKernel(MemoryBound(nbytes), "overhead")
            rest = (x for x in kept if not (isinstance(x, PricedKernel) and x.reads == "overhead"))
            return ServedPart((merged, *rest), len(kept), gaps)

        layers = (
            part(forward.layer(x), isinstance(x.mlp, Experts))
            for x in distinct_layers(self.service.model)
        )
        return [part(forward.embedding()), *layers, part(forward.head())]

    def send(self, batch: Batch) -> Transfer:
        """From one stage to the next."""
        return Transfer("pp", "permute", HALF * batch.tokens * self.service.model.hidden)

    def issuing(self, parts: list[ServedPart]) -> float:
        """The host's seconds for a pass that is in no CUDA graph, as a prefill is not."""
        count = sum(parts[number].operations for stage in self.stages for number in stage)
        return count * float(self.service.software.host_time)

    def factor_of(self, work: PricedKernel) -> tuple[float, float]:
        """A kernel's estimate, and the factor on it. No engine beats the data sheet."""
        device = self.service.allocation.device
        kernel = work.kernel
        estimate = seconds(kernel, device, sustained=True)
        if work.factor >= 1:
            return estimate, work.factor
        least = max(arithmetic_seconds(kernel, device), memory_seconds(kernel.nbytes, device))
        return estimate, min(1.0, max(work.factor, least / estimate))

    def limit_of(self, work: PricedKernel) -> str:
        """What a kernel's time is counted under: what it reads, unless its arithmetic is longer."""
        device = self.service.allocation.device
        kernel = work.kernel
        is_busy = arithmetic_seconds(kernel, device) > memory_seconds(kernel.nbytes, device)
        return "arithmetic" if is_busy else work.reads

    def _by_stage(self, by_part: list[int]) -> list[int]:
        return [sum(by_part[part] * n for part, n in counts.items()) for counts in self.counts]

    @cached_property
    def _weights(self) -> list[int]:
        model = self.service.model
        plan = self.plan
        head = head_parameters(model, plan.tp, plan.pp)
        layers = (
            memory.weight_bytes(self.service, plan, layer) for layer in distinct_layers(model)
        )
        return self._by_stage([HALF * embedding_parameters(model, plan.tp), *layers, HALF * head])

    @cached_property
    def _workspace(self) -> int:
        return memory.workspace_bytes(self.service, self.plan)

    def caches(self, tokens: int) -> list[int]:
        """By stage, a device's bytes for one request."""
        layers = distinct_layers(self.service.model)
        each = (memory.cache_bytes(self.service, self.plan, layer, tokens) for layer in layers)
        return self._by_stage([0, *each, 0])

    def held(self, requests: int, tokens: int) -> list[Memory]:
        """By stage, where each replica has so many requests."""
        both = zip(self._weights, self.caches(tokens), strict=True)
        return [Memory(weights, requests * cache, self._workspace) for weights, cache in both]

    def room(self, tokens: int) -> int:
        """The most requests that fit on one replica."""
        free = self.service.allocation.capacity - self._workspace
        both = zip(self._weights, self.caches(tokens), strict=True)
        return max(0, min((free - weights) // cache for weights, cache in both))
