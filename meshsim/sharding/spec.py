"""PartitionSpec: which mesh axes cut each dimension of an array."""

import enum
from collections.abc import Iterable, Iterator, Sequence, Set
from dataclasses import dataclass
from typing import Any, ClassVar, TypeAlias

from meshsim.errors import ShardingError


class _Unconstrained(enum.Enum):
    UNCONSTRAINED = enum.auto()

    def __repr__(self) -> str:
        return self.name

    __str__ = __repr__


Entry: TypeAlias = str | tuple[str, ...] | _Unconstrained | None


def _canonical(entry: Any) -> Any:
    if isinstance(entry, Set | dict):
        raise TypeError(f"a spec entry needs an order: use a tuple, not {entry!r}.")
    if not isinstance(entry, tuple | list):
        return None if entry == "" else entry
    if any(isinstance(name, tuple | list | Set | dict) for name in entry):
        raise ShardingError(f"a spec entry is a flat tuple of axis names, and {entry!r} is nested.")
    if len(entry) == 1:
        return _canonical(entry[0])
    return tuple(entry) if entry else None


def axes_of(entry: Entry) -> tuple[str, ...]:
    """The axis names of an entry, major first."""
    if entry is None or isinstance(entry, _Unconstrained):
        return ()
    return entry if isinstance(entry, tuple) else (entry,)


def _axis_set(what: str, axes: object) -> frozenset[str]:
    if not isinstance(axes, set | frozenset):
        raise TypeError(f"{what} must be a set of axis names, such as {{'x'}}, not {axes!r}.")
    if None in axes:
        raise ShardingError(f"{what} holds axis names, and cannot hold None.")
    return frozenset(axes)


@dataclass(frozen=True, init=False, repr=False, eq=False)
class PartitionSpec(Sequence[Entry]):
    """Which mesh axes cut each dimension of an array. `P` is its short name.

    Axes that it does not name are replicated. It is a sequence of its entries, as JAX's is.

    Args:
        *partitions: For each dimension: None, the mesh axis that cuts it, or several with the
            major one first. Dimensions that are left off the end are not cut.
        unreduced: A set of axes along which devices hold partial sums.
        reduced: A set of axes that are replicated, and keep that mark.

    Attributes:
        UNCONSTRAINED: An entry that leaves a dimension open. No array can be placed by it.

    Raises:
        ShardingError: If an entry is nested, or an axis has two of the three roles.
        TypeError: If an entry is a set, or `unreduced` or `reduced` is not one.

    Example:
        >>> P("dp", ["x", "y"], unreduced={"tp"})
        PartitionSpec('dp', ('x', 'y'), unreduced={'tp'})
        >>> P("dp", None) == ("dp", None)
        True
    """

    UNCONSTRAINED: ClassVar[_Unconstrained] = _Unconstrained.UNCONSTRAINED

    partitions: tuple[Entry, ...]
    unreduced: frozenset[str]
    reduced: frozenset[str]

    def __init__(
        self,
        *partitions: Entry | list[str],
        unreduced: Set[str] = frozenset(),
        reduced: Set[str] = frozenset(),
    ) -> None:
        object.__setattr__(self, "partitions", tuple(map(_canonical, partitions)))
        object.__setattr__(self, "unreduced", _axis_set("unreduced", unreduced))
        object.__setattr__(self, "reduced", _axis_set("reduced", reduced))
        cutting = {name for entry in self.partitions for name in axes_of(entry)}
        marked = self.unreduced | self.reduced
        twice = (self.unreduced & self.reduced) | (cutting & marked)
        if twice:
            raise ShardingError(
                f"{self} uses the axis {min(twice, key=str)!r} twice. "
                "An axis either cuts a dimension, or is unreduced, or is reduced."
            )

    def update(
        self,
        *,
        partitions: Iterable[Entry] | None = None,
        unreduced: Set[str] | None = None,
        reduced: Set[str] | None = None,
    ) -> "PartitionSpec":
        """Make a copy with some parts replaced. Those that are left out stay as they are.

        Args:
            partitions: The new entry of each dimension.
            unreduced: The new set of axes that hold partial sums.
            reduced: The new set of axes that are marked as reduced.

        Returns:
            The new spec, checked like any other.

        Example:
            >>> P("dp").update(unreduced={"tp"})
            PartitionSpec('dp', unreduced={'tp'})
        """
        return PartitionSpec(
            *(self.partitions if partitions is None else partitions),
            unreduced=self.unreduced if unreduced is None else unreduced,
            reduced=self.reduced if reduced is None else reduced,
        )

    def index(self, value: Any, *bounds: Any) -> int:
        """Find a dimension by its entry.

        Args:
            value: A whole entry: "x" does not match `("x", "y")`.
            *bounds: Where to start and stop looking, as for a tuple.

        Returns:
            The first dimension that has it.

        Raises:
            ValueError: If none has.
        """
        return self.partitions.index(_canonical(value), *bounds)

    def count(self, value: Any) -> int:
        """Count dimensions by their entry.

        Args:
            value: A whole entry, such as None.

        Returns:
            How many dimensions have it.
        """
        return self.partitions.count(_canonical(value))

    def __getitem__(self, index: Any) -> Any:
        return self.partitions[index]

    def __iter__(self) -> Iterator[Entry]:
        return iter(self.partitions)

    def __len__(self) -> int:
        return len(self.partitions)

    def _require_plain(self, verb: str) -> None:
        if self.unreduced or self.reduced:
            raise TypeError(f"cannot {verb} a tuple and {self}: a tuple has no such marks. Use P.")

    def __add__(self, other: "PartitionSpec | tuple[Entry, ...]") -> "PartitionSpec":
        if isinstance(other, tuple):
            self._require_plain("add")
            other = PartitionSpec(*other)
        if not isinstance(other, PartitionSpec):
            raise NotImplementedError(f"a spec adds to a spec or a tuple, not {other!r}.")
        unreduced = self.unreduced | other.unreduced
        reduced = self.reduced | other.reduced
        return PartitionSpec(*self, *other, unreduced=unreduced, reduced=reduced)

    def __radd__(self, other: tuple[Entry, ...]) -> "PartitionSpec":
        self._require_plain("add")
        return PartitionSpec() + other + self

    def __eq__(self, other: object) -> bool:
        if isinstance(other, tuple):
            self._require_plain("compare")
            try:
                other = PartitionSpec(*other)
            except (TypeError, ShardingError):
                return False
        return isinstance(other, PartitionSpec) and vars(self) == vars(other)

    def __hash__(self) -> int:
        marked = self.unreduced or self.reduced
        return hash((self.partitions, self.unreduced, self.reduced) if marked else self.partitions)

    def __repr__(self) -> str:
        marks = [
            f"{name}={{{', '.join(sorted(map(repr, axes)))}}}"
            for name, axes in (("unreduced", self.unreduced), ("reduced", self.reduced))
            if axes
        ]
        if not marks:
            return f"PartitionSpec{self.partitions}"
        return f"PartitionSpec({', '.join([*map(repr, self.partitions), *marks])})"


P = PartitionSpec


def abbreviated(spec: PartitionSpec) -> str:
    """As it is usually typed, for tables and plots."""
    return repr(spec).replace("PartitionSpec", "P", 1)
