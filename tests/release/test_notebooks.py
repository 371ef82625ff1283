"""Each notebook runs in a real kernel."""

import nbclient
import nbformat
import pytest

from support import ROOT

SHOWN = {
    "1-setting-up": ["<table>", "cannot take effect"],
    "2-surface-and-bootstrap": ["<table>", "refits: 100%"],
    "3-chains": ["<table>", "steps: 100%"],
    "4-hunting-a-nan": ["Cell In[1], line", "backward pass"],
    "5-own-kernel": [".f64"],
}


@pytest.mark.parametrize("path", sorted(ROOT.glob("notebooks/*.ipynb")), ids=lambda path: path.stem)
def test_it_runs_and_draws(path, fresh):
    if "kernel" in path.stem:
        pytest.importorskip("triton")
    notebook = nbformat.read(path, as_version=4)
    assert not any(cell.get("outputs") for cell in notebook.cells), "outputs hold paths"
    nbclient.NotebookClient(notebook).execute(env=fresh.env, cwd=fresh.folder)
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", ())]
    assert all(text in str(outputs) for text in ["image/png", *SHOWN[path.stem]])
    assert "JaxrigWarning" not in str(outputs)
