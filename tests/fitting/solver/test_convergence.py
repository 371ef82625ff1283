"""Points with no slope that are no minima, and starts from which a plain descent gets lost."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import optimize

import jaxrig
from jaxrig import FitStatus
from jaxrig._fitting.problems import blocks

pytestmark = pytest.mark.slow

X = np.linspace(-5, 5, 41)
NOISE = np.random.default_rng(0).normal(0, 0.02, (300, 41))
FREE = [-np.inf, -np.inf], np.inf
POSITIVE = [-np.inf, 0], np.inf


def by_variance(p, x, xp=jnp):
    return p[0] / xp.sqrt(1 + p[1]) * xp.exp(-(x**2) / (2 + 2 * p[1]))


def by_width(p, x):
    return by_variance([p[0], p[1] ** 2], x)


def least_squares(model, y, start, bounds=(-np.inf, np.inf)):
    """The parameters and chi-squared."""
    found = optimize.least_squares(
        lambda p: (model(p, X, np) - y) / 0.02, start, bounds=bounds, ftol=1e-14, xtol=1e-14
    )
    return found.x, 2 * found.cost


@pytest.mark.parametrize("bounds", [FREE, POSITIVE], ids=["free", "bounded"])
@pytest.mark.parametrize("start", [0, 1e-9, 3])
@pytest.mark.parametrize("variance", [0.64, -0.1], ids=["resolved", "best at 0"])
def test_a_width_that_enters_as_a_square(variance, start, bounds):
    y = by_variance([1, variance], X, np) + NOISE[0]
    found = jaxrig.fit(by_width, X, y, [1, start], sigma=0.02, bounds=bounds)
    params, deviance = least_squares(by_variance, y, [1, 1], POSITIVE)
    assert found.converged
    assert_allclose([found.params[0], found.params[1] ** 2], params, atol=1e-5)
    assert_allclose(found.deviance, deviance, atol=1e-3)
    assert 0.01 < found.stderr[1] < 0.1


def test_it_does_so_in_blocks_too(monkeypatch):
    monkeypatch.setattr(blocks, "_MIN_POINTS", 0)
    y = by_variance([1, 0.64], X, np) + NOISE[0]
    found = jaxrig.fit(by_width, X, y, [1, 0], sigma=0.02)
    assert_allclose(found.deviance, least_squares(by_variance, y, [1, 1])[1])


def test_refits_leave_a_width_of_zero():
    y = by_variance([1, -0.02], X, np) + NOISE[0]
    width, variance = (
        jaxrig.fit(model, X, y, [1, 0.5], sigma=0.02, bounds=POSITIVE)
        for model in (by_width, by_variance)
    )
    assert width.params[1] == 0
    assert_allclose(width.profile(0, 0.95), variance.profile(0, 0.95), rtol=1e-5)
    widths, variances = (fit.bootstrap(50, key=0).replicates[:, 1] for fit in (width, variance))
    assert np.count_nonzero(variances) > 15
    assert_allclose(widths**2, variances, atol=1e-4)


def one_line(p, x, xp=jnp):
    return p[0] * xp.exp(-((x - p[1]) ** 2))


@pytest.mark.parametrize("count", [2, 256], ids=["orthogonalised", "normal equations"])
def test_a_start_midway_between_two_equal_lines(count):
    """Every other start is the saddle itself, and the last two have it on a bound."""
    y = one_line([1, 2], X, np) + one_line([1, -2], X, np)
    saddle = np.linalg.lstsq(one_line([1, 0], X, np)[:, None], y)[0][0]
    starts = np.resize([[1, 0], [saddle, 0]], (count + 2, 2))
    lower, upper = np.full(starts.shape, -np.inf), np.full(starts.shape, np.inf)
    lower[-1, 1] = upper[-2, 1] = 0
    given = {"sigma": 0.02, "bounds": (lower, upper), "per_set": ("p0", "bounds")}
    fits = jaxrig.fit_many(one_line, X, [y] * len(starts), starts, **given)
    assert_allclose(fits.deviance, least_squares(one_line, y, [1, 1])[1])


def two_decays(p, x, xp=jnp):
    return p[0] * xp.exp(-(x + 5) / p[1]) + p[2] * xp.exp(-(x + 5) / p[3])


def test_two_parts_that_start_alike_come_apart():
    y = two_decays([2, 0.5, 1, 4], X, np) + NOISE[0]
    found = jaxrig.fit(two_decays, X, y, np.ones(4), sigma=0.02)
    assert_allclose(found.deviance, least_squares(two_decays, y, [2, 0.5, 1, 4])[1])


@pytest.mark.parametrize("sign", [1, -1])
def test_a_product_of_two_parameters_that_start_at_zero(sign):
    def growth(p, x, xp=jnp):
        return p[0] - p[1] * xp.expm1(-p[2] * (x + 5))

    y, bounds = growth([1, 2 * sign, 0.3], X, np) + NOISE[0], ([0, -np.inf, 0], np.inf)
    found = jaxrig.fit(growth, X, y, [0, 0, 0], sigma=0.02, bounds=bounds)
    assert_allclose(found.deviance, least_squares(growth, y, [1, 2 * sign, 0.3])[1])


def peak(p, x, xp=jnp):
    return p[0] * xp.exp(-0.5 * ((x - p[1]) / p[2]) ** 2) + p[3]


@pytest.mark.parametrize("origin", [0, 2460000.5])
def test_a_peak_is_found_after_its_height_has_met_its_bound(origin):
    y = peak([1, 0.5, 0.4, 1], X, np) + NOISE[0]
    starts = [[1, origin + place, 0.3, 1] for place in np.linspace(-5, 5, 21)]
    bounds = [0, -np.inf, 0.1, -np.inf], np.inf
    fits = jaxrig.fit_many(
        peak, origin + X, [y] * 21, starts, sigma=0.02, bounds=bounds, per_set="p0"
    )
    lowest = least_squares(peak, y, [1, 0.5, 0.4, 1])[1]
    assert_allclose(fits.deviance, lowest)


def test_so_is_one_in_an_unbinned_fit_whose_deviance_is_zero_without_it():
    random = np.random.default_rng(0)
    events = np.append(random.random(300), random.normal(0.3, 0.03, 200))

    def nll(p):
        return -jnp.log(p[0] * jax.scipy.stats.norm.pdf(events, p[1], 0.03) + 1 - p[0]).sum()

    found = jaxrig.minimize(nll, [0.3, 0.8], bounds=(0, 1))
    assert_allclose(found.params, [0.4, 0.3], atol=0.03)


@pytest.mark.parametrize("size", [3e-30, 3e-15, 3e5, 3e15, 3e30])
def test_data_of_any_size_are_fitted_from_ones(size):
    y = peak([1, 0.5, 1.4, 0.3], X, np) + NOISE[0]
    found = jaxrig.fit(peak, X, size * y, np.ones(4))
    expected = least_squares(peak, y, np.ones(4))[0]
    assert_allclose(abs(found.params), expected * [size, 1, 1, size], rtol=1e-6)


def test_a_position_that_is_a_step_stays_undetermined():
    with pytest.warns(jaxrig.JaxrigWarning, match="SINGULAR"):
        found = jaxrig.fit(lambda p, x: p[0] * (x > p[1]), X, (X > 1.1) + NOISE[0], [1, 1.1])
    assert found.status == FitStatus.SINGULAR


def test_a_whole_analysis_promotes_no_ranks_and_the_model_may_not():
    y = np.random.default_rng(0).poisson(peak([30, 0.5, 1.4, 5], X, np), (256, 41))
    given = {"likelihood": "poisson", "bounds": (-9, None), "mask": X < 4, "fixed": 2}
    with jax.numpy_rank_promotion("raise"):
        fits = jaxrig.fit_many(peak, X, y, [20, 0, 1.4, 3], **given)
        best = jaxrig.fit(peak, X, y[0], [20, 0, 1.4, 3], **given)
        low, high = best.band(np.array([0.5]))
        ends = best.profile(lambda p: peak(p, 0.5))
        lowest = jaxrig.minimize(lambda p: jnp.sum((p - 1) ** 2), [0, 0])
        with pytest.raises(ValueError, match="rank_promotion"):
            jaxrig.fit(lambda p, x: jnp.sum(x[:, None] * p, axis=1), X, y[0], [0, 0])
    assert_allclose(fits.params[0], best.params, rtol=1e-6)
    assert_allclose(ends, [low[0], high[0]], rtol=0.01)
    assert_allclose(lowest.params, 1)
