"""Whole pictures: nothing overlaps or is clipped, and users' names stay text."""

import itertools
import subprocess
import sys

import networkx as nx
import numpy as np
import pytest
from matplotlib.text import Text

import meshsim as ms
from meshsim import Mesh, P, viz
from meshsim.training import Parallelism
from meshsim.viz.canvas import offscreen

HOSTILE = "_$\\x$<b>"  # TeX that does not parse, a label that a legend hides, and markup


class Scene:
    def __init__(self, nodes):
        self.topology = ms.hardware("dgx-h100", nodes)
        self.torus = ms.topology.torus((4, 2) if nodes == 1 else (8, 8, nodes // 8))
        self.mesh = Mesh({"dp": 2 * nodes, HOSTILE: 4}, self.topology)
        self.x = ms.abstract((1001, 1024), "float32", self.mesh, P("dp", unreduced={HOSTILE}))
        with ms.trace() as self.trace:
            ms.all_gather(ms.all_reduce(self.x, HOSTILE), "dp")
        self.training = self.topology, 8 * nodes, 2048


PLOTS = {
    "layout": lambda s: viz.layout(s.mesh.layout),
    "mesh": lambda s: viz.mesh(s.mesh, HOSTILE),
    "sharding": lambda s: viz.sharding(s.x),
    "reshard": lambda s: viz.reshard(ms.plan_reshard(s.x, P(HOSTILE, "dp"))),
    "topology": lambda s: viz.topology(s.topology),
    "link_load": lambda s: viz.link_load(s.trace),
    "torus": lambda s: viz.link_load(ms.estimate("all_gather", "1G", s.torus)),
    "schedule": lambda s: viz.schedule(ms.schedule("broadcast", "binomial_tree", s.mesh.size)),
    "time_by_size": lambda s: viz.time_by_size("all_reduce", s.mesh, "dp"),
    "timeline": lambda s: viz.timeline({HOSTILE: s.trace}, streams=True, critical_path=True),
    "traffic": lambda s: viz.traffic(s.trace),
    "memory": lambda s: viz.memory(s.trace),
    "breakdown": lambda s: viz.breakdown(
        ms.training.step("llama3-70b", Parallelism(dp=s.mesh.size // 8, tp=8), *s.training)
    ),
    "front": lambda s: viz.front(ms.training.search("llama3-8b", *s.training, tp=4, pp=1, cp=1)),
    "heatmap": lambda s: viz.heatmap(
        ms.Table({HOSTILE: i, "b": HOSTILE, "v": i} for i in range(s.mesh.size))
    ),
}


@pytest.fixture(scope="module", params=[1, 64], ids=["8", "512"])
def scene(request):
    return Scene(request.param)


@pytest.fixture
def written(monkeypatch):
    """Draw a plot, and give the extent of each text that was really written."""
    extents, draw = {}, Text.draw

    def spy(text, renderer):
        draw(text, renderer)
        if text.get_visible() and text.get_text().strip():
            extents[text] = Text.get_window_extent(text, renderer).padded(-1)

    def written(plot):
        with offscreen():
            figure = plot().figure
        extents.clear()
        figure.draw_without_rendering()
        assert extents
        return figure, extents

    monkeypatch.setattr(Text, "draw", spy)
    return written


@pytest.mark.parametrize("name", PLOTS)
def test_no_text_overlaps_or_leaves_the_page(scene, written, name):
    assert_tidy(*written(lambda: PLOTS[name](scene)))


@pytest.mark.slow
def test_nor_in_a_roofline_or_a_schedule_of_16_ranks(written):
    kernels = {HOSTILE: [ms.compute.Matmul(n, 4096, 4096, "float8") for n in (1, 4096)]}
    assert_tidy(*written(lambda: viz.roofline(kernels, ms.hardware("dgx-h100"))))
    assert_tidy(*written(lambda: viz.schedule(ms.schedule("all_gather", "bruck", 16), [1])))


def assert_tidy(figure, extents):
    for text, extent in extents.items():
        assert figure.bbox.count_contains(extent.corners()) == 4, text
    for (first, a), (second, b) in itertools.combinations(extents.items(), 2):
        assert not a.overlaps(b), (first, second)


def test_names_in_a_users_graph_are_written_as_they_are(written):
    graph = nx.Graph()
    graph.add_edges_from([(0, HOSTILE), (1, HOSTILE)], bandwidth=1e9, kind=HOSTILE)
    graph.nodes[HOSTILE]["kind"] = "switch"
    _, extents = written(lambda: viz.topology(ms.Topology(graph)))
    assert {HOSTILE, f"{HOSTILE}, 1 GB/s"} <= {text.get_text() for text in extents}


@pytest.mark.slow
def test_values_display_as_pictures_in_a_notebook_and_as_text_in_a_terminal():
    s = Scene(1)
    plan = ms.plan_reshard(s.x, P())
    for value in (s.mesh, s.x, s.topology, s.trace, plan):
        assert value._repr_png_().startswith(b"\x89PNG")
    assert str(s.mesh).split()[-5:] == ["1", "4", "5", "6", "7"]
    assert "[501:1001, 0:1024]  rank 7   partial sum 4 of 4" in str(s.x)
    assert str(s.topology).split()[-6:-2] == ["nvlink", "8", "450", "GB/s"]


def test_an_estimate_displays_as_a_table_in_which_names_are_text():
    graph = nx.Graph([(HOSTILE, "b", {"bandwidth": 1e9})])
    html = ms.estimate("broadcast", 8, ms.Topology(graph))._repr_html_()
    assert "&lt;b&gt;" in html
    assert "<b>" not in html


@pytest.mark.slow
def test_plots_need_no_display_and_open_no_window(tmp_path):
    program = (
        "import sys, meshsim as ms; mesh = ms.Mesh({'x': 2}); mesh._repr_png_();"
        "assert not {'matplotlib.pyplot', 'ipywidgets'} & set(sys.modules);"
        "ms.viz.mesh(mesh).figure.savefig('mesh.png')"
    )
    subprocess.run([sys.executable, "-c", program], cwd=tmp_path, check=True, timeout=120)
    assert np.fromfile(tmp_path / "mesh.png", "S4")[0] == b"\x89PNG"
