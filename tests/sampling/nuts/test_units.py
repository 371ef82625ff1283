"""A posterior must not depend on the units in which a model is written."""

import functools

import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
from numpyro import sample

import jaxrig

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::jaxrig.JaxrigWarning")]

rng = np.random.default_rng(0)
X = np.linspace(0, 3, 20)
LINE, DECAY = rng.normal(1 + 2 * X, 0.3), rng.normal(5 * np.exp(-X / 1.2), 0.1)
GROUPS = rng.normal(rng.normal(0, 1, (8, 1)), 0.5, (8, 6))


def normals(unit):
    sample("plain", dist.Normal())
    sample("x", dist.Normal(200 * unit, unit))


def heavy_tails(unit):
    sample("plain", dist.Normal())
    sample("x", dist.StudentT(4, 3 * unit, unit))


def flat_priors(unit):
    line = sample("line", dist.ImproperUniform(dist.constraints.real, (), (2,)))
    noise = sample("x", dist.ImproperUniform(dist.constraints.positive, (), ()))
    sample("y", dist.Normal(line[0] + line[1] * X * unit, noise), obs=LINE * unit)


def lifetime(unit):
    curve = jnp.exp(-X * unit / sample("x", dist.Normal(unit, unit / 2)))
    sample("y", dist.Normal(sample("height", dist.Normal(0, 10)) * curve, 0.1), obs=DECAY)


def centred_groups(unit):
    prior = dist.Normal(
        sample("mean", dist.Normal(0, 5 * unit)), sample("x", dist.HalfNormal(unit))
    )
    sample("y", dist.Normal(sample("levels", prior.expand([8, 1])), unit / 2), obs=GROUPS * unit)


@functools.cache
def reference(model):
    return jaxrig.sample(model, (1.0,), key=1, draws=10_000).samples["x"]


@pytest.mark.parametrize("has_init", [False, True])
@pytest.mark.parametrize("model", [normals, heavy_tails, flat_priors, lifetime, centred_groups])
def test_the_draws_are_the_same_in_any_unit(model, has_init):
    levels, expected = [0.1, 0.5, 0.9], reference(model)
    for unit in (1e-30, 1e-15, 1e-6, 1e15, 1e30):
        init = {"x": np.median(expected) * unit} if has_init else None
        found = jaxrig.sample(model, (unit,), key=0, init=init)
        assert found.summary("x")["x"]["ess_bulk"] > 400, unit
        quantiles = np.quantile(found.samples["x"] / unit, levels)
        np.testing.assert_allclose(
            quantiles, np.quantile(expected, levels), atol=expected.std() / 4
        )


@pytest.mark.parametrize("init", [None, {"mass": 2e30}])
def test_a_site_moves_though_a_step_of_1_is_lost_in_its_rounding(init):
    def model():
        sample("index", dist.Normal(0, 1))
        sample("mass", dist.Normal(2e30, 1e28))

    mass = jaxrig.sample(model, key=0, init=init).samples["mass"]
    np.testing.assert_allclose([mass.mean(), mass.std()], [2e30, 1e28], atol=1e27)


@pytest.mark.parametrize("unit", [1e-30, 1e-15])
def test_a_site_that_init_leaves_out_starts_from_its_prior_in_far_units(unit):
    """From a uniform start, some chains end in a minor mode at a negative lifetime."""
    found = jaxrig.sample(lifetime, (unit,), key=0, init={"height": 5.0})
    np.testing.assert_allclose(np.median(found.samples["x"], axis=1) / unit, 1.19, atol=0.05)
