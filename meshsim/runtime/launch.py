"""`spmd`: run one function on every rank."""

import functools
import inspect
import numbers
from collections.abc import Callable, Iterable, Sequence
from types import TracebackType
from typing import Any, NamedTuple, TypeVar

from meshsim.errors import DeadlockError, MismatchError, ShardingError, whole_number
from meshsim.runtime import blocking, diagnosis
from meshsim.runtime.communicator import Communicator, communicator_of
from meshsim.runtime.faults import Kill, Slow
from meshsim.runtime.groups import Group
from meshsim.runtime.logs import Log, steps_of
from meshsim.runtime.partial_runs import PartialRun
from meshsim.runtime.ranks import CURRENT, Rank
from meshsim.runtime.scheduler import Scheduler
from meshsim.sharding import Mesh
from meshsim.support.call_sites import PACKAGE
from meshsim.units import Quantity, parse_time
from meshsim.workloads.recording import ACTIVE, record

__tracebackhide__ = True

Result = TypeVar("Result")

MAX_RANKS = 16_384


def spmd(
    program: Callable[..., Result],
    mesh_or_size: Mesh | int,
    *args: Any,
    seed: int | None = None,
    timeout: Quantity | None = None,
    faults: Iterable[Kill | Slow] = (),
) -> list[Result]:
    """Run one function on every rank of a mesh.

    Ranks are threads that take turns in a fixed order, so a run repeats exactly. An error on one
    rank ends the run, and is raised here with a note that names the rank.

    Args:
        program: Called as `program(comm, *args)`, with the rank's own Communicator.
        mesh_or_size: The mesh, or a number of ranks, which then lie along one axis, "world". There
            may be 16,384.
        *args: Passed to every rank. They are shared, not copied.
        seed: Picks another legal order of turns, to flush out races. None is the fixed order.
        timeout: The most real time for the run, in seconds or as text such as "10s". None is no
            limit: ranks that wait for each other are found at once without one.
        faults: Each a `testing.Kill` or a `testing.Slow`.

    Returns:
        What each rank returned, in mesh order.

    Raises:
        DeadlockError: If no rank can go on, or the time is up. It says who waits for whom, and
            where.
        MismatchError: If ranks disagree about a call, or leave a request unfinished.
        ShardingError: If there are too many ranks, or the program has `async` or `yield`.

    Example:
        >>> mesh = Mesh({"dp": 2, "tp": 2})
        >>> spmd(lambda comm: int(comm["tp"].all_reduce(comm.rank)), mesh)
        [1, 1, 5, 5]
    """
    require_plain_function(program)
    return launch(lambda comm: program(comm, *args), mesh_or_size, seed, timeout, faults).results


class RunResult(NamedTuple):
    """`doubted` are ranks that were not run, although those that stand for them differed."""

    results: list[Any]
    ran: Sequence[int]
    doubted: Sequence[int] = ()


def launch(
    program: Callable[[Communicator], object],
    mesh_or_size: Mesh | int,
    seed: int | None = None,
    timeout: Quantity | None = None,
    faults: Iterable[Kill | Slow] = (),
    one_of_each_kind: bool = False,
) -> RunResult:
    """With `one_of_each_kind`, a rank that is not run has the result of one that stands for it."""
    mesh = mesh_of(mesh_or_size)
    seed = None if seed is None else whole_number(seed, "the seed", ShardingError, 0)
    if (limit := None if timeout is None else parse_time(timeout)) == 0:
        raise ShardingError("the timeout must be above zero. For no limit, leave it out.")

    scheduler = Scheduler(seed, lambda: diagnosis.stall(ranks))
    world = Group(mesh, range(mesh.size), axes=mesh.axis_names)
    ranks = [Rank(number, world, scheduler, (PACKAGE,)) for number in range(mesh.size)]
    _inject(faults, ranks)
    if one_of_each_kind and faults:
        raise ShardingError("a fault strikes one rank, so it needs a run of all, with values.")
    partial_run = PartialRun(ranks) if one_of_each_kind else None
    if ACTIVE.get() or partial_run:
        for rank in ranks:
            rank.log = []

    def live(rank: Rank) -> object:
        CURRENT.set(rank)
        ACTIVE.set(())  # the caller's traces get the whole run, once it has ended
        try:
            return program(communicator_of(rank, world))
        except BaseException:
            if rank.killed_at:  # a library may have turned Killed into an error of its own
                return None
            raise

    with blocking.installed(ranks):
        scheduler.run(ranks[:1] if partial_run else ranks, live, limit)
    if error := scheduler.failure or diagnosis.left_over(ranks):
        raise _annotated(error, scheduler, seed, ranks)
    logs = (
        partial_run.logs()
        if partial_run
        else {r.number: Log([r.number], r.log or ()) for r in ranks}
    )
    if ACTIVE.get():
        record(mesh, *steps_of(mesh, list(logs.values()), joins_messages=bool(ranks[0].streams)))
    stand_in_of = {
        number: ranks[stand_in] for stand_in, log in logs.items() for number in log.ranks
    }
    results = [stand_in_of[number].result for number in range(mesh.size)]
    return RunResult(results, sorted(logs), partial_run.doubted if partial_run else ())


def require_plain_function(program: object) -> None:
    lazy = (inspect.iscoroutinefunction, inspect.isgeneratorfunction, inspect.isasyncgenfunction)
    if not callable(program) or any(test(program) for test in lazy):
        raise ShardingError(
            f"a program is a function, with no `async` or `yield`, not {program!r}."
        )


def mesh_of(mesh_or_size: Mesh | int) -> Mesh:
    if not isinstance(mesh_or_size, Mesh | numbers.Number):
        raise ShardingError(f"expected a Mesh or a number of ranks, not {mesh_or_size!r}.")
    size = mesh_or_size.size if isinstance(mesh_or_size, Mesh) else mesh_or_size
    if (size := whole_number(size, "the number of ranks", ShardingError)) > MAX_RANKS:
        raise ShardingError(
            f"a program may have {MAX_RANKS:,} ranks, each a thread, and this one has {size:,}. "
            "The whole-mesh collectives and `estimate` go further."
        )
    return mesh_or_size if isinstance(mesh_or_size, Mesh) else _plain_mesh(size)


@functools.lru_cache(maxsize=16)
def _plain_mesh(size: int) -> Mesh:
    return Mesh({"world": size})


def _inject(faults: Iterable[Kill | Slow], ranks: list[Rank]) -> None:
    for fault in faults if isinstance(faults, Iterable) else [faults]:
        if not isinstance(fault, Kill | Slow):
            raise ShardingError(f"a fault is a Kill or a Slow of meshsim.testing, not {fault!r}.")
        rank = ranks[whole_number(fault.rank, "a fault's rank", ShardingError, 0, len(ranks) - 1)]
        if isinstance(fault, Kill):
            rank.kill_at = min(rank.kill_at, fault.call)
        else:
            rank.compute_factor *= fault.factor
            rank.call_delay += parse_time(fault.delay)


def _annotated(
    error: BaseException, scheduler: Scheduler, seed: int | None, ranks: list[Rank]
) -> BaseException:
    """Name the rank and the seed, and let a debugger land in a rank's own frames."""
    replay_it = [] if seed is None else [f"Replay this interleaving with seed={seed}."]
    raised_by = scheduler.raised_by
    if not raised_by or isinstance(error, DeadlockError):
        # A rank that communicates while it cleans up after an error leaves the others stranded.
        handled = {rank: rank.was_handling for rank in ranks if rank.was_handling}
        own = {r: h for r, h in handled.items() if not isinstance(h.error, DeadlockError)}
        causes = [rank for rank, (_, goes_on) in (own or handled).items() if goes_on]
        if causes and (own or not raised_by):
            raised_by = causes[0]
            effect = error
            error = handled[causes[0]].error
            error.add_note(f"Its clean-up then met this: {effect}")
        elif own:
            rank, (handling, _) = next(iter(own.items()))
            error.add_note(f"Rank {rank.number} was handling {handling!r}.")
    if raised_by:
        for note in [f"Raised on rank {raised_by.number} of {len(ranks):,}.", *replay_it]:
            error.add_note(note)
        return error
    if isinstance(error, MismatchError | DeadlockError):
        error.args = ("\n".join([str(error), *replay_it]),)
    stopped = [turn.stopped_at for turn in (scheduler.last, *ranks) if turn and turn.stopped_at]
    return error.with_traceback(_users_frames(stopped[0] if stopped else None))


def _users_frames(stack: TracebackType | None) -> TracebackType | None:
    """Cut a traceback after the last frame that is not meshsim's."""
    entry = stack
    last = None
    while entry:
        last = last if entry.tb_frame.f_code.co_filename.startswith(PACKAGE) else entry
        entry = entry.tb_next
    if last:
        last.tb_next = None
    return stack
