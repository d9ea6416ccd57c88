"""The wording of what went wrong between ranks. Ranks count in mesh order, and like ones share."""

import itertools
import math
import os
from collections import defaultdict
from collections.abc import Iterable, Sequence

from meshsim.errors import DeadlockError, MeshsimError, MismatchError, counted, name_ranks
from meshsim.runtime.buffers import describe
from meshsim.runtime.ranks import Call, Rank
from meshsim.runtime.signatures import Array, Signature
from meshsim.runtime.threads import users_stacks
from meshsim.support.call_sites import CallSite

_MOST_ENTRIES = 10
_MOST_EXAMPLES = 3

_NOUNS = {"buffers": "number of local buffers"}


def _entry(headline: str, site: CallSite | None) -> str:
    return f"  {headline}" + (f"\n    at {site.quoted()}" if site else "")


def _report(headline: str, entries: Sequence[str]) -> str:
    lines = [headline, *entries[:_MOST_ENTRIES]]
    if (more := len(entries) - _MOST_ENTRIES) > 0:
        lines.append(f"  ... and {more:,} more")
    return "\n".join(lines)


def _subject_and_verb(ranks: Sequence[int], verb: str) -> str:
    return f"{name_ranks(ranks)} {verb}{'s' if len(ranks) == 1 else ''}"


def _shortened(words: Sequence[str], joint: str) -> str:
    many = len(words) > _MOST_EXAMPLES + 2
    return joint.join([*words[:_MOST_EXAMPLES], "...", words[-1]] if many else words)


def _as_written(signature: Signature, differing_piece: int | None = None) -> str:
    """Such as "all_reduce(op='sum', float32[4])"."""
    parts = []
    if signature.split is not None:
        pieces = [str(list(shape)) for shape in signature.split]
        total = sum(map(math.prod, signature.split))
        parts.append(f"{total:,} {signature.dtype} in pieces {_shortened(pieces, ', ')}")
        if differing_piece is not None and len(pieces) > _MOST_EXAMPLES + 2:
            parts.append(f"piece {differing_piece} is {pieces[differing_piece]}")
    elif signature.dtype is not None:
        parts.append(f"{signature.dtype}{'' if signature.shape is None else list(signature.shape)}")
    if signature.pairs is not None:
        parts.append(f"pairs=[{_shortened(list(map(str, signature.pairs)), ', ')}]")
    named = {
        "op": signature.reduction,
        "root": signature.root,
        "label": signature.label,
        "buffers": None if signature.buffers == 1 else signature.buffers,
        "algorithm": None if signature.algorithm == "auto" else signature.algorithm,
    }
    parts += [f"{name}={value!r}" for name, value in named.items() if value is not None]
    return f"{signature.operation}({', '.join(parts)})"


def _alike(calls: Iterable[Call], differing_piece: int | None = None) -> list[str]:
    """An entry for each distinct call and site, with the ranks that made it."""
    ranks: dict[tuple[str, CallSite], list[int]] = defaultdict(list)
    for call in calls:
        ranks[_as_written(call.signature, differing_piece), call.site].append(call.rank.number)
    return [_entry(f"{name_ranks(who)}: {what}", site) for (what, site), who in ranks.items()]


def disagreement(calls: Sequence[Call]) -> MismatchError | None:
    """Whether calls that have met are one collective."""
    first = calls[0]
    signature = calls[0].signature
    for call in calls:
        if call.signature is not signature and (
            call.signature != signature or call.signature.dtype is not signature.dtype
        ):
            break
    else:
        return None
    by_field = zip(*(call.signature for call in calls), strict=True)
    for field, values in zip(Signature._fields, by_field, strict=True):
        if len(distinct := {value for value in values if value is not None}) > 1:
            piece = None
            if field == "split":
                by_piece = enumerate(zip(*distinct, strict=True))
                piece = next(i for i, shapes in by_piece if len(set(shapes)) > 1)
            headline = (
                f"ranks disagree on the {_NOUNS.get(field, field)} of collective #{first.number} "
                f"of {first.group}."
            )
            return MismatchError(_report(headline, _alike(calls, piece)))
    return None


def _contents(array: Array) -> str:
    return f"{describe(array)} ({counted(array.size, 'element')})"


def misfit(sender: Call | None, sent: Array, receiver: Call, room: Array) -> MismatchError:
    """With no one sender, it is all the pieces together that do not fit."""
    who = f"rank {sender.rank.number} sends" if sender else "the ranks together send"
    headline = (
        f"in {receiver.signature.operation} on {receiver.group}, {who} {_contents(sent)} to rank "
        f"{receiver.rank.number}, which expects {_contents(room)}."
    )
    return MismatchError(_report(headline, _alike(filter(None, [sender, receiver]))))


def mislabelled(send: Call, receive: Call) -> MismatchError:
    headline = f"ranks disagree on the label of a message on {send.group}."
    return MismatchError(_report(headline, _alike([send, receive])))


def changed_in_flight(call: Call, buffer: str, waited_at: CallSite) -> MismatchError:
    headline = (
        f"rank {call.rank.number} changed a buffer, {buffer}, while it was in flight. "
        "Wait for the request first, or pass a copy."
    )
    started = _entry(f"it started {_action(call)}", call.site)
    return MismatchError(_report(headline, [started, _entry("and waited for it", waited_at)]))


def _action(call: Call) -> str:
    tag = "" if call.tag is None else f" with tag {call.tag}"
    number = "" if call.number is None else f", collective #{call.number}"
    return f"{call.signature.operation}{tag}{number} of {call.group.title}"


def awaited_ranks(call: Call, absent: dict[tuple[int, int], tuple[int, ...]]) -> tuple[int, ...]:
    """The ranks that a call waits for; none if any will do."""
    group = call.group
    if call.number not in group.arrivals:
        return () if call.peer is None else (group.members[call.peer],)
    if (key := (id(group), call.number)) not in absent:
        present = group.arrivals[call.number]
        absent[key] = tuple(m for i, m in enumerate(group.members) if i not in present)
    return absent[key]


def _waiting_entries(calls: Sequence[Call], awaited: dict[int, tuple[int, ...]]) -> list[str]:
    alike: dict[tuple[str, str, CallSite], list[int]] = defaultdict(list)
    for call in calls:
        verb = "poll" if call.rank.polling is call else "wait"
        alike[verb, _action(call), call.site].append(call.rank.number)
    entries = []
    for (verb, action, site), ranks in alike.items():
        by_awaited: dict[tuple[int, ...], list[int]] = defaultdict(list)
        for rank in ranks:
            by_awaited[awaited[rank]].append(rank)
        words = [
            (f"{name_ranks(who)} " if len(by_awaited) > 1 else "")
            + f"for {name_ranks(whom) if whom else 'any rank'}"
            for whom, who in by_awaited.items()
        ]
        subject = _subject_and_verb(ranks, verb)
        joint = ": " if len(words) > 1 else ", "
        entries.append(_entry(f"{subject} in {action}{joint}{_shortened(words, '; ')}", site))
    return entries


def _others(ranks: Sequence[Rank]) -> list[str]:
    """Ranks that wait for something other than a call: an event, a queue, a thread or a sleep."""
    outside = [r for r in ranks if r.ident and not (r.ended or r.blocked_in or r.polling)]
    alike: dict[CallSite | None, list[int]] = defaultdict(list)
    for rank, stack in zip(outside, users_stacks(outside), strict=True):
        own = [line for line in stack if not line.filename.startswith(rank.libraries)]
        own = [line for line in own if not _is_standard(line.filename)] or own
        alike[CallSite(own[-1].filename, own[-1].lineno or 0) if own else None].append(rank.number)
    return [
        _entry(f"{_subject_and_verb(who, 'wait')}, but not in a call", site)
        for site, who in alike.items()
    ]


def _is_standard(path: str) -> bool:
    return path.startswith(os.path.dirname(os.__file__)) and "site-packages" not in path


def _cycle(awaited: dict[int, tuple[int, ...]]) -> list[int]:
    """Follow who waits for whom. It is empty if that leads to a rank that has ended."""
    path: dict[int, None] = {}
    rank = next(iter(awaited), -1)
    while rank not in path:
        if not awaited.get(rank):
            return []
        path[rank] = None
        rank = awaited[rank][0]
    return [*itertools.dropwhile(rank.__ne__, path), rank]


def _ended_entries(ranks: Sequence[Rank]) -> list[str]:
    entries = [
        _entry(f"rank {rank.number} was killed at its call {rank.kill_at}", rank.killed_at)
        for rank in ranks
        if rank.killed_at
    ]
    if returned := [rank.number for rank in ranks if rank.ended and not rank.killed_at]:
        verb = "has" if len(returned) == 1 else "have"
        entries.append(f"  {name_ranks(returned)} {verb} returned")
    return entries


def _first_disagreement(calls: Iterable[Call]) -> MismatchError | None:
    """Among collectives that not every member has reached."""
    groups = dict.fromkeys(call.group for call in calls)
    arrivals = (arrived for group in groups for arrived in group.arrivals.values())
    return next(filter(None, (disagreement(list(each.values())) for each in arrivals)), None)


def stall(ranks: Sequence[Rank]) -> MeshsimError:
    """Why no rank can go on."""
    calls = [call for rank in ranks for call in rank.awaited if not call.done]
    if mismatch := _first_disagreement(calls):
        return mismatch
    absent: dict[tuple[int, int], tuple[int, ...]] = {}
    awaited = {call.rank.number: awaited_ranks(call, absent) for call in calls}
    lines = [_report("no rank can go on.", _waiting_entries(calls, awaited) + _others(ranks))]
    lines += _ended_entries(ranks)[-_MOST_ENTRIES:]
    if cycle := _cycle(awaited):
        lines.append(f"Each waits for the next: {_shortened(list(map(str, cycle)), ' -> ')}.")
    if any(call.signature.operation == "send" for call in calls):
        lines.append("A message is never received. `send` waits for its `recv`; `isend` does not.")
    return DeadlockError("\n".join(lines))


def left_over(ranks: Sequence[Rank]) -> MismatchError | None:
    """Requests that ranks returned without waiting for."""
    calls = [call for rank in ranks if not rank.killed_at for call in rank.unwaited]
    calls = [call for call in calls if not call.timed_out]
    if not calls:
        return None
    alike: dict[tuple[str, CallSite], list[int]] = defaultdict(list)
    for call in calls:
        lost = not call.done and call.signature.operation == "send"
        fault = "the message was never received" if lost else "the request was never waited for"
        alike[f"{_action(call)}: {fault}", call.site].append(call.rank.number)
    entries = [_entry(f"{name_ranks(who)}: {what}", site) for (what, site), who in alike.items()]
    headline = "the program ended with communication unfinished. Call wait() on every request."
    return _first_disagreement(calls) or MismatchError(_report(headline, entries))
