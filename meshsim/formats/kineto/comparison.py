"""Each collective's measured time beside its predicted one, to find a slow link or a straggler."""

import statistics
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence

from meshsim.errors import counted, name_ranks
from meshsim.formats.kineto.matching import MatchedTransfer
from meshsim.sweeps.table import Record, Table, View
from meshsim.units import format_size, format_time

_MOST_ROWS = 24
_HEADER = (
    "collective",
    "among",
    "size",
    "calls",
    "measured",
    "predicted",
    "ratio",
    "first waits",
    "last to arrive",
)


def record_of(transfer: MatchedTransfer, predicted: float | None) -> Record:
    measured = transfer.duration / 1e6
    parts = transfer.parts
    waited = [transfer.start - part.start for part in parts if part not in transfer.early]
    is_shared = len(parts) > 1
    return {
        "collective": transfer.name,
        "ranks": name_ranks(transfer.group.ranks if transfer.group else [parts[0].of.rank]),
        "nbytes": transfer.nbytes,
        "measured": measured,
        "predicted": predicted,
        "ratio": measured / predicted if predicted else None,
        "waiting": max(waited) / 1e6 if is_shared else None,
        "last_rank": max(parts, key=lambda part: part.start).of.rank if is_shared else None,
    }


class Comparison(Table):
    """A row for each collective. If they are many, it shows the medians of those that are alike."""

    def _view(self, most: int = _MOST_ROWS) -> View:
        alike: dict[object, list[Record]] = defaultdict(list)
        for number, row in enumerate(self):
            key = row["collective"], row["ranks"], row["nbytes"]
            alike[key if len(self) > most else number].append(row)
        longest = sorted(alike.values(), key=lambda rows: -sum(row["measured"] for row in rows))
        shown = {id(rows) for rows in longest[:most]}
        cells = [_cells(rows) for rows in alike.values() if id(rows) in shown]
        used = [i for i in range(len(_HEADER)) if any(row[i] for row in cells)]
        notes = [*self._stragglers(), *self._slow_groups()]
        if rest := longest[most:]:
            notes.insert(0, f"... and {counted(sum(map(len, rest)), 'shorter collective')}.")
        return View(
            [_HEADER[i] for i in used],
            [[row[i] for i in used] for row in cells],
            "".join("<" if i < 2 else ">" for i in used),
            notes if cells else ["The profile has no collectives."],
        )

    def _stragglers(self) -> Iterator[str]:
        rows = [row for row in self if row["last_rank"] is not None]
        waiting: Counter[int] = Counter()
        for row in rows:
            waiting.update({row["last_rank"]: row["waiting"]})
        for rank, seconds in waiting.most_common(1):
            times = sum(row["last_rank"] == rank for row in rows)
            yield (
                f"Rank {rank} holds the others up most: it is last at {times:,} of "
                f"{counted(len(rows), 'collective')}, by {format_time(seconds)} in all."
            )

    def _slow_groups(self) -> Iterator[str]:
        rows = [row for row in self if row["ratio"]]
        by_group: dict[str, list[Record]] = defaultdict(list)
        for row in rows:
            by_group[row["ranks"]].append(row)
        if rows:
            yield f"Together they take {_ratio(rows):.3g} times what is predicted."
        if len(by_group) > 1:
            ranks, worst = max(by_group.items(), key=lambda each: _ratio(each[1]))
            yield f"Those among {ranks} fall furthest behind, at {_ratio(worst):.3g} times."


def _ratio(rows: Sequence[Record]) -> float:
    return float(sum(row["measured"] for row in rows) / sum(row["predicted"] for row in rows))


def _cells(rows: Sequence[Record]) -> list[str]:
    first = rows[0]

    def median(column: str) -> float:
        return float(statistics.median(row[column] or 0 for row in rows))

    def time(column: str) -> str:
        return "" if first[column] is None else format_time(median(column))

    last = statistics.mode(row["last_rank"] for row in rows)
    return [
        first["collective"],
        first["ranks"],
        "unknown" if first["nbytes"] is None else format_size(first["nbytes"]),
        f"{len(rows):,}" if len(rows) > 1 else "",
        time("measured"),
        time("predicted"),
        f"{median('ratio'):.2f}" if first["ratio"] else "",
        time("waiting"),
        "" if last is None else f"rank {last}",
    ]
