"""Each notebook runs in a real kernel, and holds the outputs that `make outputs` gave it."""

import re

import nbclient
import nbformat
import pytest

from helpers import ROOT

SHOWN = {
    "1-setting-up": ["<table>", "cannot take effect"],
    "2-surface-and-bootstrap": ["<table>", "refits: 100%"],
    "3-chains": ["<table>", "steps: 100%"],
    "4-hunting-a-nan": ["Cell In[1], line", "backward pass"],
    "5-own-kernel": [".f64"],
    "6-image-cubes": ["<table>", "pixels: mean"],
    "7-fused-loops": ["lanes", "Cell In[6]:2 in with_fft"],
}
each_notebook = pytest.mark.parametrize(
    "path", sorted(ROOT.glob("notebooks/*.ipynb")), ids=lambda path: path.stem
)


def check_outputs(notebook, name):
    outputs = str([cell.get("outputs") for cell in notebook.cells])
    assert all(text in outputs for text in ["image/png", *SHOWN[name]])
    assert "JaxrigWarning" not in outputs


@each_notebook
def test_it_runs_and_draws(path, fresh):
    if "kernel" in path.stem:
        pytest.importorskip("triton")
    notebook = nbformat.read(path, as_version=4)
    nbclient.NotebookClient(notebook).execute(env=fresh.env, cwd=fresh.folder)
    check_outputs(notebook, path.stem)


@each_notebook
def test_it_is_stored_with_small_outputs_that_name_no_folder(path):
    notebook = nbformat.read(path, as_version=4)
    check_outputs(notebook, path.stem)
    assert all(cell.execution_count for cell in notebook.cells if cell.cell_type == "code")
    assert not re.search(r"[\s\"'(>]/\w+/", re.sub(r'"image/png": ".*"', "", path.read_text()))
    assert path.stat().st_size < 120_000
