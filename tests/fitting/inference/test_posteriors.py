"""`Fit.sample` against posteriors that are known exactly."""

import pickle

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
import scipy.stats

import jaxrig

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:.* ended in a divergence")]

X = np.linspace(0, 3, 12)
Y = np.random.default_rng(0).normal(1 + 2 * X, 0.3)
START = {"slope": 1.0, "offset": 0.0}


def line(p, x):
    return p["offset"] + p["slope"] * x


def assert_follows(draws, exact):
    levels = np.array([0.05, 0.25, 0.5, 0.75, 0.95])
    np.testing.assert_allclose(exact.cdf(np.quantile(draws, levels)), levels, atol=0.025)


def drawn(best, priors=None):
    return best.sample(priors, key=0, draws=4000)


@pytest.mark.parametrize("origin", [0, 2_460_000.5])
def test_a_line_has_the_normal_of_least_squares(origin):
    posterior = drawn(jaxrig.fit(line, X + origin, Y, START, sigma=0.3))
    (slope, offset), covariance = np.polyfit(X, Y, 1, w=np.full(12, 1 / 0.3), cov="unscaled")
    assert posterior.latent == ("slope", "offset")
    assert posterior.warnings == ()
    assert_follows(posterior.samples["slope"], scipy.stats.norm(slope, covariance[0, 0] ** 0.5))
    at_origin = line(posterior.samples, origin)
    assert_follows(at_origin, scipy.stats.norm(offset, covariance[1, 1] ** 0.5))


def test_an_estimated_sigma_is_sampled_and_gives_students_t():
    posterior, exact = drawn(jaxrig.fit(line, X, Y, START)), scipy.stats.linregress(X, Y)
    assert_follows(posterior.samples["slope"], scipy.stats.t(10, exact.slope, exact.stderr))
    squares = np.sum((Y - exact.intercept - exact.slope * X) ** 2)
    assert_follows(squares / posterior.samples["sigma"] ** 2, scipy.stats.chi2(10))
    means = line({k: x[..., None] for k, x in posterior.samples.items()}, X)
    expected = scipy.stats.norm(means, posterior.samples["sigma"][..., None]).logpdf(Y)
    (pointwise,) = posterior.log_likelihood().values()
    np.testing.assert_allclose(pointwise - expected, np.log(2 * np.pi) / 2)


def test_sigma_takes_a_prior():
    best = jaxrig.fit(line, X, Y, START)
    sigma = drawn(best, {"sigma": dist.Uniform(1, 1.001)}).samples["sigma"]
    assert 1 < sigma.min() < sigma.max() < 1.001


@pytest.mark.parametrize(
    ("counts", "prior", "shape", "rate"),
    [([3, 0, 2], None, 6, 3), ([3, 0, 2], dist.Gamma(2.0, 4.0), 7, 7), ([0, 0, 0], None, 1, 3)],
)
def test_a_rate_has_its_gamma_even_from_a_bound(counts, prior, shape, rate):
    best = jaxrig.fit(lambda p, x: p, None, counts, 1.0, likelihood="poisson", bounds=(0, None))
    posterior = drawn(best, prior and {"p": prior})
    assert_follows(posterior.samples["p"], scipy.stats.gamma(shape, scale=1 / rate))


def test_each_element_keeps_its_own_bounds_prior_or_fixed_value():
    bounds = [0, -np.inf, -np.inf, -1, -np.inf], [np.inf, 0.5, np.inf, 1, np.inf]
    best = jaxrig.fit(
        lambda p, x: p, None, np.zeros(5), [1, 0, 7, 0, 0], sigma=1, bounds=bounds, fixed=2
    )
    found = drawn(best, {4: dist.Normal(2, 1)}).samples
    for i in (0, 1, 3):
        assert_follows(found[f"p[{i}]"], scipy.stats.truncnorm(bounds[0][i], bounds[1][i]))
    assert_follows(found["p"][..., 4], scipy.stats.norm(1, 0.5**0.5))
    assert (found["p"][..., 2] == 7).all()


def test_an_array_is_one_site_and_takes_a_joint_prior():
    best = jaxrig.fit(lambda p, x: p["w"], None, [1.0, 1.0], {"w": np.zeros(2)}, sigma=1)
    covariance = np.array([[1, 0.9], [0.9, 1]])
    w = drawn(best, {"w": dist.MultivariateNormal(np.zeros(2), covariance)}).samples["w"]
    exact = np.linalg.inv(np.eye(2) + np.linalg.inv(covariance))
    np.testing.assert_allclose(np.cov(w.reshape(-1, 2).T), exact, atol=0.03)


def test_minimize_samples_any_log_density():
    best = jaxrig.minimize(
        lambda p, shape: p["x"] - (shape - 1) * jnp.log(p["x"]),
        {"x": 1.0},
        args=(2.5,),
        bounds=(0, None),
    )
    posterior = drawn(best)
    assert_follows(posterior.samples["x"], scipy.stats.gamma(2.5))
    longer, unpickled = (x.extend(100) for x in (posterior, pickle.loads(pickle.dumps(posterior))))
    assert longer.draws == posterior.draws + 100
    (terms,), x = posterior.log_likelihood().values(), posterior.samples["x"]
    np.testing.assert_allclose(terms[..., 0], 1.5 * np.log(x) - x)
    np.testing.assert_array_equal(unpickled.samples["x"], longer.samples["x"])


@pytest.mark.parametrize("inputs", [(), (X,)])
def test_predicting_is_refused_with_what_to_do_instead(inputs):
    posterior = jaxrig.fit(line, X, Y, START, sigma=0.3).sample(key=0)
    with pytest.raises((TypeError, ValueError), match=r"Fit\.sample.*all your model at"):
        posterior.predict(*inputs, key=0)


def test_a_masked_nan_and_a_while_loop_do_not_spoil_the_gradient():
    def looped(p, x):
        return jax.lax.while_loop(lambda c: c[0] < 1, lambda c: (c[0] + 1, p + 0 * x), (0, x))[1]

    y = np.array([1.0, np.nan, 3.0])
    masked = jaxrig.fit(lambda p, x: p + 0 * x, y, y, 0.0, sigma=1, mask=np.isfinite(y))
    for best in (masked, jaxrig.fit(looped, np.zeros(2), y[::2], 0.0, sigma=1)):
        assert_follows(drawn(best).samples["p"], scipy.stats.norm(2, 0.5**0.5))


def test_empty_bins_in_which_the_mean_underflows_change_nothing():
    def peak(p, x):
        return p["height"] * jnp.exp(-0.5 * (x / p["width"]) ** 2)

    x, start = np.linspace(-40, 40, 161), {"height": 20.0, "width": 1.0}
    counts = np.random.default_rng(0).poisson(peak(start, x))
    near, whole = (
        drawn(jaxrig.fit(peak, x[kept], counts[kept], start, likelihood="poisson")).samples["width"]
        for kept in (abs(x) < 10, slice(None))
    )
    assert_follows(whole, scipy.stats.rv_histogram(np.histogram(near, 100), density=False))


def test_a_slope_of_zero_times_infinity_is_mended_as_in_the_fit():
    best = jaxrig.fit(lambda p, x: jnp.sqrt(p * x), [0, 1], [0.0, 20.0], 300, sigma=1)
    roots = np.sqrt(drawn(best).samples["p"])
    assert_follows(roots, scipy.stats.norm(20.05, 1))  # flat in p, so with a weight of its root


def test_bounds_that_are_very_far_away_cost_no_digits():
    bounds = {"offset": (-1e30, 1e30), "slope": (-1e20, None)}
    best = jaxrig.fit(line, X, Y, START, sigma=0.3, bounds=bounds)
    for name, draws in drawn(best).samples.items():
        assert_follows(draws, scipy.stats.norm(best.params[name], best.stderr[name]))


def test_a_prior_of_an_array_passes_over_its_fixed_elements():
    best = jaxrig.fit(lambda p, x: p, None, [0.0, 0.0], [-1.0, 1.0], sigma=1, fixed=0)
    assert_follows(
        drawn(best, {"p": dist.HalfNormal()}).samples["p[1]"], scipy.stats.halfnorm(0, 0.5**0.5)
    )


@pytest.mark.parametrize("is_masked", [False, True])
def test_many_parameters(is_masked):
    y, mask = np.r_[np.arange(20.0), np.nan if is_masked else 0], np.arange(21) < 20
    best = jaxrig.fit(lambda p, x: jnp.append(p, p[0]), None, y, np.zeros(20), sigma=1, mask=mask)
    assert_follows(best.sample(key=0).samples["p"] - y[:20], scipy.stats.norm())


def test_models_that_differ_only_in_their_code_or_captured_numbers_are_told_apart():
    one, two = jnp.array(1.0), jnp.array(2.0)
    for model, mean in (
        (lambda p, x: p * one + two, 2),
        (lambda p, x: p * two + one, 1.5),
        (lambda p, x: p * two - one, 2.5),
    ):
        draws = jaxrig.fit(model, None, [4.0], 0.0, sigma=0.01).sample(key=0).samples["p"]
        assert draws.mean() == pytest.approx(mean, abs=0.01)


def test_a_joint_fit_and_a_loaded_one(tmp_path):
    def model(p, x):
        return {"a": p["level"] + 0 * x["a"], "b": p["level"] + 0 * x["b"]}

    ys = {"a": np.array([1.0, 2.0]), "b": np.array([3.0, 6.0])}
    jaxrig.fit(model, ys, ys, {"level": 0.0}, sigma=2).save(tmp_path / "fit.npz")
    best = jaxrig.load(tmp_path / "fit.npz", model=model)
    assert_follows(drawn(best).samples["level"], scipy.stats.norm(3, 1))


@pytest.mark.filterwarnings("ignore::jaxrig.JaxrigWarning")
def test_a_flat_prior_under_a_likelihood_that_levels_off_is_refused():
    y = np.random.default_rng(0).normal(np.exp(-X / 20), 0.3)
    best = jaxrig.fit(lambda p, x: jnp.exp(-x / p), X, y, 5, sigma=0.3, bounds=(0, None))
    with pytest.raises(ValueError, match=r"ran off to infinity.*Give it a prior"):
        best.sample(key=0)
    assert best.sample({"p": dist.LogNormal(2, 1)}, key=0).samples["p"].max() < 1e4


@pytest.mark.filterwarnings("ignore:The fit failed with the status SINGULAR")
def test_an_undetermined_parameter_needs_a_prior():
    best = jaxrig.fit(lambda p, x: p["a"] + 0 * p["b"], None, [1.0, 2.0], {"a": 0, "b": 0}, sigma=1)
    with pytest.raises(ValueError, match="do not determine b"):
        best.sample(key=0)
    assert_follows(drawn(best, {"b": dist.Normal(5, 2)}).samples["b"], scipy.stats.norm(5, 2))


@pytest.mark.parametrize(
    ("priors", "kind", "words"),
    [
        ([dist.Normal()], TypeError, "must be a dict"),
        ({"slope": (0, 1)}, TypeError, "NumPyro distribution"),
        ({"slop": dist.Normal()}, ValueError, "Did you mean 'slope'"),
        ({"offset": dist.Normal()}, ValueError, "which is fixed"),
        ({"slope": dist.Normal(), 0: dist.Normal()}, ValueError, "twice"),
        ({"slope": dist.Normal().expand([2])}, ValueError, r"has shape \(2,\)"),
        ({"slope": dist.Poisson(1.0)}, ValueError, "only an interval"),
        ({"slope": dist.Uniform(-2, -1)}, ValueError, "no value within"),
    ],
)
def test_bad_priors(priors, kind, words):
    best = jaxrig.fit(line, X, Y, START, sigma=0.3, fixed="offset", bounds={"slope": (0, None)})
    with pytest.raises(kind, match=words):
        best.sample(priors, key=0)


def test_it_takes_one_fit_and_the_options_of_sample():
    fits = jaxrig.fit_many(line, X, [Y, Y + 1], START, sigma=0.3)
    with pytest.raises(ValueError, match=r"fits\[i\].sample"):
        fits.sample(key=0)
    with pytest.raises(TypeError, match="Did you mean 'draws'"):
        fits[1].sample(key=0, draw=5)
    assert fits[1].sample(key=0, chains=2, thin=2).samples["offset"].shape == (2, 500)
