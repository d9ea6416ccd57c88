"""What a device holds: by kind, and the part of that which stays for the whole step."""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from meshsim.models.amounts import Amounts
from meshsim.models.layers import Part, Parts, Weights
from meshsim.models.operations import FLOAT, HALF
from meshsim.models.parallelism import Parallelism, group_sizes
from meshsim.models.software import gradient_itemsize
from meshsim.training.job import Job
from meshsim.training.pipeline import Contents, Pipeline, StageKind
from meshsim_kernels.pipeline import highest_levels

_MOMENTS = 2 * FLOAT  # Adam's bytes for each parameter

# The allocations that make up `workspace`.
WORKSPACE = ("logits", "recomputed", "buffers", "overhead")


@dataclass(frozen=True)
class Memory(Amounts):
    """The bytes that a training device holds at its peak, as attributes and as a mapping.

    Attributes:
        weights: The device's share of the parameters.
        gradients: Their gradients.
        optimizer: Adam's two moments, and its copy of the weights in float32.
        activations: What the layers save for the backward pass.
        workspace: The rest: the logits, a layer being recomputed, the buffers of communication, and
            the software's overhead.
    """

    weights: int
    gradients: int
    optimizer: int
    activations: int
    workspace: int


def memory_of(allocations: Mapping[str, int]) -> Memory:
    kinds = {name: allocations.get(name, 0) for name in Memory.__annotations__}
    return Memory(**kinds | {"workspace": sum(allocations.get(name, 0) for name in WORKSPACE)})


def held_as(part: Part) -> tuple[str, str]:
    """The names of what it saves, and of what it holds only during its backward pass."""
    return ("activations", "recomputed") if part.name == "layer" else ("logits", "logits")


def stage_weights(parts: Parts, stage: StageKind) -> Weights:
    """The parameters of one device of a stage, before ZeRO cuts them."""
    shared = experts = 0
    for part, count in zip(parts.plain, stage.counts, strict=True):
        shared += count * part.weights.shared
        experts += count * part.weights.experts
    return Weights(shared, experts)


def resident(job: Job, plan: Parallelism, parts: Parts, stage: StageKind) -> dict[str, int]:
    """What is there for the whole step."""
    software = job.software
    weights = stage_weights(parts, stage)
    whole = sum(weights)
    shard = sum(weights.shards(group_sizes(plan)))
    gradient = gradient_itemsize(software)
    buffers = parts.buffers
    held = {
        "weights": HALF * (shard if plan.zero >= 3 else whole),
        "gradients": gradient * (shard if plan.zero >= 2 else whole),
        "optimizer": (FLOAT + _MOMENTS) * (shard if plan.zero >= 1 else whole),
    }
    held["gradients"] += HALF * whole * software.gradient_copy
    if plan.zero == 3 and not software.sharded_copy:
        held |= {"weights": FLOAT * shard, "optimizer": _MOMENTS * shard}
    if job.moves_as(plan) < plan.zero and shard < whole:
        buffers += whole * (gradient + HALF * (plan.zero == 3))
    elif plan.zero >= 2 and shard < whole:
        present = zip(parts.plain, stage.counts, strict=True)
        largest = max(sum(part.weights) for part, count in present if count)
        # A gradient on its way out and, under ZeRO 3, the weights in use and those fetched ahead.
        buffers += largest * (gradient + (2 * HALF if plan.zero == 3 else 0))
    return held | {"buffers": buffers, "overhead": int(software.overhead)}


def screened_memory(job: Job, plan: Parallelism) -> Memory:
    """The peak that the engine will find, without running it."""
    return Memory(*Scales(job).peaks([plan])[0])


class Scales:
    """Weighs plans with the same sizes of axes, for a search to rule them out by."""

    def __init__(self, job: Job) -> None:
        self._job = job
        self._resident: dict[Hashable, tuple[int, ...]] = {}

    def peaks(self, plans: Sequence[Parallelism]) -> list[tuple[int, ...]]:
        """The fields of Memory, for plans that differ only in their stage of ZeRO."""
        parts = self._job.parts(plans[0])
        pipeline = self._job.pipeline(plans[0])
        passing = list(zip(pipeline.kinds, _passing(parts, pipeline), strict=True))
        peaks: list[tuple[int, ...]] = []
        for plan in plans:
            by_stage = []
            for stage, (activations, rest) in passing:
                weights, gradients, optimizer, others = self._states(plan, parts, stage)
                workspace = others + parts.buffers + rest
                by_stage.append((weights, gradients, optimizer, activations, workspace))
            peaks.append(max(by_stage, key=sum))
        return peaks

    def _states(self, plan: Parallelism, parts: Parts, stage: StageKind) -> tuple[int, ...]:
        """What is resident, less the layers' own buffers, which change with the microbatch."""
        key = plan.zero, stage.counts
        if key not in self._resident:
            *states, buffers, overhead = resident(self._job, plan, parts, stage).values()
            self._resident[key] = *states, buffers - parts.buffers + overhead
        return self._resident[key]


def _passing(parts: Parts, pipeline: Pipeline) -> list[list[int]]:
    """For each kind of stage, the activations and the other passing bytes at its peak."""
    changes = np.array([_changes(parts, contents) for contents in pipeline.contents], float)
    peaks = highest_levels(pipeline.opening, pipeline.content_of, changes)
    return [[int(activations), int(rest)] for activations, rest in peaks.tolist()]


def _changes(parts: Parts, contents: Contents) -> list[list[int]]:
    """By kind of pass: what it adds of those two, and how far above its end it was at its peak."""
    saved = [0, 0]
    rebuilt = 0
    peak = [0, 0]
    for number, times in contents:
        part = parts.plain[number]
        saved[part.name != "layer"] += times * part.saved
        rebuilt += times * part.rebuilt
        peak = max(peak, [saved[0], saved[1] + part.rebuilt], key=sum)
    activations, rest = saved
    changes = [activations, rest, 0, 0], [-activations, -rest, *peak], [0, rebuilt, 0, 0]
    return [*changes, [-activations, -rest - rebuilt, 0, 0]]
