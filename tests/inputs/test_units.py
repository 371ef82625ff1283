"""Every call refuses quantities whose bare numbers would give a wrong result."""

import astropy.units as u
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pint
import pytest
from numpy.testing import assert_allclose

import jaxrig

pytestmark = pytest.mark.filterwarnings("ignore::pint.UnitStrippedWarning")

Q = pint.UnitRegistry().Quantity
ONES = np.ones(4)


def model(y, sigma):
    numpyro.sample("y", dist.Normal(numpyro.sample("mean", dist.Normal(0, 9)), sigma), obs=y)


def squares(p, y, sigma):
    return jnp.sum(((y - p) / sigma) ** 2)


CALLS = {
    "map": lambda a, b: jaxrig.map(jnp.add, a, args=(b,)),
    "map over a dict": lambda a, b: jaxrig.map(lambda x: x["a"] + x["b"], {"a": a, "b": b}),
    "imap": lambda a, b: list(jaxrig.imap(jnp.add, a, args=(b,))),
    "map_sum": lambda a, b: jaxrig.map_sum(jnp.add, a, args=(b,)),
    "shard": lambda a, b: jaxrig.shard((a, b)),
    "replicate": lambda a, b: jaxrig.replicate(lambda _, a, b: a + b, 2, key=0, args=(a, b)),
    "bootstrap": lambda a, b: jaxrig.bootstrap(sum, (a, b), n=9, key=0),
    "bootstrap with args": lambda a, b: jaxrig.bootstrap(jnp.dot, a, args=(b,), n=9, key=0),
    "minimize": lambda a, b: jaxrig.minimize(squares, 1, args=(a, b)),
    "minimize_many": lambda a, b: jaxrig.minimize_many(squares, 1, a, args=(b,)),
    "sample": lambda a, b: jaxrig.sample(model, (a,), kwargs={"sigma": b}, key=0),
    "sample_many": lambda a, b: jaxrig.sample_many(model, a, args=(b,), key=0),
    "chi2": lambda a, b: jaxrig.kernels.chi2(ONES, a, b),
}


@pytest.mark.parametrize("call", CALLS.values(), ids=CALLS)
@pytest.mark.parametrize(
    ("a", "b"),
    [(ONES * u.m, ONES * u.cm), (Q(ONES, "m"), Q(ONES, "ft")), (ONES * u.m, Q(ONES, "cm"))],
    ids=["astropy", "pint", "both"],
)
def test_two_units_of_one_kind_are_refused(call, a, b):
    with pytest.raises(ValueError, match="only their numbers would be used"):
        call(a, b)


@pytest.mark.parametrize("unit", [u.m, u.s])
def test_one_unit_of_each_kind_gives_the_numbers_that_astropy_does(unit):
    a, b = np.arange(4.0) * u.m, 2 * unit
    assert_allclose(jaxrig.map(jnp.divide, a, args=(b,)), (a / b).value)


@pytest.mark.filterwarnings("ignore::jaxrig.JaxrigWarning")
@pytest.mark.slow
def test_a_posterior_predicts_only_from_plain_numbers():
    posterior = jaxrig.sample(model, (ONES * u.m, 1 * u.m), key=0, chains=1, warmup=20, draws=20)
    with pytest.raises(ValueError, match=r"args\[1\] is in cm, but this result records no unit"):
        posterior.predict(None, 100 * u.cm, key=0)
