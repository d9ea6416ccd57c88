"""Measurements from a CSV file."""

import contextlib
import csv
import io
import os
import re
from collections.abc import Iterator

from meshsim.cost.measurements import Measurement
from meshsim.errors import FormatError, MeshsimError, unknown
from meshsim.formats.terminal import MAX_FILE_BYTES
from meshsim.schedules.collectives import COLLECTIVES
from meshsim.support.files import read_text

_TIME_UNITS = {"time": "", "time_s": "s", "time_ms": "ms", "time_us": "us", "time_ns": "ns"}
_FIELDS = {
    **{name: name for name in ("collective", "nodes", "devices_per_node")},
    **{name: name for name in ("algorithm", "source", "hardware")},
    **dict.fromkeys(["bytes", "nbytes", "size"], "bytes"),
    **dict.fromkeys(_TIME_UNITS, "time"),
}
_REQUIRED = ("collective", "nodes", "devices_per_node", "bytes", "time")
_BY_LETTERS = {name.replace("_", ""): name for name in COLLECTIVES}
_LINES_BEFORE_HEADER = 50
_DELIMITERS = ",;\t|"
_AROUND_COLLECTIVE = re.compile(r"\W{0,9}collective\W{0,9}", re.IGNORECASE)


def _column_name(cell: str) -> str:
    """Lower-case words joined by underscores, so that Time (us) is time_us."""
    return "_".join(re.findall(r"[^\W_]+", re.sub("[\u00b5\u03bc]", "u", cell.lower())))


def _as_header(line: str) -> tuple[str, list[str]] | None:
    """A line's delimiter and column names, if it has a column "collective".

    The sniffer sees only what stands round that name. Shown more, it would take a decimal
    comma, or one in a note, for the delimiter.
    """
    sniffer = csv.Sniffer()
    sniffer.preferred = list(_DELIMITERS)
    words_and_delimiters = re.sub(rf"[^\w{_DELIMITERS}]|_", "", line)
    for sample in _AROUND_COLLECTIVE.findall(words_and_delimiters)[:10]:
        with contextlib.suppress(csv.Error):
            delimiter = sniffer.sniff(sample, _DELIMITERS).delimiter
            cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))
            if "collective" in (names := [_column_name(cell) for cell in cells]):
                return delimiter, names
    return None


def _header(path: str, lines: list[str]) -> tuple[int, str, list[str]]:
    """The header's line number, delimiter and column names. Lines above it are titles."""
    for number, line in enumerate(lines[:_LINES_BEFORE_HEADER], start=1):
        if header := _as_header(line):
            _require_each_field_once(f"{path}, line {number}", header[1])
            return number, *header
    raise FormatError(
        f"{path} has no header with collective, nodes, devices_per_node, bytes and time_us. "
        "Commas, semicolons, tabs or bars must separate them."
    )


def _require_each_field_once(where: str, names: list[str]) -> None:
    fields = [_FIELDS[name] for name in names if name in _FIELDS]
    for field in (*_REQUIRED, *fields):
        if (count := fields.count(field)) != 1:
            allowed = " or ".join(name for name in _FIELDS if _FIELDS[name] == field)
            raise FormatError(f"{where}: the header needs one column {allowed}, and has {count}.")


def _records(path: str) -> Iterator[tuple[int, dict[str, str]]]:
    """Each row's line, and its cells by field. The time's unit is under "unit"."""
    lines = list(io.StringIO(read_text(path, MAX_FILE_BYTES)))
    start, delimiter, names = _header(path, lines)
    unit = next(_TIME_UNITS[name] for name in names if name in _TIME_UNITS)
    needed = max(i for i, name in enumerate(names) if _FIELDS.get(name) in _REQUIRED) + 1
    reader = csv.reader(lines[start:], delimiter=delimiter, skipinitialspace=True, strict=True)
    try:
        for row in reader:
            cells = [cell.strip(" \t\u00a0\u200b\ufeff") for cell in row]
            line = start + reader.line_num
            if (
                not "".join(cells).strip("-:")  # empty, or the rule of a table in Markdown
                or cells[0].startswith(("#", "```"))
                or list(map(_column_name, cells)) == names
            ):
                continue
            if len(cells) < needed or any(cells[len(names) :]):
                raise FormatError(
                    f"{path}, line {line}: this row has {len(cells)} cells, and the header has "
                    f"{len(names)}. Quote cells that hold {delimiter!r}, and start notes with #."
                )
            fields = {
                _FIELDS[n]: cell for n, cell in zip(names, cells, strict=False) if n in _FIELDS
            }
            yield line, fields | {"unit": unit}
    except csv.Error as error:
        raise FormatError(f"{path}, line {start + reader.line_num}: {error}.") from None


def _decimal_mark(records: list[tuple[int, dict[str, str]]]) -> str | None:
    """The mark that some number of the file shows to be the decimal one, if they all agree."""
    marks = set()
    for _, cells in records:
        for field in ("bytes", "time"):
            if found := re.fullmatch(r"([\d.,]*?)([.,])(\d*)(?:[eE][-+]?\d+)?\D*", cells[field]):
                whole, mark, fraction = found.groups()
                if mark in whole:  # it repeats, so it groups thousands
                    marks.add("." if mark == "," else ",")
                elif len(fraction) != 3 or not re.fullmatch(r"[1-9]\d{0,2}", whole):
                    marks.add(mark)
    return marks.pop() if len(marks) == 1 else None


def _plain_number(text: str, decimal: str | None) -> str:
    """Without thousands separators, and with a decimal point."""
    text = re.sub(r"(?<=\d)[\s'\u2019_](?=\d{3})", "", text)
    if "," in text and decimal is None:
        raise FormatError(
            f"the comma in {text!r} could be a decimal mark or group thousands, and the file's "
            "other numbers do not settle it. Pass decimal= (--decimal)."
        )
    grouping = "." if decimal == "," else ","
    if grouping in text and not re.fullmatch(rf"\d{{1,3}}(\{grouping}\d{{3}})+(\D.*)?", text):
        raise FormatError(f"{text!r} is no number with the decimal mark {decimal!r}.")
    return text.replace(grouping, "").replace(",", ".")


def _measurement(cells: dict[str, str], decimal: str | None, path: str) -> Measurement:
    for field in _REQUIRED:
        if not cells[field]:
            raise FormatError(f"{field} is empty.")
    nodes, devices, size, time = (_plain_number(cells[field], decimal) for field in _REQUIRED[1:])
    for count in (nodes, devices):
        if not re.fullmatch(r"\d{1,9}(\.0*)?", count):
            raise FormatError(f"nodes and devices_per_node must be whole numbers, not {count!r}.")
    collective = _column_name(cells["collective"])
    return Measurement(
        _BY_LETTERS.get(collective.replace("_", ""), collective),
        int(float(nodes)),
        int(float(devices)),
        size,
        time + cells["unit"] if re.fullmatch(r"[-+\d.eE]+", time) else time,
        _column_name(cells.get("algorithm", "")) or "auto",
        cells.get("source") or path,
    )


def hardware_in(path: str | os.PathLike[str]) -> set[str]:
    """The values of the file's `hardware` column."""
    return {cells.get("hardware", "") for _, cells in _records(str(path))}


def read_measurements(
    path: str | os.PathLike[str], *, hardware: str | None = None, decimal: str | None = None
) -> list[Measurement]:
    """Read measured times of collectives from a CSV file.

    Args:
        path: A table with the columns collective, nodes, devices_per_node, bytes and time_us.
            Commas, semicolons, tabs or bars may separate its cells.
        hardware: Keep only the rows with this value in a column of that name. None keeps all.
        decimal: "." or ",". None takes the mark that the file's numbers show.

    Returns:
        A measurement for each row, for `calibrate`.

    Raises:
        FormatError: If a column is missing, a row is damaged, or a number is ambiguous. It names
            the line.
    """
    if decimal not in (None, ".", ","):
        raise FormatError(f"decimal must be '.' or ',', not {decimal!r}.")
    records = list(_records(str(path)))
    decimal = decimal or _decimal_mark(records)
    measurements = []
    for line, cells in records:
        try:
            if hardware in (None, cells.get("hardware", "")):
                measurements.append(_measurement(cells, decimal, str(path)))
        except MeshsimError as error:
            raise FormatError(f"{path}, line {line}: {error}") from None
    if records and not measurements:
        raise FormatError(
            f"{path}: {unknown('hardware', hardware, sorted(hardware_in(path) - {''}))}"
        )
    if not measurements:
        raise FormatError(f"{path} has a header but no rows.")
    return measurements
