"""Generic networks. Each is ideal, and `bandwidth` and `latency` are those of one link."""

import math
from collections.abc import Sequence

import numpy as np

from meshsim.errors import TopologyError, whole_number
from meshsim.topology.device import DEFAULT_TYPE, DeviceType
from meshsim.topology.network import Cable, Ints, Wiring, cable, device_count, within_edge_limit
from meshsim.topology.tiers import checked_tier, join_leaves
from meshsim.topology.topology import Topology
from meshsim.units import Quantity

BANDWIDTH = 100e9
LATENCY = 1e-6


def switch(
    n: int,
    bandwidth: Quantity = BANDWIDTH,
    latency: Quantity = LATENCY,
    *,
    reduces: bool = False,
    device_type: DeviceType = DEFAULT_TYPE,
) -> Topology:
    """Link each device to one switch, so that a route has two links.

    Args:
        n: The number of devices.
        bandwidth: Of one link in each direction, in bytes a second or as text such as "50GB/s".
        latency: Of one link, in seconds or as text such as "1us".
        reduces: Whether the switch can add, which the `in_switch` algorithm needs.
        device_type: The chip. The default has no data sheet, so it cannot time kernels.

    Returns:
        An ideal topology.

    Raises:
        TopologyError: If `n` is not from 1 to 1,048,576, or a link's figures cannot be read.

    Example:
        >>> switch(4).route(0, 3)
        [0, 'switch', 3]
    """
    wiring = Wiring(n, device_type)
    hub = wiring.switches(["switch"], reduces=reduces)
    wiring.connect(wiring.devices, hub, cable(bandwidth, latency))
    return Topology._of(wiring.network(), f"switch({n})")


def fully_connected(
    n: int,
    bandwidth: Quantity = BANDWIDTH,
    latency: Quantity = LATENCY,
    *,
    device_type: DeviceType = DEFAULT_TYPE,
) -> Topology:
    """Link each two devices.

    Args:
        n: The number of devices.
        bandwidth: Of one link in each direction, in bytes a second or as text such as "50GB/s".
        latency: Of one link, in seconds or as text such as "1us".
        device_type: The chip. The default has no data sheet, so it cannot time kernels.

    Returns:
        An ideal topology.

    Raises:
        TopologyError: If `n` is not from 1 to 5,793, or a link's figures cannot be read.

    Example:
        >>> fully_connected(4).route(0, 2)
        [0, 2]
    """
    wiring = Wiring(n, device_type)
    connect_all(wiring, wiring.devices, cable(bandwidth, latency))
    return Topology._of(wiring.network(), f"fully_connected({n})")


def torus(
    shape: Sequence[int],
    wrap: bool | Sequence[bool] = True,
    bandwidth: Quantity = BANDWIDTH,
    latency: Quantity = LATENCY,
    *,
    kind: str = "link",
    device_type: DeviceType = DEFAULT_TYPE,
) -> Topology:
    """Link devices in a grid, ranked in row-major order.

    Args:
        shape: The number of devices along each axis.
        wrap: Whether the axes close into rings: one answer for all, or one for each. An axis of
            two devices has one link either way.
        bandwidth: Of one link in each direction, in bytes a second or as text such as "50GB/s".
        latency: Of one link, in seconds or as text such as "1us".
        kind: What reports call the links, such as "ici".
        device_type: The chip. The default has no data sheet, so it cannot time kernels.

    Returns:
        An ideal topology, whose routes correct the first coordinate first.

    Raises:
        TopologyError: If an extent is below 1, `wrap` has another length than `shape`, the grid
            is too large, or a link's figures cannot be read.

    Example:
        >>> torus((4, 4)).route(0, 7)
        [0, 4, 7]
    """
    extents = checked_extents(shape)
    wraps = list(wrap) if isinstance(wrap, Sequence) else [wrap] * len(extents)
    if len(wraps) != len(extents):
        raise TopologyError(f"wrap has {len(wraps)} entries, but the shape has {len(extents)}.")
    dimensions = tuple((n, bool(each) and n > 2) for n, each in zip(extents, wraps, strict=True))
    wiring = Wiring(math.prod(extents), device_type)
    grid = wiring.devices.reshape(extents)
    link = cable(bandwidth, latency, kind)
    for axis, (_, closed) in enumerate(dimensions):
        connect_line(wiring, np.moveaxis(grid, axis, -1), link, closed)
    return Topology._of(wiring.network(dimensions), f"torus({'x'.join(map(str, extents))})")


def checked_extents(shape: Sequence[int]) -> list[int]:
    if not isinstance(shape, Sequence) or isinstance(shape, str) or not 1 <= len(shape) <= 32:
        raise TopologyError(f"a torus's shape is 1 to 32 extents, such as (4, 4), not {shape!r}.")
    return [device_count(extent, "a torus extent") for extent in shape]


def ring(
    n: int,
    bandwidth: Quantity = BANDWIDTH,
    latency: Quantity = LATENCY,
    *,
    device_type: DeviceType = DEFAULT_TYPE,
) -> Topology:
    """Link each device to the next, and the last to the first.

    Args:
        n: The number of devices.
        bandwidth: Of one link in each direction, in bytes a second or as text such as "50GB/s".
        latency: Of one link, in seconds or as text such as "1us".
        device_type: The chip. The default has no data sheet, so it cannot time kernels.

    Returns:
        An ideal topology.

    Raises:
        TopologyError: If `n` is not from 1 to 1,048,576, or a link's figures cannot be read.

    Example:
        >>> ring(8).route(1, 7)
        [1, 0, 7]
    """
    closed = torus([device_count(n)], True, bandwidth, latency, device_type=device_type)
    return closed._with(name=f"ring({n})")


def hypercube(
    dimensions: int,
    bandwidth: Quantity = BANDWIDTH,
    latency: Quantity = LATENCY,
    *,
    device_type: DeviceType = DEFAULT_TYPE,
) -> Topology:
    """Link the devices whose ranks differ in one bit.

    Args:
        dimensions: The bits of a rank. There are `2**dimensions` devices.
        bandwidth: Of one link in each direction, in bytes a second or as text such as "50GB/s".
        latency: Of one link, in seconds or as text such as "1us".
        device_type: The chip. The default has no data sheet, so it cannot time kernels.

    Returns:
        An ideal topology, whose routes correct the highest bit first.

    Raises:
        TopologyError: If `dimensions` is not from 0 to 20, or a link's figures cannot be read.

    Example:
        >>> hypercube(3).route(0, 7)
        [0, 4, 6, 7]
    """
    extents = [2] * whole_number(dimensions, "a hypercube's dimensions", TopologyError, 0, 20)
    cube = torus(extents or [1], False, bandwidth, latency, device_type=device_type)
    return cube._with(name=f"hypercube({dimensions})")


def fat_tree(
    n: int,
    devices_per_leaf: int = 8,
    oversubscription: float = 1,
    bandwidth: Quantity = BANDWIDTH,
    latency: Quantity = LATENCY,
    *,
    spines: int | None = None,
    reduces: bool = False,
    device_type: DeviceType = DEFAULT_TYPE,
) -> Topology:
    """Put devices under leaf switches, and link each leaf to every spine switch.

    Args:
        n: The number of devices.
        devices_per_leaf: How many are under each leaf. The last leaf may have fewer.
        oversubscription: A leaf's bandwidth down over its bandwidth up. At 1 the spines hold
            nothing up.
        bandwidth: Of a device's link in each direction, in bytes a second or as text.
        latency: Of one link, in seconds or as text such as "1us".
        spines: How many share a leaf's bandwidth up. By default, the fewest whose links are no
            faster than a device's.
        reduces: Whether the leaves can add, which the in-switch algorithms need.
        device_type: The chip. The default has no data sheet, so it cannot time kernels.

    Returns:
        An ideal topology. With one leaf it has no spines.

    Raises:
        TopologyError: If a count or the oversubscription is below 1, the network is too large,
            or a link's figures cannot be read.

    Example:
        >>> fat_tree(8, devices_per_leaf=4).route(0, 7)
        [0, 'leaf0', 'spine0', 'leaf1', 7]
    """
    wiring = Wiring(n, device_type)
    link = cable(bandwidth, latency)
    ports = min(n, device_count(devices_per_leaf, "devices_per_leaf"))
    leaves = wiring.switches([f"leaf{i}" for i in range(-(-n // ports))], reduces=reduces)
    wiring.connect(wiring.devices, leaves[wiring.devices // ports], link)
    tiers = [checked_tier(ports, oversubscription)]
    join_leaves(wiring, leaves[:, None], ports, link, tiers, spines)
    return Topology._of(wiring.network(), f"fat_tree({n})")


def dragonfly(
    groups: int,
    routers_per_group: int = 4,
    devices_per_router: int = 2,
    bandwidth: Quantity = BANDWIDTH,
    latency: Quantity = LATENCY,
    *,
    global_bandwidth: Quantity | None = None,
    global_latency: Quantity | None = None,
    device_type: DeviceType = DEFAULT_TYPE,
) -> Topology:
    """Make groups of fully linked routers, with one global link between each two groups.

    Args:
        groups: How many there are.
        routers_per_group: The routers of a group, which take its global links in turn.
        devices_per_router: The devices that are linked to each router.
        bandwidth: Of a link within a group in each direction, in bytes a second or as text.
        latency: Of such a link, in seconds or as text such as "1us".
        global_bandwidth: Of a link between groups, if it differs from `bandwidth`.
        global_latency: Of a link between groups, if it differs from `latency`.
        device_type: The chip. The default has no data sheet, so it cannot time kernels.

    Returns:
        An ideal topology.

    Raises:
        TopologyError: If a count is below 1, the network is too large, or a link's figures
            cannot be read.

    Example:
        >>> dragonfly(3, routers_per_group=2, devices_per_router=1).route(0, 2)
        [0, 'router0.0', 'router1.0', 2]
    """
    groups = device_count(groups, "groups")
    per_group = device_count(routers_per_group, "routers_per_group")
    per_router = device_count(devices_per_router, "devices_per_router")
    wiring = Wiring(groups * per_group * per_router, device_type)
    link = cable(bandwidth, latency)
    far = cable(
        bandwidth if global_bandwidth is None else global_bandwidth,
        latency if global_latency is None else global_latency,
    )
    names = [f"router{group}.{i}" for group in range(groups) for i in range(per_group)]
    routers = wiring.switches(names).reshape(groups, per_group)
    wiring.connect(wiring.devices, routers.ravel()[wiring.devices // per_router], link)
    connect_all(wiring, routers, link)
    within_edge_limit(math.comb(groups, 2))
    low, high = np.triu_indices(groups, 1)
    # Each group deals its links out to its routers in turn.
    wiring.connect(routers[low, (high - 1) % per_group], routers[high, low % per_group], far)
    return Topology._of(wiring.network(), f"dragonfly({groups}x{per_group}x{per_router})")


def connect_line(wiring: Wiring, rows: Ints, link: Cable, closed: bool) -> None:
    """Link each node of each row to the next and, if `closed`, the last to the first."""
    stop = None if closed else -1
    wiring.connect(rows[..., :stop], np.roll(rows, -1, axis=-1)[..., :stop], link)


def connect_all(wiring: Wiring, rows: Ints, link: Cable) -> None:
    """Link each two nodes of each row."""
    within_edge_limit(rows.size * (rows.shape[-1] - 1) // 2)
    low, high = np.triu_indices(rows.shape[-1], 1)
    wiring.connect(rows[..., low], rows[..., high], link)
