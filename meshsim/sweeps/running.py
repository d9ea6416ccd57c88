"""Running many calls, here or on an executor, with progress and room for Ctrl-C."""

import contextlib
import sys
import traceback
from collections.abc import Callable, Generator, Iterator, Sequence
from concurrent.futures import Executor, Future
from contextvars import ContextVar
from functools import partial
from queue import Empty, SimpleQueue
from typing import Generic, NamedTuple, TypeVar

from meshsim.errors import FormatError
from meshsim.support.progress import REDRAW_SECONDS, ProgressBar

Result = TypeVar("Result")

SEARCH_INTERRUPTED = "Interrupted: a better plan may be among those that were not reached."

_MOST_SUBMITTED = 4096  # at a time, so that a large grid does not flood a scheduler

# A search inside a sweep must pass Ctrl-C on, or the sweep would record its partial result.
_NESTED = ContextVar("nested", default=False)


class Outcomes(NamedTuple, Generic[Result]):
    """By the index of each call that ended: what it returned, or what it raised."""

    results: dict[int, Result]
    errors: dict[int, BaseException]
    interrupted: bool

    def keep(self, index: int, outcome: Callable[[], Result]) -> None:
        try:
            self.results[index] = outcome()
        except (Exception, SystemExit) as error:
            traceback.clear_frames(error.__traceback__)  # or each failure would keep its arrays
            self.errors[index] = error

    def count_ended(self) -> int:
        return len(self.results) + len(self.errors)


def run_all(
    calls: Sequence[Callable[[], Result]], executor: Executor | None, title: str, progress: bool
) -> Outcomes[Result]:
    """Make every call. Ctrl-C keeps those that have ended."""
    if executor is not None and (isinstance(executor, type) or not hasattr(executor, "submit")):
        raise FormatError(
            "executor must be a concurrent.futures.Executor, such as ProcessPoolExecutor(), "
            f"not {executor!r}."
        )
    ended: Outcomes[Result] = Outcomes({}, {}, interrupted=False)
    calls = [partial(_nested, call) for call in calls]
    turns = _in_turn(calls, ended) if executor is None else _on(executor, calls, ended)
    bar = ProgressBar(title, len(calls), progress and not _NESTED.get())
    try:
        with contextlib.closing(turns), bar:
            for _ in turns:
                bar.show(ended.count_ended())
            bar.finish()
    except KeyboardInterrupt:
        if _NESTED.get():
            raise
        done = f"{ended.count_ended():,} of {len(calls):,} tasks"
        print(f"Interrupted while {title}: the results of {done} are kept.", file=sys.stderr)
        return ended._replace(interrupted=True)
    return ended


def _nested(call: Callable[[], Result]) -> Result:
    token = _NESTED.set(True)
    try:
        return call()
    finally:
        _NESTED.reset(token)


def _in_turn(
    calls: Sequence[Callable[[], Result]], ended: Outcomes[Result]
) -> Generator[None, None, None]:
    for index, call in enumerate(calls):
        ended.keep(index, call)
        yield


def _on(
    executor: Executor, calls: Sequence[Callable[[], Result]], ended: Outcomes[Result]
) -> Generator[None, None, None]:
    pending: dict[Future[Result], int] = {}
    done: SimpleQueue[Future[Result]] = SimpleQueue()

    def wait_until(left: int) -> Iterator[None]:
        while len(pending) > left:
            with contextlib.suppress(Empty):
                future = done.get(timeout=REDRAW_SECONDS)
                ended.keep(pending[future], future.result)
                del pending[future]
            yield

    try:
        for index, call in enumerate(calls):
            try:
                future = executor.submit(call)
            except Exception as error:  # as when a dead worker has broken the pool
                ended.errors[index] = error
                continue
            pending[future] = index
            future.add_done_callback(done.put)
            yield from wait_until(_MOST_SUBMITTED - 1)
        yield from wait_until(0)
    finally:
        for future in [each for each in pending if not each.cancel() and each.done()]:
            with contextlib.suppress(KeyboardInterrupt):  # Ctrl-C reaches the workers too
                ended.keep(pending[future], future.result)
