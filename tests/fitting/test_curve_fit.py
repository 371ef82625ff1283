"""`compat.curve_fit` beside SciPy's."""

import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import optimize

from jaxrig.compat import curve_fit

pytestmark = pytest.mark.slow

T = np.linspace(0, 4, 20)
Y = 3 * np.exp(-T / 2) + np.random.default_rng(0).normal(0, 0.1, 20)


def decay(t, height, life, *, xp=jnp):
    return height * xp.exp(-t / life)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"p0": (2, 3), "absolute_sigma": True, "maxfev": 500},
        {"sigma": 0.1 + T / 50},
        {"sigma": 0.01 * (np.eye(20) + 0.3), "absolute_sigma": True},
        {"bounds": (0, [2.5, 9]), "method": "trf"},
        {"bounds": optimize.Bounds([2, 1], [np.inf, 5])},
        {"ydata": np.where(T == 0, np.nan, Y), "nan_policy": "omit"},
    ],
)
def test_it_agrees_with_scipy(options):
    options = {"xdata": list(T), "ydata": Y, "full_output": True, "ftol": 1e-14} | options
    found = curve_fit(decay, **options)
    want = optimize.curve_fit(lambda t, a, b: decay(t, a, b, xp=np), **options)
    assert_allclose(found[0], want[0], rtol=1e-6)
    assert_allclose(found[1], want[1], rtol=1e-4)
    assert_allclose(found[2]["fvec"], want[2]["fvec"], atol=1e-5)


@pytest.mark.parametrize("sigma", [None, 0.1 + T / 50, 0.01 * (np.eye(20) + 0.3)])
def test_omitted_points_are_not_in_the_x_that_the_model_sees(sigma):
    def centred(t, level, slope):
        return level + slope * (t - t.mean())

    t, y = np.where(T == 4, np.nan, T), np.where(T < 1, np.nan, Y)
    want = optimize.curve_fit(centred, t, y, sigma=sigma, nan_policy="omit")
    by_name = (lambda table, a, b: centred(table["t"], a, b)), pd.DataFrame({"t": t}), pd.Series(y)
    for given in ((centred, t, y), by_name):
        found = curve_fit(*given, sigma=sigma, nan_policy="omit")
        assert_allclose(found[0], want[0], rtol=1e-6)
        assert_allclose(found[1], want[1], rtol=1e-4, atol=1e-9)


def test_it_fails_as_scipy_does():
    with pytest.raises(RuntimeError, match="Optimal parameters not found"):
        curve_fit(decay, T, Y, maxfev=1)
    with pytest.warns(optimize.OptimizeWarning, match="could not be estimated"):
        assert np.isinf(curve_fit(lambda t, a, b: a * t, T, Y)[1]).all()
    with pytest.raises(ValueError, match="is nan"):
        curve_fit(decay, T, Y * np.nan)
    with pytest.raises(ValueError, match="Give p0"):
        curve_fit(lambda t, *p: p[0] * t, T, Y)
    with pytest.raises(ValueError, match="robust"):
        curve_fit(decay, T, Y, loss="huber")
