"""The keywords that narrow a search: a value, or a list of them, for a field of Parallelism."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from meshsim.errors import ShardingError, unknown, whole_number
from meshsim.models.parallelism import AXES, Parallelism, axes_in
from meshsim.topology.network import MAX_DEVICES

ONE_VALUE = ("order", "overlap", "flash_attention")  # a list of axes is one value of these


def values_to_try(given: Mapping[str, Any], names: Sequence[str]) -> dict[str, list[Any]]:
    """By field, as Parallelism keeps them. One that is given as None is left out."""
    found = {}
    for name, value in given.items():
        if name not in names:
            raise ShardingError(unknown("field of Parallelism", name, names))
        values = [value] if name in ONE_VALUE else listed(name, value)
        if value is not None:
            found[name] = list(dict.fromkeys(_checked(name, each) for each in values))
    return found


def listed(name: str, value: Any) -> list[Any]:
    values = list(value) if isinstance(value, Iterable) and not isinstance(value, str) else [value]
    if not values:
        raise ShardingError(f"{name} is given no values to try. Leave it out to try all.")
    return values


def _checked(name: str, value: Any) -> Any:
    if name == "order":
        return axes_in(value, "order")
    if name in (*AXES, "interleave", "replicas") or (name == "expert_tp" and value is not None):
        return whole_number(value, name, ShardingError, 1, MAX_DEVICES)
    return getattr(Parallelism(**{name: value}), name)
