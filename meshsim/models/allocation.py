"""The devices that a job may use, and how they fall into NVLink domains."""

import copy
from functools import cached_property

import numpy as np
from numpy.typing import ArrayLike

from meshsim.errors import ShardingError, TopologyError
from meshsim.models.parallelism import Parallelism
from meshsim.sharding import Mesh
from meshsim.topology import DeviceType, Topology
from meshsim.topology.device import fit_origin
from meshsim.topology.network import Ints
from meshsim.topology.parts import network_of


class Allocation:
    """The devices that a job may use: all of a topology's, or the chosen `ranks` in their order."""

    def __init__(self, topology: Topology, ranks: ArrayLike | None = None) -> None:
        if not isinstance(topology, Topology):
            raise TopologyError(
                f"topology must be a Topology, as from hardware(), not {topology!r}."
            )
        self.topology = topology
        self.chosen = None if ranks is None else _checked(ranks, topology)
        self.devices = np.arange(topology.size) if self.chosen is None else np.array(self.chosen)
        network = network_of(topology)
        self.domain = network.domain
        types = network.device_type[self.devices]
        first, other = self.devices[[0, int(np.argmax(types != types[0]))]].tolist()
        if other != first:
            names = " and ".join(topology.device_type(rank).name for rank in (first, other))
            raise TopologyError(
                f"a step needs devices of one type, and {topology.name} has {names}."
            )
        self.device: DeviceType = topology.device_type(first)
        self.capacity = self.device.memory or 0
        rates = {"bfloat16", "float16"}
        if not (rates & set(self.device.flops) and self.capacity and self.device.memory_bandwidth):
            raise TopologyError(
                f"a step needs the memory, memory bandwidth and 16-bit FLOP/s of the "
                f"device type {self.device.name!r}. Use hardware(...), or give the topology a "
                "device_type: hardware('dgx-h100').device_type(0), or a DeviceType with memory, "
                "memory_bandwidth and flops={'bfloat16': ...}."
            )

    def without(self, devices: Ints) -> "Allocation":
        """What is left for another job, which picks its own devices."""
        rest = copy.copy(self)
        rest.devices = np.setdiff1d(self.devices, devices)
        return rest

    @property
    def basis(self) -> str:
        """Where the times of kernels and collectives come from."""
        fitted = f"kernels fitted on the {fit_origin(self.device)}"
        links = "calibrated collectives" if self.topology.calibration else "ideal links"
        return f"{fitted if self.device.constants else 'an ideal roofline'}, and {links}"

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
        pool = self.devices[np.argsort(self.domain[self.devices], kind="stable")]
        taken = []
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
