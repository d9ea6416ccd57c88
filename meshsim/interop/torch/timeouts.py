"""Timeouts that a program sets. They raise what torch raises, and say who waited for whom."""

from datetime import timedelta

import torch.distributed as dist
from torch.distributed.constants import default_pg_timeout

from meshsim.errors import DeadlockError

_DEFAULTS = (default_pg_timeout, timedelta(minutes=10))  # gloo's and NCCL's


class CallTimeoutError(DeadlockError, RuntimeError):
    """A call was not matched within the time that the program allowed."""


class StoreTimeoutError(DeadlockError, dist.DistStoreError):
    """A key was not set within the time that the program allowed."""


def seconds_of(timeout: timedelta | float | None) -> float | None:
    """torch writes "no timeout" as zero, or as -1 ms."""
    seconds = timeout.total_seconds() if isinstance(timeout, timedelta) else timeout
    return seconds if seconds and seconds > 0 else None


def chosen_seconds(timeout: timedelta | None) -> float | None:
    """None for a default, which torch fills in, and which no program means to handle."""
    return None if timeout in _DEFAULTS else seconds_of(timeout)


def milliseconds(seconds: float | None) -> int:
    return round((seconds or 0) * 1000)
