"""Faults to inject into a run. Ranks count in mesh order."""

import math
import numbers
from dataclasses import dataclass

from meshsim.errors import ShardingError, whole_number
from meshsim.units import Quantity, parse_time


@dataclass(frozen=True)
class Kill:
    """A fault for `spmd` that stops a rank, as a crash would.

    The rank's result is None. Ranks that then wait for it end the run with a DeadlockError.

    Args:
        rank: Its number in mesh order.
        call: The communication call at which it stops, counting from 1. That call is not made.

    Raises:
        ShardingError: If `call` is not a whole number of at least 1.

    Example:
        >>> from meshsim import spmd
        >>> spmd(lambda comm: comm.barrier(), 2, faults=[Kill(1)])
        Traceback (most recent call last):
        meshsim.errors.DeadlockError: no rank can go on...
    """

    rank: int
    call: int = 1

    def __post_init__(self) -> None:
        whole_number(self.call, "the call at which a rank is killed", ShardingError)


@dataclass(frozen=True)
class Slow:
    """A fault for `spmd` that makes a straggler. Only predicted time changes: nothing sleeps.

    Args:
        rank: Its number in mesh order.
        factor: How many times as long its compute takes.
        delay: How late it is for each communication call, in seconds or as text such as "1ms".

    Raises:
        ShardingError: If the factor is not above zero.
        FormatError: If the delay is not a time.
    """

    rank: int
    factor: float = 1.0
    delay: Quantity = 0.0

    def __post_init__(self) -> None:
        if not (isinstance(self.factor, numbers.Real) and 0 < self.factor < math.inf):
            raise ShardingError(f"a slow rank's factor must be above zero, not {self.factor!r}.")
        parse_time(self.delay)
