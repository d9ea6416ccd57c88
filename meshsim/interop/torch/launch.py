"""Running ranks on which torch.distributed works."""

import contextlib
import importlib.util
import os
import threading
import warnings
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Any, TypeVar

import torch  # noqa: F401 (the examples use it)
import torch.distributed as dist  # noqa: F401

from meshsim.errors import MeshsimError, ShardingError, unknown, whole_number
from meshsim.interop.torch import processes
from meshsim.interop.torch.cuda.session import Session
from meshsim.interop.torch.internals import distributed as internals
from meshsim.interop.torch.internals import versions
from meshsim.interop.torch.modules import OwnModules
from meshsim.interop.torch.notes import RunNotes
from meshsim.interop.torch.process_state import (
    ProcessState,
    Slot,
    fresh_state,
    restored,
    torchrun_variables,
)
from meshsim.interop.torch.processes import PROCESS, Process
from meshsim.interop.torch.steps import StepLimitReached, Steps
from meshsim.interop.torch.store import CONNECTIONS, Connections
from meshsim.runtime.communicator import Communicator, running_communicator
from meshsim.runtime.endpoint import rank_of
from meshsim.runtime.launch import launch, mesh_of, require_plain_function
from meshsim.sharding import Mesh

__tracebackhide__ = True

Result = TypeVar("Result")

DEVICES = ("cpu", "cuda")
OPTIONS = ("seed", "timeout", "faults", "device", "shapes_only", "steps", "private", "shared")

# A call site is the innermost line that is in none of these.
_LIBRARIES = (
    *("torch", "lightning", "lightning_fabric", "lightning_utilities", "pytorch_lightning"),
    *("accelerate", "torchmetrics", "transformers"),
)

_REGISTRY = Slot(lambda: None, lambda _: internals.register_groups(), None)
_one_at_a_time = threading.Lock()


def _wants_gpu(device: str | None, shapes_only: bool) -> bool:
    if device is not None and str(device) not in DEVICES:
        raise ShardingError(unknown("device", device, DEVICES))
    if shapes_only and str(device) == "cpu":
        raise ShardingError("a run with shapes only is one on virtual GPUs, so not on 'cpu'.")
    return bool(shapes_only) or str(device) == "cuda"


def spmd_with_torch(
    program: Callable[[Communicator], Result],
    mesh_or_size: Mesh | int,
    *,
    device: str | None = None,
    shapes_only: bool = False,
    steps: int | None = None,
    private: Iterable[str] = (),
    shared: Iterable[str] = (),
    initialise: bool = True,
    more_state: Callable[[], Iterable[Slot]] = tuple,
    home: dict[str, Any] | None = None,
    notes: RunNotes | None = None,
    **options: Any,
) -> list[Result]:
    """`spmd`, where each rank has the state of a process that torchrun started.

    home: the globals of a module that keeps what the ranks bind in it.
    notes: to be filled in, even if the run fails. With none, placeholders get a warning.
    """
    versions.require_known_torch()
    versions.warn_if_untested()
    mesh = mesh_of(mesh_or_size)
    found = notes or RunNotes()
    steps = None if steps is None else whole_number(steps, "the number of steps", ShardingError)
    session = Session(shapes_only) if _wants_gpu(device, shapes_only) else None
    specs = filter(None, map(importlib.util.find_spec, _LIBRARIES))
    folders = [folder for spec in specs for folder in spec.submodule_search_locations or ()]
    libraries = [os.path.join(folder, "") for folder in folders]
    tables: dict[int, Any] = {}
    modules = OwnModules(private, shared)
    variables = torchrun_variables(mesh)
    found.guesses = session.guesses if session else None

    def live(comm: Communicator) -> Result | None:
        rank = rank_of(comm)
        process = Process(comm, modules, Steps(steps), bool(session))
        rank.libraries += (*libraries, contextlib.__file__)
        rank.private = states[rank.number]
        rank.private.put_in()
        PROCESS.set(process)
        CONNECTIONS.set(Connections(tables))
        rank.must_finish = modules.is_in_shared_import
        rank.thread_setups.append(partial(_sharing_groups, states[rank.number]))
        gpus = int(variables[rank.number]["LOCAL_WORLD_SIZE"])
        try:
            with session.on(rank, gpus) if session else contextlib.nullcontext():
                return _to_the_end(program, process, initialise)
        finally:
            found.add(process)
            internals.forget_groups()
            rank.private.take_out()

    if not _one_at_a_time.acquire(blocking=False):
        raise MeshsimError("torch's state is the whole process's, so such runs cannot overlap.")
    try:
        states = [fresh_state(*each) for each in enumerate(variables)]
        for state in states:
            state.slots += [*modules.slots(), *more_state()]
        with (
            restored(states),
            processes.installed(bool(session)),
            session.installed() if session else contextlib.nullcontext(),
        ):
            found.outcome = launch(live, mesh, one_of_each_kind=bool(shapes_only), **options)
        modules.keep(home or {}, states)
    finally:
        _one_at_a_time.release()
    if not notes and (doubts := found.doubts()):
        warnings.warn("\n".join(doubts), stacklevel=3)
    return found.outcome.results


@contextlib.contextmanager
def _sharing_groups(state: ProcessState) -> Iterator[None]:
    """For a thread that a rank starts. From then on, its threads learn of each other's groups."""
    if not any(slot is _REGISTRY for slot in state.slots):
        state.slots.append(_REGISTRY)
    internals.register_groups()
    try:
        yield
    finally:
        internals.forget_groups()


def _to_the_end(
    program: Callable[[Communicator], Result], process: Process, initialise: bool
) -> Result | None:
    if initialise:
        processes.init_process_group()
        process.initialised_for_it = True
    try:
        result = program(process.comm)
    except StepLimitReached:
        rank_of(process.comm).unwaited.clear()  # it had no chance to wait for them
        return None
    process.finish()
    return result


def spawn(
    fn: Callable[..., Result], mesh_or_size: Mesh | int, *args: Any, **options: Any
) -> list[Result]:
    """Run a function on every rank, with torch.distributed initialised as by torchrun.

    Its options are `seed`, `timeout` and `faults`, as for `spmd`, and these:

    - `device`: "cuda" gives each rank a virtual GPU, whose operators a trace records. The default
      is "cpu".
    - `shapes_only=True`: virtual GPUs with no data, for jobs of any size. One rank of each kind
      runs, and stands for the rest.
    - `steps`: stop each rank, with the result None, when its optimizers have stepped this often.
    - `private`: names of installed packages that each rank is to have its own copy of.
    - `shared`: names of your own packages that are to be imported once, for all ranks.

    Args:
        fn: Called as `fn(rank, world_size, *args)`. Ranks count in mesh order.
        mesh_or_size: The mesh, or a number of ranks.
        *args: Passed to every rank. They are shared, not copied.
        **options: Those above.

    Returns:
        What each rank returned, in order of rank.

    Raises:
        DeadlockError: If no rank can go on, or the time is up.
        MismatchError: If ranks disagree about a call.
        ShardingError: If the value of an option is wrong.
        MeshsimError: If another such run is going on, since torch's state is the whole process's.

    Example:
        >>> def program(rank, world_size):
        ...     x = torch.tensor([rank], device="cuda")
        ...     dist.all_reduce(x)
        ...     return x.item()
        >>> spawn(program, 4, device="cuda")
        [6, 6, 6, 6]
    """
    require_plain_function(fn)
    if strange := options.keys() - set(OPTIONS):
        raise TypeError(f"spawn() got an unexpected keyword argument {min(strange)!r}")
    options["home"] = getattr(fn, "__globals__", None)
    return spmd_with_torch(lambda c: fn(c.rank, c.world_size, *args), mesh_or_size, **options)


def communicator() -> Communicator:
    """Reach meshsim from inside a torch program, as is needed to declare `compute`.

    Returns:
        The communicator of the rank that is running.

    Raises:
        MeshsimError: If no program is running.
    """
    return running_communicator("communicator()")
