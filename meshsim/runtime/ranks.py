"""A rank of a running program: how it starts a call, waits for it, and keeps a log of both."""

import math
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextvars import ContextVar
from dataclasses import dataclass
from functools import cached_property
from threading import get_ident
from typing import Any, Literal, NamedTuple, NoReturn, TypeAlias
from weakref import WeakKeyDictionary

import numpy as np

from meshsim.errors import MeshsimError, MismatchError
from meshsim.runtime.groups import Group
from meshsim.runtime.scheduler import Scheduler
from meshsim.runtime.signatures import Out, Signature
from meshsim.runtime.traffic import Traffic
from meshsim.runtime.turns import OWN, Turn
from meshsim.support.call_sites import CallSite, call_site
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
    signature: Signature
    site: CallSite
    data: Any = None  # what it gives
    out: Out = None  # where the result must fit
    number: int | None = None  # of a collective: how many the group had before it
    peer: int | None = None  # of a message; None is any
    tag: int | None = None
    done: bool = False
    result: Any = None
    traffic: Traffic | None = None
    timed_out: bool = False  # so it need not be waited for again

    def complete(self, result: Any, traffic: Traffic | None = None) -> None:
        self.done = True
        self.result = result
        self.traffic = traffic
        self.data = None
        rank = self.rank
        if rank.blocked_in is self:
            rank.scheduler.wake(rank)
        for turn in rank.others:
            if turn.blocked_in is self:
                rank.scheduler.wake(turn)


class LocalAction(NamedTuple):
    action: Compute | Delay | Hold
    amount: float
    name: str = "compute"


class LogEntry(NamedTuple):
    """A line of a rank's log, from which the workload is written after the run."""

    verb: Verb
    subject: Call | LocalAction
    stream: str = COMPUTE_STREAM
    after: tuple[int, ...] = ()  # earlier lines, on other streams


class Rank(Turn):
    """`libraries` are the paths whose lines are not the user's. It has no log if not traced."""

    def __init__(
        self, number: int, world: Group, scheduler: Scheduler, libraries: tuple[str, ...]
    ) -> None:
        super().__init__(number)
        self.world = world
        self.scheduler = scheduler
        self.libraries = libraries
        self.communicators: dict[Group, Any] = {}  # so that it gets the same one again
        # Its own copy of each pool that it has used.
        self.pools: WeakKeyDictionary[ThreadPoolExecutor, ThreadPoolExecutor] = WeakKeyDictionary()
        self.unwaited: dict[Call, None] = {}
        self.log: list[LogEntry] | None = None
        # A virtual GPU sets the first, to write the log. A partial run sets the second.
        self.streams: Callable[[Verb, Call | LocalAction], None] | None = None
        self.matcher: Callable[[Call, Callable[[Call], None]], None] | None = None
        self.calls_made = 0
        self.kill_at: float = np.inf
        self.killed_at: CallSite | None = None
        self.compute_factor = 1.0
        self.call_delay = 0.0

    @cached_property
    def rng(self) -> np.random.Generator:
        return np.random.default_rng(np.random.SeedSequence(0, spawn_key=(self.number,)))

    def require_turn(self) -> Turn:
        """That of the calling thread, which must be this rank's."""
        scheduler = self.scheduler
        if scheduler.running is self and self.ident == get_ident() and not scheduler.stopping:
            return self
        if not (turn := OWN.turn) or turn.owner is not self:
            raise MeshsimError(
                f"this belongs to rank {self.number} of a program, and only that rank and the "
                "threads that it starts can use it: not another rank, and not after the run "
                "has ended."
            )
        scheduler.come_back(turn)
        if scheduler.stopping:
            turn.stop()
        return turn

    def begin_call(self, skip: int = 0) -> CallSite:
        """The moment at which faults strike, and at which a seeded run may switch ranks.

        skip: how many frames, from the caller outwards, are known to be meshsim's.
        """
        turn = self.require_turn()
        site = call_site(self.libraries, skip)
        self.calls_made += 1
        if self.calls_made >= self.kill_at:
            self.killed_at = self.killed_at or site
            raise Killed
        if self.call_delay:
            self.note("compute", LocalAction(SECONDS, self.call_delay))
        if self.scheduler.shuffles:
            self.scheduler.give_way(turn)
        return site

    def post(self, call: Call, match: Callable[[Call], None], block: bool) -> None:
        """Offer a call to the other ranks. A disagreement with them ends the whole run."""
        scheduler = self.scheduler
        turn = scheduler.running or self
        scheduler.idle_polls = 0
        if self.log is not None:
            self.note("post", call)
        if block:  # before matching, so that the last rank to arrive is woken in order too
            turn.blocked_in = call
        try:
            if self.matcher:
                self.matcher(call, match)
            else:
                match(call)
        except MeshsimError as error:
            scheduler.fail(error)
        if scheduler.stopping:
            turn.stop()
        if block:
            scheduler.sleep(turn)

    def block(self, call: Call) -> None:
        if not call.done:
            turn = self.require_turn()
            turn.blocked_in = call
            self.scheduler.sleep(turn)

    def block_for(
        self, call: Call, seconds: float | None, is_over: Callable[[], bool] | None = None
    ) -> str | None:
        """Wait for a call, or until `is_over()`. If the time runs out, say who waits for whom."""
        turn = self.require_turn()
        is_done = is_over or (lambda: call.done)
        if not is_done():
            turn.blocked_in = call
            self.scheduler.wait(turn, is_over, math.inf if seconds is None else seconds)
        if is_done():
            return None
        if is_over and not turn.is_overdue:  # another rank got there first
            return self.block_for(call, seconds, is_over)
        turn.blocked_in = call
        call.timed_out = True
        stall = self.scheduler.diagnose()
        turn.blocked_in = None
        if isinstance(stall, MismatchError):
            self.fail(stall)
        return str(stall).partition("\n")[2]

    def poll(self, call: Call) -> None:
        """Let the other ranks run once."""
        turn = self.require_turn()
        turn.polling = call
        self.scheduler.poll(turn)
        turn.polling = None

    def fail(self, error: MeshsimError) -> NoReturn:
        """End the run in a way that the rank's own code cannot catch."""
        self.scheduler.fail(error)
        (OWN.turn or self).stop()

    @property
    def awaited(self) -> list[Call]:
        """The calls that its threads wait for, or poll."""
        return [call for turn in (self, *self.others) if (call := turn.blocked_in or turn.polling)]

    def note(self, verb: Verb, subject: Call | LocalAction) -> None:
        if self.streams:
            self.streams(verb, subject)
        elif self.log is not None:
            self.log.append(LogEntry(verb, subject))


def current_rank(caller: str) -> Rank:
    if (rank := CURRENT.get(None)) is None:
        raise MeshsimError(f"{caller} works only inside a program that spmd or shard_map runs.")
    return rank
