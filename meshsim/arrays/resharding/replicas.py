"""Which replica of a block sends it: the nearest, and those equally near in turn."""

import numpy as np

from meshsim.topology import Topology
from meshsim.topology.network import Ints, place_among_equals
from meshsim.topology.parts import network_of, router_of
from meshsim.topology.routing import pairs_of

# Enough for any exchange among 128 devices.
MAX_ROUTES_COMPARED = 2**14


def nearest_holders(topology: Topology, holders: Ints, block: Ints, dst: Ints, lanes: Ints) -> Ints:
    """The rank that sends `block[i]` to `dst[i]`. `holders` has a row of ranks for each block."""
    replicas = holders.shape[1]
    if replicas == 1:
        return np.asarray(holders[block, 0])
    if len(block) * replicas <= MAX_ROUTES_COMPARED:
        return _by_route(topology, holders, block, dst)
    # Too many to route. Prefer the same NVLink domain, then the same lane of the mesh, then any.
    src = np.full(len(block), -1)
    domain = network_of(topology).domain
    by_domain = [domain] if domain.min() >= 0 else []
    for labels in (*by_domain, lanes, np.zeros_like(lanes)):
        left = np.flatnonzero(src < 0)
        if not len(left):
            break
        src[left] = _by_label(labels, holders, block[left], dst[left])
    return src


def _by_route(topology: Topology, holders: Ints, block: Ints, dst: Ints) -> Ints:
    candidates = holders[block]
    routes = router_of(topology).routes(pairs_of(candidates, dst[:, None]))
    picoseconds = np.rint(routes.latency * 1e12)
    # Where links have no latency, their number decides.
    distance = np.where(picoseconds, picoseconds, np.diff(routes.starts)).reshape(candidates.shape)
    nearest = distance == distance.min(axis=1, keepdims=True)
    rows = np.arange(len(block))
    turn = place_among_equals(candidates[rows, nearest.argmax(axis=1)]) % nearest.sum(axis=1)
    return np.asarray(candidates[rows, (nearest.cumsum(axis=1) > turn[:, None]).argmax(axis=1)])


def _by_label(labels: Ints, holders: Ints, block: Ints, dst: Ints) -> Ints:
    """A holder with the receiver's own label, or -1 if there is none."""
    span = int(labels.max()) + 1
    keys = (np.arange(len(holders))[:, None] * span + labels[holders]).ravel()
    order = np.argsort(keys, kind="stable")
    distinct, starts, counts = np.unique(keys[order], return_index=True, return_counts=True)
    wanted = block * span + labels[dst]
    which = np.searchsorted(distinct, wanted).clip(max=len(distinct) - 1)
    found = distinct[which] == wanted
    first = starts[which[found]]
    count = counts[which[found]]
    src = np.full(len(block), -1)
    src[found] = holders.ravel()[order[first + place_among_equals(first) % count]]
    return src
