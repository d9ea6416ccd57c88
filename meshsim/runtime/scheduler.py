"""Ranks take turns. Each sleeps on a lock of its own, which the rank before it releases.

When none is ready, the turn goes back to the thread that started the run. It ends the next sleep or
timeout. If there is none and some ranks have not returned, that is a deadlock, known at once.
"""

import contextvars
import math
import random
import threading
import time
from collections import deque
from collections.abc import Callable, Sequence
from functools import partial
from types import FrameType
from typing import Any

from meshsim.errors import DeadlockError, MeshsimError
from meshsim.runtime import threads
from meshsim.runtime.blocked_threads import ResumeHook, is_asleep
from meshsim.runtime.turns import OWN, Stopped, Turn
from meshsim.runtime.waits import GRACE_SECONDS, TimedWaits

__tracebackhide__ = True

# Polling is a deadlock after this many polls in which no rank got anywhere, or this long.
MAX_IDLE_POLLS = 200_000
MAX_IDLE_SECONDS = 10.0

_LOOK_EVERY = 0.01  # for a thread that is blocked, for the time limit, and for Ctrl-C on Windows
_LOOKS_IN_A_SLICE = 5  # for which one thread of a rank may keep the others waiting


class Scheduler:
    """With a seed, the next rank is drawn at random from those that are ready.

    `diagnose` says why no rank can go on. `when_idle` is called before that, and may `admit` more.
    """

    def __init__(self, seed: int | None, diagnose: Callable[[], MeshsimError]) -> None:
        self.running: Turn | None = None
        self.last: Turn | None = None  # to have had the turn
        self.stopping = False
        self.shuffles = seed is not None
        self.failure: BaseException | None = None
        self.raised_by: Turn | None = None
        self.diagnose = diagnose
        self.when_idle: Callable[[], None] = lambda: None
        self.idle_polls = 0  # whoever gets anywhere sets it to 0
        self._turns: dict[Turn, None] = {}
        self._context = contextvars.copy_context()
        self._random = random.Random(seed) if self.shuffles else None
        self._ready: deque[Turn] = deque()
        self._waits = TimedWaits()
        self._watch = threads.Watch()
        self._pollers: set[Turn] = set()
        self._starter = Turn(-1)  # its gate wakes the thread that started the run
        self._guard = threading.RLock()  # for what a thread may do without the turn
        self._unfinished = 0
        self._turns_given = 0
        self._next_review = 0
        self._idle_since = 0.0
        self._polled_since = 0.0

    def run(self, turns: Sequence[Turn], body: Callable[[Any], Any], timeout: float | None) -> None:
        """Call `body(turn)` on every turn's thread, until all have returned or `failure` is set."""
        deadline = time.monotonic() + (timeout or math.inf)
        interrupt = True  # after Ctrl-C or the time limit, a rank is still in the user's code
        try:
            self._body = body
            for turn in turns:
                self.admit(turn)
            while not self.stopping:
                with self._guard:
                    pause = self._look_at(busy) if (busy := self.running) else self._end_a_wait()
                if not self.stopping:
                    self._starter.gate.acquire(timeout=max(pause, 0))
                if time.monotonic() > deadline and not self.stopping:
                    return self._overrun(timeout)
            interrupt = False
        finally:
            with self._guard:
                self.stopping = True
                away = set(self._waits.away)
            spins = interrupt and self.running is not None
            threads.end_all(list(self._turns), self.last, away, spins)

    def admit(self, turn: Turn) -> None:
        self._turns[turn] = None
        threads.start(turn, partial(self._context.copy().run, self._live, turn, self._body))
        self._unfinished += 1
        self._ready.append(turn)

    def adopt(self, turn: Turn, start: Callable[[Callable[[Any], None]], None]) -> None:
        """Add a thread of a rank's own. `start(live)` must have it call `live(body)`."""
        start(partial(self._live, turn))
        self._turns[turn] = turn.owner.others[turn] = None
        self._ready.append(turn)

    def fail(self, error: BaseException | None, raised_by: Turn | None = None) -> None:
        """End the run. The first failure is the one that is reported."""
        if not self.stopping:
            self.failure = error
            self.raised_by = raised_by
            self.stopping = True
            self._starter.open_gate()

    def wake(self, turn: Turn) -> None:
        turn.blocked_in = None
        if self._waits.of:
            self._waits.of.pop(turn, None)
        self._ready.append(turn)

    def sleep(self, turn: Turn) -> None:
        """Let others run, until this thread has been woken and its turn comes."""
        if not self.stopping and (chosen := self._choose()) is not turn:
            if private := turn.owner.private:
                private.take_out()
            self._pass_on(chosen)
            turn.gate.acquire()
            if private and not turn.is_free:
                private.put_in()
        if self.stopping and (turn.owner is turn or turn.blocked_in or turn.polling):
            turn.stop()

    def wait(self, turn: Turn, is_over: Callable[[], bool] | None, seconds: float) -> None:
        """Sleep until `is_over()`, or for `seconds`, or until woken."""
        self._waits.add(turn, is_over, seconds)
        self.sleep(turn)

    def give_way(self, turn: Turn) -> None:
        self._ready.append(turn)
        self.sleep(turn)

    def poll(self, turn: Turn) -> None:
        """Give way, for a thread that has found that it cannot go on yet."""
        self._idle_seconds()
        self.idle_polls += 1
        if turn.owner not in self._pollers:
            self._pollers.add(turn.owner)
            self._polled_since = time.monotonic()
        if self.idle_polls > 2 * self._unfinished:
            idle = time.monotonic() - self._polled_since
            is_long = self.idle_polls > MAX_IDLE_POLLS or idle > MAX_IDLE_SECONDS
            is_stuck = is_long and self._all_poll()
            if is_stuck and self._admits_more():
                self.idle_polls = 0
            elif due := self._waits.take_due(math.inf if is_stuck else idle):
                self._ready.extend(due)
            elif is_stuck:
                self.fail(self.diagnose())
        self.give_way(turn)

    def come_back(self, turn: Turn, frame: FrameType | None = None) -> None:
        """Called by a thread that the turn was taken from, or that has had it for too long."""
        with self._guard:
            if was_away := turn in self._waits.away:
                self._waits.away.remove(turn)
                turn.is_free |= self.stopping
                if not self.stopping:
                    self._ready.append(turn)
        if was_away:
            self._starter.open_gate()
            if not turn.is_free:
                turn.gate.acquire()
            if turn.owner.private and not turn.is_free:
                turn.owner.private.put_in()
            if self.stopping and turn.owner is turn:
                turn.stop()
        elif frame and not self.stopping and threads.can_be_left(turn, frame):
            self._share(turn)

    def _share(self, turn: Turn) -> None:
        """A rank's main thread gives way only to its others, so that ranks keep their order."""
        self._ready.extend(self._waits.take_ended())
        if turn.owner is not turn:
            return self.give_way(turn)
        if own := [other for other in turn.others if other in self._ready]:
            self._ready.remove(own[0])
            self._ready.extendleft([turn, own[0]])
            self.sleep(turn)

    def _choose(self) -> Turn | None:
        if self._waits.of and (self._turns_given >= self._next_review or not self._ready):
            self._ready.extend(self._waits.take_ended())
            self._next_review = self._turns_given + len(self._ready)  # once in a round
        self._turns_given += 1
        if not self._ready:
            return None
        if self._random:
            self._ready.rotate(-self._random.randrange(len(self._ready)))
        return self._ready.popleft()

    def _pass_on(self, turn: Turn | None) -> None:
        self.running = turn
        self.last = turn or self.last
        try:
            (turn or self._starter).gate.release()
        except RuntimeError:  # when a run is stopped, two threads may open one gate
            return

    def _idle_seconds(self) -> float:
        if not self.idle_polls:
            self.idle_polls = 1
            self._idle_since = time.monotonic()
            self._pollers.clear()
        return time.monotonic() - self._idle_since

    def _all_poll(self) -> bool:
        """Whether no rank is about to go on by itself, as one does after a sleep."""
        lively = (*self._ready.copy(), *self._waits.asleep())
        return all(turn.is_daemon or turn.owner in self._pollers for turn in lively)

    def _admits_more(self) -> bool:
        before = self._unfinished
        self.when_idle()
        return self._unfinished > before

    def _end_a_wait(self) -> float:
        """Nobody has the turn. The result is how long to leave it before looking again."""
        if not (chosen := self._choose()):
            quiet = self._idle_seconds()
            due, pause = self._waits.look_ahead(self._turns, quiet)
            gives_up = pause == math.inf or any(turn.blocked_in for turn in due)
            if (gives_up or quiet > GRACE_SECONDS / 2) and self._admits_more():
                self.idle_polls = 0
                due = []
            elif pause == math.inf:
                hangs = any(turn.blocked_in and not turn.is_daemon for turn in self._turns)
                self.fail(self.diagnose() if self._unfinished or hangs else None)
            self._ready.extend(self._waits.expire(due))
            if not (chosen := self._choose()):
                return pause
        self._pass_on(chosen)
        return _LOOK_EVERY

    def _look_at(self, turn: Turn) -> float:
        """Take the turn from a thread that is blocked in C, or have a busy one share it."""
        self._watch.look(self._turns_given)
        # Asking lets the thread run on. A frame held meanwhile would free its tensors late.
        sleeps = bool(self._watch.looks and turn.thread and is_asleep(turn.thread))
        if self._watch.looks and turn.resume_hook and (frame := threads.frame_of(turn)):
            if self._watch.is_blocked(frame, sleeps) and threads.can_be_left(turn, frame):
                turn.resume_hook.set(frame)
                if self._watch.is_at(threads.frame_of(turn)):  # so it cannot miss the hook
                    self._waits.away.add(turn)
                    if turn.owner.private:
                        turn.owner.private.take_out()
                    self._pass_on(self._choose())
            elif not self._watch.looks % _LOOKS_IN_A_SLICE and self._should_share(turn, frame):
                turn.resume_hook.set(frame)
        return _LOOK_EVERY

    def _should_share(self, turn: Turn, frame: FrameType) -> bool:
        now = time.monotonic()
        ready = set(self._ready.copy())
        is_awaited = turn.owner is not turn or any(
            other in ready or ((wait := self._waits.of.get(other)) and wait.has_ended(now))
            for other in list(turn.others)
        )
        return is_awaited and threads.can_be_left(turn, frame)

    def _overrun(self, timeout: float | None) -> None:
        waiting = (turn for turn in list(self._turns) if not (turn.ended or turn.blocked_in))
        if slow := self.running or next(waiting, self.last):
            verb = "running" if self.running else "waiting"
            self.fail(DeadlockError(threads.overrun(slow, timeout, verb)))

    def _live(self, turn: Turn, body: Callable[[Any], Any]) -> None:
        OWN.turn = turn
        turn.ident = threading.get_ident()
        turn.resume_hook = ResumeHook(partial(self.come_back, turn))
        try:
            turn.gate.acquire()
            if not self.stopping or turn.owner is not turn:
                turn.result = body(turn)
                self._retire(turn)
        except Stopped as stop:
            turn.stopped_at = stop.__traceback__
        except BaseException as error:
            self.fail(error, turn)
        finally:
            with self._guard:
                OWN.turn = None
                turn.resume_hook = None

    def _retire(self, turn: Turn) -> None:
        turn.ended = True
        self.idle_polls = 0
        if self.stopping:
            return
        if turn.owner is turn:
            self._unfinished -= 1
        else:
            del self._turns[turn], turn.owner.others[turn]
        if not self._unfinished:  # as at the end of a process, nobody waits for a daemon
            for daemon in [each for each in self._ready.copy() if each.is_daemon]:
                self._ready.remove(daemon)
        self._pass_on(self._choose())
