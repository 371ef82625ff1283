"""What a fit and its analysis have compiled, and what they share with other fits."""

import io

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import optimize

import jaxrig

pytestmark = [pytest.mark.slow, pytest.mark.cpu]

T = np.linspace(0, 10, 160)
START = {"height": 15.0, "life": 3, "floor": 1.0}


def decay(p, t, xp=jnp):
    return p["height"] * xp.exp(-t / p["life"]) + p["floor"]


Y = np.random.default_rng(0).poisson(decay({"height": 20, "life": 2, "floor": 3}, T, np))


def by_xla(compilations):
    return [x for x in compilations if x != "kernel"]


@pytest.mark.parametrize(
    "options",
    [{}, {"sigma": 2, "bounds": (0, None), "fixed": "floor"}, {"likelihood": "poisson"}],
    ids=["plain", "bounded", "counts"],
)
def test_xla_compiles_nothing_in_a_whole_analysis(options, compilations, tmp_path):
    t, y = jnp.asarray(T), jnp.asarray(Y)
    jax.clear_caches()
    compilations.clear()
    best = jaxrig.fit(decay, t, y, START, **options)
    assert best.converged
    print(best, best.correlation, best.aic, best.to_dict(), best.to_pandas(), file=io.StringIO())
    best.band(T[::2] + 1), best.predict(), best.residuals, best.plot()
    best.profile(), best.scan("life"), best.contour("height", "life")
    area = lambda p: p["height"] * p["life"]  # noqa: E731
    best.derive(area), best.profile(area)
    spread = best.bootstrap(1000, key=0)
    print(spread, spread.interval(method="bca"), file=io.StringIO())
    best.save(tmp_path / "fit.npz")
    jaxrig.load(tmp_path / "fit.npz", model=decay).profile("life")
    assert by_xla(compilations) == []


def test_an_edited_model_compiles_one_kernel_which_its_refits_share(compilations):
    first = jaxrig.fit(decay, T, Y, START)
    first.profile()
    compilations.clear()
    best = jaxrig.fit(lambda p, t: decay(p, t**1.1), T, Y, START)
    assert compilations == ["kernel"]
    best.profile(), best.scan("life"), best.contour("height", "life")
    jaxrig.fit(lambda p, t: decay(p, t**1.1), T + 1, Y + 1, START, bounds=(0, None))
    assert len(compilations) <= 3  # the survey of the data, and a solver's step that is much used
    assert by_xla(compilations) == []


def test_xla_compiles_only_the_model_if_that_has_no_native_kernel(compilations):
    def blurred(p, t, xp=jnp):
        return xp.fft.irfft(xp.fft.rfft(decay(p, t, xp)) / (1 + np.arange(81) / 40), len(t))

    best = jaxrig.fit(blurred, T, Y, START)
    low, high = best.profile()
    assert len(by_xla(compilations)) == 1
    residuals = lambda p: blurred(dict(zip(START, p, strict=True)), T, np) - Y  # noqa: E731
    want = optimize.least_squares(residuals, [*START.values()], xtol=1e-14, ftol=1e-14).x
    assert_allclose([*best.params.values()], want, rtol=1e-6)
    assert all(low[name] < best.params[name] < high[name] for name in START)


@pytest.mark.parametrize("options", [{}, {"fixed": "life", "bounds": (0.5, None)}])
def test_a_fit_does_not_depend_on_those_before_it(options):
    def fit(y, start):
        return jaxrig.fit(decay, T, y, start, likelihood="poisson", **options)

    jax.clear_caches()
    first, other = fit(Y, START), fit(Y // 3, START | {"life": 9.0})
    again = fit(Y, START)
    assert other.params["life"] != first.params["life"]
    jax.tree.map(assert_array_equal, first, again)
    traced = jax.jit(fit)(Y // 3, START | {"life": 9.0})
    assert_allclose(other.deviance, traced.deviance, rtol=1e-6)
