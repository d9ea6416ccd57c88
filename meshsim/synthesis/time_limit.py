"""The time limit of a search, and its progress bar."""

import contextlib
import time
from collections.abc import Iterator

from meshsim.support.progress import ProgressBar


class _OutOfTimeError(Exception):
    pass


class TimeLimit(ProgressBar):
    """`done` is the share of the work that is behind it."""

    def __init__(self, limit: float, progress: bool) -> None:
        super().__init__("synthesizing", 1, progress)
        self.done = 0.0
        self._start = time.monotonic()
        self._limit = limit
        self._deadline = limit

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
        self.show(max(self.done, elapsed / self._limit))
        return self._deadline - elapsed
