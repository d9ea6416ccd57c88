"""A thread that runs only when it has the turn: a rank's main thread, or one that it started."""

import contextlib
import dis
import sys
import threading
from collections.abc import Callable
from contextlib import AbstractContextManager
from types import FrameType, TracebackType
from typing import Any, NamedTuple, NoReturn, Protocol

from meshsim.runtime.blocked_threads import ResumeHook

__tracebackhide__ = True


class Stopped(BaseException):
    """Unwinds a rank that must end. `except Exception` does not catch it."""


class PrivateState(Protocol):
    """State of the whole process that each rank should have a copy of."""

    def put_in(self) -> None: ...
    def take_out(self) -> None: ...


class Handling(NamedTuple):
    """An exception, and whether its handler was going to pass it on, as `finally` does."""

    error: BaseException
    goes_on: bool


class Turn:
    """`owner` is the main thread of the rank that started this one, or else this one itself."""

    def __init__(self, number: int, owner: "Turn | None" = None) -> None:
        self.number = number
        self.owner = owner or self
        self.gate = threading.Lock()
        self.gate.acquire()
        self.thread: threading.Thread | None = None
        self.ident = 0
        self.resume_hook: ResumeHook | None = None
        self.blocked_in: Any = None  # the call that it waits for
        self.polling: Any = None
        self.is_overdue = False  # whether its last wait ended for lack of time
        self.result: Any = None
        self.ended = False
        self.is_daemon = False
        self.is_free = False  # the run is over, and it goes on as any other thread
        self.stopped_at: TracebackType | None = None
        self.was_handling: Handling | None = None
        # The rest is read on the owner only.
        self.private: PrivateState | None = None
        self.others: dict[Turn, None] = {}  # the threads that it started, while they live
        self.thread_setups: list[Callable[[], AbstractContextManager[object]]] = []
        self.must_finish: Callable[[FrameType], bool] = lambda frame: False

    def open_gate(self) -> None:
        with contextlib.suppress(RuntimeError):  # when a run is stopped, two threads may open one
            self.gate.release()

    def stop(self) -> NoReturn:
        """Unwind. If it was cleaning up after an error, that may be what stopped the run."""
        error = sys.exception()
        is_bad_exit = isinstance(error, SystemExit) and error.code not in (0, None)
        if error and (isinstance(error, Exception) or is_bad_exit) and not self.was_handling:
            self.was_handling = Handling(error, _goes_on(error))
        raise Stopped


class _Own(threading.local):
    turn: Turn | None = None


OWN = _Own()


def _goes_on(error: BaseException) -> bool:
    """Whether the handler that is running can reach a `raise` before its normal end."""
    if not error.__traceback__:
        return False
    frame = error.__traceback__.tb_frame
    steps = list(dis.get_instructions(frame.f_code))
    index = {step.offset: i for i, step in enumerate(steps)}
    ahead = [sum(step.offset <= frame.f_lasti for step in steps)]
    seen = set()
    while ahead:
        if (i := ahead.pop()) in seen or i == len(steps):
            continue
        seen.add(i)
        if (name := steps[i].opname) in ("RAISE_VARARGS", "RERAISE"):
            return True
        if steps[i].opcode in dis.hasjrel:
            ahead.append(index[steps[i].argval])
        if not name.startswith(("POP_EXCEPT", "RETURN", "JUMP")):
            ahead.append(i + 1)
    return False
