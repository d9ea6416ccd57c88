"""Writing down a program as it runs. Each device does its operations in program order."""

import itertools
import math
import weakref
from collections import deque
from collections.abc import Sequence
from contextvars import ContextVar
from typing import NamedTuple

import numpy as np

from meshsim.errors import OutOfMemoryError, TopologyError
from meshsim.sharding import Mesh
from meshsim.sharding.mesh import axis_sizes_of
from meshsim.topology import Device, Topology
from meshsim.topology.network import Floats, Ints
from meshsim.topology.parts import network_of
from meshsim.units import Quantity, format_size, format_time, parse_size
from meshsim.workloads.actions import COMPUTE_STREAM, HOLD, Action, Hold
from meshsim.workloads.engine import Run
from meshsim.workloads.hardware import Hardware
from meshsim.workloads.pricing import Priced
from meshsim.workloads.program import Draft, Program

ACTIVE: ContextVar[tuple["Recorder", ...]] = ContextVar("recorders", default=())

_MOST_ARRAYS_NAMED = 5


class Step(NamedTuple):
    """An operation to record. `after` counts from the first of the steps that come with it."""

    action: Action
    amount: float
    devices: Ints  # a row for each group
    name: str = ""
    stream: str = COMPUTE_STREAM
    after: Sequence[int] = ()


class Footprint(NamedTuple):
    """An array's tiles: `nbytes[i]` on position i of the mesh."""

    name: str
    mesh: Mesh
    nbytes: Ints

    def on(self, device: int) -> int:
        return int(self.nbytes[self.mesh.ranks == device].sum())


def record(mesh: Mesh, *steps: Step) -> None:
    """Add to every trace that is open in this thread."""
    for recorder in ACTIVE.get():
        recorder.settle()
        recorder.add(mesh, steps)


class Recorder:
    def __init__(self, memory_limit: Quantity | None, sustained: bool) -> None:
        self.draft = Draft()
        self._sustained = sustained
        self._meshes: dict[int, Mesh] = {}
        self._topologies: dict[int, Topology] = {}  # by set of groups
        self._numbers: dict[tuple[int, int], tuple[int, Ints]] = {}
        self._is_limited = memory_limit is not None
        self.limit = None if memory_limit in (None, "device") else parse_size(memory_limit or 0)
        self._live, self._peaks = np.zeros((2, 0))  # by device, and only if there is a limit
        self._held: dict[int, tuple[weakref.ref[object], Footprint, Step]] = {}
        # An owner can die in any thread at any moment, so its death is only noted at first.
        self._dropped: deque[int] = deque()

    def add(self, mesh: Mesh, steps: Sequence[Step]) -> None:
        first = len(self.draft)
        topology = mesh.topology
        self._meshes[id(mesh)] = mesh
        for action, amount, devices, name, stream, after in steps:
            # A mesh hands out the same arrays again and again, so most need not be read.
            if (key := (id(devices), id(topology))) not in self._numbers:
                self._numbers[key] = self.draft.number_of(devices, topology), devices
                self._topologies[self._numbers[key][0]] = topology
            groups = self._numbers[key][0]
            self.draft.add(action, amount, groups, stream, name, [first + row for row in after])

    def knows(self, owner: object) -> bool:
        entry = self._held.get(id(owner))
        return entry is not None and entry[0]() is owner

    def hold(self, owner: object, footprint: Footprint, is_input: bool) -> None:
        """It is live until Python drops its owner. An input has been live all along."""
        self.settle()
        if self._is_limited:
            self._require_room(footprint, is_input)
        name, mesh, nbytes = footprint
        action, amount = (Hold(nbytes), 1) if np.ptp(nbytes) else (HOLD, int(nbytes[0]))
        step = Step(action, amount, mesh.ranks, name)
        key = id(owner)
        dropped = self._dropped
        self._held[key] = weakref.ref(owner, lambda _: dropped.append(key)), footprint, step
        self.add(mesh, [step._replace(stream="") if is_input else step])

    def settle(self) -> None:
        """Free the arrays that have been dropped."""
        while self._dropped:
            _, (_, mesh, nbytes), step = self._held.pop(self._dropped.popleft())
            self.add(mesh, [step._replace(amount=-step.amount)])
            if self._is_limited:
                self._live[mesh.ranks] -= nbytes

    def close(self) -> None:
        self.settle()
        self._held.clear()

    def written(self) -> tuple[Program, Hardware]:
        """Ranks count as in the largest mesh, if it holds all the others, or else as devices do."""
        meshes = list(self._meshes.values()) or [Mesh({"world": 1})]
        main = max(meshes, key=lambda mesh: mesh.size)
        used = np.concatenate([main.ranks, *(each.ravel() for each in self.draft.groups)])
        is_whole = bool(np.isin(used, main.ranks).all())
        devices = main.ranks if is_whole else np.arange(used.max() + 1)
        rank_of = np.zeros(devices.max() + 1, np.int64)
        rank_of[devices] = np.arange(len(devices))
        program = self.draft.program(len(devices))._replace(
            groups=tuple(rank_of[each] for each in self.draft.groups),
            sustained=self._sustained,
            axes=axis_sizes_of(main) if is_whole else (),
            devices=None if np.array_equal(devices, np.arange(len(devices))) else devices,
        )
        return program, Hardware(main.topology, devices, dict(self._topologies))

    def _require_room(self, new: Footprint, is_input: bool) -> None:
        """Stop the program at the line that goes past the limit, as a real device would."""
        ranks = new.mesh.ranks
        topology = new.mesh.topology
        if (missing := topology.size - len(self._live)) > 0:
            self._live, self._peaks = (np.pad(a, (0, missing)) for a in (self._live, self._peaks))
        live = self._live[ranks] + new.nbytes
        peaks = np.maximum(live, self._peaks[ranks] + is_input * new.nbytes)
        limits = _capacities(new.mesh) if self.limit is None else np.full(len(peaks), self.limit)
        worst = int((peaks - limits).argmax())
        if peaks[worst] <= limits[worst]:
            self._live[ranks] = live
            self._peaks[ranks] = peaks
            return
        rank = int(ranks[worst])
        arrays = itertools.chain([new], (footprint for _, footprint, _ in self._held.values()))
        sizes = sorted(((a.on(rank), a.name) for a in arrays), key=lambda each: -each[0])
        lines = [f"  {format_size(n):>10}  {name}" for n, name in sizes[:_MOST_ARRAYS_NAMED] if n]
        if rest := [n for n, _ in sizes[_MOST_ARRAYS_NAMED:] if n]:
            lines.append(f"  {format_size(sum(rest)):>10}  in {len(rest):,} more")
        now = Run(Priced(*self.written())).time
        raise OutOfMemoryError(
            f"{Device(topology.device_type(rank), rank)} would hold {format_size(peaks[worst])} by "
            f"{format_time(now)}, and has room for {format_size(limits[worst])}. "
            "Shard these further, or drop them sooner:\n" + "\n".join(lines)
        )


def _capacities(mesh: Mesh) -> Floats:
    network = network_of(mesh.topology)
    by_type = [math.nan if each.memory is None else each.memory for each in network.device_types]
    capacities: Floats = np.array(by_type, float)[network.device_type[mesh.ranks]]
    if np.isnan(capacities).any():
        unsized = mesh.topology.device_type(mesh.ranks[np.isnan(capacities)][0])
        raise TopologyError(
            f"memory_limit='device' needs the memory of the device type {unsized.name!r}, which "
            "lists none. Give a size instead, such as memory_limit='80GB'."
        )
    return capacities
