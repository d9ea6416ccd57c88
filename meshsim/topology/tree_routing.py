"""A faster way to the same routes, for the switched networks that large clusters have.

Switches with the same neighbours, such as spines, share whatever crosses them, so they can be
merged. What is left of a cluster is one tree, and a star for each NVLink switch. There
a route is a walk up and down, and the load of all pairs comes from counting devices.
"""

import numpy as np

from meshsim.topology.network import Flags, Floats, Ints, Network
from meshsim.topology.routing import Router, empty_routes, graph_of
from meshsim_kernels.routes import Routes
from meshsim_kernels.search import explore, new_search
from meshsim_kernels.trees import Tree, find_tree_routes, load_tree_pairs

_MAX_DEPTH = 16
# Unequal links of a bundle may be unable to all fill at once. Up to this many devices times links,
# the search is quick enough to follow each path.
_SEARCHED_IF_UNEVEN = 2**24


class TreeRouter(Router):
    """Each bundle is all the links in one direction between two merged nodes."""

    def __init__(self, network: Network, bundle_of_link: Ints, tree: Tree) -> None:
        super().__init__(network, bundle_of_link)
        self._tree = tree
        self._longest_path = 2 * int(tree.depth.max())

    def routes(self, pairs: Ints) -> Routes:
        routes = empty_routes(len(pairs), len(pairs) * self._longest_path)
        find_tree_routes(self._tree, pairs, routes)
        return routes

    def reached_from(self, switch: int) -> Flags:
        return self._tree.depth >= 0

    def _in_aggregate(self, groups: Ints) -> tuple[Floats, float]:
        tree, load = self._tree, np.zeros(len(self.bandwidth))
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


def _merge_twins(network: Network) -> Ints:
    """By node, the first switch with the same neighbours. Devices and reducers stay apart."""
    nodes = len(network.names)
    keys = np.random.default_rng(0).integers(1, 2**64, (2, nodes), np.uint64)
    flavour = network.latency.view(np.uint64) * np.uint64(1021) + network.kind.astype(np.uint64)
    fingerprint = np.zeros(nodes, np.uint64)
    scrambled = (flavour ^ (flavour >> np.uint64(29))) * keys[1, network.head]
    np.add.at(fingerprint, network.tail, keys[0, network.head] + scrambled)
    merged = np.arange(nodes)
    switches = merged[network.devices :][~network.reduces[network.devices :]]
    _, first, twin = np.unique(fingerprint[switches], return_index=True, return_inverse=True)
    merged[switches] = switches[first][twin]
    return merged


def tree_router(network: Network) -> TreeRouter | None:
    """The router for this network, or None if it is not a tree with stars."""
    nodes, devices = len(network.names), network.devices
    if not (network.duplex and len(network.tail) and network.forwards[devices:].all()):
        return None
    merged = _merge_twins(network)
    tail, head = merged[network.tail], merged[network.head]
    keys = np.minimum(tail, head)[::2] * nodes + np.maximum(tail, head)[::2]
    keys, first, edge = np.unique(keys, return_index=True, return_inverse=True)
    low, high = np.divmod(keys, nodes)  # bundle 2e runs from low to high
    kind = network.kind[::2][first]
    if high.min() < devices or (kind[edge] != network.kind[::2]).any():
        return None

    has_switch_neighbour = np.zeros(nodes, bool)
    has_switch_neighbour[low[low >= devices]] = has_switch_neighbour[high[low >= devices]] = True
    is_spoke = ~has_switch_neighbour[high] & has_switch_neighbour.any()
    is_pcie = network.is_kind("pcie")[::2][first]
    # A slot whose NIC has lost its cable leads nowhere, and its device has no branch.
    spokes, branches = np.flatnonzero(is_spoke & ~is_pcie), np.flatnonzero(~is_spoke)
    star, spoke = np.full(nodes, -1), np.full(nodes, -1)
    star[low[spokes]] = star[high[spokes]] = high[spokes]
    spoke[low[spokes]] = 2 * spokes
    branch_count = np.bincount(low[branches], minlength=nodes)[:devices]
    if (
        ((branch_count != 1) & ((branch_count > 1) | (spoke[:devices] < 0))).any()
        or np.count_nonzero(spoke >= 0) != len(spokes)
        or network.forwards[low[spokes]].any()
        # A star must beat the tree even between two devices that hang from one switch.
        or (spoke[low[is_spoke]] < 0).any()
        or not is_pcie[branches][spoke[low[branches]] >= 0].all()
    ):
        return None

    depth = _depths(low[branches], high[branches], nodes)
    if depth is None:
        return None
    hangs_low = depth[low[branches]] > depth[high[branches]]
    child = np.where(hangs_low, low[branches], high[branches])
    parent, up = np.full(nodes, -1), np.full(nodes, -1)
    parent[child] = low[branches] + high[branches] - child
    up[child] = 2 * branches
    # Turn the bundles that point down the tree around, so that `up + 1` always leads down.
    flipped = np.zeros(len(keys), bool)
    flipped[branches[~hangs_low]] = True
    edge_of_link = np.repeat(edge, 2)
    bundle_of_link = 2 * edge_of_link + ((tail > head) != flipped[edge_of_link])
    latency = np.zeros(2 * len(keys))
    np.maximum.at(latency, bundle_of_link, network.latency)
    router = TreeRouter(network, bundle_of_link, Tree(parent, depth, up, star, spoke, latency))
    return router if router.is_even or devices * len(tail) > _SEARCHED_IF_UNEVEN else None


def _depths(low: Ints, high: Ints, nodes: int) -> Ints | None:
    """Each node's distance from a root, if the edges make one shallow tree."""
    tail, head = np.concatenate([low, high]), np.concatenate([high, low])
    graph = graph_of(tail, head, np.zeros_like(tail), np.zeros(len(tail)), np.ones(nodes, bool))
    search = new_search(graph)
    explore(graph, search, 0, int(high.max()))
    depth: Ints = search.depth[0].copy()
    is_tree = depth[tail].min() >= 0 and np.count_nonzero(depth >= 0) == len(low) + 1
    return depth if is_tree and depth.max() <= _MAX_DEPTH else None
