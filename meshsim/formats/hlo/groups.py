"""Which devices take part in a collective, in each of XLA's spellings."""

import math
import re
from collections import defaultdict
from itertools import pairwise

import networkx as nx
import numpy as np

from meshsim.errors import FormatError
from meshsim.schedules.collectives import RankPairs, checked_pairs
from meshsim.topology.network import MAX_DEVICES, Ints

_IOTA = r"\[([\d, ]+)\](?:T\(([\d, ]+)\))?"
_LISTS = r"\{((?:\s*\{[\d,\s]*\}\s*,?)*)\s*\}"


def _numbers(text: str | None) -> list[int]:
    return list(map(int, re.findall(r"\d+", text or "")))


def _iota(shape: str, order: str | None) -> Ints:
    if (count := math.prod(_numbers(shape))) > MAX_DEVICES:
        raise FormatError(f"its groups have {count:,} devices, and the limit is {MAX_DEVICES:,}.")
    grid = np.arange(count).reshape(_numbers(shape))
    return (grid.transpose(_numbers(order)) if order else grid).ravel()


def replica_groups(attributes: str) -> list[Ints]:
    """The groups, as an array for each size. None are given if it is one group of all.

    >>> for spelling in ("{{0,2},{1,3}}", "[2,2]<=[2,2]T(1,0)", "mesh['a'=2,'b'=2] {'a'}"):
    ...     print(replica_groups(f"replica_groups={spelling}")[0].tolist())
    [[0, 2], [1, 3]]
    [[0, 2], [1, 3]]
    [[0, 2], [1, 3]]
    """
    _, is_given, text = attributes.partition("replica_groups=")
    if not is_given:
        return []
    if found := re.match(_LISTS, text):
        by_size = defaultdict(list)
        for group in map(_numbers, re.findall(r"\{[^{}]*\}", found[1])):
            by_size[len(group)].append(group)
        return [np.array(groups, np.int64) for size, groups in by_size.items() if size]
    if found := re.match(rf"\[(\d+),\s*(\d+)\]<={_IOTA}", text):
        return [_iota(found[3], found[4]).reshape(int(found[1]), int(found[2]))]
    if found := re.match(r"mesh\[([^\]]*)\](?:,\s*device_ids=\((.*?)\))?\s*\{([^}]*)\}", text):
        return [_along_axes(found[1], found[2], found[3])]
    raise FormatError(f"its replica_groups are in an unknown spelling: {text[:60]}")


def _along_axes(mesh: str, devices: str | None, chosen: str) -> Ints:
    """`'x':(p)s` cuts the axis into p x s x the rest, and picks the middle part."""
    sizes = {name: int(size) for name, size in re.findall(r"'?([^'=,\s]+)'?=(\d+)", mesh)}
    ids = _iota(str(list(sizes.values())), None)
    if devices:
        is_iota = re.fullmatch(_IOTA, devices)
        ids = _iota(*is_iota.groups()) if is_iota else np.array(_numbers(devices))
    picks = []
    for name, before, size in re.findall(r"'?([^':,\s]+)'?(?::\((\d+)\)(\d+))?", chosen):
        picks.append((name, int(before or 1), int(before or 1) * int(size or sizes[name])))
    # Cut each axis wherever a part of it begins or ends. A piece is then in the groups, or not.
    pieces = []
    for name, size in sizes.items():
        cuts = sorted({1, size, *(cut for axis, *ends in picks if axis == name for cut in ends)})
        pieces += [(name, low, high) for low, high in pairwise(cuts)]
    inner = [
        place
        for axis, begin, end in picks
        for place, (name, low, high) in enumerate(pieces)
        if name == axis and begin <= low and high <= end
    ]
    outer = [place for place in range(len(pieces)) if place not in inner]
    grid = ids.reshape([high // low for _, low, high in pieces]).transpose(outer + inner)
    return grid.reshape(-1, math.prod(grid.shape[len(outer) :]))


def permutation(attributes: str, devices: int) -> tuple[Ints, RankPairs]:
    """Groups, and the pairs within each. Where the pairs repeat no pattern, all are one group."""
    found = re.search(rf'source_target_pairs="?{_LISTS}', attributes)
    listed = np.reshape(_numbers(found and found[1]), (-1, 2)).tolist()
    pairs = checked_pairs(listed, devices, FormatError)
    groups = sorted(map(sorted, nx.connected_components(nx.Graph(pairs))))
    target = dict(pairs)
    patterns = set()
    for group in groups:
        place = {rank: i for i, rank in enumerate(group)}
        patterns.add(tuple((place[src], place[target[src]]) for src in group if src in target))
    if len(patterns) == 1:
        return np.array(groups), patterns.pop()
    return np.arange(devices)[None], pairs
