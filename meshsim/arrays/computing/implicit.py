"""The communication that an operation adds by itself, and the switch that forbids it."""

import contextlib
from collections.abc import Iterator
from contextvars import ContextVar

from meshsim.arrays.array import ShardedArray
from meshsim.arrays.resharding import plan_reshard
from meshsim.errors import ShardingError
from meshsim.sharding import PartitionSpec
from meshsim.units import format_size

_FORBIDDEN = ContextVar("no_implicit_communication", default=False)


@contextlib.contextmanager
def no_implicit_communication() -> Iterator[None]:
    """Make it an error for an operation to communicate. Collectives and `reshard` still may.

    Yields:
        Nothing: use it in a `with` statement.

    Raises:
        ShardingError: From an operation in the block that would move data. It names the collective.

    Example:
        >>> import meshsim as ms
        >>> x = ms.shard([1.0, 2.0], ms.Mesh({"x": 2}), ms.P("x"))
        >>> with ms.no_implicit_communication():
        ...     x.sum() + 1
        Traceback (most recent call last):
        meshsim.errors.ShardingError: add would move 16 B by all_reduce over x, ...
    """
    token = _FORBIDDEN.set(True)
    try:
        yield
    finally:
        _FORBIDDEN.reset(token)


def require_permission(operation: str, nbytes: int, how: str, instead: str) -> None:
    if nbytes and _FORBIDDEN.get():
        raise ShardingError(
            f"{operation} would move {format_size(nbytes)} by {how}, and implicit communication is "
            f"turned off. {instead}."
        )


def moved(operation: str, x: ShardedArray, spec: PartitionSpec, what: str) -> ShardedArray:
    """An operand or a result, resharded for an operation."""
    if spec == x.spec:
        return x
    plan = plan_reshard(x, spec)
    steps = (f"{step.kind} over {','.join(step.axes)}" for step in plan.steps if step.bytes_moved)
    how = f"{' and '.join(steps)}, to take {what} from {x.spec} to {plan.target.spec}"
    require_permission(operation, plan.bytes_moved, how, "Do that with reshard or a collective")
    return plan.run(x)
