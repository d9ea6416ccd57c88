"""Every lesson runs, and every exercise's check tells a wrong answer from the solution.

An exercise is a code cell tagged "exercise". Its last line calls the check, and its metadata
lists some `wrong` answers, as code. The next cell folds the solution away in a <details>.
"""

import re
from itertools import pairwise
from pathlib import Path

import nbformat
import oracles
import pytest

FOLDER = Path(__file__).parents[2] / "notebooks"
each_lesson = pytest.mark.parametrize(
    "path", sorted(FOLDER.glob("*.ipynb")), ids=lambda path: path.stem
)


def exercises(lesson):
    """Each exercise's check, solution and wrong answers."""
    for cell, folded in pairwise(lesson.cells):
        if "exercise" in cell.metadata.get("tags", ()):
            solution = re.search(r"<details>.*?```python\n(.*?)```", folded.source, re.DOTALL)
            yield cell.source.splitlines()[-1], solution[1], cell.metadata["wrong"]


@each_lesson
def test_a_lesson_opens_with_a_question_and_has_exercises(path):
    lesson = nbformat.read(path, as_version=4)
    assert lesson.cells[0].source.splitlines()[0].endswith("?")
    found = list(exercises(lesson))
    assert len(found) >= 2
    assert all(check.startswith("check.") and wrong for check, _, wrong in found)


@each_lesson
def test_a_lesson_is_small_and_stored_with_its_pictures(path):
    cells = nbformat.read(path, as_version=4).cells
    outputs = [output for cell in cells for output in cell.get("outputs", ())]
    assert path.stat().st_size < 400_000
    assert any("image/png" in output.get("data", ()) for output in outputs)
    assert not any(output.get("name") == "stderr" for output in outputs)


@pytest.mark.slow
@each_lesson
def test_a_lesson_runs_and_its_checks_pass_only_the_solutions(path):
    nbclient = oracles.oracle("nbclient")
    lesson = nbformat.read(path, as_version=4)
    for library in ("jax", "torch"):
        if any(f"import {library}" in cell.source for cell in lesson.cells):
            oracles.oracle(library)
    attempts = []
    for check, solution, wrong in exercises(lesson):
        attempts += [(f"{answer}\n{check}", "WrongAnswerError") for answer in wrong]
        attempts.append((f"{solution}\n{check}", "Right."))
    cells = [
        nbformat.v4.new_code_cell(code, metadata={"tags": ["raises-exception"]})
        for code, _ in attempts
    ]
    lesson.cells += cells
    nbclient.NotebookClient(lesson, timeout=300, coalesce_streams=True).execute(cwd=FOLDER)
    for cell, (code, expected) in zip(cells, attempts, strict=True):
        last = cell.outputs[-1]
        assert (last.get("ename") or last.text.splitlines()[-1]) == expected, code
