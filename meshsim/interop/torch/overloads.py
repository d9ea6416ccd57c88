"""The other ways to call a process group's methods: with one tensor, an op, a root or a timeout.

torch's C++ binding turns each into the full form, with lists and an object of options. A group that
is written in Python replaces that binding, and so has to do the same.
"""

import functools
from collections.abc import Callable
from datetime import timedelta
from typing import Any

import torch.distributed as dist
from torch import Tensor

from meshsim.interop.torch.internals.distributed import OPTIONS
from meshsim.interop.torch.work import Work

__tracebackhide__ = True

_FIELDS = {"root": "rootRank", "op": "reduceOp", "timeout": "timeout"}

# torch's names for the arguments that hold tensors or sizes, in an order that fits every method.
_OPERANDS = (
    *("tensors", "tensor", "output_tensors", "output_tensor", "output_lists", "outputs"),
    *("outputTensor", "output", "input_tensors", "input_tensor", "input_list", "inputs"),
    *("inputTensor", "input", "output_split_sizes", "input_split_sizes"),
)


def overloaded(options: str, operands: int, *rest: str) -> Callable[[Any], Callable[..., Work]]:
    """For a method that takes `operands`, and then an object of the class `options`.

    rest: what the short form takes in place of that object, before its `timeout`.
    """

    def decorate(method: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(method)
        def in_full(group: Any, *args: Any, **kwargs: Any) -> Any:
            named = [kwargs.pop(name) for name in _OPERANDS if name in kwargs] if kwargs else []
            given = [*args[:operands], *named]
            more = args[operands:]
            opts = more[0] if more and hasattr(more[0], "asyncOp") else kwargs.pop("opts", None)
            if opts is None:
                opts = getattr(OPTIONS, options)()
                _fill(opts, dict(zip((*rest, "timeout"), more, strict=False)) | kwargs)
            return method(group, *given, opts)

        return in_full

    return decorate


def _fill(opts: Any, values: dict[str, Any]) -> None:
    for name, value in values.items():
        if name not in _FIELDS or isinstance(value, timedelta) != (name == "timeout"):
            if value is not None:
                raise TypeError(f"incompatible function arguments: {name}={value!r}")
        else:
            setattr(opts, _FIELDS[name], dist.ReduceOp(value) if _is_bare(value) else value)


def _is_bare(op: object) -> bool:
    return type(op) is dist.ReduceOp.RedOpType


def listed(tensors: Any) -> Any:
    """The short forms take a tensor where the full ones take a list of one."""
    return [tensors] if isinstance(tensors, Tensor) else tensors


def nested(tensors: Any) -> Any:
    """And a list of tensors where those take a list of one list."""
    return [tensors] if tensors and isinstance(tensors[0], Tensor) else tensors
