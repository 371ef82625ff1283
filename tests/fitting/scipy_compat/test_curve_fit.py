"""`compat.curve_fit` beside SciPy's."""

import astropy.units as u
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
    with pytest.raises(ValueError, match="must be one of"):
        curve_fit(decay, T, Y, loss="hubert")


OUTLYING = np.random.default_rng(3).standard_t(2, 40) * 0.05 + 3 * np.exp(
    -np.linspace(0, 5, 40) / 2
)


def _square_root_loss(z):
    return np.array([2 * (np.sqrt(1 + z) - 1), (1 + z) ** -0.5, -0.5 * (1 + z) ** -1.5])


@pytest.mark.parametrize("loss", ["soft_l1", "huber", "cauchy", "arctan", _square_root_loss])
@pytest.mark.parametrize("sigma", [None, np.linspace(1, 2, 40), np.eye(40) + 0.2])
@pytest.mark.parametrize("convert", [lambda b: b, float], ids=["traced", "black box"])
def test_a_robust_loss(loss, sigma, convert):
    given = lambda t, a, b: a * np.exp(-t / convert(b)), np.linspace(0, 5, 40), OUTLYING, [2.8, 2.1]
    options = {"loss": loss, "f_scale": 0.1, "sigma": sigma, "method": "trf"}
    tight = {"ftol": 1e-14, "xtol": 1e-14, "gtol": 1e-14, "jac": "3-point"}
    found, expected = curve_fit(*given, **options), optimize.curve_fit(*given, **options, **tight)
    assert_allclose(found[0], expected[0], rtol=1e-5)
    assert_allclose(found[1], expected[1], rtol=1e-3)


@pytest.mark.parametrize(
    "options", [{}, {"absolute_sigma": True}, {"loss": "huber", "method": "trf"}]
)
def test_an_infinite_sigma_gives_a_point_no_weight(options):
    t = np.linspace(0, 5, 40)
    given = lambda t, a, b: a * np.exp(-t / b), t, OUTLYING, [3, 2], np.where(t > 4, np.inf, 0.1)
    found, expected = (
        fit(*given, **options, full_output=True) for fit in (curve_fit, optimize.curve_fit)
    )
    assert_allclose(found[0], expected[0], rtol=1e-5)
    assert_allclose(found[1], expected[1], rtol=1e-3)
    assert_allclose(found[2]["fvec"], expected[2]["fvec"], atol=1e-4)


def test_the_factorisation_in_the_full_output_gives_the_covariance():
    given = lambda t, a, b: a + 9 * b * t, np.linspace(0, 5, 40), OUTLYING
    _, covariance, found, *_ = curve_fit(*given, absolute_sigma=True, full_output=True)
    root = np.triu(found["fjac"].T[:2]) @ np.eye(2)[found["ipvt"] - 1]
    assert_allclose(np.linalg.inv(root.T @ root), covariance)


@pytest.mark.parametrize(
    ("f", "column"),
    [
        (lambda x, a, b: a * np.exp(-x / b), "t"),
        (lambda x, a, b: a * np.exp(-x / b / x.std()), "t"),
        (lambda x, a, b: a * np.exp(-x.values / b), "t"),
        (lambda x, a, b: a * np.exp(-x.t / b) + (x["name"] == "a"), ["t", "name"]),
    ],
)
def test_pandas_means_what_it_does_in_scipy(f, column):
    table = pd.DataFrame({"t": np.linspace(0, 5, 40), "name": ["a", "b"] * 20})
    found, expected = (fit(f, table[column], OUTLYING) for fit in (curve_fit, optimize.curve_fit))
    assert_allclose(found[0], expected[0], rtol=1e-4)


def test_a_minimum_on_a_kink():
    def f(t, slope, corner, floor):
        return slope * abs(t - corner) + floor

    t, on_the_kink = np.arange(12.0), 0
    for seed in range(30):
        y = np.random.default_rng(seed).normal(f(t, 1, 5, 0), 0.3)
        found, expected = (fit(f, t, y, (1, 4.5, 0)) for fit in (curve_fit, optimize.curve_fit))
        on_the_kink += abs(found[0][1] - 5) < 1e-6
        assert (abs(found[0] - expected[0]) < 0.3 * np.sqrt(np.diag(expected[1]))).all()
        assert_allclose(np.diag(found[1]), np.diag(expected[1]), rtol=0.3)
    assert on_the_kink


@pytest.mark.parametrize(
    ("f", "x", "options"),
    [
        (lambda x, a: a * x, T, {"max_nfev": 1e5, "method": "trf"}),
        (lambda x, a: a * x.day.values, pd.date_range("2026-01-01", periods=20), {}),
        (lambda x, a: a * (x == "a"), pd.Series(["a", "b"] * 10), {}),
        (lambda x, a: a * np.nan_to_num(x), np.where(T > 1, T, np.nan), {"check_finite": False}),
    ],
)
def test_more_that_scipy_takes(f, x, options):
    assert_allclose(
        curve_fit(f, x, Y, **options)[0], optimize.curve_fit(f, x, Y, **options)[0], 1e-6
    )


def test_a_robust_loss_converts_the_unit_of_sigma():
    found = curve_fit(decay, T, Y * u.m, sigma=5 * u.cm, loss="huber")
    assert_allclose(found[0], curve_fit(decay, T, Y, sigma=0.05, loss="huber")[0])
