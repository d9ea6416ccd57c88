"""MSCCL's rules, carried out on numbers. It shares no code with meshsim's reader or writer.

Blocks take turns at random, a chunk at a time, and a connection holds only `room` chunks. So a
missing wait gives wrong numbers, and a program that needs large buffers hangs.
"""

import collections
import random
from xml.etree import ElementTree

import numpy as np

LIMITS = {"msccl": (256, 216), "rccl": (64, 64)}  # steps of a block, blocks of a GPU


def check_limits(path, runtime):
    most_steps, most_blocks = LIMITS[runtime]
    algo = ElementTree.parse(path).getroot()
    assert {"minBytes", "maxBytes", "inplace", "outofplace", "proto"} <= set(algo.attrib)
    for gpu in algo:
        assert [int(tb.get("id")) for tb in gpu] == list(range(len(gpu)))
        assert len(gpu) <= most_blocks
        assert len(list(gpu.iter())) + len(algo) < 4096
        channels = collections.Counter(int(tb.get("chan")) for tb in gpu)
        assert all(0 <= c < int(algo.get("nchannels")) <= 32 for c in channels)
        assert all(count <= 32 for count in channels.values())
        for way in ("send", "recv"):
            ends = [(tb.get(way), tb.get("chan")) for tb in gpu if tb.get(way) != "-1"]
            assert len(ends) == len(set(ends))
        for tb in gpu:
            assert len(tb) <= most_steps
            assert all(int(step.get("cnt")) < 72 and len(step.attrib) <= 16 for step in tb)
            for step, after in zip(tb, [*tb[1:], None], strict=True):
                assert step.get("type") != "nop" or after.get("depid") != "-1"


def _buffers(algo, gpu, row):
    ranks, rank, coll = len(algo), int(gpu.get("id")), algo.get("coll").replace("_", "")
    own = slice(rank * len(row) // ranks, (rank + 1) * len(row) // ranks)
    reads, writes = (
        own if coll == name else slice(None) for name in ("allgather", "reducescatter")
    )
    first = np.full(len(row), np.nan)
    first[reads] = row[reads]
    second = first if algo.get("inplace") == "1" else np.full(len(row), np.nan)
    return {"i": first[reads], "o": second[writes], "s": np.full(int(gpu.get("s_chunks")), np.nan)}


def _block(rank, tb, memory, signalled, wires, room):
    """Yields whether it got on, whenever another block may have a turn."""
    inbox = wires[int(tb.get("recv")), rank, tb.get("chan")]
    outbox = wires[rank, int(tb.get("send")), tb.get("chan")]
    for step in tb:
        kind = step.get("type")
        src, dst = (memory[step.get(f"{end}buf")] for end in ("src", "dst"))
        while (
            step.get("depid") != "-1"
            and (rank, step.get("depid"), step.get("deps")) not in signalled
        ):
            yield False
        for i in range(int(step.get("cnt")) * (kind != "nop")):
            at, to, terms = int(step.get("srcoff")) + i, int(step.get("dstoff")) + i, []
            if kind in ("r", "rcs", "rrc", "rrs", "rrcs"):
                while not inbox:
                    yield False
                terms.append(inbox.popleft())
            while kind.endswith("s") and len(outbox) >= room:
                yield False
            terms += [src[at]] if kind not in ("r", "rcs") else []
            terms += [dst[to]] if kind == "re" else []
            if kind not in ("s", "rrs"):
                dst[to] = sum(terms)
            if kind.endswith("s"):
                outbox.append(sum(terms))
            yield True
        if step.get("hasdep") == "1":
            signalled.add((rank, tb.get("id"), step.get("s")))
        yield True


def execute(path, rows, seed=0, room=1):
    """Each rank's output buffer, given one number for each chunk of each rank's row."""
    algo, rng = ElementTree.parse(path).getroot(), random.Random(seed)
    memory = [_buffers(algo, gpu, row) for gpu, row in zip(algo, rows, strict=True)]
    signalled, wires = set(), collections.defaultdict(collections.deque)
    running = [
        _block(rank, tb, memory[rank], signalled, wires, room)
        for rank, gpu in enumerate(algo)
        for tb in gpu
    ]
    while running:
        rng.shuffle(running)
        for block in running:
            if (got_on := next(block, None)) is None:
                running.remove(block)
            if got_on is not False:
                while rng.random() < 0.8 and next(block, None):
                    pass
                break
        else:
            raise TimeoutError("it hangs")
    assert not any(wires.values())
    return [each["o"] for each in memory]


def expected(collective, rows, root=0):
    """By NumPy: each rank's output, or None where nothing is promised."""
    n, rows = len(rows), np.asarray(rows)
    total = rows.sum(axis=0)
    match collective:
        case "all_reduce":
            return [total] * n
        case "reduce":
            return [total if rank == root else None for rank in range(n)]
        case "broadcast":
            return [rows[root]] * n
        case "reduce_scatter":
            return np.split(total, n)
    parts = rows.reshape(n, n, -1)
    if collective == "all_gather":
        return [parts[range(n), range(n)].ravel()] * n
    return [parts[:, rank].ravel() for rank in range(n)]


def rows_for(schedule):
    return np.random.default_rng(0).integers(1, 10**6, (schedule.ranks, schedule.chunks)) * 1.0


def assert_outputs(schedule, outputs, rows):
    for found, wanted in zip(
        outputs, expected(schedule.collective, rows, schedule.root), strict=True
    ):
        assert wanted is None or np.array_equal(found, wanted)


def assert_runs_right(schedule):
    rows = rows_for(schedule)
    outputs = schedule.run(rows)
    if schedule.collective == "reduce_scatter":
        outputs = [np.split(row, schedule.ranks)[rank] for rank, row in enumerate(outputs)]
    assert_outputs(schedule, outputs, rows)
