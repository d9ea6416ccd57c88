"""A network to and from lists of nodes and edges with attributes, as in networkx and JSON."""

import math
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np

from meshsim.errors import TopologyError, unknown, whole_number
from meshsim.topology.device import DEFAULT_TYPE, DeviceType
from meshsim.topology.network import (
    Cable,
    Network,
    cable,
    codes_of,
    device_count,
    within_edge_limit,
)

if TYPE_CHECKING:
    import networkx as nx

Node: TypeAlias = tuple[Hashable, Mapping[str, Any]]
Edge: TypeAlias = tuple[Hashable, Hashable, Mapping[str, Any]]

# The types that each may have, and what an error calls them.
_NODE_ATTRIBUTES: dict[str, tuple[Any, str]] = {
    "type": (DeviceType, "a DeviceType"),
    "forwards": ((bool, np.bool_), "True or False"),
    "reduces": ((bool, np.bool_), "True or False"),
    "host": (Hashable, "a name"),
}


def plain_name(name: Any) -> Any:
    """A node's or host's name without NumPy's scalars, and with tuples where JSON made lists."""
    if isinstance(name, list) or type(name) is tuple:
        return tuple(map(plain_name, name))
    return name.item() if isinstance(name, np.generic) else name


def _check_node(name: Hashable, attributes: Mapping[str, Any]) -> None:
    kind = attributes.get("kind", "device")
    if kind not in ("device", "switch"):
        raise TopologyError(f"node {name!r}: {unknown('kind', kind, ['device', 'switch'])}")
    for key, (allowed, wanted) in _NODE_ATTRIBUTES.items():
        if key in attributes and not isinstance(attributes[key], allowed):
            raise TopologyError(f"node {name!r}: {key} must be {wanted}, not {attributes[key]!r}.")


def _read_edge(u: Hashable, v: Hashable, attributes: Mapping[str, Any]) -> Cable:
    what = f"edge ({u!r}, {v!r})"
    if u == v:
        raise TopologyError(f"{what} joins a node to itself. Remove it.")
    if "bandwidth" not in attributes:
        has = f" It has: {', '.join(map(str, attributes))}." if attributes else ""
        raise TopologyError(f"{what} needs a bandwidth, such as bandwidth='50GB/s'.{has}")
    latency = attributes.get("latency", 0)
    kind = attributes.get("kind", "link")
    return cable(attributes["bandwidth"], latency, kind, what)


def _degraded_from(u: Hashable, v: Hashable, attributes: Mapping[str, Any]) -> float:
    """The bandwidth that an edge had before it was degraded, or 0 if it never was."""
    if "degraded_from" not in attributes:
        return 0.0
    what = f"degraded_from of edge ({u!r}, {v!r})"
    return cable(attributes["degraded_from"], 0, what=what).bandwidth


def _read_torus(torus: Iterable[Sequence[Any]], nodes: int) -> tuple[tuple[int, bool], ...]:
    dimensions = tuple(
        (whole_number(extent, "a torus extent", TopologyError), bool(wraps))
        for extent, wraps in torus
    )
    # A graph that has gained or lost nodes is no longer the torus that it was made as.
    return dimensions if math.prod(extent for extent, _ in dimensions) == nodes else ()


def checked_network(
    nodes: Sequence[Node], edges: Sequence[Edge], duplex: bool, torus: Iterable[Sequence[Any]]
) -> Network:
    """Check every node and edge, and gather them into arrays."""
    within_edge_limit(len(edges))
    for name, attributes in nodes:
        _check_node(name, attributes)
    devices = [node for node in nodes if node[1].get("kind") != "switch"]
    device_count(len(devices))
    nodes = devices + [node for node in nodes if node[1].get("kind") == "switch"]
    index = {name: i for i, (name, _) in enumerate(nodes)}
    if len(index) < len(nodes):
        twice = next(name for i, (name, _) in enumerate(nodes) if index[name] != i)
        raise TopologyError(f"two nodes are named {twice!r}.")
    loose_ends = [end for u, v, _ in edges for end in (u, v) if end not in index]
    if loose_ends:
        raise TopologyError(f"an edge ends at the {unknown('node', loose_ends[0], index)}")

    cables = [_read_edge(*edge) for edge in edges]
    ends = np.array([(index[u], index[v]) for u, v, _ in edges], np.int64).reshape(-1, 2)
    host, host_names = codes_of(plain_name(attributes.get("host")) for _, attributes in nodes)
    device_type, device_types = codes_of(each.get("type", DEFAULT_TYPE) for _, each in devices)
    kind, kind_names = codes_of(each.kind for each in cables)
    ways = 2 if duplex else 1
    network = Network(
        names=tuple(map(plain_name, index)),
        host=host,
        forwards=np.array([each.get("forwards", True) for _, each in nodes], bool),
        reduces=np.array([each.get("reduces", False) for _, each in nodes], bool),
        device_type=device_type,
        tail=ends[:, :ways].flatten(),
        head=ends[:, ::-1][:, :ways].flatten(),
        bandwidth=np.repeat(np.array([each.bandwidth for each in cables], float), ways),
        latency=np.repeat(np.array([each.latency for each in cables], float), ways),
        kind=np.repeat(kind, ways),
        host_names=host_names,
        device_types=device_types,
        kind_names=kind_names,
        duplex=duplex,
        torus=_read_torus(torus, len(nodes)) if len(devices) == len(nodes) else (),
    )
    nominal = [_degraded_from(*edge) for edge in edges]
    return network.at_bandwidth(network.bandwidth, np.repeat(nominal, ways))


def nodes_of(network: Network) -> Iterator[tuple[Hashable, dict[str, Any]]]:
    """Each node with all its attributes."""
    columns = (network.host.tolist(), network.forwards.tolist(), network.reduces.tolist())
    for i, (name, host, forwards, reduces) in enumerate(zip(network.names, *columns, strict=True)):
        attributes = {"kind": "switch", "forwards": forwards, "reduces": reduces}
        attributes["host"] = network.host_names[host] if host >= 0 else None
        if i < network.devices:
            attributes.update(kind="device", type=network.device_types[network.device_type[i]])
        yield name, attributes


def edges_of(network: Network) -> Iterator[tuple[Hashable, Hashable, dict[str, Any]]]:
    """Each edge with all its attributes."""
    ways = 2 if network.duplex else 1
    ends = network.tail, network.head
    columns = (*ends, network.bandwidth, network.nominal, network.latency, network.kind)
    rows = zip(*(column[::ways].tolist() for column in columns), strict=True)
    for u, v, bandwidth, nominal, latency, kind in rows:
        attributes = {"bandwidth": bandwidth, "latency": latency, "kind": network.kind_names[kind]}
        if nominal > bandwidth:
            attributes["degraded_from"] = nominal
        yield network.names[u], network.names[v], attributes


def from_networkx(graph: "nx.Graph[Any]") -> Network:
    import networkx as nx  # here, because it is slow to import and most programs never need it

    if not isinstance(graph, nx.Graph):
        raise TopologyError(f"Topology takes a networkx graph, not {type(graph).__name__}.")
    nodes = list(graph.nodes(data=True))
    edges = list(graph.edges(data=True))
    return checked_network(nodes, edges, not graph.is_directed(), graph.graph.get("torus", ()))


def to_networkx(network: Network) -> "nx.Graph[Any]":
    import networkx as nx

    ends = network.tail * len(network.names) + network.head
    simple, multi = (nx.Graph, nx.MultiGraph) if network.duplex else (nx.DiGraph, nx.MultiDiGraph)
    graph: nx.Graph[Any] = simple() if len(np.unique(ends)) == len(ends) else multi()
    graph.add_nodes_from(nodes_of(network))
    graph.add_edges_from(edges_of(network))
    if network.torus:
        graph.graph["torus"] = network.torus
    return graph
