"""Slips that would otherwise give a confident, wrong posterior, or the wrong advice."""

import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest

import jaxrig
from jaxrig._sampling import usage_errors
from jaxrig._sampling.arguments import Call
from jaxrig._sampling.models import Snapshot

X = np.linspace(-1, 1, 6)


def line(x, y=None):
    numpyro.sample("y", dist.Normal(numpyro.sample("slope", dist.Normal()) * x), obs=y)


def in_a_plate(x, y):
    slope = numpyro.sample("slope", dist.Normal())
    with numpyro.plate("points", len(x)):
        numpyro.sample("y", dist.Normal(slope * x), obs=y)


def with_factor(x, unused=None):
    numpyro.factor("y", dist.Normal(numpyro.sample("mu", dist.Normal())).log_prob(x))


def found_in(model, *args):
    call = Call(model, args, {})
    snapshot = Snapshot.of(call)
    assert snapshot.sites.latent
    return list(usage_errors.find(call, snapshot.sites))


@pytest.mark.parametrize(
    "call", [(line, X, X[:, None]), (line, X[:, None], X), (in_a_plate, X, X[:, None])]
)
def test_a_column_against_a_row_is_found(call):
    (slip,) = found_in(*call)
    assert "(6, 1)" in slip
    assert "every observation with every prediction" in slip


@pytest.mark.parametrize(
    "call",
    [
        (line, X, X),
        (line, 1.0, X),
        (line, X, np.tile(X, (3, 1))),
        (line, X[:, None], np.tile(X, (6, 1))),
        (with_factor, X),
        (lambda: numpyro.sample("x", dist.Normal()),),
    ],
)
def test_repeated_measurements_factors_and_plain_densities_are_not_slips(call):
    assert found_in(*call) == []


def test_sample_warns_before_it_samples_the_prior():
    with pytest.raises(jaxrig.JaxrigWarning, match=r"draws of the prior.* None for y"):
        jaxrig.sample(line, (X,), key=0)  # the suite makes errors of warnings


@pytest.mark.parametrize(
    ("use", "mend"), [(np.exp, r"jnp\.exp for np\.exp"), (lambda a: max(a, 0), r"jnp\.where")]
)
def test_what_cannot_be_traced_gets_the_advice_that_a_fit_gives(use, mend):
    def model():
        numpyro.sample("y", dist.Normal(use(numpyro.sample("a", dist.Normal()))), obs=X)

    with pytest.raises(TypeError, match=mend):
        jaxrig.sample(model, key=0)


def test_a_missing_argument_gets_no_advice_on_tracing():
    with pytest.raises(TypeError, match="missing 1 required") as caught:
        jaxrig.sample(in_a_plate, (X,), key=0)
    assert "traces the arrays" not in str(getattr(caught.value, "__notes__", ""))
