"""Text that came off a terminal or a job launcher."""

import os
import re

from meshsim.errors import FormatError
from meshsim.support.files import read_text

MAX_FILE_BYTES = 2**26
_MAX_LINE = 2**12  # what matters in a line comes first, and no pattern should scan megabytes

# Colour codes, also where pasting has lost the escape character or spelled it out.
_COLOUR = re.compile(r"\x1b\[[\d;?]*[A-Za-z]|(?:\^\[|\\e|\\033|\\x1b|\ufffd|\u241b)?\[[\d;]{1,12}m")
# mpirun tags each piece that it receives, so a tag can land in the middle of a word.
_MPIRUN_TAG = re.compile(
    r"\[(?:\d+,\d+\](?:\[[^\]\s]*\])?<std\w+>:|[^\]\s@]+@\d+,\d+\](?:\[[^\]\s]*\])?<std\w+>: ?)"
)
_INVISIBLE = re.compile("[\u200b\ufeff]")


def read_lines(path: str | os.PathLike[str], longest: int = _MAX_LINE) -> list[tuple[int, str]]:
    """Numbered lines, cut to `longest`, without colour codes and mpirun's tags."""
    text = read_text(path, MAX_FILE_BYTES, errors="replace")
    if "\0" in text:
        raise FormatError(f"{path} is not UTF-8 text: it has NUL bytes. Save it as UTF-8.")
    lines = (_INVISIBLE.sub("", _COLOUR.sub("", line[:longest])) for line in text.split("\n"))
    return [(number, _MPIRUN_TAG.sub("", line)) for number, line in enumerate(lines, start=1)]


def words_of(line: str) -> list[str]:
    """A table that has been through a spreadsheet or Markdown has more than spaces in it."""
    return re.findall(r'[^\s|,;"]+', line)
