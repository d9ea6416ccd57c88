"""Proving a schedule, by running it on symbols in place of numbers."""

import itertools
from collections.abc import Iterable
from typing import TypeAlias

from meshsim.errors import ScheduleError
from meshsim.schedules.goal import Goal
from meshsim.schedules.transfer_table import TransferTable

# Which chunk a slot holds, and as bit sets, the ranks counted in it at least once and at least
# twice. A slot that has gone wrong holds the reason instead.
Symbol: TypeAlias = tuple[int, int, int] | str
Slot: TypeAlias = tuple[int, int]  # an endpoint and a chunk of its row


def _add(a: Symbol | None, b: Symbol) -> Symbol:
    """Reduce `b` into a slot that holds `a`, or is empty."""
    if a is None or isinstance(b, str):
        return b
    if isinstance(a, str):
        return a
    a_chunk, a_once, a_twice = a
    b_chunk, b_once, b_twice = b
    if a_chunk != b_chunk:
        return f"chunk {b_chunk} of rank {_lowest(b_once)} reduced into chunk {a_chunk}"
    return a_chunk, a_once | b_once, a_twice | b_twice | (a_once & b_once)


def _lowest(ranks: int) -> int:
    """The lowest rank of a bit set."""
    return (ranks & -ranks).bit_length() - 1


def prove(goal: Goal, chunks: int, tables: Iterable[TransferTable]) -> None:
    """Play every transfer, and raise ScheduleError unless each slot ends as the goal wants."""
    written: dict[Slot, Symbol] = {}

    def held(slot: Slot) -> Symbol | None:
        rank, chunk = slot
        if slot in written:
            return written[slot]
        return (chunk, 1 << rank, 0) if rank < goal.ranks and chunk < chunks else None

    for table in tables:
        rows = zip(*(column.tolist() for column in table), strict=True)
        for step, transfers in itertools.groupby(rows, key=lambda row: row[0]):
            after: dict[Slot, Symbol] = {}
            for _, src, dst, chunk, into, reduce in transfers:
                value = held((src, chunk)) or f"what {src} sent from its empty chunk {chunk}"
                if reduce:
                    value = _add(after.get((dst, into)) or held((dst, into)), value)
                elif (dst, into) in after:
                    raise ScheduleError(
                        f"in step {step}, the copy from rank {src} overwrites chunk {into} of "
                        f"rank {dst}, which the same step has already written."
                    )
                after[dst, into] = value
            written |= after

    for rank, chunk in itertools.product(range(goal.ranks), range(chunks)):
        wanted = goal.wanted(rank, chunk, chunks)
        found = held((rank, chunk))
        if wanted and found and (fault := _fault(found, *wanted, goal.collective == "barrier")):
            raise ScheduleError(
                f"this is no {goal.collective}: chunk {chunk} of rank {rank} {fault}."
            )


def _fault(found: Symbol, chunk: int, contributors: int, twice_is_harmless: bool) -> str | None:
    if isinstance(found, str):
        return f"ends with {found}"
    held, once, twice = found
    if held != chunk:
        return (
            f"ends as chunk {held} of rank {_lowest(once)}, "
            f"and should be chunk {chunk} of rank {_lowest(contributors)}"
        )
    if missing := contributors & ~once:
        return f"lacks the contribution of rank {_lowest(missing)}"
    if extra := once & ~contributors:
        return f"includes a contribution of rank {_lowest(extra)} that does not belong"
    if twice and not twice_is_harmless:
        return f"counts the contribution of rank {_lowest(twice)} twice"
    return None
