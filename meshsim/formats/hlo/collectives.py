"""What each collective of a module sends, and among whom."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from meshsim.formats.hlo.cpu_rewrites import is_scattered
from meshsim.formats.hlo.graph import COLLECTIVES, Value
from meshsim.formats.hlo.groups import permutation, replica_groups
from meshsim.schedules.collectives import RankPairs
from meshsim.topology.network import Ints
from meshsim.workloads.checks import checked_groups


class HloTransfer(NamedTuple):
    collective: str
    nbytes: int  # as nccl-tests counts them
    groups: Ints
    pairs: RankPairs | None = None
    was_hidden: bool = False


def communicates(value: Value) -> bool:
    is_between_devices = "source_target_pairs" in value.instruction.attributes
    return value.opcode in COLLECTIVES or (value.opcode == "send" and is_between_devices)


def transfers_of(value: Value, devices: int, partitions: int) -> Iterator[HloTransfer]:
    name = COLLECTIVES.get(value.opcode, "permute")
    of = value.instruction
    # The others are offsets and sizes, or the buffer to write into.
    has_one_input = value.opcode in ("ragged-all-to-all", "send")
    inputs = value.operands[:1] if has_one_input else value.operands
    outputs = {user.place: user for user in value.users if user.opcode == "output"}
    # An output has the dtype that is really sent, where the CPU's compiler has widened it.
    sizes = [
        each.array._replace(dtype=outputs.get(place, each).array.dtype).nbytes
        for place, each in enumerate(inputs)
    ]
    if name == "permute":
        groups, pairs = permutation(of.attributes, devices)
        if any(src != dst for src, dst in pairs):
            yield HloTransfer(name, sum(sizes), groups, pairs)
        return
    for listed in _groups(value, devices, partitions):
        groups = checked_groups(listed, devices, "its replica_groups")
        if (ranks := groups.shape[1]) == 1:
            continue
        whole = list(sizes)
        for place, output in outputs.items():
            if name == "all_reduce" and is_scattered(output, groups, devices):
                yield HloTransfer("reduce_scatter", sizes[place], groups, was_hidden=True)
                whole[place] = 0
        if any(whole) or not any(sizes):
            yield HloTransfer(name, sum(whole) * (ranks if name == "all_gather" else 1), groups)


def _groups(value: Value, devices: int, partitions: int) -> list[Ints]:
    """Device r * partitions + p has partition p of replica r. The numbers may count any of them."""
    of = value.instruction
    grid = np.arange(devices).reshape(-1, partitions)
    listed = replica_groups(of.attributes)
    if not listed:
        return [grid.reshape(1, -1)]
    most = max(int(each.max()) for each in listed)
    if of.word("use_global_device_ids") == "true" or most >= len(grid) or partitions == 1:
        return listed
    if of.word("channel_id"):  # all partitions of the listed replicas
        return [grid[each].reshape(len(each), -1) for each in listed]
    return [np.moveaxis(grid[each], 2, 0).reshape(-1, each.shape[1]) for each in listed]


def devices_named(value: Value) -> int:
    """For a module whose header does not say how many devices it has."""
    if value.opcode in ("collective-permute", "send"):
        listed = value.instruction.attributes.partition("source_target_pairs=")[2].lstrip('"')
        groups = replica_groups(f"replica_groups={listed}")
    else:
        groups = replica_groups(value.instruction.attributes)
    return max((int(each.max()) + 1 for each in groups), default=1)
