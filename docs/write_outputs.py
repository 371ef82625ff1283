"""Renews what the manual shows: the examples' outputs, the notebooks' and the chart of speed."""

import base64
import contextlib
import io
import re
import tempfile
from pathlib import Path

import matplotlib.pyplot as plt
import nbclient
import nbformat
import speed_chart
from PIL import Image

DOCS = Path(__file__).resolve().parent
ROOT = DOCS.parent
# A block of code, and the text up to the next one.
EXAMPLE = re.compile(r"(```python\n(.*?)```)(.*?)(?=```python|\Z)", re.S)
OUTPUT = re.compile(r"\A\s+```text\n.*?```", re.S)
PICTURE = re.compile(r"\(pictures/([\w-]+\.png)\)")


def with_few_colours(png):
    """A palette makes a plot's file about a third of the size."""
    smaller = io.BytesIO()
    image = Image.open(io.BytesIO(png)).convert("RGB")
    image.quantize(128, Image.Quantize.FASTOCTREE).save(smaller, "png", optimize=True)
    return smaller.getvalue()


def save_figure(name):
    png = io.BytesIO()
    plt.savefig(png, dpi=90, bbox_inches="tight")
    plt.close("all")
    (DOCS / "pictures" / name).write_bytes(with_few_colours(png.getvalue()))


def run_page(path):
    """What a block prints fills the text block after it, and its figure the next picture."""
    names = {}

    def run(example):
        block, code, after = example.groups()
        with contextlib.redirect_stdout(io.StringIO()) as printed:
            exec(code, names)
        for name in PICTURE.findall(after):
            save_figure(name)
        return block + OUTPUT.sub(lambda _: f"\n\n```text\n{printed.getvalue()}```", after)

    path.write_text(EXAMPLE.sub(run, path.read_text("utf-8")), "utf-8")


def run_notebook(path):
    notebook = nbformat.read(path, as_version=4)
    nbclient.NotebookClient(notebook, record_timing=False, coalesce_streams=True).execute()
    for cell in (cell for cell in notebook.cells if cell.cell_type == "code"):
        # Libraries' warnings name the folder that they are installed in.
        cell.outputs = [output for output in cell.outputs if output.get("name") != "stderr"]
        for data in (output.get("data", {}) for output in cell.outputs):
            if "image/png" in data:
                png = with_few_colours(base64.b64decode(data["image/png"]))
                data["image/png"] = base64.b64encode(png).decode()
    text = nbformat.writes(notebook).replace(f"{Path.home()}/.cache", "~/.cache")
    path.write_text(f"{text}\n", "utf-8")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        for notebook in sorted(ROOT.glob("notebooks/*.ipynb")):
            run_notebook(notebook)
        for page in ROOT / "README.md", DOCS / "tutorial.md":
            run_page(page)
    speed_chart.draw((DOCS / "performance.md").read_text("utf-8"))
    save_figure("speed.png")
