"""What a run sent: between ranks, and over links."""

from collections.abc import Hashable, Iterator
from typing import NamedTuple

import numpy as np

from meshsim.cost.estimates import Estimate, choice_of, priced_placement, written_schedule
from meshsim.cost.messages import AllToAll, Batch, Messages, batches_of, bytes_by_pair
from meshsim.errors import WorkloadError
from meshsim.topology import Link
from meshsim.topology.network import Floats, Ints
from meshsim.topology.parts import router_of
from meshsim.topology.routing import pairs_of
from meshsim.workloads.activity import Activities
from meshsim.workloads.engine import Run
from meshsim.workloads.indices import runs

MAX_MATRIX_RANKS = 2**14


class Calls(NamedTuple):
    """All the operations that ran one schedule on one set of groups."""

    estimate: Estimate
    nbytes: int
    which: Ints  # of the estimate's groups
    moved: int


class LinkUse(NamedTuple):
    link: Link
    alike: int  # how many links carry the same
    seconds: float  # that its bytes take at the speed that the library reaches


def calls_in(activities: Activities) -> list[Calls]:
    """Those that were priced."""
    priced = activities.run.priced
    found: dict[Hashable, Calls] = {}
    for row, count in activities.transfer_rows():
        if not (estimate := activities.estimate(row)):
            continue
        part = priced.rows.groups[row]
        key = part, choice_of(estimate)
        before = found.get(key) or Calls(estimate, 0, priced.parts[part].which, 0)
        found[key] = before._replace(
            nbytes=before.nbytes + count * estimate.nbytes,
            moved=before.moved + count * activities.bytes_moved(row),
        )
    return list(found.values())


def measured_batches(activities: Activities) -> Iterator[Batch]:
    """A profile does not say who sent what, so the payload is spread evenly over the group."""
    priced = activities.run.priced
    for row, count in activities.transfer_rows():
        if not (priced.keeps_time[row] and (moved := count * activities.bytes_moved(row))):
            continue
        action = activities.transfer(row)
        devices = priced.hardware.devices
        groups = devices[priced.groups[priced.rows.groups[row]]]
        if action.peers:
            pairs = pairs_of(*np.broadcast_arrays(devices[list(action.peers)], groups))
            yield Messages(pairs, np.full(len(pairs), moved / len(pairs)))
        elif action.collective == "send" and groups.shape[1] == 2:
            yield Messages(groups, np.full(len(groups), moved / len(groups)))
        elif groups.shape[1] > 1:
            yield _evenly(groups, moved)


def _evenly(groups: Ints, moved: int) -> AllToAll:
    return AllToAll(groups, moved / groups.size / (groups.shape[1] - 1))


def traffic_matrix(activities: Activities) -> Floats:
    size = int(activities.run.priced.hardware.devices.max()) + 1
    if size > MAX_MATRIX_RANKS:
        raise WorkloadError(
            f"a traffic matrix may have {MAX_MATRIX_RANKS:,} ranks, and this would have {size:,}. "
            "viz.traffic draws any number."
        )
    return bytes_by_pair(_between_ranks(activities), np.arange(size))


def _between_ranks(activities: Activities) -> Iterator[Batch]:
    for estimate, nbytes, which, moved in calls_in(activities):
        if written_schedule(estimate).switches:
            # A switch is no rank, so take the payload as sent directly.
            yield _evenly(priced_placement(estimate).groups[which], moved)
        else:
            yield from batches_of(estimate, nbytes, which)
    yield from measured_batches(activities)


def link_uses(run: Run) -> list[LinkUse]:
    """The busiest first."""
    costs = run.priced.costs
    routes, examples, counts = run.priced.links
    plans = len(costs.phase_starts) - 1
    by_plan = np.bincount(costs.plan[run.job], costs.nbytes[run.job], plans)
    by_phase = np.repeat(by_plan, np.diff(costs.phase_starts)) * costs.phase_size
    lengths = np.diff(routes.starts)[costs.phase_route]
    entries = runs(routes.starts[costs.phase_route], lengths)
    spent = np.repeat(by_phase, lengths) * routes.shares[entries]
    seconds = np.bincount(routes.links[entries], spent, len(counts)).tolist()
    uses = []
    for (topology, bundle), count, busy in zip(examples, counts.tolist(), seconds, strict=True):
        router = router_of(topology)
        link = router.network.link(router.narrowest_link[bundle])
        uses.append(LinkUse(link, count * int(router.widths[bundle]), busy))
    return sorted(uses, key=lambda use: -use.seconds)
