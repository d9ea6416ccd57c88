import textwrap

import pytest

from meshsim.cli import main

PRELUDE = """\
import os, sys, torch
import torch.distributed as dist
rank = int(os.environ["RANK"])
"""


@pytest.fixture
def run(torch, tmp_path, capsys, monkeypatch):
    """`meshsim run` on some source, or on a file. It gives the status, stdout and stderr."""

    def run_script(source, *options, arguments=()):
        monkeypatch.chdir(tmp_path)
        if isinstance(source, str):
            (tmp_path / "job.py").write_text(PRELUDE + textwrap.dedent(source), "utf-8-sig")
            source = "job.py"
        with pytest.raises(SystemExit) as stop:
            main(["run", *(options or ("--ranks", "2")), str(source), *arguments])
        return stop.value.code, *capsys.readouterr()

    return run_script
