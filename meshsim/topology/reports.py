"""A network as text."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from meshsim.support.tables import text_table
from meshsim.topology.network import Network
from meshsim.units import format_bandwidth, format_time


class LinksOfKind(NamedTuple):
    """Those of one kind, with the least and the most that they have of each figure."""

    kind: str
    number: int
    bandwidth: tuple[float, float]
    latency: tuple[float, float]


def links_by_kind(network: Network) -> Iterator[LinksOfKind]:
    for kind in network.kind_names:
        if len(links := np.flatnonzero(network.is_kind(kind))):
            rates = network.bandwidth[links]
            delays = network.latency[links]
            number = len(links) // 2 if network.duplex else len(links)
            bandwidth = rates.min(), rates.max()
            latency = delays.min(), delays.max()
            yield LinksOfKind(kind, number, bandwidth, latency)


def summary(name: str, network: Network) -> str:
    """What it has, and a row for each kind of link."""
    types = np.bincount(network.device_type).tolist()
    parts = [f"{n:,} x {each.name}" for n, each in zip(types, network.device_types, strict=True)]
    if network.host_names:
        parts.append(f"{len(network.host_names):,} x node")
    if switches := len(network.names) - network.devices:
        parts.append(f"{switches:,} x switch or NIC")
    lines = [f"{name}: {', '.join(parts)}"]
    rows = [
        (kind, f"{count:,}", from_to(bandwidth, format_bandwidth), from_to(latency, format_time))
        for kind, count, bandwidth, latency in links_by_kind(network)
    ]
    if rows:
        lines.append(text_table(("kind", "links", "bandwidth", "latency"), rows, "<>>>"))
    return "\n".join(lines)


def from_to(ends: tuple[float, float], form: Callable[[float], str]) -> str:
    """A range in words, or one figure if both ends print alike."""
    return " to ".join(dict.fromkeys(map(form, ends)))
