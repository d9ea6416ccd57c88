"""Tables of results, for terminals, notebooks, spreadsheets and pandas."""

import csv
import io
import numbers
import os
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias, overload

import numpy as np

from meshsim.errors import FormatError, unknown
from meshsim.support.files import write_atomically
from meshsim.support.tables import html_table, one_line, text_table

if TYPE_CHECKING:
    import pandas

Record: TypeAlias = dict[str, Any]

_MOST_ROWS_SHOWN = 60
_STARTS_A_FORMULA = ("=", "+", "-", "@")


class View(NamedTuple):
    """What a table shows: its first rows as text, and sentences to go under them."""

    header: Sequence[str]
    rows: Sequence[Sequence[str]]
    align: str
    notes: Sequence[str]


class Tabular(ABC):
    """The conversions and displays that all results share."""

    @property
    @abstractmethod
    def columns(self) -> tuple[str, ...]:
        """The keys of each record, in order."""

    @abstractmethod
    def to_records(self) -> list[Record]:
        """A new dict for each row."""

    @abstractmethod
    def _view(self, most: int = ...) -> View: ...

    def to_csv(self, path: str | os.PathLike[str] | None = None) -> str:
        """Write the rows as CSV.

        Text that a spreadsheet would run as a formula gets a leading apostrophe.

        Args:
            path: A file to write it to as well. One already there is replaced whole.

        Returns:
            The text, with a line of headers first.

        Raises:
            OSError: If the file cannot be written.
        """
        lines = [self.columns, *(record.values() for record in self.to_records())]
        text = "".join(map(_csv_line, lines))
        if path is not None:
            write_atomically(path, text)
        return text

    def to_pandas(self) -> "pandas.DataFrame":
        """Convert the rows for pandas, which meshsim does not install by default.

        Returns:
            A DataFrame with the same `columns`.

        Raises:
            ImportError: If pandas is missing.
        """
        import pandas

        return pandas.DataFrame(self.to_records(), columns=list(self.columns))

    def __repr__(self) -> str:
        header, rows, align, notes = self._view()
        flat = [[" ".join(cell.splitlines()) for cell in row] for row in (header, *rows)]
        return "\n".join([*([text_table(flat[0], flat[1:], align)] if rows else []), *notes])

    def _repr_html_(self) -> str:
        return html_table(*self._view())


def _csv_line(values: Iterable[object]) -> str:
    line = io.StringIO()
    # With its default line ending, the writer quotes both kinds of line break.
    csv.writer(line).writerow(map(_csv_cell, values))
    return line.getvalue().removesuffix("\r\n") + "\n"


def _csv_cell(value: object) -> str:
    text = "" if value is None else one_line(value)
    is_formula = text.lstrip().startswith(_STARTS_A_FORMULA) or text.startswith(("\t", "\r"))
    return f"'{text}" if is_formula and not isinstance(value, numbers.Number) else text


def _shown(value: object) -> str:
    if isinstance(value, float | np.floating):
        return f"{value:.5g}"
    return "" if value is None else one_line(value)


class Table(Tabular, Sequence[Record]):
    """Rows with named columns. `table[0]` is a row as a dict, and `table["time"]` a column.

    Args:
        records: The rows, each of which maps names of columns to values. A row that lacks a column
            holds None there.

    Raises:
        FormatError: If a row is no mapping.

    Example:
        >>> table = Table([{"nodes": 2, "time": 0.5}, {"nodes": 4, "time": 0.25}])
        >>> table
        nodes  time
            2   0.5
            4  0.25
        >>> table["time"]
        [0.5, 0.25]
    """

    def __init__(self, records: Iterable[Mapping[str, Any]] = ()) -> None:
        rows = list(records)
        for row in rows:
            if not isinstance(row, Mapping):
                raise FormatError(f"a row maps column names to values, and {row!r} does not.")
        self._columns = tuple(dict.fromkeys(name for row in rows for name in row))
        self._rows = [tuple(map(row.get, self._columns)) for row in rows]
        self._parameters: tuple[str, ...] = ()
        self._unfinished = 0

    @property
    def columns(self) -> tuple[str, ...]:
        """The names of the columns, in order."""
        return self._columns

    @property
    def parameters(self) -> tuple[str, ...]:
        """The columns that a sweep varied."""
        return self._parameters

    @property
    def interrupted(self) -> bool:
        """Whether Ctrl-C stopped the sweep, so that some points have no row."""
        return self._unfinished > 0

    def to_records(self) -> list[Record]:
        """List the rows as plain data.

        Returns:
            A new dict for each row, with the keys of `columns`.
        """
        return list(self)

    def __len__(self) -> int:
        return len(self._rows)

    @overload
    def __getitem__(self, key: int) -> Record: ...
    @overload
    def __getitem__(self, key: slice) -> "Table": ...
    @overload
    def __getitem__(self, key: str) -> list[Any]: ...
    def __getitem__(self, key: int | slice | str) -> "Record | Table | list[Any]":
        if isinstance(key, str):
            if key not in self._columns:
                raise KeyError(unknown("column", key, self._columns))
            column = self._columns.index(key)
            return [row[column] for row in self._rows]
        if isinstance(key, slice):
            part = Table()
            part.__dict__.update(self.__dict__, _rows=self._rows[key])
            return part
        return dict(zip(self._columns, self._rows[key], strict=True))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Table) and self.to_records() == other.to_records()

    def _view(self, most: int = _MOST_ROWS_SHOWN) -> View:
        errors = self["error"] if "error" in self._columns else []
        failed = sum(error is not None for error in errors)
        names = [name for name in self._columns if name != "error" or failed]
        first = self[:most].to_records()
        notes = []
        if len(first) < len(self):
            notes.append(f"... and {len(self) - len(first):,} more rows.")
        if failed and self._parameters:
            notes.append(f"{failed:,} of {len(self):,} points failed.")
        if self._unfinished:
            notes.append(f"Interrupted, with {self._unfinished:,} points left to run.")
        numeric = (
            all(isinstance(row[name], numbers.Number | None) for row in first) for name in names
        )
        return View(
            [str(name) for name in names],
            [[_shown(row[name]) for name in names] for row in first],
            "".join(">" if is_numeric else "<" for is_numeric in numeric),
            notes or ([] if first else ["The table is empty."]),
        )


def view_of(table: Tabular, rows: int) -> View:
    return table._view(rows)
