"""The file format of a saved workload. docs/formats.md describes it."""

import dataclasses
import functools
import json
import math
import os
from collections.abc import Iterator
from typing import Any

import numpy as np

from meshsim.compute import Attention, Matmul, MemoryBound
from meshsim.cost.exchanges import Outline
from meshsim.errors import FormatError, WorkloadError, unknown, whole_number
from meshsim.schedules import Schedule
from meshsim.schedules.goal import Goal
from meshsim.schedules.patterns import AllPairs, Pairs, Send, Step
from meshsim.schedules.schedule import fan_in_of, is_cut_to_suit, priced_steps
from meshsim.schedules.structure import unnamed_chunks
from meshsim.support.files import read_document, write_atomically
from meshsim.topology.network import MAX_DEVICES, Ints, device_count
from meshsim.units import MAX_SIZE, parse_time
from meshsim.workloads import actions
from meshsim.workloads.actions import Action, AtPeak, Communicate, Compute, Delay, Hold, Repeat
from meshsim.workloads.checks import (
    checked_algorithm,
    checked_groups,
    checked_text,
    require_known_rows,
)
from meshsim.workloads.indices import offsets
from meshsim.workloads.program import MAX_OPERATIONS, Block, Program, within_limit

FORMAT = "meshsim-workload"
VERSION = 1
MAX_FILE_BYTES = 2**29
MAX_LISTED_RANKS = 2**27  # in all the sets of groups together

_KERNELS = {each.__name__: each for each in (Matmul, Attention, MemoryBound, AtPeak)}
_ACTIONS = {each.__name__: each for each in (Compute, Delay, Communicate, Hold, Repeat)}


def save(path: str | os.PathLike[str], program: Program) -> None:
    """One line for each action, set of groups and operation, for people to read and diff."""
    header = {"format": FORMAT, "version": VERSION} | {
        key: getattr(program, key)
        for key in ("ranks", "axes", "devices", "sustained", "interference", "notes")
    }
    encode = json.JSONEncoder(default=_as_json).encode

    def lines(entries: Any) -> str:
        return "[\n" + ",\n".join(map(encode, entries)) + "\n]"

    parts = [f'"{key}": {encode(value)}' for key, value in header.items()]
    parts.append(f'"texts": {lines(program.texts)}')
    parts.append(f'"groups": {lines(map(_groups_as_json, program.groups))}')
    parts.append(f'"actions": {lines(program.actions)}')
    parts.append(f'"blocks": [{", ".join(lines(_rows(block)) for block in program.blocks)}]')
    if len(text := "{\n" + ",\n".join(parts) + "\n}\n") > MAX_FILE_BYTES:
        raise FormatError(f"the file would be past the limit of {MAX_FILE_BYTES:,} bytes.")
    write_atomically(path, text)


def load(path: str | os.PathLike[str]) -> Program:
    return read_document(path, FORMAT, VERSION, MAX_FILE_BYTES, _program)


@functools.lru_cache(maxsize=2**12)
def action_as_json(action: Action) -> str:
    return json.dumps(action, default=_as_json)


def action_from_json(text: str) -> Action:
    return _action(json.loads(text))


def _rows(block: Block) -> Iterator[tuple[Any, ...]]:
    starts = block.after_starts.tolist()
    after = block.after.tolist()
    waits = map(after.__getitem__, map(slice, starts, starts[1:]))
    return zip(*(column.tolist() for column in block[:5]), waits, strict=True)


def _groups_as_json(groups: Ints) -> dict[str, Any]:
    """As a layout, if strides give these ranks. Then a million take no more room than two."""
    ranks = groups.ravel()
    shape: list[int] = []
    stride: list[int] = []
    while len(ranks) > 1:
        steps = np.diff(ranks)
        run = int(np.append(steps != steps[0], True).argmax()) + 1
        if len(ranks) % run or (np.diff(ranks.reshape(-1, run)) != steps[0]).any():
            break
        ranks = ranks[::run]
        shape = [run, *shape]
        stride = [int(steps[0]), *stride]
    return {"size": groups.shape[1], "from": ranks.tolist(), "shape": shape, "stride": stride}


def _as_json(value: Any) -> Any:
    if isinstance(value, np.ndarray | np.generic):
        return value.tolist()
    if isinstance(value, Schedule):  # its chunks' names do not change its price, and are left out
        keys = ("algorithm", "chunks", "switches")
        return {key: getattr(value, key) for key in keys} | {
            "cut_to_suit": is_cut_to_suit(value),
            "fan_in": fan_in_of(value),
            "ranks": value.ranks,
            "steps": [{"repeat": step.repeat, "sends": step.sends} for step in priced_steps(value)],
        }
    if isinstance(value, Send):
        pattern = value.pattern
        if isinstance(pattern, AllPairs):
            return {"count": value.count, "all": pattern.groups, "in_turn": pattern.shift_by_shift}
        delay = pattern.delay if pattern.pipelined else None
        return {"count": value.count, "src": pattern.src, "dst": pattern.dst, "delay": delay}
    given = ((field, getattr(value, field.name)) for field in dataclasses.fields(value))
    changed = {f.name: v for f, v in given if isinstance(v, np.ndarray) or v != f.default}
    return {"is": type(value).__name__, **changed}


def _program(document: dict[str, Any]) -> Program:
    ranks = device_count(document["ranks"], "ranks")
    texts = tuple(checked_text(each, "each of the texts") for each in document["texts"])
    if texts[:1] != ("",):
        raise WorkloadError("the first of the texts must be empty.")
    listed = sum(len(each["from"]) * math.prod(each["shape"]) for each in document["groups"])
    whole_number(listed, "the number of ranks in all groups", WorkloadError, 0, MAX_LISTED_RANKS)
    axes = tuple((checked_text(a, "an axis"), device_count(n)) for a, n in document["axes"])
    devices = document["devices"]
    lost = document["interference"]
    devices = None if devices is None else checked_groups(devices, MAX_DEVICES, "devices").ravel()
    if ranks not in {math.prod(n for _, n in axes) if axes else ranks} & {
        ranks if devices is None else len(devices)
    }:
        raise WorkloadError(f"its axes and its devices must each make up its {ranks:,} ranks.")
    program = Program(
        ranks,
        tuple(map(_action, document["actions"])),
        tuple(_groups(each, ranks) for each in document["groups"]),
        texts,
        tuple(map(_block, document["blocks"])),
        axes,
        devices,
        bool(document["sustained"]),
        None if lost is None else actions.checked_interference(lost),
        tuple(checked_text(each, "a note") for each in document.get("notes", ())),
    )
    return checked_program(program)


def checked_program(program: Program) -> Program:
    """For one whose parts came from a file."""
    if not program.blocks:
        raise WorkloadError("it has no blocks.")
    for action in program.actions:
        if isinstance(action, Communicate) and action.peers:
            checked_groups(action.peers, program.ranks, "peers")
    for number, block in enumerate(program.blocks):
        _check_block(program, number, block)
    within_limit(program.lengths()[-1])
    return program


def _groups(entry: dict[str, Any], ranks: int) -> Ints:
    found = np.array(entry["from"])
    size = device_count(entry["size"], "the size of a group")
    for extent, stride in zip(entry["shape"], entry["stride"], strict=True):
        whole_number(stride, "a stride", WorkloadError, -MAX_DEVICES, MAX_DEVICES)
        found = np.add.outer(found.ravel(), np.arange(device_count(extent, "an extent")) * stride)
    if not found.size:  # `resized` can leave an operation with no ranks
        return np.empty((0, size), np.int64)
    return checked_groups(found.reshape(-1, size), ranks, "the ranks of groups")


def _typed(entry: Any, kinds: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    fields = dict(entry.items())
    if (kind := fields.pop("is")) not in kinds:
        raise WorkloadError(unknown("kind of entry", kind, kinds))
    return kinds[kind], fields


def _action(entry: dict[str, Any]) -> Action:
    kind, fields = _typed(entry, _ACTIONS)
    action: Action = kind(**fields)
    match action:
        case Compute(kernels, flops, optional):
            made = (kind(**each) for kind, each in (_typed(each, _KERNELS) for each in kernels))
            return Compute(tuple(made), actions.checked_flops(flops), bool(optional))
        case Hold(sizes) if sizes is not None:
            return Hold(_counts(sizes, MAX_SIZE, "sizes"))
        case Repeat(block):
            return Repeat(whole_number(block, "a block", WorkloadError, 0))
        case Delay(purpose):
            return Delay(checked_text(purpose, "a delay's purpose"))
        case Communicate():
            return _communication(action)
    return action


def _communication(given: Communicate) -> Communicate:
    """Its goal is checked with its groups."""
    axis = given.axis if isinstance(given.axis, str) else tuple(given.axis)
    texts = [given.collective, given.across_nodes, given.purpose, given.site, *axis]
    for text in texts:
        checked_text("" if text is None else text, "a name in an action")
    whole_number(given.moved or 0, "the bytes moved", WorkloadError, 0)
    pairs = None if given.pairs is None else tuple((src, dst) for src, dst in given.pairs)
    action = dataclasses.replace(
        given,
        axis=axis,
        pairs=pairs,
        in_step=bool(given.in_step),
        seconds=None if given.seconds is None else parse_time(given.seconds),
        peers=tuple(given.peers),
    )
    if isinstance(action.algorithm, dict):
        return dataclasses.replace(action, algorithm=_outline(action, action.algorithm))
    return action


def _outline(action: Communicate, entry: dict[str, Any]) -> Outline:
    ranks = device_count(entry["ranks"])
    switches = whole_number(entry["switches"], "switches", WorkloadError, 0, MAX_DEVICES)

    def send(each: dict[str, Any]) -> Send:
        def ends(key: str) -> Ints:
            return _counts(each[key], ranks + switches - 1, "the ends of a schedule's sends")

        count = _counts(each["count"], MAX_SIZE, "counts")
        if "all" in each:
            return unnamed_chunks(AllPairs(ends("all"), bool(each["in_turn"])), int(count))
        delay = None if each["delay"] is None else _counts(each["delay"], MAX_DEVICES, "delays")
        pairs = Pairs(ends("src"), ends("dst"), delay)
        return unnamed_chunks(pairs, np.broadcast_to(count, len(pairs)))

    steps = tuple(
        Step(
            *map(send, step["sends"]), repeat=whole_number(step["repeat"], "repeat", WorkloadError)
        )
        for step in entry["steps"]
    )
    chunks = whole_number(entry["chunks"], "chunks", WorkloadError)
    name = str(entry["algorithm"])
    goal = action.goal(ranks)
    is_open = bool(entry["cut_to_suit"])
    fan_in = whole_number(entry.get("fan_in", 0), "fan_in", WorkloadError, 0)
    return Outline(
        goal, tuple(filter(len, steps)), chunks, 0, switches, name, None, is_open, fan_in
    )


def _counts(values: Any, most: int, what: str) -> Ints:
    found = np.array(values)
    if found.size and (found.dtype.kind != "i" or found.min() < 0 or found.max() > most):
        raise WorkloadError(f"{what} must be whole numbers from 0 to {most:,}.")
    return found.astype(np.int64)


def _block(rows: list[list[Any]]) -> Block:
    within_limit(len(rows))
    if any(len(row) != 6 for row in rows):
        raise WorkloadError("an operation is [action, amount, groups, stream, name, after].")
    action, amount, groups, stream, name, waits = zip(*rows, strict=True) if rows else [()] * 6
    after = [each for listed in waits for each in listed]
    numbers = [
        _counts(column, MAX_SIZE, "the numbers in an operation").reshape(len(column))
        for column in (action, groups, stream, name, after)
    ]
    amounts = np.array(amount, float).reshape(len(rows))
    starts = offsets(list(map(len, waits)))
    return Block(numbers[0], amounts, numbers[1], numbers[2], numbers[3], starts, numbers[4])


def _check_block(program: Program, number: int, block: Block) -> None:
    for what, column, table in (
        ("action", block.action, program.actions),
        ("set of groups", block.groups, program.groups),
        ("text", np.maximum(block.stream, block.name), program.texts),
    ):
        if (last := column.max(initial=-1)) >= len(table):
            raise WorkloadError(f"an operation names {what} {last}, and there are {len(table)}.")
    require_known_rows(block.after, len(block.action))
    holds, repeats = (program.actions_that(kind)[block.action] for kind in (Hold, Repeat))
    amounts = np.where(holds, abs(block.amount), block.amount)
    times = block.amount[repeats]
    if not ((amounts >= 0) & (amounts <= MAX_SIZE)).all():
        raise WorkloadError(f"an operation's amount must be a number from 0 to {MAX_SIZE:,}.")
    if (
        (times % 1).any()
        or (times > MAX_OPERATIONS).any()
        or np.diff(block.after_starts)[repeats].any()
    ):
        raise WorkloadError(f"a repeat runs up to {MAX_OPERATIONS:,} whole times, after nothing.")
    for action, groups in set(zip(block.action.tolist(), block.groups.tolist(), strict=True)):
        _check_use(program.actions[action], program.groups[groups], number)


def _check_use(action: Action, groups: Ints, block: int) -> None:
    count, size = groups.shape
    if isinstance(action, Communicate):
        if action.seconds is not None and action.moved is not None:
            return  # nothing is worked out from its name
        if action.collective != "send":
            Goal.checked(action.collective, size, action.root, action.pairs)
        elif size != 2:
            raise WorkloadError(f"a send has groups of 2 ranks, not of {size}.")
        checked_algorithm(action.algorithm, action.goal(size))
    elif size != 1:
        raise WorkloadError(f"a {type(action).__name__} has groups of 1 rank, not of {size}.")
    elif isinstance(action, Repeat) and action.block >= block:
        raise WorkloadError(f"block {block} repeats block {action.block}, which is not before it.")
    elif isinstance(action, Hold) and action.sizes is not None and action.sizes.shape != (count,):
        raise WorkloadError(f"a Hold on {count:,} ranks has {action.sizes.size:,} sizes.")
