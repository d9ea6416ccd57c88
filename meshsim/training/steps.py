"""`step`: the predicted time and memory of one training step."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from fractions import Fraction
from functools import cached_property
from typing import TYPE_CHECKING, Any, TypeVar

from numpy.typing import ArrayLike, DTypeLike

from meshsim.errors import ShardingError
from meshsim.models import catalogue
from meshsim.models.parallelism import AXES, Parallelism
from meshsim.models.placement import Ranks
from meshsim.models.software import Software
from meshsim.models.transformer import Transformer
from meshsim.sharding import Mesh
from meshsim.support.display import picture
from meshsim.topology import Topology
from meshsim.topology.parts import memo_of
from meshsim.training import reports, rules
from meshsim.training.job import Job
from meshsim.training.memory import WORKSPACE, Memory, memory_of
from meshsim.training.program import StepProgram
from meshsim.training.workload import operations_in, workload_of
from meshsim.units import format_size, format_time
from meshsim.workloads.activity import COMPUTE, HOST, IDLE
from meshsim.workloads.program import MAX_OPERATIONS
from meshsim.workloads.traces import Trace, outcome_of, predict

Amount = TypeVar("Amount", int, float)

_INNERMOST_FIRST = AXES[::-1]
_MOST_STAGES_LISTED = 32
_MOST_TASKS_KEPT = 2**19


@dataclass(frozen=True, repr=False)
class Step:
    """One predicted training step, as `step` and `search` return it.

    Attributes:
        plan: How the model and the batch are split over the devices.
        time: The predicted seconds, from the first forward pass to the end of the optimizer's
            update.
        memory: That of the fullest device, at its peak.
    """

    plan: Parallelism
    time: float
    memory: Memory
    _job: Job

    @classmethod
    def _untimed(cls, plan: Parallelism, bound: float, memory: Memory, job: Job) -> "Step":
        """One that the engine times only when its `time` is read."""
        step = object.__new__(cls)
        step.__dict__.update(plan=plan, memory=memory, _job=job, _bound=bound)
        return step

    def _screened(self) -> "Step | None":
        """If it is still untimed, the same with its bound for a time."""
        known = vars(self)
        return None if "time" in known else Step(self.plan, known["_bound"], self.memory, self._job)

    if not TYPE_CHECKING:  # which would take any name to be an attribute

        def __getattr__(self, name: str) -> float:
            if name != "time":
                raise AttributeError(f"a Step has no attribute {name!r}", name=name, obj=self)
            return self.__dict__.setdefault(name, step_of(self._job, self.plan).time)

    @property
    def model(self) -> Transformer:
        """The model that is trained."""
        return self._job.model

    @property
    def software(self) -> Software:
        """What it was predicted for, with the plan's own choices of attention and overlap."""
        return self._job.software

    @property
    def mesh(self) -> Mesh:
        """The plan's axes on its devices. `groups("ep")` works even where ep is not an axis."""
        return Ranks(self.plan, self._job.allocation, self.software).mesh()

    @property
    def dtype(self) -> str:
        """That of the matmuls with the layers' weights."""
        return self._job.dtype

    @property
    def capacity(self) -> int:
        """The bytes of memory that one device has."""
        return self._job.capacity

    @property
    def fits(self) -> bool:
        """Whether the fullest device has room for its peak."""
        return self.memory.total <= self.capacity

    @property
    def tokens_per_second(self) -> float:
        """The tokens that all devices together train on in a second."""
        return self._job.batch * self._job.seq / self.time

    @property
    def mfu(self) -> float:
        """The model's own FLOPs, as a share of the peak of the plan's devices in its `dtype`.

        Of attention, only the scores that the causal mask leaves count.
        """
        flops = self.model.flops_per_token(self._job.seq, causal=True) * self.tokens_per_second
        return flops / (self.plan.devices * self._job.peak)

    @property
    def stage_layers(self) -> tuple[int, ...]:
        """How many layers each pipeline stage has."""
        return tuple(self._job.pipeline(self.plan).stage_layers)

    @property
    def breakdown(self) -> dict[str, float]:
        """The seconds of the busiest stage, which add up to `time`.

        They go to "compute", at the pace of the slowest replica; to the communication that is not
        hidden along "tp", "cp", "ep", "dp" and "pp", or that slows the compute beside it; and to
        the "bubble", in which it waits for other stages.
        """
        return dict(self._breakdown)

    @property
    def bytes_moved(self) -> dict[str, int]:
        """By axis, the payload that all devices together receive from other devices."""
        return _measure(self._job, self.plan, _bytes_by_axis, self._kept)

    @cached_property
    def trace(self) -> Trace:
        """Every stage's compute, collectives and memory, in time. It is kept once asked for."""
        if (count := operations_in(StepProgram(self._job, self.plan))) > MAX_OPERATIONS:
            raise ShardingError(
                f"the trace would hold about {count:,} operations, and the limit is "
                f"{MAX_OPERATIONS:,}. Trace a smaller batch, or use `breakdown` and `bytes_moved`."
            )
        return _trace(self._job, self.plan)

    @property
    def basis(self) -> str:
        """What the prediction rests on, and which parts of it no measurement backs."""
        basis = reports.basis(self._job, self.plan)
        if operations_in(StepProgram(self._job, self.plan)) > MAX_OPERATIONS:
            return f"extended from fewer microbatches; {basis}"
        return basis

    def explain(self) -> str:
        """Say where the time and the memory go.

        Returns:
            Lines of text, to print.
        """
        job = self._job
        plan = self.plan
        layers = self.stage_layers
        mesh = ", ".join(f"{axis}={size}" for axis, size in self.mesh.shape.items())
        verdict = "fits" if self.fits else "does not fit"
        rows = [
            ("plan", str(plan)),
            ("mesh", f"{mesh}, on {plan.devices:,} of {job.topology.size:,} devices"),
            ("software", reports.software(job)),
        ]
        if plan.pp > 1:
            if plan.pp <= _MOST_STAGES_LISTED:
                dealt = " ".join(map(str, layers))
            else:
                dealt = " or ".join(map(str, sorted(set(layers))))
            rows.append(("layers by stage", dealt))
        rate = f"MFU {self.mfu:.1%}, {self.tokens_per_second:,.0f} tokens a second"
        rows.append(("predicted time", f"{format_time(self.time)}: {rate}"))
        for what, seconds in self.breakdown.items():
            if seconds:
                rows.append((f"  {what}", f"{format_time(seconds):<10}{seconds / self.time:6.1%}"))
        held = f"{format_size(self.memory.total)} of {format_size(self.capacity)}"
        rows.append(("memory", f"{held}: it {verdict}"))
        rows += [(f"  {kind}", format_size(nbytes)) for kind, nbytes in self.memory.items()]
        at_peak = _measure(job, plan, _allocations, self._kept)
        rows += [(f"    {name}", format_size(at_peak[name])) for name in WORKSPACE if at_peak[name]]
        rows.append(("rests on", self.basis))
        return "\n".join(
            [reports.job_title(job), *(f"  {title:<17}{text}" for title, text in rows)]
        )

    @cached_property
    def _breakdown(self) -> dict[str, float]:
        return _measure(self._job, self.plan, _breakdown, self._kept)

    @property
    def _kept(self) -> Trace | None:
        return vars(self).get("trace")

    def _asdict(self) -> dict[str, Any]:
        """Its row in a table."""
        figures = ("time", "mfu", "tokens_per_second")
        return {name: getattr(self, name) for name in figures} | {
            "memory": self.memory.total,
            "fits": self.fits,
        }

    def __reduce__(self) -> tuple[Any, ...]:
        return Step, (self.plan, self.time, self.memory, self._job)

    def _repr_png_(self) -> bytes:
        return picture("breakdown", self)

    def __str__(self) -> str:
        return self.explain()

    def __repr__(self) -> str:
        return (
            f"<Step of {self.model.name}: predicted {format_time(self.time)}, MFU {self.mfu:.1%}, "
            f"{format_size(self.memory.total)}{'' if self.fits else ' (does not fit)'}, "
            f"by {self.plan}>"
        )


def step(
    model: catalogue.ModelLike,
    plan: Parallelism,
    topology: Topology,
    batch: int,
    seq: int,
    software: Software | str | None = None,
    dtype: DTypeLike = "bfloat16",
    ranks: ArrayLike | None = None,
    imbalance: float = 1.0,
) -> Step:
    """Predict the time and the memory of one training step.

    A plan that does not fit in memory is still priced, and so is one that the software would
    refuse.

    Args:
        model: A Transformer, or anything that `model` takes.
        plan: How the model and the batch are split over the devices.
        topology: The cluster.
        batch: The sequences of one step, on all devices together.
        seq: The tokens of each sequence.
        software: A Software or the name of one. None is "megatron-2021" for a GPT on a device
            before the H100, as in the published runs, and otherwise "megatron-core".
        dtype: That of the matmuls with the layers' weights: of 16 bits, "float8" or "float4".
        ranks: A device for each place in the plan's mesh. With None, the plan takes the first
            devices that keep its groups of tp and ep inside NVLink domains.
        imbalance: The tokens that the fullest device of ep gets, over the mean. With 1, the router
            is perfectly even.

    Returns:
        The time and the memory, with their breakdown and their trace.

    Raises:
        ShardingError: If the plan makes no sense for the model, the batch or the cluster. It names
            the nearest that does.
        TopologyError: If the devices do not state their memory, its bandwidth and their FLOP/s.
        FormatError: If the model cannot be found or read.
        WorkloadError: If the dtype is unknown.

    Example:
        >>> from meshsim import hardware
        >>> s = step("llama3-70b", Parallelism(dp=8), hardware("dgx-h100"), batch=8, seq=4096)
        >>> s.fits, s.memory.weights
        (False, 141107412992)
    """
    if not isinstance(plan, Parallelism):
        raise ShardingError(f"plan must be a Parallelism, such as Parallelism(dp=8), not {plan!r}.")
    job = Job(catalogue.model(model), topology, batch, seq, software, dtype, ranks, imbalance)
    return step_of(job.under(plan), plan)


def step_of(job: Job, plan: Parallelism) -> Step:
    """Have the engine play one plan of a job."""
    rules.require(job, plan)
    found = _measure(job, plan, lambda trace: {"time": trace.time, **_allocations(trace)})
    time = found.pop("time")
    return Step(plan, time, memory_of({name: int(n) for name, n in found.items()}), job)


def time_of(job: Job, plan: Parallelism) -> float:
    """The same, for a search, which has checked the plan and knows its memory."""
    return _measure(job, plan, lambda trace: {"time": trace.time})["time"]


def _allocations(trace: Trace) -> dict[str, int]:
    """What the fullest device holds at its peak, by name."""
    nothing = dict.fromkeys([*Memory.__annotations__, *WORKSPACE], 0)
    return nothing | outcome_of(trace).memory.at_peak()


def _trace(job: Job, plan: Parallelism) -> Trace:
    """The latest is kept unless it is large, since its breakdown or itself is often wanted next."""
    key, trace = memo_of(job.topology).pop(Step, (None, None))
    if key != (job, plan):
        trace = predict(workload_of(StepProgram(job, plan)), job.topology)
    assert isinstance(trace, Trace)
    if len(outcome_of(trace).run.end) <= _MOST_TASKS_KEPT:
        memo_of(job.topology)[Step] = (job, plan), trace
    return trace


def _measure(
    job: Job,
    plan: Parallelism,
    figures: Callable[[Trace], Mapping[str, Amount]],
    trace: Trace | None = None,
) -> dict[str, Amount]:
    """Figures of a step's trace. Past the engine's limit, they are extended from two short ones."""
    if (operations := operations_in(StepProgram(job, plan))) <= MAX_OPERATIONS:
        return dict(figures(trace or _trace(job, plan)))
    # Once the pipeline is full, each further round of microbatches adds the same.
    microbatches = job.microbatches(plan)
    rounds = max(1, microbatches // plan.pp)
    size = microbatches // rounds if plan.interleave > 1 else plan.pp
    rounds, left = divmod(microbatches, size)
    few = max(2, rounds * MAX_OPERATIONS // operations // 32)
    batches = ((n * size + left) * plan.dp * plan.microbatch for n in (few, 2 * few))
    short, longer = (figures(_trace(job._with(batch, job.software), plan)) for batch in batches)
    more = Fraction(rounds - 2 * few, few)
    return {name: type(x)(x + more * (x - short[name])) for name, x in longer.items()}


def _bytes_by_axis(trace: Trace) -> dict[str, int]:
    moved = outcome_of(trace).activities.bytes_by_purpose()
    return {axis: moved[axis] for axis in _INNERMOST_FIRST}


def _breakdown(trace: Trace) -> dict[str, float]:
    activities = outcome_of(trace).activities
    busiest = max(range(activities.run.priced.symmetry.kinds), key=activities.work)
    spent, lost = activities.spending(busiest, _INNERMOST_FIRST)
    by_axis = {axis: spent[axis] + lost[axis] for axis in _INNERMOST_FIRST}
    return {"compute": spent[COMPUTE] + spent[HOST], **by_axis, "bubble": spent[IDLE]}
