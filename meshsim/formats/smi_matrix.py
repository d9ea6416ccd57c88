"""Finding the matrix in the output of `nvidia-smi topo -m`."""

import itertools
import os
import re
from typing import NamedTuple

from meshsim.errors import FormatError
from meshsim.formats.pcie_levels import PCIE_LEVELS
from meshsim.formats.terminal import read_lines, words_of
from meshsim.topology.servers import MAX_PARTS

_CELL = re.compile(rf"X|NV[1-9]\d?|SOC|{'|'.join(PCIE_LEVELS)}")  # old drivers print SOC for SYS
_GPU = re.compile(r"GPU\d+")


class SmiMatrix(NamedTuple):
    gpus: list[str]
    nics: list[str]
    cells: dict[tuple[str, str], str]  # both ways round, and only for the pairs that it lists
    line: int
    first_core: dict[str, str]  # of the GPUs that have a CPU affinity


def _by_number(name: str) -> list[str]:
    return [part.zfill(9) if part.isdigit() else part for part in re.split(r"(\d+)", name)]


def _read_one(path: str, start: int, columns: list[str], lines: list[tuple[int, str]]) -> SmiMatrix:
    gpus = [name for name in columns if _GPU.fullmatch(name)]
    cells: dict[tuple[str, str], str] = {}
    rows: dict[str, int] = {}
    first_core = {}
    for number, line in lines:
        words = words_of(line)
        first = next((i for i, word in enumerate(words) if _CELL.fullmatch(word)), 0)
        if not first or "=" in words:  # not a row, or the legend
            continue
        name = words[first - 1]
        row = list(itertools.takewhile(_CELL.fullmatch, words[first:]))
        where = f"{path}, line {number}"
        if len(row) < len(columns):
            raise FormatError(
                f"{where}: {name} has {len(row)} connections, and the header has {len(columns)}. "
                f"Each is X, NV# or one of {', '.join(PCIE_LEVELS)}. Paste the matrix unwrapped."
            )
        rows[name] = number
        if cores := re.match(r"(\d+)(-\d+)?( |$)", " ".join(words[first + len(row) :])):
            first_core[name] = cores[1]
        for column, cell in zip(columns, (c.replace("SOC", "SYS") for c in row), strict=False):
            if (cell == "X") != (column == name):
                raise FormatError(
                    f"{where}: {name} to {column} is {cell}, but X marks only itself."
                )
            if (other := cells.setdefault((name, column), cell)) != cell:
                raise FormatError(f"{where}: {name} to {column} is {cell}, but was {other} above.")
            cells[column, name] = cell
    for gpu in gpus:
        if gpu not in rows:
            raise FormatError(f"{path}, line {start}: the header names {gpu}, which has no row.")
    for gpu in rows:
        if _GPU.fullmatch(gpu) and gpu not in gpus:
            raise FormatError(f"{path}, line {rows[gpu]}: {gpu} has a row, but no column.")
    nics = sorted({*columns, *rows} - {*gpus}, key=_by_number)
    if len(gpus) + len(nics) > MAX_PARTS:
        raise FormatError(f"{path}, line {start}: a node may have {MAX_PARTS} GPUs and NICs.")
    return SmiMatrix(sorted(gpus, key=_by_number), nics, cells, start, first_core)


def _columns(words: list[str]) -> list[str]:
    """The names of the GPUs and NICs, if these are the words of a header."""
    if "GPU0" not in words or any(map(_CELL.fullmatch, words)):
        return []
    names = list(itertools.dropwhile(lambda word: not _GPU.fullmatch(word), words))
    columns = list(itertools.takewhile(lambda word: word not in ("CPU", "NUMA", "GPU"), names))
    is_header = len(names) > 1 and all(re.search(r"\d", name) for name in columns[:2])
    return columns if is_header else []


def read_matrix(path: str | os.PathLike[str]) -> SmiMatrix:
    lines = read_lines(path)
    headers = []
    for index, (_, line) in enumerate(lines):
        if columns := _columns(words_of(line)):
            headers.append((index, columns))
    if not headers:
        raise FormatError(
            f"{path} has no matrix of `nvidia-smi topo -m`, whose header starts GPU0."
        )
    ends = [index for index, _ in headers[1:]] + [len(lines)]
    first, *others = (
        _read_one(str(path), index + 1, columns, lines[index + 1 : end])
        for (index, columns), end in zip(headers, ends, strict=True)
    )
    for other in others:
        if other.cells != first.cells:
            raise FormatError(
                f"{path}, line {other.line}: this matrix differs from the one on line "
                f"{first.line}. Keep one, and pass nodes= for a cluster of such nodes."
            )
    return first
