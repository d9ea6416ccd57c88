import re
import shlex
from pathlib import Path

import pytest

import meshsim as ms
from meshsim.cli import main

ROOT = Path(__file__).parents[1]


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / page).read_text("utf-8"), re.DOTALL)


def test_the_readme_examples(capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    exec("".join(blocks("README.md", "python")), {})
    spec, header, event, *rest = capsys.readouterr().out.splitlines()
    assert "What would help most:" in rest
    assert (tmp_path / "step.html").exists()
    assert spec == "PartitionSpec(None, 'tp')"
    assert "predicted" in header
    assert re.fullmatch(r"all_gather +dp +8 MiB +ring .* us .*network.*", event)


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
