"""Single fits. Compiling is the cost, so tests share models and shapes."""

import json
import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from iminuit import Minuit
from matplotlib.figure import Figure
from numpy.testing import assert_allclose, assert_array_equal
from scipy import optimize, special, stats

import jaxrig
from jaxrig import FitStatus

from helpers import allows_failed_fits

T = np.linspace(0.25, 10, 40)
SIGMA = np.linspace(0.2, 0.1, 40)
Y = 3 * np.exp(-T / 2) + np.random.default_rng(0).normal(0, SIGMA)
START = {"height": 1.0, "life": 1.0}
ALL = np.ones(40, bool)


def decay(p, t):
    return p["height"] * jnp.exp(-t / p["life"])


def fit_decay(t=T, y=Y, p0=START, sigma=SIGMA, mask=ALL, bounds=(None, None), **options):
    return jaxrig.fit(decay, t, y, p0, sigma=sigma, mask=mask, bounds=bounds, **options)


def curve_fit(keep=ALL, **options):
    return optimize.curve_fit(
        lambda t, height, life: height * np.exp(-t / life),
        T[keep],
        Y[keep],
        [1, 1],
        SIGMA[keep],
        absolute_sigma=True,
        **dict.fromkeys(("xtol", "ftol", "gtol"), 1e-14) | options,
    )


def values(tree):
    return np.array(jax.tree.leaves(tree))


@pytest.mark.slow
def test_it_agrees_with_curve_fit():
    found, (params, covariance) = fit_decay(), curve_fit()
    assert (found.status, found.message, found.dof) == (FitStatus.CONVERGED, "Converged.", 38)
    assert_allclose(values(found.params), params, rtol=1e-7)
    assert_allclose(found.covariance, covariance, rtol=1e-5)
    assert_allclose(values(found.stderr), np.diag(covariance) ** 0.5, rtol=1e-5)
    assert_allclose(found.deviance, np.sum(((Y - params[0] * np.exp(-T / params[1])) / SIGMA) ** 2))


@given(st.integers(-30, 30), st.integers(-30, 30), st.integers(-8, 8))
def test_units_do_not_matter(flux, time, confidence):
    flux, time, confidence = 10.0**flux, 10.0**time, 10.0**confidence
    plain = fit_decay()
    scaled = fit_decay(
        T * time, Y * flux, {"height": flux, "life": time}, SIGMA * flux * confidence
    )
    assert scaled.steps == plain.steps
    assert_allclose(values(scaled.params) / [flux, time], values(plain.params), rtol=1e-10)
    assert_allclose(values(scaled.stderr) / [flux, time], values(plain.stderr) * confidence)


@pytest.mark.parametrize("height", [1e-12, 0, -5, 1e12])
def test_a_start_may_be_far_off(height):
    found = fit_decay(p0={"height": height, "life": 1})
    assert found.converged
    assert_allclose(values(found.params), curve_fit()[0], rtol=1e-6)


@pytest.mark.parametrize("junk", [np.nan, np.inf, -1e300, 0.0])
def test_a_masked_point_touches_nothing(junk):
    keep = np.arange(40) % 3 > 0
    t, y, sigma = (np.where(keep, column, junk) for column in (T, Y, SIGMA))
    found, (params, covariance) = fit_decay(t, y, sigma=sigma, mask=keep), curve_fit(keep)
    assert found.dof == keep.sum() - 2
    assert_allclose(values(found.params), params, rtol=1e-7)
    assert_allclose(found.covariance, covariance, rtol=1e-5)


def test_the_masks_of_masked_arrays_are_joined():
    t, y, sigma = (np.ma.array(c, mask=np.arange(40) == i) for i, c in enumerate((T, Y, SIGMA)))
    found = fit_decay(t, y, sigma=sigma, mask=np.arange(40) != 3)
    assert found.dof == 34
    assert_allclose(values(found.params), curve_fit(np.arange(40) > 3)[0], rtol=1e-7)


@pytest.mark.parametrize(
    "form",
    [
        list,
        tuple,
        jnp.asarray,
        lambda column: column.astype(">f8"),
        lambda column: pd.Series(column, index=np.arange(40)[::-1]),
        lambda column: pd.Series(column, dtype="Float64"),
    ],
)
def test_arrays_as_people_have_them(form):
    found = fit_decay(form(T), form(Y), {"height": 1, "life": np.int8(1)}, form(SIGMA), [1] * 40)
    assert_array_equal(values(found.params), values(fit_decay().params))


@pytest.mark.slow
def test_the_data_may_change_afterwards():
    y = Y.copy()
    found = fit_decay(y=y)
    y[:] = 0
    assert found.profile("life") == fit_decay().profile("life")


@pytest.mark.slow
@pytest.mark.parametrize(
    "bounds",
    [{"life": (None, 1.5)}, (None, {"life": 1.5}), ({"height": 0, "life": 0}, {1: 1.5})],
)
def test_a_fit_on_a_bound_has_converged(bounds):
    found = fit_decay(bounds=bounds)
    assert found.converged
    assert found.at_bound == {"height": False, "life": True}
    assert found.params["life"] == 1.5
    assert_allclose(values(found.params), curve_fit(bounds=(0, [9, 1.5]))[0], rtol=1e-7)
    assert "bound" in found.message
    assert "at bound" in repr(found)
    assert found.profile("life")[1] == 1.5


@pytest.mark.slow
def test_a_fixed_parameter_is_not_differentiated():
    def model(p, t):
        return p["terms"][0] * jnp.exp(-t / p["terms"][1]) + jnp.sqrt(p["floor"])

    found = jaxrig.fit(model, T, Y, {"terms": [1, 2], "floor": 0}, fixed=["floor", "terms[1]"])
    line = np.linalg.lstsq(np.exp(-T / 2)[:, None], Y)
    assert_allclose(found.params["terms"], [line[0][0], 2])
    error = np.sqrt(line[1][0] / 39 / np.sum(np.exp(-T)))
    assert_allclose(found.covariance, np.diag([error**2, 0, 0]))
    assert found.dof == 39
    assert found.to_dict()["fixed"] == ["terms[1]", "floor"]
    with pytest.raises(ValueError, match="is fixed"):
        found.profile("floor")
    with pytest.raises(ValueError, match=r"one element, such as 'terms\[0\]'"):
        found.profile("terms")


@pytest.mark.slow
@pytest.mark.parametrize("level", [0.6827, 0.9999])
def test_profiles_agree_with_minos(level):
    minuit = Minuit(
        lambda height, life: np.sum(((Y - height * np.exp(-T / life)) / SIGMA) ** 2), 3, 2
    )
    minuit.tol, minuit.strategy = 1e-6, 2
    minuit.migrad().minos(cl=level)
    for name, error in minuit.merrors.items():
        ends = np.subtract(fit_decay().profile(name, level), minuit.values[name])
        assert_allclose(ends, [error.lower, error.upper], rtol=2e-3)


def test_a_profile_that_never_rises_enough_is_open():
    faint = fit_decay(sigma=15 * SIGMA, bounds={"life": (0.01, None)})
    assert faint.profile("life", 0.999) == (0.01, np.inf)


@pytest.mark.parametrize(
    ("options", "status"),
    [
        ({"max_steps": 2}, FitStatus.MAX_STEPS),
        ({"p0": {"height": 1, "life": -1e-9}}, FitStatus.BAD_START),
        ({"p0": {"height": 1, "life": 1e-9}}, FitStatus.SINGULAR),
        ({"t": np.ones(40)}, FitStatus.SINGULAR),
        ({"mask": np.arange(40) < 1}, FitStatus.TOO_FEW_POINTS),
        ({"sigma": SIGMA * 1e170}, FitStatus.UNDERFLOW),
        ({"mask": ~ALL}, FitStatus.TOO_FEW_POINTS),
    ],
)
@allows_failed_fits
def test_a_failure_is_a_status_even_under_debug_nans(options, status):
    with jaxrig.override(debug_nans=True, debug_infs=True):
        found = fit_decay(**options)
        assert found.status == status
        assert not found.converged
        assert status.message in repr(found)
        assert json.loads(json.dumps(found.to_dict(), allow_nan=False))["status"] == status
        with pytest.raises(ValueError, match="needs a fit that has converged"):
            found.profile("life")
    assert not np.isfinite(values(found.stderr)).any()


def test_a_warm_call_compiles_nothing(compilations):
    fit_decay().profile("height")
    compilations.clear()
    fit_decay(y=Y + 0.1, bounds=(0, 9), max_steps=99).profile("life", 0.9)
    assert not compilations


@pytest.mark.slow
def test_under_jit_bad_data_is_a_status():
    jitted = jax.jit(lambda y, start: jaxrig.fit(decay, T, y, start, sigma=SIGMA))
    found = jitted(Y, START)
    assert_allclose(values(found.params), curve_fit()[0], rtol=1e-7)
    assert "height" in repr(found)
    assert jitted(np.where(T > 9, np.nan, Y), START).status == FitStatus.BAD_DATA
    assert jitted(Y, START | {"life": np.nan}).status == FitStatus.OUT_OF_BOUNDS
    with pytest.raises(ValueError, match="leaves behind"):
        found.profile("life")
    assert "ShapeDtypeStruct" in repr(jax.eval_shape(jitted, Y, START))


@pytest.mark.slow
def test_float32_warns_and_works():
    with jaxrig.override(x64=False), pytest.warns(jaxrig.JaxrigWarning, match="float32"):
        found = jaxrig.fit(
            decay, T * 1e6, Y * 1e-15, {"height": 1e-15, "life": 1e6}, sigma=SIGMA * 1e-15
        )
    assert found.converged
    assert found.covariance.dtype == np.float32
    assert_allclose(values(found.params) / [1e-15, 1e6], curve_fit()[0], rtol=1e-4)
    assert_allclose(values(found.stderr) / [1e-15, 1e6], np.diag(curve_fit()[1]) ** 0.5, rtol=1e-3)
    assert found.to_dict()["settings"]["x64"] is False


def test_a_model_in_float32_warns():
    with pytest.warns(jaxrig.JaxrigWarning, match="model returns float32"):
        jax.eval_shape(lambda: jaxrig.fit(lambda p, t: (p * t).astype(np.float32), T, Y, 1.0))


@pytest.mark.slow
def test_integers_become_floats_unless_they_index():
    def dtype_seen(model):
        seen = []
        x = np.arange(40, dtype=">i2")
        jax.eval_shape(
            lambda: jaxrig.fit(lambda p, x: seen.append(x.dtype) or model(p, x), x, Y, [1, 2])
        )
        return seen[-1]

    assert dtype_seen(lambda p, x: p[0] * x**-2) == np.float64
    assert dtype_seen(lambda p, x: p[x % 2]) == np.int64


@pytest.mark.slow
@allows_failed_fits
def test_logistic_regression():
    def model(p, x):
        return getattr(jax.nn, x["link"])(x["design"] @ p)

    def fit(y):
        return jaxrig.fit(
            model, {"design": design, "link": "sigmoid"}, y, [0, 0, 0], likelihood="bernoulli"
        )

    random = np.random.default_rng(1)
    design = np.column_stack([np.ones(500), random.normal(size=500), np.arange(500) < 20])
    y = random.random(500) < special.expit(design @ [-1, 3, 0.5])
    root = optimize.root(
        lambda p: design.T @ (y - special.expit(design @ p)), np.zeros(3), tol=1e-13
    )
    chance, found = special.expit(design @ root.x), fit(y)
    assert_allclose(found.params, root.x, rtol=1e-7)
    information = design.T * chance * (1 - chance) @ design
    assert_allclose(found.covariance, np.linalg.inv(information), rtol=1e-6)
    assert_allclose(found.deviance, -2 * stats.bernoulli.logpmf(y, chance).sum())
    for separated in (design[:, 1] > 0, y | (design[:, 2] > 0), y & False):
        assert not fit(separated).converged
        assert "infinity" in fit(separated).message


def test_reports():
    with jaxrig.override(progress=False):
        found = fit_decay()
    record = json.loads(json.dumps(found.to_dict()))
    assert record["params"] == {name: float(value) for name, value in found.params.items()}
    assert (record["converged"], record["names"]) == (True, ["height", "life"])
    assert record["settings"]["progress"] is False
    assert record["versions"]["jax"] == jax.__version__
    assert f"{found.params['life']:.2f}      {found.stderr['life']:.2f}" in repr(found)
    assert "38 degrees of freedom" in found._repr_html_()
    assert jax.tree.structure(found) == jax.tree.structure(fit_decay())


@pytest.mark.slow
def test_the_plot_shows_the_points_that_count():
    found = fit_decay(T[::-1], Y[::-1], sigma=SIGMA[::-1], mask=T < 9.9)
    top, bottom = found.plot(Figure().subplots(2))
    mean = decay(found.params, T[1:])
    assert_allclose(top.lines[0].get_xydata().astype(float).T, [T[1:], Y[1:]])
    x, curve = top.lines[-1].get_data()
    assert (x.min(), x.max()) == (T[1:].min(), T[1:].max())
    assert_allclose(curve, decay(found.params, x))
    assert_allclose(bottom.lines[-1].get_ydata(), (Y[1:] - mean) / SIGMA[1:])


@pytest.mark.slow
def test_a_model_in_which_nothing_has_an_effect_is_no_fit():
    with pytest.warns(jaxrig.JaxrigWarning, match="SINGULAR"):
        found = jaxrig.fit(lambda p, t: p[0] * jnp.expm1(p[1] * t), 0 * T, Y, [0, 0], bounds=(0, 9))
    assert found.status == FitStatus.SINGULAR


def test_bounds_that_could_be_pairs_are_refused():
    with pytest.raises(ValueError, match="could be a pair for each"):
        jaxrig.fit(lambda p, t: p[0] + p[1] * t, T, Y, [0.5, 15], bounds=[[0, 10], [1, 20]])


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:Fitting in float32")
def test_without_x64_large_integers_do_not_wrap():
    times = np.arange(1, 41) * 10**9
    with jaxrig.override(x64=False):
        assert_allclose(
            jaxrig.fit(lambda p, t: p * t, times, 2e-9 * times, 1e-9).params, 2e-9, 1e-5
        )
        with pytest.warns(jaxrig.JaxrigWarning, match="float32"):
            found = jaxrig.bootstrap(jnp.mean, times, n=9, key=0)
        assert_allclose(found.estimate, times.mean(), 1e-5)


@pytest.mark.slow
def test_what_follows_from_a_fit_keeps_its_precision_and_can_be_pickled():
    best = fit_decay()
    with jaxrig.override(x64=False):
        refits = best.bootstrap(50, key=0)
        ends = best.profile("life"), refits.apply(lambda p: p["life"]).interval(method="bca")
    assert np.array(ends).dtype == refits.replicates["life"].dtype == np.float64
    assert pickle.loads(pickle.dumps(refits)).stderr == refits.stderr
