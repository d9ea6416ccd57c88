"""Fitting the constants of devices and software to recent steps, and holding plans out of that."""

import functools
import math
from collections import Counter
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
from scipy.optimize import least_squares
from training_recent_runs import NVIDIA, Constants, Run, memory, predict, screened

FOLDS = 5
PULL = 1.0  # back to the start: a constant that doubles costs as much as a plan that is far off


class Problem(NamedTuple):
    """Each constant has a start, a least value and a most."""

    constants: dict[tuple[str, str], tuple[float, float, float]]
    uses: Callable[[Run], bool]
    ratio: Callable[[Run, Constants], float]  # predicted over measured


@functools.cache
def _screened(job: Run, constants: tuple[tuple[tuple[str, str], float], ...]) -> float:
    return screened(job, dict(constants))


def time_ratio(run: Run, constants: Constants) -> float:
    """The screen's time, scaled by what the engine adds to it under the constants that ship."""
    job = run._replace(source="", time=0.0, memory=None)
    own = tuple(each for each in constants.items() if each[0][0] in (run.device, run.software))
    return predict(run).time * _screened(job, own) / _screened(job, ()) / run.time


def memory_ratio(run: Run, constants: Constants) -> float:
    return memory(run, constants) / run.memory


MEGATRON = Problem(
    {
        **{(device, "sustained"): (0.9, 0.5, 1) for device in ("h100", "b200", "gb200")},
        ("megatron-core", "elementwise_traffic"): (1, 0.3, 3),
        ("megatron-core", "quantising_traffic"): (1, 0.3, 3),
        ("megatron-core", "routing_time"): (2e-3, 1e-4, 2e-2),
        ("megatron-core", "expert_time"): (1e-4, 1e-5, 2e-3),
    },
    lambda run: run.source in NVIDIA,
    time_ratio,
)
NANOTRON = Problem(
    {
        ("nanotron", "elementwise_traffic"): (1.5, 1, 5),
        ("nanotron", "host_time"): (8e-5, 5e-6, 5e-4),
    },
    lambda run: run.source == "ultrascale_playbook",
    time_ratio,
)
TORCHTITAN = Problem(
    {
        ("torchtitan", "elementwise_traffic"): (1.5, 0.5, 5),
        ("torchtitan", "quantising_traffic"): (1, 0.3, 3),
    },
    lambda run: run.source.startswith("torchtitan") and not run.assumed,
    time_ratio,
)
_OVERHEAD = 2**30, 2**27, 2**33
NANOTRON_MEMORY = Problem(
    {
        ("nanotron", "activation_factor"): (1.1, 0.5, 2),
        ("nanotron", "logit_bytes"): (10, 4, 20),
        ("nanotron", "overhead"): _OVERHEAD,
    },
    lambda run: run.software == "nanotron" and run.plan.pp == 1,
    memory_ratio,
)
# Its runs all recompute, so they say too little about the activations to fit a factor for those.
TORCHTITAN_MEMORY = Problem(
    {("torchtitan", "logit_bytes"): (10, 4, 20), ("torchtitan", "overhead"): _OVERHEAD},
    lambda run: run.software == "torchtitan" and bool(run.memory) and not run.assumed,
    memory_ratio,
)
PROBLEMS = MEGATRON, NANOTRON, TORCHTITAN, NANOTRON_MEMORY, TORCHTITAN_MEMORY


def fit(problem: Problem, runs: Sequence[Run]) -> dict[tuple[str, str], float]:
    """Each family of plans weighs the same, over its noise, and an outlier pulls little."""
    runs = list(filter(problem.uses, runs))
    start, least, most = np.array(list(problem.constants.values())).T
    sizes = Counter(run.family for run in runs)
    weight = np.array([1 / sizes[run.family] for run in runs])
    noise = np.array([0.15 if run.model.experts > 1 else 0.04 for run in runs])

    def values(logs: np.ndarray) -> dict[tuple[str, str], float]:
        """The logarithms count from 1, since the solver's steps are relative."""
        return dict(zip(problem.constants, (start * np.exp(logs - 1)).tolist(), strict=True))

    def residuals(logs: np.ndarray) -> np.ndarray:
        errors = np.log([problem.ratio(run, values(logs)) for run in runs])
        robust = np.sign(errors) * np.sqrt(2 * weight * (np.hypot(1, errors / noise) - 1))
        return np.concatenate([robust, PULL * (logs - 1) / math.log(2)])

    bounds = 1 + np.log(least / start), 1 + np.log(most / start)
    found = least_squares(residuals, np.ones(len(start)), bounds=bounds, diff_step=0.01, ftol=3e-3)
    return {name: float(f"{value:.3g}") for name, value in values(found.x).items()}


def held_out(problem: Problem, runs: Sequence[Run]) -> dict[Run, float]:
    """Predicted over measured, each from a fit that had no plan of its family."""
    runs = list(filter(problem.uses, runs))
    families, ratios = sorted({run.family for run in runs}), {}
    for fold in (families[i::FOLDS] for i in range(FOLDS)):
        constants = fit(problem, [run for run in runs if run.family not in fold])
        ratios |= {run: problem.ratio(run, constants) for run in runs if run.family in fold}
    return ratios
