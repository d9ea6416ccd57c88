"""Times that no plan can beat. They let the search leave most moves unpriced.

Whatever a device lacks must come in through its links. The same holds for a whole NVLink domain,
whose links to the outside are far slower. Shards are taken to be even: collectives pad uneven ones,
and so take no less.
"""

import itertools
import math
from typing import NamedTuple

import numpy as np

from meshsim.arrays.resharding.moves import LOCAL, REDUCTIONS, Move
from meshsim.arrays.resharding.request import Cuts, ReshardRequest, ReshardStage
from meshsim.sharding import Mesh
from meshsim.sharding.mesh import first_group, mesh_key
from meshsim.support.caches import remember
from meshsim.topology import Topology
from meshsim.topology.calibration import constants_of
from meshsim.topology.parts import memo_of, network_of


class _Regions(NamedTuple):
    """A mesh's devices in sets of one shape."""

    parts: dict[str, int]  # by axis, how many regions lie along it, if there are several
    bandwidth: float  # the most into or out of any of them


def domain_run(mesh: Mesh, axis: str) -> int:
    """How many neighbours along an axis share an NVLink domain, if that divides the axis."""
    line = first_group(mesh, axis)
    domain = network_of(mesh.topology).domain[line]
    run = int(np.argmax(domain != domain[0])) or len(line)
    return run if domain[0] >= 0 and len(line) % run == 0 else 1


def _regions(mesh: Mesh) -> list[_Regions]:
    network = network_of(mesh.topology)
    sizes = mesh.shape
    ends = (network.tail, network.head)
    by_node = [np.bincount(end, network.bandwidth, network.devices) for end in ends]
    found = [(sizes, max(each[mesh.ranks].max() for each in by_node))]

    runs = {name: domain_run(mesh, name) for name in sizes}
    parts = {name: size // runs[name] for name, size in sizes.items()}
    region = np.zeros((), np.int64)
    for name, size in sizes.items():
        region = np.add.outer(region * parts[name], np.arange(size) // runs[name])
    domain = network.domain[mesh.ranks]
    pairs = np.unique(domain * mesh.size + region.ravel())
    if domain.min() >= 0 and len(pairs) == len(np.unique(domain)):  # no domain is in two regions
        hosts = [network.host[end] for end in ends]
        outward = (hosts[0] != hosts[1]) & ~network.is_kind("nvlink")
        domain_of = np.full(len(network.host_names) + 1, domain.max() + 1)  # the last is for none
        domain_of[network.host[: network.devices]] = network.domain
        by_domain = [
            np.bincount(domain_of[host[outward]], network.bandwidth[outward], domain.max() + 1)
            for host in hosts
        ]
        by_region = [np.bincount(pairs % mesh.size, each[pairs // mesh.size]) for each in by_domain]
        found.append((parts, max(each.max() for each in by_region)))
    return [
        _Regions({name: n for name, n in parts.items() if n > 1}, float(bandwidth))
        for parts, bandwidth in found
        if bandwidth
    ]


def _least_latency(topology: Topology) -> float:
    """Of any call that moves anything."""
    network = network_of(topology)
    leaving = network.tail < network.devices
    entering = network.head < network.devices
    if not leaving.any():
        return 0.0
    latency = float(network.latency[leaving].min())
    if not (leaving & entering).any():  # up to a switch, and down again
        latency += float(network.latency[entering].min())
    if topology.calibration:
        parameters = constants_of(topology.calibration)
        latency += min(parameters["launch"], parameters.get("p2p_launch", math.inf))
    return latency


class Bounds:
    def __init__(self, request: ReshardRequest) -> None:
        self.request = request
        mesh = request.mesh
        memo = memo_of(mesh.topology)
        self._latency = remember(memo, _least_latency, lambda: _least_latency(mesh.topology))
        self._levels = remember(memo, (mesh_key(mesh), _regions), lambda: _regions(mesh))
        self._known_digits: dict[Cuts, dict[tuple[int, int], str]] = request.table("digits")
        self._known_tiles: dict[tuple[Cuts, frozenset[str]], list[float]] = {}
        self._nbytes = request.source.piece_bytes
        regions = tuple((*parts.items(), bandwidth) for parts, bandwidth in self._levels)
        self._of_moves: dict[Move, float] = request.table(("bounds", self._latency, regions))
        self._loose = request.filled.union(request.spare if request.open_dimensions else ())

    def of_move(self, move: Move) -> float:
        # Before it has arrived, the other mesh may have the same devices in the same places.
        if move.kind in LOCAL or not move.before.arrived:
            return 0.0
        if (seconds := self._of_moves.get(move)) is None:
            summed = frozenset(move.axes if move.kind in REDUCTIONS else ())
            seconds = self._seconds(move.before.cuts, move.after.cuts, summed, frozenset())
            self._of_moves[move] = seconds
        return seconds

    def to_finish(self, stage: ReshardStage) -> float:
        request = self.request
        if not stage.arrived:
            return 0.0
        return self._seconds(stage.cuts, request.cuts, request.pending(stage), self._loose)

    def _seconds(
        self, have: Cuts, want: Cuts, summed: frozenset[str], loose: frozenset[str]
    ) -> float:
        """`loose` axes may stay where they are, or cut the wanted tile further."""
        old = self._digits(have)
        new = self._digits(want)
        seconds = 0.0
        for (parts, bandwidth), tile in zip(self._levels, self._tiles(want, loose), strict=True):
            pieces = math.prod([parts.get(name, 1) for name in summed]) - 1 if summed else 0
            if pieces:
                # All pieces but one must leave their regions, though replicas can share that work.
                share = max(tile, pieces / math.prod(parts.values()))
            else:
                held = 1.0
                for digit, name in old.items():
                    if name in parts and name not in loose and new.get(digit) != name:
                        # Where two axes choose the same digit, some region has the wrong part.
                        held = 0.0 if new.get(digit) in parts else held / parts[name]
                share = tile * (1 - held)
            seconds = max(seconds, share * self._nbytes / bandwidth)
        return self._latency + seconds if seconds else 0.0

    def _tiles(self, cuts: Cuts, loose: frozenset[str]) -> list[float]:
        """For each level, the least share of the array that one of its regions must end with."""
        if (tiles := self._known_tiles.get((cuts, loose))) is None:
            names = [*itertools.chain(*cuts), *loose]
            tiles = self._known_tiles[cuts, loose] = [
                1 / math.prod([parts.get(name, 1) for name in names]) for parts, _ in self._levels
            ]
        return tiles

    def _digits(self, cuts: Cuts) -> dict[tuple[int, int], str]:
        """An axis chooses one digit of an index: (the dimension, the blocks cut before it)."""
        if (digits := self._known_digits.get(cuts)) is None:
            digits = {}
            sizes = self.request.sizes[1]
            for d, axes in enumerate(cuts):
                blocks = 1
                for name in axes:
                    digits[d, blocks] = name
                    blocks *= sizes[name]
            self._known_digits[cuts] = digits
        return digits
