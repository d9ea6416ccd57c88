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
from meshsim.units import Quantity, format_bandwidth, parse_bandwidth, parse_time

Ints: TypeAlias = NDArray[np.int64]
Floats: TypeAlias = NDArray[np.float64]
Flags: TypeAlias = NDArray[np.bool_]
Label = TypeVar("Label", bound=Hashable)

MAX_DEVICES = 2**20
MAX_EDGES = 2**24


class Link(NamedTuple):
    """One direction of an edge."""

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

    names: tuple[Hashable, ...]
    host: Ints  # by node, an index into host_names or -1
    forwards: Flags
    reduces: Flags
    device_type: Ints  # by device, an index into device_types
    tail: Ints  # by link
    head: Ints
    bandwidth: Floats
    latency: Floats
    kind: Ints  # an index into kind_names
    host_names: tuple[Hashable, ...]
    device_types: tuple[DeviceType, ...]
    kind_names: tuple[str, ...]
    duplex: bool
    torus: tuple[tuple[int, bool], ...]  # (extent, wraps) of each dimension, if it is one
    slowed_from: Floats | None = None  # by link, its bandwidth as built, if any is degraded

    @property
    def nominal(self) -> Floats:
        """By link, its bandwidth as built."""
        return self.bandwidth if self.slowed_from is None else self.slowed_from

    def at_bandwidth(self, bandwidth: Floats, nominal: Floats) -> "Network":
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
            value = getattr(self, field.name)
            digest.update(
                value.tobytes() if isinstance(value, np.ndarray) else repr(value).encode()
            )
        return digest.digest()

    def is_kind(self, name: str) -> Flags:
        """Which links are of that kind."""
        return np.array([kind == name for kind in self.kind_names], bool)[self.kind]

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
        self._names: list[Hashable] = []
        self._taken: set[str] = set()
        self._nodes: list[tuple[NDArray[Any], ...]] = []
        self._edges: list[tuple[Ints, Cable]] = []
        self._edge_count = 0
        self._add_nodes(range(devices), host, forwards, False)

    def _add_nodes(self, names: Sequence[Hashable], *columns: ArrayLike) -> Ints:
        self._nodes.append(tuple(np.broadcast_to(column, len(names)) for column in columns))
        self._names.extend(names)
        return np.arange(len(self._names) - len(names), len(self._names))

    def switches(self, names: Sequence[str], host: ArrayLike = -1, reduces: bool = False) -> Ints:
        """Add switches, and return their indices."""
        if not self._taken.isdisjoint(names):
            twice = next(name for name in names if name in self._taken)
            raise TopologyError(f"two switches or NICs would be named {twice!r}. Rename one.")
        self._taken.update(names)
        return self._add_nodes(names, host, True, bool(reduces))

    def connect(self, first: ArrayLike, second: ArrayLike, properties: Cable) -> None:
        """Add an edge for each pair of nodes that the two arrays broadcast to."""
        ends = np.broadcast_arrays(first, second)
        self._edge_count += ends[0].size
        within_edge_limit(self._edge_count)
        if ends[0].size:
            self._edges.append((np.stack(ends, axis=-1).ravel(), properties))

    def network(self, torus: tuple[tuple[int, bool], ...] = ()) -> Network:
        host, forwards, reduces = map(np.concatenate, zip(*self._nodes, strict=True))
        tail = np.concatenate([np.empty(0, np.int64), *(links for links, _ in self._edges)])
        counts = np.array([len(links) for links, _ in self._edges], np.int64)
        cables = [properties for _, properties in self._edges]
        kinds = tuple(dict.fromkeys(each.kind for each in cables))
        return Network(
            names=tuple(self._names),
            host=host,
            forwards=forwards,
            reduces=reduces,
            device_type=np.zeros(len(self.devices), np.int64),
            tail=tail,
            head=tail.reshape(-1, 2)[:, ::-1].ravel(),
            bandwidth=np.repeat(np.array([each.bandwidth for each in cables], float), counts),
            latency=np.repeat(np.array([each.latency for each in cables], float), counts),
            kind=np.repeat(np.array([kinds.index(each.kind) for each in cables], np.int64), counts),
            host_names=tuple(range(int(host.max()) + 1)),
            device_types=(self._device_type,),
            kind_names=kinds,
            duplex=True,
            torus=torus,
        )
