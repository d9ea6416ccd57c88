"""How kernels are compiled: without the GIL, on first use, and cached on disk."""

import contextlib
import gc
import os
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, TypeAlias, TypeVar, cast

import numba
import numpy as np
from numba.core.compiler_lock import global_compiler_lock
from numba.extending import register_jitable
from numpy.typing import NDArray

from meshsim_kernels.garbage import collector_paused

Function = TypeVar("Function", bound=Callable[..., Any])
Ints: TypeAlias = NDArray[np.int64]
Floats: TypeAlias = NDArray[np.float64]
Flags: TypeAlias = NDArray[np.bool_]
Bytes: TypeAlias = NDArray[np.uint8]

# Numba drops a cached kernel when its own file changes, but not when a helper's file does.
_SOURCES = zlib.crc32(b"".join(map(Path.read_bytes, sorted(Path(__file__).parent.glob("*.py")))))

if hasattr(os, "register_at_fork"):
    # A child forked while another thread compiles would inherit a lock that nobody releases.
    os.register_at_fork(
        before=global_compiler_lock.acquire,
        after_in_parent=global_compiler_lock.release,
        after_in_child=global_compiler_lock.release,
    )


@contextlib.contextmanager
def _leaving_no_cycles() -> Iterator[None]:
    """Numba's own caught exceptions lie in cycles, and hold the frames of all its callers.

    Their arrays would live on, and a trace would show more memory on a kernel's first use.
    """
    with collector_paused():  # so that they stay in the youngest generation, which is quick
        try:
            yield
        finally:
            gc.collect(0)


def kernel(function: Function, variant: str = "", allocates: bool = True) -> Function:
    """Compile a function that Python calls.

    Each `variant` of a closure gets cache files of its own. Were they shared, two processes that
    compile different variants at once could each load the other's.
    """
    function.__qualname__ = f"{function.__name__}.{variant}.{_SOURCES:08x}"
    compiled = numba.njit(nogil=True, error_model="numpy", _nrt=allocates)(function)
    compiled.compile = _leaving_no_cycles()(compiled.compile)
    # With no writable folder for the cache, each process compiles for itself.
    with contextlib.suppress(RuntimeError):
        compiled.enable_caching()
    return cast(Function, compiled)


def lean_kernel(function: Function) -> Function:
    """Compile a kernel that allocates nothing, and so need not count references to its arrays."""
    return kernel(function, allocates=False)


def subroutine(function: Function) -> Function:
    """Mark a function that kernels call, and that is too long to be worth inlining."""
    return cast(Function, register_jitable(error_model="numpy")(function))


def helper(function: Function) -> Function:
    """Mark a function that kernels call. It is inlined, so their loops still vectorise."""
    return cast(Function, register_jitable(forceinline=True, error_model="numpy")(function))
