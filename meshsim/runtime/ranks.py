"""A rank of a running program: how it starts a call, waits for it, and keeps a log of both."""

import threading
from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal, NamedTuple, NoReturn, TypeAlias

import numpy as np

from meshsim.errors import MeshsimError
from meshsim.runtime.groups import Group
from meshsim.runtime.scheduler import Scheduler, Stopped, Turn
from meshsim.runtime.terms import Out, Terms
from meshsim.runtime.traffic import Traffic
from meshsim.support.sites import Site, call_site
from meshsim.workloads.actions import COMPUTE_STREAM, SECONDS, Compute, Delay, Hold

__tracebackhide__ = True

Verb: TypeAlias = Literal["compute", "post", "wait"]

CURRENT: ContextVar["Rank"] = ContextVar("rank")


class Killed(BaseException):
    """Unwinds a rank that a `Kill` fault has ended."""


@dataclass(slots=True, eq=False)
class Call:
    """One rank's side of a collective or of a message."""

    rank: "Rank"
    group: Group
    position: int  # of the rank, in the group
    terms: Terms
    site: Site
    data: Any = None  # what it gives
    out: Out = None  # where the result must fit
    number: int | None = None  # of a collective: how many the group had before it
    peer: int | None = None  # of a message; None is any
    tag: int | None = None
    done: bool = False
    result: Any = None
    traffic: Traffic | None = None

    def complete(self, result: Any, traffic: Traffic | None = None) -> None:
        self.done, self.result, self.traffic, self.data = True, result, traffic, None
        if self.rank.blocked_in is self:
            self.rank.blocked_in = None
            self.rank.scheduler.wake(self.rank)


class Work(NamedTuple):
    action: Compute | Delay | Hold
    amount: float
    name: str = "compute"


class Entry(NamedTuple):
    """A line of a rank's log, from which the workload is written after the run."""

    verb: Verb
    subject: Call | Work
    stream: str = COMPUTE_STREAM
    after: tuple[int, ...] = ()  # earlier lines, on other streams


class Rank(Turn):
    """`libraries` are the paths whose lines are not the user's. It has no log if not traced."""

    def __init__(
        self, number: int, world: Group, scheduler: Scheduler, libraries: tuple[str, ...]
    ) -> None:
        super().__init__(number)
        self.world, self.scheduler, self.libraries = world, scheduler, libraries
        self.communicators: dict[Group, Any] = {}  # so that it gets the same one again
        self.blocked_in: Call | None = None
        self.polling: Call | None = None
        self.unwaited: dict[Call, None] = {}
        self.log: list[Entry] | None = None
        self.streams: Callable[[Verb, Call | Work], None] | None = None  # writes the log, if given
        self.matcher: Callable[[Call, Callable[[Call], None]], None] | None = None
        self.calls_made = 0
        self.kill_at: float = np.inf
        self.killed_at: Site | None = None
        self.compute_factor, self.call_delay = 1.0, 0.0

    @cached_property
    def rng(self) -> np.random.Generator:
        return np.random.default_rng(np.random.SeedSequence(0, spawn_key=(self.number,)))

    def require_turn(self) -> None:
        if threading.current_thread() is not self.thread:
            raise MeshsimError(
                f"this belongs to rank {self.number} of a program, and only that rank can use it: "
                "not another rank, not another thread, and not after the run has ended."
            )
        if self.scheduler.stopping:
            raise Stopped

    def begin_call(self) -> Site:
        """The moment at which faults strike, and at which a seeded run may switch ranks."""
        self.require_turn()
        site = call_site(self.libraries)
        self.calls_made += 1
        if self.calls_made >= self.kill_at:
            self.killed_at = self.killed_at or site
            raise Killed
        if self.call_delay:
            self.note("compute", Work(SECONDS, self.call_delay))
        if self.scheduler.shuffles:
            self.scheduler.give_way(self)
        return site

    def post(self, call: Call, match: Callable[[Call], None], block: bool) -> None:
        """Offer a call to the other ranks. A disagreement with them ends the whole run."""
        self.scheduler.note_progress()
        self.note("post", call)
        if block:  # before matching, so that the last rank to arrive is woken in order too
            self.blocked_in = call
        try:
            self.matcher(call, match) if self.matcher else match(call)
        except MeshsimError as error:
            self.fail(error)
        if block:
            self.scheduler.sleep(self)

    def block(self, call: Call) -> None:
        if not call.done:
            self.blocked_in = call
            self.scheduler.sleep(self)

    def poll(self, call: Call) -> None:
        """Let the other ranks run once."""
        self.polling = call
        self.scheduler.poll(self)
        self.polling = None

    def fail(self, error: MeshsimError) -> NoReturn:
        """End the run in a way that the rank's own code cannot catch."""
        self.scheduler.fail(error)
        raise Stopped

    def note(self, verb: Verb, subject: Call | Work) -> None:
        if self.streams:
            self.streams(verb, subject)
        elif self.log is not None:
            self.log.append(Entry(verb, subject))


def current_rank(caller: str) -> Rank:
    if (rank := CURRENT.get(None)) is None:
        raise MeshsimError(f"{caller} works only inside a program that spmd or shard_map runs.")
    return rank
