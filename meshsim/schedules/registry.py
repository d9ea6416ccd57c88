"""Algorithms by name, and making a schedule from one."""

import functools
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace

import numpy as np

from meshsim.errors import ScheduleError, unknown, whole_number
from meshsim.schedules.algorithms.bidirectional_ring import bidirectional_ring
from meshsim.schedules.algorithms.binomial_tree import binomial_tree
from meshsim.schedules.algorithms.bruck import bruck
from meshsim.schedules.algorithms.chain import chain
from meshsim.schedules.algorithms.direct import direct
from meshsim.schedules.algorithms.double_binary_tree import double_binary_tree
from meshsim.schedules.algorithms.halving_doubling import halving_doubling
from meshsim.schedules.algorithms.hierarchical import hierarchical
from meshsim.schedules.algorithms.in_switch import in_switch
from meshsim.schedules.algorithms.in_switch_tree import in_switch_tree
from meshsim.schedules.algorithms.pairwise import pairwise
from meshsim.schedules.algorithms.recursive_doubling import recursive_doubling
from meshsim.schedules.algorithms.ring import ring
from meshsim.schedules.algorithms.torus import torus
from meshsim.schedules.collectives import COLLECTIVES, checked_collective
from meshsim.schedules.goal import Goal
from meshsim.schedules.request import ScheduleRequest
from meshsim.schedules.schedule import Schedule, require_proof
from meshsim.topology import Topology

DEFAULT_CHUNKS = 4
MAX_CHUNKS = 2**20
MAX_CHANNELS = 64


@dataclass(frozen=True)
class Algorithm:
    name: str
    write: Callable[[ScheduleRequest], Schedule]
    collectives: tuple[str, ...]
    pipelined: bool = False  # it takes `chunks`, and repeats each of its steps once a chunk
    channelled: bool = False  # it takes `channels`
    built_in: bool = True

    def build(self, request: ScheduleRequest, chunks: int | None = None) -> Schedule:
        """The schedule for a request; `chunks` overrides the request's."""
        if chunks:
            request = replace(request, chunks=chunks)
        cut_to_suit = self.pipelined and request.chunks is None
        complete = replace(request, chunks=DEFAULT_CHUNKS) if cut_to_suit else request
        try:
            written = self.write(complete)
            self._check(request, written)
        except ScheduleError as error:
            raise ScheduleError(
                f"{self.name} does not fit {request.collective} on {request.ranks:,} ranks: "
                f"{str(error).rstrip('.')}."
            ) from None
        if not self.built_in:
            return _renamed(written, self.name)
        recipe = functools.partial(self.build, request)
        return replace(written, algorithm=self.name, _recipe=recipe, _cut_to_suit=cut_to_suit)

    def _check(self, request: ScheduleRequest, written: Schedule) -> None:
        if not self.built_in:
            require_goal(written, request._goal)
            require_proof(written)
        elif not self.pipelined and request.chunks not in (None, written.chunks):
            raise ScheduleError(f"it is no pipeline, and always has {written.chunks} chunks")
        elif not self.channelled and request.channels not in (None, 1):
            raise ScheduleError("it takes no channels")


def _renamed(written: Schedule, name: str) -> Schedule:
    """A user's algorithm may hand on a built-in schedule, whose chunks may still be open."""
    recipe = written._recipe and functools.partial(_write_as, written._recipe, name)
    return replace(written, algorithm=name, _recipe=recipe)


def _write_as(recipe: Callable[[int | None], Schedule], name: str, chunks: int | None) -> Schedule:
    return _renamed(recipe(chunks), name)


def require_goal(given: Schedule, goal: Goal) -> None:
    """Refuse a schedule that was written for something else."""
    if not isinstance(given, Schedule):
        raise ScheduleError(f"expected an algorithm's name or a Schedule, not {given!r}.")
    if (given.collective, given.ranks) != (goal.collective, goal.ranks):
        raise ScheduleError(f"{given} cannot do {goal.collective} on {goal.ranks:,} ranks.")
    if given.root != goal.root and goal.collective in ("broadcast", "reduce", "gather", "scatter"):
        raise ScheduleError(f"{given} has root {given.root}, and the call has root {goal.root}.")
    if goal.collective == "permute" and given._goal.sender_to != goal.sender_to:
        raise ScheduleError(f"{given} was written for other pairs.")


_SHARDED = ("all_reduce", "all_gather", "reduce_scatter")
_TREES = ("all_reduce", "broadcast", "reduce")
_BUILT_IN = [
    Algorithm("ring", ring, _SHARDED, channelled=True),
    Algorithm("bidirectional_ring", bidirectional_ring, _SHARDED, channelled=True),
    Algorithm("binomial_tree", binomial_tree, (*_TREES, "gather", "scatter", "barrier")),
    Algorithm("double_binary_tree", double_binary_tree, _TREES, pipelined=True),
    Algorithm("chain", chain, _TREES, pipelined=True, channelled=True),
    Algorithm("recursive_doubling", recursive_doubling, ("all_reduce", "all_gather", "barrier")),
    Algorithm("halving_doubling", halving_doubling, _SHARDED),
    Algorithm("bruck", bruck, ("all_gather", "reduce_scatter", "all_to_all", "barrier")),
    Algorithm("pairwise", pairwise, (*_SHARDED, "all_to_all")),
    Algorithm("direct", direct, COLLECTIVES),
    Algorithm("hierarchical", hierarchical, (*_SHARDED, "all_to_all")),
    Algorithm("torus", torus, (*_SHARDED, "all_to_all"), channelled=True),
    Algorithm("in_switch", in_switch, (*_TREES, "all_gather", "reduce_scatter"), pipelined=True),
    Algorithm("in_switch_tree", in_switch_tree, ("all_reduce",), pipelined=True),
]
_ALGORITHMS = {each.name: each for each in _BUILT_IN}


def algorithms_for(collective: str) -> tuple[Algorithm, ...]:
    return tuple(each for each in _ALGORITHMS.values() if collective in each.collectives)


def algorithms(collective: str) -> list[str]:
    """List the algorithms for a collective.

    Args:
        collective: Its name, such as "all_reduce".

    Returns:
        Their names: the built-in ones, and then any that were registered.

    Raises:
        ScheduleError: If the collective is unknown.

    Example:
        >>> algorithms("scatter")
        ['binomial_tree', 'direct']
    """
    return [each.name for each in algorithms_for(checked_collective(collective))]


def find_algorithm(name: str, collective: str) -> Algorithm:
    if not isinstance(name, str) or name not in _ALGORITHMS:
        raise ScheduleError(unknown("algorithm", name, algorithms(collective)))
    if collective not in _ALGORITHMS[name].collectives:
        others = ", ".join(algorithms(collective))
        raise ScheduleError(f"{name} has no {collective}. These do: {others}.")
    return _ALGORITHMS[name]


def register_algorithm(
    name: str, collectives: str | Iterable[str], write: Callable[[ScheduleRequest], Schedule]
) -> None:
    """Add an algorithm, or replace one that you added. On ideal networks "auto" considers it.

    Args:
        name: What to pass as `algorithm`, anywhere in this process.
        collectives: The name of the collective that it does, or several.
        write: A function from a request to a `Schedule`, which is then proved. The request has
            `collective`, `ranks`, `root`, `topology`, `members`, `hosts`, `chunks` and
            `channels`. The function raises `ScheduleError` if it does not fit.

    Raises:
        ScheduleError: If the name is built in, a collective is unknown, or `write` is no function.
    """
    if not (isinstance(name, str) and name and callable(write)):
        raise ScheduleError("register_algorithm takes a name, its collectives, and a function.")
    if name == "auto" or (name in _ALGORITHMS and _ALGORITHMS[name].built_in):
        raise ScheduleError(f"the name {name!r} is built in. Pick another.")
    listed = [collectives] if isinstance(collectives, str) else collectives
    checked = tuple(map(checked_collective, listed))
    _ALGORITHMS[name] = Algorithm(name, write, checked, built_in=False)


def schedule(
    collective: str,
    algorithm: str,
    on: int | Topology,
    root: int = 0,
    chunks: int | None = None,
    channels: int | None = None,
    *,
    pairs: Iterable[Iterable[int]] | None = None,
) -> Schedule:
    """Write an algorithm out, to run, prove, draw or time.

    Args:
        collective: Its name, such as "all_reduce".
        algorithm: A name from `algorithms`.
        on: A number of ranks, or a topology for all its devices. Algorithms that follow the
            network, such as "hierarchical", need a topology.
        root: The rank that a broadcast or scatter starts from, or a reduce or gather ends at.
        chunks: How many pieces stream down each path of a pipeline. Left open, it is 4 to run or
            prove, and whatever suits the size to time.
        channels: The number of rings, up to 64. By default there are enough to use a machine's
            links and NICs, and one on a shape without hosts.
        pairs: The (source, destination) pairs of a permute. By default each rank sends to the
            next.

    Returns:
        The schedule, which holds no data and suits any size.

    Raises:
        ScheduleError: If a name is unknown, a number is out of range, or the algorithm does not
            fit the request.

    Example:
        >>> schedule("all_reduce", "ring", 4)
        <Schedule all_reduce by ring: 4 ranks, 4 chunks, 6 steps>
    """
    topology = on if isinstance(on, Topology) else None
    ranks = on.size if isinstance(on, Topology) else on
    goal = Goal.checked(collective, ranks, root, pairs)
    if chunks is not None:
        chunks = whole_number(chunks, "chunks", ScheduleError, 1, MAX_CHUNKS)
    if channels is not None:
        channels = whole_number(channels, "channels", ScheduleError, 1, MAX_CHANNELS)
    request = ScheduleRequest(goal, topology, np.arange(goal.ranks), chunks, channels)
    return find_algorithm(algorithm, collective).build(request)
