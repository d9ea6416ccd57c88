"""`meshsim run`."""

import importlib.util
import traceback
from pathlib import Path
from typing import Any

import click
import numpy as np

from meshsim.cli import options
from meshsim.cli.statuses import FAILED
from meshsim.errors import DeadlockError, MismatchError
from meshsim.runtime.launch import MAX_RANKS
from meshsim.sharding import Mesh
from meshsim.support.call_sites import PACKAGE
from meshsim.units import parse_time
from meshsim.workloads.traces import trace


def _mesh(ranks: int, **machine: Any) -> Mesh:
    """On more nodes than the ranks need, spread them, as torchrun would."""
    topology = options.topology_for(ranks, **machine)
    nodes = machine["nodes"]
    if topology and nodes and ranks < topology.size:
        if ranks % nodes:
            raise click.UsageError(f"{ranks} ranks cannot be spread evenly over {nodes} nodes.")
        devices = np.arange(topology.size).reshape(nodes, -1)[:, : ranks // nodes]
        return Mesh({"world": ranks}, topology, devices)
    return Mesh({"world": ranks}, topology)


def _report(error: BaseException) -> int:
    """Print a failure without meshsim's own frames, and return the exit status."""
    if isinstance(error, SystemExit):
        status = error.code if isinstance(error.code, int) else FAILED
        reason = f"status {status}" if status == error.code else str(error.code)
        click.echo(f"meshsim: the script exited: {reason}. {' '.join(error.__notes__)}", err=True)
        return status
    from meshsim.interop.torch.cuda.unavailable import NeedsGpu

    if isinstance(error, MismatchError | DeadlockError | NeedsGpu):
        click.echo(f"meshsim: {type(error).__name__}: {error}", err=True)
        return FAILED
    shown = traceback.TracebackException.from_exception(error)
    shown.stack[:] = [frame for frame in shown.stack if not frame.filename.startswith(PACKAGE)]
    click.echo("".join(shown.format()), err=True, nl=False)
    return FAILED


@click.command(context_settings={"allow_interspersed_args": False})
@click.option("--ranks", type=click.IntRange(1, MAX_RANKS), required=True, help="The world size.")
@options.machine_options
@options.trace_option
@options.save_option
@options.report_option
@options.plot_option("the predicted timeline")
@click.option("--seed", type=click.IntRange(0), help="Run the ranks in another legal order.")
@click.option("--timeout", metavar="TIME", help="Stop after this long, and show the running rank.")
@click.option(
    "--device",
    type=click.Choice(["cpu", "cuda"]),
    help="With cuda, each rank has a virtual GPU, and every operator is timed. Default: cpu.",
)
@click.option(
    "--shapes-only", is_flag=True, help="As --device cuda with no data: any size, and no values."
)
@click.option("--steps", type=click.IntRange(1), help="Stop after so many optimizer steps.")
@click.option(
    "--private", metavar="PACKAGE", multiple=True, help="Give each rank its own copy of this too."
)
@click.option(
    "--shared", metavar="PACKAGE", multiple=True, help="Import this, of your own, once for all."
)
@click.argument("script", type=click.Path(exists=True, dir_okay=False, path_type=Path))
@click.argument("arguments", nargs=-1, type=click.UNPROCESSED)
def run(
    ranks: int,
    trace_path: Path | None,
    save: Path | None,
    report: Path | None,
    plot: Path | None,
    seed: int | None,
    timeout: str | None,
    device: str | None,
    shapes_only: bool,
    steps: int | None,
    private: tuple[str, ...],
    shared: tuple[str, ...],
    script: Path,
    arguments: tuple[str, ...],
    **machine: Any,
) -> int:
    """Run a SCRIPT written for torchrun on virtual devices, and predict its time."""
    mesh = _mesh(ranks, **machine)
    limit = timeout and parse_time(timeout)
    if shapes_only and device == "cpu":
        raise click.UsageError("--shapes-only runs on virtual GPUs, so not with --device cpu.")
    if not importlib.util.find_spec("torch"):
        raise click.UsageError("this command needs PyTorch: pip install torch==2.13.0.")
    from meshsim.interop.torch.notes import RunNotes
    from meshsim.interop.torch.scripts import run_script

    notes = RunNotes()
    has_gpu = shapes_only or device == "cuda"
    how = {"device": device, "shapes_only": shapes_only, "private": private, "shared": shared}
    with trace(sustained=has_gpu) as traced:
        try:
            run_script(
                script, arguments, mesh, seed=seed, timeout=limit, steps=steps, notes=notes, **how
            )
        except (Exception, SystemExit) as error:
            status = _report(error)
            click.echo("".join(f"{line}\n" for line in notes.lines()), err=True, nl=False)
            return status
    click.echo(f"\n{traced}")
    if has_gpu and not mesh.topology.device_type(mesh.ranks[0]).flops:
        click.echo("These devices list no speed, so kernels take no time. Name some --hardware.")
    elif not has_gpu and not any(span.kind == "compute" for span in traced.spans):
        click.echo("The script declares no compute, so these times are of communication alone.")
    if (has_gpu or steps) and not notes.steps:
        click.echo("No torch.optim optimizer stepped, so the run is not cut into steps.")
    click.echo("".join(f"{line}\n" for line in notes.lines()), nl=False)
    options.save_outputs(traced, save=save, trace_path=trace_path, report=report)
    options.save_plot(plot, "timeline", traced)
    return 0
