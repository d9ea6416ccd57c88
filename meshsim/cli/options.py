"""Options and output that several commands share."""

import json
import math
import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

import click

from meshsim.cli import topologies
from meshsim.cost.estimates import Estimate
from meshsim.schedules import Schedule
from meshsim.sharding import Mesh
from meshsim.sharding.mesh import axis_names_in
from meshsim.support.display import picture
from meshsim.support.files import write_atomically
from meshsim.topology import Topology
from meshsim.topology.calibration import FABRICS

if TYPE_CHECKING:  # the commands that make no trace need not load the engine
    from meshsim.workloads.traces import Trace

Command = TypeVar("Command", bound=Callable[..., Any])

DEFAULT_DEVICES = 8

json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON.")

_IMAGE_SUFFIXES = (".png", ".svg", ".pdf")


def _checked_output(_: click.Context, option: click.Parameter, path: Path | None) -> Path | None:
    if path is None:
        return None
    if option.name == "plot" and path.suffix.lower() not in _IMAGE_SUFFIXES:
        raise click.BadParameter(f"{path} must end in one of: {', '.join(_IMAGE_SUFFIXES)}.")
    folder = path.absolute().parent  # a script may change the working directory
    if not folder.is_dir():
        raise click.BadParameter(f"there is no folder {folder}.")
    if not os.access(folder, os.W_OK):
        raise click.BadParameter(f"the folder {folder} cannot be written to.")
    return folder / path.name


def output_option(*names: str, help: str) -> Callable[[Command], Command]:
    """A file to write, which is checked before the command does any work."""
    kind = click.Path(dir_okay=False, writable=True, path_type=Path)
    return click.option(*names, type=kind, callback=_checked_output, help=help)


def plot_option(what: str) -> Callable[[Command], Command]:
    return output_option("--plot", help=f"Draw {what}, as .png, .svg or .pdf.")


def trace_option(command: Command) -> Command:
    add = output_option("--trace", "trace_path", help="Save the predicted timeline, for Perfetto.")
    return add(command)


def report_option(command: Command) -> Command:
    return output_option("--report", help="Write an HTML report, as one file.")(command)


def save_option(command: Command) -> Command:
    return output_option("--save", help="Save the workload, for `meshsim predict`.")(command)


def save_outputs(
    traced: "Trace",
    *,
    save: Path | None = None,
    trace_path: Path | None = None,
    report: Path | None = None,
) -> None:
    """Write those that were asked for."""
    for path, write in (
        (save, traced.workload.save),
        (trace_path, traced.save),
        (report, traced.report),
    ):
        if path is not None:
            write(path)


def save_plot(path: Path | None, plot: str, /, *arguments: Any, **options: Any) -> None:
    """If a plot was asked for, write what the function `plot` of `viz` draws."""
    if path is not None:
        write_atomically(path, picture(plot, *arguments, kind=path.suffix[1:].lower(), **options))


def _all_of(*options: Callable[[Any], Any]) -> Callable[[Command], Command]:
    def add(command: Command) -> Command:
        for option in reversed(options):
            command = option(command)
        return command

    return add


def machine_options_with(*slice_flags: str) -> Callable[[Command], Command]:
    """`slice_flags` name the option for a TPU's shape, since `reshard` has a --shape of its own."""
    return _all_of(
        click.option(
            "--hardware",
            "name",
            metavar="NAME|FILE",
            help="A machine from `meshsim hardware`, a machine's .yaml, a saved topology, Slurm's "
            "topology.conf, NCCL's topology XML, or the output of nvidia-smi or rocm-smi.",
        ),
        click.option(
            "--machine",
            metavar="NAME|FILE",
            help="What the nodes of a topology.conf are, or whose GPUs another file has.",
        ),
        click.option("--nodelist", metavar="HOSTS", help="Only these, such as gpu[01-04,09]."),
        click.option("--nodes", type=int, help="How many nodes of it."),
        click.option("--devices-per-node", type=int, help="Use only the first so many of a node."),
        click.option("--nics-per-node", type=int),
        click.option("--nic-bandwidth", metavar="RATE", help="Such as 200Gb/s."),
        click.option("--oversubscription", type=float, help="Of the spine: 4 means 4:1."),
        click.option("--fabric", metavar="KIND", help=f"Between nodes: {', '.join(FABRICS)}."),
        click.option(
            "--tiers",
            metavar="N:RATIO[:TIME],...",
            help="Nodes below a switch, and its oversubscription and latency upwards, leaves "
            "first. Such as 32:1,256:8:1ms.",
        ),
        click.option(*slice_flags, "shape", metavar="AxB", help="Of a TPU slice, such as 4x4x8."),
    )


def _algorithm(_: click.Context, __: click.Parameter, name: str) -> str | Schedule:
    if not name.lower().endswith((".xml", ".xml.gz")):
        return name
    from meshsim.formats.msccl import read_msccl

    return read_msccl(name)


machine_options = machine_options_with("--shape", "--slice")
mesh_options = _all_of(
    machine_options,
    click.option("--mesh", metavar="dp=2,tp=8", help="Default: every device, on one axis."),
    click.option("--axis", metavar="NAME[,NAME]", help="Default: the whole mesh."),
    click.option("--root", default=0, show_default=True, help="A position along the axis."),
)
group_options = _all_of(
    mesh_options,
    click.option(
        "--algorithm",
        default="auto",
        show_default=True,
        metavar="NAME|FILE.xml",
        callback=_algorithm,
        help="A built-in one, or a program of MSCCL.",
    ),
)


def _number(text: str, option: str, example: str) -> int:
    try:
        return int(text)
    except ValueError:
        message = f"{text.strip()!r} is not a whole number. Write it like {example}."
        raise click.BadParameter(message, param_hint=option) from None


def _flag(name: str) -> str:
    return f"--{name.replace('_', '-')}"


def narrowing_options(names: Sequence[str]) -> Callable[[Command], Command]:
    """A flag for each of a search's choices, which takes the numbers to try."""
    return _all_of(
        *(click.option(_flag(name), metavar="N[,N]", help="Try only these.") for name in names)
    )


def pop_narrowed(given: dict[str, Any], names: Sequence[str]) -> dict[str, list[int]]:
    """Take those flags out of a command's arguments, and read the ones that were used."""
    return {
        name: [_number(each, _flag(name), "1,2") for each in text.split(",")]
        for name in names
        if (text := given.pop(name)) is not None
    }


def extents_of(text: str, option: str, example: str) -> tuple[int, ...]:
    """From 4x8, 4,8 or (4, 8)."""
    extents = text.strip("()[] ").removesuffix(",").lower().replace(",", "x").split("x")
    return tuple(_number(extent, option, example) for extent in extents)


def _tier(text: str) -> tuple[Any, ...]:
    try:
        nodes, ratio, *latency = text.split(":")
        return int(nodes), float(ratio), *latency
    except ValueError:
        message = f"{text.strip()!r} is no tier. Write them like 32:1,256:8:1ms."
        raise click.BadParameter(message, param_hint="--tiers") from None


def given_sizes(sizes: dict[str, Any]) -> dict[str, Any]:
    """The arguments of `hardware` that the user gave."""
    given = {key: value for key, value in sizes.items() if value is not None}
    if "shape" in given:
        given["shape"] = extents_of(given["shape"], "the TPU slice", "4x4x8")
    if "tiers" in given:
        given["tiers"] = [_tier(tier) for tier in given["tiers"].split(",")]
    return given


def is_saved_topology(name: str) -> bool:
    """Or any other file that sets its own number of nodes."""
    return topologies.is_of_fixed_size(name)


def _noted(topology: Topology | None) -> Topology | None:
    if topology and topology.notes:
        click.echo(f"meshsim: {topology.name}: {' '.join(topology.notes)}", err=True)
    return topology


def quiet_topology_of(name: str | None, **sizes: Any) -> Topology | None:
    given = given_sizes(sizes)
    if name is None:
        topologies.refuse(given, "needs --hardware NAME")
    return None if name is None else topologies.built(name, **given)


def topology_of(name: str | None, **sizes: Any) -> Topology | None:
    """What had to be assumed to read a file goes to standard error."""
    return _noted(quiet_topology_of(name, **sizes))


def topology_for(ranks: int, **machine: Any) -> Topology | None:
    """Unless its size is given, with as many nodes as the ranks need."""
    topology = quiet_topology_of(**machine)
    is_sized = any(machine.get(key) for key in ("nodes", "shape", "nodelist"))
    if topology and ranks > topology.size and not (is_sized or is_saved_topology(machine["name"])):
        machine["nodes"] = -(-ranks // topology.size)
        topology = quiet_topology_of(**machine)
    return _noted(topology)


def mesh_of(text: str, topology: Topology | None, option: str = "--mesh") -> Mesh:
    shape = {}
    for entry in text.split(","):
        name, _, size = (part.strip() for part in entry.partition("="))
        if name in shape:
            raise click.BadParameter(f"the axis {name!r} is used twice.", param_hint=option)
        shape[name] = _number(size or name, option, "dp=2,tp=8")
    return Mesh(shape, topology)


def group_of(mesh: str | None, axis: str | None, **machine: Any) -> tuple[Mesh, tuple[str, ...]]:
    """The mesh and the axes that `group_options` describe."""
    topology = topology_of(**machine)
    whole = f"x={topology.size if topology else DEFAULT_DEVICES}"
    built = mesh_of(whole if mesh is None else mesh, topology)
    names = built.axis_names if axis is None else [name.strip() for name in axis.split(",")]
    return built, axis_names_in(names, built.axis_names)


def setting(mesh: Mesh, axes: tuple[str, ...], estimate: Estimate) -> dict[str, Any]:
    """What was asked, for JSON."""
    return {
        "collective": estimate.collective,
        "topology": mesh.topology.name,
        "mesh": mesh.shape,
        "axis": axes,
        "basis": estimate.basis,
    }


def prediction(estimate: Estimate) -> dict[str, Any]:
    """An estimate, for JSON: bytes, seconds, and bytes a second."""
    return {
        "nbytes": estimate.nbytes,
        "predicted_time": estimate.time,
        "interval": estimate.interval,
        "algbw": estimate.algbw if math.isfinite(estimate.algbw) else None,
        "busbw": estimate.busbw if math.isfinite(estimate.busbw) else None,
        "algorithm": estimate.algorithm,
        "protocol": estimate.protocol,
        "bottleneck": estimate.bottleneck and str(estimate.bottleneck),
    }


def echo_json(document: object) -> None:
    click.echo(json.dumps(document, indent=2, allow_nan=False))
