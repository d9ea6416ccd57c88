"""The levels of a network: hosts, NVLink domains, and what is below each tier of switches."""

from collections.abc import Iterator
from typing import TypeVar

import numpy as np
from numpy.typing import NDArray

from meshsim.topology.network import Flags, Ints, Network

Index = TypeVar("Index", np.int32, np.int64)

_MAX_HEIGHT = 8


def levels_of(network: Network) -> list[Ints]:
    """From the smallest parts up: by node, the lowest device of its part, or -1 if it is above.

    Each level's parts are made of whole parts of the level before.
    """
    nodes = np.arange(len(network.names))
    devices = network.devices
    lowest = np.full(len(network.host_names) + 1, len(nodes))
    np.minimum.at(lowest, network.host, nodes)
    part = np.where(network.host >= 0, lowest[network.host], nodes)
    levels = [part]
    for links in _ever_more_links(network):
        part = joined(part, network.tail[links], network.head[links])
        levels.append(part)
    return [np.where(part < devices, part, -1) for part in levels]


def _ever_more_links(network: Network) -> Iterator[Flags]:
    """For each level above hosts, the links that hold its parts together."""
    tail, head = network.tail, network.head
    yield network.is_kind("nvlink")
    if network.host[: network.devices].min() >= 0:
        yield from _dimensions(network)
    below = np.arange(len(network.names)) < network.devices
    for _ in range(_MAX_HEIGHT):
        if below.all():
            return
        below[head[below[tail]]] = True
        yield below[tail] & below[head]


def _dimensions(network: Network) -> Iterator[Flags]:
    """The links of the first so many dimensions, where devices form a grid as ASTRA-sim's do.

    A block of ranks ends a dimension if each link stays in a block, or keeps its place in one.
    """
    devices = network.devices
    own = (network.tail < devices) & network.is_kind("network")
    if not own.any():
        return
    first = np.arange(len(network.names))  # a switch stands at the first device that it serves
    np.minimum.at(first, network.head[own], network.tail[own])
    tail, head = first[network.tail], first[network.head]
    sizes = np.arange(2, devices)
    for size in sizes[devices % sizes == 0].tolist():
        inside = tail // size == head // size
        if (inside | (tail % size == head % size)).all():
            yield inside


def joined(part: NDArray[Index], first: NDArray[Index], second: NDArray[Index]) -> NDArray[Index]:
    """Merge the parts at the two ends of each link. A part is named by its lowest node."""
    part = part.copy()
    while (apart := part[first] != part[second]).any():
        first, second = first[apart], second[apart]
        ends = part[first], part[second]
        np.minimum.at(part, np.maximum(*ends), np.minimum(*ends))
        while (part[part] != part).any():
            part = part[part]
    return part
