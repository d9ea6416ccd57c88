"""A pipeline: the layers of each chunk, the chunks of each stage, and when their passes end."""

import itertools
from collections.abc import Hashable, Sequence
from functools import cached_property
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from meshsim.models.layers import BACKWARD, FORWARD, OF_INPUT, OF_WEIGHTS
from meshsim.models.transformer import deal_layers
from meshsim.support.caches import remember
from meshsim.topology.network import Floats, Ints
from meshsim.training.schedules import SCHEDULES
from meshsim_kernels.pipeline import KINDS, play_passes

MAX_PASSES = 2**24

# What a chunk holds, in forward order: (which of the model's parts, how many in a row).
Contents: TypeAlias = tuple[tuple[int, int], ...]

_NO_ENDS = np.empty((0, 0))


class Durations(NamedTuple):
    """The seconds that passes are made of."""

    parts: Sequence[Sequence[float]]  # by part, and by kind of pass
    receive: float = 0.0
    send: float = 0.0
    lag: float = 0.0  # after a send has left its stage free, until it arrives
    head_start: float = 0.0  # by which the first layer of a backward pass is quicker


class StageKind(NamedTuple):
    """A kind of stage: all those whose chunks hold the same."""

    first: int
    last: int
    counts: tuple[int, ...]  # of each part


class Pipeline:
    """Chunks count along the model. Under DualPipe, those of its second copy follow.

    A pass is known by the number chunk * KINDS + kind.
    """

    def __init__(
        self, kinds: Sequence[int], stages: int, interleave: int, microbatches: int, schedule: str
    ) -> None:
        """`kinds` has the kind of each layer, counted from 0."""
        self.stages = stages
        self.microbatches = microbatches
        length = stages * interleave
        self.is_mirrored = schedule == "dualpipe" and interleave == 1
        position = np.arange(length)
        own, self.stage_of = np.divmod(position, stages)
        if self.is_mirrored:
            self.stage_of = np.concatenate([position, position[::-1]])
            own = np.tile(position * 2 // stages, 2)
            position = np.tile(position, 2)
        elif schedule == "dualpipe":
            self.stage_of = np.minimum(position, position[::-1])
        self.chunks_of = np.empty((stages, own.max() + 1), np.int64)
        chunk = np.arange(len(position))
        self.chunks_of[self.stage_of, own] = chunk

        held = _contents(kinds, length)
        self.contents = list(dict.fromkeys(held))
        self.content_of = np.array(list(map(self.contents.index, held)))[position]
        counts = np.zeros((len(self.contents), max(kinds) + 3), np.int64)
        for row, contents in zip(counts, self.contents, strict=True):
            np.add.at(row, *np.transpose(contents))
        self.counts = counts[self.content_of]  # by chunk and part
        self.stage_counts = self.counts[self.chunks_of].sum(axis=1)
        self.stage_layers: list[int] = self.stage_counts[:, 1:-1].sum(axis=1).tolist()

        self.peer, self.gives, self.takes = _queues(self.stage_of, position, length)

        self._schedule = SCHEDULES[schedule]
        self._interleave = interleave
        self._played: dict[Hashable, Any] = {}
        alike: dict[bytes, list[int]] = {}
        for stage, chunks in enumerate(self.content_of[self.chunks_of]):
            alike.setdefault(chunks.tobytes(), []).append(stage)
        self.kinds: list[StageKind] = []
        self.kind_of: dict[int, StageKind] = {}
        for same in alike.values():
            kind = StageKind(same[0], same[-1], tuple(self.stage_counts[same[0]].tolist()))
            self.kinds.append(kind)
            self.kind_of |= dict.fromkeys(same, kind)

    def listed(self, stages: Sequence[int], microbatches: int) -> Ints:
        """A row of passes for each of some stages. Short rows end in -1."""
        rows = [self._schedule(s, self.stages, self._interleave, microbatches) for s in stages]
        passes = np.full((len(rows), max(map(len, rows))), -1, np.int32)
        for stage, row, listed in zip(stages, passes, rows, strict=True):
            numbers = (self.chunks_of[stage, :, None] * KINDS + np.arange(KINDS)).ravel()
            row[: len(listed)] = numbers[np.fromiter(listed, np.int64, len(listed))]
        return passes  # type: ignore[return-value]

    @cached_property
    def passes(self) -> Ints:
        return self.listed(range(self.stages), self.microbatches)

    @cached_property
    def opening(self) -> Ints:
        """Enough passes to show the most that is held, by the first and last stage of each kind."""
        stages = [stage for kind in self.kinds for stage in (kind.first, kind.last)]
        rounds = max(1, self.microbatches // self.stages)
        a_round = self.microbatches // rounds if self._interleave > 1 else self.stages
        if self._schedule is SCHEDULES["gpipe"] or self.microbatches <= 4 * a_round:
            return self.listed(stages, self.microbatches)
        return self.listed(stages, 4 * a_round)

    @cached_property
    def in_series(self) -> Ints:
        """For each kind of stage, the parts that must go forward and backward one after another.

        They are those on the way to it, and all its own. A split pass is left out of the first.
        """
        own = self.stage_counts * (self.microbatches // (1 + self.is_mirrored))
        if self._schedule in (SCHEDULES["gpipe"], SCHEDULES["1f1b"]):
            first = self.counts[: self.stages]
            own = own + np.cumsum(first, axis=0) - first
        return np.asarray(own[[kind.last for kind in self.kinds]])

    def busy(self, durations: Durations) -> Floats:
        """The seconds of each pass."""
        parts, receive, send, _, head_start = durations
        busy = np.zeros((len(self.counts), KINDS))
        busy[:, : len(parts[0])] = self.counts @ parts
        if head_start:
            busy[:, BACKWARD] -= head_start * self.counts[:, 1:-1].any(axis=1)
        return np.asarray(busy.ravel() + receive * (self.takes >= 0) + send * (self.gives >= 0))

    def play(self, durations: Durations, ends: Floats = _NO_ENDS) -> Floats:
        """When each stage ends its last pass. `ends` gets the end of each, if it is given."""
        queues = self.takes, self.gives
        busy = self.busy(durations)
        lag = durations.lag
        return play_passes(self.passes, *queues, busy, lag, ends, self.microbatches)

    def finishes(self, durations: Durations) -> list[float]:
        finishes: list[float] = remember(
            self._played, durations, lambda: self.play(durations).tolist()
        )
        return finishes

    def in_order(self) -> tuple[Ints, Ints]:
        """Every pass, each after those that it needs; and which of its chunk's microbatches."""
        ends = np.zeros(self.passes.shape)
        parts = [(1.0, 2.0, 1.0, 1.0)] * self.counts.shape[1]
        self.play(Durations(parts, 0.5, 0.5), ends)
        real = self.passes >= 0
        passes = self.passes[real][np.argsort(ends[real], kind="stable")].astype(np.int64)
        kind = passes % KINDS
        microbatch = np.zeros(len(passes), np.int64)
        # A whole backward pass counts as each of its halves.
        for kinds in ((FORWARD,), (BACKWARD, OF_WEIGHTS), (BACKWARD, OF_INPUT)):
            which = np.flatnonzero(np.isin(kind, kinds))
            by_chunk = which[np.argsort(passes[which] // KINDS, kind="stable")]
            microbatch[by_chunk] = np.arange(len(which)) % (len(which) // len(self.counts))
        return passes, microbatch


def _queues(stage_of: Ints, position: Ints, length: int) -> tuple[Ints, Ints, Ints]:
    """By pass: the chunk on another stage that gets its result, the queue that this goes to, and
    the queue that its own input comes from. Each is -1 if there is none.

    A queue holds the inputs of one chunk in one direction.
    """
    chunk = np.arange(len(position))
    steps = np.array([1, -1, -1, 0])  # along the model, by kind of pass
    inside = (position[:, None] + steps >= 0) & (position[:, None] + steps < length)
    neighbour = chunk[:, None] + steps * inside
    peer = np.where(stage_of[neighbour] != stage_of[:, None], neighbour, -1).ravel()
    backward = np.tile(steps < 0, len(chunk))
    gives = np.where(peer >= 0, 2 * peer + backward, -1)
    queue = 2 * np.repeat(chunk, KINDS) + backward
    takes = np.where(np.isin(queue, gives) & np.tile(steps != 0, len(chunk)), queue, -1)
    return peer, gives, takes


def _contents(kinds: Sequence[int], chunks: int) -> list[Contents]:
    """The embedding is part 0, a layer of kind k is part k + 1, and the head is the last."""
    layers = iter(kinds)
    held = [
        [kind + 1 for kind in itertools.islice(layers, n)] for n in deal_layers(len(kinds), chunks)
    ]
    held[0].insert(0, 0)
    held[-1].append(max(kinds) + 2)
    return [tuple((part, len([*run])) for part, run in itertools.groupby(each)) for each in held]
