"""A step, written down as a workload. Each kind of pass is written once, for all stages."""

import itertools
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from meshsim.models.layers import BACKWARD, FORWARD, OF_INPUT, OF_WEIGHTS, Part
from meshsim.models.operations import Transfer
from meshsim.models.placement import Ranks
from meshsim.models.software import overlapped
from meshsim.models.writing import Line, Sheet
from meshsim.topology.network import Ints
from meshsim.training.memory import held_as, resident
from meshsim.training.program import Bucket, StepProgram
from meshsim.workloads.actions import COMPUTE_STREAM, DELAY, HOLD, Repeat
from meshsim.workloads.indices import offsets
from meshsim.workloads.program import Block
from meshsim.workloads.workload import Workload
from meshsim_kernels.pipeline import KINDS

# By kind. A trace shows each before the number of its microbatch.
PASS_NAMES = ("forward", "backward", "backward for the input", "backward for the weights")


def workload_of(program: StepProgram) -> Workload:
    """Its ranks count in the order of the plan's mesh."""
    return _StepWriter(program).workload(sustained=True)


def operations_in(program: StepProgram) -> int:
    """A little more than its workload has, without writing that."""
    pipeline = program.pipeline
    legs = 4 * (program.plan.ep > 1)
    each = [sum(part.counts[:2]) + 9 + legs + 8 * (len(part.counts) > 2) for part in program.parts]
    in_passes = int(pipeline.stage_counts.sum(axis=0) @ each) + 8 * len(pipeline.counts)
    return (pipeline.microbatches // (1 + pipeline.is_mirrored) + 2) * in_passes


class _StepWriter(Sheet):
    def __init__(self, program: StepProgram) -> None:
        ranks = Ranks(program.plan, program.job.allocation, program.software)
        super().__init__(ranks, program.pace)
        self.program = program
        self._pipeline = program.pipeline
        self._on_each_stage(self._begin)
        self._play_passes()
        self._on_each_stage(self._reduce)
        for stage, peer, transfer in program.between_stages():
            action = self.ranks.legs(transfer)[0].action
            Line(self).add(action, transfer.nbytes, "", self.pairs(stage, peer))
        if program.plan.pp > 1:  # gradients are clipped by their overall norm, so all must be ready
            Line(self).run((Transfer("pp", "barrier", 0),))
        self._on_each_stage(lambda stage, line: line.run(program.update(stage), "optimizer"))

    def _on_each_stage(self, write: Callable[[int, Line], object]) -> None:
        for stage, ranks in enumerate(self.stages):
            key = write, self._pipeline.kind_of[stage]
            self.draft.add(self.block(key, partial(write, stage)), 1, ranks)

    def _begin(self, stage: int, line: Line) -> None:
        program = self.program
        kind = self._pipeline.kind_of[stage]
        for name, nbytes in resident(program.job, program.plan, program.model_parts, kind).items():
            self.draft.add(HOLD, nbytes, self.everyone, "", name)
        line.run(program.blocking_sync(FORWARD, stage))
        if program.overlaps_sync(FORWARD):
            chunk = self._pipeline.chunks_of[stage, 0]
            self._fetch(line, program.buckets(chunk)[: 1 if self._is_first(chunk) else None])

    def _is_first(self, chunk: int) -> bool:
        return bool(self._pipeline.counts[chunk, 0])

    def _reduce(self, stage: int, line: Line) -> None:
        line.wait_for_buckets("gradients")
        line.run(self.program.blocking_sync(BACKWARD, stage))

    def _part(self, part: Part, kind: int) -> Repeat:
        """It takes the longer of the device's time and the host's time to issue its operations."""
        saved, rebuilt = zip((part.saved, part.rebuilt), held_as(part), strict=True)
        takes = {FORWARD: saved, OF_WEIGHTS: (0, "")}.get(kind, rebuilt)
        gives = [rebuilt, saved] if kind in (BACKWARD, OF_WEIGHTS) else []

        def write(line: Line) -> None:
            begun = line.add(HOLD, *takes)
            seconds = part.issuing(self.program.software)[kind]
            host = self.draft.add(DELAY, seconds, self.everyone, "", "held up by the host", [begun])
            line.run(part.passes[kind], part.name)
            line.awaited.append(host)
            for nbytes, name in gives:
                if nbytes:
                    line.add(HOLD, -nbytes, name)
            line.here()

        return self.block((part, kind), write)

    def _pass(self, number: int, syncs: bool) -> Repeat:
        """One that `syncs` waits for its weights, or sends each bucket of gradients off."""
        program = self.program
        chunk, kind = divmod(number, KINDS)
        buckets = program.buckets(chunk) if syncs else program.contents(chunk)
        receive = program.receive if self._pipeline.takes[number] >= 0 else ()
        fetches = self._fetches(chunk) if syncs and kind == FORWARD else []

        def write(line: Line) -> None:
            line.run(receive)
            pairs = list(itertools.zip_longest(buckets, fetches))
            for bucket, fetched in pairs if kind == FORWARD else reversed(pairs):
                if fetched is not None:
                    line.wait_for_buckets("weights")
                    self._fetch(line, fetched)
                line.repeat(self._part(bucket.part, kind), bucket.times)
                if syncs and kind != FORWARD:
                    line.start(program.sync(BACKWARD, bucket.weights))
                    line.add(DELAY, 0.0)  # a pass ends with its compute, not with this transfer

        return self.block((kind, syncs, bool(receive), *buckets, None, *fetches), write)

    def _fetches(self, chunk: int) -> list[tuple[Bucket, ...]]:
        """What to fetch as each bucket begins. A stage fetches its next chunk during this one.

        The very first chunk has nothing to hide behind, so it fetches its own one bucket ahead.
        """
        chunks = self._pipeline.chunks_of[self._pipeline.stage_of[chunk]].tolist()
        later = chunks[chunks.index(chunk) :][1:2]
        own = [(each,) for each in self.program.buckets(chunk)[1:] if self._is_first(chunk)]
        return [*own, tuple(bucket for each in later for bucket in self.program.buckets(each))]

    def _fetch(self, line: Line, buckets: Sequence[Bucket]) -> None:
        for bucket in buckets:
            line.start(self.program.sync(FORWARD, bucket.weights))

    def _play_passes(self) -> None:
        """Each pass is up to four rows: wait for its input, run, send, and wait until that is sent.

        A receiver is always ready, so that only the sender decides when a send starts.
        """
        program = self.program
        draft = self.draft
        pipeline = self._pipeline
        passes, microbatch = pipeline.in_order()
        kind = passes % KINDS
        stage = pipeline.stage_of[passes // KINDS]
        takes, gives = pipeline.takes[passes], pipeline.gives[passes]
        receives = takes >= 0
        sends = gives >= 0
        is_first = (kind == FORWARD) & (microbatch == 0)
        is_last = (kind != FORWARD) & (kind != OF_INPUT) & (microbatch == microbatch.max())
        fetches = is_first & program.overlaps_sync(FORWARD)
        reduces = is_last & program.overlaps_sync(BACKWARD)
        syncs = fetches | reduces

        def each(make: Callable[..., int], *keys: Ints) -> Ints:
            """What `make` gives for each pass. It is called once for each distinct key."""
            table = np.zeros([key.max() + 1 for key in keys], np.int64)
            table[keys] = 1
            table[table > 0] = [make(*key) for key in np.argwhere(table).tolist()]
            return np.asarray(table[keys])

        peer = np.where(sends, pipeline.stage_of[pipeline.peer[passes]], stage)
        ranks = np.array(self.stages)[stage]
        runs = each(lambda *key: draft.action(self._pass(*key)), passes, syncs * 1)
        labels = each(lambda k, m: draft.text(f"{PASS_NAMES[k]} {m}"), kind, microbatch)
        routes = each(lambda s, p: s != p and self.pairs(s, p), stage, peer)
        streams = each(lambda s, p: draft.text(f"pp {s} to {p}"), stage, peer)
        mark = draft.action(DELAY), 0, ranks, draft.text(COMPUTE_STREAM), draft.text("bubble")
        action = draft.action(self.ranks.legs(program.send)[0].action)
        send = action, program.send.nbytes, routes, streams, 0
        blocks = sends & ("pp" not in overlapped(program.software))
        present = np.column_stack([receives, np.ones_like(sends), sends, blocks])
        row = len(draft) + np.cumsum(present).reshape(-1, 4) - 1
        sent_by = np.zeros((gives.max() + 2, pipeline.microbatches), np.int64)
        sent_by[gives, microbatch] = row[:, 2]
        awaits = sent_by[takes, microbatch], -1, row[:, 1], row[:, 2]
        columns: tuple[Any, ...] = (
            *zip(mark, (runs, 1, ranks, 0, labels), send, mark, strict=True),
            awaits,
        )
        actions, amount, groups, stream, name, after = (
            np.column_stack([np.broadcast_to(cell, len(passes)) for cell in column])[present]
            for column in columns
        )
        waits = offsets(after >= 0), after[after >= 0]
        draft.extend(Block(actions, amount.astype(float), groups, stream, name, *waits))
