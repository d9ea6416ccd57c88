"""Finding a script's steps from its optimizers, and stopping it after so many."""

import gc
from typing import Any

from meshsim.interop.torch.cuda.gpus import GPU
from meshsim.runtime.accelerators import MARK
from meshsim.workloads.steps import STEP_END


class StepLimitReached(BaseException):
    """Unwinds a rank that has made its steps. `except Exception` does not catch it."""


class Steps:
    """One step lasts until an optimizer that has stepped in it steps again."""

    def __init__(self, limit: int | None) -> None:
        self.count = 0
        self._limit = limit
        self._depth = 0
        self._stepped: set[int] = set()
        self._in_a_step = 1  # how many optimizers the step before had
        self._mark: int | None = None
        self._allocated = 0

    def before(self, optimizer: Any) -> None:
        self._depth += 1

    def after(self, optimizer: Any) -> None:
        self._depth -= 1
        if self._depth:  # one optimizer wraps another
            return
        if id(optimizer) in self._stepped or not self.count:
            self._in_a_step = len(self._stepped) or 1
            self.count += 1
            self._stepped = set()
            self._mark = None
        self._stepped.add(id(optimizer))
        if gpu := GPU.get(None):
            accelerator = gpu.accelerator
            if accelerator.allocated > self._allocated:  # the growth may be garbage
                gc.collect()
            self._allocated = accelerator.allocated
            if self._mark is not None:
                accelerator.rewrite(self._mark, MARK)
            self._mark = accelerator.mark(accelerator.stream, STEP_END)
        if self._limit and (self.count, len(self._stepped)) >= (self._limit, self._in_a_step):
            raise StepLimitReached
