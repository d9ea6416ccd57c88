"""Routes through any graph: every shortest path at once, or one picked by a hash."""

from typing import NamedTuple

import numpy as np

from meshsim_kernels.jit import Floats, Ints, helper, lean_kernel, subroutine
from meshsim_kernels.search import (
    FRONTIER,
    FRONTIER_LINKS,
    NODES,
    TRAIL,
    Graph,
    Search,
    begin,
    expand,
    pull_back,
    share_of,
)

SPREAD = -1  # in place of a seed


class Routes(NamedTuple):
    """Route i puts shares[j] of its bytes on links[j], for j from starts[i] to starts[i + 1]."""

    starts: Ints
    links: Ints
    shares: Floats
    latency: Floats  # of its slowest path; infinite if it has none


class Torus(NamedTuple):
    """A network that is none has no dimensions."""

    shape: Ints  # by dimension: its extent, and whether it wraps
    coordinates: Ints  # by node and dimension
    links: Ints  # by node, dimension, and up or down; negative unless there is exactly one


@helper
def append(routes: Routes, route: int, link: int, share: float) -> None:
    """Add a link to the last route."""
    routes.links[routes.starts[route + 1]] = link
    routes.shares[routes.starts[route + 1]] = share
    routes.starts[route + 1] += 1


@helper
def _turn_round(routes: Routes, route: int) -> None:
    low = routes.starts[route]
    high = routes.starts[route + 1] - 1
    while low < high:
        routes.links[low], routes.links[high] = routes.links[high], routes.links[low]
        routes.shares[low], routes.shares[high] = routes.shares[high], routes.shares[low]
        low = low + 1
        high = high - 1


@helper
def mix(state: np.uint64, value: int) -> np.uint64:
    """A step of Vigna's SplitMix64."""
    x = state + np.uint64(value) + np.uint64(0x9E3779B97F4A7C15)
    x = (x ^ (x >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    x = (x ^ (x >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return x ^ (x >> np.uint64(31))


@subroutine
def _draw(seed: int, src: int, dst: int, node: int) -> float:
    """A number in [0, 1) that depends on the flow and on the node where it chooses."""
    bits = mix(mix(mix(mix(np.uint64(0), seed), src), dst), node)
    return float(bits >> np.uint64(11)) / 2.0**53


@subroutine
def _walk_torus(graph: Graph, torus: Torus, ends: Ints, seed: int, routes: Routes, i: int) -> bool:
    """Correct one coordinate after another. False if a link on the way is missing."""
    node = ends[0]
    dst = ends[1]
    length = routes.starts[i]
    routes.latency[i] = 0.0
    for dimension in range(len(torus.shape)):
        extent, wraps = torus.shape[dimension, 0], torus.shape[dimension, 1]
        here, there = torus.coordinates[node, dimension], torus.coordinates[dst, dimension]
        ahead = there - here + extent * (there < here)
        if ahead == 0:
            continue
        up = 1.0 if there > here else 0.0  # the share that goes towards higher coordinates
        if wraps:
            up = 1.0 if 2 * ahead < extent else 0.0 if 2 * ahead > extent else 0.5
        if up == 0.5 and seed != SPREAD:
            up = 1.0 if _draw(seed, ends[0], dst, node) < 0.5 else 0.0
        slowest = 0.0
        origin = node
        for way in range(2):
            share = 1.0 - up if way else up
            delay = 0.0
            if share == 0:
                continue
            node = origin
            for _ in range(extent - ahead if way else ahead):
                link = torus.links[node, dimension, way]
                if link < 0:
                    return False
                node = graph.far_end[0, link]
                if not (node == dst or graph.forwards[node]):
                    return False
                routes.links[length] = link
                routes.shares[length] = share
                length = length + 1
                delay = delay + graph.latency[link]
            slowest = max(slowest, delay)
        routes.latency[i] += slowest
    routes.starts[i + 1] = length
    return True


@helper
def _toll_through(graph: Graph, search: Search, ends: Ints, node: int) -> int:
    """The toll of a path that joins the two sides at `node`, or -1 if none can."""
    if min(search.depth[0, node], search.depth[1, node]) < 0:
        return -1
    if not (graph.forwards[node] or node == ends[0] or node == ends[1]):
        return -1
    return int(search.toll[0, node] + search.toll[1, node])


@subroutine
def _meet(graph: Graph, search: Search, ends: Ints, seed: int) -> float:
    """Search from both ends, put a flow of 1 where they meet, and return the latency."""
    for side in range(2):
        begin(graph, search, side, ends[side])
    lowest = -1
    paths = 0.0
    while lowest < 0:
        side = int(search.counts[1, FRONTIER_LINKS] < search.counts[0, FRONTIER_LINKS])
        if not expand(graph, search, side):
            return np.inf
        frontier = search.nodes[side, search.counts[side, FRONTIER] : search.counts[side, NODES]]
        for node in frontier:
            toll = _toll_through(graph, search, ends, node)
            if toll >= 0 and (lowest < 0 or toll < lowest):
                lowest = toll
                paths = 0.0
            if toll >= 0 and toll == lowest:
                paths += search.paths[0, node] * search.paths[1, node]
    latency = 0.0
    draw = _draw(seed, ends[0], ends[1], -1)
    for node in frontier:
        if _toll_through(graph, search, ends, node) == lowest:
            share = search.paths[0, node] * search.paths[1, node] / paths
            draw -= share
            if seed == SPREAD or draw < 1e-12:
                search.flow[0, node] = search.flow[1, node] = share if seed == SPREAD else 1.0
                latency = max(latency, search.delay[0, node] + search.delay[1, node])
                if seed != SPREAD:
                    break
    return latency


@subroutine
def _pick_one_path(
    graph: Graph, search: Search, side: int, ends: Ints, seed: int, routes: Routes, i: int
) -> None:
    """Walk from the meeting point to this side's origin, taking one link at each node."""
    choosing = -1
    draw = 0.0
    for j in range(search.counts[side, TRAIL] - 1, -1, -1):
        link = search.trail[side, j]
        near = graph.far_end[1 - side, link]
        far = graph.far_end[side, link]
        share = share_of(graph, search, side, link) if search.flow[side, far] else 0.0
        if share > 0:
            if far != choosing:
                choosing = far
                draw = _draw(seed, ends[0], ends[1], far)
            draw -= share
            if draw < 1e-12:
                search.flow[side, far] = 0.0
                search.flow[side, near] = 1.0
                append(routes, i, link, 1.0)
                routes.latency[i] += graph.latency[link]


@helper
def _only_link(graph: Graph, side: int, node: int) -> int:
    """The one link out of a node (side 0) or into it (side 1); -1 if it has none or several."""
    first = graph.starts[side, node]
    return int(graph.links[side, first]) if graph.starts[side, node + 1] == first + 1 else -1


@subroutine
def _repeat_last(graph: Graph, pairs: Ints, routes: Routes, i: int) -> bool:
    """Copy the route before, with new end links, if both hang from the same two switches."""
    for side in range(2):
        old = _only_link(graph, side, pairs[i - 1, side])
        new = _only_link(graph, side, pairs[i, side])
        if min(old, new) < 0 or graph.latency[old] != graph.latency[new]:
            return False
        switch = graph.far_end[side, new]
        if switch != graph.far_end[side, old] or switch == pairs[i, 1 - side]:
            return False
    first = routes.starts[i - 1]
    stop = routes.starts[i]
    if stop - first < 2:
        return False
    for j in range(first, stop):
        append(routes, i, routes.links[j], routes.shares[j])
    routes.links[stop] = _only_link(graph, 0, pairs[i, 0])
    routes.links[routes.starts[i + 1] - 1] = _only_link(graph, 1, pairs[i, 1])
    routes.latency[i] = routes.latency[i - 1]
    return True


@lean_kernel
def find_routes(
    graph: Graph, search: Search, torus: Torus, pairs: Ints, seed: int, routes: Routes, first: int
) -> int:
    """Route `pairs` from `first` on until `routes` might overflow, and return where it stopped.

    A spread route lists each link after those that lead to it.
    """
    for i in range(first, len(pairs)):
        if routes.starts[i] + len(graph.toll) > len(routes.links):
            return i
        ends = pairs[i]
        routes.starts[i + 1] = routes.starts[i]
        routes.latency[i] = 0.0
        if ends[0] == ends[1]:
            continue
        if len(torus.shape) and _walk_torus(graph, torus, ends, seed, routes, i):
            continue
        if i and seed == SPREAD and not len(torus.shape) and _repeat_last(graph, pairs, routes, i):
            continue
        latency = _meet(graph, search, ends, seed)
        routes.latency[i] = latency if seed == SPREAD or latency == np.inf else 0.0
        for side in range(2):
            if seed != SPREAD:
                _pick_one_path(graph, search, side, ends, seed, routes, i)
                continue
            for j in range(search.counts[side, TRAIL] - 1, -1, -1):
                share = pull_back(graph, search, side, search.trail[side, j])
                if share > 0:
                    append(routes, i, search.trail[side, j], share)
            if side == 0:
                _turn_round(routes, i)
    return len(pairs)
