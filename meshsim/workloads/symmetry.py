"""Sorting ranks into kinds that nothing tells apart, so that each kind is played only once.

It is colour refinement: ranks start with a colour for the operations that they take part in, and
then take on the colours of their groups, until no kind splits. Colours are 64-bit hashes.
"""

from collections.abc import Sequence
from typing import NamedTuple, TypeAlias

import numpy as np
from numpy.typing import ArrayLike, NDArray

from meshsim.topology.network import Ints
from meshsim.workloads.indices import alike, numbered, offsets
from meshsim_kernels.waits import Members

Colours: TypeAlias = NDArray[np.uint64]


class Team(NamedTuple):
    """Those of a set of groups that have the same kinds of rank, and so move as one."""

    groups: int
    which: Ints | slice


class Symmetry(NamedTuple):
    kind_of: Ints  # by rank
    kinds: int
    teams: list[Team]
    first_team: Ints  # by set of groups
    members: Members
    kind_starts: Ints  # team t has the kinds team_kinds[kind_starts[t] : kind_starts[t + 1]]
    team_kinds: Ints


def scrambled(values: ArrayLike) -> Colours:
    """The finaliser of Vigna's SplitMix64. Sums of its results are equal only by design."""
    x = np.asarray(values).astype(np.uint64) + np.uint64(0x9E3779B97F4A7C15)
    x = (x ^ (x >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    x = (x ^ (x >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return np.asarray(x ^ (x >> np.uint64(31)))


def symmetry_of(ranks: int, groups: Sequence[Ints], marks: Sequence[Ints | None]) -> Symmetry:
    """`marks` has, for each set of groups, numbers that tell those groups apart, or None."""
    keys = scrambled(np.arange(len(groups)))
    colour = np.zeros(ranks, np.uint64)
    for key, each, mark in zip(keys, groups, marks, strict=True):
        colour[each] += key if mark is None else scrambled(scrambled(mark) + key)[:, None]
    several = [(key, each) for key, each in zip(keys, groups, strict=True) if min(each.shape) > 1]
    kinds = 0
    while len(found := np.unique(colour)) > kinds:
        kinds = len(found)
        kind_of = np.searchsorted(found, colour)
        before = scrambled(colour)
        colour = before.copy()
        for key, each in several:
            colour[each] += scrambled(before[each].sum(axis=1) + key)[:, None]
    return _with_teams(kind_of, kinds, groups)


def _with_teams(kind_of: Ints, kinds: int, groups: Sequence[Ints]) -> Symmetry:
    teams: list[Team] = []
    counts = []
    present = []
    team_of = []
    for number, each in enumerate(groups):
        in_groups = kind_of[each]
        # A kind is in one team only, so a group's lowest kind names its team.
        lowest = in_groups.min(axis=1)
        here, first = np.unique(in_groups, return_index=True)
        leaders, team = numbered(lowest[first // each.shape[1]])
        if len(leaders) == 1:
            teams.append(Team(number, slice(None)))
        else:
            teams += [Team(number, part) for part in alike(lowest)]
        counts.append(len(leaders))
        present.append(here)
        team_of.append(team)
    none = np.empty(0, np.int64)
    sizes = [len(each) for each in present]
    kind = np.concatenate([none, *present])
    team = np.concatenate([none, *team_of])
    first_team = offsets(counts)
    overall = team + np.repeat(first_team[:-1], sizes)
    return Symmetry(
        kind_of,
        kinds,
        teams,
        first_team,
        Members(offsets(sizes), kind, team),
        offsets(np.bincount(overall)),
        kind[np.argsort(overall, kind="stable")],
    )
