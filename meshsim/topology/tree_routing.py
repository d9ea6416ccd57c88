"""A faster way to the same routes, for the switched networks that large clusters have.

Switches with the same neighbours, such as spines, share whatever crosses them, so they can be
merged. What is left of a cluster is one tree, and a star for each NVLink switch. There
a route is a walk up and down, and the load of all pairs comes from counting devices.
"""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from meshsim.topology.network import Flags, Floats, Ints, Network, ShortInts
from meshsim.topology.routing import Bundles, Router, empty_routes, narrow_kinds
from meshsim_kernels.loads import Kinds
from meshsim_kernels.routes import Routes
from meshsim_kernels.trees import Tree, add_fingerprints, find_tree_routes, load_tree_pairs

_MAX_DEPTH = 16
# Unequal links of a bundle may be unable to all fill at once. Up to this many devices times links,
# the search is quick enough to follow each path.
_SEARCHED_IF_UNEVEN = 2**24


class TreeRouter(Router):
    """Each bundle is all the links in one direction between two merged nodes."""

    batch = 2**15  # their links stay in the processor's cache

    def __init__(self, network: Network, bundles: Bundles, tree: Tree) -> None:
        super().__init__(network, bundles)
        self._tree = tree
        self._longest_path = 2 * int(tree.depth.max())

    def routes(self, pairs: Ints) -> Routes:
        routes = empty_routes(len(pairs), len(pairs) * self._longest_path)
        find_tree_routes(self._tree, pairs, routes)
        return routes

    def reached_from(self, switch: int) -> Flags:
        return self._tree.depth >= 0

    def _in_aggregate(self, groups: Ints) -> tuple[Floats, float]:
        tree = self._tree
        load = np.zeros(len(self.bandwidth))
        below = np.zeros(len(tree.parent), np.int64)
        size = groups.shape[1]
        members = np.take_along_axis(groups, np.argsort(tree.star[groups], axis=1), axis=1).ravel()
        load_tree_pairs(tree, members, np.arange(0, groups.size + 1, size), 1.0, below, load)

        # Members that share a star talk through it, so take their pairs back off the tree.
        stars = tree.star[members]
        begins = (np.diff(stars, prepend=-1) != 0) | (stars < 0)
        begins[::size] = True
        starts = np.append(np.flatnonzero(begins), len(members))
        load_tree_pairs(tree, members, starts, -1.0, below, load)
        peers = np.repeat(np.diff(starts) - 1, np.diff(starts))[stars >= 0]
        for direction in (0, 1):
            load[tree.spoke[members[stars >= 0]] + direction] += peers
        return load, self._longest_latency(groups)


class _Edges(NamedTuple):
    """The edges between merged nodes. Bundles 2e and 2e + 1 are the two directions of edge e."""

    low: ShortInts
    high: ShortInts
    kind: Kinds
    of_cable: ShortInts  # by edge of the network, the one that it is merged into
    descends: Flags  # and whether its first link runs from high to low


def _merge_twins(network: Network) -> ShortInts:
    """By node, the first switch with the same neighbours. Devices and reducers stay apart."""
    fingerprint = np.zeros(len(network.names), np.uint64)
    kind = network.kind.astype(np.int32, copy=False)
    latency_bits = network.latency.view(np.int64)
    add_fingerprints(network.tail, network.head, kind, latency_bits, fingerprint)
    merged = np.arange(len(fingerprint), dtype=np.int32)
    switches = merged[network.devices :][~network.reduces[network.devices :]]
    order = np.argsort(fingerprint[switches])
    switches = switches[order]
    begins = _begins(fingerprint[switches])
    first = np.minimum.reduceat(switches, np.flatnonzero(begins))
    merged[switches] = first[np.cumsum(begins) - 1]
    return merged


def _begins(ordered: NDArray[Any]) -> Flags:
    """Where each run of equal values begins."""
    begins = np.ones(len(ordered), bool)
    begins[1:] = ordered[1:] != ordered[:-1]
    return begins


def _merged_edges(network: Network) -> _Edges:
    merged = _merge_twins(network)
    tail, head = merged[network.tail[::2]], merged[network.head[::2]]
    low = np.minimum(tail, head)
    high = np.maximum(tail, head)
    descends = tail > head
    keys = low * np.int64(len(merged))
    keys += high
    order = np.argsort(keys, kind="stable")
    begins = _begins(keys[order])
    of_cable = np.empty_like(low)
    of_cable[order] = np.cumsum(begins, dtype=np.int32) - 1
    first = order[begins]
    kind = narrow_kinds(network)[::2][first]
    return _Edges(low[first], high[first], kind, of_cable, descends)


def tree_router(network: Network) -> TreeRouter | None:
    """The router for this network, or None if it is not a tree with stars."""
    if not (network.duplex and len(network.tail) and network.forwards[network.devices :].all()):
        return None
    edges = _merged_edges(network)
    joins_two_devices = edges.high.min() < network.devices
    merges_unlike_links = (edges.kind[edges.of_cable] != network.kind[::2]).any()
    if joins_two_devices or merges_unlike_links:
        return None
    if (found := _tree_of(network, edges)) is None:
        return None
    tree, flipped = found
    # Turn the bundles that point down the tree around, so that `up + 1` always leads down.
    of_link = np.empty(len(network.tail), np.int32)
    of_link[::2] = 2 * edges.of_cable + (edges.descends != flipped[edges.of_cable])
    of_link[1::2] = of_link[::2] ^ 1
    bandwidth = np.zeros(2 * len(flipped))
    np.add.at(bandwidth, of_link, network.bandwidth)
    np.maximum.at(tree.latency, edges.of_cable, network.latency[::2])
    router = TreeRouter(network, Bundles(of_link, bandwidth, np.repeat(edges.kind, 2)), tree)
    if network.devices * len(of_link) > _SEARCHED_IF_UNEVEN:
        return router
    is_even = (network.bandwidth == network.bandwidth[router.narrowest_link][of_link]).all()
    return router if is_even else None


def _tree_of(network: Network, edges: _Edges) -> tuple[Tree, Flags] | None:
    """The tree, with its latencies at zero; and by edge, whether its high end is the child."""
    nodes = len(network.names)
    devices = network.devices
    low = edges.low
    high = edges.high
    has_switch_neighbour = np.zeros(nodes, bool)
    between_switches = low >= devices
    has_switch_neighbour[low[between_switches]] = True
    has_switch_neighbour[high[between_switches]] = True
    is_spoke = ~has_switch_neighbour[high] & has_switch_neighbour.any()
    is_pcie = edges.kind == network.kind_code("pcie")
    # A slot whose NIC has lost its cable leads nowhere, and its device has no branch.
    spokes = np.flatnonzero(is_spoke & ~is_pcie)
    branches = np.flatnonzero(~is_spoke)
    star, spoke, parent, up = np.full((4, nodes), -1, np.int32)
    served, hub = low[spokes], high[spokes]
    star[served] = star[hub] = hub
    spoke[served] = 2 * spokes
    stray = spoke[low[is_spoke]] < 0
    low, high = low[branches], high[branches]
    branch_count = np.bincount(low[low < devices], minlength=devices)
    if (
        ((branch_count != 1) & ((branch_count > 1) | (spoke[:devices] < 0))).any()
        or np.count_nonzero(spoke >= 0) != len(spokes)
        or network.forwards[served].any()
        # A star must beat the tree even between two devices that hang from one switch.
        or stray.any()
        or not is_pcie[branches][spoke[low] >= 0].all()
        or (depth := _depths(low, high, nodes)) is None
    ):
        return None
    hangs_low = depth[low] > depth[high]
    child = np.where(hangs_low, low, high)
    parent[child] = np.where(hangs_low, high, low)
    up[child] = 2 * branches
    flipped = np.zeros(len(is_spoke), bool)
    flipped[branches[~hangs_low]] = True
    return Tree(parent, depth, up, star, spoke, np.zeros(len(flipped))), flipped


def _depths(low: ShortInts, high: ShortInts, nodes: int) -> ShortInts | None:
    """Each node's distance from a root, if the edges make one shallow tree."""
    depth = np.full(nodes, -1, np.int32)
    reached = np.zeros(nodes, bool)
    edges = len(low)
    frontier = high.max(keepdims=True)
    for level in range(_MAX_DEPTH + 1):
        depth[frontier] = level
        reached[frontier] = True
        if not len(low):
            return depth if np.count_nonzero(reached) == edges + 1 else None
        from_low, from_high = reached[low], reached[high]
        frontier = np.append(high[from_low & ~from_high], low[from_high & ~from_low])
        further = ~(from_low | from_high)
        low, high = low[further], high[further]
    return None
