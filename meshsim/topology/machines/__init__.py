"""Real machines. Each is a YAML file in this folder, in a format that users can write too."""

import functools
import os
from collections.abc import Sequence
from pathlib import Path

from meshsim.errors import FormatError, TopologyError, unknown
from meshsim.topology.calibration import checked_fabric
from meshsim.topology.chips import shipped_fit
from meshsim.topology.device import DeviceType, with_fit
from meshsim.topology.machines.description import Machine, read_machine
from meshsim.topology.machines.pods import TorusDesign
from meshsim.topology.machines.shipped import calibration_of, chip_of
from meshsim.topology.tiers import Tiers
from meshsim.topology.topology import Topology
from meshsim.units import Quantity

_FOLDER = Path(__file__).parent


def machine_names() -> list[str]:
    """List the built-in machines.

    Returns:
        The names that `hardware` knows, in alphabetical order.

    Example:
        >>> "dgx-h100" in machine_names()
        True
    """
    return sorted(path.stem for path in _FOLDER.glob("*.yaml"))


@functools.cache
def _built_in(name: str) -> Machine:
    design = read_machine(_FOLDER / f"{name}.yaml")
    return design.with_device(with_fit(design.device_type, shipped_fit(name)))


def _from_file(path: str | os.PathLike[str]) -> Machine:
    design = read_machine(path)
    if design.like is None:
        return design
    if design.like not in machine_names():
        raise FormatError(
            f"{path}: like names an {unknown('machine', design.like, machine_names())}"
        )
    return design.with_device(with_fit(design.device_type, shipped_fit(design.like).borrowed()))


def machine(name: str | os.PathLike[str]) -> Machine:
    """A built-in machine, or the one that a YAML file describes."""
    if isinstance(name, str) and name in machine_names():
        return _built_in(name)
    if Path(str(name)).suffix.lower() in (".yaml", ".yml"):
        return _from_file(name)
    raise TopologyError(unknown("machine", name, machine_names()))


def hardware(
    name: str | os.PathLike[str],
    nodes: int = 1,
    devices_per_node: int | None = None,
    nics_per_node: int | None = None,
    nic_bandwidth: Quantity | None = None,
    oversubscription: float = 1,
    shape: Sequence[int] | None = None,
    device: DeviceType | None = None,
    fabric: str | None = None,
    tiers: Tiers | None = None,
) -> Topology:
    """Build a real machine, with the calibration of its library.

    What is left out is as the machine's file has it. TPUs are sized by `shape` alone.

    Args:
        name: One of `topology.machine_names()`, or the path of your own YAML file.
        nodes: The number of hosts.
        devices_per_node: Keeps the first so many devices of each node, each with its nearest NIC.
        nics_per_node: The NICs of a whole node. Neighbouring devices share one if there are few.
        nic_bandwidth: Of one NIC in each direction, in bytes a second or as text such as
            "400Gb/s". One above the PCIe slot's raises the slot's too.
        oversubscription: A leaf switch's bandwidth down over its bandwidth up. At 1 the spines
            hold nothing up.
        shape: The extents of a TPU slice, which is the smallest by default.
        device: A chip in place of the machine's own, with its own constants or none.
        fabric: "infiniband", "roce", "efa" or "slingshot". It sets that part of the calibration,
            and leaves the wiring as it is.
        tiers: A list of `(nodes below a switch, oversubscription[, latency])`, leaves first. The
            last two are of the way up from those switches, and the latency is from one of them
            to another. So `[(32, 1), (256, 8, "1ms")]` has sites of 256 nodes that are 1 ms
            apart, joined at 8:1.

    Returns:
        A topology, ranked node after node. That of a file with neither `like` nor a fabric has no
        calibration.

    Raises:
        TopologyError: If the name is unknown, or an argument is bad or does not suit the machine.
        FormatError: If the file is missing or malformed.

    Example:
        >>> hardware("dgx-h100", nodes=2).devices[9]
        Device('h100', 9)
    """
    design = machine(name)
    if device is not None:
        if not isinstance(device, DeviceType):
            raise TopologyError(
                f"device must be a DeviceType, such as hardware('dgx-h200').device_type(0), "
                f"not {device!r}."
            )
        design = design.with_device(device)
    if fabric is not None and isinstance(design.design, TorusDesign):
        raise TopologyError(f"{design.name} is a torus, so it has no fabric between nodes.")
    fabric = checked_fabric(fabric)
    built = design.build(
        nodes, devices_per_node, nics_per_node, nic_bandwidth, oversubscription, shape, tiers
    )
    return calibrated(built, name, fabric)


def calibrated(built: Topology, name: str | os.PathLike[str], fabric: str | None) -> Topology:
    """A network of this machine's nodes, with the calibration that goes with them."""
    design = machine(name)
    fabric = checked_fabric(fabric) or design.fabric
    if name in machine_names():
        borrowed = design.like is not None and isinstance(design.design, TorusDesign)
        return built._with(calibration=calibration_of(chip_of(design.name), fabric, borrowed))
    if design.like is None:
        return built._with(calibration=calibration_of(None, fabric) if fabric else None)
    fabric = fabric or _built_in(design.like).fabric
    return built._with(calibration=calibration_of(chip_of(design.like), fabric, borrowed=True))
