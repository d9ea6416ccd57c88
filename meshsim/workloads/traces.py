"""Traces: what the engine says of a workload. `predict` and `trace` make them."""

import contextlib
import os
from collections.abc import Iterator
from functools import cached_property

from meshsim.cost.estimates import priced_placement
from meshsim.errors import WorkloadError, counted
from meshsim.sharding import Mesh
from meshsim.support.display import picture
from meshsim.support.files import write_atomically
from meshsim.topology import Topology
from meshsim.topology.network import Floats
from meshsim.units import Quantity, format_size, format_time
from meshsim.workloads import explanation, perfetto, report, steps, tables, traffic
from meshsim.workloads.activity import Activities
from meshsim.workloads.engine import Run
from meshsim.workloads.hardware import Hardware, hardware_for
from meshsim.workloads.memory import LiveMemory
from meshsim.workloads.pricing import Priced
from meshsim.workloads.program import Program
from meshsim.workloads.recording import ACTIVE, Recorder
from meshsim.workloads.timeline import Clock, Event, Span, timelines
from meshsim.workloads.workload import Workload

_MOST_TASKS_DISPLAYED = 2**19  # past this a notebook shows text; `viz.timeline` still draws it

UNKNOWN_LINKS = "A profile does not say which links were used. Predict its workload on a topology."


class Outcome:
    """A run, and what is worked out from it when first asked for."""

    def __init__(self, program: Program, hardware: Hardware) -> None:
        self.workload = Workload(program)
        self.run = Run(Priced(program, hardware))

    @cached_property
    def activities(self) -> Activities:
        return Activities(self.run)

    @cached_property
    def memory(self) -> LiveMemory:
        return LiveMemory(self.run)

    @cached_property
    def events(self) -> list[Event]:
        return self.activities.events()

    @cached_property
    def spans(self) -> list[Span]:
        return self.activities.spans()

    @cached_property
    def traffic(self) -> Floats:
        return traffic.traffic_matrix(self.activities)


class Trace:
    """A workload, timed on some hardware, as `predict` and `trace` give it.

    Ranks are the topology's. All its times are predicted, unless it `is_measured`.

    Args:
        memory_limit: The most that a device may hold while it records, as for `trace`.
        sustained: Whether it stands for a long load, as for `trace`.
    """

    def __init__(self, memory_limit: Quantity | None = None, *, sustained: bool = False) -> None:
        self._recorder = Recorder(memory_limit, bool(sustained))
        self._known: tuple[int, Outcome] | None = None

    @property
    def _outcome(self) -> Outcome:
        """A trace may be read while it records, and is then played again."""
        self._recorder.settle()
        if not self._known or self._known[0] != len(self._recorder.draft):
            self._known = len(self._recorder.draft), Outcome(*self._recorder.written())
        return self._known[1]

    @property
    def workload(self) -> Workload:
        """What was done, for `predict` to time on other hardware."""
        return self._outcome.workload

    @property
    def is_measured(self) -> bool:
        """Whether its times are those that a profiler saw."""
        return self._hardware.is_measured

    @property
    def time(self) -> float:
        """The seconds until the last rank is done."""
        return self._outcome.run.time

    @property
    def events(self) -> list[Event]:
        """The communication, in order of its start."""
        return self._outcome.events

    @property
    def spans(self) -> list[Span]:
        """What ranks did and when, in order of its start."""
        return self._outcome.spans

    @property
    def bytes_moved(self) -> int:
        """The payload that all devices together receive from other devices."""
        return sum(self._outcome.activities.bytes_by_purpose().values())

    @property
    def flops(self) -> float:
        """What all devices together compute."""
        return self._outcome.activities.flops()

    @property
    def clocks(self) -> dict[int, Clock]:
        """By rank: its seconds of `compute`, `communication` and `waiting`, and its `end`."""
        clocks: dict[int, Clock] = {}
        for timeline in timelines(self.spans):
            clocks |= dict.fromkeys(timeline.ranks.tolist(), timeline.clock())
        return dict(sorted(clocks.items()))

    @property
    def exposed_communication(self) -> float:
        """The seconds in which the rank that ends last waits on communication and computes nothing.

        That includes waiting for its peers. Of ranks that end together, it is the busiest.
        """
        return self._outcome.activities.exposed_communication()

    @property
    def steady_step(self) -> steps.SteadyStep | None:
        """Of a script that ran on a GPU, a typical step's `time` and `exposed_communication`.

        It is None if no optimizer stepped.
        """
        return steps.steady_step(self._outcome.activities)

    @property
    def critical_path(self) -> list[Span]:
        """The spans that set `time`, in order. Each starts as the one before it ends."""
        return self._outcome.activities.critical_path()

    @property
    def traffic(self) -> Floats:
        """The bytes from each rank, by row, to each rank, under the algorithms that were priced.

        A collective that reduces in a switch, or keeps a measured time, counts as its payload,
        spread evenly over its group.
        """
        return self._outcome.traffic

    @property
    def peak_memory(self) -> int:
        """The most bytes that any one device held at once."""
        return self._outcome.memory.fullest.peak

    @property
    def peak_memory_by_rank(self) -> dict[int, int]:
        """The same for each rank that held anything."""
        return self._outcome.memory.peaks()

    @property
    def memory_series(self) -> list[tuple[float, int]]:
        """(seconds, live bytes) on the device with the highest peak, at each change."""
        return self._outcome.memory.series()

    def explain(self) -> str:
        """Say where the time goes, which links limit it, and what would help most.

        Returns:
            Paragraphs and tables of text, to print.
        """
        activities = self._outcome.activities
        figures = ", ".join(f"{name} {value}" for name, value in self._figures().items())
        parts = [f"{self._title}: {figures}.", *map(str, explanation.sections(activities))]
        notes = [*self._verdicts(), *explanation.bases(activities)]
        return "\n\n".join([*parts, "\n".join(notes)]).rstrip()

    def report(self, path: str | os.PathLike[str]) -> None:
        """Write one HTML file, with the summary, timeline, memory, traffic and links.

        Args:
            path: The file, which needs no network to be read. One already there is replaced whole.

        Raises:
            OSError: If it cannot be written.
        """
        activities = self._outcome.activities
        sent: list[explanation.Section | bytes | str] = ["Nothing was communicated."]
        links = list(sent)
        if self.events:
            rows = tables.summary_rows(self.events, self._hardware.times)
            sent = [explanation.Section("Collectives", *rows)]
            links = ["The trace ran on several topologies, so no one network can be drawn."]
            priced = [event.estimate for event in self.events if event.estimate]
            if len({priced_placement(estimate).topology for estimate in priced}) <= 1:
                sent.append(picture("traffic", self))
                links = [picture("link_load", self) if priced else UNKNOWN_LINKS]
        chapters: dict[str, list[explanation.Section | bytes | str]] = {
            "Summary": [*self._verdicts(), *explanation.sections(activities)],
            "Timeline": [picture("timeline", self) if self.time else "Nothing takes time."],
            "Memory": [picture("memory", self) if self.peak_memory else "Nothing is allocated."],
            "Traffic": sent,
            "Links": links,
            "What this rests on": [*explanation.bases(activities)]
            or ["The times that were given."],
        }
        page = report.page(self._title, self.is_measured, self._figures(), chapters)
        write_atomically(path, page)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the timeline as Chrome trace JSON, which Perfetto opens.

        To keep the work itself, use `workload.save`.

        Args:
            path: The file. One already there is replaced whole.

        Raises:
            OSError: If it cannot be written.
        """
        write_atomically(path, perfetto.chrome_json(self.spans, self._hardware.times))

    @property
    def _hardware(self) -> Hardware:
        return self._outcome.run.priced.hardware

    @property
    def _title(self) -> str:
        return f"{counted(self.workload.ranks, 'rank')} on {self._hardware.topology.name}"

    def _figures(self) -> dict[str, str]:
        figures = {
            f"{self._hardware.times} time": format_time(self.time),
            "exposed communication": format_time(self.exposed_communication),
            "bytes moved": format_size(self.bytes_moved),
        }
        if self.peak_memory:
            figures["peak memory"] = format_size(self.peak_memory)
        return figures

    def _verdicts(self) -> list[str]:
        """The steady step, whether the peak fits, and what was priced with no model."""
        activities = self._outcome.activities
        fit = self._overflow()
        if steps.has_operators(activities) and not fit:
            fullest = self._outcome.memory.fullest.devices[0]
            if room := self._hardware.topology.device_type(fullest).memory:
                fit = [f"It fits in the device's {format_size(room)}."]
        return [*steps.steady_step_lines(activities), *fit, *steps.unmodelled_lines(activities)]

    def _overflow(self) -> list[str]:
        topology = self._hardware.topology
        for rank, peak in self.peak_memory_by_rank.items():
            room = topology.device_type(rank).memory if rank < topology.size else None
            if room and peak > room:
                held = f"{format_size(peak)}, and has {format_size(room)}"
                return [f"It does not fit: rank {rank} needs {held}."]
        return []

    def __str__(self) -> str:
        peak = self.peak_memory
        memory = [f"The fullest device peaks at {format_size(peak)}."] if peak else []
        if not self.spans:
            return "\n".join(memory) or "Nothing was traced."
        times = self._hardware.times
        lines = [tables.event_table(self.events, times)] if self.events else []
        if any(span.kind != "communication" for span in self.spans):
            if lines:
                lines.append("")
            lines += [tables.clock_table(self.spans, times), ""]
        moved = format_size(self.bytes_moved)
        lines.append(f"{times.capitalize()} {format_time(self.time)} in all, moving {moved}.")
        activities = self._outcome.activities
        verdicts = self._verdicts() if steps.has_operators(activities) else []
        return "\n".join([*lines, *memory, *verdicts, *explanation.bases(activities)])

    def _repr_png_(self) -> bytes | None:
        is_quick = len(self._outcome.run.end) <= _MOST_TASKS_DISPLAYED and self.spans
        return picture("timeline", self) if is_quick else None

    def __repr__(self) -> str:
        events = counted(len(self.events), "collective")
        return f"<Trace: {events}, {self._hardware.times} {format_time(self.time)}>"


def predict(workload: Workload, on: Topology | Mesh) -> Trace:
    """Time a workload on some hardware.

    Args:
        workload: One from a WorkloadBuilder, a trace or a file.
        on: A Mesh, whose devices the ranks take in mesh order; or a Topology, with rank r on device
            r. A workload that was recorded on chosen devices goes back on those, if the topology
            has them.

    Returns:
        When each operation starts and ends, and what each device holds.

    Raises:
        TopologyError: If there are too few devices.
        DeadlockError: If operations wait for each other in a circle.
        WorkloadError: If `workload` is none, or is past the engine's limits.
        ShardingError: If `on` is no topology or mesh.

    Example:
        >>> import meshsim as ms
        >>> b = ms.WorkloadBuilder(2)
        >>> _ = b.send(0, 1, "3GB", after=[b.compute(1.0)])
        >>> predict(b.build(), ms.topology.switch(2, "1GB/s", 0)).time
        4.0
    """
    if not isinstance(workload, Workload):
        raise WorkloadError(
            f"predict takes a Workload, from builder.build() or trace.workload, not {workload!r}."
        )
    return played(workload._program, hardware_for(workload._program, on))


def bases_of(trace: Trace) -> list[str]:
    """What its times rest on, in sentences."""
    return explanation.bases(trace._outcome.activities)


def played(program: Program, hardware: Hardware) -> Trace:
    result = Trace()
    result._known = 0, Outcome(program, hardware)
    return result


@contextlib.contextmanager
def trace(*, memory_limit: Quantity | None = None, sustained: bool = False) -> Iterator[Trace]:
    """Record what this thread runs inside a `with` block, and time it. Traces may nest.

    Args:
        memory_limit: The most that a device may hold: a size, or "device" for each one's own
            capacity. None is no limit.
        sustained: Whether the program stands for a long load, as a training step does, under which
            kernels are slower than in a burst.

    Yields:
        The trace, which can be read both inside the block and after it.

    Raises:
        OutOfMemoryError: At the line whose array would take a device past the limit.
        FormatError: If `memory_limit` is no size.

    Example:
        >>> import meshsim as ms
        >>> x = ms.abstract((4, 1024), "float32", ms.Mesh({"x": 4}), ms.P("x"))
        >>> with ms.trace() as t:
        ...     y = ms.all_gather(x, "x")
        >>> t.events[0].nbytes, t.bytes_moved, t.peak_memory
        (16384, 49152, 20480)
    """
    recorded = Trace(memory_limit, sustained=sustained)
    token = ACTIVE.set((*ACTIVE.get(), recorded._recorder))
    try:
        yield recorded
    finally:
        ACTIVE.reset(token)
        recorded._recorder.close()


def outcome_of(trace: Trace) -> Outcome:
    """The engine's run, from which all that a trace tells is worked out."""
    return trace._outcome


def memory_limit_of(trace: Trace) -> int | None:
    return trace._recorder.limit
