"""A trace as text."""

from collections import defaultdict
from collections.abc import Sequence

from meshsim.cost.estimates import label_of
from meshsim.errors import name_ranks
from meshsim.support.tables import text_table
from meshsim.units import format_size, format_time
from meshsim.workloads.timeline import Event, Span, axis_label, timelines

_MOST_EVENTS_LISTED = 40
_MOST_CLOCKS_LISTED = 16


def event_table(events: Sequence[Event], times: str) -> str:
    """A row for each event or, if they are many, for each kind. `times` says what those are."""
    if len(events) > _MOST_EVENTS_LISTED or any(event.site for event in events):
        return text_table(*summary_rows(events, times))
    rows = [
        (
            event.collective,
            axis_label(event.axis),
            _size(event),
            _algorithm(event),
            format_time(event.time),
            str(event.bottleneck or "none"),
        )
        for event in events
    ]
    header = ("collective", "axis", "size", "algorithm", times, "limiting link")
    return text_table(header, rows, "<<><><")


def _size(event: Event) -> str:
    is_known = event.nbytes or event.estimate or event.collective == "barrier"
    return format_size(event.nbytes) if is_known else "unknown"


def _algorithm(event: Event) -> str:
    return label_of(event.estimate) if event.estimate else event.algorithm


def summary_rows(
    events: Sequence[Event], times: str
) -> tuple[tuple[str, ...], list[tuple[str, ...]], str]:
    """Communication by group and call site. Calls and times are those of the busiest group."""
    kinds: dict[tuple[str, str, str], list[Event]] = defaultdict(list)
    for event in events:
        kinds[event.collective, axis_label(event.axis), event.site or ""].append(event)
    rows: list[tuple[str, ...]] = []
    for (collective, axis, site), alike in kinds.items():
        by_group: dict[bytes, list[float]] = defaultdict(list)
        for event in alike:
            by_group[event.groups[0].tobytes()].append(event.time)
        largest = max(alike, key=lambda event: event.nbytes)
        rows.append(
            (
                collective,
                axis,
                f"{max(map(len, by_group.values())):,}",
                _size(largest),
                _algorithm(largest),
                format_size(sum(event.bytes_moved for event in alike)),
                format_time(max(map(sum, by_group.values()))),
                site,
            )
        )
    header = ("collective", "group", "calls", "largest", "algorithm", "moved", times)
    return (*header, "call site" if any(e.site for e in events) else ""), rows, "<<>><>><"


def clock_table(spans: Sequence[Span], times: str) -> str:
    """Where each rank's time went. Ranks whose rows would read the same share one."""
    alike: dict[tuple[str, ...], list[int]] = defaultdict(list)
    for timeline in timelines(spans):
        alike[tuple(map(format_time, timeline.clock()))] += timeline.ranks.tolist()
    rows = [(name_ranks(ranks), *cells) for cells, ranks in alike.items()]
    header = (f"{times} for", "compute", "communication", "waiting", "ends at")
    table = text_table(header, rows[:_MOST_CLOCKS_LISTED], "<>>>>")
    more = len(rows) - _MOST_CLOCKS_LISTED
    return f"{table}\n... and {more:,} more rows: see `clocks`." if more > 0 else table
