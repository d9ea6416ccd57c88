"""What one rank knows of its GPU, and the tag that says where a tensor's storage is."""

import contextlib
import itertools
from collections import Counter
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.distributed.utils

from meshsim.errors import MeshsimError
from meshsim.interop.torch.internals import dispatch
from meshsim.models.software import Software
from meshsim.runtime.accelerators import Accelerator
from meshsim.runtime.allocators import CachingAllocator, Piece, rounded
from meshsim.runtime.dataless import dataless
from meshsim.support.call_sites import PACKAGE, CallSite, call_site
from meshsim.topology import DeviceType

HOST = -1  # the place of what is on no GPU. A GPU's place is its index.

HOST_TIME = float(Software().host_time)  # to issue one kernel, as for the training planner

_UNLISTED_MEMORY = 80 * 2**30  # scripts divide by it, so a device that lists none needs a figure
_BYTE = np.dtype(np.uint8)
_addresses_made = itertools.count(1)


class Holding(NamedTuple):
    nbytes: int
    name: str
    piece: Piece


class Gpu:
    """`guesses` counts, by line, the reads that got a placeholder. All ranks share it."""

    def __init__(
        self,
        kind: DeviceType,
        count: int,
        seed: int,
        libraries: tuple[str, ...],
        guesses: Counter[CallSite] | None,
    ) -> None:
        self.kind = kind
        self.count = count
        self.libraries = libraries
        self.guesses = guesses
        self.shapes_only = guesses is not None
        self.accelerator = Accelerator(HOST_TIME)
        self.is_recording = True
        self.memory = kind.memory or _UNLISTED_MEMORY
        self.allocator = CachingAllocator(self.memory)
        self.generator = dispatch.Generator().manual_seed(seed)
        self.index = 0  # of the current device
        self.destination: int | None = None  # where the call that is running puts what it makes
        self.last_place = HOST
        self.peak = 0
        self.streams_made = 0
        self.garbage: list[Holding] = []  # freed by the collector, and not yet logged
        self.casts: dict[int, tuple[torch.Tensor, torch.Tensor]] = {}  # autocast's, of weights

    @contextlib.contextmanager
    def unrecorded(self) -> Iterator[None]:
        before = self.is_recording
        self.is_recording = False
        try:
            yield
        finally:
            self.is_recording = before

    def towards(
        self, place: int | None, call: Callable[..., Any], *args: Any, **kwargs: Any
    ) -> Any:
        before = self.destination
        self.destination = place
        try:
            return call(*args, **kwargs)
        finally:
            self.destination = before

    def place_of(self, device: Any) -> int:
        """Of a CUDA device or the CPU, named in any of torch's ways. None is the current GPU."""
        if not isinstance(device, int | None):
            device = dispatch.Device(device)
            if device.type != "cuda":
                return HOST
            device = device.index
        if device is not None and not 0 <= device < self.count:
            raise RuntimeError(
                f"CUDA error: invalid device ordinal {device}. This node has {self.count} GPUs, "
                "one for each of its ranks, so choose by LOCAL_RANK and not by RANK."
            )
        return self.index if device is None else device

    def note_guess(self) -> None:
        # DDP checks that all ranks have the same model, which is no concern of the user's.
        if (
            self.guesses is not None
            and call_site((PACKAGE,)).path != torch.distributed.utils.__file__
        ):
            self.guesses[call_site(self.libraries)] += 1

    def hold(self, nbytes: int, name: str) -> Holding:
        self.accelerator.hold(nbytes, name)
        self.peak = max(self.peak, self.accelerator.allocated)
        return Holding(nbytes, name, self.allocator.take(nbytes, self.accelerator.stream))

    def release(self, holding: Holding) -> None:
        self.accelerator.hold(-holding.nbytes, holding.name)
        self.allocator.give_back(holding.piece)

    def release_garbage(self) -> None:
        garbage = self.garbage
        self.garbage = []
        for holding in sorted(garbage, key=lambda each: each[:2]):
            self.release(holding)


GPU: ContextVar[Gpu] = ContextVar("gpu")


def current_gpu() -> Gpu:
    if (gpu := GPU.get(None)) is None:
        raise MeshsimError("while meshsim runs a program, only its ranks have a GPU.")
    return gpu


class StorageTag:
    """The tag of a storage. One with no tag is on the host, and has its true values.

    is_loose: torch made it in C++, where it does not say for which device. It goes along with
        whatever it is first used with.
    is_dataless: it has no memory. is_guessed: its values, if it has any, stem from placeholders.
    """

    # When Python collects garbage is chance, so what it frees is logged at a fixed point instead.
    is_collecting = False

    def __init__(self) -> None:
        self.place = HOST
        self.name = ""
        self.held: Holding | None = None
        self.is_loose = False
        self.is_dataless = False
        self.is_guessed = False
        self.is_pinned = False
        self.owner: Gpu | None = None
        self.unwritten: Callable[[], None] | None = None  # of a result inside a fused kernel

    def move(self, gpu: Gpu, place: int, nbytes: int, name: str) -> None:
        self.resize(0)
        self.place = place
        self.name = name
        self.owner = gpu if place != HOST and gpu.is_recording else None
        self.resize(nbytes)

    def resize(self, nbytes: int) -> None:
        before = self.held
        size = rounded(nbytes)
        if self.owner and size != (before.nbytes if before else 0):
            self.held = self.owner.hold(size, self.name) if size else None
            if before:
                self.owner.release(before)

    def __del__(self) -> None:
        if self.owner and self.held and self.owner.accelerator.is_open:
            if self.is_collecting:
                self.owner.garbage.append(self.held)
            else:
                self.owner.release(self.held)


def tag_of(storage: Any) -> StorageTag | None:
    tag: StorageTag | None = storage.__dict__.get("meshsim")
    return tag


def tagged(storage: Any) -> StorageTag:
    if (tag := tag_of(storage)) is None:
        tag = storage.meshsim = StorageTag()
    return tag


def storage_behind(tensor: torch.Tensor) -> Any:
    with dispatch.plain_calls():
        while (inner := dispatch.inner_tensor(tensor)) is not None:
            tensor = inner
        return dispatch.storage_of(tensor)


def tag_of_tensor(tensor: torch.Tensor) -> StorageTag | None:
    return tag_of(storage_behind(tensor))


def place_of(tensor: torch.Tensor) -> int:
    tag = tag_of_tensor(tensor)
    return tag.place if tag else HOST


def dataless_address(nbytes: int) -> int:
    """Programs tell storages apart by their addresses, so each gets another."""
    return int(dataless((nbytes,), _BYTE, 64 * next(_addresses_made)).ctypes.data) if nbytes else 0


def resize(storage: Any, nbytes: int) -> Any:
    """`UntypedStorage.resize_`, by which FSDP takes memory and gives it back."""
    tag = tag_of(storage)
    gpu = GPU.get(None)
    if tag and tag.place != HOST and gpu and gpu.shapes_only and not storage.nbytes():
        tag.is_dataless = tag.is_guessed = True
    if tag and tag.is_dataless:
        dispatch.repoint(storage, dataless_address(nbytes), nbytes)
    else:
        dispatch.resize_storage(storage, nbytes)
    if tag:
        tag.resize(nbytes)
    return storage
