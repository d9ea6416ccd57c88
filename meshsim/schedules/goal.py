"""A collective among so many ranks: what each starts with, and what each must end with."""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property

from meshsim.errors import ScheduleError, whole_number
from meshsim.schedules.collectives import RankPairs, checked_collective, checked_pairs
from meshsim.topology.network import MAX_DEVICES


@dataclass(frozen=True)
class Goal:
    collective: str
    ranks: int
    root: int
    pairs: RankPairs | None  # of a permute; None for the ring shift

    @classmethod
    def checked(
        cls, collective: str, ranks: int, root: int, pairs: Iterable[Iterable[int]] | None
    ) -> "Goal":
        collective = checked_collective(collective)
        ranks = whole_number(ranks, "the number of ranks", ScheduleError, 1, MAX_DEVICES)
        root = whole_number(root, "root, a position in the group,", ScheduleError, 0, ranks - 1)
        if pairs is not None and collective != "permute":
            raise ScheduleError(f"only permute takes pairs, and this is {collective}.")
        listed = None if pairs is None else checked_pairs(pairs, ranks, ScheduleError)
        return cls(collective, ranks, root, listed)

    @cached_property
    def sender_to(self) -> dict[int, int]:
        """For `send_recv` and `permute`, whose row each receiver gets."""
        if self.pairs is None:
            return {rank: (rank - 1) % self.ranks for rank in range(self.ranks)}
        return {dst: src for src, dst in self.pairs}

    def wanted(self, rank: int, chunk: int, chunks: int) -> tuple[int, int] | None:
        """(which chunk, a bit for each rank that contributes it), or None if anything will do."""
        everyone = (1 << self.ranks) - 1
        per_part = max(1, chunks // self.ranks)
        owner, within = divmod(chunk, per_part)
        match self.collective:
            case "all_reduce" | "barrier":
                return chunk, everyone
            case "reduce" if rank == self.root:
                return chunk, everyone
            case "reduce_scatter" if rank == owner:
                return chunk, everyone
            case "all_gather":
                return chunk, 1 << owner
            case "gather" if rank == self.root:
                return chunk, 1 << owner
            case "broadcast":
                return chunk, 1 << self.root
            case "scatter" if rank == owner:
                return chunk, 1 << self.root
            case "all_to_all":
                return rank * per_part + within, 1 << owner
            case "send_recv" | "permute" if rank in self.sender_to:
                return chunk, 1 << self.sender_to[rank]
        return None
