import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from numpyro.infer.util import log_density, potential_energy

import jaxrig

X = np.array([3.0, 2.0, 1.0, 0.0])


def model(y):
    level = numpyro.sample("level", dist.Normal(0, 10))
    width = numpyro.sample("width", dist.HalfNormal(1))
    distance = jnp.sqrt((X - level) ** 2)
    with numpyro.plate("points", 4):
        numpyro.sample("y", dist.LogNormal(distance, width), obs=y)


def density(params, y):
    return log_density(model, (y,), {}, params)[0]


@pytest.mark.slow
def test_a_nan_among_the_observations():
    y = np.array([1, 2, np.nan, 4])
    report = jaxrig.find_nan(jax.jit(density), ({"level": 0.5, "width": 2.0}, y), infs=True)
    assert (report.site, report.argument, report.index) == ("y", "args[1]", (2,))
    assert report.parameters == {"level": 0.5, "width": 2.0}
    assert report.observation[0] == (2,)
    assert report.code.startswith('numpyro.sample("y"')
    assert "level=0.5, width=2" in str(report)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:Out-of-support")
def test_an_observation_outside_the_support():
    y = np.array([1, -2.0, 3, 4])
    report = jaxrig.find_nan(density, ({"level": 0.5, "width": 2.0}, y), infs=True)
    assert (report.site, report.observation) == ("y", ((1,), -2))
    assert report.code.startswith('numpyro.sample("y"')


@pytest.mark.slow
def test_a_bad_gradient_in_the_models_own_code():
    def energy(params):
        return potential_energy(model, (np.ones(4),), {}, params)

    report = jaxrig.find_nan(jax.value_and_grad(energy), ({"level": 1.0, "width": 0.0},))
    assert (report.site, report.phase, report.index) == ("y", "backward", (2,))
    assert report.parameters == {"level": 1, "width": 1}
    assert report.code.startswith("distance =")


@pytest.mark.slow
def test_a_negative_scale_is_blamed_on_its_site():
    def model():
        spread = numpyro.sample("spread", dist.Normal())
        numpyro.sample("first", dist.Normal(0, 1), obs=1.0)
        numpyro.sample("second", dist.Normal(0, spread), obs=1.0)

    report = jaxrig.find_nan(lambda p: log_density(model, (), {}, p)[0], ({"spread": -1.0},))
    assert (report.site, report.primitive, report.parameters) == ("second", "log", {"spread": -1})
    assert '"second"' in report.code


@pytest.mark.slow
def test_a_bad_gradient_is_not_blamed_on_the_site_that_it_runs_back_to():
    def model():
        x = numpyro.sample("x", dist.Normal())
        numpyro.sample("y", dist.Normal(jnp.sqrt(x * x)), obs=1.0)

    gradient = jax.grad(lambda params: potential_energy(model, (), {}, params))
    assert jaxrig.find_nan(gradient, ({"x": 0.0},)).site == "y"
