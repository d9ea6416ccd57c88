"""Who sent how much to whom, in an estimate, a simulation or a trace."""

from collections.abc import Iterable
from itertools import chain
from typing import NamedTuple, TypeAlias

from meshsim.cost.estimates import Estimate, priced_placement
from meshsim.cost.messages import Batch, Messages, batches_of
from meshsim.cost.simulation import Simulation, bytes_by_route
from meshsim.errors import TopologyError, counted
from meshsim.topology import Topology
from meshsim.units import format_size
from meshsim.viz.canvas import require
from meshsim.viz.labels import short
from meshsim.workloads.traces import UNKNOWN_LINKS, Trace, outcome_of
from meshsim.workloads.traffic import calls_in, measured_batches

Priced: TypeAlias = Estimate | Simulation | Trace


class BytesSent(NamedTuple):
    """`topology` is None if a trace has no communication."""

    title: str
    topology: Topology | None
    batches: Iterable[Batch]


def sent_in(priced: Priced, plot: str) -> BytesSent:
    require(priced, (Estimate, Simulation, Trace), plot)
    if isinstance(priced, Estimate):
        title = f"{priced.collective} of {format_size(priced.nbytes)} by {short(priced.algorithm)}"
        return BytesSent(
            title, priced_placement(priced).topology, batches_of(priced, priced.nbytes)
        )
    if isinstance(priced, Simulation):
        title = f"{priced.schedule.collective} by {short(priced.schedule.algorithm)}"
        topology, ends, nbytes = bytes_by_route(priced)
        return BytesSent(title, topology, [Messages(ends, nbytes)])
    activities = outcome_of(priced).activities
    calls = calls_in(activities)
    topologies = {priced_placement(each.estimate).topology for each in calls}
    if not calls and priced.events:
        if plot == "link_load":
            raise TopologyError(f"viz.link_load: {UNKNOWN_LINKS}")
        topologies = {activities.run.priced.hardware.topology}
    if len(topologies) > 1:
        names = " and ".join(sorted(each.name for each in topologies))
        raise TopologyError(f"viz.{plot} draws one topology, and this trace ran on {names}.")
    title = f"a trace of {counted(len(priced.events), 'collective')}"
    batches = (batch for each in calls for batch in batches_of(*each[:3]))
    return BytesSent(
        title, next(iter(topologies), None), chain(batches, measured_batches(activities))
    )
