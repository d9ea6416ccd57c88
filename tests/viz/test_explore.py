"""The explorers, driven by a program. test_explore_in_a_browser.py clicks on them."""

import base64
import io
import sys

import ipywidgets
import numpy as np
import pytest
from matplotlib import pyplot
from matplotlib.colors import to_rgb
from PIL import Image

import meshsim as ms
from meshsim import Mesh, P
from meshsim.topology import switch
from meshsim.units import format_size, format_time
from meshsim.viz import device_color, explore

LINKS = switch(4, bandwidth="1GB/s", latency="0.5us")  # a message crosses two


@pytest.fixture(autouse=True)
def no_figure_is_left_in_pyplot():
    before = pyplot.get_fignums()
    yield
    assert pyplot.get_fignums() == before


def pixels(png):
    return np.asarray(Image.open(io.BytesIO(png)).convert("RGB"))


def area_of(rank, png):
    color = np.round(255 * np.array(to_rgb(device_color(rank))))
    return (pixels(png) == color).all(axis=-1).sum()


def on_screen(explorer):
    """The HTML and the images that a browser would be sent."""
    *_, message, gallery = explorer.children
    return message.value, [bytes(image.value) for image in gallery.children]


def still(explorer):
    return base64.b64decode(explorer._repr_mimebundle_()["image/png"])


def test_changing_a_spec_gives_the_textbooks_bytes():
    explorer = explore.sharding((1024, 1024), Mesh({"x": 4}, LINKS))
    assert isinstance(explorer, ipywidgets.Widget)
    assert "moves 12 MiB" in explorer.text  # each of 4 gets the 3 MiB that it lacks
    explorer.controls["to 1"].value = ("x",)
    assert "P('x', None) to P(None, 'x') moves 3 MiB" in explorer.text  # a quarter of that
    assert on_screen(explorer)[1] == explorer.pictures
    assert (pixels(still(explorer)) == pixels(explorer.pictures[0])).all()


def test_an_invalid_choice_is_shown_as_text_until_it_is_mended():
    mesh = Mesh({"<b>": 2})
    explorer = explore.sharding((8, 8), mesh, source=P(unreduced={"<b>"}))
    explorer.controls["from 0"].value = ("<b>",)
    html, images = on_screen(explorer)
    assert "&lt;b&gt;&#x27; twice" in html
    assert "<b>" not in html
    assert images == []
    assert still(explorer).startswith(b"\x89PNG")
    explorer.controls["from unreduced"].value = ()
    assert "moves 256 B" in explorer.text
    assert len(on_screen(explorer)[1]) == 1


@pytest.mark.slow
def test_stepping_through_a_ring_spreads_each_chunk_and_sliding_follows_the_formula():
    explorer = explore.algorithms("all_gather", LINKS, algorithm="ring", nbytes=4000)
    algorithm, step, nbytes = explorer.controls.values()
    assert "predicted 6 us: 3 us of latency, and 3 us for the bytes" in explorer.text
    areas = []
    for step.value in range(4):
        areas.append(area_of(2, explorer.pictures[0]))
    assert np.divide(areas, areas[0]) == pytest.approx([1, 2, 3, 4], rel=0.15)

    before = explorer.pictures
    nbytes.value = 2**20
    assert f"predicted {format_time(3 * (1e-6 + 2**18 / 1e9))}" in explorer.text
    assert explorer.pictures[0] == before[0]
    assert explorer.pictures[1] != before[1]
    nbytes.value = 4000
    assert explorer.pictures == before  # the old mark is gone

    algorithm.value = "recursive_doubling"
    assert (step.value, step.max) == (2, 2)
    assert "predicted 5 us" in explorer.text
    algorithm.value = "in_switch"
    assert explorer.text.startswith("ScheduleError: ")


@pytest.mark.slow
def test_a_schedule_of_ones_own_joins_the_list():
    own = ms.schedule("broadcast", "chain", 4, chunks=2)
    explorer = explore.algorithms("broadcast", LINKS, algorithm=own, nbytes=2000)
    assert explorer.controls["step"].max == 4  # 3 hops, and 1 more for the second chunk
    assert "predicted 8 us" in explorer.text  # each of 1 us and 1,000 bytes


@pytest.mark.slow
def test_picking_a_training_plan_shows_what_step_predicts():
    job = ms.hardware("dgx-h100"), 8, 2048
    found = ms.training.search("llama3-8b", *job, tp=4, pp=1, cp=1)
    explorer = explore.plans(found)
    before = explorer.pictures
    explorer.controls["plan"].value = len(found.front) - 1
    smallest = ms.training.step("llama3-8b", min(found, key=lambda s: s.memory.total).plan, *job)
    assert f"needs {format_size(smallest.memory.total)}" in explorer.text
    assert all(old != new for old, new in zip(before, explorer.pictures, strict=True))
    assert len(pixels(still(explorer))) == sum(len(pixels(each)) for each in explorer.pictures)


@pytest.mark.slow
def test_picking_a_serving_plan_shows_what_serve_predicts():
    job = ms.hardware("dgx-h100"), 512, 128
    found = ms.inference.search("llama3-8b", *job, tp=8)
    explorer = explore.plans(found)
    explorer.controls["plan"].value = len(found.front) - 1
    alone = ms.inference.serve("llama3-8b", ms.training.Parallelism(tp=8), *job, concurrency=1)
    assert f"each later one {format_time(alone.tpot)}" in explorer.text
    front, decode = explorer.pictures
    explorer.controls["phase"].value = "prefill"
    assert explorer.pictures[0] == front
    assert explorer.pictures[1] != decode
    with pytest.raises(ms.FormatError, match="this ranking is empty"):
        explore.plans(found[:0])


@pytest.mark.slow
def test_where_nothing_fits_the_closest_plan_is_shown():
    found = ms.training.search("llama3-70b", ms.hardware("dgx-h100"), 8, 2048, tp=8)
    assert explore.plans(found).text.endswith("it does not fit.")


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: explore.sharding((4,), LINKS), "draws this: Mesh"),
        (lambda: explore.sharding((4,), Mesh({"x": 2}), target=P("y")), "unknown"),
        (lambda: explore.algorithms("allreduce", LINKS), "Did you mean 'all_reduce'"),
        (lambda: explore.algorithms("all_reduce", LINKS, algorithm="rign"), "Did you mean 'ring'"),
        (lambda: explore.plans([]), "draws this: Ranking"),
    ],
)
def test_a_bad_argument_is_refused_at_once(call, message):
    with pytest.raises(ms.MeshsimError, match=message):
        call()


def test_without_ipywidgets_the_error_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "ipywidgets", None)
    with pytest.raises(ImportError, match="the extra `notebooks`"):
        explore.sharding((4,), Mesh({"x": 2}))
