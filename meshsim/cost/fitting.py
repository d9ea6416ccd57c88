"""`calibrate`: fitting a topology's calibration to measured times."""

import collections
import itertools
from collections.abc import Iterable, Sequence
from dataclasses import replace

import numpy as np

from meshsim.cost.candidates import Candidates, candidates_for
from meshsim.cost.estimates import Estimate, cheapest
from meshsim.cost.measurements import Measurement
from meshsim.cost.placement import Placement
from meshsim.cost.solver import Unknowns, solve
from meshsim.errors import TopologyError
from meshsim.schedules.goal import Goal
from meshsim.topology import Topology
from meshsim.topology.calibration import Calibration, Coverage
from meshsim.topology.network import Floats
from meshsim.topology.parameters import FITTED
from meshsim.topology.parts import network_of, with_calibration

# A parameter counts as fixed if the measurements leave less than this share of the doubt about it.
_FIXED_BELOW = 0.7
# Out of this order, a protocol that no measurement used would win on more ranks.
_SLOWER_AND_SLOWER = ("ll_hop", "ll128_hop", "simple_hop")


def first_nodes(topology: Topology, nodes: int, devices_per_node: int) -> Placement:
    """The first devices of the first nodes. Without hosts, simply the first devices."""
    network = network_of(topology)
    wanted = nodes * devices_per_node
    hosts = network.host[: network.devices]
    members = np.arange(min(wanted, network.devices))
    if hosts.min() >= 0:
        first = np.unique(hosts)[:nodes]
        members = np.concatenate(
            [np.flatnonzero(hosts == host)[:devices_per_node] for host in first]
        )
    if len(members) < wanted:
        raise TopologyError(
            f"a measurement ran on {nodes} nodes of {devices_per_node} devices, and "
            f"{topology.name} has no such part. Build it with at least {nodes} such nodes."
        )
    return Placement(topology, members[None])


def placed(topology: Topology, measurements: Sequence[Measurement]) -> list[Placement]:
    """Each run on the topology's first nodes."""
    shapes = [(m.nodes, m.devices_per_node) for m in measurements]
    placements = {shape: first_nodes(topology, *shape) for shape in dict.fromkeys(shapes)}
    return [placements[shape] for shape in shapes]


def estimate_of(m: Measurement, placement: Placement) -> Estimate:
    return cheapest(Goal(m.collective, placement.ranks, 0, None), m.nbytes, placement, m.algorithm)


def relative_errors(topology: Topology, measurements: Iterable[Measurement]) -> Floats:
    """Predicted over measured, less 1."""
    listed = list(measurements)
    runs = [replace(m, time=1.0, source="") for m in listed]  # what a prediction depends on
    distinct = list(dict.fromkeys(runs))
    placements = zip(distinct, placed(topology, distinct), strict=True)
    predicted = {run: estimate_of(run, placement).time for run, placement in placements}
    return np.array([predicted[run] / m.time - 1 for run, m in zip(runs, listed, strict=True)])


def coverage_of(measurements: Iterable[Measurement]) -> tuple[Coverage, ...]:
    nodes = collections.defaultdict(list)
    for m in measurements:
        nodes[m.collective].append(m.nodes)
    return tuple(Coverage(name, min(nodes[name]), max(nodes[name])) for name in sorted(nodes))


def _irrelevant(topology: Topology, candidates: Candidates) -> set[str]:
    """The parameters that no run on this topology could fix, since it lacks their hardware."""
    network = network_of(topology)
    summaries = [batch.summary for batch in candidates.batches]
    talks_over_pcie = any(p.loads[p.remote_hops == 0, :, 1].any() for p in summaries)
    lacking = {"in_switch_efficiency": not network.reduces.any()}
    lacking["pcie_efficiency"] = not talks_over_pcie
    if not network.host_names:
        fabric = [name for name, each in FITTED[candidates.library].items() if each.of_fabric]
        lacking |= dict.fromkeys([*fabric, "tree_efficiency"], True)
    return {name for name, lacks in lacking.items() if lacks}


def calibrate(
    topology: Topology, measurements: Iterable[Measurement], *, progress: bool = True
) -> Topology:
    """Fit a topology's calibration to measured times.

    The fit starts from the topology's own calibration if it has one.

    Args:
        topology: The machine that was measured. A smaller run is placed on its first nodes.
        measurements: The runs, as `formats` reads them from the output of nccl-tests.
        progress: Whether a fit of over a second shows how far it has come.

    Returns:
        A copy of the topology. Its `calibration` gives the error before and after, and prints which
        parameters the measurements could not fix, and what to measure next.

    Raises:
        TopologyError: If there is no measurement, or one ran on a single device or on more than the
            topology has.

    Example:
        >>> from meshsim import hardware
        >>> run = Measurement("all_reduce", nodes=1, devices_per_node=8, nbytes="1GB", time="5ms")
        >>> fitted = calibrate(hardware("dgx-h100"), [run], progress=False).calibration
        >>> fitted.error_after < fitted.error_before
        True
    """
    if not isinstance(topology, Topology):
        raise TopologyError(f"calibrate takes a Topology first, not {topology!r}.")
    listed = list(measurements)
    if not listed or not all(isinstance(m, Measurement) for m in listed):
        raise TopologyError(
            "calibrate needs a list of Measurement, as the readers in formats give."
        )
    if alone := [m for m in listed if m.nodes * m.devices_per_node == 1]:
        raise TopologyError(f"{alone[0]} ran on one device, so it used no link. Leave it out.")

    library = "xla" if network_of(topology).torus else "nccl"
    typical = tuple((name, each.typical) for name, each in FITTED[library].items())
    known = topology.calibration or Calibration(library, typical)
    beliefs = FITTED[known.library]
    values = known.parameters
    spread = np.array([each.spread for each in beliefs.values()])
    unknowns = Unknowns(
        columns={name: np.full(len(listed), place) for place, name in enumerate(beliefs)},
        start=np.log([values[name] for name in beliefs]),
        most=np.log([max(each.most, values[name]) for name, each in beliefs.items()]),
        pull=np.diag(1 / spread),
        given={name: value for name, value in values.items() if name not in beliefs},
        rising=[list(beliefs).index(name) for name in _SLOWER_AND_SLOWER if name in beliefs],
    )
    candidates = candidates_for(known.library, zip(placed(topology, listed), listed, strict=True))
    found = solve(candidates, unknowns, progress)

    values |= {name: float(f"{v:.5g}") for name, v in zip(beliefs, np.exp(found.x), strict=True)}
    doubtful = itertools.compress(beliefs, found.deviation > _FIXED_BELOW * spread)
    irrelevant = _irrelevant(topology, candidates)
    fitted = replace(
        known,
        _values=tuple(values.items()),
        coverage=coverage_of(listed),
        measurements=len(listed),
        unfixed=tuple(name for name in doubtful if name not in irrelevant),
        _chip=None,
    )
    before, after = (
        round(float(np.median(np.abs(relative_errors(each, listed)))), 5)
        for each in (topology, with_calibration(topology, fitted))
    )
    return with_calibration(topology, replace(fitted, error_before=before, error_after=after))
