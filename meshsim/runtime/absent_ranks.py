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
from meshsim.runtime.ranks import Call, Rank
from meshsim.runtime.representatives import groups_by_rank
from meshsim.runtime.traffic import Traffic

BytesGiven: TypeAlias = int | tuple[int, ...]  # of a rank's own buffer, or of each piece

_BY_MEMBER = ("all_gather", "gather", "scatter", "all_to_all")


def bytes_given(call: Call) -> BytesGiven:
    operation = call.signature.operation
    arrays = leaves(call.out if operation == "scatter" else call.data)
    if operation in ("reduce_scatter", "all_to_all"):
        return tuple(array.nbytes for array in arrays)
    return sum(array.nbytes for array in arrays)


def spread_traffic(
    ran: Sequence[tuple[Rank, list[int]]], bytes_by_call: Mapping[Call, BytesGiven]
) -> None:
    """Give each call its traffic. `ran` has each rank that ran, with those that it stands for."""
    groups = groups_by_rank(ran[0][0].world)
    calls: dict[tuple[int, Group], list[Call]] = defaultdict(list)
    stand_in_of = {number: rank.number for rank, copies in ran for number in copies}
    # A rank's calls in one group are also made in the corresponding groups of its copies.
    links: nx.Graph[Any] = nx.Graph()
    for rank, copies in ran:
        shifts = np.array(copies)[:, None] - rank.number
        for verb, call, *_ in rank.log or ():
            if verb == "post" and isinstance(call, Call):
                if call in bytes_by_call:
                    calls[rank.number, call.group].append(call)
                elif call.traffic:
                    call.traffic.copies = np.array(call.traffic.members) + shifts
        for i, group in enumerate(groups[rank.number]):
            links.add_edges_from(((rank.number, group), groups[copy][i]) for copy in copies)
    for family in nx.connected_components(links):
        lines = {each: calls[each] for each in family if isinstance(each, tuple)}
        if any(lines.values()):
            _join(
                lines,
                [each for each in family if isinstance(each, Group)],
                stand_in_of,
                bytes_by_call,
            )


def _join(
    lines: dict[tuple[int, Group], list[Call]],
    family: list[Group],
    stand_in_of: Mapping[int, int],
    bytes_by_call: Mapping[Call, BytesGiven],
) -> None:
    """The k-th calls of all the lines are one collective, in every group of the family."""
    family.sort(key=lambda group: group.members[0])
    rows = np.array([group.members for group in family])
    by_rank = {number: line for (number, _), line in sorted(lines.items(), key=lambda x: x[0][0])}
    _require_equal_numbers(by_rank, family[0])
    stand_ins = [stand_in_of[member] for member in family[0].members]
    for together in zip(*by_rank.values(), strict=True):
        if error := diagnosis.disagreement(together):
            raise error
        of = dict(zip(by_rank, together, strict=True))
        first = of[stand_ins[0]]
        sizes: Any = bytes_by_call[first]
        if first.signature.operation in _BY_MEMBER:
            given = {bytes_by_call[call] for call in together}
            pieces = set(sizes) if isinstance(sizes, tuple) else {sizes}
            is_even = len(given) == len(pieces) == 1
            sizes = (
                pieces.pop() * len(stand_ins)
                if is_even
                else [bytes_by_call[of[n]] for n in stand_ins]
            )
        traffic = Traffic(first.signature, family[0], first.site, sizes, copies=rows)
        for call in together:
            call.traffic = traffic


def _require_equal_numbers(lines: Mapping[int, list[Call]], group: Group) -> None:
    fewest, most = (choose(lines, key=lambda n: len(lines[n])) for choose in (min, max))
    if (made := len(lines[fewest])) < len(lines[most]):
        extra = lines[most][made]
        raise MismatchError(
            f"rank {fewest} makes {counted(made, 'collective')} in {group.title}, and rank {most} "
            f"goes on with {extra.signature.operation}\n    at {extra.site.quoted()}"
        )
