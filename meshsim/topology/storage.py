"""The file format of a saved topology. docs/formats.md describes it."""

import json
import os
from typing import Any, NamedTuple

from meshsim.errors import FormatError, TopologyError, whole_number
from meshsim.support.files import read_document, write_atomically
from meshsim.topology.calibration import Calibration
from meshsim.topology.chips import upgraded
from meshsim.topology.device import DeviceType
from meshsim.topology.graphs import checked_network, edges_of, nodes_of, plain_name
from meshsim.topology.kernel_fit import KernelFit
from meshsim.topology.network import Network

FORMAT = "meshsim-topology"
VERSION = 3
MAX_FILE_BYTES = 2**30


class TopologyRecord(NamedTuple):
    """All that a topology is made of, and so what its file holds."""

    network: Network
    name: str
    seed: int | None
    calibration: Calibration | None
    pxn: bool
    notes: tuple[str, ...]


def _refuse_name(name: object) -> None:
    raise FormatError(
        f"cannot save the name {name!r}: nodes and hosts must be named by text, numbers or tuples "
        "of them. Relabel the graph."
    )


def _text(saved: TopologyRecord) -> str:
    """One line for each node and edge, so that people can read, edit and diff the file."""
    network = saved.network
    types = {each: index for index, each in enumerate(network.device_types)}
    header = {
        "format": FORMAT,
        "version": VERSION,
        "name": saved.name,
        "directed": not network.duplex,
        "routing_seed": saved.seed,
        "pxn": saved.pxn,
        "notes": saved.notes,
        "torus": network.torus,
        "calibration": saved.calibration._as_json() if saved.calibration else None,
    }
    tables = {
        "device_types": [
            {key: getattr(each, key) for key in ("name", "memory", "memory_bandwidth", "flops")}
            | {"fit": each._fit._as_json() if each._fit else None}
            for each in types
        ],
        "nodes": [
            {"name": name, **each, **({"type": types[each["type"]]} if "type" in each else {})}
            for name, each in nodes_of(network)
        ],
        "edges": [{"from": u, "to": v, **each} for u, v, each in edges_of(network)],
    }
    encode = json.JSONEncoder(default=_refuse_name).encode
    entries = [f' "{key}": {encode(value)}' for key, value in header.items()]
    for key, rows in tables.items():
        entries.append(f' "{key}": [\n' + ",\n".join(f"  {encode(row)}" for row in rows) + "\n ]")
    return "{\n" + ",\n".join(entries) + "\n}\n"


def save(path: str | os.PathLike[str], saved: TopologyRecord) -> None:
    text = _text(saved)
    if len(text) > MAX_FILE_BYTES:
        raise FormatError(f"the file would be past the limit of {MAX_FILE_BYTES:,} bytes.")
    write_atomically(path, text)


def load(path: str | os.PathLike[str]) -> TopologyRecord:
    return read_document(path, FORMAT, VERSION, MAX_FILE_BYTES, _parse)


def _device_type(saved: dict[str, Any], version: int) -> DeviceType:
    if version == 1:
        return upgraded(DeviceType(**saved))
    fit = saved.pop("fit")
    return DeviceType(**saved, fit=None if fit is None else KernelFit(**fit))


def _parse(document: dict[str, Any]) -> TopologyRecord:
    types = [_device_type(each, document["version"]) for each in document["device_types"]]
    nodes = []
    for each in document["nodes"]:
        each["host"] = plain_name(each.get("host"))
        if "type" in each:
            index = whole_number(each["type"], "a node's type", TopologyError, 0, len(types) - 1)
            each["type"] = types[index]
        nodes.append((plain_name(each["name"]), each))
    edges = [(plain_name(each["from"]), plain_name(each["to"]), each) for each in document["edges"]]
    network = checked_network(nodes, edges, not document["directed"], document["torus"])
    if (seed := document["routing_seed"]) is not None:
        seed = whole_number(seed, "routing_seed", TopologyError, 0, 2**63 - 1)
    calibration = None
    if document["calibration"]:
        calibration = Calibration._from_json(document["calibration"])
    pxn = document["pxn"] if document["version"] >= 3 else False
    if not isinstance(pxn, bool):
        raise TopologyError(f"pxn must be true or false, not {pxn!r}.")
    notes = document.get("notes", [])
    if not isinstance(notes, list):
        raise TopologyError(f"notes must be a list of sentences, not {notes!r}.")
    name = str(document["name"])
    return TopologyRecord(network, name, seed, calibration, pxn, tuple(map(str, notes)))
