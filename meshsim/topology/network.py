"""A network as arrays, which is how it stays fast at 100,000 devices, and a way to wire one up."""

import hashlib
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass, fields, replace
from functools import cached_property
from typing import Any, NamedTuple, TypeAlias, TypeVar

import numpy as np
from numpy.typing import ArrayLike, NDArray

from meshsim.errors import FormatError, TopologyError, whole_number
from meshsim.topology.device import DEFAULT_TYPE, DeviceType
from meshsim.topology.names import Names, Numbered
from meshsim.units import Quantity, format_bandwidth, parse_bandwidth, parse_time

Ints: TypeAlias = NDArray[np.int64]
ShortInts: TypeAlias = NDArray[np.int32]  # for the largest arrays that are kept
Floats: TypeAlias = NDArray[np.float64]
Flags: TypeAlias = NDArray[np.bool_]
Label = TypeVar("Label", bound=Hashable)

MAX_DEVICES = 2**20
MAX_EDGES = 2**24


class Link(NamedTuple):
    """One direction of an edge.

    Attributes:
        src: The name of the graph node that it leaves.
        dst: The name of the one that it enters.
        kind: "link", "nvlink", "pcie", "network", "ici", or what a graph called it.
        bandwidth: Bytes a second, in this direction.
    """

    src: Hashable
    dst: Hashable
    kind: str
    bandwidth: float

    def __str__(self) -> str:
        return f"{self.src} -> {self.dst} ({self.kind}, {format_bandwidth(self.bandwidth)})"


class Cable(NamedTuple):
    """The properties of an edge."""

    bandwidth: float
    latency: float
    kind: str


def cable(bandwidth: Quantity, latency: Quantity, kind: str = "link", what: str = "") -> Cable:
    """Read the properties of an edge, naming `what` if they are bad."""
    try:
        return Cable(parse_bandwidth(bandwidth), parse_time(latency), str(kind))
    except FormatError as error:
        raise TopologyError(f"{what or kind}: {error}") from None


def device_count(value: object, what: str = "the number of devices") -> int:
    """A count from 1 to the limit on devices."""
    return whole_number(value, what, TopologyError, 1, MAX_DEVICES)


def codes_of(labels: Iterable[Label | None]) -> tuple[Ints, tuple[Label, ...]]:
    """Number the labels in order of appearance, and None as -1."""
    seen: dict[Label, int] = {}
    codes = [-1 if label is None else seen.setdefault(label, len(seen)) for label in labels]
    return np.array(codes, np.int64), tuple(seen)


def place_among_equals(keys: Ints) -> Ints:
    """How many equal keys come before each.

    >>> place_among_equals(np.array([7, 3, 7, 7, 3])).tolist()
    [0, 0, 1, 2, 1]
    """
    order = np.argsort(keys, kind="stable")
    places = np.empty_like(order)
    places[order] = np.arange(len(keys)) - np.searchsorted(keys[order], keys[order])
    return places


def within_edge_limit(edges: int) -> None:
    if edges > MAX_EDGES:
        raise TopologyError(f"that would take {edges:,} edges, and the limit is {MAX_EDGES:,}.")


@dataclass(frozen=True, eq=False)
class Network:
    """Nodes and directed links. Devices come first, so a device's index is its rank.

    If the network is duplex, links 2e and 2e + 1 are the two directions of edge e.
    """

    names: Sequence[Hashable]
    host: Ints  # by node, an index into host_names or -1
    forwards: Flags
    reduces: Flags
    device_type: Ints  # by device, an index into device_types
    tail: Ints  # by link
    head: Ints
    bandwidth: Floats
    latency: Floats
    kind: Ints | ShortInts  # an index into kind_names
    host_names: tuple[Hashable, ...]
    device_types: tuple[DeviceType, ...]
    kind_names: tuple[str, ...]
    duplex: bool
    torus: tuple[tuple[int, bool], ...]  # (extent, wraps) of each dimension, if it is one
    slowed_from: Floats | None = None  # by link, its bandwidth as built, if any is degraded

    # Where it is known that each block of this many devices is wired like the first, and that the
    # traffic within one has links of its own. It is no field, so a changed copy does not have it.
    pod_size = 0

    def with_pods_of(self, devices: int) -> "Network":
        network = replace(self)
        network.__dict__.update(pod_size=devices)
        return network

    @property
    def nominal(self) -> Floats:
        """By link, its bandwidth as built."""
        return self.bandwidth if self.slowed_from is None else self.slowed_from

    def at_bandwidth(self, bandwidth: Floats, nominal: Floats) -> "Network":
        """The same links at other speeds. It remembers how fast the slower ones were built."""
        slowed_from = np.maximum(nominal, bandwidth) if (nominal > bandwidth).any() else None
        return replace(self, bandwidth=bandwidth, slowed_from=slowed_from)

    @property
    def devices(self) -> int:
        return len(self.device_type)

    @cached_property
    def index(self) -> dict[Hashable, int]:
        """The index of each node, by name."""
        return {name: index for index, name in enumerate(self.names)}

    @cached_property
    def digest(self) -> bytes:
        """Equal for networks with the same nodes and links in the same order."""
        digest = hashlib.blake2b()
        for field in fields(self):
            value = self.kind.astype(int) if field.name == "kind" else getattr(self, field.name)
            content = value.tobytes() if isinstance(value, np.ndarray) else repr(value).encode()
            digest.update(content)
        return digest.digest()

    def kind_code(self, name: str) -> int:
        """What `kind` has for links of that kind, or -1 if there are none."""
        return self.kind_names.index(name) if name in self.kind_names else -1

    def is_kind(self, name: str) -> Flags:
        """Which links are of that kind."""
        return np.asarray(self.kind == self.kind_code(name))

    def with_links(self, kept: Flags) -> "Network":
        """The same nodes with only some of the links."""
        columns: dict[str, Any] = {
            name: getattr(self, name)[kept] for name in ("tail", "head", "bandwidth", "latency")
        }
        kind, names = codes_of(self.kind_names[kind] for kind in self.kind[kept].tolist())
        network = replace(self, **columns, kind=kind, kind_names=names)
        return network.at_bandwidth(network.bandwidth, self.nominal[kept])

    def link(self, index: int) -> Link:
        src, dst = self.names[self.tail[index]], self.names[self.head[index]]
        return Link(src, dst, self.kind_names[self.kind[index]], float(self.bandwidth[index]))

    @cached_property
    def domain(self) -> Ints:
        """By device, its host, but with hosts that share an NVLink switch counted as one."""
        hosts = self.host[: self.devices]
        spokes = self.is_kind("nvlink") & (self.tail < self.devices) & (self.head >= self.devices)
        device, switch = self.tail[spokes], self.head[spokes]
        lowest = np.full(len(self.names), len(self.host_names))
        np.minimum.at(lowest, switch, hosts[device])
        domain = hosts.copy()
        np.minimum.at(domain, device, lowest[switch])
        return domain


class Wiring:
    """Builds a duplex network: first its devices, then switches and edges in bulk."""

    def __init__(
        self,
        devices: int,
        device_type: DeviceType = DEFAULT_TYPE,
        host: ArrayLike = -1,
        forwards: bool = True,
    ) -> None:
        if not isinstance(device_type, DeviceType):
            raise TopologyError(f"device_type must be a DeviceType, not {device_type!r}.")
        self.devices = np.arange(device_count(devices))
        self._device_type = device_type
        self._names: list[Sequence[Hashable] | Numbered] = []
        self._node_count = 0
        self._taken: set[str] = set()
        self._nodes: list[tuple[NDArray[Any], ...]] = []
        self._edges: list[tuple[Sequence[Ints], Cable]] = []
        self._edge_count = 0
        self._add_nodes(range(devices), len(self.devices), host, forwards, False)

    def _add_nodes(
        self, names: Sequence[Hashable] | Numbered, count: int, *columns: ArrayLike
    ) -> Ints:
        self._nodes.append(tuple(np.broadcast_to(column, count) for column in columns))
        self._names.append(names)
        self._node_count += count
        return np.arange(self._node_count - count, self._node_count)

    def _require_free(self, names: Sequence[str]) -> None:
        if not self._taken.isdisjoint(names):
            twice = next(name for name in names if name in self._taken)
            raise TopologyError(f"two switches or NICs would be named {twice!r}. Rename one.")

    def switches(self, names: Sequence[str], host: ArrayLike = -1, reduces: bool = False) -> Ints:
        """Add switches, and return their indices."""
        self._require_free(names)
        self._taken.update(names)
        return self._add_nodes(tuple(names), len(names), host, True, bool(reduces))

    def numbered_switches(self, names: Numbered, host: ArrayLike, reduces: bool = False) -> Ints:
        """As `switches`, for those of which there may be a million."""
        return self._add_nodes(names, names.rows * (names.columns or 1), host, True, bool(reduces))

    def connect(self, first: ArrayLike, second: ArrayLike, properties: Cable) -> None:
        """Add an edge for each pair of nodes that the two arrays broadcast to.

        The arrays are not copied, so they must not change before `network` is called.
        """
        ends = np.broadcast_arrays(first, second)
        self._edge_count += ends[0].size
        within_edge_limit(self._edge_count)
        if ends[0].size:
            self._edges.append((ends, properties))

    def network(self, torus: tuple[tuple[int, bool], ...] = ()) -> Network:
        for block in self._names:
            if isinstance(block, Numbered) and any(n.startswith(block.prefix) for n in self._taken):
                self._require_free(block.names())
        host, forwards, reduces = map(np.concatenate, zip(*self._nodes, strict=True))
        counts = np.array([2 * ends[0].size for ends, _ in self._edges], np.int64)
        tail, head = np.empty(counts.sum(), np.int64), np.empty(counts.sum(), np.int64)
        done = 0
        for (first, second), _ in self._edges:
            links = slice(done, done + 2 * first.size)
            done = links.stop
            np.stack([first, second], axis=-1, out=tail[links].reshape(*first.shape, 2))
            np.stack([second, first], axis=-1, out=head[links].reshape(*first.shape, 2))
        cables = [properties for _, properties in self._edges]
        kinds = tuple(dict.fromkeys(each.kind for each in cables))
        return Network(
            names=Names(self._names, self._node_count),
            host=host,
            forwards=forwards,
            reduces=reduces,
            device_type=np.zeros(len(self.devices), np.int64),
            tail=tail,
            head=head,
            bandwidth=np.repeat(np.array([each.bandwidth for each in cables], float), counts),
            latency=np.repeat(np.array([each.latency for each in cables], float), counts),
            kind=np.repeat(np.array([kinds.index(each.kind) for each in cables], np.int32), counts),
            host_names=tuple(range(int(host.max()) + 1)),
            device_types=(self._device_type,),
            kind_names=kinds,
            duplex=True,
            torus=torus,
        )
