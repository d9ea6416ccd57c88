"""The private names through which torch's own code learns of a GPU, or of the compiler."""

import contextlib
import importlib
import sys
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any
from unittest import mock

import torch

from meshsim.interop.torch.patching import replaced

private: Any = torch


class _NoOffsets:
    """For DTensor's tracker of CUDA's random offsets. It is false, as if there were none."""

    def __bool__(self) -> bool:
        return False

    def _distribute_region(self, *args: Any, **kwargs: Any) -> Any:
        return contextlib.nullcontext()


@contextlib.contextmanager
def told_of_a_gpu(
    device_of: Callable[[torch.Tensor], torch.device],
    exchange_device: Callable[[int], int],
    named_device: Callable[[Any], Any],
) -> Iterator[None]:
    """`named_device` turns a number into a GPU, and leaves all else as it is."""
    gpu = torch.device("cuda")
    core = private._C
    random = private.distributed.tensor._random
    cpu = torch.device("cpu")
    group = core._group_tensors_by_device_and_dtype
    wrap = private.Tensor._make_wrapper_subclass
    parse_to = core._nn._parse_to

    def grouped(lists: Any, with_indices: bool = False) -> Any:
        groups = group(lists, with_indices).items()
        return {(device_of(found[0][0][0]), dtype): found for (_, dtype), found in groups}

    def wrapper(*args: Any, **kwargs: Any) -> Any:
        # Autograd would look for the streams of a wrapper that really claimed to be on a GPU.
        if torch.device(kwargs.get("device") or cpu).type == "cuda":
            kwargs["device"] = cpu
        return wrap(*args, **kwargs)

    def parsed(*args: Any, **kwargs: Any) -> Any:
        kwargs |= {key: named_device(kwargs[key]) for key in kwargs.keys() & {"device"}}
        return parse_to(*map(named_device, args[:1]), *args[1:], **kwargs)

    with contextlib.ExitStack() as undo:
        for owner, name, value in (
            (core, "_get_accelerator", lambda check=False: gpu),
            (core, "_accelerator_getAccelerator", lambda: gpu),
            (core, "_group_tensors_by_device_and_dtype", grouped),
            (core._nn, "_parse_to", parsed),
            (torch.cuda, "_exchange_device", exchange_device),
            (torch.cuda, "_maybe_exchange_device", exchange_device),
            # It would keep CUDA's offsets. Without, each shard draws from its own rank's generator.
            (random, "is_rng_supported_mesh", lambda mesh: False),
            (private.distributed.tensor._dispatch, "is_rng_supported_mesh", lambda mesh: False),
            (random, "manual_seed", lambda seed, *mesh, **named: torch.manual_seed(seed)),
        ):
            undo.enter_context(replaced(owner, name, value))
        undo.enter_context(
            mock.patch.object(torch.Tensor, "_make_wrapper_subclass", staticmethod(wrapper))
        )
        c10d = private.distributed.distributed_c10d
        undo.enter_context(
            mock.patch.object(c10d, "default_pg_nccl_timeout", c10d.default_pg_timeout)
        )
        undo.enter_context(mock.patch.object(random, "_rng_tracker", _NoOffsets()))
        # TorchScript could not compile the stand-ins, so its functions run as they are written.
        undo.enter_context(mock.patch.object(private.jit._state._enabled, "enabled", False))
        if hasattr(core, "_cuda_clearCublasWorkspaces"):  # in a build for CUDA
            undo.enter_context(replaced(core, "_cuda_clearCublasWorkspaces", lambda: None))
        yield


def without_checkpoints(notice: Callable[[], None]) -> Any:
    """Make torch.distributed.checkpoint save nothing: it needs every rank, and their values."""
    checkpoints: Any = importlib.import_module("torch.distributed.checkpoint")

    def skip(*args: Any, **kwargs: Any) -> Any:
        notice()
        return checkpoints.Metadata({})

    return replaced(checkpoints.state_dict_saver, "_save_state_dict", skip)


def told_of_compiled_calls(notice: Callable[[FrameType, bool | None], None]) -> Any:
    """Call `notice(frame, is_compiled)` for the frame that is about to call a compiled function.

    One under `torch.compiler.disable` is announced too, as not compiled. torch disables much of
    itself that way and yet compiles what that calls, as with checkpoints: that gets None.
    """

    def stance(callback: object) -> None:
        frame = sys._getframe(2)
        is_compiled = callback not in (None, False)
        module = "" if is_compiled else getattr(frame.f_locals.get("fn"), "__module__", "") or ""
        notice(
            frame, None if module.startswith("torch.") and ".fsdp." not in module else is_compiled
        )

    return replaced(private._dynamo.eval_frame, "_callback_from_stance", stance)
