"""The docs hold, and the layers are as docs/architecture.md says."""

import re

import pytest

from jaxrig._config.declarations import DECLARATIONS

from support import ROOT

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
EXAMPLE = re.compile(r"```python\n(.*?)```", re.S)
LAYERS = [
    "_jax_internals",
    "_errors _tables",
    "_fork _peers _timeline _store",
    "_hardware",
    "_config",
    "_nans",
    "_parallel",
    "kernels",
    "_fitting",
]


@pytest.mark.parametrize(
    "page", [p for p in PAGES if EXAMPLE.search(p.read_text())], ids=lambda p: p.name
)
def test_examples_run(fresh, page):
    fresh("\n".join(EXAMPLE.findall(page.read_text())))


def test_the_table_of_settings_follows_the_declarations():
    rows = [
        f"| `{s.name}` | `{s.default!r}` | {s.timing} | {s.help} |" for s in DECLARATIONS.values()
    ]
    page = (ROOT / "docs" / "configuration.md").read_text().splitlines()
    start = page.index("| setting | default | timing | meaning |") + 2
    assert page[start : start + len(rows) + 1] == [*rows, ""]


def test_packages_import_only_from_below():
    heights = {name: height for height, names in enumerate(LAYERS) for name in names.split()}
    package = ROOT / "src" / "jaxrig"
    for path in package.rglob("*.py"):
        own, text = path.relative_to(package).parts[0].removesuffix(".py"), path.read_text()
        assert own == "_jax_internals" or "jax._src" not in text, path
        imports = " ".join(re.findall(r"^ *from jaxrig(\.\w+| import [\w, ]+)", text, re.M))
        for name in set(re.findall(r"\w+", imports)) - {own, "import"}:
            assert own not in heights or heights.get(name, len(LAYERS)) < heights[own], (path, name)
