"""What waited for what on one rank.

The host is one chain of moments. A GPU operation comes after the moment at which it was issued and
after its stream's last operation. A call that blocks returns after what it waited for. The hard
part is waits between streams, since `cudaStreamWaitEvent` names neither stream.
"""

import bisect
import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import partial

import numpy as np

from meshsim.formats.kineto.collectives import Collectives
from meshsim.formats.kineto.events import GpuEvent, HostCall, Recording, Sync, stream_name

ROUNDING = 1.0  # older files have whole microseconds
PROMPT = 20.0  # what can start at all starts within this many microseconds
_FULL_QUEUE = 256  # launches. CUDA queues about 1,024 commands, and a launch can take several.

BEFORE_THE_PROFILE = -math.inf


@dataclass(slots=True, eq=False)
class TimedNode:
    """An operation of the GPU or, with no `event`, a moment on the host."""

    start: float
    end: float
    event: GpuEvent | None = None
    issued: float = 0.0
    after: list["TimedNode"] = field(default_factory=list)
    ready: float = BEFORE_THE_PROFILE  # when the last of those was done
    done: float = 0.0  # kernels of one stream can overlap, but none is done before an earlier one

    def waits_for(self, nodes: Iterable["TimedNode"]) -> None:
        for node in nodes:
            self.after.append(node)
            if node.done > self.ready:
                self.ready = node.done
        self.done = max(self.end, self.ready)

    @property
    def is_collective(self) -> bool:
        return self.event is not None and self.event.is_collective


def issued_nodes(recording: Recording, launches: Mapping[int | None, HostCall]) -> list[TimedNode]:
    """The GPU's operations, each with the moment at which the host handed it over."""
    by_stream: dict[str, list[TimedNode]] = defaultdict(list)
    for event in sorted(recording.gpu_events, key=lambda event: (event.start, event.end)):
        nodes = by_stream[event.stream]
        launch = launches.get(event.correlation)
        if launch:
            issued = launch.start if _blocks_on(launch, event) else launch.end
        else:
            issued = math.inf if nodes and nodes[-1].issued > BEFORE_THE_PROFILE else -math.inf
        nodes.append(TimedNode(event.start, event.end, event, min(issued, event.start)))
    for nodes in by_stream.values():
        for earlier, later in zip(nodes[-2::-1], nodes[::-1], strict=False):
            earlier.issued = min(earlier.issued, later.issued)
    return sorted((n for nodes in by_stream.values() for n in nodes), key=lambda n: n.start)


def _blocks_on(launch: HostCall, event: GpuEvent) -> bool:
    """Whether a call returned only when its copy was done."""
    may_block = "Pageable" in event.name or ("Memcpy" in launch.name and "Async" not in launch.name)
    return event.is_copy and may_block and event.end <= launch.end + ROUNDING


def _finished(nodes: Iterable[TimedNode], moment: float) -> list[TimedNode]:
    """Nothing waited for what was still running when it went ahead."""
    return [node for node in nodes if node.done <= moment + ROUNDING]


class Dependencies:
    """Goes through the host's calls in order. `nodes` then has each after all that it waits for."""

    def __init__(
        self,
        operations: list[TimedNode],
        calls: list[HostCall],
        launches: Mapping[int | None, HostCall],
        syncs: Mapping[int, Sync],
        collectives: Collectives,
    ) -> None:
        self.nodes: list[TimedNode] = []
        self.inferred_waits = 0
        self._syncs = syncs
        self._collectives = collectives
        self._host: TimedNode | None = None
        self._given: dict[str, list[TimedNode]] = defaultdict(list)  # by stream
        self._ahead: dict[str, list[TimedNode]] = defaultdict(list)  # what its next one is after
        self._awaited: dict[tuple[str, str], int] = {}  # by two streams: how much of the second
        self._current = ""  # the stream that last got work other than a collective
        self._follows_collective = False
        # When waits were called: those of the current stream, and those of whichever is used next.
        self._waits_of: dict[str, list[float]] = defaultdict(list)
        self._loose_waits: list[float] = []
        self._recorded: dict[int, list[TimedNode]] = {}
        happenings = [
            *self._launches(operations, launches),
            *self._calls(operations, calls, launches),
        ]
        for _, _, happen in sorted(happenings, key=lambda each: each[:2]):
            happen()

    def _launches(
        self, operations: list[TimedNode], launches: Mapping[int | None, HostCall]
    ) -> Iterator[tuple[float, float, Callable[[], object]]]:
        """When each thing happens, its place among those at that time, and what it does."""
        for node in operations:
            assert node.event
            is_late = node.issued > BEFORE_THE_PROFILE
            launch = launches.get(node.event.correlation)
            # Launches at one time keep the order of their starts, and so that of their stream.
            yield node.issued, 1 if is_late else node.start, partial(self._launch, node, node.event)
            if launch and _blocks_on(launch, node.event):
                yield launch.end, 2, partial(self._moment, launch.end, [node])

    def _calls(
        self,
        operations: list[TimedNode],
        calls: list[HostCall],
        launches: Mapping[int | None, HostCall],
    ) -> Iterator[tuple[float, float, Callable[[], object]]]:
        launched = {node.event.correlation for node in operations if node.event}
        launching = sorted(
            (c for key in launched if (c := launches.get(key))), key=lambda c: c.start
        )
        threads = {call.thread for call in launching}
        calls = [call for call in calls if call.thread in threads]
        slowed = _slowed_by_a_full_queue(calls, launches, operations)
        records = {sync.record: sync for sync in self._syncs.values() if sync.record >= 0}
        inside = sorted(self._collectives.operators.values(), key=lambda each: each.start)
        for number, call in enumerate(calls):
            if call.name.endswith("StreamWaitEvent"):
                is_collectives_own = _is_inside(call, inside)
                yield call.start, 2, partial(self._stream_wait, call, is_collectives_own)
            elif call.correlation in records:
                yield call.start, 2, partial(self._record, records[call.correlation])
            if (_synchronizes(call) or number in slowed) and not _is_passed(call, launching):
                yield call.start, 2, partial(self._moment, call.start, [])
                yield call.end, 0 if call.end > call.start else 2, partial(self._return, call)

    def _moment(self, time: float, awaited: list[TimedNode]) -> TimedNode:
        """The host reaches `time`, having waited for some operations."""
        if awaited or not self._host or time > self._host.end:
            node = TimedNode(time, time)
            node.waits_for([*filter(None, [self._host]), *awaited])
            self.nodes.append(node)
            self._host = node
        return self._host

    def _launch(self, node: TimedNode, event: GpuEvent) -> None:
        stream = event.stream
        given = self._given[event.stream]
        node.waits_for(given[-1:])
        if node.issued > BEFORE_THE_PROFILE:
            node.waits_for([self._moment(node.issued, [])])
        if event.is_collective and stream != self._current:
            # It reads what the current stream has made so far, and the last wait was for that.
            if event not in self._collectives.operators:
                del self._loose_waits[-1:]
            node.waits_for(self._awaited_by(self._current, node.start))
            node.waits_for(_finished(self._ahead[stream], node.start))
            self._follows_collective = True
        else:
            node.waits_for(self._awaited_by(stream, node.start))
            self._current = stream
            self._follows_collective = False
        if node.start > node.ready + PROMPT / 2:
            node.waits_for(self._released(node.ready, node.start, PROMPT * 2))
        node.after = list(dict.fromkeys(node.after))
        given.append(node)
        self._ahead[stream] = [node]
        self.nodes.append(node)

    def _stream_wait(self, call: HostCall, is_collectives_own: bool) -> None:
        sync = self._syncs.get(-1 if call.correlation is None else call.correlation)
        if sync and sync.record in self._recorded:
            self._ahead[stream_name(sync.device, sync.stream)] += self._recorded[sync.record]
        elif is_collectives_own:
            return
        elif sync:
            self._waits_of[stream_name(sync.device, sync.stream)].append(call.start)
        elif self._follows_collective:  # `work.wait()`, on the stream that it was called from
            self._waits_of[self._current].append(call.start)
            self._follows_collective = False
        else:
            self._loose_waits.append(call.start)

    def _record(self, sync: Sync) -> None:
        ahead = self._ahead[stream_name(sync.device, sync.wait_on_stream)]
        self._recorded[sync.record] = list(dict.fromkeys(ahead))

    def _awaited_by(self, stream: str, moment: float) -> list[TimedNode]:
        """What a stream had waited for, when it went ahead at `moment`."""
        for called in [*self._waits_of.pop(stream, []), *self._loose_waits]:
            self._ahead[stream] += self._newest_unawaited(stream, called, moment)
        self._loose_waits.clear()
        return _finished(self._ahead[stream], moment)

    def _newest_unawaited(self, stream: str, called: float, moment: float) -> list[TimedNode]:
        """What a wait was most likely for: it was issued before the call, and done by `moment`."""
        candidates = []
        for other, given in self._given.items():
            count = min(
                bisect.bisect_right(given, called, key=lambda node: node.issued),
                bisect.bisect_right(given, moment + ROUNDING, key=lambda node: node.done),
            )
            if other != stream and count > self._awaited.get((stream, other), 0):
                candidates.append((given[count - 1].issued, other, count))
        if not candidates:
            return []
        _, other, count = max(candidates)
        self._awaited[stream, other] = count
        self.inferred_waits += 1
        return [self._given[other][count - 1]]

    def _released(self, since: float, moment: float, within: float) -> list[TimedNode]:
        """The operation whose end let something go ahead at `moment`, if one ended just before."""
        last = (
            given[count - 1]
            for given in self._given.values()
            if (count := bisect.bisect_right(given, moment + ROUNDING, key=lambda node: node.done))
        )
        ended = [node for node in last if node.done > max(since, moment - within)]
        # A stream of short kernels always has one that has just ended, so a collective tells more.
        ended.sort(key=lambda node: (node.is_collective and node.done > moment - PROMPT, node.done))
        return ended[-1:]

    def _return(self, call: HostCall) -> None:
        sync = self._syncs.get(-1 if call.correlation is None else call.correlation)
        awaited: list[TimedNode] = []
        if call.name.endswith("StreamSynchronize"):
            stream = stream_name(sync.device, sync.stream) if sync else self._current
            awaited = self._awaited_by(stream, call.end)
        elif call.name.endswith("EventSynchronize"):
            awaited = _finished(self._recorded.get(sync.record, []) if sync else [], call.end)
        elif _synchronizes(call):
            awaited = _finished((n for given in self._given.values() for n in given[-1:]), call.end)
        ready = max([call.start, *(node.done for node in awaited)])
        if call.end > ready + PROMPT or not awaited:
            awaited += self._released(ready, call.end, math.inf)
        self._moment(call.end, awaited)


def _synchronizes(call: HostCall) -> bool:
    return call.name.endswith("Synchronize") or call.name in ("cudaFree", "hipFree")


def _is_inside(call: HostCall, operators: list[HostCall]) -> bool:
    place = bisect.bisect_right(operators, call.start, key=lambda each: each.start)
    return any(
        each.thread == call.thread and call.start <= each.end
        for each in operators[max(0, place - 1) : place]
    )


def _is_passed(call: HostCall, launching: list[HostCall]) -> bool:
    """Whether another thread went on launching meanwhile, so that the host did not wait."""
    first = bisect.bisect_right(launching, call.start, key=lambda each: each.start)
    last = bisect.bisect_left(launching, call.end, key=lambda each: each.start)
    return any(launching[i].thread != call.thread for i in range(first, last))


def _slowed_by_a_full_queue(
    calls: list[HostCall], launches: Mapping[int | None, HostCall], operations: list[TimedNode]
) -> set[int]:
    """Far ahead of the GPU, any call can block until there is room for its command."""
    ends = {node.event.correlation: node.end for node in operations if node.event}
    queued = [(launches[key].end, end) for key, end in ends.items() if key in launches]
    entered, left = np.sort(np.reshape(queued, (-1, 2)), axis=0).T
    starts, lengths = np.reshape([(c.start, c.end - c.start) for c in calls], (-1, 2)).T
    is_full = np.searchsorted(entered, starts) - np.searchsorted(left, starts) >= _FULL_QUEUE
    if not is_full.any():
        return set()
    _, name = np.unique([call.name for call in calls], return_inverse=True)
    quick = np.array([np.quantile(lengths[name == i], 0.05) for i in range(name.max() + 1)])
    is_slow = lengths > 2 * np.minimum(quick[name], PROMPT) + 2 * ROUNDING
    return set(np.flatnonzero(is_full & is_slow).tolist())
