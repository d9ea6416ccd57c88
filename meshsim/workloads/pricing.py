"""What each distinct operation costs on the hardware: all of it from `compute` and from `cost`."""

from collections.abc import Callable, Hashable

import numpy as np

from meshsim.compute import timing
from meshsim.compute.dtypes import rate_of
from meshsim.compute.kernels import Kernel, MemoryBound
from meshsim.cost.estimates import Estimate, cheapest, cheapest_for_each
from meshsim.cost.exchanges import Outline, estimate_outline
from meshsim.cost.options import Option, alternatives_for
from meshsim.cost.placement import Placement, placement_of
from meshsim.schedules import Schedule
from meshsim.topology import DeviceType, Topology
from meshsim.topology.network import Flags, Ints
from meshsim.topology.parts import network_of
from meshsim.workloads.actions import AtPeak, Communicate, Compute, Delay
from meshsim.workloads.hardware import Hardware
from meshsim.workloads.indices import alike, numbered, offsets, runs
from meshsim.workloads.links import Flow, Lines, Phase, merged_links, narrowest_links, phases_of
from meshsim.workloads.program import Program, within_limit
from meshsim.workloads.symmetry import Team, symmetry_of
from meshsim.workloads.unrolling import unroll
from meshsim_kernels.engine import Costs


def interference(topology: Topology, device: DeviceType, given: float | None) -> float:
    """The share of its speed that compute loses beside communication. Ideal machines lose none."""
    if not (topology.calibration and device.constants):
        return 0.0
    return device.constants["interference"] if given is None else given


def _at_peak(flops: float, dtype: str, device: DeviceType) -> float:
    return flops / rate_of(dtype, device).peak


def kernel_seconds(kernel: Kernel | AtPeak, device: DeviceType, sustained: bool) -> float:
    if isinstance(kernel, AtPeak):
        return _at_peak(kernel.flops, kernel.dtype, device)
    return timing.seconds(kernel, device, sustained)


def compute_seconds(action: Compute, device: DeviceType, sustained: bool) -> float:
    if action.optional and not (device.flops and device.memory_bandwidth):
        return sum(_by_known_rates(kernel, device) for kernel in action.kernels)
    return sum(kernel_seconds(kernel, device, sustained) for kernel in action.kernels)


def _by_known_rates(kernel: Kernel | AtPeak, device: DeviceType) -> float:
    if device.flops and not isinstance(kernel, MemoryBound):
        return _at_peak(kernel.flops, kernel.dtype, device)
    return (
        0.0 if isinstance(kernel, AtPeak) else kernel.nbytes / (device.memory_bandwidth or np.inf)
    )


def estimate_of(action: Communicate, nbytes: int, placement: Placement) -> Estimate:
    if isinstance(action.algorithm, Outline):
        return estimate_outline(action.algorithm, nbytes, placement)
    return cheapest(action.goal(placement.ranks), nbytes, placement, _algorithm(action, placement))


def _algorithm(action: Communicate, placement: Placement) -> str | Schedule:
    known = placement.topology.calibration
    if action.across_nodes and known and known.library == "nccl" and placement.domains > 1:
        return action.across_nodes
    return action.algorithm


class Priced:
    """A workload on some hardware. A *job* is one of its rows, for one of that row's teams."""

    def __init__(self, program: Program, hardware: Hardware) -> None:
        self.program = program
        self.hardware = hardware
        self.rows, self.parts, self.row_of, self.label_of = unroll(program)
        self.groups = [program.groups[origin][which] for origin, which in self.parts]
        self.topologies = [hardware.under(origin) for origin, _ in self.parts]
        self._placements: dict[int, Placement] = {}
        self.symmetry = symmetry_of(program.ranks, self.groups, self._marks())

        first_team = self.symmetry.first_team
        rows = np.arange(len(self.rows.groups))
        teams = np.diff(first_team)[self.rows.groups]
        self.first_job = offsets(teams)
        self.job_row = rows
        if self.first_job[-1] > len(rows):
            within_limit(int(teams[self.row_of].sum()), "operations on ranks that differ")
            self.job_row = np.repeat(rows, teams)
        team = runs(first_team[self.rows.groups], teams)
        self._seconds = np.zeros(len(team))
        self._speed = np.ones(len(team))
        self._alone = np.zeros(len(team))
        self._plan = np.zeros(len(team), np.int64)
        self._plans: list[list[Phase]] = [[]]
        self._flows: dict[Hashable, tuple[int, Flow]] = {}
        self.kernels: list[tuple[Compute, DeviceType]] = []
        self.is_transfer = np.zeros(len(team), bool)
        self.keeps_time = self._keep_measured_times()  # by row
        self._price_local_work(team)
        self._price_transfers()

        phases = [phase for plan in self._plans for phase in plan]
        route = [self._flows.setdefault(p.flow.key, (len(self._flows), p.flow))[0] for p in phases]
        self.links = merged_links([flow for _, flow in self._flows.values()])
        self.costs = Costs(
            seconds=self._seconds,
            alone=self._alone,
            speed=self._speed,
            is_transfer=self.is_transfer,
            team=team,
            nbytes=self.rows.amount[self.job_row],
            plan=self._plan,
            kind_starts=self.symmetry.kind_starts,
            kinds=self.symmetry.team_kinds,
            phase_starts=offsets([len(plan) for plan in self._plans]),
            phase_route=np.array(route, np.int64),
            phase_size=np.array([phase.size for phase in phases], float),
            one_share=self.links.routes.shares,
        )

    def rows_that(self, kind: type) -> Flags:
        """By row, whether its action is of that kind."""
        return self.program.actions_that(kind)[self.rows.action]

    def placement(self, part: int) -> Placement:
        """All the groups that a part is taken from, since they are priced together."""
        if (origin := self.parts[part].origin) not in self._placements:
            devices = self.hardware.devices[self.program.groups[origin]]
            self._placements[origin] = placement_of(self.topologies[part], devices)
        return self._placements[origin]

    def _marks(self) -> list[Ints | None]:
        """What the hardware adds to tell ranks apart: types of device, and slower links."""
        marks: list[Ints | None] = [None] * len(self.groups)
        for number, (groups, topology) in enumerate(zip(self.groups, self.topologies, strict=True)):
            if groups.shape[1] == 1 and len(network_of(topology).device_types) > 1:
                devices = self.hardware.devices[groups[:, 0]]
                marks[number] = network_of(topology).device_type[devices]
        apart = [isinstance(a, Communicate) and not a.in_step for a in self.program.actions]
        for number in set(self.rows.groups[np.array(apart, bool)[self.rows.action]].tolist()):
            if min(self.groups[number].shape) > 1:
                marks[number] = narrowest_links(self.placement(number))[self.parts[number].which]
        return marks

    def _price_local_work(self, team: Ints) -> None:
        row = self.job_row
        program = self.program
        timed = self.rows_that(Delay)[row]
        self._seconds[timed] = self.rows.amount[row[timed]]
        jobs = np.flatnonzero(self.rows_that(Compute)[row])
        teams, which = numbered(team[jobs])
        chips: dict[tuple[DeviceType, float], int] = {}
        chip_of = np.array([chips.setdefault(self._chip(t), len(chips)) for t in teams], int)[which]
        listed = list(chips)
        actions = self.rows.action[row[jobs]]
        distinct, which = numbered(actions * len(chips) + chip_of)
        each = np.ones(len(distinct))
        for i, (number, chip) in enumerate(divmod(n, len(chips)) for n in distinct.tolist()):
            action = program.actions[number]
            device = listed[chip][0]
            if isinstance(action, Compute) and action.kernels:
                each[i] = compute_seconds(action, device, program.sustained)
                self.kernels.append((action, device))
        self._seconds[jobs] = self.rows.amount[row[jobs]] * each[which]
        self._speed[jobs] = 1 - np.array([lost for _, lost in listed])[chip_of]

    def _chip(self, team: int) -> tuple[DeviceType, float]:
        groups, which = self.symmetry.teams[team]
        topology = self.topologies[groups]
        rank = self.groups[groups][which][0, 0]
        device = topology.device_type(self.hardware.devices[rank])
        return device, interference(topology, device, self.program.interference)

    def _keep_measured_times(self) -> Flags:
        given = [a.seconds if isinstance(a, Communicate) else None for a in self.program.actions]
        seconds = np.array(given, float)[self.rows.action]
        is_given = ~np.isnan(seconds)
        jobs = np.flatnonzero(is_given[self.job_row])
        self._seconds[jobs] = seconds[self.job_row[jobs]]
        self.is_transfer[jobs] = True
        return np.asarray(is_given)

    def _price_transfers(self) -> None:
        rows = np.flatnonzero(self.rows_that(Communicate) & ~self.keeps_time)
        singly = self._are_messages(rows)
        if singly.any():
            self._price_messages(rows[singly])
        rows = rows[~singly]
        origin = np.array([origin for origin, _ in self.parts], int)[self.rows.groups[rows]]
        for same in alike(self.rows.action[rows] * len(self.program.groups) + origin):
            self._price_sizes(rows[same], self._phases)

    def _are_messages(self, rows: Ints) -> Flags:
        """Whether each is one plain send between two devices of the main topology."""
        program = self.program
        hardware = self.hardware
        is_send = [isinstance(action, Communicate) and action.is_send for action in program.actions]
        origins = [part.origin for part in self.parts]
        is_one = [
            len(program.groups[o]) == 1 and hardware.under(o) is hardware.topology for o in origins
        ]
        sends = np.array(is_send, bool)[self.rows.action[rows]]
        return np.asarray(sends & np.array(is_one, bool)[self.rows.groups[rows]])

    def _phases(self, option: Option, cut: int, team: Team) -> list[Phase]:
        which = self.parts[team.groups].which[team.which]
        return phases_of(option, cut, self.placement(team.groups), which)

    def _price_messages(self, rows: Ints) -> None:
        parts, line = numbered(self.rows.groups[rows])
        pairs = self.hardware.devices[np.concatenate([self.groups[part] for part in parts])]
        lines = Lines(self.hardware.topology, pairs)
        line_of = {part: number for number, part in enumerate(parts.tolist())}
        for same in alike(lines.sort[line]):
            self._price_sizes(
                rows[same], lambda option, _, team: lines.phases(option, line_of[team.groups])
            )

    def _price_sizes(self, rows: Ints, phases: Callable[[Option, int, Team], list[Phase]]) -> None:
        """Rows that differ only in their bytes, and in which of the groups they are for."""
        sizes = self.rows.amount[rows]
        parts = self.rows.groups[rows]
        action = self.program.actions[self.rows.action[rows[0]]]
        placement = self.placement(parts[0])
        assert isinstance(action, Communicate)
        offered = alternatives_for(
            action.goal(placement.ranks), placement, _algorithm(action, placement)
        )
        chosen, cuts, times, streaming = cheapest_for_each(offered, sizes)
        teams = np.diff(self.symmetry.first_team)[parts]
        jobs = runs(self.first_job[rows], teams)
        row = np.repeat(np.arange(len(rows)), teams) if len(jobs) > len(rows) else slice(None)
        self._seconds[jobs] = np.maximum(times - streaming, 0.0)[row]
        self._alone[jobs] = times[row]
        self.is_transfer[jobs] = True
        # Jobs that run one schedule on one team have one plan, whatever their bytes.
        most = cuts.max() + 1
        count = len(self.symmetry.teams)
        flows = streaming[row] > 0
        keys = (chosen * most + cuts)[row] * count + runs(self.symmetry.first_team[parts], teams)
        distinct, plan = numbered(keys[flows])
        self._plan[jobs[flows]] = len(self._plans) + plan
        for way, team in (divmod(key, count) for key in distinct.tolist()):
            option, cut = divmod(way, most)
            self._plans.append(phases(offered.options[option], cut, self.symmetry.teams[team]))
