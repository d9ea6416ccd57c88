"""Tensors as arrays that share their memory."""

import functools
from typing import Any

import numpy as np
import torch

from meshsim.errors import MeshsimError, ShardingError
from meshsim.interop.torch.cuda.gpus import GPU, tag_of_tensor
from meshsim.interop.torch.internals.dispatch import real_device
from meshsim.runtime.dataless import dataless
from meshsim.runtime.signatures import Array
from meshsim.support.memory import native_dtype


def no_cuda(*args: Any, **kwargs: Any) -> Any:
    raise MeshsimError(
        "this program asks for CUDA, which meshsim offers only by choice. Run it with --device "
        'cuda or, from Python, with device="cuda": each rank then has a virtual GPU.'
        if GPU.get(None) is None
        else "this reaches for the real CUDA, through a call that the virtual GPU does not cover. "
        'If it makes a tensor, make that on the CPU and move it with .to("cuda").'
    )


class _Memory:
    """`Tensor.numpy()` has no bfloat16, and would pin the storage, which FSDP needs to resize."""

    def __init__(self, tensor: torch.Tensor) -> None:
        self.storage = tensor.untyped_storage()
        size = tensor.element_size()
        self.__array_interface__ = {
            "version": 3,
            "data": (tensor.data_ptr(), False),
            "typestr": f"|V{size}",
            "shape": tuple(tensor.shape),
            "strides": tuple(stride * size for stride in tensor.stride()),
        }


@functools.cache
def _dtype_of(dtype: torch.dtype) -> np.dtype[Any]:
    try:
        return native_dtype(str(dtype).removeprefix("torch."), ShardingError)
    except ShardingError:  # NumPy has no such numbers, but their bytes can still be moved
        return np.dtype(f"V{dtype.itemsize}")


def array_of(tensor: torch.Tensor) -> Array:
    """A view, with the tensor's strides."""
    if (device := real_device(tensor).type) == "cuda":
        no_cuda()
    if tensor.layout != torch.strided or tensor.is_conj() or tensor.is_neg():
        raise ShardingError(
            "this call cannot take a sparse tensor, nor a lazily conjugated or negated one. "
            "Use to_dense(), resolve_conj() or resolve_neg()."
        )
    if not tensor.numel():
        return np.empty(tuple(tensor.shape), _dtype_of(tensor.dtype))
    if device != "cpu" or not tensor.data_ptr() or not tensor.untyped_storage().nbytes():
        raise ShardingError(
            f"this {type(tensor).__name__} on {tensor.device} has no data of its own on the CPU. "
            "For a DTensor, pass to_local(); for an asynchronous result, wait() first."
        )
    if (tag := tag_of_tensor(tensor)) and tag.is_dataless:
        return dataless(tensor.shape, _dtype_of(tensor.dtype))
    return np.asarray(_Memory(tensor)).view(_dtype_of(tensor.dtype))


def add_entries(target: torch.Tensor, indices: list[Array], values: list[Array]) -> None:
    """Make a sparse tensor the sum of the entries of several."""
    places = torch.from_numpy(np.concatenate(indices, axis=1))
    joined = np.concatenate(values)
    entries = torch.empty(joined.shape, dtype=target.dtype)
    array_of(entries)[...] = joined
    total = torch.sparse_coo_tensor(places, entries, target.shape, check_invariants=False)
    with torch.no_grad():
        target.copy_(total.coalesce())
