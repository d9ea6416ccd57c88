"""Ranks take turns. Each sleeps on a lock of its own, which the rank before it releases.

So when no rank is ready and some have not returned, that is a deadlock, and it is known at once.
"""

import contextlib
import contextvars
import ctypes
import random
import sys
import threading
import time
import traceback
from collections import deque
from collections.abc import Callable, Sequence
from types import TracebackType
from typing import Any, Protocol

from meshsim.errors import DeadlockError, MeshsimError
from meshsim.support.sites import PACKAGE

__tracebackhide__ = True

# Polling is a deadlock after this many polls in which no rank got anywhere, or this long.
MAX_IDLE_POLLS = 200_000
MAX_IDLE_SECONDS = 10.0

_WAKE_EVERY = 0.05  # the main thread, for the time limit, and for Ctrl-C on Windows
_CLEAN_UP_SECONDS = 2.0


class Stopped(BaseException):
    """Unwinds a rank that must end. `except Exception` does not catch it."""


class PrivateState(Protocol):
    """State of the whole process that each rank should have a copy of."""

    def put_in(self) -> None: ...
    def take_out(self) -> None: ...


class Turn:
    """A rank, as the scheduler sees it."""

    def __init__(self, number: int) -> None:
        self.number = number
        self.gate = threading.Lock()
        self.gate.acquire()
        self.thread: threading.Thread | None = None
        self.private: PrivateState | None = None
        self.result: Any = None
        self.ended = False
        self.stopped_at: TracebackType | None = None


class Scheduler:
    """With a seed, the next rank is drawn at random from those that are ready.

    `when_idle` is called when no rank can go on, and may `admit` more.
    """

    def __init__(self, seed: int | None, explain_stall: Callable[[], None]) -> None:
        self.running: Turn | None = None
        self.stopping = False
        self.shuffles = seed is not None
        self.failure: BaseException | None = None
        self.raised_by: Turn | None = None
        self.when_idle: Callable[[], None] = lambda: None
        self._turns: list[Turn] = []
        self._context = contextvars.copy_context()
        self._random = random.Random(seed) if self.shuffles else None
        self._explain_stall = explain_stall
        self._ready: deque[Turn] = deque()
        self._over = threading.Event()
        self._unfinished = self._idle_polls = 0
        self._idle_since = 0.0

    def run(self, turns: Sequence[Turn], body: Callable[[Any], Any], timeout: float | None) -> None:
        """Call `body(turn)` on every turn's thread, until all have returned or `failure` is set."""
        deadline = None if timeout is None else time.monotonic() + timeout
        interrupt = True  # after Ctrl-C or the time limit, a rank is still in the user's code
        try:
            self._body = body
            for turn in turns:
                self.admit(turn)
            self._pass_on(self._choose())
            while not self._over.wait(_WAKE_EVERY):
                if deadline and time.monotonic() > deadline and (slow := self.running):
                    self.fail(DeadlockError(_overrun(slow, timeout)))
                    return
            interrupt = False
        finally:
            self._stop(self._turns, interrupt)

    def admit(self, turn: Turn) -> None:
        self._turns.append(turn)
        self._start(turn, self._body)
        self._unfinished += 1
        self._ready.append(turn)

    def fail(self, error: BaseException, raised_by: Turn | None = None) -> None:
        """End the run. The first failure is the one that is reported."""
        if not self.stopping:
            self.failure, self.raised_by, self.stopping = error, raised_by, True
            self._over.set()

    def wake(self, turn: Turn) -> None:
        self._ready.append(turn)

    def note_progress(self) -> None:
        self._idle_polls = 0

    def sleep(self, turn: Turn) -> None:
        """Let others run, until this rank has been woken and its turn comes."""
        if not self.stopping and (chosen := self._choose()) is not turn and not self.stopping:
            if turn.private:
                turn.private.take_out()
            self._pass_on(chosen)
            turn.gate.acquire()
            if turn.private:
                turn.private.put_in()
        if self.stopping:
            raise Stopped

    def give_way(self, turn: Turn) -> None:
        self._ready.append(turn)
        self.sleep(turn)

    def poll(self, turn: Turn) -> None:
        """Give way, for a rank that has found that it cannot go on yet."""
        self._idle_polls += 1
        if self._idle_polls == 1:
            self._idle_since = time.monotonic()
        idle = time.monotonic() - self._idle_since if self._idle_polls > 2 * self._unfinished else 0
        if self._idle_polls > MAX_IDLE_POLLS or idle > MAX_IDLE_SECONDS:
            waiting = self._unfinished
            self.when_idle()
            self.note_progress() if self._unfinished > waiting else self._explain_stall()
        self.give_way(turn)

    def _choose(self) -> Turn | None:
        if not self._ready:
            self.when_idle()
        if not self._ready:
            if self._unfinished:
                self._explain_stall()
            self._over.set()
            return None
        if self._random:
            self._ready.rotate(-self._random.randrange(len(self._ready)))
        return self._ready.popleft()

    def _pass_on(self, turn: Turn | None) -> None:
        if turn:
            self.running = turn
            _open(turn.gate)

    def _start(self, turn: Turn, body: Callable[[Any], Any]) -> None:
        context, name = self._context.copy(), f"meshsim-rank-{turn.number}"
        turn.thread = threading.Thread(
            None, context.run, name, (self._live, turn, body), daemon=True
        )
        try:
            turn.thread.start()
        except RuntimeError as error:
            raise MeshsimError(
                f"each rank is a thread, and this system refused to start number {turn.number:,}. "
                "Use fewer ranks, or the whole-mesh collectives, which need no threads."
            ) from error

    def _live(self, turn: Turn, body: Callable[[Any], Any]) -> None:
        try:
            turn.gate.acquire()
            if not self.stopping:
                turn.result = body(turn)
                self._retire(turn)
        except Stopped as stop:
            turn.stopped_at = stop.__traceback__
        except BaseException as error:
            self.fail(error, turn)

    def _retire(self, turn: Turn) -> None:
        turn.ended = True
        self._unfinished -= 1
        self.note_progress()
        if not self.stopping:
            self._pass_on(self._choose())

    def _stop(self, turns: Sequence[Turn], interrupt: bool) -> None:
        """Unwind what is left, still one rank at a time, and first the one that has the turn."""
        self.stopping = True
        for turn in sorted(turns, key=lambda turn: turn is not self.running):
            if turn.thread and turn.thread.ident:
                _open(turn.gate)
                spins = turn is self.running and interrupt
                _end(turn.thread, _WAKE_EVERY if spins else _CLEAN_UP_SECONDS)


def _open(gate: threading.Lock) -> None:
    with contextlib.suppress(RuntimeError):  # when a run is stopped, two threads may open one
        gate.release()


def _end(thread: threading.Thread, patience: float) -> None:
    """Wait for a thread, and then interrupt it. One that stays blocked in C is left behind."""
    thread.join(patience)
    give_up = time.monotonic() + _CLEAN_UP_SECONDS
    while thread.is_alive() and time.monotonic() < give_up:
        ident = ctypes.c_ulong(thread.ident or 0)
        ctypes.pythonapi.PyThreadState_SetAsyncExc(ident, ctypes.py_object(Stopped))
        thread.join(_WAKE_EVERY)


def _overrun(turn: Turn, timeout: float | None) -> str:
    frame = sys._current_frames().get(turn.thread.ident or 0) if turn.thread else None
    stack = [
        line
        for line in (traceback.extract_stack(frame) if frame else ())
        if not line.filename.startswith((PACKAGE, threading.__file__))
    ]
    return (
        f"the run passed its time limit of {timeout:g} s. Rank {turn.number} was running, here:\n"
        + "".join(traceback.format_list(stack)).rstrip()
    )
