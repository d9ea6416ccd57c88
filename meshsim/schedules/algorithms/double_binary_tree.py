"""Two pipelined binary trees, each with half of the data (Sanders, Speck and Träff, 2009).

Half the ranks of a binary tree are leaves, which never send. So the leaves of each tree are made
the inner ranks of the other. An all-reduce on a cluster does as NCCL does: the trees join the
hosts, with a chain inside each host, and there are two trees for each rail.

Time of an all-reduce on 2**(h + 1) - 1 ranks, in k chunks a tree:
2 (h + k - 1) (latency + size / k / bandwidth).
"""

import itertools
from typing import NamedTuple

import numpy as np

from meshsim.schedules.algorithms.phases import from_spreading
from meshsim.schedules.channels import zigzag
from meshsim.schedules.patterns import Pairs, Send, Step
from meshsim.schedules.request import ScheduleRequest
from meshsim.schedules.schedule import Schedule
from meshsim.topology.network import Ints


class Tree(NamedTuple):
    """Arrays are by position."""

    parent: Ints  # -1 for the root
    depth: Ints


def double_binary_tree(request: ScheduleRequest) -> Schedule:
    k = request.chunks or 1
    if request.collective == "all_reduce":
        trees = _over_hosts(request, k)
    else:
        trees = _below_the_root(request, k)
    down_all_trees = Step(*itertools.chain(*trees), repeat=k)
    steps = from_spreading(request.collective, [down_all_trees])
    return request._schedule(steps, chunks=max(2, len(trees)) * k)


def two_trees(n: int) -> tuple[Tree, Tree]:
    """Two binary trees over n positions.

    >>> [tree.parent.tolist() for tree in two_trees(6)]
    [[1, 3, 1, -1, 5, 3], [4, 2, 4, 2, -1, 0]]
    """
    # Number a tree 1..n from left to right. Then a node's height is its count of trailing zeros.
    node = np.arange(1, n + 1)
    root = 2 ** (n.bit_length() - 1)
    parent = np.zeros_like(node)
    depth = np.zeros_like(node)
    ancestor = node
    # Climb the full tree from every node at once, and pass over the ancestors that are past n.
    while (climbing := ancestor != root).any():
        lowest_bit = ancestor & -ancestor
        ancestor = np.where(climbing, (ancestor - lowest_bit) | (2 * lowest_bit), root)
        exists = climbing & (ancestor <= n)
        parent = np.where(exists & (parent == 0), ancestor, parent)
        depth += exists
    # The odd numbers are the leaves, so the second tree is the first moved along by one.
    moved = np.where(parent == 0, -1, parent % n)
    return Tree(parent - 1, depth), Tree(np.roll(moved, 1), np.roll(depth, 1))


def _stream(pairs: Pairs, first_chunk: int) -> Send:
    """Each pair sends the next chunk in each turn."""
    return Send(pairs, chunk=lambda t: first_chunk + t.turn)


def _below_the_root(request: ScheduleRequest, k: int) -> list[list[Send]]:
    """The sends of each tree. The root feeds the tops of two trees of the other ranks."""
    others = (request.root + np.arange(1, request.ranks)) % request.ranks
    if not len(others):
        return []
    trees = []
    for number, (parent, depth) in enumerate(two_trees(len(others))):
        senders = np.where(parent < 0, request.root, others[parent])
        edges = Pairs(src=senders, dst=others, delay=depth)
        trees.append([_stream(edges, first_chunk=number * k)])
    return trees


def _over_hosts(request: ScheduleRequest, k: int) -> list[list[Send]]:
    """The sends of each tree. Without several hosts, each rank is one."""
    labels = request.hosts
    if labels is None or labels.min() == labels.max():
        labels = np.arange(request.ranks)
    ranks, host, position, starts, sizes = request._grouped_by(labels)
    not_last = np.flatnonzero(position < sizes[host] - 1)
    trees: list[list[Send]] = []
    for rail in range(sizes.min()):
        # Each host is a chain whose head is its device on this rail, and the trees join the heads.
        chains = ranks[starts[host] + zigzag(np.array(rail), position, sizes[host])]
        heads = chains[starts]
        for parent, depth in two_trees(len(sizes)):
            below = parent >= 0
            across = Pairs(src=heads[parent[below]], dst=heads[below], delay=depth[below] - 1)
            reached = depth[host] + position
            inside = Pairs(src=chains[not_last], dst=chains[not_last + 1], delay=reached[not_last])
            first_chunk = len(trees) * k
            trees.append([_stream(across, first_chunk), _stream(inside, first_chunk)])
    return trees
