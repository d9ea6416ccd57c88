"""Which kernel of `meshsim.compute` each of torch's operators is."""

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias

import torch
from torch import Tensor

from meshsim.compute import Attention, Matmul, MemoryBound
from meshsim.compute.kernels import Kernel
from meshsim.interop.torch.internals.dispatch import Operator, schema_of, tree_leaves
from meshsim.runtime.ranks import LocalAction
from meshsim.workloads.actions import Compute
from meshsim.workloads.steps import NO_MODEL

Named: TypeAlias = Mapping[str, Any]  # the arguments of a call


def _words(text: str) -> frozenset[str]:
    return frozenset(text.split())


# Names are without the underscores at their ends, and without "foreach_".
_UNINITIALISED = _words("""
    empty empty_like empty_strided empty_permuted new_empty new_empty_strided resize resize_as
""")
_FILLS = _words("""
    fill zero zeros ones full zeros_like ones_like full_like new_zeros new_ones new_full eye arange
    linspace scalar_tensor normal uniform bernoulli random exponential rand randn randint rand_like
    randn_like randint_like
""")
# These touch only as much of their first argument as they pick out of it, or put into it.
_GATHERS = _words("embedding index index_select gather take nll_loss_forward nll_loss_backward")
_SCATTERS = _words(
    "index_put index_put_impl index_add index_copy scatter scatter_add scatter_reduce"
)
# A compiler makes one kernel of a chain of these, and of those tagged as pointwise or reductions.
_FUSIBLE = _FILLS | _words("""
    copy to_copy clone cat stack where masked_fill tril triu flip roll repeat constant_pad_nd
    native_dropout native_dropout_backward softmax log_softmax safe_softmax softmax_backward_data
    log_softmax_backward_data native_layer_norm native_layer_norm_backward fused_rms_norm
    fused_rms_norm_backward slice_backward select_backward gelu gelu_backward silu_backward
    threshold_backward leaky_relu leaky_relu_backward mse_loss mse_loss_backward nll_loss_forward
    nll_loss_backward complex floor_divide linalg_vector_norm
""")
_STREAMING = (
    _GATHERS
    | _SCATTERS
    | _words("""
    embedding_dense_backward split_with_sizes_copy chunk_cat fused_adam fused_adamw fused_sgd
    amp_foreach_non_finite_check_and_unscale amp_update_scale native_batch_norm native_group_norm
    native_batch_norm_backward native_group_norm_backward equal local_scalar_dense
    batch_norm_stats batch_norm_gather_stats_with_counts batch_norm_elemt batch_norm_backward_reduce
    batch_norm_backward_elemt
""")
)


def _stem(op: Operator) -> str:
    return schema_of(op).name.strip("_").removeprefix("foreach_")


@functools.cache
def is_fusible(op: Operator) -> bool:
    by_tag = {torch.Tag.pointwise, torch.Tag.reduction} & set(op.tags)
    return "foreach" not in schema_of(op).name and bool(by_tag or _stem(op) in _FUSIBLE)


def nbytes(tensor: Tensor) -> int:
    """What is broadcast is read once."""
    if tensor.layout != torch.strided:
        return tensor.numel() * tensor.itemsize
    sizes = (
        n if stride else min(n, 1) for n, stride in zip(tensor.shape, tensor.stride(), strict=True)
    )
    return math.prod(sizes) * tensor.itemsize


def tensors_in(value: Any) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(value) if isinstance(leaf, Tensor)]


def traffic(op: Operator, named: Named, result: Any) -> tuple[list[int], int]:
    """The bytes that are read of each tensor among the arguments, and those that are written."""
    schema = schema_of(op)
    stem = _stem(op)
    # A fused optimizer declares that it writes the gradients, but does so only to unscale them.
    changed = [
        name for name in schema.written if name != "grads" or not stem.startswith("fused_adam")
    ]
    outputs = tensors_in([named.get(name) for name in changed] or result)
    written = sum(map(nbytes, outputs))
    reads = []
    for name, value in named.items():
        is_first = name == schema.arguments[0]
        is_target = name in changed and (not is_first or stem in (*_FILLS, "copy"))
        is_unread = (is_first and stem in _FILLS) or (is_target and not stem.startswith("fused"))
        reads += [0 if is_unread else nbytes(tensor) for tensor in tensors_in(value)]
    if stem == "nll_loss_backward":
        reads[1] = 0  # it needs only the shape of the scores
    elif stem in _GATHERS:
        reads[0] = min(reads[0], max(written, *reads[1:]))
    elif stem in _SCATTERS and schema.written:
        reads[0] = written = min(written, max(reads[1:]))
    return reads, written


def _dtype(tensor: Tensor, allows_tf32: bool) -> str:
    name = str(tensor.dtype).removeprefix("torch.").removesuffix("_x2")
    return "tfloat32" if name == "float32" and allows_tf32 else name


def uses_tf32() -> bool:
    return bool(torch.backends.cuda.matmul.fp32_precision == "tf32")


def _product(left: str, right: str) -> Callable[[Named, Any], list[Kernel]]:
    def kernels(named: Named, result: Any) -> list[Kernel]:
        a, b = named[left], named[right]
        *batch, m, k = a.shape if a.ndim > 1 else (1, *a.shape)
        n = b.shape[-1] if b.ndim > 1 else 1
        return [Matmul(m, n, k, _dtype(a, uses_tf32()), math.prod(batch))]

    return kernels


def _grouped_product(named: Named, result: Tensor) -> list[Kernel]:
    """The groups are taken to be of one size, so that the price needs no values."""
    a = named["self"]
    b = named["mat2"]
    offsets = named.get("offs")
    groups = len(a if offsets is None else offsets)
    m, k = a.shape[-2:]
    n = b.shape[-1]
    if a.ndim == b.ndim == 2:
        k = -(-k // groups)
    elif a.ndim != b.ndim:
        m, n = (-(-m // groups), n) if a.ndim == 2 else (m, -(-n // groups))
    return [Matmul(m, n, k, _dtype(a, uses_tf32()), groups)]


def _convolution(named: Named, result: Any) -> list[Kernel]:
    """As the product that it is equivalent to: a row for each position, and a column a filter."""
    weight = named["weight"]
    groups = named["groups"]
    image = named["input"] if named["transposed"] else named.get("grad_output", result)
    m = image.numel() // image.shape[1]
    n = len(weight) // groups
    k = math.prod(weight.shape[1:])
    dtype = _dtype(weight, torch.backends.cudnn.conv.fp32_precision == "tf32")  # type: ignore[attr-defined]
    if "output_mask" not in named:
        return [Matmul(m, n, k, dtype, groups)]
    gradients = Matmul(m, k, n, dtype, groups), Matmul(n, k, m, dtype, groups)
    return [each for each, wanted in zip(gradients, named["output_mask"], strict=False) if wanted]


def _attention(portable: bool, named: Named, result: Any) -> list[Kernel]:
    batch, heads, seq, width = named["query"].shape
    _, kv_heads, kv_seq, _ = named["key"].shape
    causal = bool(named.get("is_causal"))
    dtype = _dtype(named["query"], False)
    shape = batch, heads, seq, width, kv_heads, kv_seq
    return [Attention(*shape, causal, None, dtype, "out" in named, portable)]


_ARITHMETIC: dict[str, Callable[[Named, Any], list[Kernel]]] = {
    **dict.fromkeys(("mm", "bmm", "scaled_mm", "int_mm"), _product("self", "mat2")),
    **dict.fromkeys(("addmm", "addmm_activation"), _product("mat1", "mat2")),
    **dict.fromkeys(("baddbmm", "addbmm"), _product("batch1", "batch2")),
    "mv": _product("self", "vec"),
    "addmv": _product("mat", "vec"),
    "dot": _product("self", "tensor"),
    **dict.fromkeys(("grouped_mm", "scaled_grouped_mm"), _grouped_product),
    **dict.fromkeys(("convolution", "convolution_backward"), _convolution),
    **{
        f"scaled_dot_product_{kind}_attention{way}": functools.partial(_attention, kind != "cudnn")
        for kind in ("flash", "efficient", "cudnn")
        for way in ("", "_backward")
    },
}


def work(kernels: Sequence[Kernel], name: str) -> LocalAction:
    """On a device that lists no rates it is free, so a script can run with no hardware named."""
    return LocalAction(
        Compute(tuple(kernels), sum(k.flops for k in kernels), optional=True), 1.0, name
    )


def work_of(op: Operator, named: Named, result: Any) -> LocalAction | None:
    """None if no kernel runs."""
    schema = schema_of(op)
    stem = _stem(op)
    name = schema.name if schema.namespace == "aten" else f"{schema.namespace}::{schema.name}"
    if stem in _ARITHMETIC and schema.namespace == "aten":
        return work(_ARITHMETIC[stem](named, result), name)
    reads, written = traffic(op, named, result)
    if stem in _UNINITIALISED or not sum(reads) + written:
        return None
    has_model = is_fusible(op) or stem in _STREAMING or "foreach" in schema.name
    return work([MemoryBound(sum(reads) + written)], name if has_model else name + NO_MODEL)
