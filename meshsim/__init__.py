"""Simulate meshes of devices: the right values, and the time that a network would take.

Names load on first use, so `import meshsim` costs next to nothing.
"""

import importlib
from typing import TYPE_CHECKING

from meshsim.support.lazy import load_name

__version__ = "0.1.0"

__all__ = [
    "Clock",
    "Communicator",
    "DeadlockError",
    "Device",
    "Estimate",
    "Event",
    "FormatError",
    "LayoutError",
    "LocalBuffers",
    "Measurement",
    "Mesh",
    "MeshsimError",
    "MismatchError",
    "NamedSharding",
    "OutOfMemoryError",
    "P",
    "PartitionSpec",
    "Request",
    "ReshardPlan",
    "Schedule",
    "ScheduleBuilder",
    "ScheduleError",
    "ShardedArray",
    "ShardingError",
    "Simulation",
    "Span",
    "Table",
    "Topology",
    "TopologyError",
    "Trace",
    "Workload",
    "WorkloadBuilder",
    "WorkloadError",
    "abstract",
    "algorithms",
    "all_gather",
    "all_reduce",
    "all_to_all",
    "broadcast",
    "calibrate",
    "compute",
    "create_world",
    "device_of",
    "einsum",
    "estimate",
    "formats",
    "from_shards",
    "hardware",
    "inference",
    "interop",
    "lax",
    "layout",
    "models",
    "no_implicit_communication",
    "permute",
    "plan_reshard",
    "predict",
    "reduce_scatter",
    "register_algorithm",
    "reshard",
    "schedule",
    "shard",
    "shard_map",
    "simulate",
    "simulate_flows",
    "spmd",
    "sweep",
    "synthesize",
    "testing",
    "topology",
    "trace",
    "training",
    "units",
    "viz",
]

_MODULES = (
    "compute",
    "formats",
    "inference",
    "interop",
    "lax",
    "layout",
    "models",
    "testing",
    "topology",
    "training",
    "units",
    "viz",
)
_NAMES_BY_MODULE = {
    "arrays.array": "ShardedArray",
    "arrays.collectives": "all_gather all_reduce all_to_all broadcast permute reduce_scatter",
    "arrays.create": "abstract from_shards shard",
    "arrays.computing": "einsum no_implicit_communication",
    "arrays.resharding": "ReshardPlan plan_reshard reshard",
    "cost.estimates": "Estimate estimate",
    "cost.fitting": "calibrate",
    "cost.measurements": "Measurement",
    "cost.flows": "simulate_flows",
    "cost.simulation": "Simulation simulate",
    "errors": "DeadlockError FormatError LayoutError MeshsimError MismatchError OutOfMemoryError "
    "ScheduleError ShardingError TopologyError WorkloadError",
    "runtime": "Communicator LocalBuffers Request create_world shard_map spmd",
    "schedules": "Schedule ScheduleBuilder",
    "schedules.registry": "algorithms register_algorithm schedule",
    "sharding": "Mesh NamedSharding P PartitionSpec",
    "sweeps": "Table sweep",
    "synthesis": "synthesize",
    "topology": "Device Topology device_of hardware",
    "workloads.builder": "WorkloadBuilder",
    "workloads.timeline": "Clock Event Span",
    "workloads.traces": "Trace predict trace",
    "workloads.workload": "Workload",
}

if TYPE_CHECKING:
    from meshsim import (
        compute,
        formats,
        inference,
        interop,
        lax,
        layout,
        models,
        testing,
        topology,
        training,
        units,
        viz,
    )
    from meshsim.arrays.array import ShardedArray
    from meshsim.arrays.collectives import (
        all_gather,
        all_reduce,
        all_to_all,
        broadcast,
        permute,
        reduce_scatter,
    )
    from meshsim.arrays.computing import einsum, no_implicit_communication
    from meshsim.arrays.create import abstract, from_shards, shard
    from meshsim.arrays.resharding import ReshardPlan, plan_reshard, reshard
    from meshsim.cost.estimates import Estimate, estimate
    from meshsim.cost.fitting import calibrate
    from meshsim.cost.flows import simulate_flows
    from meshsim.cost.measurements import Measurement
    from meshsim.cost.simulation import Simulation, simulate
    from meshsim.errors import (
        DeadlockError,
        FormatError,
        LayoutError,
        MeshsimError,
        MismatchError,
        OutOfMemoryError,
        ScheduleError,
        ShardingError,
        TopologyError,
        WorkloadError,
    )
    from meshsim.runtime import Communicator, LocalBuffers, Request, create_world, shard_map, spmd
    from meshsim.schedules import Schedule, ScheduleBuilder
    from meshsim.schedules.registry import algorithms, register_algorithm, schedule
    from meshsim.sharding import Mesh, NamedSharding, P, PartitionSpec
    from meshsim.sweeps import Table, sweep
    from meshsim.synthesis import synthesize
    from meshsim.topology import Device, Topology, device_of, hardware
    from meshsim.workloads.builder import WorkloadBuilder
    from meshsim.workloads.timeline import Clock, Event, Span
    from meshsim.workloads.traces import Trace, predict, trace
    from meshsim.workloads.workload import Workload
else:

    def __getattr__(name: str) -> object:
        if name in _MODULES:
            return importlib.import_module(f"meshsim.{name}")
        return load_name(__name__, name, _NAMES_BY_MODULE)

    def __dir__() -> list[str]:
        return [*__all__, "__version__"]
