"""Lesson 15: calibration."""

from numbers import Real

import numpy as np

import meshsim as ms
from checks import exercise, require, require_close
from meshsim.units import format_size


@exercise
def half_bandwidth_size(answer, sizes, times):
    beta, alpha = np.polyfit(sizes[[0, -1]], times[[0, -1]], deg=1)
    hint = "Use the run on one node. When is half of the time spent on the fixed cost?"
    require_close(answer, alpha / beta, hint)


@exercise
def smallest_good_bucket(answer, topology):
    require(
        isinstance(answer, Real) and answer in [2**power for power in range(1, 40)],
        "The answer is a number of bytes, and a power of two.",
    )

    def share(nbytes):
        top = ms.estimate("all_reduce", "4GiB", topology).busbw
        return ms.estimate("all_reduce", nbytes, topology).busbw / top

    reached = share(answer)
    require(reached >= 0.5, f"{format_size(answer)} is predicted to reach only {reached:.0%}.")
    require(share(answer // 2) < 0.5, "Half of that size is enough.")


@exercise
def latency_law(latency, measured):
    require(callable(latency), "The answer is a function of the number of nodes.")
    for nodes in (2, 8, 4, 32):
        hint = f"That is on {nodes} nodes, in seconds. How does the depth of a tree grow?"
        require_close(latency(nodes), measured[nodes][0], hint, within=0.15)
