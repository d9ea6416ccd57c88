"""From a module's text to a workload."""

import os
import re
from collections import Counter
from collections.abc import Hashable, Iterator, Sequence
from itertools import combinations

import numpy as np

from meshsim.errors import FormatError, MeshsimError, counted, listing, whole_number
from meshsim.formats.hlo.collectives import HloTransfer, communicates, devices_named, transfers_of
from meshsim.formats.hlo.cpu_rewrites import narrow_again
from meshsim.formats.hlo.graph import Value, ValueGraph, all_values
from meshsim.formats.hlo.kernels import Kernels
from meshsim.formats.hlo.text import Module, parse_module
from meshsim.sharding import Mesh
from meshsim.support.caches import digest
from meshsim.support.files import read_text
from meshsim.topology.network import device_count
from meshsim.workloads.actions import COMPUTE_STREAM, DELAY, Communicate, Compute
from meshsim.workloads.program import MAX_OPERATIONS, Draft, within_limit
from meshsim.workloads.workload import Workload

MAX_FILE_BYTES = 2**28

# A TPU's tiled layouts, a GPU's libraries and fusions, and the asynchronous collectives of both.
_OF_AN_ACCELERATOR = re.compile(
    r":T\(|__cublas|__cudnn|__triton|operation_queue_id|kind=kInput|-start\("
)
_NOT_PARTITIONED = re.compile(r'custom_call_target="(Sharding|SPMDFullToShardShape|xla\.sdy\.)')


def read_hlo(
    path: str | os.PathLike[str], *, trips: int | None = None, overlap: bool = False
) -> Workload:
    """Read a program that XLA has compiled for CPUs, GPUs or TPUs.

    Args:
        path: A file with the text of `jitted.lower(...).compile().as_text()`.
        trips: How often to run a loop whose count the text does not give. None is once.
        overlap: Whether every collective may run beside the compute that does not need it, within
            one trip of a loop. Otherwise only those that the compiler made asynchronous do, and a
            CPU's makes none.

    Returns:
        A workload for `predict`. Its `notes` list what was undone or assumed.

    Raises:
        FormatError: If the text is cut short, or was not compiled.
    """
    text = read_text(path, MAX_FILE_BYTES)
    try:
        return workload_of(text, trips, overlap)
    except FormatError as error:
        raise FormatError(f"{path}: {error}") from None


def workload_of(
    text: str, trips: int | None, overlap: bool, axes: dict[str, int] | None = None
) -> Workload:
    """`axes` are those of the program's mesh, whose names the text has lost."""
    if trips is not None:
        trips = whole_number(trips, "trips", FormatError, 0, MAX_OPERATIONS)
    module = parse_module(text)
    has_shardings = re.search(r"parameter\(\d+\), sharding=\{devices=", text)
    is_compiled = re.search("is_scheduled=true|_spmd|replica_groups|source_target_pairs", text)
    if _NOT_PARTITIONED.search(text) or (has_shardings and not is_compiled):
        raise FormatError("it is not partitioned yet. Use jitted.lower(...).compile().as_text().")
    try:
        graph = ValueGraph(module, trips)
        return _Writer(
            module, graph, bool(_OF_AN_ACCELERATOR.search(text)), overlap, axes
        ).workload()
    except RecursionError:
        raise FormatError("its computations call each other too deeply.") from None
    except MeshsimError as error:
        raise FormatError(str(error)) from None
    except (ValueError, LookupError, ArithmeticError, TypeError) as error:
        raise FormatError(f"its shapes and attributes do not fit together ({error!r}).") from None


class _Writer:
    def __init__(
        self,
        module: Module,
        graph: ValueGraph,
        is_accelerators: bool,
        overlap: bool,
        axes: dict[str, int] | None,
    ) -> None:
        self._graph = graph
        self._overlap = overlap
        self._is_accelerators = is_accelerators
        values = list(all_values(graph.values))
        self._partitions = module.count("num_partitions")
        self._devices = self._partitions * module.count("replica_count")
        if self._devices == 1:
            self._devices = max([1, *map(devices_named, filter(communicates, values))])
        device_count(self._devices, "the number of devices")
        self._narrowed = 0 if is_accelerators else narrow_again(values, graph.is_scheduled)
        self._kernels = Kernels(values, is_accelerators)
        self._mesh = Mesh(axes) if axes and np.prod([*axes.values()]) == self._devices else None
        self._axis_of = dict(_axes(self._mesh)) if self._mesh else {}
        self._seen: Counter[str] = Counter()
        self._draft = Draft()
        self._everyone = self._draft.number_of(np.arange(self._devices))

    def workload(self) -> Workload:
        self._write(self._graph.values)
        program = self._draft.program(self._devices)
        within_limit(program.lengths()[-1])
        axes = tuple(self._mesh.shape.items()) if self._mesh else ()
        return Workload(program._replace(axes=axes, notes=tuple(self._notes())))

    def _mark(self, after: Sequence[int] = ()) -> int:
        return self._draft.add(DELAY, 0.0, self._everyone, COMPUTE_STREAM, "", after)

    def _write(self, values: Sequence[Value]) -> None:
        """Compute is one stream, in the order of the text. A value needs some transfers first."""
        draft = self._draft
        latest = self._mark()
        needs: dict[Value, set[int]] = {}  # transfers that the compute stream has not waited for
        made_by: dict[Value, int] = {}  # the last operation of the compute stream that it needs
        flying: set[int] = set()
        for value in values:
            after = flying & set().union(*(needs.get(each, ()) for each in value.operands))
            made_by[value] = max((made_by.get(each, 0) for each in value.operands), default=0)
            if communicates(value):
                begins = made_by[value] if self._overlap else latest
                after |= self._write_transfers(value, [begins, *after])
                flying |= after
                needs[value] = after
                if self._overlap or value.is_async:
                    continue
            elif launch := self._kernels.at.get(value):
                flops = sum(kernel.flops for kernel in launch.kernels)
                action = Compute(launch.kernels, flops, optional=True)
                latest = draft.add(
                    action, 1, self._everyone, COMPUTE_STREAM, launch.name, list(after)
                )
                made_by[value] = latest
                flying = flying - after
                continue
            elif value.opcode == "while":
                self._mark(list(after))
                body = draft.block(lambda loop=value: self._write(loop.body))  # type: ignore[misc]
                draft.add(body, value.trips, self._everyone)
            elif self._overlap or value.opcode != "done":
                needs[value] = after
                continue
            latest = made_by[value] = self._mark(list(after))
            flying -= after
        self._mark(sorted(flying))

    def _write_transfers(self, value: Value, after: list[int]) -> set[int]:
        try:
            transfers = list(transfers_of(value, self._devices, self._partitions))
        except (MeshsimError, ValueError, LookupError) as error:
            raise FormatError(f"{value.instruction.name}: {error}") from None
        self._seen[value.opcode] += bool(transfers)
        return {self._write_transfer(each, after) for each in transfers}

    def _write_transfer(self, transfer: HloTransfer, after: list[int]) -> int:
        self._seen["hidden"] += transfer.was_hidden
        axis = self._axis_of.get(_as_sets(transfer.groups), ())
        action = Communicate(transfer.collective, pairs=transfer.pairs, axis=axis)
        groups = self._draft.number_of(transfer.groups)
        # Like a communicator, a set of groups does one thing at a time.
        stream = f"communication {groups}" if self._overlap else "communication"
        return self._draft.add(action, transfer.nbytes, groups, stream, "", after)

    def _notes(self) -> Iterator[str]:
        yield from self._graph.assumed
        if unknown := self._kernels.unknown:
            yield f"These have no model, and are priced by their bytes: {listing(unknown)}."
        if "AsyncCollectiveStart" in unknown:
            yield "Some collectives are split over several fusions, and each piece counts as one."
        if self._seen["ragged-all-to-all"]:
            yield "Each ragged-all-to-all is taken to send all of its input, in equal parts."
        if self._narrowed:
            yield "Floats that the CPU's compiler had widened have their own width again."
        if hidden := self._seen["hidden"]:
            yield (
                f"{counted(hidden, 'all-reduce')} of which each device keeps only its part will "
                "run as a reduce-scatter, as on an accelerator."
            )
        if self._seen.total() and not (self._is_accelerators or self._overlap):
            yield (
                "No collective overlaps compute, though an accelerator's compiler would hide some. "
                "With overlap=True, each runs beside what does not need it."
            )


def _as_sets(groups: np.typing.NDArray[np.int64]) -> Hashable:
    ordered = np.sort(groups)
    return digest(ordered[np.argsort(ordered[:, 0])])


def _axes(mesh: Mesh) -> Iterator[tuple[Hashable, str | tuple[str, ...]]]:
    """Each choice of axes, by its groups."""
    names = [name for name, size in mesh.shape.items() if size > 1]
    for count in range(1, len(names) + 1):
        for chosen in combinations(names, count):
            yield _as_sets(mesh.groups(chosen)), chosen if count > 1 else chosen[0]
