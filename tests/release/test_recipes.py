"""Each recipe of docs/architecture.md is followed on a copy of the package, with its very lines."""

import re
import shutil
import textwrap

import pytest

from helpers import ROOT


def recipe(heading):
    page = (ROOT / "docs" / "architecture.md").read_text()
    return re.search(rf"### {heading}\n.*?```py\n(.*?)```", page, re.S)[1]


def replace(path, old, new):
    assert path.read_text().count(old) == 1
    path.write_text(path.read_text().replace(old, new))


@pytest.fixture
def copy(fresh):
    return shutil.copytree(ROOT / "src" / "jaxrig", fresh.folder / "site" / "jaxrig")


def test_adding_a_setting(fresh, copy):
    docs, last = shutil.copytree(ROOT / "docs", fresh.folder / "docs"), "    _sources: Mapping"
    fields = textwrap.indent(recipe("A setting"), "    ")
    replace(copy / "_config" / "declarations.py", last, fields + last)

    assert fresh.python(docs / "write_settings.py").returncode == 0
    assert "| `check_leaks` | `False` | scoped |" in (docs / "configuration.md").read_text()
    assert "    check_leaks: bool\n" in (copy / "_config" / "keywords.py").read_text()
    fresh.write("jaxrig.toml", "retries = 5")
    code = """
        import jax
        from jaxrig._config import state
        assert "retries: How often" in jaxrig.configure.__doc__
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


@pytest.mark.shares_programs
def test_adding_a_likelihood(fresh, copy):
    families = copy / "_fitting" / "likelihoods" / "families.py"
    replace(families, "BY_NAME: ", f"{recipe('A likelihood')}\n\nBY_NAME: ")
    replace(
        families, '"bernoulli": Bernoulli', '"bernoulli": Bernoulli, "exponential": Exponential'
    )
    replace(families, '"bernoulli"]', '"bernoulli", "exponential"]')
    fresh(
        """
        import jax.numpy as jnp, numpy as np, statsmodels.api as sm
        jaxrig.configure()
        X = sm.add_constant(np.linspace(0, 1, 200))
        ys = np.random.default_rng(0).exponential(np.exp(X @ [1, 2]), (300, 200))
        model = lambda p, X: jnp.exp(X @ p)
        best = jaxrig.fit(model, X, ys[0], [0, 0], likelihood="exponential")
        glm = sm.GLM(ys[0], X, sm.families.Gamma(sm.families.links.Log())).fit(scale=1, tol=1e-14)
        np.testing.assert_allclose([best.params, best.stderr], [glm.params, glm.bse], 1e-6)
        np.testing.assert_allclose(best.deviance, glm.deviance)
        np.testing.assert_allclose(best.bootstrap(200, key=0).stderr, glm.bse, 0.2)
        fits = jaxrig.fit_many(model, X, ys, [0, 0], likelihood="exponential")
        np.testing.assert_allclose(fits.params[0], glm.params, 1e-5)
        best.save("fit.npz")
        assert jaxrig.load("fit.npz", model=model).profile(0) == best.profile(0)
        with raises("must be positive", kind=ValueError):
            jaxrig.fit(model, X, -ys[0], [0, 0], likelihood="exponential")
        """
    )


def test_adding_a_primitive(fresh, copy):
    library = """
        import jax, jax.extend, numpy as np
        from jax.interpreters import mlir
        jaxrig.configure()
        softplus = jax.extend.core.Primitive("softplus")
        softplus.def_abstract_eval(lambda x: x)
        mlir.register_lowering(softplus, lambda *xs: mlir.lower_fun(jax.nn.softplus, False)(*xs))
        xs = np.linspace(-800, 800, 1001)
        fuse = lambda: jaxrig.map(softplus.bind, xs, lowering="lanes")
    """
    fresh(library + '    with raises("`softplus`", kind=ValueError): fuse()')
    last = '    "square": lambda'
    entry = textwrap.indent(recipe("A primitive"), "    ")
    replace(copy / "_compile" / "kernel" / "rules" / "elementwise.py", last, entry + last)
    fresh(library + "    np.testing.assert_allclose(fuse(), np.logaddexp(xs, 0), 1e-12, 1e-300)")


def test_adding_a_back_end(fresh, copy):
    (folder := copy / "_compile" / "sequential").mkdir()
    (folder / "__init__.py").touch()
    (folder / "backend.py").write_text(recipe("A back end"))
    registry, module = copy / "_compile" / "backends.py", "jaxrig._compile.sequential.backend"
    replace(registry, "\nBY_NAME: ", f"\nfrom {module} import Sequential\nBY_NAME: ")
    replace(registry, '"triton": Triton', '"triton": Triton, "sequential": Sequential')
    replace(copy / "_parallel" / "options.py", '"triton"]', '"triton", "sequential"]')
    fresh(
        """
        import jax, jax.numpy as jnp, numpy as np
        from jaxrig._compile.sequential.backend import Sequential
        jaxrig.configure()
        batches, lower = [], Sequential.lower
        def spy(*args):
            on_batch = lower(*args)
            return lambda batch, consts: batches.append(batch) or on_batch(batch, consts)
        Sequential.lower = spy
        def check(found, expected, rtol=1e-12):
            assert batches, "it did not run through the new back end"
            np.testing.assert_allclose(found, expected, rtol)
            batches.clear()

        xs, table = np.linspace(0, 1, 100), np.arange(1.0, 6)
        fn = lambda x, table: jnp.exp(x * jnp.cumsum(table)).sum()
        terms, named = np.exp(np.outer(xs, table.cumsum())), {"lowering": "sequential"}
        for route, options in {"direct": {}, "chunks": {"checkpoint": "saved"}}.items():
            check(jaxrig.map(fn, xs, args=(table,), **named, **options), terms.sum(1))
            plan = jaxrig.explain(fn, xs, args=(table,), **named, **options)
            assert (plan.lowering, plan.route) == ("sequential", route)
        total = lambda xs: jaxrig.map_sum(fn, xs, args=(table,), **named)
        check(jax.jit(jax.grad(total))(xs), terms @ table.cumsum())
        fits = jaxrig.fit_many(lambda p, x: p[0] * x, xs, np.outer(table, xs), [1.0], **named)
        check(fits.params[:, 0], table, 1e-6)
        """
    )
