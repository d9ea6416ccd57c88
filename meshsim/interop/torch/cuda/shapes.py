"""Running an operator with no data: its results get their shapes, and values only if that is cheap.

Small tensors keep real memory, so that sizes, indices and losses can be computed with. Where they
depend on a dataless tensor, they start from a placeholder, and are marked as guessed.
"""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from meshsim.interop.torch.cuda.gpus import HOST, dataless_address, tag_of_tensor, tagged
from meshsim.interop.torch.internals import dispatch
from meshsim.interop.torch.internals.dispatch import Operator, schema_of, tree_map_only
from meshsim.runtime.dataless import PLACEHOLDER

_FEW = 16  # a tensor of so many elements always has values
_MOST_INTEGER_BYTES = 2**23  # on a GPU: token ids, positions, masks and routing tables
_MOST_HOST_BYTES = {True: 2**20, False: 2**28}  # of floats, as weights are; of data sets

_TRUE_BY_DEFAULT = ("all", "equal", "allclose", "isfinite")
_CHOICES = ("topk", "sort", "argmax", "argmin", "max", "min", "multinomial")


class TensorOutline(NamedTuple):
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype

    @property
    def nbytes(self) -> int:
        reach = 1 + sum((n - 1) * step for n, step in zip(self.shape, self.strides, strict=True))
        return reach * self.dtype.itemsize if all(self.shape) else 0

    @property
    def is_float(self) -> bool:
        return self.dtype.is_floating_point or self.dtype.is_complex

    def may_have_values(self, place: int) -> bool:
        if place == HOST:
            return self.nbytes <= _MOST_HOST_BYTES[self.is_float]
        is_few = self.nbytes <= _FEW * self.dtype.itemsize
        return is_few or (not self.is_float and self.nbytes <= _MOST_INTEGER_BYTES)


def outline_of(tensor: Tensor) -> TensorOutline:
    return TensorOutline(tuple(tensor.shape), tensor.stride(), tensor.dtype)


def outlined(result: Any) -> Any:
    """A result, with an outline in place of each tensor."""
    if isinstance(result, list | tuple):
        return (list if isinstance(result, list) else tuple)(map(outlined, result))
    return outline_of(result) if isinstance(result, Tensor) else result


def outlines_in(result: Any) -> list[TensorOutline]:
    if isinstance(result, TensorOutline):
        return [result]
    is_nested = isinstance(result, list | tuple)
    return [each for part in result for each in outlines_in(part)] if is_nested else []


def predicted(op: Operator, args: Any, kwargs: Any) -> Any:
    """The outlined result, by torch's own rules. NotImplemented if that depends on values."""

    def fake(tensor: Tensor) -> Tensor:
        return dispatch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype)

    try:
        with dispatch.FakeTensorMode(allow_fallback_kernels=False):
            args, kwargs = tree_map_only(Tensor, fake, (args, kwargs))
            return outlined(op(*args, **kwargs))
    except dispatch.NEEDS_VALUES:
        return NotImplemented


def on_placeholders(op: Operator, args: Any, kwargs: Any) -> Any:
    """Really run it, with ones where there is no data. So such a mask selects all: a bound."""

    def filled(tensor: Tensor) -> Tensor:
        if (tag := tag_of_tensor(tensor)) and tag.is_dataless:
            return dispatch.empty((), dtype=tensor.dtype).fill_(PLACEHOLDER).expand(tensor.shape)
        return tensor

    args, kwargs = tree_map_only(Tensor, filled, (args, kwargs))
    return op(*args, **kwargs)


def dataless_tensor(outline: TensorOutline) -> Tensor:
    nbytes = outline.nbytes
    tag = tagged(storage := dispatch.storage_at(dataless_address(nbytes), nbytes))
    tag.is_dataless = tag.is_guessed = True
    return dispatch.empty(0, dtype=outline.dtype).set_(storage, 0, outline.shape, outline.strides)


def made_up(op: Operator, args: Any, result: Any, place: int) -> Any:
    """Tensors for an outlined result that cannot be computed."""
    if not isinstance(result, TensorOutline):
        if isinstance(result, list | tuple):
            return type(result)(made_up(op, args, each, place) for each in result)
        return result
    name = schema_of(op).name
    count = math.prod(result.shape)
    is_choice = name in _CHOICES and not result.is_float and result.may_have_values(place)
    if count > _FEW and not is_choice:
        return dataless_tensor(result)
    tensor = dispatch.empty_strided(result.shape, result.strides, dtype=result.dtype)
    tagged(dispatch.storage_of(tensor)).is_guessed = True
    if is_choice and args[0].ndim:  # every choice in turn, so that experts get equal shares
        at = 2 if name == "topk" else 1
        dim = args[at] if len(args) > at and name != "multinomial" else -1
        options = args[0].shape[dim if type(dim) is int else -1]
        return tensor.copy_(torch.ops.aten.arange(count).remainder(options).view(result.shape))
    return tensor.fill_(name in _TRUE_BY_DEFAULT if result.dtype == torch.bool else PLACEHOLDER)


def placeholder(op: Operator, dtype: torch.dtype) -> Any:
    """For an operator that gives a Python number."""
    if dtype == torch.bool or schema_of(op).name in _TRUE_BY_DEFAULT:
        return schema_of(op).name in _TRUE_BY_DEFAULT
    return float(PLACEHOLDER) if dtype.is_floating_point else PLACEHOLDER
