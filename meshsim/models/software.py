"""Software: everything about a framework or an engine that changes a step's time or its memory."""

import numbers
from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass, fields
from functools import partial
from statistics import NormalDist

from meshsim.compute.kernels import flag
from meshsim.errors import ShardingError, unknown, whole_number
from meshsim.models.parallelism import overlapped_axes
from meshsim.models.transformer import Transformer
from meshsim.schedules.registry import find_algorithm
from meshsim.topology import DeviceType
from meshsim.topology.device import fit_origin
from meshsim.units import Quantity, parse_size, parse_time
from meshsim.workloads.actions import checked_interference

_GRADIENT_BYTES = {"bfloat16": 2, "float16": 2, "float32": 4}
_CHOICES = {
    "gradient_dtype": tuple(_GRADIENT_BYTES),
    "selective": ("attention", "matmuls"),
    "follows": ("megatron", "torchtitan", "nanotron", None),
}
_RANGES = {
    "spread": (0, 1),
    "elementwise_traffic": (0, 100),
    "quantising_traffic": (0, 100),
    "activation_factor": (0, 100),
    "logit_bytes": (4, 100),
    "matmul_factor": (0.01, 100),
    "expert_factor": (0.01, 100),
    "prefill_share": (0, 1),
}
_TIMES = (
    *("host_time", "routing_time", "expert_time"),
    *("step_time", "request_time", "kernel_gap", "routing_gap"),
)


@dataclass(frozen=True)
class Software:
    """A training framework or a serving engine, by all that changes time or memory.

    The defaults are Megatron Core's and, from `step_time` on, vLLM's. `named` gives the others. Of
    the fields before `step_time`, serving reads `elementwise_traffic`, `quantising_traffic`,
    `host_time`, `sends_once`, `tp_across_nodes` and `overhead`. A time is in seconds and a size in
    bytes, or either is text with a unit.

    Args:
        name: What reports call it.
        flash_attention: Whether attention is fused. A plan may overrule this.
        overlap: The axes whose communication runs beside compute. True is all, and False none. A
            plan may overrule this.
        gradient_dtype: What gradients are accumulated and reduced in.
        fused_accumulation: Whether the matmul that makes a weight's gradient also adds it to the
            total.
        elementwise_traffic: The time of its norms, activations and loss, over that of a
            well-written kernel for each. Fusing them with their neighbours takes it below 1.
        bucket_size: The least size of the gradients that are gathered into one overlapped
            reduction.
        host_time: The time that the host needs to issue a kernel or a collective.
        spread: The standard deviation of speed among replicas, as a share. All of them wait for the
            slowest.
        tp_across_nodes: The algorithm that NCCL runs for tp between nodes. None is its own choice.
        interference: The share of its speed that compute loses beside communication. None is the
            device's, which holds for libraries that run on its own cores, as NCCL does.
        follows: Whose rules say which plans it runs: "megatron", "torchtitan", "nanotron" or None.
        portable_attention: Whether its fused attention is FlashAttention-2, untuned for later
            chips.
        quantising_traffic: As `elementwise_traffic`, for the casts to 8 or 4 bits.
        routing_time: The further time that the host needs in each pass of a layer of experts.
        expert_time: The same for each of the device's experts, which it launches one by one.
        sends_once: Whether a token goes to a node once, however many of its experts are there.
        selective: What selective recomputation redoes: "attention", or half of the "matmuls".
        keeps_norms: Whether the outputs of norms are saved. If not, they are worked out again.
        activation_factor: The memory that saved activations take, over the bytes that they need.
        logit_bytes: The most bytes that the loss holds at once for each logit.
        sharded_copy: Whether ZeRO 3 keeps its shard of the weights in 16 bits as well as in
            float32.
        gathers_once: Whether, in a pipeline, ZeRO 2 and 3 keep whole weights and gradients for a
            step.
        gradient_copy: Whether it keeps gradients in 16 bits beside their sums.
        overhead: The size that its allocator and its libraries' workspaces take in any job.
        step_time: The time between two steps of decoding, to schedule and to sample.
        request_time: The time before a prefill starts, to take a request in and tokenise it.
        kernel_gap: The time that each kernel adds in a CUDA graph, which is all that a small one
            pays for its launch.
        routing_gap: The time of the small kernels that sort a layer's tokens by expert.
        matmul_factor: The time of its dense matmuls, over their estimates. None of them goes below
            what the data sheet allows.
        expert_factor: The same for the matmuls of its experts.
        prefill_tokens: The most tokens of several prompts that it prefills together.
        prefill_share: How much of the other requests' prefills falls between a request's tokens.
            The rest comes before its first.
        small_all_reduce: The algorithm of its own all-reduce, which it runs inside an NVLink domain
            wherever that is quicker than NCCL's choice. None is NCCL alone.

    Raises:
        ShardingError: If a value is out of range.
        FormatError: If a time or a size cannot be read.
        ScheduleError: If `small_all_reduce` is no algorithm.
        WorkloadError: If `interference` is not from 0 to below 1.

    Example:
        >>> Software("mine", gradient_dtype="bfloat16", overlap="dp").overlap
        ('dp',)
    """

    name: str = "custom"
    _: KW_ONLY
    flash_attention: bool = True
    # Hiding the all-to-all of ep takes a schedule of its own, so it is not done unless asked for.
    overlap: Sequence[str] | bool = ("pp", "dp", "cp", "tp")
    gradient_dtype: str = "float32"
    fused_accumulation: bool = True
    elementwise_traffic: float = 0.799
    bucket_size: Quantity = 160_000_000  # Megatron's 40 million parameters
    host_time: Quantity = 20e-6
    # Korthikanti et al. (2022) took their 530B model from one replica to eight, and lost this much
    # beyond the price of the all-reduce.
    spread: float = 0.02
    # The tree that NCCL's own tests would pick is almost twice as quick as measured steps allow.
    tp_across_nodes: str | None = "ring"
    interference: float | None = None
    follows: str | None = "megatron"
    portable_attention: bool = False
    quantising_traffic: float = 0.799
    routing_time: Quantity = 2.7e-3
    expert_time: Quantity = 116e-6
    sends_once: bool = True
    selective: str = "attention"
    keeps_norms: bool = False
    activation_factor: float = 1.0
    logit_bytes: float = 6.0
    sharded_copy: bool = True
    gathers_once: bool = False
    gradient_copy: bool = False
    overhead: Quantity = "1GiB"
    step_time: Quantity = 110e-6
    request_time: Quantity = 2.33e-3
    kernel_gap: Quantity = 1.11e-6
    routing_gap: Quantity = 23.5e-6
    matmul_factor: float = 0.966
    expert_factor: float = 0.653
    prefill_tokens: int = 8192
    prefill_share: float = 0.992
    small_all_reduce: str | None = "direct"

    def __post_init__(self) -> None:
        for name, choices in _CHOICES.items():
            if getattr(self, name) not in choices:
                raise ShardingError(unknown(name, getattr(self, name), choices))
        for name, (low, high) in _RANGES.items():
            value = getattr(self, name)
            if not (isinstance(value, numbers.Real) and low <= float(value) <= high):
                raise ShardingError(f"{name} must be a number from {low} to {high}, not {value!r}.")
        if self.interference is not None:
            checked_interference(self.interference)
        if self.small_all_reduce is not None:
            find_algorithm(self.small_all_reduce, "all_reduce")
        known = self.__dict__
        known["prefill_tokens"] = whole_number(self.prefill_tokens, "prefill_tokens", ShardingError)
        known.update(name=str(self.name), overlap=overlapped_axes(self.overlap) or ())
        for each in fields(self):
            if each.type is bool:
                known[each.name] = flag(known[each.name], each.name, ShardingError)
        known.update({name: parse_size(known[name]) for name in ("bucket_size", "overhead")})
        known.update({name: parse_time(known[name]) for name in _TIMES})

    @classmethod
    def named(cls, name: str) -> "Software":
        """Get a framework or an engine that is built in, to use or to change.

        Args:
            name: "megatron-2021", "megatron-core", "torchtitan" or "nanotron", for training; or
                "trtllm", "vllm" or "sglang", for serving.

        Returns:
            Its settings, some of which are fitted to published runs.

        Raises:
            ShardingError: If the name is unknown.

        Example:
            >>> Software.named("nanotron").overlap
            ('dp',)
        """
        return _among(name, _FRAMEWORKS + ENGINES, "software")


# benchmarks/fit_training.py prints the figures that are fitted. docs/software.md says which.
_FRAMEWORKS = (
    Software(
        "megatron-2021",
        flash_attention=False,
        overlap=False,
        gradient_dtype="float16",
        fused_accumulation=False,
        elementwise_traffic=1.05,
        quantising_traffic=1,
        spread=0.042,
        sends_once=False,
        keeps_norms=True,
    ),
    Software("megatron-core"),
    Software(
        "torchtitan",
        overlap=("pp", "dp", "cp"),
        fused_accumulation=False,
        bucket_size=0,
        follows="torchtitan",
        portable_attention=True,
        selective="matmuls",
        keeps_norms=True,
        elementwise_traffic=1.84,
        quantising_traffic=0.854,
        logit_bytes=14.2,
        overhead="1.23GB",
        sharded_copy=False,
        gathers_once=True,
    ),
    Software(
        "nanotron",
        overlap=("dp",),
        fused_accumulation=False,
        bucket_size="25MiB",
        follows="nanotron",
        portable_attention=True,
        sends_once=False,
        keeps_norms=True,
        elementwise_traffic=1,
        host_time=212e-6,
        quantising_traffic=1,
        activation_factor=1.58,
        logit_bytes=12.6,
        overhead="981MB",
        gradient_copy=True,
    ),
)

_engine = partial(
    Software,
    follows=None,
    elementwise_traffic=1,
    quantising_traffic=1,
    overhead="2GiB",
)
# benchmarks/inference_accuracy.py prints the figures that are fitted.
ENGINES = (
    _engine(
        "trtllm",
        step_time=78.3e-6,
        request_time=50.9e-3,
        host_time=65.9e-6,
        kernel_gap=0.666e-6,
        routing_gap=11.7e-6,
        matmul_factor=0.894,
        expert_factor=0.775,
        prefill_share=0.997,
    ),
    _engine("vllm", host_time=39e-6),
    _engine(
        "sglang",
        step_time=1.09e-3,
        request_time=0.164,
        host_time=71.2e-6,
        kernel_gap=0.332e-6,
        routing_gap=38.8e-6,
        matmul_factor=0.852,
        expert_factor=0.787,
        prefill_share=0.54,
    ),
)

_SINCE_HOPPER = ("h100", "h200", "gh200", "b200", "gb200", "mi300x")


def software_for(given: Software | str | None, model: Transformer, device: DeviceType) -> Software:
    """With none given, take that of the published runs: for GPT before the H100, that of 2021."""
    if given is None:
        is_recent = (fit_origin(device) or device.name) in _SINCE_HOPPER or "tpu" in device.name
        given = "megatron-core" if model.gated or is_recent else "megatron-2021"
    return _among(given, _FRAMEWORKS, "training software")


def engine_for(given: Software | str | None) -> Software:
    return _among("vllm" if given is None else given, ENGINES, "serving engine")


def _among(given: Software | str, choices: Sequence[Software], what: str) -> Software:
    if isinstance(given, Software):
        return given
    for each in choices:
        if each.name == given:
            return each
    raise ShardingError(unknown(what, given, [each.name for each in choices]))


def overlapped(software: Software) -> tuple[str, ...]:
    """The axes whose transfers run beside compute."""
    assert isinstance(software.overlap, tuple)
    return software.overlap


def gradient_itemsize(software: Software) -> int:
    return _GRADIENT_BYTES[software.gradient_dtype]


def slowest_pace(software: Software, replicas: int) -> float:
    """How long the slowest of so many takes, where one alone takes 1.

    This is Blom's approximation to the expected maximum of normal samples.

    >>> [round(slowest_pace(Software(), n), 3) for n in (1, 8, 512)]
    [1.0, 1.029, 1.061]
    """
    return 1 + software.spread * NormalDist().inv_cdf((replicas - 0.375) / (replicas + 0.25))
