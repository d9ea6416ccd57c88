"""Published steps of recent models: reading them, and predicting them."""

import csv
import dataclasses
import functools
from collections import defaultdict
from collections.abc import Hashable, Mapping
from pathlib import Path
from typing import NamedTuple

import meshsim as ms
from meshsim.training import Parallelism, Software, Step, Transformer, rules, step
from meshsim.training.job import Job
from meshsim.training.memory import screened_memory
from meshsim.training.program import StepProgram
from meshsim.training.screening import Screen

GRAND_TETON = Path(__file__).with_name("grand-teton.yaml")
NVIDIA = ("megatron_bridge", "dgxc_25.01", "moe_modelzoo")  # its runs of Megatron Core

# The nearest software, by the start of a source's name. Any other takes "megatron-core".
_SOFTWARE = {"torchtitan": "torchtitan", "llm_foundry": "torchtitan", "ultrascale": "nanotron"}
_ZERO = {"zero0": 0, "zero2": 2, "fsdp": 3, "hsdp128": 3}
_RECOMPUTE = {"full": "full", "selective_op": "selective"}

# Constants by name, for a device or a piece of software by name.
Constants = Mapping[tuple[str, str], float]

_ROUTES: dict[Hashable, dict] = defaultdict(dict)


class Run(NamedTuple):
    source: str
    config: str
    model: Transformer
    plan: Parallelism
    topology: ms.Topology
    batch: int
    seq: int
    software: str
    dtype: str
    time: float  # measured
    memory: float | None  # measured
    assumed: bool  # the source leaves out its microbatch

    @property
    def device(self) -> str:
        return self.topology.device_type(0).name

    @property
    def job(self) -> Hashable:
        """Runs that differ only in their release have the same."""
        return self[1:9]

    @property
    def family(self) -> Hashable:
        """Runs that are held out together: one plan in any release, dtype, batch or width of dp."""
        return self.config, self.device, *(getattr(self.plan, x) for x in ("tp", "pp", "cp", "ep"))


@functools.cache
def cluster(name: str, gpus: int) -> ms.Topology:
    if name == "gb200-nvl72":  # such jobs take 64 GPUs of each rack
        return ms.hardware(name, gpus // 4 if gpus <= 64 else 18 * -(-gpus // 64))
    return ms.hardware(GRAND_TETON if name == "h100-grand-teton" else name, -(-gpus // 8))


_model = functools.cache(ms.models.model)


def read_run(row: Mapping[str, str], configs: Path) -> Run:
    """Where a row is silent: ZeRO 1, no recomputation, and sequence parallelism if tp > 1."""
    sizes = {key: int(row[key] or 1) for key in ("dp", "tp", "pp", "cp", "ep", "microbatch")}
    plan = Parallelism(
        **sizes,
        interleave=int(row["interleave"] or 1),
        zero=_ZERO.get(row["zero_fsdp"], 1),
        replicas=sizes["dp"] // 128 if row["zero_fsdp"] == "hsdp128" else 1,
        recompute=_RECOMPUTE.get(row["recompute"], "none"),
        sequence_parallel=sizes["tp"] > 1,
    )
    source = row["source"]
    return Run(
        source,
        row["hf_config"].removesuffix(".json"),
        _model(configs / row["hf_config"]),
        plan,
        cluster(row["hardware"], int(row["n_gpus"])),
        int(row["global_batch"]),
        int(row["seq"]),
        next((v for k, v in _SOFTWARE.items() if source.startswith(k)), "megatron-core"),
        row["dtype"] or "float8",  # the notes of the one release that is silent imply it
        float(row["step_time_s"]),
        float(row["peak_memory_gib"]) * 2**30 if row["peak_memory_gib"] else None,
        not row["microbatch"],
    )


def read_runs(path: str, configs: str) -> tuple[list[Run], int]:
    """The runs, and how many more there are whose config or plan is refused."""
    runs, refused = [], 0
    with open(path, newline="", encoding="utf-8-sig") as file:
        for row in csv.DictReader(file):
            try:
                run = read_run(row, Path(configs))
                rules.require(_job(run, {}), run.plan)
                runs.append(run)
            except (ms.FormatError, ms.ShardingError):
                refused += 1
    return runs, refused


def _changes(constants: Constants, owner: str) -> dict[str, float]:
    return {name: value for (whose, name), value in constants.items() if whose == owner}


def _job(run: Run, constants: Constants) -> Job:
    software = dataclasses.replace(
        Software.named(run.software), **_changes(constants, run.software)
    )
    job = Job(run.model, run.topology, run.batch, run.seq, software, run.dtype)
    job.device = job.device._with_constants(**_changes(constants, run.device))
    job.routes = _ROUTES[run.job]
    return job


_STEPS: dict[Hashable, Step] = {}


def predict(run: Run) -> Step:
    """With the constants that ship."""
    if run.job not in _STEPS:
        job = run.model, run.plan, run.topology, run.batch, run.seq, run.software, run.dtype
        _STEPS[run.job] = step(*job)
    return _STEPS[run.job]


def screened(run: Run, constants: Constants) -> float:
    """The search's bound on the time. It is quick, and follows the engine's as constants change."""
    job = _job(run, constants)
    return Screen(job, [run.plan]).bounds(StepProgram(job, run.plan))[0][0]


def memory(run: Run, constants: Constants) -> int:
    return screened_memory(_job(run, constants), run.plan).total
