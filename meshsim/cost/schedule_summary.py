"""A schedule on a placement, boiled down to the few numbers that price it at any size.

For bandwidth, steps are taken in lockstep: each lasts as long as its busiest link. Nothing here
depends on what a schedule is called, or on how it was written.
"""

from dataclasses import dataclass

import numpy as np

from meshsim.cost.latency import REMOTE, Waits, quickest_hop, waits_of
from meshsim.cost.placement import Placement
from meshsim.cost.step_loads import Routed, StepLoad, routed
from meshsim.schedules import Schedule
from meshsim.schedules.collectives import POINT_TO_POINT
from meshsim.schedules.patterns import AllPairs
from meshsim.schedules.schedule import fan_in_of, is_cut_to_suit, priced_steps
from meshsim.topology.network import Floats, Ints
from meshsim.topology.parts import network_of

# The numbers of chunks that are tried for a pipeline that leaves it open.
PIPELINE_CHUNKS = 2 ** np.arange(11)


@dataclass(frozen=True, eq=False)
class ScheduleSummary:
    """The first index of an array is the *cut*: which number of pipeline chunks is used."""

    collective: str
    ranks: int
    kinds: tuple[str, ...]  # of link
    chunks: Ints | None  # by cut, or None if the schedule is taken as it is
    # Seconds for each byte of the row: by cut, then by steps that load the kinds of link in the
    # same proportions, then by kind of link.
    loads: Floats
    busiest: Ints  # by kind of link, the bundle that holds things up most
    latency: Floats  # by cut, on ideal links
    hops: float  # its depth: the length of its longest chain of messages
    remote_hops: float  # those of them that cross the network
    stored_hops: float  # those of the remote ones that are not round a ring
    later_steps: Floats  # by cut, the steps that are not on that chain
    quickest_hop: float  # the latency that each of those waits
    fan_in: int
    switch_ports: int  # the most ranks that one switch reduces or copies for
    messages: float  # of the busiest rank, where a library sends them one by one
    remote_messages: float


def routed_steps(schedule: Schedule, placement: Placement) -> tuple[list[Routed], list[Waits]]:
    endpoints = placement.endpoints(schedule)
    steps = [routed(step, endpoints, placement) for step in priced_steps(schedule)]
    phases = 2 if schedule.collective in ("all_reduce", "barrier") else 1
    return steps, waits_of(steps, endpoints.shape[1], phases)


def summarise(schedule: Schedule, placement: Placement) -> ScheduleSummary:
    steps, waits = routed_steps(schedule, placement)
    chunks = PIPELINE_CHUNKS if is_cut_to_suit(schedule) and steps else None
    kind_names = network_of(placement.topology).kind_names or ("link",)
    kinds = len(kind_names)
    cuts = 1 if chunks is None else len(chunks)
    rows: list[list[Floats]] = [[np.zeros((1, kinds))] for _ in range(cuts)]
    heaviest = np.zeros(kinds)
    busiest = np.zeros(kinds, np.int64)
    count = np.zeros(cuts)
    path = np.zeros(3)
    circling = 0.0
    for (step, _, load), wait in zip(steps, waits, strict=True):
        for cut, repeat in enumerate([step.repeat] if chunks is None else chunks.tolist()):
            chunk = step.repeat / repeat / schedule.chunks
            rows[cut].append(chunk * _in_lockstep(load, repeat))
            count[cut] += wait.moving and wait.moving + repeat - 1
        busiest = np.where(step.repeat * load.steady > heaviest, load.busiest, busiest)
        heaviest = np.maximum(heaviest, step.repeat * load.steady)
        added = wait.by_stage.sum(axis=0) * (1 if step.pipelined else step.repeat)
        path = path + added
        circling = circling + wait.circles * added[REMOTE]
    merged = [_merged(np.vstack(each)) for each in rows]
    loads = np.zeros((cuts, max(map(len, merged)), kinds))
    for cut, each in enumerate(merged):
        loads[cut, : len(each)] = each
    wire, hops, remote_hops = path.tolist()
    later = np.maximum(count - hops, 0)
    is_sent = schedule.collective in POINT_TO_POINT
    messages = sum((_messages(each, placement.ranks) for each in steps if is_sent), np.zeros(2))
    return ScheduleSummary(
        collective=schedule.collective,
        ranks=placement.ranks,
        kinds=kind_names,
        chunks=chunks,
        loads=loads,
        busiest=busiest,
        latency=wire + later * quickest_hop(waits),
        hops=hops,
        remote_hops=remote_hops,
        stored_hops=round(remote_hops - circling, 9),
        later_steps=later,
        quickest_hop=quickest_hop(waits),
        fan_in=fan_in_of(schedule),
        switch_ports=_switch_ports(steps, placement.ranks) if schedule.switches else 0,
        messages=float(messages[0]),
        remote_messages=float(messages[1]),
    )


def limiting_kind(times: Floats) -> Ints:
    """The kind that takes longest, along the last axis. Rounding does not break a tie."""
    return np.asarray(np.argmax(times * (1 - 1e-9 * np.arange(times.shape[-1])), axis=-1))


def _in_lockstep(load: StepLoad, repeat: int) -> Floats:
    """Rows of time by kind of link, for the steps of a pipeline.

    While it fills and drains, only a window of its stages is at work. They take no longer than
    they would one after another, nor than all stages would together.
    """
    if len(load.peaks) == 1 or repeat == 1:
        return load.peaks * repeat
    window = min(repeat, len(load.peaks))
    totals = np.cumsum(np.pad(load.peaks, ((window, window - 1), (0, 0))), axis=0)
    filling = np.minimum(totals[window:] - totals[:-window], load.steady)
    return np.vstack([filling, load.steady * (repeat - window)])


def _merged(rows: Floats) -> Floats:
    """Add up the rows that are in proportion, since the same kind of link limits them all."""
    if rows.shape[1] == 1 or np.count_nonzero(rows.any(axis=1)) < 2:
        return np.array([rows.sum(axis=0)])
    total = rows.sum(axis=1)
    rows = np.compress(total > 0, rows, axis=0)
    shares = rows @ np.sqrt(np.arange(rows.shape[1]) + np.pi) / total[total > 0]
    which = np.unique(shares.round(10), return_inverse=True)[1]
    return np.column_stack([np.bincount(which, column) for column in rows.T])


def _switch_ports(steps: list[Routed], ranks: int) -> int:
    ends = [pairs[:2] for _, pairs, _ in steps if pairs is not None]
    rank, switch = np.sort(np.hstack([np.empty((2, 0), np.int64), *ends]), axis=0)
    ports = np.unique((switch * ranks + rank)[(rank < ranks) & (switch >= ranks)])
    return int(np.bincount(ports // ranks, minlength=1).max())


def _messages(sent: Routed, ranks: int) -> Floats:
    """The most peers that one rank has in a step, and how many of those are on other hosts."""
    step, pairs, load = sent
    if pairs is None:
        pattern = step.sends[0].pattern
        assert isinstance(pattern, AllPairs)
        peers = pattern.groups.shape[1] - 1
        return np.array([peers, peers * load.remote[0]])
    moves = pairs[0] != pairs[1]
    src, dst, delay = pairs[:3, moves]
    span = int(pairs[:2].max()) + 1
    _, first = np.unique((delay * span + src) * span + dst, return_index=True)
    remote = load.remote[moves][first]
    most = np.zeros(2)
    for end in (src[first], dst[first]):
        peers = np.bincount(end, minlength=ranks)[:ranks].max()
        most = np.maximum(most, peers * np.array([1, remote.mean() if len(remote) else 0]))
    return most * (1 if step.pipelined else step.repeat)
