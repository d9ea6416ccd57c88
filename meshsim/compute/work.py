"""Counting what a kernel asks of a device, in seconds at the data sheet's rates.

Nothing here is fitted. timing.py weighs these counts with the device's constants.
"""

import math
from typing import NamedTuple, TypeAlias

from meshsim.compute.dtypes import BITS, rate_of
from meshsim.compute.kernels import Attention, Kernel, Matmul
from meshsim.errors import TopologyError
from meshsim.topology import DeviceType
from meshsim.topology.device import device_memo

TILE = 128  # a multiprocessor computes this many rows and columns of a result at a time
FEWEST_ROWS = 64  # of one tensor-core instruction
QUERY_TILE = 64  # attention takes queries in blocks of this many
SPLIT_DEPTH = 4096  # past this, libraries split a tile's sum among the idle multiprocessors

# FlashAttention-2 (Dao, 2023) reaches 73% of an A100's peak forward, and 63% backward.
BACKWARD_COST = (5 / 2) * (73 / 63)


class MatmulWork(NamedTuple):
    products: float  # of the matrices, padded to whole tiles
    one_tile: float  # the time of a tile in the last wave
    outputs: float  # one 16-bit FLOP for each element of the result
    traffic: float
    quantising: float  # one pass over the activations: read in 16 bits, and written in fewer
    halvings: float  # of the dtype's width, below 16 bits
    on_vector_units: bool


class AttentionWork(NamedTuple):
    products: float  # of one score: with its key, and with its value
    one_flop: float  # in 16 bits
    scores: float  # a count, as are the next two, with a backward pass counted as more of them
    tile_scores: float  # those of a tile in the last wave
    queries: float
    traffic: float
    query_traffic: float  # one pass over the queries and the outputs
    halvings: float


class MemoryWork(NamedTuple):
    traffic: float


KernelWork: TypeAlias = MatmulWork | AttentionWork | MemoryWork


class _Units(NamedTuple):
    """The arithmetic units that a device uses for one dtype."""

    flop: float  # the seconds of one FLOP
    flop_16: float  # and of one in 16 bits, which work besides the products is measured in
    halvings: float
    vector: bool


_UNUSED = _Units(0.0, 0.0, 0.0, False)  # a kernel with no FLOPs needs no rate


def _units(dtype: str, device: DeviceType) -> _Units:
    units: _Units | None = device_memo(device).get(dtype)
    if units is None:
        rate = rate_of(dtype, device)
        bits = BITS[rate.dtype]
        units = device_memo(device)[dtype] = _Units(
            flop=1 / rate.peak,
            flop_16=1 / rate_of("bfloat16", device).peak,
            halvings=max(math.log2(16 / bits), 0.0),
            vector=bits >= 32 and rate.dtype != "tfloat32",
        )
    return units


def memory_seconds(nbytes: float, device: DeviceType) -> float:
    """The time to move so many bytes at the peak bandwidth."""
    if device.memory_bandwidth:
        return nbytes / device.memory_bandwidth
    if nbytes:
        raise TopologyError(
            f"the device type {device.name!r} lists no memory bandwidth, so memory traffic has no "
            "time. Use hardware(...), or a DeviceType with memory_bandwidth='2TB/s' or the like."
        )
    return 0.0


def arithmetic_seconds(op: Kernel, device: DeviceType) -> float:
    """The time of a kernel's FLOPs at the peak rate."""
    if isinstance(op, Matmul | Attention) and (flops := op.flops):
        return flops * _units(op.dtype, device).flop
    return 0.0


def _padded(extent: int) -> int:
    """Rounded up to whole tiles. Thin matrices get narrower tiles, in powers of two."""
    tile = TILE if extent >= TILE else 1 << (extent - 1).bit_length()
    return -(-extent // tile) * tile


def _unsplit(depth: int) -> float:
    """The part of a sum that one tile has to run through alone. It levels off at SPLIT_DEPTH."""
    return depth / (1 + depth / SPLIT_DEPTH)


def _matmul_work(op: Matmul, device: DeviceType) -> MatmulWork:
    m, n, k, batch = op.m, op.n, op.k, op.batch
    has_flops = 0 not in (m, n, k, batch)
    flop, flop_16, halvings, vector = _units(op.dtype, device) if has_flops else _UNUSED
    rows = max(m, FEWEST_ROWS) if m else 0
    outputs = batch * _padded(rows) * _padded(n)
    size = BITS[op.dtype] / 8
    nbytes = batch * ((m * k + k * n) * size + m * n * max(size, 2))  # results have 16 bits or more
    quantising = 0.0
    if halvings and not op.quantised:
        quantising = memory_seconds(batch * m * k * (2 + size), device)
    products = 2 * outputs * k * flop
    one_tile = 2 * TILE**2 * _unsplit(k) * min(flop, flop_16)  # slow dtypes take smaller tiles
    traffic = memory_seconds(nbytes, device)
    return MatmulWork(products, one_tile, outputs * flop_16, traffic, quantising, halvings, vector)


def _attention_work(op: Attention, device: DeviceType) -> AttentionWork:
    scores = op.batch * op.heads * op._scores
    keys = op._keys
    flop, flop_16, halvings, _ = _units(op.dtype, device) if scores and op.head_dim else _UNUSED
    queries = op.batch * op.heads * op.seq
    # The queries that share keys fill a tile together. When decoding, most of it stays empty.
    caches = op.batch * op.kv_heads
    cost = BACKWARD_COST if op.backward else 1.0
    copies = 2 if op.backward else 1  # each tensor, and its gradient
    size = BITS[op.dtype] / 8
    query_bytes = copies * 2 * queries * op.head_dim * max(size, 2)
    cache_bytes = copies * 2 * caches * keys * op.head_dim * size
    return AttentionWork(
        products=4 * op.head_dim * flop,
        one_flop=flop_16,
        scores=cost * max(scores, caches * QUERY_TILE * keys),
        tile_scores=cost * QUERY_TILE * _unsplit(op._reach),
        queries=cost * max(queries, caches * QUERY_TILE),
        traffic=memory_seconds(query_bytes + cache_bytes, device),
        query_traffic=memory_seconds(query_bytes, device),
        halvings=halvings,
    )


def work_of(op: Kernel, device: DeviceType) -> KernelWork:
    if isinstance(op, Matmul):
        return _matmul_work(op, device)
    if isinstance(op, Attention):
        return _attention_work(op, device)
    return MemoryWork(memory_seconds(op.nbytes, device))
