"""Where a plan's ranks are, and which of them take part in each transfer.

Ranks count in the order of the plan's mesh.
"""

import math
from functools import cached_property
from typing import NamedTuple

import numpy as np

from meshsim.models.allocation import Allocation
from meshsim.models.mlps import nodes_reached
from meshsim.models.operations import Transfer
from meshsim.models.parallelism import Parallelism, divisors, expert_tp_of, group_sizes
from meshsim.models.software import Software
from meshsim.sharding import Mesh
from meshsim.sharding.mesh import Axis
from meshsim.topology.network import Ints
from meshsim.workloads.actions import Communicate


class Leg(NamedTuple):
    """A transfer, or one of its stages. Those stream into each other, and so run at once."""

    action: Communicate
    nbytes: int
    groups: str  # the name that `Ranks.groups` knows them by


class Ranks:
    def __init__(self, plan: Parallelism, allocation: Allocation, software: Software) -> None:
        self.plan = plan
        self.allocation = allocation
        self.software = software
        self.shape = plan.shape
        self._groups: dict[str, Ints] = {}

    def along(self, axes: tuple[str, ...], stage: int | None = None) -> Ints:
        """A row of ranks for each group along some axes of the mesh, on one stage or on all."""
        shape = self.shape
        axes = tuple(axis for axis in axes if axis in self.shape)
        names = list(shape)
        ranks = np.arange(self.plan.devices).reshape(*shape.values(), 1)
        if stage is not None and "pp" in shape:
            ranks = ranks.take([stage], names.index("pp"))
        along = np.moveaxis(ranks, [names.index(axis) for axis in axes], range(-len(axes), 0))
        return along.reshape(-1, math.prod(shape[axis] for axis in axes))

    def stage_pairs(self, stage: int, peer: int) -> Ints:
        """Each rank of a stage, beside the one in the same place on another."""
        return self.groups("pp")[:, [stage, peer]]

    def mesh_axes(self, among: str) -> tuple[str, ...] | None:
        """The axes of the mesh that make those groups, if some do."""
        plan = self.plan
        is_of_experts = among == "ep" or among.startswith("expert")
        if among == "expert_tp" and expert_tp_of(plan) == plan.tp:
            among = "tp"
            is_of_experts = False
        if (is_of_experts and plan._is_folded) or among.endswith(("nodes", "replicas")):
            return None
        if among.endswith("dp") and plan.zero and plan.replicas > 1:
            return None
        wanted = {"dp": ("dp", "ep", "cp"), "expert_dp": ("dp", "cp")}.get(among, (among,))
        return tuple(axis for axis in self.shape if axis in wanted)

    def groups(self, among: str) -> Ints:
        """A row of ranks for each group of a kind, on all stages."""
        if among not in self._groups:
            axes = self.mesh_axes(among)
            self._groups[among] = self._regrouped(among) if axes is None else self.along(axes)
        return self._groups[among]

    def _regrouped(self, among: str) -> Ints:
        """Lay ranks out as [the rest, copies, ep, expert_tp], or the like, and read off an axis."""
        plan = self.plan
        sizes = group_sizes(self.plan)
        if among in ("ep across nodes", "ep within nodes"):
            by_node = self.groups("ep").reshape(-1, plan.ep // self._in_a_node, self._in_a_node)
            return _rows(by_node, 1 if among == "ep across nodes" else 2)
        if among in ("dp", "replicas"):
            ranks = self.along(("dp", "ep", "cp")).reshape(-1, sizes["replicas"], sizes["dp"])
            return _rows(ranks, 1 if among == "replicas" else 2)
        inner = ("cp", "ep") if not plan._is_folded else ("cp",)
        axes = ("dp", *inner, "tp")
        if plan._is_folded and sizes["replicas"] == 1:  # in the mesh's order, to take neighbours
            last = ("tp",) if expert_tp_of(plan) == plan.tp else ()
            axes = (*(axis for axis in self.shape if axis not in ("pp", *last)), *last)
        kinds = "expert_replicas", "expert_dp", "ep", "expert_tp"
        return _rows(self.along(axes).reshape(-1, *map(sizes.get, kinds)), 1 + kinds.index(among))

    @cached_property
    def blocks(self) -> tuple[int, ...]:
        """The runs of ranks that are placed whole, or none if rank r is on the site's device r."""
        plan = self.plan
        allocation = self.allocation
        if allocation.chosen is not None or allocation.room == 1 or plan.tp * plan.ep == 1:
            return ()
        spans = (self._span(among) for among in ("ep", "tp") if getattr(plan, among) > 1)
        fitting = {max(n for n in divisors(span) if n <= allocation.room) for span in spans}
        blocks = tuple(sorted(fitting - {1}, reverse=True))
        if allocation.devices[0] == 0 and all(allocation.room % block == 0 for block in blocks):
            return ()
        plain = allocation.devices[: plan.devices]
        packed = allocation.packed(plan.devices, blocks)
        return blocks if self._crossings(packed) < self._crossings(plain) else ()

    def _span(self, among: str) -> int:
        """The length of the runs of ranks that hold those groups whole."""
        first = self.groups(among)[0]
        return int(first.max() + np.diff(np.sort(first)).min())

    def _crossings(self, devices: Ints) -> list[int]:
        """How often the groups of tp, and then those of ep, step from one domain into another."""
        domains = (self.allocation.domain[devices[self.groups(among)]] for among in ("tp", "ep"))
        return [int(np.count_nonzero(np.diff(each))) for each in domains]

    @cached_property
    def devices(self) -> Ints:
        """By rank."""
        if self.blocks:
            return self.allocation.packed(self.plan.devices, self.blocks)
        return self.allocation.devices[: self.plan.devices]

    @cached_property
    def _in_a_node(self) -> int:
        """Every group of ep is made of runs of so many ranks, each within one NVLink domain."""
        domains = self.allocation.domain[self.devices[self.groups("ep")]]
        steps = np.flatnonzero(np.diff(domains).any(axis=0)) + 1
        return math.gcd(self.plan.ep, *steps.tolist())

    def legs(self, transfer: Transfer) -> list[Leg]:
        """A token may cross to each of its nodes once, and be copied to its experts from there."""
        among, collective, nbytes, routing = transfer
        axes = self.mesh_axes(among) or (among,)
        action = Communicate(
            collective,
            pairs=((0, 1),) if collective == "permute" else None,
            across_nodes=self.software.tp_across_nodes if transfer.axis == "tp" else None,
            axis=axes[0] if len(axes) == 1 else axes,
            purpose=transfer.axis,
        )
        if not (routing and self.software.sends_once) or self._in_a_node == self.plan.ep:
            return [Leg(action, nbytes, among)]
        reached = nodes_reached(routing, self.plan.ep // self._in_a_node)
        across = Leg(action, round(nbytes * reached / routing.top_k), "ep across nodes")
        if self._in_a_node == 1:
            return [across]
        return [across, Leg(action, nbytes, "ep within nodes")]

    def mesh(self) -> Mesh:
        shape = self.shape or {"dp": 1}
        topology = self.allocation.topology
        if self.plan.ep == 1 or "ep" in shape:
            return Mesh(shape, topology, self.devices)
        mesh = FoldedMesh(shape, topology, self.devices)
        vars(mesh)["_experts"] = self.devices[self.groups("ep")]
        return mesh


class FoldedMesh(Mesh):
    """One whose ep is no axis, since it takes devices of several. `groups` knows it even so."""

    _experts: Ints

    def groups(self, axis: Axis) -> Ints:
        return self._experts.copy() if axis == "ep" else super().groups(axis)


def _rows(ranks: Ints, axis: int) -> Ints:
    return np.moveaxis(ranks, axis, -1).reshape(-1, ranks.shape[axis])
