"""Errors, bands and profiles where a mean reaches the end of its range or parameters are collinear."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
from numpy.testing import assert_allclose
from scipy import optimize, stats

import jaxrig
from jaxrig import FitStatus
from jaxrig.likelihoods import PGStat, WStat

from helpers import allows_failed_fits

pytestmark = pytest.mark.slow

EDGES = np.linspace(0, 100, 101)
COUNTS = np.histogram(np.random.default_rng(0).exponential(2, 2000), EDGES)[0]
DATE, SINCE = 2460000.5, np.linspace(0, 0.02, 50)
Y = 2 + 50 * SINCE + 0.1 * np.random.default_rng(0).standard_t(3, 50)


def lifetime(p, edges):
    """Past 75 the mean rounds to 0, and its slope does not."""
    return p[0] * jnp.diff(1 - jnp.exp(-edges / p[1]))


def line(p, t):
    return p[0] + p[1] * t


def lifetime_errors(n, life):
    """From the Fisher information, in a form that does not round."""
    logs = [np.full(100, 1 / n), (EDGES[:-1] - 1 / np.expm1(1 / life)) / life**2]
    mean = -n * np.exp(-EDGES[:-1] / life) * np.expm1(-1 / life)
    return np.diag(np.linalg.inv(logs * mean @ np.transpose(logs))) ** 0.5


@pytest.mark.parametrize(
    "likelihood",
    ["poisson", WStat(0, 1e-9), PGStat(0, 0, 1), lambda mean, p: dist.Poisson(mean)],
    ids=["Poisson", "W-stat", "PG-stat", "a distribution"],
)
def test_an_empty_tail_adds_nothing_to_the_information(likelihood):
    found = jaxrig.fit(lifetime, EDGES, COUNTS, [1500, 2.5], likelihood=likelihood)
    assert_allclose(found.stderr, lifetime_errors(*np.asarray(found.params)), rtol=1e-5)


def test_nor_does_a_mean_whose_square_underflows():
    x = np.linspace(0, 30, 61)
    counts = np.random.default_rng(0).poisson(100 * np.exp(-(x**2) / 2))
    own, named = (
        jaxrig.fit(lambda p, x: p * jnp.exp(-(x**2) / 2), x, counts, 90, likelihood=likelihood)
        for likelihood in (lambda mean, p: dist.Poisson(mean), "poisson")
    )
    assert_allclose([own.stderr, named.stderr], named.params / counts.sum() ** 0.5)


def test_nor_does_it_by_the_normal_equations():
    fits = jaxrig.fit_many(lifetime, EDGES, [COUNTS] * 256, [1500, 2.5], likelihood="poisson")
    assert_allclose(fits.stderr[0], lifetime_errors(*np.asarray(fits.params[0])), rtol=1e-5)


def test_a_mean_that_an_fft_leaves_below_zero_is_zero():
    def blurred(p, edges):
        return jnp.fft.irfft(jnp.fft.rfft(lifetime(p, edges)))

    assert blurred([1500, 2.5], EDGES).min() < 0
    found = jaxrig.fit(blurred, EDGES, COUNTS, [1500, 2.5], likelihood="poisson")
    assert_allclose(found.stderr, lifetime_errors(*np.asarray(found.params)), rtol=1e-3)


def test_a_probability_that_rounds_to_one_adds_nothing():
    dose = np.linspace(0, 20, 1000)
    y = np.random.default_rng(1).random(1000) < stats.norm.cdf(dose, 5)
    found = jaxrig.fit(
        lambda p, x: jax.scipy.stats.norm.cdf(x, p[0], p[1]),
        dose,
        y,
        [4, 2],
        likelihood="bernoulli",
    )
    z = (dose - found.params[0]) / found.params[1]
    weights = np.exp(2 * stats.norm.logpdf(z) - stats.norm.logcdf(z) - stats.norm.logsf(z))
    slopes = np.array([np.ones(1000), z]) / found.params[1]
    assert_allclose(found.covariance, np.linalg.inv(slopes * weights @ slopes.T), rtol=1e-5)


def test_a_background_of_zero_has_an_error_of_the_size_of_its_upper_limit():
    found = jaxrig.fit(
        lambda p, edges: lifetime(p, edges) + p[2],
        *(EDGES, COUNTS, [1500, 2.5, 1]),
        likelihood="poisson",
        bounds=(0, None),
    )
    assert found.params[2] == 0
    assert 0.3 < found.stderr[2] / found.profile(2)[1] < 3


def test_a_line_through_julian_dates_has_its_textbook_intervals(tmp_path):
    found = jaxrig.fit(line, DATE + SINCE, Y, [0, 0], sigma=0.1)
    centred = SINCE - SINCE.mean()
    errors = 0.1 * np.sqrt(1 / 50 + centred**2 / np.sum(centred**2))
    found.save(tmp_path / "line")
    for fit in found, jaxrig.load(tmp_path / "line", model=line):
        assert_allclose(np.diff(fit.band(), axis=0)[0] / 2, errors, rtol=1e-5)
    value, error = jaxrig.load(tmp_path / "line").derive(lambda p: line(p, DATE))
    assert_allclose(error, errors[0], rtol=1e-5)
    assert_allclose(
        (np.array(found.profile(lambda p: line(p, DATE))) - value) / error, [-1, 1], 0.02
    )
    edge = found.contour(0, 1, 0.9, 9)
    rises = np.sum((line(edge.T[..., None], DATE + SINCE) - Y) ** 2, axis=1) / 0.01 - found.deviance
    assert_allclose(rises, stats.chi2.ppf(0.9, 2), rtol=1e-3)


def student_nll(p, t):
    return -jnp.sum(jax.scipy.stats.t.logpdf(Y, 3, line(p, t), 0.1))


def with_only_a_reverse_derivative(p, t):
    identity = jax.custom_vjp(lambda x: x)
    identity.defvjp(lambda x: (x, None), lambda _, g: (g,))
    return line(identity(p), t)


def student(mean, p):
    return dist.StudentT(3, mean, 0.1)


@pytest.mark.parametrize(
    "fit",
    [
        lambda t: jaxrig.fit(line, t, Y, [2, 0], likelihood=student),
        lambda t: jaxrig.fit(with_only_a_reverse_derivative, t, Y, [2, 0], likelihood=student),
        lambda t: jaxrig.minimize(student_nll, [2, 0], args=(t,)),
    ],
    ids=["a distribution", "by differences", "minimize"],
)
def test_a_hessian_bears_collinear_parameters(fit):
    def nll(p):
        return -stats.t.logpdf(Y, 3, p[0] + p[1] * SINCE, 0.1).sum()

    right = optimize.minimize(nll, [2, 50], method="Nelder-Mead", options={"xatol": 1e-8}).x
    z = (Y - line(right, SINCE)) / 0.1
    slopes = np.array([np.ones(50), SINCE]) / 0.1
    covariance = np.linalg.inv(slopes * 4 * (3 - z**2) / (3 + z**2) ** 2 @ slopes.T)
    value, error = fit(DATE + SINCE).derive(lambda p: jnp.array([line(p, DATE), p[1]]))
    assert_allclose(value, right, rtol=1e-4)
    assert_allclose(error, np.diag(covariance) ** 0.5, rtol=1e-3)


def test_a_level_valley_that_bends_has_no_errors():
    with pytest.warns(jaxrig.JaxrigWarning, match="SINGULAR"):
        found = jaxrig.minimize(lambda p: student_nll([p[2], p[0] * p[1]], SINCE), [3, 5, 2])
    assert found.status == FitStatus.SINGULAR
    assert np.isinf(found.stderr).tolist() == [True, True, False]


def bump(p, x):
    return p[0] * jnp.exp(-0.5 * ((x - p[1]) / p[2]) ** 2) + p[3]


@pytest.mark.filterwarnings("ignore:Fitting in float32")
@pytest.mark.parametrize(("x64", "offset"), [(False, 0), (True, 1e10)])
def test_a_level_profile_reaches_the_bounds_where_floats_are_coarse(x64, offset):
    x = np.linspace(-5, 5, 41)
    bounds = [0, offset - 1, 0.3, -9], [9, offset + 1, 4, 9]
    with jax.enable_x64(x64):
        start = [1, offset + 0.3, 1, 1]
        absent = jaxrig.fit(bump, x + offset, 2 + x**2 / 20, start, sigma=1, bounds=bounds)
        assert_allclose(np.subtract(absent.profile(1), offset), (-1, 1), rtol=1e-5)
        assert_allclose(absent.profile(2), (0.3, 4), rtol=1e-5)


@allows_failed_fits
@pytest.mark.filterwarnings("ignore:Profiling .* met a lower deviance")
def test_the_area_of_an_absent_peak_has_a_finite_upper_limit():
    x, ys = np.linspace(-5, 5, 41), np.random.default_rng(0).normal(2, 1, (200, 41))
    bounds = [0, -5, 0.3, 0], [np.inf, 5, 4, np.inf]
    fits = jaxrig.fit_many(bump, x, ys, [1, 0, 1, 1], sigma=1, bounds=bounds)
    absent = fits[fits.converged & (fits.params[:, 0] == 0)]
    area = absent.profile(lambda p: p[0] * p[2], 0.9)[1]
    assert len(area) > 50
    assert np.sum(~((area > 0.1) & (area < 30))) <= 1  # a refit may jump between peaks of the noise


def test_weak_flares_converge_at_a_julian_date_as_they_do_at_zero():
    def flare(p, t):
        return p[0] * jnp.exp(-0.5 * ((t - p[1]) / 0.001) ** 2)

    def fits(date):
        bounds = [0, date - 0.01], [np.inf, date + 0.01]
        return jaxrig.fit_many(flare, date + t, ys, [1, date], sigma=1, bounds=bounds)

    t = np.linspace(-0.01, 0.01, 41)
    ys = np.random.default_rng(0).normal(flare([1, 0], t), 1, (250, 41))
    assert fits(0).converged.all()
    assert fits(2460000).converged.all()


@allows_failed_fits
def test_a_profile_that_is_open_on_one_side_keeps_its_other_end():
    x = np.linspace(0.2, 2, 8)
    ys = np.random.default_rng(0).normal(5 * x / (10 + x), 0.05, (40, 8))
    fits = jaxrig.fit_many(lambda p, x: p[0] * x / (p[1] + x), x, ys, [1, 1], sigma=0.05)
    is_kept = np.asarray(fits.converged & (fits.params[:, 1] > 0))
    fits, rise, expected = fits[is_kept], stats.chi2.ppf(0.95, 1), []
    for y, best, deviance in zip(
        ys[is_kept], fits.params[:, 1].tolist(), fits.deviance.tolist(), strict=True
    ):

        def excess(km, y=y, deviance=deviance):
            return np.linalg.lstsq((x / (km + x))[:, None], y)[1][0] / 0.05**2 - deviance - rise

        upper = optimize.brentq(excess, best, 1e9) if excess(1e9) > 0 else np.inf
        expected.append([optimize.brentq(excess, 0, best), upper])
    assert np.isinf(expected).sum() > 20
    for name in 1, lambda p: p[1]:
        assert_allclose(np.transpose(fits.profile(name, 0.95)), expected, rtol=1e-3)
