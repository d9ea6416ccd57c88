"""Finding the runs, ranks and rows in the output of nccl-tests, among all that gets mixed in."""

import re
from collections.abc import Iterable
from dataclasses import dataclass, field

ITEM_BYTES = {
    **dict.fromkeys(["int8", "uint8", "char", "f8e4m3", "f8e5m2", "fp8_e4m3", "fp8_e5m2"], 1),
    **dict.fromkeys(["half", "bfloat16"], 2),
    **dict.fromkeys(["int32", "uint32", "int", "float"], 4),
    **dict.fromkeys(["int64", "uint64", "double"], 8),
}

_ROW = re.compile(rf"(?<![\w.:,-])(\d{{1,19}})\s+(\d{{1,19}})\s+({'|'.join(ITEM_BYTES)})\b(.*)")
_VALUE = re.compile(r"-?\d+(?:\.\d*)?(?:e[-+]?\d+)?|N/A")
_RANK = re.compile(
    r"\bRank\s+(\d{1,9})\s+(?:Group\s+(\d+)\s+)?Pid\s+\d+\s+on\s+(\S+)\s+device\s+(\d+\s*\S*)"
)
_PROGRAM = re.compile(r"\b([a-z_]{1,30}?)_perf(?:_mpi)?\b")
_HEADER = re.compile(r"\b(?:size|bytes)\s+(?:count|N)\s+type\b")
_UNIT = re.compile(r"\(B\).*?\((us|ms|ns|s)\)")
# NCCL's own line, which is part of a run, and a shell's, which comes before one.
_FORCED = re.compile(r"NCCL_ALGO set by environment to ([\w,^;:]+)")
_ASSIGNED = re.compile(r"(\bexport\s.*?)?NCCL_ALGO=[\"']?([\w,^;:]*)|\bunset\s.*NCCL_ALGO")
_FUSED = re.compile(r"agg iters: (\d{1,9})")
_FOOTER = re.compile(r"Out of bounds values|Avg bus bandwidth")
# What a launcher glues into a row, and the rules and emphasis of a table in Markdown or CSV.
_INSERTED = re.compile(r"(?<=[\d.])\[\d+\]|[|*`]")
_VERDICT = re.compile(r"Out of bounds values\s*:\s*\d+\s+(\w+)")
# host:pid:tid [device] NCCL INFO ..., or the banner of a library, to the end of the line
_DEBUG = re.compile(r":\d+:\d+ \[-?\d+\] (?:\S+ ){0,3}?NCCL (?:INFO|WARN|TRACE)|[NR]CCL version")
_LABEL = re.compile(r"\[[\w,]+\]:?|[\w.-]+:|>")  # what srun, MPICH or a quote puts before a line


@dataclass
class Row:
    line: int
    size: int = 0
    count: int = 0
    dtype: str | None = None  # None if the line has the numbers of a row, but not its start
    cells: list[str] = field(default_factory=list)  # what follows the dtype


@dataclass
class LoggedRun:
    """One table, and what was printed around it."""

    line: int
    program: str | None = None
    forced: str | None = None  # NCCL_ALGO; empty once it is known to have none
    devices: dict[int, tuple[str, str]] = field(default_factory=dict)  # by rank: host and device
    split: bool = False  # its ranks were divided into groups
    unit: str = "us"
    halves: tuple[str, ...] = ()  # which of out-of-place and in-place the header names
    has_header: bool = False
    rows: list[Row] = field(default_factory=list)
    failed_at: int | None = None
    has_ended: bool = False
    width: int = 8  # of a row: its numbers, from the first time on
    times_launches: bool = False  # -C: its times are those of the host's calls
    fused: int = 1  # -m: each of its times is a share of so many calls in one group


class _Shell:
    """The NCCL_ALGO that the commands so far give to the next run."""

    def __init__(self) -> None:
        self._exported: str | None = None
        self._once: str | None = None
        self._has_run_a_command = False

    def read(self, line: str, is_command: bool) -> None:
        if is_command and self._has_run_a_command:  # the one before it printed nothing
            self._once = None
        self._has_run_a_command |= is_command
        if found := _ASSIGNED.search(line):
            if found[1] or found[2] is None:
                self._exported = found[2]
            else:
                self._once = found[2]

    def take(self) -> str | None:
        once = self._once
        self._once = None
        self._has_run_a_command = False
        return self._exported if once is None else once


def _without_debug(line: str, hosts: Iterable[str]) -> str:
    """NCCL's own lines can begin in the middle of a row, with no space before the host's name."""
    if not (found := _DEBUG.search(line)):
        return line
    before = line[: found.start()]
    if not found[0].startswith(":"):
        return before
    host = max((host for host in hosts if before.endswith(host)), key=len, default=None)
    if host:
        return before.removesuffix(host)
    return re.sub(r"(?<![\w.])(-?[\d.]*)[A-Za-z][\w.-]*$", r"\1", before)


def _cells(text: str) -> list[str]:
    return [word for word in text.split() if not _LABEL.fullmatch(word)]


def _continue_table(run: LoggedRun, number: int, line: str) -> None:
    """Bare numbers are the rest of a row that something interrupted, or else a damaged row."""
    cells = _cells(line)
    while cells and not _VALUE.fullmatch(cells[0]):
        cells.pop(0)  # a prefix that is not known here, such as a time stamp
    values = sum(bool(_VALUE.fullmatch(cell)) for cell in cells)
    if (
        run.rows
        and 0 < values == len(cells) <= run.width + 1
        and len(run.rows[-1].cells) < run.width
    ):
        run.rows[-1].cells += cells
    elif run.has_header and values >= 4 and values >= len(cells) / 2:
        run.rows.append(Row(number))


def _plain(line: str) -> str:
    is_csv = re.search(r"([,;])(?:[^,;]*\1){5}", line) and "NCCL" not in line
    if is_csv:
        line = re.sub(r'[,;"]', " ", line)
    return _INSERTED.sub(" ", line)


def split_runs(lines: Iterable[tuple[int, str]]) -> list[LoggedRun]:
    runs = [LoggedRun(1)]
    hosts: set[str] = set()
    shell = _Shell()
    for number, raw in lines:
        run = runs[-1]
        line = _plain(_without_debug(raw, hosts))
        program = _PROGRAM.search(line)
        rank = _RANK.search(line)
        header = _HEADER.search(line)
        halves = re.findall("out-of-place|in-place", line)
        shell.read(raw, is_command=bool(program) and "Collective test" not in line)
        if program and "concluded" in line:
            run.program = run.program or program[1]
        elif row := _ROW.search(line):
            if run.has_ended:
                runs.append(run := _next_run(run, number, has_preamble=False))
            if run.forced is None:
                run.forced = shell.take() or ""
            run.rows.append(Row(number, int(row[1]), int(row[2]), row[3], _cells(row[4])))
        elif _FOOTER.search(line):
            run.has_ended = bool(run.rows)
            if verdict := _VERDICT.search(line):
                run.failed_at = None if verdict[1] == "OK" else number
        elif program or rank or header or halves or "nThread" in line:
            if run.rows:
                runs.append(run := _next_run(run, number, has_preamble=not (header or halves)))
            if "nThread" in line:
                fused = _FUSED.search(line)
                run.devices = {}
                run.split = False
                run.forced = shell.take() or ""
                run.fused = int(fused[1]) if fused else 1
            if rank:
                run.devices[int(rank[1])] = (rank[3], " ".join(rank[4].split()))
                run.split |= int(rank[2] or 0) > 0
                hosts.add(rank[3])
            if header:
                run.times_launches = "cputime" in line
                run.width = 16 if "i_min" in line else 8
            run.program = program[1] if program else run.program
            run.halves = tuple(halves) or run.halves
            run.has_header = run.has_header or bool(header)
        elif unit := _UNIT.search(line):
            run.unit = unit[1]
        elif "#" not in line and not run.has_ended:
            _continue_table(run, number, line)
        if forced := _FORCED.search(raw):
            if runs[-1].has_ended:
                shell.read(f"NCCL_ALGO={forced[1]}", is_command=False)
            else:
                runs[-1].forced = forced[1]
    return [run for run in runs if run.rows]


def _next_run(last: LoggedRun, line: int, has_preamble: bool) -> LoggedRun:
    """A table with no preamble is a further cycle of a run or, after its end, a new one like it."""
    if has_preamble:
        return LoggedRun(line)
    if last.has_ended:
        return LoggedRun(line, devices=dict(last.devices), split=last.split)
    return LoggedRun(line, last.program, last.forced, last.devices, last.split, fused=last.fused)
