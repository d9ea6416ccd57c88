"""Packages whose kernels need a real GPU. They may be imported, and fail only when really used.

An import that has a fallback for an ImportError gets that error, since the fallback will work here.
Any other gets a dummy, which is never entered in sys.modules, so that others still see no package.
"""

import ast
import builtins
import contextlib
import importlib
import linecache
import re
import sys
from collections.abc import Iterator
from types import FrameType
from typing import Any
from unittest import mock

from meshsim.errors import MeshsimError
from meshsim.interop.torch.cuda.costs import tensors_in
from meshsim.interop.torch.cuda.gpus import GPU
from meshsim.interop.torch.internals.distributed import TORCH
from meshsim.interop.torch.patching import replaced
from meshsim.support.call_sites import PACKAGE, call_site

__tracebackhide__ = True

_PACKAGES = """
    triton flash_attn flash_attn_2_cuda flash_attn_3 flash_attn_interface xformers apex amp_C
    transformer_engine liger_kernel bitsandbytes deep_ep deep_gemm grouped_gemm flashinfer
    causal_conv1d mamba_ssm
""".split()
_CUDA_LIBRARY = re.compile(r"lib(cu|nv|nccl|c10_cuda|torch_cuda)\w*\.so")
_PLAIN_ARITHMETIC = {
    "triton.cdiv": lambda a, b: -(-a // b),
    "triton.next_power_of_2": lambda n: 1 << max(n - 1, 0).bit_length(),
}


class NeedsGpu(MeshsimError):
    """The program calls something that only a real GPU can run."""


def needs_gpu(what: str, why: str) -> NeedsGpu:
    gpu = GPU.get(None)
    site = call_site(gpu.libraries if gpu else (PACKAGE,))
    way = "Switch to the PyTorch code that does the same"
    if re.search("flash|xformers|attention", what):
        way = "Call torch.nn.functional.scaled_dot_product_attention, which is priced as fused"
    return NeedsGpu(
        f"{what} cannot run without a real GPU: it {why}.\n    at {site.quoted()}\n{way}. Or wrap "
        "it in torch.library.custom_op, with a CPU kernel or, for --shapes-only, a fake one."
    )


class Dummy:
    """Any name in such a package. It can be a decorator, a base class, a type or a setting."""

    def __init__(self, name: str) -> None:
        self.__name__ = name

    def __getattr__(self, name: str) -> Any:
        if name == "__version__":
            return "0"
        if name.startswith("__"):
            raise AttributeError(name)
        path = f"{self.__name__}.{name}"
        return _PLAIN_ARITHMETIC.get(path) or Dummy(path)

    def __call__(self, *args: Any, **kwargs: Any) -> "Dummy":
        if tensors_in([args, kwargs]):
            raise needs_gpu(self.__name__, "is compiled for one")
        if len(args) == 1 and callable(args[0]) and hasattr(args[0], "__name__"):  # a decorator
            is_plain = not isinstance(args[0], Dummy)
            return Dummy(f"the {self.__name__} kernel {args[0].__name__}") if is_plain else args[0]
        return self

    def __mro_entries__(self, bases: object) -> tuple[type, ...]:
        def refuse(*args: Any, **kwargs: Any) -> None:
            raise needs_gpu(self.__name__, "is compiled for one")

        return (type(self.__name__.rpartition(".")[2], (), {"__init__": refuse}),)

    def __instancecheck__(self, instance: object) -> bool:
        return False

    def _same(self, other: object) -> "Dummy":
        return self

    __getitem__ = __or__ = __ror__ = _same
    __iter__ = None
    __all__ = ()


def _has_fallback(frame: FrameType | None) -> bool:
    """Whether an ImportError here, or in the imports that led here, is caught and not raised."""
    while frame:
        if "importlib" not in (path := frame.f_code.co_filename) and path != __file__:
            for node in ast.walk(ast.parse("".join(linecache.getlines(path)))):
                if isinstance(node, ast.Try) and _falls_back(node, frame.f_lineno):
                    return True
            if frame.f_code.co_name != "<module>":
                break
        frame = frame.f_back
    return False


def _falls_back(attempt: ast.Try, line: int) -> bool:
    if not attempt.body[0].lineno <= line <= (attempt.body[-1].end_lineno or 0):
        return False
    return any(
        not any(isinstance(node, ast.Raise) for node in handler.body)
        for handler in attempt.handlers
        if not handler.type
        or re.search("Import|ModuleNotFound|Exception", ast.unparse(handler.type))
    )


@contextlib.contextmanager
def installed() -> Iterator[None]:
    real = builtins.__import__

    def imported(
        name: str, globals: Any = None, locals: Any = None, fromlist: Any = (), level: int = 0
    ) -> Any:
        package = name.partition(".")[0]
        if (
            level
            or package not in _PACKAGES
            or sys._getframe(1).f_code.co_filename.startswith(TORCH)
        ):
            try:
                return real(name, globals, locals, fromlist, level)
            except ImportError as error:
                if not _CUDA_LIBRARY.search(str(error)) or _has_fallback(sys._getframe(1)):
                    raise
        elif _has_fallback(sys._getframe(1)):
            raise ModuleNotFoundError(f"{package} needs a real GPU", name=package)
        return Dummy(name if fromlist else package)

    extensions = importlib.import_module("torch.utils.cpp_extension")

    def built(build: Any) -> Any:
        def unless_for_cuda(name: str, *args: Any, **kwargs: Any) -> Any:
            is_cuda = kwargs.get("cuda_sources") or kwargs.get("with_cuda")
            is_cuda = is_cuda or re.search(r"\.cu['\"]|__global__", repr([args, kwargs]))
            return Dummy(f"the CUDA extension {name}") if is_cuda else build(name, *args, **kwargs)

        return unless_for_cuda

    with (
        mock.patch.object(builtins, "__import__", imported),
        replaced(extensions, "load", built(extensions.load)),
        replaced(extensions, "load_inline", built(extensions.load_inline)),
    ):
        yield
