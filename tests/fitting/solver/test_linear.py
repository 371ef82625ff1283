"""Linear problems, whose answers are known exactly however ill-conditioned they are."""

import mpmath
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from scipy import optimize, stats

import jaxrig
from jaxrig import FitStatus

from helpers import allows_failed_fits

pytestmark = pytest.mark.slow

X = np.linspace(-1, 1, 40)
Y = 1 + 2 * X + np.random.default_rng(0).normal(0, 0.1, 40)


def linear(p, design):
    return design @ p


def fit_linear(design, y=Y, bounds=(None, None), start=(0, 0, 0), **options):
    return jaxrig.fit(linear, design, y, start, bounds=bounds, **options)


def exactly(design, y):
    with mpmath.workdps(80):
        a, b = mpmath.matrix(design.tolist()), mpmath.matrix(y.tolist())
        inverse = (a.T * a) ** -1
        params = inverse * a.T * b
        covariance = inverse * mpmath.norm(b - a * params) ** 2 / (a.rows - a.cols)
        return np.array(params.tolist(), float)[:, 0], np.array(covariance.tolist(), float)


def test_a_parabola_in_julian_dates():
    design = np.vander(59_000 + X, 3)
    assert np.linalg.cond(design / np.linalg.norm(design, axis=0)) > 1e10
    found, (params, covariance) = fit_linear(design), exactly(design, Y)
    assert found.converged
    assert_allclose(found.params, params, rtol=1e-4)
    assert_allclose(found.covariance, covariance, rtol=1e-4)


@given(st.integers(0, 10**6))
def test_bounds_agree_with_scipy(seed):
    random = np.random.default_rng(seed)
    design = random.normal(size=(40, 3)) + random.normal(size=(40, 1)) * 10 ** random.uniform(-1, 3)
    y = design @ random.normal(0, 2, 3) + random.normal(size=40)
    bounds = np.array([-1, 0, -np.inf]), np.array([1, np.inf, 0.5])
    found, best = fit_linear(design, y, bounds), optimize.lsq_linear(design, y, bounds, "bvls")
    assert found.converged
    assert_allclose(found.params, best.x, atol=1e-6)
    assert list(found.at_bound) == list(best.active_mask != 0)


@pytest.mark.parametrize("params", [[0, 0, 0], [1, -2, 0], [1e-20, 1e-20, 1e-20]])
def test_exact_data(params):
    design = np.vander(X, 3)
    found = fit_linear(design, design @ params, start=(1, 1, 1))
    assert found.converged
    assert_allclose(found.params, params, rtol=1e-12, atol=1e-14 * max(params) + 1e-100)


@allows_failed_fits
def test_what_is_determined_keeps_its_error():
    found = fit_linear(np.column_stack([X, np.ones(40), X / 3]))
    params, covariance = exactly(np.vander(X, 2), Y)
    assert found.status == FitStatus.SINGULAR
    assert "Undetermined: p[0], p[2]." in found.message
    assert_allclose(found.params @ np.array([[1, 0], [0, 1], [1 / 3, 0]]), params)
    assert_allclose(found.stderr, [np.inf, np.sqrt(covariance[1, 1] * 38 / 37), np.inf])


def test_with_sigma_estimated_a_profile_is_students_interval():
    design = np.vander(X, 3)
    params, covariance = exactly(design, Y)
    expected = stats.t.interval(0.9, 37, params[-1], np.sqrt(covariance[-1, -1]))
    assert_allclose(fit_linear(design).profile(-1, level=0.9), expected, rtol=1e-7)


def test_many_parameters():
    random = np.random.default_rng(0)
    design, y = random.normal(size=(200, 30)), random.normal(size=200)
    found = jaxrig.fit(linear, design, y, np.zeros(30), sigma=1)
    assert_allclose(found.params, np.linalg.lstsq(design, y)[0], atol=1e-8)
    assert_allclose(found.covariance, np.linalg.inv(design.T @ design), atol=1e-14)
