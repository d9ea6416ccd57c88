import contextlib
import itertools
import pickle
import random

import networkx as nx
import numpy as np
import pytest
from msccl_runtime import assert_runs_right
from PIL import Image
from random_graphs import random_graph

import meshsim as ms
from meshsim import ScheduleError
from meshsim import topology as tp
from meshsim.synthesis import time_limit
from meshsim.synthesis.search import COLLECTIVES

GIB = 2**30


def irregular(seed, n=10):
    rng = random.Random(seed)
    graph = nx.connected_watts_strogatz_graph(n, 4, 0.5, seed=seed)
    for edge in graph.edges.values():
        edge.update(bandwidth=rng.choice([12.5e9, 25e9, 50e9, 100e9]), latency=1e-6)
    return graph


def cut_bound(graph, nbytes):
    """Of an all-gather, by trying every set of devices: their parts must all leave it."""
    sets = (s for k in range(1, len(graph)) for s in itertools.combinations(graph, k))
    return (
        max(len(s) / nx.cut_size(graph, s, weight="bandwidth") for s in sets) * nbytes / len(graph)
    )


def built_in_times(collective, nbytes, on, axis=None, root=0):
    for name in ms.algorithms(collective):
        with contextlib.suppress(ScheduleError):
            yield ms.estimate(collective, nbytes, on, axis, name, root).time


@pytest.mark.parametrize(
    "seed", [1, *(pytest.param(s, marks=pytest.mark.slow) for s in range(2, 8))]
)
def test_an_all_gather_nearly_fills_the_narrowest_cut(seed):
    graph = irregular(seed, 10 + seed // 3)
    topology = ms.Topology(graph)
    time = ms.simulate(ms.synthesize("all_gather", topology, GIB), GIB, topology).time
    assert 0.95 <= cut_bound(graph, GIB) / time <= 1


@pytest.mark.parametrize("collective", COLLECTIVES)
@pytest.mark.parametrize(
    ("seed", "nbytes"),
    [(3, "20kB"), *(pytest.param(s, "20MB", marks=pytest.mark.slow) for s in (4, 5))],
)
def test_a_schedule_is_right_and_no_slower_on_any_graph(collective, seed, nbytes):
    """These have switches, parallel and one-way links, and devices that do not forward."""
    topology = ms.Topology(random_graph(seed))
    made = ms.synthesize(collective, topology, nbytes, root=1)
    assert_runs_right(made)
    e = ms.estimate(collective, nbytes, topology, algorithm=made, root=1)
    assert e.lower_bound <= e.time <= min(built_in_times(collective, nbytes, topology, root=1))
    assert e.lower_bound <= ms.simulate(made, nbytes, topology).time


def test_an_all_to_all_goes_round_a_slow_link():
    # Directly it takes 1 s. At best, the 2 GB that leave device 0 fill both its links: 11 GB/s.
    triangle = tp.fully_connected(3, "10GB/s", 0).degrade(0, 1, 0.1)
    made = ms.synthesize("all_to_all", triangle, "3GB")
    assert ms.simulate(made, "3GB", triangle).time == pytest.approx(2 / 11, rel=0.03)
    assert_runs_right(made)


@pytest.mark.slow
def test_an_all_reduce_uses_both_directions_of_a_weak_link_at_once():
    """A reduce-scatter and then an all-gather would take 1.5 s."""
    star = tp.switch(4, "100GB/s", 0).degrade(0, "switch", 0.01)
    assert ms.simulate(ms.synthesize("all_reduce", star, "1GB"), "1GB", star).time < 1.1


def test_a_small_size_gets_as_few_steps_as_the_graph_is_wide():
    grid = tp.torus((3, 4), wrap=False)
    made = ms.synthesize("all_gather", grid, "600kB")
    assert (made.algorithm, made.steps) == ("synthesized", 5)


def test_all_the_groups_of_an_axis_are_routed_round_a_dead_nic():
    cluster = tp.cluster(2, 4).without_link("nic0.1", "leaf0.1")
    mesh = ms.Mesh({"x": 4, "y": 2}, cluster)
    made = ms.synthesize("all_gather", mesh, "64MB", "x")
    e = ms.estimate("all_gather", "64MB", mesh, "x", made)
    assert e.time < 0.95 * min(built_in_times("all_gather", "64MB", mesh, "x"))


@pytest.mark.slow
def test_a_machine_is_priced_with_its_library_and_says_that_nothing_validates_it():
    machine = ms.hardware("dgx-1").without_link(0, 3)
    made = ms.synthesize("all_gather", machine, "256MB")
    e = ms.estimate("all_gather", "256MB", machine, algorithm=made)
    assert e.time < min(built_in_times("all_gather", "256MB", machine))
    assert "not validated" in e.basis


def test_it_is_an_ordinary_schedule_and_the_same_each_time():
    line = tp.torus((4,), wrap=False)
    made, again = (ms.synthesize("all_gather", line, "1MB") for _ in range(2))
    listed = list(made.transfers())
    assert listed == list(again.transfers()) == list(pickle.loads(pickle.dumps(made)).transfers())
    builder = ms.ScheduleBuilder("all_gather", 4, made.chunks)
    for _, transfers in itertools.groupby(listed, lambda t: t.step):
        for t in transfers:
            builder.copy(t.src, t.dst, t.chunk)
        builder.step()
    assert ms.simulate(builder.build(), "1MB", line).time == ms.simulate(made, "1MB", line).time
    x = ms.shard(range(1000), ms.Mesh({"x": 4}, line), ms.P("x"))
    assert np.asarray(ms.all_gather(x, "x", algorithm=made)).tolist() == list(range(1000))


@pytest.mark.parametrize(("ranks", "nbytes"), [(1, "1GB"), (4, 0), (4, 1), (4, "1GB")])
def test_where_nothing_beats_a_built_in_algorithm_it_is_the_result(ranks, nbytes):
    assert ms.synthesize("all_gather", tp.switch(ranks), nbytes).algorithm != "synthesized"


@pytest.mark.slow
def test_the_time_limit_keeps_the_best_so_far_and_a_long_search_shows_progress(monkeypatch, capsys):
    ticks = itertools.count()
    monkeypatch.setattr(time_limit.time, "monotonic", lambda: next(ticks) / 100)
    topology, times = ms.Topology(irregular(0)), []
    for limit in (0, 1.2, None):
        made = ms.synthesize("all_gather", topology, GIB, time_limit=limit, progress=limit is None)
        times.append(ms.estimate("all_gather", GIB, topology, algorithm=made).time)
        assert ("synthesizing" in capsys.readouterr().err) == (limit is None)
    assert min(built_in_times("all_gather", GIB, topology)) == times[0] > times[1] > times[2]


@pytest.mark.parametrize(
    ("arguments", "options", "message"),
    [
        (("gather", tp.ring(4), 1), {}, "makes no gather"),
        (("allgather", tp.ring(4), 1), {}, "Did you mean 'all_gather'"),
        (("all_gather", 1, tp.ring(4)), {}, "must be a Topology or a Mesh"),
        (("all_gather", tp.ring(513), 1), {}, "up to 512 ranks"),
        (("all_gather", ms.Mesh({"x": 512, "y": 16}), 1, "x"), {}, "fewer groups"),
        (("broadcast", tp.ring(4), 1), {"root": 4}, "root"),
        (("all_gather", tp.ring(4), 1), {"time_limit": -1}, "a time"),
    ],
)
def test_bad_arguments_are_refused(arguments, options, message):
    with pytest.raises(ms.MeshsimError, match=message):
        ms.synthesize(*arguments, **options)


@pytest.mark.slow
def test_an_all_to_all_of_many_ranks_relays_by_neighbours():
    graph = irregular(0, 33)
    made = ms.synthesize("all_to_all", ms.Topology(graph), GIB)
    assert all(t.src == t.dst or graph.has_edge(t.src, t.dst) for t in made.transfers())
    assert_runs_right(made)


@pytest.mark.slow
def test_a_schedule_with_scratch_animates(tmp_path):
    made = ms.synthesize("all_to_all", tp.fully_connected(3).degrade(0, 1, 0.01), "30kB")
    assert made.scratch
    ms.viz.animate(made).save(tmp_path / "made.gif", dpi=30)
    with Image.open(tmp_path / "made.gif") as gif:
        assert gif.n_frames == made.steps + 1
