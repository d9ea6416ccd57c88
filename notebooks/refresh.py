"""Run the lessons, and store their outputs: python notebooks/refresh.py [NOTEBOOK ...]

It prints each lesson's words, and the time of its slowest cell, which should be under 10 s.
"""

import base64
import io
import sys
from datetime import datetime
from pathlib import Path

import nbformat
from nbclient import NotebookClient
from PIL import Image

FOLDER = Path(__file__).parent


def smaller(png):
    """With a palette, a plot takes a third of the bytes."""
    picture = Image.open(io.BytesIO(base64.b64decode(png))).convert("RGB")
    picture.quantize().save(file := io.BytesIO(), "png", optimize=True)
    return base64.b64encode(file.getvalue()).decode()


def seconds(timing):
    start = datetime.fromisoformat(timing["iopub.status.busy"])
    return (datetime.fromisoformat(timing["iopub.status.idle"]) - start).total_seconds()


for path in sys.argv[1:] or sorted(FOLDER.glob("*.ipynb")):
    notebook = nbformat.read(path, as_version=4)
    NotebookClient(notebook, coalesce_streams=True).execute(cwd=FOLDER)
    code = [cell for cell in notebook.cells if cell.cell_type == "code"]
    slowest = max(seconds(cell.metadata.pop("execution")) for cell in code)
    words = sum(len(cell.source.split()) for cell in notebook.cells if cell.cell_type == "markdown")
    print(f"{Path(path).name}: {words:,} words, slowest cell {slowest:.1f} s")
    for output in (output for cell in code for output in cell.outputs):
        # A stored widget has no kernel behind it, so only its still picture is kept.
        output.get("data", {}).pop("application/vnd.jupyter.widget-view+json", None)
        if "image/png" in output.get("data", ()):
            output.data["image/png"] = smaller(output.data["image/png"])
    # What describes this computer would only make noise in a diff.
    notebook.metadata.language_info = {"name": "python"}
    notebook.metadata.pop("widgets", None)
    nbformat.write(notebook, path)
