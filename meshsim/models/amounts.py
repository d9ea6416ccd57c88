"""Bytes of memory by kind, as both planners report them."""

from collections.abc import Iterator, Mapping

from meshsim.errors import unknown


class Amounts(Mapping[str, int]):
    """The base of a dataclass whose fields are the kinds."""

    @property
    def total(self) -> int:
        """The sum of all kinds."""
        return int(sum(vars(self).values()))

    def __getitem__(self, kind: str) -> int:
        if kind not in vars(self):
            raise KeyError(f"{unknown('kind', kind, list(self))} Their sum is `.total`.")
        return int(vars(self)[kind])

    def __iter__(self) -> Iterator[str]:
        return iter(vars(self))

    def __len__(self) -> int:
        return len(vars(self))
