"""The time limit of a search, and its progress bar."""

import contextlib
import math
import time
from collections.abc import Iterator
from typing import TYPE_CHECKING

from meshsim.support.progress import QUIET_SECONDS, REDRAW_SECONDS, progress_bar

if TYPE_CHECKING:
    from rich.progress import Progress


class _OutOfTimeError(Exception):
    pass


class Clock(contextlib.ExitStack):
    """`done` is the share of the work that is behind it."""

    def __init__(self, limit: float, progress: bool) -> None:
        super().__init__()
        self.done = 0.0
        self._start, self._limit, self._deadline = time.monotonic(), limit, limit
        self._next_redraw = QUIET_SECONDS if progress else math.inf
        self._bar: Progress | None = None

    @contextlib.contextmanager
    def until(self, share: float) -> Iterator[None]:
        """The block ends at its first tick after this share of the limit."""
        self._deadline = share * self._limit
        with contextlib.suppress(_OutOfTimeError):
            yield

    def tick(self) -> float:
        """Show progress, and return the seconds that the block has left."""
        elapsed = time.monotonic() - self._start
        if elapsed >= self._deadline:
            raise _OutOfTimeError
        if elapsed >= self._next_redraw:
            self._next_redraw = elapsed + REDRAW_SECONDS
            self._bar = self._bar or self.enter_context(progress_bar("synthesizing", 100))
            self.show(max(self.done, elapsed / self._limit))
        return self._deadline - elapsed

    def show(self, share: float) -> None:
        if self._bar:
            self._bar.update(self._bar.task_ids[0], completed=100 * share, refresh=True)
