"""`meshsim estimate`."""

from pathlib import Path
from typing import Any

import click

from meshsim.cli import options
from meshsim.cost import estimates
from meshsim.schedules import Schedule


@click.command()
@click.argument("collective")
@click.argument("size")
@options.group_options
@options.plot_option("the load on each link")
@options.json_option
def estimate(
    collective: str,
    size: str,
    algorithm: str | Schedule,
    root: int,
    plot: Path | None,
    as_json: bool,
    **where: Any,
) -> None:
    """Predict the time of a collective of SIZE, such as 1GiB, without moving data."""
    mesh, axes = options.group_of(**where)
    result = estimates.estimate(collective, size, mesh, axes, algorithm, root)
    if as_json:
        terms = {
            key: getattr(result, key) for key in ("latency_term", "bandwidth_term", "lower_bound")
        }
        options.echo_json(options.setting(mesh, axes, result) | options.prediction(result) | terms)
    else:
        click.echo(result.explain())
    options.save_plot(plot, "link_load", result)
