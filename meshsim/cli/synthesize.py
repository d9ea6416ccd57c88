"""`meshsim synthesize`."""

import warnings
from pathlib import Path
from typing import Any

import click

from meshsim import synthesis
from meshsim.cli import options
from meshsim.cost.estimates import Estimate, best_built_in, estimate
from meshsim.cost.placement import place
from meshsim.cost.simulation import simulate
from meshsim.errors import counted
from meshsim.formats.msccl.writing import NOT_RUN, write_msccl
from meshsim.schedules.goal import Goal
from meshsim.support.tables import text_table
from meshsim.units import format_size, format_time


@click.command()
@click.argument("collective")
@click.argument("size")
@options.mesh_options
@click.option("--time-limit", default="60s", show_default=True, help="Then take the best so far.")
@options.output_option("-o", "--msccl", help="Write the schedule as XML, for MSCCL or RCCL.")
@click.option(
    "--runtime", type=click.Choice(["msccl", "rccl"]), help="Whose limits the XML must keep to."
)
@options.plot_option("the schedule, step by step")
@options.json_option
def synthesize(
    collective: str,
    size: str,
    root: int,
    time_limit: str,
    msccl: Path | None,
    runtime: str | None,
    plot: Path | None,
    as_json: bool,
    **where: Any,
) -> None:
    """Make and prove an algorithm for a collective of SIZE, such as 1GiB, on this network."""
    if runtime and not msccl:
        raise click.UsageError("--runtime needs --msccl FILE.")
    mesh, axes = options.group_of(**where)
    schedule = synthesis.synthesize(collective, mesh, size, axes, root=root, time_limit=time_limit)
    made = estimate(collective, size, mesh, axes, schedule, root)
    goal = Goal.checked(collective, schedule.ranks, root, None)
    rival = best_built_in(goal, made.nbytes, place(mesh, axes))
    simulated = [simulate(each.schedule, size, mesh, axes).time for each in (made, rival)]
    if as_json:
        own, built_in = (
            options.prediction(each) | {"simulated_time": time, "steps": each.schedule.steps}
            for each, time in zip((made, rival), simulated, strict=True)
        )
        rest = {
            "chunks": schedule.chunks,
            "lower_bound": made.lower_bound,
            "best_built_in": built_in,
        }
        options.echo_json(options.setting(mesh, axes, made) | own | rest)
    else:
        click.echo(_report(made, rival, simulated, mesh.topology.name))
    options.save_plot(plot, "schedule", schedule)
    if msccl:
        with warnings.catch_warnings(record=True, action="always", category=UserWarning) as passed:
            write_msccl(schedule, msccl, runtime=runtime)
        for line in [*(each.message for each in passed), f"Wrote {msccl}. {NOT_RUN}"]:
            click.echo(line, err=True)


def _report(made: Estimate, rival: Estimate, simulated: list[float], topology: str) -> str:
    def row(label: str, each: Estimate, time: float) -> tuple[str, ...]:
        share = f"{each.lower_bound / each.time:.1%}" if each.time else ""
        return label, format_time(each.time), format_time(time), share, f"{each.schedule.steps:,}"

    schedule = made.schedule
    is_new = made.algorithm != rival.algorithm
    header = ("", "predicted time", "simulated", "bound / time", "steps")
    rows = [
        row(f"best built-in: {rival.algorithm}", rival, simulated[1]),
        ("lower bound", format_time(made.lower_bound), "", "", ""),
    ]
    if is_new:
        rows.insert(0, row(made.algorithm, made, simulated[0]))
    verdict = (
        f"The synthesized schedule is {rival.time / made.time:.2f} times as fast."
        if is_new
        else f"Nothing that was synthesized beats {rival.algorithm}, so that is the result."
    )
    return (
        f"{made.collective} of {format_size(made.nbytes)} among "
        f"{counted(schedule.ranks, 'device')}, on {topology}\n\n"
        f"{text_table(header, rows, '<>>>>')}\n\n"
        f"{verdict} It has {counted(schedule.chunks, 'chunk')}, and is proved.\n"
        f"Times are predicted, not measured. They rest on {made.basis}."
    )
