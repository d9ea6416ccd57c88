"""The values that multiply: dots, convolutions, and the libraries' calls for them."""

import math
import re

import numpy as np

from meshsim.compute import Attention, Matmul
from meshsim.compute.dtypes import BITS
from meshsim.formats.hlo.graph import Value
from meshsim.formats.hlo.text import ArrayType

_MOST_WINDOWS = 2**24


def multiplication(value: Value) -> Matmul | Attention | None:
    target = value.instruction.word("custom_call_target") if value.opcode == "custom-call" else ""
    if value.opcode in ("dot", "ragged-dot", "scaled-dot"):
        return _dot(value, "dims")
    if target.startswith(("__cublas$gemm", "__cublas$lt$matmul")):
        return _dot(value, "dimensions")
    if value.opcode == "convolution" or target.startswith("__cudnn$conv"):
        return _convolution(value, target)
    return _attention(value, target) if target.startswith("__cudnn$fmha") else None


def _result(value: Value) -> ArrayType:
    """A library's call also returns its workspace."""
    return value.array if value.array.dtype else value.users[0].array


def _dtype(value: Value) -> str:
    dtype = max((each.array.dtype for each in value.operands[:2]), key=BITS.__getitem__)
    # Unless it is asked for more, XLA multiplies float32 on the tensor cores.
    is_exact = "highest" in value.instruction.attributes.lower()
    return "tfloat32" if dtype == "float32" and not is_exact else dtype


def _dot(value: Value, suffix: str) -> Matmul:
    left = value.operands[0].array.dims
    k, batch = (
        math.prod(left[each] for each in value.instruction.numbers(f"lhs_{role}_{suffix}"))
        for role in ("contracting", "batch")
    )
    m = math.prod(left) // max(k * batch, 1)
    n = math.prod(_result(value).dims) // max(m * batch, 1)
    if value.opcode == "ragged-dot" and len(_result(value).dims) > len(left):
        n //= _result(value).dims[0]  # each group has only a part of the contracted rows
    return Matmul(m, n, k, _dtype(value), batch)


def _convolution(value: Value, target: str) -> Matmul:
    """As the matmul with as many terms. A TPU writes every dot this way, batches as windows."""
    of = value.instruction
    result = _result(value).dims
    first, second = (each.array.dims for each in value.operands[:2])
    # cuDNN's backward calls keep the labels of the forward one, which has as many terms.
    arrays = (first, second, result)
    if "BackwardInput" in target:
        arrays = (result, second, first)
    elif "BackwardFilter" in target:
        arrays = (first, result, second)
    labels = re.split("_|->", of.word("dim_labels"))
    image, kernel, output = (
        dict(zip(*each, strict=True)) for each in zip(labels, arrays, strict=True)
    )
    window = re.search(r"window=\{([^}]*)\}", of.attributes)
    settings = {
        key: text.split("x")
        for key, text in re.findall(r"(\w+)=(\S+)", window[1] if window else "")
    }
    terms = kernel["i"] * output["b"]
    places = output["b"]
    for dim in filter(str.isdigit, output):
        setting = {key: int(each[int(dim)].partition("_")[0]) for key, each in settings.items()}
        terms *= _products(image[dim], kernel[dim], output[dim], setting)
        places *= output[dim]
    return Matmul(places, output["f"], round(terms / max(places, 1)), _dtype(value))


def _products(image: int, kernel: int, output: int, window: dict[str, int]) -> int:
    """Along one dimension, how often the kernel meets the image, and not padding or a hole."""
    if kernel * output > _MOST_WINDOWS:
        return kernel * output
    starts = np.arange(output) * window.get("stride", 1) - window.get("pad", 0)
    positions = starts[:, None] + np.arange(kernel) * window.get("rhs_dilate", 1)
    place, hole = np.divmod(positions, window.get("lhs_dilate", 1))
    return int(np.count_nonzero((hole == 0) & (place >= 0) & (place < image)))


def _attention(value: Value, target: str) -> Attention | None:
    attributes = value.instruction.attributes
    scores = value.instruction._replace(
        attributes=attributes.partition("intermediate_tensor_shape")[2]
    )
    if len(dims := scores.numbers("dimensions")) != 4 or not all(dims):
        return None
    batch, heads, seq, kv_seq = dims
    queries, keys = value.operands[:2]
    head_dim = queries.size // (batch * heads * seq)
    window = re.search(r"sliding_window_length\W+(\d+)", attributes)
    return Attention(
        batch,
        heads,
        seq,
        head_dim,
        kv_heads=keys.size // (batch * kv_seq * head_dim),
        kv_seq=kv_seq,
        causal=bool(re.search(r"mask_type\W+\w*CAUSAL", attributes)),
        window=(window and int(window[1])) or None,
        dtype=queries.array.dtype,
        backward="Backward" in target,
    )
