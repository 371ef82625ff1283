import json
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from matplotlib import pyplot
from numpy.testing import assert_allclose, assert_array_equal
from scipy import stats

import jaxrig
from jaxrig._fitting.bootstrap import bca
from jaxrig._fitting.inference import levels
from jaxrig._fitting.likelihoods import counts as poisson
from jaxrig._fitting.likelihoods.families import Bernoulli

pytestmark = pytest.mark.slow

DATA = np.random.default_rng(0).exponential(size=60)
METHODS = ("percentile", "basic", "bca")
X = np.linspace(-1, 1, 50)


def moments(data):
    return {"mean": data.mean(), "sd": data.std()}


def scipys(data, statistic, replicates, method, paired=True):
    """Its interval from our replicates."""
    given = SimpleNamespace(bootstrap_distribution=np.asarray(replicates))
    options = {"paired": paired, "vectorized": False, "confidence_level": 0.9, "method": method}
    found = stats.bootstrap(data, statistic, n_resamples=0, bootstrap_result=given, **options)
    return found.confidence_interval


@pytest.fixture(scope="module")
def spread():
    return jaxrig.bootstrap(moments, DATA, n=9999, key=0)


@pytest.mark.parametrize("method", METHODS)
def test_intervals_agree_with_scipy(spread, method):
    ours = [end["sd"] for end in spread.interval(0.9, method)]
    assert_allclose(ours, scipys((DATA,), np.std, spread.replicates["sd"], method))
    theirs = stats.bootstrap((DATA,), np.std, confidence_level=0.9, method=method, random_state=0)
    assert_allclose(ours, theirs.confidence_interval, atol=0.15 * theirs.standard_error)
    assert_allclose(spread.stderr["sd"], theirs.standard_error, rtol=0.03)

    ratio = spread.apply(lambda m: m["sd"] / m["mean"])
    expected = scipys((DATA,), stats.variation, ratio.replicates, method)
    assert_allclose(ratio.interval(0.9, method), expected)


def test_intervals_cover():
    samples = np.random.default_rng(1).normal(size=(200, 60))
    found = [jaxrig.bootstrap(moments, row, n=400, key=i) for i, row in enumerate(samples)]
    for method in METHODS:
        ends = [each.interval(0.8, method) for each in found]
        assert abs(np.mean([low["mean"] < 0 < high["mean"] for low, high in ends]) - 0.8) < 0.07


def test_a_replicate_depends_on_its_key_alone(spread, compilations):
    jaxrig.bootstrap(moments, DATA + 1, n=9999, key=5)
    assert not compilations
    few = jaxrig.bootstrap(moments, list(DATA), n=7, key=jax.random.key(0), devices=3)
    assert_allclose(few.replicates["sd"], spread.replicates["sd"][:7])


def test_masked_rows_are_left_out(spread):
    data = np.ma.masked_invalid(np.insert(DATA, 5, np.nan).astype(">f8"))
    assert_array_equal(
        jaxrig.bootstrap(moments, data, n=9999, key=0).replicates["sd"], spread.replicates["sd"]
    )


def test_rows_stay_together_and_failures_are_nan_rows():
    def statistic(data, least):
        x, doubled = data
        return jnp.array([jnp.abs(doubled - 2 * x).max(), jnp.log(x.mean() - least)])

    x = np.arange(20, dtype=np.uint8)
    with jaxrig.override(debug_nans=True):
        found = jaxrig.bootstrap(statistic, (x.tolist(), 2 * x), n=1000, key=0, args=(8.0,))
        derived = found.apply(lambda row: jnp.nan_to_num(row[1]))
        table = repr(found)
    assert 80 < found.failed < 180
    assert f"1,000 replicates (pairs), of which {found.failed} failed" in table
    assert np.isnan(found.replicates[~found.ok]).all()
    assert_array_equal(found.replicates[found.ok, 0], 0)
    assert_array_equal(derived.ok, found.ok)
    assert_allclose(found.stderr, np.nanstd(found.replicates, axis=0, ddof=1))
    record = json.loads(json.dumps(found.to_dict(), allow_nan=False))
    assert (record["failed"], record["settings"]["debug_nans"]) == (found.failed, True)
    axes = found.plot()
    assert [ax.get_xlabel() for ax in axes] == ["value[0]", "value[1]"]
    pyplot.close(axes[0].figure)


def test_a_grouped_jackknife_finds_the_same_skew():
    data = np.sort(np.random.default_rng(0).lognormal(0, 2, 20_001))
    groups = bca.jackknife_groups(len(data))
    assert len(groups) <= 2000
    assert len(np.unique(groups)) == groups.size > len(data) - groups.shape[1]
    rows, tails = np.linspace(-1, 1, 1001)[:, None], levels.tails(0.68)
    whole, grouped = (
        bca.corrected_quantiles(rows, 0.0, [-left_out[:, None]], tails)
        for left_out in (data, data[groups].sum(1))
    )
    assert_allclose(grouped, whole, atol=0.003)
    assert np.abs(whole[:, 0] - [-0.68, 0.68]).min() > 0.015


@pytest.mark.parametrize("method", METHODS)
def test_independent_samples_agree_with_scipy(method):
    def ratio(a, b):
        return a.mean() / b.std()

    samples = DATA[:13], DATA[13:]
    found = jaxrig.bootstrap(lambda data: ratio(*data), samples, n=9999, key=0, paired=False)
    expected = scipys(samples, ratio, found.replicates, method, paired=False)
    assert_allclose(found.interval(0.9, method), expected)
    theirs = stats.bootstrap(samples, ratio, vectorized=False, random_state=0)
    assert_allclose(found.stderr, theirs.standard_error, rtol=0.04)

    logs = found.apply(jnp.log)
    expected = scipys(samples, lambda a, b: np.log(ratio(a, b)), logs.replicates, method, False)
    assert_allclose(logs.interval(0.9, method), expected)


def test_samples_are_independent_of_each_other_and_keep_their_own_rows_together():
    def statistic(data):
        (x, doubled), same = data["pairs"], data["same"]
        return jnp.array([x.mean(), same.mean(), jnp.abs(doubled - 2 * x).max()])

    data = {"pairs": (DATA, 2 * DATA), "same": np.ma.masked_invalid([np.nan, *DATA])}
    found = jaxrig.bootstrap(statistic, data, n=4000, key=0, paired=False)
    assert abs(np.corrcoef(found.replicates[:, :2].T)[0, 1]) < 0.05
    assert_allclose(found.stderr, [stats.sem(DATA, ddof=0)] * 2 + [0], rtol=0.04)
    assert "(independent)" in repr(found)


@pytest.mark.parametrize(
    ("data", "paired", "words"),
    [
        ((DATA, DATA[1:]), True, "paired=False"),
        (np.ones((2, 9)), False, r"such as \(a, b\)"),
        ((), False, r"such as \(a, b\)"),
        ([1, 2, 3], False, r"data\[0\] has shape \(\)"),
        ([[1, 2, 3], [4]], False, r"data\[1\] has 1 rows"),
        ({"a": DATA, "b": [1, np.nan]}, False, r"data\['b'\]\[1\] is nan"),
    ],
)
def test_bad_samples(data, paired, words):
    with pytest.raises(ValueError, match=words):
        jaxrig.bootstrap(lambda _: 0.0, data, n=9, key=0, paired=paired)


def test_a_flat_jackknife_warns_and_gives_percentiles_for_that_quantity_alone():
    def statistic(x):
        return {"clipped": jnp.maximum(x.mean(), 0), "sd": x.std(), "tie": jnp.median(jnp.round(x))}

    data = DATA - DATA.mean() - 0.1
    found = jaxrig.bootstrap(statistic, data, n=2000, key=0)
    with pytest.warns(jaxrig.JaxrigWarning, match=r"\['clipped', 'tie'\]: leaving out"):
        low, high = found.interval(0.9, "bca")
    for name in ("clipped", "tie"):
        assert_allclose((low[name], high[name]), np.quantile(found.replicates[name], [0.05, 0.95]))
    assert_allclose((low["sd"], high["sd"]), scipys((data,), np.std, found.replicates["sd"], "bca"))


@pytest.mark.parametrize("value", [0, 0.1, 1 / 3, 1e4])
def test_a_constant_is_its_own_interval(value):
    found = jaxrig.bootstrap(jnp.mean, np.full(35, value), n=99, key=0)
    assert_allclose(found.interval(0.95, "bca"), value, rtol=1e-14)


def test_bad_intervals(spread):
    with pytest.raises(ValueError, match="between 0 and 1"):
        spread.interval(95)
    with pytest.raises(ValueError, match="Did you mean 'percentile'"):
        spread.interval(0.9, "percentiles")


def test_a_statistic_may_be_a_fit():
    def statistic(data):
        return jaxrig.minimize(lambda p: jnp.sum(jnp.exp(p) - data * p), 0.0)

    found = jaxrig.bootstrap(statistic, [0, 0, 0, 2], n=400, key=0)
    assert_allclose(found.estimate, np.log(0.5), rtol=1e-7)
    assert abs(found.failed / 400 - 0.75**4) < 0.07  # only zeros were drawn
    assert set(np.exp(found.replicates[found.ok]).round(5)) <= {0.5, 1, 1.5, 2}


def straight(p, x):
    return p[0] * x + p[1]


def test_a_parametric_bootstrap_of_a_line_follows_the_theory():
    keep = X > -0.9
    y = np.where(keep, 2 * X + np.random.default_rng(2).normal(0, 0.3, 50), np.nan)
    best = jaxrig.fit(straight, X, y, [0, 0], sigma=0.3, mask=keep)
    found, fakes = best.bootstrap(4001, key=3), best.simulate(5, key=3)
    assert found.replicates.shape == (4001, 2)
    assert_allclose(found.stderr, best.stderr, rtol=0.04)
    assert abs(found.p_value - stats.chi2.sf(best.deviance, best.dof)) < 0.025
    assert "Goodness of fit" in repr(found)
    assert np.isnan(fakes[:, ~keep]).all()
    assert_allclose(found.replicates[:5], np.polyfit(X[keep], fakes[:, keep].T, 1).T, atol=1e-8)


def test_pairs_agree_with_scipy_where_the_variance_is_not_constant():
    y = np.ma.masked_where(X > 0.9, 2 * X + np.random.default_rng(3).normal(0, 0.01 + X**2))
    best = jaxrig.fit(straight, X, y, [0, 0], sigma=0.3)
    found, data = best.bootstrap(4001, key=0, method="pairs"), (X[~y.mask], y.compressed())

    def slope(x, y):
        return np.polyfit(x, y, 1)[0]

    theirs = stats.bootstrap(data, slope, paired=True, n_resamples=4001, random_state=0)
    assert_allclose(found.stderr[0], theirs.standard_error, rtol=0.05)
    ours = [end[0] for end in found.interval(0.9, "bca")]
    assert_allclose(ours, scipys(data, slope, found.replicates[:, 0], "bca"), rtol=1e-6)
    assert found.p_value is None


def test_an_estimated_sigma_is_simulated_but_tests_nothing():
    best = jaxrig.fit(lambda p, _: p, None, DATA, 0.0)
    found = best.bootstrap(4001, key=0)
    assert_allclose([best.stderr, found.stderr], stats.sem(DATA), rtol=0.04)
    assert found.p_value is None


def test_draws_follow_their_distributions():
    rates = np.array([0, 0.3, 30, 999, 1001, 1e5, 1e9])
    means = np.broadcast_to(rates, (40_000, len(rates)))
    counts = np.asarray(jax.jit(poisson.draw)(jax.random.key(0), means))
    assert_array_equal(counts, counts.round())
    for rate, column in zip(rates, counts.T, strict=True):
        places = stats.poisson.ppf([0.01, 0.16, 0.5, 0.84, 0.99], rate)
        assert_allclose(
            (column[:, None] <= places).mean(0), stats.poisson.cdf(places, rate), atol=0.008
        )
    coins, _ = Bernoulli().draw(jax.random.key(0), None, jnp.full(40_000, 0.2))
    assert abs(coins.mean() - 0.2) < 0.008


def test_float32_is_warned_of():
    with jaxrig.override(x64=False), pytest.warns(jaxrig.JaxrigWarning, match="float32"):
        jaxrig.bootstrap(jnp.mean, 2_459_000.3 + np.arange(8) / 100, n=9, key=0)
