"""An all-to-all as a multi-commodity flow: some chunks go round by other ranks, to spare a link.

Each round prices the links by how crowded they are, and finds every rank's cheapest paths to all
others. A linear program then mixes the rounds, so that the busiest link has least to carry.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from meshsim.schedules.transfer_table import TransferTable, join
from meshsim.synthesis.hops import Hops
from meshsim.synthesis.plans import ChunkPlan
from meshsim.topology.network import Floats, Ints

_ROUNDS = 96
_SHARPNESS = (4.0, 80.0)  # in the first round and the last
_MOST_NONZEROS = 2**19  # of the linear program
_RELAY_WEIGHT = 1e-3  # beside the busiest link, so that no chunk stops on its way for nothing
_GOLDEN = (5**0.5 - 1) / 2


class Flows(NamedTuple):
    before: Ints  # by round, sender and receiver: the last rank on the way
    share: Floats  # by round and sender: how much of its data goes that way


def _walk_back(before: Ints, origin: Ints, way: Ints, end: Ints) -> list[tuple[Ints, Ints, Ints]]:
    """From the last hop of each path to the first: (which paths, sender, receiver)."""
    legs = []
    paths = np.arange(len(end))
    while len(paths):
        start = before[way[paths], origin[paths], end]
        legs.append((paths, start, end))
        goes_on = start != origin[paths]
        paths, end = paths[goes_on], start[goes_on]
    return legs


def _traffic(hops: Hops, before: Ints) -> Any:
    """A sparse matrix: by first sender and hop, how many paths take it."""
    from scipy import sparse

    legs = _walk_back(before[None], hops.src, np.zeros_like(hops.src), hops.dst)
    paths, start, end = map(np.concatenate, zip(*legs, strict=True))
    where = hops.src[paths], hops.between[start, end]
    return sparse.csr_array((np.ones(len(paths)), where), (hops.ranks, len(hops.src)))


def fewest_transfers(hops: Hops) -> int:
    """For one chunk between each two ranks."""
    from scipy.sparse.csgraph import shortest_path

    return int(shortest_path(hops.usable, unweighted=True).sum())


def balance_flows(hops: Hops, haste: float, tick: Callable[[], float]) -> Flows:
    """Each stop on the way costs `haste` times as much as the average message."""
    from scipy.sparse.csgraph import shortest_path

    cost = hops.usable.astype(float)  # at first, each takes the fewest hops
    rounds = []
    mean = np.zeros(hops.seconds.shape[1])
    for number, sharpness in enumerate(np.geomspace(*_SHARPNESS, _ROUNDS)):
        tick()
        before = shortest_path(cost * hops.usable, return_predecessors=True)[1].astype(np.int64)
        traffic = _traffic(hops, before)
        loads = traffic @ hops.seconds
        rounds.append((before, loads, traffic.sum(axis=1)))
        mean += (loads.sum(axis=0) - mean) * 2 / (number + 2)
        price = np.exp(sharpness * (mean / mean.max() - 1))
        cost[hops.src, hops.dst] = hops.seconds @ price * len(hops.src) / (price @ mean) + haste
    ways, loads, messages = zip(*rounds, strict=True)
    return Flows(np.array(ways), _best_mix(loads, np.array(messages), mean.max(), tick()))


def _best_mix(loads: tuple[Any, ...], messages: Floats, scale: float, seconds: float) -> Floats:
    """The shares that minimise the busiest link. The unknowns are those, and then its load."""
    from scipy import sparse
    from scipy.optimize import linprog

    rounds, n = messages.shape
    # A large program gets fewer unknowns, by taking several rounds as one.
    mixes = int(np.clip(_MOST_NONZEROS // (n * loads[0].shape[1]), 2, rounds))
    mix = np.append(0, 1 + np.arange(rounds - 1) % (mixes - 1))
    weight = np.arange(1.0, rounds + 1)
    weight /= np.bincount(mix, weight)[mix]
    blend = sparse.kron(sparse.csr_array((weight, (mix, np.arange(rounds)))), sparse.eye_array(n))
    columns = (blend @ sparse.vstack(loads)).T / scale
    links = columns.shape[0]
    found = linprog(
        np.append(blend @ messages.ravel() * _RELAY_WEIGHT / messages[0].sum(), 1),
        A_ub=sparse.hstack([columns, -np.ones((links, 1))]),
        b_ub=np.zeros(links),
        A_eq=sparse.hstack([*[sparse.eye_array(n)] * mixes, np.zeros((n, 1))]),
        b_eq=np.ones(n),
        method="highs-ipm",
        options={"time_limit": seconds},
    )
    shares = np.maximum(found.x[:-1], 0) if found.success else np.ones(mixes * n)
    return np.asarray(blend.T @ shares).reshape(rounds, n)


def plan_of_flows(hops: Hops, flows: Flows, per_pair: int) -> ChunkPlan:
    """Each pair has `per_pair` chunks, which go each way in about the shares of the flows."""
    pair, place = np.divmod(np.arange(len(hops.src) * per_pair), per_pair)
    origin, end = hops.src[pair], hops.dst[pair]
    # Each pair rounds its shares at another offset, so that the errors cancel on a link.
    draw = (place + (pair + 1) * _GOLDEN % 1) / per_pair
    limits = np.cumsum(flows.share / flows.share.sum(axis=0), axis=0)[:-1]
    way = np.concatenate(
        [np.searchsorted(limits[:, rank], draw[origin == rank]) for rank in range(hops.ranks)]
    )
    legs = _walk_back(flows.before, origin, way, end)
    path, start, stop = map(np.concatenate, zip(*legs, strict=True))
    hops_left = np.repeat(np.arange(len(legs)), [len(paths) for paths, _, _ in legs])
    target = path * (len(legs) + 1) + hops_left
    chunk = end[path] * per_pair + place[path]
    copies = np.zeros(len(path), bool)
    turn = (place[path] + pair[path] * _GOLDEN % 1) / per_pair
    hop = hops.between[start, stop]
    source = target + 1  # the stop with one more hop left
    return ChunkPlan(hops.ranks * per_pair, hop, chunk, source, target, copies, turn)


def with_slots(plan: ChunkPlan, table: TransferTable, ranks: int) -> TransferTable:
    """Say where in a row each transfer of a timed plan is read, and where it lands.

    A chunk waits in scratch at each stop on its way. It waits at its goal too, if the chunk that
    has its place has yet to leave, and then moves in as that one goes.
    """
    per_pair = plan.chunks // ranks
    count = len(plan.hop)
    leaving = np.full(len(plan.arrivals) + 1, -1)
    leaving[plan.source] = np.arange(count)
    onward = leaving[plan.target]
    is_first = plan.arrivals[plan.source] == 0
    vacated = np.zeros((ranks, plan.chunks), np.int64)
    vacated[table.src[is_first], table.chunk[is_first]] = table.step[is_first]
    origin = table.src.copy()
    for ahead in range(int(plan.ahead.max()), 0, -1):
        origin[onward[plan.ahead == ahead]] = origin[plan.ahead == ahead]
    home = origin * per_pair + table.chunk % per_pair
    until = np.where(onward >= 0, table.step[onward], vacated[table.dst, home])

    waits = np.flatnonzero(until > table.step)
    into = home.copy()
    chunk = table.chunk.copy()
    into[waits] = plan.chunks + _scratch(table.dst[waits], table.step[waits], until[waits], ranks)
    chunk[onward[onward >= 0]] = into[onward >= 0]
    late = waits[onward[waits] < 0]
    moves_in = TransferTable(
        step=until[late],
        src=table.dst[late],
        dst=table.dst[late],
        chunk=into[late],
        into=home[late],
        reduce=table.reduce[late],
    )
    return join([table._replace(chunk=chunk, into=into), moves_in])


def _scratch(rank: Ints, start: Ints, end: Ints, ranks: int) -> Ints:
    """For each stay at a rank, the first slot that is free from its start."""
    slots = np.empty(len(rank), np.int64)
    for each in range(ranks):
        stays = np.flatnonzero(rank == each)
        free_from = np.zeros(len(stays), np.int64)
        for step in np.unique(start[stays]):
            new = stays[start[stays] == step]
            slots[new] = np.flatnonzero(free_from <= step)[: len(new)]
            free_from[slots[new]] = end[new]
    return slots
