"""PCIe trees from how far apart each two devices are, which is all that the GPU tools print."""

import itertools
from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeAlias

from meshsim.topology.servers import Part

# From the nearest to the farthest: one switch, several, a host bridge, a socket, two sockets.
PCIE_LEVELS = ("PIX", "PXB", "PHB", "NODE", "SYS")
_IN_THE_CPU = ("phb", "node")

Level: TypeAlias = Callable[[int | str, int | str], str | None]


class _Branch(NamedTuple):
    ends: list[int | str]
    part: Part


def _hub(name: str, branches: Sequence[_Branch], bandwidth: float) -> _Branch:
    ends = [end for branch in branches for end in branch.ends]
    return _Branch(ends, Part(name, bandwidth, tuple(branch.part for branch in branches)))


def sockets_of(ends: Sequence[int | str], level: Level, bandwidth: float) -> list[Part]:
    """Join what is nearest under one hub, then those under the next level, and so on.

    `ends` are GPUs and NICs. `level` is None where a faster link hides the way over PCIe.
    """
    import networkx as nx

    def levels(first: _Branch, second: _Branch) -> set[str | None]:
        return set(itertools.starmap(level, itertools.product(first.ends, second.ends)))

    branches = [_Branch([end], Part(end, bandwidth)) for end in ends]
    for depth, name in enumerate(PCIE_LEVELS[:-1]):
        clusters: list[list[_Branch]] = []
        for branch in branches:
            joined = [branch]
            apart = []
            for cluster in clusters:
                if any(levels(branch, other) & {*PCIE_LEVELS[: depth + 1]} for other in cluster):
                    joined = cluster + joined
                else:
                    apart.append(cluster)
            clusters = [*apart, joined]
        hubs = enumerate(cluster for cluster in clusters if len(cluster) > 1)
        branches = [cluster[0] for cluster in clusters if len(cluster) == 1]
        branches += [_hub(f"{name.lower()}.{i}", cluster, bandwidth) for i, cluster in hubs]

    # What is left goes on the fewest sockets that keep apart all that are known to be apart.
    conflicts: nx.Graph[int] = nx.empty_graph(len(branches))
    pairs = itertools.combinations(range(len(branches)), 2)
    conflicts.add_edges_from((i, j) for i, j in pairs if "SYS" in levels(branches[i], branches[j]))
    socket = nx.greedy_color(conflicts, "DSATUR")
    sockets = []
    for number, colour in enumerate(dict.fromkeys(socket[i] for i in conflicts)):
        own = [branch for i, branch in enumerate(branches) if socket[i] == colour]
        is_cpu = len(own) == 1 and str(own[0].part.name).split(".")[0] in _IN_THE_CPU
        sockets.append(own[0].part if is_cpu else _hub(f"socket.{number}", own, bandwidth).part)
    return sockets
