"""How far a prediction can be trusted: what it rests on, and where real runs fall around it."""

import itertools
from collections.abc import Mapping, Sequence
from typing import TypeAlias

import numpy as np

from meshsim.cost.choices import offered
from meshsim.cost.placement import Placement
from meshsim.schedules.goal import Goal
from meshsim.topology.calibration import Calibration, fitted_to
from meshsim.topology.machines.shipped import shipped
from meshsim.topology.parts import network_of

_FEWEST_FOR_TPUS = 20
# Runs are sorted by the share of their predicted time in which bytes stream at full speed. These
# are the middles of the regimes: bound by latency, in between, and bound by bandwidth.
REGIMES = (0.1, 0.5, 0.9)

Factors: TypeAlias = Mapping[str, Sequence[Sequence[float]]]  # a pair, by reach and regime


def reach(placement: Placement) -> str:
    return "across nodes" if placement.domains > 1 else "inside a node"


def spread(factors: Factors, where: str, share: float) -> list[float]:
    """The low and high factors on a time."""
    return [float(np.interp(share, REGIMES, end)) for end in zip(*factors[where], strict=True)]


def factors_for(goal: Goal, placement: Placement, algorithm: str) -> Factors:
    """Those of the left-out runs. Where there is no data, the widest of them stands in."""
    factors: Factors = shipped()["intervals"]
    known = placement.topology.calibration
    if not known or (known.measurements and not _doubt(known, goal, placement, algorithm)):
        return factors
    widest = max(itertools.chain(*factors.values()), key=lambda ends: ends[1] / ends[0])
    return dict.fromkeys(factors, [widest] * len(REGIMES))


def basis(goal: Goal, placement: Placement, algorithm: str) -> str:
    """What an estimate rests on, with a warning where there is no data for it at all."""
    if not (known := placement.topology.calibration):
        return "ideal links, with no software overhead"
    if not known.measurements:
        return "a calibration borrowed from another machine; not validated"
    fitted = fitted_to(known, across_fabric=placement.domains > 1)
    doubt = _doubt(known, goal, placement, algorithm)
    return f"{fitted}; not validated, as {doubt}" if doubt else fitted


def _doubt(known: Calibration, goal: Goal, placement: Placement, algorithm: str) -> str | None:
    if "ici" in network_of(placement.topology).kind_names and known.measurements < _FEWEST_FOR_TPUS:
        return "that is too few for a TPU"
    if algorithm not in offered(known.library, goal, placement):
        return f"the library would not use {algorithm} here"
    fewest = 2 if placement.domains > 1 else 1
    own = [each.collective for each in known.coverage if each.most_nodes >= fewest]
    if not own and not known.fabric:
        return "none is across nodes"
    # A permute is sends and receives, as send_recv is.
    collective = "send_recv" if goal.collective == "permute" else goal.collective
    published = shipped()["measured"][reach(placement)] if known.library == "nccl" else ()
    if goal.collective not in own and collective not in (*own, *published):
        where = " across nodes" if fewest > 1 else ""
        return f"none is of {goal.collective}{where}"
    return None
