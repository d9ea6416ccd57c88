"""Routes through a tree of switches, where there is one way to go and nothing to search."""

from typing import NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from meshsim_kernels.jit import Floats, Ints, lean_kernel
from meshsim_kernels.routes import Routes, mix

ShortInts: TypeAlias = NDArray[np.int32]


class Tree(NamedTuple):
    """One tree, and beside it stars: single switches whose devices talk through them instead."""

    parent: ShortInts  # by node; -1 at the root, and off the tree
    depth: ShortInts  # -1 off the tree
    up: ShortInts  # the link to the parent. Link l + 1 is the reverse of link l
    star: ShortInts  # the node's star, or -1. A star's switch is in its own star
    spoke: ShortInts  # the link from a device to its star's switch, or -1
    latency: Floats  # by edge, so that of link l is at l // 2


@lean_kernel
def add_fingerprints(
    tail: Ints, head: Ints, kind: ShortInts, latency_bits: Ints, fingerprint: NDArray[np.uint64]
) -> None:
    """Give each node a hash of its links, whatever their order and their bandwidth."""
    for link in range(len(tail)):
        flavour = mix(np.uint64(kind[link]), latency_bits[link])
        fingerprint[tail[link]] += mix(flavour, head[link])


@lean_kernel
def find_tree_routes(tree: Tree, pairs: Ints, routes: Routes) -> None:
    """`routes` must have room for the longest path for every pair."""
    for i in range(len(pairs)):
        src, dst = pairs[i, 0], pairs[i, 1]
        end = routes.starts[i]
        latency = 0.0
        if src != dst and tree.star[src] >= 0 and tree.star[src] == tree.star[dst]:
            for node, reverse in ((src, 0), (dst, 1)):
                if tree.spoke[node] >= 0:
                    routes.links[end] = tree.spoke[node] + reverse
                    routes.shares[end] = 1.0
                    end = end + 1
                    latency = latency + tree.latency[tree.spoke[node] // 2]
        elif src != dst and min(tree.depth[src], tree.depth[dst]) < 0:
            latency = np.inf
        else:
            deeper = tree.depth[src] - tree.depth[dst]
            while src != dst:
                if deeper >= 0:
                    link = tree.up[src]
                    src = tree.parent[src]
                    deeper = deeper - 1
                else:
                    link = tree.up[dst] + 1
                    dst = tree.parent[dst]
                    deeper = deeper + 1
                routes.links[end] = link
                routes.shares[end] = 1.0
                end = end + 1
                latency = latency + tree.latency[link // 2]
        routes.starts[i + 1] = end
        routes.latency[i] = latency


@lean_kernel
def load_tree_pairs(
    tree: Tree, members: Ints, starts: Ints, weight: float, below: Ints, load: Floats
) -> None:
    """Add `weight` bytes between each two members of each group, all through the tree.

    A link with c of a group's n members below it carries c * (n - c) of its pairs each way.
    `below` is all zeros, before and after.
    """
    for group in range(len(starts) - 1):
        size = starts[group + 1] - starts[group]
        for node in members[starts[group] : starts[group + 1]]:
            while tree.parent[node] >= 0:
                below[node] += 1
                node = tree.parent[node]
        for node in members[starts[group] : starts[group + 1]]:
            while below[node]:
                pairs = below[node] * (size - below[node])
                load[tree.up[node]] += weight * pairs
                load[tree.up[node] + 1] += weight * pairs
                below[node] = 0
                node = tree.parent[node]
