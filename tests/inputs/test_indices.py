"""An index in the data that runs past a parameter's end is an error, unless it cannot matter."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from numpy.testing import assert_allclose

import jaxrig

pytestmark = pytest.mark.slow

GROUP = np.array([0, 1, 2, 2])
Y, START = np.array([1.0, 2, 3, 5]), np.zeros(3)
RIGHT = [1, 2, 4]


def levels(p, group):
    return p[group]


def squares(p, group):
    return jnp.sum((levels(p, group) - Y) ** 2)


def hierarchy(group):
    level = numpyro.sample("level", dist.Normal().expand([3]))
    numpyro.sample("y", dist.Normal(levels(level, group)), obs=Y)


def one_by_one(p, group):
    return jax.lax.map(lambda i: levels(p, i), group)


def in_a_loop(p, group):
    return jax.lax.fori_loop(0, 4, lambda i, y: y.at[i].set(levels(p, group[i])), jnp.zeros(4))


def summed(p, group):
    return jaxrig.map_sum(lambda row: (levels(p, row[0]) - row[1]) ** 2, (group, Y))


CALLS = {
    "fit": lambda group: jaxrig.fit(levels, group, Y, START),
    "a captured index": lambda group: jaxrig.fit(lambda p, x: levels(p, group), None, Y, START),
    "under jit": lambda group: jaxrig.fit(jax.jit(levels), group, Y, START),
    "under vmap": lambda group: jaxrig.fit(jax.vmap(levels, (None, 0)), group, Y, START),
    "lax.map": lambda group: jaxrig.fit(one_by_one, group, Y, START),
    "fori_loop": lambda group: jaxrig.fit(in_a_loop, group, Y, START),
    "a zero amplitude": lambda group: jaxrig.fit(lambda p, g: p[0] * levels(p[1:], g), group, Y, np.zeros(4)),
    "a threshold": lambda group: jaxrig.fit(lambda p, g: jnp.maximum(levels(p, g), 1), group, Y, START),
    "a logarithm": lambda group: jaxrig.fit(lambda p, g: jnp.log(levels(p, g) - 1), group, Y, START + 2),
    "nansum": lambda group: jaxrig.minimize(lambda p: jnp.nansum((levels(p, group) - Y) ** 2), START),
    "through a table": lambda group: jaxrig.fit(lambda p, g: levels(p, jnp.array([0, 1, 1])[g]), group, Y, START),
    "a likelihood": lambda group: jaxrig.fit(lambda p, x: p[0], None, Y, START + 1, likelihood=lambda m, p: dist.Normal(m, levels(p, group))),
    "fit_many": lambda group: jaxrig.fit_many(levels, group, [Y, Y], START),
    "the last of many": lambda group: jaxrig.fit_many(levels, np.array([GROUP] * 19 + [group]), [Y] * 20, START, per_set="x"),
    "predict": lambda group: jaxrig.fit(levels, GROUP, Y, START).predict(group),
    "minimize": lambda group: jaxrig.minimize(squares, START, args=(group,)),
    "map_sum": lambda group: jaxrig.minimize(summed, START, args=(group,)),
    "minimize_many": lambda group: jaxrig.minimize_many(squares, START, np.array([GROUP, group])),
    "sample": lambda group: jaxrig.sample(hierarchy, (group,), key=0),
    "sample_many": lambda group: jaxrig.sample_many(hierarchy, [GROUP, group], key=0),
}  # fmt: skip


@pytest.mark.parametrize("call", CALLS)
def test_groups_numbered_from_one_are_refused(call):
    line = levels.__code__.co_firstlineno + 1
    with pytest.raises(ValueError, match=rf"test_indices.py:{line} in levels.*index.*shape \(3,\)"):
        CALLS[call](GROUP + 1)


def test_the_right_one_of_two_lookups_is_named():
    def model(p, x):
        good = p[x[0]]
        return good + levels(p, x[1]) + p[x[0]]

    with pytest.raises(ValueError, match="in levels"):
        jaxrig.fit(model, (GROUP, GROUP - 4), Y, START)


def test_an_index_that_cannot_matter_is_let_through():
    padded, y, counts = np.r_[GROUP, 99], np.r_[Y, 7], np.arange(5) < 4
    for found in (
        jaxrig.fit(levels, GROUP - 3, Y, START),
        jaxrig.fit(levels, padded, y, START, mask=counts),
        jaxrig.fit(lambda p, g: p.at[g].get(mode="clip"), GROUP + (GROUP > 1), Y, START),
        jaxrig.minimize(lambda p, g: jnp.sum(counts * (p[g] - y) ** 2), START, args=(padded,)),
    ):
        assert_allclose(found.params, RIGHT, rtol=1e-6)
    table = jaxrig.fit(lambda p, g: p * jnp.ones(3)[g], padded, y, 1.0)
    assert_allclose(table.params, y.mean())


@pytest.mark.filterwarnings("ignore::jaxrig.JaxrigWarning")
def test_a_masked_observation_of_a_numpyro_model_may_have_any_index():
    def model(group):
        level = numpyro.sample("level", dist.Normal().expand([3]))
        numpyro.sample("y", dist.Normal(level[group]).mask(group < 3), obs=Y)

    posterior = jaxrig.sample(model, (np.array([0, 1, 2, 9]),), key=0)
    assert_allclose(posterior.samples["level"].mean((0, 1)), Y[:3] / 2, atol=0.1)
    with pytest.raises(ValueError, match="index"):
        posterior.predict(np.array([0, 1, -4, 2]), key=0)


def test_inside_a_map_it_is_a_status():
    fits = jaxrig.map(
        lambda group: jaxrig.fit(levels, group, Y, START), np.array([GROUP, GROUP + 1])
    )
    assert fits.status.tolist() == [jaxrig.FitStatus.CONVERGED, jaxrig.FitStatus.BAD_DATA]
    assert_allclose(fits.params[0], RIGHT, rtol=1e-6)
