"""Meshes and shardings as text. Only the first rows and columns are listed."""

import math
from collections.abc import Callable, Mapping, Sequence

import numpy as np

from meshsim.errors import name_ranks
from meshsim.sharding.cuts import block_lengths
from meshsim.support.tables import text_table
from meshsim.topology.network import Ints

_MOST_LISTED = 16


def rank_table(axes: Mapping[str, int], in_order: Ints) -> str:
    """The rank at each place, with the last axis across."""
    *down, (across, width) = axes.items() or [("rank", 1)]
    names = [name for name, _ in down]
    ranks = in_order.reshape(-1, width)
    columns = range(min(width, _MOST_LISTED))
    dots = ["..."] if width > _MOST_LISTED else []
    header = [*names, *(f"{across}={i}" for i in columns), *dots]
    rows = []
    for i, row in enumerate(ranks[:_MOST_LISTED]):
        coordinate = np.unravel_index(i, [size for _, size in down])
        rows.append([*map(str, coordinate), *map(str, row[columns]), *dots])
    align = "<" * len(names) + ">" * (len(header) - len(names))
    return text_table(header, rows, align) + _rest(ranks)


def holder_table(
    mesh_shape: Mapping[str, int],
    groups_along: Callable[[Sequence[str]], Ints],
    shape: tuple[int, ...],
    cuts: tuple[tuple[str, ...], ...],
    partial: tuple[str, ...],
) -> str:
    """Each block of an array, and who holds it. `cuts` has the axes that cut each dimension."""
    differing = [*partial, *(name for axes in cuts for name in axes)]
    replicated = [name for name in mesh_shape if name not in differing]
    divisors = [tuple(mesh_shape[name] for name in axes) for axes in cuts]
    lengths = list(map(block_lengths, shape, divisors))
    pieces = math.prod(mesh_shape[name] for name in partial)
    copies = math.prod(mesh_shape[name] for name in replicated)
    holders = groups_along(differing + replicated).reshape(-1, copies)
    rows = []
    for block, ranks in enumerate(holders[:_MOST_LISTED]):
        piece, *places = np.unravel_index(block, (pieces, *map(len, lengths)))
        index = (f"{n[:i].sum()}:{n[: i + 1].sum()}" for n, i in zip(lengths, places, strict=True))
        term = f"partial sum {piece + 1} of {pieces}" if pieces > 1 else ""
        rows.append((f"[{', '.join(index)}]", name_ranks(ranks.tolist()), term))
    return text_table(("block", "held by", ""), rows, "<<<") + _rest(holders)


def _rest(rows: Ints) -> str:
    more = len(rows) - _MOST_LISTED
    return f"\n... and {more:,} more rows." if more > 0 else ""
