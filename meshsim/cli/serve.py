"""`meshsim serve`."""

from pathlib import Path
from typing import Any

import click

from meshsim import inference
from meshsim.cli import options
from meshsim.cli.statuses import FAILED, INTERRUPTED
from meshsim.inference.ranking import record_of, service_of
from meshsim.support.tables import text_table
from meshsim.sweeps.running import SEARCH_INTERRUPTED
from meshsim.sweeps.table import view_of

_NARROWED = ("dp", "tp", "pp", "ep", "concurrency")


@click.command()
@click.argument("model")
@options.machine_options
@click.option("--input-len", type=int, required=True, help="Tokens in a prompt.")
@click.option("--output-len", type=int, required=True, help="Tokens in an answer.")
@click.option("--ttft", metavar="TIME", help="The longest wait for the first token, such as 2s.")
@click.option("--tpot", metavar="TIME", help="The longest for each later one, such as 50ms.")
@click.option("--dtype", default="bfloat16", show_default=True, help="Of the weights.")
@click.option("--kv-dtype", help="Of the cache. Default: float8 for narrow weights, else --dtype.")
@click.option("--software", metavar="NAME", help="trtllm, sglang or, by default, vllm.")
@click.option("--top", type=click.IntRange(1), default=12, show_default=True, help="Rows to show.")
@options.narrowing_options(_NARROWED)
@options.output_option("--csv", "csv_path", help="Also write every point that meets the limits.")
@options.plot_option("the front")
@options.json_option
def serve(
    model: str, top: int, csv_path: Path | None, plot: Path | None, as_json: bool, **rest: Any
) -> int:
    """Find the best ways to serve MODEL, a name such as llama3-70b or a config.json."""
    names = "input_len", "output_len", "ttft", "tpot", "dtype", "kv_dtype", "software"
    given = {name: rest.pop(name) for name in names}
    given |= options.pop_narrowed(rest, _NARROWED)
    if (topology := options.topology_of(**rest)) is None:
        raise click.UsageError("serve needs --hardware NAME. `meshsim hardware` lists the names.")

    found = inference.search(model, topology, **given)
    if as_json:
        options.echo_json(_document(found, top))
    else:
        click.echo(_report(found, top))
    if csv_path is not None:
        found.to_csv(csv_path)
    options.save_plot(plot, "front", found)
    return INTERRUPTED if found.interrupted else 0 if found else FAILED


def _report(found: inference.Ranking, top: int) -> str:
    if not found:
        return str(found)
    header, rows, align, _ = view_of(found.front, len(found))
    # A long front is thinned evenly, so that both of its ends show.
    places = {round(i * (len(rows) - 1) / max(1, top - 1)) for i in range(min(top, len(found)))}
    shown = rows if len(rows) <= top else [rows[place] for place in sorted(places)]
    lines = [
        f"{len(found):,} points fit and meet the limits. These are {len(shown)} of the {len(rows)} "
        "on the front, from the most tokens for each GPU to the most for each user:\n",
        text_table(header, shown, align),
    ]
    if found.interrupted:
        lines.append(SEARCH_INTERRUPTED)
    lines.append(f"\nPoint 1: {found[0].explain()}")
    return "\n".join(lines)


def _document(found: inference.Ranking, top: int) -> dict[str, Any]:
    def described(point: inference.Serving) -> dict[str, Any]:
        more = {
            name: getattr(point, name) for name in ("fits", "max_concurrency", "bound", "basis")
        }
        return record_of(point) | {"memory_by_kind": dict(point.memory), **more}

    service = service_of(found)
    return {
        "model": service.model.name,
        "topology": service.topology.name,
        "software": service.software.name,
        "predicted": True,
        "considered": found.considered,
        "meet": len(found),
        "interrupted": found.interrupted,
        "points": [described(point) for point in found[:top]],
        "front": found.front.to_records(),
        "closest": found.closest and described(found.closest),
    }
