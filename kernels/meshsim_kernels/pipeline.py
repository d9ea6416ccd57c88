"""Playing a pipeline schedule: when each pass ends."""

import numpy as np

from meshsim_kernels.jit import Floats, Ints, kernel


@kernel
def play_passes(
    passes: Ints,
    takes: Ints,
    gives: Ints,
    busy: Floats,
    lag: float,
    ends: Floats,
    microbatches: int,
) -> Floats:
    """When each stage ends. If `ends` has the shape of `passes`, it gets the end of every pass.

    Each stage does its row of `passes` in order, up to a -1. A pass p waits for the next item of
    the queue `takes[p]`, runs for `busy[p]`, and adds an item to the queue `gives[p]`, which
    arrives `lag` later. A queue of -1 is none.
    """
    stages, longest = passes.shape
    arrivals = np.empty((gives.max() + 1, microbatches))
    given, taken = np.zeros(len(arrivals), np.int64), np.zeros(len(arrivals), np.int64)
    done = np.zeros(stages, np.int64)
    clocks = np.zeros(stages)
    moved = True
    while moved:
        moved = False
        for stage in range(stages):
            turn, clock = done[stage], clocks[stage]
            while turn < longest and passes[stage, turn] >= 0:
                each = passes[stage, turn]
                queue = takes[each]
                if queue >= 0:
                    if taken[queue] == given[queue]:
                        break  # its input is not yet known, so come back to this stage
                    clock = max(clock, arrivals[queue, taken[queue]])
                    taken[queue] += 1
                clock += busy[each]
                queue = gives[each]
                if queue >= 0:
                    arrivals[queue, given[queue]] = clock + lag
                    given[queue] += 1
                if ends.size:
                    ends[stage, turn] = clock
                turn = turn + 1
                moved = True
            done[stage] = turn
            clocks[stage] = clock
    return clocks
