import functools
import json

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from iminuit import Minuit
from matplotlib.figure import Figure
from numpy.testing import assert_allclose, assert_array_equal
from scipy import optimize, special

import jaxrig
from jaxrig import FitStatus

from helpers import allows_failed_fits

pytestmark = pytest.mark.slow

SETS, POINTS = 12, 30
ENERGY = np.linspace(-8, 8, 64)
LIMITS = [0, -3, 0], [np.inf, 3, np.inf]


def decay(p, t):
    return p["height"] * jnp.exp(-t / p["life"])


def line(p, energy, xp=jnp):
    return p[0] * xp.exp(-0.5 * (energy - p[1]) ** 2) + p[2]


@pytest.fixture
def curves():
    """Each has its own times, errors, missing points, start and bounds."""
    random = np.random.default_rng(0)
    t, sigma = random.uniform(0, 10, (SETS, POINTS)), random.uniform(0.05, 0.2, (SETS, POINTS))
    y, mask = random.normal(3 * np.exp(-t / 2), sigma), random.random((SETS, POINTS)) < 0.8
    mask[:, 0] = True
    t[~mask] = y[~mask] = sigma[~mask] = np.nan
    return {
        "x": t,
        "ys": y,
        "sigma": sigma,
        "mask": mask,
        "p0": {"height": 1, "life": random.uniform(0.5, 1.5, SETS)},
        "bounds": {"life": (0, np.linspace(1.8, 4, SETS))},
        "per_set": ("x", "sigma", "mask", "p0", "bounds"),
    }


def test_light_curves_agree_with_a_loop_of_curve_fit(curves):
    fits = jaxrig.fit_many(decay, **curves)
    assert fits.converged.all()
    assert fits.at_bound["life"][0]
    assert_array_equal(fits.dof, curves["mask"].sum(1) - 2)
    for i, keep in enumerate(curves["mask"]):
        t, y, sigma = (curves[name][i, keep] for name in ("x", "ys", "sigma"))
        params, covariance = optimize.curve_fit(
            lambda t, height, life: height * np.exp(-t / life),
            *(t, y, [1, 1], sigma, True),
            bounds=(0, [np.inf, curves["bounds"]["life"][1][i]]),
            **dict.fromkeys(("xtol", "ftol", "gtol"), 1e-14),
        )
        assert_allclose(jax.tree.leaves(fits[i].params), params, rtol=1e-6)
        assert_allclose(fits.covariance[i], covariance, rtol=1e-5)


def test_lists_of_masked_arrays(curves):
    rows = {name: list(np.ma.masked_invalid(curves[name])) for name in ("x", "ys", "sigma")}
    fits = jaxrig.fit_many(decay, **curves | rows | {"mask": None})
    assert_array_equal(fits.deviance, jaxrig.fit_many(decay, **curves).deviance)


@allows_failed_fits
def test_a_bad_set_fails_alone_even_under_debug_nans(curves):
    clean = jaxrig.fit_many(decay, **curves)
    curves["ys"][1, 0], curves["x"][2, 0], curves["sigma"][3, 0] = np.nan, np.nan, 0
    curves["p0"]["life"][4], curves["mask"][5], curves["x"][6, 0] = 99, False, -1e9
    with jaxrig.override(debug_nans=True, debug_infs=True):
        fits = jaxrig.fit_many(decay, **curves)
        table, one = repr(fits), fits[1]
    names = ["BAD_DATA"] * 3 + ["OUT_OF_BOUNDS", "TOO_FEW_POINTS", "BAD_START"]
    assert [FitStatus(code).name for code in fits.status[1:7]] == names
    assert fits.message[1] == FitStatus.BAD_DATA.message
    assert one.message == f"{fits.message[1]} In this set, y[0] is nan."
    assert np.isnan(fits.params["height"][1:7]).all()
    assert_array_equal(fits[fits.converged].covariance, clean[fits.converged].covariance)
    assert "6 of 12 fits converged" in table
    assert "3 BAD_DATA, the first at index 1" in table
    assert json.loads(json.dumps(fits.to_dict(), allow_nan=False))["params"]["life"][1] is None
    assert [ax.get_xlabel() for ax in fits.plot(Figure().subplots(2))] == ["height", "life"]


def test_options_reach_map_and_a_warm_call_compiles_nothing(curves, tmp_path, capsys, compilations):
    first = jaxrig.fit_many(decay, **curves, checkpoint=tmp_path, progress="curves")
    assert "curves" in capsys.readouterr().err
    assert list(tmp_path.glob("chunk-*"))
    compilations.clear()
    again = jaxrig.fit_many(decay, **curves, checkpoint=tmp_path)
    assert_array_equal(again.covariance, first.covariance)
    with pytest.raises(jaxrig.CheckpointError):
        jaxrig.fit_many(decay, **curves | {"ys": curves["ys"] + 1}, checkpoint=tmp_path)
    assert not compilations
    with pytest.raises(ValueError, match=r"fits\[i\].bootstrap"):
        first.bootstrap(9, key=0)


def fit_lines(truth):
    counts = np.random.default_rng(1).poisson(line(truth, ENERGY, np), (1000, 64)).astype(">i2")
    return counts, jaxrig.fit_many(
        line, ENERGY, counts, [3, 0, 1], likelihood="poisson", bounds=LIMITS
    )


def deviance(p, counts):
    return 2 * special.kl_div(counts, line(p, ENERGY, np) + 1e-300).sum()


def test_poisson_profiles_agree_with_minos_and_cover():
    truth = [20, 0.3, 2]
    counts, fits = fit_lines(truth)
    assert fits.converged.all()
    low, high = fits.profile(0, 0.9)
    assert abs(np.mean((low < 20) & (high > 20)) - 0.9) < 0.025
    assert abs(np.mean(np.abs(fits.params[:, 1] - 0.3) < fits.stderr[:, 1]) - 0.6827) < 0.04
    for i in range(3):
        minuit = Minuit(
            functools.partial(deviance, counts=counts[i]), truth, name=("x0", "x1", "x2")
        )
        minuit.tol = 1e-6
        error = minuit.migrad().minos("x0", cl=0.9).merrors["x0"]
        assert_allclose(fits.deviance[i], minuit.fval, rtol=1e-9)
        ends = np.array([low[i], high[i]]) - minuit.values[0]
        assert_allclose(ends, [error.lower, error.upper], rtol=2e-3)
        slopes = optimize.approx_fprime(fits.params[i], line, 1e-7, ENERGY, np)
        information = slopes.T / line(np.asarray(fits.params[i]), ENERGY, np) @ slopes
        assert_allclose(np.diag(fits.covariance[i]), np.diag(np.linalg.inv(information)), rtol=1e-5)


@pytest.mark.parametrize("truth", [[5, 0, 0.03], [0, 0, 2]], ids=["empty bins", "no line"])
@allows_failed_fits
def test_few_counts_reach_their_minimum_on_a_bound_or_off_it(truth):
    counts, fits = fit_lines(truth)
    assert fits.converged.mean() > 0.99
    assert 0.1 < fits.at_bound.any(axis=1).mean() < 0.9
    for row, found in zip(counts[:25], fits, strict=False):
        bounds = list(zip(*LIMITS, strict=True))
        polished = optimize.minimize(deviance, found.params, (row,), "Nelder-Mead", bounds=bounds)
        assert found.deviance < polished.fun + 1e-7
        if found.params[0] == 0:
            assert "covariance is singular: p[1]" in found.message


@pytest.mark.slow
def test_many_fits_work_under_jit():
    x = np.arange(4.0)
    ys = np.outer([1, 2], x)

    def slopes(ys):
        fits = jaxrig.fit_many(lambda p, x: p * x, x, ys, 1.0, sigma=1.0)
        minima = jaxrig.minimize_many(lambda p, y: jnp.sum((y - p * x) ** 2), 1.0, ys)
        return fits.params, minima.params

    np.testing.assert_allclose(jax.jit(slopes)(ys), [[1, 2], [1, 2]])
