import itertools
import pickle

import numpy as np
import pytest

import meshsim as ms
from meshsim import P, ScheduleBuilder, ScheduleError
from meshsim import topology as tp
from meshsim.schedules import registry
from meshsim.schedules.collectives import COLLECTIVES

BUILT_IN = [(c, a) for c in COLLECTIVES for a in ms.algorithms(c)]
FOLLOW_A_TOPOLOGY = {
    "hierarchical": [tp.cluster(3, 2), tp.cluster(2, 5), tp.cluster(1, 3), tp.cluster(4, 1)],
    "torus": [tp.torus((2, 3)), tp.torus((3, 2, 2)), tp.ring(5), tp.torus((1, 1))],
    "in_switch_tree": [
        tp.cluster(3, 2, switch_reduces=True),
        tp.cluster(2, 3, switch_reduces=True),
        tp.fat_tree(18, 2, reduces=True),
    ],
}
ADAPT_TO_A_TOPOLOGY = ["ring", "bidirectional_ring", "chain", "double_binary_tree"]
MACHINES = [
    tp.cluster(3, 4),
    tp.cluster(2, 3, "mesh"),
    tp.cluster(1, 4, "mesh"),
    ms.hardware("dgx-1"),
]


def schedules(collective, algorithm):
    targets = FOLLOW_A_TOPOLOGY.get(algorithm, [6, 1, 2, 3, 4, 5, 7, 8, 13, 16])
    for on in targets + MACHINES * (algorithm in ADAPT_TO_A_TOPOLOGY):
        yield ms.schedule(collective, algorithm, on, root=getattr(on, "size", on) * 2 // 3)


def is_right(schedule, length):
    """Run on random integers, and compare with the collective's definition in NumPy."""
    n, root = schedule.ranks, schedule.root
    rows = np.random.default_rng(0).integers(1, 2**40, (n, length))
    out = np.array(schedule.run(rows))
    owner, index = np.arange(length) // max(1, -(-length // n)), np.arange(length)
    found, expected = {
        "all_reduce": lambda: (out, rows.sum(0)),
        "reduce": lambda: (out[root], rows.sum(0)),
        "reduce_scatter": lambda: (out[owner, index], rows.sum(0)),
        "all_gather": lambda: (out, rows[owner, index]),
        "gather": lambda: (out[root], rows[owner, index]),
        "broadcast": lambda: (out, rows[root]),
        "scatter": lambda: (out[owner, index], rows[root]),
        "all_to_all": lambda: (out, rows.reshape(n, n, -1).swapaxes(0, 1).reshape(n, length)),
        "send_recv": lambda: (out, np.roll(rows, 1, axis=0)),
        "permute": lambda: (out, np.roll(rows, 1, axis=0)),
    }[schedule.collective]()
    return bool((found == expected).all())


def test_every_collective_but_the_point_to_point_ones_has_two_algorithms():
    assert {c for c in COLLECTIVES if len(ms.algorithms(c)) < 2} == {"send_recv", "permute"}
    assert len({algorithm for _, algorithm in BUILT_IN}) == 14


@pytest.mark.parametrize(("collective", "algorithm"), BUILT_IN)
def test_each_algorithm_is_proved_and_runs_rightly_at_any_length(collective, algorithm):
    for schedule in schedules(collective, algorithm):
        schedule.verify()
        n = schedule.ranks
        for length in (0, n, 5 * n) if collective == "all_to_all" else (0, 1, 5 * n - 1, 64):
            assert collective == "barrier" or is_right(schedule, length), (schedule, length)


def rebuilt(schedule, transfers, collective=None):
    b = ScheduleBuilder(
        collective or schedule.collective,
        schedule.ranks,
        schedule.chunks,
        schedule.root,
        schedule.scratch,
    )
    for _ in range(schedule.switches):
        b.switch()
    for _, step in itertools.groupby(transfers, key=lambda t: t.step):
        for t in step:
            (b.reduce if t.reduce else b.copy)(t.src, t.dst, t.chunk, t.into)
        b.step()
    return b.build()


def is_proved(schedule):
    try:
        schedule.verify()
    except ScheduleError:
        return False
    return True


@pytest.mark.parametrize("fault", ["dropped", "doubled", "misdirected"])
@pytest.mark.parametrize(("collective", "algorithm"), BUILT_IN)
def test_the_proof_catches_a_faulty_transfer(collective, algorithm, fault):
    schedule = next(schedules(collective, algorithm))
    transfers = list(schedule.transfers())
    assert is_proved(rebuilt(schedule, transfers))
    sent = [i for i, t in enumerate(transfers) if t.src != t.dst]
    caught = 0
    for i in (sample := sent[:: max(1, len(sent) // 12)]):
        t = transfers[i]
        astray = t._replace(dst=(t.dst + 1 + i % 4) % schedule.ranks)
        replacement = {"dropped": [], "doubled": [t, t], "misdirected": [astray]}[fault]
        faulty = rebuilt(schedule, transfers[:i] + replacement + transfers[i + 1 :])
        if not is_proved(faulty):
            caught += 1
        elif collective == "barrier":
            # Hearing twice is harmless, so it is a barrier if all still hear from all.
            voices = np.eye(faulty.ranks, dtype=np.int64)
            heard = rebuilt(faulty, faulty.transfers(), "all_reduce").run(voices)
            assert np.all(heard)
        else:
            # A partial sum that goes to the wrong rank can still reach the root by way of it.
            assert fault == "misdirected"
            assert is_right(faulty, schedule.chunks * schedule.ranks)
    assert caught >= len(sample) / 3 or (collective, fault) == ("barrier", "doubled")


def two_ranks(collective, *moves, chunks=2):
    b = ScheduleBuilder(collective, 2, chunks, scratch=1)
    for move in moves:
        getattr(b, move[0])(*move[1:])
    return b.build()


@pytest.mark.parametrize(
    ("schedule", "message"),
    [
        (
            two_ranks("reduce", ("reduce", 1, 0, 0)),
            "chunk 1 of rank 0 lacks the contribution of rank 1",
        ),
        (two_ranks("reduce", ("reduce", 1, 0, 0), ("reduce", 1, 0, 0)), "rank 1 twice"),
        (two_ranks("reduce", ("reduce", 1, 0, 1, 0)), "chunk 1 of rank 1 reduced into chunk 0"),
        (two_ranks("broadcast", ("copy", 0, 1, 1, 0)), "ends as chunk 1 of rank 0"),
        (two_ranks("broadcast", ("reduce", 0, 1, 0)), "rank 1 that does not belong"),
        (two_ranks("broadcast", ("copy", 0, 1, 2, 0)), "empty chunk 2"),
    ],
)
def test_the_proof_says_what_is_wrong(schedule, message):
    with pytest.raises(ScheduleError, match=message):
        schedule.verify()


def test_a_step_reads_the_state_before_it_and_reduces_in_the_order_written():
    swap = two_ranks("send_recv", ("copy", 0, 1, 0), ("copy", 1, 0, 0), chunks=1)
    assert [row.tolist() for row in swap.run([["a"], ["b"]])] == [["b"], ["a"]]
    for order, total in ([(1, 2, 3), 256], [(3, 2, 1), 260]):
        b = ScheduleBuilder("reduce", 4, 1)
        for src in order:
            b.reduce(src, 0, 0)
        assert float(b.build().run(np.array([1, 256, 1, 1], "bfloat16"))[0]) == total


@pytest.mark.parametrize(
    ("algorithm", "total"), [("ring", 256), ("binomial_tree", 512), ("auto", 512)]
)
def test_512_bfloat16_ones(algorithm, total):
    x = ms.from_shards(np.ones((512, 3), "bfloat16"), ms.Mesh({"x": 512}), P(unreduced={"x"}))
    assert np.asarray(ms.all_reduce(x, "x", algorithm=algorithm)).tolist() == [total] * 3


@pytest.mark.parametrize("dtype", ["float16", "complex64"])
@pytest.mark.parametrize("op", ["sum", "prod", "min", "max", "mean"])
@pytest.mark.slow
def test_all_ranks_get_the_same_bits_and_nan_propagates(op, dtype):
    rng = np.random.default_rng(0)
    for algorithm in ms.algorithms("all_reduce"):
        schedule = next(schedules("all_reduce", algorithm))
        rows = rng.standard_normal((6, 40)).astype(dtype)
        rows[np.arange(6), np.arange(6)] = np.nan
        rows[:, 6] = np.array([np.nan, -np.nan] * 3)
        rows[:, 7:12] = rng.choice([0.0, -0.0], (6, 5))
        out = schedule.run(rows, op)
        assert len({row.tobytes() for row in out}) == 1, algorithm
        expected = getattr(rows.astype(np.result_type(dtype, "f8")), op)(axis=0)
        np.testing.assert_allclose(out[0], expected, rtol=0.01, atol=0.01, err_msg=algorithm)


def test_a_ring_rounds_at_each_hop_in_ring_order():
    rows = np.random.default_rng(0).standard_normal((5, 5, 20)).astype("float16")
    out = ms.schedule("reduce_scatter", "ring", 5).run(rows)
    for owner in range(5):
        np.testing.assert_array_equal(
            out[owner][owner], sum(np.roll(rows[:, owner], -owner - 1, 0))
        )


def test_a_ring_on_channels_is_the_plain_ring_along_each_of_them():
    """Each chunk visits every rank once, always by the ring of its own channel."""
    n, channels = 12, 4
    schedule = ms.schedule("reduce_scatter", "ring", tp.cluster(3, 4))
    assert schedule.chunks == n * channels
    for channel in range(channels):
        own = [t for t in schedule.transfers() if t.chunk % channels == channel]
        assert len({(t.src, t.dst) for t in own}) == n
        for owner in range(n):
            hops = [t for t in own if t.chunk // channels == owner]
            assert [t.src for t in hops[1:]] == [t.dst for t in hops[:-1]]
            assert sorted([hops[0].src, *(t.dst for t in hops)]) == list(range(n))
            assert hops[-1].dst == owner


def test_a_permute_leaves_zeros_where_nothing_arrives():
    schedule = ms.schedule("permute", "direct", 3, pairs=[(0, 2), (1, 1)])
    schedule.verify()
    assert np.array(schedule.run([1, 2, 3])).tolist() == [0, 2, 1]


def channels_of(schedule):
    return [(t.src, t.dst) for t in schedule.transfers() if t.step == 0]


@pytest.mark.parametrize(
    ("topology", "channels", "rings"),
    [
        (ms.hardware("dgx-1"), None, 6),
        (tp.cluster(1, 8, "mesh"), None, 7),
        (tp.torus((4, 4)), 4, 4),
    ],
    ids=repr,
)
def test_channels_use_every_direct_link_once(topology, channels, rings):
    schedule = ms.schedule("all_gather", "ring", topology, channels=channels)
    assert schedule.chunks == rings * topology.size
    assert sorted(channels_of(schedule)) == sorted(topology.graph.to_directed().edges())


def test_channels_leave_each_host_once_by_each_rail():
    hops = channels_of(ms.schedule("all_gather", "ring", tp.cluster(4, 8)))
    remote = [(src, dst) for src, dst in hops if src // 8 != dst // 8]
    assert sorted(remote) == [(rank, (rank + 8) % 32) for rank in range(32)]


def test_a_huge_schedule_is_small_and_refuses_to_be_spelled_out():
    schedule = ms.schedule("all_reduce", "ring", 131072)
    assert schedule.steps == 2 * 131071
    with pytest.raises(ScheduleError, match=r"limit.*estimate"):
        schedule.verify()


def through_a_switch(request):
    if request.ranks < 3:
        raise ScheduleError("it needs three ranks")
    b = ScheduleBuilder("all_reduce", request.ranks, 1)
    hub = b.switch()
    for rank in range(request.ranks):
        b.reduce(rank, hub, 0)
    b.step()
    for rank in range(request.ranks):
        b.copy(hub, rank, 0)
    return b.build()


def test_a_users_algorithm_is_proved_run_and_priced(monkeypatch):
    monkeypatch.setattr(registry, "_ALGORITHMS", dict(registry._ALGORITHMS))
    switch = tp.switch(8, "1GB/s", "1us", reduces=True)
    before = ms.estimate("all_reduce", 0, switch).time
    ms.register_algorithm("mine", "all_reduce", through_a_switch)
    x = ms.from_shards(np.eye(8, dtype=np.int64), ms.Mesh({"x": 8}, switch), P(unreduced={"x"}))
    assert np.asarray(ms.all_reduce(x, "x", algorithm="mine")).tolist() == [1] * 8
    assert ms.estimate("all_reduce", "1GB", switch, algorithm="mine").time == pytest.approx(
        2 + before
    )
    assert "mine" in ms.estimate("all_reduce", 0, switch).explain()
    with pytest.raises(ScheduleError, match=r"mine does not fit.*three ranks"):
        ms.schedule("all_reduce", "mine", 2)
    ms.register_algorithm(
        "mine", ["all_reduce"], lambda r: ScheduleBuilder("all_reduce", 8, 1).build()
    )
    with pytest.raises(ScheduleError, match="lacks the contribution"):
        ms.all_reduce(x, "x", algorithm="mine")


def test_an_array_follows_a_schedule_object_and_refuses_a_wrong_one():
    x = ms.from_shards(np.array([256, 1, 1], "bfloat16"), ms.Mesh({"x": 3}), P(unreduced={"x"}))
    assert (
        float(np.asarray(ms.all_reduce(x, "x", algorithm=ms.schedule("all_reduce", "direct", 3))))
        == 256
    )
    with pytest.raises(ScheduleError, match="lacks"):
        ms.all_reduce(x, "x", algorithm=ScheduleBuilder("all_reduce", 3, 1).build())
    with pytest.raises(ScheduleError, match="cannot do all_reduce on 3 ranks"):
        ms.all_reduce(x, "x", algorithm=ms.schedule("all_reduce", "ring", 4))


def test_schedules_pickle():
    tree = ms.schedule("broadcast", "double_binary_tree", 5, root=2, chunks=3)
    for schedule in (tree, rebuilt(tree, tree.transfers())):
        assert list(pickle.loads(pickle.dumps(schedule)).transfers()) == list(tree.transfers())


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: ms.schedule("allreduce", "ring", 4), "Did you mean 'all_reduce'"),
        (lambda: ms.schedule("all_reduce", "rnig", 4), "Did you mean 'ring'"),
        (lambda: ms.schedule("scatter", "ring", 4), "These do: binomial_tree, direct"),
        (lambda: ms.schedule("all_reduce", "hierarchical", 4), "follows a topology"),
        (lambda: ms.schedule("all_reduce", "hierarchical", tp.ring(4)), "has no hosts"),
        (lambda: ms.schedule("all_reduce", "torus", tp.switch(4)), "not a torus"),
        (lambda: ms.schedule("all_reduce", "in_switch", tp.switch(4)), "can reduce"),
        (lambda: ms.schedule("all_reduce", "in_switch", ms.hardware("dgx-h100", 2)), "whole group"),
        (lambda: ms.schedule("all_reduce", "ring", 4, chunks=3), "no pipeline"),
        (lambda: ms.schedule("all_reduce", "direct", 4, channels=2), "no channels"),
        (lambda: ms.schedule("broadcast", "chain", 4, root=4), "from 0 to 3"),
        (lambda: ms.schedule("all_to_all", "direct", 2).run(np.ones((2, 5))), "5 % 2 = 1"),
        (lambda: ms.schedule("all_reduce", "ring", 2).run([[1], [1, 2]]), "same row"),
        (lambda: ms.schedule("all_reduce", "ring", 2).run([[1]]), "2 buffers"),
        (lambda: ms.schedule("all_reduce", "ring", 2).run([[1], [2]], "mean"), "not defined"),
        (lambda: ScheduleBuilder("all_gather", 4, 6), "Use 8 chunks"),
        (lambda: ScheduleBuilder("reduce", 4, 1).copy(0, 4, 0), "dst must"),
        (lambda: ms.register_algorithm("ring", "all_reduce", through_a_switch), "built in"),
    ],
)
def test_bad_input_names_its_cause(call, message):
    with pytest.raises(ScheduleError, match=message):
        call()
