"""Breadth-first search that counts shortest paths: the ground that routing stands on.

A path is shorter if it has fewer links or, with as many, a lower toll. A search has two sides:
side 0 follows links forward from a source, and side 1 follows them backward from a destination.
"""

from typing import NamedTuple

import numpy as np

from meshsim_kernels.jit import Flags, Floats, Ints, helper, lean_kernel, subroutine


class Graph(NamedTuple):
    """Directed links. The first index of the first three arrays is the side."""

    starts: Ints  # the links of node v are links[side, starts[side, v] : starts[side, v + 1]]
    links: Ints
    far_end: Ints  # by link: its head for side 0, its tail for side 1
    toll: Ints
    latency: Floats
    forwards: Flags
    weight: Floats  # a path counts as the product of its links' weights


class Search(NamedTuple):
    """What a search knows, by side."""

    depth: Ints  # by node; -1 until it is reached
    toll: Ints
    paths: Floats  # how many shortest paths reach it
    delay: Floats  # the latency of the slowest of them
    flow: Floats
    nodes: Ints  # in the order reached
    trail: Ints  # the links that reached them, in the same order
    counts: Ints  # see below


FRONTIER, NODES, TRAIL, FRONTIER_LINKS = range(4)


def new_search(graph: Graph) -> Search:
    nodes, links = (2, len(graph.forwards)), (2, len(graph.toll))
    return Search(
        depth=np.full(nodes, -1),
        toll=np.empty(nodes, np.int64),
        paths=np.empty(nodes),
        delay=np.empty(nodes),
        flow=np.zeros(nodes),
        nodes=np.empty(nodes, np.int64),
        trail=np.empty(links, np.int64),
        counts=np.zeros((2, 4), np.int64),
    )


@helper
def _reach(graph: Graph, search: Search, side: int, node: int, depth: int, toll: int) -> None:
    search.depth[side, node] = depth
    search.toll[side, node] = toll
    search.paths[side, node] = search.delay[side, node] = search.flow[side, node] = 0.0
    search.nodes[side, search.counts[side, NODES]] = node
    search.counts[side, NODES] += 1
    search.counts[side, FRONTIER_LINKS] += graph.starts[side, node + 1] - graph.starts[side, node]


@subroutine
def begin(graph: Graph, search: Search, side: int, origin: int) -> None:
    """Forget this side's last search, and start one from `origin`."""
    for i in range(search.counts[side, NODES]):
        search.depth[side, search.nodes[side, i]] = -1
    for i in range(4):
        search.counts[side, i] = 0
    _reach(graph, search, side, origin, 0, 0)
    search.paths[side, origin] = 1.0


@subroutine
def expand(graph: Graph, search: Search, side: int) -> bool:
    """Go one link further, and say whether that reached anything."""
    first, last = search.counts[side, FRONTIER], search.counts[side, NODES]
    search.counts[side, FRONTIER] = last
    search.counts[side, FRONTIER_LINKS] = 0
    for i in range(first, last):
        node = search.nodes[side, i]
        if i > 0 and not graph.forwards[node]:
            continue
        depth = search.depth[side, node] + 1
        for j in range(graph.starts[side, node], graph.starts[side, node + 1]):
            link = graph.links[side, j]
            far = graph.far_end[side, link]
            toll = search.toll[side, node] + graph.toll[link]
            if search.depth[side, far] < 0:
                _reach(graph, search, side, far, depth, toll)
            elif search.depth[side, far] < depth or search.toll[side, far] < toll:
                continue
            elif toll < search.toll[side, far]:
                search.toll[side, far] = toll
                search.paths[side, far] = search.delay[side, far] = 0.0
            search.paths[side, far] += search.paths[side, node] * graph.weight[link]
            delay = search.delay[side, node] + graph.latency[link]
            search.delay[side, far] = max(search.delay[side, far], delay)
            search.trail[side, search.counts[side, TRAIL]] = link
            search.counts[side, TRAIL] += 1
    return bool(search.counts[side, NODES] > last)


@helper
def share_of(graph: Graph, search: Search, side: int, link: int) -> float:
    """The part of the shortest paths to the far end of a trail link that come through it."""
    near = graph.far_end[1 - side, link]
    far = graph.far_end[side, link]
    if search.toll[side, near] + graph.toll[link] != search.toll[side, far]:
        return 0.0
    return float(search.paths[side, near] * graph.weight[link] / search.paths[side, far])


@helper
def pull_back(graph: Graph, search: Search, side: int, link: int) -> float:
    """Draw a trail link's share of the flow at its far end towards the origin, and return it."""
    flow = search.flow[side, graph.far_end[side, link]]
    if flow > 0:
        flow *= share_of(graph, search, side, link)
        search.flow[side, graph.far_end[1 - side, link]] += flow
    return float(flow)


@lean_kernel
def explore(graph: Graph, search: Search, side: int, origin: int) -> None:
    """Search to the end."""
    begin(graph, search, side, origin)
    while expand(graph, search, side):
        pass


@lean_kernel
def load_all_pairs(
    graph: Graph, search: Search, group: Ints, amounts: Ints, wanted: Flags, load: Floats
) -> float:
    """Add the load of each member sending its amount to each other, and return the longest latency.

    One search serves all the destinations of a source, as in Brandes' betweenness algorithm.
    `wanted` is all False, before and after.
    """
    latency = 0.0
    for member in group:
        wanted[member] = True
    for place, source in enumerate(group):
        if amounts[place] == 0:
            continue
        begin(graph, search, 0, source)
        missing = len(group) - 1
        while missing and expand(graph, search, 0):
            for i in range(search.counts[0, FRONTIER], search.counts[0, NODES]):
                node = search.nodes[0, i]
                if wanted[node]:
                    missing -= 1
                    search.flow[0, node] = amounts[place]
                    latency = max(latency, search.delay[0, node])
        for i in range(search.counts[0, TRAIL] - 1, -1, -1):
            load[search.trail[0, i]] += pull_back(graph, search, 0, search.trail[0, i])
    for member in group:
        wanted[member] = False
    return latency
