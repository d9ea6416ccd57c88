"""Which files make up a trace, and which ranks each of its process groups has."""

import json
import os
import re
from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path

from meshsim.errors import FormatError, MeshsimError
from meshsim.formats.chakra.messages import Node, Type
from meshsim.support.files import read_json
from meshsim.topology.network import MAX_DEVICES
from meshsim.workloads.checks import checked_groups

_MAX_GROUP_FILE_BYTES = 2**27
_OF_A_RANK = re.compile(r"(.+)\.(\d{1,7})\.et(?:\.gz)?")


def group_file(prefix: Path) -> Path:
    return prefix.with_name(f"{prefix.name}.comm_groups.json")


def files_at(given: str | os.PathLike[str]) -> dict[Path, dict[int, list[Path]]]:
    """By prefix and rank. `given` is a prefix, one of its files, or a folder."""
    path = Path(given)
    folder = path if path.is_dir() and not Path(f"{path}.0.et").exists() else path.parent
    named = _OF_A_RANK.fullmatch(path.name)
    found: dict[Path, dict[int, list[Path]]] = defaultdict(lambda: defaultdict(list))
    for file in sorted(folder.glob("*.et*")):
        parts = _OF_A_RANK.fullmatch(file.name)
        is_wanted = parts and (folder == path or parts[1] in (path.name, named and named[1]))
        if parts and is_wanted and not file.name.startswith("._"):
            found[folder / parts[1]][int(parts[2])].append(file)
    return found


def files_of(given: str | os.PathLike[str]) -> tuple[Path, dict[int, Path]]:
    if not (found := files_at(given)):
        raise FormatError(f"there are no Chakra files at {given}. They are named PREFIX.RANK.et.")
    if len(found) > 1:
        raise FormatError(f"{given} has several traces. Name one: {', '.join(map(str, found))}.")
    ((prefix, by_rank),) = found.items()
    for rank, files in by_rank.items():
        if len(files) > 1:
            raise FormatError(f"{files[0]} and {files[1]} are both of rank {rank}. Keep one.")
    return prefix, {rank: by_rank[rank][0] for rank in sorted(by_rank)}


def listed_groups(path: Path | None, nodes: Mapping[int, list[Node]]) -> dict[str, tuple[int, ...]]:
    """From ASTRA-sim's JSON of groups, and from PyTorch's metadata nodes. Empty means all ranks."""
    groups: dict[str, tuple[int, ...]] = {}
    for node in (n for each in nodes.values() for n in each if n.type == Type.METADATA):
        if "pg_name" in node.inputs:
            try:
                # It is JSON, inside the printed form of a Python list.
                entries = json.loads(node.inputs[2:-2])
                groups |= {str(each["pg_name"]): _members(each["ranks"]) for each in entries}
            except (ValueError, LookupError, TypeError) as error:
                raise FormatError(f"the groups in node {node.id} cannot be read: {error}") from None
    if path:
        document = read_json(path, _MAX_GROUP_FILE_BYTES)
        try:
            groups |= {name: _members(ranks) for name, ranks in document.items()}
        except (AttributeError, MeshsimError) as error:
            raise FormatError(f"{path} must map each group's name to its ranks: {error}") from None
    return groups


def _members(ranks: list[int]) -> tuple[int, ...]:
    return tuple(checked_groups(ranks, MAX_DEVICES, "ranks").ravel().tolist()) if ranks else ()
