"""Spans as the JSON that Perfetto opens."""

import itertools
import json
from collections.abc import Iterator, Sequence
from typing import Any

from meshsim.errors import name_ranks
from meshsim.topology.network import MAX_DEVICES
from meshsim.workloads.timeline import Span, Timeline, timelines

_MOST_RANKS_APART = 256  # past this, like ranks share a track


def chrome_json(spans: Sequence[Span], times: str) -> str:
    """A process for each rank, with a thread for each activity. `times` says what those are."""
    tracks = timelines(spans)
    if sum(len(track.ranks) for track in tracks) <= _MOST_RANKS_APART:
        tracks = [Timeline(rank, each.spans) for each in tracks for rank in each.ranks[:, None]]
    # As on Linux, no two threads have one number, and that of a process means its main thread.
    tids = itertools.count(MAX_DEVICES)
    entries = [entry for track in tracks for entry in _entries(track, times, tids)]
    return json.dumps({"version": 1, "displayTimeUnit": "ns", "traceEvents": entries})


def _entries(track: Timeline, times: str, tids: Iterator[int]) -> Iterator[dict[str, Any]]:
    pid = int(track.ranks[0])
    title = f"{name_ranks(track.ranks.tolist())} ({times})"
    yield {"name": "process_name", "ph": "M", "pid": pid, "args": {"name": title}}
    # The spans of one thread must not overlap, so a busy kind gets further threads.
    threads: dict[int, tuple[str, int]] = {}
    for span in sorted(track.spans, key=lambda span: span.start):
        # Perfetto rounds a start and a length to nanoseconds, so round the two ends first.
        start, end = round(span.start * 1e9), round(span.end * 1e9)
        free = (tid for tid, (kind, last) in threads.items() if kind == span.kind and last <= start)
        tid = next(free, 0) or next(tids)
        where = {"pid": pid, "tid": tid}
        if tid not in threads:
            yield {"name": "thread_name", "ph": "M", **where, "args": {"name": span.kind}}
        threads[tid] = span.kind, end
        when = {"ts": start / 1e3, "dur": (end - start) / 1e3}
        details = {"args": {"flops": span.flops}} if span.flops else {}
        yield {"name": span.name, "cat": span.kind, "ph": "X", **where, **when, **details}
