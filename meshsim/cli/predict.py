"""`meshsim predict`."""

import re
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from meshsim import formats
from meshsim.cli import options
from meshsim.errors import unknown
from meshsim.formats.chakra.files import files_at
from meshsim.topology import Topology
from meshsim.units import format_time
from meshsim.workloads import traces
from meshsim.workloads.workload import Workload

if TYPE_CHECKING:
    from meshsim.formats import Profile

_HEAD = 2**16  # of a file: enough to tell its kind
_SIGNS = {
    "workload": rb"meshsim-workload",
    "profile": rb'^\x1f\x8b|"traceEvents"|"schemaVersion"|"deviceProperties"',
    "HLO": rb"HloModule|func\.func",
}
_ONLY_FOR = {"step": "profile", "network": "profile", "trips": "HLO", "overlap": "HLO"}


def _kind_of(source: Path) -> str:
    if source.is_file() and not re.search(r"\.et(\.gz)?$", source.name):
        with source.open("rb") as file:
            head = file.read(_HEAD)
        return next((kind for kind, sign in _SIGNS.items() if re.search(sign, head)), "workload")
    if files_at(source) or source.is_file():
        return "Chakra"
    return "profile" if source.is_dir() else "workload"


def _read(source: Path, ranks: int | None, given: dict[str, Any]) -> "Workload | Profile":
    kind = _kind_of(source)
    for option, value in given.items():
        if value not in (None, False) and _ONLY_FOR[option] != kind:
            raise click.UsageError(f"--{option} is only for {_ONLY_FOR[option]} files.")
    if kind == "profile":
        return formats.read_kineto(source, given["step"])
    if kind == "HLO":
        return formats.read_hlo(source, trips=given["trips"], overlap=given["overlap"])
    if kind == "Chakra":
        whole = formats.read_chakra(source)
        return formats.read_chakra(source, ranks=ranks) if ranks and whole.ranks == 1 else whole
    return Workload.load(source)


def _degraded(topology: Topology, links: tuple[tuple[str, str, float], ...]) -> Topology:
    names = {str(node): node for node in topology.graph} if links else {}
    for *ends, factor in links:
        for end in ends:
            if end not in names:
                raise click.BadParameter(unknown("node", end, names), param_hint="--degrade")
        u, v = (names[str(end)] for end in ends)
        topology = topology.degrade(u, v, factor) if factor else topology.without_link(u, v)
    return topology


@click.command()
@click.argument("source", type=click.Path(path_type=Path))
@options.machine_options
@click.option(
    "--degrade",
    type=(str, str, float),
    multiple=True,
    metavar="NODE NODE FACTOR",
    help="Multiply a link's bandwidth, as in nic0.0 leaf0.0 0.5. With 0, it has failed.",
)
@click.option("--ranks", type=click.IntRange(1), help="Resize it, data parallel, to this many.")
@click.option("--axis", metavar="NAME", help="The axis that --ranks resizes. Default: all ranks.")
@click.option("--step", type=click.IntRange(0), help="Of a profile: only this ProfilerStep.")
@click.option("--network", type=float, help="Replay a profile, with transfers this much faster.")
@click.option("--trips", type=click.IntRange(0), help="Of HLO: for loops that give no count.")
@click.option("--overlap", is_flag=True, help="Of HLO: run collectives beside compute.")
@options.save_option
@options.trace_option
@options.report_option
@options.plot_option("the timeline")
@options.json_option
def predict(
    source: Path,
    degrade: tuple[tuple[str, str, float], ...],
    ranks: int | None,
    axis: str | None,
    save: Path | None,
    trace_path: Path | None,
    report: Path | None,
    plot: Path | None,
    as_json: bool,
    **machine: Any,
) -> None:
    """Time a job on any hardware.

    SOURCE is a workload saved by `run` or `plan`, a PyTorch profile or a folder of them, compiled
    HLO, or the prefix of Chakra files. With no --hardware, a profile is explained as it is.
    """
    if axis is not None and ranks is None:
        raise click.UsageError("--axis needs --ranks, the number to resize to.")
    given = {option: machine.pop(option) for option in _ONLY_FOR}
    read = _read(source, ranks, given)
    profile, workload = (None, read) if isinstance(read, Workload) else (read, read.workload)
    resized = workload if ranks is None else workload.resized(ranks, axis)
    topology = options.topology_for(resized.ranks, **machine)
    if topology and given["network"] is not None:
        raise click.UsageError("--network scales measured times, so it cannot go with --hardware.")
    if topology:
        topology = _degraded(topology, degrade)
        traced = traces.predict(resized, topology)
    elif profile and not (ranks or degrade):
        traced = profile.measured if given["network"] is None else profile.replay(given["network"])
    else:
        raise click.UsageError("predict needs --hardware NAME. `meshsim hardware` lists the names.")

    # A resized job's collectives are not those that were measured.
    compared = profile if resized.ranks == workload.ranks else None
    if as_json:
        document = _figures(traced, topology)
        document |= {"measured_time": profile.measured.time} if profile else {}
        document |= {"collectives": compared.compare(topology).to_records()} if compared else {}
        options.echo_json(document)
    elif profile and traced.is_measured:
        click.echo(profile.explain())
    else:
        click.echo(traced.explain())
        if compared and topology:
            click.echo(f"\nCollectives:\n{compared.compare(topology)!r}")
        if profile:
            click.echo(f"\nAs profiled, it took a measured {format_time(profile.measured.time)}.")
    if save:
        resized.save(save)
    options.save_outputs(traced, trace_path=trace_path, report=report)
    options.save_plot(plot, "timeline", traced)


def _figures(traced: traces.Trace, topology: Topology | None) -> dict[str, Any]:
    return {
        "topology": topology.name if topology else None,
        "ranks": traced.workload.ranks,
        "measured_time" if traced.is_measured else "predicted_time": traced.time,
        "exposed_communication": traced.exposed_communication,
        "bytes_moved": traced.bytes_moved,
        "flops": traced.flops,
        "peak_memory": traced.peak_memory,
        "basis": traces.bases_of(traced),
    }
