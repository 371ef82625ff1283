"""The docs hold, and the layers are as docs/architecture.md says."""

import ast
import graphlib
import re
import runpy
from collections import Counter

import pytest

from jaxrig._config.declarations import DECLARATIONS

from helpers import ROOT

README = ROOT / "README.md"
PAGES = [README, *sorted((ROOT / "docs").glob("*.md"))]
LAYERS = [
    "_support",
    "_hardware",
    "_config",
    "_jaxpr",
    "_inputs",
    "_nans",
    "_triton",
    "_compile",
    "_parallel",
    "kernels _results",
    "_sampling",
    "_fitting",
    "_cli _loading compat env likelihoods",
    "__main__",
]
PACKAGE = ROOT / "src" / "jaxrig"


@pytest.mark.shares_programs
def test_the_readme_shows_what_its_example_prints(fresh):
    """The bootstrap's line is left out, since JAX's Poisson draws differ between its versions."""
    code, shown = re.search(
        r"```python\n(.*?)```\s+```text\n(.*?)```", README.read_text(), re.S
    ).groups()
    printed = fresh.python(fresh.write("example.py", code)).stdout
    assert printed.splitlines()[:-1] == shown.splitlines()[:-1]


def test_every_picture_is_used_and_small():
    used = {name for page in PAGES for name in re.findall(r"pictures/([\w.-]+)", page.read_text())}
    sizes = {path.name: path.stat().st_size for path in (ROOT / "docs" / "pictures").iterdir()}
    assert sizes.keys() == used
    assert max(sizes.values()) < 40_000


def test_the_table_and_the_keywords_follow_the_declarations():
    for path, write in runpy.run_path(ROOT / "docs" / "write_settings.py")["WRITERS"].items():
        assert write(path.read_text()) == path.read_text(), "run `make docs`"


def test_every_hook_of_a_declaration_exists():
    for setting in DECLARATIONS.values():
        for role in ("variables", "read", "apply"):
            assert callable(setting.hook(role)) == bool(getattr(setting, role))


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


@pytest.fixture(scope="module")
def imports():
    """What each module imports, in functions too. A name is that of a module if there is one."""

    def module_name(path):
        parts = path.relative_to(PACKAGE.parent).with_suffix("").parts
        return ".".join(parts).removesuffix(".__init__")

    def names_in(node):
        if isinstance(node, ast.ImportFrom):
            assert not node.level, "imports are absolute"
            names = (f"{node.module}.{alias.name}" for alias in node.names)
            return [name if name in trees else node.module for name in names]
        return [alias.name for alias in node.names] if isinstance(node, ast.Import) else []

    trees = {module_name(path): ast.parse(path.read_text()) for path in PACKAGE.rglob("*.py")}
    return {
        module: {name for node in ast.walk(tree) for name in names_in(node)}
        for module, tree in trees.items()
    }


def package_of(name):
    return name.split(".")[1] if name.startswith("jaxrig.") else None


def test_no_files_import_each_other_in_a_circle(imports):
    assert "jaxrig._parallel.planning.dispatch" in imports["jaxrig._parallel.api"]
    graphlib.TopologicalSorter(imports).prepare()


def test_packages_import_only_from_below(imports):
    heights = {name: height for height, names in enumerate(LAYERS) for name in names.split()}
    for module, names in imports.items():
        if own := package_of(module):
            for other in set(map(package_of, names)) - {own, None}:
                assert heights[other] < heights[own], (module, other)


@pytest.mark.parametrize(
    ("library", "owner"),
    [("jax._src", "_support.jax_internals"), ("triton", "_triton"), ("jax_triton", "_triton")],
)
def test_some_libraries_have_one_importer(imports, library, owner):
    users = [
        m for m, names in imports.items() if any(f"{n}.".startswith(f"{library}.") for n in names)
    ]
    assert users
    assert all(f"{user}.".startswith(f"jaxrig.{owner}.") for user in users), users


def test_workarounds_for_versions_are_in_one_file():
    files = [path.name for path in PACKAGE.rglob("*.py") if "__version_info__" in path.read_text()]
    assert files == ["versions.py"]


@pytest.mark.parametrize("root", [PACKAGE, ROOT / "tests"], ids=["source", "tests"])
def test_a_folder_holds_about_a_dozen_modules_at_most(root):
    sizes = Counter(path.parent for path in root.rglob("*.py") if path.name != "__init__.py")
    assert {folder for folder, size in sizes.items() if size > 13} == set()
