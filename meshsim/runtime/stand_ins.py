"""Spreading the calls of ranks that ran over the groups of all the ranks that they stand for."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

import networkx as nx
import numpy as np

from meshsim.errors import MismatchError, counted
from meshsim.runtime import diagnosis
from meshsim.runtime.buffers import leaves
from meshsim.runtime.groups import Group
from meshsim.runtime.kinds import groups_by_rank
from meshsim.runtime.ranks import Call, Rank
from meshsim.runtime.traffic import Traffic

Gift: TypeAlias = int | tuple[int, ...]  # the bytes of a rank's own buffer, or of each piece

_BY_MEMBER = ("all_gather", "gather", "scatter", "all_to_all")


def gift_of(call: Call) -> Gift:
    operation = call.terms.operation
    arrays = leaves(call.out if operation == "scatter" else call.data)
    if operation in ("reduce_scatter", "all_to_all"):
        return tuple(array.nbytes for array in arrays)
    return sum(array.nbytes for array in arrays)


def spread(cast: Sequence[tuple[Rank, list[int]]], gifts: Mapping[Call, Gift]) -> None:
    """Give each call its traffic. `cast` has each rank that ran, with those that it stands for."""
    groups = groups_by_rank(cast[0][0].world)
    calls: dict[tuple[int, Group], list[Call]] = defaultdict(list)
    played_by = {number: rank.number for rank, copies in cast for number in copies}
    # A rank's calls in one group are also made in the corresponding groups of its copies.
    links: nx.Graph[Any] = nx.Graph()
    for rank, copies in cast:
        shifts = np.array(copies)[:, None] - rank.number
        for verb, call, *_ in rank.log or ():
            if verb == "post" and isinstance(call, Call):
                if call in gifts:
                    calls[rank.number, call.group].append(call)
                elif call.traffic:
                    call.traffic.copies = np.array(call.traffic.members) + shifts
        for i, group in enumerate(groups[rank.number]):
            links.add_edges_from(((rank.number, group), groups[copy][i]) for copy in copies)
    for family in nx.connected_components(links):
        lines = {each: calls[each] for each in family if isinstance(each, tuple)}
        if any(lines.values()):
            _join(lines, [each for each in family if isinstance(each, Group)], played_by, gifts)


def _join(
    lines: dict[tuple[int, Group], list[Call]],
    family: list[Group],
    played_by: Mapping[int, int],
    gifts: Mapping[Call, Gift],
) -> None:
    """The k-th calls of all the lines are one collective, in every group of the family."""
    family.sort(key=lambda group: group.members[0])
    rows = np.array([group.members for group in family])
    by_rank = {number: line for (number, _), line in sorted(lines.items(), key=lambda x: x[0][0])}
    _require_equal_numbers(by_rank, family[0])
    players = [played_by[member] for member in family[0].members]
    for together in zip(*by_rank.values(), strict=True):
        if error := diagnosis.disagreement(together):
            raise error
        of = dict(zip(by_rank, together, strict=True))
        first = of[players[0]]
        sizes: Any = gifts[first]
        if first.terms.operation in _BY_MEMBER:
            given = {gifts[call] for call in together}
            pieces = set(sizes) if isinstance(sizes, tuple) else {sizes}
            is_even = len(given) == len(pieces) == 1
            sizes = pieces.pop() * len(players) if is_even else [gifts[of[n]] for n in players]
        traffic = Traffic(first.terms, family[0], first.site, sizes, copies=rows)
        for call in together:
            call.traffic = traffic


def _require_equal_numbers(lines: Mapping[int, list[Call]], group: Group) -> None:
    fewest, most = (choose(lines, key=lambda n: len(lines[n])) for choose in (min, max))
    if (made := len(lines[fewest])) < len(lines[most]):
        extra = lines[most][made]
        raise MismatchError(
            f"rank {fewest} makes {counted(made, 'collective')} in {group.title}, and rank {most} "
            f"goes on with {extra.terms.operation}\n    at {extra.site.quoted()}"
        )
