"""The formula for a kernel's time:

    launch + preparation + overlapped(arithmetic, memory)

It uses plain operators only, so that `calibrate` can pass it arrays of work in place of floats.
"""

from typing import TypeAlias

from meshsim.compute.kernels import Attention, Kernel
from meshsim.compute.work import (
    AttentionWork,
    KernelWork,
    MatmulWork,
    arithmetic_seconds,
    memory_seconds,
    work_of,
)
from meshsim.topology import DeviceType
from meshsim.topology.device import fit_of
from meshsim.topology.kernel_fit import Constants

# The seconds of launch, preparation, arithmetic and memory. Preparation is memory traffic that
# must end before the arithmetic starts. It is a plain tuple, since planners make very many.
Terms: TypeAlias = tuple[float, float, float, float]

# Since Hopper, which also brought float8, tensor cores reach their peak only by asynchronous
# instructions. FlashAttention-2 has none, and gets this share of an H100's (Shah et al., 2024).
_PORTABLE_EFFICIENCY = 0.35


def overlapped(first: float, second: float) -> float:
    """Two things at once: the longer if they differ much, and 26% more if they are equal."""
    total: float = (first**3 + second**3) ** (1 / 3)
    return total


def _matmul(work: MatmulWork, c: Constants) -> Terms:
    narrow = c.narrow_efficiency**work.halvings  # its scales must be read and applied too
    # A flag is a factor of 0 or 1 here, since `if` cannot take an array.
    efficiency = narrow * (
        c.vector_efficiency * work.on_vector_units
        + c.matmul_efficiency * (1 - work.on_vector_units)
    )
    products = work.products + c.idle_tiles * work.one_tile
    # Quantising takes two more kernels: one finds the scale, and one casts.
    launch = c.matmul_launch * (1 + 2 * (work.quantising > 0))
    preparation = c.prepare_passes * work.quantising
    arithmetic = products / efficiency + c.output_flops * work.outputs
    return launch, preparation, arithmetic, work.traffic / (narrow * c.operand_efficiency)


def _attention(work: AttentionWork, c: Constants) -> Terms:
    # Attention is measured to lose twice over in a narrow dtype: it narrows its scores too.
    efficiency = c.attention_efficiency * c.narrow_efficiency ** (2 * work.halvings)
    one_score = overlapped(work.products / efficiency, c.softmax_flops * work.one_flop)
    scores = work.scores + c.idle_tiles * work.tile_scores
    preparation = c.prepare_passes * work.query_traffic
    arithmetic = scores * one_score + c.query_flops * work.queries * work.one_flop
    return c.attention_launch, preparation, arithmetic, work.traffic / c.memory_efficiency


def fitted_terms(work: KernelWork, c: Constants) -> Terms:
    if isinstance(work, MatmulWork):
        return _matmul(work, c)
    if isinstance(work, AttentionWork):
        return _attention(work, c)
    return c.launch, 0.0, 0.0, work.traffic / c.memory_efficiency


def total(terms: Terms) -> float:
    launch, preparation, arithmetic, memory = terms
    return launch + preparation + overlapped(arithmetic, memory)


def terms_of(op: Kernel, device: DeviceType, sustained: bool) -> Terms:
    if (fit := fit_of(device)) is None:
        return 0.0, 0.0, arithmetic_seconds(op, device), memory_seconds(op.nbytes, device)
    c = fit.constants
    if isinstance(op, Attention) and op.portable and "float8_e4m3fn" in device.flops:
        c = c._replace(attention_efficiency=min(c.attention_efficiency, _PORTABLE_EFFICIENCY))
    launch, preparation, arithmetic, memory = fitted_terms(work_of(op, device), c)
    if sustained:
        arithmetic /= c.sustained
    return launch, preparation, arithmetic, memory


def seconds(op: Kernel, device_type: DeviceType, sustained: bool = False) -> float:
    """The time alone, with no checks of the arguments. An ideal device overlaps perfectly."""
    terms = terms_of(op, device_type, sustained)
    return max(terms) if fit_of(device_type) is None else total(terms)
