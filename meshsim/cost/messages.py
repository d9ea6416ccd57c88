"""Who sends how many bytes to whom in a schedule, and what that puts on each link."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple, TypeAlias

import numpy as np

from meshsim.cost.estimates import Estimate
from meshsim.schedules.patterns import AllPairs, Step
from meshsim.schedules.schedule import priced_steps
from meshsim.topology import Topology
from meshsim.topology.network import Floats, Ints
from meshsim.topology.parts import router_of
from meshsim.topology.routing import pairs_of


class Messages(NamedTuple):
    """Each row of `pairs` is a sender and a receiver, as nodes of the network."""

    pairs: Ints
    nbytes: Floats


class AllToAll(NamedTuple):
    """Each member of a row of `groups` sends `nbytes` to each other one: too many to list."""

    groups: Ints
    nbytes: float


Batch: TypeAlias = Messages | AllToAll


def batches_of_step(step: Step, endpoints: Ints, chunk: float) -> Iterator[Batch]:
    """Over all its repeats, in each group of `endpoints`, with chunks of `chunk` bytes."""
    for send in step.sends:
        pattern = send.pattern
        nbytes = send.count * chunk * step.repeat
        if isinstance(pattern, AllPairs):
            groups = endpoints[:, pattern.groups].reshape(-1, pattern.groups.shape[1])
            yield AllToAll(groups, float(nbytes))
        else:
            src, dst = endpoints[:, pattern.src], endpoints[:, pattern.dst]
            yield Messages(pairs_of(src, dst), np.broadcast_to(nbytes, src.shape).ravel())


def batches_of(
    estimate: Estimate, nbytes: float, which: Ints | slice = slice(None)
) -> Iterator[Batch]:
    """What an estimate sends in some of its groups, over calls whose sizes add up to `nbytes`."""
    schedule = estimate._written
    endpoints = estimate._placement.endpoints(schedule)[which]
    for step in priced_steps(schedule):
        yield from batches_of_step(step, endpoints, nbytes / schedule.chunks)


def bytes_by_bundle(topology: Topology, batches: Iterable[Batch]) -> Floats:
    router = router_of(topology)
    load = np.zeros(len(router.bandwidth))
    for batch in batches:
        if isinstance(batch, AllToAll):
            load += router.all_pairs(batch.groups)[0] * batch.nbytes
        else:
            load += router.loads(router.routes(batch.pairs), np.array(batch.nbytes, float))
    return load


def bytes_by_link(topology: Topology, batches: Iterable[Batch]) -> Floats:
    return router_of(topology).by_link(bytes_by_bundle(topology, batches))


def bytes_by_pair(batches: Iterable[Batch], row_of: Ints) -> Floats:
    """A matrix, from sender to receiver, in which node i counts towards row `row_of[i]`."""
    size = int(row_of.max()) + 1
    matrix = np.zeros((size, size))
    for batch in batches:
        if isinstance(batch, AllToAll):
            for group in row_of[batch.groups]:
                rows, members = np.unique(group, return_counts=True)
                pairs = np.outer(members, members) - np.diag(members)
                matrix[np.ix_(rows, rows)] += pairs * batch.nbytes
        else:
            src, dst = batch.pairs.T
            np.add.at(matrix, (row_of[src], row_of[dst]), batch.nbytes * (src != dst))
    return matrix
