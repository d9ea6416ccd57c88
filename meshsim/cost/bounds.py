"""A time that no algorithm can beat: some bytes must cross each cut through the network."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

import numpy as np

from meshsim.cost.placement import Placement
from meshsim.errors import name_ranks
from meshsim.schedules.goal import Goal
from meshsim.support.caches import remember
from meshsim.topology.cuts import narrow_cuts
from meshsim.topology.network import Floats, Ints
from meshsim.topology.parts import hierarchy_of, network_of


class Bound(NamedTuple):
    seconds_per_byte: float
    reason: str


class _Partition(NamedTuple):
    region: Ints  # by node, or -1 for a switch that is in none
    name: Callable[[int], str]  # of a region
    plural: str


def lower_bound(goal: Goal, placement: Placement) -> Bound:
    best = Bound(0.0, "nothing has to move")
    for partition in _partitions(goal, placement) if goal.collective != "barrier" else ():
        for bound in _bounds(goal, placement, partition):
            if bound.seconds_per_byte > best.seconds_per_byte * (1 + 1e-9):
                best = bound
    return best


def _partitions(goal: Goal, placement: Placement) -> Iterator[_Partition]:
    """Devices, hosts, what is below each tier of switches, and the two sides of narrow cuts."""
    topology = placement.topology
    network = network_of(placement.topology)
    nodes = np.arange(len(network.names))
    own = np.where(nodes < network.devices, nodes, -1)
    yield _Partition(own, lambda device: f"device {network.names[device]}", "devices")
    if network.host[placement.groups].min() >= 0:
        yield _Partition(network.host, lambda host: f"host {network.host_names[host]}", "hosts")

    def of_ranks(region: Ints, plural: str) -> _Partition:
        ranks = region[: network.devices]
        return _Partition(region, lambda i: name_ranks(np.flatnonzero(ranks == i).tolist()), plural)

    for level in hierarchy_of(topology)[1:]:
        yield of_ranks(level, "parts of a tier")
    root = int(placement.groups[0, goal.root])
    cuts = partial(narrow_cuts, network, placement.members, root)
    for side in remember(placement.memo, (narrow_cuts, root), cuts):
        yield of_ranks(side.astype(np.int64), "sides of a cut")


def _bounds(goal: Goal, placement: Placement, partition: _Partition) -> Iterator[Bound]:
    network = network_of(placement.topology)
    region = partition.region
    regions = region[placement.groups]
    count = int(region.max()) + 1
    border = region[network.tail] != region[network.head]
    inward, outward = (
        np.bincount(region[end[border]] + 1, network.bandwidth[border], count + 1)[1:]
        for end in (network.head, network.tail)
    )
    needs = _needs(goal, regions, count)
    for direction, need, bandwidth in zip(
        ("into", "out of"), needs, (inward, outward), strict=True
    ):
        seconds = np.divide(need, bandwidth, out=np.zeros(count), where=need > 0)
        name = partition.name(int(seconds.argmax()))
        yield Bound(float(seconds.max()), f"the bandwidth {direction} {name}")
    unaided = np.isin(region[network.reduces], regions).all()
    if goal.collective == "all_reduce" and unaided and needs[0].any():
        # With no help from a switch, c regions must receive 2 (c - 1) rows between them.
        rows = 2 * (needs[0].sum() - np.count_nonzero(np.ptp(regions, axis=1)))
        seconds_per_byte = float(rows / inward[needs[0] > 0].sum())
        yield Bound(seconds_per_byte, f"the bandwidth into all {partition.plural}")


def _needs(goal: Goal, regions: Ints, count: int) -> tuple[Floats, Floats]:
    """By region, the rows that must enter it and leave it, for all groups together."""
    n = goal.ranks
    if goal.collective in ("send_recv", "permute"):
        dst, src = np.array(list(goal.sender_to.items()), np.int64).reshape(-1, 2).T
        crosses = regions[:, src] != regions[:, dst]
        arrive, leave = (
            np.bincount(regions[:, end][crosses], minlength=count) for end in (dst, src)
        )
        return arrive.astype(float), leave.astype(float)
    keys, members = np.unique(
        np.arange(len(regions))[:, None] * count + regions, return_counts=True
    )
    group, region = np.divmod(keys, count)
    has_root = regions[group, goal.root] == region
    inside = members / n
    outside = 1 - members / n
    spreading = {
        "all_reduce": (1, 1),
        "all_to_all": (members * outside, members * outside),
        "all_gather": (outside, inside),
        "broadcast": (~has_root, has_root),
        "scatter": (inside * ~has_root, outside * has_root),
    }
    reverse = {"reduce_scatter": "all_gather", "reduce": "broadcast", "gather": "scatter"}
    needs = spreading.get(goal.collective) or spreading[reverse[goal.collective]][::-1]
    arriving, leaving = (np.bincount(region, need * (members < n), count) for need in needs)
    return arriving.astype(float), leaving.astype(float)
