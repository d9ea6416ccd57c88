"""The exceptions that meshsim raises, and the helpers that word them."""

import difflib
import itertools
import numbers
from collections import Counter
from collections.abc import Iterable

__all__ = [
    "DeadlockError",
    "FormatError",
    "LayoutError",
    "MeshsimError",
    "MismatchError",
    "OutOfMemoryError",
    "ScheduleError",
    "ShardingError",
    "TopologyError",
    "WorkloadError",
]


class MeshsimError(Exception):
    """The root of every error that meshsim raises."""


class LayoutError(MeshsimError, ValueError):
    """A layout is malformed, or an operation has no result that obeys its law."""


class ShardingError(MeshsimError, ValueError):
    """A mesh, spec or array is malformed, or does not allow the call."""


class TopologyError(MeshsimError, ValueError):
    """A device, network or machine is malformed or unknown."""


class ScheduleError(MeshsimError, ValueError):
    """A schedule is wrong, or an algorithm does not fit the request."""


class WorkloadError(MeshsimError, ValueError):
    """A workload is malformed, or too large."""


class FormatError(MeshsimError, ValueError):
    """A quantity or a file cannot be read."""


class MismatchError(MeshsimError):
    """The ranks of a program disagree about a call, or leave communication unfinished."""


class DeadlockError(MeshsimError):
    """No rank of a program can go on."""


class OutOfMemoryError(MeshsimError, MemoryError):
    """An array is too large for the memory that would hold it."""


def unknown(what: str, name: object, choices: Iterable[object]) -> str:
    """Word the refusal of a name, with the nearest valid one.

    >>> unknown("axis", "pd", ["dp", "tp"])
    "unknown axis 'pd'. Did you mean 'dp'? The choices are: dp, tp."
    """
    names = [str(choice) for choice in choices]
    if not names:
        return f"unknown {what} {name!r}: there are none."
    typed = str(name).lower()

    def likeness(choice: str) -> float:
        # The second term ignores order, so that swapped letters still count.
        matcher = difflib.SequenceMatcher(None, typed[:100], choice.lower())
        return matcher.ratio() + matcher.quick_ratio()

    nearest = max(names, key=likeness)
    all_of_them = f" The choices are: {', '.join(names)}." if len(names) <= 20 else ""
    return f"unknown {what} {name!r}. Did you mean {nearest!r}?{all_of_them}"


def counted(count: int, noun: str) -> str:
    """A number with its noun.

    >>> counted(1, "rank"), counted(4096, "rank")
    ('1 rank', '4,096 ranks')
    """
    return f"1 {noun}" if count == 1 else f"{count:,} {noun}s"


def listing(counts: Counter[str]) -> str:
    """The commonest few of some names, with their counts.

    >>> listing(Counter(sort=1, fft=2))
    'fft (2), sort (1)'
    """
    named = [f"{name} ({count:,})" for name, count in counts.most_common(12)]
    rest = len(counts) - len(named)
    return ", ".join(named) + (f" and {rest:,} more" if rest else "")


def name_ranks(ranks: Iterable[int]) -> str:
    """Name any number of ranks in a few words.

    >>> name_ranks([3]), name_ranks([*range(511), 600]), name_ranks(range(1, 512, 8))
    ('rank 3', 'ranks 0-510, 600', 'ranks 1, 9, ..., 505')
    """
    ordered = sorted(set(ranks))
    if len(ordered) == 1:
        return f"rank {ordered[0]}"
    steps = {b - a for a, b in itertools.pairwise(ordered)}
    if len(ordered) > 4 and len(steps) == 1 and steps != {1}:
        return f"ranks {ordered[0]}, {ordered[1]}, ..., {ordered[-1]}"
    # Along a run of consecutive ranks, a rank minus its position stays the same.
    runs = [
        [rank for _, rank in run]
        for _, run in itertools.groupby(enumerate(ordered), lambda each: each[1] - each[0])
    ]
    words = [f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs[:6]]
    rest = sum(map(len, runs[6:]))
    return f"ranks {', '.join(words)}" + (f" and {rest:,} more" if rest else "")


def whole_number(
    value: object, what: str, error: type[MeshsimError], low: int = 1, high: int | None = None
) -> int:
    """Return `value` as an int from `low` to `high` inclusive, or raise `error`."""
    # A plain int is tried first, since asking an abstract class takes several times as long.
    if isinstance(value, (int, numbers.Integral)) and not isinstance(value, bool):
        number = int(value)
        if low <= number and (high is None or number <= high):
            return number
    span = f"of at least {low}" if high is None else f"from {low} to {high:,}"
    raise error(f"{what} must be a whole number {span}, not {value!r}.")
