"""Waits that can end without a call being matched: sleeps, events, queues, keys and timeouts.

They end in the order of a clock of their own, on which computing takes no time. So a timeout
expires only when no rank can go on, however slow the host is, and then at once. A sleep also takes
its real time, since a program may measure it, or be waiting for another process.
"""

import math
import threading
import time
from collections.abc import Callable, Collection
from typing import NamedTuple

from meshsim.runtime.turns import Turn

# How long to wait for background threads, when they alone might still end a hang.
GRACE_SECONDS = 2.0

_LATEST = 0.5  # a sleep ends this late at most, even if other ranks are never idle
_SHORTEST = 1e-3  # so that a loop of sleep(0) moves the clock
_LOOK_EVERY = 1e-3  # for what a thread or a process outside the run may have done


class Wait(NamedTuple):
    is_over: Callable[[], bool] | None
    due: float  # by the waits' own clock
    real_due: float  # by time.monotonic; never, for the timeout of a call

    def has_ended(self, now: float) -> bool:
        return self.real_due + _LATEST <= now or bool(self.is_over and self.is_over())


class TimedWaits:
    """`away` are blocked in C, where nothing says for how long."""

    def __init__(self) -> None:
        self.of: dict[Turn, Wait] = {}
        self.away: set[Turn] = set()
        self._clock = 0.0
        self._looked_at: float | None = None

    def add(self, turn: Turn, is_over: Callable[[], bool] | None, seconds: float) -> None:
        real_due = math.inf if turn.blocked_in else time.monotonic() + seconds
        self.of[turn] = Wait(is_over, self._clock + max(seconds, _SHORTEST), real_due)

    def take_ended(self) -> list[Turn]:
        now = time.monotonic()
        return self._take([turn for turn, wait in self.of.items() if wait.has_ended(now)], False)

    def take_due(self, within: float) -> list[Turn]:
        """While others poll: the sleeps that are really over, or else a timeout this near."""
        now = time.monotonic()
        slept = [turn for turn, wait in self.of.items() if wait.real_due <= now]
        near = [t for t, w in self.of.items() if t.blocked_in and w.due - self._clock < within]
        return self._take(slept or near[:1], True)

    def asleep(self) -> list[Turn]:
        """Those that may go on with no help from another rank."""
        return [*(t for t, wait in self.of.items() if wait.real_due < math.inf), *self.away.copy()]

    def look_ahead(self, turns: Collection[Turn], quiet: float) -> tuple[list[Turn], float]:
        """Who is next, when none of `turns` is ready; or else how long to wait, which may be never.

        quiet: the real seconds since any rank got anywhere.
        """
        now = time.monotonic()
        ranks = [turn for turn in turns if turn.owner is turn]
        lives = any(not rank.ended for rank in ranks)
        needs_thread = any(not (r.ended or r.blocked_in) for r in ranks)

        def counts(turn: Turn, seconds: float) -> bool:
            if needs_thread or (not turn.is_daemon and (lives or bool(turn.blocked_in))):
                return True
            return quiet + seconds < GRACE_SECONDS and (lives or not turn.is_daemon)

        timed = {
            turn: wait
            for turn, wait in self.of.items()
            if wait.due < math.inf and counts(turn, 0 if turn.blocked_in else wait.real_due - now)
        }
        is_away = any(counts(turn, 0) for turn in self.away.copy())
        has_outsiders = needs_thread and _has_outsiders(turns)
        is_unsure = is_away or (has_outsiders and quiet < GRACE_SECONDS)
        self._clock += now - (self._looked_at or now)
        self._looked_at = None
        if not timed:
            return [], _LOOK_EVERY if is_away or has_outsiders else math.inf
        first = min(timed, key=lambda turn: (timed[turn].due, turn.number))
        due = timed[first].due
        if first.blocked_in and (due <= self._clock or not is_unsure):
            return [first], 0
        if not first.blocked_in and timed[first].real_due <= now:
            together = [turn for turn, wait in timed.items() if wait.due == due]
            return [turn for turn in together if timed[turn].real_due <= now], 0
        self._looked_at = now if first.blocked_in else None
        return [], min(_LOOK_EVERY * 5, timed[first].real_due - now)

    def expire(self, turns: list[Turn]) -> list[Turn]:
        """Move the clock to the end of these waits."""
        self._clock = max([self._clock, *(self.of[turn].due for turn in turns)])
        return self._take(turns, True)

    def _take(self, turns: list[Turn], is_overdue: bool) -> list[Turn]:
        for turn in turns:
            del self.of[turn]
            turn.blocked_in = None
            turn.is_overdue = is_overdue
        return turns


def _has_outsiders(turns: Collection[Turn]) -> bool:
    """Whether there are threads that take no turns, and so may set an event at any time."""
    known = {threading.current_thread(), *(turn.thread for turn in turns)}
    others = (thread for thread in threading.enumerate() if thread not in known)
    return any(not thread.name.startswith("meshsim") for thread in others)
