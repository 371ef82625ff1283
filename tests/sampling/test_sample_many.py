import json

import jax
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
import scipy.stats
from numpyro.infer import AIES

import jaxrig
from jaxrig._sampling import arguments

pytestmark = [
    pytest.mark.slow,
    pytest.mark.filterwarnings("ignore::jaxrig.JaxrigWarning", "ignore::FutureWarning:arviz"),
]

COUNTS = np.array([[1.0, 0, 2], [3, np.nan, 1], [40, 52, 47], [9, 8, 7]])


def rate_of(counts, exposure):
    rate = numpyro.sample("rate", dist.Gamma(2, 0.1))
    with numpyro.plate("visit", 3):
        numpyro.sample("counts", dist.Poisson(rate * exposure), obs=counts)


@pytest.fixture(scope="module")
def many():
    with pytest.warns(jaxrig.JaxrigWarning, match=r"In 1 of 4 sets \(1\): A chain could not start"):
        return jaxrig.sample_many(rate_of, COUNTS, args=(2.0,), key=5)


def test_each_set_has_its_exact_posterior_and_one_fails_alone(many):
    assert many.ok.tolist() == [True, False, True, True]
    assert (many.samples["rate"].shape, many.chains, many.draws) == ((4, 4, 1000), 4, 1000)
    assert np.isnan(many.samples["rate"][1]).all()
    exact, summary = (
        scipy.stats.gamma(2 + COUNTS.sum(axis=1), scale=1 / 6.1),
        many.summary()["rate"],
    )
    np.testing.assert_allclose(
        ((summary["mean"] - exact.mean()) / exact.std())[many.ok], 0, atol=0.1
    )
    np.testing.assert_allclose(summary["std"], exact.std(), rtol=0.1)
    assert len(many.warnings) == 1
    assert "for each of 4 sets" in repr(many)
    assert json.loads(json.dumps(many.to_dict(), allow_nan=False))["ok"] == many.ok.tolist()


def test_a_failed_sets_complex_site_is_nan_in_both_parts():
    def model(y):
        mean = numpyro.sample("mean", dist.Normal())
        numpyro.deterministic("z", mean * 1j)
        numpyro.sample("y", dist.Normal(mean), obs=y)

    found = jaxrig.sample_many(model, [[1.0], [np.nan]], key=0, chains=1, warmup=20, draws=5)
    assert found[1].to_pandas("z").isna().all(axis=None)


def test_a_set_is_sampled_as_it_would_be_alone(many):
    alone = jaxrig.sample(rate_of, (COUNTS[2], 2.0), key=jax.random.fold_in(jax.random.key(5), 2))
    # Rounding is magnified only slowly in one dimension.
    np.testing.assert_allclose(many[2].samples["rate"], alone.samples["rate"], rtol=1e-4)
    assert many[2].gradients == alone.gradients
    assert sum(one.gradients for one in many[many.ok]) == many.gradients


def test_a_list_has_a_set_in_each_place():
    rows = [COUNTS[0], COUNTS[2]]
    for given in (
        rows,
        {"y": rows},
        [{"y": row} for row in rows],
        [{"y": list(row)} for row in rows],
    ):
        data, sets = arguments.as_data(given)
        assert sets == 2
        np.testing.assert_array_equal(*jax.tree.leaves(data), COUNTS[::2])


def test_selecting_sets(many):
    assert (many[-1].ok, many[1:3].ok.tolist()) == (None, [False, True])
    assert [doubt[:23] for doubt in many[1].warnings] == ["A chain could not start"]
    assert np.isnan(many[1].log_likelihood()["counts"]).all()
    with pytest.raises(TypeError, match="one set"):
        many[0][0]
    with pytest.raises(IndexError):
        many[4]


def test_the_workflow_follows_each_set(many, tmp_path):
    expected = scipy.stats.poisson(2 * many.samples["rate"][..., None]).logpmf(
        COUNTS[:, None, None]
    )
    many.save(tmp_path / "many")
    many[2].save(tmp_path / "one")
    for found in (many, jaxrig.load(tmp_path / "many", model=rate_of)):
        np.testing.assert_allclose(found.log_likelihood()["counts"], expected)
        np.testing.assert_allclose(found[2:].log_likelihood()["counts"], expected[2:])
    for one in (many[2], jaxrig.load(tmp_path / "one", model=rate_of)):
        np.testing.assert_allclose(one.log_likelihood()["counts"], expected[2])
        np.testing.assert_array_equal(one.to_arviz().observed_data["counts"], COUNTS[2])
        assert one.predict(None, 20.0, key=0)["counts"].mean() == pytest.approx(
            20 * one.samples["rate"].mean(), rel=0.01
        )
    means = many.predict(COUNTS, 20.0, key=0)["counts"].mean(axis=(1, 2, 3))
    np.testing.assert_allclose(
        means[many.ok], 20 * many.summary()["rate"]["mean"][many.ok], rtol=0.02
    )
    assert many.predict(None, 1.0, key=0)["counts"].shape == (4, 4, 1000, 3)
    data = many.to_arviz(log_likelihood=True)
    assert data.log_likelihood["counts"].dims == ("chain", "draw", "set", "visit")
    assert data.observed_data["counts"].dims == ("set", "visit")


def test_if_no_set_starts_the_first_is_explained():
    with pytest.raises(jaxrig.NanError, match="No set can start") as caught:
        jaxrig.sample_many(rate_of, COUNTS * np.nan, args=(2.0,), key=0)
    assert caught.value.report.site == "counts"


def test_starts_by_set_and_a_checkpoint(tmp_path):
    def model(data):
        numpyro.sample(
            "x",
            dist.MixtureSameFamily(
                dist.Categorical(np.full(2, 0.5)), dist.Normal(data["modes"], 0.1)
            ),
        )

    data, options = (
        {"modes": [[-50.0, 50.0], [-70.0, 70.0]]},
        {"key": 0, "chains": 3, "warmup": 40, "draws": 40},
    )
    runs = [
        jaxrig.sample_many(model, data, init={"x": [50, -70]}, checkpoint=folder, **options)
        for folder in (None, tmp_path, tmp_path)
    ]
    np.testing.assert_allclose(runs[0].samples["x"].mean(axis=2), [[50] * 3, [-70] * 3], atol=0.1)
    for run in runs[1:]:
        np.testing.assert_array_equal(run.samples["x"], runs[0].samples["x"])


def test_each_set_has_an_ensemble():
    found = jaxrig.sample_many(rate_of, COUNTS[2:], args=(2.0,), key=0, kernel=AIES, chains=8)
    assert (found.samples["rate"].shape, found.gradients) == ((2, 8, 1000), None)
    np.testing.assert_allclose(found.summary()["rate"]["mean"], [141 / 6.1, 26 / 6.1], rtol=0.03)


def test_calibration_gives_uniform_ranks():
    """Simulation-based calibration (Talts et al. 2018), on a posterior with no closed form."""
    x, rng, sets = np.linspace(2, 3, 8), np.random.default_rng(0), 500

    def model(y):
        a, b = (numpyro.sample(name, dist.Normal(0, 2)) for name in "ab")
        numpyro.sample(
            "y", dist.StudentT(4, a + b * x, numpyro.sample("s", dist.LogNormal(-1, 0.5))), obs=y
        )

    truth = {
        "a": rng.normal(0, 2, sets),
        "b": rng.normal(0, 2, sets),
        "s": rng.lognormal(-1, 0.5, sets),
    }
    ys = (
        truth["a"][:, None]
        + np.outer(truth["b"], x)
        + truth["s"][:, None] * rng.standard_t(4, (sets, 8))
    )
    found = jaxrig.sample_many(model, ys, key=0, chains=1, warmup=300, draws=495)
    for site, values in truth.items():
        ranks = (found.samples[site][:, 0, ::5] < values[:, None]).sum(axis=1)
        assert scipy.stats.chisquare(np.bincount(ranks // 10, minlength=10)).pvalue > 0.005, site


@pytest.mark.parametrize(
    ("data", "words"),
    [
        (np.zeros((0, 3)), "no rows"),
        (3.0, "scalar"),
        ({"a": [1, 2], "b": [1]}, "differ in length"),
        ([np.ones(2), np.ones(3)], "Pad them"),
    ],
)
def test_bad_data(data, words):
    with pytest.raises(ValueError, match=words):
        jaxrig.sample_many(rate_of, data, key=0)
