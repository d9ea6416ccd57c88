"""A topology from the network YAML of ASTRA-sim's analytical backend."""

import math
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from meshsim.errors import FormatError, MeshsimError, unknown
from meshsim.topology import Topology
from meshsim.topology.machines.description import read_yaml
from meshsim.topology.network import Cable, Wiring, cable, device_count
from meshsim.topology.parts import topology_of
from meshsim.topology.shapes import connect_all, connect_line

_KEYS = ("topology", "npus_count", "bandwidth", "latency")
_BLOCKS = {name.lower(): name for name in ("Ring", "FullyConnected", "Switch")}
_MAX_DIMENSIONS = 20


def _columns(document: Any) -> list[list[Any]]:
    if not isinstance(document, Mapping):
        raise FormatError(f"expected the keys {', '.join(_KEYS)}.")
    for key in document:
        if key not in _KEYS:
            raise FormatError(unknown("key", key, _KEYS))
    columns = []
    for key in _KEYS:
        if key not in document:
            raise FormatError(f"it lacks {key!r}.")
        columns.append(document[key] if isinstance(document[key], list) else [document[key]])
        if any(isinstance(entry, list | dict) for entry in columns[-1]):
            raise FormatError(f"{key} must be a flat list.")
        if len(columns[-1]) != len(columns[0]):
            raise FormatError(
                f"topology has {len(columns[0])} entries, but {key} has {len(columns[-1])}."
            )
    if not 1 <= len(columns[0]) <= _MAX_DIMENSIONS:
        raise FormatError(f"there must be from 1 to {_MAX_DIMENSIONS} dimensions.")
    return columns


def _build(blocks: list[str], counts: list[int], links: list[Cable], name: str) -> Topology:
    is_torus = set(blocks) == {"ring"}
    size = device_count(math.prod(counts))
    has_hosts = len(blocks) > 1 and not is_torus
    wiring = Wiring(size, host=np.arange(size) // counts[0] if has_hosts else -1)
    grid = wiring.devices.reshape(counts[::-1])  # the first dimension is the fastest
    for dimension, (block, count, link) in enumerate(zip(blocks, counts, links, strict=True)):
        lines = np.moveaxis(grid, -1 - dimension, -1).reshape(-1, count)
        link = link._replace(kind="network") if has_hosts and dimension else link
        if block == "ring":
            connect_line(wiring, lines, link, closed=count > 2)
        elif block == "fullyconnected":
            connect_all(wiring, lines, link)
        elif count > 1:
            names = [f"switch{dimension}.{i}" for i in range(len(lines))]
            host = np.arange(len(lines)) if has_hosts and not dimension else -1
            wiring.connect(lines, wiring.switches(names, host)[:, None], link)
    torus = tuple((count, count > 2) for count in counts[::-1]) if is_torus else ()
    return topology_of(wiring.network(torus), name)


def read_astra_sim(path: str | os.PathLike[str]) -> Topology:
    """Read the network of ASTRA-sim's analytical backend.

    Args:
        path: A YAML file with `topology`, `npus_count`, `bandwidth` and `latency`. Bandwidths are
            GB/s (1e9 bytes) and latencies ns, for each link and direction.

    Returns:
        An ideal topology with a Ring, FullyConnected or Switch block along each dimension.

    Raises:
        FormatError: If the file cannot be read, a key or a block is unknown, or the lists differ in
            length.
    """
    document = read_yaml(path)
    try:
        blocks, counts, bandwidths, latencies = _columns(document)
        for block in blocks:
            if str(block).lower() not in _BLOCKS:
                raise FormatError(unknown("topology", block, _BLOCKS.values()))
        links = [
            cable(f"{bandwidth}GB/s", f"{latency}ns", what=f"dimension {dimension}")
            for dimension, (bandwidth, latency) in enumerate(
                zip(bandwidths, latencies, strict=True)
            )
        ]
        sizes = [device_count(count, "an npus_count") for count in counts]
        return _build([block.lower() for block in blocks], sizes, links, Path(path).stem)
    except MeshsimError as error:
        raise FormatError(f"{path}: {error}") from None
