import collections
import itertools
import json
import os
import pickle

import networkx as nx
import numpy as np
import pytest
from random_graphs import devices_in, random_graph, shares_of, shortest_paths

import meshsim as ms
from meshsim import Device, FormatError, Topology, TopologyError
from meshsim import topology as tp
from meshsim.topology import routing
from meshsim.topology.routing import pairs_of
from meshsim.topology.tree_routing import tree_router


def route_loads(router, pairs):
    routes = router.routes(pairs)
    return router.by_link(router.loads(routes, np.ones(len(pairs)))), routes.latency


def loads_by_name(topology, src, dst):
    loads, latency = route_loads(topology._router, pairs_of(src, dst))
    named = collections.Counter()
    for link in np.flatnonzero(loads):
        named[topology._network.link(link)[:2]] += loads[link]
    return dict(named), latency[0]


@pytest.mark.parametrize("seed", range(20))
def test_routes_are_the_shortest_paths_of_networkx(seed):
    graph = random_graph(seed)
    topology, devices = Topology(graph), devices_in(graph)
    hashed = topology.with_routing("hash", seed)
    for (i, src), (j, dst) in itertools.permutations(enumerate(devices), 2):
        paths = shortest_paths(graph, src, dst)
        uses = collections.Counter()
        for edge, share in shares_of(graph, paths).items():
            uses[edge[:2]] += share
        delays = [sum(graph.edges[edge]["latency"] for edge in path) for path in paths]
        loads, latency = loads_by_name(topology, i, j)
        assert loads == pytest.approx(dict(uses))
        assert latency == pytest.approx(max(delays))
        walks = [[src, *(edge[1] for edge in path)] for path in paths]
        assert topology.route(i, j) in walks
        assert hashed.route(src, dst) in walks
        assert loads_by_name(hashed, i, j)[0] == dict.fromkeys(
            itertools.pairwise(hashed.route(i, j)), 1
        )


SWITCHED = {
    "switch": tp.switch(20),
    "fat_tree": tp.fat_tree(22, 4, 2),
    "rails": tp.cluster(6, 4, nodes_per_leaf=4, oversubscription=2),
    "shared_nics": tp.cluster(6, 4, nics_per_node=2, rail_optimised=False, nodes_per_leaf=2),
    "many_nics": ms.hardware("aws-p5", nodes=3),
    "racks": ms.hardware("gb200-nvl72", nodes=20),
    "tiers": tp.cluster(10, 2, tiers=[(2, 2), (4, 1), (8, 4, "1ms")]),
    "dead_nic": tp.cluster(5, 4).without_link("nic1.2", "leaf0.2"),
}
OTHERS = {
    "ring": tp.ring(20),
    "torus": tp.torus((4, 3, 4), (True, True, False)),
    "damaged_torus": tp.torus((5, 4)).without_link(0, 1),
    "hypercube": tp.hypercube(5),
    "dragonfly": tp.dragonfly(5, 2, 2),
    "meshes": tp.cluster(5, 4, "mesh"),
    "failed_uplink": tp.cluster(5, 4).without_link("leaf0.1", "spine2"),
    "degraded": tp.cluster(5, 4).degrade("leaf0.1", "spine2", 0.1),
    "pxn": ms.hardware("dgx-h100", 7, 4, tiers=[(3, 2)]),
    "pxn_shared_nics": ms.hardware("dgx-h100", 3, nics_per_node=4),
    "pxn_racks": ms.hardware("gb200-nvl72", 20, tiers=[(36, 1)]),
    "pxn_faults": ms.hardware("dgx-a100", 5, 4)
    .without_link("nic0.0", "leaf0.0")
    .without_link(9, "nic2.1")
    .without_link("leaf0.1", "spine2"),
    "hashed": tp.fat_tree(20, 4).with_routing("hash", 3),
}


@pytest.mark.parametrize("topology", SWITCHED.values(), ids=SWITCHED)
def test_the_tree_router_agrees_with_the_search(topology):
    tree = tree_router(topology._network)
    rng = np.random.default_rng(0)
    for _ in range(20):
        pairs = rng.integers(0, topology.size, (10, 2))
        fast, slow = (route_loads(r, pairs) for r in (tree, topology._search_router))
        np.testing.assert_allclose(np.concatenate(fast), np.concatenate(slow))


@pytest.mark.parametrize("size", [3, 18])
@pytest.mark.parametrize("topology", (SWITCHED | OTHERS).values(), ids=SWITCHED | OTHERS)
def test_all_pairs_in_aggregate_equal_all_pairs_one_by_one(topology, size, monkeypatch):
    monkeypatch.setattr(routing, "FEW_PAIRS", 0)
    order = np.random.default_rng(0).permutation(topology.size)
    groups = order[: topology.size // size * size].reshape(-1, size)
    expected, latency = route_loads(topology._router, pairs_of(groups[:, :, None], groups[:, None]))
    load, longest = topology._router.all_pairs(groups)
    np.testing.assert_allclose(topology._router.by_link(load), expected, atol=1e-9)
    assert longest == pytest.approx(latency.max(), rel=0.2)


@pytest.mark.parametrize(
    ("topology", "reference"),
    [
        (tp.ring(7), nx.cycle_graph(7)),
        (tp.ring(2), nx.path_graph(2)),
        (tp.switch(5), nx.star_graph(5)),
        (tp.fully_connected(6), nx.complete_graph(6)),
        (tp.hypercube(4), nx.hypercube_graph(4)),
        (tp.torus((3, 5), (True, False)), nx.grid_2d_graph(3, 5, periodic=(True, False))),
    ],
    ids=str,
)
def test_shapes_match_networkx(topology, reference):
    assert nx.is_isomorphic(topology.graph, reference)


def test_a_dragonfly_has_one_link_between_each_two_groups_and_spreads_them():
    graph = tp.dragonfly(5, 2, 3, global_bandwidth="1GB/s").graph
    far = [(u, v) for u, v, bandwidth in graph.edges(data="bandwidth") if bandwidth == 1e9]
    assert len({(u[:7], v[:7]) for u, v in far}) == len(far) == 10
    assert set(collections.Counter(end for edge in far for end in edge).values()) == {2}


def test_a_torus_routes_in_dimension_order_and_around_a_failed_link():
    torus = tp.torus((5, 5), wrap=(True, False))
    assert torus.route(0, 24) == [0, 20, 21, 22, 23, 24]
    assert torus.route(24, 0) == [24, 4, 3, 2, 1, 0]
    assert torus.without_link(20, 21).route(0, 21) == [0, 1, 21]
    assert loads_by_name(tp.ring(4), 0, 2)[0] == {
        (0, 1): 0.5,
        (1, 2): 0.5,
        (0, 3): 0.5,
        (3, 2): 0.5,
    }


def test_cluster_traffic_keeps_to_nvlink_and_rails():
    cluster = tp.cluster(2, 4, nics_per_node=2)
    assert cluster.route(0, 1) == [0, "nvswitch0", 1]
    assert cluster.route(1, 4) == [1, "nic0.0", "leaf0.0", "nic1.0", 4]
    assert cluster.route(0, 7)[3].startswith("spine")


def test_hashing_is_repeatable_even_and_collides():
    tree = tp.fat_tree(64, 32, spines=4)
    picks = [
        [tree.with_routing("hash", s).route(i, 32 + i)[2] for i in range(32)] for s in range(20)
    ]
    assert picks[0] != picks[1]
    assert picks[0] == [tree.with_routing("hash", 0).route(i, 32 + i)[2] for i in range(32)]
    assert all(120 < n < 200 for n in collections.Counter(itertools.chain(*picks)).values())
    flows = [(i, 32 + i, "1GB") for i in range(32)]
    busiest = max(collections.Counter(picks[0]).values())
    slowdown = ms.simulate_flows(tree.with_routing("hash"), flows) / ms.simulate_flows(tree, flows)
    assert slowdown.max() == pytest.approx(busiest / 8, rel=1e-3)


def test_degrade_makes_a_new_topology():
    ring = tp.ring(4, "10GB/s")
    assert ring.degrade(2, 1, 0.1).graph.edges[1, 2]["bandwidth"] == 1e9
    assert ring.graph.edges[1, 2]["bandwidth"] == 1e10
    assert ring.degrade(2, 1, 0.1) != ring == tp.ring(4, 1e10)


def odd_graph():
    graph = nx.MultiDiGraph(name="<odd>")
    chip = tp.DeviceType("toy", "1GB", "1TB/s", {"bfloat16": 1e12})
    graph.add_node("hub", kind="switch", reduces=True)
    graph.add_nodes_from(
        [((0, "é"), {"host": ("rack", 1), "type": chip}), (np.int64(7), {"host": "b"})]
    )
    for u, v in [("hub", 7), (7, "hub"), (7, "hub"), ("hub", (0, "é")), ((0, "é"), 7)]:
        graph.add_edge(u, v, bandwidth=1e9 / 3, latency="1.5us", kind="pcie")
    return graph


@pytest.mark.parametrize(
    "topology",
    [Topology(odd_graph()), ms.hardware("dgx-1", 2), ms.hardware("tpu-v4"), *OTHERS.values()],
    ids=repr,
)
def test_a_topology_saves_loads_and_pickles_whole(topology, tmp_path):
    topology.save(tmp_path / "t.json")
    time = ms.estimate("all_reduce", "1MB", topology).time
    for copy in (Topology.load(tmp_path / "t.json"), pickle.loads(pickle.dumps(topology))):
        assert (copy, copy.name, copy.devices) == (topology, topology.name, topology.devices)
        assert nx.utils.graphs_equal(copy.graph, topology.graph)
        assert ms.estimate("all_reduce", "1MB", copy).time == time
    assert os.listdir(tmp_path) == ["t.json"]


def test_a_failed_save_leaves_the_old_file(tmp_path, monkeypatch):
    path = tmp_path / "t.json"
    tp.ring(3).save(path)

    def disk_full(descriptor):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(os, "fsync", disk_full)
    with pytest.raises(OSError, match=r"No space.*t\.json"):
        tp.ring(4).save(path)
    assert (Topology.load(path), os.listdir(tmp_path)) == (tp.ring(3), ["t.json"])


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda d: d.update(version=4), "version 4.*upgrade"),
        (lambda d: d.update(pxn="yes"), "pxn must be true or false"),
        (lambda d: d["edges"][0].update(degraded_from=-1), "degraded_from of edge"),
        (lambda d: d.pop("format"), "not a saved topology"),
        (lambda d: d.pop("edges"), "lacks 'edges'"),
        (lambda d: d["edges"][0].update(bandwidth=0), r"edge \(0, 1\).*above zero"),
        (lambda d: d["edges"][0].update(to=9), "unknown node 9"),
        (lambda d: d["nodes"][1].update(name=0), "two nodes are named 0"),
        (lambda d: d["nodes"][1].update(type=4), "type"),
    ],
)
def test_a_damaged_file_is_refused(damage, message, tmp_path):
    path = tmp_path / "t.json"
    tp.ring(3).save(path)
    document = json.loads(path.read_text())
    damage(document)
    path.write_text(json.dumps(document))
    with pytest.raises(FormatError, match=rf"t\.json.*{message}"):
        Topology.load(path)


def test_devices_are_ordered_values():
    assert sorted([Device("h100", 10), Device("h100", 9), Device.parse("a100")]) == [
        Device("a100", 0),
        Device("h100", 9),
        Device("h100", 10),
    ]
    assert Device.parse(str(Device("tpu-v4", 3))) == Device("tpu-v4", 3)


def line(forwards=True, kind=nx.Graph, **attributes):
    graph = nx.path_graph(3, kind)
    graph.nodes[1]["forwards"] = forwards
    for edge in graph.edges:
        graph.edges[edge].update(attributes)
    return graph


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: Topology(line(bandwith=1)), "needs a bandwidth.*bandwith"),
        (lambda: Topology(line(bandwidth=0)), r"edge \(0, 1\).*above zero"),
        (lambda: Topology(line(bandwidth=float("nan"))), "finite"),
        (lambda: Topology(line(bandwidth=1, latency=-1)), "negative"),
        (lambda: Topology(line(False, bandwidth=1)), "no route from 0 to 2.*forward"),
        (lambda: Topology(line("no", bandwidth=1)), "True or False"),
        (lambda: Topology(line(kind=nx.DiGraph, bandwidth=1)), "no route from 1 to 0"),
        (lambda: Topology(nx.empty_graph(2)), "disconnected"),
        (lambda: Topology(nx.Graph()), "number of devices"),
        (lambda: Topology([(0, 1)]), "networkx graph"),
        (lambda: tp.switch(3).without_link(0, "switch"), "disconnected"),
        (lambda: tp.switch(3).degrade(0, "swich", 0.5), "Did you mean 'switch'"),
        (lambda: tp.switch(3).degrade(0, 1, 0.5), "no link leads from 0 to 1"),
        (lambda: tp.ring(3).degrade(0, 1, 0), "without_link"),
        (lambda: tp.ring(3).route(0, 3), "from 0 to 2"),
        (lambda: tp.switch(10**9), "1,048,576"),
        (lambda: tp.fully_connected(10**6), "limit"),
        (lambda: tp.torus((10**5, 10**5)), "1,048,576"),
        (lambda: tp.cluster(10**6, 8), "1,048,576"),
        (lambda: tp.cluster(2, intra="swich"), "Did you mean 'switch'"),
        (lambda: tp.fat_tree(8, oversubscription=0), "oversubscription"),
        (lambda: ms.hardware("dgx-h10"), "Did you mean 'dgx-h100'"),
        (lambda: ms.hardware("dgx-h100", devices_per_node=9), "from 1 to 8"),
        (lambda: ms.hardware("dgx-h100", 2, nic_bandwidth=0), "nic_bandwidth"),
        (lambda: ms.hardware("dgx-h100", shape=(2, 2)), "sized by nodes"),
        (lambda: ms.hardware("tpu-v4", nodes=2), "shape alone"),
        (lambda: ms.hardware("tpu-v5e", shape=(32, 4)), "does not fit"),
        (lambda: Device.parse("h100:x"), "like 'h100:3'"),
        (lambda: Device("h100", -1), "ordinal"),
    ],
)
def test_bad_input_names_its_cause(call, message):
    with pytest.raises(TopologyError, match=message):
        call()
