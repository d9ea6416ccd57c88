"""`meshsim plan`."""

import contextlib
import math
import re
from pathlib import Path
from typing import Any

import click

from meshsim import training
from meshsim.cli import options
from meshsim.cli.statuses import FAILED, INTERRUPTED
from meshsim.support.tables import text_table
from meshsim.sweeps.table import view_of
from meshsim.training.ranking import best_on_each_mesh, comparison, job_of, record_of

_NARROWED = (
    "dp",
    "tp",
    "pp",
    "cp",
    "ep",
    "microbatch",
    "interleave",
    "zero",
    "replicas",
    "expert_tp",
)
_DAY = 86400
_HOUR = 3600
_SUFFIXES = {"k": "e3", "m": "e6", "b": "e9", "g": "e9", "t": "e12"}


def _tokens(context: click.Context, option: click.Parameter, text: str | None) -> float | None:
    if text is None:
        return None
    number = text.strip().lower()
    if re.fullmatch(r"\d{1,3}(,\d{3})+", number):
        number = number.replace(",", "")
    with contextlib.suppress(ValueError):
        count = float(number[:-1].strip() + _SUFFIXES.get(number[-1:], number[-1:]))
        if 1 <= count < math.inf:
            return count
    raise click.BadParameter(f"{text!r} is not a number of tokens, such as 15T, 300B or 1e12.")


@click.command()
@click.argument("model")
@options.machine_options
@click.option("--batch", type=int, required=True, help="Sequences in one step.")
@click.option("--seq", type=int, required=True, help="Tokens in one sequence.")
@click.option("--top", type=click.IntRange(1), default=5, show_default=True, help="Plans to show.")
@options.narrowing_options(_NARROWED)
@click.option("--recompute", metavar="HOW[,HOW]", help="Of none, selective and full.")
@click.option("--schedule", metavar="NAME[,NAME]", help="Of 1f1b, gpipe, zero_bubble and dualpipe.")
@click.option("--order", metavar="pp,dp,tp", help="The axes, outermost first. Default: the best.")
@click.option("--overlap", metavar="AXES|all|none", help="Whose communication runs beside compute.")
@click.option("--flash-attention/--no-flash-attention", default=None)
@click.option("--software", metavar="NAME", help="Such as megatron-core or torchtitan.")
@click.option("--dtype", default="bfloat16", show_default=True, help="Or float8, or float4.")
@click.option("--imbalance", default=1.0, help="Tokens of the fullest device of ep over the mean.")
@click.option("--tokens", metavar="N", callback=_tokens, help="Of the whole run, such as 15T.")
@click.option("--csv", "csv_path", metavar="FILE", help="Also write every plan that fits.")
@options.save_option
@options.report_option
@options.plot_option("where the time of the best plans goes")
@options.json_option
def plan(
    model: str,
    batch: int,
    seq: int,
    top: int,
    csv_path: str | None,
    save: Path | None,
    report: Path | None,
    tokens: float | None,
    plot: Path | None,
    as_json: bool,
    **rest: Any,
) -> int:
    """Find the fastest ways to train MODEL, a name such as llama3-70b or a config.json.

    --save and --report are of the best plan or, if none fits, of the closest.
    """
    given = {name: rest.pop(name) for name in ("order", "overlap", "flash_attention")}
    given["overlap"] = {"all": True, "none": False}.get(given["overlap"], given["overlap"])
    given |= {name: rest.pop(name) for name in ("software", "dtype", "imbalance")}
    for name in ("recompute", "schedule"):
        if (text := rest.pop(name)) is not None:
            given[name] = [each.strip() for each in text.split(",")]
    given |= options.pop_narrowed(rest, _NARROWED)
    if (topology := options.topology_of(**rest)) is None:
        raise click.UsageError("plan needs --hardware NAME. `meshsim hardware` lists the names.")

    found = training.search(model, topology, batch, seq, **given)
    if as_json:
        options.echo_json(_document(found, top, tokens))
    else:
        click.echo(_report(found, top, tokens))
    if csv_path is not None:
        found.to_csv(csv_path)
    if found or found.closest:
        options.save_plot(plot, "breakdown", best_on_each_mesh(found, top))
        if save or report:
            options.save_outputs((found.closest or found[0]).trace, save=save, report=report)
    return INTERRUPTED if found.interrupted else 0 if found else FAILED


def _whole_run(step: training.Step, tokens: float) -> dict[str, float]:
    seconds = tokens / step.tokens_per_second
    return {"days": seconds / _DAY, "gpu_hours": seconds * step.plan.devices / _HOUR}


def _rounded(number: float) -> str:
    return f"{number:,.0f}" if number >= 100 else f"{number:.3g}"


def _report(found: training.Ranking, top: int, tokens: float | None) -> str:
    if not found:
        return str(found)
    contenders = best_on_each_mesh(found, top)
    header, rows, align, notes = view_of(contenders, top)
    best, *others = contenders
    lines = [
        f"{len(found):,} plans fit. The fastest, with one for each choice of axis sizes:\n",
        text_table(header, rows, align),
        *notes,
        f"\nPlan 1: {best.explain()}",
    ]
    if tokens:
        lines.append(f"\nFor {tokens:,.0f} tokens, with no restarts or checkpoints:")
        for place, step in enumerate(contenders, start=1):
            days, hours = (_rounded(each) for each in _whole_run(step, tokens).values())
            lines.append(f"  Plan {place} is predicted to take {days} days, and {hours} GPU-hours.")
    if others:
        lines.append("\nWhy it wins:")
    for place, other in enumerate(others, start=2):
        lines.append(f"  Plan {place}, {comparison(best, other)}.")
    return "\n".join(lines)


def _document(found: training.Ranking, top: int, tokens: float | None) -> dict[str, Any]:
    def described(step: training.Step) -> dict[str, Any]:
        record = record_of(step)
        return {"predicted_time" if key == "time" else key: record[key] for key in record} | {
            "memory_by_kind": dict(step.memory),
            "breakdown": step.breakdown,
            "basis": step.basis,
            **(_whole_run(step, tokens) if tokens else {}),
        }

    return {
        "model": job_of(found).model.name,
        "topology": job_of(found).topology.name,
        "software": job_of(found).software.name,
        "dtype": job_of(found).dtype,
        "tokens": tokens,
        "considered": found.considered,
        "fit": len(found),
        "interrupted": found.interrupted,
        "plans": [described(step) for step in best_on_each_mesh(found, top)],
        "closest": found.closest and described(found.closest),
    }
