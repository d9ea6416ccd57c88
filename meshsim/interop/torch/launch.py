"""Running ranks on which torch.distributed works."""

import contextlib
import importlib.util
import inspect
import os
import threading
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextvars import ContextVar
from typing import Any, TypeVar
from unittest import mock

import torch
import torch.distributed as dist

from meshsim.errors import MeshsimError, ShardingError
from meshsim.interop.torch.internals import distributed as internals
from meshsim.interop.torch.internals import versions
from meshsim.interop.torch.modules import OwnModules
from meshsim.interop.torch.patching import replaced
from meshsim.interop.torch.process_group import BACKEND, ProcessGroup
from meshsim.interop.torch.process_state import Slot, fresh_state, restored, torchrun_variables
from meshsim.interop.torch.store import Store
from meshsim.interop.torch.tensors import no_cuda
from meshsim.interop.torch.work import Work
from meshsim.runtime.communicator import Communicator
from meshsim.runtime.launch import mesh_of, require_plain_function, spmd
from meshsim.sharding import Mesh

__tracebackhide__ = True

Result = TypeVar("Result")

# A call site is the innermost line that is in none of these.
_LIBRARIES = (
    *("torch", "lightning", "lightning_fabric", "lightning_utilities", "pytorch_lightning"),
    *("accelerate", "torchmetrics", "transformers"),
)

_one_at_a_time = threading.Lock()
_initialise, _TCPStore = dist.init_process_group, vars(dist)["TCPStore"]


class _Process:
    """The torch side of one rank."""

    def __init__(self, comm: Communicator, stores: dict[int, Store], modules: OwnModules) -> None:
        self.comm, self.stores, self.identity = comm, stores, internals.new_identity()
        self.modules = modules
        self.unclaimed: dict[Work, None] = {}
        self.initialised_for_it = False
        self._groups_made = Counter[tuple[str, tuple[int, ...]]]()

    def new_group(self, name: str, ranks: Sequence[int], description: str) -> ProcessGroup:
        group = self.comm._group
        if ranks:  # a name comes round again after destroy_process_group
            self._groups_made[key := (name, tuple(ranks))] += 1
            title = f"#{name}" if description == "undefined" else description.removeprefix("mesh_")
            group = group.subset(ranks, title, (key, self._groups_made[key]))
        return ProcessGroup(
            Communicator(self.comm._rank, group), self.unclaimed, self.modules, name
        )

    def finish(self) -> None:
        """See torch's own dropped requests through."""
        for work in list(self.unclaimed):
            for request in work.requests:
                request._abandon()
            work.requests = []
            internals.release_results(work.outputs)


_PROCESS: ContextVar[_Process] = ContextVar("process")


def _process() -> _Process:
    if (process := _PROCESS.get(None)) is None:
        raise MeshsimError("while meshsim runs a torch program, only its ranks can make groups.")
    return process


def _init_process_group(*args: Any, **kwargs: Any) -> None:
    """Whatever backend and address a program names, it gets the rank that it runs on."""
    if (process := _PROCESS.get(None)) is None:
        return _initialise(*args, **kwargs)
    given = inspect.signature(_initialise).bind(*args, **kwargs).arguments
    if getattr(device := given.get("device_id"), "type", device) not in (None, "cpu"):
        no_cuda()
    ours: dict[str, Any] = {"rank": process.comm.rank, "world_size": process.comm.world_size}
    for name, value in ours.items():
        if given.get(name, -1) not in (-1, value):
            raise ShardingError(
                f"init_process_group got {name}={given[name]}, but here it is {value}. "
                "Read it from the environment, or start as many ranks as the program expects."
            )
    if process.initialised_for_it and dist.is_initialized():
        process.initialised_for_it = False
        return None
    return _initialise("gloo", **ours)


@contextlib.contextmanager
def _installed() -> Iterator[None]:
    class TCPStore(Store):  # a class, since annotations and isinstance name it
        def __new__(cls, host_name: str, port: int, *args: Any, **kwargs: Any) -> Any:
            if _PROCESS.get(None) is None:
                return _TCPStore(host_name, port, *args, **kwargs)
            return _process().stores[port]

    def barrier(group: Any = None, timeout: Any = None, wait_all_ranks: bool = False) -> None:
        dist.barrier(group)

    with contextlib.ExitStack() as undo:
        for owner, name, value in (
            (dist, "init_process_group", _init_process_group),
            (dist.distributed_c10d, "init_process_group", _init_process_group),
            (dist.device_mesh, "init_process_group", _init_process_group),
            (dist, "monitored_barrier", barrier),
            (torch.cuda, "is_available", lambda: False),
            (torch.cuda, "set_device", no_cuda),
        ):
            undo.enter_context(replaced(owner, name, value))
        undo.enter_context(mock.patch.object(dist, "TCPStore", TCPStore))
        # A rank that stopped for a collective inside the compiler would keep the compiler's lock.
        undo.enter_context(torch.compiler.set_stance("force_eager"))
        with internals.redirected(
            BACKEND,
            lambda *group: _process().new_group(*group),
            Store(),
            lambda: _process().identity,
            no_cuda,
        ):
            yield


def spmd_with_torch(
    program: Callable[[Communicator], Result],
    mesh_or_size: Mesh | int,
    *,
    initialise: bool = True,
    more_state: Callable[[], Iterable[Slot]] = tuple,
    private: Iterable[str] = (),
    shared: Iterable[str] = (),
    home: dict[str, Any] | None = None,
    **options: Any,
) -> list[Result]:
    """`spmd`, where each rank has the state of a process that torchrun started."""
    versions.require_known_torch()
    versions.warn_if_untested()
    mesh = mesh_of(mesh_or_size)
    specs = filter(None, map(importlib.util.find_spec, _LIBRARIES))
    libraries = [path + os.sep for spec in specs for path in spec.submodule_search_locations or ()]

    stores: dict[int, Store] = defaultdict(Store)  # by port
    modules = OwnModules(private, shared)

    def live(comm: Communicator) -> Result:
        rank, process = comm._rank, _Process(comm, stores, modules)
        rank.libraries += (*libraries, contextlib.__file__)
        rank.private = states[rank.number]
        rank.private.put_in()
        _PROCESS.set(process)
        try:
            if initialise:
                _init_process_group()
                process.initialised_for_it = True
            result = program(comm)
            process.finish()
            return result
        finally:
            internals.forget_groups()
            rank.private.take_out()

    if not _one_at_a_time.acquire(blocking=False):
        raise MeshsimError("torch's state is the whole process's, so such runs cannot overlap.")
    try:
        states = [fresh_state(*each) for each in enumerate(torchrun_variables(mesh))]
        for state in states:
            state.slots += [*modules.slots(), *more_state()]
        with restored(states), _installed():
            results = spmd(live, mesh, **options)
        modules.keep(home or {}, states)
        return results
    finally:
        _one_at_a_time.release()


def spawn(
    fn: Callable[..., Result], mesh_or_size: Mesh | int, *args: Any, **options: Any
) -> list[Result]:
    """Call `fn(rank, world_size, *args)` on every rank, with torch.distributed initialised.

    >>> def program(rank, world_size):
    ...     x = torch.tensor([rank])
    ...     dist.all_reduce(x)
    ...     return x.item()
    >>> spawn(program, 4)
    [6, 6, 6, 6]

    Ranks count in mesh order. The options are those of `spmd`: `seed`, `timeout` and `faults`.
    """
    require_plain_function(fn)
    if unknown := options.keys() - {"seed", "timeout", "faults", "private", "shared"}:
        raise TypeError(f"spawn() got an unexpected keyword argument {min(unknown)!r}")
    options["home"] = getattr(fn, "__globals__", None)
    return spmd_with_torch(lambda c: fn(c.rank, c.world_size, *args), mesh_or_size, **options)


def communicator() -> Communicator:
    """The communicator of the rank that is running, with which a program can declare `compute`."""
    return Communicator._running("communicator()")
