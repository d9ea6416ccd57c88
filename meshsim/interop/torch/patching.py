"""Replacing a library's functions for the length of a run."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping
from typing import Any
from unittest import mock


@contextlib.contextmanager
def replaced(owner: Any, name: str, replacement: Callable[..., Any]) -> Iterator[None]:
    """A module that is imported meanwhile may keep what it finds, so that outlives the block."""
    active = True

    @functools.wraps(getattr(owner, name))
    def stand_in(*args: Any, **kwargs: Any) -> Any:
        return (replacement if active else getattr(owner, name))(*args, **kwargs)

    try:
        with mock.patch.object(owner, name, stand_in):
            yield
    finally:
        active = False


@contextlib.contextmanager
def all_replaced(owner: Any, replacements: Mapping[str, Callable[..., Any]]) -> Iterator[None]:
    with contextlib.ExitStack() as undo:
        for name, replacement in replacements.items():
            undo.enter_context(replaced(owner, name, replacement))
        yield


def standing_in_for(
    real: type, make: Callable[..., Any], holds: Callable[[object], bool] | None = None
) -> type:
    """A class to take the name of another: calling it calls `make`, and isinstance asks `holds`."""

    class StandIn(type):
        def __call__(cls, *args: Any, **kwargs: Any) -> Any:
            return make(*args, **kwargs)

        def __instancecheck__(cls, instance: object) -> bool:
            return holds(instance) if holds else isinstance(instance, real)

        def __getattr__(cls, name: str) -> Any:
            return getattr(real, name)

        def __eq__(cls, other: object) -> bool:
            return other is cls or other is real

        def __hash__(cls) -> int:
            return hash(real)

    return StandIn(real.__name__, (), {"__module__": real.__module__})
