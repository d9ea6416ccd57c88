"""The torch side of one rank: how it is initialised, and how it makes its process groups."""

import contextlib
import inspect
import sys
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar
from datetime import timedelta
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from meshsim.errors import MeshsimError, ShardingError
from meshsim.interop.torch import store
from meshsim.interop.torch.groups import NameOnCpu, ProcessGroup
from meshsim.interop.torch.internals import distributed as internals
from meshsim.interop.torch.modules import OwnModules
from meshsim.interop.torch.patching import replaced
from meshsim.interop.torch.process_group import BACKEND
from meshsim.interop.torch.steps import Steps
from meshsim.interop.torch.tensors import no_cuda
from meshsim.interop.torch.timeouts import chosen_seconds
from meshsim.interop.torch.work import Work
from meshsim.runtime.communicator import Communicator
from meshsim.runtime.endpoint import group_of, rank_of
from meshsim.runtime.requests import abandon
from meshsim.support.call_sites import CallSite, call_site

__tracebackhide__ = True

_initialise = dist.init_process_group
_get_backend = dist.get_backend
_monitored_barrier: Callable[..., None] = dist.monitored_barrier


class Process:
    def __init__(
        self,
        comm: Communicator,
        modules: OwnModules,
        steps: Steps,
        has_gpu: bool,
    ) -> None:
        self.comm = comm
        self.modules = modules
        self.steps = steps
        self.has_gpu = has_gpu
        self.identity = internals.new_identity()
        self.unclaimed: dict[Work, None] = {}
        self.initialised_for_it = False
        self.backend: str | None = None  # what it asked for, if anything
        self.looked_for_a_gpu: CallSite | None = None
        self._groups_made: Counter[tuple[str, tuple[int, ...]]] = Counter()

    def new_group(
        self, name: str, ranks: Sequence[int], description: str, backend: str, timeout: timedelta
    ) -> ProcessGroup | None:
        """Every rank hears of every group, and gets None if it is no member."""
        group = group_of(self.comm)
        if ranks:  # a name comes round again after destroy_process_group
            self._groups_made[key := (name, tuple(ranks))] += 1
            title = description.removeprefix("mesh_")
            if description == "undefined":
                title = _by_layout(ranks) if self.has_gpu else f"#{name}"
            group = group.subset(ranks, title, (key, self._groups_made[key]))
            if self.comm.rank not in ranks:
                return None
        made = ProcessGroup(
            Communicator(rank_of(self.comm), group), self.unclaimed, self.modules, name
        )
        self.name_backend(made, backend if ranks else self.backend)
        made.seconds = chosen_seconds(timeout)
        return made

    def name_backend(self, group: ProcessGroup, asked: str | None) -> None:
        if self.has_gpu:
            group.backend = str(asked or "nccl").lower()
            is_only_nccl = group.backend in ("nccl", "cuda:nccl")
            group.takes_host_tensors = not (self.backend and is_only_nccl)
        else:
            group.backend = NameOnCpu(str(asked) if "gloo" in str(asked) else BACKEND)

    def finish(self) -> None:
        """See torch's own dropped requests through."""
        for work in list(self.unclaimed):
            for request in work.requests:
                abandon(request)
            work.requests = []
            internals.release_results(work.outputs)


def _by_layout(ranks: Sequence[int]) -> str:
    """Groups that lie side by side get one name, so that they are priced as one."""
    gaps = set(np.diff(ranks).tolist())
    return f"{len(ranks)} ranks" + (f", {gaps.pop()} apart" if len(gaps) == 1 else "")


PROCESS: ContextVar[Process] = ContextVar("process")


def _process() -> Process:
    if (process := PROCESS.get(None)) is None:
        raise MeshsimError("while meshsim runs a torch program, only its ranks can make groups.")
    return process


def init_process_group(*args: Any, **kwargs: Any) -> None:
    """Whatever backend and address a program names, it gets the rank that it runs on."""
    if (process := PROCESS.get(None)) is None:
        return _initialise(*args, **kwargs)
    given = inspect.signature(_initialise).bind(*args, **kwargs).arguments
    if given.get("backend") == "fake":  # it talks to nobody, so it may claim any rank and size
        if process.initialised_for_it and dist.is_initialized():
            process.initialised_for_it = False
            dist.destroy_process_group()
        return _initialise(*args, **kwargs)
    device = given.get("device_id")
    if getattr(device, "type", device) not in (None, "cpu") and not process.has_gpu:
        no_cuda()
    ours: dict[str, Any] = {"rank": process.comm.rank, "world_size": process.comm.world_size}
    for name, value in ours.items():
        if given.get(name, -1) not in (-1, value):
            raise ShardingError(
                f"init_process_group got {name}={given[name]}, but here it is {value}. "
                "Read it from the environment, or start as many ranks as the program expects."
            )
    process.backend = given.get("backend")
    own = {name: given[name] for name in ("timeout", "store") if given.get(name) is not None}
    if process.initialised_for_it and dist.is_initialized():
        process.initialised_for_it = False
        world: Any = dist.group.WORLD
        process.name_backend(world, process.backend)
        if "timeout" in own:
            world.set_timeout(own["timeout"])
            world.get_group_store().set_timeout(own["timeout"])
        return internals.report_backend(world)
    return _initialise("gloo", **ours, **own)


def get_backend(group: Any = None) -> str:
    """torch would make a plain string of the name."""
    name = _get_backend(group)
    group = group or dist.group.WORLD
    return group.backend if isinstance(group, ProcessGroup) else name


def monitored_barrier(group: Any = None, timeout: Any = None, wait_all_ranks: bool = False) -> None:
    if not isinstance(group := group or dist.group.WORLD, ProcessGroup):
        return _monitored_barrier(group, timeout, wait_all_ranks)
    return group.monitored_barrier(timeout, wait_all_ranks)


def _finding_no_gpu(answer: object) -> Callable[..., object]:
    def look(*args: Any, **kwargs: Any) -> object:
        is_torch = sys._getframe(2).f_code.co_filename.startswith(internals.TORCH)
        if (process := PROCESS.get(None)) and not (is_torch or process.looked_for_a_gpu):
            process.looked_for_a_gpu = call_site(rank_of(process.comm).libraries)
        return answer

    return look


def _without_a_gpu() -> list[tuple[Any, str, Callable[..., Any]]]:
    return [
        *(
            (owner, "is_available", _finding_no_gpu(False))
            for owner in (torch.cuda, torch.accelerator)
        ),
        *((owner, "device_count", _finding_no_gpu(0)) for owner in (torch.cuda, torch.accelerator)),
        (torch.accelerator, "current_accelerator", _finding_no_gpu(None)),
        (torch.accelerator, "set_device_index", no_cuda),
        (torch.cuda, "set_device", no_cuda),
    ]


def _stepping(moment: Callable[[Steps, Any], None]) -> Callable[..., None]:
    return lambda optimizer, *call: moment(p.steps, optimizer) if (p := PROCESS.get(None)) else None


@contextlib.contextmanager
def installed(has_gpu: bool) -> Iterator[None]:
    with contextlib.ExitStack() as undo:
        for owner, name, value in (
            *(
                (module, function.__name__, function)
                for module in (dist, dist.distributed_c10d)
                for function in (init_process_group, get_backend, monitored_barrier)
            ),
            (dist.device_mesh, "init_process_group", init_process_group),
            *([] if has_gpu else _without_a_gpu()),
        ):
            undo.enter_context(replaced(owner, name, value))
        undo.enter_context(store.installed())
        undo.enter_context(register_optimizer_step_pre_hook(_stepping(Steps.before)))
        undo.enter_context(register_optimizer_step_post_hook(_stepping(Steps.after)))
        # A rank that stopped for a collective inside the compiler would keep the compiler's lock.
        undo.enter_context(torch.compiler.set_stance("force_eager"))
        with internals.redirected(
            BACKEND,
            lambda *group: _process().new_group(*group),
            lambda: store.CONNECTIONS.get().to_default(),
            lambda: _process().identity,
            no_cuda,
        ):
            yield
