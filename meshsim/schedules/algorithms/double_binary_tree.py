"""Two pipelined binary trees, each with half of the data (Sanders, Speck and Träff, 2009).

Half the ranks of a binary tree are leaves, which never send. So the leaves of each tree are made
the inner ranks of the other. An all-reduce on a cluster does as NCCL does: the trees join the
hosts, with a chain inside each host, and there are two trees for each rail.

Time of an all-reduce on 2**(h + 1) - 1 ranks, in k chunks a tree:
2 (h + k - 1) (latency + size / k / bandwidth).
"""

import itertools

import numpy as np

from meshsim.schedules.algorithms.phases import from_spreading
from meshsim.schedules.channels import zigzag
from meshsim.schedules.patterns import Pairs, Send, Step
from meshsim.schedules.request import ScheduleRequest
from meshsim.schedules.schedule import Schedule
from meshsim.topology.network import Ints


def two_trees(n: int) -> tuple[Ints, Ints]:
    """(parent, depth) of each of n positions, with a row for each tree. A root's parent is -1."""
    # Number a tree 1..n from left to right. Then a node's height is its count of trailing zeros.
    node = np.arange(1, n + 1)
    root = 1 << (n.bit_length() - 1)
    parent = np.zeros_like(node)
    depth = np.zeros_like(node)
    ancestor = node
    while (climbing := ancestor != root).any():
        lowest_bit = ancestor & -ancestor
        ancestor = np.where(climbing, (ancestor - lowest_bit) | (2 * lowest_bit), root)
        exists = climbing & (ancestor <= n)
        parent = np.where(exists & (parent == 0), ancestor, parent)
        depth += exists
    # The odd numbers are the leaves, so the second tree is the first moved along by one.
    moved = np.where(parent == 0, -1, parent % n)
    return np.array([parent - 1, np.roll(moved, 1)]), np.array([depth, np.roll(depth, 1)])


def double_binary_tree(request: ScheduleRequest) -> Schedule:
    k = request.chunks or 1
    sends = (_over_hosts if request.collective == "all_reduce" else _below_the_root)(request, k)
    steps = from_spreading(request.collective, [Step(*itertools.chain(*sends), repeat=k)])
    return request._schedule(steps, chunks=max(2, len(sends)) * k)


def _stream(pairs: Pairs, first_chunk: int) -> Send:
    return Send(pairs, lambda t: first_chunk + t.turn)


def _below_the_root(request: ScheduleRequest, k: int) -> list[list[Send]]:
    """The sends of each tree. The root feeds the tops of two trees of the other ranks."""
    others = (request.root + np.arange(1, request.ranks)) % request.ranks
    if not len(others):
        return []
    return [
        [_stream(Pairs(np.where(parent < 0, request.root, others[parent]), others, depth), i * k)]
        for i, (parent, depth) in enumerate(zip(*two_trees(len(others)), strict=True))
    ]


def _over_hosts(request: ScheduleRequest, k: int) -> list[list[Send]]:
    """The sends of each tree. Without several hosts, each rank is one."""
    labels = request.hosts
    labels = labels if labels is not None and np.ptp(labels) else np.arange(request.ranks)
    ranks, host, position, starts, sizes = request._grouped_by(labels)
    onward = np.flatnonzero(position < sizes[host] - 1)
    trees: list[list[Send]] = []
    for rail in range(sizes.min()):
        chains = ranks[starts[host] + zigzag(np.array(rail), position, sizes[host])]
        for parent, depth in zip(*two_trees(len(sizes)), strict=True):
            heads = chains[starts]
            below = parent >= 0
            first = len(trees) * k
            across = Pairs(heads[parent[below]], heads[below], depth[below] - 1)
            inside = Pairs(chains[onward], chains[onward + 1], (depth[host] + position)[onward])
            trees.append([_stream(across, first), _stream(inside, first)])
    return trees
