import json
import random
from pathlib import Path

import networkx as nx
import numpy as np
import pytest
import yaml

import meshsim as ms
from meshsim import FormatError, Measurement, TopologyError
from meshsim import topology as tp
from meshsim.cost.candidates import Candidates
from meshsim.cost.fitting import relative_errors
from meshsim.schedules.collectives import COLLECTIVES

MACHINES = tp.machine_names()
SIZES = [0, *(4**k for k in range(1, 18))]


def built(name, large):
    if name.startswith("tpu"):
        return ms.hardware(name, shape=(4, 4) if large else None)
    return ms.hardware(name, nodes=(20 if "nvl72" in name else 3) if large else 1)


@pytest.mark.parametrize("large", [False, pytest.param(True, marks=pytest.mark.slow)])
@pytest.mark.parametrize("name", MACHINES)
def test_time_never_falls_with_size_and_never_beats_the_bound(name, large):
    machine = built(name, large)
    assert len(machine.calibration.parameters) <= 19
    for collective in COLLECTIVES:
        estimates = [ms.estimate(collective, size, machine) for size in SIZES]
        assert [e.time for e in estimates] == sorted(e.time for e in estimates)
        assert all(e.time > e.lower_bound for e in estimates)


@pytest.mark.parametrize(
    ("name", "inside", "outside"),
    [
        ("dgx-1", 150, 50),
        ("dgx-a100", 300, 200),
        ("dgx-h100", 450, 400),
        ("dgx-a100-40gb", 300, 200),
        ("h800", 200, 400),
        ("dgx-h200", 450, 400),
        ("dgx-b200", 900, 400),
        ("gb200-nvl72", 900, 200),
        ("aws-p4d", 300, 50),
        ("aws-p5", 450, 400),
        ("mi300x", 448, 400),
        ("gh200-slingshot", 450, 100),
    ],
)
def test_machines_have_their_data_sheet_bandwidths(name, inside, outside):
    graph = built(name, large=True).graph
    nics = [node for node in graph if str(node).startswith("nic0.")]

    def gigabytes(nodes, kind):
        return (
            sum(e["bandwidth"] for *_, e in graph.edges(nodes, data=True) if e["kind"] == kind)
            / 1e9
        )

    assert {gigabytes([rank], "nvlink") for rank in range(4)} == {inside}
    assert gigabytes(nics, "network") == outside


def test_a_rack_is_one_nvlink_domain():
    racks = ms.hardware("gb200-nvl72", nodes=19)
    assert racks.route(0, 71) == [0, "nvswitch0", 71]
    assert racks.route(0, 72)[1] == "nic0.0"


def test_part_of_a_node_keeps_its_nearest_nics():
    graph = ms.hardware("dgx-a100", 2, devices_per_node=3, nics_per_node=4).graph
    assert [sorted(n for n in graph[rank] if "nic" in n) for rank in range(3)] == [
        ["nic0.0"],
        ["nic0.0"],
        ["nic0.1"],
    ]


@pytest.mark.parametrize(
    ("name", "shape", "wraps"),
    [
        ("tpu-v4", (2, 2, 4), [False] * 3),
        ("tpu-v5p", (4, 4, 8), [True] * 3),
        ("tpu-v4", (12, 12, 24), [True] * 3),
        ("tpu-v5e", (8, 16), [False, True]),
        ("tpu-v6e", (8, 8), [False, False]),
    ],
)
def test_tpu_slices_wrap_by_their_rules(name, shape, wraps):
    expected = nx.grid_graph(shape[::-1], periodic=wraps[::-1])
    assert ms.hardware(name, shape=shape).graph.number_of_edges() == expected.number_of_edges()


@pytest.mark.parametrize(
    ("name", "shape", "message"),
    [
        ("tpu-v5p", (16, 20, 28), "8,960 chips.*16x16x24, has 6,144"),
        ("tpu-v4", (16, 16, 20), "5,120 chips"),
        ("tpu-v4", (2, 6, 8), "whole ones, as 4x8x8 is"),
        ("tpu-v5p", (2, 2, 2, 2), "3 axes"),
    ],
)
def test_a_slice_that_google_does_not_cut_is_refused(name, shape, message):
    with pytest.raises(TopologyError, match=message):
        ms.hardware(name, shape=shape)


def test_memory_is_the_data_sheets():
    names = ("tpu-v4", "tpu-v5p", "dgx-a100-40gb", "h800")
    memory = [ms.hardware(name).device_type(0).memory for name in names]
    assert memory == [32 * 2**30, 95 * 2**30, 40e9, 80e9]


def test_a_tpu_axis_gives_the_published_times():
    """jax-ml/scaling-book, sharding.md: 560 us on ideal links, and 680 us measured."""
    slice_ = ms.hardware("tpu-v5e", shape=(8, 4))
    ideal, real = (
        ms.estimate("all_gather", "32MiB", ms.Mesh({"x": 8, "y": 4}, each), "y")
        for each in (slice_.ideal(), slice_)
    )
    assert (ideal.bandwidth_term, real.time) == pytest.approx((560e-6, 680e-6), rel=0.02)
    assert "not validated" in real.basis


@pytest.mark.parametrize(
    ("nbytes", "measured", "choice"),
    [(1024, 16.94e-6, ("ring", "LL")), (2**33, 31307e-6, ("in_switch", "Simple"))],
)
def test_an_h100_predicts_nccl_tests(nbytes, measured, choice):
    """Two rows of NVIDIA/dgxc-benchmarking, nccl/README.md."""
    e = ms.estimate("all_reduce", nbytes, ms.hardware("dgx-h100"))
    assert (e.time, (e.algorithm, e.protocol)) == (pytest.approx(measured, rel=0.08), choice)
    assert "not validated" not in e.basis


@pytest.mark.parametrize(("trays", "busbw"), [(18, 835e9), (32, 793e9), (360, 381e9)])
def test_racks_give_the_published_bandwidths(trays, busbw):
    """An all-reduce of 8 GiB on 1, 2 and 20 racks, from the README of coreweave/nccl-tests."""
    e = ms.estimate("all_reduce", "8GiB", ms.hardware("gb200-nvl72", trays))
    assert e.busbw == pytest.approx(busbw, rel=0.2)


def test_auto_keeps_to_what_nccl_would_run():
    cluster = ms.hardware("dgx-h100", nodes=32)
    assert ms.estimate("all_reduce", 8, cluster).algorithm == "double_binary_tree"
    assert ms.estimate("all_gather", 256, cluster).algorithm == "ring"
    assert ms.estimate("all_reduce", "8G", ms.hardware("dgx-h100", 1, 4)).algorithm == "ring"


@pytest.mark.parametrize(
    ("collective", "nodes", "algorithm", "doubt"),
    [
        ("broadcast", 2, "auto", "none is of broadcast across nodes"),
        ("scatter", 1, "auto", "none is of scatter"),
        ("all_reduce", 1, "halving_doubling", "would not use halving_doubling"),
    ],
)
def test_an_estimate_says_what_is_not_validated(collective, nodes, algorithm, doubt):
    e = ms.estimate(collective, "1M", ms.hardware("dgx-a100", nodes), algorithm=algorithm)
    assert "not validated" in e.explain()
    assert doubt in e.basis
    backed = ms.estimate("all_reduce", "1M", ms.hardware("dgx-a100"))
    assert e.interval[1] / e.time > backed.interval[1] / backed.time


def test_the_readmes_first_command_rests_on_measured_runs():
    mesh = ms.Mesh({"dp": 2, "tp": 8}, ms.hardware("dgx-h100", 2))
    basis = ms.estimate("all_reduce", "64M", mesh, "dp").basis
    assert "measurements of h100" in basis
    assert "across InfiniBand" in basis
    assert "not validated" not in basis


def test_chips_share_a_library_part_and_networks_a_fabric_part():
    def differ(*machines):
        first, second = (each.calibration.parameters for each in machines)
        return {name for name in first if first[name] != second[name]}

    h100, b200, p5 = (ms.hardware(name, 2) for name in ("dgx-h100", "dgx-b200", "aws-p5"))
    assert "network_hop" in differ(h100, p5)
    assert "launch" in differ(h100, b200)
    assert not differ(h100, p5) & differ(h100, b200)
    on_efa = ms.hardware("dgx-h100", 2, fabric="efa")
    assert (differ(on_efa, p5), on_efa.calibration.fabric) == (set(), "efa")
    assert ms.estimate("all_reduce", 8, on_efa).time > 2 * ms.estimate("all_reduce", 8, h100).time
    inside = [ms.Mesh({"dp": 2, "tp": 8}, each) for each in (h100, on_efa)]
    assert len({ms.estimate("all_reduce", "1M", mesh, "tp").time for mesh in inside}) == 1


@pytest.mark.parametrize("nodes", [1, 4])
def test_an_interval_holds_the_time_and_narrows_with_size(nodes):
    machine = ms.hardware("dgx-a100", nodes)
    small, large = (ms.estimate("all_reduce", size, machine) for size in (8, "8G"))
    for e in (small, large):
        assert e.lower_bound <= e.interval[0] < e.time < e.interval[1]
        assert "80% of runs" in e.explain()
    assert large.interval[1] / large.interval[0] < min(1.6, small.interval[1] / small.interval[0])
    ideal = ms.estimate("all_reduce", "1M", machine.ideal())
    assert ideal.interval == (ideal.time, ideal.time)
    assert "80%" not in ideal.explain()


@pytest.mark.parametrize("collective", ["broadcast", "reduce"])
@pytest.mark.parametrize("root", [0, 3])
def test_a_chain_meets_the_network_once_for_each_node(collective, root):
    # A further node is 7 hops inside it and 1 between, as it is for a ring's all-gather.
    def growth(collective, **options):
        clusters = (ms.hardware("dgx-h100", nodes) for nodes in (16, 24))
        few, many = (ms.estimate(collective, 0, on, **options).time for on in clusters)
        return many - few

    assert growth(collective, root=root) == pytest.approx(growth("all_gather"), rel=0.02)


def test_link_speed_moves_the_answer():
    def time(topology):
        return ms.estimate("all_gather", "16GiB", topology).time

    slow, fast = (ms.hardware("dgx-h100", 4, nic_bandwidth=rate) for rate in ("100Gb/s", "200Gb/s"))
    assert time(slow) / time(fast) == pytest.approx(2, rel=0.02)
    assert time(fast.degrade("nic1.3", "leaf0.3", 0.1)) / time(fast) == pytest.approx(10, rel=0.03)


@pytest.mark.parametrize("nbytes", [8, 2**20, 2**30])
@pytest.mark.parametrize("collective", ["all_reduce", "all_gather", "all_to_all", "broadcast"])
@pytest.mark.parametrize("nodes", [1, 3])
def test_simulate_uses_the_same_calibration(nodes, collective, nbytes):
    machine = ms.hardware("dgx-h100", nodes)
    e = ms.estimate(collective, nbytes, machine)
    assert ms.simulate(e.schedule, nbytes, machine).time == pytest.approx(e.time, rel=0.1)


def measured_on(name, nodes, collectives=("all_reduce",), **sizes):
    return [
        Measurement(c, n, 8, size, ms.estimate(c, size, ms.hardware(name, n, **sizes)).time)
        for n in nodes
        for c in collectives
        for size in SIZES[1:]
    ]


@pytest.mark.slow
def test_a_fit_on_few_noisy_nodes_carries_to_hundreds():
    rng, few = random.Random(0), []
    for m in measured_on("aws-p5", (1, 2, 4, 8)):
        warm_up = 20 if m.nbytes == SIZES[1] else 1
        time = m.time * warm_up * rng.lognormvariate(0, 0.03)
        few.append(Measurement(m.collective, m.nodes, 8, m.nbytes, time))
    blank = tp.cluster(256, 8, link_bandwidth="450GB/s", switch_reduces=True, rail_optimised=False)
    fitted = ms.calibrate(blank, few)
    assert blank.calibration is None
    assert fitted.calibration.error_after < 0.04 < 0.5 < fitted.calibration.error_before
    errors = np.abs(relative_errors(fitted, measured_on("aws-p5", [256])))
    assert np.median(errors) < 0.06
    assert errors.max() < 0.25


def test_a_fit_recovers_a_closed_form_with_a_forced_algorithm():
    def time(n, size):
        return 12e-6 + 2 * (n - 1) * (3e-6 + size / n / 60e9)

    rows = [
        Measurement("all_reduce", 1, n, s, time(n, s), "ring") for n in (2, 4, 8) for s in SIZES
    ]
    fitted = ms.calibrate(tp.switch(16, "100GB/s", "0.5us"), rows)
    for size in (8, 2**32):
        predicted = ms.estimate("all_reduce", size, fitted, algorithm="ring").time
        assert predicted == pytest.approx(time(16, size), rel=0.08)


def test_a_fit_cannot_make_links_faster_than_they_are():
    fitted = ms.calibrate(tp.switch(4), [Measurement("all_gather", 1, 4, "1GB", "1ms")] * 50)
    e = ms.estimate("all_gather", "1GB", fitted)
    assert e.time >= e.lower_bound > 1e-3


@pytest.mark.slow
def test_a_fit_says_what_it_could_not_fix_and_what_would():
    machine = ms.hardware("dgx-a100", 4)
    one_node = ms.calibrate(machine, measured_on("dgx-a100", [1])).calibration
    assert {"network_hop", "network_efficiency"} <= set(one_node.unfixed)
    assert "link_efficiency" not in one_node.unfixed
    assert "in_switch_efficiency" not in one_node.unfixed  # it has no such switch
    (advice,) = [run for run, names in one_node.to_measure.items() if "network_hop" in names]
    assert "numbers of nodes" in advice
    assert advice in str(one_node)
    followed = ms.calibrate(machine, measured_on("dgx-a100", [1, 2, 4])).calibration
    assert not {"network_hop", "network_efficiency"} & set(followed.unfixed)


def test_a_fit_finds_a_network_that_runs_at_half_speed():
    slow = measured_on("dgx-h100", [4], ["all_gather"], nic_bandwidth="200Gb/s")
    fitted = ms.calibrate(ms.hardware("dgx-h100", 4), slow)
    assert np.abs(relative_errors(fitted, slow[-4:])).max() < 0.02


VERSION_1 = json.loads(Path(__file__).with_name("calibration_v1.json").read_text())


def test_a_version_1_calibration_predicts_what_it_did(tmp_path):
    """The file has a fit by the first release, and that release's times at four sizes."""
    path = tmp_path / "old.json"
    sizes = {"link_bandwidth": "450GB/s", "nic_bandwidth": "200Gb/s"}
    tp.cluster(4, 6, switch_reduces=True, **sizes).save(path)
    document = json.loads(path.read_text())
    del document["pxn"], document["device_types"][0]["fit"]
    path.write_text(json.dumps(document | {"version": 1, "calibration": VERSION_1["calibration"]}))
    old = ms.Topology.load(path)
    assert old.calibration.parameters.items() >= VERSION_1["calibration"]["parameters"].items()
    for run, times in VERSION_1["times"].items():
        collective, nodes = run.split()
        sizes = zip((2**10, 2**18, 2**24, 2**30), times, strict=True)
        rows = [Measurement(collective, int(nodes), 6, size, time) for size, time in sizes]
        assert np.abs(relative_errors(old, rows)).max() < 0.03, run
    old.save(path)
    assert ms.Topology.load(path) == old


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda c: c.update(version=3), "calibration's version"),
        (lambda c: c.update(fabric="omnipath"), "unknown fabric"),
        (lambda c: c.update(unfixed=["lunch"]), "Did you mean 'launch'"),
        (lambda c: c["parameters"].pop("launch"), "lacks 'launch'"),
        (lambda c: c["parameters"].update(link_efficiency=1.5), "at most 1"),
        (lambda c: c["parameters"].update(p2p_efficiency=0), "above zero"),
        (lambda c: c["coverage"].update(all_reduce=[1, 1e999]), "count"),
    ],
)
def test_a_damaged_calibration_is_refused(damage, message, tmp_path):
    path = tmp_path / "t.json"
    ms.hardware("dgx-h100").save(path)
    document = json.loads(path.read_text())
    damage(document["calibration"])
    path.write_text(json.dumps(document))
    with pytest.raises(FormatError, match=message):
        ms.Topology.load(path)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: ms.calibrate(tp.cluster(2), []), "list of Measurement"),
        (lambda: ms.calibrate(tp.cluster(2), [Measurement("reduce", 4, 8, 8, 1)]), "at least 4"),
        (lambda: ms.calibrate(tp.cluster(2), [Measurement("reduce", 1, 1, 8, 1)]), "one device"),
        (lambda: Measurement("reduce", 1, 8, 8, 0), "above zero"),
        (lambda: ms.hardware("dgx-h100", 2, fabric="rocee"), "Did you mean 'roce'"),
        (lambda: ms.hardware("tpu-v4", fabric="roce"), "torus, so it has no fabric"),
        (lambda: Measurement("reduce", 0, 8, 8, 1), "nodes"),
    ],
)
def test_bad_input_names_its_cause(call, message):
    with pytest.raises((TopologyError, FormatError), match=message):
        call()


MINE = """
version: 1
name: mine
like: dgx-a100
device: {name: toy, memory: 16GB, tflops: {bfloat16: 100}}
node: {devices: 3, wiring: [[0, 1], [1, 2]], links: 2, link_bandwidth: 10GB/s}
network: {nics: 1, nic_bandwidth: 100Gb/s}
"""


def test_a_users_machine_file(tmp_path):
    path = tmp_path / "mine.yaml"
    path.write_text(MINE)
    mine = ms.hardware(path, nodes=2)
    assert (mine.route(0, 2), mine.device_type(5).flops) == ([0, 1, 2], {"bfloat16": 1e14})
    assert ms.simulate_flows(mine, [(0, 1, "20GB")]) == pytest.approx(1, rel=1e-5)
    assert mine.calibration.parameters == ms.hardware("dgx-a100").calibration.parameters
    assert "borrowed" in ms.estimate("all_reduce", 8, mine).basis


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("links:", "linkz:", "Did you mean 'links'"),
        ("version: 1", "version: 2", "version is 2"),
        ("like: dgx-a100", "like: dgx-a10", "Did you mean 'dgx-a100'"),
        ("like: dgx-a100", "name: again", "line 4.*appears twice"),
        ("[1, 2]", "[1, 3]", "from 0 to 2"),
        ("nics: 1, ", "", "lacks 'nics'"),
        ("nics: 1, ", "nics: 1, fabric: ethernet, ", "unknown fabric"),
        ("10GB/s", "0", "above zero"),
        ("name: mine", "name: &a [x]\ndescription: *a", "aliases"),
        ("name: mine", "name: 2024-13-45", "'2024-13-45' cannot be read as timestamp"),
        *(
            ("name: mine", f"name: !!{tag} {text}", f"cannot be read as {tag}")
            for tag in ("int", "float", "bool", "timestamp")
            for text in ("x", "''")
        ),
        pytest.param("name: mine", "name: " + "9" * 5000, "as int", id="long number"),
        pytest.param("name: mine", "name: 0x" + "F" * 5000, "as int", id="long hexadecimal"),
    ],
)
def test_a_bad_machine_file_is_refused(tmp_path, old, new, message):
    path = tmp_path / "mine.yaml"
    path.write_text(MINE.replace(old, new))
    with pytest.raises(FormatError, match=rf"mine\.yaml.*{message}"):
        ms.hardware(path)


def test_a_machine_file_of_too_many_links_is_refused_before_they_are_listed(tmp_path):
    document = yaml.safe_load(MINE)
    document["node"] |= {"devices": 1024, "wiring": "mesh", "links": 1024}
    (tmp_path / "mine.yaml").write_text(yaml.safe_dump(document))
    with pytest.raises(FormatError, match="1,072,693,248 edges"):
        ms.hardware(tmp_path / "mine.yaml")


def test_repeated_measurements_are_priced_once_and_each_counts(monkeypatch, capsys):
    machine, priced = ms.hardware("dgx-h100"), set()
    log_times = Candidates.log_times

    def counted(self, *arguments):
        priced.add(len(self.measurements))
        return log_times(self, *arguments)

    monkeypatch.setattr(Candidates, "log_times", counted)
    monkeypatch.setattr("meshsim.support.progress.QUIET_SECONDS", 0)
    times = {size: 1.5 * ms.estimate("all_reduce", size, machine).time for size in (2**28, 2**30)}
    runs = [
        Measurement("all_reduce", 1, 8, size, time * factor)
        for factor in (3, 1, 1, 1, 1)  # the first is a warm-up
        for size, time in times.items()
    ]
    fitted = ms.calibrate(machine, runs)
    assert priced == {2}
    assert relative_errors(fitted, runs) == pytest.approx([-2 / 3] * 2 + [0] * 8, abs=0.02)
    assert "fitting" in capsys.readouterr().err
