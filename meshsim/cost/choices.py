"""What a real library chooses among. This is the only file of `cost` that names an algorithm."""

from meshsim.cost.placement import Placement
from meshsim.schedules.collectives import POINT_TO_POINT
from meshsim.schedules.goal import Goal

LIBRARY_SENDS = "direct"
# NCCL was seen to reduce in the switch from 5 GPUs up (stas00/ml-engineering, network/README.md).
_FEWEST_IN_SWITCH = 5


def offered(library: str, goal: Goal, placement: Placement) -> tuple[str, ...]:
    """The algorithms that the library chooses among. The first always fits."""
    collective = goal.collective
    hosts = placement.domains
    if collective in POINT_TO_POINT:
        return (LIBRARY_SENDS,)
    if collective in ("broadcast", "reduce"):
        return ("chain",)
    if collective == "barrier":
        return ("binomial_tree",)  # neither library has one; programs all-reduce a few bytes
    if library == "xla":
        return ("ring", "bidirectional_ring", "torus")
    if collective != "all_reduce":
        # NCCL's PAT is a Bruck exchange, and needs one rank a host.
        return ("ring", "bruck") if 2 < hosts == goal.ranks else ("ring",)
    names = ["ring", "double_binary_tree"] if hosts != 1 else ["ring"]
    if goal.ranks >= _FEWEST_IN_SWITCH:
        names += ["in_switch", "in_switch_tree"]
    return tuple(names)
