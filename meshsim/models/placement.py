"""Where a plan's ranks are, and which of them take part in each transfer.

Ranks count in the order of the plan's mesh.
"""

import math
from functools import cached_property
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from meshsim.errors import ShardingError, TopologyError
from meshsim.models.mlps import nodes_reached
from meshsim.models.operations import Transfer
from meshsim.models.parallelism import Parallelism, divisors
from meshsim.models.software import Software
from meshsim.sharding import Mesh
from meshsim.sharding.mesh import Axis
from meshsim.topology import DeviceType, Topology
from meshsim.topology.network import Ints
from meshsim.workloads.actions import Communicate


class Site:
    """The devices that a job may use: all of a topology's, or the chosen `ranks` in their order."""

    def __init__(self, topology: Topology, ranks: ArrayLike | None = None) -> None:
        if not isinstance(topology, Topology):
            raise TopologyError(
                f"topology must be a Topology, as from hardware(), not {topology!r}."
            )
        self.topology, self.chosen = topology, None if ranks is None else _checked(ranks, topology)
        self.devices = np.arange(topology.size) if self.chosen is None else np.array(self.chosen)
        network = topology._network
        self.domain, types = network.domain, network.device_type[self.devices]
        first, other = self.devices[[0, int(np.argmax(types != types[0]))]].tolist()
        if other != first:
            names = " and ".join(topology.device_type(rank).name for rank in (first, other))
            raise TopologyError(
                f"a step needs devices of one type, and {topology.name} has {names}."
            )
        self.device: DeviceType = topology.device_type(first)
        self.capacity, rates = self.device.memory or 0, {"bfloat16", "float16"}
        if not (rates & set(self.device.flops) and self.capacity and self.device.memory_bandwidth):
            raise TopologyError(
                f"a step needs the memory, memory bandwidth and 16-bit FLOP/s of the "
                f"device type {self.device.name!r}. Use hardware(...), or give the topology a "
                "device_type: hardware('dgx-h100').device_type(0), or a DeviceType with memory, "
                "memory_bandwidth and flops={'bfloat16': ...}."
            )

    @cached_property
    def room(self) -> int:
        """The devices of the largest NVLink domain, or 1 if there are none."""
        return int(np.bincount(self.domain).max()) if self.domain.min() >= 0 else 1

    def objection(self, plan: Parallelism) -> str | None:
        """Why the plan has no place here, if it has not."""
        count = len(self.devices)
        if plan.devices == count or (plan.devices < count and self.chosen is None):
            return None
        has = f"ranks lists {count:,}" if self.chosen else f"{self.topology.name} has {count:,}"
        return (
            f"the plan needs dp x tp x pp x cp = {plan.dp} x {plan.tp} x {plan.pp} x {plan.cp} "
            f"= {plan.devices:,} devices, but {has}. "
            + ("List one for each." if self.chosen else "Use more nodes, or a smaller plan.")
        )

    def packed(self, count: int, blocks: tuple[int, ...]) -> Ints:
        """Take whole blocks from each domain, the largest first, and then what is left over."""
        pool, taken = np.argsort(self.domain, kind="stable"), []
        for block in blocks:
            _, first, sizes = np.unique(self.domain[pool], return_index=True, return_counts=True)
            place = np.arange(len(pool)) - np.repeat(first, sizes)
            is_whole = place < np.repeat(sizes - sizes % block, sizes)
            taken.append(pool[is_whole])
            pool = pool[~is_whole]
        return np.concatenate([*taken, pool])[:count]


def _checked(ranks: ArrayLike, topology: Topology) -> tuple[int, ...]:
    listed = np.ravel(np.array(ranks, object)).tolist()
    if not listed:
        raise ShardingError("ranks lists no devices. Leave it out to use any.")
    return tuple(Mesh({"all": len(listed)}, topology, listed).ranks.tolist())


class Leg(NamedTuple):
    """A transfer, or one of its stages. Those stream into each other, and so run at once."""

    action: Communicate
    nbytes: int
    groups: str  # the name that `Ranks.groups` knows them by


class Ranks:
    def __init__(self, plan: Parallelism, site: Site, software: Software) -> None:
        self.plan, self.site, self.software = plan, site, software
        self.shape, self._groups = plan.shape, dict[str, Ints]()

    def along(self, axes: tuple[str, ...], stage: int | None = None) -> Ints:
        """A row of ranks for each group along some axes of the mesh, on one stage or on all."""
        shape, axes = self.shape, tuple(axis for axis in axes if axis in self.shape)
        names, ranks = list(shape), np.arange(self.plan.devices).reshape(*shape.values(), 1)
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
        if among == "expert_tp" and plan._expert_tp == plan.tp:
            among, is_of_experts = "tp", False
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
        plan, sizes = self.plan, self.plan._group_sizes
        if among in ("ep across nodes", "ep within nodes"):
            by_node = self.groups("ep").reshape(-1, plan.ep // self._in_a_node, self._in_a_node)
            return _rows(by_node, 1 if among == "ep across nodes" else 2)
        if among in ("dp", "replicas"):
            ranks = self.along(("dp", "ep", "cp")).reshape(-1, sizes["replicas"], sizes["dp"])
            return _rows(ranks, 1 if among == "replicas" else 2)
        inner = ("cp", "ep") if not plan._is_folded else ("cp",)
        axes = ("dp", *inner, "tp")
        if plan._is_folded and sizes["replicas"] == 1:  # in the mesh's order, to take neighbours
            last = ("tp",) if plan._expert_tp == plan.tp else ()
            axes = (*(axis for axis in self.shape if axis not in ("pp", *last)), *last)
        kinds = "expert_replicas", "expert_dp", "ep", "expert_tp"
        return _rows(self.along(axes).reshape(-1, *map(sizes.get, kinds)), 1 + kinds.index(among))

    @cached_property
    def blocks(self) -> tuple[int, ...]:
        """The runs of ranks that are placed whole, or none if rank r is on the site's device r."""
        plan, site = self.plan, self.site
        if site.chosen is not None or site.room == 1 or plan.tp * plan.ep == 1:
            return ()
        spans = (self._span(among) for among in ("ep", "tp") if getattr(plan, among) > 1)
        fitting = {max(n for n in divisors(span) if n <= site.room) for span in spans}
        blocks = tuple(sorted(fitting - {1}, reverse=True))
        if all(site.room % block == 0 for block in blocks):
            return ()
        plain, packed = site.devices[: plan.devices], site.packed(plan.devices, blocks)
        return blocks if self._crossings(packed) < self._crossings(plain) else ()

    def _span(self, among: str) -> int:
        """The length of the runs of ranks that hold those groups whole."""
        first = self.groups(among)[0]
        return int(first.max() + np.diff(np.sort(first)).min())

    def _crossings(self, devices: Ints) -> list[int]:
        """How often the groups of tp, and then those of ep, step from one domain into another."""
        domains = (self.site.domain[devices[self.groups(among)]] for among in ("tp", "ep"))
        return [int(np.count_nonzero(np.diff(each))) for each in domains]

    @cached_property
    def devices(self) -> Ints:
        """By rank."""
        if self.blocks:
            return self.site.packed(self.plan.devices, self.blocks)
        return self.site.devices[: self.plan.devices]

    @cached_property
    def _in_a_node(self) -> int:
        """Every group of ep is made of runs of so many ranks, each within one NVLink domain."""
        domains = self.site.domain[self.devices[self.groups("ep")]]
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
        return [across, *[Leg(action, nbytes, "ep within nodes")] * (self._in_a_node > 1)]

    def mesh(self) -> Mesh:
        shape, topology = self.shape or {"dp": 1}, self.site.topology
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
