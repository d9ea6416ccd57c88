"""Taking back what XLA does for a CPU and would not do for an accelerator."""

import re
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from meshsim.compute.dtypes import BITS
from meshsim.formats.hlo.graph import COLLECTIVES, Value
from meshsim.topology.network import Ints

# Each of these has the same elements as its operand, whatever its shape.
REARRANGING = ("bitcast", "reshape", "copy", "transpose", "convert")
_MOVING = (
    *REARRANGING,
    "slice",
    "dynamic-slice",
    "dynamic-update-slice",
    "concatenate",
    "gather",
    "broadcast",
    "reverse",
    "pad",
)

_ARITHMETIC: dict[str, Callable[..., Any]] = {
    "add": np.add,
    "subtract": np.subtract,
    "multiply": np.multiply,
    "divide": lambda a, b: a // np.where(b, b, 1),
    "remainder": lambda a, b: a % np.where(b, b, 1),
    "and": np.bitwise_and,
    "shift-right-logical": np.right_shift,
    "clamp": lambda low, x, high: np.clip(x, low, high),
    **dict.fromkeys(REARRANGING, lambda x: x),
}


def _is_float(value: Value) -> bool:
    return "float" in value.array.dtype


def _is_moved_by_a_collective(value: Value) -> bool:
    whole = value.operands[0].opcode if value.opcode == "output" else ""
    return whole in COLLECTIVES and "reduce" not in whole


def _is_only_multiplied(value: Value) -> bool:
    """A dot that gives float32 takes its operands as they come, with no rounding in between."""
    return all(
        user.opcode in ("dot", "convolution")
        or BITS.get(user.array.dtype, 32) < 32
        or (user.opcode in _MOVING and _is_only_multiplied(user))
        for user in value.users
    )


def narrow_again(values: Sequence[Value], is_scheduled: bool) -> int:
    """A CPU computes 16-bit floats, and sends bfloat16, as float32. Returns how many it narrowed.

    The compiler converts before such an operation and back after it. So a value is narrow if it is
    only moved from a narrow one, or if all that becomes of it is to be rounded.
    """

    def is_programs_own(value: Value) -> bool:
        # The compiler's converts take the metadata of their neighbours, but never their names.
        named = value.instruction.name + ("" if is_scheduled else value.instruction.source)
        return value.opcode == "convert" and "convert_element_type" in named

    wide = {value: value.array.dtype for value in values if _is_float(value)}

    def narrow(value: Value, dtypes: set[str]) -> None:
        if len(dtypes) == 1 and 0 < BITS.get(dtype := min(dtypes), 0) < BITS[value.array.dtype]:
            value.array = value.array._replace(dtype=dtype)

    def takers(value: Value) -> list[Value]:
        """Its users, with a collective's own output in place of the collective."""
        return [
            user.users[user.operands.index(value)] if user.opcode in COLLECTIVES else user
            for user in value.users
        ]

    def keeps(user: Value) -> str:
        """The dtype that is enough for it."""
        passes_on = user.opcode in _MOVING or (
            user.opcode == "output" and user.operands[0].opcode in COLLECTIVES
        )
        return user.array.dtype if passes_on and not is_programs_own(user) else ""

    for value in reversed(wide):
        if value.opcode not in ("parameter", "carried") and not is_programs_own(value):
            narrow(value, set(map(keeps, takers(value))))
    for value in wide:
        if value.opcode in _MOVING and not is_programs_own(value):
            narrow(value, {each.array.dtype for each in value.operands if _is_float(each)})
        elif _is_moved_by_a_collective(value) and _is_only_multiplied(value):
            narrow(value, {value.operands[0].operands[value.place].array.dtype})
    return sum(value.array.dtype != dtype for value, dtype in wide.items())


def is_scattered(output: Value, groups: Ints, devices: int) -> bool:
    """Whether each device keeps only a part of an all-reduce, and each of a group another part."""
    slices = []
    todo = list(output.users)
    while todo:
        if (user := todo.pop()).opcode in REARRANGING:
            todo += user.users
        elif user.opcode == "dynamic-slice" and user.size * groups.shape[1] == output.size:
            slices.append(user)
        else:
            return False
    return bool(slices) and all(_differ(each.operands[1:], groups, devices) for each in slices)


def _differ(offsets: list[Value], groups: Ints, devices: int) -> bool:
    found = [each for offset in offsets if (each := _by_device(offset, devices)) is not None]
    if len(found) < len(offsets):  # the text leaves long tables out
        return any(map(_depends_on_the_device, offsets))
    corners = np.unique(np.column_stack(found), axis=0, return_inverse=True)[1].ravel()
    return bool(np.diff(np.sort(corners[groups])).all())


def _depends_on_the_device(offset: Value) -> bool:
    seen = {offset}
    todo = [offset]
    while todo:
        if (value := todo.pop()).opcode in ("partition-id", "replica-id"):
            return True
        todo += (new := [each for each in value.operands if each not in seen and each.size == 1])
        seen.update(new)
    return False


def _by_device(value: Value, devices: int) -> Ints | None:
    """What a scalar is on each device, if constants and the device's number are enough to tell."""
    if value.opcode in ("partition-id", "replica-id"):
        return np.arange(devices)
    if value.opcode == "constant":
        table = _literal(value)
        return None if table is None else np.resize(table, devices)
    if value.opcode == "dynamic-slice" and len(value.operands) == 2:
        table = _literal(value.operands[0])
        place = _by_device(value.operands[1], devices)
        return None if table is None or place is None else table.take(place, mode="clip")
    if value.opcode not in _ARITHMETIC:
        return None
    operands = [_by_device(each, devices) for each in value.operands]
    return None if any(each is None for each in operands) else _ARITHMETIC[value.opcode](*operands)


def _literal(value: Value) -> Ints | None:
    numbers = (
        re.findall(r"-?\d+", value.instruction.arguments) if value.opcode == "constant" else []
    )
    return np.array(numbers, np.int64) if len(numbers) == value.size else None
