"""Measurements from the output of nccl-tests and rccl-tests."""

import collections
import os
import re
import warnings
from typing import NamedTuple

from meshsim.cost.measurements import Measurement
from meshsim.errors import FormatError, whole_number
from meshsim.formats.nccl_json import run_of
from meshsim.formats.nccl_log import ITEM_BYTES, LoggedRun, Row, split_runs
from meshsim.formats.terminal import MAX_FILE_BYTES, read_lines
from meshsim.schedules.collectives import COLLECTIVES, PARTITIONED, bus_factor, checked_collective
from meshsim.schedules.registry import algorithms
from meshsim.support.files import read_json
from meshsim.units import parse_time

_MEASURED = [name for name in COLLECTIVES if name not in ("permute", "barrier")]
_BY_PROGRAM = {name.replace("_", ""): name for name in _MEASURED}
_BY_NCCL_ALGO = {"ring": "ring", "tree": "double_binary_tree", "nvlstree": "in_switch_tree"}
_ROOTED = ("broadcast", "reduce", "gather", "scatter")
_REDUCING = ("all_reduce", "reduce_scatter", "reduce")

# A number that is too long for its column loses its fraction, and then takes an exponent.
_RATE = r"(\d+\.\d+|\d{4,}|\de\+\d\d)"
_NUMBER = r"\d+(?:\.\d*)?(?:e\+?\d\d?)?"
_HALF = rf"({_NUMBER}) {_RATE} {_RATE} (N/A|\d+|\d(?:\.\d+)?e[-+]\d+)(?!\S)"
# The reduction and the root, in the layouts that have them, then out-of-place and in-place. With
# -I, four figures of single iterations stand between the two.
_CELLS = re.compile(
    rf"(?:([a-z]\w*) )?(?:(-?\d+) )?{_HALF}"
    rf"(?:(?: {_NUMBER}){{4}}(?= \S+ \S+ \S+ \S+))?(?: {_HALF})?"
)
_IN_AN_EXPONENT = 1e6  # wrong elements. Old versions print a far smaller error that way.

_SKIP = "Pass skip_bad_rows=True (--skip-bad-rows) to leave out such rows."
_SHAPE = "Pass nodes= and devices_per_node= (--log-nodes and --log-devices-per-node)."


class RowTiming(NamedTuple):
    row: Row
    time: float
    reduces: bool
    rooted: bool
    bus_factor: float | None  # if the rates are large enough to tell


def _timing(row: Row, run: LoggedRun) -> RowTiming:
    """Raises ValueError with what is wrong with the row."""
    if not (row.dtype and (found := _CELLS.match(" ".join(row.cells)))):
        raise ValueError("this row is cut short or garbled")
    op, root, time, algbw, busbw = found.groups()[:5]
    for wrong in (found[6], found[10] or ""):
        if wrong not in ("", "N/A") and float(wrong) >= (1 if wrong.isdigit() else _IN_AN_EXPONENT):
            raise ValueError(f"this row failed its data check, with {wrong} wrong")
    seconds = parse_time(time + run.unit)
    expected = row.size / seconds / 1e9 if seconds else -1
    # Old versions print (n - 1) / n of the rate for some collectives.
    rounding = 1.06 if "e" in time else 1.02
    if not 0.48 * expected - 0.01 <= float(algbw) <= rounding * expected + 0.01:
        raise ValueError(f"{row.size} bytes in {time} {run.unit} is not {algbw} GB/s")
    tells = float(algbw) >= max(1, 0.995 * expected)
    factor = float(busbw) / float(algbw) if tells else None
    return RowTiming(row, seconds, op not in (None, "none"), int(root or -1) >= 0, factor)


def _timings(path: str, run: LoggedRun, skip_bad_rows: bool) -> list[RowTiming]:
    def refuse(line: int, fault: str) -> None:
        if not skip_bad_rows:
            raise FormatError(f"{path}, line {line}: {fault}. {_SKIP}") from None
        warnings.warn(f"{path}, line {line}: left out, as {fault}", stacklevel=4)

    if run.halves == ("in-place",):
        raise FormatError(f"{path}, line {run.rows[0].line}: this run has no out-of-place times.")
    if run.times_launches or run.fused > 1:
        fault = f"each time is a share of {run.fused} calls in one group. Run without -m"
        if run.times_launches:
            fault = "its times are cputime, which is only the time to launch. Run without -C"
        refuse(run.rows[0].line, fault)
        return []
    rows = [row for row in run.rows if row.size or not row.dtype]
    timings = []
    for row in rows:
        try:
            timings.append(_timing(row, run))
        except ValueError as fault:
            refuse(row.line, str(fault))
    if run.failed_at and len(timings) == len(rows):
        refuse(run.failed_at, "the run failed its data check, and no row says where")
        return []
    return timings


def _shape(where: str, run: LoggedRun) -> tuple[int, int]:
    """Nodes and devices a node, from the list of ranks."""
    counts = collections.Counter(host for host, _ in run.devices.values())
    if not counts:
        fault = "no ranks are listed"
    elif max(run.devices) >= len(run.devices):
        fault = f"rank {max(run.devices)} is listed, but only {len(run.devices)} ranks in all"
    elif run.split:
        fault = "the ranks were split into groups"
    elif len(set(run.devices.values())) < len(run.devices):
        fault = "two ranks are on one device, so host names may be cut short"
    elif len(set(counts.values())) > 1:
        fault = f"hosts have from {min(counts.values())} to {max(counts.values())} ranks"
    else:
        return len(counts), len(run.devices) // len(counts)
    raise FormatError(f"{where}: the size of this run is unclear, as {fault}. {_SHAPE}")


def _fits(collective: str, ranks: int, timing: RowTiming) -> bool:
    """Whether the size, count and bus bandwidth are those of this collective."""
    row = timing.row
    parts = ranks if collective in PARTITIONED else 1
    factor = timing.bus_factor
    sized = row.size == row.count * ITEM_BYTES[str(row.dtype)] * parts
    return sized and (factor is None or abs(factor - bus_factor(collective, ranks)) < 0.02)


def _infer(ranks: int, timings: list[RowTiming]) -> list[str]:
    """The collectives that would have printed these rows. sendrecv prints a reduction, or none."""
    reduces = any(t.reduces for t in timings)
    rooted = any(t.rooted for t in timings)
    return [
        name
        for name in _MEASURED
        if rooted == (name in _ROOTED)
        and (reduces == (name in _REDUCING) or name == "send_recv")
        and all(_fits(name, ranks, timing) for timing in timings)
    ]


def _collective(
    where: str, run: LoggedRun, ranks: int, timings: list[RowTiming], given: str | None
) -> str:
    name = given
    if run.program:
        name = _BY_PROGRAM.get(run.program.replace("_", ""), given)
    if name is None and run.program:
        raise FormatError(f"{where}: {run.program}_perf is no collective that meshsim knows.")
    if name is None:
        if len(possible := _infer(ranks, timings)) == 1:
            return possible[0]
        like = f"it could be {' or '.join(possible)}" if possible else f"none fits {ranks} ranks"
        raise FormatError(
            f"{where}: the collective is named nowhere, and {like}. "
            f"Pass collective= (--collective).{'' if possible else ' ' + _SHAPE}"
        )
    for timing in timings:
        if not _fits(name, ranks, timing):
            raise FormatError(
                f"{where}: the count or bus bandwidth on line {timing.row.line} is not that of "
                f"{name} on {ranks} ranks. Check collective= (--collective). {_SHAPE}"
            )
    return name


def _forced(setting: str, collective: str) -> str:
    """NCCL_ALGO is a list for all collectives, and then lists for single ones.

    >>> [_forced("ring;allreduce:tree", name) for name in ("all_reduce", "all_gather")]
    ['double_binary_tree', 'ring']
    """
    allowed = ""
    for entry in filter(None, setting.lower().split(";")):
        function, _, listed = entry.rpartition(":")
        if function in ("", collective.replace("_", "")):
            allowed = listed
    forced = _BY_NCCL_ALGO.get(allowed)
    return forced if forced and forced in algorithms(collective) else "auto"


def _runs(path: str | os.PathLike[str]) -> list[LoggedRun]:
    lines = read_lines(path)
    if not re.match(r'\{\s*"', "".join(line.strip() for _, line in lines[:9])):
        return split_runs(lines)
    try:
        return [run for run in [run_of(read_json(path, MAX_FILE_BYTES))] if run.rows]
    except FormatError:
        raise
    except (LookupError, TypeError, ValueError, AttributeError, OverflowError) as error:
        raise FormatError(f"{path} is not the JSON that nccl-tests writes ({error!r}).") from None


def read_nccl_tests(
    path: str | os.PathLike[str],
    collective: str | None = None,
    *,
    nodes: int | None = None,
    devices_per_node: int | None = None,
    algorithm: str | None = None,
    skip_bad_rows: bool = False,
) -> list[Measurement]:
    """Read the timings that nccl-tests or rccl-tests printed.

    Args:
        path: A log of one run or several, or the JSON of `-J`.
        collective: What was run, for runs that do not say. None works it out from the columns.
        nodes: How many hosts took part. None counts them in the log's list of ranks.
        devices_per_node: How many ranks each had. None counts those too.
        algorithm: The one that was forced. None goes by NCCL_ALGO, if the log shows it.
        skip_bad_rows: Whether to leave out, with a warning, a row that is garbled or failed its
            data check. Otherwise that is an error.

    Returns:
        The out-of-place time of each row whose size is not 0, for `calibrate`.

    Raises:
        FormatError: If there is a bad row or no usable one, or a run's collective or size is
            unclear. It names the line, and the argument that settles it.
        ScheduleError: If `collective` is unknown.
    """
    given = None if collective is None else checked_collective(collective)
    overrides = [
        None if count is None else whole_number(count, what, FormatError)
        for what, count in (("nodes", nodes), ("devices_per_node", devices_per_node))
    ]
    runs = _runs(path)
    measurements = []
    for run in runs:
        if not (timings := _timings(str(path), run, skip_bad_rows)):
            continue
        where = f"{path}, line {run.rows[0].line}"
        listed = (0, 0) if all(overrides) else _shape(where, run)
        hosts = overrides[0] or listed[0]
        each = overrides[1] or listed[1]
        name = _collective(where, run, hosts * each, timings, given)
        if given not in (None, name) and all(other.program for other in runs):
            raise FormatError(f"{where}: this is a run of {name}, but collective= says {given}.")
        used = algorithm or _forced(run.forced or "", name)
        measurements += [
            Measurement(name, hosts, each, t.row.size, t.time, used, str(path)) for t in timings
        ]
    if not measurements:
        raise FormatError(f"{path} has no usable rows of nccl-tests: size, count, type, time, ...")
    return measurements
