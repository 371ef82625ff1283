"""`help` is enough: every public call has its arguments, its result and an example that runs."""

import doctest
import inspect
import re

import jax
import jax.numpy as jnp
import pytest

import jaxrig
from jaxrig._config.declarations import DECLARATIONS

from helpers import ROOT

PINNED = (ROOT / "tests" / "public_api.txt").read_text().splitlines()
NAMES = {re.match(r"[\w.]+", line)[0] for line in PINNED if not line.startswith("env.")}
NAMES |= {name.rpartition(".")[0] for name in NAMES} - {""}
# IPython calls the first, and the others are shown in the example of their class.
WITHOUT_EXAMPLES = (
    "load_ipython_extension",
    "likelihoods.Likelihood.deviance",
    "likelihoods.Likelihood.draw",
)
CHANGES_SETTINGS = re.compile(r"\.(configure|prefer|set_\w+|jax_\w+)\(|environ|\.source\(")


def find(name):
    """`None` for a field, which only an instance has."""
    thing = jaxrig
    for part in name.split("."):
        thing = getattr(thing, part, None)
    return thing


def examples_of(name):
    return doctest.DocTestParser().get_examples(inspect.getdoc(find(name)) or "")


def section(text, title):
    found = re.search(rf"^{title}:\n((?: .*\n?)+)", text, re.M)
    return re.findall(r"^    \**(\w+):", found[1], re.M) if found else []


CALLS = sorted(name for name in NAMES if inspect.isfunction(find(name)))
CLASSES = sorted(name for name in NAMES if inspect.isclass(find(name)))
WITH_EXAMPLES = [name for name in (*CALLS, *CLASSES, "env") if examples_of(name)]
IN_NEW_PROCESS = [
    name
    for name in WITH_EXAMPLES
    if name == "kernels.define" or any(CHANGES_SETTINGS.search(x.source) for x in examples_of(name))
]


@pytest.mark.parametrize("name", CALLS)
def test_a_call_has_its_arguments_its_result_and_an_example(name):
    text, signature = inspect.getdoc(find(name)), inspect.signature(find(name))
    assert section(text, "Args") == [x for x in signature.parameters if x != "self"]
    has_result = signature.return_annotation not in (None, "None")
    assert bool(re.search(r"^(Returns|Yields):", text, re.M)) == has_result
    assert bool(examples_of(name)) == (name not in WITHOUT_EXAMPLES)


@pytest.mark.parametrize("name", [*CALLS, *CLASSES])
def test_no_type_prints_as_any(name):
    thing = find(name)
    types = inspect.get_annotations(thing)
    shown = " ".join(str(x) for key, x in types.items() if not key.startswith("_"))
    assert not re.search(r"\bAny\b", re.sub(r"dict\[str, (typing\.)?Any]", "", shown))


@pytest.mark.parametrize("name", CLASSES)
def test_a_class_explains_its_properties(name):
    members = vars(find(name)).items()
    properties = [x for key, x in members if isinstance(x, property) and not key.startswith("_")]
    assert all(x.__doc__ for x in (find(name), *properties))


def test_help_explains_every_setting():
    assert section(inspect.getdoc(jaxrig.configure), "Keyword Args") == list(DECLARATIONS)
    scoped = {name for name, setting in DECLARATIONS.items() if setting.timing == "scoped"}
    assert set(re.findall(r"`(\w+)`", jaxrig.override.__doc__)) & set(DECLARATIONS) == scoped


@pytest.mark.slow
@pytest.mark.parametrize("name", [name for name in WITH_EXAMPLES if name not in IN_NEW_PROCESS])
def test_an_example_runs(name, tmp_path, monkeypatch, request):
    monkeypatch.chdir(tmp_path)
    if name == "kernels.Target.compile":
        request.getfixturevalue("with_triton")
    names = {"jaxrig": jaxrig, "jax": jax, "jnp": jnp}
    test = doctest.DocTest(examples_of(name), names, name, None, None, None)
    assert doctest.DocTestRunner(optionflags=doctest.ELLIPSIS).run(test).failed == 0
    pytest.importorskip("matplotlib.pyplot").close("all")


@pytest.mark.parametrize("name", IN_NEW_PROCESS)
@pytest.mark.shares_programs
def test_an_example_that_changes_the_process_runs(name, fresh):
    fresh(
        f"""
        import doctest, jax, jax.numpy as jnp
        jaxrig.configure()
        (test,) = doctest.DocTestFinder(recurse=False).find(jaxrig.{name}, globs=globals())
        doctest.DebugRunner().run(test)
        """
    )
