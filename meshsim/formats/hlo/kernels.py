"""Which values make one kernel, and what it reads and writes.

A value is *stored* if it reaches memory. A compiled module says which are: those that leave their
fusion. In one that is not fused yet, cheap operations are taken into whatever uses them.
"""

from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from meshsim.compute import MemoryBound
from meshsim.compute.kernels import Kernel
from meshsim.formats.hlo.arithmetic import multiplication
from meshsim.formats.hlo.collectives import communicates
from meshsim.formats.hlo.cpu_rewrites import REARRANGING
from meshsim.formats.hlo.graph import Value

_CHEAP = {
    *REARRANGING,
    *"""abs acos acosh add and asin asinh atan2 atanh bitcast-convert broadcast cbrt ceil
    clamp compare complex concatenate cosh cosine count-leading-zeros divide
    dynamic-reshape dynamic-slice erf exponential exponential-minus-one floor gather
    imag iota is-finite log log-plus-one logistic map maximum minimum multiply negate
    not or pad popcnt power real reduce-precision remainder reverse round-nearest-afz
    round-nearest-even rsqrt select shift-left shift-right-arithmetic
    shift-right-logical sign sine sinh slice sqrt stochastic-convert subtract tan tanh
    xor""".split(),
}
# These take in the cheap operations before them, and then end a kernel.
_GATHERING = {"reduce", "reduce-window", "select-and-scatter", "scatter", "dynamic-update-slice"}
_FUSIBLE = _CHEAP | _GATHERING
_SELECTING = ("slice", "dynamic-slice", "gather")
_FREE = {
    *"""parameter constant carried output done result while tuple after-all partition-id replica-id
    get-dimension-size set-dimension-size rng-get-and-update-state""".split()
}
# These only tell the compiler about their operand, or reserve memory.
_MARKERS = (
    "AllocateBuffer",
    "AssumeGatherIndicesInBound",
    "ConcatBitcast",
    "LayoutConstraint",
)


class Launch(NamedTuple):
    name: str
    kernels: tuple[Kernel, ...]


class _Flow(NamedTuple):
    """What it takes to make a value from stored ones."""

    reads: dict[Value, int]
    written: int
    is_view: bool  # of memory that is there already


class Kernels:
    """`at` has what is launched at the last value of each kernel."""

    def __init__(self, values: Sequence[Value], is_accelerators: bool) -> None:
        self.unknown: Counter[str] = Counter()
        self._is_accelerators = is_accelerators
        self._unstored: dict[Value, _Flow] = {}
        stored: dict[Value | int, dict[Value, _Flow]] = defaultdict(dict)
        multiplied: dict[Value | int, list[Kernel]] = defaultdict(list)
        last: dict[Value | int, Value] = {}
        for value in values:
            if value.opcode in _FREE or communicates(value) or _target(value) in _MARKERS:
                continue
            last[key := value if value.kernel is None else value.kernel] = value
            if kernel := multiplication(value):
                multiplied[key].append(kernel)
                continue
            if value.opcode not in _FUSIBLE:
                self.unknown[_target(value) or value.opcode] += 1
            flow = self._flow(value)
            if not _is_stored(value, flow):
                self._unstored[value] = flow
            elif not flow.is_view:
                stored[key][value] = flow
        self.at: dict[Value, Launch] = {}
        for key, value in last.items():
            if key in multiplied:  # whatever is fused with a matmul hides behind it
                self.at[value] = Launch("", tuple(multiplied[key]))
            elif key in stored and (nbytes := _traffic(stored[key])):
                name = _target(value) or ("fusion" if value.opcode in _CHEAP else value.opcode)
                self.at[value] = Launch(name, (MemoryBound(nbytes),))

    def _flow(self, value: Value) -> _Flow:
        opcode = value.opcode
        size = value.array.nbytes
        operands = [self._unstored.get(each) or _in_memory(each) for each in value.operands]
        size = size or sum(each.array.nbytes for each in value.users if each.opcode == "output")
        if opcode in _SELECTING:
            share = min(1.0, value.size / max(value.operands[0].size, 1))
            reads = {each: round(nbytes * share) for each, nbytes in operands[0].reads.items()}
            operands[0] = operands[0]._replace(reads=reads, written=size)
        elif opcode in ("dynamic-update-slice", "scatter"):  # both write in place
            size = value.operands[1 if opcode != "scatter" else -1].array.nbytes
            operands = operands[1:]
        elif opcode == "copy" and value.is_async:
            size = operands[0].written
        if self._only_relabels(value):
            return operands[0]
        return _Flow(_together(operands), size, is_view=False)

    def _only_relabels(self, value: Value) -> bool:
        if value.opcode == "convert":
            return value.array.dtype == value.operands[0].array.dtype
        # A CPU's layouts are its own, and an accelerator's matmul reads a slice where it lies.
        free = () if self._is_accelerators else ("copy", "transpose", "slice", "dynamic-slice")
        return value.opcode in ("bitcast", "reshape", *free)


def _target(value: Value) -> str:
    return value.instruction.word("custom_call_target") if value.opcode == "custom-call" else ""


def _in_memory(value: Value) -> _Flow:
    is_inline = value.opcode == "constant" and value.size == 1
    return _Flow({} if is_inline else {value: value.array.nbytes}, value.array.nbytes, is_view=True)


def _together(flows: Sequence[_Flow]) -> dict[Value, int]:
    """Each stored value is read once, though a kernel may use it twice."""
    reads: dict[Value, int] = {}
    for flow in flows:
        for value, nbytes in flow.reads.items():
            reads[value] = max(nbytes, reads.get(value, 0))
    return reads


def _traffic(results: dict[Value, _Flow]) -> int:
    reads = _together(list(results.values()))
    from_outside = sum(nbytes for value, nbytes in reads.items() if value not in results)
    return from_outside + sum(flow.written for flow in results.values())


def _is_stored(value: Value, flow: _Flow) -> bool:
    if value.kernel is not None:
        return any(user.kernel != value.kernel or user.opcode == "output" for user in value.users)
    is_fusible = all(user.kernel is None and user.opcode in _FUSIBLE for user in value.users)
    # Each user of a fused value computes it again, which pays only if that reads no more.
    is_dearer = len(set(value.users)) > 1 and sum(flow.reads.values()) > 1.25 * value.array.nbytes
    return value.opcode not in _CHEAP or not is_fusible or is_dearer
