"""The explorers in JupyterLab, in Chromium. Screenshots are left in pytest's `--basetemp`."""

import json
import os
import secrets
import shutil
import subprocess
import sys
import time

import nbformat
import pytest

pytestmark = pytest.mark.slow

CELLS = [
    "import meshsim as ms\n"
    "links = ms.topology.switch(8, bandwidth='1GB/s', latency='0.5us')\n"
    "ms.viz.explore.sharding((1024, 1024), ms.Mesh({'dp': 2, 'tp': 4}, links))",
    "ms.viz.explore.algorithms('all_gather', links, algorithm='ring')",
    "found = ms.training.search('llama3-8b', ms.hardware('dgx-h100'), 8, 2048, tp=2, cp=1)\n"
    "ms.viz.explore.plans(found)",
]
PATIENCE = 120  # seconds, for a kernel that has yet to compile
QUIET = [
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-quic",
    "--disable-sync",
]


@pytest.fixture
def playwright():
    module = pytest.importorskip("playwright.sync_api")
    module.expect.set_options(timeout=1000 * PATIENCE)
    return module


@pytest.fixture
def page(playwright):
    if not (chromium := shutil.which("chromium")):
        pytest.skip("chromium is not on PATH")
    with playwright.sync_playwright() as driver:
        browser = driver.chromium.launch(executable_path=chromium, args=QUIET)
        page = browser.new_page(viewport={"width": 1280, "height": 2400})
        page.set_default_timeout(1000 * PATIENCE)
        yield page
        browser.close()


@pytest.fixture
def notebook_url(page, tmp_path):
    """A JupyterLab of its own on localhost, which reads and writes none of the user's settings."""
    pytest.importorskip("jupyterlab")
    notebook = nbformat.v4.new_notebook(cells=list(map(nbformat.v4.new_code_cell, CELLS)))
    notebook.metadata.kernelspec = {"name": "python3", "display_name": "Python 3"}
    nbformat.write(notebook, tmp_path / "explore.ipynb")
    token = secrets.token_hex()
    folders = ("JUPYTER_CONFIG_DIR", "JUPYTER_DATA_DIR", "JUPYTER_RUNTIME_DIR", "IPYTHONDIR")
    environment = os.environ | dict.fromkeys(folders, str(tmp_path / "jupyter"))
    command = [
        *(sys.executable, "-m", "jupyterlab", "--no-browser", "--allow-root"),
        *("--ip=127.0.0.1", "--port=0", f"--IdentityProvider.token={token}"),
        *("--LabApp.news_url=None", "--LabApp.extension_manager=readonly"),
        "--LabApp.check_for_updates_class=jupyterlab.NeverCheckForUpdate",
    ]
    with subprocess.Popen(command, cwd=tmp_path, env=environment) as server:
        try:
            about = tmp_path / "jupyter" / f"jpserver-{server.pid}.json"
            deadline = time.monotonic() + PATIENCE
            while not list(about.parent.glob("jpserver-*-open.html")):  # written after `about`
                assert server.poll() is None, "JupyterLab ended"
                assert time.monotonic() < deadline, "JupyterLab did not start"
                time.sleep(0.2)
            yield f"{json.loads(about.read_text())['url']}doc/tree/explore.ipynb?token={token}"
        finally:
            server.terminate()


def test_each_explorer_follows_its_controls(playwright, page, notebook_url, tmp_path):
    expect = playwright.expect
    page.goto(notebook_url)
    expect(page.locator(".jp-Notebook-ExecutionIndicator")).to_have_attribute("data-status", "idle")
    page.get_by_role("menuitem", name="Run", exact=True).click()
    page.get_by_role("menu").get_by_text("Run All Cells", exact=True).click()
    sharding, algorithms, plans = (page.locator(".widget-vbox").nth(i) for i in range(3))

    def redraws(explorer, name, act, text):
        picture = explorer.locator("img").first
        before = picture.get_attribute("src")
        act()
        expect(explorer.get_by_role("status")).to_contain_text(text)
        expect(picture).not_to_have_attribute("src", before)
        expect(picture).not_to_have_js_property("naturalWidth", 0)
        explorer.screenshot(path=tmp_path / f"{name}.png")

    expect(plans.locator("img")).to_have_count(2)
    expect(sharding.get_by_role("status")).to_contain_text("moves 28 MiB")  # 8 x 7/8 of 4 MiB
    rows, columns = (sharding.locator("select").nth(i) for i in (3, 4))
    redraws(sharding, "sharding", lambda: rows.select_option(label="dp"), "moves 12 MiB")
    columns.select_option(label="dp")
    expect(sharding.get_by_role("status")).to_contain_text("'dp' is used twice")
    expect(sharding.locator("img")).to_have_count(0)
    sharding.screenshot(path=tmp_path / "invalid.png")

    step, size = (algorithms.locator(".noUi-target").nth(i) for i in range(2))
    redraws(algorithms, "step", step.click, "by ring")
    size.locator(".noUi-handle").drag_to(algorithms.locator(".widget-readout").last)
    expect(algorithms.get_by_role("status")).to_contain_text(
        "1 GiB by ring takes a predicted 939.5"
    )
    choice = algorithms.locator("select")
    redraws(algorithms, "algorithms", lambda: choice.select_option(label="bruck"), "by bruck")

    label = plans.locator("option").last.inner_text()
    seconds = label.split(",")[0].replace("\N{NO-BREAK SPACE}", " ")
    redraws(plans, "plans", lambda: plans.locator("select").select_option(label=label), seconds)
    page.screenshot(path=tmp_path / "page.png")
