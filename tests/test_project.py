"""The docs hold, and the layers are as docs/architecture.md says."""

import re
import runpy

import pytest

from jaxrig._config import keywords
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
    table = runpy.run_path(ROOT / "docs" / "settings_table.py")["table"]()
    assert f"{table}\n" in (ROOT / "docs" / "configuration.md").read_text(), "run `make docs`"


def test_the_typed_keywords_follow_the_declarations():
    assert set(keywords.Keywords.__annotations__) == set(DECLARATIONS)
    scoped = {name for name, setting in DECLARATIONS.items() if setting.timing == "scoped"}
    assert set(keywords.ScopedKeywords.__annotations__) == scoped


def test_no_import_starts_jax_or_assumes_linux(fresh):
    fresh(
        """
        import importlib, pkgutil, signal
        import filelock, jax, numpyro, scipy.special, subprocess, threadpoolctl
        for name in "fork register_at_fork sched_getaffinity sysconf getuid geteuid killpg".split():
            delattr(os, name)
        del signal.SIGKILL
        sys.modules.update(dict.fromkeys(["fcntl", "resource", "pwd", "termios"]))
        for name in [name for name in sys.modules if name.startswith("jaxrig")]:
            del sys.modules[name]
        sys.platform = "win32"
        def refuse_linuxs_files(event, arguments):
            assert event != "open" or not str(arguments[0]).startswith(("/proc", "/sys")), arguments
        sys.addaudithook(refuse_linuxs_files)

        import jaxrig
        for module in pkgutil.walk_packages(jaxrig.__path__, "jaxrig."):
            if "__main__" not in module.name and "._triton." not in module.name:
                importlib.import_module(module.name)
        assert not is_running()
        """
    )


def test_packages_import_only_from_below():
    heights = {name: height for height, names in enumerate(LAYERS) for name in names.split()}
    package = ROOT / "src" / "jaxrig"
    for path in package.rglob("*.py"):
        own, text = path.relative_to(package).parts[0].removesuffix(".py"), path.read_text()
        assert own == "_jax_internals" or "jax._src" not in text, path
        imports = " ".join(re.findall(r"^ *from jaxrig(\.\w+| import [\w, ]+)", text, re.M))
        for name in set(re.findall(r"\w+", imports)) - {own, "import"}:
            assert own not in heights or heights.get(name, len(LAYERS)) < heights[own], (path, name)
