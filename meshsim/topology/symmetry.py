"""Finding the parts of a network that are alike, so that one can be searched from for all.

Two parts of one level, such as two hosts or two pods, are *twins* if they are wired alike inside,
and to the very same nodes outside. Swapping them then changes nothing. An *orbit* is all the links
that such swaps can take one link to. A failed link sets its own part apart, and no other.
"""

from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from meshsim.topology.levels import joined, levels_of
from meshsim.topology.network import Ints, Network, place_among_equals


def orbits(network: Network, groups: Ints) -> tuple[Ints, Ints]:
    """The orbit of each link, and for each member of each group how many it stands for.

    The first member of an orbit stands for all of it, and the others for none. Only swaps that
    take groups to groups count, so each group is made a node, with a link to each of its members.

    >>> from meshsim.topology import fat_tree
    >>> from meshsim.topology.parts import network_of
    >>> damaged = fat_tree(8, devices_per_leaf=2).without_link("leaf0", "spine0")
    >>> orbits(network_of(damaged), np.arange(8)[None])[1].tolist()
    [[2, 0, 6, 0, 0, 0, 0, 0]]
    """
    links = len(network.tail)
    forwards = network.forwards
    group_nodes = len(forwards) + np.arange(len(groups))
    tail = np.append(network.tail, np.repeat(group_nodes, groups.shape[1]))
    head = np.append(network.head, groups)
    columns = [each.view(np.int64) for each in (network.bandwidth, network.nominal)]
    columns.append(network.latency.view(np.int64))
    flavour = _hashed(*columns, network.kind, forwards[network.tail], forwards[network.head])
    flavour = np.append(flavour, np.zeros(groups.size, np.uint64))
    orbit = np.arange(len(tail))
    for part in _levels(network, groups):
        orbit = joined(orbit, *_counterparts(part, tail, head, flavour))
    stands_for = np.bincount(orbit[links:] - links, minlength=groups.size)
    return orbit[:links], stands_for.reshape(groups.shape)


def _levels(network: Network, groups: Ints) -> Iterator[Ints]:
    """The levels with several parts. A group is in the part that has all its members, if any."""
    for part in {level.tobytes(): level for level in levels_of(network)}.values():
        if part.max() > 0:
            lowest, highest = part[groups].min(axis=1), part[groups].max(axis=1)
            yield np.append(part, np.where(lowest == highest, lowest, -1))


def _counterparts(
    part: Ints, tail: Ints, head: Ints, flavour: NDArray[np.uint64]
) -> tuple[Ints, Ints]:
    """Pairs of links that have the same role in twins. Nodes match by their order in a part."""
    near, far = np.append(tail, head), np.append(head, tail)
    ends = np.flatnonzero(part[near] >= 0)
    near = near[ends]
    far = far[ends]
    is_head, link = np.divmod(ends, len(tail))
    place = place_among_equals(part)
    own = part[near]
    leads_to = np.where(part[far] == own, -1 - place[far], far)
    role = _hashed(flavour[link], is_head, place[near], leads_to)
    wiring = np.zeros(len(part), np.uint64)
    np.add.at(wiring, own, role)
    key = _hashed(wiring[own], role)
    order = np.argsort(key)
    same = key[order[1:]] == key[order[:-1]]
    return link[order[1:][same]], link[order[:-1][same]]


def _hashed(*columns: NDArray[Any]) -> NDArray[np.uint64]:
    """For each row of whole numbers, 64 bits that look random, by Vigna's SplitMix64."""
    bits = np.zeros(len(columns[0]), np.uint64)
    for column in columns:
        bits += column.astype(np.uint64) + np.uint64(0x9E3779B97F4A7C15)
        for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
            bits ^= bits >> np.uint64(shift)
            bits *= np.uint64(factor)
        bits ^= bits >> np.uint64(31)
    return bits
