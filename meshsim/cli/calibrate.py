"""`meshsim calibrate`."""

import warnings
from collections import defaultdict
from pathlib import Path
from typing import Any

import click
import numpy as np

from meshsim.cli import options
from meshsim.cost import fitting
from meshsim.cost.measurements import Measurement
from meshsim.formats.csv_table import hardware_in, read_measurements
from meshsim.formats.nccl_tests import read_nccl_tests
from meshsim.support.tables import text_table
from meshsim.topology import Topology
from meshsim.topology.calibration import advice_lines


def _read(path: str, machine: str, decimal: str | None, **of_logs: Any) -> list[Measurement]:
    if Path(path).suffix.lower() in (".csv", ".tsv"):
        several = len(hardware_in(path)) > 1
        if several:
            click.echo(f"{path} lists several machines. Using the rows of {machine}.", err=True)
        return read_measurements(path, hardware=machine if several else None, decimal=decimal)
    with warnings.catch_warnings(record=True) as skipped:
        warnings.simplefilter("always")
        measurements = read_nccl_tests(path, **of_logs)
    for warning in skipped:
        click.echo(warning.message, err=True)
    return measurements


def _errors(
    before: Topology, after: Topology, measurements: list[Measurement]
) -> list[dict[str, Any]]:
    """Median absolute errors for each collective and size of run, and then for all."""
    errors = np.abs([fitting.relative_errors(each, measurements) for each in (before, after)])
    runs = defaultdict(list)
    for row, m in enumerate(measurements):
        runs[f"{m.collective} on {m.nodes}x{m.devices_per_node}"].append(row)
    runs["all"] = list(range(len(measurements)))
    records = []
    for run, rows in runs.items():
        was, now = np.median(errors[:, rows], axis=1)
        records.append({"run": run, "rows": len(rows), "error_before": was, "error_after": now})
    return records


@click.command()
@click.argument("logs", metavar="LOG...", nargs=-1, required=True)
@options.machine_options
@click.option(
    "-o", "--output", required=True, metavar="FILE.json", help="Where to save the result."
)
@click.option("--collective", help="For logs that do not name theirs.")
@click.option("--algorithm", help="If the runs forced one, such as ring.")
@click.option("--log-nodes", type=int, help="For logs that do not list their ranks.")
@click.option("--log-devices-per-node", type=int)
@click.option("--skip-bad-rows", is_flag=True, help="Report garbled or failed rows, and go on.")
@click.option("--decimal", type=click.Choice([".", ","]), help="For a CSV that does not show it.")
@options.plot_option("the measured times and the fitted curves")
@options.json_option
def calibrate(
    logs: tuple[str, ...],
    output: str,
    collective: str | None,
    algorithm: str | None,
    log_nodes: int | None,
    log_devices_per_node: int | None,
    skip_bad_rows: bool,
    decimal: str | None,
    plot: Path | None,
    as_json: bool,
    **machine: Any,
) -> None:
    """Fit a machine to nccl-tests logs or CSV files, and save it for --hardware.

    The saved topology has --nodes nodes or, by default, as many as the largest run.
    """
    if (name := machine["name"]) is None:
        raise click.UsageError("calibrate needs --hardware: the machine that the logs are from.")
    if Path(output).resolve() in {Path(log).resolve() for log in logs}:
        raise click.UsageError(f"-o {output} would overwrite one of the logs. Pick another name.")
    of_logs = {"collective": collective, "algorithm": algorithm, "skip_bad_rows": skip_bad_rows}
    shape = {"nodes": log_nodes, "devices_per_node": log_devices_per_node}
    measurements = [m for log in logs for m in _read(log, name, decimal, **of_logs, **shape)]
    if (
        machine["nodes"] is None
        and machine["shape"] is None
        and not options.is_saved_topology(name)
    ):
        machine["nodes"] = max(m.nodes for m in measurements)
    before = options.topology_of(**machine)
    assert before is not None
    after = fitting.calibrate(before, measurements)
    after.save(output)
    options.save_plot(plot, "calibration", after, measurements)

    errors = _errors(before, after, measurements)
    fitted = after.calibration
    assert fitted is not None
    if as_json:
        saved = {"topology": after.name, "output": output, "runs": errors[:-1]}
        advice = {"unfixed": fitted.unfixed, "to_measure": fitted.to_measure}
        options.echo_json(saved | errors[-1] | advice)
        return
    rows = [
        (e["run"], str(e["rows"]), f"{e['error_before']:.1%}", f"{e['error_after']:.1%}")
        for e in errors
    ]
    click.echo(text_table(("run", "rows", "median error before", "after"), rows, "<>>>"))
    click.echo(f"Saved {after.name} to {output}. These errors are on the rows that were fitted.")
    for line in advice_lines(fitted):
        click.echo(line)
