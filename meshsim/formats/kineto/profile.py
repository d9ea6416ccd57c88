"""The Profile: what a job did, and what it would do with one thing changed."""

import math
import numbers
import warnings
from collections import Counter
from collections.abc import Iterable
from functools import cached_property

import numpy as np

from meshsim.cost.measurements import Measurement
from meshsim.errors import FormatError, WorkloadError, counted, name_ranks, whole_number
from meshsim.formats.kineto import notes
from meshsim.formats.kineto.comparison import Comparison, record_of
from meshsim.formats.kineto.folders import PathLike, ProfiledJob, read_job
from meshsim.formats.kineto.matching import matched
from meshsim.formats.kineto.workloads import Replay, as_measured
from meshsim.sharding import Mesh
from meshsim.sweeps import Table
from meshsim.topology import Topology
from meshsim.units import format_time
from meshsim.workloads.activity import Activities
from meshsim.workloads.engine import Run
from meshsim.workloads.explanation import what_would_help
from meshsim.workloads.hardware import as_profiled, hardware_for
from meshsim.workloads.pricing import Priced
from meshsim.workloads.program import Program
from meshsim.workloads.traces import Trace, played
from meshsim.workloads.workload import Workload

_USUAL_DEVICES_PER_NODE = 8


class Profile:
    """A job as PyTorch's profiler saw it. `read_kineto` makes one."""

    def __init__(self, _job: ProfiledJob, _devices_per_node: int | None) -> None:
        self._ranks, self._world_size, self._skipped = _job
        self._transfers, self._slack = matched(self._ranks)
        devices = self._ranks[0].devices
        self._device = (devices and devices[0]) or "GPUs"
        # A process that sees one GPU was most likely given only its own.
        seen = len(devices) if len(devices) > 1 else _USUAL_DEVICES_PER_NODE
        self._devices_per_node = _devices_per_node or seen

    @property
    def ranks(self) -> tuple[int, ...]:
        """The ranks that have a file. The job may have had more: see `workload.ranks`."""
        return tuple(each.rank for each in self._ranks)

    @property
    def steps(self) -> tuple[int, ...]:
        """The numbers of the ProfilerSteps in the files, any of which `step=` can pick."""
        return tuple(self._ranks[0].steps)

    @cached_property
    def notes(self) -> tuple[str, ...]:
        """What the files left open, and what was assumed."""
        replayed = notes.about_the_replay(self._ranks, self._transfers, self._world_size)
        return notes.KERNELS_KEEP_TIME, *replayed, *self._about_the_files

    @cached_property
    def measured(self) -> Trace:
        """What happened, from the first GPU operation to the last.

        A collective is an event for each rank, which lasts as long as that rank's kernel did.
        """
        program = as_measured(self._ranks, self._transfers, self._world_size)
        return self._played(program._replace(notes=self._about_the_files), is_measured=True)

    @cached_property
    def workload(self) -> Workload:
        """The job, for `predict`. Kernels keep their measured seconds; collectives are priced."""
        return Workload(self._priced.program._replace(notes=self.notes))

    def replay(self, network: float = 1.0, *, stalls: bool = True) -> Trace:
        """Play the job again from what waited for what, and from the measured durations.

        Args:
            network: How many times faster transfers are. 2 halves them, and `math.inf` makes them
                free.
            stalls: Whether to keep the gaps in the GPU's work that no wait explains.

        Returns:
            A predicted trace. With the defaults it should come close to `measured`.

        Raises:
            WorkloadError: If `network` is not a number above 0.
        """
        if not (isinstance(network, numbers.Real) and 1e-9 <= network <= math.inf):
            raise WorkloadError(f"network is a factor above 0, such as 2, not {network!r}.")
        replay = self._replay(float(network), stalls)
        return self._played(replay.program._replace(notes=self.notes), is_measured=False)

    def compare(self, on: Topology | Mesh | None = None) -> Table:
        """List each collective's measured time beside a predicted one.

        One group with high ratios has a slow link, and one rank that is always last is a straggler.

        Args:
            on: The hardware to predict for. With None, only what was measured is filled in.

        Returns:
            A row for each collective, with the columns `collective`, `ranks`, `nbytes`, `measured`,
            `predicted`, their `ratio`, the seconds that the first to arrive spent `waiting`, and
            the `last_rank` to arrive.
        """
        predicted = {}
        if on is not None:
            program = self._priced.program
            run = Run(Priced(program, hardware_for(program, on)))
            longest = np.zeros(program.lengths()[-1])
            np.maximum.at(longest, run.operation, run.end - run.start)
            rows = self._priced.row_of.items()
            predicted = {t: longest.item(row) for t, row in rows if t.nbytes is not None}
        return Comparison(record_of(each, predicted.get(each)) for each in self._transfers)

    @property
    def measurements(self) -> list[Measurement]:
        """The collectives of known size, without their waiting, for `calibrate`.

        It warns if ranks are absent, since the time spent waiting for those is still included.
        """
        found = []
        partial = 0
        for each in self._transfers:
            if not each.group or each.nbytes is None or each.name == "send" or not each.duration:
                continue
            nodes = Counter(rank // self._devices_per_node for rank in each.group.ranks)
            source = f"a profile of {self._device}"
            if not each.is_whole:
                source += ", with waiting"
                partial += 1
            layout = (len(nodes), max(nodes.values()))
            seconds = each.duration / 1e6
            found.append(Measurement(each.name, *layout, each.nbytes, seconds, source=source))
        if partial:
            warnings.warn(
                f"{partial:,} of these times include waiting for ranks that the profile lacks, "
                "so they are upper bounds. Profile every rank to take that out.",
                stacklevel=2,
            )
        return found

    def explain(self) -> str:
        """Say where the measured time went.

        Returns:
            A report to print: that, how well a replay repeats it, and what would help most.
        """
        measured = self.measured
        program = self._replay(1.0).program
        replay = Run(Priced(program, as_profiled(self._world_size, self._device, False)))
        error = replay.time / measured.time - 1 if measured.time else 0.0
        parts = [measured.explain()]
        if self._transfers:
            parts.append(f"Collectives:\n{self.compare()!r}")
        parts.append(
            f"Replayed from its waits and durations, it takes a predicted "
            f"{format_time(replay.time)} ({error:+.1%})."
        )
        if (helps := what_would_help(Activities(replay))).rows:
            parts.append(str(helps))
        parts.append("\n".join(note for note in self.notes if note not in self._about_the_files))
        return "\n\n".join(parts)

    def __str__(self) -> str:
        return "\n".join([repr(self), *self.notes])

    def __repr__(self) -> str:
        collectives = counted(len(self._transfers), "collective")
        span = format_time(max(each.end + each.shift for each in self._ranks) / 1e6)
        ranks = f"{name_ranks(self.ranks)} of {self._world_size:,}"
        return f"<Profile: {ranks}, {collectives}, measured {span}>"

    @cached_property
    def _about_the_files(self) -> tuple[str, ...]:
        skipped = [f"{name} is not a profile, and is left out." for name in self._skipped]
        return *notes.about_the_files(self._ranks, self._transfers), *skipped

    @cached_property
    def _priced(self) -> Replay:
        return self._replay(None)

    def _replay(self, network: float | None, stalls: bool = True) -> Replay:
        return Replay(self._ranks, self._transfers, self._world_size, self._slack, network, stalls)

    def _played(self, program: Program, is_measured: bool) -> Trace:
        name = f"{self._device}, as {'profiled' if is_measured else 'replayed'}"
        return played(program, as_profiled(self._world_size, name, is_measured))


def read_kineto(
    path: PathLike | Iterable[PathLike],
    step: int | None = None,
    *,
    devices_per_node: int | None = None,
) -> Profile:
    """Read the traces of `torch.profiler`, of one rank of a job or of several.

    Args:
        path: A .json or .json.gz file, a folder with one for each rank, or a list of them.
        step: Keep only what was launched during the ProfilerStep of this number. None keeps all.
        devices_per_node: How many ranks shared a node, for `measurements`. None is the number of
            GPUs that the process saw or, if it saw just one, 8.

    Returns:
        The profile, to explain, replay or predict on other hardware.

    Raises:
        FormatError: If a file is cut short or has no GPU events, or the ranks do not fit together,
            because they are of different runs or events are missing.
    """
    if step is not None:
        step = whole_number(step, "step", FormatError, 0)
    if devices_per_node is not None:
        devices_per_node = whole_number(devices_per_node, "devices_per_node", FormatError)
    return Profile(read_job(path, step), devices_per_node)
