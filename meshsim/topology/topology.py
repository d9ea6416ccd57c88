"""The Topology: devices, the network between them, and how traffic is routed."""

import dataclasses
import itertools
import math
import numbers
import os
from collections.abc import Hashable, Iterable
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np

from meshsim.errors import TopologyError, counted, unknown, whole_number
from meshsim.support.display import picture
from meshsim.topology import reports, storage
from meshsim.topology.calibration import Calibration
from meshsim.topology.device import Device, DeviceType
from meshsim.topology.graphs import from_networkx, to_networkx
from meshsim.topology.hosts import devices_on
from meshsim.topology.levels import levels_of
from meshsim.topology.network import Flags, Ints, Network
from meshsim.topology.relays import with_relays
from meshsim.topology.routing import Router, SearchRouter, pairs_of
from meshsim.topology.tree_routing import tree_router

if TYPE_CHECKING:
    import networkx as nx


class Topology:
    """Devices and the links between them. Immutable: each change returns a new topology.

    Args:
        graph: A networkx graph. An undirected edge is full duplex, and devices are ranked in the
            graph's node order. Nodes may have `kind`, `host`, `type`, `forwards` and `reduces`.
            Edges need `bandwidth`, in bytes a second or as text, and may have `latency`, `kind`
            and `degraded_from`. Other attributes are not read.
        name: What reports call it. By default it is the graph's name, or "graph".
        like: For an edited copy of `t.graph`, pass `t` to keep its calibration and routing.
            Without it the links are ideal.

    Raises:
        TopologyError: If an attribute is bad or missing, or two devices have no route.

    Example:
        >>> import networkx as nx
        >>> graph = nx.path_graph(3)
        >>> nx.set_edge_attributes(graph, "50GB/s", "bandwidth")
        >>> Topology(graph).route(0, 2)
        [0, 1, 2]
    """

    _network: Network
    _name: str
    _seed: int | None = None  # of the hash that picks among tied paths; None spreads over them
    _calibration: Calibration | None = None
    _pxn: bool = False
    _notes: tuple[str, ...] = ()

    def __init__(
        self, graph: "nx.Graph[Any]", name: str | None = None, *, like: "Topology | None" = None
    ) -> None:
        if not (like is None or isinstance(like, Topology)):
            raise TopologyError(f"like must be the Topology that the graph is from, not {like!r}.")
        network = from_networkx(graph)
        self.__dict__.update(_network=network, _name=str(name or graph.name or "graph"))
        if like is not None:
            self.__dict__.update(_seed=like._seed, _calibration=like._calibration, _pxn=like._pxn)
        self._require_connected()

    @classmethod
    def _of(
        cls,
        network: Network,
        name: str,
        seed: int | None = None,
        calibration: Calibration | None = None,
        pxn: bool = False,
        notes: tuple[str, ...] = (),
    ) -> "Topology":
        """Wrap a network that is known to be connected."""
        topology = cls.__new__(cls)
        topology.__dict__.update(
            _network=network,
            _name=name,
            _seed=seed,
            _calibration=calibration,
            _pxn=pxn,
            _notes=notes,
        )
        return topology

    @property
    def _record(self) -> storage.TopologyRecord:
        return storage.TopologyRecord(
            self._network, self._name, self._seed, self._calibration, self._pxn, self._notes
        )

    def _with(self, **changes: Any) -> "Topology":
        return self._of(*self._record._replace(**changes))

    @property
    def calibration(self) -> Calibration | None:
        """What software adds to the links, or None if they are taken as ideal."""
        return self._calibration

    def ideal(self) -> "Topology":
        """Take the calibration off, so that only the links' bandwidths and latencies count.

        Returns:
            The same network and routing. Its devices keep the constants of their kernels.
        """
        return self._with(calibration=None)

    @property
    def name(self) -> str:
        """What reports call it."""
        return self._name

    @property
    def size(self) -> int:
        """The number of devices."""
        return self._network.devices

    @cached_property
    def devices(self) -> tuple[Device, ...]:
        """The devices, by rank."""
        return tuple(Device(self.device_type(rank), rank) for rank in range(self.size))

    @property
    def hosts(self) -> tuple[Hashable, ...]:
        """The names of the hosts, in order: numbers, unless a file or a graph names them."""
        return self._network.host_names

    def ranks_on(self, hosts: str | Iterable[Hashable]) -> list[int]:
        """List the devices of some hosts, for the `ranks` of a mesh or of a plan.

        Args:
            hosts: A list of names, or a host list as Slurm prints it, such as "gpu[01-04,09]".

        Returns:
            Their ranks, host after host in the order given.

        Raises:
            TopologyError: If a host is unknown or listed twice, or there is none.
            FormatError: If text is not a host list.

        Example:
            >>> from meshsim.topology import cluster
            >>> cluster(nodes=4, devices_per_node=2).ranks_on([3, 1])
            [6, 7, 2, 3]
        """
        return list(devices_on(self._network, hosts).tolist())

    @property
    def notes(self) -> tuple[str, ...]:
        """If it was read from a file, a sentence for each thing that was assumed or is amiss."""
        return self._notes

    def device_type(self, rank: int) -> DeviceType:
        """Look up the kind of chip at a rank.

        Args:
            rank: From 0 to `size - 1`.

        Returns:
            Its data sheet, with the constants of its kernels.

        Raises:
            TopologyError: If there is no such rank.
        """
        return self._network.device_types[int(self._network.device_type[self._rank(rank)])]

    @cached_property
    def graph(self) -> "nx.Graph[Any]":
        """The network as a frozen networkx graph. To change it, pass a `.copy()` to `Topology`."""
        import networkx as nx

        graph = to_networkx(self._network)
        graph.name = self.name
        nx.freeze(graph)
        return graph

    def route(self, src: Hashable, dst: Hashable) -> list[Hashable]:
        """Find the way that a message takes.

        Args:
            src: The sender: a rank, a `Device`, or a device's name in the graph.
            dst: The receiver, in the same way.

        Returns:
            The names of the graph nodes on the way, with both ends. If the route has several
            paths, this is one of them.

        Raises:
            TopologyError: If either is not a device of this topology.
        """
        stops = self._router.stops(pairs_of(self._rank(src), self._rank(dst)))[0].tolist()
        legs = (self._search_router.path(*leg)[1:] for leg in itertools.pairwise(stops))
        path = itertools.chain(stops[:1], *legs)
        return [self._network.names[node] for node in path]

    def degrade(self, u: Hashable, v: Hashable, factor: float) -> "Topology":
        """Slow a link down. Traffic shifts to the paths that tie with it, if there are any.

        Args:
            u: The name of a graph node, as `route` gives them.
            v: That of a neighbour. Every edge between the two is changed.
            factor: What to multiply their bandwidth by, such as 0.1.

        Returns:
            The topology with that fault.

        Raises:
            TopologyError: If no link leads from `u` to `v`, or the factor is not above zero.
        """
        if not (isinstance(factor, numbers.Real) and 0 < float(factor) < math.inf):
            raise TopologyError(
                f"degrade needs a factor above zero, such as 0.1, not {factor!r}. "
                "For a link that has failed, use without_link."
            )
        bandwidth = self._network.bandwidth * np.where(self._links_between(u, v), factor, 1.0)
        return self._with(network=self._network.at_bandwidth(bandwidth, self._network.nominal))

    def without_link(self, u: Hashable, v: Hashable) -> "Topology":
        """Remove a link. Traffic finds another way.

        Args:
            u: The name of a graph node, as `route` gives them.
            v: That of a neighbour. Every edge between the two is removed.

        Returns:
            The topology with that fault.

        Raises:
            TopologyError: If no link leads from `u` to `v`, or two devices lose their route.

        Example:
            >>> from meshsim.topology import ring
            >>> ring(4).without_link(0, 1).route(0, 1)
            [0, 3, 2, 1]
        """
        topology = self._with(network=self._network.with_links(~self._links_between(u, v)))
        topology._require_connected(f"without the link between {u!r} and {v!r}, ")
        return topology

    def with_routing(self, mode: str, seed: int = 0, *, pxn: bool | None = None) -> "Topology":
        """Choose what happens where paths tie.

        Args:
            mode: "spread" shares each pair's bytes among all of them, as topologies do at first.
                "hash" gives each pair one path, which shows collisions.
            seed: Of the hash. It is fixed by default, so that results repeat.
            pxn: Whether a GPU sends through the NVLink neighbour that is on the target's rail.
                Left out, that stays as it is: on for machines, and off for shapes and graphs.

        Returns:
            The same network, routed that way.

        Raises:
            TopologyError: If the mode is unknown, the seed is negative, or `pxn` is no bool.
        """
        if mode not in ("spread", "hash"):
            raise TopologyError(unknown("routing", mode, ["spread", "hash"]))
        seed = whole_number(seed, "the seed", TopologyError, 0, 2**63 - 1)
        if not (pxn is None or isinstance(pxn, bool)):
            raise TopologyError(f"pxn must be True or False, not {pxn!r}.")
        if pxn is None:
            pxn = self._pxn
        return self._with(seed=seed if mode == "hash" else None, pxn=pxn)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the network, its routing and its calibration as versioned JSON.

        Args:
            path: A file that is already there is replaced whole, or left as it was.

        Raises:
            FormatError: If a node's name has no JSON form, or the file would be past 1 GiB.
            OSError: If the file cannot be written.
        """
        storage.save(path, self._record)

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> "Topology":
        """Read a topology back.

        Args:
            path: A file that `save` wrote, in this version of meshsim or an earlier one.

        Returns:
            The topology that was saved.

        Raises:
            FormatError: If the file is missing, malformed, or of a newer format.
            TopologyError: If two of its devices have no route.
        """
        topology = cls._of(*storage.load(path))
        topology._require_connected()
        return topology

    @cached_property
    def _search_router(self) -> SearchRouter:
        return SearchRouter(self._network, self._seed)

    @cached_property
    def _router(self) -> Router:
        # A tree router merges the paths that tie, so it cannot pick one of them by a hash.
        tree = tree_router(self._network) if self._seed is None else None
        return with_relays(tree or self._search_router, self._pxn)

    @cached_property
    def _levels(self) -> list[Ints]:
        return levels_of(self._network)

    @cached_property
    def _memo(self) -> dict[Hashable, Any]:
        """Where higher layers keep what they derive from this topology, so that it dies with it."""
        return {}

    def _rank(self, device: Hashable) -> int:
        """An integer is a rank. Anything else may be a Device, or a device's name in the graph."""
        if isinstance(device, Device):
            device = device.ordinal
        elif not isinstance(device, numbers.Number) and self._node(device) < self.size:
            return self._node(device)
        return whole_number(device, f"a rank of {self.name}", TopologyError, 0, self.size - 1)

    def _node(self, name: Hashable) -> int:
        """A name in the graph. An integer that is no name may be a rank."""
        if isinstance(name, Hashable) and name in self._network.index:
            return self._network.index[name]
        if isinstance(name, numbers.Integral | Device):
            return self._rank(name)
        raise TopologyError(unknown("node", name, self._network.names[-2000:]))

    def _links_between(self, u: Hashable, v: Hashable) -> Flags:
        network = self._network
        first = self._node(u)
        second = self._node(v)
        links: Flags = (network.tail == first) & (network.head == second)
        if not links.any():
            near = [network.names[node] for node in np.unique(network.head[network.tail == first])]
            raise TopologyError(f"no link leads from {u!r} to {v!r}. From {u!r}: {near[:12]}.")
        if network.duplex:
            links |= (network.tail == second) & (network.head == first)
        return links

    def _require_connected(self, cause: str = "") -> None:
        devices = np.arange(self.size)
        if self._search_router.unconnected_pair(devices) is None:
            return
        # A stranded device needs no route of its own, since a neighbour relays for it.
        pair = self._search_router.unconnected_pair(devices[~self._router.stranded[devices]])
        if pair is None:
            return
        src, dst = (self._network.names[node] for node in pair)
        blocked = "" if self._network.forwards.all() else ", or let a node between them forward"
        advice = "" if cause else f" Add a link{blocked}."
        raise TopologyError(
            f"{cause}the topology is disconnected: "
            f"there is no route from {src!r} to {dst!r}.{advice}"
        )

    def _key(self) -> Hashable:
        return self._network.digest, self._seed, self._calibration, self._pxn

    def __eq__(self, other: object) -> bool:
        return self is other or (isinstance(other, Topology) and self._key() == other._key())

    def __hash__(self) -> int:
        return hash(self._key())

    def __setattr__(self, name: str, value: object) -> None:
        raise AttributeError("a Topology is immutable")

    def __reduce__(self) -> tuple[Any, ...]:
        uncached = dataclasses.replace(self._network)
        return Topology._of, tuple(self._record._replace(network=uncached))

    def __str__(self) -> str:
        return "\n".join([reports.summary(self._name, self._network), *self._notes])

    def _repr_png_(self) -> bytes:
        return picture("topology", self)

    def __repr__(self) -> str:
        return f"<Topology {self.name}: {counted(self.size, 'device')}>"
