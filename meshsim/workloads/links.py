"""Transfers as flows over links.

Each step of a collective is one flow, which loads all its links in proportion. Alone, a collective
then takes the time that `estimate` gives, and beside others it shares as its messages would.
"""

from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import numpy as np

from meshsim.cost.messages import batches_of_step, bytes_by_bundle
from meshsim.cost.options import Option
from meshsim.cost.placement import Placement
from meshsim.cost.step_loads import routed
from meshsim.schedules.patterns import Step
from meshsim.schedules.schedule import priced_steps
from meshsim.support.caches import digest, remember
from meshsim.topology import Topology
from meshsim.topology.network import Floats, Ints
from meshsim.topology.parts import network_of, router_of
from meshsim.topology.routing import pairs_of
from meshsim.workloads.indices import offsets
from meshsim.workloads.symmetry import scrambled
from meshsim_kernels.routes import Routes


class Flow(NamedTuple):
    """For each byte of its largest message, it takes up `seconds[i]` of the bundle `links[i]`."""

    key: Hashable  # equal for equal flows
    topology: Topology
    links: Ints
    seconds: Floats


class Phase(NamedTuple):
    flow: Flow
    size: float  # of the largest message, for each byte of the collective


class Links(NamedTuple):
    """Flow i has route i. A link stands for all the bundles that every flow loads alike."""

    routes: Routes
    examples: list[tuple[Topology, int]]  # by link, one of those bundles
    counts: Ints  # and how many there are


def phases_of(option: Option, cut: int, placement: Placement, which: Ints) -> list[Phase]:
    """What some of a placement's groups put on the links, step after step."""
    known = remember(placement.memo, (Phase, option, cut), dict[Hashable, Any])
    return remember(known, which.tobytes(), lambda: _phases(option, cut, placement, which, known))


def _phases(
    option: Option, cut: int, placement: Placement, which: Ints, known: dict[Hashable, Any]
) -> list[Phase]:
    topology = placement.topology
    price = option.price
    efficiency = _efficiency(topology, option)

    def for_all_groups() -> tuple[tuple[Step, ...], Ints, float]:
        schedule = option.schedule(cut)
        endpoints = placement.endpoints(schedule)
        loads = (routed(step, endpoints, placement) for step in priced_steps(schedule))
        steady = sum(step.repeat * (load.steady / efficiency).max() for step, _, load in loads)
        # The estimate also counts the time in which a pipeline fills and drains.
        return priced_steps(schedule), endpoints, float(price.per_byte[cut] / steady)

    steps, endpoints, chunk = remember(known, None, for_all_groups)
    phases: list[Phase] = []
    for step in filter(len, steps):
        largest = step.repeat * max(int(np.max(send.count)) for send in step.sends)
        loads = bytes_by_bundle(topology, batches_of_step(step, endpoints[which], 1.0))
        if len(links := np.flatnonzero(loads > 0)):
            flow = _flow(topology, option, links, loads[links] / largest)
            before = phases.pop().size if phases and phases[-1].flow.key == flow.key else 0.0
            phases.append(Phase(flow, before + chunk * largest))
    return phases


class Lines:
    """The routes of single messages. They are many, but few differ in anything that has a price."""

    def __init__(self, topology: Topology, pairs: Ints) -> None:
        placement = Placement(topology, pairs)
        router = router_of(topology)
        self._topology = topology
        self._routes = placement.routes(pairs)
        starts, links, shares, latency = self._routes
        links = links[: starts[-1]]
        route = np.repeat(np.arange(len(pairs)), np.diff(starts))
        busiest = np.zeros((router.kind.max() + 1, len(pairs)))
        np.maximum.at(
            busiest, (router.kind[links], route), shares[: len(links)] / router.bandwidth[links]
        )
        traits = np.array([latency, placement.leaves_host(pairs), *busiest])
        self.sort: Ints = np.unique(traits, axis=1, return_inverse=True)[1].ravel()

    def phases(self, option: Option, line: int) -> list[Phase]:
        own = slice(*self._routes.starts[line : line + 2])
        flow = _flow(self._topology, option, self._routes.links[own], self._routes.shares[own])
        return [Phase(flow, 1.0)]


def _efficiency(topology: Topology, option: Option) -> Floats:
    """By kind of link."""
    overheads = option.price.overheads
    return overheads.efficiency if overheads else np.ones(len(network_of(topology).kind_names))


def _flow(topology: Topology, option: Option, links: Ints, loads: Floats) -> Flow:
    router = router_of(topology)
    seconds = loads / router.bandwidth[links] / _efficiency(topology, option)[router.kind[links]]
    return Flow((id(topology), digest(links), digest(seconds)), topology, links, seconds)


def seconds_alone(phases: Sequence[Phase]) -> float:
    """For each byte, with the links to themselves."""
    return sum(size * float(flow.seconds.max()) for flow, size in phases)


def narrowest_links(placement: Placement) -> Ints:
    """By group, a number that stands for the least bandwidth on a way round its members."""
    groups = placement.groups
    router = router_of(placement.topology)
    routes = placement.routes(pairs_of(groups, np.roll(groups, -1, axis=1)))
    used = slice(routes.starts[-1])
    bandwidth = router.bandwidth[routes.links[used]] / routes.shares[used]
    return _rounded(np.minimum.reduceat(bandwidth, routes.starts[: -1 : placement.ranks]))


def _rounded(values: Floats) -> Ints:
    """The bits of each, less those that rounding may have touched."""
    return values.view(np.int64) >> 12


def merged_links(flows: Sequence[Flow]) -> Links:
    """A regular cluster has thousands of links, but its flows tell only a few kinds apart."""
    topologies = list({id(flow.topology): flow.topology for flow in flows}.values())
    firsts = offsets([len(router_of(each).bandwidth) for each in topologies])
    first_of = dict(zip(map(id, topologies), firsts.tolist(), strict=False))
    route = np.repeat(np.arange(len(flows)), [len(flow.links) for flow in flows])
    links = np.concatenate([route[:0], *(f.links + first_of[id(f.topology)] for f in flows)])
    seconds = np.concatenate([[], *(flow.seconds for flow in flows)])

    kinds = np.concatenate([route[:0], *(router_of(each).kind for each in topologies)])
    colour = scrambled(kinds)
    np.add.at(colour, links, scrambled(scrambled(route) + _rounded(seconds).view(np.uint64)))
    used = np.flatnonzero(np.bincount(links))
    _, first, counts = np.unique(colour[used], return_index=True, return_counts=True)
    number = np.full(len(kinds), -1)
    examples = used[first]
    number[examples] = np.arange(len(first))
    kept = number[links] >= 0
    starts = offsets(np.bincount(route[kept], minlength=len(flows)))
    routes = Routes(starts, number[links[kept]], seconds[kept], np.zeros(len(flows)))
    owners = np.searchsorted(firsts, examples, "right") - 1
    bundles = (examples - firsts[owners]).tolist()
    return Links(routes, [(topologies[t], b) for t, b in zip(owners, bundles, strict=True)], counts)


def without_slack(routes: Routes, bandwidth: Floats) -> Routes:
    """The same routes, less the links that can never fill, such as those of an ample spine.

    Each flow has a tightest link. The flows of one tightest link together can put no more on
    another link than the worst of them would alone.
    """
    flows = len(routes.latency)
    links = len(bandwidth)
    route = np.repeat(np.arange(flows), np.diff(routes.starts))
    load = routes.shares / bandwidth[routes.links]
    popularity = np.bincount(routes.links, minlength=links)[routes.links]
    tightest = np.lexsort([popularity, _rounded(load), route])[routes.starts[1:] - 1]
    pairs, which = np.unique(
        routes.links * links + routes.links[tightest][route], return_inverse=True
    )
    worst = np.zeros(len(pairs))
    np.maximum.at(worst, which, load / load[tightest][route])
    can_fill = np.bincount(pairs // links, worst, links) > 1 + 1e-12
    can_fill[routes.links[tightest]] = True
    kept = can_fill[routes.links]
    starts = offsets(np.bincount(route[kept], minlength=flows))
    return Routes(starts, routes.links[kept], routes.shares[kept], routes.latency)
