"""Where the ranks of a schedule are: one group of devices, or several that run at once."""

from collections.abc import Hashable
from functools import cached_property
from typing import Any

import numpy as np

from meshsim.errors import ScheduleError, ShardingError
from meshsim.schedules import Schedule
from meshsim.schedules.goal import Goal
from meshsim.schedules.patterns import Pairs
from meshsim.schedules.registry import find_algorithm, require_goal
from meshsim.schedules.request import ScheduleRequest
from meshsim.schedules.schedule import priced_steps, require_proof
from meshsim.schedules.switches import nearest_reducer
from meshsim.sharding.mesh import Axis, Mesh, axis_names_in, mesh_key
from meshsim.support.caches import digest, remember
from meshsim.topology import Topology
from meshsim.topology.network import Flags, Ints, Network, ShortInts
from meshsim.topology.parts import hashes_routes, memo_of, network_of, router_of
from meshsim.topology.routing import Router
from meshsim_kernels.routes import Routes


class Placement:
    """`groups[g, r]` is the device that plays rank r in group g."""

    def __init__(self, topology: Topology, groups: Ints) -> None:
        self.topology = topology
        self.groups = groups
        self.ranks = groups.shape[1]
        self.memo: dict[Hashable, Any] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return Placement, (self.topology, self.groups)

    @cached_property
    def members(self) -> Ints:
        """The devices of all groups."""
        return self.groups.ravel()

    @cached_property
    def domains(self) -> int:
        """How many NVLink domains the first group spans, or 0 if devices have no host."""
        domain = network_of(self.topology).domain[self.groups[0]]
        return len(np.unique(domain)) if domain.min() >= 0 else 0

    @cached_property
    def nodes(self) -> int:
        """How many hosts the first group spans."""
        return len(np.unique(network_of(self.topology).host[self.groups[0]]))

    def request(self, goal: Goal) -> ScheduleRequest:
        """All groups run one schedule, which is written for the first."""
        return ScheduleRequest(goal, self.topology, self.groups[0])

    def schedule(self, goal: Goal, algorithm: str | Schedule) -> Schedule:
        """A schedule that is known to reach the goal."""
        if isinstance(algorithm, str):
            named = find_algorithm(algorithm, goal.collective)
            key = (Schedule, goal, named)
            return remember(self.memo, key, lambda: named.build(self.request(goal)))
        require_goal(algorithm, goal)
        require_proof(algorithm)
        return algorithm

    def endpoints(self, schedule: Schedule) -> Ints:
        """`groups`, with a further column for the real switch behind each of the schedule's."""
        if not schedule.switches:
            return self.groups
        n = self.ranks
        patterns = [send.pattern for step in priced_steps(schedule) for send in step.sends]
        ends = [np.empty((2, 0), np.int64)]
        ends += [np.array([each.src, each.dst]) for each in patterns if isinstance(each, Pairs)]
        rank, switch = np.sort(np.concatenate(ends, axis=1), axis=0)
        switch, rank = np.divmod(np.unique((switch * n + rank)[(rank < n) & (switch >= n)]), n)
        counts = np.bincount(switch - n, minlength=schedule.switches)
        # A switch that talks only to other switches serves everyone.
        users = np.tile(np.arange(n if counts.min() == 0 else counts.max()), (len(counts), 1))
        used = counts > 0
        users[used] = rank[
            (np.cumsum(counts) - counts)[used, None] + users[used] % counts[used, None]
        ]
        devices = self.groups[:, users].reshape(-1, users.shape[1])
        switches = nearest_reducer(self.topology, devices).reshape(len(self.groups), -1)
        return np.hstack([self.groups, switches])

    @property
    def router(self) -> Router:
        return router_of(self.topology)

    def routes(self, pairs: Ints) -> Routes:
        routes = self.router.routes(pairs)
        if routes.latency.max(initial=0) == np.inf:
            src, dst = (
                network_of(self.topology).names[node] for node in pairs[routes.latency.argmax()]
            )
            raise ScheduleError(f"there is no route from {src!r} to {dst!r}.")
        return routes

    @cached_property
    def sides(self) -> ShortInts:
        """By node: a device's NVLink domain; -1 for a switch in one, -2 for one on the network."""
        return remember(memo_of(self.topology), _sides, lambda: _sides(network_of(self.topology)))

    def leaves_host(self, pairs: Ints) -> Flags:
        """Which rows of (node, node) talk over the network between hosts."""
        return are_remote(self.sides[pairs[:, 0]], self.sides[pairs[:, 1]])

    @cached_property
    def unlike_groups(self) -> Ints:
        """Which groups must be routed to find the busiest link and the slowest route.

        Where the groups of a regular cluster repeat pod after pod, the first pod stands for all.
        The last is kept too, so that a tie between links falls as it would among all of them.
        """
        groups = self.groups
        network = network_of(self.topology)
        every = np.arange(len(self.groups))
        size = network.pod_size
        each = int(np.count_nonzero(groups[:, 0] < size))
        if not each or groups[:each].max() >= size or hashes_routes(self.topology):
            return every
        pods = min(len(groups) // each, network.devices // size)
        repeated, rest = groups[: pods * each], groups[pods * each :]
        if pods < 3 or (rest < pods * size).any():
            return every
        moved = repeated.reshape(pods, -1) - size * np.arange(pods)[:, None]
        between = slice(each, (pods - 1) * each)
        return np.delete(every, between) if (moved == moved[0]).all() else every


def _sides(network: Network) -> ShortInts:
    side = np.full(len(network.names), -1, np.int32)
    side[network.tail[network.is_kind("network")]] = -2
    side[: network.devices] = np.maximum(network.domain, 0)
    return side


def are_remote(src: ShortInts, dst: ShortInts) -> Flags:
    """Whether nodes on these `sides` talk over the network between hosts."""
    lower = np.minimum(src, dst)
    return np.asarray((lower == -2) | ((lower >= 0) & (src != dst)))


def placement_of(topology: Topology, groups: Ints) -> Placement:
    """The same groups get the same placement, and so are routed and priced once."""
    known = remember(memo_of(topology), Placement, dict[Hashable, Any])
    return remember(known, digest(groups), lambda: Placement(topology, groups))


def place(on: Topology | Mesh, axis: Axis | None) -> Placement:
    """All the groups along an axis of a mesh; or a whole mesh or topology as one group."""
    if isinstance(on, Mesh):
        axes = on.axis_names if axis is None else axis_names_in(axis, on.axis_names)
        topology = on.topology
        return remember(
            memo_of(topology), (mesh_key(on), axes), lambda: placement_of(topology, on.groups(axes))
        )
    if not isinstance(on, Topology):
        raise ShardingError(
            f"`on` must be a Topology or a Mesh, such as topology.switch(8), not {on!r}."
        )
    if axis is not None:
        raise ShardingError(f"a topology has no axis {axis!r}. Put a Mesh on it, and pass that.")
    return remember(memo_of(on), None, lambda: placement_of(on, np.arange(on.size)[None]))
