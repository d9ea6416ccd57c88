"""What each stage runs in a step. Both the workload and the search's screen are read from this."""

from typing import NamedTuple

from meshsim.compute import MemoryBound
from meshsim.models.layers import BACKWARD, FORWARD, Part, Weights
from meshsim.models.operations import HALF, Pass, Transfer, settled
from meshsim.models.parallelism import Parallelism, group_sizes
from meshsim.models.software import gradient_itemsize, overlapped, slowest_pace
from meshsim.models.transformer import (
    distinct_layers,
    norm_parameters,
    unsplit_parameters,
    vocabulary_parameters,
)
from meshsim.training.job import Job
from meshsim.training.memory import stage_weights

# Bytes read and written for each parameter, to unscale and clip its gradient, run Adam in float32,
# and copy the result back.
_UPDATE_TRAFFIC = 50


class Bucket(NamedTuple):
    """Parts in a row, whose weights or gradients travel together."""

    part: Part
    times: int

    @property
    def weights(self) -> Weights:
        return Weights._make(self.times * count for count in self.part.weights)


class StepProgram:
    """One plan of a job: its parts, its pipeline, and what moves around their passes."""

    def __init__(self, job: Job, plan: Parallelism) -> None:
        self.job = job
        self.plan = plan
        self.software = job.software
        self.model_parts = job.parts(plan)
        self.pipeline = job.pipeline(plan)
        self.zero = job.moves_as(plan)
        self.parts = self.model_parts.under(self.zero)
        self.pace = slowest_pace(self.software, plan.dp * plan.cp)

        # Between stages, each device of tp sends only its own part of the activation. Without
        # sequence parallelism, those that receive the parts then gather them.
        nbytes = self.model_parts.share.nbytes
        self.send = Transfer("pp", "permute", -(-nbytes // plan.tp))
        gathers = plan.pp > 1 and plan.tp > 1 and not plan.sequence_parallel
        self.receive: Pass = (Transfer("tp", "all_gather", nbytes),) if gathers else ()

    def contents(self, chunk: int) -> list[Bucket]:
        """The parts of one chunk of the model, in forward order."""
        held = self.pipeline.contents[self.pipeline.content_of[chunk]]
        return [Bucket(self.parts[number], times) for number, times in held]

    def buckets(self, chunk: int) -> list[Bucket]:
        """The same, with its layers cut into buckets."""
        buckets = []
        for part, times in self.contents(chunk):
            nbytes = gradient_itemsize(self.software) * sum(part.weights)
            each = max(1, -(-int(self.software.bucket_size) // nbytes))
            whole, left = divmod(times, each)
            if left:
                buckets.append(Bucket(part, left))
            buckets += [Bucket(part, each)] * whole
        return buckets

    def sync(self, direction: int, weights: Weights) -> Pass:
        """What moves once a step: weights before the first pass, and gradients after the last.

        ZeRO 1 and 2 update a shard of the weights, and so must gather them for the next step.
        """
        sizes = group_sizes(self.plan)
        itemsize = gradient_itemsize(self.software)
        transfers: tuple[Transfer, ...] = ()
        if direction == FORWARD and self.zero in (1, 2):
            transfers = weights.sync("all_gather", HALF)
        elif direction == BACKWARD and self.zero < 2:
            transfers = weights.sync("reduce_scatter" if self.zero else "all_reduce", itemsize)
        if direction == BACKWARD and sizes["replicas"] > 1:
            kinds = "replicas", "expert_replicas"
            transfers += weights.shards(sizes).sync("all_reduce", itemsize, kinds)
        return settled(transfers, sizes, ())

    def overlaps_sync(self, direction: int) -> bool:
        return "dp" in overlapped(self.software) and bool(self.sync(direction, Weights(1, 1)))

    def blocking_sync(self, direction: int, stage: int) -> Pass:
        """That of a whole stage, unless its buckets overlap with its passes."""
        model = self.job.model
        kind = self.pipeline.kind_of[stage]
        found: tuple[Transfer, ...] = ()
        if direction == BACKWARD and self.plan.sequence_parallel and self.plan.tp > 1:
            # Each device of tp ran the norms on its own tokens only.
            each = (
                0,
                *(unsplit_parameters(model, layer) for layer in distinct_layers(model)),
                norm_parameters(model),
            )
            unsplit = sum(a * b for a, b in zip(each, kind.counts, strict=True))
            found = (Transfer("tp", "all_reduce", gradient_itemsize(self.software) * unsplit),)
        if "dp" in overlapped(self.software):
            return found
        return self.sync(direction, stage_weights(self.model_parts, kind)) + found

    def between_stages(self) -> list[tuple[int, int, Transfer]]:
        """Pairs of stages that hold the same weights, and the sum of their gradients."""
        pipeline = self.pipeline
        model = self.job.model
        itemsize = gradient_itemsize(self.software)
        last = pipeline.stages - 1
        if pipeline.is_mirrored:
            shared = {stage: self._updated(stage) for stage in range(pipeline.stages // 2)}
        elif model.tied and pipeline.stage_of[-1]:
            shared = {0: vocabulary_parameters(model, self.plan.tp)}
        else:
            shared = {}
        return [
            (s, last - s, Transfer("pp", "all_reduce", itemsize * n)) for s, n in shared.items()
        ]

    def update(self, stage: int) -> Pass:
        """Adam and, in a narrow dtype, quantising the layers' new weights."""
        share = self.model_parts.share
        update = MemoryBound(_UPDATE_TRAFFIC * self._updated(stage))
        if share.operand == HALF:
            return (update,)
        kind = self.pipeline.kind_of[stage]
        weights = stage_weights(self.model_parts, kind._replace(counts=(0, *kind.counts[1:-1], 0)))
        held = weights.shards(group_sizes(self.plan)) if self.zero == 3 else weights
        return update, share.cast(sum(held))

    def _updated(self, stage: int) -> int:
        weights = stage_weights(self.model_parts, self.pipeline.kind_of[stage])
        return sum(weights.shards(group_sizes(self.plan)) if self.zero else weights)
