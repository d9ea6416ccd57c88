"""torch.cuda and torch.accelerator, answered from the rank's virtual GPU."""

import contextlib
import secrets
import uuid
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from types import SimpleNamespace
from typing import Any
from unittest import mock

import torch
import torch.distributed as dist

from meshsim.interop.torch.cuda import streams, tensors
from meshsim.interop.torch.cuda.gpus import GPU, current_gpu
from meshsim.interop.torch.cuda.unavailable import needs_gpu
from meshsim.interop.torch.internals import cuda, dispatch
from meshsim.interop.torch.patching import replaced, standing_in_for

__tracebackhide__ = True

# A compute capability says which arithmetic a chip has: each came with one of these dtypes.
_CAPABILITIES = {
    "float4_e2m1fn": (10, 0),
    "float8_e4m3fn": (9, 0),
    "float8_e4m3fnuz": (9, 0),
    "bfloat16": (8, 0),
    "float16": (7, 0),
}
# Machines do not list these, and no prediction uses them. They are there for scripts that ask.
_NOMINAL = {
    "multi_processor_count": 128,
    "max_threads_per_multi_processor": 2048,
    "warp_size": 32,
    "clock_rate": 1_500_000,
    "memory_bus_width": 4096,
    "L2_cache_size": 2**25,
    "is_integrated": 0,
}
_DO_NOTHING = """
    init empty_host_cache ipc_collect set_per_process_memory_fraction
    set_sync_debug_mode reset_accumulated_memory_stats
""".split()


def _properties(device: Any = None) -> SimpleNamespace:
    gpu = current_gpu()
    listed = (level for dtype, level in _CAPABILITIES.items() if dtype in gpu.kind.flops)
    major, minor = next(listed, _CAPABILITIES["bfloat16"])
    return SimpleNamespace(
        name=gpu.kind.name.upper() if gpu.kind.flops else "virtual GPU",
        total_memory=gpu.memory,
        major=major,
        minor=minor,
        uuid=uuid.UUID(int=gpu.place_of(device) % gpu.count),
        # In kHz, with two transfers a cycle, so that the bandwidth worked out from it is right.
        memory_clock_rate=int(
            (gpu.kind.memory_bandwidth or 1e12) * 8 / 2e3 / _NOMINAL["memory_bus_width"]
        ),
        **_NOMINAL,
    )


def _exchange_device(device: Any) -> int:
    """Make it the current one, and return that which was. A negative number changes nothing."""
    gpu = current_gpu()
    before = gpu.index
    if not isinstance(device, int) or device >= 0:
        if (place := gpu.place_of(device)) < 0:
            raise ValueError(f"Expected a cuda device, but got: {device}")
        gpu.index = place
    return before


def _set_device(device: Any) -> None:
    _exchange_device(device)


def _memory_stats(device: Any = None) -> dict[str, int]:
    gpu = current_gpu()
    stats = defaultdict[str, int](int, num_alloc_retries=0, num_ooms=0)
    figures = dict.fromkeys(
        ("allocated", "active", "requested"), (gpu.accelerator.allocated, gpu.peak)
    )
    figures["reserved"] = gpu.allocator.reserved, gpu.allocator.peak
    for kind, (now, peak) in figures.items():
        stats |= {f"{kind}_bytes.all.current": now, f"{kind}_bytes.all.peak": peak}
    return stats


def _reset_peak(device: Any = None) -> None:
    gpu = current_gpu()
    gpu.peak = gpu.accelerator.allocated
    gpu.allocator.peak = gpu.allocator.reserved


def _memory_info(device: Any = None) -> tuple[int, int]:
    gpu = current_gpu()
    return max(gpu.memory - gpu.allocator.reserved, 0), gpu.memory


def _memory_summary(device: Any = None, abbreviated: bool = False) -> str:
    gpu = current_gpu()
    return f"{gpu.accelerator.allocated:,} bytes are allocated, and the peak is {gpu.peak:,}."


def _seed(seed: int) -> None:
    if gpu := GPU.get(None):
        gpu.generator.manual_seed(int(seed))


def _set_state(new_state: torch.Tensor, device: Any = None) -> None:
    current_gpu().generator.set_state(new_state)


def _no_graphs(*args: Any, **kwargs: Any) -> None:
    raise needs_gpu("a CUDA graph", "replays kernels that only a GPU has recorded")


class _GpuGenerator(torch.Generator):
    device: Any = torch.device("cuda")


def _generator(device: Any = "cpu") -> torch.Generator:
    is_cuda = torch.device(device).type == "cuda"
    return _GpuGenerator() if is_cuda else dispatch.Generator(device)


def _device(*args: Any, **kwargs: Any) -> torch.device:
    return dispatch.Device(*map(tensors.named_device, args[:1]), *args[1:], **kwargs)


class _DefaultGenerators(Sequence[torch.Generator]):
    def __getitem__(self, index: Any) -> Any:
        return [current_gpu().generator for _ in range(len(self))][index]

    def __len__(self) -> int:
        return current_gpu().count


class _NcclOptions(SimpleNamespace):
    """It takes any setting, and none changes the prediction."""

    def __init__(self, is_high_priority_stream: bool = False) -> None:
        super().__init__(config=SimpleNamespace(), _timeout=None)


def _each(names: str, function: Callable[..., Any]) -> dict[str, Callable[..., Any]]:
    return dict.fromkeys(names.split(), function)


_FUNCTIONS: dict[str, Callable[..., Any]] = {
    **dict.fromkeys(_DO_NOTHING, lambda *args, **kwargs: None),
    **_each("is_available is_initialized is_tf32_supported", lambda: True),
    "is_bf16_supported": lambda including_emulation=True: (
        including_emulation or _properties().major >= 8
    ),
    "is_current_stream_capturing": lambda: False,
    "device_count": lambda: current_gpu().count,
    **_each("current_device current_device_index current_device_idx", lambda: current_gpu().index),
    **_each("set_device set_device_index set_device_idx", _set_device),
    "get_device_properties": _properties,
    "get_device_name": lambda device=None: _properties().name,
    "can_device_access_peer": lambda device, peer_device: True,
    "synchronize": lambda device=None: current_gpu().accelerator.synchronize(),
    "current_stream": streams.current_stream,
    "default_stream": streams.default_stream,
    "set_stream": streams.set_stream,
    "stream": streams.StreamContext,
    "memory_stats": _memory_stats,
    "memory_summary": _memory_summary,
    "memory_allocated": lambda device=None: current_gpu().accelerator.allocated,
    "max_memory_allocated": lambda device=None: current_gpu().peak,
    "memory_reserved": lambda device=None: current_gpu().allocator.reserved,
    "max_memory_reserved": lambda device=None: current_gpu().allocator.peak,
    "empty_cache": lambda: current_gpu().allocator.empty_cache(),
    **_each(
        "reset_peak_memory_stats reset_max_memory_allocated reset_max_memory_cached", _reset_peak
    ),
    **_each("mem_get_info get_memory_info", _memory_info),
    **_each("manual_seed manual_seed_all", _seed),
    **_each("seed seed_all", lambda: _seed(secrets.randbits(63))),
    "initial_seed": lambda: current_gpu().generator.initial_seed(),
    "get_rng_state": lambda device=None: current_gpu().generator.get_state(),
    "set_rng_state": _set_state,
    "set_rng_state_all": lambda new_states: _set_state(list(new_states)[current_gpu().index]),
    **_each("make_graphed_callables graph_pool_handle", _no_graphs),
}


@contextlib.contextmanager
def installed() -> Iterator[None]:
    def nothing(*args: Any, **kwargs: Any) -> int:
        return 0

    def capability(device: Any = None) -> tuple[int, int]:
        return _properties().major, _properties().minor

    start_profile: Callable[..., None] = torch.autograd.profiler.profile.__init__

    def profile_the_host(*args: Any, **kwargs: Any) -> None:
        start_profile(*args, **kwargs | {"use_device": None, "use_cpu": True})

    gpu = torch.cuda
    accelerator = torch.accelerator
    modules = gpu, gpu.memory, gpu.random, gpu.graphs, accelerator, accelerator.memory
    functions: list[tuple[Any, str, Callable[..., Any]]]
    functions = [(m, name, f) for m in modules for name, f in _FUNCTIONS.items() if name in vars(m)]
    functions += [(gpu.nvtx, name, nothing) for name in ("range_push", "range_pop", "mark")]
    functions += [(gpu.profiler, name, nothing) for name in ("start", "stop")]
    functions += [
        (gpu, "get_device_capability", capability),
        (gpu.nccl, "version", lambda: (2, 27, 0)),
        (torch.backends.cudnn, "is_acceptable", lambda tensor: False),
        (torch.autograd.profiler.profile, "__init__", profile_the_host),
        (dist, "is_nccl_available", lambda: True),
    ]
    pairs = ("Stream", streams.Stream), ("Event", streams.Event)
    classes: list[tuple[Any, str, Any]] = [
        (m, name, kind) for m in (torch, gpu, gpu.streams) for name, kind in pairs
    ]
    classes += [
        (torch.version, "cuda", "12.8"),
        (gpu, "StreamContext", streams.StreamContext),
        (gpu, "CUDAGraph", standing_in_for(gpu.CUDAGraph, _no_graphs)),
        (gpu, "default_generators", _DefaultGenerators()),
        (torch, "Generator", standing_in_for(dispatch.Generator, _generator)),
        (torch, "device", standing_in_for(dispatch.Device, _device)),
        (dist, "ProcessGroupNCCL", type("ProcessGroupNCCL", (), {"Options": _NcclOptions})),
    ]
    with contextlib.ExitStack() as undo:
        for owner, name, function in functions:
            undo.enter_context(replaced(owner, name, function))
        for owner, name, value in classes:
            undo.enter_context(mock.patch.object(owner, name, value, create=True))
        undo.enter_context(
            cuda.told_of_a_gpu(tensors.device_of, _exchange_device, tensors.named_device)
        )
        yield
