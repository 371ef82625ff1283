"""The docs hold, and the layers are as docs/architecture.md says."""

import ast
import doctest
import graphlib
import operator
import re
import runpy
import shutil
import textwrap

import jax
import jax.numpy as jnp
import pytest

import jaxrig
from jaxrig._config.declarations import DECLARATIONS

from support import ROOT

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
EXAMPLE = re.compile(r"```python\n(.*?)```", re.S)
LAYERS = [
    "_jax_internals _versions",
    "_errors _tables",
    "_fork _peers _timeline _store",
    "_hardware",
    "_config",
    "_jaxpr",
    "_nans",
    "_triton",
    "_compile",
    "_parallel",
    "kernels",
    "_fitting",
    "_sampling",
    "_cli _loading compat env likelihoods",
    "__main__",
]
WITH_EXAMPLES = """
    map explain fit fit_many minimize minimize_many bootstrap load Fit compat.curve_fit
    likelihoods.Likelihood likelihoods.WStat likelihoods.PGStat sample sample_many Posterior
"""
PACKAGE = ROOT / "src" / "jaxrig"


@pytest.mark.parametrize(
    "page", [p for p in PAGES if EXAMPLE.search(p.read_text())], ids=lambda p: p.name
)
def test_examples_run(fresh, page):
    fresh("\n".join(EXAMPLE.findall(page.read_text())))


@pytest.mark.slow
@pytest.mark.parametrize("name", WITH_EXAMPLES.split())
def test_examples_in_docstrings_run(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    call, runner = operator.attrgetter(name)(jaxrig), doctest.DocTestRunner()
    for examples in doctest.DocTestFinder().find(
        call, globs={"jaxrig": jaxrig, "jax": jax, "jnp": jnp}
    ):
        runner.run(examples)
    outcome = runner.summarize()
    assert (outcome.attempted > 0, outcome.failed) == (True, 0)


def test_the_table_and_the_keywords_follow_the_declarations():
    for path, write in runpy.run_path(ROOT / "docs" / "write_settings.py")["WRITERS"].items():
        assert write(path.read_text()) == path.read_text(), "run `make docs`"


def test_every_hook_of_a_declaration_exists():
    for setting in DECLARATIONS.values():
        for role in ("variables", "read", "apply"):
            assert callable(setting.hook(role)) == bool(getattr(setting, role))


def test_the_recipe_for_adding_a_setting_works(fresh):
    """On a copy of the package, with the very lines that the docs show."""
    recipe = re.search(r"```py\n(.*?)```", (ROOT / "docs/architecture.md").read_text(), re.S)[1]
    copy = shutil.copytree(PACKAGE, fresh.folder / "site" / "jaxrig")
    docs = shutil.copytree(ROOT / "docs", fresh.folder / "docs")
    declarations, last = copy / "_config" / "declarations.py", "    _sources: Mapping"
    fields = textwrap.indent(recipe, "    ")
    declarations.write_text(declarations.read_text().replace(last, fields + last))

    assert fresh.python(docs / "write_settings.py").returncode == 0
    assert "| `check_leaks` | `False` | scoped |" in (docs / "configuration.md").read_text()
    assert "    check_leaks: bool\n" in (copy / "_config" / "keywords.py").read_text()
    fresh.write("jaxrig.toml", "retries = 5")
    code = """
        import jax
        from jaxrig._config import state
        jaxrig.configure(platform="cpu")
        assert jaxrig.settings().check_leaks is jax.config.jax_check_tracer_leaks is True
        assert jaxrig.settings().source("check_leaks") == "JAXRIG_CHECK_LEAKS"
        with jaxrig.override(check_leaks="off"):
            assert jaxrig.settings().check_leaks is jax.config.jax_check_tracer_leaks is False
        assert jaxrig.settings().retries == state.current("retries") == 5
        assert jaxrig.configure(retries="7").retries == state.current("retries") == 7
        with raises("retries=-1"):
            jaxrig.configure(retries=-1)
    """
    fresh(code, JAXRIG_CHECK_LEAKS="yes")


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
    assert "jaxrig._parallel.dispatch" in imports["jaxrig._parallel.api"]
    graphlib.TopologicalSorter(imports).prepare()


def test_packages_import_only_from_below(imports):
    heights = {name: height for height, names in enumerate(LAYERS) for name in names.split()}
    for module, names in imports.items():
        if own := package_of(module):
            for other in set(map(package_of, names)) - {own, None}:
                assert heights[other] < heights[own], (module, other)


@pytest.mark.parametrize(
    ("library", "owner"),
    [("jax._src", "_jax_internals"), ("triton", "_triton"), ("jax_triton", "_triton")],
)
def test_some_libraries_have_one_importer(imports, library, owner):
    users = [
        m for m, names in imports.items() if any(f"{n}.".startswith(f"{library}.") for n in names)
    ]
    assert set(map(package_of, users)) == {owner}


def test_workarounds_for_versions_are_in_one_file():
    files = [path.name for path in PACKAGE.rglob("*.py") if "__version_info__" in path.read_text()]
    assert files == ["_versions.py"]
