"""The threads of a run, as the system sees them: starting them, watching them, ending them."""

import bdb
import contextlib
import ctypes
import os
import sys
import threading
import time
import traceback
from collections.abc import Callable, Collection
from pathlib import Path
from types import FrameType

import meshsim_kernels
from meshsim.errors import MeshsimError
from meshsim.runtime.turns import Stopped, Turn
from meshsim.support.call_sites import PACKAGE

__tracebackhide__ = True

_CLEAN_UP_SECONDS = 2.0
_INTERRUPT_EVERY = 0.05
_LOOKS_UNTIL_BLOCKED = 3
_BUSY_LOOK = 0.03  # what a look counts for if other threads compute, perhaps for this one

_KERNELS = os.path.join(os.path.dirname(meshsim_kernels.__file__), "")
# With one of these on its stack, a thread is half-way through the run's own state, or in pdb.
_UNBROKEN = (
    *(str(Path(__file__).with_name(name)) for name in ("scheduler.py", "ranks.py")),
    *(_KERNELS, bdb.__file__),
)


def start(turn: Turn, live: Callable[[], None]) -> None:
    def run() -> None:
        # Linux would let a thread that is woken push out its waker, which still holds the GIL.
        if sys.platform == "linux":
            with contextlib.suppress(OSError):
                if os.sched_getscheduler(0) == os.SCHED_OTHER:
                    os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
        pretend_daemon(daemon=False)
        live()

    turn.thread = threading.Thread(None, run, f"meshsim-rank-{turn.number}", daemon=True)
    try:
        turn.thread.start()
    except RuntimeError as error:
        raise MeshsimError(
            f"each rank is a thread, and this system refused to start number {turn.number:,}. "
            "Use fewer ranks, or the whole-mesh collectives, which need no threads."
        ) from error


def pretend_daemon(daemon: bool) -> None:
    """Every thread of a run is a daemon, so that none can keep Python from exiting.

    A new thread inherits that, unless its parent passes for what it would be in a real process.
    """
    vars(threading.current_thread())["_daemonic"] = daemon


def keeps_turn(turn: Turn, innermost: FrameType) -> bool:
    """Whether a thread is in the middle of something that no other may see half done."""
    frame: FrameType | None = innermost
    while frame and frame.f_code.co_name != "_live":
        if frame.f_code.co_filename.startswith(_UNBROKEN) or "pydevd" in frame.f_code.co_filename:
            return True
        frame = frame.f_back
    return not frame or turn.owner.must_finish(innermost)


def can_be_left(turn: Turn, frame: FrameType) -> bool:
    """Whether the turn may be taken from a thread that did not offer it."""
    return not (frame.f_code.co_filename.startswith(PACKAGE) or keeps_turn(turn, frame))


def frame_of(turn: Turn) -> FrameType | None:
    return sys._current_frames().get(turn.ident)


class Watch:
    """Looks now and then at the thread that has the turn. `looks` counts those in this turn."""

    def __init__(self) -> None:
        self.looks = 0
        self._turns_given = -1
        self._place: object = None
        self._still = 0.0
        self._cpu_time = 0.0
        self._time = 0.0

    def look(self, turns_given: int) -> None:
        self.looks = self.looks + 1 if turns_given == self._turns_given else 0
        self._turns_given = turns_given

    def is_blocked(self, frame: FrameType, is_asleep: bool) -> bool:
        """Whether it has been asleep at one instruction for several looks."""
        cpu_time = time.process_time()
        now = time.monotonic()
        if self.is_at(frame) and is_asleep:
            self._still += 1 if cpu_time - self._cpu_time < (now - self._time) / 4 else _BUSY_LOOK
        else:
            self._still = 0
        self._place = self._turns_given, frame.f_code, frame.f_lasti
        self._cpu_time = cpu_time
        self._time = now
        return self._still >= _LOOKS_UNTIL_BLOCKED

    def is_at(self, frame: FrameType | None) -> bool:
        return frame is not None and self._place == (self._turns_given, frame.f_code, frame.f_lasti)


def end_all(
    turns: Collection[Turn], last: Turn | None, away: Collection[Turn], interrupt: bool
) -> None:
    """Unwind the ranks that are left, still one at a time, and first the one that ran `last`.

    The threads that they started are let go. With `interrupt`, `last` is in the user's code.
    """
    started = [turn for turn in turns if turn.owner is not turn]
    in_calls = [turn for turn in started if turn.blocked_in or turn.polling or turn is last]
    for turn in started:
        turn.is_free = True
        turn.open_gate()
    ranks = [turn for turn in turns if turn.owner is turn and turn not in away]
    for turn in sorted(ranks, key=lambda turn: turn is not last):
        if turn.thread and turn.thread.ident:
            turn.open_gate()
            _end(turn.thread, _INTERRUPT_EVERY if turn is last and interrupt else _CLEAN_UP_SECONDS)
    give_up = time.monotonic() + 10 * _INTERRUPT_EVERY
    for turn in (*in_calls, *(turn for turn in away if turn.owner is turn)):
        turn.is_free = True
        turn.open_gate()
        if turn.thread:
            turn.thread.join(max(0, give_up - time.monotonic()))


def _end(thread: threading.Thread, patience: float) -> None:
    """Wait for a thread, and then interrupt it. One that stays blocked in C is left behind."""
    thread.join(patience)
    give_up = time.monotonic() + _CLEAN_UP_SECONDS
    while thread.is_alive() and time.monotonic() < give_up:
        ident = ctypes.c_ulong(thread.ident or 0)
        ctypes.pythonapi.PyThreadState_SetAsyncExc(ident, ctypes.py_object(Stopped))
        thread.join(_INTERRUPT_EVERY)


def users_stacks(turns: Collection[Turn]) -> list[list[traceback.FrameSummary]]:
    frames = sys._current_frames()
    ours = (PACKAGE, threading.__file__)
    stacks = [traceback.extract_stack(f) if (f := frames.get(t.ident)) else [] for t in turns]
    return [[line for line in stack if not line.filename.startswith(ours)] for stack in stacks]


def overrun(turn: Turn, timeout: float | None, verb: str) -> str:
    return (
        f"the run passed its time limit of {timeout:g} s. Rank {turn.number} was {verb}, here:\n"
        + "".join(traceback.format_list(users_stacks([turn])[0])).rstrip()
    )
