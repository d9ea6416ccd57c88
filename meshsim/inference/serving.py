"""`serve`: the predicted latency, throughput and memory of serving under one plan."""

from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from numpy.typing import ArrayLike, DTypeLike

from meshsim.errors import ShardingError, whole_number
from meshsim.inference import reports, workloads
from meshsim.inference.memory import Memory
from meshsim.inference.pool import Pool
from meshsim.inference.service import MAX_CONCURRENCY, Service, service_of
from meshsim.inference.steady import ClosedLoop
from meshsim.inference.timing import traced
from meshsim.models import catalogue
from meshsim.models.allocation import Allocation
from meshsim.models.parallelism import Parallelism
from meshsim.models.software import Software
from meshsim.models.transformer import Transformer
from meshsim.topology import Topology
from meshsim.units import format_size, format_time
from meshsim.workloads.traces import Trace, outcome_of, predict

LIMITS = ("weights", "cache", "arithmetic", "communication")


@dataclass(frozen=True, repr=False)
class Serving:
    """The predicted steady state of serving under one plan, as `serve` returns it.

    Attributes:
        plan: How the model is split over the devices that decode.
        concurrency: The requests in flight on all the devices together.
        ttft: The seconds to a request's first token.
        tpot: The seconds to each later one, the other requests' prefills included.
        tokens_per_second: The output tokens of all the devices together.
        memory: That of the fullest device.
    """

    plan: Parallelism
    concurrency: int
    ttft: float
    tpot: float
    tokens_per_second: float
    memory: Memory
    _loop: ClosedLoop = field(compare=False)

    @property
    def _service(self) -> Service:
        return self._loop.pool.service

    @property
    def model(self) -> Transformer:
        """The model that is served."""
        return self._service.model

    @property
    def software(self) -> Software:
        """The engine that it was predicted for."""
        return self._service.software

    @property
    def devices(self) -> int:
        """How many it takes, those that only prefill included."""
        separate = self._loop.separate
        return self.plan.devices + (separate.plan.devices if separate else 0)

    @property
    def tokens_per_second_per_gpu(self) -> float:
        """The output tokens of all the devices, over the number of `devices`."""
        return self.tokens_per_second / self.devices

    @property
    def tokens_per_second_per_user(self) -> float:
        """How fast one answer arrives, once its tokens have begun."""
        return 1 / self.tpot

    @property
    def capacity(self) -> int:
        """The bytes of memory that one device has."""
        return self._service.allocation.capacity

    @property
    def fits(self) -> bool:
        """Whether the fullest device has room for all that it must hold."""
        return self.memory.total <= self.capacity

    @property
    def max_concurrency(self) -> int:
        """The most requests that fit, each at its full length. It is 0 if not even one does."""
        loop = self._loop
        service = self._service
        most = self.plan.dp * loop.pool.room(service.input_len + service.output_len)
        if loop.separate:
            room = loop.separate.room(service.input_len)
            if room < max(1, self.software.prefill_tokens // service.input_len):
                return min(most, loop.separate.plan.dp * room)
        return most

    @cached_property
    def prefill(self) -> Trace:
        """One batch of prompts on each replica and, to separate devices, its cache's transfer."""
        return _prefill(self._loop)

    @cached_property
    def decode(self) -> Trace:
        """One token for each request of a microbatch, through every stage."""
        return _decode(self._loop)

    @property
    def transfer(self) -> float:
        """The seconds that sending the cache adds to a prefill. It is 0 on shared devices."""
        separate = self._loop.separate
        return traced(separate, self.prefill).transfer if separate else 0.0

    @property
    def breakdown(self) -> dict[str, float]:
        """The seconds of `decode`, which add up to its time.

        They go to reading the "weights" and the "cache"; to kernels whose "arithmetic" takes longer
        than that; to "communication"; and to the "overhead" of small kernels and of the engine.
        """
        spent = dict.fromkeys((*LIMITS, "overhead"), 0.0)
        for span in self.decode.critical_path:
            what = span.name if span.name in spent else "overhead"
            spent[span.kind if span.kind == "communication" else what] += span.end - span.start
        return spent

    @property
    def bound(self) -> str:
        """What limits a step of decoding: "weights", "cache", "arithmetic" or "communication"."""
        return max(LIMITS, key=self.breakdown.__getitem__)

    @property
    def basis(self) -> str:
        """What the prediction rests on, and which parts of it no measurement backs."""
        return reports.basis(self._loop, self.plan)

    def explain(self) -> str:
        """Say where the time and the memory go.

        Returns:
            Lines of text, to print.
        """
        separate = self._loop.separate
        step = self.decode.time
        where = f"on {self.plan.devices:,} of {self._service.topology.size:,} devices"
        user = f"{self.tokens_per_second_per_user:,.1f} tokens a second for each user"
        gpu = f"{self.tokens_per_second_per_gpu:,.0f} for each GPU"
        rows = [("plan", f"{self.plan}, {where}")]
        if separate:
            sent = f"its cache's transfer takes {format_time(self.transfer)}"
            rows.append(("prefill", f"{separate.plan}, on {separate.plan.devices:,} more; {sent}"))
        rows += [
            ("software", f"{self.software.name}, with the cache in {self._service.kv_dtype}"),
            ("concurrency", f"{self.concurrency:,}, and {self.max_concurrency:,} would fit"),
            ("predicted ttft", format_time(self.ttft)),
            ("predicted tpot", f"{format_time(self.tpot)}: {user}"),
            ("throughput", f"{self.tokens_per_second:,.0f} tokens a second: {gpu}"),
            ("a decoding step", f"{format_time(step)}, limited by {self.bound}"),
        ]
        for what, seconds in self.breakdown.items():
            if seconds:
                rows.append((f"  {what}", f"{format_time(seconds):<10}{seconds / step:6.1%}"))
        held = f"{format_size(self.memory.total)} of {format_size(self.capacity)}"
        rows.append(("memory", f"{held}: it {'fits' if self.fits else 'does not fit'}"))
        rows += [(f"  {kind}", format_size(nbytes)) for kind, nbytes in self.memory.items()]
        rows.append(("rests on", self.basis))
        return "\n".join([str(self._service), *(f"  {title:<17}{text}" for title, text in rows)])

    def _asdict(self) -> dict[str, Any]:
        """Its row in a table."""
        rates = (f"tokens_per_second{each}" for each in ("", "_per_gpu", "_per_user"))
        figures = {name: getattr(self, name) for name in ("ttft", "tpot", *rates)}
        return figures | {"memory": self.memory.total, "fits": self.fits}

    def __reduce__(self) -> tuple[Any, ...]:
        figures = self.ttft, self.tpot, self.tokens_per_second
        return Serving, (self.plan, self.concurrency, *figures, self.memory, self._loop)

    def __str__(self) -> str:
        return self.explain()

    def __repr__(self) -> str:
        return (
            f"<Serving of {self.model.name}: predicted ttft {format_time(self.ttft)}, tpot "
            f"{format_time(self.tpot)}, {self.tokens_per_second:,.0f} tokens a second, "
            f"{format_size(self.memory.total)}{'' if self.fits else ' (does not fit)'}, "
            f"for {self.concurrency:,} at once by {self.plan}>"
        )


def serve(
    model: catalogue.ModelLike,
    plan: Parallelism,
    topology: Topology,
    input_len: int,
    output_len: int,
    concurrency: int,
    dtype: DTypeLike = "bfloat16",
    kv_dtype: DTypeLike | None = None,
    software: Software | str | None = None,
    *,
    prefill_plan: Parallelism | None = None,
    ranks: ArrayLike | None = None,
) -> Serving:
    """Predict the steady state of serving `concurrency` requests at once.

    A point that does not fit in memory is still priced.

    Args:
        model: A Transformer, or anything that `model` takes.
        plan: Serving reads its `dp`, `tp`, `pp`, `ep`, `expert_tp` and `order`. The other fields
            are for training.
        topology: The cluster.
        input_len: The tokens of each request's prompt.
        output_len: The tokens of each answer.
        concurrency: The requests in flight on all the devices together.
        dtype: That of the weights. Below 8 bits, a model with experts has only those in it.
        kv_dtype: That of the cache. None is float8 where `dtype` has 8 bits or fewer, and otherwise
            `dtype`.
        software: A Software, or "trtllm", "vllm" or "sglang". None is "vllm".
        prefill_plan: If given, further devices prefill under it, and send each cache over the
            network. With None, the same devices prefill and decode.
        ranks: A device for each place in the plan's mesh, and then in that of `prefill_plan`. With
            None, the plan takes the first devices that suit it.

    Returns:
        The latencies, the throughput and the memory, with the traces that they come from.

    Raises:
        ShardingError: If the plan makes no sense for the model or the cluster. It names the nearest
            that does.
        TopologyError: If the devices do not state their memory, its bandwidth and their FLOP/s.
        FormatError: If the model cannot be found or read.
        WorkloadError: If a dtype is unknown.

    Example:
        >>> from meshsim import hardware
        >>> node = hardware("dgx-h100")
        >>> s = serve("llama3-70b", Parallelism(tp=4), node, 1024, 1024, concurrency=8)
        >>> s.fits, s.bound, s.memory.kv_cache == 8 * 2048 * 80 * 2 * 2 * 128 * 2
        (True, 'weights', True)
    """
    service = service_of(model, topology, input_len, output_len, dtype, kv_dtype, software)
    concurrency = whole_number(concurrency, "concurrency", ShardingError, 1, MAX_CONCURRENCY)
    allocation = Allocation(topology, ranks)
    if prefill_plan is None:
        loop = ClosedLoop(Pool(service, service.checked(plan, allocation), allocation), concurrency)
    else:
        loop = _apart(service, plan, prefill_plan, allocation, concurrency)
    prefill, decode = _prefill(loop), _decode(loop)
    figures = loop.figures(traced(loop.prefiller, prefill), traced(loop.pool, decode))
    fullest = max(decode, prefill, key=lambda trace: trace.peak_memory)
    memory = Memory(**outcome_of(fullest).memory.at_peak())
    found = Serving(plan, concurrency, *figures, memory, loop)
    vars(found).update(prefill=prefill, decode=decode)
    return found


def _apart(
    service: Service,
    plan: Parallelism,
    other: Parallelism,
    allocation: Allocation,
    concurrency: int,
) -> ClosedLoop:
    """Decoding takes its devices first, and prefill those that come next."""
    plan, other = (service.checked(each, service.allocation) for each in (plan, other))
    needed = plan.devices + other.devices
    count = len(allocation.devices)
    if needed > count or (allocation.chosen and needed < count):
        limit = "ranks lists" if allocation.chosen else f"{allocation.topology.name} has"
        raise ShardingError(
            f"decoding and prefill need {plan.devices:,} + {other.devices:,} = {needed:,} devices, "
            f"but {limit} {count:,}."
        )
    if allocation.chosen:
        first = Allocation(allocation.topology, allocation.devices[: plan.devices])
        pool = Pool(service, plan, first)
        second = Allocation(allocation.topology, allocation.devices[plan.devices :])
    else:
        pool = Pool(service, plan, allocation)
        second = allocation.without(pool.ranks.devices)
    return ClosedLoop(pool, concurrency, Pool(service, other, second))


def _prefill(loop: ClosedLoop) -> Trace:
    to = loop.pool if loop.separate else None
    workload = workloads.prefill(loop.prefiller, loop.prefilling, loop.held(True), to)
    return predict(workload, loop.pool.service.topology)


def _decode(loop: ClosedLoop) -> Trace:
    workload = workloads.decode(loop.pool, loop.decoding, loop.held(False))
    return predict(workload, loop.pool.service.topology)
