"""Routing on any network, by search.

A route takes the fewest links, and among those the fewest PCIe links. On a torus it corrects one
coordinate after another. Where paths tie, each takes bytes in proportion to its narrowest link, or
a hash of the seed and the two ends picks one.
"""

import itertools
from collections.abc import Iterator
from functools import cached_property
from typing import NamedTuple

import numpy as np

from meshsim.errors import TopologyError
from meshsim.topology.network import Flags, Floats, Ints, Network, ShortInts
from meshsim.topology.symmetry import orbits
from meshsim_kernels.capacity import weigh_paths
from meshsim_kernels.loads import Kinds, add_loads
from meshsim_kernels.routes import SPREAD, Routes, Torus, find_routes
from meshsim_kernels.search import Graph, explore, load_all_pairs, new_search

MAX_ROUTE_LINKS = 2**26  # links crossed by all the routes of one step
MAX_LISTED_PAIRS = 2**25  # of an all-pairs exchange that is routed pair by pair
MAX_SEARCHED_LINKS = 2**32  # sources times links, for one that is routed source by source
FEW_PAIRS = 2**12  # up to here, an all-pairs exchange is always routed pair by pair
_BATCH = 2**18
_FEW_SOURCES = 2**9  # searching from this many is as quick as finding which are alike


class RoutingLimitError(TopologyError):
    """Routing this much traffic would take too long."""


def graph_of(tail: Ints, head: Ints, toll: Ints, latency: Floats, forwards: np.ndarray) -> Graph:
    """Index links by both of their ends, for the search kernels."""
    counts = [np.bincount(ends + 1, minlength=len(forwards) + 1) for ends in (tail, head)]
    links = np.argsort([tail, head], axis=1, kind="stable")
    starts = np.cumsum(counts, axis=1)
    far_end = np.array([head, tail])
    return Graph(starts, links, far_end, toll, latency, forwards, np.ones(len(tail)))


def empty_routes(routes: int, links: int) -> Routes:
    starts = np.zeros(routes + 1, np.int64)
    return Routes(starts, np.empty(links, np.int64), np.empty(links), np.empty(routes))


def pairs_of(src: np.typing.ArrayLike, dst: np.typing.ArrayLike) -> Ints:
    """Rows of (source, destination), for all that the two arrays broadcast to."""
    return np.stack(np.broadcast_arrays(src, dst), axis=-1).reshape(-1, 2)


class Bundles(NamedTuple):
    """Sets of links that act as one, with all their bandwidth."""

    of_link: ShortInts
    bandwidth: Floats
    kind: Kinds


def narrow_kinds(network: Network) -> Kinds:
    """By link, its kind in as few bytes as will do."""
    return network.kind.astype(np.min_scalar_type(len(network.kind_names)))


class Router:
    """Finds routes over bundles."""

    batch: int | None = None  # how many routes it is best asked for at once, if not for all

    def __init__(self, network: Network, bundles: Bundles) -> None:
        self.network = network
        self.bundles = bundles
        self.bundle_of_link, self.bandwidth, self.kind = bundles
        self.stranded: Flags = np.zeros(len(network.names), bool)  # by node: it must be relayed

    @cached_property
    def widths(self) -> Ints:
        """By bundle, how many links it has."""
        return np.bincount(self.bundle_of_link)

    @cached_property
    def narrowest_link(self) -> Ints:
        """By bundle, the first of its narrowest links."""
        bundle = self.bundle_of_link
        bandwidth = self.network.bandwidth
        least = np.full(len(self.kind), np.inf)
        first = np.full(len(self.kind), len(bundle))
        np.minimum.at(least, bundle, bandwidth)
        links = np.flatnonzero(bandwidth == least[bundle])
        np.minimum.at(first, bundle[links], links)
        return first

    def routes(self, pairs: Ints) -> Routes:
        """The route of each row of (source node, destination node)."""
        raise NotImplementedError

    def stops(self, pairs: Ints) -> Ints:
        """For each pair, a row of the devices that handle a message, from first to last."""
        return pairs

    def reached_from(self, switch: int) -> Flags:
        """By node, whether it has a route to and from a switch of the network."""
        raise NotImplementedError

    def all_pairs(self, groups: Ints) -> tuple[Floats, float]:
        """The load by bundle of one byte between each two of a row, and the longest latency."""
        count = groups.size * (groups.shape[1] - 1)
        if count > FEW_PAIRS and (found := self._in_aggregate(groups)):
            return found
        if count > MAX_LISTED_PAIRS:
            raise RoutingLimitError(
                f"hashed routing and damaged tori route each of the {count:,} pairs by itself, "
                f"and the limit is {MAX_LISTED_PAIRS:,}."
            )
        load = np.zeros(len(self.bandwidth))
        latency = 0.0
        shifts = np.arange(1, groups.shape[1])
        for batch in np.array_split(shifts, max(1, min(len(shifts), count // _BATCH))):
            peers = (np.arange(groups.shape[1])[:, None] + batch) % groups.shape[1]
            routes = self.routes(pairs_of(groups[:, :, None], groups[:, peers]))
            add_loads(routes, np.ones(len(routes.latency)), load)
            latency = float(routes.latency.max(initial=latency))
        return load, latency

    def _in_aggregate(self, groups: Ints) -> tuple[Floats, float] | None:
        """As `all_pairs`, without listing the pairs; or None if they must be listed."""
        raise NotImplementedError

    def by_link(self, load: Floats) -> Floats:
        """Each bundle's load, shared among its links."""
        bundle = self.bundle_of_link
        return np.asarray(load[bundle] * (self.network.bandwidth / self.bandwidth[bundle]))

    def loads(self, routes: Routes, amounts: Floats) -> Floats:
        """The load by bundle when each route carries its amount."""
        load = np.zeros(len(self.bandwidth))
        add_loads(routes, amounts, load)
        return load

    def _longest_latency(self, groups: Ints) -> float:
        """Go to the farthest member, then to the farthest from that: exact on trees and grids."""
        origins = groups[:, :1]
        for _ in range(2):
            latency = self.routes(pairs_of(origins, groups)).latency.reshape(groups.shape)
            origins = np.take_along_axis(groups, latency.argmax(axis=1, keepdims=True), axis=1)
        return float(latency.max())


def _torus_of(network: Network) -> Torus:
    """For the kernels: each device's coordinates, and its link each way along each axis, or -1."""
    shape = np.array(network.torus, np.int64).reshape(-1, 2)
    if not len(shape):
        return Torus(shape, np.empty((0, 0), np.int64), np.empty((0, 0, 2), np.int64))
    nodes = len(network.names)
    grid = np.arange(network.devices).reshape(shape[:, 0])
    neighbours = [[np.roll(grid, -step, d).ravel() for step in (1, -1)] for d in range(len(shape))]
    wanted = grid.reshape(-1, 1, 1) * nodes + np.transpose(neighbours, (2, 0, 1))
    ends = np.append(network.tail * nodes + network.head, nodes**2)  # the last matches none
    known, link, copies = np.unique(ends, return_index=True, return_counts=True)
    place = np.searchsorted(known, wanted)
    links = np.where((known[place] == wanted) & (copies[place] == 1), link[place], -1)
    coordinates = np.indices(grid.shape).reshape(len(shape), -1).T
    return Torus(shape, np.ascontiguousarray(coordinates), np.ascontiguousarray(links))


class SearchRouter(Router):
    """Works on every network. Each link is a bundle of its own."""

    def __init__(self, network: Network, seed: int | None) -> None:
        links = np.arange(len(network.tail), dtype=np.int32)
        kind = narrow_kinds(network)
        super().__init__(network, Bundles(links, network.bandwidth.astype(float), kind))
        toll = network.is_kind("pcie").astype(np.int64)
        self._graph = graph_of(network.tail, network.head, toll, network.latency, network.forwards)
        self._seed = SPREAD if seed is None else seed
        self._torus = _torus_of(network)
        self._links_differ = bool(len(self.bandwidth) and np.ptp(self.bandwidth))

    def routes(self, pairs: Ints) -> Routes:
        search = new_search(self._graph)
        routes = empty_routes(len(pairs), 8 * len(pairs) + len(self.bandwidth))
        done = 0
        while True:
            done = find_routes(self._graph, search, self._torus, pairs, self._seed, routes, done)
            if done == len(pairs):
                break
            room = int(1.25 * routes.starts[done] * len(pairs) / done)
            if room > MAX_ROUTE_LINKS:
                raise RoutingLimitError(
                    f"the routes of {len(pairs):,} transfers would cross about {room:,} links, "
                    f"and the limit is {MAX_ROUTE_LINKS:,}."
                )
            room += len(self.bandwidth)
            larger = empty_routes(0, room)
            used = routes.starts[done]
            larger.links[:used] = routes.links[:used]
            larger.shares[:used] = routes.shares[:used]
            routes = routes._replace(links=larger.links, shares=larger.shares)
        if self._seed == SPREAD and self._links_differ:
            weigh_paths(self._graph, self.bandwidth, self.network.nominal, pairs, routes)
        return routes

    def reached_from(self, switch: int) -> Flags:
        return np.minimum(self.hops_from(switch), self.hops_from(switch, backward=True)) >= 0

    def _in_aggregate(self, groups: Ints) -> tuple[Floats, float] | None:
        if self._seed != SPREAD or groups.shape[1] <= 16:
            return None
        if len(self.network.torus) < 2:  # along one dimension, dimension order changes nothing
            return self._all_pairs_by_source(groups)
        if not self._is_whole_torus():
            return None
        legs = self._legs_by_dimension(groups)
        load = np.sum([self.loads(self.routes(pairs), amounts) for pairs, amounts in legs], axis=0)
        return load, self._longest_latency(groups)

    def _all_pairs_by_source(self, groups: Ints) -> tuple[Floats, float]:
        """Search from one of each set of like sources, and even the load out among like links."""
        orbit = np.arange(len(self.bandwidth))
        stands_for = np.ones(groups.shape, np.int64)
        if groups.size > _FEW_SOURCES:
            orbit, stands_for = orbits(self.network, groups)
        sources = np.count_nonzero(stands_for)
        if sources * len(orbit) > MAX_SEARCHED_LINKS:
            raise RoutingLimitError(
                f"this network is no tree of switches, so each of {sources:,} devices would "
                f"search {len(orbit):,} links. The limit is {MAX_SEARCHED_LINKS:,} in all."
            )

        def weighted_by(bandwidth: Floats) -> tuple[Floats, float]:
            load, latency = self._search_from(groups, stands_for, bandwidth)
            return np.bincount(orbit, load)[orbit] / np.bincount(orbit)[orbit], latency

        load, latency = weighted_by(self.bandwidth)
        if (nominal := self.network.slowed_from) is not None:
            # As in `weigh_paths`, a degraded link brings no relief to the others.
            load = np.maximum(load, weighted_by(nominal)[0] * self.bandwidth / nominal)
        return load, latency

    def _search_from(self, groups: Ints, amounts: Ints, bandwidth: Floats) -> tuple[Floats, float]:
        """A search can multiply bandwidths along a path, but cannot take their minimum.

        That comes to the same where tied paths differ in the width of one link.
        """
        graph = self._graph._replace(weight=bandwidth / np.exp(np.log(bandwidth).mean()))
        load = np.zeros(len(bandwidth))
        search = new_search(graph)
        wanted = np.zeros(len(self.network.names), bool)
        rows = zip(np.array(groups, order="C"), amounts, strict=True)
        return load, max(load_all_pairs(graph, search, *row, wanted, load) for row in rows)

    def _is_whole_torus(self) -> bool:
        network = self.network
        edges = sum(network.devices // n * (n - 1 + wraps) for n, wraps in network.torus)
        return len(network.tail) == 2 * edges and bool(network.forwards.all())

    def _legs_by_dimension(self, groups: Ints) -> Iterator[tuple[Ints, Floats]]:
        """Merge the flows that travel along one line of the torus between the same two points.

        On the way, a flow has its destination's earlier coordinates and its source's later ones.
        """
        from scipy import sparse

        def counts(places: Ints) -> "sparse.csr_array":
            """By group and place, how many members are there."""
            group = np.repeat(np.arange(len(groups)), groups.shape[1])
            return sparse.csr_array((np.ones(groups.size), (group, places.ravel())))

        span = self.network.devices
        for extent, _ in self.network.torus:
            stride = span // extent
            flows = (counts(groups // stride).T @ counts(groups % span)).tocoo()
            dst = flows.row.astype(np.int64) * stride
            src = flows.col
            yield pairs_of(dst // span * span + src, dst + src % stride), flows.data
            span = stride

    def path(self, src: int, dst: int) -> list[int]:
        """The nodes along one of the route's paths."""
        routes = self.routes(pairs_of(src, dst))
        links = np.sort(routes.links[: routes.starts[1]])[::-1]
        onward = dict(zip(self.network.tail[links], self.network.head[links], strict=True))
        path = [src]
        while path[-1] != dst:
            path.append(int(onward[path[-1]]))
        return path

    def hops_from(self, node: int, backward: bool = False) -> Ints:
        """By node, the number of links from `node` (or to it), and -1 where there is no way."""
        search = new_search(self._graph)
        explore(self._graph, search, int(backward), node)
        return np.asarray(search.depth[int(backward)])

    def unconnected_pair(self, among: Ints) -> tuple[int, int] | None:
        """Two of these devices with no route from the first to the second, if there are any."""
        forwards = self.network.forwards
        # One node that forwards, and that has a way to and from every device, settles it.
        degree = np.diff(self._graph.starts[0]) * forwards
        hubs = {int(degree.argmax()), len(degree) - 1}
        for hub in itertools.compress(hubs, forwards[list(hubs)]):
            if self.reached_from(hub)[among].all():
                return None
        for src in among.tolist():
            hops = self.hops_from(src)[among]
            if hops.min() < 0:
                return src, int(among[hops.argmin()])
        return None
