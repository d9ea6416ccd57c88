"""A workload from a run that has ended, out of each rank's log of what it did and waited for.

Marks on a rank's streams say where it posted and where it waited. A transfer is after all its
ranks' posts, and after the collective before it in its group.
"""

import functools
from collections import defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, TypeAlias

import numpy as np

from meshsim.runtime.ranks import LocalAction, LogEntry
from meshsim.runtime.traffic import Traffic
from meshsim.sharding import Mesh
from meshsim.topology.network import Ints
from meshsim.workloads.actions import DELAY
from meshsim.workloads.recording import Step


class Log(NamedTuple):
    """What each of some ranks did. It may leave out the lines before place number `start`."""

    ranks: Sequence[int]
    entries: Sequence[LogEntry]
    start: int = 0


@dataclass(eq=False)
class _Transfer:
    """The same call in groups that lie side by side, as those of a mesh axis do."""

    number: int
    after: list[int]
    groups: list[Traffic] = field(default_factory=list)
    members: int = 0  # a bit for each rank


# A verb, its subject, a name, a stream, and the places that it is after.
_Line: TypeAlias = tuple[str, LocalAction | _Transfer, str, str, tuple[int, ...]]


class _Transfers:
    def __init__(self, joins_messages: bool) -> None:
        self.all: list[_Transfer] = []
        self._joins_messages = joins_messages
        self._of: dict[Traffic, _Transfer] = {}
        self._alike: dict[Hashable, list[_Transfer]] = defaultdict(list)
        self._latest: dict[object, list[int]] = {}
        self._outlines: dict[Hashable, tuple[tuple[int, ...], int]] = {}

    def of(self, traffic: Traffic, place: int) -> _Transfer:
        if traffic not in self._of:
            shape, members = self._outline(traffic)
            before = [] if traffic.ends else self._latest.get(traffic.group, [])
            peers = []
            if self._joins_messages or not traffic.ends:
                peers = self._alike[traffic.what, shape, traffic.ends and place, *before]
            found = next((each for each in peers if not each.members & members), None)
            if not found:
                peers.append(found := _Transfer(len(self.all), list(before)))
                self.all.append(found)
            found.groups.append(traffic)
            found.members |= members
            self._of[traffic] = found
            if not traffic.ends:
                self._latest[traffic.group] = [found.number]
        return self._of[traffic]

    def _outline(self, traffic: Traffic) -> tuple[tuple[int, ...], int]:
        """How a group's members lie to each other, and a bit for each rank that takes part."""
        if (key := (traffic.group, traffic.ends)) not in self._outlines:
            rows = traffic.rows
            bits = sum(1 << rank for rank in rows.ravel().tolist())
            self._outlines[key] = tuple((rows[0] - rows[0, 0]).tolist()), bits
        return self._outlines[key]


def steps_of(mesh: Mesh, logs: Sequence[Log], joins_messages: bool = False) -> list[Step]:
    """Ranks that do the same at the same place in their logs share a step.

    With `joins_messages`, so do messages that lie side by side, as those of pipelines do.
    """
    transfers = _Transfers(joins_messages)
    lines: dict[int, dict[_Line, list[int]]] = {}  # by place: the logs that have each line there
    for number, (_, entries, start) in enumerate(logs):
        for place, (verb, subject, stream, after) in enumerate(entries, start):
            line = lines.setdefault(place, defaultdict(list))
            if isinstance(subject, LocalAction):
                line[verb, subject, subject.name, stream, after].append(number)
            elif subject.traffic and not subject.traffic.is_free:
                name = subject.signature.operation if verb == "wait" else ""
                line[verb, transfers.of(subject.traffic, place), name, stream, after].append(number)
            elif after or stream != LogEntry._field_defaults["stream"]:  # others may be after it
                line[verb, LocalAction(DELAY, 0.0, ""), "", stream, after].append(number)

    @functools.cache
    def devices(*numbers: int) -> Ints:
        return mesh.ranks.take(np.sort(np.concatenate([logs[number].ranks for number in numbers])))

    steps: list[Step] = []
    step_at: list[dict[int, int]] = [{} for _ in logs]
    for place, line in lines.items():
        for (does, what, name, stream, places), numbers in line.items():
            own = len(transfers.all) + len(steps)
            found = (step_at[n][p] for p in places for n in numbers if p in step_at[n])
            earlier = sorted(set(found)) if places else []
            for number in numbers:
                step_at[number][place] = own
            if isinstance(what, LocalAction):
                steps.append(Step(*what[:2], devices(*numbers), name, stream, earlier))
                continue
            if does == "post":
                what.after.append(own)
            elif does == "wait":
                earlier.append(what.number)
            steps.append(Step(DELAY, 0.0, devices(*numbers), name, stream, earlier))
    return [*(_step(mesh, each) for each in transfers.all), *steps]


def _step(mesh: Mesh, transfer: _Transfer) -> Step:
    rows = np.concatenate([each.rows for each in transfer.groups])
    devices = mesh.ranks[rows[np.argsort(rows[:, 0])]]
    return transfer.groups[0].step(devices)._replace(stream="", after=transfer.after)
