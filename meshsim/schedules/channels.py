"""Laying several rings over a topology, so that between them they use all its links and NICs."""

import functools
import random

import numpy as np

from meshsim.schedules.request import ScheduleRequest
from meshsim.topology.network import Ints
from meshsim.topology.parts import network_of

_MAX_SEARCHED_RANKS = 64
_SEARCH_BUDGET = 60_000  # steps of the search for disjoint rings, for each try at their number


def ring_orders(request: ScheduleRequest) -> Ints:
    """One row for each channel: the ranks in the order in which its ring visits them.

    Hosts are visited in group order, so a poor placement gives a slow ring. On a generic shape
    there is one channel, as in the textbooks, unless the request asks for more.
    """
    hosts = request.hosts
    ranks = np.arange(request.ranks)
    orders = ranks[None]
    if hosts is not None and hosts.min() != hosts.max():
        orders = _across_hosts(hosts)
    elif hosts is not None or (request.topology is not None and (request.channels or 1) > 1):
        orders = _over_direct_links(request)
    return orders[np.arange(request.channels or len(orders)) % len(orders)]


def zigzag(channel: Ints, position: Ints, size: Ints | int) -> Ints:
    """Walecki's path through a host: c, c + 1, c - 1, c + 2, ...

    For an even size, the paths of different channels start and end at different devices, and no
    two use one link of a full mesh in the same direction.
    """
    return (channel + np.where(position % 2, (position + 1) // 2, -(position // 2))) % size


def _across_hosts(hosts: Ints) -> Ints:
    starts = np.flatnonzero(np.diff(hosts, prepend=-1))
    sizes = np.diff(starts, append=len(hosts))
    visit = np.repeat(np.arange(len(starts)), sizes)
    start, size = starts[visit], sizes[visit]
    position = np.arange(len(hosts)) - start
    # Every other host is crossed backwards, so a ring enters it on the rail that it left by.
    position = np.where(visit % 2, size - 1 - position, position)
    return start + zigzag(np.arange(sizes.min())[:, None], position, size)


def _over_direct_links(request: ScheduleRequest) -> Ints:
    rings: tuple[tuple[int, ...], ...] = ()
    if 2 < request.ranks <= _MAX_SEARCHED_RANKS:
        network = network_of(request._required_topology())
        rank_of = np.full(len(network.names), -1)
        rank_of[request.members] = np.arange(request.ranks)
        direct = (network.tail < network.devices) & (network.head < network.devices)
        tail, head = rank_of[network.tail[direct]], rank_of[network.head[direct]]
        inside = (tail >= 0) & (head >= 0)
        links = np.zeros((request.ranks, request.ranks), np.int64)
        np.add.at(links, (tail[inside], head[inside]), 1)
        rings = _disjoint_rings(
            tuple(map(tuple, (links // max(1, np.gcd.reduce(links, None))).tolist()))
        )
    return np.array(rings or [range(request.ranks)])


@functools.lru_cache(maxsize=256)
def _disjoint_rings(links: tuple[tuple[int, ...], ...]) -> tuple[tuple[int, ...], ...]:
    """Rings that share no link, or if that is faster, that share each link at most two ways."""
    most = min(*map(sum, links), *map(sum, zip(*links, strict=True)))
    alone = _pack_rings(links, 1, most)
    shared = alone if len(alone) == most else _pack_rings(links, 2, 2 * most)
    return tuple(shared if len(shared) > 2 * len(alone) else alone)


def _pack_rings(links: tuple[tuple[int, ...], ...], ways: int, most: int) -> list[tuple[int, ...]]:
    """Take rings greedily until none is left, and keep the best of many seeded tries."""
    rng, budget, size = random.Random(0), _SEARCH_BUDGET, len(links)

    def extend(path: list[int], free: list[list[int]], shuffled: bool) -> bool:
        nonlocal budget
        budget -= 1
        if len(path) == size:
            return free[path[-1]][0] > 0
        onward = [rank for rank in range(size) if free[path[-1]][rank] and rank not in path]
        if shuffled:
            rng.shuffle(onward)
        for rank in onward:
            path.append(rank)
            if budget > 0 and extend(path, free, shuffled):
                return True
            path.pop()
        return False

    best: list[tuple[int, ...]] = []
    while budget > 0 and len(best) < most:
        free = [[count * ways for count in row] for row in links]
        rings: list[tuple[int, ...]] = []
        while extend(path := [0], free, shuffled=bool(best)):
            rings.append(tuple(path))
            for src, dst in zip(path, [*path[1:], 0], strict=True):
                free[src][dst] -= 1
        if not rings:
            break
        best = max(best, rings, key=len)
    return best
