"""`estimate`: the predicted time of a collective, from link loads."""

import math
from collections.abc import Hashable, Iterable
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from meshsim.cost.bounds import Bound, lower_bound
from meshsim.cost.evidence import Factors, basis, factors_for, reach, spread
from meshsim.cost.options import Alternatives, Option, alternatives_for, built_in_that_fit
from meshsim.cost.placement import Placement, place
from meshsim.schedules import Schedule
from meshsim.schedules.collectives import bus_factor
from meshsim.schedules.goal import Goal
from meshsim.sharding.mesh import Axis, Mesh
from meshsim.support.caches import digest, remember
from meshsim.support.tables import html_table
from meshsim.topology import Link, Topology
from meshsim.topology.network import Floats, Ints
from meshsim.topology.parts import router_of
from meshsim.units import Quantity, format_bandwidth, format_size, format_time, parse_size


@dataclass(frozen=True, eq=False, repr=False)
class Estimate:
    """The predicted time of one collective, as `estimate` returns it.

    Print it for a summary, or call `explain` to see the other algorithms too.

    Attributes:
        nbytes: The size of the buffer in bytes, counted as nccl-tests counts it. A barrier's is 0.
        time: The predicted seconds until the last device is done.
    """

    nbytes: int
    time: float
    _goal: Goal
    _placement: Placement
    _alternatives: Alternatives
    _option: Option
    _cut: int

    @property
    def collective(self) -> str:
        """The name of what was priced, such as "all_reduce"."""
        return self._goal.collective

    @property
    def algorithm(self) -> str:
        """The name of the algorithm that was priced. With "auto", it is the one that won."""
        return self._option.algorithm

    @property
    def algbw(self) -> float:
        """Bytes a second, as in nccl-tests: `nbytes / time`. It is infinite if nothing moves."""
        return self.nbytes / self.time if self.time else math.inf if self.nbytes else 0.0

    @property
    def busbw(self) -> float:
        """`algbw`, scaled to compare with the bandwidth of a link."""
        factor = bus_factor(self.collective, self._goal.ranks)
        return self.algbw * factor if factor else 0.0

    @property
    def latency_term(self) -> float:
        """The seconds that do not grow with the size."""
        return self._option.price.latency(self.nbytes, self._cut)

    @property
    def bandwidth_term(self) -> float:
        """The rest of the seconds, which do."""
        return self.time - self.latency_term

    @property
    def lower_bound(self) -> float:
        """The seconds that no algorithm can beat on this topology."""
        return self._bound.seconds_per_byte * self.nbytes

    @property
    def interval(self) -> tuple[float, float]:
        """The seconds, low and high, between which 80% of real runs on such a machine fall.

        It comes from the errors on published runs that were left out of the fit. On ideal links,
        both ends are `time`.
        """
        return self._interval_by(factors_for(self._goal, self._placement, self.algorithm))

    def _interval_by(self, factors: Factors) -> tuple[float, float]:
        if not (self._placement.topology.calibration and self.time):
            return self.time, self.time
        low, high = spread(factors, reach(self._placement), self._streaming_share)
        return max(low * self.time, self._streaming_ideally), high * self.time

    @property
    def _streaming_share(self) -> float:
        """The share of the time that the bytes would take at the library's full speed."""
        fastest = min(option.price.per_byte.min() for option in self._alternatives.options)
        return float(fastest) * self.nbytes / self.time

    @property
    def _streaming_ideally(self) -> float:
        """The least time that its bytes could take on the links that they use."""
        return float(self._option.price.summary.loads.max(axis=2).sum(axis=1).min()) * self.nbytes

    @property
    def bottleneck(self) -> Link | None:
        """The link that limits the bandwidth term, or None if no link is used."""
        price = self._option.price
        router = router_of(self._placement.topology)
        if (kind := price.limiting_kind(self._cut)) is None:
            return None
        return router.network.link(router.narrowest_link[price.summary.busiest[kind]])

    @property
    def schedule(self) -> Schedule:
        """The schedule that was priced."""
        return self._written

    @cached_property
    def _written(self) -> Schedule:
        return self._option.schedule(self._cut)

    @property
    def protocol(self) -> str | None:
        """NCCL's "LL", "LL128" or "Simple". None on ideal links and on TPUs."""
        return self._option.protocol

    @property
    def basis(self) -> str:
        """What the prediction rests on, and whether measurements back it."""
        return basis(self._goal, self._placement, self.algorithm)

    @property
    def _bound(self) -> Bound:
        goal = self._goal
        placement = self._placement
        return remember(placement.memo, (goal, Bound), lambda: lower_bound(goal, placement))

    def explain(self) -> str:
        """Say where the time goes, what limits it, and how the other algorithms fared.

        Returns:
            Lines of text, to print.
        """
        lines = [str(self)]
        others = [each for each in self._alternatives.options if each is not self._option]
        times = sorted((each.price.by_cut(self.nbytes).min(), each.label) for each in others)
        if times or self._alternatives.refusals:
            lines.append("Other algorithms:")
        for time, label in times:
            slower = f"{time / self.time - 1:+.1%}" if self.time else ""
            lines.append(f"  {label:<28}{format_time(time):>10}  {slower}")
        return "\n".join(lines + [f"  {refusal}" for refusal in self._alternatives.refusals])

    @property
    def _title(self) -> str:
        groups = len(self._placement.groups)
        together = f", in each of {groups:,} groups at once" if groups > 1 else ""
        return (
            f"{self.collective} of {format_size(self.nbytes)} among {self._goal.ranks:,} devices"
            f"{together}, on {self._placement.topology.name}"
        )

    def _facts(self) -> list[tuple[str, str]]:
        times = [("predicted time", f"{format_time(self.time)}, by {label_of(self)}")]
        if self._placement.topology.calibration:
            low, high = map(format_time, self.interval)
            times.append(("80% of runs", f"{low} to {high}"))
        return [
            *times,
            ("latency term", format_time(self.latency_term)),
            ("bandwidth term", format_time(self.bandwidth_term)),
            ("algbw, busbw", f"{format_bandwidth(self.algbw)}, {format_bandwidth(self.busbw)}"),
            ("limiting link", str(self.bottleneck or "none")),
            ("lower bound", f"{format_time(self.lower_bound)}: {self._bound.reason}"),
            ("rests on", self.basis),
        ]

    def _key(self) -> Hashable:
        where = self._placement.topology, digest(self._placement.groups)
        return self._goal, self.nbytes, self.time, label_of(self), where

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Estimate) and self._key() == other._key()

    def __hash__(self) -> int:
        return hash((self._goal, self.nbytes, self.time))

    def __str__(self) -> str:
        return "\n".join([self._title, *(f"  {name:<16}{value}" for name, value in self._facts())])

    def _repr_html_(self) -> str:
        return html_table(("estimate", self._title), self._facts(), "<<")

    def __repr__(self) -> str:
        return (
            f"<Estimate {self.collective} of {format_size(self.nbytes)}: "
            f"predicted {format_time(self.time)} by {label_of(self)}, from {self.basis}>"
        )


def basis_lines(estimates: Iterable[Estimate]) -> list[str]:
    """What some estimates rest on. A sentence that another one starts with is left out."""
    distinct = {id(each): each for each in estimates}.values()
    lines = list(dict.fromkeys(f"On {e._placement.topology.name}: {e.basis}" for e in distinct))
    lines = [f"{a}." for a in lines if not any(b.startswith((f"{a};", f"{a} and")) for b in lines)]
    times = np.array([(e.time, *e.interval) for e in distinct]).reshape(-1, 3).sum(axis=0)
    if times[1] < times[2]:
        low, high = times[1:] / times[0]
        lines.append(
            f"80% of real runs of such collectives take {low:.2f} to {high:.2f} times as long."
        )
    return lines


def estimate(
    collective: str,
    nbytes: Quantity,
    on: Topology | Mesh,
    axis: Axis | None = None,
    algorithm: str | Schedule = "auto",
    root: int = 0,
    *,
    pairs: Iterable[Iterable[int]] | None = None,
) -> Estimate:
    """Predict the time of a collective on a topology, or along an axis of a mesh.

    All groups along the axis run at once, and share links.

    Args:
        collective: Its name, such as "all_reduce", "all_gather" or "all_to_all".
        nbytes: The size of the buffer, in bytes or as text such as "1GiB". As in nccl-tests, that
            is the whole array: an all-gather's output, and a reduce-scatter's input.
        on: A topology, all of whose devices form one group, or a mesh.
        axis: The axis of the mesh, or a tuple of them, that each group lies along. None takes all.
        algorithm: A name from `algorithms`, or a Schedule. "auto" takes the fastest that the
            machine's library offers.
        root: The position in the group of the device that a rooted collective starts or ends at.
        pairs: For "permute", each source and its destination, as positions in the group.

    Returns:
        The predicted time, with what limits it and what it rests on.

    Raises:
        ScheduleError: If the collective, algorithm, root or pairs are unknown or do not suit the
            group.
        ShardingError: If `on` is no topology or mesh, or has no such axis.
        FormatError: If `nbytes` is no size.

    Example:
        >>> from meshsim.topology import switch
        >>> e = estimate("all_gather", "4GB", switch(4, "100GB/s", latency=0), algorithm="ring")
        >>> round(e.time, 9), e.algorithm
        (0.03, 'ring')
    """
    placement = place(on, axis)
    goal = Goal.checked(collective, placement.ranks, root, pairs)
    return cheapest(goal, parse_size(nbytes), placement, algorithm)


def cheapest(goal: Goal, nbytes: int, placement: Placement, algorithm: str | Schedule) -> Estimate:
    offered = alternatives_for(goal, placement, algorithm)
    nbytes = 0 if goal.collective == "barrier" else nbytes
    time = math.inf
    chosen = offered.options[0]
    chosen_cut = 0
    for option in offered.options:
        times = option.price.by_cut(float(nbytes))
        cut = int(times.argmin())
        if times[cut] < time * (1 - 1e-12):  # in a tie, the first listed wins
            time = float(times[cut])
            chosen = option
            chosen_cut = cut
    return Estimate(nbytes, time, goal, placement, offered, chosen, chosen_cut)


def best_built_in(goal: Goal, nbytes: int, placement: Placement) -> Estimate:
    """Unlike "auto", this is not held to what a machine's library would use."""
    each = (cheapest(goal, nbytes, placement, name) for name in built_in_that_fit(goal, placement))
    return min(each, key=lambda priced: priced.time)


def cheapest_for_each(offered: Alternatives, sizes: Floats) -> tuple[Ints, Ints, Floats, Floats]:
    """As `cheapest`, by size: the option, the cut, the time, and the part of that on the links."""
    times = np.full(len(sizes), np.inf)
    chosen, cuts = np.zeros((2, len(sizes)), np.int64)
    # Times grow with the size. So to win between two marks, a cut must be quicker at the first than
    # the best is at the second.
    low = sizes.min() + 1
    high = sizes.max() + 1
    count = min(len(sizes), 256)
    marks = low * (high / low) ** (np.arange(count + 1) / count) - 1
    at_marks = [option.price.by_cut(marks[:, None]) for option in offered.options]
    best = np.hstack(at_marks).min(axis=1, keepdims=True)[1:] * (1 + 1e-9)
    per_byte = np.zeros(len(sizes))
    for number, (option, marked) in enumerate(zip(offered.options, at_marks, strict=True)):
        for cut in np.flatnonzero((marked[:-1] <= best).any(axis=0)).tolist():
            time = option.price.by_cut(sizes, cut)
            wins = time < times * (1 - 1e-12)
            for column, value in (
                (times, time),
                (chosen, number),
                (cuts, cut),
                (per_byte, option.price.per_byte[cut]),
            ):
                np.copyto(column, value, where=wins)
    return chosen, cuts, times, per_byte * sizes


def label_of(estimate: Estimate) -> str:
    """Its algorithm and protocol."""
    return estimate._option.label


def choice_of(estimate: Estimate) -> tuple[Option, int]:
    """The option that won, and its cut."""
    return estimate._option, estimate._cut


def goal_of(estimate: Estimate) -> Goal:
    return estimate._goal


def priced_placement(estimate: Estimate) -> Placement:
    return estimate._placement


def alternatives_of(estimate: Estimate) -> Alternatives:
    return estimate._alternatives


def written_schedule(estimate: Estimate) -> Schedule:
    """Also for an exchange, whose `schedule` is withheld from users."""
    return estimate._written
