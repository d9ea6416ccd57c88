"""Cuts through a network that may be narrow. Each is, by node, whether it is on the first side."""

from collections.abc import Iterator

import numpy as np

from meshsim.topology.network import Flags, Floats, Ints, Network

# Past these, only levels and the halves of a torus are tried.
MAX_DEVICES_SEARCHED = 128
MAX_LINKS_SEARCHED = 8192


def narrow_cuts(network: Network, members: Ints, root: int) -> list[Flags]:
    """Candidates for the cut that holds up a collective among these devices most."""
    return list({side.tobytes(): side for side in _cuts(network, members, root)}.values())


def _cuts(network: Network, members: Ints, root: int) -> Iterator[Flags]:
    nodes = np.arange(len(network.names))
    extents = [extent for extent, _ in network.torus]
    if extents:  # halve the members along each axis of a torus
        for coordinate in np.unravel_index(nodes, extents):
            yield coordinate <= (coordinate[members].min() + coordinate[members].max() - 1) // 2
    if not 1 < len(members) <= MAX_DEVICES_SEARCHED or len(network.tail) > MAX_LINKS_SEARCHED:
        return
    ends = network.tail, network.head
    for tail, head in [ends] if network.duplex else [ends, ends[::-1]]:
        flows = _Flows(tail, head, network.bandwidth, len(nodes))
        for member in members[members != root]:
            yield flows.minimum_cut(np.where(nodes == root, np.inf, 0), member)
        yield from _most_crowded(flows, np.isin(nodes, members), [root])
        yield from _most_crowded(flows, np.isin(nodes, members), members.tolist())
    yield from _sweep(network, members)


class _Flows:
    """Maximum flows on a network whose bandwidths are scaled to add up to 1."""

    def __init__(self, tail: Ints, head: Ints, bandwidth: Floats, nodes: int) -> None:
        self.tail = tail
        self.head = head
        self.nodes = nodes
        self.capacity = bandwidth / bandwidth.sum()

    def width(self, side: Flags) -> float:
        return float(self.capacity[side[self.tail] & ~side[self.head]].sum())

    def minimum_cut(self, supply: Floats, sink: int) -> Flags:
        """The side of the sources, when each node has so much to send to the sink."""
        from scipy import sparse  # slow to import, and only needed here

        source = self.nodes
        nodes = np.arange(self.nodes)
        ends = np.append(self.tail, np.full(self.nodes, source)), np.append(self.head, nodes)
        # SciPy takes whole numbers. Rounding can only pick another cut, which is a bound too.
        whole = np.ceil(np.append(self.capacity, np.minimum(supply, 2)) * 2**28).astype(np.int32)
        graph = sparse.csr_array((whole, ends), shape=(source + 1, source + 1))
        spare = graph - sparse.csgraph.maximum_flow(graph, source, sink).flow
        return np.isin(nodes, sparse.csgraph.breadth_first_order(spare > 0, source)[0])


def _most_crowded(flows: _Flows, is_member: Flags, sinks: list[int]) -> Iterator[Flags]:
    """Cuts with ever less bandwidth for each member behind them, by Dinkelbach's method.

    If every member cannot send at the best rate so far, a minimum cut shows a lower one.
    """
    rate = np.inf
    for sink in sinks:
        senders = is_member & (np.arange(flows.nodes) != sink)
        while True:
            side = flows.minimum_cut(np.where(senders, rate, 0), sink)
            behind = np.count_nonzero(side & senders)
            if not behind or flows.width(side) / behind >= rate * (1 - 1e-9):
                break
            rate = flows.width(side) / behind
            yield side


def _sweep(network: Network, members: Ints) -> Iterator[Flags]:
    """Cuts along the Fiedler vector. An all-to-all's narrowest is NP-hard to find, and is near."""
    nodes = len(network.names)
    if nodes > 4 * MAX_DEVICES_SEARCHED:
        return
    joined = np.zeros((nodes, nodes))
    np.add.at(joined, (network.tail, network.head), network.bandwidth / network.bandwidth.max())
    joined += joined.T
    along = np.linalg.eigh(np.diag(joined.sum(axis=1)) - joined)[1][:, 1]
    for threshold in np.unique(along)[1:]:
        if 0 < np.count_nonzero(along[members] < threshold) < len(members):
            yield along < threshold
