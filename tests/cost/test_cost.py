import _thread
import itertools
import math
import pickle
import random

import numpy as np
import pytest
from random_graphs import devices_in, random_graph, shares_of, shortest_paths

import meshsim as ms
from meshsim import Mesh, ScheduleError
from meshsim import topology as tp
from meshsim.cost import flows as flows_module
from meshsim.cost import step_loads
from meshsim.schedules.collectives import COLLECTIVES

S, B, HOP = 96e6, 50e9, 1e-6
A, T = 2 * HOP, S / B  # the latency through a switch, and the time for one whole row
log2 = math.log2


def on_switch(n):
    return tp.switch(n, B, HOP, reduces=True)


def two_level(m, h):
    return tp.cluster(h, m, "switch", 8 * B, None, B, link_latency=HOP, nic_latency=3 * HOP)


def textbook_cases():
    for n in (2, 5, 8, 12, 16):
        share, k = (n - 1) / n, 6
        for collective, phases in (("all_reduce", 2), ("all_gather", 1), ("reduce_scatter", 1)):
            yield collective, "ring", on_switch(n), None, phases * (n - 1) * (A + T / n)
            yield collective, "ring", tp.ring(n, B, HOP), None, phases * (n - 1) * (HOP + T / n)
            yield collective, "pairwise", on_switch(n), None, phases * (n - 1) * (A + T / n)
            yield collective, "direct", on_switch(n), None, phases * (A + share * T)
            if n > 2:
                time = phases * (n - 1) * (HOP + T / n / 2)
                yield collective, "bidirectional_ring", tp.ring(n, B, HOP), None, time
            if n in (2, 8, 16):
                yield (
                    collective,
                    "halving_doubling",
                    on_switch(n),
                    None,
                    phases * (log2(n) * A + share * T),
                )
        rounds = math.ceil(log2(n))
        yield "all_to_all", "pairwise", on_switch(n), None, (n - 1) * (A + T / n)
        yield "all_to_all", "direct", on_switch(n), None, A + share * T
        yield "all_to_all", "direct", tp.fully_connected(n, B, HOP), None, HOP + T / n
        yield "all_gather", "bruck", on_switch(n), None, rounds * A + share * T
        yield "barrier", "bruck", on_switch(n), None, rounds * A
        yield "broadcast", "binomial_tree", on_switch(n), None, rounds * (A + T)
        yield "scatter", "binomial_tree", on_switch(n), None, rounds * A + share * T
        yield "broadcast", "direct", on_switch(n), None, A + (n - 1) * T
        yield "gather", "direct", on_switch(n), None, A + share * T
        yield "send_recv", "direct", on_switch(n), None, A + T
        yield "broadcast", "chain", on_switch(n), k, (n - 2 + k) * (A + T / k)
        yield "reduce", "chain", on_switch(n), k, (n - 2 + k) * (A + T / k)
        yield "all_reduce", "in_switch", on_switch(n), k, (k + 1) * (HOP + T / k)
        if n in (2, 8, 16):
            yield "all_reduce", "binomial_tree", on_switch(n), None, 2 * log2(n) * (A + T)
            yield "gather", "binomial_tree", on_switch(n), None, log2(n) * A + share * T
            yield "all_reduce", "recursive_doubling", on_switch(n), None, log2(n) * (A + T)
            yield "all_gather", "recursive_doubling", on_switch(n), None, log2(n) * A + share * T
            yield "all_to_all", "bruck", on_switch(n), None, log2(n) * (A + T / 2)
    for h, k in itertools.product((1, 2, 3, 4), (1, 6)):
        n, beat = 2 ** (h + 1) - 1, A + T / k
        yield "all_reduce", "double_binary_tree", on_switch(n), k, 2 * (h + k - 1) * beat
        yield "broadcast", "double_binary_tree", on_switch(n + 1), k, (h + k) * beat
    for m, h in ((4, 3), (8, 2)):
        inside, across = (m - 1) * (A + T / 8 / m), (h - 1) * (3 * A + T / m / h)
        yield "all_reduce", "hierarchical", two_level(m, h), None, 2 * (inside + across)
        yield "all_gather", "hierarchical", two_level(m, h), None, inside + across
    for a, b in ((4, 4), (3, 5)):
        time = 2 * (b - 1) * (HOP + T / 2 / b) + 2 * (a - 1) * (HOP + T / 2 / a / b)
        yield "all_reduce", "torus", tp.torus((a, b), True, B, HOP), None, time


@pytest.mark.parametrize(
    ("collective", "algorithm", "topology", "chunks", "expected"),
    [
        pytest.param(*case, id=f"{case[0]}-{case[1]}-{case[2].name}-{case[3]}")
        for case in textbook_cases()
    ],
)
def test_textbook_formulas_come_out_both_ways(collective, algorithm, topology, chunks, expected):
    schedule = ms.schedule(collective, algorithm, topology, chunks=chunks)
    assert ms.estimate(collective, S, topology, algorithm=schedule).time == pytest.approx(
        expected, 1e-9
    )
    assert ms.simulate(schedule, S, topology).time == pytest.approx(expected, 1e-9)


def naive_fair_finish_times(graph, flows):
    """Max-min sharing from its definition: recompute every rate at every event."""
    devices, uses, waits = devices_in(graph), [], []
    for src, dst, _ in flows:
        paths = shortest_paths(graph, devices[src], devices[dst])
        uses.append(shares_of(graph, paths))
        waits.append(max(sum(graph.edges[edge]["latency"] for edge in path) for path in paths))
    left, now, ends = {i: flow[2] for i, flow in enumerate(flows)}, 0.0, {}
    while left:
        rates, growing = dict.fromkeys(left, 0.0), {i for i in left if waits[i] <= now}
        while growing:
            step, full = min(
                (
                    (graph.edges[e]["bandwidth"] - sum(rates[i] * uses[i].get(e, 0) for i in rates))
                    / sum(uses[i].get(e, 0) for i in growing),
                    e,
                )
                for e in {e for i in growing for e in uses[i]}
            )
            rates |= {i: rates[i] + step for i in growing}
            growing = {i for i in growing if full not in uses[i]}
        then = min(now + left[i] / rates[i] if rates[i] else waits[i] for i in left)
        left, now = {i: left[i] - rates[i] * (then - now) for i in left}, then
        for i in [i for i in left if left[i] < 1e-6]:
            ends[i] = now
            del left[i]
    return [ends[i] for i in range(len(flows))]


@pytest.mark.parametrize("seed", range(30))
def test_flows_match_a_naive_reference_on_random_graphs(seed):
    graph, rng = random_graph(seed), random.Random(seed)
    topology = ms.Topology(graph)
    flows = [(*rng.sample(range(topology.size), 2), rng.randint(1, 50_000)) for _ in range(25)]
    expected = naive_fair_finish_times(graph, flows)
    np.testing.assert_allclose(ms.simulate_flows(topology, flows), expected, rtol=1e-7)


def test_flows_with_nothing_to_send_take_only_their_latency():
    assert ms.simulate_flows(on_switch(2), [(0, 0, "1GB"), (0, 1, 0)]).tolist() == [0, A]
    assert ms.simulate_flows(on_switch(2), []).tolist() == []


@pytest.mark.parametrize("algorithm", ms.algorithms("all_reduce")[:-3])
def test_a_send_starts_when_its_ranks_earlier_transfers_have_ended(algorithm):
    cluster = tp.cluster(3, 4).degrade(5, "nvswitch1", 0.01)
    run = ms.simulate(ms.schedule("all_reduce", algorithm, cluster), "1MB", cluster)
    for i in range(0, len(run.end), 7):
        earlier = ((run.src == run.src[i]) | (run.dst == run.src[i])) & (run.step < run.step[i])
        assert run.start[i] == run.end[earlier].max(initial=0)
    sent = sum(load for (u, _), load in run.link_loads.items() if isinstance(u, int))
    assert sent == pytest.approx(run.nbytes.sum())


SHAPES = [
    on_switch(6),
    tp.ring(6),
    tp.fully_connected(5),
    tp.hypercube(3),
    tp.torus((3, 4), (True, False)),
    tp.fat_tree(12, 4, 4, reduces=True),
    tp.dragonfly(3, 2, 2),
    tp.cluster(3, 4, switch_reduces=True),
    tp.cluster(2, 4, "mesh", nics_per_node=1),
    ms.Topology(random_graph(1)),
    tp.switch(1),
]


@pytest.mark.parametrize("collective", COLLECTIVES)
@pytest.mark.parametrize("topology", SHAPES, ids=repr)
def test_auto_is_the_cheapest_and_nothing_beats_the_lower_bound(topology, collective):
    for size in (0, 1000, 10**7):
        best, times = ms.estimate(collective, size, topology), []
        for algorithm in ms.algorithms(collective):
            try:
                named = ms.estimate(collective, size, topology, algorithm=algorithm)
            except ScheduleError:
                continue
            times.append(named.time)
            simulated = ms.simulate(named.schedule, size, topology).time
            assert min(named.time, simulated) >= best.lower_bound * (1 - 1e-9), algorithm
        assert best.time == pytest.approx(min(times))
        assert best.algorithm in best.explain()


@pytest.mark.parametrize("collective", COLLECTIVES[:-1])
def test_the_lower_bound_is_reached_on_a_switch(collective):
    best = ms.estimate(collective, "1GB", tp.switch(8, latency=0))
    assert best.time == pytest.approx(best.lower_bound, rel=0.01)


def test_groups_of_an_axis_share_links():
    mesh = Mesh(
        {"dp": 2, "tp": 4}, tp.cluster(2, 4, nics_per_node=1, nic_bandwidth=B, nic_latency=0)
    )
    together = ms.estimate("all_gather", S, mesh, "dp", "ring")
    assert together.time == pytest.approx(4 * T / 2)
    assert ms.simulate(together.schedule, S, mesh, "dp").time == pytest.approx(4 * T / 2)
    assert ms.estimate("all_gather", S, mesh.select(tp=1), "dp").time == pytest.approx(T / 2)


class TestPlacementMatters:
    cluster = tp.cluster(8, 8, "switch", 9 * B, 8, B, link_latency=0, nic_latency=0)

    def test_tensor_parallel_across_nodes(self):
        inside = ms.estimate("all_reduce", S, Mesh({"dp": 8, "tp": 8}, self.cluster), "tp")
        across = ms.estimate("all_reduce", S, Mesh({"tp": 8, "dp": 8}, self.cluster), "tp")
        assert across.time / inside.time == pytest.approx(9)
        assert (inside.bottleneck.kind, across.bottleneck.kind) == ("nvlink", "network")

    def test_an_oversubscribed_spine(self):
        full, thin = (ms.estimate("all_to_all", S, tp.fat_tree(64, 8, r, B, 0)) for r in (1, 4))
        assert (full.time, thin.time) == pytest.approx((63 / 64 * T, 4 * 56 / 64 * T))
        assert "spine" in str(thin.bottleneck)

    def test_one_slow_link(self):
        slow = self.cluster.degrade("nic3.5", "leaf0.5", 0.1)
        before, after = (
            ms.estimate("all_gather", S, t, algorithm="ring") for t in (self.cluster, slow)
        )
        assert after.time / before.time == pytest.approx(10)
        assert set(after.bottleneck[:2]) == {"nic3.5", "leaf0.5"}
        assert ms.simulate(after.schedule, S, slow).time == pytest.approx(after.time, rel=0.01)

    def test_a_shuffled_rank_order(self):
        shuffled = Mesh({"x": 64}, self.cluster, np.random.default_rng(0).permutation(64))
        before, after = (
            ms.estimate("all_gather", S, on, algorithm="ring") for on in (self.cluster, shuffled)
        )
        assert after.time / before.time == pytest.approx(8)

    def test_a_tpu_axis_without_wraparound(self):
        """The case of "How to Scale Your Model" (jax-ml/scaling-book, sharding.md)."""
        mesh = Mesh({"x": 8, "y": 4}, tp.torus((8, 4), False, "45GB/s", latency=0))
        assert ms.estimate("all_gather", "32MiB", mesh, "y").time == pytest.approx(
            560e-6, rel=0.005
        )


def test_a_long_cycle_of_shifts_is_priced_in_aggregate(monkeypatch):
    monkeypatch.setattr(step_loads, "MAX_LISTED_SHIFTS", 0)
    time = ms.estimate("all_to_all", S, on_switch(12), algorithm="pairwise").time
    assert time == pytest.approx(11 * (A + T / 12))


def test_a_large_cluster_is_priced_but_not_simulated():
    cluster = tp.cluster(2048, 8, nic_bandwidth=B, link_latency=0, nic_latency=0)
    n = cluster.size
    exchange = ms.estimate("all_to_all", S, cluster)
    assert exchange.time == pytest.approx((n - 8) / n * T)
    with pytest.raises(ScheduleError, match="Use `estimate`"):
        ms.simulate(exchange.schedule, S, cluster)


def test_an_estimate_explains_itself_and_pickles():
    e = pickle.loads(pickle.dumps(ms.estimate("all_reduce", S, tp.switch(8, B, HOP))))
    assert (e.latency_term, e.bandwidth_term) == pytest.approx((2 * A, 1.75 * T))
    assert (e.algbw, e.busbw) == pytest.approx((S / e.time, 1.75 * S / e.time))
    assert e.schedule.algorithm == "direct"
    text = e.explain()
    for part in (
        "predicted time",
        "3.36 ms",
        "switch",
        "lower bound",
        "+0.7%",
        "ideal",
        "not a torus",
    ):
        assert part in text


def test_a_pipeline_is_cut_to_suit_the_size():
    small, large = (
        ms.estimate("broadcast", s, on_switch(8), algorithm="chain") for s in (8, "1GB")
    )
    assert (small.schedule.chunks, large.schedule.chunks) == (1, 256)
    open_ended = ms.schedule("broadcast", "chain", 8)
    assert ms.simulate(open_ended, "1GB", on_switch(8)).time == pytest.approx(large.time)


def test_a_long_run_shows_progress_and_can_be_interrupted(monkeypatch, capsys):
    monkeypatch.setattr("meshsim.support.progress.QUIET_SECONDS", 0)
    monkeypatch.setattr(flows_module, "_SLICE", 1)
    monkeypatch.setattr(flows_module, "run_unshared", lambda *arguments: False)
    monkeypatch.setenv("FORCE_COLOR", "1")
    monkeypatch.setenv("TERM", "xterm")
    schedule, switch = ms.schedule("all_reduce", "ring", 8), on_switch(8)
    real, calls = flows_module.advance, itertools.count()

    def press_ctrl_c_midway(*arguments):
        if next(calls) == 5:
            _thread.interrupt_main()
        real(*arguments)

    monkeypatch.setattr(flows_module, "advance", press_ctrl_c_midway)
    with pytest.raises(KeyboardInterrupt):
        ms.simulate(schedule, S, switch)
    assert "simulating transfers" in capsys.readouterr().err
    assert ms.simulate(schedule, S, switch, progress=False).time == pytest.approx(14 * (A + T / 8))
