"""A batch runs a loop only for the items that reach it.

Each loop here would be endless for the other items. To fail and not hang, it reports every step to
`check_steps`, which refuses one too many.
"""

import equinox.internal
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from jax import lax

import jaxrig

MOST_STEPS = 200


def check_steps(count):
    assert (count < MOST_STEPS).all(), "a loop ran for an item that should not have reached it"
    return count + np.int32(1)


def shrink(x, sign):
    """Ends only if `x` has this sign."""

    def step(state):
        value, count = state
        like = jax.ShapeDtypeStruct((), np.int32)
        return value * 0.1, jax.pure_callback(check_steps, like, count, vmap_method="expand_dims")

    def continues(state):
        return (sign * state[0] > 1e-6) | (sign * state[0] <= 0)

    return lax.while_loop(continues, step, (x, np.int32(0)))[0]


def branches(x):
    return lax.cond(x > 0, lambda x: shrink(x, 1), lambda x: shrink(x, -1), x)


def one_branch_of_three(x):
    choices = [jnp.cos, lambda x: shrink(x, 1), jnp.sin]
    return lax.switch(jnp.where(x > 0, 1, jnp.where(x < -1, 0, 2)), choices, x)


def nested_branches(x):
    inner = lambda x: lax.cond(x > 1, lambda x: shrink(x - 1, 1), lambda x: shrink(x - 1, -1), x)  # noqa: E731
    return lax.cond(x > 0, inner, lambda x: shrink(x, -1), x)


def loop_in_a_loop(x):
    """The inner loop is endless for an item that has left the outer one."""
    step = lambda state: (state[0] - 0.5, state[1] + shrink(state[0], 1))  # noqa: E731
    return lax.while_loop(lambda state: state[0] > 0 * x, step, (x, 0.0))[1]


def branch_in_a_scan(x):
    return lax.scan(lambda y, _: (-1e6 * jax.jit(branches)(y), None), x, length=3)[0]


def branch_with_keys(x):
    def draw(key):
        return jax.random.fold_in(key, 1), shrink(x, 1), x > 1

    key, y, is_large = lax.cond(
        x > 0, jax.checkpoint(draw), lambda key: (key, x, False), jax.random.key(3)
    )
    return jax.random.uniform(key) + y + is_large


@jax.custom_jvp
def with_a_rule(x):
    return branches(x)


with_a_rule.defjvp(lambda x, dx: (branches(*x), 2 * dx[0]))


def in_a_branch(fn):
    return lambda x: lax.cond(x > 0, fn, jnp.cos, x)


def scanned(x):
    return lax.scan(lambda y, _: (1e6 * shrink(y, 1), None), x, length=2)[0]


def with_a_table(x):
    return shrink(x + (np.arange(2000.0) * x)[3], 1)


def in_the_test(x):
    return lax.while_loop(lambda y: shrink(x, 1) + y < 3, lambda y: y + 1, x)


def checked_root(x):
    def root(x):
        assert (x > 0).all()
        return np.sqrt(x)

    return jax.pure_callback(root, jax.typeof(x), x, vmap_method="expand_dims")


@jax.custom_vjp
def with_a_backward_rule(x):
    return shrink(x, 1)


with_a_backward_rule.defvjp(lambda x: (shrink(x, 1), None), lambda _, bar: (3 * bar,))


def equinox_loop(x, **options):
    """Its test asks whether any item of the batch goes on."""
    continues = lambda y: (y > 1e-3) | (y <= 0)  # noqa: E731
    return equinox.internal.while_loop(continues, lambda y: y / 2, x, kind="lax", **options)


def equinox_loop_in_a_loop(x):
    step = lambda state: (state[0] - 1, state[1] + equinox_loop(state[0], max_steps=64))  # noqa: E731
    return lax.while_loop(lambda state: state[0] > 0, step, (x, 0 * x))[1]


FUNCTIONS = {
    "Equinox's loop in a branch": in_a_branch(lambda x: equinox_loop(x, max_steps=64)),
    "Equinox's loop in a loop": equinox_loop_in_a_loop,
    "Equinox's check in a branch": in_a_branch(lambda x: equinox.error_if(x, x < 0, "negative")),
    "scan in a branch": in_a_branch(scanned),
    "captured array in a branch": in_a_branch(jax.jit(with_a_table)),
    "loop in a loop's test": in_a_branch(in_the_test),
    "callback in a branch": in_a_branch(checked_root),
    "custom derivative in a branch": in_a_branch(with_a_backward_rule),
    "branches": branches,
    "one branch of three": one_branch_of_three,
    "nested branches": nested_branches,
    "loop in a loop": loop_in_a_loop,
    "branch in a scan": branch_in_a_scan,
    "branch with keys": branch_with_keys,
    "custom derivative": with_a_rule,
    "checkpointed": jax.checkpoint(branches),
}
XS = np.array([0.3, -0.7, 1.6, -2.2, 0.9, 2.4, -0.1, -1.3])


def in_a_loop(fn, xs):
    return np.array(list(map(jax.jit(fn), xs)))


@pytest.mark.slow
def test_plain_vmap_would_not_end():
    with pytest.raises(Exception, match="should not have reached"):
        jax.vmap(branches)(XS).block_until_ready()


@pytest.mark.parametrize("name", FUNCTIONS)
@pytest.mark.slow
def test_a_batch_gives_what_a_loop_does(name):
    fn = FUNCTIONS[name]
    for xs in (XS, abs(XS), -abs(XS)):  # in the last two, no item selects one of the branches
        np.testing.assert_allclose(jaxrig.map(fn, xs, batch_size=4, devices=1), in_a_loop(fn, xs))


@given(xs=st.lists(st.sampled_from(XS.tolist()), min_size=5, max_size=8))
@pytest.mark.slow
def test_any_mixture_of_items(xs):
    found = jaxrig.map(nested_branches, xs, batch_size=4, devices=1)
    np.testing.assert_allclose(found, in_a_loop(nested_branches, xs))


@pytest.mark.slow
@pytest.mark.parametrize("batch_size", [1, 4])
def test_under_jit_and_vmap_and_in_a_sum(batch_size):
    def mapped(xs):
        return jaxrig.map(branches, xs, batch_size=batch_size)

    expected = in_a_loop(branches, XS)
    np.testing.assert_allclose(jax.jit(mapped)(XS), expected)
    both = jax.vmap(mapped)(np.stack([XS, XS[::-1]]))
    np.testing.assert_allclose(both, [expected, expected[::-1]])
    np.testing.assert_allclose(jaxrig.map_sum(branches, XS, batch_size=batch_size), expected.sum())


@pytest.mark.slow
def test_a_map_inside_a_batch():
    found = jaxrig.map(
        lambda row: jaxrig.map(branches, row), XS.reshape(4, 2), batch_size=4, devices=1
    )
    np.testing.assert_allclose(found.ravel(), in_a_loop(branches, XS))


@pytest.mark.slow
def test_derivatives():
    def slopes(fn):
        return jax.jvp(lambda xs: jaxrig.map(fn, xs, batch_size=4, devices=1), (XS,), (np.ones(8),))

    np.testing.assert_allclose(slopes(branches)[1], in_a_loop(branches, XS) / XS)
    total = lambda xs: jaxrig.map_sum(with_a_rule, xs, batch_size=4, devices=1)  # noqa: E731
    np.testing.assert_allclose(jax.grad(total)(XS), 2)
    fn = in_a_branch(with_a_backward_rule)
    found = jax.grad(lambda xs: jaxrig.map_sum(fn, xs, batch_size=4, devices=1))(XS)
    np.testing.assert_allclose(found, np.where(XS > 0, 3, -np.sin(XS)))


@pytest.mark.slow
def test_a_reverse_derivative_through_a_guarded_branch():
    def fn(x, a):
        root = lambda x: jnp.sqrt(a * abs(x)) + shrink(lax.stop_gradient(x), 1)  # noqa: E731
        return lax.cond(x > 0, root, lambda x: a * x, x)

    total = lambda xs, a: jaxrig.map_sum(fn, xs, args=(a,), batch_size=4, devices=1)  # noqa: E731
    by_xs, by_a = jax.grad(total, (0, 1))(XS, 2.0)
    roots = np.sqrt(2 * abs(XS))
    np.testing.assert_allclose(by_xs, np.where(XS > 0, 1 / roots, 2))
    np.testing.assert_allclose(by_a, np.where(XS > 0, XS / roots / 2, XS).sum())


@pytest.mark.slow
def test_items_that_lie_over_the_users_mesh():
    def fn(x):  # with no callback, which such a mesh does not take
        def halve(y):
            step = lambda state: (state[0] / 2, state[1] + 1)  # noqa: E731
            continues = lambda state: ((state[0] > 0.01) | (state[0] < 0)) & (state[1] < MOST_STEPS)  # noqa: E731
            return lax.while_loop(continues, step, (y, 0 * y))[1]

        return lax.cond(x > 0, jax.checkpoint(halve), jnp.zeros_like, x) + lax.cond(
            x > 1, halve, jnp.sign, x
        )

    with jax.set_mesh(jax.make_mesh((jax.device_count(),), ("rows",))):
        found = jax.jit(lambda xs: jaxrig.map(fn, xs))(jax.device_put(XS, jax.P("rows")))
    np.testing.assert_array_equal(found, in_a_loop(fn, XS))
