"""Published serving runs: reading them, predicting them, and fitting each engine's constants."""

import csv
import dataclasses
import functools
import math
from collections import Counter
from collections.abc import Hashable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from scipy.optimize import least_squares

import meshsim as ms
from meshsim.inference import Parallelism, Serving, Software, serve
from meshsim.inference.pool import Pool
from meshsim.inference.steady import ClosedLoop, Figures

STATIC = ("argonne", "amd_vllm")  # one batch from end to end: never fitted
ENGINES = {"trtllm": "trtllm", "tensorrt-llm": "trtllm", "vllm": "vllm", "sglang": "sglang"}

# Each constant has a start, a least value and a most. The first set is fitted to tpot.
OF_TPOT = {
    "step_time": (5e-4, 1e-5, 1e-2),
    "kernel_gap": (1e-6, 1e-8, 2e-5),
    "routing_gap": (2e-5, 1e-6, 3e-4),
    "matmul_factor": (1, 0.85, 2),
    "expert_factor": (1, 0.3, 3),
    "prefill_share": (0.8, 0.1, 1),
}
OF_TTFT = {"request_time": (2e-2, 1e-3, 0.5), "host_time": (4e-5, 5e-6, 5e-4)}
NOISE, PULL = 0.1, 0.3


class Run(NamedTuple):
    source: str
    config: str
    hardware: str
    engine: str
    dtype: str
    serving: Serving  # as predicted with the constants that ship
    lengths: tuple[int, int]
    ttft: float | None
    tpot: float | None
    tokens_per_second: float | None

    @property
    def kind(self) -> str:
        return "experts" if self.serving.model.experts > 1 else "dense"

    @property
    def family(self) -> Hashable:
        """Runs that are held out together."""
        return self.config, self.hardware, self.dtype

    @property
    def is_quiet(self) -> bool:
        """Whether so few requests are in flight that there is little queueing."""
        return self.serving.concurrency <= 4


_model = functools.cache(ms.models.model)
_machine = functools.cache(ms.hardware)


def read_run(row: Mapping[str, str], configs: Path) -> Run:
    def number(key: str, unit: float = 1) -> float | None:
        return float(row[key]) * unit if row[key] else None

    tp, pp, ep, gpus = (int(row[key] or 1) for key in ("tp", "pp", "ep", "n_gpus"))
    name = row["hardware"].replace("a100-40gb-x4", "dgx-a100-40gb")
    topology = _machine(name, -(-gpus // _machine(name).size))
    engine, dtype = ENGINES[row["engine"].split()[0].lower()], row["dtype"] or "bfloat16"
    lengths = int(row["input_len"]), int(row["output_len"])
    job = (
        _model(configs / row["hf_config"]),
        Parallelism(gpus // (tp * pp), tp, pp, ep=ep),
        topology,
    )
    found = serve(*job, *lengths, int(row["concurrency"]), dtype, row["kv_dtype"] or None, engine)
    measured = number("ttft_ms", 1e-3), number("tpot_ms", 1e-3), number("output_tokens_per_s")
    config = row["hf_config"].removesuffix(".json")
    return Run(row["source"], config, row["hardware"], engine, dtype, found, lengths, *measured)


def read_runs(path: str, configs: str) -> list[Run]:
    with open(path, newline="", encoding="utf-8-sig") as file:
        return [read_run(row, Path(configs)) for row in csv.DictReader(file)]


def figures(run: Run, software: Software) -> Figures:
    """By the search's prices, which equal the engine's on one stage."""
    known = run.serving._loop.pool
    service = dataclasses.replace(known.service, software=software)
    vars(service)["allocation"] = known.service.allocation
    pool = Pool(service, known.plan, known.ranks.allocation)
    return ClosedLoop(pool, run.serving.concurrency).screened()


def _fit(runs: Sequence[Run], software: Software, constants: Mapping, what: str) -> Software:
    """Each family weighs the same, and an outlier pulls little."""
    start, least, most = np.array(list(constants.values())).T
    sizes = Counter(run.family for run in runs)
    weight = np.array([10 / sizes[run.family] for run in runs])

    def changed(logs: np.ndarray) -> Software:
        """The logarithms count from 1, since the solver's steps are relative."""
        values = np.clip(start * np.exp(logs - 1), least, most).tolist()
        return dataclasses.replace(software, **dict(zip(constants, values, strict=True)))

    def residuals(logs: np.ndarray) -> np.ndarray:
        tried = changed(logs)
        errors = np.log([getattr(figures(r, tried), what) / getattr(r, what) for r in runs])
        robust = np.sign(errors) * np.sqrt(2 * weight * (np.hypot(1, errors / NOISE) - 1))
        return np.concatenate([robust, PULL * (logs - 1) / math.log(2)])

    bounds = 1 + np.log(least / start), 1 + np.log(most / start)
    return changed(
        least_squares(residuals, np.ones(len(start)), bounds=bounds, diff_step=0.01, ftol=3e-3).x
    )


def fit(runs: Sequence[Run], engine: str) -> Software:
    """To the closed loops that fit in memory. ttft is fitted up to 16 requests, to have enough."""
    runs = [r for r in runs if r.engine == engine and r.source not in STATIC and r.serving.fits]
    software = _fit(runs, Software.named(engine), OF_TPOT, "tpot")
    return _fit([r for r in runs if r.serving.concurrency <= 16], software, OF_TTFT, "ttft")
