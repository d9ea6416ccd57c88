"""Which nodes of different ranks are one collective, or the two ends of one message."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from meshsim.errors import FormatError, counted, name_ranks
from meshsim.formats.chakra.messages import COUNTED_BY_SHARD, Node, Type
from meshsim.formats.chakra.nodes import Assumptions, as_written, collective_of, size_of
from meshsim.workloads.actions import Action, Communicate

_SOME_DIMENSIONS = "These name only some dimensions of the network, but get their whole group"


class PairedTransfer(NamedTuple):
    action: Action
    nbytes: float
    members: tuple[int, ...]
    nodes: dict[int, Node]  # by rank, of those that have a file


def collectives(
    nodes: Mapping[int, list[Node]],
    ranks: int,
    groups: Mapping[str, tuple[int, ...]],
    assumed: Assumptions,
) -> Iterator[PairedTransfer]:
    """The ranks of a group list its collectives in one order."""
    lines: dict[str, dict[int, list[Node]]] = defaultdict(lambda: defaultdict(list))
    for rank, listed in nodes.items():
        for node in filter(collective_of, listed):
            lines[str(node.attributes.get("pg_name", ""))][rank].append(node)
    for name, by_rank in lines.items():
        # A group that is listed nowhere is made of the ranks that use it.
        users = tuple(by_rank) if name and len(nodes) == ranks else ()
        members = groups.get(name, users) or tuple(range(ranks))
        if outside := set(by_rank) - set(members):
            raise FormatError(f"the group {name!r} is used by {name_ranks(outside)}, outside it.")
        first, *_ = present = [rank for rank in members if rank in nodes]
        for rank in present:
            if len(by_rank[rank]) != len(by_rank[first]):
                raise FormatError(
                    f"rank {first} has {counted(len(by_rank[first]), 'collective')} among "
                    f"{name_ranks(members)}, and rank {rank} has {len(by_rank[rank]):,}."
                )
        for alike in zip(*(by_rank[rank] for rank in present), strict=True):
            if len(members) > 1 or not alike[0].micros:
                yield _collective(dict(zip(present, alike, strict=True)), members, assumed)


def _collective(
    nodes: dict[int, Node], members: tuple[int, ...], assumed: Assumptions
) -> PairedTransfer:
    (rank, first), *others = nodes.items()
    name = collective_of(first)
    for other, node in others:
        if collective_of(node) != name or (
            size_of(node) != size_of(first) and name != "all_to_all"
        ):
            raise FormatError(
                f"node {first.id} of rank {rank} is {name} of {size_of(first):,} bytes, and node "
                f"{node.id} of rank {other} is {collective_of(node)} of {size_of(node):,}."
            )
    if not all(getattr(first.attributes.get("involved_dim"), "values", ())):
        assumed.add(_SOME_DIMENSIONS, first)
    nbytes = max(map(size_of, nodes.values())) * (len(members) if name in COUNTED_BY_SHARD else 1)
    action, amount = as_written(first) or (Communicate(name), nbytes)
    return PairedTransfer(action, amount, members, nodes)


def messages(nodes: Mapping[int, list[Node]]) -> Iterator[PairedTransfer]:
    """Those from one rank to another with one tag arrive in order."""
    sends: dict[tuple[int, int, int], list[Node]] = defaultdict(list)
    receives: dict[tuple[int, int, int], list[Node]] = defaultdict(list)
    for rank, listed in nodes.items():
        for node in listed:
            given = node.attributes
            if node.type == Type.SEND and "comm_dst" in given:
                sends[rank, given["comm_dst"], given.get("comm_tag", 0)].append(node)
            elif node.type == Type.RECEIVE and "comm_src" in given:
                receives[given["comm_src"], rank, given.get("comm_tag", 0)].append(node)
    for src, dst, tag in sends | receives:
        sent = sends[src, dst, tag]
        received = receives[src, dst, tag]
        if src == dst:
            raise FormatError(f"rank {src} sends a message to itself.")
        if len(sent) != len(received):
            raise FormatError(
                f"rank {src} sends {counted(len(sent), 'message')} with the tag {tag} to rank "
                f"{dst}, which receives {len(received):,}."
            )
        for send, receive in zip(sent, received, strict=True):
            action, amount = as_written(send) or (Communicate("send"), size_of(send))
            yield PairedTransfer(action, amount, (src, dst), {src: send, dst: receive})
