"""Software: everything about a training framework that changes a step's time or its memory."""

import numbers
from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass, fields
from statistics import NormalDist

from meshsim.compute.kernels import flag
from meshsim.errors import ShardingError, unknown
from meshsim.models.parallelism import overlapped_axes
from meshsim.models.transformer import Transformer
from meshsim.topology import DeviceType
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
}


@dataclass(frozen=True)
class Software:
    """A framework. The defaults are Megatron Core's, and `named` gives the others.

    >>> Software("mine", gradient_dtype="bfloat16", overlap="dp").overlap
    ('dp',)

    flash_attention: whether attention is fused. A plan may overrule this, and the next.
    overlap: the axes whose communication runs beside compute; True is all, and False none.
    gradient_dtype: what gradients are accumulated and reduced in.
    fused_accumulation: whether the matmul that makes a weight's gradient also adds it to the total.
    elementwise_traffic: the time of its norms, activations and loss, over that of a well-written
        kernel for each. Fusing them with their neighbours takes it below 1.
    bucket_size: the bytes of gradients that are gathered into one overlapped reduction, at least.
    host_time: the seconds that the host needs to issue a kernel or a collective.
    spread: the standard deviation of speed among replicas, all of which wait for the slowest.
    tp_across_nodes: the algorithm that NCCL runs for tp between nodes. None is its own choice.
    interference: the share of its speed that compute loses beside communication. None is the
        device's, which holds for libraries that run on its own cores, as NCCL does.
    follows: whose rules say which plans it runs: "megatron", "torchtitan", "nanotron" or None.
    portable_attention: whether its fused attention is FlashAttention-2, untuned for later chips.
    quantising_traffic: as elementwise_traffic, for the casts to 8 or 4 bits.
    routing_time: the further seconds that the host needs in each pass of a layer of experts.
    expert_time: and those for each of the device's experts, which it launches one by one.
    sends_once: whether a token goes to a node once, however many of its experts are there.
    selective: what selective recomputation redoes: "attention", or half of the "matmuls".
    keeps_norms: whether the outputs of norms are saved. If not, they are worked out again.
    activation_factor: the memory that saved activations take, over the bytes that they need.
    logit_bytes: the most bytes that the loss holds at once for each logit.
    sharded_copy: whether ZeRO 3 keeps its shard of the weights in 16 bits as well as in float32.
    gathers_once: whether, in a pipeline, ZeRO 2 and 3 keep whole weights and gradients for a step.
    gradient_copy: whether it keeps gradients in 16 bits beside their sums.
    overhead: the bytes that its allocator and its libraries' workspaces take in any job.

    Raises ShardingError for a value that is out of range.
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
        known = self.__dict__
        known.update(name=str(self.name), overlap=overlapped_axes(self.overlap) or ())
        for each in fields(self):
            if each.type is bool:
                known[each.name] = flag(known[each.name], each.name, ShardingError)
        known.update({name: parse_size(known[name]) for name in ("bucket_size", "overhead")})
        known.update(
            {name: parse_time(known[name]) for name in ("host_time", "routing_time", "expert_time")}
        )

    @classmethod
    def named(cls, name: str) -> "Software":
        """One of "megatron-2021", "megatron-core", "torchtitan" and "nanotron"."""
        for each in _NAMED:
            if each.name == name:
                return each
        raise ShardingError(unknown("software", name, [each.name for each in _NAMED]))

    @property
    def _overlap(self) -> tuple[str, ...]:
        assert isinstance(self.overlap, tuple)
        return self.overlap

    @property
    def _gradient_bytes(self) -> int:
        return _GRADIENT_BYTES[self.gradient_dtype]

    def _pace(self, replicas: int) -> float:
        """How long the slowest of so many takes, where one alone takes 1.

        This is Blom's approximation to the expected maximum of normal samples.

        >>> [round(Software()._pace(n), 3) for n in (1, 8, 512)]
        [1.0, 1.029, 1.061]
        """
        return 1 + self.spread * NormalDist().inv_cdf((replicas - 0.375) / (replicas + 0.25))


# benchmarks/fit_training.py prints the figures that are fitted. docs/software.md says which.
_NAMED = (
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

_SINCE_HOPPER = ("h100", "h200", "gh200", "b200", "gb200", "mi300x")


def software_for(given: Software | str | None, model: Transformer, device: DeviceType) -> Software:
    """With none given, take that of the published runs: for GPT before the H100, that of 2021."""
    if given is None:
        is_recent = (device._measured_on or device.name) in _SINCE_HOPPER or "tpu" in device.name
        given = "megatron-core" if model.gated or is_recent else "megatron-2021"
    return given if isinstance(given, Software) else Software.named(given)
