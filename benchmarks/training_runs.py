"""Published training steps: reading them, predicting them, and fitting constants to them."""

import csv
import dataclasses
import functools
import math
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
from scipy.optimize import minimize

import meshsim as ms
from meshsim.training import Parallelism, Software, Step, Transformer, search, step
from meshsim.training.job import Job
from meshsim.training.program import StepProgram
from meshsim.training.screening import Screen

MEGATRON_VOCAB = 51200  # where a GPT run gives none
LLAMA = "llama3_table4"  # its schedule is its own, and its count of FLOPs unstated

SOFTWARE = {"a100": "megatron-2021", "h100": "megatron-core"}


class Constants(NamedTuple):
    """What only whole steps can show: one of the device's, and two of its software's."""

    sustained: float
    elementwise_traffic: float
    spread: float


# A fit starts from these, and is drawn gently back to them. Korthikanti et al. (2022) took their
# 530B model from one replica to eight, and lost what a spread of 2% would cost.
START = Constants(0.9, 1.25, 0.02)
PULL = 0.01

_ROUTES: dict["Run", dict] = defaultdict(dict)


class Run(NamedTuple):
    source: str
    model: Transformer
    plan: Parallelism
    topology: ms.Topology
    batch: int
    seq: int
    time: float  # measured
    tuned: bool  # the source gives no microbatch or interleaving, so take the best

    @property
    def device(self) -> str:
        return self.topology.device_type(0).name


@functools.cache
def cluster(gpu: str, gpus: int, nics: int) -> ms.Topology:
    return ms.hardware(f"dgx-{gpu[:4].lower()}", nodes=gpus // 8, nics_per_node=nics)


def read_run(row: Mapping[str, str]) -> Run:
    def number(key: str, default: int | None = None) -> int | None:
        return int(row[key]) if row[key] else default

    llama, hopper = row["source"] == LLAMA, row["gpu"].startswith("H100")
    batch, seq, gpus = (int(row[key]) for key in ("global_batch", "seq", "n_gpus"))
    sizes = [number(key) for key in ("layers", "hidden", "heads", "kv_heads", "ffn")]
    vocab = number("vocab", 128256 if llama else MEGATRON_VOCAB)
    model = Transformer(*sizes, vocab=vocab, gated=llama, name=row["model"])
    axes = {key: number(key, 1) for key in ("dp", "tp", "pp", "cp")}
    plan = Parallelism(
        **axes,
        microbatch=number("microbatch", 1),
        interleave=number("interleave", (model.layers + 2) // axes["pp"] if llama else 1),
        zero=2 if llama else int(hopper),
        recompute=row["recompute"] or "none",
        sequence_parallel=number("seq_parallel", hopper),
    )
    if row["step_time_s"]:
        time = float(row["step_time_s"])
    else:
        flops = model.flops_per_token(seq)
        if row["flops_convention"].startswith("hardware"):  # the layers' forward pass counts twice
            flops += (flops - 6 * model.hidden * model.vocab) // 3
        time = flops * batch * seq / gpus / (float(row["tflops_per_gpu"]) * 1e12)
    topology = cluster(row["gpu"], gpus, 4 if row["source"].startswith("vtrain") else 8)
    tuned = not (llama or row["microbatch"])
    return Run(row["source"], model, plan, topology, batch, seq, time, tuned)


def read_runs(path: str) -> list[Run]:
    with open(path, newline="", encoding="utf-8-sig") as file:
        return [read_run(row) for row in csv.DictReader(file)]


def _with(run: Run, constants: Constants) -> tuple[ms.topology.DeviceType, Software]:
    changes = constants._asdict()
    device = run.topology.device_type(0)._with_constants(sustained=changes.pop("sustained"))
    return device, dataclasses.replace(Software.named(SOFTWARE[run.device]), **changes)


@functools.cache
def predict(run: Run, constants: Constants | None = None) -> Step:
    """With the constants that ship, unless others are given."""
    topology, software = run.topology, Software.named(SOFTWARE[run.device])
    if constants:
        device, software = _with(run, constants)
        network = dataclasses.replace(topology._network, device_types=(device,))
        topology = topology._with(network=network)
    if not run.tuned:
        return step(run.model, run.plan, topology, run.batch, run.seq, software)
    given = vars(run.plan) | {"microbatch": None, "interleave": None}
    job = run.model, topology, run.batch, run.seq
    return search(*job, progress=False, software=software, **given)[0]


def screened(run: Run, constants: Constants) -> float:
    """A fit needs thousands of times. The screen gives them, with the routes that are known."""
    plan, (device, software) = predict(run, START).plan, _with(run, constants)
    job = Job(run.model, run.topology, run.batch, run.seq, software)
    job.device, job.routes = device, _ROUTES[run]
    return Screen(job, [plan]).bounds(StepProgram(job, plan))[0][0]


def fit(runs: Sequence[Run]) -> Constants:
    """For runs on one device type. Each source weighs the same, and an outlier pulls little."""
    start, names = START, Constants._fields
    engine = {run: predict(run, start).time / screened(run, start) for run in runs}
    rows = Counter(run.source for run in runs)

    def scaled(logs: np.ndarray) -> Constants:
        values = (
            float(f"{getattr(start, n) * f:.3g}") for n, f in zip(names, np.exp(logs), strict=True)
        )
        return start._replace(**dict(zip(names, values, strict=True)))

    def loss(logs: np.ndarray) -> float:
        constants = scaled(logs)
        errors = (math.log(engine[run] * screened(run, constants) / run.time) for run in runs)
        return PULL * logs @ logs + sum(
            math.hypot(error, 0.03) / rows[run.source]
            for error, run in zip(errors, runs, strict=True)
        )

    simplex = np.vstack([np.zeros(len(names)), 0.1 * np.eye(len(names))])
    options = {"initial_simplex": simplex, "xatol": 1e-3, "fatol": 1e-6}
    # No load is faster than a burst, and no kernel moves less than it must.
    bounds = (
        (None, -math.log(start.sustained)),
        (-math.log(start.elementwise_traffic), None),
        (None, None),
    )
    return scaled(
        minimize(loss, simplex[0], method="Nelder-Mead", bounds=bounds, options=options).x
    )
