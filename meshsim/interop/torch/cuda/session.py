"""Putting the virtual GPUs in place for one run, and giving each rank and its threads theirs."""

import contextlib
import copy
import gc
import sys
from collections import Counter
from collections.abc import Callable, Hashable, Iterator
from contextvars import ContextVar
from types import FrameType

import torch

from meshsim.interop.torch.cuda import (
    autocast,
    batch_norm,
    interface,
    kernels,
    reading,
    tensors,
    unavailable,
)
from meshsim.interop.torch.cuda.gpus import GPU, HOST_TIME, Gpu, StorageTag, current_gpu
from meshsim.interop.torch.cuda.operators import OperatorFacts, OperatorObserver
from meshsim.interop.torch.internals import cuda, dispatch
from meshsim.interop.torch.patching import replaced
from meshsim.runtime.accelerators import Accelerator
from meshsim.runtime.ranks import Rank
from meshsim.support.call_sites import CallSite

__tracebackhide__ = True

_OPERATORS: ContextVar[OperatorObserver] = ContextVar("operators")
# These modules remember whether there is a GPU, for as long as the process lives.
_REMEMBER = ("transformers.utils.import_utils", "accelerate.utils.imports")


class Session:
    """`guesses` counts, by line, the reads that got a placeholder."""

    def __init__(self, shapes_only: bool) -> None:
        self.guesses = Counter[CallSite]() if shapes_only else None
        self._facts: dict[Hashable, OperatorFacts] = {}

    @contextlib.contextmanager
    def installed(self) -> Iterator[None]:
        with contextlib.ExitStack() as undo:
            undo.callback(_forget_answers)
            _forget_answers()
            for part in (unavailable, kernels, batch_norm, autocast, tensors, reading, interface):
                undo.enter_context(part.installed())
            if self.guesses is not None:
                undo.enter_context(cuda.without_checkpoints(lambda: current_gpu().note_guess()))
            undo.enter_context(cuda.told_of_compiled_calls(_notice_compiled_call))
            undo.enter_context(replaced(gc, "collect", _collector(gc.collect)))
            gc.freeze()  # so that a collection need not look through all of torch
            undo.callback(gc.unfreeze)
            gc.callbacks.append(_note_collection)
            undo.callback(gc.callbacks.remove, _note_collection)
            yield

    @contextlib.contextmanager
    def on(self, rank: Rank, gpus_on_its_node: int) -> Iterator[None]:
        mesh = rank.world.mesh
        kind = mesh.topology.device_type(mesh.ranks[rank.number])
        seed = 2**32 + 2**30 + rank.number  # apart from the host's, as in a new process
        gpu = Gpu(kind, gpus_on_its_node, seed, rank.libraries, self.guesses)
        rank.log = gpu.accelerator.log
        rank.streams = gpu.accelerator.note
        rank.thread_setups.append(lambda: self._using(_unrecorded(gpu)))
        try:
            with self._using(gpu):
                yield
        finally:
            gpu.accelerator.is_open = False

    @contextlib.contextmanager
    def _using(self, gpu: Gpu) -> Iterator[None]:
        GPU.set(gpu)
        _OPERATORS.set(operators := OperatorObserver(gpu, self._facts))
        with operators, dispatch.with_cuda_autocast():
            yield


def _unrecorded(gpu: Gpu) -> Gpu:
    """A rank's own threads, such as prefetchers, can use its GPU, but are not recorded."""
    same = copy.copy(gpu)
    same.accelerator = Accelerator(HOST_TIME)
    same.is_recording = False
    same.destination = None
    same.casts = {}
    return same


def _notice_compiled_call(frame: FrameType, is_compiled: bool | None) -> None:
    if operators := _OPERATORS.get(None):
        operators.fusion.notice(frame, is_compiled)


def _note_collection(phase: str, details: object) -> None:
    StorageTag.is_collecting = phase == "start"


def _collector(collect: Callable[[int], int]) -> Callable[..., int]:
    """`gc.collect`, made one of the fixed points at which freed garbage is logged.

    A collection of generation 0 is not one. meshsim makes those itself when a Numba kernel is
    first loaded, and a run's log must not depend on which kernels the process has used before.
    """

    def collect_and_log(generation: int = 2) -> int:
        found = collect(generation)
        if generation and (gpu := GPU.get(None)):
            gpu.release_garbage()
        return found

    return collect_and_log


def _forget_answers() -> None:
    torch.get_device_module.cache_clear()
    for module in filter(None, map(sys.modules.get, _REMEMBER)):
        for function in list(vars(module).values()):
            if callable(function) and hasattr(function, "cache_clear"):
                function.cache_clear()
