"""What searches for one kind of array work out alike, whatever their two ends."""

import functools
from collections.abc import Hashable
from typing import Any


@functools.lru_cache(maxsize=32)
def _table(subject: Hashable, name: Hashable) -> dict[Any, Any]:
    return {}


def shared_table(subject: Hashable, name: Hashable, most: int) -> dict[Any, Any]:
    """A dict for values that follow from these two and their keys. So it changes no plan.

    If earlier searches have left over `most` entries in it, it starts empty again.
    """
    table = _table(subject, name)
    if len(table) > most:
        table.clear()
    return table
