import doctest
import re
import shlex
import subprocess
import sys
from pathlib import Path

import oracles
import pytest

import meshsim as ms
from meshsim.cli import main

ROOT = Path(__file__).parents[1]


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / page).read_text("utf-8"), re.DOTALL)


def test_the_readme_in_python():
    failed, tried = doctest.testfile(str(ROOT / "README.md"), module_relative=False)
    assert tried
    assert not failed


@pytest.mark.slow
@pytest.mark.parametrize(
    "example",
    re.split(r"^\$ ", "".join(blocks("README.md", "console")), flags=re.MULTILINE)[1:],
    ids=lambda example: example.splitlines()[0],
)
def test_the_readme_in_a_shell_outside_the_checkout(example, tmp_path):
    command, shown = example.split("\n", 1)
    if "train.py" in command:
        oracles.oracle("torch")
    for program in blocks("README.md", "python"):
        (tmp_path / program.splitlines()[0].removeprefix("# ")).write_text(program)
    line = [sys.executable, "-m", *shlex.split(command)]
    printed = subprocess.check_output(line, cwd=tmp_path, text=True)
    assert doctest.OutputChecker().check_output(shown, printed, doctest.ELLIPSIS), printed


@pytest.mark.parametrize("line", blocks("docs/cli.md", "sh")[0].splitlines())
def test_the_command_line_examples(line, capsys):
    with pytest.raises(SystemExit) as stop:
        main(shlex.split(line)[1:])
    assert not stop.value.code
    assert "predicted" in capsys.readouterr().out


def test_the_interface_page_has_every_public_name():
    listed = re.findall(r"`(?:ms\.)?(\w+)`", (ROOT / "docs/interface.md").read_text("utf-8"))
    assert set(ms.__all__) <= set(listed)


@pytest.mark.parametrize(
    "page", [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))], ids=lambda page: page.name
)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
        path = page.parent / (target or page.name)
        assert path.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", path.read_text("utf-8"), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings]


def test_the_pytest_example(pytester):
    pytester.makepyfile(blocks("docs/testing.md", "python")[0])
    pytester.runpytest_inprocess().assert_outcomes(passed=2)


def test_the_machine_file_example(tmp_path):
    (tmp_path / "box.yaml").write_text(blocks("docs/formats.md", "yaml")[0])
    assert ms.hardware(tmp_path / "box.yaml", nodes=2).route(0, 3) == [0, 3]
