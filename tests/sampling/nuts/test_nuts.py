"""jaxrig's own NUTS against exact moments and NumPyro's, on each way of running it."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
import scipy.stats
from numpyro.infer import MCMC, NUTS

import jaxrig
from jaxrig._compile.llvm import machine
from jaxrig._sampling.analysis import mixing
from jaxrig._sampling.nuts import executors, prng

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::jaxrig.JaxrigWarning")]


@pytest.fixture
def used(monkeypatch):
    """The kinds of executor that are chosen."""
    kinds, choose = [], executors.choose
    monkeypatch.setattr(
        executors, "choose", lambda *args: kinds.append(found := choose(*args)) or found
    )
    return lambda: {type(x).__name__ for x in kinds}


EXACT = {
    "skewed": scipy.stats.gamma(0.8, scale=0.5),
    "heavy": scipy.stats.t(5, 1, 3),
    "bounded": scipy.stats.beta(0.7, 3),
    "kinked": scipy.stats.laplace(-2, 0.1),
}


def awkward():
    numpyro.sample("skewed", dist.Gamma(0.8, 2.0))
    numpyro.sample("heavy", dist.StudentT(5.0, 1.0, 3.0))
    numpyro.sample("bounded", dist.Beta(0.7, 3.0))
    numpyro.sample("kinked", dist.Laplace(-2.0, 0.1))


def assert_mean(values, expected):
    """Within 4.5 standard errors, which the spread of many batches gives."""
    batches = values.reshape(200, -1).mean(axis=1)
    assert abs(batches.mean() - expected) < 4.5 * batches.std() / 200**0.5


@pytest.mark.parametrize(
    ("chains", "x64", "kind"), [(4, True, "Linked"), (4, False, "Linked"), (200, True, "Mapped")]
)
def test_a_million_draws_have_the_exact_moments_and_tails(chains, x64, kind, used):
    with jaxrig.override(x64=x64):
        found = jaxrig.sample(awkward, key=0, chains=chains, draws=10**6 // chains)
    assert used() == {kind}
    for name, exact in EXACT.items():
        x = found.samples[name].astype(float)
        assert_mean(x, exact.mean())
        assert_mean((x - exact.mean()) ** 2, exact.var())
        for level in (0.001, 0.05, 0.5, 0.95, 0.999):
            assert_mean(x < exact.ppf(level), level)
    assert_mean(found.stats["energy"].astype(float) - found.stats["potential_energy"], 2)


def with_state(posterior, step_size, time_limits=(0, np.inf), metric=lambda x: x):
    """The same chains, with this step size and a unit metric, or one that is made from that."""
    continuation = posterior._sequel
    state = continuation.run.chains.state
    scale, directions, stretch = state.metric
    unit = (
        np.ones_like(scale),
        0 * directions + np.eye(*directions.shape[1:]),
        np.ones_like(stretch),
    )
    state = state._replace(
        tuning=state.tuning._replace(average=np.full(len(scale), np.log(step_size))),
        metric=metric(state.metric._make(unit)),
        time_limits=np.tile(np.array(time_limits, float), (len(scale), 1)),
    )
    run = dataclasses.replace(
        continuation.run, chains=continuation.run.chains._replace(state=state)
    )
    return dataclasses.replace(posterior, _sequel=dataclasses.replace(continuation, run=run))


def stretched_normal():
    numpyro.sample("x", dist.Normal(0, np.array([0.3, 1, 4])))


def quartic():
    x = numpyro.sample("x", dist.Normal(0, 2).expand([2]))
    numpyro.factor("walls", -jnp.sum(x**4) / 4)


@pytest.mark.parametrize(("model", "step_size"), [(stretched_normal, 0.35), (quartic, 0.85)])
def test_trees_and_divergences_are_numpyros_at_the_same_step_size(model, step_size):
    short = jaxrig.sample(model, key=0, draws=1)
    ours = {k: x[:, 1:] for k, x in with_state(short, step_size).extend(25_000).stats.items()}
    kernel = NUTS(model, step_size=step_size, adapt_step_size=False, adapt_mass_matrix=False)
    mcmc = MCMC(kernel, num_warmup=100, num_samples=100_000, progress_bar=False)
    start = {"x": jnp.zeros(short.samples["x"].shape[2])}
    mcmc.run(jax.random.key(0), init_params=start, extra_fields=["num_steps", "accept_prob"])
    theirs = jax.device_get(mcmc.get_extra_fields())
    assert (theirs["diverging"].mean() > 0.005) == (model is quartic)

    def assert_same_mean(a, b):
        a, b = (x.reshape(200, -1).mean(axis=1) for x in (a, b))
        assert abs(a.mean() - b.mean()) <= 4.5 * np.hypot(a.std(), b.std()) / 200**0.5

    for name in ("diverging", "accept_prob", "num_steps"):
        assert_same_mean(ours[name], theirs[name])
    for steps in (1, 2, 3, 5, 7, 11, 15, 31, 63):
        assert_same_mean(ours["num_steps"] <= steps, theirs["num_steps"] <= steps)


@pytest.mark.parametrize("time_limits", [(0, 1.0), (3.0, 3.0), (2.0, np.inf)])
def test_a_limit_on_the_trajectories_keeps_the_distribution(time_limits):
    found = with_state(jaxrig.sample(awkward, key=1, draws=1), 0.1, time_limits).extend(50_000)
    steps = found.stats["num_steps"][:, 1:][~found.stats["diverging"][:, 1:]]
    assert (steps.min() >= 31) if time_limits[0] else (steps.max() == 15)
    for name in ("skewed", "bounded"):
        assert_mean(found.samples[name][:, 1:], EXACT[name].mean())


@pytest.mark.parametrize("size", [5, 21, 99, 130], ids=["padded", "longer", "dense", "low rank"])
def test_any_metric_keeps_the_distribution(size):
    rng = np.random.default_rng(size)

    def skewed(metric):
        axes = np.linalg.qr(rng.normal(size=metric.directions.shape)).Q
        scale, stretch = (rng.uniform(0.7, 1.3, x.shape) for x in (metric.scale, metric.stretch))
        return metric._make((scale, axes, stretch))

    short = jaxrig.sample(lambda: numpyro.sample("x", dist.Normal().expand([size])), key=0, draws=1)
    found = with_state(short, 0.3, metric=skewed).extend(2500)
    assert found.stats["accept_prob"].mean() > 0.7
    assert_mean((found.samples["x"][:, 1:] ** 2).mean(axis=2), 1)


def test_every_back_end_takes_the_same_steps(used, monkeypatch):
    first = with_state(jaxrig.sample(awkward, key=2, chains=64, warmup=20, draws=1), 0.05)

    def assert_same_as_linked():
        found = first.extend(3)
        np.testing.assert_array_equal(found.stats["num_steps"], linked.stats["num_steps"])
        np.testing.assert_allclose(found.samples["heavy"], linked.samples["heavy"], atol=1e-7)

    linked = first.extend(3)
    assert used() == {"Linked"}
    with jaxrig.override(compiler_tuning=False):
        assert_same_as_linked()
    monkeypatch.setattr(executors, "_MAX_LINKED_CHAINS", 0)
    assert_same_as_linked()


def test_a_density_that_has_no_kernel_runs_under_xla(used):
    def model():
        x = numpyro.sample("x", dist.ImproperUniform(dist.constraints.real, (), (8,)))
        numpyro.factor("density", -jnp.sum(jnp.abs(jnp.fft.fft(x)) ** 2) / 16)  # by Parseval

    found = jaxrig.sample(model, key=0)
    assert used() == {"Mapped"}
    assert found.samples["x"].var() == pytest.approx(1, abs=0.05)


@pytest.mark.cpu  # on a GPU, XLA computes the sites from the draws
def test_an_edit_compiles_only_the_density_and_new_lengths_nothing(monkeypatch, compilations):
    jaxrig.sample(stretched_normal, key=0, draws=10)
    texts, load = [], machine.load
    monkeypatch.setattr(
        machine, "load", lambda text, *args: texts.append(text) or load(text, *args)
    )
    compilations.clear()
    jaxrig.sample(stretched_normal, key=1, warmup=77, draws=15, chains=4)
    assert not texts
    jaxrig.sample(lambda: numpyro.sample("y", dist.Gumbel(0.125).expand([7])), key=0, draws=10)
    assert texts
    assert not any("call i64 %" in text for text in texts)
    assert set(compilations) == {"kernel"}


def test_a_wall_of_nans_is_never_crossed():
    def model():
        x = numpyro.sample("x", dist.Normal())
        numpyro.factor("wall", 0 * jnp.log(x + 1))

    x = jaxrig.sample(model, key=0, draws=25_000).samples["x"]
    assert x.min() > -1
    assert_mean(x, scipy.stats.truncnorm(-1, np.inf).mean())


def test_a_site_in_a_scan_and_one_with_moving_bounds():
    from numpyro.contrib.control_flow import scan

    def model():
        top = numpyro.sample("top", dist.Uniform(1, 3))
        numpyro.sample("below", dist.Uniform(0, top))
        step = lambda x, _: (numpyro.sample("walk", dist.LogNormal(jnp.log(x), 0.5)), None)  # noqa: E731
        scan(step, 1.0, None, length=4)

    found = jaxrig.sample(model, key=0, draws=5000).samples
    assert_mean(found["below"], 1)
    assert_mean(np.log(found["walk"][..., 3]) ** 2, 1)


def test_a_param_may_draw_its_value_from_a_key():
    def model():
        numpyro.sample("x", dist.Normal(numpyro.param("w", jax.random.normal), 0.01))

    x = jaxrig.sample(model, key=0).samples["x"]
    assert x.std() == pytest.approx(0.01, rel=0.1)


def test_a_site_that_nuts_cannot_take_gets_numpyros_error():
    with pytest.raises(RuntimeError, match="enumerate support"):
        jaxrig.sample(lambda: numpyro.sample("n", dist.Poisson(3.0)), key=0)


def test_a_seed_is_jaxs_fold_in():
    key, sets, chains = jax.random.key(5), np.uint32([0, 2**32 - 1]), np.uint32([3, 4])
    folded = [
        jax.random.fold_in(jax.random.fold_in(key, a), b) for a, b in zip(sets, chains, strict=True)
    ]
    expected = list(map(jax.random.key_data, folded))
    np.testing.assert_array_equal(prng.seeds(key, sets, chains), expected)


def test_the_hash_is_uniform_and_independent_across_counters_draws_and_seeds():
    seeds = prng.seeds(jax.random.key(0), np.arange(100, dtype=np.uint32))[:, :, None, None]
    key = prng.fold_in((seeds[:, 0], seeds[:, 1]), np.arange(100)[:, None])
    u = prng.uniform(key, np.arange(-50, 50), float)
    for axis in range(3):
        x = np.moveaxis(u, axis, -1).reshape(-1, 4)
        counts = np.histogramdd(x, 8, [(0, 1)] * 4)[0]
        assert 1e-4 < scipy.stats.chisquare(counts.ravel()).pvalue < 1 - 1e-4
    assert mixing.measure(u[:1])["ess_bulk"] > 8000
