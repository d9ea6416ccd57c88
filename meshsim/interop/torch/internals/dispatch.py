"""The private names of torch's dispatcher, its storages and its autograd engine."""

import contextlib
import functools
import warnings
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple, TypeAlias

import torch
import torch.utils._device
from torch._library.custom_ops import OPDEFS
from torch._ops import HigherOrderOperator
from torch._subclasses.fake_tensor import (
    DataDependentOutputException,
    DynamicOutputShapeException,
    FakeTensor,
    FakeTensorMode,
    UnsupportedOperatorException,
)
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves, tree_map_only

__all__ = ["FakeTensor", "FakeTensorMode", "HigherOrderOperator", "tree_leaves", "tree_map_only"]

Operator: TypeAlias = Any  # one overload, such as torch.ops.aten.add.Tensor

_C: Any = torch._C
_Key = _C.DispatchKey
_FAKE = _C._TorchDispatchModeKey.FAKE

NEEDS_VALUES = (
    DataDependentOutputException,
    DynamicOutputShapeException,
    UnsupportedOperatorException,
)

plain_calls = _C.DisableTorchFunction  # inside it, no __torch_function__ is asked
unobserved: Callable[[], Any] = _disable_current_modes
storage_of: Callable[[torch.Tensor], Any] = _C.TensorBase.untyped_storage
real_device: Callable[[torch.Tensor], torch.device] = _C.TensorBase.device.__get__
resize_storage: Callable[[Any, int], Any] = _C.StorageBase.resize_
next_node: Callable[[], int] = _C._autograd._get_sequence_nr


class Observer(TorchDispatchMode):  # type: ignore[no-untyped-call]
    """Sees every operator of its thread, below autograd, in `__torch_dispatch__`."""

    supports_higher_order_operators = True

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False

    # The base class also sets flags of the whole process, which ranks would restore out of order.
    def __enter__(self) -> "Observer":
        _C._push_on_torch_dispatch_stack(self)
        return self

    def __exit__(self, *error: object) -> None:
        _C._pop_torch_dispatch_stack(None)


class Schema(NamedTuple):
    namespace: str
    name: str  # without the overload's
    arguments: tuple[str, ...]
    written: tuple[str, ...]  # the arguments that it changes
    returned: tuple[str | None, ...]  # for each result, the argument that it is, if any


@functools.cache
def schema_of(op: Operator) -> Schema:
    schema = op._schema
    written = [each for each in schema.arguments if each.alias_info and each.alias_info.is_write]
    aliases = {frozenset(each.alias_info.before_set): each.name for each in written}
    return Schema(
        op.namespace,
        schema.name.partition("::")[2],
        tuple(each.name for each in schema.arguments),
        tuple(each.name for each in written),
        tuple(
            r.alias_info and aliases.get(frozenset(r.alias_info.before_set)) for r in schema.returns
        ),
    )


def operator(name: str) -> Operator:
    """One of aten's, from "add.Tensor" or "mm"."""
    packet, _, overload = name.partition(".")
    return getattr(getattr(torch.ops.aten, packet), overload or "default")


def has_kernel(op: Operator, key: str) -> bool:
    """False also for an operator that only TorchScript knows."""
    name = op.name()
    return bool(
        _C._dispatch_has_kernel(name) and _C._dispatch_has_kernel_for_dispatch_key(name, key)
    )


def is_written_in_python(op: Operator) -> bool:
    return op._schema.name in OPDEFS


def has_shape_rule(op: Operator) -> bool:
    if is_written_in_python(op):
        return OPDEFS[op._schema.name]._abstract_fn is not None
    return has_kernel(op, "Meta")


def run_kernel(op: Operator, key: str, args: Any, kwargs: Any) -> Any:
    """Go straight to the kernel for "CPU" or "CUDA", past any mode."""
    return op.redispatch(_C.DispatchKeySet(getattr(_Key, key)), *args, **kwargs)


def decomposed(op: Operator, args: Any, kwargs: Any) -> Any:
    """Run an operator that is made of others, as torch itself composes it."""
    return op._op_dk(_Key.CompositeImplicitAutograd, *args, **kwargs)


@contextlib.contextmanager
def kernels_replaced(key: str, kernels: Mapping[str, Callable[..., Any]]) -> Iterator[None]:
    library: Any = torch.library.Library("aten", "IMPL")  # type: ignore[no-untyped-call]
    try:
        with warnings.catch_warnings(action="ignore"):  # that one kernel overrides another
            for name, kernel in kernels.items():
                library.impl(name, kernel, key)
        yield
    finally:
        library._destroy()


def with_cuda_autocast() -> Any:
    """Inside it, CPU tensors too reach the kernels for "AutocastCUDA", whenever that is on."""
    return _C._IncludeDispatchKeyGuard(_Key.AutocastCUDA)


def without_cuda_autocast() -> Any:
    return _C._ExcludeDispatchKeyGuard(_C.DispatchKeySet(_Key.AutocastCUDA))


def prefers_cudnn_attention() -> bool:
    """Whether `sdpa_kernel` has put cuDNN before FlashAttention, or has turned that off."""
    backends = _C._SDPBackend
    order = list(_C._get_sdp_priority_order())
    is_first = order.index(int(backends.CUDNN_ATTENTION)) < order.index(
        int(backends.FLASH_ATTENTION)
    )
    return bool(_C._get_cudnn_sdp_enabled() and (is_first or not _C._get_flash_sdp_enabled()))


def is_faking() -> bool:
    """Whether torch is only working out shapes, as DTensor does to plan."""
    return _C._get_dispatch_mode(_FAKE) is not None


def default_device() -> torch.device | None:
    """That of `with torch.device(...)` or `set_default_device`."""
    for level in reversed(range(_C._len_torch_function_stack())):
        mode = _C._get_function_stack_at(level)
        if isinstance(mode, torch.utils._device.DeviceContext):
            return mode.device
    return None


def node_in_backward() -> int | None:
    """The number that `next_node` had for the node whose backward is running."""
    node = _C._current_autograd_node()
    return None if node is None else int(node._sequence_nr())


def inner_tensor(tensor: Any) -> torch.Tensor | None:
    """What holds the data of a wrapper, such as a DTensor, or of a sparse tensor."""
    if hasattr(tensor, "__tensor_flatten__"):
        inner: torch.Tensor = getattr(tensor, tensor.__tensor_flatten__()[0][0])
        return inner
    if _C._functorch.is_functorch_wrapped_tensor(tensor):
        return _C._functorch.get_unwrapped(tensor)  # type: ignore[no-any-return]
    if tensor.layout == torch.strided:
        return None
    with unobserved(), torch.no_grad():
        return tensor._values() if tensor.is_sparse else tensor.values()  # type: ignore[no-any-return]


def storage_at(address: int, nbytes: int) -> Any:
    """A storage that does not own its memory."""
    return _C._construct_storage_from_data_pointer(address, _CPU, nbytes)


def repoint(storage: Any, address: int, nbytes: int) -> None:
    """Give a storage other memory, which it does not own."""
    resize = storage_at(address, nbytes)
    if storage.nbytes() and nbytes:  # torch swaps only with an empty one, or one of equal size
        storage._swap_data_ptr_(storage_at(0, 0))
    storage._swap_data_ptr_(resize)


_CPU = torch.device("cpu")
empty: Callable[..., torch.Tensor] = _C._VariableFunctions.empty
empty_strided: Callable[..., torch.Tensor] = _C._VariableFunctions.empty_strided

torch.utils._device._device_constructors()  # it keeps what it finds, which must be torch's own

# These names are replaced during a run.
Device = torch.device
Generator = torch.Generator
