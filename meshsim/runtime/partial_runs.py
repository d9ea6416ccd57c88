"""A run in which only some ranks are started, and each stands for all of its kind.

A collective waits for nobody: if it has values, the absent ranks are taken to give what this one
gives. A rank is started when one that runs needs it: as the other end of a message, or as the root
that has the values. When all have ended, `representatives` says who else must run.
"""

import functools
from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import networkx as nx

from meshsim.errors import ShardingError
from meshsim.runtime.absent_ranks import BytesGiven, bytes_given, spread_traffic
from meshsim.runtime.buffers import copy_of, fits, leaves
from meshsim.runtime.collective_results import COMBINERS, reduced
from meshsim.runtime.dataless import dataless, is_dataless
from meshsim.runtime.groups import Group
from meshsim.runtime.logs import Log
from meshsim.runtime.ranks import Call, LocalAction, Rank
from meshsim.runtime.representatives import (
    MOST_RUN_OF_A_KIND,
    Behaviour,
    Representatives,
    groups_by_rank,
)
from meshsim.runtime.signatures import Array
from meshsim.topology.parts import network_of
from meshsim.workloads.actions import Compute

__tracebackhide__ = True

_FROM_THE_ROOT = ("broadcast", "scatter")


class PartialRun:
    """It takes over the matching of calls, and starts with rank 0 alone."""

    def __init__(self, ranks: Sequence[Rank]) -> None:
        self._ranks = ranks
        self._world = ranks[0].world
        # The ranks that have been started, with an edge for each pair that has sent a message.
        self._running: nx.Graph[int] = nx.Graph()
        self._running.add_node(0)
        self._bytes_by_call: dict[Call, BytesGiven] = {}
        self._sent: dict[tuple[Group, int], list[Array]] = {}
        self._awaiting: dict[tuple[Group, int], list[Call]] = defaultdict(list)
        self._representatives: Representatives | None = None
        ranks[0].scheduler.when_idle = self.when_idle
        for rank in ranks:
            rank.matcher = self.match

    @property
    def doubted(self) -> list[int]:
        return self._representatives.doubted if self._representatives else []

    def match(self, call: Call, usually: Callable[[Call], None]) -> None:
        if call.signature.operation not in COMBINERS:
            if call.peer is not None:
                self._start(peer := call.group.members[call.peer])
                self._running.add_edge(call.rank.number, peer)
            return usually(call)
        if call.signature.operation in ("split", "clone", "agree", "permute", "send_recv"):
            raise ShardingError(
                f"{call.signature.operation} needs every rank, so it needs values too."
            )
        group = call.group
        call.number = group.collectives_called[call.position]
        group.collectives_called[call.position] += 1
        self._bytes_by_call[call] = bytes_given(call)
        if call.signature.operation in _FROM_THE_ROOT:
            self._hand_out(call, (group, call.number))
        elif call.signature.operation in ("all_reduce", "all_gather"):
            # Ranks may decide by the result, so all in the group get that of the first to run.
            if (key := (group, call.number)) not in self._sent:
                self._sent[key] = _as_if_all_gave_the_same(call)
            if call.signature.operation == "all_gather":
                self._sent[key][call.position] = copy_of(call.data[0])
            _complete(call, self._sent[key])
        else:
            _complete(call, _as_if_all_gave_the_same(call))

    def when_idle(self) -> None:
        """No rank is ready. Start more, if that can help."""
        ranks = [self._ranks[number] for number in self._running]
        if stuck := [rank for rank in ranks if not rank.ended]:
            # A store, a sleep, or a receive from any rank does not say whom it waits for.
            peers = [peer for rank in stuck for peer in [c.peer for c in rank.awaited] or [None]]
            if len(self._ranks) <= MOST_RUN_OF_A_KIND and None in peers:
                for number in range(len(self._ranks)):
                    self._start(number)
            return
        mesh = self._world.mesh
        groups = groups_by_rank(self._world)
        teams = sorted(tuple(sorted(team)) for team in nx.connected_components(self._running))
        behaviour = functools.cache(lambda number: self._behaviour(number, groups[number]))
        self._representatives = Representatives(
            teams, groups, network_of(mesh.topology).host[mesh.ranks].tolist(), behaviour
        )
        for number in sorted(self._representatives.wanted):
            self._start(number)

    def logs(self) -> dict[int, Log]:
        """Once the run has ended: by each rank that ran, the log of all that it stands for."""
        assert self._representatives
        copies = {
            rank: [copy[i] for copy in sorted(teams)]
            for team, teams in self._representatives.stands_for.items()
            for i, rank in enumerate(team)
        }
        ran = sorted(copies, key=copies.__getitem__)
        spread_traffic(
            [(self._ranks[number], copies[number]) for number in ran], self._bytes_by_call
        )
        return {number: Log(copies[number], self._ranks[number].log or ()) for number in ran}

    def _start(self, number: int) -> None:
        if number not in self._running:
            self._running.add_node(number)
            self._ranks[number].scheduler.admit(self._ranks[number])

    def _hand_out(self, call: Call, key: tuple[Group, int]) -> None:
        root = call.signature.root or 0
        if call.position == root:
            self._sent[key] = copy_of(call.data)
        elif all(map(is_dataless, leaves(call.out))):
            return call.complete(None)
        self._awaiting[key].append(call)
        if key not in self._sent:
            call.peer = root
            return self._start(call.group.members[root])
        for each in self._awaiting.pop(key):
            piece = self._sent[key][each.position if each.signature.operation == "scatter" else 0]
            _complete(each, [piece])

    def _behaviour(self, number: int, groups: list[Group]) -> Behaviour:
        everything: list[Hashable] = []
        calls = []
        flops = kernel_bytes = seconds = allocated = sent = 0.0
        which = {group: i for i, group in enumerate(groups)}
        for entry in self._ranks[number].log or ():
            subject = entry.subject
            if isinstance(subject, LocalAction):
                everything.append(entry)
                if isinstance(action := subject.action, Compute):
                    flops += action.flops
                    kernel_bytes += sum(getattr(kernel, "nbytes", 0) for kernel in action.kernels)
                    seconds += 0 if action.kernels else subject.amount
                else:
                    allocated += max(subject.amount, 0)
                continue
            sizes: Any = self._bytes_by_call.get(subject)
            where: Any = subject.signature.root
            if subject.traffic and subject.traffic.ends:
                sizes = subject.traffic.sizes
                where = [m - number for m in subject.traffic.members]
            call = entry.verb, subject.signature.operation, which.get(subject.group), str(where)
            calls.append(call)
            everything.append((*call, sizes, entry.stream, entry.after))
            sent += sum(sizes) if isinstance(sizes, tuple) else sizes or 0
        return Behaviour(everything, calls, [flops, kernel_bytes, seconds, allocated, sent])


def _as_if_all_gave_the_same(call: Call) -> list[Array]:
    """The pieces of its result."""
    operation = call.signature.operation
    n = call.group.size
    if operation == "barrier" or call.signature.root not in (None, call.position):
        return []
    pieces = call.data[0] if operation == "reduce_scatter" else call.data
    own = pieces[call.position if operation in ("reduce_scatter", "all_to_all") else 0]
    if not call.signature.reduction:
        return [copy_of(own)] * n
    return [own if is_dataless(own) else reduced([own] * n, call.signature.reduction)]


def _complete(call: Call, pieces: list[Array]) -> None:
    """Every call here says where its result goes. A piece that does not fit there is dataless."""
    rooms = leaves(call.out)
    if not pieces or all(map(is_dataless, rooms)):
        return call.complete(None)
    fitted = [
        piece if fits(piece, room) else dataless(room.shape, room.dtype)
        for piece, room in zip(pieces, rooms, strict=True)
    ]
    return call.complete(fitted if isinstance(call.out, list) else fitted[0])
