"""jaxrig's warm-up of NUTS: its estimate, its draws, and whom it applies to."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
import scipy.stats
from numpyro.infer import HMC, MCMC, NUTS, init_to_median

import jaxrig
from jaxrig._sampling.nuts import metric, sampler
from jaxrig._sampling.nuts.trajectories import Draw, Point, State, Stats, StepSizeTuning
from jaxrig._sampling.nuts.warmup import WindowAdaptation

pytestmark = pytest.mark.filterwarnings("ignore::jaxrig.JaxrigWarning")


def covariance_of(found):
    factor = found.scale.T * found.stretched(np.eye(found.scale.size))
    return factor @ factor.T


@pytest.mark.parametrize("seed", range(10))
def test_a_gaussians_metric_is_its_covariance_wherever_the_draws_lie(seed):
    rng = np.random.default_rng(seed)
    size = rng.integers(1, 30)
    factor = rng.lognormal(0, 5, (size, 1)) * (np.eye(size) + rng.normal(size=(size, size)) / 3)
    whitened = 50 + rng.random((3 * size + 9, size))
    draws, gradients = whitened @ factor.T, np.linalg.solve(factor.T, whitened.T).T
    found = metric.estimate(draws, gradients, np.zeros((1, 1)))
    residual = np.linalg.solve(factor, np.linalg.solve(factor, covariance_of(found)).T)
    np.testing.assert_allclose(residual, np.eye(size), atol=0.02)
    assert metric.misfit(found.whiten_draws(draws), found.whiten_gradients(gradients)).max() < 1e-3
    np.testing.assert_allclose(
        found.unwhiten_gradients(found.whiten_gradients(gradients)), gradients
    )


def test_in_many_dimensions_a_slow_and_a_stiff_direction_are_found():
    rng = np.random.default_rng(0)
    axes = np.linalg.qr(rng.normal(size=(1000, 2))).Q
    truth = metric.Metric(np.ones((1, 1000)), axes, np.array([[8, 1 / 8]]))
    whitened = rng.normal(size=(128, 1000))
    draws, gradients = truth.stretched(whitened), truth.unwhiten_gradients(whitened)
    found = metric.estimate(draws, gradients, np.full((1, 1), 0.1))
    widths = np.linalg.svdvals(found.whiten_draws(truth.stretched(np.eye(1000))))
    assert widths.max() / widths.min() < 64 / 8
    assert np.mean(abs(widths - 1) < 0.2) > 0.98


@pytest.mark.parametrize("size", [3, 200])
@pytest.mark.parametrize("gradient", [0, 1e4, 1e20])
def test_a_chain_that_has_not_moved_gets_a_finite_metric(size, gradient):
    with np.errstate(all="ignore"):
        found = metric.estimate(
            np.full((4, size), 0.1), np.full((4, size), float(gradient)), np.ones((1, 1))
        )
    np.testing.assert_allclose(covariance_of(found), np.eye(size) / max(gradient, 1))


def standard():
    numpyro.sample("x", dist.Normal())


@pytest.mark.parametrize(
    ("kernel", "expected"),
    [
        (NUTS(standard), True),
        (
            NUTS(standard, target_accept_prob=0.9, max_tree_depth=5, init_strategy=init_to_median),
            True,
        ),
        (NUTS(standard, dense_mass=True), False),
        (NUTS(standard, dense_mass=[("x",)]), False),
        (NUTS(standard, inverse_mass_matrix=np.ones(2)), False),
        (NUTS(standard, adapt_mass_matrix=False), False),
        (NUTS(standard, regularize_mass_matrix=False), False),
        (NUTS(standard, adapt_step_size=False), False),
        (type("Own", (NUTS,), {})(standard), False),
        (HMC(standard), False),
    ],
)
def test_a_kernel_with_a_warmup_of_its_own_keeps_it(kernel, expected):
    assert sampler.can_replace(kernel) is expected


@pytest.mark.slow
def test_numpyros_adaptation_gives_numpyros_draws_and_gradients():
    found = jaxrig.sample(standard, key=3, chains=1, warmup=30, draws=20, adaptation="numpyro")
    mcmc = MCMC(NUTS(standard), num_warmup=30, num_samples=20, progress_bar=False)
    key, fields = jax.random.fold_in(jax.random.key(3), 0), {"extra_fields": ["num_steps"]}
    mcmc.warmup(key, collect_warmup=True, **fields)
    warming = mcmc.get_extra_fields()["num_steps"].sum()
    mcmc.run(mcmc.post_warmup_state.rng_key, **fields)
    np.testing.assert_allclose(found.samples["x"][0], mcmc.get_samples()["x"], rtol=1e-6)
    assert found.gradients == warming + mcmc.get_extra_fields()["num_steps"].sum()


@pytest.mark.slow
@pytest.mark.parametrize("x64", [True, False])
def test_skewed_correlated_and_badly_scaled_sites_have_their_distributions(x64):
    def model():
        a = numpyro.sample("a", dist.Normal(100, 30))
        numpyro.sample("b", dist.Normal(a, 0.1))
        numpyro.sample("c", dist.Gamma(2, 1e6))
        numpyro.sample("d", dist.Beta(1, 5))

    with jaxrig.override(x64=x64):
        found = jaxrig.sample(model, key=0, draws=5000)
    a, b, c, d = (found.samples[site][:, ::10].ravel() for site in "abcd")
    exact = (
        scipy.stats.norm(100, 30),
        scipy.stats.norm(0, 0.1),
        scipy.stats.gamma(2, 0, 1e-6),
        scipy.stats.beta(1, 5),
    )
    for draws, distribution in zip((a, b - a, c, d), exact, strict=True):
        assert scipy.stats.kstest(draws, distribution.cdf).pvalue > 1e-4
    assert found.stats["num_steps"].mean() < 10
    assert found.stats["energy"].mean() - found.stats["potential_energy"].mean() == pytest.approx(
        2, abs=0.1
    )


@pytest.mark.slow
def test_a_slow_direction_in_many_dimensions():
    def model():
        x = numpyro.sample("x", dist.ImproperUniform(dist.constraints.real, (), (400,)))
        numpyro.factor("density", -(jnp.sum(x**2) - 0.99 * 400 * x.mean() ** 2) / 2)

    found = jaxrig.sample(model, key=0, chains=2)
    assert (20 * found.samples["x"].mean(axis=2)).std() == pytest.approx(10, rel=0.1)
    assert np.diff(found.samples["x"]).var() == pytest.approx(2, rel=0.02)
    assert found.warnings == ()


@pytest.mark.slow
def test_no_trajectory_circles_a_whitened_gaussian():
    """In this many dimensions the step size is near pi / 15, where NUTS misses its U-turn."""
    found = jaxrig.sample(
        lambda: numpyro.sample("x", dist.Normal().expand([5000])), key=0, warmup=300, draws=20
    )
    assert found.stats["num_steps"].max() <= 31


@pytest.mark.slow
def test_every_random_start_comes_down_from_a_cliff():
    def model():
        x = numpyro.sample("x", dist.Normal().expand([3]))
        numpyro.factor("walls", -jnp.cosh(40 * x.sum()))

    found = jaxrig.sample(model, key=0, chains=30, warmup=200, draws=50)
    assert found.stats["potential_energy"].max() < 30
    assert found.samples["x"].std(axis=1).min() > 0.1


@pytest.mark.slow
def test_the_kernels_options_hold():
    def model():
        x = numpyro.sample("x", dist.Normal().expand([5]))
        doubled = jax.lax.while_loop(lambda c: c[0] < 1, lambda c: (c[0] + 1, 2 * c[1]), (0, x))[1]
        numpyro.factor("forward_only", -jnp.sum(doubled**2) / 2)

    options = {
        "target_accept_prob": 0.98,
        "max_tree_depth": (10, 2),
        "init_strategy": init_to_median,
    }
    found = jaxrig.sample(
        model, key=0, kernel=functools.partial(NUTS, forward_mode_differentiation=True, **options)
    )
    assert found.stats["accept_prob"].mean() == pytest.approx(0.98, abs=0.01)
    assert found.stats["num_steps"].max() == 3
    assert found.samples["x"].var() == pytest.approx(1 / 5, rel=0.1)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["horseshoe", "varying_slopes", "latent_field"])
def test_a_hard_posterior_gets_enough_draws(problems, name):
    runs = (jaxrig.sample(*problems.hard_posterior(name), key=key) for key in range(3))
    assert np.median([found._min_ess for found in runs]) > 400


def adapted(draws_of, steps=1000):
    """Two chains' state after a warm-up on 2 coordinates that is fed with made-up draws."""
    zeros, log_step = np.zeros((2, 2)), np.full(2, np.log(0.5))
    tuning = StepSizeTuning(log_step, log_step, np.zeros(2), np.full(2, 0.8))
    point, first = Point(zeros, zeros[0], zeros), metric.initial(zeros + 1, zeros)
    state, warmup, done = State(point, tuning, first, zeros, zeros), WindowAdaptation(steps, 10), 0
    while done < steps:
        span = range(done, done := done + warmup.steps_to_update(done, state))
        x, gradient, diverging = draws_of(span)
        ones = np.ones(diverging.shape)
        draws = Draw(Point(x, ones, gradient), Stats(diverging, ones, 7 * ones, ones / 2, ones))
        state = warmup.update(span, x[:, 0], draws, state) or state
    return state


def test_late_divergences_shrink_only_their_own_chains_step():
    rng = np.random.default_rng(0)

    def draws_of(span):
        x = rng.normal(size=(2, len(span), 2))
        return x, x, np.outer([True, False], np.isin(span, [600, 700, 800, 900]))

    shrunk, kept = np.exp(adapted(draws_of).tuning.average)
    assert kept == pytest.approx(0.5)
    assert 0.15 < shrunk < 0.25


def test_only_a_slow_chain_takes_its_metric_from_after_the_last_window():
    rng = np.random.default_rng(0)

    def draws_of(span):
        x = rng.normal(size=(2, len(span), 2))
        gradient = x.copy()
        x[0, :, 0], gradient[0, :, 0] = 9 * np.sin(np.array(span) / 9), 4 * gradient[0, :, 0]
        scale = 1 if span.start < 550 else 10
        return x * scale, gradient / scale, np.zeros((2, len(span)), bool)

    state = adapted(draws_of)
    assert (state.time_limits[:, 0] > 0).tolist() == [True, False]
    np.testing.assert_allclose(state.metric.widths[:, 0, 1], [10, 1], rtol=0.1)


@pytest.mark.slow
def test_only_a_slow_chain_has_its_trajectories_lengthened():
    def banana(bend):
        x = numpyro.sample("x", dist.Normal().expand([3]))
        numpyro.sample("y", dist.Normal(bend * x**2, 0.7))

    straight, bent = (jaxrig.sample(banana, (bend,), key=0, draws=5000) for bend in (0.0, 1.2))
    assert straight.stats["num_steps"].mean() < 6
    assert bent.summary()["y"]["ess_bulk"].min() > 4000
    assert bent.samples["y"].mean() == pytest.approx(1.2, abs=0.06)


@pytest.mark.slow
def test_a_funnels_trajectories_end_at_their_u_turns():
    def funnel():
        scale = jnp.exp(numpyro.sample("v", dist.Normal(0, 3)) / 2)
        numpyro.sample("x", dist.Normal(0, scale).expand([9]))

    stats = jaxrig.sample(funnel, key=0, chains=20).stats
    steps = np.ma.masked_array(stats["num_steps"], stats["diverging"])
    assert np.mean(steps.std(axis=1) > 0) > 0.8
