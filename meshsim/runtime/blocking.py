"""Python's own ways to wait and to start a thread, replaced so that a rank passes the turn on.

Events, queues, semaphores, barriers and futures all wait in `Condition.wait`. On any thread that is
not a rank's, each replacement does what the original does.
"""

import contextlib
import contextvars
import math
import os
import queue
import sys
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from queue import SimpleQueue as _SimpleQueue
from typing import Any

from meshsim.runtime.ranks import Rank
from meshsim.runtime.threads import keeps_turn, pretend_daemon
from meshsim.runtime.turns import OWN, Stopped, Turn

__tracebackhide__ = True

_sleep = time.sleep
_allocate_lock = threading.Lock
_start = threading.Thread.start
_join = threading.Thread.join
_submit = ThreadPoolExecutor.submit
_shutdown = ThreadPoolExecutor.shutdown
_CONDITION_WAIT = threading.Condition.wait.__code__

# These only serve kernels, or feed a pipe to another process, and should not wait for a turn.
_FREE_THREADS = ("meshsim", "QueueFeederThread")


def _own_turn() -> tuple[Turn, Rank] | None:
    """That of this thread, if it may pass it on here."""
    if not (turn := OWN.turn) or not isinstance(rank := turn.owner, Rank):
        return None
    if rank.scheduler.stopping or keeps_turn(turn, sys._getframe()):
        return None
    rank.scheduler.come_back(turn)
    return None if turn.is_free else (turn, rank)


def _wait(is_over: Callable[[], bool] | None, seconds: float | None) -> float | None:
    """Let the others run meanwhile, if possible. The result is what is left of `seconds`."""
    end = time.monotonic() + (math.inf if seconds is None else seconds)
    while not (is_over and is_over()) and (own := _own_turn()):
        turn, rank = own
        rank.scheduler.wait(turn, is_over, math.inf if seconds is None else seconds)
        if seconds is not None and not (seconds := max(0, end - time.monotonic())):
            break
    return seconds


class _Sleep:
    """Not a function, which would become a method in a class that says `pause = time.sleep`."""

    __name__ = "sleep"

    def __call__(self, seconds: float, /) -> None:
        if OWN.turn and 0 <= seconds < math.inf:
            seconds = _wait(None, seconds) or 0
        _sleep(seconds)


class _Waiter:
    """The lock on which `Condition.wait` sleeps, until `notify` releases it."""

    def __init__(self) -> None:
        self._lock = _allocate_lock()
        self.release = self._lock.release

    def acquire(self, blocking: bool = True, timeout: float | None = None) -> bool:
        if blocking:
            timeout = _wait(lambda: not self._lock.locked(), timeout)
        return self._lock.acquire(blocking, -1 if timeout is None else timeout)


def allocate_lock() -> object:
    is_ours = OWN.turn and sys._getframe(1).f_code is _CONDITION_WAIT
    return _Waiter() if is_ours else _allocate_lock()


class _AnySimpleQueue(type):
    def __instancecheck__(cls, instance: object) -> bool:
        return type.__instancecheck__(_SimpleQueue if cls is SimpleQueue else cls, instance)


class SimpleQueue(_SimpleQueue[Any], metaclass=_AnySimpleQueue):
    """The idle workers of a ThreadPoolExecutor wait in one."""

    def get(self, block: bool = True, timeout: float | None = None) -> Any:
        if block and (timeout is None or timeout >= 0):
            timeout = _wait(lambda: not self.empty(), timeout)
        return super().get(block, timeout)


def join(thread: threading.Thread, timeout: float | None = None) -> None:
    if OWN.turn and thread.is_alive() and thread is not threading.current_thread():
        if turn := vars(thread).get("_meshsim_turn"):
            timeout = _wait(lambda: turn.ended or (turn.is_free and not thread.is_alive()), timeout)
            timeout = None if turn.ended else timeout
        else:
            timeout = _wait(lambda: not thread.is_alive(), timeout)
    _join(thread, timeout)


def start(thread: Any) -> None:
    """A rank's thread takes turns too, so it sees that rank's state and can communicate."""
    if thread.name.startswith(_FREE_THREADS) or thread.ident or not (own := _own_turn()):
        return _start(thread)
    rank = own[1]
    run = thread.run
    context = contextvars.copy_context()
    turn = thread._meshsim_turn = Turn(rank.number, rank)
    turn.thread = thread
    setups = [setup() for setup in rank.thread_setups]

    turn.is_daemon = thread.daemon
    thread.daemon = True

    def body(turn: Turn) -> None:
        pretend_daemon(turn.is_daemon)
        if rank.private and not turn.is_free:
            rank.private.put_in()
        with contextlib.ExitStack() as undo:
            for setup in setups:
                undo.enter_context(setup)
            try:
                run()
            except Stopped:
                raise
            except BaseException as error:  # as `threading` would, while it still has the turn
                details = type(error), error, error.__traceback__, thread
                threading.excepthook(threading.ExceptHookArgs(details))
            finally:
                del thread.run
        if rank.private and not turn.is_free:
            rank.private.take_out()

    def start_with(live: Callable[[Any], None]) -> None:
        thread.run = lambda: context.run(live, body)
        _start(thread)

    return rank.scheduler.adopt(turn, start_with)


def _own_copy(pool: ThreadPoolExecutor) -> ThreadPoolExecutor:
    """Ranks may share a pool, as a module's global. But a worker can belong to only one of them."""
    settings = vars(pool)
    if settings["_shutdown"] or not (own := _own_turn()):
        return pool
    if pool not in (pools := own[1].pools):
        names = ("_max_workers", "_thread_name_prefix", "_initializer", "_initargs")
        pools[pool] = ThreadPoolExecutor(**{n[1:]: settings[n] for n in names if n in settings})
        if (name := "_create_worker_context") in settings:  # Python 3.14's initializer
            vars(pools[pool])[name] = settings[name]
    return pools[pool]


def submit(pool: ThreadPoolExecutor, task: Any, /, *args: Any, **kwargs: Any) -> Future[Any]:
    return _submit(_own_copy(pool), task, *args, **kwargs)


def shutdown(pool: ThreadPoolExecutor, wait: bool = True, *, cancel_futures: bool = False) -> None:
    turn = OWN.turn  # it may be unwinding, and so past taking turns
    own = turn.owner.pools.get(pool) if turn and isinstance(turn.owner, Rank) else None
    _shutdown(own or _own_copy(pool), wait, cancel_futures=cancel_futures)


_REPLACEMENTS: list[tuple[object, str, object, object]] = [
    (time, "sleep", _sleep, _Sleep()),
    (queue, "SimpleQueue", _SimpleQueue, SimpleQueue),
    (threading, "_allocate_lock", vars(threading)["_allocate_lock"], allocate_lock),
    (threading.Thread, "start", _start, start),
    (threading.Thread, "join", _join, join),
    (ThreadPoolExecutor, "submit", _submit, submit),
    (ThreadPoolExecutor, "shutdown", _shutdown, shutdown),
]
_runs: set[object] = set()
_changing = threading.Lock()


@contextlib.contextmanager
def installed(ranks: Sequence[Rank]) -> Iterator[None]:
    """For as long as any run lasts. What a test has mocked stays mocked."""
    try:
        with _changing:
            _runs.add(run := object())
            for owner, name, original, replacement in _REPLACEMENTS:
                if getattr(owner, name) is original:
                    setattr(owner, name, replacement)
        yield
    finally:
        for pool in [pool for rank in ranks for pool in rank.pools.values()]:
            _shutdown(pool, wait=False)
        with _changing:
            _runs.discard(run)
            for owner, name, original, replacement in _REPLACEMENTS:
                if not _runs and getattr(owner, name) is replacement:
                    setattr(owner, name, original)


if hasattr(os, "register_at_fork"):  # a child, such as a DataLoader's worker, takes no turns
    os.register_at_fork(after_in_child=lambda: setattr(OWN, "turn", None))
