import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxrig


def draw(key, scale):
    return scale * jax.random.normal(key, (2,))


@pytest.mark.slow
@pytest.mark.parametrize("n", [0, 1, 11])
@pytest.mark.parametrize("devices", [1, 3])
def test_replicate_i_gets_fold_in_i(backend, n, devices):
    found = jaxrig.replicate(draw, n, key=5, args=(2.0,), backend=backend, devices=devices)
    expected = [draw(jax.random.fold_in(jax.random.key(5), i), 2.0) for i in range(n)]
    np.testing.assert_allclose(found, np.reshape(expected, (n, 2)), rtol=1e-14)


@pytest.mark.slow
def test_every_form_of_key_gives_the_same():
    expected = jaxrig.replicate(draw, 3, key=7, args=(1,))
    for key in (np.int32(7), jax.random.key(7), jax.random.PRNGKey(7)):
        np.testing.assert_array_equal(jaxrig.replicate(draw, 3, key=key, args=(1,)), expected)
    for key in (7, jax.random.key(7)):
        found = jax.jit(lambda key: jaxrig.replicate(draw, 3, key=key, args=(1,)))(key)
        np.testing.assert_allclose(found, expected, rtol=1e-14)


def test_a_new_key_compiles_nothing(compilations):
    first = jaxrig.replicate(draw, 9, key=0, args=(1.0,))
    compilations.clear()
    second = jaxrig.replicate(draw, 9, key=1, args=(1.0,))
    assert not compilations
    assert not np.allclose(first, second)


def refit(key, design, outcome):
    rows = jax.random.randint(key, outcome.shape, 0, len(outcome))
    x, y = design[rows], outcome[rows]

    def newton_step(_, beta):
        p = jax.nn.sigmoid(x @ beta)
        return beta + jnp.linalg.solve((x.T * p * (1 - p)) @ x, x.T @ (y - p))

    return jax.lax.fori_loop(0, 6, newton_step, jnp.zeros(3)), rows @ jnp.arange(len(rows))


@pytest.mark.slow
def test_bootstrap_of_the_wells_data(problems):
    runs = [
        jaxrig.replicate(refit, 4001, key=0, args=problems.wells(), devices=n) for n in (1, 2, 3)
    ]
    betas, resamples = runs[0]
    np.testing.assert_allclose(betas.std(axis=0, ddof=1), [0.0821, 0.1058, 0.0452], rtol=0.05)
    assert len(np.unique(resamples)) > 3990
    for other_betas, other_resamples in runs[1:]:
        np.testing.assert_array_equal(other_resamples, resamples)
        np.testing.assert_allclose(other_betas, betas, atol=1e-12)


@pytest.mark.slow
@pytest.mark.parametrize("batch_size", ["auto", 4])
@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit], ids=["plain", "jit"])
def test_rbg_keys_give_what_a_loop_gives(batch_size, wrap):
    key = jax.random.key(0, impl="rbg")
    found = wrap(lambda key: jaxrig.replicate(draw, 5, key=key, args=(1,), batch_size=batch_size))(
        key
    )
    np.testing.assert_allclose(found, [draw(jax.random.fold_in(key, i), 1) for i in range(5)])
