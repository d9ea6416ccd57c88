"""Making tensors on the virtual GPU, moving them to it and from it, and asking where they are."""

import contextlib
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any
from unittest import mock

import torch
from torch import Tensor

from meshsim.interop.torch.cuda import gpus
from meshsim.interop.torch.cuda.costs import tensors_in
from meshsim.interop.torch.cuda.gpus import GPU, HOST, current_gpu, place_of, tag_of_tensor
from meshsim.interop.torch.internals import dispatch
from meshsim.interop.torch.patching import all_replaced, standing_in_for

__tracebackhide__ = True

_FACTORIES = """
    arange bartlett_window blackman_window empty empty_permuted empty_strided eye full
    hamming_window hann_window kaiser_window linspace logspace normal ones rand randint randn
    randperm range scalar_tensor tril_indices triu_indices zeros
""".split()
_LIKE = "empty_like full_like ones_like rand_like randint_like randn_like zeros_like".split()
_NEW = "new_empty new_empty_strided new_full new_ones new_zeros".split()
_FROM_DATA = ("tensor", "as_tensor", "asarray")
_TYPES = "BFloat16 Bool Byte Char Double Float Half Int Long Short".split()

# What torch is told in place of the real device. A call that comes round again is known by it.
_HERE = torch.device("cpu")
_to = Tensor.to
_type = Tensor.type
_new = Tensor.new


def named_device(device: Any) -> Any:
    return dispatch.Device("cuda", device) if type(device) is int else device


def device_of(tensor: Tensor) -> torch.device:
    if (place := place_of(tensor)) != HOST:
        return dispatch.Device("cuda", place)
    with dispatch.plain_calls():
        return dispatch.real_device(tensor)


def _is_ours(device: Any) -> bool:
    """Whether it names the host or a GPU, and so is for us to arrange."""
    if device is None or device is _HERE or not GPU.get(None):
        return False
    return dispatch.Device(named_device(device)).type in ("cpu", "cuda")


def _target(device: Any) -> int | None:
    """None while torch only works out shapes, for which the CPU will do."""
    return None if dispatch.is_faking() else current_gpu().place_of(device)


def _made(make: Callable[..., Any], is_like: bool, *args: Any, **kwargs: Any) -> Any:
    """A new tensor, on the device that is named, or else on the default or that of its model."""
    is_like = is_like or (make.__name__ == "normal" and bool(tensors_in([args, kwargs])))
    is_pinned = kwargs.pop("pin_memory", False)
    device = kwargs.get("device")
    if device is None and kwargs.get("out") is None and not is_like:
        device = dispatch.default_device() or "cpu"
    if _is_ours(device):
        tensor = current_gpu().towards(_target(device), make, *args, **kwargs | {"device": _HERE})
    else:
        tensor = make(*args, **kwargs)
    return _pinned(tensor) if is_pinned else tensor


def _from_data(make: Callable[..., Tensor], data: Any, *args: Any, **kwargs: Any) -> Tensor:
    """`torch.tensor` and the like: read on the host, and then moved."""
    kwargs |= dict(zip(("dtype", "device"), args, strict=False))
    own = device_of(data) if isinstance(data, Tensor) else "cpu"
    if (device := kwargs.get("device")) is None:
        device = dispatch.default_device() or own
    if not _is_ours(device):
        return make(data, **kwargs)
    is_pinned = kwargs.pop("pin_memory", False)
    wants_grad = kwargs.pop("requires_grad", False)
    tensor = _moved(make(data, **kwargs | {"device": _HERE}), _target(device))
    tensor = _pinned(tensor) if is_pinned else tensor
    return tensor.requires_grad_() if wants_grad else tensor


def _new_tensor(self: Tensor, data: Any, **kwargs: Any) -> Tensor:
    given: dict[str, Any] = {"dtype": self.dtype, "device": self.device}
    return torch.tensor(data, **given | {k: v for k, v in kwargs.items() if v is not None})


def _new_of_old(self: Tensor, *args: Any, device: Any = None) -> Tensor:
    """`Tensor.new`, which takes sizes or data."""
    if all(isinstance(size, int | torch.Size) for size in args):
        return self.new_empty(*args or [0], device=device)
    return _new(self, *args).to(self.device if device is None else device)


class _Move(torch.autograd.Function):
    """The gradient goes back to where the tensor came from."""

    @staticmethod
    def forward(context: Any, tensor: Tensor, place: int, options: dict[str, Any]) -> Tensor:
        context.origin = place_of(tensor)
        context.dtype = tensor.dtype
        return _moved(tensor, place, **options)

    @staticmethod
    def backward(context: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        return _moved(grad, context.origin, dtype=context.dtype), None, None


def _moved(tensor: Tensor, place: int | None, **options: Any) -> Tensor:
    if place is None or (place == place_of(tensor) and not tensor.is_meta):
        return _to(tensor, _HERE, **options)
    if tensor.requires_grad and torch.is_grad_enabled():
        return _Move.apply(tensor, place, options)  # type: ignore[no-any-return, no-untyped-call]
    return current_gpu().towards(place, _to, tensor, _HERE, **options | {"copy": True})  # type: ignore[no-any-return]


def _to_anywhere(self: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    device = args[0] if args else kwargs.get("other", kwargs.get("device"))
    rest = args[1:]
    if isinstance(device, Tensor):
        rest = (device.dtype, *rest)
        device = device_of(device)
    if isinstance(device, torch.dtype | type) or not _is_ours(device):
        return _to(self, *args, **kwargs)
    options = dict(zip(("dtype", "non_blocking", "copy"), rest, strict=False))
    options |= {name: value for name, value in kwargs.items() if name not in ("device", "other")}
    return _moved(self, _target(device), **options)


def _cuda(self: Tensor, device: Any = None, non_blocking: bool = False, **options: Any) -> Tensor:
    return self.to("cuda" if device is None else device, non_blocking=non_blocking, **options)


def _pinned(tensor: Tensor) -> Tensor:
    if place_of(tensor) != HOST:
        raise RuntimeError(f"cannot pin '{tensor.type()}' only dense CPU tensors can be pinned")
    gpus.tagged(gpus.storage_behind(tensor)).is_pinned = True
    return tensor


def _is_pinned(self: Tensor, device: Any = None) -> bool:
    return bool((tag := tag_of_tensor(self)) and tag.is_pinned)


def _typed(self: Tensor, dtype: Any = None, non_blocking: bool = False, **options: Any) -> Any:
    """`Tensor.type`, in which a class or its name says both the dtype and the device."""
    if dtype is None:
        on_host = _type(self)
        return on_host if place_of(self) == HOST else on_host.replace("torch.", "torch.cuda.", 1)
    if isinstance(dtype, torch.dtype):
        return self.to(dtype, non_blocking)
    name = dtype if isinstance(dtype, str) else f"{dtype.__module__}.{dtype.__name__}"
    wanted = getattr(torch, name.rpartition(".")[2].replace("Tensor", "") + "Tensor", None)
    wanted = torch.get_default_dtype() if wanted is Tensor else getattr(wanted, "dtype", None)
    device = "cpu" if ".cuda." not in name else self.device if self.is_cuda else "cuda"
    return self.to(device, wanted, non_blocking)


def _set_default_type(kind: Any) -> None:
    model = torch.empty(0).type(kind)
    torch.set_default_dtype(model.dtype)
    torch.set_default_device(model.device.type)


def _legacy_type(name: str) -> type:
    """Such as torch.cuda.FloatTensor."""
    on_host = getattr(torch, name)

    def make(*args: Any, device: Any = None) -> Tensor:
        return on_host(*args).cuda(device)  # type: ignore[no-any-return]

    def holds(x: object) -> bool:
        return isinstance(x, Tensor) and x.is_cuda and x.dtype == on_host.dtype

    return standing_in_for(getattr(torch.cuda, name), make, holds)


@contextlib.contextmanager
def installed() -> Iterator[None]:
    def makers(owner: Any, names: list[str], is_like: bool) -> dict[str, Callable[..., Any]]:
        return {name: partial(_made, getattr(owner, name), is_like) for name in names}

    methods: dict[str, Callable[..., Any]] = {
        **makers(Tensor, _NEW, True),
        "new": _new_of_old,
        "new_tensor": _new_tensor,
        "to": _to_anywhere,
        "cuda": _cuda,
        "cpu": lambda self, **options: self.to("cpu", **options),
        "type": _typed,
        "type_as": lambda self, other: self.to(other),
        "get_device": place_of,
        "pin_memory": lambda self, device=None: self if _is_pinned(self) else _pinned(self.clone()),
        "is_pinned": _is_pinned,
        "record_stream": lambda self, stream: None,
    }
    functions = makers(torch, _FACTORIES, False) | makers(torch, _LIKE, True)
    functions |= {name: partial(_from_data, getattr(torch, name)) for name in _FROM_DATA}
    functions["set_default_tensor_type"] = _set_default_type
    properties = {
        "device": device_of,
        "is_cuda": lambda self: self.device.type == "cuda",
        "is_cpu": lambda self: self.device.type == "cpu",
    }
    with contextlib.ExitStack() as undo:
        undo.enter_context(all_replaced(Tensor, methods))
        undo.enter_context(all_replaced(torch, functions))
        undo.enter_context(
            all_replaced(torch.fft, makers(torch.fft, ["fftfreq", "rfftfreq"], False))
        )
        for name, getter in properties.items():
            undo.enter_context(mock.patch.object(Tensor, name, property(getter)))
        for name in (f"{each}Tensor" for each in _TYPES):
            undo.enter_context(mock.patch.object(torch.cuda, name, _legacy_type(name)))
        yield
