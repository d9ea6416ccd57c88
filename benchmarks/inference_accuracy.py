"""Published serving runs: python benchmarks/inference_accuracy.py RUNS.csv CONFIGS/

It prints each engine's fitted constants, and the figures of docs/inference.md.
"""

import sys
from collections.abc import Callable, Hashable, Mapping, Sequence

import numpy as np
from inference_runs import OF_TPOT, OF_TTFT, STATIC, Run, figures, fit, read_runs
from timing import verdict
from training_accuracy import grouped

from meshsim.inference.steady import Figures


def errors(predicted: Mapping[Run, object], runs: Sequence[Run], what: str) -> np.ndarray:
    return 100 * np.array([getattr(predicted[r], what) / getattr(r, what) - 1 for r in runs])


def median(predicted: Mapping[Run, object], runs: Sequence[Run], what: str) -> float:
    return np.median(abs(errors(predicted, runs, what)))


def held_out(runs: Sequence[Run], key: Callable[[Run], Hashable]) -> dict[Run, Figures]:
    """Each engine is fitted without each of its groups of runs in turn."""
    found = {}
    for fold in grouped(runs, lambda run: (run.engine, key(run))):
        software = fit([run for run in runs if key(run) != key(fold[0])], fold[0].engine)
        found |= {run: figures(run, software) for run in fold}
    return found


def row(name: str, runs: Sequence[Run], what: str, *predictions: Mapping[Run, object]) -> None:
    cells = (f"{median(each, runs, what):.1f}%" for each in predictions)
    bias = np.median(errors(predictions[0], runs, what))
    print(f"| {name} | {len(runs)} | {' | '.join(cells)} | {bias:+.0f}% |")


if __name__ == "__main__":
    everything = read_runs(*sys.argv[1:3])
    runs = [run for run in everything if run.serving.fits]
    loops = [run for run in runs if run.source not in STATIC]
    print(f"{len(runs)} of {len(everything)} runs fit in memory.")
    for engine in ("trtllm", "vllm", "sglang"):
        software = fit(loops, engine)
        print(engine, *(f"{name}={getattr(software, name):.3g}," for name in OF_TPOT | OF_TTFT))

    shipped = {run: run.serving for run in runs}
    unseen = held_out(loops, lambda run: run.family)
    elsewhere = held_out(loops, lambda run: run.hardware)
    print("\n| tpot | runs | error | held out | machine held out | bias |")
    for alike in grouped(sorted(loops, key=lambda r: r.kind), lambda r: (r.kind, r.engine)):
        row(f"{alike[0].kind}, {alike[0].engine}", alike, "tpot", shipped, unseen, elsewhere)
    for kind, target in (("dense", 12), ("experts", 20)):
        alike = [run for run in loops if run.kind == kind]
        row(kind, alike, "tpot", shipped, unseen, elsewhere)
        verdict("  held out, in %", median(unseen, alike, "tpot"), target, at_most=True)

    print("\n| ttft, at a concurrency of 4 or less | runs | error | held out | bias |")
    quiet = [run for run in loops if run.is_quiet]
    for alike in grouped(quiet, lambda run: run.engine):
        row(alike[0].engine, alike, "ttft", shipped, unseen)
    row("all", quiet, "ttft", shipped, unseen)

    print("\n| tokens a second of a static batch | runs | error | bias |")
    static = [run for run in runs if run.source in STATIC]
    for alike in grouped(static, lambda run: (run.source, run.hardware, run.engine)):
        first = alike[0]
        row(
            f"{first.source}, {first.hardware}, {first.engine}", alike, "tokens_per_second", shipped
        )
