"""What a trace holds: events, which move data, and spans, which say what ranks were doing."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

import numpy as np

from meshsim.cost.estimates import Estimate
from meshsim.topology import Link
from meshsim.topology.network import Ints
from meshsim.units import format_size
from meshsim.workloads.indices import alike

Activity = Literal["compute", "communication", "waiting"]


def axis_label(axis: str | tuple[str, ...]) -> str:
    return axis if isinstance(axis, str) else ",".join(axis)


def title(collective: str, axis: str | tuple[str, ...], nbytes: int | None = None) -> str:
    """What a trace calls a collective that has no name.

    >>> title("all_gather", ("dp", "cp"), 2048), title("send", ())
    ('all_gather over dp,cp (2 KiB)', 'send')
    """
    over = f" over {axis_label(axis)}" if axis else ""
    return f"{collective}{over}" + ("" if nbytes is None else f" ({format_size(nbytes)})")


@dataclass(frozen=True)
class Event:
    """One collective, in all the groups that run it at once, or messages that go together.

    Attributes:
        collective: Its name, such as "all_reduce" or "send".
        axis: The axis or axes that its groups lie along, or an empty tuple if they have no name.
        nbytes: The size of its buffer, as for `estimate`. It is 0 if a profile does not say.
        algorithm: The name of the one that was priced.
        start: The seconds from the start of the trace to its own.
        end: The same to its end.
        bytes_moved: The payload that all its devices together receive from other devices.
        estimate: Its price with the network to itself. None if it keeps the time that a profile
            measured.
        groups: A row of the topology's ranks for each group.
        site: The line of a per-rank program that called it, if there is one.
    """

    collective: str
    axis: str | tuple[str, ...]
    nbytes: int
    algorithm: str
    start: float
    end: float
    bytes_moved: int
    estimate: Estimate | None = field(compare=False, repr=False)
    groups: Ints = field(compare=False, repr=False)
    site: str | None = field(default=None, compare=False)

    @property
    def time(self) -> float:
        """The seconds from its start to its end."""
        return self.end - self.start

    @property
    def bottleneck(self) -> Link | None:
        """The link that limits it, or None if it uses none or has no `estimate`."""
        return self.estimate.bottleneck if self.estimate else None


@dataclass(frozen=True)
class Span:
    """A stretch of time in which some ranks all do one thing.

    Attributes:
        kind: "compute", "communication" or "waiting".
        name: What the operation was called, or else what it does.
        start: The seconds from the start of the trace to its own.
        end: The same to its end.
        ranks: Those that do it, as the topology numbers them.
        flops: What each of them computes in it. On uneven shards, it is what the busiest does.
    """

    kind: Activity
    name: str
    start: float
    end: float
    ranks: Ints = field(compare=False, repr=False)
    flops: float = 0.0

    @property
    def time(self) -> float:
        """The seconds from its start to its end."""
        return self.end - self.start


class Clock(NamedTuple):
    """How one rank spent its time. Asynchronous communication overlaps the other two.

    Attributes:
        compute: The seconds in which it computed.
        communication: The seconds in which it took part in a transfer.
        waiting: The seconds in which it waited for other ranks.
        end: The seconds from the start of the trace until it was done.
    """

    compute: float
    communication: float
    waiting: float
    end: float


class Timeline(NamedTuple):
    """Ranks that did the same things at the same times."""

    ranks: Ints
    spans: list[Span]

    def clock(self) -> Clock:
        busy = (_covered(s for s in self.spans if s.kind == kind) for kind in Clock._fields[:3])
        return Clock._make([*busy, max(span.end for span in self.spans)])


def _covered(spans: Iterable[Span]) -> float:
    """The time in which at least one of the spans runs."""
    total = reached = 0.0
    for span in sorted(spans, key=lambda span: span.start):
        total += max(0.0, span.end - max(span.start, reached))
        reached = max(reached, span.end)
    return total


def timelines(spans: Sequence[Span]) -> list[Timeline]:
    """Sort ranks into classes that no span tells apart, so that a large mesh needs few rows."""
    by_array = {id(span.ranks): span.ranks for span in spans}
    size = max((int(ranks.max()) + 1 for ranks in by_array.values()), default=0)
    kind = np.zeros(size, np.int64)  # 0 is for ranks that take no part
    kinds = 1
    for ranks in by_array.values():
        old, position = np.unique(kind[ranks], return_inverse=True)
        kind[ranks] = kinds + position
        kinds += len(old)
    found = {int(kind[ranks[0]]): Timeline(ranks, []) for ranks in alike(kind) if kind[ranks[0]]}
    kinds_in = {key: np.unique(kind[ranks]).tolist() for key, ranks in by_array.items()}
    for span in spans:
        for each in kinds_in[id(span.ranks)]:
            found[each].spans.append(span)
    return sorted(found.values(), key=lambda timeline: timeline.ranks[0])
