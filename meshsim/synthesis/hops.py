"""The network as a schedule can use it.

A schedule cannot choose its routes, only who sends to whom. So each ordered pair of ranks is one
*hop*, which loads the links of its route. Switches, tied paths, dead links and the other groups
of a mesh are all in those loads, and nothing else in this package knows of them.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from meshsim.cost import library_overheads
from meshsim.cost.placement import Placement
from meshsim.cost.prices import Overheads
from meshsim.cost.schedule_summary import ScheduleSummary
from meshsim.topology.levels import joined
from meshsim.topology.network import Flags, Floats, Ints, Network
from meshsim.topology.routing import pairs_of
from meshsim_kernels.routes import Routes

# A message that runs through other ranks saves a step. Among more ranks than this, such messages
# are slow to route, and they tie the rates of all links together, so `simulate` takes minutes.
FEW_RANKS = 32


@dataclass(frozen=True, eq=False)
class Hops:
    """Arrays are by hop."""

    ranks: int
    src: Ints
    dst: Ints
    seconds: Any  # a sparse matrix: by hop and link, the time that one byte takes
    latency: Floats
    is_direct: Flags  # whether some of its bytes pass through no other rank

    @cached_property
    def between(self) -> Ints:
        """By sender and receiver, the hop; -1 on the diagonal."""
        between = np.full((self.ranks, self.ranks), -1)
        between[self.src, self.dst] = np.arange(len(self.src))
        return between

    @cached_property
    def usable(self) -> Flags:
        """By sender and receiver, whether its route is known and a schedule may use it."""
        is_routed = self.is_direct[self.between] | (self.ranks <= FEW_RANKS)
        return np.asarray((self.between >= 0) & is_routed)

    def routes(self, nbytes: float) -> Routes:
        """For the kernels: the seconds that a chunk of this size takes on each link."""
        starts = self.seconds.indptr.astype(np.int64)
        links = self.seconds.indices.astype(np.int64)
        return Routes(starts, links, self.seconds.data * nbytes, self.latency)

    def load(self, chunks: Floats | Ints, nbytes: float) -> Floats:
        """By link, the seconds for so many chunks on each hop."""
        return np.asarray(self.seconds.T @ chunks * nbytes)


def hops_of(placement: Placement, like: ScheduleSummary) -> Hops:
    """On a machine, its library slows the hops as it would those of the schedule `like`."""
    from scipy import sparse  # slow to import, and only needed here

    n = placement.ranks
    groups = placement.groups
    router = placement.router
    src, dst = np.nonzero(~np.eye(n, dtype=bool))
    is_routed = _neighbours(router.network, groups[0])[src, dst] | (n <= FEW_RANKS)
    pairs = pairs_of(groups.T[src], groups.T[np.where(is_routed, dst, src)])
    routes = placement.routes(pairs)
    links, shares = routes.links[: routes.starts[-1]], routes.shares[: routes.starts[-1]]
    hop, group = np.divmod(np.repeat(np.arange(len(pairs)), np.diff(routes.starts)), len(groups))

    enters_rank = np.isin(router.network.head[router.narrowest_link], groups[0])
    ranks_entered = np.bincount(hop, shares * enters_rank[links] * (group == 0), len(src))

    overheads = Overheads(None, np.ones(len(like.kinds)))
    if known := placement.topology.calibration:
        overheads = library_overheads.overheads_in_bulk(known, like)
    speed = router.bandwidth * overheads.efficiency[router.kind]
    is_remote = placement.leaves_host(pairs)
    latency = routes.latency + np.where(is_remote, overheads.remote_hop, overheads.hop)
    seconds = sparse.csr_array((shares / speed[links], (hop, links)), (len(src), len(speed)))
    slowest = latency.reshape(len(src), -1).max(axis=1)
    is_direct = is_routed & (ranks_entered < 2 - 1e-9)
    return Hops(n, src, dst, _limiting_links(seconds), slowest, is_direct)


def _neighbours(network: Network, members: Ints) -> Flags:
    """By two members, whether some path joins them that passes through no third."""
    nodes = np.arange(len(network.names))
    rank = np.full(len(nodes), -1)
    rank[members] = np.arange(len(members))
    outside = (rank[network.tail] < 0) & (rank[network.head] < 0)
    part = joined(nodes, network.tail[outside], network.head[outside])
    near = np.zeros((len(members), len(members)), bool)
    ends = np.append(network.tail, network.head), np.append(network.head, network.tail)
    own, other = (end[rank[ends[0]] >= 0] for end in ends)
    near[rank[own[rank[other] >= 0]], rank[other[rank[other] >= 0]]] = True
    for each in np.unique(part[other[rank[other] < 0]]):
        around = np.unique(rank[own[part[other] == each]])
        near[np.ix_(around, around)] = True
    return near


def _limiting_links(seconds: Any) -> Any:
    """Of links that always carry bytes in proportion, like a NIC and its slot, keep the slowest."""
    total = seconds.sum(axis=0)
    used = np.flatnonzero(total > 0)
    used = used[np.argsort(-total[used], kind="stable")]
    fingerprint = (np.random.default_rng(0).random(seconds.shape[0]) @ seconds)[used] / total[used]
    kept = used[np.unique(fingerprint.round(12), return_index=True)[1]]
    return seconds[:, np.sort(kept)]
