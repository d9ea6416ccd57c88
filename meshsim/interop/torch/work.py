"""What a torch.distributed call returns."""

from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any

import numpy as np
import torch
import torch.distributed as dist

from meshsim.interop.torch.cuda.fusion import count_write
from meshsim.interop.torch.cuda.gpus import HOST, tag_of
from meshsim.interop.torch.internals import distributed as internals
from meshsim.interop.torch.tensors import array_of
from meshsim.interop.torch.timeouts import CallTimeoutError, milliseconds, seconds_of
from meshsim.runtime import diagnosis
from meshsim.runtime.requests import Request, block_for, call_of, finish_early, withdraw
from meshsim.runtime.signatures import Array
from meshsim.support.call_sites import call_site

__tracebackhide__ = True


class Work(dist.Work):
    """It also hands out the arrays of a call, since it must see to them when the call ends."""

    def __init__(self, outputs: Sequence[torch.Tensor]) -> None:
        super().__init__()
        self.outputs = list(outputs)
        self.requests: list[Request] = []
        self.on_finish: Callable[[], object] = lambda: None
        self.on_results: Callable[..., None] | None = None
        self._storages: list[tuple[torch.UntypedStorage, int]] = []
        self._staged: list[tuple[Array, Array]] = []
        self._sender: int | None = None
        self.seconds: float | None = None  # the timeout of its group, or of its call
        self._failure: CallTimeoutError | None = None
        self.has_tensors = False
        self.has_host_tensors = False

    def array(self, tensor: torch.Tensor) -> Array:
        array = array_of(tensor := internals.settled(tensor))
        storage = tensor.untyped_storage()
        self._storages.append((storage, storage.data_ptr()))
        if tag := tag_of(storage):
            count_write(tag)
        self.has_tensors = True
        self.has_host_tensors |= not tag or (tag.place == HOST and not tag.is_loose)
        return array

    def flat(self, tensor: torch.Tensor) -> Array:
        """torch matches pieces by their number of elements, not by their shape."""
        return np.ravel(self.array(tensor))

    def room(self, tensor: torch.Tensor) -> Array:
        """A flat array to receive into. A strided tensor gets its values when the call ends."""
        array = self.array(tensor)
        flat = np.ravel(array)
        if not array.flags.c_contiguous:
            self._staged.append((array, flat))
        return flat

    def wait(self, timeout: timedelta | None = None) -> bool:
        self._finish(Request.wait, seconds_of(timeout))
        return True

    def is_completed(self) -> bool:
        self._require_storage()
        return bool(self._failure) or (
            all(request.done() for request in self.requests) and self.wait()
        )

    def is_success(self) -> bool:
        return not self._failure

    def exception(self) -> Exception | None:
        return self._failure

    def result(self) -> list[torch.Tensor]:
        self.wait()
        return self.outputs

    def get_future(self) -> Any:
        """DDP waits for a future in C++, where ranks cannot take turns, so it must be complete.

        On hardware, the backward pass would go on. So the clock waits only when that has ended.
        """
        internals.after_backward(self._finish(finish_early))
        future: torch.futures.Future[list[torch.Tensor]] = torch.futures.Future()
        future.set_result(self.outputs)
        return future

    def source_rank(self) -> int:
        self.wait()
        return -1 if self._sender is None else self._sender

    def _await(self, patience: float | None) -> None:
        """As in gloo, a collective outlives a `wait(timeout)`. All else that times out is over."""
        seconds = min(filter(None, (patience, self.seconds)), default=None)
        if self._failure:
            raise self._failure
        for request in self.requests:
            if seconds and (stall := block_for(request, seconds)) is not None:
                is_message = call_of(request).number is None
                if seconds == patience and not is_message:
                    raise CallTimeoutError(f"Operation timed out!\n{stall}")
                verb = "send" if call_of(request).signature.operation == "send" else "recv"
                self._failure = CallTimeoutError(
                    f"Timed out waiting {milliseconds(seconds)}ms for {verb} operation to "
                    f"complete\n{stall}"
                )
                for each in self.requests:
                    withdraw(each)
                self.requests = []
                raise self._failure

    def _finish(self, finish: Callable[[Request], Any], patience: float | None = None) -> list[Any]:
        self._require_storage()
        self._await(patience)
        results = [finish(request) for request in self.requests]
        if self.on_results and self.requests:
            self.on_results(*(request.wait() for request in self.requests))
        for array, flat in self._staged:
            array[...] = flat.reshape(array.shape)
        self._sender = call_of(self.requests[0]).peer if self.requests else self._sender
        self.requests = []
        self._staged = []
        self._storages = []
        self.on_finish()
        self.on_finish = lambda: None  # it refers to this work, and would keep the tensors alive
        return results

    def _require_storage(self) -> None:
        """An array must not be touched once its tensor's memory has moved."""
        if self.requests and any(each.data_ptr() != address for each, address in self._storages):
            call = call_of(self.requests[0])
            site = call_site(call.rank.libraries)
            call.rank.fail(diagnosis.changed_in_flight(call, "by resizing its storage", site))


internals.answer_for_source_rank(Work)
