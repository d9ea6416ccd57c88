"""`simulate`: a schedule's transfers, event by event, sharing links fairly."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from meshsim.cost.estimates import Estimate, cheapest
from meshsim.cost.flows import run_flows, within_transfer_limit
from meshsim.cost.latency import HOPS, REMOTE, WIRE, Waits, quickest_hop
from meshsim.cost.placement import Placement, place
from meshsim.cost.prices import Overheads
from meshsim.cost.schedule_summary import routed_steps
from meshsim.cost.step_loads import listed_pairs
from meshsim.errors import ScheduleError
from meshsim.schedules import Schedule
from meshsim.schedules.patterns import Step
from meshsim.schedules.schedule import is_cut_to_suit, priced_steps, schedule_goal, written_steps
from meshsim.sharding.mesh import Axis, Mesh
from meshsim.topology import Topology
from meshsim.topology.network import Floats, Ints
from meshsim.topology.parts import router_of
from meshsim.topology.routing import pairs_of
from meshsim.units import Quantity, format_time, parse_size
from meshsim_kernels.events import Transfers
from meshsim_kernels.routes import Routes


@dataclass(frozen=True, eq=False, repr=False)
class Simulation:
    """A prediction, from `simulate`. Its arrays have one entry for each transfer, in order of step.

    Attributes:
        schedule: The one that was timed. A pipeline that left its chunks open now has them.
        start: The seconds at which each transfer is sent.
        end: The seconds at which the last of its bytes arrives.
    """

    schedule: Schedule
    start: Floats
    end: Floats
    _topology: Topology
    _transfers: Transfers
    _nodes: Ints  # by route, its two ends
    _routes: Routes

    @property
    def time(self) -> float:
        """When the last transfer ends."""
        return float(self.end.max(initial=0))

    @property
    def step(self) -> Ints:
        """The step of the schedule that each belongs to."""
        return self._transfers.step

    @property
    def src(self) -> Ints:
        """The sender's rank in the topology. Switches are numbered after the devices."""
        return self._nodes[:, 0].take(self._transfers.route)

    @property
    def dst(self) -> Ints:
        """The receiver's rank, counted in the same way."""
        return self._nodes[:, 1].take(self._transfers.route)

    @property
    def nbytes(self) -> Floats:
        """The bytes that each carries."""
        return self._transfers.size[self._transfers.route]

    @cached_property
    def link_loads(self) -> dict[tuple[Hashable, Hashable], float]:
        """The bytes that crossed from one graph node to another, for each link that was used."""
        router = router_of(self._topology)
        _, _, amounts = bytes_by_route(self)
        by_link = router.by_link(router.loads(self._routes, amounts))
        loads: dict[tuple[Hashable, Hashable], float] = {}
        for index in np.flatnonzero(by_link).tolist():
            ends = router.network.link(index)[:2]
            loads[ends] = loads.get(ends, 0.0) + float(by_link[index])
        return loads

    def __repr__(self) -> str:
        return (
            f"<Simulation {self.schedule.collective} by {self.schedule.algorithm}: "
            f"{len(self.end):,} transfers, predicted {format_time(self.time)}>"
        )


def simulate(
    schedule: Schedule,
    nbytes: Quantity,
    on: Topology | Mesh,
    axis: Axis | None = None,
    *,
    progress: bool = True,
) -> Simulation:
    """Predict when each transfer of a schedule starts and ends.

    A rank starts the sends of a step when its own sends and receives of earlier steps have ended.
    Transfers in flight share links, max-min fairly.

    Args:
        schedule: Who sends what, for as many ranks as a group has.
        nbytes: The size of the buffer, in bytes or as text such as "1GiB", as for `estimate`.
        on: A topology, all of whose devices form one group, or a mesh.
        axis: The axis of the mesh, or a tuple of them, that each group lies along. None takes all.
        progress: Whether a run that lasts over a second shows a progress bar.

    Returns:
        The predicted times of every transfer.

    Raises:
        ScheduleError: If the schedule is for another number of ranks, or has too many transfers.
        ShardingError: If `on` is no topology or mesh, or has no such axis.
        FormatError: If `nbytes` is no size.

    Example:
        >>> from meshsim import schedule, topology
        >>> simulate(schedule("all_gather", "ring", 4), "4GB", topology.switch(4, "100GB/s", 0))
        <Simulation all_gather by ring: 12 transfers, predicted 30 ms>
    """
    if not isinstance(schedule, Schedule):
        raise ScheduleError(f"simulate takes a Schedule, as from schedule(), not {schedule!r}.")
    placement = place(on, axis)
    size = parse_size(nbytes)
    if schedule.ranks != placement.ranks:
        raise ScheduleError(f"{schedule} cannot run on groups of {placement.ranks:,} devices.")
    return simulation_of(schedule, size, placement, progress)


def simulation_of(
    schedule: Schedule,
    size: int,
    placement: Placement,
    progress: bool,
    tick: Callable[[], object] | None = None,
) -> Simulation:
    """`tick` is as for `run_flows`."""
    priced = None
    if is_cut_to_suit(schedule) or placement.topology.calibration:
        priced = cheapest(schedule_goal(schedule), size, placement, schedule)
        schedule = priced.schedule if is_cut_to_suit(schedule) else schedule
    sends = (
        step.repeat * len(send.pattern) for step in written_steps(schedule) for send in step.sends
    )
    within_transfer_limit(sum(sends) * len(placement.groups))

    size = 0 if schedule.collective == "barrier" else size
    overheads = _overheads_of(priced) if priced and priced.time else None
    transfers, nodes, routes = _transfers(schedule, size / schedule.chunks, placement, overheads)
    router = router_of(placement.topology)
    bandwidth = router.bandwidth
    launch = 0.0
    if priced and overheads:
        # What the estimate adds for ramping up and for local copies slows every link alike.
        at_full_speed = priced._option.price.per_byte[priced._cut] * size
        pace = at_full_speed / priced.bandwidth_term if priced.bandwidth_term > 0 else 1.0
        bandwidth = bandwidth * overheads.efficiency[router.kind] * pace
        launch = overheads.launch
    endpoints = len(placement.groups) * (schedule.ranks + schedule.switches)
    start, end = run_flows(transfers, routes, bandwidth, endpoints, progress, tick)
    start += launch
    end += launch
    return Simulation(schedule, start, end, placement.topology, transfers, nodes, routes)


def _overheads_of(priced: Estimate) -> Overheads | None:
    """With only as much of each hop as the estimate's transfers leave to be seen."""
    if not (overheads := (price := priced._option.price).overheads):
        return None
    shown = price.hops_shown(priced.nbytes, priced._cut)
    return replace(overheads, hop=overheads.hop * shown, remote_hop=overheads.remote_hop * shown)


def _latencies(
    step: Step, delay: Ints, own: Floats, waits: Waits, later: float, overheads: Overheads | None
) -> Floats:
    """By turn and pair. `own` is that of each pair's route, and `later` that of a later chunk."""
    first = own
    if overheads:
        cost = waits.by_stage.T
        later = later + overheads.chunk
        local = cost[HOPS] - cost[REMOTE]
        first = (cost[WIRE] + overheads.hop * local + overheads.remote_hop * cost[REMOTE])[delay]
    elif waits.circles:
        first = waits.by_stage[delay, WIRE]
    return np.where((np.arange(step.repeat)[:, None] > 0) & step.pipelined, later, first)


def _transfers(
    schedule: Schedule, chunk: float, placement: Placement, overheads: Overheads | None
) -> tuple[Transfers, Ints, Routes]:
    """Each pair of each step is routed once in each group, however often the step repeats."""
    endpoints = placement.endpoints(schedule)
    slots = np.arange(endpoints.size).reshape(endpoints.shape).T
    none = np.empty(0, np.int64)
    ends = [none.reshape(0, 2)]
    counts = [none]
    delays = []
    for step in priced_steps(schedule):
        src, dst, delay, count = listed_pairs(step)
        ends.append(pairs_of(slots[src], slots[dst]))
        counts.append(np.repeat(count, len(endpoints)))
        delays.append(np.repeat(delay, len(endpoints)))
    pairs = np.concatenate(ends)
    nodes = endpoints.ravel()[pairs]
    routes = placement.routes(nodes)

    waits = routed_steps(schedule, placement)[1]
    later = quickest_hop(waits)
    steps = [none]
    used = [none]
    latencies = [np.empty(0)]
    first_step = first_route = 0
    for step, delay, wait in zip(priced_steps(schedule), delays, waits, strict=True):
        mine = first_route + np.arange(len(delay))
        when = (np.arange(step.repeat)[:, None] + delay).ravel()
        order = np.argsort(when, kind="stable") if step.depth else slice(None)
        steps.append(first_step + when[order])
        used.append(np.tile(mine, step.repeat)[order])
        by_turn = _latencies(step, delay, routes.latency[mine], wait, later, overheads)
        latencies.append(by_turn.ravel()[order])
        first_step, first_route = first_step + len(step), first_route + len(delay)
    sizes = np.concatenate(counts, dtype=float) * chunk
    transfers = np.concatenate(steps), np.concatenate(used), np.concatenate(latencies)
    return Transfers(*transfers, sizes, *np.ascontiguousarray(pairs.T)), nodes, routes


def bytes_by_route(simulation: Simulation) -> tuple[Topology, Ints, Floats]:
    """Its topology, the two ends of each route, and all the bytes that went that way."""
    transfers = simulation._transfers
    nbytes = transfers.size * np.bincount(transfers.route, minlength=len(transfers.size))
    return simulation._topology, simulation._nodes, nbytes
