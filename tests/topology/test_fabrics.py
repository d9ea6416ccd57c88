"""Tiers, rails and faults, against what the bytes must take on the narrowest links."""

import networkx as nx
import pytest

import meshsim as ms
from meshsim import Topology, TopologyError
from meshsim import topology as tp

NIC = 50e9


def streaming(collective, topology, algorithm="auto"):
    return ms.estimate(collective, "1GB", topology.ideal(), algorithm=algorithm).bandwidth_term


def width(topology, src, dst):
    """The max-flow between two sets of ranks, by networkx."""
    graph = nx.DiGraph(topology.graph)
    graph.add_edges_from([*(("from", rank) for rank in src), *((rank, "to") for rank in dst)])
    return nx.maximum_flow_value(graph, "from", "to", capacity="bandwidth")


def test_each_tier_is_oversubscribed_against_the_one_below():
    cluster = ms.hardware("dgx-h100", 32, 2, tiers=[(4, 2), (8, 3), (16, 4, "1ms")])
    leaf, pod, site = (width(cluster, range(n), range(n, 64)) for n in (8, 16, 32))
    assert (leaf, pod, site) == pytest.approx((8 * NIC / 2, 2 * leaf / 3, 2 * pod / 4))
    assert streaming("all_to_all", cluster, "direct") == pytest.approx(32 * 0.5e9 / site)
    near, far = ms.simulate_flows(cluster, [(0, 31, 0), (0, 32, 0)])
    assert far - near == pytest.approx(1e-3)


def test_a_job_inside_one_site_does_not_meet_the_long_link():
    one, two = (ms.hardware("dgx-h100", n, tiers=[(4, 1), (8, 4, "1ms")]) for n in (8, 16))
    inside, between = (ms.estimate("all_gather", 8, each).time for each in (one, two))
    # A ring crosses to the other site and back once, however many steps it has.
    assert inside < 0.2e-3
    assert between == pytest.approx(2 * inside + 2e-3, rel=0.05)


def test_hierarchical_goes_level_by_level():
    links = {"link_latency": 0, "nic_latency": 0, "link_bandwidth": 8 * NIC}
    cluster = tp.cluster(24, 2, tiers=[(2, 4), (6, 4)], **links)
    schedule = ms.schedule("all_gather", "hierarchical", cluster)
    schedule.verify()
    # Each level: its extent, the share of the row that it gathers, and each rank's bandwidth.
    levels = [(2, 1, 8 * NIC), (2, 1 / 2, NIC), (3, 1 / 4, NIC / 4), (4, 1 / 12, NIC / 16)]
    assert schedule.steps == sum(n - 1 for n, _, _ in levels)
    expected = sum((n - 1) / n * share * 1e9 / rate for n, share, rate in levels)
    assert ms.simulate(schedule, "1GB", cluster).time == pytest.approx(expected)


@pytest.mark.parametrize(
    ("blocks", "counts", "seconds"),
    [
        ("Ring, Switch", "8, 4", 2 * (7 / 8 / 100 + 3 / 32 / 50)),
        ("Ring, FullyConnected, Switch", "4, 4, 2", 2 * (3 / 4 / 100 + 3 / 16 / 150 + 1 / 32 / 50)),
    ],
)
def test_auto_goes_dimension_by_dimension_on_an_astra_sim_network(
    blocks, counts, seconds, tmp_path
):
    n, path = len(counts.split()), tmp_path / "network.yml"
    path.write_text(
        f"topology: [{blocks}]\nnpus_count: [{counts}]\nbandwidth: {[50] * n}\nlatency: {[0] * n}"
    )
    e = ms.estimate("all_reduce", "1GB", ms.formats.read_astra_sim(path))
    assert (e.time, e.algorithm) == (pytest.approx(seconds), "hierarchical")
    e.schedule.verify()


@pytest.mark.parametrize("algorithm", ["double_binary_tree", "in_switch_tree"])
def test_trees_join_racks_that_are_unequally_filled(algorithm):
    racks = ms.hardware("gb200-nvl72", 39, 1)
    ms.schedule("all_reduce", algorithm, racks).verify()
    # The last rack has three NICs, and each takes its third of the row in at most twice.
    assert 1e9 / 3 / NIC <= streaming("all_reduce", racks, algorithm) <= 2.2e9 / 3 / NIC


def test_pxn_keeps_an_all_to_all_off_the_spine():
    full, thin = (ms.hardware("dgx-h100", 8, oversubscription=ratio) for ratio in (1, 4))
    assert thin.route(0, 15) == [0, "nvswitch0", 7, "nic0.7", "leaf0.7", "nic1.7", 15]
    assert streaming("all_to_all", thin, "direct") == pytest.approx(56 / 64 * 1e9 / NIC)
    assert (
        ms.estimate("all_to_all", "256M", thin).time == ms.estimate("all_to_all", "256M", full).time
    )
    run = ms.simulate(ms.schedule("all_to_all", "direct", 64), "1GB", thin)
    assert not [link for link in run.link_loads if "spine" in str(link)]
    without = thin.with_routing("spread", pxn=False)
    assert streaming("all_to_all", without, "direct") == pytest.approx(4 * 49 / 64 * 1e9 / NIC)


@pytest.mark.parametrize(
    "healthy", [ms.hardware("dgx-h100", 4), tp.cluster(4, 8, link_bandwidth="450GB/s")], ids=repr
)
@pytest.mark.parametrize("link", [("nic0.0", "leaf0.0"), (0, "nic0.0")])
def test_a_gpu_with_a_dead_nic_uses_a_neighbours(healthy, link, tmp_path):
    damaged = healthy.without_link(*link)
    for route in (damaged.route(0, 8), damaged.route(8, 0)[::-1]):
        assert route[1] == "nvswitch0"
        assert route[3] == f"nic0.{route[2]}"
        assert nx.is_path(damaged.graph, route)
    slowdown = {
        c: streaming(c, damaged, a) / streaming(c, healthy, a)
        for c, a in (("all_gather", "ring"), ("all_to_all", "direct"))
    }
    assert slowdown["all_gather"] == pytest.approx(2)  # one NIC carries two channels
    assert 8 / 7 <= slowdown["all_to_all"] < 1.25
    damaged.save(tmp_path / "t.json")
    assert Topology.load(tmp_path / "t.json").route(0, 8) == damaged.route(0, 8)


def test_rails_alone_are_enough_with_pxn():
    machine = ms.hardware("dgx-h100", 3, 4)
    graph = machine.graph.copy()
    graph.remove_nodes_from([node for node in machine.graph if "spine" in str(node)])
    rails = Topology(graph, like=machine)
    assert (
        ms.estimate("all_to_all", "1G", rails).time == ms.estimate("all_to_all", "1G", machine).time
    )


def test_tied_paths_carry_what_they_can():
    graph = nx.MultiGraph()
    for path, rates in (
        ((0, 2, 1), (100, 10)),
        ((0, 3, 1), (50, 70)),
        ((1, 4), (3,)),
        ((1, 4), (9,)),
    ):
        for ends, rate in zip(nx.utils.pairwise(path), rates, strict=True):
            graph.add_edge(*ends, bandwidth=rate * 1e9)
    topology, (first, second, last) = Topology(graph), map(list(graph).index, (0, 1, 4))
    assert ms.simulate_flows(topology, [(first, second, "60GB")]) == pytest.approx(1)
    assert ms.simulate_flows(topology, [(second, last, "12GB")]) == pytest.approx(1)
    slower = topology.degrade(0, 3, 0.1)
    assert ms.simulate_flows(slower, [(first, second, "15GB")]) == pytest.approx(1)


@pytest.mark.parametrize("devices", [16, 128, 4096])
def test_a_slow_uplink_costs_only_its_own_bandwidth(devices):
    tree = tp.fat_tree(devices, 8, 2, latency=0)
    slower = tree.degrade("leaf0", "spine1", 0.1)
    ratio = streaming("all_to_all", slower, "direct") / streaming("all_to_all", tree, "direct")
    assert ratio == pytest.approx(4 / 3.1)


def test_an_edited_graph_keeps_its_calibration_and_routing():
    machine = ms.hardware("dgx-h100", 2).with_routing("hash", 5).degrade("leaf0.1", "spine0", 0.5)
    graph = machine.graph.copy()
    same = Topology(graph, like=machine)
    for collective in ("all_reduce", "all_to_all"):
        before, after = (ms.estimate(collective, "64M", each).time for each in (machine, same))
        assert after == pytest.approx(before, 1e-12)
    graph.remove_node("nic1.3")
    edited = Topology(graph, like=machine)
    assert (edited.calibration, edited.route(0, 15)) == (machine.calibration, machine.route(0, 15))
    assert Topology(graph).calibration is None


@pytest.mark.parametrize(
    ("tiers", "message"),
    [
        ([(32, 1), (48, 2)], r"do not nest.*48 % 32 = 16"),
        ([(32, 1), (8, 2)], "do not nest.*leaves first"),
        ([(32, 0.5)], r"tiers\[0\].*oversubscription"),
        ([(4, 1), (0, 1)], r"tiers\[1\].*nodes below"),
        ([(4, 1, "soon")], r"tiers\[0\].*'soon'"),
        ((32, 1), r"tiers\[0\] is 32"),
        ([], "list of 1 to"),
    ],
)
def test_bad_tiers_are_named(tiers, message):
    with pytest.raises(TopologyError, match=message):
        ms.hardware("dgx-h100", 64, tiers=tiers)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: ms.hardware("dgx-h100", 4, oversubscription=2, tiers=[(2, 1)]), "only tiers"),
        (lambda: ms.hardware("tpu-v4", tiers=[(2, 1)]), "shape alone"),
        (lambda: Topology(tp.ring(3).graph, like="ring"), "like must be"),
        (lambda: tp.ring(3).with_routing("spread", pxn=1), "True or False"),
        (
            lambda: ms.hardware("dgx-h100", 2, nics_per_node=1).without_link("nic1.0", "leaf0.0"),
            "without the link between 'nic1.0' and 'leaf0.0'.*disconnected.*from 0 to 8",
        ),
        (
            lambda: tp.cluster(2).without_link(0, "nvswitch0").without_link(0, "nic0.0"),
            "without the link between 0 and 'nic0.0'.*disconnected",
        ),
    ],
)
def test_bad_input_names_its_cause(call, message):
    with pytest.raises(TopologyError, match=message):
        call()
