"""Playing a pipeline schedule: when each pass ends, and how much memory is held."""

import numpy as np

from meshsim_kernels.jit import Floats, Ints, kernel

KINDS = 4  # of pass. A pass is known by the number chunk * KINDS + kind.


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
    given = np.zeros(len(arrivals), np.int64)
    taken = np.zeros(len(arrivals), np.int64)
    done = np.zeros(stages, np.int64)
    clocks = np.zeros(stages)
    moved = True
    while moved:
        moved = False
        for stage in range(stages):
            turn = done[stage]
            clock = clocks[stage]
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
                turn += 1
                moved = True
            done[stage] = turn
            clocks[stage] = clock
    return clocks


@kernel
def highest_levels(passes: Ints, content_of: Ints, changes: Floats) -> Floats:
    """For each pair of rows of `passes`: two amounts of memory, where their sum is highest.

    `changes[content_of[chunk], kind]` has what a pass adds to each amount, and then how far above
    its end each was at the pass's own peak.
    """
    highest = np.full((len(passes) // 2, 2), -1.0)
    for row in range(len(passes)):
        pair = row // 2
        first = second = 0.0
        for turn in range(passes.shape[1]):
            if passes[row, turn] < 0:
                break
            chunk, kind = divmod(passes[row, turn], KINDS)
            content = content_of[chunk]
            first += changes[content, kind, 0]
            second += changes[content, kind, 1]
            first_peak = first + changes[content, kind, 2]
            second_peak = second + changes[content, kind, 3]
            if first_peak + second_peak > highest[pair, 0] + highest[pair, 1]:
                highest[pair, 0] = first_peak
                highest[pair, 1] = second_peak
    return highest
