"""Telling the open traces what arrays do: which are live, what they compute, and what they send."""

import os

import numpy as np

from meshsim.arrays.spec_rules import Axes, event_axis
from meshsim.arrays.tiling import Tiling
from meshsim.compute.kernels import Kernel
from meshsim.cost.placement import Placement
from meshsim.schedules import Schedule
from meshsim.schedules.goal import Goal
from meshsim.sharding import Mesh
from meshsim.support.call_sites import PACKAGE, call_site
from meshsim.workloads.actions import Communicate, Compute
from meshsim.workloads.recording import ACTIVE, Footprint, Step, record

_LIBRARIES = (PACKAGE, np.__path__[0] + os.sep)  # operators reach us by way of NumPy


def track(owner: object, mesh: Mesh, tiling: Tiling, is_input: bool) -> None:
    """Count an array that is read, if it is not counted yet; or one that has just been made."""
    for recorder in ACTIVE.get():
        if not recorder.knows(owner):
            origin = "made before the trace" if is_input else f"made at {call_site(_LIBRARIES)}"
            name = f"{tiling.dtype}{list(tiling.shape)} as {tiling.spec}, {origin}"
            recorder.hold(owner, Footprint(name, mesh, tiling.bytes_by_position), is_input)


def record_kernel(name: str, mesh: Mesh, kernel: Kernel, flops: int) -> None:
    """On every device of the mesh. One with no topology has no rates, and must still be traced."""
    record(mesh, Step(Compute((kernel,), float(flops), optional=True), 1.0, mesh.ranks, name))


def record_collective(
    goal: Goal,
    nbytes: int,
    moved: int,
    where: tuple[Mesh, Axes, Placement],
    algorithm: str | Schedule,
) -> None:
    mesh, axes, placement = where
    what = goal.collective, goal.root, goal.pairs, algorithm
    action = Communicate(*what, axis=event_axis(axes), moved=moved)
    record(mesh, Step(action, nbytes, placement.groups))
