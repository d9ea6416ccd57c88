"""`search`: every valid plan, priced in its best order of axes.

`space` lists the plans, and this file keeps those that fit. As results are asked for, `shortlist`
puts them in the order of times that they cannot beat, and `contest` has the engine time the first.
"""

from collections.abc import Sequence
from concurrent.futures import Executor
from functools import partial
from typing import Any, NamedTuple

from numpy.typing import ArrayLike, DTypeLike

from meshsim.models import catalogue
from meshsim.models.parallelism import Parallelism
from meshsim.models.software import Software
from meshsim.sweeps.running import run_all
from meshsim.topology import Topology
from meshsim.training.contest import Contest
from meshsim.training.job import Job
from meshsim.training.memory import Memory, Scales, screened_memory
from meshsim.training.ranking import Ranking, Standings
from meshsim.training.screening import kernel_bound
from meshsim.training.shortlist import Candidate, Shortlist
from meshsim.training.space import Space, Split
from meshsim_kernels.garbage import collector_paused

_MOST_TASKS = 64  # each carries the topology to its worker


class Findings(NamedTuple):
    fitting: list[Candidate]
    closest: list[Candidate]  # of each split in which nothing fits
    considered: int  # plans times orders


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
        executor: Finds the plans that fit, as in `sweep`. None does that in this thread.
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
    space = Space(job, given, chosen=software is not None)
    if executor is not None:  # whose forked workers would never start their collectors again
        return _ranking(space, executor, progress)
    with collector_paused():
        return _ranking(space, None, progress)


def _ranking(space: Space, executor: Executor | None, progress: bool) -> Ranking:
    splits = space.splits()
    size = -(-len(splits) // _MOST_TASKS)
    tasks = [partial(_explore, space, splits[i : i + size]) for i in range(0, len(splits), size)]
    results, errors, interrupted = run_all(tasks, executor, "searching", progress)
    if errors:  # the best plan may be among those that were lost
        raise errors[min(errors)]
    found = [results[task] for task in sorted(results)]
    fitting = [entry for each in found for entry in each.fitting]
    misses = [] if fitting else [entry for each in found for entry in each.closest]
    least = min((entry.memory.total for entry in misses), default=0)
    nearest = [entry for entry in misses if entry.memory.total == least]
    return Ranking(
        space.job,
        Standings(Contest(Shortlist(space, fitting, progress))),
        Contest(Shortlist(space, nearest, progress)).at(0) if nearest else None,
        sum(each.considered for each in found),
        interrupted,
    )


def _explore(space: Space, splits: Sequence[Split]) -> Findings:
    """Find the plans that fit, and give each its first bound."""
    job = space.job
    fitting: list[Candidate] = []
    closest: list[Candidate] = []
    considered = 0
    for split in splits:
        scales = Scales(job)
        fit: list[Candidate] = []
        misses: list[tuple[int, Parallelism]] = []
        for family in space.families(split):
            bound = None
            for plan, peak in zip(family, scales.peaks(family), strict=True):
                if sum(peak) <= job.capacity:
                    bound = bound or kernel_bound(job, plan)
                    fit.append(Candidate(plan, Memory(*peak), bound))
                else:
                    misses.append((sum(peak), plan))
        considered += (len(fit) + len(misses)) * len(space.orders_of_axes(split))
        fitting += fit
        if not fit:
            _, plan = min(misses, key=lambda miss: miss[0])
            closest.append(Candidate(plan, screened_memory(job, plan), kernel_bound(job, plan)))
    return Findings(fitting, closest, considered)
