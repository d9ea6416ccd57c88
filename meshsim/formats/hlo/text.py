"""HLO's syntax: a module of computations, which are lists of instructions."""

import math
import re
from collections.abc import Iterator
from typing import NamedTuple, TypeAlias

from meshsim.compute.dtypes import BITS
from meshsim.errors import FormatError

_LETTERS = {"f": "float", "s": "int", "u": "uint", "c": "complex", "bf": "bfloat"}

_COMPUTATION = re.compile(r"(ENTRY\s+)?%?([\w.\-]+)\s*(?:\(.*\)\s*->.*)?\{")
_INSTRUCTION = re.compile(r"(ROOT\s+)?%?([\w.\-]+)\s+=\s+(?=\(|\w+\[)")
_END = re.compile(r"\}\s*(?:(?:,\s*execution_thread=|//).*)?")
_ARRAY = re.compile(r"\b([a-z]\w*)\[([\d,<=? ]*)\](?:\{[^{}]*\})?")
_COMMENT = re.compile(r"/\*.*?\*/")
_STRING = r'"(?:[^"\\]|\\.)*+"'
_METADATA = re.compile(rf',\s*metadata=\{{(?:[^"{{}}]|{_STRING}|\{{[^{{}}]*\}})*+\}}')
_OPCODE = re.compile(r"\s([a-z][a-z0-9\-]*)\(")


class ArrayType(NamedTuple):
    dtype: str  # as meshsim names it; empty for a token
    dims: tuple[int, ...]

    @property
    def nbytes(self) -> int:
        return (math.prod(self.dims) * BITS.get(self.dtype, 0) + 7) // 8


Shape: TypeAlias = "ArrayType | list[Shape]"


class HloInstruction(NamedTuple):
    name: str
    shape: Shape
    opcode: str
    arguments: str  # what stands between the opcode's brackets
    attributes: str
    source: str  # its metadata, which names the line of JAX that it came from

    @property
    def operands(self) -> list[str]:
        """Some versions print each one's shape before it."""
        if self.opcode in ("constant", "parameter"):
            return []
        return re.findall(r"[\w.\-]+", _ARRAY.sub("", self.arguments))

    def word(self, key: str) -> str:
        """An attribute that is a name or a number, or "" if it is absent."""
        found = re.search(rf'(?<![\w"]){key}="?%?([^\s,"{{}}]+)', self.attributes)
        return found[1] if found else ""

    def numbers(self, key: str) -> list[int]:
        """An attribute such as `dimensions={0,1}`, or a list of that name in a backend's JSON."""
        found = re.search(rf'\b{key}(?:=\{{|\\?"\s*:\s*\[)([^}}\]]*)', self.attributes)
        return list(map(int, re.findall(r"\d+", found[1]))) if found else []


class Computation(NamedTuple):
    instructions: dict[str, HloInstruction]
    root: str


class Module(NamedTuple):
    header: str
    computations: dict[str, Computation]
    entry: str

    def count(self, key: str) -> int:
        found = re.search(rf"\b{key}=(\d+)", self.header)
        return int(found[1]) if found else 1


def dtype_named(name: str) -> str:
    """meshsim's name for one of HLO's element types.

    >>> [dtype_named(name) for name in ("bf16", "s32", "f8e4m3fn", "pred", "token")]
    ['bfloat16', 'int32', 'float8_e4m3fn', 'bool', '']
    """
    if name in ("pred", "token", "opaque"):
        return "bool" if name == "pred" else ""
    parts = re.fullmatch(r"(bf|[fsuc])(\d+)(\w*)", name)
    dtype = f"{_LETTERS[parts[1]]}{parts[2]}_{parts[3]}".rstrip("_") if parts else name
    if dtype not in BITS:
        raise FormatError(f"the element type {name!r} is unknown.")
    return dtype


def parse_shape(text: str) -> Shape:
    """An array's type or, for a tuple, a list of them.

    >>> parse_shape("(s32[], bf16[8,4]{1,0:T(8,128)})")
    [ArrayType(dtype='int32', dims=()), ArrayType(dtype='bfloat16', dims=(8, 4))]
    """
    tuples: list[list[Shape]] = [[]]
    for token in re.finditer(rf"{_ARRAY.pattern}|[()]", text):
        if token[0] == "(":
            tuples.append([])
        elif token[0] == ")":
            closed = tuples.pop()
            tuples[-1].append(closed)
        else:
            dims = tuple(map(int, re.findall(r"\d+", token[2])))
            tuples[-1].append(ArrayType(dtype_named(token[1]), dims))
    (shape,) = tuples.pop()
    return shape


def parse_module(text: str) -> Module:
    header = re.search(r"^\s*HloModule\b.*", text, re.MULTILINE)
    if not header:
        found = "StableHLO, which has no collectives yet" if "func.func" in text else "not HLO"
        raise FormatError(f"it is {found}. Use jitted.lower(...).compile().as_text().")
    computations = {}
    entry = ""
    for is_entry, name, lines in _computations(text):
        instructions = {}
        root = ""
        for number, line in lines:
            try:
                is_root, instruction = _instruction(line)
            except (ValueError, IndexError) as error:
                why = error if isinstance(error, FormatError) else "it is no instruction."
                raise FormatError(f"line {number:,}: {why}") from None
            instructions[instruction.name] = instruction
            root = instruction.name if is_root else root
        if not instructions:
            raise FormatError(f"the computation {name} is empty.")
        computations[name] = Computation(instructions, root or instruction.name)
        entry = name if is_entry else entry
    if not entry:
        raise FormatError("it has no ENTRY computation, so it is cut short.")
    return Module(header[0], computations, entry)


def _computations(text: str) -> Iterator[tuple[bool, str, list[tuple[int, str]]]]:
    """Each one's instructions, with the numbers of their lines. One may go on over several."""
    opened = None
    lines: list[tuple[int, list[str]]] = []
    depth = 0
    for number, line in enumerate(map(str.strip, text.splitlines()), 1):
        if not opened:
            opened = _COMPUTATION.fullmatch(line)
            lines = []
        elif not depth and _END.fullmatch(line):
            yield bool(opened[1]), opened[2], [(n, " ".join(parts)) for n, parts in lines]
            opened = None
        elif line and not line.startswith("//"):
            if _INSTRUCTION.match(line) or not lines:
                lines.append((number, []))
                depth = 0
            lines[-1][1].append(line)
            unquoted = re.sub(_STRING, "", line)
            depth += unquoted.count("{") - unquoted.count("}")
    if opened:
        raise FormatError(f"it is cut short, in the computation {opened[2]}.")


def _instruction(line: str) -> tuple[bool, HloInstruction]:
    named = _INSTRUCTION.match(line)
    opcode = named and _OPCODE.search(line, named.end())
    if not (named and opcode):
        raise ValueError(line)
    depth = 1
    for bracket in re.compile(r"[()]").finditer(line, opcode.end()):
        if not (depth := depth + (1 if bracket[0] == "(" else -1)):
            break
    else:
        raise ValueError(line)
    shape = parse_shape(line[named.end() : opcode.start()])
    arguments = _COMMENT.sub("", line[opcode.end() : bracket.start()])
    rest = line[bracket.end() :]
    source = "".join(_METADATA.findall(rest))
    attributes = rest.replace(source, "")
    return bool(named[1]), HloInstruction(named[2], shape, opcode[1], arguments, attributes, source)
