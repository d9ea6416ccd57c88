"""Following a schedule hop by hop, with a rounding at each."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from meshsim_kernels.arithmetic import arithmetic
from meshsim_kernels.jit import Flags, Ints, kernel
from meshsim_kernels.threads import run_in_parts

# Columns are independent, so a strip of them can go through every step while it is in the cache.
_STRIP_BYTES = 1 << 20
_NARROWEST_STRIP = 256


@functools.cache
def _hopper(dtype: str, op: str) -> tuple[Callable[..., None], type]:
    stored, _, widen, combine, _, narrow, canonical = arithmetic(dtype, op)

    def hops(
        state: NDArray[Any],
        starts: Ints,
        sources: Ints,
        targets: Ints,
        reduces: Flags,
        in_flight_shape: tuple[int, int],
        part: int,
        parts: int,
    ) -> None:
        in_flight: NDArray[Any] = np.empty(in_flight_shape, stored)
        strip = in_flight_shape[1]
        stop = state.shape[1] * (part + 1) // parts
        for column in range(state.shape[1] * part // parts, stop, strip):
            width = min(strip, stop - column)
            for step in range(len(starts) - 1):
                # A step reads the state from before it, so send everything before receiving.
                for hop in range(starts[step], starts[step + 1]):
                    mine = state[sources[hop], column:]
                    message = in_flight[hop - starts[step]]
                    for i in range(width):
                        message[i] = mine[i]
                for hop in range(starts[step], starts[step + 1]):
                    mine = state[targets[hop], column:]
                    message = in_flight[hop - starts[step]]
                    if reduces[hop]:
                        for i in range(width):
                            mine[i] = narrow(canonical(combine(widen(mine[i]), widen(message[i]))))
                    else:
                        for i in range(width):
                            mine[i] = message[i]

    return kernel(hops, f"{dtype}_{op}"), stored


def run_hops(
    state: NDArray[Any], starts: Ints, sources: Ints, targets: Ints, reduces: Flags, op: str
) -> None:
    """Copy or reduce row `sources[h]` of `state` into row `targets[h]`; steps begin at `starts`."""
    # Plain copies move bytes, whatever the dtype.
    hops, stored = _hopper(state.dtype.name, op) if reduces.any() else _hopper("uint8", "bor")
    rows: NDArray[Any] = state.view(stored)
    strip = min(rows.shape[1], max(_NARROWEST_STRIP, _STRIP_BYTES // (len(rows) * rows.itemsize)))
    in_flight = (int(np.diff(starts).max()), strip)
    run_in_parts(hops, rows.nbytes, rows, starts, sources, targets, reduces, in_flight)


@functools.cache
def _divider(dtype: str) -> tuple[Callable[[NDArray[Any], int], None], type]:
    stored, _, widen, _, finish, narrow, _ = arithmetic(dtype, "mean")

    def divide_all(values: NDArray[Any], count: int) -> None:
        for i in range(len(values)):
            values[i] = narrow(finish(widen(values[i]), count))

    return kernel(divide_all, dtype), stored


def divide(sums: NDArray[Any], count: int) -> None:
    """Turn contiguous sums into means, in place."""
    divide_all, stored = _divider(sums.dtype.name)
    divide_all(sums.reshape(-1).view(stored), count)
