"""Likelihoods beyond the three that have names, against statsmodels, SciPy and ELISA's figures."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
from numpy.testing import assert_allclose
from scipy import optimize, special, stats

import jaxrig
from jaxrig import FitStatus
from jaxrig._fitting.likelihoods.backgrounds import OverBackground
from jaxrig.likelihoods import Likelihood, PGStat, WStat

from helpers import allows_failed_fits

sm = pytest.importorskip("statsmodels.api")
pytestmark = pytest.mark.slow

X = np.linspace(0, 2, 60)
DESIGN = np.c_[np.ones_like(X), X]
Y = 1 + 2 * X + np.random.default_rng(0).normal(0, 0.3, X.size)
COVARIANCE = 0.09 * 0.7 ** np.abs(np.arange(60) - np.arange(60)[:, None])
START = {"a": 0.5, "b": 1.0}


def line(p, x):
    return p["a"] + p["b"] * x


def vector(tree):
    return np.array(jax.tree.leaves(tree))


def poisson_deviance(y, mean):
    return 2 * (mean - y + special.xlogy(y, y) - special.xlogy(y, mean))


@pytest.mark.parametrize("kind", [WStat, PGStat])
def test_the_background_is_profiled_as_a_search_finds_it(kind):
    random = np.random.default_rng(1)
    for y, measured in random.choice([0, 0, 1, 4, 60], (80, 2)):
        mean, ratio, error = random.choice([-0.5, 0, 0.2, 3, 90]), *random.uniform(0.1, 3, 2)

        def deviance(b, y=y, measured=measured, mean=mean, ratio=ratio, error=error):
            own = poisson_deviance(measured, b) if kind is WStat else ((b - measured) / error) ** 2
            return poisson_deviance(y, mean + ratio * b) + own

        limits = max(0, -mean / ratio) + 1e-13, 1000
        best = optimize.minimize_scalar(deviance, bounds=limits, options={"xatol": 1e-12})
        statistic = WStat(measured, ratio) if kind is WStat else PGStat(measured, error, ratio)
        assert_allclose(statistic.deviance(y, mean), best.fun, rtol=1e-6, atol=1e-5)


@pytest.mark.parametrize("kind", [WStat, PGStat])
def test_the_solver_follows_the_slope_of_the_statistic(kind):
    random = np.random.default_rng(2)
    y, measured = random.choice([0.0, 0, 1, 4, 60], (2, 200))
    mean, error = random.choice([-3, -0.5, 0.2, 3, 90], 200), random.uniform(0.1, 3, 200)
    statistic = WStat(measured, 1.2) if kind is WStat else PGStat(measured, error, 1.2)
    weigh, residuals = OverBackground(statistic).standardise(y, mean, 1e-9)
    rise = statistic.deviance(y, mean + 1e-6) - statistic.deviance(y, mean - 1e-6)
    assert_allclose(-2 * weigh(residuals), rise / 2e-6, rtol=1e-5, atol=1e-5)


def test_chandra_agrees_with_elisa(problems):
    data = problems.xray("chandra")
    best = jaxrig.fit(
        problems.absorbed_power_law,
        data,
        data["counts"],
        {"nH": 0.1, "index": 2.0, "norm": 1e-4},
        likelihood=WStat(data["background"], data["ratio"]),
        bounds=(0, None),
    )
    assert_allclose(best.deviance, 511.0546, atol=2e-4)
    assert_allclose(best.profile("index"), [1.84598, 2.02185], atol=2e-4)
    assert "W-stat 511.05" in repr(best)


def test_hxmt_agrees_with_elisa(problems):
    data = {name: problems.xray(f"hxmt_{name}") for name in ("me", "he")}

    def model(p, data):
        me, he = (problems.cut_off_power_law(p, data[name]) for name in ("me", "he"))
        return {"me": me, "he": p["cross"] * he}

    best = jaxrig.fit(
        model,
        data,
        {name: d["counts"] for name, d in data.items()},
        {"norm": 5.0, "index": 2.0, "cut": 300.0, "cross": 1.0},
        likelihood={
            k: PGStat(d["background"], d["background_error"], d["ratio"]) for k, d in data.items()
        },
        bounds={"cut": (1, 1e4)},
    )
    assert_allclose(best.deviance, 49.9582, atol=2e-4)
    assert_allclose(best.profile("cross"), [0.95956, 1.00069], atol=1e-4)
    assert_allclose(sum(best.deviances.values()), best.deviance)
    assert f"he: PG-stat {best.deviances['he']:.6g}" in repr(best)


@pytest.mark.parametrize("statistic", [WStat([400], 0.5), PGStat([400], 20, 0.5)])
def test_a_bootstrap_measures_the_background_again(statistic):
    best = jaxrig.fit(lambda p, x: p, None, [300], 1, likelihood=statistic)
    assert_allclose([best.params, best.stderr], [100, 20])
    assert_allclose(best.bootstrap(4000, key=0).stderr, 20, rtol=0.04)
    assert_allclose(best.simulate(4000, key=0).std(), 300**0.5, rtol=0.04)


@allows_failed_fits
def test_each_set_can_have_its_own_background():
    ys, backgrounds = np.array([[30], [50], [20]]), np.array([[8], [40], [-1]])
    fits = jaxrig.fit_many(
        lambda p, x: p, None, ys, 1, likelihood=WStat(backgrounds, 0.5), per_set="likelihood"
    )
    assert_allclose(fits.params[:2], [26, 30])
    assert fits.status[2] == FitStatus.BAD_DATA
    assert_allclose(fits[1].residuals, 0, atol=1e-6)


def test_a_negative_binomial_agrees_with_statsmodels():
    rate = np.exp(1 + X)
    y = np.random.default_rng(3).negative_binomial(3, 3 / (3 + rate))
    best = jaxrig.fit(
        lambda p, x: jnp.exp(line(p, x)),
        X,
        y,
        START | {"spread": 1.0},
        likelihood=lambda mean, p: dist.NegativeBinomial2(mean, 1 / p["spread"]),
        bounds={"spread": (0, None)},
    )
    want = sm.NegativeBinomial(y, DESIGN).fit([1, 1, 0.3], "newton", disp=0)
    assert_allclose(vector(best.params), want.params, rtol=1e-6)
    assert_allclose(vector(best.stderr), want.bse, rtol=1e-5)
    assert_allclose([best.aic, best.bic], [want.aic, want.bic])
    refits = best.bootstrap(400, key=0)
    assert (refits.failed, refits.p_value) == (0, None)
    assert_allclose(vector(refits.stderr), want.bse, rtol=0.2)


def test_a_distributions_simulated_counts_have_their_variance_at_high_rates():
    y = np.random.default_rng(0).poisson(1e8, 100)
    best = jaxrig.fit(
        lambda p, x: p * 1e8, None, y, 1.0, likelihood=lambda mean, p: dist.Poisson(mean)
    )
    assert np.var(best.simulate(200, key=0)) == pytest.approx(1e8, rel=0.03)


def robust(mean, p):
    return dist.StudentT(3, mean, p["scale"])


def test_a_robust_fit_takes_masked_nans_and_a_zero_dose():
    y = np.sqrt(3 * X) + 0.1 * np.random.default_rng(4).standard_t(3, X.size)
    kept = np.arange(60) % 7 != 3
    model, start = (lambda p, x: jnp.sqrt(p["d"] * x)), {"d": 1.0, "scale": 1.0}
    x, y_with_nans = np.where(kept, X, np.nan), np.where(kept, y, np.nan)
    best = jaxrig.fit(model, x, y_with_nans, start, likelihood=robust, mask=kept)

    def nll(p):
        return -stats.t.logpdf(y[kept], 3, np.sqrt(p[0] * X[kept]), p[1]).sum()

    want = optimize.minimize(nll, [3, 0.1], method="Nelder-Mead", options={"xatol": 1e-9})
    assert_allclose(vector(best.params), want.x, rtol=1e-6)
    hessian = sm.tools.numdiff.approx_hess(want.x, nll)
    assert_allclose(vector(best.stderr), np.diag(np.linalg.inv(hessian)) ** 0.5, rtol=1e-3)
    assert np.array_equal(np.isnan(best.residuals), ~kept)


class Squares(Likelihood):
    def __init__(self, sigma):
        self.sigma = sigma

    def deviance(self, y, mean):
        return ((y - mean) / self.sigma) ** 2


def test_a_class_of_ones_own_is_kept_as_it_was():
    own = Squares(np.full(60, 0.3))
    best, want = (
        jaxrig.fit(line, X, Y, START, likelihood=own),
        jaxrig.fit(line, X, Y, START, sigma=0.3),
    )
    own.sigma *= 2
    assert_allclose(best.covariance, want.covariance)
    assert_allclose(best.profile("b"), want.profile("b"))
    assert_allclose(best.residuals, want.residuals, atol=1e-7)
    assert_allclose(jaxrig.fit(line, X, Y, START, likelihood=own).covariance, 4 * want.covariance)
    with pytest.raises(ValueError, match=r"Squares cannot draw.*pairs"):
        best.bootstrap(9, key=0)
    pairs = (fit.bootstrap(9, key=0, method="pairs").replicates["b"] for fit in (best, want))
    assert_allclose(*pairs)


def test_a_model_with_only_a_reverse_derivative_takes_any_likelihood():
    identity = jax.custom_vjp(lambda x: x)
    identity.defvjp(lambda x: (x, None), lambda _, g: (g,))
    best = jaxrig.fit(lambda p, x: identity(line(p, x)), X, Y, START, likelihood=Squares(0.3))
    assert_allclose(best.covariance, 0.09 * np.linalg.inv(DESIGN.T @ DESIGN), rtol=1e-6)


@pytest.mark.parametrize("kept", [np.full(60, True), np.arange(60) % 5 > 0])
def test_a_covariance_agrees_with_generalised_least_squares(kept):
    best = jaxrig.fit(line, X, np.where(kept, Y, np.nan), START, sigma=COVARIANCE, mask=kept)
    want = sm.GLS(Y[kept], DESIGN[kept], COVARIANCE[kept][:, kept]).fit()
    assert_allclose(vector(best.params), want.params)
    assert_allclose(best.covariance, want.normalized_cov_params)
    assert_allclose([best.deviance, best.dof], [want.ssr, want.df_resid])
    drawn = np.asarray(best.simulate(20_000, key=0))[:, kept]
    assert_allclose(np.cov(drawn.T), COVARIANCE[kept][:, kept], atol=0.005)
    with pytest.raises(ValueError, match="cannot be resampled"):
        best.bootstrap(9, key=0, method="pairs")


@allows_failed_fits
def test_many_sets_with_their_own_covariances_or_masks():
    sigmas, masks = np.array([COVARIANCE, 4 * COVARIANCE, -COVARIANCE]), np.c_[[-1, 0.5, 1]] < X
    fits = jaxrig.fit_many(line, X, [Y] * 3, START, sigma=sigmas, per_set="sigma")
    assert_allclose(fits.covariance[1], 4 * fits.covariance[0])
    assert fits.status[2] == FitStatus.BAD_DATA
    fits = jaxrig.fit_many(line, X, [Y] * 3, START, sigma=COVARIANCE, mask=masks, per_set="mask")
    want = sm.GLS(Y[30:], DESIGN[30:], COVARIANCE[30:, 30:]).fit()
    assert_allclose(vector(fits[2].params), want.params)
    assert_allclose(np.nansum(fits[2].residuals ** 2), want.ssr)


def test_a_multivariate_distribution_is_one_observation():
    def correlated(mean, p):
        return dist.MultivariateNormal(mean, COVARIANCE)

    best = jaxrig.fit(line, X, Y, START, likelihood=correlated)
    want = sm.GLS(Y, DESIGN, COVARIANCE).fit()
    assert_allclose(best.covariance, want.normalized_cov_params)
    assert_allclose(
        best.deviance, -2 * stats.multivariate_normal(want.predict(), COVARIANCE).logpdf(Y)
    )
    assert best.simulate(2, key=0).shape == (2, 60)
    with pytest.raises(ValueError, match="none can be masked"):
        jaxrig.fit(line, X, Y, START, likelihood=correlated, mask=X > 0)


@pytest.mark.parametrize("sigma", [None, 0.1, 0.1 + 0.3j])
def test_complex_data_agree_with_scipy_on_both_parts(sigma):
    def impedance(p, w):
        return p[0] / (1 + 1j * w * p[1])

    y = impedance([5, 2], X) + np.random.default_rng(5).normal(0, 0.1, (60, 2)) @ [1, 1j]
    best = jaxrig.fit(impedance, X, y, [1, 1], sigma=sigma)
    errors = sigma and np.repeat([np.real(sigma), np.imag(sigma) or sigma], 60)
    want = optimize.curve_fit(
        lambda w, *p: np.r_[impedance(p, w).real, impedance(p, w).imag],
        *(X, np.r_[y.real, y.imag], [5, 2], errors, bool(sigma)),
    )
    assert_allclose(best.params, want[0], rtol=1e-6)
    assert_allclose(best.covariance, want[1], rtol=1e-4)
    assert best.dof == 118
    assert_allclose(best.predict(), impedance(np.asarray(best.params), X))
    assert best.simulate(3, key=0).dtype == complex
    assert_allclose(best.bootstrap(300, key=0, method="pairs").stderr, best.stderr, rtol=0.75)


def two_lines(p, x):
    return {"u": line(p, x[:20]), "v": line(p, x[20:]).reshape(4, 10)}


@pytest.mark.parametrize("sigma", [None, 0.3])
def test_a_joint_fit_of_two_halves_is_the_fit_of_the_whole(sigma):
    ys, kept = {"v": Y[20:].reshape(4, 10), "u": Y[:20]}, X > 0.2
    best = jaxrig.fit(two_lines, X, ys, START, sigma=sigma, mask={"u": kept[:20]})
    whole = jaxrig.fit(line, X, Y, START, sigma=sigma, mask=kept)
    assert_allclose(best.covariance, whole.covariance)
    assert_allclose(best.deviances["u"], np.nansum(whole.residuals[:20] ** 2))
    assert_allclose(best.residuals["v"].ravel(), whole.residuals[20:], atol=1e-9)
    fits = jaxrig.fit_many(
        two_lines, X, best.simulate(300, key=0), START, sigma=sigma, mask={"u": kept[:20]}
    )
    assert_allclose(fits.params["b"], best.bootstrap(300, key=0).replicates["b"], rtol=1e-6)
    assert_allclose(fits.deviances["u"] + fits.deviances["v"], fits.deviance)
    assert np.isfinite(best.bootstrap(99, key=0, method="pairs").interval(0.5, "bca")[0]["b"])


@pytest.mark.parametrize("own", [False, True])
def test_each_data_set_has_its_own_likelihood(own):
    counts = np.random.default_rng(6).poisson(1 + 2 * X[20:]).reshape(4, 10)
    best = jaxrig.fit(
        two_lines,
        X,
        {"u": Y[:20], "v": counts},
        START,
        likelihood={"u": Squares(0.3) if own else "gaussian", "v": "poisson"},
        sigma=None if own else {"u": 0.3},
    )

    def deviance(p):
        mean = DESIGN @ p
        return (((Y - mean)[:20] / 0.3) ** 2).sum() + poisson_deviance(
            counts.ravel(), mean[20:]
        ).sum()

    want = optimize.minimize(deviance, [1, 2], method="Nelder-Mead", options={"xatol": 1e-9})
    assert_allclose(vector(best.params), want.x, rtol=1e-6)
    assert_allclose(best.deviance, want.fun)


JOINT = {"model": two_lines, "y": {"u": Y[:20], "v": np.ones((4, 10))}}


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"sigma": np.ones((60, 60))}, "not symmetric and positive definite"),
        ({"sigma": np.tril(COVARIANCE)}, "not symmetric.*per_set"),
        ({"y": X, "likelihood": WStat(X, 0)}, r"likelihood.ratio is 0.0.*positive"),
        ({"y": X, "likelihood": WStat(X[1:], 1)}, r"likelihood.background has shape \(59,\)"),
        ({"y": X, "likelihood": PGStat(X, -X, 1)}, r"likelihood.error\[1\]"),
        ({"y": X + 1j, "likelihood": "poisson"}, "is complex"),
        ({"likelihood": WStat}, "an instance"),
        ({"likelihood": lambda mean, p: mean}, "must return a NumPyro distribution"),
        ({"likelihood": Squares(np.ones((2, 1)))}, "a value for each point"),
        ({"likelihood": Squares(1), "sigma": 1}, "Leave sigma out"),
        ({"sigma": {"u": 1}}, "sigma is a dict, but y is not"),
        ({"model": two_lines}, "model returned a dict"),
        (JOINT | {"model": line}, r"must be a dict of \['u', 'v'\]"),
        (JOINT | {"sigma": {"u": 1}}, r"y\['v'\] has no sigma"),
        (JOINT | {"sigma": {"uu": 1}}, "Did you mean 'u'"),
        (JOINT | {"likelihood": {"u": "poisson"}}, r"lacks \['v'\]"),
        (JOINT | {"likelihood": "bernoulli"}, r"y\['u'\]\[0\] is"),
    ],
)
def test_bad_arguments(changes, words):
    with pytest.raises((TypeError, ValueError), match=words):
        jaxrig.fit(**{"model": line, "x": X, "y": Y, "p0": START} | changes)


@allows_failed_fits
def test_data_outside_a_distributions_support_are_named():
    found = jaxrig.fit(
        line, X, [1] * 59 + [0.5], START, likelihood=lambda mean, p: dist.Poisson(mean)
    )
    assert found.status == FitStatus.BAD_START
    assert "y[59], which is 0.5" in found.message


def test_a_likelihood_ratio_looks_elsewhere_for_a_line_of_free_position():
    """Against a scan over positions, at each of which the fit is linear."""
    x = np.arange(120.0)

    def bump(p, x):
        return p["level"] + p["height"] * jnp.exp(-0.5 * ((x - p["centre"]) / 2) ** 2)

    shapes = np.exp(-0.5 * ((x - np.linspace(0, 119, 2400)[:, None]) / 2) ** 2)
    shapes -= shapes.mean(axis=1, keepdims=True)
    shapes /= np.linalg.norm(shapes, axis=1, keepdims=True)
    noise = np.random.default_rng(0).normal(size=(4000, 120))
    scanned = (noise @ shapes.T).max(axis=1) ** 2

    y = noise[0] + bump({"level": 5, "height": 1.5, "centre": 60}, x)
    start = {"level": 5, "height": 1, "centre": 60}
    bounds = {"height": (0, None), "centre": (0, 119)}
    best = jaxrig.fit(bump, x, y, start, sigma=1, bounds=bounds)
    null = jaxrig.fit(lambda p, x: p + 0 * x, x, y, 5, sigma=1)
    test = null.likelihood_ratio(best, 400, key=0)
    assert stats.ks_2samp(test.replicates, scanned).pvalue > 0.01
    assert abs(test.p_value - np.mean(scanned >= test.estimate)) < 0.06


def test_a_likelihood_ratio_follows_half_a_chi_squared_at_a_bound():
    y = np.random.default_rng(8).normal(0.1 * X, 1)
    null = jaxrig.fit(line, X, y, {"a": 0, "b": 0}, sigma=1, fixed="b")
    sloped = jaxrig.fit(line, X, y, START, sigma=1, bounds={"b": (0, None)})
    test = null.likelihood_ratio(sloped, 4000, key=0)
    assert_allclose(test.estimate, null.deviance - sloped.deviance)
    assert_allclose(np.mean(test.replicates > 2.71), stats.chi2.sf(2.71, 1) / 2, atol=0.01)
    assert_allclose(test.p_value, stats.chi2.sf(test.estimate, 1) / 2, atol=0.025)
    assert_allclose(np.mean(test.replicates == 0), 0.5, atol=0.03)
    assert test.replicates.min() == 0
    with pytest.raises(ValueError, match="differ in their data"):
        null.likelihood_ratio(jaxrig.fit(line, X, y, START, sigma=2), 9, key=0)
