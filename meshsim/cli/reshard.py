"""`meshsim reshard`."""

import re
from pathlib import Path
from typing import Any

import click

from meshsim.arrays.create import abstract
from meshsim.arrays.resharding import ReshardPlan, plan_reshard
from meshsim.arrays.resharding.planner import OBJECTIVES
from meshsim.cli import options
from meshsim.sharding import P, PartitionSpec

_CALL = re.compile(r"(?:P|PartitionSpec)\((.*)\)")
_OUTER_COMMA = re.compile(r",(?![^(){}]*[)}])")
_AXES = re.compile(r"\([^(){}=]*\)|\{[^(){}=]*\}|[^(){}=]*")
_UNCUT = ("", "-", "_", "None")
_UNCONSTRAINED = ("?", "UNCONSTRAINED", "P.UNCONSTRAINED")


def _spec(text: str, option: str) -> PartitionSpec:
    """Read a spec as it is typed in a shell, or as Python prints it.

    >>> _spec("x+y,-,unreduced=z", "--from")
    PartitionSpec(('x', 'y'), None, unreduced={'z'})
    >>> _spec(repr(_), "--from") == _
    True
    """
    bare = re.sub("['\"]", "", text).strip()
    bare = call[1] if (call := _CALL.fullmatch(bare)) else bare
    entries: list[Any] = []
    marks = {}
    for entry in _OUTER_COMMA.split(bare.strip().removesuffix(",")) if bare.strip() else ():
        mark, _, listed = (part.strip() for part in entry.rpartition("="))
        if mark in marks or mark not in ("", "unreduced", "reduced") or not _AXES.fullmatch(listed):
            message = f"cannot read {entry.strip()!r}. Write it like x+y,None,unreduced=z."
            raise click.BadParameter(message, param_hint=option)
        names = tuple(filter(None, map(str.strip, re.split("[+,]", listed.strip("(){}")))))
        if mark:
            marks[mark] = set(names)
        elif listed in _UNCONSTRAINED:
            entries.append(P.UNCONSTRAINED)
        else:
            entries.append(None if listed in _UNCUT else names)
    return P(*entries, **marks)


@click.command()
@click.option("--shape", "extents", metavar="8192,8192", required=True, help="Of the array.")
@click.option("-d", "--dtype", default="float32", show_default=True)
@click.option("--mesh", metavar="x=4,y=2", required=True)
@click.option("--from", "source", metavar="SPEC", required=True)
@click.option("--to", "target", metavar="SPEC", required=True)
@click.option("--to-mesh", metavar="a=2,b=4", help="Default: the same mesh.")
@click.option("--objective", type=click.Choice(OBJECTIVES), default="time", show_default=True)
@click.option("--memory-limit", metavar="SIZE", help="Default: the larger of the two ends' tiles.")
@options.machine_options_with("--slice")
@options.plot_option("the blocks at each stage")
@options.json_option
def reshard(
    extents: str,
    dtype: str,
    mesh: str,
    source: str,
    target: str,
    to_mesh: str | None,
    objective: str,
    memory_limit: str | None,
    plot: Path | None,
    as_json: bool,
    **machine: Any,
) -> None:
    """Print the cheapest way from one sharding of an array to another.

    A SPEC has an entry for each dimension: an axis, several as in x+y, None, or ? to let the
    planner choose. It may end with the axes of partial sums, as in x,None,unreduced=y.
    """
    shape = options.extents_of(extents, "--shape", "8192,8192")
    before = options.mesh_of(mesh, options.topology_of(**machine))
    after = options.mesh_of(to_mesh, before.topology, "--to-mesh") if to_mesh else None
    x = abstract(shape, dtype, before, _spec(source, "--from"))
    plan = plan_reshard(x, _spec(target, "--to"), after, objective, memory_limit)
    if as_json:
        options.echo_json({"shape": x.shape, "dtype": str(x.dtype)} | _document(plan))
    else:
        click.echo(plan)
    options.save_plot(plot, "reshard", plan)


def _document(plan: ReshardPlan) -> dict[str, Any]:
    steps = [
        {
            "kind": step.kind,
            "axes": step.axes,
            "spec": repr(step.spec),
            "tile_bytes": step.tile_bytes,
            "bytes_moved": step.bytes_moved,
            "predicted_time": step.time,
            "interval": step.estimate and step.estimate.interval,
            "basis": step.estimate and step.estimate.basis,
        }
        for step in plan.steps
    ]
    return {
        "topology": plan.source.mesh.topology.name,
        "source": {"mesh": plan.source.mesh.shape, "spec": repr(plan.source.spec)},
        "target": {"mesh": plan.target.mesh.shape, "spec": repr(plan.target.spec)},
        "predicted_time": plan.time,
        "bytes_moved": plan.bytes_moved,
        "peak_bytes": plan.peak_bytes,
        "steps": steps,
    }
