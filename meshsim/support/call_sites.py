"""Where in the user's code a call was made."""

import linecache
import os
import sys
from collections.abc import Iterator
from pathlib import Path
from types import FrameType
from typing import NamedTuple

PACKAGE = f"{Path(__file__).parents[1]}{os.sep}"


class CallSite(NamedTuple):
    path: str
    line: int

    def __str__(self) -> str:
        # A notebook's cell has a made-up path, and IPython knows it by its number.
        shell = sys.modules["IPython"].get_ipython() if "IPython" in sys.modules else None
        cell = shell.compile.format_code_name(self.path) if shell else None
        if cell:
            return f"{cell[1]}, line {self.line}"
        return f"{self.path.removeprefix(os.path.join(os.getcwd(), ''))}:{self.line}"

    def quoted(self) -> str:
        """With the line's text, if its file can be read."""
        text = linecache.getline(self.path, self.line).strip()
        return f"{self}: {text[:120]}" if text else str(self)


def modules_being_imported(innermost: FrameType | None = None) -> Iterator[str]:
    """Those that a thread, by default this one, is half-way through, the innermost first."""
    frame: FrameType | None = innermost or sys._getframe()
    while frame and frame.f_back:
        if frame.f_code.co_name == "<module>" and "importlib" in frame.f_back.f_code.co_filename:
            yield str(frame.f_globals["__name__"])
        frame = frame.f_back


def call_site(libraries: tuple[str, ...], skip: int = 0) -> CallSite:
    """The innermost line of this thread's stack whose path starts with none of `libraries`.

    It passes over the caller, and `skip` more frames, which is quicker than looking at them.
    """
    frame: FrameType = sys._getframe(2 + skip)
    while frame.f_code.co_filename.startswith(libraries) and frame.f_back:
        frame = frame.f_back
    place = frame.f_code.co_filename, frame.f_lineno
    return tuple.__new__(CallSite, place)  # in half the time of CallSite(*place)
