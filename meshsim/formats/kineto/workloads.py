"""A profile as a workload: either just as it happened, or from its waits and durations alone."""

import statistics
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from meshsim.formats.absent_ranks import groups_like, twins
from meshsim.formats.kineto.dependencies import PROMPT, TimedNode
from meshsim.formats.kineto.matching import MatchedTransfer, RankKernel, RankProfile
from meshsim.workloads.actions import DELAY, LAUNCHING, SECONDS, Action, Communicate, Delay
from meshsim.workloads.program import Draft, Program, within_limit

COPY = Delay("copies")
LAUNCH = Delay(LAUNCHING)
STALL = Delay("stalls")

_SECOND = 1e6


def _own_time(node: TimedNode) -> tuple[Action, str]:
    """What a node does by itself, and its name."""
    if node.event is None:
        return DELAY, "host"
    return COPY if node.event.is_copy else SECONDS, node.event.name


def _communicate(transfer: MatchedTransfer) -> Communicate:
    return Communicate(transfer.name, axis=(transfer.group and transfer.group.label) or ())


def _alone(transfer: MatchedTransfer, rank: int, duration: float) -> tuple[Communicate, int, str]:
    """One rank's kernel, with no tie to the others': its action, its bytes and its name."""
    members = transfer.group.ranks if transfer.group else ()
    nbytes = transfer.nbytes or 0
    moved = 0
    if members and (transfer.name != "send" or rank == members[1]):
        whole = Communicate(transfer.name).bytes_moved(nbytes, 1, len(members))
        moved = whole if transfer.name == "send" else whole // len(members)
    peers = tuple(each for each in members if each != rank) if moved else ()
    action = replace(_communicate(transfer), seconds=duration / _SECOND, moved=moved, peers=peers)
    return action, nbytes, _name(transfer)


def _name(transfer: MatchedTransfer) -> str:
    return f"{transfer.name} (size unknown)" if transfer.nbytes is None else ""


def _finish(draft: Draft, world_size: int) -> Program:
    within_limit(len(draft))
    # A measured kernel has already lost to communication whatever it loses.
    return draft.program(world_size)._replace(interference=0.0)


def _needed(nodes: Sequence[TimedNode]) -> Sequence[TimedNode]:
    """What the host does after its last launch is no part of the GPU's time."""
    return nodes[: max(i for i, node in enumerate(nodes) if node.event) + 1]


def as_measured(
    ranks: Sequence[RankProfile], transfers: list[MatchedTransfer], world_size: int
) -> Program:
    """Each rank by itself. Every gap is kept, so that each operation starts when it did."""
    draft = Draft()
    transfer_of = {part.node: transfer for transfer in transfers for part in transfer.parts}
    for each in ranks:
        here = draft.number_of(np.array([each.rank]))
        rows: dict[TimedNode, int] = {}
        for node in _needed(each.nodes):
            earlier = [other for other in node.after if other.end <= node.start]
            ready = max([-each.shift, *(other.end for other in earlier)])
            after = [rows[other] for other in earlier]
            gap = max(0.0, node.start - ready)
            if node.event is None:
                rows[node] = draft.add(DELAY, gap / _SECOND, here, "", "host", after)
                continue
            wait = (STALL, "stall") if gap > PROMPT else (LAUNCH, "launch")
            after = [draft.add(wait[0], gap / _SECOND, here, "", wait[1], after)]
            action, name = _own_time(node)
            amount = (node.end - node.start) / _SECOND
            if node in transfer_of:
                action, amount, name = _alone(transfer_of[node], each.rank, node.end - node.start)
            rows[node] = draft.add(action, amount, here, "", name, after)
    return _finish(draft, world_size)


def gap_before(node: TimedNode, of: RankProfile) -> float:
    """From when all that it waits for was done, or the profile began."""
    return max(0.0, node.start - max(node.ready, -of.shift))


def _is_queued(node: TimedNode) -> bool:
    """Whether the last thing that it waited for was on the GPU, rather than its launch."""
    return any(other.event and other.done == node.ready for other in node.after)


def _usual_gaps(of: RankProfile) -> dict[bool, float]:
    """The mean, of operations that were queued and of those that were not."""
    gaps: dict[bool, list[float]] = defaultdict(list)
    for node in of.nodes:
        if node.event and node.after and (gap := gap_before(node, of)) <= PROMPT:
            gaps[_is_queued(node)].append(gap)
    return {is_queued: statistics.fmean(each) for is_queued, each in gaps.items()}


class Replay:
    """Writes all ranks' nodes with their waits and durations, and with no time of day.

    network: how many times faster than measured transfers are, or None to price them anew.
    keep_stalls: whether to keep the gaps that no wait explains. Other gaps take the rank's mean.
    """

    def __init__(
        self,
        ranks: Sequence[RankProfile],
        transfers: list[MatchedTransfer],
        world_size: int,
        slack: float,
        network: float | None,
        keep_stalls: bool = True,
    ) -> None:
        self._draft = Draft()
        self._network = network
        self._keep_stalls = keep_stalls
        self._slack = slack
        self._twin = twins(np.array([each.rank for each in ranks]), world_size)
        self._groups: dict[tuple[int, ...], int] = {}
        self._transfer_of = {part.node: each for each in transfers for part in each.parts}
        # A collective is one row for all its ranks. Those rows come last, so they can be named.
        self._joint = [each for each in transfers if each.group]
        self._launched: dict[MatchedTransfer, list[int]] = {each: [] for each in self._joint}
        first = sum(2 if node.event else 1 for each in ranks for node in _needed(each.nodes))
        self.row_of = {each: first + i for i, each in enumerate(self._joint)}
        for each in ranks:
            self._write_rank(each)
        for transfer in self._joint:
            self._write_joint(transfer)
        self.program = _finish(self._draft, world_size)

    def _write_rank(self, of: RankProfile) -> None:
        draft = self._draft
        usual = _usual_gaps(of)
        rows: dict[TimedNode, int] = {}
        here = draft.number_of(np.flatnonzero(self._twin == of.rank))
        for node in _needed(of.nodes):
            after = [rows[other] for other in node.after]
            gap = gap_before(node, of)
            if node.event is None:
                rows[node] = draft.add(DELAY, gap / _SECOND, here, "", "host", after)
                continue
            if not node.after or (gap > PROMPT and self._keep_stalls):
                launch = draft.add(STALL, gap / _SECOND, here, "", "stall", after)
            else:
                gap = usual.get(_is_queued(node), 0.0)
                launch = draft.add(LAUNCH, gap / _SECOND, here, "", "launch", after)
            rows[node] = self._write_operation(RankKernel(of, node), here, launch)

    def _write_operation(self, part: RankKernel, here: int, launch: int) -> int:
        duration = part.end - part.start
        after = [launch]
        action, name = _own_time(part.node)
        amount = duration / _SECOND
        if (transfer := self._transfer_of.get(part.node)) and not transfer.group:
            faster = self._network or 1
            action, amount, name = _alone(transfer, part.of.rank, duration / faster)
        elif transfer:
            self._launched[transfer].append(launch)
            action = STALL
            name = "end of a collective"
            if part not in transfer.early:  # a sender need not wait for its receiver
                lingers = part.end - transfer.start - transfer.duration
                amount = lingers / _SECOND if lingers > self._slack and self._keep_stalls else 0.0
                after.append(self.row_of[transfer])
        return self._draft.add(action, max(0.0, amount), here, "", name, after)

    def _write_joint(self, transfer: MatchedTransfer) -> None:
        assert transfer.group
        if (members := transfer.group.ranks) not in self._groups:
            self._groups[members] = self._draft.number_of(
                groups_like(np.array(members), self._twin)
            )
        action = _communicate(transfer)
        if self._network or transfer.nbytes is None:
            seconds = transfer.duration / (self._network or 1) / _SECOND
            action = replace(action, seconds=seconds, moved=None if transfer.nbytes else 0)
        groups = self._groups[members]
        after = self._launched[transfer]
        self._draft.add(action, transfer.nbytes or 0, groups, "", _name(transfer), after)
