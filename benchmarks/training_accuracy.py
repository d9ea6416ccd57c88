"""Predicted against published training steps: python benchmarks/training_accuracy.py RUNS.csv

It prints the figures of docs/training-accuracy.md. With --rows, it also prints every run.
"""

import sys
from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence

import numpy as np
from timing import verdict
from training_runs import Run, fit, predict, read_runs

from meshsim.support.tables import text_table

MEGATRON = ("megatron_sc21_table1", "korthikanti_tab5_via_calculon")
VTRAIN = "vtrain_multi"

Times = dict[Run, float]


def error(times: Times, *sources: str) -> float:
    """The mean absolute error, in percent."""
    return 100 * np.mean(
        [abs(t / run.time - 1) for run, t in times.items() if run.source in sources]
    )


def grouped(runs: Sequence[Run], key: Callable[[Run], Hashable]) -> list[list[Run]]:
    groups = defaultdict(list)
    for run in runs:
        groups[key(run)].append(run)
    return list(groups.values())


def held_out(runs: Sequence[Run], folds: Sequence[list[Run]]) -> Times:
    """Refit a device without each fold in turn, and predict the fold."""
    times = {}
    for fold in folds:
        constants = fit([run for run in runs if run.device == fold[0].device and run not in fold])
        times |= {run: predict(run, constants).time for run in fold}
    return times


def flat(runs: Sequence[Run]) -> Times:
    """The baseline: FLOPs at one rate for each device, its median, with the textbook's bubble."""

    def work(run: Run) -> float:
        plan, flops = run.plan, run.model.flops_per_token(run.seq) * run.batch * run.seq
        bubble = (plan.pp - 1) * plan.dp * plan.microbatch / run.batch / plan.interleave
        return flops * (4 / 3 if plan.recompute == "full" else 1) * (1 + bubble) / plan.devices

    times = {}
    for alike in grouped(runs, lambda run: run.device):
        rate = np.median([work(run) / run.time for run in alike])
        times |= {run: work(run) / rate for run in alike}
    return times


def regret(times: Times) -> float:
    """How far the run ranked first was behind the fastest, in percent, for the worst model."""
    models = grouped([run for run in times if run.source == VTRAIN], lambda run: run.model)
    firsts = (min(runs, key=times.get).time / min(run.time for run in runs) for runs in models)
    return 100 * (max(firsts) - 1)


def print_rows(runs: Sequence[Run]) -> None:
    rows = []
    for run in runs:
        step = predict(run)
        times = (f"{run.time:.2f}", f"{step.time:.2f}", f"{step.time / run.time - 1:+.1%}")
        rows.append((run.model.name, *times, f"{step.memory.total / 1e9:.0f}", str(step.plan)))
    header = ("model", "measured", "predicted", "error", "GB", "plan")
    print(text_table(header, rows, "<>>>><"), end="\n\n")


if __name__ == "__main__":
    runs = read_runs(sys.argv[1])
    on_a100 = [run for run in runs if run.device == "a100"]
    print_rows(runs if "--rows" in sys.argv else [run for run in runs if run not in on_a100])

    shipped = {run: predict(run).time for run in runs}
    # The H100's constants are fitted to recent runs, and so to none of these.
    unseen = shipped | held_out(runs, grouped(on_a100, lambda run: run.source))
    print("| source | runs | error | worst | held out | baseline |\n|---|--:|--:|--:|--:|--:|")
    for alike in grouped(runs, lambda run: run.source):
        name, worst = alike[0].source, max((shipped[r] / r.time - 1 for r in alike), key=abs)
        ours, *others = (f"{error(times, name):.1f}%" for times in (shipped, unseen, flat(runs)))
        print(f"| {name} | {len(alike)} | {ours} | {worst:+.0%} | {' | '.join(others)} |")

    for label, times in (("Fitted", shipped), ("Held out", unseen)):
        print()
        verdict(f"{label}, SC'21 and Korthikanti, in %", error(times, *MEGATRON), 6, at_most=True)
        verdict(f"{label}, vTrain, in %", error(times, VTRAIN), 10, at_most=True)
        verdict(f"{label}, first-ranked plan behind the fastest, in %", regret(times), 5, True)

    deep = [run for run in on_a100 if run.plan.pp >= 4]
    deep_error = error(held_out(runs, [deep]), *MEGATRON, VTRAIN)
    verdict(
        f"\nThe {len(deep)} A100 runs with pp >= 4, held out together, in %", deep_error, 12, True
    )
    print(f"Said to fit in memory: {sum(predict(run).fits for run in runs)} of {len(runs)} runs")
