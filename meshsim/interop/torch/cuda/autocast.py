"""CUDA's autocast. torch's own kernels for it pass over CPU tensors, so these take their place.

The lists are those of "CUDA Op-Specific Behavior" in torch.amp's manual.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from meshsim.interop.torch.cuda.costs import tensors_in
from meshsim.interop.torch.cuda.gpus import GPU, HOST, current_gpu, place_of
from meshsim.interop.torch.internals import dispatch
from meshsim.interop.torch.patching import replaced

_NARROW = """
    _convolution _scaled_dot_product_flash_attention addbmm addmm addmv addr baddbmm bmm
    chain_matmul conv1d conv2d conv3d conv_tbc conv_transpose1d conv_transpose2d.input
    conv_transpose3d.input convolution einsum gru_cell linalg_multi_dot linalg_vecdot linear
    lstm_cell matmul mm mv prelu rnn_relu_cell rnn_tanh_cell scaled_dot_product_attention
"""
_FLOAT32 = """
    _upsample_bicubic2d_aa _upsample_bilinear2d_aa _upsample_nearest_exact1d
    _upsample_nearest_exact2d _upsample_nearest_exact3d acos asin binary_cross_entropy_with_logits
    cdist cosh cosine_embedding_loss cosine_similarity dist erfinv exp expm1 frobenius_norm.dim
    group_norm hinge_embedding_loss huber_loss kl_div l1_loss layer_norm log log10 log1p log2
    logsumexp margin_ranking_loss mse_loss multi_margin_loss multilabel_margin_loss
    native_layer_norm nll_loss nll_loss2d norm.Scalar norm.ScalarOpt_dim nuclear_norm
    nuclear_norm.dim pdist poisson_nll_loss pow.Scalar pow.Tensor_Scalar pow.Tensor_Tensor
    reciprocal renorm rms_norm rsqrt sinh smooth_l1_loss soft_margin_loss softplus tan
    triplet_margin_loss upsample_bicubic2d upsample_bilinear2d upsample_linear1d upsample_nearest1d
    upsample_nearest2d upsample_nearest3d upsample_trilinear3d
"""
_FLOAT32_RESULT = """
    cumprod cumsum linalg_matrix_norm linalg_matrix_norm.str_ord linalg_vector_norm log_softmax.int
    prod prod.dim_int softmax.int sum sum.dim_IntList
"""
_WIDEST = (
    "addcdiv addcmul atan2 bilinear cross dot grid_sampler index_put scatter_add tensordot vdot"
)

Arguments = tuple[Any, dict[str, Any]]


def _is_eligible(x: Tensor) -> bool:
    return x.is_floating_point() and x.dtype != torch.float64 and place_of(x) != HOST


def _cast(dtype: torch.dtype, arguments: Arguments, caches: bool = False) -> Arguments:
    def cast(x: Tensor) -> Tensor:
        if x.dtype == dtype or not _is_eligible(x):
            return x
        if not (caches and x.dtype == torch.float32 and x.requires_grad and x.is_leaf):
            return x.to(dtype)
        casts = current_gpu().casts  # a weight is cast once in each autocast region
        if id(x) not in casts or casts[id(x)][1].dtype != dtype:
            with torch.enable_grad():
                casts[id(x)] = x, x.to(dtype)
        return casts[id(x)][1]

    found: Arguments = dispatch.tree_map_only(Tensor, cast, arguments)
    return found


def _narrow(op: Any, arguments: Arguments) -> Arguments:
    caches = torch.is_autocast_cache_enabled() and not torch.is_inference_mode_enabled()
    return _cast(torch.get_autocast_dtype("cuda"), arguments, caches)


def _float32(op: Any, arguments: Arguments) -> Arguments:
    return _cast(torch.float32, arguments)


def _float32_result(op: Any, arguments: Arguments) -> Arguments:
    args, kwargs = arguments
    named = dict(zip(dispatch.schema_of(op).arguments, args, strict=False)) | kwargs
    if named.get("dtype") is None and _is_eligible(args[0]):
        return args, kwargs | {"dtype": torch.float32}
    return arguments


def _widest(op: Any, arguments: Arguments) -> Arguments:
    dtypes = {x.dtype for x in tensors_in(arguments) if _is_eligible(x)}
    return _float32(op, arguments) if torch.float32 in dtypes else arguments


def _kernel(name: str, policy: Callable[[Any, Arguments], Arguments]) -> Callable[..., Any]:
    op = dispatch.operator(name)

    def kernel(*args: Any, **kwargs: Any) -> Any:
        with dispatch.without_cuda_autocast(), dispatch.plain_calls():
            args, kwargs = policy(op, (args, kwargs))
            return op(*args, **kwargs)

    return kernel


@functools.cache
def _kernels() -> dict[str, Callable[..., Any]]:
    lists = {
        _narrow: _NARROW,
        _float32: _FLOAT32,
        _float32_result: _FLOAT32_RESULT,
        _widest: _WIDEST,
    }
    return {name: _kernel(name, policy) for policy, text in lists.items() for name in text.split()}


@contextlib.contextmanager
def installed() -> Iterator[None]:
    clear = torch.clear_autocast_cache

    def clear_both() -> None:
        clear()
        if gpu := GPU.get(None):
            gpu.casts.clear()

    with (
        dispatch.kernels_replaced("AutocastCUDA", _kernels()),
        replaced(torch, "clear_autocast_cache", clear_both),
    ):
        yield
