"""Laying several rings over a topology, so that between them they use all its links and NICs."""

import functools
import random
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from meshsim.schedules.patterns import Pairs, Send, Step, TransferIndex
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


def on_channels(steps: Sequence[Step], orders: Ints) -> list[Step]:
    """Run the steps of one ring on several at once, one for each row of `orders`.

    The steps call the ranks 0, 1, 2, ... in ring order, and have one chunk for each. On channel c,
    the rank that they call r is `orders[c, r]`, and it is the c-th chunk of each part that moves.
    """
    channels, n = orders.shape
    if channels == 1 and np.array_equal(orders[0], np.arange(n)):
        return list(steps)

    @functools.cache  # the phases of a ring share their pairs, which may be a million
    def on_every_channel(pairs: Pairs) -> Pairs:
        return Pairs(orders.take(pairs.src, axis=1), orders.take(pairs.dst, axis=1))

    def renumbered(send: Send) -> Send:
        pairs = send.pattern.listed()

        def chunk(t: TransferIndex) -> Ints:
            channel, pair = np.divmod(t.pair, len(pairs))
            on_one_ring = t._replace(src=pairs.src[pair], dst=pairs.dst[pair], pair=pair)
            owner = orders[channel, send.chunk(on_one_ring)]
            return np.asarray(owner * channels + channel)

        return replace(send, pattern=on_every_channel(pairs), chunk=chunk)

    return [Step(*map(renumbered, step.sends), repeat=step.repeat) for step in steps]


def zigzag(channel: Ints, position: Ints, size: Ints | int) -> Ints:
    """Walecki's path through a host: c, c + 1, c - 1, c + 2, ...

    For an even size, the paths of different channels start and end at different devices, and no
    two use one link of a full mesh in the same direction.
    """
    return (channel + np.where(position % 2, (position + 1) // 2, -(position // 2))) % size


def _across_hosts(hosts: Ints) -> Ints:
    """A ring for each device of the smallest host, each of which leaves a host by another NIC."""
    starts = np.flatnonzero(np.diff(hosts, prepend=-1))
    sizes = np.diff(starts, append=len(hosts))
    visit = np.repeat(np.arange(len(starts)), sizes)
    start, size = starts[visit], sizes[visit]
    position = np.arange(len(hosts)) - start
    # Every other host is crossed backwards, so a ring enters it on the rail that it left by.
    position = np.where(visit % 2, size - 1 - position, position)
    return start + zigzag(np.arange(sizes.min())[:, None], position, size)


def _over_direct_links(request: ScheduleRequest) -> Ints:
    """Rings over the links between devices or, if none are found, the ranks in order."""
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
        links //= max(1, np.gcd.reduce(links, None))  # if all come in twos, two act as one
        rings = _disjoint_rings(tuple(map(tuple, links.tolist())))
    return np.array(rings or [range(request.ranks)])


@functools.lru_cache(maxsize=256)
def _disjoint_rings(links: tuple[tuple[int, ...], ...]) -> tuple[tuple[int, ...], ...]:
    """Rings that share no link, or if that is faster, that share each link at most two ways."""
    links_out = map(sum, links)
    links_in = map(sum, zip(*links, strict=True))
    most = min(*links_out, *links_in)
    alone = _pack_rings(links, 1, most)
    shared = alone if len(alone) == most else _pack_rings(links, 2, 2 * most)
    return tuple(shared if len(shared) > 2 * len(alone) else alone)


def _pack_rings(links: tuple[tuple[int, ...], ...], ways: int, most: int) -> list[tuple[int, ...]]:
    """Take rings greedily until none is left, and keep the best of many seeded tries."""
    rng = random.Random(0)
    budget = _SEARCH_BUDGET
    size = len(links)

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
