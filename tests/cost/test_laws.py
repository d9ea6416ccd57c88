"""What must hold of every price, whatever the constants are."""

import itertools
import pickle
import random
import re
from pathlib import Path

import networkx as nx
import pytest
from random_graphs import random_graph

import meshsim as ms
from meshsim import topology as tp
from meshsim.schedules import registry
from meshsim.schedules.collectives import COLLECTIVES

SIZES = (8, 2**16, 2**28)
TOPOLOGIES = {
    "node": ms.hardware("dgx-h100", 1, 6),
    "rails": ms.hardware("dgx-h100", 3, 3),
    "one_a_node": ms.hardware("aws-p5", 5, 1),
    "sites": ms.hardware("dgx-h100", 6, 2, tiers=[(2, 2), (4, 2, "1ms")]),
    "meshes": ms.hardware("gh200-slingshot", 2),
    "dead_nic": ms.hardware("dgx-h100", 2, 3).without_link("nic0.0", "leaf0.0"),
    "tpu": ms.hardware("tpu-v5e", shape=(2, 4)),
    "irregular": ms.Topology(random_graph(3)),
}
CASES = [
    pytest.param(each, id=name, marks=() if name in ("rails", "meshes") else pytest.mark.slow)
    for name, each in TOPOLOGIES.items()
]
each_topology = pytest.mark.parametrize("topology", CASES)


def rebuilt(schedule):
    s = schedule
    builder = ms.ScheduleBuilder(s.collective, s.ranks, s.chunks, s.root, s.scratch)
    for _ in range(s.switches):
        builder.switch()
    for _, step in itertools.groupby(s.transfers(), lambda t: t.step):
        for t in step:
            (builder.reduce if t.reduce else builder.copy)(t.src, t.dst, t.chunk, t.into)
        builder.step()
    return builder.build()


def schedules_for(collective, topology):
    for algorithm, chunks in itertools.product(ms.algorithms(collective), (1, 3)):
        pipelined = registry.find_algorithm(algorithm, collective).pipelined
        try:
            if pipelined or chunks == 1:
                yield ms.schedule(collective, algorithm, topology, 0, chunks if pipelined else None)
        except ms.ScheduleError:
            continue


@each_topology
@pytest.mark.parametrize("collective", ["all_reduce", "all_gather", "all_to_all", "broadcast"])
def test_a_rebuilt_schedule_costs_the_same_and_ideal_links_no_more(topology, collective):
    for schedule in schedules_for(collective, topology):
        copy, ideal = rebuilt(schedule), topology.ideal()
        for size in SIZES:
            e = ms.estimate(collective, size, topology, algorithm=schedule)
            again = ms.estimate(collective, size, topology, algorithm=copy)
            assert (again.time, again.protocol) == (pytest.approx(e.time, 1e-9), e.protocol), e
            bare = ms.estimate(collective, size, ideal, algorithm=schedule)
            assert bare.time <= e.time * (1 + 1e-12), e


@pytest.mark.parametrize("algorithm", ["ring", "double_binary_tree", "in_switch_tree"])
def test_a_rebuilt_schedule_costs_the_same_simulated_pickled_and_saved(algorithm, tmp_path):
    machine, size = TOPOLOGIES["rails"], 2**24
    e = ms.estimate("all_reduce", size, machine, algorithm=algorithm)
    copy = pickle.loads(pickle.dumps(rebuilt(e.schedule)))
    simulated = [ms.simulate(each, size, machine).time for each in (e.schedule, copy)]
    assert simulated[1] == pytest.approx(simulated[0], 1e-6)
    x = ms.abstract((size // 4,), "float32", ms.Mesh({"x": 9}, machine), ms.P(unreduced={"x"}))
    with ms.trace() as traced:
        ms.all_reduce(x, "x", algorithm=copy)
    traced.workload.save(tmp_path / "w.json")
    loaded = ms.predict(ms.Workload.load(tmp_path / "w.json"), machine)
    assert (traced.time, loaded.time) == pytest.approx((e.time, e.time), 1e-9)


@pytest.mark.parametrize("algorithm", ["ring", "in_switch", "double_binary_tree"])
def test_a_renamed_algorithm_costs_the_same(algorithm, monkeypatch):
    monkeypatch.setattr(registry, "_ALGORITHMS", dict(registry._ALGORITHMS))
    ms.register_algorithm(
        "mine", "all_reduce", lambda r: ms.schedule("all_reduce", algorithm, r.ranks)
    )
    machine = ms.hardware("dgx-h100")
    for size in SIZES:
        theirs, mine = (
            ms.estimate("all_reduce", size, machine, None, a) for a in (algorithm, "mine")
        )
        assert (mine.time, mine.schedule.algorithm) == (pytest.approx(theirs.time, 1e-12), "mine")


def test_only_the_list_of_a_librarys_choices_names_an_algorithm():
    names = "|".join(ms.algorithms("all_reduce") + ms.algorithms("all_to_all"))
    for path in Path(ms.cost.__file__).parent.glob("*.py"):
        code = re.sub(r'""".*?"""', "", path.read_text("utf-8"), flags=re.DOTALL)
        assert bool(re.search(f'"({names})"', code)) == (path.name == "choices.py"), path


@each_topology
def test_bound_then_ideal_then_calibrated(topology):
    ideal = topology.ideal()
    for collective, size in itertools.product(COLLECTIVES, SIZES):
        bare, real = (ms.estimate(collective, size, each) for each in (ideal, topology))
        assert real.lower_bound * (1 - 1e-9) <= bare.time <= real.time, real


@pytest.mark.parametrize(
    "topology",
    [
        *CASES,
        pytest.param(tp.fat_tree(8, 4), id="fat_tree"),
        pytest.param(tp.torus((4, 3)), id="torus", marks=pytest.mark.slow),
        *(pytest.param(ms.Topology(random_graph(s)), marks=pytest.mark.slow) for s in (0, 5, 8)),
    ],
)
def test_a_slower_link_never_gives_a_faster_time(topology):
    def times(on):
        collectives = ("all_reduce", "all_to_all", "broadcast", "scatter")
        return [ms.estimate(c, size, on).time for c in collectives for size in SIZES[1:]]

    rng, edges, before = random.Random(0), list(topology.graph.edges()), times(topology)
    for factor in (0.1, 0.6, 0.9):
        topology = topology.degrade(*rng.choice(edges), factor)
        after = times(topology)
        assert all(new >= old * (1 - 1e-9) for old, new in zip(before, after, strict=True))
        before = after


def every_cut(graph):
    """(the devices on one side, the bandwidth out of it), for every set of nodes."""
    devices = {node for node, kind in graph.nodes(data="kind") if kind != "switch"}
    edges = list(graph.to_directed().edges(data="bandwidth"))
    for count in range(1, len(graph)):
        for side in map(set, itertools.combinations(graph, count)):
            if 0 < len(side & devices) < len(devices):
                yield side & devices, sum(b for u, v, b in edges if u in side and v not in side)


def barbell():
    graph = nx.barbell_graph(4, 2)
    nx.set_edge_attributes(graph, 1e10, "bandwidth")
    return graph


@pytest.mark.parametrize("graph", [barbell(), *map(random_graph, (1, 2, 3, 4, 7, 14))])
def test_the_bound_is_that_of_the_narrowest_of_all_cuts(graph):
    topology, cuts = ms.Topology(graph), list(every_cut(graph))
    root = next(iter(graph))
    gathered = max(len(side) / topology.size / width for side, width in cuts)
    broadcast = max(1 / width for side, width in cuts if root in side)
    bounds = [ms.estimate(c, "1GB", topology).lower_bound for c in ("all_gather", "broadcast")]
    assert bounds == pytest.approx([1e9 * gathered, 1e9 * broadcast], 1e-6)


@pytest.mark.parametrize(
    ("topology", "halves", "bisection"),
    [
        (ms.Topology(barbell()), 5, 1e10),
        (tp.torus((16, 16), bandwidth=1e9), 128, 32e9),
        (ms.hardware("dgx-h100", 128, tiers=[(32, 1), (64, 16)]), 512, 512 * 50e9 / 16),
    ],
    ids=repr,
)
def test_an_all_to_all_is_bound_by_the_bisection(topology, halves, bisection):
    e = ms.estimate("all_to_all", "1GB", topology)
    assert e.lower_bound == pytest.approx(halves * 0.5e9 / bisection)
