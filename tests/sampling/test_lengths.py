"""`extend`, `ess`, `keep` and `thin`, against one plain long run."""

import copy
import functools
import pickle

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from numpyro.infer import AIES, BarkerMH

import jaxrig

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::jaxrig.JaxrigWarning")]

Y = np.array([0.5, 1.5, 0.8])
WIDTH = {"prior": 10.0}


def model(y):
    mu = numpyro.sample("mu", dist.Normal(0, WIDTH["prior"]))
    sigma = numpyro.sample("sigma", dist.HalfNormal())
    numpyro.deterministic("ratio", mu / sigma)
    numpyro.sample("y", dist.Normal(mu, sigma), obs=y)


run = functools.partial(jaxrig.sample, model, (Y,), key=0, warmup=100)


def assert_same(found, expected):
    np.testing.assert_equal((found.samples, found.stats), (expected.samples, expected.stats))
    assert found.gradients == expected.gradients


@pytest.mark.parametrize(
    "options", [{}, {"kernel": BarkerMH}, {"kernel": AIES, "chains": 6}, {"thin": 5}]
)
def test_an_extended_run_is_the_longer_run(options):
    first = run(draws=40, **options)
    assert_same(first.extend(25).extend(35), run(draws=100, **options))
    assert first.draws == 40 // first.thin


def test_it_goes_on_after_a_file_a_pickle_or_a_copy(tmp_path):
    first, expected = run(draws=40, thin=2), run(draws=100, thin=2)
    first.save(tmp_path / "first.npz")
    loaded = jaxrig.load(tmp_path / "first.npz", model=model)
    for found in (loaded, pickle.loads(pickle.dumps(first)), copy.deepcopy(first)):
        assert_same(found.extend(60), expected)
    with pytest.raises(ValueError, match="extend needs the model"):
        jaxrig.load(tmp_path / "first.npz").extend(60)
    with pytest.raises(ValueError, match="state was not saved"):
        pickle.loads(pickle.dumps(run(draws=40, kernel=BarkerMH))).extend(60)


@pytest.mark.parametrize("keep", [None, "ratio"])
def test_a_changed_model_is_not_extended(monkeypatch, keep):
    first = run(draws=40, keep=keep)
    monkeypatch.setitem(WIDTH, "prior", 3.0)
    with pytest.raises(ValueError, match="no longer computes"):
        first.extend(10)


def test_many_sets_are_extended_together_or_apart():
    many = functools.partial(jaxrig.sample_many, model, [Y, Y * np.nan, Y + 4], key=0, warmup=100)
    first, expected = many(draws=40), many(draws=70)
    assert_same(first.extend(30), expected)
    for sets in (2, [2, 1, 0], slice(1, None)):
        assert_same(first[sets].extend(30), expected[sets])
    with pytest.raises(ValueError, match="never started"):
        first[1].extend(30)


@pytest.mark.parametrize("thin", [3, 7, 600])
def test_thinning_keeps_the_last_of_each_block_and_every_divergence(thin):
    def funnel():
        numpyro.sample("x", dist.Normal(0, numpyro.sample("scale", dist.LogNormal(0, 3))))

    whole, thinned = (jaxrig.sample(funnel, key=0, draws=2000, thin=n) for n in (1, thin))
    np.testing.assert_array_equal(thinned.samples["x"], whole.samples["x"][:, thin - 1 :: thin])
    blocks = whole.stats["diverging"][:, : 2000 // thin * thin].reshape(4, -1, thin)
    assert blocks.any()
    np.testing.assert_array_equal(thinned.stats["diverging"], blocks.any(axis=2))
    assert f"{2000 // thin} draws (one in {thin})" in repr(thinned)


@pytest.mark.parametrize(("keep", "latent"), [("ratio", ()), (["ratio", "sigma"], ("sigma",))])
def test_only_the_kept_sites_are_stored(keep, latent, tmp_path):
    whole, kept = run(draws=50), run(draws=50, keep=keep)
    np.testing.assert_equal(
        kept.samples, {site: whole.samples[site] for site in ("ratio", *latent)}
    )
    assert kept.latent == latent
    assert "ratio" in repr(kept)
    assert kept.warnings
    kept.save(tmp_path / "kept.npz")
    for found in (kept, jaxrig.load(tmp_path / "kept.npz", model=model)):
        assert found.extend(10).samples["ratio"].shape == (4, 60)
        for method in (found.log_likelihood, functools.partial(found.predict, key=0)):
            with pytest.raises(ValueError, match="keep= left out 'mu'"):
                method()


def test_leaving_out_a_deterministic_site_still_allows_predictions():
    assert run(draws=50, keep=["mu", "sigma"]).predict(key=0)["y"].shape == (4, 50, 3)


def test_a_site_that_is_not_kept_is_never_computed():
    def with_image():
        x = numpyro.sample("x", dist.Normal())
        numpyro.deterministic("image", jnp.broadcast_to(x, (10**4, 10**4)))

    assert jaxrig.sample(with_image, key=0, keep="x").samples["x"].shape == (4, 1000)


def test_draws_too_many_to_store_are_refused_with_the_mend():
    with pytest.raises(jaxrig.MemoryLimitError, match="thin="):
        run(draws=10**12)


def least_ess(posterior):
    summary = posterior.summary(posterior.latent).values()
    return min(x[name].min() for x in summary for name in ("ess_bulk", "ess_tail"))


def test_ess_goes_on_until_it_is_reached(tmp_path):
    found = run(draws=500, ess=5000)
    assert 5000 <= least_ess(found) < 12_000
    assert_same(found, run(draws=found.draws))
    assert run(draws=500, ess=10).draws == 500
    for _ in range(2):
        assert_same(run(draws=500, ess=5000, checkpoint=tmp_path), found)


def test_ess_stops_at_its_limit_and_says_so():
    with pytest.warns(jaxrig.JaxrigWarning) as caught:
        assert run(draws=10, ess=10**6).draws == 320
    assert "short of ess=1e+06" in str(caught[0].message)


@pytest.mark.parametrize(
    ("options", "kind", "words"),
    [
        ({"keep": "ratoi"}, ValueError, "Did you mean 'ratio'"),
        ({"keep": []}, ValueError, "must name a site"),
        ({"keep": 3}, ValueError, "must name a site"),
        ({"thin": 0}, ValueError, "thin=0"),
        ({"thin": 2.5}, TypeError, "thin=2.5"),
        ({"thin": 20, "draws": 10}, ValueError, "would keep none"),
        ({"ess": -1}, ValueError, "positive number"),
        ({"ess": "many"}, ValueError, "positive number"),
        ({"ess": np.inf}, ValueError, "positive number"),
    ],
)
def test_bad_options(options, kind, words):
    with pytest.raises(kind, match=words):
        run(**options)
