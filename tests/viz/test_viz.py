"""What each plot draws. test_viz_pages.py checks how it sits on the page."""

import numpy as np
import pytest
from matplotlib.colors import to_hex
from matplotlib.figure import Figure
from PIL import Image

import meshsim as ms
from meshsim import Mesh, P, viz
from meshsim.compute import Matmul, MemoryBound
from meshsim.layout import Layout
from meshsim.topology import cluster, ring, switch
from meshsim.training import Parallelism

MESH = Mesh({"x": 2, "y": 2}, switch(8), ranks=[6, 1, 3, 4])


@pytest.fixture
def ax():
    return Figure().add_subplot()


def parts(ax, gid):
    return [child for child in ax.get_children() if child.get_gid() == gid]


def boxes(ax, gid, which=0):
    """Each as x, y, width and height."""
    return np.array([path.get_extents().bounds for path in parts(ax, gid)[which].get_paths()])


def colors(ax, gid, which=0):
    return [to_hex(color).upper() for color in parts(ax, gid)[which].get_facecolors()]


def colors_of(*ranks):
    return [viz.device_color(rank) for rank in ranks]


def texts(ax):
    return [text.get_text() for text in ax.texts if text.get_gid() != "note"]


def note(ax):
    return " ".join(parts(ax, "note")[0].get_text().split())


def test_a_layout_shows_the_index_of_each_coordinate(ax):
    assert viz.layout(Layout((2, 3), (1, 2)), ax=ax) is ax
    cells = {(int(t.get_position()[1]), int(t.get_position()[0])): t for t in ax.texts[:6]}
    assert {place: int(text.get_text()) for place, text in cells.items()} == {
        (row, column): row + 2 * column for row in range(2) for column in range(3)
    }


def test_a_mesh_shows_its_ranks_and_outlines_its_groups(ax):
    viz.mesh(MESH, "x", ax=ax)
    assert texts(ax) == ["6", "1", "3", "4"]
    assert colors(ax, "cells") == colors_of(6, 1, 3, 4)
    np.testing.assert_allclose(
        boxes(ax, "groups"), [(0.05, 0.05, 0.9, 1.9), (1.05, 0.05, 0.9, 1.9)]
    )


def test_uneven_blocks_are_to_scale_and_replicas_are_stripes(ax):
    viz.sharding(ms.abstract((5, 4), "int8", MESH, P("x")), ax=ax)
    np.testing.assert_allclose(boxes(ax, "blocks"), [(0, 0, 1, 3 / 5), (0, 3 / 5, 1, 2 / 5)])
    assert boxes(ax, "holders")[:, 2].tolist() == [0.5] * 4
    assert colors(ax, "holders") == colors_of(6, 1, 3, 4)
    assert texts(ax) == ["ranks 1, 6", "ranks 3-4"]


def test_partial_sums_are_panels_that_add_up(ax):
    viz.sharding(ms.abstract((1, 4), "int8", MESH, P("y", unreduced={"x"})), ax=ax)
    assert [colors(ax, "holders", panel) for panel in (0, 1)] == [colors_of(6), colors_of(3)]
    assert "+" in texts(ax)
    assert "nothing on ranks 1, 4" in note(ax)


def test_a_reshard_shows_each_stage(ax):
    x = ms.abstract((8, 8), "int8", MESH, P("x", "y"))
    viz.reshard(plan := ms.plan_reshard(x, P("y", "x")), ax=ax)
    assert len(parts(ax, "holders")) == len(plan.steps) + 1
    assert colors(ax, "holders", 0) == colors_of(6, 1, 3, 4)
    assert colors(ax, "holders", -1) == colors_of(6, 3, 1, 4)


def test_a_topology_has_its_devices_and_links(ax):
    viz.topology(topology := cluster(2, 4), ax=ax)
    assert colors(ax, "devices") == colors_of(*range(8))
    assert len(parts(ax, "links")[0].get_segments()) == topology.graph.number_of_edges()
    assert len(boxes(ax, "frames")) == 2


def test_nodes_that_meet_at_the_same_tier_are_drawn_as_one(ax):
    viz.topology(ms.hardware("dgx-h100", 32, tiers=[(4, 1), (16, 4)]), ax=ax)
    captions = [text for text in texts(ax) if "node" in text]
    assert captions == ["node 0", "3 nodes: 1-3", "12 nodes: 4-15", "16 nodes: 16-31"]


@pytest.mark.parametrize("kind", ["estimate", "simulation", "trace"])
def test_the_slow_link_is_hottest_and_ringed(ax, kind):
    slowed = ring(8, bandwidth=1e9).degrade(2, 3, 0.25)
    with ms.trace() as t:
        ms.all_gather(
            ms.abstract(8000, "u1", Mesh({"x": 8}, slowed), P("x")), "x", algorithm="ring"
        )
    e = t.events[0].estimate
    priced = {"estimate": e, "simulation": ms.simulate(e.schedule, 8000, slowed), "trace": t}[kind]
    viz.link_load(priced, ax=ax)
    dots = boxes(ax, "devices")
    between = (dots[2:4, :2] + dots[2:4, 2:] / 2).mean(axis=0)
    np.testing.assert_allclose(parts(ax, "bottleneck")[0].center, between, atol=1e-6)
    (links,) = parts(ax, "links")
    darkest = links.get_colors()[:, :3].sum(axis=1).argmin()
    np.testing.assert_allclose(links.get_segments()[darkest].mean(axis=0), between, atol=1e-6)
    assert "busy for 28 us" in note(ax)  # 7 parts of 1,000 bytes at 0.25 GB/s


def test_a_ring_adds_one_rank_to_one_chunk_of_each_rank_at_each_step(ax):
    viz.schedule(ms.schedule("all_reduce", "ring", 4), ax=ax)
    stripes = [len(colors(ax, "data", step)) for step in range(7)]
    # Sums of 2, 3 and 4 replace single values, and then whole sums replace 1, 2 and 3.
    assert np.diff(stripes).tolist() == [4, 8, 12, 12, 8, 4]
    assert colors(ax, "data", 0) == colors_of(*np.repeat(range(4), 4).tolist())
    assert colors(ax, "data", -1) == colors_of(*range(4)) * 16


def test_a_large_tree_doubles_its_holders_at_each_step(ax):
    viz.schedule(ms.schedule("broadcast", "binomial_tree", 512), steps=range(7), ax=ax)
    assert [image.get_array().count() for image in ax.images] == [1, 2, 4, 8, 16, 32, 64]


@pytest.mark.slow
def test_an_animation_is_saved_as_a_gif(tmp_path):
    viz.animate(ms.schedule("all_gather", "ring", 3)).save(tmp_path / "ring.gif")
    with Image.open(tmp_path / "ring.gif") as gif:
        assert (gif.format, gif.n_frames) == ("GIF", 3)


def test_curves_follow_the_textbook_and_cross_where_it_says(ax):
    n, alpha, beta = 8, 2e-6, 1e-9
    point = ms.Measurement("all_reduce", 1, n, 4096, 1e-4)
    others = [ms.Measurement("all_gather", 1, n, 4096, 1.0)]
    chosen = {"algorithms": ["ring", "recursive_doubling"], "measured": [point, *others]}
    viz.time_by_size("all_reduce", switch(n, 1 / beta, alpha / 2), **chosen, ax=ax)
    sizes, times = parts(ax, "ring")[0].get_xydata().T
    np.testing.assert_allclose(times, 14 * (alpha + sizes / n * beta))
    crossing = (14 - 3) * alpha / ((3 - 14 / n) * beta)
    assert parts(ax, "crossover")[0].get_xdata()[0] == pytest.approx(crossing, abs=1)
    assert parts(ax, "measured")[0].get_xydata().tolist() == [[4096, 1e-4]]


def test_bus_bandwidth_is_the_links_when_there_is_no_latency(ax):
    viz.bandwidth_by_size("all_reduce", switch(8, 5e10, 0), algorithms=["ring"], ax=ax)
    np.testing.assert_allclose(parts(ax, "ring")[0].get_ydata(), 5e10)
    assert ax.get_ylabel() == "predicted bus bandwidth (GB/s)"


def test_a_machines_curve_has_the_interval_as_a_band(ax):
    node = ms.hardware("dgx-a100")
    viz.time_by_size("all_gather", node, sizes=(2**10, 2**20), ax=ax)
    corners = parts(ax, "interval")[0].get_paths()[0].vertices
    ends = sorted({time for size, time in corners if size == 2**20})
    assert ends == pytest.approx(ms.estimate("all_gather", 2**20, node).interval)


def test_a_calibration_shows_its_error(ax):
    node = ms.hardware("dgx-a100")
    time = ms.estimate("all_gather", 2**20, node).time
    viz.calibration(node, [ms.Measurement("all_gather", 1, 8, 2**20, 2 * time)], ax=ax)
    assert " ".join(ax.get_title().split()).endswith("median error 50.0%")
    assert parts(ax, "measured")[0].get_xydata().tolist() == [[2**20, 2 * time]]


def test_a_timeline_has_a_bar_for_each_span(ax):
    def program(comm):
        comm.compute(1.0 + 2 * comm.rank)
        comm.barrier()

    with ms.trace() as t:
        ms.spmd(program, 2)
    viz.timeline(t, ax=ax)
    np.testing.assert_allclose(boxes(ax, "compute"), [(0, -0.4, 1, 0.8), (0, 0.6, 3, 0.8)])
    np.testing.assert_allclose(boxes(ax, "waiting"), [(1, -0.4, 2, 0.8)])
    assert colors(ax, "ranks") == colors_of(0, 1)


def test_streams_get_rows_and_the_critical_path_is_underlined(ax):
    b = ms.WorkloadBuilder(2)
    sent = b.send(0, 1, "3GB", after=[b.compute(1.0, ranks=[0])], stream="copy")
    b.compute(2.0, ranks=[1])  # hidden behind the send
    b.compute(1.0, ranks=[1], after=[sent])
    viz.timeline(ms.predict(b.build(), switch(2, 1e9, 0)), streams=True, critical_path=True, ax=ax)
    rows = [label.get_text() for label in ax.get_yticklabels()]
    lines = parts(ax, "critical path")[0].get_segments()
    assert [(rows[round(line[0, 1])], *line[:, 0]) for line in lines] == [
        ("0: compute", 0, 1),
        ("0: copy", 1, 4),
        ("1: compute", 4, 5),
        ("1: copy", 1, 4),
    ]


def test_a_crowded_row_shows_each_activitys_share_by_its_area(ax):
    b = ms.WorkloadBuilder(2)
    last = []
    for _ in range(400):
        last = [b.send(0, 1, "1GB", after=[b.compute(3.0, after=last)])]
    viz.timeline(ms.predict(b.build(), switch(2, 1e9, 0)), ax=ax)
    for activity, seconds in [("compute", 1200), ("send", 400)]:
        x, y = parts(ax, activity)[0].get_paths()[0].vertices.T
        assert abs(np.trapezoid(y, x)) == pytest.approx(0.8 * seconds)


def test_several_traces_share_one_axis_of_time(ax):
    b = ms.WorkloadBuilder(2)
    b.send(0, 1, "4GB")
    links = {"slow": switch(2, 1e9, 0), "fast": switch(2, 4e9, 0)}
    viz.timeline({name: ms.predict(b.build(), on) for name, on in links.items()}, ax=ax)
    assert boxes(ax, "send")[:, 2].tolist() == [4, 4, 1, 1]
    assert "fast: predicted 1 s on switch(2)" in texts(ax)


@pytest.mark.parametrize(
    ("schedule", "first_stage"),
    [("gpipe", "F0 F1 F2 F3 B0 B1 B2 B3"), ("1f1b", "F0 F1 B0 F2 B1 F3 B2 B3")],
)
def test_a_pipelines_schedule_can_be_read_off(ax, schedule, first_stage):
    plan = Parallelism(pp=2, schedule=schedule)
    viz.timeline(ms.training.step("llama3-8b", plan, ms.hardware("dgx-h100"), 4, 4096).trace, ax=ax)
    forward = parts(ax, "forward")[0].get_paths()
    read = [
        "BF"[any(bar.contains_point(text.get_position()) for bar in forward)] + text.get_text()
        for text in ax.texts
        if text.get_text().isdigit() and abs(text.get_position()[1]) < 0.5
    ]
    assert read == first_stage.split()


def test_on_an_ideal_device_kernels_lie_on_the_roof(ax):
    chip = ms.topology.DeviceType("toy", memory_bandwidth=1e12, flops={"bfloat16": 1e14})
    viz.roofline([Matmul(30, 30, 30), Matmul(3000, 3000, 3000), MemoryBound(8)], chip, ax=ax)
    # 2 n^3 FLOPs over 3 n^2 numbers of 2 bytes, and the corner is at 100.
    np.testing.assert_allclose(parts(ax, "Matmul")[0].get_xydata(), [(10, 1e13), (1000, 1e14)])
    assert parts(ax, "bfloat16")[0].get_xydata()[0].tolist() == [100, 1e14]
    assert "no arithmetic: 1 kernel" in note(ax)


@pytest.mark.parametrize("nodes", [1, 64])
@pytest.mark.parametrize("collective", ["all_to_all", "all_gather"])
def test_traffic_adds_up_to_the_bytes_moved(ax, nodes, collective):
    mesh = Mesh({"x": 8 * nodes}, ms.hardware("dgx-a100", nodes))
    x = ms.abstract((512, 512), "int8", mesh, P("x"))
    with ms.trace() as t:
        ms.all_to_all(x, "x", 1) if collective == "all_to_all" else ms.all_gather(x, "x")
    assert viz.traffic(t, ax=ax).images[0].get_array().sum() == pytest.approx(t.bytes_moved)


def test_traffic_goes_from_row_to_column(ax):
    with ms.trace() as t:
        ms.spmd(lambda comm: comm.recv(1) if comm.rank == 0 else comm.send(np.ones(3), 0), 2)
    assert viz.traffic(t, ax=ax).images[0].get_array().filled(0).tolist() == [[0, 0], [24, 0]]


def test_memory_steps_up_with_each_array(ax):
    x = ms.abstract(1024, "uint8", MESH, P("x"))
    with ms.trace() as t:
        whole = ms.all_gather(x, "x")
    viz.memory(t, ax=ax)
    assert parts(ax, "memory")[0].get_ydata().tolist() == [512, *[512 + whole.nbytes] * 2]


def test_a_breakdown_stacks_its_parts(ax):
    step = ms.training.step("llama3-8b", Parallelism(tp=4, pp=2), ms.hardware("dgx-h100"), 8, 4096)
    viz.breakdown(step, ax=ax)
    for part in ("compute", "tp", "pp", "bubble"):
        assert boxes(ax, part)[0, 2] == pytest.approx(step.breakdown[part])
    assert boxes(ax, "bubble")[0, ::2].sum() == pytest.approx(step.time)


def test_a_short_peak_among_many_changes_is_kept(ax):
    b = ms.WorkloadBuilder(1)
    done = []
    for size in [10] * 400 + [99] + [10] * 400:
        held = b.allocate(size, after=done)
        done = [b.compute(1.0)]
        b.free(held, after=done)
    viz.memory(ms.predict(b.build(), switch(1)), ax=ax)
    assert [400, 99] in parts(ax, "memory")[0].get_xydata().tolist()


def test_a_breakdown_of_serving_ends_where_a_step_of_decoding_does(ax):
    point = ms.inference.serve("llama3-8b", Parallelism(tp=2), ms.hardware("dgx-h100"), 64, 64, 1)
    viz.breakdown(point, ax=ax)
    assert boxes(ax, "overhead")[0, ::2].sum() == pytest.approx(point.decode.time)
    assert boxes(ax, "weights")[0, 2] > 7.5e9 / 3.35e12  # half of the layers' bytes, from HBM


@pytest.mark.slow
def test_a_front_joins_the_plans_that_nothing_beats(ax):
    found = ms.training.search("llama3-8b", ms.hardware("dgx-h100"), 8, 4096, pp=1, cp=1)
    viz.front(found, ax=ax)
    dots, front = parts(ax, "plans")[0].get_offsets(), parts(ax, "front")[0].get_xydata()
    assert dots.tolist() == [[step.memory.total, step.time] for step in found]
    assert not any((dots < point).all(axis=1).any() for point in front)
    assert (front.min(axis=0) == dots.min(axis=0)).all()


def test_a_heat_map_leaves_a_failed_point_empty(ax):
    table = ms.sweep(lambda a, b: a / b, {"a": [2, 6], "b": [1, 2, 0]})
    viz.heatmap(table, ax=ax)
    assert ax.images[0].get_array().tolist() == [[2, 1, None], [6, 3, None]]
    assert (ax.get_ylabel(), ax.get_xlabel()) == ("a", "b")


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda ax: viz.mesh(switch(2), ax=ax), "draws this: Mesh"),
        (lambda ax: viz.mesh(MESH, "z", ax=ax), "unknown"),
        (lambda ax: viz.mesh(MESH, ax=ax.figure), "one matplotlib Axes"),
        (lambda ax: viz.sharding(ms.NamedSharding(MESH, P()), ax=ax), "and a shape"),
        (lambda ax: viz.schedule(ms.schedule("gather", "direct", 2), [9], ax=ax), "a step must"),
        (lambda ax: viz.time_by_size("all_reduce", MESH, sizes=[1], ax=ax), "the smallest"),
        (lambda ax: viz.heatmap(ms.Table([{"a": 1, "b": 2}]), "c", ax=ax), "unknown column"),
        (lambda ax: viz.timeline([MESH], ax=ax), "draws this: Trace"),
        (lambda ax: viz.roofline(MemoryBound(8), ms.hardware("dgx-1"), ax=ax), "does arithmetic"),
        (lambda ax: viz.roofline(Matmul(8, 8, 8), MESH, ax=ax), "lists no"),
        (lambda ax: viz.roofline(dict.fromkeys("abcdefgh", ()), MESH, ax=ax), "for 7 names"),
    ],
)
def test_bad_input_names_its_cause(ax, call, message):
    with pytest.raises(ms.MeshsimError, match=message):
        call(ax)
