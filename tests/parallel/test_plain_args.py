"""Numbers in `args` that `fn` needs as plain values, and Equinox modules as items."""

import math

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxrig

XS = np.arange(1.0, 6.0)


def ramp(x, length, is_rising, slope, offset):
    y = slope * x * jnp.arange(length) + offset
    return y if is_rising else y[::-1]


def by_loop(fn, *args):
    return np.stack([fn(x, *args) for x in XS])


def by_case(x, n):
    match n:
        case int():
            return x + n
    return x


def gain_or_zero(x, scale, n):
    try:
        return x * scale * math.factorial(n)
    except TypeError:
        return 0 * x


@pytest.mark.parametrize(
    "fn",
    [
        gain_or_zero,
        lambda x, scale, n: x * scale * {"band3": 5.0}.get(f"band{n}", 0.0),
        lambda x, scale, n: x * scale * {"band3": 5.0}.get("band%s" % n, 0.0),  # noqa: UP031
        lambda x, scale, n: x * scale * len(str(n + 7)),
    ],
)
def test_a_number_whose_tracer_would_be_caught_or_printed_is_plain(fn, compilations):
    np.testing.assert_allclose(jaxrig.map(fn, XS, args=(2.0, 3)), by_loop(fn, 2.0, 3))
    compilations.clear()
    np.testing.assert_allclose(jaxrig.map(fn, XS, args=(0.5, 3)), by_loop(fn, 0.5, 3))
    assert not compilations


def test_an_items_error_may_be_caught_only_by_its_name():
    def log_or_nan(x):
        try:
            return math.log(x.sum() - 2) + 0 * x
        except Exception:
            return jnp.nan * x

    def checked_log(x):
        try:
            assert x > 0
        except jax.errors.TracerBoolConversionError:
            return jnp.log(x)
        return np.log(x)

    for call in (
        lambda: jaxrig.map(log_or_nan, XS),
        lambda: jax.jit(lambda xs: jaxrig.map_sum(log_or_nan, xs))(XS),
        lambda: jaxrig.bootstrap(log_or_nan, XS, n=9, key=0),
    ):
        with pytest.raises(TypeError, match=r"in log_or_nan, catches the error that JAX raises"):
            call()
    np.testing.assert_allclose(jaxrig.map(checked_log, XS), np.log(XS))


@pytest.mark.parametrize("eager", [False, True])
@pytest.mark.parametrize(
    ("fn", "args"),
    [
        (lambda x, flag: -x if flag is True else x, (True,)),
        (lambda x, n: x * n if isinstance(n, (tuple, int)) else x, (3,)),
        (by_case, (3,)),
        (lambda x, n: x * n if type(n) in (int, bool) else x, (3,)),
        (lambda x, n: x * n if isinstance(n, int | np.integer) else x, (np.int64(3),)),
        (lambda x, a: x * a if np.isscalar(a) else x, (2.5,)),
        (ramp, (3, False, 2.0, 1)),
        (ramp, (np.int64(2), np.True_, 2.0, 1)),
        (lambda x, n: sum(x**k for k in range(n)), (4,)),
        (lambda x, n: {1: jnp.sin, 2: jnp.cos}[n](x), (2,)),
        (
            lambda x, o: jnp.sum(x * jnp.ones(o["shape"]), o["axis"]),
            ({"shape": (2, 3), "axis": 1},),
        ),
        (lambda x, n: jax.lax.scan(lambda y, _: (y * x, y), 1.0, length=n)[1], (3,)),
        (lambda x, a: x * math.exp(a), (0.5,)),
        (lambda x, n, weights: jnp.array(weights)[:n] * x, (2, [0.5 * i for i in range(20)])),
    ],
)
@pytest.mark.slow
def test_as_in_a_loop(fn, args, eager):
    with jaxrig.override(eager=eager):
        np.testing.assert_allclose(jaxrig.map(fn, XS, args=args), by_loop(fn, *args))


@pytest.mark.parametrize(
    ("fn", "args"),
    [
        (lambda x, n: x * 10**-n, (3,)),
        (lambda x, n: jax.lax.cond(x > 2, lambda: x * 10**-n, lambda: x), (3,)),
        (lambda x, n: jax.lax.fori_loop(0, 2, lambda _, y: y * 10**-n, x), (3,)),
        (lambda x, n: jax.lax.while_loop(lambda y: y > 10**-n, lambda y: y / 2, x), (3,)),
        (lambda x, n: jax.checkpoint(lambda y: y * 10**-n)(x), (3,)),
        (lambda x, n: x * (n * 10**9 * 10**9 / 2), (50,)),
        (lambda x, n: x * ((n + n) / 2), (2**62,)),
        (lambda x, n: x * (1 / 2**n), (64,)),
        (lambda x, n, m: x / (1.0 * (n * m)), (2**40, 2**30)),
    ],
)
@pytest.mark.parametrize("eager", [False, True])
def test_integer_arithmetic_is_pythons(fn, args, eager):
    with jaxrig.override(eager=eager):
        np.testing.assert_allclose(jaxrig.map(fn, XS, args=args), by_loop(fn, *args))


def test_an_integer_too_large_for_jax_is_an_error():
    with pytest.raises(OverflowError):
        jaxrig.map(lambda x, n: jnp.int64(1) * 2**n, XS, args=(64,))


def test_an_inverted_flag_stays_a_bool():
    found = jaxrig.map(lambda x, a, b: jnp.where(~a | b, 0, x), XS, args=(True, False))
    np.testing.assert_array_equal(found, XS)


def test_flags_add_up():
    np.testing.assert_allclose(
        jaxrig.map(lambda x, a, b: x * (a + b), XS, args=(True, True)), 2 * XS
    )


@pytest.mark.parametrize("eager", [False, True])
def test_a_number_may_still_be_used_as_an_array(eager):
    def fn(x, n, flag):
        return jnp.where(~flag, 0, x * n.astype(float))

    with jaxrig.override(eager=eager):
        np.testing.assert_allclose(jaxrig.map(fn, XS, args=(2, True)), 2 * XS)


def test_a_seed_or_an_offset_stays_traced(compilations):
    def fn(x, seed, offset):
        return x * (2 * offset + 1) + jax.random.normal(jax.random.key(seed))

    jaxrig.map(fn, XS, args=(1, 2))
    compilations.clear()
    found = jaxrig.map(fn, XS, args=(3, 4))
    assert not compilations
    np.testing.assert_allclose(found, by_loop(fn, 3, 4))


def test_a_count_of_steps_allows_a_gradient():
    def power(x, n):
        return jax.lax.fori_loop(0, n, lambda _, y: y * x, 1.0)

    slopes = jax.grad(lambda xs: jaxrig.map_sum(power, xs, args=(3,)))(XS)
    np.testing.assert_allclose(slopes, 3 * XS**2)


def test_each_value_has_its_own_program_and_other_numbers_stay_traced(compilations):
    cases = [(3, True, 2.0, 1), (4, True, 2.0, 1), (3, False, 2.0, 1), (3, True, 0.5, 7)]
    found = [jaxrig.map(ramp, XS, args=args) for args in cases[:-1]]
    compilations.clear()
    found.append(jaxrig.map(ramp, XS, args=cases[-1]))
    assert not compilations
    for y, args in zip(found, cases, strict=True):
        np.testing.assert_allclose(y, by_loop(ramp, *args))


def test_a_flag_may_decide_whether_another_number_is_needed():
    def fn(x, is_long, n):
        return x * jnp.ones(n).sum() if is_long else x + n

    for args in (False, 2), (True, 2), (True, 3), (False, 3):
        np.testing.assert_allclose(jaxrig.map(fn, XS, args=args), by_loop(fn, *args))


@pytest.mark.slow
def test_in_the_other_calls():
    def slope(a):
        return jaxrig.map_sum(ramp, XS, args=(3, True, a, 0)).sum()

    assert jax.jit(jax.grad(slope))(2.0) == 3 * XS.sum()
    draws = jaxrig.replicate(lambda key, n: jax.random.normal(key, (n,)), 4, key=0, args=(2,))
    np.testing.assert_allclose(
        draws[3], jax.random.normal(jax.random.fold_in(jax.random.key(0), 3), (2,))
    )
    with jaxrig.override(debug_nans=True), pytest.raises(jaxrig.NanError) as caught:
        jaxrig.map(lambda x, n: {2: jnp.log}[n](3.5 - x), XS, args=(2,))
    assert (caught.value.report.item, caught.value.report.primitive) == (3, "log")


def test_an_error_names_the_users_function_and_the_real_cause():
    def stepped(x, n):
        return jnp.ones(n) if x > 2 else jnp.zeros(n)

    with pytest.raises(jax.errors.TracerBoolConversionError, match=r"stepped at .*test_plain_args"):
        jaxrig.map(stepped, XS, args=(2,))


@pytest.fixture(scope="module")
def ensemble():
    def make(key):
        return eqx.nn.MLP(2, 1, 3, 1, key=key), eqx.nn.Dropout(0.5, inference=True)

    keys = jax.random.split(jax.random.key(0), 3)
    return eqx.filter_vmap(make)(keys), list(map(make, keys))


def predict(layers, x):
    return layers[1](layers[0](x))


@pytest.mark.slow
def test_a_stacked_module_has_one_model_in_each_item(ensemble):
    (stacked, models), x = ensemble, np.array([1.0, -2.0])
    expected = np.stack([predict(model, x) for model in models])
    np.testing.assert_allclose(jaxrig.map(predict, stacked, args=(x,)), expected)
    sharded = jaxrig.shard(stacked)
    np.testing.assert_allclose(jaxrig.map_sum(predict, sharded, args=(x,)), expected.sum(0))
    assert eqx.tree_equal(sharded.gather(), stacked)


@pytest.mark.parametrize("eager", [False, True])
@pytest.mark.slow
def test_a_module_may_be_returned(ensemble, eager):
    (networks, _), _ = ensemble
    with jaxrig.override(eager=eager):
        assert eqx.tree_equal(jaxrig.map(lambda network: network, networks), networks)


class Layer(eqx.Module):
    weight: jax.Array
    sizes: list


def test_a_list_of_numbers_in_a_module_is_shared_unless_it_could_be_items():
    def fn(layer):
        return layer.weight * sum(layer.sizes)

    np.testing.assert_allclose(jaxrig.map(fn, Layer(XS, [2, 3, 4])), 9 * XS)
    with pytest.raises(ValueError, match=r"Layer.sizes is a list.*array.*tuple"):
        jaxrig.map(fn, Layer(XS[:3], [2, 3, 4]))
    found = jaxrig.map(lambda layer: layer.weight * layer.sizes, Layer([1.0, 2.0], [3, 4]))
    np.testing.assert_allclose(found, [3, 8])


def test_another_activation_is_another_function(ensemble):
    (networks, _), _ = ensemble
    x = np.array([1.0, -2.0])
    for activation in jnp.tanh, jnp.abs:
        changed = eqx.tree_at(lambda network: network.activation, networks, activation)
        expected = eqx.filter_vmap(lambda network: network(x))(changed)
        np.testing.assert_allclose(jaxrig.map(lambda network: network(x), changed), expected)


def test_in_a_fresh_process(fresh):
    fresh("""
        import equinox as eqx, jax, jax.numpy as jnp, numpy as np
        keys = jax.random.split(jax.random.key(0), 3)
        networks = eqx.filter_vmap(lambda key: eqx.nn.MLP(2, 1, 3, 1, key=key))(keys)
        found = jaxrig.map(lambda network, n: network(jnp.ones(n)), networks, args=(2,))
        assert np.allclose(found, eqx.filter_vmap(lambda network: network(jnp.ones(2)))(networks))
    """)
