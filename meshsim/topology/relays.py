"""Leaving a node by a neighbour's NIC.

A GPU on an NVLink switch forwards nothing by itself, but its library can hand a message to a
neighbour. It does so to stay on the target's rail, which NCCL calls PXN, and when its own NIC has
failed. Either way a route has up to three legs: over NVLink, over the network, and over NVLink.
"""

from collections.abc import Iterator

import numpy as np

from meshsim.topology.levels import joined
from meshsim.topology.network import Flags, Floats, Ints, Network, ShortInts
from meshsim.topology.routing import Router, pairs_of
from meshsim_kernels.routes import Routes


def _lowest_neighbour(network: Network, links: Flags, label: ShortInts) -> ShortInts:
    """By node, the lowest label at the end of one of these links, or -1."""
    lowest = np.full(len(network.names), -1, np.int32)
    # Read as unsigned, -1 is above every label.
    found = label[network.head[links]].view(np.uint32)
    np.minimum.at(lowest.view(np.uint32), network.tail[links], found)
    return lowest


def _on_the_network(direct: Router) -> Flags:
    """By node, whether it is a device in the largest part that the network holds together."""
    network = direct.network
    untried = np.zeros(len(network.names), bool)
    untried[network.head[network.is_kind("network")]] = True
    untried[: network.devices] = False
    best = np.zeros_like(untried)
    while untried.any() and 2 * best.sum() < network.devices:
        switch = int(np.flatnonzero(untried)[-1])
        reached = direct.reached_from(switch)
        untried &= ~reached
        untried[switch] = False
        reached[network.devices :] = False
        if reached.sum() > best.sum():
            best = reached
    return best


def _trays(star: ShortInts, host: Ints) -> ShortInts:
    """By node, a number for its pair of NVLink switch and host, and 0 if it has no such switch."""
    tray = np.zeros_like(star)
    devices = np.flatnonzero(star >= 0)
    keys = star[devices] * np.int64(len(star)) + host[devices] + 1
    ordered = np.sort(keys, kind="stable")  # they mostly are in order, and then this is quick
    tray[devices] = np.searchsorted(ordered, keys) + 1
    return tray


class Neighbours:
    """Who can stand in for whom. Arrays are by node, with -1 for none.

    A *tray* is the devices that share both a host and an NVLink switch. Its *door* onto a leaf is
    the first of them whose NIC is on that leaf.
    """

    def __init__(self, direct: Router) -> None:
        network = direct.network
        nodes = np.arange(len(network.names), dtype=np.int32)
        switches = np.where(nodes < network.devices, -1, nodes)
        own = network.tail < network.devices
        self.star = _lowest_neighbour(network, network.is_kind("nvlink") & own, switches)
        leaf_of_nic = _lowest_neighbour(network, network.is_kind("network"), switches)
        self.leaf = _lowest_neighbour(network, network.is_kind("pcie") & own, leaf_of_nic)
        self._tray = _trays(self.star, network.host)
        doors = np.flatnonzero((self.leaf >= 0) & (self.star >= 0))
        self._keys, first = np.unique(self._key(doors, self.leaf[doors]), return_index=True)
        doors = doors[first]
        self._doors = doors
        # A pod is the leaves that trays join, so no relay leads from one pod to another.
        same_tray = np.diff(self._tray[doors]) == 0
        leaves = self.leaf[doors]
        pods = joined(nodes, leaves[:-1][same_tray], leaves[1:][same_tray])
        self.has_rails = bool(same_tray.any())
        self.pod = np.append(pods, np.int32(-1))[self.leaf]
        self._reached = _on_the_network(direct)
        has_help = np.zeros(len(nodes) + 1, bool)
        has_help[self.star[self._reached]] = True
        self.stranded: Flags = ~self._reached & has_help[self.star] & (self.star >= 0)

    def _key(self, device: Ints, leaf: ShortInts | int) -> Ints:
        return np.asarray(self._tray[device] * np.int64(len(self.leaf) + 1) + leaf + 1)

    def door(self, device: Ints, peer: Ints) -> Ints:
        """The device, or one in its tray, whose NIC is on the peer's leaf."""
        leaf = self.leaf[peer]
        keys = self._key(device, leaf)
        place = np.searchsorted(self._keys, keys)
        found = np.append(self._keys, -1)[place] == keys
        door = np.where(found, np.append(self._doors, -1)[place], -1)
        return np.where((self.leaf[device] == leaf) & (leaf >= 0), device, door)

    def each_door(self, devices: Ints) -> Iterator[tuple[Ints, ShortInts]]:
        """In turns: which of the devices have a further door, and the leaf that it opens onto."""
        first = np.searchsorted(self._keys, self._key(devices, -1))
        stop = np.searchsorted(self._keys, self._key(devices, len(self.leaf)))
        for turn in range(int((stop - first).max(initial=0))):
            which = np.flatnonzero(first + turn < stop)
            yield which, self.leaf[self._doors[first[which] + turn]]

    def stand_in(self, device: Ints, peer: Ints) -> Ints:
        """For a stranded device, a neighbour that is not. They take its peers in turn."""
        chosen = device.copy()
        for each in np.unique(device[self.stranded[device]]).tolist():
            near = np.flatnonzero(self._reached & (self.star == self.star[each]))
            nearest = near[self._tray[near] == self._tray[each]]
            near = nearest if len(nearest) else near
            chosen[device == each] = near[peer[device == each] % len(near)]
        return chosen


class RelayRouter(Router):
    """Picks the devices at which a message leaves and enters, and has `direct` route each leg."""

    def __init__(self, direct: Router, neighbours: Neighbours, pxn: bool) -> None:
        super().__init__(direct.network, direct.bundles)
        self.direct = direct
        self._near = neighbours
        self._pxn = pxn
        self.stranded = neighbours.stranded
        self.batch = direct.batch
        self._any_stranded = self.stranded.any()

    def _relayed(self, pairs: Ints) -> Ints:
        """The rows that may need a neighbour."""
        near = self._near
        src, dst = pairs.T
        pod = near.pod.take(pairs)
        rows = np.flatnonzero(pod[:, 0] == pod[:, 1]) if self._pxn else src[:0]
        rows = rows[near.leaf[src[rows]] != near.leaf[dst[rows]]]
        if self._any_stranded:
            rows = np.union1d(rows, np.flatnonzero(self.stranded[pairs].any(axis=1)))
        src, dst = src[rows], dst[rows]
        apart = (near.star[src] != near.star[dst]) | (near.star[src] < 0)
        return np.asarray(rows[apart & (np.maximum(src, dst) < self.network.devices)])

    def stops(self, pairs: Ints) -> Ints:
        """For each pair, a row: the source, where it leaves and enters, and the destination."""
        near = self._near
        stops = pairs[:, [0, 0, 1, 1]]
        rows = self._relayed(pairs)
        src, dst = pairs[rows].T
        way_out = near.door(src, dst)
        stops[rows, 1] = np.where(way_out >= 0, way_out, src)
        lost = (self.stranded[src] | self.stranded[dst]) & (way_out < 0)
        rows, src, dst = rows[lost], src[lost], dst[lost]
        way_in = near.door(dst, src)
        stops[rows, 1] = np.where(way_in >= 0, src, near.stand_in(src, dst))
        stops[rows, 2] = np.where(way_in >= 0, way_in, near.stand_in(dst, src))
        return stops

    def routes(self, pairs: Ints) -> Routes:
        if not len(self._relayed(pairs)):
            return self.direct.routes(pairs)
        stops = self.stops(pairs)
        used = stops[:, :-1] != stops[:, 1:]
        used[:, 1] = True
        legs = self.direct.routes(pairs_of(stops[:, :-1][used], stops[:, 1:][used]))
        first = np.append(0, np.cumsum(used.sum(axis=1)))
        latency = np.add.reduceat(legs.latency, first[:-1])
        return legs._replace(starts=legs.starts[first], latency=latency)

    def _in_aggregate(self, groups: Ints) -> tuple[Floats, float] | None:
        """Route as if nothing were relayed, and then move what is."""
        whole = ~self.stranded[groups].any(axis=1)
        parts = [groups[whole], *(row[~self.stranded[row]][None] for row in groups[~whole])]
        load = np.zeros(len(self.bandwidth))
        for part in parts:
            if not part.size:
                continue
            if (found := self.direct._in_aggregate(part)) is None:
                return None
            load += found[0]
            if self._pxn:
                for pairs, amounts in self._off_rail(part):
                    load += self.loads(self.routes(pairs), amounts)
                    load -= self.loads(self.direct.routes(pairs), amounts)
        for row in groups[~whole]:
            lost = self.stranded[row]
            for device in row[lost]:
                pairs = np.vstack([pairs_of(device, row), pairs_of(row[~lost], device)])
                load += self.loads(self.routes(pairs), np.ones(len(pairs)))
        return np.where(load > 1e-9, load, 0.0), self._longest_latency(groups)

    def _off_rail(self, groups: Ints) -> Iterator[tuple[Ints, Floats]]:
        """From each member to one peer on each of its tray's leaves, and how many are on it.

        The routes to the peers on one leaf differ only past that leaf, where PXN changes nothing.
        """
        near = self._near
        span = np.int64(len(self._near.leaf) + 1)
        in_pod = np.sort(near.pod[groups] * span + near.leaf[groups], axis=1)
        has_rails = (np.diff(in_pod // span) == 0) & (np.diff(in_pod) != 0)
        members = groups[has_rails.any(axis=1)].ravel()
        group = np.arange(len(members)) // groups.shape[1] * span + 1
        leaves, on_leaf = np.unique(group + near.leaf[members], return_inverse=True)
        keys = on_leaf * span + near.star[members] + 1
        order = np.argsort(keys)
        keys = keys[order]
        bounds = np.append(0, np.cumsum(np.bincount(on_leaf)))
        for which, door in near.each_door(members):
            leaf = np.minimum(np.searchsorted(leaves, group[which] + door), len(leaves) - 1)
            is_used = leaves[leaf] == group[which] + door
            src = members[which[is_used]]
            leaf = leaf[is_used]
            mine = leaf * span + near.star[src] + 1
            over_nvlink = np.searchsorted(keys, mine, "right") - np.searchsorted(keys, mine)
            # They are in order of NVLink switch, so the first or the last is on another.
            first = members[order[bounds[leaf]]]
            last = members[order[bounds[leaf + 1] - 1]]
            peer = np.where(near.star[first] == near.star[src], last, first)
            yield pairs_of(src, peer), (np.diff(bounds)[leaf] - over_nvlink).astype(float)


def with_relays(direct: Router, pxn: bool) -> Router:
    """The router, behind relays if any message needs one."""
    if not {"network", "nvlink"} <= set(direct.network.kind_names):
        return direct
    near = Neighbours(direct)
    is_needed = (pxn and near.has_rails) or near.stranded.any()
    return RelayRouter(direct, near, pxn) if is_needed else direct
