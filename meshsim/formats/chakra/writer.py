"""From a workload to Chakra's nodes."""

import json
import os
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from meshsim.errors import FormatError, WorkloadError
from meshsim.formats.chakra.files import files_at, group_file
from meshsim.formats.chakra.messages import (
    COLLECTIVES,
    COUNTED_BY_SHARD,
    OWN,
    Narrow,
    Node,
    Type,
    Unsigned,
    write_nodes,
)
from meshsim.sharding import Mesh
from meshsim.support.files import write_atomically
from meshsim.topology import Topology
from meshsim.workloads.actions import SECONDS, Action, AtPeak, Communicate, Compute, Delay, Hold
from meshsim.workloads.engine import Run
from meshsim.workloads.hardware import as_profiled, hardware_for
from meshsim.workloads.indices import alike
from meshsim.workloads.pricing import Priced, compute_seconds
from meshsim.workloads.program import Program, within_limit
from meshsim.workloads.storage import action_as_json
from meshsim.workloads.workload import Workload, program_of

_SEND = Communicate("send")


def write_chakra(
    workload: Workload, prefix: str | os.PathLike[str], *, on: Topology | Mesh | None = None
) -> None:
    """Write a workload as a Chakra execution trace, for ASTRA-sim. This needs protobuf.

    Chakra has no place for allocations, so they are left out.

    Args:
        workload: Such as a trace's, or a profile's.
        prefix: The files are `prefix.0.et`, `prefix.1.et` and so on. If a collective is among only
            some ranks, `prefix.comm_groups.json` lists the groups.
        on: The hardware whose predicted times kernels get as their durations. With None they have
            only their FLOPs and bytes, for ASTRA-sim's roofline.

    Raises:
        FormatError: If files of another trace would be read as part of this one.
        WorkloadError: If it is no Workload, or has too many operations on all its ranks together.
    """
    if not isinstance(workload, Workload):
        raise WorkloadError(f"write_chakra takes a Workload first, not {workload!r}.")
    program = program_of(workload)
    stem = Path(prefix)
    for rank, files in files_at(stem).get(stem, {}).items():
        if rank >= program.ranks or files[-1].suffix == ".gz":
            raise FormatError(
                f"{files[-1]} would be read as part of this trace. Choose another prefix."
            )
    writer = _Writer(program, on)
    own = json.dumps({"sustained": program.sustained, "interference": program.interference})
    for rank in range(program.ranks):
        write_nodes(stem.with_name(f"{stem.name}.{rank}.et"), {OWN: own}, writer.nodes(rank))
    if writer.groups or group_file(stem).exists():
        write_atomically(
            group_file(stem), json.dumps({n: ranks for ranks, n in writer.groups.items()})
        )


def _timeless(action: Action) -> Action:
    if isinstance(action, Communicate):
        return replace(action, seconds=0.0, in_step=True)
    return SECONDS if isinstance(action, Compute) else action


class _Writer:
    def __init__(self, program: Program, on: Topology | Mesh | None) -> None:
        self._program = program
        self._hardware = on and hardware_for(program, on)
        self.groups: dict[tuple[int, ...], str] = {}
        # When every operation takes a second, their starts give an order that suits all ranks.
        timeless = program._replace(actions=tuple(map(_timeless, program.actions)))
        priced = Priced(timeless, as_profiled(program.ranks, "", is_measured=False))
        ranks = np.array([each.size for each in priced.groups], int)[priced.rows.groups]
        within_limit(int(ranks[priced.row_of].sum()), "operations on all its ranks together")
        self._run = run = Run(priced, priced.costs._replace(seconds=np.ones(len(priced.job_row))))
        earlier, later = run.edges
        self._after = {
            int(later[same[0]]): earlier[same].tolist() for same in alike(later.astype(np.int64))
        }

    def nodes(self, rank: int) -> Iterator[Node]:
        run = self._run
        priced = run.priced
        tasks = run.tasks_of(priced.symmetry.kind_of[rank])
        # By task: the nodes that must end for it to have ended.
        stands_for: dict[int, set[int]] = {}
        count = 0
        groups: dict[int, tuple[int, ...]] = {}
        for task in tasks[np.argsort(run.start[tasks], kind="stable")].tolist():
            after = set[int]().union(*(stands_for.get(t, ()) for t in self._after.get(task, ())))
            row = run.row.item(task)
            operation = run.operation.item(task)
            if (part := priced.rows.groups.item(row)) not in groups:
                rows = priced.groups[part]
                groups[part] = tuple(rows[(rows == rank).any(axis=1)][0].tolist())
            action = self._program.actions[priced.rows.action[row]]
            amount = priced.rows.amount.item(row)
            name = self._program.texts[priced.rows.name[row]]
            made = list(self._described(action, amount, rank, groups[part], operation))
            for number, (kind, default, micros, attributes) in enumerate(made, count):
                yield Node(number, name or default, kind, tuple(sorted(after)), micros, attributes)
            stands_for[task] = set(range(count, count + len(made))) or after
            count += len(made)

    def _described(
        self, action: Action, amount: float, rank: int, group: tuple[int, ...], tag: int
    ) -> Iterator[tuple[Type, str, int, dict[str, Any]]]:
        """The nodes for one operation on one rank: type, name, microseconds and attributes."""
        if isinstance(action, Hold) or (isinstance(action, Delay) and not amount):
            return
        if not isinstance(action, Communicate):
            yield self._computation(action, amount, rank)
        elif action.seconds is not None and action.moved is not None:  # nothing else is known of it
            micros = round(action.seconds * 1e6)
            yield Type.COMPUTE, action.collective, micros, _kept(action, amount, micros, {})
        elif action.collective in COLLECTIVES:
            yield self._collective(action, int(amount), group)
        else:
            for dst, src in action.goal(len(group)).sender_to.items():
                if src != dst and rank in (group[src], group[dst]):
                    ends = {"comm_src": Narrow(group[src]), "comm_dst": Narrow(group[dst])}
                    attributes = {"comm_size": int(amount), **ends, "comm_tag": Narrow(tag)}
                    kind = Type.SEND if rank == group[src] else Type.RECEIVE
                    kept = action if action.collective == "send" else _SEND
                    yield kind, action.collective, 0, _kept(kept, amount, 0, attributes)

    def _computation(
        self, action: Action, amount: float, rank: int
    ) -> tuple[Type, str, int, dict[str, Any]]:
        seconds = amount
        attributes: dict[str, Any] = {}
        name = "host" if isinstance(action, Delay) else "compute"
        if isinstance(action, Compute) and action.kernels:
            seconds = 0.0
            name = type(action.kernels[0]).__name__
            if self._hardware:
                device = self._hardware.topology.device_type(self._hardware.devices[rank])
                seconds = amount * compute_seconds(action, device, self._program.sustained)
            nbytes = sum(each.nbytes for each in action.kernels if not isinstance(each, AtPeak))
            attributes = {"num_ops": round(action.flops), "tensor_size": Unsigned(amount * nbytes)}
        micros = round(seconds * 1e6)
        return Type.COMPUTE, name, micros, _kept(action, amount, micros, attributes)

    def _collective(
        self, action: Communicate, nbytes: int, group: tuple[int, ...]
    ) -> tuple[Type, str, int, dict[str, Any]]:
        shards = len(group) if action.collective in COUNTED_BY_SHARD else 1
        attributes: dict[str, Any] = {
            "comm_type": COLLECTIVES.index(action.collective),
            "comm_size": -(-nbytes // shards),
        }
        if group != tuple(range(self._program.ranks)):
            attributes["pg_name"] = self.groups.setdefault(group, str(len(self.groups) + 1))
        micros = round((action.seconds or 0) * 1e6)
        kept = _kept(replace(action, moved=None), nbytes, micros, attributes)
        return Type.COLLECTIVE, action.collective, micros, kept


def _kept(action: Action, amount: float, micros: int, attributes: dict[str, Any]) -> dict[str, Any]:
    """With the operation as it was, and the two figures by which a reader sees an edit."""
    own = f"{micros} {attributes.get('comm_size', 0)} {amount!r} {action_as_json(action)}"
    return {"is_cpu_op": isinstance(action, Delay), **attributes, OWN: own}
