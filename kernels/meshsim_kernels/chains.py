"""The longest chain of messages in which each waits for the one before."""

import numpy as np

from meshsim_kernels.jit import Floats, Ints, kernel


@kernel
def lengthen(src: Ints, dst: Ints, cost: Floats, stages: Ints, arrival: Floats) -> Floats:
    """Play the messages stage by stage, and return the latest arrival after each.

    Stage s is the messages from `stages[s]` to `stages[s + 1]`. A message sets out when all that
    its sender was sent in earlier stages has come. `arrival`, by endpoint, is updated.
    """
    latest = arrival.max()
    ends = np.empty(len(src))
    after = np.empty(len(stages) - 1)
    for stage in range(len(after)):
        for i in range(stages[stage], stages[stage + 1]):
            ends[i] = arrival[src[i]] + cost[i]
        for i in range(stages[stage], stages[stage + 1]):
            arrival[dst[i]] = max(arrival[dst[i]], ends[i])
            latest = max(latest, ends[i])
        after[stage] = latest
    return after
