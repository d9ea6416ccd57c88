"""CUDA's streams and events, as places in a rank's log."""

from typing import Any

import torch

from meshsim.interop.torch.cuda.gpus import current_gpu
from meshsim.runtime.logs import Log, steps_of
from meshsim.runtime.ranks import current_rank
from meshsim.workloads.actions import COMPUTE_STREAM
from meshsim.workloads.recording import record
from meshsim.workloads.steps import HOST_STREAM
from meshsim.workloads.traces import outcome_of, trace


class Stream:
    """Values are computed at once, in program order. A stream decides only the predicted time."""

    def __init__(self, device: Any = None, priority: int = 0, *, name: str = "", **_: Any) -> None:
        gpu = current_gpu()
        if not name:
            gpu.streams_made += 1
        self.name = name or f"stream {gpu.streams_made}"
        self.priority = priority
        self.device = torch.device("cuda", self._index(device))
        self.device_index = self.device.index
        self._before: list[str] = []
        self.stream_id = self.cuda_stream = int(self.name.partition(" ")[2] or 0)

    @staticmethod
    def _index(device: Any) -> int:
        return max(current_gpu().place_of(device), 0)

    def wait_event(self, event: "Event") -> None:
        event.wait(self)

    def wait_stream(self, stream: "Stream") -> None:
        self.wait_event(stream.record_event())

    def record_event(self, event: "Event | None" = None) -> "Event":
        event = event or Event()
        event.record(self)
        return event

    def synchronize(self) -> None:
        self.record_event().synchronize()

    def query(self) -> bool:
        self.synchronize()  # a program that is told "done" goes on as if it had waited
        return True

    def is_capturing(self) -> bool:
        return False

    @staticmethod
    def priority_range() -> tuple[int, int]:
        return 0, -3

    def __enter__(self) -> "Stream":
        self._before.append(current_gpu().accelerator.stream)
        set_stream(self)
        return self

    def __exit__(self, *error: object) -> None:
        current_gpu().accelerator.stream = self._before.pop()

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Stream) and other.name == self.name

    def __hash__(self) -> int:
        return hash(self.name)

    def __repr__(self) -> str:
        return f"<torch.cuda.Stream device={self.device} {self.name}>"


class Event:
    def __init__(self, enable_timing: bool = False, *flags: Any, **options: Any) -> None:
        self._place: int | None = None

    def record(self, stream: Stream | None = None) -> None:
        self._place = current_gpu().accelerator.mark((stream or current_stream()).name)

    def wait(self, stream: Stream | None = None) -> None:
        self._hold_up((stream or current_stream()).name)

    def synchronize(self) -> None:
        self._hold_up(HOST_STREAM)

    def query(self) -> bool:
        self.synchronize()
        return True

    def elapsed_time(self, end_event: "Event") -> float:
        """The predicted milliseconds of what was issued in between, if no peer were ever late."""
        if self._place is None or end_event._place is None:
            raise ValueError("Both events must be recorded before calculating elapsed time.")
        first, last = sorted((self._place, end_event._place))
        rank = current_rank("Event.elapsed_time")
        between = Log([rank.number], current_gpu().accelerator.log[first : last + 1], first)
        with trace(sustained=True) as played:
            record(rank.world.mesh, *steps_of(rank.world.mesh, [between]))
        reached = float(outcome_of(played).run.end[-1])
        return 1e3 * (reached if self._place <= end_event._place else -reached)

    def _hold_up(self, stream: str) -> None:
        if self._place is not None:
            current_gpu().accelerator.wait(stream, [self._place])


def current_stream(device: Any = None) -> Stream:
    return Stream(device, name=current_gpu().accelerator.stream)


def default_stream(device: Any = None) -> Stream:
    return Stream(device, name=COMPUTE_STREAM)


def set_stream(stream: Stream | None) -> None:
    if stream is not None:
        current_gpu().accelerator.stream = stream.name


class StreamContext:
    def __init__(self, stream: Stream | None) -> None:
        self.stream = stream

    def __enter__(self) -> None:
        if self.stream is not None:
            self.stream.__enter__()

    def __exit__(self, *error: object) -> None:
        if self.stream is not None:
            self.stream.__exit__()
