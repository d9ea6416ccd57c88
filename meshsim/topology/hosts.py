"""Hosts by name: Slurm's host lists, and the part of a network that a job is given."""

import re
from collections.abc import Hashable, Iterable
from dataclasses import replace

import numpy as np

from meshsim.errors import FormatError, TopologyError, unknown
from meshsim.topology.network import MAX_DEVICES, Ints, Network, codes_of

_COMMAS = re.compile(r"[,\s]+(?![\d,\s-]*\])")  # those that are outside brackets
_PATTERN = re.compile(r"(?:[\w.:-]|\[\d{1,18}(?:-\d{1,18})?(?:,\d{1,18}(?:-\d{1,18})?)*\])+")


def _count(pattern: str) -> int:
    """How many names it stands for, without listing them."""
    count = 1
    for bracket in re.findall(r"\[(.*?)\]", pattern):
        ranges = re.findall(r"(\d+)-?(\d*)", bracket)
        count *= sum(abs(int(last or first) - int(first)) + 1 for first, last in ranges)
    return count


def expand_hosts(text: str, limit: int = MAX_DEVICES) -> list[str]:
    """The names in a host list. Its entries keep their order, and each counts upwards.

    >>> expand_hosts("gpu[08-10],cpu1")
    ['gpu08', 'gpu09', 'gpu10', 'cpu1']
    """
    from ClusterShell.NodeSet import RESOLVER_NOGROUP, NodeSet, NodeSetException

    names: list[str] = []
    for pattern in filter(None, _COMMAS.split(text)):
        pattern = "".join(pattern.split())
        # ClusterShell also has operators and groups, which Slurm does not.
        if not _PATTERN.fullmatch(pattern):
            raise FormatError(f"{pattern[:60]!r} is not a host list, such as gpu[01-04,09].")
        if len(names) + _count(pattern) > limit:
            raise FormatError(f"{pattern[:60]} takes the list past the limit of {limit:,} names.")
        try:
            names += NodeSet(pattern, RESOLVER_NOGROUP) if "[" in pattern else [pattern]
        except NodeSetException as error:
            raise FormatError(f"{pattern[:60]!r} is not a host list: {error}.") from None
    return names


def devices_on(network: Network, hosts: str | Iterable[Hashable]) -> Ints:
    """Host after host, in the order given."""
    # As text, so that the host list "0,3" finds hosts that are only numbered.
    number: dict[Hashable, int] = {str(name): i for i, name in enumerate(network.host_names)}
    number |= {name: i for i, name in enumerate(network.host_names)}
    if not isinstance(hosts, Iterable):
        raise TopologyError(f"hosts is a host list, or a list of names, not {hosts!r}.")
    if isinstance(hosts, str):
        hosts = [hosts] if hosts in number else expand_hosts(hosts)
    listed = list(hosts)
    if not listed:
        raise TopologyError("the list of hosts is empty.")
    place = np.full(len(network.host_names) + 1, -1)  # the last is for devices with no host
    for position, name in enumerate(listed):
        if not (isinstance(name, Hashable) and name in number):
            raise TopologyError(unknown("host", name, network.host_names[:2000]))
        if place[number[name]] >= 0:
            raise TopologyError(f"the host {name!r} is listed twice.")
        place[number[name]] = position
    by_device = place[network.host[: network.devices]]
    return np.argsort(by_device, kind="stable")[np.count_nonzero(by_device < 0) :]


def only_devices(network: Network, devices: Ints) -> Network:
    """Without the other hosts. The devices are numbered anew, in this order."""
    stays = np.isin(network.host, network.host[devices]) | (network.host < 0)
    stays[: network.devices] &= network.host[: network.devices] >= 0
    while True:  # a switch with one neighbour left leads nowhere
        inside = stays[network.tail] & stays[network.head]
        pairs = np.unique(np.array([network.tail, network.head])[:, inside], axis=1)
        neighbours = np.bincount(pairs[0], minlength=len(stays))
        dead_ends = stays & (network.host < 0) & (neighbours <= 1)
        if not (network.duplex and dead_ends.any()):
            break
        stays &= ~dead_ends
    kept = np.append(devices, network.devices + np.flatnonzero(stays[network.devices :]))
    new = np.full(len(network.names), -1)
    new[kept] = np.arange(len(kept))
    network = network.with_links((new[network.tail] >= 0) & (new[network.head] >= 0))
    old_hosts = network.host[kept].tolist()
    host, host_names = codes_of(network.host_names[i] if i >= 0 else None for i in old_hosts)
    old_types = network.device_type[devices]
    device_type, device_types = codes_of(network.device_types[i] for i in old_types)
    is_numbered = network.names[: network.devices] == tuple(range(network.devices))
    return replace(
        network,
        names=tuple(
            place if is_numbered and place < len(devices) else network.names[node]
            for place, node in enumerate(kept.tolist())
        ),
        host=host,
        host_names=host_names,
        forwards=network.forwards[kept],
        reduces=network.reduces[kept],
        device_type=device_type,
        device_types=device_types,
        tail=new[network.tail],
        head=new[network.head],
        torus=(),
    )
