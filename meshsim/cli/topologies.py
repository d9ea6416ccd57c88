"""From the value of --hardware, and the options that size it, to a topology."""

import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import click

from meshsim.topology import Topology, hardware, machine_names, machines
from meshsim.topology.parts import only_on, with_notes

_USUAL_MACHINE = "dgx-h100"
# The options that a kind of file leaves open, each with the argument of its reader.
_OF_ONE_HOST = {
    "nodes": "nodes",
    "nics_per_node": "nics",
    "nic_bandwidth": "nic_bandwidth",
    "oversubscription": "oversubscription",
    "machine": "device_type",
}
_OF_SLURM = (
    "machine",
    "devices_per_node",
    "nics_per_node",
    "nic_bandwidth",
    "oversubscription",
    "fabric",
)


def _reader_of(name: str) -> Callable[..., Topology] | None:
    """None for a machine."""
    if name in machine_names() or not ("/" in name or "." in name or Path(name).is_file()):
        return None
    from meshsim.formats.topology_files import reader_of  # a named machine needs no reader

    return reader_of(name)


def is_of_fixed_size(name: str) -> bool:
    """Whether it is a file that says how many nodes there are."""
    if (reader := _reader_of(name)) is None:
        return False
    from meshsim.formats.topology_files import READERS_OF_ONE_HOST

    return reader not in READERS_OF_ONE_HOST


def refuse(given: dict[str, Any], why: str) -> None:
    """Raise for the first of these options, if there is one."""
    for key in given:
        option = "a TPU slice's shape" if key == "shape" else f"--{key.replace('_', '-')}"
        raise click.UsageError(f"{option} {why}.")


def _from_file(name: str, reader: Callable[..., Topology], given: dict[str, Any]) -> Topology:
    from meshsim.formats.slurm import read_slurm_topology
    from meshsim.formats.topology_files import READERS_OF_ONE_HOST

    def only(allowed: Any, what: str) -> None:
        refuse(
            {key: value for key, value in given.items() if key not in allowed},
            f"cannot change {what}",
        )

    if reader in READERS_OF_ONE_HOST:
        only(_OF_ONE_HOST, f"the host that {name} describes")
        if "machine" in given:
            given = given | {"machine": machines.machine(given["machine"]).device_type}
        return reader(name, **{_OF_ONE_HOST[key]: value for key, value in given.items()})
    if reader is read_slurm_topology:
        only(_OF_SLURM, "Slurm's topology. For some of its nodes, pass --nodelist")
        read = reader(name, **{"machine": _USUAL_MACHINE} | given)
        if "machine" in given:
            return read
        assumed = f"Assumed: each node is a {_USUAL_MACHINE} (--machine)."
        return with_notes(read, [assumed, *read.notes])
    only((), "a saved topology")
    return reader(name)


def built(name: str, nodelist: str | None = None, **given: Any) -> Topology:
    """What a reader would warn of is in the result's notes."""
    if reader := _reader_of(name):
        with warnings.catch_warnings(action="ignore", category=UserWarning):
            topology = _from_file(name, reader, given)
    else:
        refuse(
            dict.fromkeys(given.keys() & {"machine"}),
            "is for a topology file, and not for a machine",
        )
        topology = hardware(name, **given)
    return topology if nodelist is None else only_on(topology, nodelist)
