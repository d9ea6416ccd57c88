"""What a schedule does, found from its transfers, so that how it was written does not matter."""

import itertools
from collections import Counter
from collections.abc import Sequence
from operator import attrgetter
from typing import TypeAlias, TypeVar

import numpy as np

from meshsim.schedules.patterns import AllPairs, Pairs, Send, Step
from meshsim.schedules.transfer_table import TransferTable, by_step, join, tabulate, tabulate_send

# Counts (source, destination, how many hops the chunk has behind it).
_Sent: TypeAlias = Counter[tuple[int, int, int]]
_Amount = TypeVar("_Amount", _Sent, int)


def unnamed_chunks(pattern: Pairs | AllPairs, count: int | np.ndarray) -> Send:
    """A send that can be priced, but not run."""
    return Send(pattern, attrgetter("item"), count)


def fan_in(steps: Sequence[Step], ranks: int) -> int:
    """The most messages that are reduced into one chunk in one step, at the rank that adds most."""
    reducing = [(step, [send for send in step.sends if send.reduce]) for step in steps]
    added = np.zeros(ranks)
    most = 0
    for step, sends in reducing:
        for send in sends:
            if isinstance(pattern := send.pattern, Pairs):
                chunks = send.count * step.repeat * (pattern.src != pattern.dst)
                added += np.bincount(pattern.dst, chunks, ranks)[:ranks]
            else:
                peers = pattern.groups.shape[1] - 1
                added[pattern.groups] += send.count * step.repeat * peers
                most = max(most, 1 if pattern.shift_by_shift else peers)
    busiest = int(added.argmax())
    first_turn = np.zeros((1, 1), int)
    for _, sends in reducing:
        arrivals: Counter[tuple[int, int]] = Counter()
        for send in sends:
            if isinstance(send.pattern, Pairs) and busiest in send.pattern.dst:
                table = tabulate_send(send, 0, first_turn, busiest)
                came = np.array([table.step, table.into])[:, table.src != table.dst]
                arrivals.update(zip(*came.tolist(), strict=True))
        most = max([most, *arrivals.values()])
    return most


def with_pipelines(steps: Sequence[Step]) -> tuple[Step, ...]:
    """Plain steps, with each run that streams chunks down the same paths made one pipeline."""
    sent = _sent_by_step(join(list(tabulate(steps))))
    found = []
    start = 0
    weights = [sum(count * abs(hash(key)) for key, count in each.items()) for each in sent]
    while start < len(steps):
        for turns in range(_first_drop(sent, start), 1, -1):
            # What holds of the messages holds of their weights, which are far quicker to try.
            if _stages(weights, start, turns) and (stages := _stages(sent, start, turns)):
                rows = [(*key[:2], d) for d, each in enumerate(stages) for key in each.elements()]
                found.append(Step(unnamed_chunks(Pairs(*np.array(rows).T), 1), repeat=turns))
                break
        else:
            found.append(steps[start])
        start += len(found[-1])
    return tuple(found)


def _sent_by_step(table: TransferTable) -> list[_Sent]:
    # Number the slots that are used, which may be few among many.
    width = max(table.chunk.max(initial=0), table.into.max(initial=0)) + 1
    ends = np.concatenate([table.src * width + table.chunk, table.dst * width + table.into])
    used, slots = np.unique(ends, return_inverse=True)
    chunk, into = slots.reshape(2, -1)
    hops = np.zeros(len(used), np.int64)
    sent = []
    for rows in by_step(table._replace(chunk=chunk, into=into)):
        behind = hops[rows.chunk]  # all read the state from before their step
        np.maximum.at(hops, rows.into, behind + (rows.src != rows.dst))
        messages = zip(rows.src.tolist(), rows.dst.tolist(), behind.tolist(), strict=True)
        sent.append(Counter(messages))
    return sent


def _first_drop(sent: list[_Sent], start: int) -> int:
    """After how many steps something stops being sent. A pipeline has no more turns than that."""
    end = start + 1
    while end < len(sent) and sent[end - 1] <= sent[end]:
        end += 1
    return end - start


def _stages(sent: list[_Amount], start: int, turns: int) -> list[_Amount] | None:
    """The stages that send all this, if each starts a step after the last and lasts `turns`."""
    stages: list[_Amount] = []
    going_on = type(sent[start])()
    for now in itertools.islice(sent, start, None):
        if not going_on <= now:
            return None
        stages.append(now - going_on)
        going_on = now - stages[-turns] if len(stages) >= turns else now
        if not going_on:
            return stages[: 1 - turns]
    return None
