"""Chakra's files: protobuf messages end to end, each after its length."""

import io
from collections.abc import Iterable, Mapping
from enum import IntEnum
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

from meshsim.errors import FormatError
from meshsim.support.files import read_unpacked, write_atomically

MAX_FILE_BYTES = 2**30  # once unpacked
VERSION = "0.0.4"

# In the order of Chakra's numbers for them.
COLLECTIVES = (
    *("all_reduce", "reduce", "all_gather", "gather", "scatter", "broadcast", "all_to_all"),
    *("reduce_scatter", "reduce_scatter", "barrier"),
)
COUNTED_BY_SHARD = ("all_gather", "gather")  # comm_size is what each rank puts in
OWN = "meshsim"  # the attribute that holds what Chakra has no place for


class Type(IntEnum):
    INVALID = 0
    METADATA = 1
    MEMORY_LOAD = 2
    MEMORY_STORE = 3
    COMPUTE = 4
    SEND = 5
    RECEIVE = 6
    COLLECTIVE = 7


class Node(NamedTuple):
    id: int
    name: str
    type: int
    data_deps: tuple[int, ...]
    micros: int
    attributes: Mapping[str, Any]
    ctrl_deps: tuple[int, ...] = ()
    inputs: str = ""


class Unsigned(int):
    """An attribute that ASTRA-sim reads as a uint64."""


class Narrow(int):
    """And one that it reads as an int32."""


# The numbers of the fields that are used here. A "*" marks a list.
_SCALARS = "double float int32 int64 uint32 uint64 sint32 sint64 fixed32 fixed64 sfixed32 sfixed64"
_VALUES = [*_SCALARS.split(), "bool", "string"]
_SCHEMA: dict[str, dict[int, tuple[str, str]]] = {
    "Flags": {1: ("values", "*bool")},
    "Attribute": {1: ("name", "string")}
    | {3 + 2 * i: (f"{kind}_val", kind) for i, kind in enumerate(_VALUES)}
    | {28: ("flags_val", "Flags")},
    "Metadata": {1: ("version", "string"), 2: ("attr", "*Attribute")},
    "Inputs": {1: ("values", "string")},
    "Node": {
        1: ("id", "uint64"),
        2: ("name", "string"),
        3: ("type", "int32"),
        4: ("ctrl_deps", "*uint64"),
        5: ("data_deps", "*uint64"),
        7: ("duration_micros", "uint64"),
        8: ("inputs", "Inputs"),
        10: ("attr", "*Attribute"),
    },
}
_FIELD_FOR = {bool: "bool", str: "string", int: "int64", Unsigned: "uint64", Narrow: "int32"}


@cache
def _classes() -> dict[str, Any]:
    """Built here and not generated, so that they suit any version of protobuf."""
    try:
        from google.protobuf import descriptor_pb2, descriptor_pool, message_factory
    except ImportError:
        raise FormatError("Chakra files need protobuf: pip install protobuf.") from None
    file = descriptor_pb2.FileDescriptorProto(name="chakra.proto", syntax="proto3")
    for name, fields in _SCHEMA.items():
        message = file.message_type.add(name=name)
        for number, (field_name, kind) in fields.items():
            field = message.field.add(name=field_name, number=number)
            field.label = field.LABEL_REPEATED if "*" in kind else field.LABEL_OPTIONAL
            if (kind := kind.lstrip("*")) in _SCHEMA:
                field.type = field.TYPE_MESSAGE
                field.type_name = f".{kind}"
            else:
                field.type = getattr(field, f"TYPE_{kind.upper()}")
            if field_name.endswith("_val"):
                field.oneof_index = 0
        if name == "Attribute":
            message.oneof_decl.add(name="value")
    pool = descriptor_pool.DescriptorPool()
    pool.Add(file)
    return {n: message_factory.GetMessageClass(pool.FindMessageTypeByName(n)) for n in _SCHEMA}


def _attributes(message: Any) -> dict[str, Any]:
    return {a.name: getattr(a, field) for a in message.attr if (field := a.WhichOneof("value"))}


def read_nodes(path: Path) -> tuple[dict[str, Any], list[Node]]:
    """The file's own attributes, and its nodes."""
    classes = _classes()
    from google.protobuf import message, proto

    stream = io.BytesIO(read_unpacked(path, MAX_FILE_BYTES))
    nodes: list[Node] = []
    try:
        if (metadata := proto.parse_length_prefixed(classes["Metadata"], stream)) is None:
            raise FormatError(f"{path} is empty.")
        while (n := proto.parse_length_prefixed(classes["Node"], stream)) is not None:
            data = tuple(n.data_deps)
            control = tuple(n.ctrl_deps)
            described = n.duration_micros, _attributes(n), control, n.inputs.values
            nodes.append(Node(n.id, n.name, n.type, data, *described))
    except FormatError:
        raise
    except (message.DecodeError, ValueError, OverflowError):
        raise FormatError(
            f"{path} is cut short, or is no Chakra trace: it breaks off after {len(nodes):,} nodes."
        ) from None
    return _attributes(metadata), nodes


def write_nodes(path: Path, attributes: Mapping[str, Any], nodes: Iterable[Node]) -> None:
    classes = _classes()
    from google.protobuf import proto

    def listed(values: Mapping[str, Any]) -> list[dict[str, Any]]:
        return [{"name": k, f"{_FIELD_FOR[type(v)]}_val": v} for k, v in values.items()]

    stream = io.BytesIO()
    proto.serialize_length_prefixed(
        classes["Metadata"](version=VERSION, attr=listed(attributes)), stream
    )
    for node in nodes:
        message = classes["Node"](
            id=node.id,
            name=node.name,
            type=node.type,
            data_deps=node.data_deps,
            duration_micros=node.micros,
            attr=listed(node.attributes),
        )
        proto.serialize_length_prefixed(message, stream)
    write_atomically(path, stream.getvalue())
