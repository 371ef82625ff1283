import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest

import jaxrig


def counts(n):
    rate = numpyro.sample("rate", dist.Exponential())
    numpyro.sample("n", dist.Poisson(rate), obs=n)


@pytest.mark.slow
@pytest.mark.parametrize("bad", [np.nan, -1.0])
def test_a_bad_observation_is_named_with_its_site(bad):
    with pytest.raises(jaxrig.NanError, match="Chain 0 cannot start") as caught:
        jaxrig.sample(counts, ([3.0, 0.0, bad],), key=0, init={"rate": [2, 2, 2, 2]})
    report = caught.value.report
    assert (report.site, report.file) == ("n", __file__)
    np.testing.assert_equal(report.observation, ((2,), bad))
    assert report.parameters["rate"] == pytest.approx(2)


@pytest.mark.slow
@pytest.mark.parametrize("rate", [-1, 0])
def test_a_start_outside_the_support_is_named(rate):
    with pytest.raises(ValueError, match=r"init\['rate'\].*outside"):
        jaxrig.sample(counts, ([3.0, 0.0, 1.0],), key=0, init={"rate": [1, 1, rate, 1]})


@pytest.mark.slow
def test_a_spoilt_gradient_is_traced_to_its_line():
    def model():
        x = numpyro.sample("x", dist.Normal())
        numpyro.factor("tail", jnp.where(x > 9, jnp.sqrt(x - 9), 0))

    with pytest.raises(jaxrig.NanError) as caught:
        jaxrig.sample(model, key=0)
    assert caught.value.report.phase == "backward"
    assert "jnp.sqrt(x - 9)" in caught.value.report.code
