"""From Chakra's nodes to a workload."""

import json
import os
from collections.abc import Hashable
from dataclasses import dataclass, field
from functools import cache
from itertools import chain
from pathlib import Path

import numpy as np

from meshsim.errors import FormatError, MeshsimError, name_ranks, whole_number
from meshsim.formats.absent_ranks import groups_like, twins
from meshsim.formats.chakra import pairing
from meshsim.formats.chakra.files import files_of, group_file, listed_groups
from meshsim.formats.chakra.messages import OWN, Node, Type, read_nodes
from meshsim.formats.chakra.nodes import Assumptions, in_order, local_work, stream_of
from meshsim.topology.network import MAX_DEVICES
from meshsim.workloads.actions import DELAY, Action, checked_interference
from meshsim.workloads.program import Draft, Program, within_limit
from meshsim.workloads.storage import checked_program
from meshsim.workloads.workload import Workload
from meshsim_kernels.garbage import collector_paused


@collector_paused()
def read_chakra(
    prefix: str | os.PathLike[str],
    *,
    ranks: int | None = None,
    groups: str | os.PathLike[str] | None = None,
) -> Workload:
    """Read a Chakra execution trace, which has a file for each rank. This needs protobuf.

    Args:
        prefix: What `prefix.0.et`, `prefix.1.et` and so on begin with. Or one of the files, or a
            folder that holds just one trace. They may be gzipped.
        ranks: How many the job had, if some have no file. Those are taken to do as the others do.
        groups: ASTRA-sim's JSON of process groups. None is `prefix.comm_groups.json`, if it is
            there.

    Returns:
        A workload for `predict`. Its `notes` list the nodes that have no model here, and what was
        assumed.

    Raises:
        FormatError: If a file is cut short or missing, or the ranks do not agree.
    """
    stem, paths = files_of(prefix)
    if ranks is not None:
        ranks = whole_number(ranks, "ranks", FormatError, max(paths) + 1, MAX_DEVICES)
    files = {rank: read_nodes(path) for rank, path in paths.items()}
    nodes = {rank: listed for rank, (_, listed) in files.items()}
    beside = group_file(stem) if group_file(stem).exists() else None
    listed = listed_groups(beside if groups is None else Path(groups), nodes)
    named = max((max(each, default=0) for each in listed.values()), default=0)
    size = ranks or max(named, *paths) + 1
    if ranks is None and len(paths) > 1 and (missing := set(range(size)) - set(paths)):
        raise FormatError(
            f"{stem} has no file for {name_ranks(missing)}. To take those to do as the others do, "
            f"pass ranks={size}."
        )
    try:
        own = files[min(files)][0].get(OWN)
        program = _Reader(nodes, size, listed, is_own=bool(own)).program()
        # Durations that were measured have already lost to communication whatever they lose.
        settings = json.loads(own) if own else {"sustained": False, "interference": 0.0}
        lost = settings["interference"] and checked_interference(settings["interference"])
        program = program._replace(sustained=bool(settings["sustained"]), interference=lost)
        return Workload(checked_program(program))
    except (MeshsimError, ValueError, TypeError, LookupError) as error:
        raise FormatError(f"{stem}: {error}") from None


@dataclass(eq=False)
class _Row:
    """An operation of the workload. Ranks whose files say the same share one."""

    action: Action
    amount: float
    name: str
    number: int
    members: dict[tuple[int, ...], None] = field(default_factory=dict)  # a rank each, or groups
    after: set[int] = field(default_factory=set)


class _Reader:
    """`is_own` is whether `write_chakra` wrote the files. Their dependencies then say it all."""

    def __init__(
        self,
        nodes: dict[int, list[Node]],
        ranks: int,
        groups: dict[str, tuple[int, ...]],
        is_own: bool,
    ) -> None:
        self._present = list(nodes)
        self._ranks = ranks
        self._is_own = is_own
        self._rows: dict[Hashable, _Row] = {}
        self._assumed = Assumptions()
        self._transfers: dict[tuple[int, int], _Row] = {}  # by rank and node
        paired = pairing.collectives(nodes, ranks, groups, self._assumed), pairing.messages(nodes)
        for transfer in chain(*paired):
            self._add_transfer(transfer)
        for rank, listed in nodes.items():
            try:
                self._add_rank(rank, listed)
            except MeshsimError as error:
                raise FormatError(f"on rank {rank}, {error}") from None

    def program(self) -> Program:
        draft = Draft()
        twin = twins(np.array(self._present), self._ranks)

        @cache
        def number_of(members: tuple[tuple[int, ...], ...]) -> int:
            if len(members[0]) == 1:
                return draft.number_of(np.flatnonzero(np.isin(twin, members)))
            alike = [groups_like(np.array(group), twin) for group in members]
            return draft.number_of(np.concatenate(alike))

        for row in self._rows.values():
            groups = number_of(tuple(row.members))
            draft.add(row.action, row.amount, groups, "", row.name, sorted(row.after))
        notes = list(self._assumed)
        if len(self._present) < self._ranks:
            has = f"The trace has {name_ranks(self._present)} of {self._ranks:,}"
            notes.insert(0, f"{has}, and the others are taken to do the same.")
        return draft.program(self._ranks)._replace(notes=tuple(notes))

    def _row(
        self, key: Hashable, action: Action, amount: float, name: str, members: tuple[int, ...]
    ) -> _Row:
        if (key := (key, action, amount, name)) not in self._rows:
            within_limit(len(self._rows) + 1)
            self._rows[key] = _Row(action, amount, name, len(self._rows))
        self._rows[key].members[members] = None
        return self._rows[key]

    def _add_transfer(self, transfer: pairing.PairedTransfer) -> None:
        action, nbytes, members, nodes = transfer
        ids = {node.id for node in nodes.values()}
        first = next(iter(nodes.values()))
        # Groups that do the same at one place in their files are priced together.
        is_in_step = len(ids) == 1 and len(self._present) == self._ranks
        key = first.id, len(members) if is_in_step else members
        is_plain = first.name == getattr(action, "collective", "")
        row = self._row(key, action, nbytes, "" if is_plain else first.name, members)
        self._transfers |= {(rank, node.id): row for rank, node in nodes.items()}

    def _add_rank(self, rank: int, nodes: list[Node]) -> None:
        rows: dict[int, _Row] = {}
        last_on: dict[Hashable, int] = {}
        for node, after in in_order(nodes, self._assumed):
            if not self._is_own and (stream := stream_of(node)):
                after = (*after, last_on[stream]) if stream in last_on else after
                last_on[stream] = node.id
            earlier = {rows[each].number for each in after}
            transfer = self._transfers.get((rank, node.id))
            key = node.id, after, transfer
            if transfer:
                # In ASTRA-sim a message leaves at once, and its receiver may well be sending too.
                if node.type != Type.RECEIVE or self._is_own:
                    reached = self._row((key, "reached"), DELAY, 0.0, "", (rank,))
                    reached.after |= earlier
                    transfer.after.add(reached.number)
                rows[node.id] = self._row(key, DELAY, 0.0, "", (rank,))
                earlier.add(transfer.number)
            else:
                rows[node.id] = self._row(key, *local_work(node, self._assumed), node.name, (rank,))
            rows[node.id].after |= earlier
