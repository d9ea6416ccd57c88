"""Finishing a call: at once, or later through a Request."""

from collections.abc import Callable
from functools import partial
from typing import Any, TypeAlias

import numpy as np

from meshsim.runtime import collective_matching, diagnosis, message_matching
from meshsim.runtime.buffers import copy_of, describe, leaves
from meshsim.runtime.ranks import Call
from meshsim.support.call_sites import call_site
from meshsim.support.memory import raw_bytes
from meshsim.workloads.recording import ACTIVE, record

__tracebackhide__ = True

Match: TypeAlias = Callable[[Call], None]
Delivery: TypeAlias = Callable[[Call], Any]


def perform(call: Call, match: Match, deliver: Delivery, asynchronous: bool) -> Any:
    """The result of a call, or a Request for it."""
    if asynchronous:
        return Request(call, match, deliver)
    call.rank.post(call, match, True)
    if call.rank.log is not None or ACTIVE.get():
        _note_wait(call)
    return _collect(call, deliver)


def _collect(call: Call, deliver: Delivery) -> Any:
    result = deliver(call)
    call.result = call.out = None  # the log keeps the call, but must not keep its data
    return result


def _note_wait(call: Call) -> None:
    call.rank.note("wait", call)
    if ACTIVE.get() and call.traffic and not call.traffic.is_free:
        # A trace that is open inside a rank takes it as if nobody kept that rank waiting.
        mesh = call.group.mesh
        record(mesh, call.traffic.step(mesh.ranks[call.traffic.members][None]))


class Request:
    """A call in flight, from `isend`, `irecv` or `async_op=True`.

    Its buffers must not change until it is waited for, and every request must be waited for.

    Example:
        >>> from meshsim import spmd
        >>> def program(comm):
        ...     request = comm.all_reduce(comm.rank, async_op=True)
        ...     return int(request.wait())
        >>> spmd(program, 3)
        [3, 3, 3]
    """

    def __init__(self, call: Call, match: Match, deliver: Delivery) -> None:
        self._call = call
        self._deliver = deliver
        self._result: Any = None
        given = leaves(call.data)
        call.data = copy_of(call.data)
        inputs = set(map(id, given))
        watched = list(zip(given, leaves(call.data), strict=True))
        watched += [(out, copy_of(out)) for out in leaves(call.out) if id(out) not in inputs]
        self._watched = [(array, before) for array, before in watched if array is not before]
        call.rank.unwaited[call] = None
        call.rank.post(call, match, block=False)

    def wait(self) -> Any:
        """Block until the call is complete. A second wait returns at once.

        Returns:
            What the blocking call would have returned.
        """
        if self._finish():
            _note_wait(self._call)
        return self._result

    def done(self) -> bool:
        """Let the other ranks run once, and see whether the call is complete.

        Returns:
            Whether it is. True counts as a wait.
        """
        call = self._call
        if not call.done:
            call.rank.poll(call)
        if call.done:
            self.wait()
        return call.done

    def _finish(self) -> bool:
        """Get the result, with no mark on the rank's clock. False if that was done before."""
        call = self._call
        rank = call.rank
        if call not in rank.unwaited:
            return False
        rank.require_turn()
        rank.block(call)
        for array, before in self._watched:
            if not np.array_equal(raw_bytes(array), raw_bytes(before)):
                self._report_change(describe(array))
        del rank.unwaited[call]
        self._watched = []
        self._result = _collect(call, self._deliver)
        return True

    def _report_change(self, buffer: str) -> None:
        rank = self._call.rank
        rank.fail(diagnosis.changed_in_flight(self._call, buffer, call_site(rank.libraries)))

    def __repr__(self) -> str:
        state = "in flight" if self._call in self._call.rank.unwaited else "done"
        return f"<Request {self._call.signature.operation} from {self._call.site}: {state}>"


def finish_early(request: Request) -> Callable[[], None]:
    """Get the result now. The rank's clock waits when the returned function is called."""
    return partial(_note_wait, request._call) if request._finish() else lambda: None


def block_for(request: Request, seconds: float) -> str | None:
    """If the call is not complete in time: who waits for whom."""
    return request._call.rank.block_for(request._call, seconds)


def withdraw(request: Request) -> None:
    """Take back a call that has timed out, so that no later call matches it."""
    call = request._call
    if not call.done:
        if call.number is None:
            message_matching.withdraw(call)
        else:
            collective_matching.leave(call)
    call.rank.unwaited.pop(call, None)


def abandon(request: Request) -> None:
    """Let the call complete, and drop its result."""
    request._call.rank.block(request._call)
    request._call.rank.unwaited.pop(request._call, None)


def call_of(request: Request) -> Call:
    """The call that a request is for."""
    return request._call
