"""The examples on each page of the manual run, in order, in a fresh process."""

import re

import pytest

from helpers import ROOT

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
EXAMPLE = re.compile(r"```python\n(.*?)```", re.S)


@pytest.mark.parametrize(
    "page", [p for p in PAGES if EXAMPLE.search(p.read_text())], ids=lambda p: p.name
)
@pytest.mark.shares_programs
def test_examples_run(fresh, page):
    fresh("\n".join(EXAMPLE.findall(page.read_text())))
