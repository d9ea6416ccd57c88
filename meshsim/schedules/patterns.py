"""The words that schedules are written in: who sends to whom, which chunks, and how often.

`Pairs` are senders and their receivers. A `Send` adds a rule for which chunk each pair sends, such
as `lambda t: t.src` for the sender's own. A `Step` is sends that happen together, and may repeat;
each time round is a *turn*. algorithms/ring.py shows all three beside the loops that they replace.

A step is a few arrays and a rule, however many times it repeats. That is how a ring of 131,072
ranks, with its 3e10 transfers, fits in a few megabytes.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, TypeAlias

import numpy as np
from numpy.typing import ArrayLike

from meshsim.topology.network import Ints


class Pairs:
    """Explicit senders and receivers. In a pipeline, pair i starts `delay[i]` steps late."""

    def __init__(self, src: ArrayLike, dst: ArrayLike, delay: ArrayLike | None = None) -> None:
        columns = np.broadcast_arrays(src, dst, 0 if delay is None else delay)
        self.src, self.dst, self.delay = (np.ravel(column).astype(np.int64) for column in columns)
        self.pipelined = delay is not None
        self.depth = int(self.delay.max(initial=0))  # how late the last pair starts

    def __len__(self) -> int:
        return len(self.src)

    def listed(self) -> "Pairs":
        return self


class AllPairs:
    """Each member of a row of `groups` to each other: all at once, or one shift after another."""

    def __init__(self, groups: ArrayLike, shift_by_shift: bool = False) -> None:
        self.groups: Ints = np.atleast_2d(groups)
        self.shift_by_shift = shift_by_shift
        self.pipelined = False
        self.depth = max(0, self.groups.shape[1] - 2) if shift_by_shift else 0

    def __len__(self) -> int:
        return int(self.groups.size * (self.groups.shape[1] - 1))

    def listed(self) -> Pairs:
        size = self.groups.shape[1]
        shifts = np.arange(1, size)[:, None]
        peers = self.groups[:, (np.arange(size) + shifts) % size]
        delay = shifts - 1 if self.shift_by_shift else 0
        return Pairs(self.groups[:, None, :], peers, delay)


def shift(order: ArrayLike, distance: int = 1) -> Pairs:
    """Each rank to the one `distance` further along its row of `order`, wrapping around."""
    return Pairs(order, np.roll(order, -distance, axis=-1))


def xor(ranks: Ints, mask: int) -> Pairs:
    """Each rank to the one whose position in `ranks` differs by the bits of `mask`."""
    return Pairs(ranks, ranks[np.arange(len(ranks)) ^ mask])


def powers_of_two_below(n: int) -> list[int]:
    """The distances of an algorithm that doubles its reach in each step.

    >>> powers_of_two_below(8), powers_of_two_below(9)
    ([1, 2, 4], [1, 2, 4, 8])
    """
    return [2**level for level in range((n - 1).bit_length())]


class TransferIndex(NamedTuple):
    """What a chunk rule is asked about: arrays that broadcast to one entry for each chunk sent."""

    src: Ints
    dst: Ints
    pair: Ints  # the position of (src, dst) in the pattern
    item: Ints  # counts the chunks of one message
    turn: Ints  # counts the repeats of the step


Rule: TypeAlias = Callable[[TransferIndex], Ints | int]


@dataclass(frozen=True, eq=False)
class Send:
    """Each pair of the pattern sends one message of `count` chunks, which `chunk` names."""

    pattern: Pairs | AllPairs
    chunk: Rule
    count: int | Ints = 1
    into: Rule | None = None  # where they land, if not in the same place
    reduce: bool = False


class Step:
    """Sends that happen together, `repeat` times over. All read the state from before them."""

    def __init__(self, *sends: Send, repeat: int = 1) -> None:
        self.sends = tuple(send for send in sends if len(send.pattern))
        self.repeat = repeat
        self.pipelined = any(send.pattern.pipelined for send in self.sends)
        self.depth = max((send.pattern.depth for send in self.sends), default=0)

    def __len__(self) -> int:
        """How many steps it is when spelled out."""
        return self.repeat + self.depth if self.sends and self.repeat else 0


def backwards(steps: Sequence[Step], reduce: bool = True) -> list[Step]:
    """Play copies in reverse, so that what fanned out gathers in.

    That turns a broadcast into a reduce, and an all-gather into a reduce-scatter.
    """
    played = []
    for step in reversed(steps):
        sends = [_reversed(send, step, reduce) for send in step.sends]
        played.append(Step(*sends, repeat=step.repeat))
    return played


def _reversed(send: Send, step: Step, reduce: bool) -> Send:
    """The same chunks, from receiver to sender, and the last turn first."""
    pattern = send.pattern  # all pairs are their own reverse
    if isinstance(pattern, Pairs):
        delay = step.depth - pattern.delay if step.pipelined else None
        pattern = Pairs(pattern.dst, pattern.src, delay)

    def chunk(t: TransferIndex) -> Ints | int:
        return send.chunk(t._replace(src=t.dst, dst=t.src, turn=step.repeat - 1 - t.turn))

    return replace(send, pattern=pattern, chunk=chunk, reduce=reduce)
