"""Joining the ranks: which of their kernels are one collective, and how their clocks differ."""

import statistics
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from meshsim.errors import FormatError, counted, name_ranks
from meshsim.formats.kineto.collectives import UNKNOWN, Collective, Collectives, RankGroup
from meshsim.formats.kineto.dependencies import PROMPT, Dependencies, TimedNode, issued_nodes
from meshsim.formats.kineto.events import HostCall, Recording
from meshsim.units import format_size, format_time

_MOST_SKEW = 60e6  # clocks that are a minute apart belong to different runs
_DRIFT = 5e-5  # between the clocks of two hosts
# No rank can finish one of these before all have begun it.
_NEED_EVERYONE = ("all_reduce", "all_gather", "reduce_scatter", "barrier")
_ONE_RANK = "To take the others to do the same, read one rank's file alone."

_Line = tuple[str, tuple[int, ...], bool]  # a group's name, its ranks, and whether it is no message


class RankProfile:
    """One rank's nodes, in an order that keeps their waits. Add `shift` for the common clock."""

    def __init__(self, recording: Recording, rank: int, world_size: int, step: int | None) -> None:
        self.rank = rank
        self.shift = 0.0
        self.path = recording.path
        self.origin = recording.origin
        self.devices = recording.devices
        self.steps = sorted(recording.steps)
        self.unknown = recording.unknown
        launches: dict[int | None, HostCall] = {
            c.correlation: c for c in recording.calls if c.correlation is not None
        }
        operations = issued_nodes(recording, launches)
        calls = recording.calls
        if step is not None:
            start, end = _window(recording, step)
            operations = [node for node in operations if start <= node.issued <= end]
            calls = [call for call in calls if start <= call.start < end]
            if not operations:
                raise FormatError(f"{recording.path} has no GPU events in step {step}.")
        collectives = Collectives(recording, launches, rank, world_size)
        found = Dependencies(operations, calls, launches, recording.syncs, collectives)
        self.nodes = found.nodes
        self.inferred_waits = found.inferred_waits
        self.start = operations[0].start
        self.end = max(node.end for node in operations)
        self.collectives = {
            node: collectives.of[node.event] for node in self.nodes if node.event in collectives.of
        }


def _window(recording: Recording, step: int) -> tuple[float, float]:
    if step not in recording.steps:
        steps = name_ranks(recording.steps).replace("rank", "step") if recording.steps else ""
        has = f"only {steps}" if steps else "none: call the profiler's step() after each"
        raise FormatError(f"{recording.path} has no ProfilerStep#{step}. It has {has}.")
    return recording.steps[step]


class RankKernel(NamedTuple):
    """One rank's kernel in a collective."""

    of: RankProfile
    node: TimedNode

    @property
    def start(self) -> float:
        return max(self.node.start, self.node.ready) + self.of.shift

    @property
    def end(self) -> float:
        return self.node.done + self.of.shift


@dataclass(eq=False)
class MatchedTransfer:
    """One collective or message, with the kernels that the profile has of it."""

    name: str
    nbytes: int | None
    group: RankGroup | None  # of a message: its sender, then its receiver
    parts: list[RankKernel]
    early: list[RankKernel] = field(default_factory=list)  # done before the last had begun

    @property
    def start(self) -> float:
        """When the last rank arrived."""
        return max(part.start for part in self.parts)

    @property
    def duration(self) -> float:
        """The shortest kernel waited least, and not at all if every rank is present."""
        return min(part.end - part.start for part in self.parts if part not in self.early)

    @property
    def is_whole(self) -> bool:
        return self.group is not None and len(self.parts) == len(self.group.ranks)


def matched(ranks: Sequence[RankProfile]) -> tuple[list[MatchedTransfer], float]:
    """All transfers, and how well the clocks then agree. Each rank's `shift` is set."""
    transfers = []
    present = {each.rank: each for each in ranks}
    lines: dict[_Line, dict[int, list[RankKernel]]] = defaultdict(lambda: defaultdict(list))
    groups: dict[_Line, RankGroup] = {}
    for each in ranks:
        for node, collective in each.collectives.items():
            if group := _group_to_match(collective, each.rank, present):
                key = group.name, group.ranks, collective.peer is None
                groups[key] = group
                lines[key][each.rank].append(RankKernel(each, node))
            else:
                transfers.append(MatchedTransfer(*collective[:2], None, [RankKernel(each, node)]))
    for key, by_rank in lines.items():
        members = [present[rank] for rank in groups[key].ranks if rank in present]
        transfers += _paired(groups[key], members, [by_rank[each.rank] for each in members])
    _set_clocks(ranks, transfers)
    slack = 2 * PROMPT + _DRIFT * max(each.end - each.start for each in ranks)
    for transfer in transfers:
        last = transfer.start
        transfer.early = [part for part in transfer.parts if part.end < last - slack]
    _require_overlap(transfers)
    return sorted(transfers, key=lambda transfer: transfer.start), slack


def _group_to_match(
    collective: Collective, rank: int, present: dict[int, RankProfile]
) -> RankGroup | None:
    if collective.group is None or collective.peer is None:
        return collective.group
    ends = (rank, collective.peer) if collective.name == "send" else (collective.peer, rank)
    return collective.group._replace(ranks=ends) if collective.peer in present else None


def _in_words(collective: Collective) -> str:
    size = f" of {format_size(collective.nbytes)}" if collective.nbytes else ""
    return f"{collective.name}{size}"


def _paired(
    group: RankGroup, members: list[RankProfile], lines: list[list[RankKernel]]
) -> list[MatchedTransfer]:
    """The ranks of a group launch its collectives in one order."""
    causes = "Events are missing, or the files are of different runs"
    causes += (
        ", or the ranks are in groups that these files do not record." if group.is_assumed else "."
    )
    among = f"among {name_ranks(group.ranks)}"
    for each, line in zip(members, lines, strict=True):
        if len(line) != len(lines[0]):
            raise FormatError(
                f"{members[0].path} has {counted(len(lines[0]), 'collective')} {among}, and "
                f"{each.path} has {len(line):,}. {causes} If only the ends of the files differ, "
                f"choose a step. {_ONE_RANK}"
            )
    transfers = []
    for number, parts in enumerate(zip(*lines, strict=True)):
        seen = [part.of.collectives[part.node] for part in parts]
        known = [
            (part, each) for part, each in zip(parts, seen, strict=True) if each.name != UNKNOWN
        ]
        for part, each in known:
            if not _agree(known[0][1], each):
                raise FormatError(
                    f"collective {number + 1} {among} is {_in_words(known[0][1])} in "
                    f"{known[0][0].of.path}, and {_in_words(each)} in {part.of.path}. {causes} "
                    f"{_ONE_RANK}"
                )
        name = "send" if seen[0].peer is not None else known[0][1].name if known else UNKNOWN
        nbytes = max((each.nbytes for each in seen if each.nbytes is not None), default=None)
        transfers.append(MatchedTransfer(name, nbytes, group, list(parts)))
    return transfers


def _agree(one: Collective, other: Collective) -> bool:
    is_unknown = one.nbytes is None or other.nbytes is None
    may_differ = is_unknown or one.name in ("all_to_all", "gather", "scatter")
    is_alike = one.name == other.name or one.peer is not None
    return is_alike and (may_differ or one.nbytes == other.nbytes)


def _set_clocks(ranks: Sequence[RankProfile], transfers: list[MatchedTransfer]) -> None:
    """Ranks begin a collective at different times, but they end it together."""
    shared: dict[RankProfile, list[tuple[MatchedTransfer, RankKernel]]] = defaultdict(list)
    for transfer in transfers:
        for part in transfer.parts:
            shared[part.of].append((transfer, part))
    for each in ranks:
        each.shift = each.origin - ranks[0].origin
        apart = max(each.start + each.shift - ranks[0].end, ranks[0].start - each.end - each.shift)
        if apart > _MOST_SKEW:
            raise FormatError(
                f"{ranks[0].path} and {each.path} were recorded {format_time(apart / 1e6)} apart, "
                "so they are of different runs."
            )
    ends: dict[MatchedTransfer, float] = {}  # by the clocks that are set
    unset = list(ranks)
    while unset:
        each = next((r for r in unset if any(t in ends for t, _ in shared[r])), unset[0])
        unset.remove(each)
        known = [(t.name in _NEED_EVERYONE, ends[t] - p.end) for t, p in shared[each] if t in ends]
        behind = [by for is_sure, by in known if is_sure] or [by for _, by in known] or [0.0]
        if abs(skew := statistics.median(behind)) > PROMPT:
            each.shift += skew
        for transfer, part in shared[each]:
            ends.setdefault(transfer, part.end)
    first = min(each.start + each.shift for each in ranks)
    for each in ranks:
        each.shift -= first


def _require_overlap(transfers: list[MatchedTransfer]) -> None:
    shared = [
        t for t in transfers if len(t.parts) > 1 and t.name in (*_NEED_EVERYONE, "all_to_all")
    ]
    apart = [transfer for transfer in shared if transfer.early]
    if 3 * len(apart) > len(shared):
        early = apart[0].early[0]
        late = max(apart[0].parts, key=lambda part: part.start)
        raise FormatError(
            f"in {len(apart):,} of {len(shared):,} collectives, one rank ends before another has "
            f"begun, however the clocks are set: {early.of.path} and {late.of.path}, for one. The "
            "files are of different runs, or the ranks are in groups that they do not record. "
            f"{_ONE_RANK}"
        )
