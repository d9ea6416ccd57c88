"""Assertions for tests of distributed code, and faults to inject into `spmd`."""

from collections import Counter
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from meshsim.arrays.array import ShardedArray
from meshsim.errors import ShardingError, unknown, whole_number
from meshsim.runtime.faults import Kill, Slow
from meshsim.schedules.collectives import COLLECTIVES
from meshsim.sharding import NamedSharding, PartitionSpec
from meshsim.units import Quantity, format_size, format_time, parse_size, parse_time
from meshsim.workloads.traces import Trace

__all__ = ["Kill", "Slow", "assert_budget", "assert_spec", "assert_values"]

__tracebackhide__ = True


def assert_values(
    actual: ArrayLike, expected: ArrayLike, *, rtol: float = 0.0, atol: float = 0.0
) -> None:
    """Assert an array's shape and values. For a sharded array, a failure names a device.

    NaN equals NaN. Dtypes are not compared.

    Args:
        actual: What the code under test gave: a plain or a sharded array.
        expected: The global value that it should have.
        rtol: The error allowed, as a share of the expected value. The default allows none, since a
            run repeats bit for bit.
        atol: The error allowed on top of that, whatever the value.

    Raises:
        AssertionError: If the shapes differ, or a value does.

    Example:
        >>> import meshsim as ms
        >>> assert_values(ms.shard([1, 2, 3, 4], ms.Mesh({"x": 2}), ms.P("x")), [1, 2, 0, 4])
        Traceback (most recent call last):
        AssertionError: 1 of 4 values differ. The first is at [2], on cpu:1: got 3, expected 0.
    """
    got = np.asarray(actual)
    wanted = np.asarray(expected)
    if got.shape != wanted.shape:
        raise AssertionError(f"the shape is {got.shape}, and {wanted.shape} was expected.")
    same = np.asarray((got == wanted) | ((got != got) & (wanted != wanted)))
    if rtol or atol:
        wide = np.complex128 if "c" in (got.dtype.kind, wanted.dtype.kind) else np.float64
        same |= np.isclose(got.astype(wide), wanted.astype(wide), rtol, atol)
    if not same.all():
        index = tuple(np.argwhere(~same)[0].tolist())
        where = f", on {_holder(actual, index)}" if isinstance(actual, ShardedArray) else ""
        raise AssertionError(
            f"{(~same).sum():,} of {same.size:,} values differ. The first is at {list(index)}"
            f"{where}: got {got[index]}, expected {wanted[index]}."
        )


def _holder(x: ShardedArray, index: tuple[int, ...]) -> Any:
    def holds(parts: tuple[slice, ...]) -> bool:
        return all(part.start <= i < part.stop for i, part in zip(index, parts, strict=True))

    return next(shard.device for shard in x.shards if holds(shard.index))


def assert_spec(x: ShardedArray, spec: PartitionSpec) -> None:
    """Assert that each device holds the block that a spec gives it.

    Args:
        x: What the code under test gave.
        spec: How it should be sharded. A trailing None makes no difference.

    Raises:
        AssertionError: If it is sharded otherwise, or not at all.
        ShardingError: If the spec does not fit the array's mesh.

    Example:
        >>> import meshsim as ms
        >>> assert_spec(ms.shard(np.eye(2), ms.Mesh({"x": 2}), ms.P("x")), ms.P("x", None))
    """
    if not isinstance(x, ShardedArray):
        raise AssertionError(f"expected an array sharded as {spec}, but got {type(x).__name__}.")
    if not x.sharding.is_equivalent(NamedSharding(x.mesh, spec), x.ndim):
        raise AssertionError(f"the array is sharded as {x.spec}, and {spec} was expected.")


def assert_budget(
    trace: Trace,
    collectives: Mapping[str, int] | Iterable[str] | None = None,
    *,
    bytes_moved: Quantity | None = None,
    time: Quantity | None = None,
) -> None:
    """Assert that a trace communicated no more than a budget allows.

    Args:
        trace: From `trace` or `predict`.
        collectives: The names of those that are allowed, or a mapping from each to the most calls
            that one device may take part in. A message is a "send". None allows any.
        bytes_moved: The most that all devices together may receive, in bytes or as text such as
            "6KiB".
        time: The longest predicted time, compute included, in seconds or as text such as "1ms".

    Raises:
        AssertionError: If it is over budget. The message shows the trace.
        ShardingError: If no budget is given, or a collective is unknown.

    Example:
        >>> import meshsim as ms
        >>> with ms.trace() as t:
        ...     _ = ms.spmd(lambda comm: comm.all_reduce(np.ones(128)), 4)
        >>> assert_budget(t, {"all_reduce": 1}, bytes_moved="6KiB", time="1ms")
    """
    if collectives is None and bytes_moved is None and time is None:
        raise ShardingError("assert_budget needs a budget: collectives, bytes_moved or time.")
    excesses = [] if collectives is None else _excess_calls(trace, collectives)
    if bytes_moved is not None and trace.bytes_moved > (most := parse_size(bytes_moved)):
        moved = f"{format_size(trace.bytes_moved)} ({trace.bytes_moved:,} bytes)"
        excesses.append(f"it moves {moved}, and the budget is {format_size(most)}")
    if time is not None and trace.time > (longest := parse_time(time)) * (1 + 1e-9):
        predicted = format_time(trace.time)
        excesses.append(
            f"it takes a predicted {predicted}, and the budget is {format_time(longest)}"
        )
    if excesses:
        raise AssertionError(f"over budget: {'; '.join(excesses)}.\n{trace}")


def _excess_calls(trace: Trace, allowed: Mapping[str, int] | Iterable[str]) -> list[str]:
    if not isinstance(allowed, Mapping):
        names = [allowed] if isinstance(allowed, str) else allowed
        allowed = dict.fromkeys(names, 2**63)
    for name, most in allowed.items():
        if name not in (*COLLECTIVES, "send"):
            raise ShardingError(unknown("collective", name, (*COLLECTIVES, "send")))
        whole_number(most, f"the budget for {name}", ShardingError, 0)
    calls: dict[str, Counter[int]] = {}
    for event in trace.events:
        # A message counts for its sender alone.
        devices = event.groups[:, 0] if event.collective == "send" else event.groups.ravel()
        calls.setdefault(event.collective, Counter()).update(devices.tolist())
    return [
        f"it has {count:,} {name} on one device, and the budget is {allowed.get(name, 0):,}"
        for name, by_device in calls.items()
        if (count := max(by_device.values())) > allowed.get(name, 0)
    ]
