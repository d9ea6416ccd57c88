"""`search`: every valid plan, priced in its best order of axes."""

from collections.abc import Sequence
from concurrent.futures import Executor
from functools import partial
from typing import Any, NamedTuple

from numpy.typing import ArrayLike, DTypeLike

from meshsim.models import catalogue
from meshsim.models.parallelism import changed_plan
from meshsim.models.software import Software
from meshsim.sweeps.running import run_all
from meshsim.topology import Topology
from meshsim.training.contest import Contest, Entry
from meshsim.training.job import Job
from meshsim.training.memory import screened_memory
from meshsim.training.program import Program
from meshsim.training.ranking import Ranking, Standings
from meshsim.training.screening import Screen
from meshsim.training.space import Space, Split
from meshsim.training.workload import operations_in

_MOST_TASKS = 64  # each carries the topology to its worker


class Findings(NamedTuple):
    fitting: list[Entry]
    closest: list[Entry]  # of each split in which nothing fits
    considered: int  # plans times orders
    played: int  # how many of those had their pipeline screened


def search(
    model: catalogue.ModelLike,
    topology: Topology,
    batch: int,
    seq: int,
    executor: Executor | None = None,
    *,
    progress: bool = True,
    software: Software | str | None = None,
    dtype: DTypeLike = "bfloat16",
    ranks: ArrayLike | None = None,
    imbalance: float = 1.0,
    **given: Any,
) -> Ranking:
    """Find the fastest plans that fit in memory, of those that use the whole topology.

    Each plan is listed once, in the order of axes that suits it best. Plans that the software would
    refuse are left out. Ctrl-C returns what has been found.

    Args:
        model: A Transformer, or anything that `model` takes.
        topology: The cluster.
        batch: The sequences of one step, on all devices together.
        seq: The tokens of each sequence.
        executor: Screens the plans, as in `sweep`. None screens them in this thread.
        progress: Whether a long search shows how far it has come.
        software: The framework, as for `step`.
        dtype: That of the matmuls, as for `step`.
        ranks: The devices to use, in the order of each plan's mesh. None is all of them.
        imbalance: The load on the fullest device of ep, as for `step`.
        **given: Fields of `Parallelism`. A value fixes one, and a list gives those to try.

    Returns:
        The steps that fit, fastest first.

    Raises:
        ShardingError: If no plan makes sense, the software refuses them all, or a keyword is
            unknown.
        TopologyError: If the devices do not state their memory, its bandwidth and their FLOP/s.
        FormatError: If the model cannot be found or read.

    Example:
        >>> from meshsim import hardware
        >>> found = search("llama3-8b", hardware("dgx-h100"), batch=8, seq=4096, tp=[4, 8], cp=1)
        >>> found[0].plan.tp, found[0].time <= found[1].time
        (4, True)
    """
    job = Job(catalogue.model(model), topology, batch, seq, software, dtype, ranks, imbalance)
    return search_in(Space(job, given, chosen=software is not None), executor, progress)


def search_in(space: Space, executor: Executor | None, progress: bool) -> Ranking:
    splits = space.splits()
    size = -(-len(splits) // _MOST_TASKS)
    tasks = [partial(_explore, space, splits[i : i + size]) for i in range(0, len(splits), size)]
    results, errors, interrupted = run_all(tasks, executor, "searching", progress)
    if errors:  # the best plan may be among those that were lost
        raise errors[min(errors)]
    found = [results[task] for task in sorted(results)]
    fitting = [entry for each in found for entry in each.fitting]
    misses = [] if fitting else [entry for each in found for entry in each.closest]
    nearest = sorted(misses, key=lambda entry: (entry.memory.total, entry.bound))[:1]
    return Ranking(
        space.job,
        Standings(Contest(space, fitting, progress)),
        Contest(space, nearest, progress).at(0) if nearest else None,
        sum(each.considered for each in found),
        sum(each.played for each in found),
        interrupted,
    )


def _explore(space: Space, splits: Sequence[Split]) -> Findings:
    fitting: list[Entry] = []
    closest: list[Entry] = []
    job = space.job
    considered = 0
    played = 0
    for split in splits:
        sized = [(plan, screened_memory(job, plan)) for plan in space.plans(split)]
        fit = [(plan, memory) for plan, memory in sized if memory.total <= job.capacity]
        screen = Screen(job, space.orders(split))
        considered += len(sized) * len(screen.orders)
        for plan, memory in fit or [min(sized, key=lambda each: each[1].total)]:
            bounds = screen.bounds(program := Program(job, plan))
            # In a tie, the order nearer to the default wins.
            order = min(order for time, order in bounds if time <= bounds[0][0] * (1 + 1e-9))
            ordered = changed_plan(plan, order=screen.orders[order].order)
            entry = Entry(bounds[0][0], memory, ordered, operations_in(program))
            (fitting if fit else closest).append(entry)
            played += len(bounds)
    return Findings(fitting, closest, considered, played)
