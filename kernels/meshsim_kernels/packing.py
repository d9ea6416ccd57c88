"""Packing trees onto links, and transfers into steps.

A *hop* is a message from one rank to another. Here the shares of its route are the seconds that
one chunk takes on each link. The *crowding* is the sum over links of exp(sharpness * load / top
load): a smooth stand-in for the top load. A link's price is the slope of that.
"""

from typing import NamedTuple

import numpy as np

from meshsim_kernels.jit import Flags, Floats, Ints, helper, kernel, subroutine
from meshsim_kernels.routes import Routes

_STEEPEST = 60.0  # of an exponent, so that a hopeless link still has a finite price
_STEEPEST_RISE = 5.0  # and of what one hop multiplies a price by


class Forest(NamedTuple):
    """Trees that each span all ranks."""

    root: Ints
    inward: Ints  # by tree, 1 if it leads to its root and 0 if away
    hop: Ints  # by tree and rank, the hop that joins it to its parent, or -1
    depth: Floats  # by tree, the sum of its ranks' distances from the root
    load: Floats  # by link


@helper
def _add_hop(routes: Routes, hop: int, times: float, load: Floats) -> None:
    for i in range(routes.starts[hop], routes.starts[hop + 1]):
        load[routes.links[i]] += times * routes.shares[i]


@helper
def _price_of(routes: Routes, hop: int, price: Floats) -> float:
    total = 0.0
    for i in range(routes.starts[hop], routes.starts[hop + 1]):
        total += price[routes.links[i]] * routes.shares[i]
    return total


@helper
def _crowding(load: float, top: float, sharpness: float) -> float:
    return float(np.exp(min(sharpness * (load / top - 1), _STEEPEST)))


@subroutine
def _add_tree(routes: Routes, hops: Ints, times: float, load: Floats) -> None:
    for hop in hops:
        if hop >= 0:
            _add_hop(routes, hop, times, load)


@subroutine
def _cheapest_into(routes: Routes, between: Ints, price: Floats, cost: Floats) -> Floats:
    """By rank, its cheapest hop, which any tree must pay for. It fills in `cost`, by hop."""
    cheapest = np.empty(len(between))
    for v in range(len(between)):
        cheapest[v] = np.inf
    for u in range(len(between)):
        for v in range(len(between)):
            hop = between[u, v]
            if hop >= 0:
                cost[hop] = _price_of(routes, hop, price)
                cheapest[v] = min(cheapest[v], cost[hop])
    return cheapest


@subroutine
def _best_parent(routes: Routes, hops: Ints, distance: Floats, price: Floats, haste: float) -> int:
    parent = 0
    best = np.inf
    for u, hop in enumerate(hops):
        if min(distance[u], hop) >= 0:
            total = _price_of(routes, hop, price) + haste * (distance[u] + routes.latency[hop])
            if total < best:
                parent = u
                best = total
    return parent


@subroutine
def _grow(
    routes: Routes,
    onward: Ints,
    back: Ints,
    root: int,
    price: Floats,
    rise: float,
    haste: float,
    tree: Ints,
) -> float:
    """Prim's method on prices, which turns into Dijkstra's on latencies as `haste` grows.

    `onward` has the hops by parent and child, and `back` by child and parent.
    Prices rise as the tree takes links, so it does not send everything from one port of a switch.
    """
    n = len(tree)
    cost = np.empty(len(routes.latency))
    cheapest = _cheapest_into(routes, onward, price, cost)
    offer, distance = np.empty(n), np.empty(n)
    for v in range(n):
        offer[v] = np.inf
        distance[v] = -1.0
        tree[v] = -1
    distance[root] = 0.0
    last = root
    depth = 0.0
    for _ in range(n - 1):
        nearest = 0
        least = np.inf
        for v in range(n):
            if distance[v] < 0:
                way = onward[last, v]
                if way >= 0:
                    far = distance[last] + routes.latency[way]
                    offer[v] = min(offer[v], cost[way] - cheapest[v] + haste * far)
                if offer[v] < least:
                    nearest = v
                    least = offer[v]
        last = nearest
        parent = _best_parent(routes, back[last], distance, price, haste)
        hop = tree[last] = back[last, parent]
        distance[last] = distance[parent] + routes.latency[hop]
        depth += distance[last]
        for i in range(routes.starts[hop], routes.starts[hop + 1]):
            price[routes.links[i]] *= np.exp(min(rise * routes.shares[i], _STEEPEST_RISE))
    return depth


@kernel
def regrow(
    routes: Routes,
    between: Ints,
    unit: Floats,
    forest: Forest,
    trees: Ints,
    sharpness: float,
    haste: float,
) -> None:
    """Take up each of `trees` in turn, grow it again among the rest, and keep the better one.

    `between[inward, parent, child]` is a hop or -1, and `unit` is a chunk's time on each link.
    A unit of distance from the root costs `haste` times as much as the average hop.
    """
    load = forest.load
    price = np.empty(len(load))
    new = np.empty(forest.hop.shape[1], np.int64)
    for t in trees:
        top = unit.min()
        paid = 0.0
        worse = 0.0
        for link in range(len(load)):
            top = max(top, load[link])
        for link in range(len(load)):
            crowding = _crowding(load[link], top, sharpness)
            paid += crowding * load[link]
            worse -= crowding
        _add_tree(routes, forest.hop[t], -1.0, load)
        for link in range(len(load)):
            price[link] = _crowding(load[link] + unit[link], top, sharpness)
        rise = sharpness / top
        weight = haste * max(paid, top) / forest.hop.size
        onward = between[forest.inward[t]]
        back = between[1 - forest.inward[t]]
        depth = _grow(routes, onward, back, forest.root[t], price, rise, weight, new)
        _add_tree(routes, new, 1.0, load)
        for link in range(len(load)):
            worse += _crowding(load[link], top, sharpness)
        if worse / rise + weight * (depth - forest.depth[t]) <= 0:
            forest.depth[t] = depth
            for rank, hop in enumerate(new):
                forest.hop[t, rank] = hop
        else:
            _add_tree(routes, new, -1.0, load)
            _add_tree(routes, forest.hop[t], 1.0, load)


@kernel
def fill_step(routes: Routes, hops: Ints, budgets: Floats, loads: Floats, taken: Flags) -> None:
    """For each budget of seconds, take the hops in order while their links have room.

    An idle link takes one chunk however long that lasts. The results have a row for each budget.
    """
    for trial, budget in enumerate(budgets):
        load = loads[trial]
        for place, hop in enumerate(hops):
            fits = True
            for i in range(routes.starts[hop], routes.starts[hop + 1]):
                used = load[routes.links[i]]
                if used > 0 and used + routes.shares[i] > budget:
                    fits = False
                    break
            if fits:
                _add_hop(routes, hop, 1.0, load)
            taken[trial, place] = fits
