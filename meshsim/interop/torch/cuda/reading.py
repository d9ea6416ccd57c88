"""The ways in which a tensor's memory is read or moved with no operator: lists, text and files."""

import contextlib
import os
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor, UntypedStorage

from meshsim.interop.torch.cuda import gpus
from meshsim.interop.torch.cuda.costs import tensors_in
from meshsim.interop.torch.cuda.gpus import GPU, HOST, current_gpu, place_of, tag_of, tag_of_tensor
from meshsim.interop.torch.cuda.placement import name_of
from meshsim.interop.torch.internals import dispatch
from meshsim.interop.torch.patching import all_replaced
from meshsim.runtime.dataless import PLACEHOLDER

__tracebackhide__ = True

_numpy = Tensor.numpy
_tolist = Tensor.tolist
_save = torch.save
_repr: Callable[..., str] = Tensor.__repr__


def _read(self: Tensor) -> Tensor:
    """A tensor on the host whose memory can be read, for those calls that do so unseen."""
    tag = tag_of_tensor(self)
    if tag and tag.is_guessed and (gpu := GPU.get(None)):
        gpu.note_guess()
    if tag and tag.is_dataless:
        with dispatch.unobserved():
            value = np.array(False if self.dtype == torch.bool else PLACEHOLDER)
            return torch.from_numpy(value).to(self.dtype).expand(self.shape)
    return self


def _as_array(self: Tensor, *, force: bool = False) -> Any:
    if (place := place_of(self)) != HOST and not force:
        raise TypeError(
            f"can't convert {name_of(place)} device type tensor to numpy. Use Tensor.cpu() to copy "
            "the tensor to host memory first."
        )
    return _numpy(_read(self.detach().cpu() if force else self), force=force)


def _as_list(self: Tensor) -> Any:
    return _tolist(_read(self if place_of(self) == HOST else self.detach().cpu()))


def _shown(self: Tensor, **options: Any) -> str:
    if not (gpu := GPU.get(None)) or not (tag := tag_of_tensor(self)):
        return _repr(self, **options)
    if type(self) in (Tensor, torch.nn.Parameter):
        _read(self.detach().cpu())
    if tag.is_dataless:
        return f"tensor(..., device='{self.device}', size={tuple(self.shape)}, dtype={self.dtype})"
    with gpu.unrecorded():
        return _repr(self, **options)


def _bytes_of(storage: Any) -> Tensor:
    return torch.empty(0, dtype=torch.uint8, device="cpu").set_(storage)


def _storage_to(self: Any, *, device: Any, non_blocking: bool = False) -> Any:
    return _bytes_of(self).to(device, non_blocking=non_blocking).untyped_storage()


def _saved(obj: Any, file: Any, *args: Any, **kwargs: Any) -> None:
    """A checkpoint with no values never replaces a file, and takes no room on the disk."""
    tags = [tag for tensor in tensors_in(obj) if (tag := tag_of_tensor(tensor))]
    if not any(tag.is_dataless for tag in tags) or not isinstance(file, str | os.PathLike):
        return _save(obj, file, *args, **kwargs)
    current_gpu().note_guess()
    if not os.path.exists(file):
        with torch.serialization.skip_data():
            _save(obj, file, *args, **kwargs)
    return None


@contextlib.contextmanager
def installed() -> Iterator[None]:
    real_location: Callable[[Any], str] = torch.serialization.location_tag
    clone: Callable[[Any], Any] = UntypedStorage.clone

    def location(storage: Any) -> str:
        tag = tag_of(storage.untyped())
        return name_of(tag.place) if tag else real_location(storage)

    def cloned(self: Any) -> Any:
        return _bytes_of(self).clone().untyped_storage() if tag_of(self) else clone(self)

    with (
        all_replaced(Tensor, {"numpy": _as_array, "tolist": _as_list, "__repr__": _shown}),
        all_replaced(UntypedStorage, {"to": _storage_to, "clone": cloned, "resize_": gpus.resize}),
        all_replaced(torch.serialization, {"location_tag": location}),
        all_replaced(torch, {"save": _saved}),
    ):
        yield
