"""Which ranks to run, when one of each kind is to stand for the rest.

Ranks that send each other messages are a *team*, as the stages of a pipeline are. The world is
tiled with shifted copies of the teams that have run. Copies whose ranks are in the same sorts of
group are guessed to be of one kind, and the first and the last of them are run to check that. If
those differ, the kind is split by who is first in each group. If that fails too, all of it is run.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import NamedTuple, TypeAlias

from meshsim.runtime.groups import Group

Team: TypeAlias = tuple[int, ...]

MOST_RUN_OF_A_KIND = 64
# In a kind with more teams than this, those that differ by no more than uneven shards or a line
# of logging would make them differ count as the same.
_FEW_TEAMS = 8
_NEAR = 0.02


class Behaviour(NamedTuple):
    """What a rank did, in terms that do not depend on which rank it is."""

    everything: Sequence[Hashable]
    calls: Sequence[Hashable]  # without their sizes
    totals: list[float]  # of FLOPs, and of bytes of several sorts

    def is_near(self, other: "Behaviour") -> bool:
        pairs = zip(self.totals, other.totals, strict=True)
        return self.calls == other.calls and all(math.isclose(*x, rel_tol=_NEAR) for x in pairs)


def groups_by_rank(world: Group) -> list[list[Group]]:
    """Each rank's groups, in such an order that those of two ranks of one kind correspond."""
    groups = [[world] for _ in world.members]
    for group in sorted(world.subgroups.values(), key=lambda each: (str(each.name), each.size)):
        for member in group.members:
            groups[member].append(group)
    return groups


class Representatives:
    """What follows from the `teams` that have run. `nodes` has each rank's node.

    wanted: ranks that must run before all is settled. The rest holds only once there are none.
    stands_for: for each team that has run, the teams that it stands for, itself included.
    doubted: ranks that were not run, although two others of their kind differed.
    """

    def __init__(
        self,
        teams: Iterable[Team],
        groups: Sequence[Sequence[Group]],
        nodes: Sequence[Hashable],
        behaviour: Callable[[int], Behaviour],
    ) -> None:
        self.stands_for = {team: [team] for team in teams}
        self.wanted: list[int] = []
        self.doubted: list[int] = []
        self._groups = groups
        self._nodes = nodes
        self._behaviour = behaviour
        sorts: dict[Hashable, int] = {}
        self._sort = [
            sorts.setdefault(tuple((g.name, g.size) for g in own), len(sorts)) for own in groups
        ]
        for kind in _split(self._tiling(), self._pattern):
            self._settle(kind, is_refined=False)

    def _pattern(self, team: Team) -> tuple[tuple[int, int], ...]:
        return tuple((rank - team[0], self._sort[rank]) for rank in team)

    def _tiling(self) -> list[Team]:
        teams = list(self.stands_for)
        size = len(self._groups)
        # Rank 0 is the likeliest to be an exception, so a tie goes to the later pattern.
        patterns = [each for each, _ in Counter(map(self._pattern, teams[::-1])).most_common()]
        free = set(range(size)).difference(*teams)
        for first in range(size):
            if first not in free:
                continue
            for pattern in patterns:
                team = tuple(first + offset for offset, _ in pattern)
                if free.issuperset(team) and self._pattern(team) == pattern:
                    teams.append(team)
                    free.difference_update(team)
                    break
        self.wanted += sorted(free)[:1]
        return [] if free else sorted(teams)

    def _settle(self, kind: list[Team], is_refined: bool) -> None:
        ran = [team for team in kind if team in self.stands_for]
        others = [team for team in kind if team not in self.stands_for]
        if probes := [team[0] for team in {kind[0], kind[-1]} if team not in self.stands_for]:
            self.wanted += probes
        elif not others or all(
            self._agree(ran[0], team, len(kind) > _FEW_TEAMS) for team in ran[1:]
        ):
            self.stands_for[ran[0]] += others
        elif not is_refined:
            for part in _split(kind, lambda team: tuple(map(self._roles, team))):
                self._settle(part, is_refined=True)
        elif len(kind) <= MOST_RUN_OF_A_KIND:
            self.wanted += [team[0] for team in others]
        else:
            self.stands_for[max(ran, key=lambda team: self._behaviour(team[0]).totals)] += others
            self.doubted += [rank for team in others for rank in team]

    def _agree(self, one: Team, other: Team, roughly: bool) -> bool:
        pairs = zip(map(self._behaviour, one), map(self._behaviour, other), strict=True)
        return all(a.is_near(b) if roughly else a.everything == b.everything for a, b in pairs)

    def _roles(self, rank: int) -> tuple[bool, ...]:
        """Programs give extra work to the first of a group or of a node, and to the last of all."""
        leads_node = not rank or self._nodes[rank] != self._nodes[rank - 1]
        leads = (group.members[0] == rank for group in self._groups[rank])
        return leads_node, rank == len(self._groups) - 1, *leads


def _split(teams: Iterable[Team], key: Callable[[Team], Hashable]) -> list[list[Team]]:
    parts = defaultdict(list)
    for team in teams:
        parts[key(team)].append(team)
    return list(parts.values())
