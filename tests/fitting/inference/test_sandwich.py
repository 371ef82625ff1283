"""Huber-White errors, against statsmodels, and the p-value of a fit."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import statsmodels.api as sm
from numpy.testing import assert_allclose
from scipy import stats

import jaxrig

from helpers import allows_failed_fits

RANDOM = np.random.default_rng(0)
T = np.linspace(0, 2, 200)
DESIGN = sm.add_constant(T)
UNEQUAL = RANDOM.normal(1 + 2 * T, 0.1 + T**2)
OVERDISPERSED = RANDOM.negative_binomial(3, 3 / (3 + np.exp(1 + T)))
OUTCOMES = 1.0 * (RANDOM.random(len(T)) < stats.norm.cdf(T - 1))
LINKS = sm.families.links


def line(p, t):
    return p[0] + p[1] * t


def growth(p, t):
    return jnp.exp(line(p, t))


@pytest.mark.filterwarnings("ignore:The .* link function does not respect")
@pytest.mark.parametrize(
    ("model", "y", "given", "family"),
    [
        (line, UNEQUAL, {}, sm.families.Gaussian()),
        (line, UNEQUAL, {"sigma": 1 + T}, sm.families.Gaussian()),
        (growth, abs(UNEQUAL), {}, sm.families.Gaussian(LINKS.Log())),
        (growth, OVERDISPERSED, {"likelihood": "poisson"}, sm.families.Poisson()),
        (growth, 0.37 * OVERDISPERSED, {"likelihood": "poisson"}, sm.families.Poisson()),
        (line, OVERDISPERSED, {"likelihood": "poisson"}, sm.families.Poisson(LINKS.Identity())),
        (
            lambda p, t: jax.scipy.special.ndtr(line(p, t)),
            OUTCOMES,
            {"likelihood": "bernoulli"},
            sm.families.Binomial(LINKS.Probit()),
        ),
    ],
)
@pytest.mark.slow
def test_it_agrees_with_statsmodels(model, y, given, family):
    weights = given.get("sigma", np.ones(len(T))) ** -2
    peer = sm.GLM(y, DESIGN, family, var_weights=weights).fit(cov_type="HC0", tol=1e-13)
    best = jaxrig.fit(model, T, y, [0.5, 0.5], errors="sandwich", **given)
    assert_allclose(best.params, peer.params, rtol=1e-6)
    assert_allclose(best.covariance, peer.cov_params(), rtol=1e-5)
    assert_allclose(best.stderr, peer.bse, rtol=1e-5)
    assert_allclose(best.derive(lambda p: p[0] + p[1])[1], peer.cov_params().sum() ** 0.5, 1e-5)
    assert best.p_value is None
    assert "Huber-White" in str(best)


@pytest.mark.slow
def test_a_fixed_parameter_hides_no_covariance_of_an_orthogonal_design():
    t, y = np.arange(-3.0, 4), np.array([0.1, 0.2, 0.25, 1, 3, 0, 7])
    peer = sm.OLS(y, sm.add_constant(t)).fit(cov_type="HC0")
    best = jaxrig.fit(lambda p, t: line(p, t) + p[2], t, y, [0, 0, 0], fixed=2, errors="sandwich")
    assert_allclose(best.covariance, np.pad(peer.cov_params(), (0, 1)), rtol=1e-5)


@pytest.mark.parametrize("convert", [lambda x: x, float], ids=["traced", "black box"])
@pytest.mark.parametrize("likelihood", ["gaussian", "poisson"])
@pytest.mark.slow
def test_the_scale_of_the_weights_cancels(convert, likelihood):
    def errors(scale):
        def model(p, t):
            return scale * np.exp(convert(p[0]) + p[1] * t)

        given = {"sigma": 1} if likelihood == "gaussian" else {"likelihood": likelihood}
        return jaxrig.fit(
            model, T, scale * OVERDISPERSED, [1, 1], errors="sandwich", **given
        ).stderr

    assert_allclose(errors(1e-6), errors(1), rtol=1e-3)


@pytest.mark.slow
def test_julian_dates_masks_fixed_parameters_and_jit():
    kept = T < 1.7
    expected = sm.OLS(UNEQUAL[kept], DESIGN[kept]).fit(cov_type="HC0").bse[1]

    def error(y):
        given = {"mask": kept, "fixed": "b", "errors": "sandwich"}
        start = {"c": 0.0, "b": 5.0, "a": 1.0}
        return jaxrig.fit(lambda p, t: p["c"] + p["b"] + p["a"] * t, T + 2459000, y, start, **given)

    for found in error(np.where(kept, UNEQUAL, np.nan)), jax.jit(error)(UNEQUAL):
        assert_allclose(found.stderr["a"], expected, rtol=1e-4)
        assert found.stderr["b"] == 0


@allows_failed_fits
@pytest.mark.slow
def test_many_sets_groups_and_files(tmp_path):
    ys = np.stack([UNEQUAL, UNEQUAL[::-1], np.nan * T])
    expected = [sm.OLS(y, DESIGN).fit(cov_type="HC0").bse for y in ys[:2]] + [[np.nan] * 2]
    fits = jaxrig.fit_many(line, T, ys, [0, 0], errors="sandwich")
    assert_allclose(fits.stderr, expected, rtol=1e-6)
    labels = T > 0.7
    groups = jaxrig.fit_many(line, T, UNEQUAL, [0, 0], groups=labels, errors="sandwich")
    peer = sm.OLS(UNEQUAL[~labels], DESIGN[~labels]).fit(cov_type="HC0")
    assert_allclose(groups.stderr[0], peer.bse, rtol=1e-6)
    fits.save(tmp_path / "fits.npz")
    loaded = jaxrig.load(tmp_path / "fits.npz", model=line)
    assert_allclose(loaded.stderr, expected, rtol=1e-6)
    for follow in (
        loaded.profile,
        lambda: fits[0].contour(0, 1),
        lambda: fits[0].scan(0),
        lambda: fits[0].sample(key=0),
        lambda: fits[0].bootstrap(9, key=0),
        lambda: fits[0].likelihood_ratio(fits[0], 9, key=0),
    ):
        with pytest.raises(ValueError, match="sandwich"):
            follow()


@pytest.mark.slow
def test_a_peak_that_is_switched_off_leaves_the_other_errors():
    def model(p, t):
        return p[0] + p[1] * jnp.exp(-((t - p[2]) ** 2))

    y, bounds = 1 + (T - 1) ** 2, ([-9, 0, 0.9], [9, 9, 1.1])
    best = jaxrig.fit(model, T, y, [1, 1, 1], bounds=bounds, errors="sandwich")
    assert (best.params[1], best.stderr[2]) == (0, np.inf)
    assert 0 < best.stderr[0] < 1


def test_bad_input():
    with pytest.raises(ValueError, match="Did you mean 'sandwich'"):
        jaxrig.fit(line, T, UNEQUAL, [0, 0], errors="sandwhich")
    with pytest.raises(ValueError, match="independent"):
        jaxrig.fit(line, T, UNEQUAL, [0, 0], sigma=np.eye(len(T)), errors="sandwich")


@pytest.mark.slow
def test_the_p_value_of_chi_squared():
    best = jaxrig.fit(line, T, UNEQUAL, [0, 0], sigma=0.1 + T**2)
    assert_allclose(best.p_value, stats.chi2.sf(best.deviance, len(T) - 2))
    traced = jax.jit(lambda y: jaxrig.fit(line, T, y, [0, 0], sigma=0.1 + T**2).p_value)(UNEQUAL)
    assert_allclose(traced, best.p_value)


@pytest.mark.slow
def test_there_is_none_where_the_deviance_is_not_chi_squared():
    assert jaxrig.fit(line, T, UNEQUAL, [0, 0]).p_value is None
    assert jaxrig.fit(line, T[:2], UNEQUAL[:2], [0, 0], sigma=1).p_value is None
    assert jaxrig.fit(line, T, OUTCOMES, [0.3, 0.1], likelihood="bernoulli").p_value is None
    assert jaxrig.fit(line, T, OUTCOMES, [0.3, 0.1], likelihood="poisson").p_value is None
    assert jaxrig.minimize(lambda p: p**2, 1).p_value is None


@pytest.mark.parametrize("rate", [7, 100])
def test_that_of_counts_is_about_uniform_wherever_it_is_given(rate, tmp_path):
    counts = np.random.default_rng(1).poisson(rate, (2000, 40))
    counts[0] //= rate
    fits = jaxrig.fit_many(lambda p, x: p, None, counts, 1, likelihood="poisson")
    assert np.isnan(fits.p_value[0])
    assert stats.kstest(fits.p_value[1:], "uniform").statistic < 0.08
    fits.save(tmp_path / "fits.npz")
    loaded = jaxrig.load(tmp_path / "fits.npz")
    assert (loaded[0].p_value, loaded[1].p_value) == (None, fits.p_value[1])
