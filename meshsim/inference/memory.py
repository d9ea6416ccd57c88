"""What a serving device holds: weights, a cache for each request, and room to work in."""

import math
from dataclasses import dataclass

from meshsim.compute.dtypes import BITS
from meshsim.inference.service import Service
from meshsim.models.amounts import Amounts
from meshsim.models.attention_blocks import LatentAttention, LinearAttention
from meshsim.models.blocks import Experts, Layer
from meshsim.models.operations import FLOAT, HALF
from meshsim.models.parallelism import Parallelism, expert_tp_of
from meshsim.models.transformer import dense_parameters, distinct_layers, expert_parameters

_SCALED_TOGETHER = 32  # below 8 bits, so many weights share a scale of one byte


@dataclass(frozen=True)
class Memory(Amounts):
    """The bytes that a serving device holds, by kind, as attributes and as a mapping.

    Attributes:
        weights: The device's share of the parameters.
        kv_cache: The keys and values of every request at its full length, and the states of linear
            attention.
        workspace: The activations of a prefill, and the engine's overhead.

    Example:
        >>> Memory(weights=5, kv_cache=3, workspace=1).total
        9
    """

    weights: int
    kv_cache: int
    workspace: int


def _itemsize(dtype: str) -> float:
    return BITS[dtype] / 8 + (BITS[dtype] < 8) / _SCALED_TOGETHER


def weight_bytes(service: Service, plan: Parallelism, layer: Layer) -> int:
    """Of one layer on one device. Its router, norms and biases keep 16 bits."""
    model = service.model
    mlp = layer.mlp
    matrices = layer.attention.matrices(model.hidden, plan.tp)
    routed = 0
    if isinstance(mlp, Experts):
        _router, *shared = mlp.matrices(model.hidden, plan.tp)
        matrices += tuple(shared)
        routed = mlp.count // plan.ep * expert_parameters(model, layer, expert_tp_of(plan))
    else:
        matrices += mlp.matrices(model.hidden, plan.tp)
    dense = sum(each.inputs * each.outputs for each in matrices)
    narrow = dense * _itemsize(service.dense_dtype) + routed * _itemsize(service.dtype)
    return math.ceil(narrow) + HALF * (dense_parameters(model, layer, plan.tp) - dense)


def cache_bytes(service: Service, plan: Parallelism, layer: Layer, tokens: int) -> int:
    """Of one layer on one device, for one request of so many tokens."""
    block = layer.attention
    if isinstance(block, LinearAttention):
        return FLOAT * block.state(plan.tp) + HALF * (block.taps - 1) * block.channels(plan.tp)
    if isinstance(block, LatentAttention):  # all heads need it, so each device of tp has a copy
        elements = tokens * (block.kv_rank + block.rope_dim)
    else:
        kept = min(tokens, block.window or tokens)
        elements = kept * 2 * block.local_kv_heads(plan.tp) * block.head_dim
    return -(-elements * BITS[service.kv_dtype] // 8)


def workspace_bytes(service: Service, plan: Parallelism) -> int:
    """A layer's input, its norm and its result, and the widest of what it works out on the way."""
    model = service.model
    widths = []
    for layer in distinct_layers(model):
        matrices = layer.attention.matrices(model.hidden, plan.tp)
        widths += [each.outputs for each in matrices + layer.mlp.matrices(model.hidden, plan.tp)]
        if isinstance(layer.mlp, Experts):
            up = layer.mlp.expert.matrices(model.hidden, expert_tp_of(plan))[0]
            widths.append(layer.mlp.top_k * (up.inputs + up.outputs))
    activations = HALF * service.software.prefill_tokens * (3 * model.hidden + max(widths))
    return activations + int(service.software.overhead)
