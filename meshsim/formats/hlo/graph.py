"""A module as values that flow. Calls and fusions are inlined, and tuples are taken apart."""

import math
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import TypeAlias

from meshsim.errors import FormatError
from meshsim.formats.hlo.text import ArrayType, Computation, HloInstruction, Module, Shape

MAX_VALUES = 2**21

COLLECTIVES = {
    "all-reduce": "all_reduce",
    "all-gather": "all_gather",
    "reduce-scatter": "reduce_scatter",
    "all-to-all": "all_to_all",
    "ragged-all-to-all": "all_to_all",
    "collective-permute": "permute",
    "collective-broadcast": "broadcast",
}
_PASSED_ON = ("opt-barrier", "add-dependency", "domain", "async-update")
_NOTHING = ArrayType("", ())


@dataclass(eq=False, slots=True)
class Value:
    """One array, with an opcode of HLO's or one of these:

    "output": one result of a collective or of another instruction that can have several.
    "done": the same, of an asynchronous one.
    "carried": what a loop's body is handed, if it differs from one trip to the next.
    "result": no array, but the user of what a loop's body or the whole module returns.
    """

    opcode: str
    array: ArrayType
    instruction: HloInstruction
    operands: list["Value"]
    kernel: int | None = None  # values of one number were compiled into one kernel
    users: list["Value"] = field(default_factory=list)
    place: int = 0  # of an output
    is_async: bool = False
    body: list["Value"] = field(default_factory=list)  # of a loop
    trips: int = 1

    @property
    def size(self) -> int:
        return math.prod(self.array.dims)


Tree: TypeAlias = "Value | list[Tree]"


def leaves(tree: Tree) -> list[Value]:
    return [tree] if isinstance(tree, Value) else [leaf for each in tree for leaf in leaves(each)]


def all_values(values: Sequence[Value]) -> Iterator[Value]:
    """In order, with those of each loop before the loop itself."""
    for value in values:
        yield from all_values(value.body)
        yield value


class ValueGraph:
    """`values` are the entry's, in order. `assumed` counts what the text leaves open."""

    def __init__(self, module: Module, trips: int | None) -> None:
        self._module = module
        self._trips = trips
        self.is_scheduled = "is_scheduled=true" in module.header
        self.values: list[Value] = []
        self.assumed: Counter[str] = Counter()
        self._count = 0
        self._kernels = 0
        self._weights: dict[int, int] = {}
        entry = module.computations[module.entry]
        result = leaves(self._inline(entry, None, None))
        self._add("result", _NOTHING, entry.instructions[entry.root], result, None)

    def _add(
        self,
        opcode: str,
        array: ArrayType,
        of: HloInstruction,
        operands: list[Value],
        kernel: int | None,
    ) -> Value:
        if (count := self._count + 1) > MAX_VALUES:
            raise FormatError(
                f"with its calls inlined, it is past the limit of {MAX_VALUES:,} values."
            )
        self._count = count
        value = Value(opcode, array, of, operands, kernel)
        for operand in operands:
            operand.users.append(value)
        self.values.append(value)
        return value

    def _outputs(
        self, shape: Shape, of: HloInstruction, source: Value, opcode: str = "output"
    ) -> Tree:
        first = len(self.values)

        def of_shape(shape: Shape) -> Tree:
            if isinstance(shape, list):
                return list(map(of_shape, shape))
            value = self._add(opcode, shape, of, [source], source.kernel)
            value.place = len(self.values) - first - 1
            return value

        return of_shape(shape)

    def _called(self, name: str, by: HloInstruction) -> Computation:
        if name not in self._module.computations:
            raise FormatError(f"{by.name} calls the computation {name!r}, which is missing.")
        return self._module.computations[name]

    def _inline(
        self, called: Computation, arguments: list[Tree] | None, kernel: int | None
    ) -> Tree:
        known: dict[str, Tree] = {}
        for each in called.instructions.values():
            if missing := [name for name in each.operands if name not in known]:
                raise FormatError(f"{each.name} uses {missing[0]}, which no earlier line defines.")
            if each.opcode == "parameter" and arguments is not None:
                known[each.name] = arguments[int(each.arguments)]
            else:
                known[each.name] = self._tree(each, [known[name] for name in each.operands], kernel)
        return known[called.root]

    def _tree(self, of: HloInstruction, operands: list[Tree], kernel: int | None) -> Tree:
        opcode = of.opcode
        if kernel is None and (self.is_scheduled or opcode == "fusion"):
            self._kernels += 1
            own: int | None = self._kernels
        else:
            own = kernel
        match opcode:
            case "tuple":
                return operands
            case "get-tuple-element":
                whole = operands[0]
                return whole if isinstance(whole, Value) else whole[int(of.word("index"))]
            case "fusion":
                return self._inline(self._called(of.word("calls"), of), operands, own)
            case "call":
                return self._inline(self._called(of.word("to_apply"), of), operands, kernel)
            case "while":
                return self._loop(of, operands[0])
            case "conditional":
                return self._conditional(of, operands, kernel)
            case _ if opcode in _PASSED_ON or (opcode == "copy" and isinstance(of.shape, list)):
                return operands[0]
            case _ if opcode.endswith("-start"):
                return self._start(of, operands, own)
            case _ if opcode.endswith("-done"):
                return self._outputs(of.shape, of, leaves(operands)[0], "done")
        if opcode in COLLECTIVES or isinstance(of.shape, list):
            return self._outputs(
                of.shape, of, self._add(opcode, _NOTHING, of, leaves(operands), own)
            )
        return self._add(opcode, of.shape, of, leaves(operands), own)

    def _start(self, of: HloInstruction, operands: list[Tree], kernel: int | None) -> Tree:
        """A start's shape bundles operands, results and state. Only its done has any use for it."""
        opcode = of.opcode.removesuffix("-start")
        first = len(self.values)
        if not of.word("calls"):
            started = self._add(opcode, _NOTHING, of, leaves(operands), kernel)
        else:
            result = self._inline(self._called(of.word("calls"), of), operands, None)
            inside = (each for each in self.values[first:] if each.opcode in COLLECTIVES)
            started = next(inside, None) or self._add("tuple", _NOTHING, of, leaves(result), None)
        started.is_async = True
        return started

    def _conditional(self, of: HloInstruction, operands: list[Tree], kernel: int | None) -> Tree:
        listed = re.search(r"branch_computations=\{([^}]*)\}", of.attributes)
        names = [of.word("true_computation"), of.word("false_computation")]
        names = re.findall(r"[\w.\-]+", listed[1]) if listed else names
        branches = [self._called(name, of) for name in names]
        weights = [self._weight(branch) for branch in branches]
        taken = weights.index(max(weights))
        self.assumed[f"The conditional {of.name} takes its largest branch, {names[taken]}."] += 1
        return self._inline(branches[taken], [operands[1 + taken]], kernel)

    def _weight(self, branch: Computation) -> int:
        """Roughly, the bytes that it makes, with those of all that it calls."""
        if id(branch) not in self._weights:
            weight = 0
            for each in branch.instructions.values():
                called = filter(None, map(each.word, ("calls", "body", "to_apply")))
                weight += sum(self._weight(self._called(name, each)) for name in called)
                if each.opcode not in ("parameter", "tuple", "get-tuple-element"):
                    weight += sum(array.nbytes for array in _arrays(each.shape))
            self._weights[id(branch)] = weight
        return self._weights[id(branch)]

    def _loop(self, of: HloInstruction, initial: Tree) -> Tree:
        body, condition = (self._called(of.word(key), of) for key in ("body", "condition"))
        outer = self.values
        self.values = []
        starts = initial if isinstance(initial, list) else [initial]
        unchanged = _unchanged(body)

        def carried(tree: Tree) -> Tree:
            if isinstance(tree, list):
                return list(map(carried, tree))
            return self._add("carried", tree.array, of, [tree], None)

        state = [each if i in unchanged else carried(each) for i, each in enumerate(starts)]
        handed = state if isinstance(initial, list) else state[0]
        test = leaves(self._inline(condition, [handed], None))[0]
        result = self._inline(body, [handed], None)
        ends = result if isinstance(result, list) and isinstance(initial, list) else [result]
        self._add("result", _NOTHING, of, leaves(result), None)
        inner = self.values
        self.values = outer
        loop = self._add("while", _NOTHING, of, leaves(initial), None)
        loop.body = inner
        loop.trips = self._trip_count(
            of, test, dict(zip(leaves(state), leaves(ends), strict=False))
        )
        shapes = of.shape if isinstance(of.shape, list) else [of.shape]
        after = [
            starts[i] if i in unchanged else self._outputs(s, of, loop)
            for i, s in enumerate(shapes)
        ]
        return after if isinstance(of.shape, list) else after[0]

    def _trip_count(self, of: HloInstruction, test: Value, following: dict[Value, Value]) -> int:
        if stated := re.search(r"known_trip_count\W+n\W+(\d+)", of.attributes):
            return int(stated[1])
        if (counted := _counted_trips(test, following)) is not None:
            return counted
        trips = 1 if self._trips is None else self._trips
        hint = "once. Pass trips= to change that" if self._trips is None else f"{trips:,} times"
        self.assumed[f"The loop {of.name} has no trip count, and is taken to run {hint}."] += 1
        return trips


def _arrays(shape: Shape) -> list[ArrayType]:
    return [a for each in shape for a in _arrays(each)] if isinstance(shape, list) else [shape]


def _unchanged(body: Computation) -> set[int]:
    """The places of a loop's state that its body hands on as it got them."""
    root = body.instructions[body.root]
    places = set()
    for place, name in enumerate(root.operands if root.opcode == "tuple" else []):
        each = body.instructions.get(name, root)
        is_same_place = each.opcode == "get-tuple-element" and each.word("index") == str(place)
        if is_same_place and body.instructions[each.operands[0]].opcode == "parameter":
            places.add(place)
    return places


def _uncopied(value: Value) -> Value:
    while value.opcode in ("copy", "bitcast", "reshape"):
        value = value.operands[0]
    return value


def _integer(value: Value) -> int | None:
    value = _uncopied(value)
    is_one = value.opcode == "constant" and re.fullmatch(r"-?\d+", value.instruction.arguments)
    return int(value.instruction.arguments) if is_one else None


def _counted_trips(test: Value, following: dict[Value, Value]) -> int | None:
    """Of `for (i = first; i < last; i += step)`, where all three are constants."""
    if (test := _uncopied(test)).opcode != "compare":
        return None
    counter = _uncopied(test.operands[0])
    direction = test.instruction.word("direction")
    if counter.opcode != "carried" or direction not in ("LT", "LE"):
        return None
    added = _uncopied(following[counter])
    steps = [_integer(each) for each in added.operands if _uncopied(each) is not counter]
    first = _integer(counter.operands[0])
    last = _integer(test.operands[1])
    if added.opcode != "add" or len(steps) != 1 or first is None or last is None:
        return None
    step = steps[0] or 0
    return len(range(first, last + (direction == "LE"), step)) if step > 0 else None
