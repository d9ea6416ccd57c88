"""What one rank's nodes mean, and the order in which they can run."""

from collections import Counter, defaultdict
from collections.abc import Hashable, Iterator
from functools import lru_cache

import networkx as nx

from meshsim.compute import MemoryBound
from meshsim.errors import FormatError, listing, whole_number
from meshsim.formats.chakra.messages import COLLECTIVES, OWN, Node, Type
from meshsim.units import MAX_SIZE
from meshsim.workloads.actions import DELAY, Action, AtPeak, Communicate, Compute
from meshsim.workloads.storage import action_from_json

_ONLY_LAUNCH = "These collective nodes are the CPU's, and count as the host's time"
_NO_PEERS = "With one rank, these keep their recorded time. To price them, say how many ranks ran"
_TOO_LITTLE = "These transfers lack a kind, a size or a peer, and keep their recorded time"
_NO_DURATION = "These have no duration, and take their FLOPs at bfloat16's peak, then their bytes"
_CIRCULAR = "Control dependencies are left out, since these would close a circle"

_own_action = lru_cache(maxsize=2**12)(action_from_json)


class Assumptions:
    """Each with the names of the nodes that it was made for."""

    def __init__(self) -> None:
        self._names: dict[str, Counter[str]] = defaultdict(Counter)

    def add(self, assumption: str, node: Node) -> None:
        self._names[assumption][node.name.partition("(")[0][:60] or f"node {node.id}"] += 1

    def __iter__(self) -> Iterator[str]:
        return (f"{assumption}: {listing(names)}." for assumption, names in self._names.items())


def collective_of(node: Node) -> str:
    """Its name, or "" if the node is none or does not say enough to be priced."""
    given = node.attributes
    if node.type != Type.COLLECTIVE or given.get("is_cpu_op"):
        return ""
    name = dict(enumerate(COLLECTIVES)).get(given.get("comm_type", -1), "")
    return name if "comm_size" in given or name == "barrier" else ""


def size_of(node: Node) -> int:
    return whole_number(node.attributes.get("comm_size", 0), "comm_size", FormatError, 0, MAX_SIZE)


def stream_of(node: Node) -> Hashable:
    """A rank's CPU does one thing at a time, and so does each stream of its GPU."""
    given = node.attributes
    if given.get("is_cpu_op"):
        return "host"
    if "stream" in given or "tid" in given:
        return "stream", given.get("stream", given.get("tid"))
    if node.type == Type.COLLECTIVE:
        return "group", given.get("pg_name")
    return "compute" if node.type == Type.COMPUTE else None


def as_written(node: Node) -> tuple[Action, float] | None:
    """The operation that `write_chakra` kept beside the node, unless that was edited since."""
    if OWN not in node.attributes:
        return None
    micros, nbytes, amount, action = str(node.attributes[OWN]).split(" ", 3)
    is_unedited = (int(micros), int(nbytes)) == (node.micros, size_of(node))
    return (_own_action(action), float(amount)) if is_unedited else None


def local_work(node: Node, assumed: Assumptions) -> tuple[Action, float]:
    """The action and the amount of a node that involves no other rank."""
    seconds = node.micros / 1e6
    given = node.attributes
    if node.type == Type.COMPUTE and (kept := as_written(node)):
        return kept
    communicates = node.type in (Type.SEND, Type.RECEIVE, Type.COLLECTIVE)
    if given.get("is_cpu_op"):
        if communicates:
            assumed.add(_ONLY_LAUNCH, node)
        return DELAY, seconds
    if communicates:
        name = collective_of(node)
        assumed.add(_NO_PEERS if name else _TOO_LITTLE, node)
        return Communicate(name or "unknown collective", seconds=seconds, moved=0), size_of(node)
    if node.type in (Type.COMPUTE, Type.MEMORY_LOAD, Type.MEMORY_STORE):
        arithmetic = AtPeak(given.get("num_ops", 0), "bfloat16")
        traffic = MemoryBound(given.get("tensor_size", 0))
        if node.type != Type.COMPUTE:
            assumed.add("These loads and stores are taken to use the device's own memory", node)
        if seconds or not (arithmetic.flops or traffic.nbytes):
            return Compute(flops=arithmetic.flops), seconds
        assumed.add(_NO_DURATION, node)
        return Compute((arithmetic, traffic), arithmetic.flops, optional=True), 1
    if node.type != Type.METADATA:
        assumed.add(f"Nodes of type {node.type} are unknown, and only take their duration", node)
    return DELAY, seconds


def in_order(nodes: list[Node], assumed: Assumptions) -> list[tuple[Node, tuple[int, ...]]]:
    """As in the file, but each after all that it depends on, and with the ids of those."""
    if len(place := {node.id: i for i, node in enumerate(nodes)}) < len(nodes):
        raise FormatError("two nodes have one id.")
    for node in nodes:
        if missing := [each for each in node.data_deps if each not in place]:
            raise FormatError(f"node {node.id} needs node {missing[0]}, which is missing.")
    # PyTorch's converter makes each operator's caller a control dependency, and leaves many out.
    for with_control in (True, False):
        after = {
            node.id: {*node.data_deps, *(i for i in node.ctrl_deps if with_control and i in place)}
            for node in nodes
        }
        order = list(place)
        if any(place[each] >= place[number] for number in order for each in after[number]):
            graph: nx.DiGraph[int] = nx.DiGraph()
            graph.add_nodes_from(after)
            graph.add_edges_from((each, number) for number in after for each in after[number])
            if not nx.is_directed_acyclic_graph(graph):
                circle = [edge[0] for edge in nx.find_cycle(graph)]
                assumed.add(_CIRCULAR, nodes[place[circle[0]]])
                continue
            order = list(nx.lexicographical_topological_sort(graph, place.__getitem__))
        return [(nodes[place[number]], tuple(sorted(after[number]))) for number in order]
    raise FormatError(f"the nodes {circle!r:.200} depend on each other in a circle.")
