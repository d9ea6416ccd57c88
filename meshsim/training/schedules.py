"""Pipeline schedules. Each lists the passes of one stage, in the order in which it does them.

A stage holds one chunk of the model, or several. F is a forward pass and B a backward one. B may be
split into I, for the gradient of the input, which the stage before is waiting for, and W, for the
gradient of the weights, which can wait. A chunk takes its microbatches in order, so a pass is only
its kind and the stage's chunk. Times, bubbles and memory all come from playing these lists.
"""

from collections.abc import Callable, Sequence
from typing import TypeAlias

from meshsim.models.layers import BACKWARD, FORWARD, OF_INPUT, OF_WEIGHTS
from meshsim_kernels.pipeline import KINDS

Passes: TypeAlias = list[int]  # each is chunk * KINDS + kind, since a search lists millions
Schedule: TypeAlias = Callable[[int, int, int, int], Passes]


def passes(kind: int, chunks: Sequence[int]) -> Passes:
    return [chunk * KINDS + kind for chunk in chunks]


def spelled(listed: Passes) -> str:
    """A letter for each pass, with a mark for each chunk after the first."""
    return " ".join("FBIW"[each % KINDS] + "'" * (each // KINDS) for each in listed)


def in_turn(first: Passes, second: Passes) -> Passes:
    """One of each, and again."""
    both = first + second
    both[::2] = first
    both[1::2] = second
    return both


def gpipe(stage: int, stages: int, chunks: int, microbatches: int) -> Passes:
    """Huang et al. (2019): all forward, then all backward. It holds every microbatch at once.

    >>> spelled(gpipe(0, 4, 1, 4))
    'F F F F B B B B'
    """
    order = [chunk for chunk in range(chunks) for _ in range(microbatches)]
    return passes(FORWARD, order) + passes(BACKWARD, order[::-1])


def one_f_one_b(stage: int, stages: int, chunks: int, microbatches: int) -> Passes:
    """Narayanan et al. (2021): go backward as soon as possible, which frees memory.

    >>> [spelled(one_f_one_b(stage, 3, 1, 4)) for stage in range(3)]
    ['F F F B F B B B', 'F F B F B F B B', 'F B F B F B F B']

    With several chunks, a round of microbatches goes through one before the next chunk has its
    turn. The bubble is then as long as a chunk's passes, and not a stage's.
    """
    rounds = max(1, microbatches // stages) if chunks > 1 else microbatches
    a_round = [chunk for chunk in range(chunks) for _ in range(microbatches // rounds)]
    forwards = passes(FORWARD, a_round) * rounds
    backwards = passes(BACKWARD, a_round[::-1]) * rounds
    later = stages - 1 - stage
    ahead = later if chunks == 1 else 2 * later + (chunks - 1) * microbatches // rounds

    warm_up, rest = forwards[:ahead], forwards[ahead:]
    steady = in_turn(rest, backwards[: len(rest)])
    cool_down = backwards[len(rest) :]
    return warm_up + steady + cool_down


def zero_bubble(stage: int, stages: int, chunks: int, microbatches: int) -> Passes:
    """ZB-H1 of Qi et al. (2024): 1F1B, but each stage keeps Ws in hand, to fill its bubble with.

    >>> [spelled(zero_bubble(stage, 3, 1, 4)) for stage in (0, 2)]
    ['F F F I W F I W I W I W', 'F I F I F I W F I W W W']

    A later stage holds fewer microbatches, so it can put off more and need no more than the first.
    """
    listed: Passes = []
    in_hand: Passes = []
    for each in one_f_one_b(stage, stages, chunks, microbatches):
        if each % KINDS == FORWARD:
            listed.append(each)
            continue
        listed.append(each - BACKWARD + OF_INPUT)
        in_hand.append(each - BACKWARD + OF_WEIGHTS)
        if len(in_hand) > stage:
            listed.append(in_hand.pop(0))
    return listed + in_hand


def dualpipe(stage: int, stages: int, chunks: int, microbatches: int) -> Passes:
    """DeepSeek-AI (2024): microbatches flow both ways, so a stage has a near and a far chunk.

    >>> spelled(dualpipe(0, 4, 1, 8))
    "F F F F' I' W' F' F B' F' B B' F' B B' I W I W"

    With one chunk to a stage, half the microbatches enter at each end, and each stage holds its
    mirror's weights too. With two, the model is bent into a V, which is one half of that picture.
    """
    if chunks == 1:
        stage = min(stage, stages - 1 - stage)
        stages = stages // 2
        microbatches //= 2
    f, b, i, w = FORWARD, BACKWARD, OF_INPUT, OF_WEIGHTS
    far = KINDS
    outer = stage + 1
    inner = stages - stage - 1

    warm_up = [f] * 2 * inner + [f, far + f] * outer + [far + i, far + w, far + f] * inner
    steady = [f, far + b, far + f, b] * (microbatches - 2 * stages + outer)
    last = [1, 0] * outer + [0] * inner  # the chunks of the last backward passes
    whole = passes(b, last[:outer])
    halved = last[outer:]
    inputs, weights = passes(i, halved), passes(w, halved)
    drain = inputs[:outer] + in_turn(weights[:inner], inputs[outer:]) + weights[inner:]
    cool_down = [far + b, far + f, b] * inner + whole + drain
    return warm_up + steady + cool_down


SCHEDULES: dict[str, Schedule] = {
    "gpipe": gpipe,
    "1f1b": one_f_one_b,
    "zero_bubble": zero_bubble,
    "dualpipe": dualpipe,
}
