"""Threads that block where Python cannot see it: finding them, and catching them as they return.

A thread in `lock.acquire()` or `select` cannot give up its turn, so the turn is taken from it. It
must then not run on by itself. A hook makes it call a function before its next instruction.
"""

import ctypes
import sys
import threading
from collections.abc import Callable
from pathlib import Path
from types import CodeType, FrameType
from typing import Any

__tracebackhide__ = True


def is_asleep(thread: threading.Thread) -> bool:
    """False if Linux says that it computes, or waits for a core or a disk."""
    try:
        status = Path(f"/proc/self/task/{thread.native_id}/stat").read_bytes()
    except OSError:
        return True
    return status.rpartition(b")")[2].split()[0] == b"S"


if sys.version_info >= (3, 12):

    class ResumeHook:
        """Made on the thread that it is to catch, and set from another."""

        _tool = 4  # of the two numbers that Python gives to no kind of tool
        _armed: dict[int, tuple[CodeType, Callable[[FrameType], None]]] = {}  # noqa: RUF012

        def __init__(self, caught: Callable[[FrameType], None]) -> None:
            self._caught = caught
            self._ident = threading.get_ident()

        def set(self, frame: FrameType) -> None:
            tools = sys.monitoring
            event = sys.monitoring.events.INSTRUCTION
            if tools.get_tool(self._tool) is None:
                tools.use_tool_id(self._tool, "meshsim")
                tools.register_callback(self._tool, event, ResumeHook._fire)
            self._armed[self._ident] = frame.f_code, self._caught
            tools.set_local_events(self._tool, frame.f_code, event)

        @classmethod
        def _fire(cls, code: CodeType, offset: int) -> None:
            own = cls._armed.pop(threading.get_ident(), None)
            if all(code is not each for each, _ in list(cls._armed.values())):
                sys.monitoring.set_local_events(cls._tool, code, 0)
            if own:
                own[1](sys._getframe(1))

else:
    _POINTER = ctypes.c_void_p
    _Tracer = ctypes.PYFUNCTYPE(ctypes.c_int, _POINTER, ctypes.py_object, ctypes.c_int, _POINTER)
    _own_state = ctypes.PYFUNCTYPE(_POINTER)(("PyThreadState_Get", ctypes.pythonapi))
    _set_trace = ctypes.PYFUNCTYPE(ctypes.c_int, _POINTER, _Tracer, ctypes.py_object)(
        ("_PyEval_SetTrace", ctypes.pythonapi)
    )

    class ResumeHook:
        """Python 3.11 has no `sys.monitoring`, and traces another thread only through its C API."""

        def __init__(self, caught: Callable[[FrameType], None]) -> None:
            self._caught = caught
            self._state = _own_state()

        def set(self, frame: FrameType) -> None:
            frame.f_trace_opcodes = True
            _set_trace(self._state, _HAND_OVER, self)

        def _fire(self, frame: FrameType, event: str, argument: object) -> None:
            sys.settrace(threading.gettrace())
            frame.f_trace = None
            frame.f_trace_opcodes = False
            self._caught(frame)

    def _hand_over(hook: int, frame: FrameType, event: int, argument: int) -> int:
        """A callback of ctypes cannot raise, so it leaves the work to a tracer that can."""
        own: Any = ctypes.cast(hook, ctypes.py_object).value
        frame.f_trace = own._fire
        frame.f_trace_opcodes = True
        sys.settrace(own._fire)
        return 0

    _HAND_OVER = _Tracer(_hand_over)
