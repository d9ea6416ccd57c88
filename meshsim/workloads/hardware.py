"""Where a workload runs: which device of which topology each rank is."""

from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np

from meshsim.errors import ShardingError, TopologyError, counted
from meshsim.sharding import Mesh
from meshsim.topology import Topology, switch
from meshsim.topology.network import Ints
from meshsim.topology.parts import with_name
from meshsim.workloads.program import Program


@dataclass(frozen=True, eq=False)
class Hardware:
    """A recording may have used further topologies. `others` has them, by its sets of groups."""

    topology: Topology
    devices: Ints  # by rank
    others: Mapping[int, Topology] = field(default_factory=dict)
    is_measured: bool = False

    @property
    def times(self) -> str:
        """What to call the times of a run."""
        return "measured" if self.is_measured else "predicted"

    def under(self, groups: int) -> Topology:
        return self.others.get(groups, self.topology)


def as_profiled(ranks: int, name: str, is_measured: bool) -> Hardware:
    """For a workload in which every operation keeps its seconds, so that no link is used."""
    stand_in = with_name(switch(ranks), name)
    return Hardware(stand_in, np.arange(ranks), is_measured=is_measured)


def hardware_for(program: Program, on: Topology | Mesh) -> Hardware:
    if not isinstance(on, Topology | Mesh):
        raise ShardingError(f"`on` must be a Topology, as from hardware(), or a Mesh, not {on!r}.")
    if on.size < program.ranks:
        what = "the mesh" if isinstance(on, Mesh) else on.name
        raise TopologyError(
            f"the workload has {program.ranks:,} ranks, but {what} has "
            f"{counted(on.size, 'device')}. Use more nodes, or workload.resized({on.size})."
        )
    if isinstance(on, Mesh):
        return Hardware(on.topology, on.ranks[: program.ranks])
    if program.devices is not None and program.devices.max() < on.size:
        return Hardware(on, program.devices)
    return Hardware(on, np.arange(program.ranks))
