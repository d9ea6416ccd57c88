"""`meshsim hardware`."""

from pathlib import Path
from typing import Any

import click

from meshsim.cli import options
from meshsim.support.tables import text_table
from meshsim.topology.machines import machine, machine_names
from meshsim.topology.parts import network_of
from meshsim.topology.reports import links_by_kind


@click.command()
@click.argument("shown", metavar="[NAME|FILE]", required=False)
@options.machine_options
@options.plot_option("the machine's network")
@options.json_option
def hardware(
    shown: str | None, name: str | None, plot: Path | None, as_json: bool, **sizes: Any
) -> None:
    """List the machines that --hardware takes, or describe one."""
    topology = options.quiet_topology_of(shown or name, **sizes)
    if topology is None:
        if plot:
            raise click.UsageError("--plot needs a machine, as in `meshsim hardware dgx-h100`.")
        _list_machines(as_json)
    elif as_json:
        rows = [each._asdict() for each in links_by_kind(network_of(topology))]
        named = {"topology": topology.name, "devices": topology.size, "links": rows}
        options.echo_json(named | {"hosts": topology.hosts, "notes": topology.notes})
    else:
        click.echo(topology)
    options.save_plot(plot, "topology", topology)


def _list_machines(as_json: bool) -> None:
    machines = [machine(name) for name in machine_names()]
    if not as_json:
        click.echo(
            text_table(("name", "description"), [(m.name, m.description) for m in machines], "<<")
        )
        return
    options.echo_json(
        [
            {
                "name": each.name,
                "description": each.description,
                "device": each.device_type.name,
                "memory": each.device_type.memory,
                "memory_bandwidth": each.device_type.memory_bandwidth,
                "flops": each.device_type.flops,
            }
            for each in machines
        ]
    )
