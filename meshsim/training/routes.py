"""The least time of a transfer, for the screen: on the quickest stage, with its links to itself."""

from collections.abc import Hashable
from typing import Any

import numpy as np

from meshsim.cost.estimates import choice_of
from meshsim.cost.placement import placement_of
from meshsim.models.operations import Transfer
from meshsim.models.placement import Leg, Ranks
from meshsim.support.caches import digest, remember
from meshsim.training.job import Job
from meshsim.workloads.links import narrowest_links, phases_of, seconds_alone
from meshsim.workloads.pricing import estimate_of


class _Groups:
    """Those of one kind, of which only the quickest stage's are taken to run."""

    def __init__(self, ranks: Ranks, among: str) -> None:
        groups = ranks.stage_pairs(0, 1) if among == "pp" else ranks.groups(among)
        self._placement = placement_of(ranks.allocation.topology, ranks.devices[groups])
        speeds = remember(self._placement.memo, Route, lambda: narrowest_links(self._placement))
        # Where all groups have links of one speed, the first stage stands for the others.
        stages = range(ranks.plan.pp if np.ptp(speeds) and among != "pp" else 1)
        members = (np.isin(groups[:, 0], ranks.along((), s), kind="table") for s in stages)
        self._stages = list(map(np.flatnonzero, members))

    def time(self, leg: Leg) -> float:
        placement = self._placement
        action, nbytes, _ = leg
        known = remember(placement.memo, (Route, action.across_nodes), dict[Hashable, Any])
        key = action.collective, nbytes
        priced = remember(known, key, lambda: estimate_of(action, nbytes, placement))
        option, cut = choice_of(priced)
        whole = option.price.per_byte[cut]
        for tried in ([each[:1] for each in self._stages], self._stages):
            alone = min(seconds_alone(phases_of(option, cut, placement, each)) for each in tried)
            if (saved := whole - alone) < 1e-9 * whole:  # most groups have their links alone
                break
        return float(priced.time - saved * nbytes)


class Route:
    """The way of the transfers among one kind of group."""

    def __init__(self, ranks: Ranks) -> None:
        self._ranks = ranks
        self._groups: dict[str, _Groups] = {}
        self._times: dict[Transfer, float] = {}

    def time(self, transfer: Transfer) -> float:
        if transfer not in self._times:
            self._times[transfer] = max(map(self._leg, self._ranks.legs(transfer)))
        return self._times[transfer]

    def _leg(self, leg: Leg) -> float:
        if leg.groups not in self._groups:
            self._groups[leg.groups] = _Groups(self._ranks, leg.groups)
        return self._groups[leg.groups].time(leg)


def route_of(job: Job, ranks: Ranks, among: str) -> Route:
    """Many meshes have the same groups and stages, so a search routes each pattern only once."""
    axes = ranks.mesh_axes(among)
    groups = digest(ranks.groups(among)) if axes is None else _pattern(ranks.shape, axes)
    if (key := (among, groups, _pattern(ranks.shape, ("pp",)), ranks.blocks)) not in job.routes:
        job.routes[key] = Route(ranks)
    route: Route = job.routes[key]
    return route


def _pattern(shape: dict[str, int], axes: tuple[str, ...]) -> Hashable:
    """The strides at which the groups along some axes begin and end."""
    strides: set[int] = set()
    stride = 1
    for axis, size in reversed(shape.items()):
        if axis in axes:
            strides ^= {stride, stride * size}  # two axes that adjoin act as one
        stride *= size
    return stride, frozenset(strides)
