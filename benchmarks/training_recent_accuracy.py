"""Recent published steps: python benchmarks/training_recent_accuracy.py RECENT_RUNS.csv CONFIGS/

It prints the figures of docs/training-accuracy.md. With --rows, it also prints every run.
"""

import sys
from collections.abc import Callable, Iterable, Mapping

import numpy as np
from timing import verdict
from training_accuracy import grouped
from training_recent_fit import MEGATRON, NANOTRON, NANOTRON_MEMORY, TORCHTITAN, TORCHTITAN_MEMORY
from training_recent_fit import held_out as held_out_of
from training_recent_runs import NVIDIA, Run, predict, read_runs

Ratios = Mapping[Run, float]


def median(ratios: Ratios, runs: Iterable[Run]) -> float:
    """Of the absolute errors, in percent."""
    return 100 * np.median([abs(ratios[run] - 1) for run in runs])


def noise(runs: list[Run]) -> str:
    """Among the plans that were published more than once: the slowest over the fastest."""
    times = ([run.time for run in same] for same in grouped(runs, lambda run: run.job))
    spans = [max(each) / min(each) for each in times if len(each) > 1]
    return f"{np.median(spans):.2f}x, at most {max(spans):.2f}x" if spans else ""


def table(
    runs: list[Run], key: Callable[[Run], str], shipped: Ratios, unseen: Ratios, more: Callable
) -> None:
    for alike in grouped(runs, key):
        ratios = np.array([shipped[run] for run in alike])
        errors = (f"{median(each, alike):.1f}%" for each in (shipped, {**shipped, **unseen}))
        fitted = sum(run in unseen for run in alike)
        cells = key(alike[0]), len(alike), fitted, *errors, f"{np.median(ratios) - 1:+.0%}"
        print("|", " | ".join(map(str, (*cells, more(alike)))), "|")


if __name__ == "__main__":
    runs, refused = read_runs(*sys.argv[1:3])
    print(f"{len(runs)} runs. {refused} more have a config or a plan that is refused.\n")
    times = {run: predict(run).time / run.time for run in runs}
    if "--rows" in sys.argv:
        for run in runs:
            print(f"{times[run] - 1:+6.0%} {run.source} {run.device} {run.dtype} {predict(run)!r}")

    def kind(run: Run) -> str:
        return "experts" if run.model.experts > 1 else "dense"

    unseen = {}
    for problem in (MEGATRON, NANOTRON, TORCHTITAN):
        unseen |= held_out_of(problem, runs)
    print("| Step time | runs | fitted to | error | held out | bias | one plan, run again |")
    table(runs, lambda run: f"{run.source}, {kind(run)}", times, unseen, noise)
    for name, target in (("dense", 8), ("experts", 20)):
        alike = [run for run in runs if run.source in NVIDIA and kind(run) == name]
        print(f"\nNVIDIA's {len(alike)} runs, {name}: fitted, {median(times, alike):.1f}%")
        verdict("  held out, in %", median(unseen, alike), target, at_most=True)
        print(f"  said to fit in memory: {sum(predict(run).fits for run in alike)}")

    measured = [run for run in runs if run.memory]
    peaks = {run: predict(run).memory.total / run.memory for run in measured}
    unseen = held_out_of(NANOTRON_MEMORY, runs) | held_out_of(TORCHTITAN_MEMORY, runs)

    def group(run: Run) -> str:
        return f"{run.software}, pp {'= 1' if run.plan.pp == 1 else '> 1'}"

    print("\n| Peak memory | runs | fitted to | error | held out | bias | least and most |")
    span = "{:+.0%} to {:+.0%}".format
    table(
        measured,
        group,
        peaks,
        unseen,
        lambda rs: span(*np.sort([peaks[r] - 1 for r in rs])[[0, -1]]),
    )
    for name, target in (("nanotron", 15), ("torchtitan", 10)):
        alike = [run for run in unseen if run.software == name]
        verdict(f"{name}, held out, in %", median(unseen, alike), target, at_most=True)
