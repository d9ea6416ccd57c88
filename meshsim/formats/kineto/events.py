"""One rank's file: what its GPU did, and the calls that its host made."""

import re
from collections import Counter
from dataclasses import dataclass, field
from functools import lru_cache
from pathlib import Path
from typing import Annotated, Any, NamedTuple

import msgspec

from meshsim.errors import FormatError
from meshsim.support.files import read_unpacked
from meshsim.topology.network import MAX_DEVICES

MAX_FILE_BYTES = 2**30  # once unpacked

# The second name of each is that of 2021 and early 2022.
_KERNELS = {"kernel", "Kernel"}
_COPIES = {"gpu_memcpy", "Memcpy", "gpu_memset", "Memset"}
_CALLS = {"cuda_runtime", "Runtime", "cuda_driver"}
_OPERATORS = {"cpu_op", "Operator", "user_annotation"}
_NO_WORK = {"python_function", "gpu_user_annotation", "overhead", "Trace", "cpu_instant_event"}

_BLANKED = bytes.maketrans(bytes(range(32)), b" " * 32)
_OF_COLLECTIVES = ("nccl:", "record_param_comms", "c10d::")
_STEP = re.compile(r"ProfilerStep ?#(\d{1,18})")

Rank = Annotated[int, msgspec.Meta(ge=0, lt=MAX_DEVICES)]
Size = Annotated[int, msgspec.Meta(ge=1, le=MAX_DEVICES)]


class _Event(msgspec.Struct, gc=False):
    """Its `args` are most of a file, so they are decoded only where they are needed."""

    ph: str = ""
    cat: str = ""
    name: str = ""
    pid: int | str = 0
    tid: int | str = 0
    ts: Annotated[float, msgspec.Meta(ge=-1e19, le=1e19)] | None = None
    dur: Annotated[float, msgspec.Meta(ge=-1e19, le=1e19)] | None = None
    args: msgspec.Raw = msgspec.Raw(b"{}")


class _Link(msgspec.Struct, gc=False):
    correlation: int | None = None


class Sync(msgspec.Struct, gc=False):
    """What a call waited for, which only `enable_cuda_sync_events` records. Unknown is -1."""

    correlation: int = -1
    device: int = 0
    stream: int = -1
    wait_on_stream: int = -1
    record: int = msgspec.field(default=-1, name="wait_on_cuda_event_record_corr_id")


class _Group(msgspec.Struct):
    pg_name: str | int = ""
    ranks: list[Rank] | str = []  # text, in a trace that was asked for from outside the process


class _Distributed(msgspec.Struct):
    rank: Rank | None = None
    world_size: Size | None = None
    pg_config: list[_Group] | dict[str, _Group] = []


class _Device(msgspec.Struct):
    name: str = ""


class _File(msgspec.Struct, rename="camel"):
    trace_events: list[_Event] | None = None
    distributed_info: _Distributed = msgspec.field(default_factory=_Distributed)
    device_properties: list[_Device] = []
    base_time_nanoseconds: int = 0


class HostCall(NamedTuple):
    """A call of CUDA or HIP, or one of PyTorch's own that concerns a collective."""

    name: str
    thread: int | str
    start: float
    end: float
    correlation: int | None = None
    args: dict[str, Any] | None = None


@dataclass(slots=True, eq=False)
class GpuEvent:
    name: str
    is_copy: bool
    stream: str
    start: float
    end: float
    correlation: int | None
    args: dict[str, Any] | None  # only of a kernel of NCCL or RCCL

    @property
    def is_collective(self) -> bool:
        return self.args is not None


@dataclass
class Recording:
    """Times count from `origin`, which is in microseconds by the host's own clock."""

    path: Path
    rank: int | None
    world_size: int | None
    groups: dict[str, list[int]]
    devices: list[str]
    origin: float
    gpu_events: list[GpuEvent] = field(default_factory=list)
    calls: list[HostCall] = field(default_factory=list)
    operators: list[HostCall] = field(default_factory=list)
    syncs: dict[int, Sync] = field(default_factory=dict)
    steps: dict[int, tuple[float, float]] = field(default_factory=dict)
    unknown: Counter[str] = field(default_factory=Counter)  # by category


def stream_name(device: int | str, stream: int | str) -> str:
    return f"GPU {device}, stream {str(stream).removeprefix('stream ')}"


def read_recording(path: Path) -> Recording | None:
    """None if the file is JSON of another kind."""
    # The profiler copies names as they are, with control characters and bytes that are no UTF-8.
    text = read_unpacked(path, MAX_FILE_BYTES).translate(_BLANKED).decode("utf-8-sig", "replace")
    try:
        file = msgspec.json.decode(text, type=_File | list[msgspec.Raw], strict=False)
        if not isinstance(file, _File) or file.trace_events is None:
            return None
        return _recording(path, file, file.trace_events)
    except msgspec.ValidationError as error:
        raise FormatError(f"{path} is not as PyTorch's profiler writes it: {error}.") from None
    except (msgspec.DecodeError, RecursionError) as error:
        if "truncated" in str(error):
            raise FormatError(f"{path} is cut short: its JSON stops before its end.") from None
        raise FormatError(f"{path} is not JSON in UTF-8: {error}.") from None


def _recording(path: Path, file: _File, events: list[_Event]) -> Recording:
    spans = [event for event in events if event.ph == "X"]
    first = next((event.ts for event in spans if event.cat in _KERNELS | _COPIES), None)
    info = file.distributed_info
    groups = info.pg_config.values() if isinstance(info.pg_config, dict) else info.pg_config
    found = Recording(
        path,
        info.rank,
        info.world_size,
        {str(group.pg_name): group.ranks for group in groups if isinstance(group.ranks, list)},
        [device.name for device in file.device_properties],
        file.base_time_nanoseconds / 1000 + (first or 0.0),
    )
    for event in spans:
        if event.cat in _NO_WORK:
            continue
        if event.ts is None or event.dur is None:
            raise FormatError(f"{path}: the event {event.name!r:.80} lacks its ts or its dur.")
        # Times since 1970 leave a float too few digits to add a duration to.
        start = event.ts - (first or 0.0)
        _add(found, event, start, start + event.dur)
    if not found.gpu_events:
        raise FormatError(
            f"{path} has no GPU events. Profile with "
            "activities=[ProfilerActivity.CPU, ProfilerActivity.CUDA]."
        )
    return found


_decode_link = msgspec.json.Decoder(_Link, strict=False).decode
_decode_args = msgspec.json.Decoder(dict[str, Any]).decode


def _add(found: Recording, event: _Event, start: float, end: float) -> None:
    name = event.name
    category = event.cat
    if category in _OPERATORS:
        if name.startswith(_OF_COLLECTIVES):
            args = _decode_args(event.args)
            found.operators.append(HostCall(name, event.tid, start, end, args=args))
        elif step := _STEP.fullmatch(name):
            found.steps[int(step[1])] = start, end
    elif category in _CALLS:
        correlation = _decode_link(event.args).correlation
        found.calls.append(HostCall(name, event.tid, start, max(start, end), correlation))
    elif category in _KERNELS or category in _COPIES:
        if end < start:
            raise FormatError(f"{found.path}: {name!r:.80} has a negative duration.")
        is_copy = category in _COPIES
        is_collective = not is_copy and _is_collective(name)
        found.gpu_events.append(
            GpuEvent(
                name if is_copy else function_name(name),
                is_copy,
                stream_name(event.pid, event.tid),
                start,
                end,
                _decode_link(event.args).correlation,
                _decode_args(event.args) if is_collective else None,
            )
        )
    elif category == "cuda_sync":
        sync = msgspec.json.decode(event.args, type=Sync, strict=False)
        found.syncs[sync.correlation] = sync
    else:
        found.unknown[category] += 1


def _is_collective(kernel: str) -> bool:
    return any(library in kernel.lower() for library in ("nccl", "rccl", "msccl"))


@lru_cache(maxsize=2**12)
def function_name(signature: str) -> str:
    """A kernel's name, without the types that make it hundreds of letters long.

    >>> function_name("void at::native::(anonymous namespace)::softmax<float, 4>(float*, int)")
    'at::native::softmax'
    """
    plain = signature.replace("(anonymous namespace)::", "")
    plain = re.sub(r"^(void|std::enable_if<.*?>::type) ", "", plain)
    return (re.split(r"[<(]", plain, maxsplit=1)[0].strip() or signature)[:100] or "kernel"
