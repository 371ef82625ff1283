"""Pointwise likelihoods, predictions and ArviZ, against SciPy and exact posteriors."""

import copy
import dataclasses
import functools
import pickle

import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
import scipy.stats

import jaxrig
from jaxrig._results.settings import provenance
from jaxrig._sampling.arguments import Call
from jaxrig._sampling.models import Snapshot
from jaxrig._sampling.stored_model import StoredModel

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::FutureWarning:arviz")]

X = np.linspace(0.1, 1, 20)
Y = np.random.default_rng(0).normal(2 * X, 0.5)
NOISE = [0.5]


def line(x, y=None):
    slope = numpyro.sample("slope", dist.Normal(0, 10))
    numpyro.factor("prior", -(slope**2) / 1000)
    with numpyro.plate("point", len(x)):
        mean = numpyro.deterministic("mean", slope * x)
        numpyro.sample("y", dist.Normal(mean, NOISE[0]), obs=y)


@pytest.fixture(scope="module")
def posterior():
    return jaxrig.sample(line, (X, Y), key=0)


def expected_log_likelihood(posterior):
    return scipy.stats.norm(posterior.samples["slope"][..., None] * X, 0.5).logpdf(Y)


def made_up(model, *args, **samples):
    """The posterior of a model that has not been run."""
    found = jaxrig.Posterior(samples, {}, tuple(samples), "NUTS", 0, provenance())
    now = Snapshot.of(Call(model, args, {}))
    return dataclasses.replace(
        found, _model=StoredModel.of(now, samples, None), _plates=now.sites.plates
    )


def test_the_log_likelihood_is_scipys(posterior):
    found = posterior.log_likelihood()
    assert list(found) == ["y"]
    np.testing.assert_allclose(found["y"], expected_log_likelihood(posterior), strict=True)


@pytest.mark.parametrize(
    ("args", "kwargs", "x"),
    [((), {}, X), ((X, Y), {}, X), (([5.0, 6.0],), {}, [5, 6]), ((), {"x": X[:3]}, X[:3])],
)
def test_predictions_scatter_about_each_draws_own_mean(posterior, args, kwargs, x):
    found = posterior.predict(*args, key=1, **kwargs)
    assert list(found) == ["y"]
    residuals = found["y"] - posterior.samples["slope"][..., None] * x
    assert residuals.shape == (4, 1000, len(x))
    assert scipy.stats.kstest(residuals.ravel(), scipy.stats.norm(0, 0.5).cdf).pvalue > 1e-3
    assert len(np.unique(residuals)) == residuals.size


def test_a_prediction_depends_on_its_key_and_can_be_of_any_site(posterior):
    first, same, other = (posterior.predict(key=key)["y"] for key in (0, 0, 1))
    assert (np.array_equal(first, same), np.array_equal(first, other)) == (True, False)
    mean = posterior.predict([3.0], key=0, return_sites="mean")["mean"]
    np.testing.assert_allclose(mean[..., 0], 3 * posterior.samples["slope"])
    with pytest.raises(ValueError, match="Did you mean 'mean'"):
        posterior.predict(key=0, return_sites=["maen"])


@pytest.mark.filterwarnings("ignore:Passing a dict or None as alias_mapping")  # ArviZ 0.23 does
def test_arviz_has_all_that_loo_and_the_plots_need(posterior):
    import arviz
    import matplotlib.pyplot as plt

    data = posterior.to_arviz(log_likelihood=True, predictive=posterior.predict(key=0))
    np.testing.assert_array_equal(data.observed_data["y"], Y)
    assert data.observed_data["y"].dims == ("point",)
    for array in (data.posterior["mean"], data.log_likelihood["y"], data.posterior_predictive["y"]):
        assert array.dims == ("chain", "draw", "point")
    depth, steps = data.sample_stats["tree_depth"].values, posterior.stats["num_steps"]
    assert ((2 ** (depth - 1) <= steps) & (steps < 2**depth)).all()

    precision = (X @ X - X**2) / 0.25 + 1 / 100 + 1 / 500  # without each point in turn
    left_out = scipy.stats.norm(
        X * (X @ Y - X * Y) / 0.25 / precision, np.sqrt(0.25 + X**2 / precision)
    )
    loo, is_old = arviz.loo(data), arviz.__version__.startswith("0.")
    assert (loo.elpd_loo if is_old else loo.elpd) == pytest.approx(
        left_out.logpdf(Y).sum(), abs=0.15
    )
    plt.switch_backend("agg")
    arviz.plot_ppc(data, num_pp_samples=5) if is_old else arviz.plot_ppc_dist(
        data, num_samples=5, backend="matplotlib"
    )
    assert plt.gcf().axes[0].lines
    plt.close("all")


def test_a_changed_global_is_refused_but_the_data_is_as_it_was(posterior):
    NOISE[0] = 0.6
    try:
        for method in (posterior.log_likelihood, functools.partial(posterior.predict, key=0)):
            with pytest.raises(ValueError, match="global or an attribute"):
                method()
        np.testing.assert_array_equal(posterior.to_arviz().observed_data["y"], Y)
    finally:
        NOISE[0] = 0.5


def test_it_works_after_a_pickle_a_copy_or_a_file(posterior, tmp_path):
    posterior.save(tmp_path / "first")
    bare = jaxrig.load(tmp_path / "first")
    assert bare.gradients == posterior.gradients
    with pytest.raises(ValueError, match="model=model"):
        bare.log_likelihood()
    pickle.loads(pickle.dumps(bare)).save(tmp_path / "second")
    loaded = jaxrig.load(tmp_path / "second", model=line)
    for found in (pickle.loads(pickle.dumps(posterior)), copy.deepcopy(posterior), loaded):
        np.testing.assert_allclose(found.log_likelihood()["y"], expected_log_likelihood(posterior))
        assert found.to_arviz().observed_data["y"].dims == ("point",)
    with pytest.raises(jaxrig.LoadError, match="does not compute"):
        jaxrig.load(tmp_path / "first", model=lambda x, y: line(x, y + 1))


def test_observations_without_a_plate_each_get_a_prediction_and_keep_their_values():
    def model(y, z):
        mu = numpyro.sample("mu", dist.Normal())
        numpyro.sample("y", dist.Poisson(mu**2), obs=y)
        numpyro.sample("z", dist.MultivariateNormal(mu, np.eye(2)), obs=z)

    y = np.arange(6).reshape(2, 3)
    found = made_up(model, y, np.zeros((5, 2)), mu=np.full((2, 10), 3.0))
    y += 1
    assert {k: x.shape[2:] for k, x in found.predict(key=0).items()} == {"y": (2, 3), "z": (5, 2)}
    data = found.to_arviz(log_likelihood=True)
    np.testing.assert_allclose(data.log_likelihood["y"][0, 0], scipy.stats.poisson(9).logpmf(y - 1))
    assert data.log_likelihood["z"].shape == (2, 10, 5)


def test_a_factor_alone_is_a_likelihood_but_cannot_be_drawn_from():
    found = made_up(
        lambda: numpyro.factor("f", -numpyro.sample("x", dist.Normal())), x=np.ones((2, 3))
    )
    np.testing.assert_array_equal(found.log_likelihood()["f"], -np.ones((2, 3)), strict=True)
    with pytest.raises(ValueError, match="factor cannot be drawn"):
        found.predict(key=0)


def test_sites_that_the_draws_do_not_fit_are_named():
    def model(groups):
        level = numpyro.sample("level", dist.Normal().expand([groups]))
        numpyro.sample("y", dist.Normal(level + numpyro.sample("k", dist.Bernoulli(0.5))), obs=0.0)

    found = made_up(model, 1, level=np.zeros((2, 3, 1)))
    with pytest.raises(ValueError, match="no draws of 'k'"):
        found.log_likelihood()
    with pytest.raises(ValueError, match=r"'level' has shape \(4,\)"):
        found.predict(4, key=0)


def test_a_change_is_seen_in_a_support_a_sign_or_an_order():
    now = {"low": 0.0, "sign": 1.0, "weights": [1.0, 2.0]}

    def model(y):
        top = numpyro.sample("top", dist.LogNormal(3, 1))
        numpyro.deterministic("effects", now["sign"] * top * np.array(now["weights"]))
        numpyro.sample("y", dist.Uniform(now["low"], top), obs=y)

    found = made_up(model, np.array([20.0, 30]), top=np.full((1, 2), 50.0))
    for name, other in {"low": -5.0, "sign": -1.0, "weights": [2.0, 1.0]}.items():
        now[name], before = other, now[name]
        with pytest.raises(ValueError, match="has changed"):
            found.log_likelihood()
        now[name] = before
    np.testing.assert_allclose(found.log_likelihood()["y"], -np.log(50))


def test_censored_points_are_part_of_the_likelihood():
    def model(y):
        rate = numpyro.sample("rate", dist.Exponential())
        numpyro.sample("y", dist.Exponential(rate).mask(y < 3), obs=y)
        numpyro.factor("censored", -rate * y * (y >= 3))

    found = made_up(model, np.array([1.0, 3]), rate=np.full((1, 2), 2.0)).log_likelihood()
    np.testing.assert_allclose(sum(found.values())[0, 0], [np.log(2) - 2, -6])


def test_data_with_gaps_is_predicted_whole():
    def model(y=None, mask=None):
        mean = numpyro.sample("mean", dist.Normal())
        with numpyro.plate("point", 2):
            numpyro.sample("y", dist.Normal(mean), obs=y, obs_mask=mask)

    draws = {"mean": np.zeros((1, 3)), "y_unobserved": np.zeros((1, 3, 2))}
    found = made_up(model, np.ones(2), np.array([True, False]), **draws)
    assert found.predict(None, key=0)["y"].shape == (1, 3, 2)


def test_names_that_arviz_cannot_hold_lose_nothing():
    def model():
        mean = numpyro.sample("draw", dist.Normal())
        with numpyro.handlers.scope(prefix="lab"), numpyro.plate("day", 2):
            numpyro.sample("y", dist.Normal(mean), obs=np.array([1.0, 2]))

    data = made_up(model, draw=np.full((1, 3), 7.0)).to_arviz()
    assert (data.posterior["draw_"] == 7).all()
    (observed,) = data.observed_data.data_vars.values()
    assert (observed.dims[0][-3:], observed.values.tolist()) == ("day", [1, 2])


def test_predicted_counts_have_their_variance_at_any_rate():
    rates = np.array([0.5, 30, 3e3, 1e8, 1e15 + 3e7])

    def model(y):
        scale = numpyro.sample("scale", dist.HalfNormal())
        numpyro.sample("unseen", dist.Poisson(scale * rates))
        numpyro.sample("y", dist.Poisson(scale * rates), obs=y)
        numpyro.sample("mixed", dist.NegativeBinomial2(scale * rates, rates), obs=y)

    found = made_up(model, np.zeros(5, int), scale=np.ones((4, 10_000))).predict(key=0)
    for site, variance in {"unseen": rates, "y": rates, "mixed": 2 * rates}.items():
        pulls = (found[site].reshape(-1, 5) - rates) / np.sqrt(variance)
        np.testing.assert_allclose(pulls.mean(axis=0), 0, atol=0.02)
        np.testing.assert_allclose(pulls.std(axis=0), 1, atol=0.025)


def test_a_model_may_call_numpy_on_its_data():
    def model(group, y, cut):
        with numpyro.plate("groups", len(np.unique(group))):
            mean = numpyro.sample("mean", dist.Normal(0, 100))
        numpyro.sample("y", dist.Normal(mean[group[y < cut]], 0.1), obs=y[y < cut])

    group, y = np.uint8([0, 0, 1, 1, 1]), np.array([0, 1, 2, 3, 50.0])
    first = jaxrig.sample(model, (group, y), {"cut": 9.0}, key=0)
    y += 1
    second = jaxrig.sample(model, (group, y.tolist()), {"cut": 9.0}, key=0)
    for found, means in ((first, [0.5, 2.5]), (second, [1.5, 3.5])):
        np.testing.assert_allclose(found.samples["mean"].mean(axis=(0, 1)), means, atol=0.01)
    want = scipy.stats.norm(first.samples["mean"][..., group[:4]], 0.1).logpdf([0, 1, 2, 3])
    np.testing.assert_allclose(first.log_likelihood()["y"], want)
    assert first.predict(group, y, cut=99.0, key=0)["y"].shape == (4, 1000, 5)
