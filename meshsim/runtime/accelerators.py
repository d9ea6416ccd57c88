"""A rank's accelerator: streams that its host feeds with work, and the memory that it holds.

The host is a stream too. It issues each kernel, which runs when its own stream gets to it. So the
host runs ahead, until it asks for a result. All of this only writes the rank's log.
"""

from collections.abc import Iterable

from meshsim.runtime.ranks import Call, LocalAction, LogEntry, Verb
from meshsim.workloads.actions import COMPUTE_STREAM, DELAY, HOLD
from meshsim.workloads.steps import HOST_STREAM

MARK = LocalAction(DELAY, 0.0, "")


class Accelerator:
    """A *place* is the number of a line of the log. `host_time` is that to issue one kernel."""

    def __init__(self, host_time: float) -> None:
        self.log: list[LogEntry] = []
        self.stream = COMPUTE_STREAM
        self.blocks_host = False  # whether it is the host that waits for the calls now being made
        self.allocated = 0
        self.is_open = True
        self._issuing = LogEntry("compute", LocalAction(DELAY, host_time, "launch"), HOST_STREAM)
        self._issued: tuple[int, ...] = ()
        self._latest: dict[str, int] = {}
        self._host_awaits: set[Call] = set()

    def launch(self, work: LocalAction) -> int:
        self._issued = (self._add(self._issuing),)
        return self._add(LogEntry("compute", work, self.stream, self._issued))

    def note(self, verb: Verb, subject: Call | LocalAction) -> None:
        """A call is posted on the stream in use, and waited for on the one that is in use then."""
        if isinstance(subject, LocalAction):
            self._add(LogEntry(verb, subject, self.stream, self._issued))
        elif verb == "post":
            if self.blocks_host:
                self._host_awaits.add(subject)
            self._issued = (self._add(self._issuing),)
            self._add(LogEntry(verb, subject, self.stream, self._issued))
        elif subject in self._host_awaits:
            self._host_awaits.remove(subject)
            self._issued = (self._add(LogEntry(verb, subject, HOST_STREAM)),)
        else:
            self._add(LogEntry(verb, subject, self.stream))

    def mark(self, stream: str, name: str = "") -> int:
        """The place that is reached when all that a stream has been given so far is done."""
        return self._add(LogEntry("compute", MARK._replace(name=name), stream, self._issued))

    def wait(self, stream: str, places: Iterable[int]) -> None:
        place = self._add(LogEntry("compute", MARK, stream, tuple(places)))
        if stream == HOST_STREAM:
            self._issued = (place,)

    def synchronize(self) -> None:
        self.wait(HOST_STREAM, [at for name, at in self._latest.items() if name != HOST_STREAM])

    def hold(self, nbytes: int, name: str) -> None:
        """Take memory, or give it back. An allocator does so in program order: on one stream."""
        self.allocated += nbytes
        self.log.append(LogEntry("compute", LocalAction(HOLD, nbytes, name)))

    def is_latest(self, place: int) -> bool:
        """Whether nothing has been given to the stream in use since then."""
        return self._latest.get(self.stream) == place

    def rewrite(self, place: int, work: LocalAction) -> None:
        self.log[place] = self.log[place]._replace(subject=work)

    def _add(self, entry: LogEntry) -> int:
        self._latest[entry.stream] = len(self.log)
        self.log.append(entry)
        return len(self.log) - 1
