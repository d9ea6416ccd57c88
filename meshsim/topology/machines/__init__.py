"""Real machines. Each is a YAML file in this folder, in a format that users can write too."""

import functools
import os
from collections.abc import Sequence
from pathlib import Path

from meshsim.errors import FormatError, TopologyError, unknown
from meshsim.topology.calibration import checked_fabric
from meshsim.topology.chips import fit_of
from meshsim.topology.device import DeviceType, with_fit
from meshsim.topology.machines.description import Machine, read_machine
from meshsim.topology.machines.pods import TorusDesign
from meshsim.topology.machines.shipped import calibration_of, chip_of
from meshsim.topology.tiers import Tiers
from meshsim.topology.topology import Topology
from meshsim.units import Quantity

_FOLDER = Path(__file__).parent


def machine_names() -> list[str]:
    """The names that `hardware` knows."""
    return sorted(path.stem for path in _FOLDER.glob("*.yaml"))


@functools.cache
def _built_in(name: str) -> Machine:
    design = read_machine(_FOLDER / f"{name}.yaml")
    return design.with_device(with_fit(design.device_type, fit_of(name)))


def _from_file(path: str | os.PathLike[str]) -> Machine:
    design = read_machine(path)
    if design.like is None:
        return design
    if design.like not in machine_names():
        raise FormatError(
            f"{path}: like names an {unknown('machine', design.like, machine_names())}"
        )
    return design.with_device(with_fit(design.device_type, fit_of(design.like).borrowed()))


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
    """A real machine by name, or your own from a YAML file. TPUs take `shape` alone.

    >>> hardware("dgx-h100", nodes=2).devices[9]
    Device('h100', 9)

    `devices_per_node` uses the first so many devices of each node, each with its nearest NIC.
    `device` takes the place of the machine's own device type, with its own constants or none.
    `fabric` is "infiniband", "roce", "efa" or "slingshot", and sets that part of the calibration.

    `tiers` lists `(nodes below a switch, oversubscription[, latency])`, leaves first. The last two
    are of the way up from those switches, and the latency is from one of them to another. So
    `[(32, 1), (256, 8, "1ms")]` has sites of 256 nodes that are 1 ms apart, joined at 8:1.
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
        return built._with(calibration=fabric and calibration_of(None, fabric))
    fabric = fabric or _built_in(design.like).fabric
    return built._with(calibration=calibration_of(chip_of(design.like), fabric, borrowed=True))
