"""The names of nodes. Pricing needs none of them, so they are spelt out only when one is read."""

import itertools
from collections.abc import Hashable, Iterable, Iterator, Sequence
from functools import cached_property
from typing import Any, NamedTuple


class Numbered(NamedTuple):
    """A name for each of `rows` things or, if there are columns, for each of those in each row.

    >>> Numbered("nic", 2, 2).names()
    ['nic0.0', 'nic0.1', 'nic1.0', 'nic1.1']
    """

    prefix: str
    rows: int
    columns: int | None = None

    def names(self) -> list[str]:
        ends = [""] if self.columns is None else [f".{i}" for i in range(self.columns)]
        return [f"{self.prefix}{row}{end}" for row in range(self.rows) for end in ends]


class Names(Sequence[Hashable]):
    """It reads and prints as the tuple of all the names in its blocks."""

    def __init__(self, blocks: Iterable[Sequence[Hashable] | Numbered], count: int) -> None:
        self._blocks = tuple(blocks)
        self._count = count

    @cached_property
    def _listed(self) -> tuple[Hashable, ...]:
        blocks = (each.names() if isinstance(each, Numbered) else each for each in self._blocks)
        return tuple(itertools.chain.from_iterable(blocks))

    def __len__(self) -> int:
        return self._count

    def __getitem__(self, index: Any) -> Any:
        return self._listed[index]

    def __iter__(self) -> Iterator[Hashable]:
        return iter(self._listed)

    def __repr__(self) -> str:
        return repr(self._listed)
