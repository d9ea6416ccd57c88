"""What searches for one kind of array work out alike, whatever their two ends."""

import functools
from collections.abc import Hashable
from typing import Any

_MOST_ENTRIES = 2**15  # that a table keeps from one search to the next


@functools.lru_cache(maxsize=32)
def _table(subject: Hashable, name: Hashable) -> dict[Any, Any]:
    return {}


def shared_table(subject: Hashable, name: Hashable) -> dict[Any, Any]:
    """A dict for values that follow from these two and their keys. So it changes no plan."""
    table = _table(subject, name)
    if len(table) > _MOST_ENTRIES:
        table.clear()
    return table
