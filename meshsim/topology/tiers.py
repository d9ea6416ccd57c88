"""Tiers of switches: leaves, the spines above them, and whatever joins those."""

import itertools
import math
import numbers
from collections.abc import Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from meshsim.errors import FormatError, TopologyError
from meshsim.topology.network import Cable, Ints, Wiring, device_count
from meshsim.units import Quantity, parse_time

MAX_TIERS = 6

Tiers: TypeAlias = Sequence[tuple[int, float] | tuple[int, float, Quantity]]


class Tier(NamedTuple):
    """The switches at one height."""

    nodes: int  # below each of them
    oversubscription: float  # a switch's bandwidth down, over its bandwidth up
    latency: float | None = None  # one way, from one of them to another


def checked_tier(nodes: Any, oversubscription: Any, latency: Quantity | None = None) -> Tier:
    if not (isinstance(oversubscription, numbers.Real) and 1 <= float(oversubscription) < math.inf):
        raise TopologyError(
            f"oversubscription is a number from 1 up, such as 4 for 4:1, not {oversubscription!r}."
        )
    return Tier(
        device_count(nodes, "the number of nodes below a switch"),
        float(oversubscription),
        None if latency is None else parse_time(latency),
    )


def checked_tiers(tiers: Tiers | None, per_leaf: int, oversubscription: float) -> tuple[Tier, ...]:
    """The tiers that were given or, with none, one of leaves."""
    if tiers is None:
        return (checked_tier(per_leaf, oversubscription),)
    if oversubscription != 1:
        raise TopologyError("each tier has its own oversubscription, so pass only tiers.")
    if not (isinstance(tiers, list | tuple) and 1 <= len(tiers) <= MAX_TIERS):
        raise TopologyError(
            f"tiers is a list of 1 to {MAX_TIERS} tiers, leaves first, such as "
            f"[(32, 1), (256, 4)], not {tiers!r}."
        )
    checked = []
    for number, tier in enumerate(tiers):
        try:
            if not (isinstance(tier, list | tuple) and len(tier) in (2, 3)):
                raise TopologyError(
                    "a tier is (nodes below a switch, oversubscription[, latency])."
                )
            checked.append(checked_tier(*tier))
        except (TopologyError, FormatError) as error:
            raise TopologyError(f"tiers[{number}] is {tier!r}, but {error}") from None
    for number, (below, above) in enumerate(itertools.pairwise(checked)):
        if above.nodes % below.nodes:
            raise TopologyError(
                f"the tiers do not nest: a switch of tiers[{number + 1}] has {above.nodes} nodes "
                f"below it, one of tiers[{number}] has {below.nodes}, and {above.nodes} % "
                f"{below.nodes} = {above.nodes % below.nodes}. List them leaves first, each a "
                "multiple of the one before."
            )
    return tuple(checked)


def join_leaves(
    wiring: Wiring,
    leaves: Ints,
    ports: int,
    link: Cable,
    tiers: Sequence[Tier],
    spines: int | None = None,
) -> None:
    """Add switches above the leaves, until one set of them is above all.

    A row of `leaves` serves the same nodes, and each leaf has `ports` links like `link` below it.
    Each leaf is linked to every spine of its pod. Higher up, one switch stands for each set.
    """
    switches = leaves
    down = ports * link.bandwidth  # all that one of `switches` has below it
    count = math.ceil(ports / tiers[0].oversubscription)
    count = count if spines is None else device_count(spines, "spines")
    for height, (tier, above) in enumerate(zip(tiers, [*tiers[1:], None], strict=True)):
        rows, columns = switches.shape
        # One row of leaves is still joined by spines, if it has a leaf for each of several rails.
        if rows == 1 and (height > 0 or columns == 1):
            return
        joined = rows if above is None else min(rows, above.nodes // tier.nodes)
        sets = -(-rows // joined)
        tops = wiring.switches(_names(height, sets, count)).reshape(sets, count)
        # A message crosses two such links: one up and one down.
        latency = link.latency if tier.latency is None else tier.latency / 2
        up = Cable(down / tier.oversubscription / count, latency, link.kind)
        wiring.connect(switches[:, :, None], tops[np.arange(rows) // joined, None], up)
        switches = tops
        down = up.bandwidth * joined * columns
        count = 1


def _names(height: int, sets: int, count: int) -> list[str]:
    if height:
        return [f"core{i}" if height == 1 else f"tier{height + 2}.{i}" for i in range(sets)]
    pods = [""] if sets == 1 else [f"{pod}." for pod in range(sets)]
    return [f"spine{pod}{i}" for pod in pods for i in range(count)]
