"""The progress bar of a long run, on standard error."""

import contextlib
import math
import time
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from rich.progress import Progress

QUIET_SECONDS = 1.0  # a shorter run shows none
REDRAW_SECONDS = 0.2


class ProgressBar(contextlib.ExitStack):
    """A `with` block whose bar appears once it has taken a while. `show` is cheap to call often."""

    def __init__(self, title: str, total: int, wanted: bool) -> None:
        super().__init__()
        self._title = title
        self._total = total
        self._next_redraw = time.monotonic() + QUIET_SECONDS if wanted else math.inf
        self._bar: Progress | None = None

    def show(self, completed: float) -> None:
        if time.monotonic() >= self._next_redraw:
            self._bar = self._bar or self.enter_context(_new_bar(self._title, self._total))
            self._bar.update(self._bar.task_ids[0], completed=completed, refresh=True)
            self._next_redraw = time.monotonic() + REDRAW_SECONDS

    def finish(self) -> None:
        """Fill the bar, whose last state stays in a log."""
        if self._bar:
            self._bar.update(self._bar.task_ids[0], completed=self._total)


def _new_bar(title: str, total: int) -> "Progress":
    from rich.console import Console
    from rich.progress import Progress

    console = Console(stderr=True)
    if console.is_jupyter:  # there rich would need ipywidgets, and a line of text does not
        console = Console(stderr=True, force_jupyter=False, force_terminal=True)
    # With no thread to redraw it, a process pool may safely fork while it shows.
    bar = Progress(
        console=console,
        auto_refresh=False,
        transient=console.is_terminal,
        redirect_stdout=False,
        redirect_stderr=False,
    )
    bar.add_task(title, total=total)
    return bar
