"""The NICs of a host that is read from a file."""

from collections.abc import Iterable, Sequence

from meshsim.errors import FormatError, unknown
from meshsim.topology.clusters import per_node

_SPEEDS = [gigabits * 1e9 / 8 for gigabits in (10, 25, 50, 100, 200, 400, 800)]


def nics_in_use(
    where: str, listed: Sequence[str], nics: Iterable[str] | int | None, nodes: int
) -> list[str]:
    """Some of those that the file lists or, if it has none, as many as the argument says."""
    if nics is not None and not isinstance(nics, Iterable):
        if listed:
            raise FormatError(f"{where}: it lists its NICs, so give nics= names from {listed}.")
        return [f"NIC{i}" for i in range(per_node(nics, "nics"))]
    used = list(
        dict.fromkeys(listed if nics is None else [nics] if isinstance(nics, str) else nics)
    )
    for name in used:
        if name not in listed:
            raise FormatError(f"{where}: {unknown('NIC', name, listed)}")
    if nodes > 1 and not used:
        raise FormatError(f"{where}: no NIC joins the {nodes} nodes. Pass their number as nics=.")
    return used


def nic_for(slot: float) -> float:
    """The bandwidth of the fastest common NIC that a PCIe slot can feed."""
    return max((speed for speed in _SPEEDS if speed <= slot), default=_SPEEDS[0])
