"""Where torch picks a fused kernel on a GPU and not on the CPU: attention, dropout and RMS norm.

The GPU's operator is chosen here too, so that the same tensors are kept for the backward pass, and
DTensor and selective checkpointing find the operator that they know. It is computed on the CPU.
"""

import contextlib
import math
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from meshsim.interop.torch.cuda.gpus import HOST, place_of
from meshsim.interop.torch.internals import dispatch
from meshsim.interop.torch.internals.dispatch import Operator, operator, schema_of, tree_map_only

_FUSED = [f"_scaled_dot_product_{kind}_attention" for kind in ("flash", "efficient", "cudnn")]
_FLASH, _EFFICIENT, _CUDNN = _FUSED
_ON_THE_CPU = f"{_FLASH}_for_cpu"
_WIDEST_HEAD = 256  # of FlashAttention


def _attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Any:
    backends: Any = torch.backends.cuda
    inputs = (query, key, value)
    is_narrow = query.itemsize == 2
    if any(x.ndim != 4 or x.dtype != query.dtype or not x.numel() for x in inputs):
        return NotImplemented
    sharing = query.shape[1] // key.shape[1]
    if len(query) != len(key) or (sharing != 1 and not enable_gqa):
        return NotImplemented
    is_plain = attn_mask is None and query.shape[3] == value.shape[3] <= _WIDEST_HEAD
    if is_plain and is_narrow and dispatch.prefers_cudnn_attention():
        return operator(_CUDNN)(*inputs, None, True, dropout_p, is_causal, scale=scale)[0]
    if is_plain and is_narrow and backends.flash_sdp_enabled():
        return operator(_FLASH)(*inputs, dropout_p, is_causal, scale=scale)[0]
    if attn_mask is not None and attn_mask.dtype == torch.bool:
        attn_mask = torch.where(attn_mask, attn_mask.new_zeros((), dtype=query.dtype), -math.inf)
    has_kernel = is_narrow or (query.dtype == torch.float32 and sharing == 1)
    if not (has_kernel and backends.mem_efficient_sdp_enabled()):
        unfused = operator("_scaled_dot_product_attention_math")
        return unfused(
            *inputs, attn_mask, dropout_p, is_causal, scale=scale, enable_gqa=enable_gqa
        )[0]
    if sharing > 1:
        inputs = query, key.repeat_interleave(sharing, 1), value.repeat_interleave(sharing, 1)
    if attn_mask is not None:
        attn_mask = attn_mask.to(query.dtype).expand(*query.shape[:3], key.shape[2])
    return operator(_EFFICIENT)(*inputs, attn_mask, True, dropout_p, is_causal, scale=scale)[0]


def _dropout(x: Tensor, p: float, train: bool) -> Any:
    return torch.native_dropout(x, p, train)[0] if train and 0 < p < 1 else NotImplemented


def _rms_norm(x: Tensor, shape: Any, weight: Tensor | None = None, eps: float | None = None) -> Any:
    if weight is not None and weight.dtype != x.dtype:
        return NotImplemented
    return operator("_fused_rms_norm")(x, shape, weight, eps)[0]


_CHOOSERS: dict[str, Callable[..., Any]] = {
    "scaled_dot_product_attention": _attention,
    "dropout": _dropout,
    "rms_norm": _rms_norm,
}


def composed(op: Operator, args: Any, kwargs: Any) -> Any:
    """Run an operator that is made of others, by those that its device would use."""
    choose = _CHOOSERS.get(schema_of(op).name)
    result = choose(*args, **kwargs) if choose and place_of(args[0]) != HOST else NotImplemented
    return dispatch.decomposed(op, args, kwargs) if result is NotImplemented else result


def histogram_of_integers(x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    """Routers count their experts' tokens so. The CPU's kernel takes only floats."""
    return torch.histc(x.float(), *args, **kwargs).to(x.dtype)


def _widened_product(a: Tensor, b: Tensor, out_dtype: torch.dtype) -> Tensor:
    return a.to(out_dtype) @ b.to(out_dtype)


def _weights(given: dict[str, Any], seed: Tensor) -> tuple[Tensor, Tensor, float]:
    """Attention's probabilities, the factor by which dropout multiplies each, and the scale."""
    query = given["query"].float()
    p = given.get("dropout_p", 0.0)
    scale = given.get("scale") or query.shape[-1] ** -0.5
    scores = query @ _for_each_head(given["key"], query).mT * scale
    if given.get("attn_bias") is not None:
        scores += given["attn_bias"]
    if given.get("is_causal"):
        scores.masked_fill_(torch.ones_like(scores, dtype=torch.bool).triu(1), -math.inf)
    generator = dispatch.Generator().manual_seed(int(seed.flatten()[0]))
    kept = torch.empty_like(scores).bernoulli_(1 - p, generator=generator) / ((1 - p) or 1)
    return scores.softmax(-1).nan_to_num(0.0), kept, scale


def _for_each_head(shared: Tensor, query: Tensor) -> Tensor:
    return shared.float().repeat_interleave(query.shape[1] // shared.shape[1], 1)


def _suits_the_cpus_kernel(given: dict[str, Any]) -> bool:
    inputs = [given[name] for name in ("query", "key", "value")]
    is_packed = all(x.stride(-1) == 1 and x.shape[-1] == inputs[0].shape[-1] for x in inputs)
    return is_packed and not given.get("dropout_p") and not given.get("grad_input_mask", [0])[-1]


def _forward(given: dict[str, Any], results: list[Any]) -> None:
    query, key, value = given["query"], given["key"], given["value"]
    if _suits_the_cpus_kernel(given):
        options = {"attn_mask": given.get("attn_bias"), "scale": given.get("scale")}
        causal = given.get("is_causal", False)
        out, logsumexp = operator(_ON_THE_CPU)(query, key, value, 0.0, causal, **options)
        results[1].flatten(2)[..., : query.shape[2]] = logsumexp
    else:
        seed = results[6 if len(results) > 4 else 2]
        if given.get("dropout_p"):
            seed.view(torch.int64).random_()
        weights, kept, _ = _weights(given, seed.view(torch.int64))
        out = weights * kept @ _for_each_head(value, query)
    results[0].copy_(out)


def _backward(given: dict[str, Any], results: list[Any]) -> None:
    grad, query, key, value = list(given.values())[:4]
    logsumexp = given["logsumexp"].flatten(2)[..., : query.shape[2]]
    if _suits_the_cpus_kernel(given) and logsumexp.any():
        options = {"attn_mask": given.get("attn_bias"), "scale": given.get("scale")}
        saved = given["out"], logsumexp, 0.0, given.get("is_causal", False)
        found = operator(f"{_ON_THE_CPU}_backward")(grad, query, key, value, *saved, **options)
    else:
        weights, kept, scale = _weights(given, given["philox_seed"].view(torch.int64))
        of_weights = grad.float() @ _for_each_head(value, query).mT * kept
        of_scores = weights * (of_weights - (of_weights * weights).sum(-1, keepdim=True))
        of_key = of_scores.mT @ query.float() * scale
        of_value = (weights * kept).mT @ grad.float()
        shared = (each.unflatten(1, (key.shape[1], -1)).sum(2) for each in (of_key, of_value))
        found = of_scores @ _for_each_head(key, query) * scale, *shared, of_scores
    for result, gradient in zip(results, found, strict=False):
        if result is not None:
            result.copy_(gradient)


def _rms_norm_backward(given: dict[str, Any], results: list[Any]) -> None:
    grad, x, shape, rstd, weight, _ = given.values()
    dims = list(range(-len(shape), 0))
    normed = x * rstd
    scaled = grad.to(normed.dtype) * (1 if weight is None else weight)
    of_x = rstd * (scaled - normed * (scaled * normed).mean(dims, keepdim=True))
    for result, gradient in zip(results, (of_x, (grad * normed).sum_to_size(shape)), strict=True):
        if result is not None:
            result.copy_(gradient)


def _laid_out_as_on_a_gpu(
    name: str, fill: Callable[[dict[str, Any], list[Any]], None], *args: Any, **kwargs: Any
) -> Sequence[Any]:
    def empty(like: Tensor, device: str) -> Tensor:
        return dispatch.empty_strided(like.shape, like.stride(), dtype=like.dtype, device=device)

    op = operator(name)
    outlines = op(*tree_map_only(Tensor, partial(empty, device="meta"), args), **kwargs)
    results = list(tree_map_only(Tensor, lambda like: empty(like, "cpu").zero_(), outlines))
    with torch.no_grad():
        fill(dict(zip(schema_of(op).arguments, args, strict=False)) | kwargs, results)
    return tuple(results)


@contextlib.contextmanager
def installed() -> Iterator[None]:
    def calling(way: Callable[..., Any], name: str) -> Callable[..., Any]:
        return lambda *args, **kwargs: way(operator(name), args, kwargs)

    fills = dict.fromkeys(_FUSED, _forward)
    fills |= {f"{name}_backward": _backward for name in fills}
    fills["_fused_rms_norm_backward"] = _rms_norm_backward
    kernels = {name: partial(_laid_out_as_on_a_gpu, name, fill) for name, fill in fills.items()}
    others = {"_fused_rms_norm": calling(dispatch.decomposed, "_fused_rms_norm")}
    others |= dict.fromkeys(("mm.dtype", "bmm.dtype"), _widened_product)
    choosers = {name: calling(composed, name) for name in _CHOOSERS}
    with (
        dispatch.kernels_replaced("CPU", kernels | others),
        dispatch.kernels_replaced("AutogradCPU", choosers),
    ):
        yield
