"""`map_sum` and `shard`."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import pytest
import scipy.optimize
import scipy.stats
from equinox.internal import while_loop as checkpointed_while_loop
from hypothesis import given
from hypothesis import strategies as st

import jaxrig
from jaxrig._parallel.traced.layout import Layout

DATA = np.random.default_rng(0).normal(1, 2, 1009)
THETA = np.array([0.7, 1.5])


def log_density(x, theta):
    return jax.scipy.stats.norm.logpdf(x, *theta)


@pytest.mark.slow
@given(
    length=st.sampled_from([0, 1, 2, 3, 7, 257, 1009]),
    devices=st.sampled_from([None, 1, 2, 3, 4]),
    batch_size=st.sampled_from(["auto", 1, 5, 5000]),
    reduce=st.sampled_from(["auto", "all_reduce", "all_gather", "reduce_scatter"]),
    is_sharded=st.booleans(),
    deterministic=st.booleans(),
)
def test_agrees_with_a_loop(length, devices, batch_size, reduce, is_sharded, deterministic):
    def fn(item, scale):
        x = item["x"]
        return {"n": 1, "big": x > 1, "powers": scale * x ** np.arange(3), "z": item["z"] * 1j}

    plain = {"x": DATA[:length], "z": np.ones((length, 0, 2), np.float32)}
    xs = jaxrig.shard(plain, devices=devices) if is_sharded else plain
    options = {"devices": devices, "batch_size": batch_size, "reduce": reduce}
    with jaxrig.override(deterministic=deterministic):
        found = jaxrig.map_sum(fn, xs, args=(2.0,), **options)
    assert (found["n"], found["big"]) == (length, sum(x > 1 for x in plain["x"]))
    np.testing.assert_allclose(
        found["powers"], sum(2 * x ** np.arange(3) for x in plain["x"]), 1e-12
    )
    assert (found["z"].shape, found["z"].dtype) == ((0, 2), np.complex64)
    assert not found["n"].committed


@given(length=st.integers(1, 600) | st.integers(2**18, 2**20), devices=st.integers(1, 300))
def test_shards_hold_every_item_once(length, devices):
    layout = Layout(length, tuple(range(devices)))
    bounds = layout.bounds(by_group=True)
    assert bounds.min() >= 0
    assert bounds.max() <= layout.rows <= length
    edges = bounds + layout._starts[:, None]
    assert (edges[0, 0], edges[-1, -1]) == (0, length)
    np.testing.assert_array_equal(edges[1:, 0], edges[:-1, -1])
    assert set(edges.ravel()) == set(layout.group_edges)


@pytest.mark.slow
@pytest.mark.parametrize("reduce", ["all_reduce", "all_gather", "reduce_scatter"])
@pytest.mark.parametrize("place", [np.asarray, jaxrig.shard])
def test_derivatives(reduce, place):
    def total(theta, xs):
        return jaxrig.map_sum(log_density, xs, args=(theta,), reduce=reduce, batch_size=100)

    xs, n, (mu, sigma) = place(DATA), len(DATA), THETA
    r = DATA - mu
    value, gradient = jax.value_and_grad(total)(THETA, xs)
    np.testing.assert_allclose(value, scipy.stats.norm.logpdf(DATA, mu, sigma).sum())
    np.testing.assert_allclose(gradient, [r.sum() / sigma**2, r @ r / sigma**3 - n / sigma])
    mixed = -2 * r.sum() / sigma**3
    hessian = [[-n / sigma**2, mixed], [mixed, n / sigma**2 - 3 * r @ r / sigma**4]]
    np.testing.assert_allclose(jax.jit(jax.hessian(total))(THETA, xs), hessian)
    np.testing.assert_allclose(jax.jacrev(jax.grad(total))(THETA, xs), hessian)
    by_data = jax.grad(total, 1)(THETA, xs)
    np.testing.assert_allclose(
        by_data.gather() if place is jaxrig.shard else by_data, -r / sigma**2
    )


def test_vmap_over_args_and_over_data():
    def total(theta, xs):
        return jaxrig.map_sum(log_density, xs, args=(theta,), devices=3)

    thetas, sets = np.stack([THETA, 2 * THETA]), np.stack([DATA, -DATA], axis=1)
    found = jax.vmap(jax.vmap(total, (None, 1)), (0, None))(thetas, sets)
    expected = [scipy.stats.norm.logpdf(sets, *theta).sum(axis=0) for theta in thetas]
    np.testing.assert_allclose(found, expected)


@pytest.mark.slow
def test_nothing_but_real_items_is_evaluated():
    def total(rate):  # a zero among the items would make the value and the gradient NaN
        return jaxrig.map_sum(
            lambda x: jnp.sqrt(rate * x) * jnp.log(x), xs, devices=4, batch_size=2
        )

    xs = np.arange(1.0, 12)
    with jaxrig.override(debug_nans=True):
        np.testing.assert_allclose(jax.grad(total)(1.0), np.sqrt(xs) @ np.log(xs) / 2)
    assert jaxrig.map_sum(jnp.log, [1.0, 1, 0], devices=2, batch_size=2) == -np.inf


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["forward only", "reverse only"])
def test_functions_with_one_mode_of_derivative(kind):
    def cube(x, a):
        loop = (lambda s: s[0] < 3, lambda s: (s[0] + 1, s[1] * a * x), (0, 1.0))
        if kind == "forward only":
            return jax.lax.while_loop(*loop)[1]
        return checkpointed_while_loop(*loop, max_steps=8, kind="checkpointed")[1]

    derivative = jax.jacfwd if kind == "forward only" else jax.jacrev
    for total in (jaxrig.map_sum, lambda *a, **k: jaxrig.map(*a, **k).sum()):
        found = derivative(lambda a, total=total: total(cube, DATA[:9], args=(a,), devices=2))(2.0)
        np.testing.assert_allclose(found, 12 * np.sum(DATA[:9] ** 3))


@pytest.mark.slow
def test_inside_an_optimiser_and_numpyro():
    xs = jaxrig.shard(DATA)

    def model():
        mu = numpyro.sample("mu", numpyro.distributions.Normal(0, 100))
        numpyro.factor("data", jaxrig.map_sum(log_density, xs, args=((mu, 2.0),)))

    loss = jax.jit(jax.value_and_grad(lambda t: -jaxrig.map_sum(log_density, xs, args=(t,))))
    best = scipy.optimize.minimize(loss, THETA, jac=True).x
    np.testing.assert_allclose(best, [DATA.mean(), DATA.std()], rtol=1e-5)
    chain = numpyro.infer.MCMC(
        numpyro.infer.NUTS(model), num_warmup=150, num_samples=400, progress_bar=False
    )
    chain.run(jax.random.key(0))
    draws, error = chain.get_samples()["mu"], 2 / np.sqrt(len(DATA))
    np.testing.assert_allclose([draws.mean(), draws.std()], [DATA.mean(), error], atol=0.3 * error)


@pytest.mark.slow
def test_a_fresh_lambda_compiles_nothing(compilations):
    def total(a):
        return jaxrig.map_sum(lambda x, a: jax.nn.softplus(a * x), DATA, args=(a,), devices=2)

    for call in (total, jax.grad(total)):
        call(1.0)
        compilations.clear()
        call(2.0)
        assert not compilations


@pytest.mark.slow
@pytest.mark.parametrize("length", [5, 1009, 300_007])
def test_deterministic_gives_the_same_bits_on_any_number_of_devices(length):
    xs = np.random.default_rng(1).lognormal(0, 3, length)

    def bits(devices, place):
        placed = place(xs, devices=devices)

        def total(theta):
            return jaxrig.map_sum(log_density, placed, args=(theta,), devices=devices)

        return np.hstack([total(THETA), *jax.value_and_grad(total)(THETA)]).tobytes()

    with jaxrig.override(deterministic=True):
        found = {
            bits(n, place) for n in (1, 2, 3, 4) for place in (jaxrig.shard, lambda xs, **_: xs)
        }
    assert len(found) == 1


def test_deterministic_gives_the_same_bits_in_processes_of_other_sizes(fresh):
    code = """
        import jax, numpy as np
        jaxrig.configure(deterministic=True, platform="cpu")
        xs = np.random.default_rng(1).lognormal(size=(70_001, 3))
        total = lambda t: jaxrig.map_sum(lambda x: jax.nn.log_sigmoid(x @ t) / t[0], xs)
        print(np.hstack(jax.value_and_grad(total)(np.array([0.7, 1.5, 0.9]))).tobytes())
    """
    assert fresh(code, JAXRIG_CORES="1") == fresh(code, JAXRIG_CORES="5")


def test_a_long_float32_sum_keeps_its_digits():
    total = jaxrig.map_sum(lambda x: x, np.full(5_000_000, 0.1, np.float32), batch_size=64)
    np.testing.assert_allclose(total, 500_000, rtol=1e-5)


@pytest.mark.slow
@pytest.mark.cpu
def test_shard_places_views_of_the_data():
    xs = jnp.arange(1_000_003.0)
    placed = jaxrig.shard({"x": xs, "key": jax.random.split(jax.random.key(0), len(xs))})
    first = xs.unsafe_buffer_pointer()
    parts = placed._shards["x"].addressable_shards
    assert [part.device for part in parts] == jax.devices()
    assert all(first <= part.data.unsafe_buffer_pointer() < first + xs.nbytes for part in parts)
    assert len(placed) == len(xs)
    np.testing.assert_array_equal(placed.gather()["x"], xs)


@pytest.mark.slow
def test_sharded_data_serves_map_and_may_come_in_parts():
    a, b = jaxrig.shard(DATA), jaxrig.shard(2 * DATA)
    np.testing.assert_array_equal(jaxrig.map(jnp.negative, a), -DATA)
    for second in (b, 2 * DATA):
        np.testing.assert_allclose(
            jaxrig.map_sum(lambda x: x[0] * x[1], (a, second)), 2 * DATA @ DATA
        )


@pytest.mark.slow
@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit], ids=["plain", "jit"])
def test_outer_items_take_turns_on_sharded_data(backend, wrap):
    def total(mu, xs):
        return jaxrig.map_sum(log_density, xs, args=((mu, 2.0),))

    backend = backend if wrap is not jax.jit else "auto"
    mus, xs = np.linspace(0, 2, 5), jaxrig.shard(DATA)
    expected = scipy.stats.norm.logpdf(DATA[:, None], mus, 2).sum(axis=0)
    found = wrap(lambda xs: jaxrig.map(total, mus, args=(xs,), backend=backend))(xs)
    np.testing.assert_allclose(found, expected)
    np.testing.assert_allclose(
        wrap(lambda xs: jaxrig.map_sum(total, mus, args=(xs,)))(xs), expected.sum()
    )
    np.testing.assert_allclose(jaxrig.map(total, mus, args=(DATA,), devices=2), expected)


@pytest.mark.cpu
@pytest.mark.slow
def test_sharded_data_is_never_copied_for_an_outer_map(monkeypatch):
    xs = jaxrig.shard(jnp.ones(4_000_000))

    def slope(mu, xs):
        return jax.grad(lambda mu: jaxrig.map_sum(log_density, xs, args=((mu, 1.0),)))(mu)

    plan = jaxrig.explain(slope, [0.0, 1], args=(xs,))
    assert (plan.workers, plan.devices) == (1, tuple(jax.devices()))
    assert plan.working_memory < 4_000_000
    sizes, put = [], jax.device_put
    monkeypatch.setattr(jax, "device_put", lambda x, *to: sizes.append(np.size(x)) or put(x, *to))
    np.testing.assert_allclose(jaxrig.map(slope, [0.0, 1], args=(xs,)), [4e6, 0])
    assert sum(sizes) < 10_000


@pytest.mark.cpu
def test_bad_arguments():
    with pytest.raises(ValueError, match=r"reduce='allreduce' .* Did you mean 'all_reduce'"):
        jaxrig.map_sum(jnp.sin, DATA, reduce="allreduce")
    with pytest.raises(ValueError, match=r"sharded over 4.*jaxrig\.shard"):
        jaxrig.map_sum(jnp.sin, jaxrig.shard(DATA), devices=2)
    with pytest.raises(ValueError, match="shard cannot run under jit"):
        jax.jit(jaxrig.shard)(DATA)


def test_shard_does_not_follow_later_writes():
    for length in range(3000, 3008):
        xs = np.ones(length)
        placed = jaxrig.shard(xs, devices=3)
        xs[:] = 0
        assert np.asarray(placed._shards).all()


@pytest.mark.cpu
def test_a_gradient_at_a_point_committed_to_one_device():
    at = jax.device_put(0.0, jax.devices()[1])
    slope = jax.grad(lambda a: jaxrig.map_sum(lambda x: jnp.exp(a * x), DATA, devices=4))(at)
    np.testing.assert_allclose(slope, DATA.sum())


@pytest.mark.cpu
def test_deterministic_reaches_a_function_that_is_already_jitted():
    total = jax.jit(lambda: jaxrig.map_sum(jnp.exp, DATA, devices=2))
    assert "all_gather" not in str(jax.make_jaxpr(total)())
    with jaxrig.override(deterministic=True):
        assert "all_gather" in str(jax.make_jaxpr(total)())


@pytest.mark.slow
def test_narrow_and_wide_sums_keep_their_digits():
    found = jaxrig.map_sum(lambda x: x, np.ones(5120, jnp.bfloat16), batch_size=1, devices=1)
    assert (found.dtype, found) == (jnp.bfloat16, 5120)
    found = jaxrig.map_sum(lambda x: jnp.full(1100, x), np.full(10**6, 0.1, np.float32))
    np.testing.assert_allclose(found, 100_000, rtol=1e-5)


@pytest.mark.slow
def test_debug_nans_names_the_item():
    with jaxrig.override(debug_nans=True):
        assert jaxrig.map_sum(jnp.log, [1.0, 1]) == 0
        with pytest.raises(FloatingPointError, match="item 2 holds a NaN"):
            jaxrig.map_sum(jnp.log, jaxrig.shard([1.0, 1, -1, 1, -1]))
        with pytest.raises(FloatingPointError, match="though no item"):
            jaxrig.map_sum(lambda x: x, [np.inf, -np.inf])


@jax.custom_vjp
def clip_gradient(x):
    return x


clip_gradient.defvjp(lambda x: (x, None), lambda _, g: (jnp.clip(g, -1, 1),))


@pytest.mark.parametrize("deterministic", [False, True])
@pytest.mark.parametrize(
    "fn",
    [
        lambda x, a: clip_gradient(a * x),
        lambda x, a: clip_gradient(a) * x,
        lambda x, a: jax.lax.fori_loop(0, 2, lambda _, y: clip_gradient(y * a), x),
    ],
    ids=["of the item", "of args", "in a loop"],
)
@pytest.mark.slow
def test_a_custom_vjp_need_not_be_linear(fn, deterministic):
    def derivatives(total):
        def loss(a):
            return total(a) ** 2

        each = jax.grad(lambda a: jax.vmap(loss)(a).sum())(jnp.array([0.001, 2.0]))
        return jax.value_and_grad(loss)(1.5), each, jax.hessian(loss)(0.001)

    xs = DATA[:37]
    with jaxrig.override(deterministic=deterministic):
        found = derivatives(lambda a: jaxrig.map_sum(fn, xs, args=(a,), batch_size=4))
    wanted = derivatives(lambda a: jax.vmap(fn, (0, None))(xs, a).sum())
    jax.tree.map(np.testing.assert_allclose, found, wanted)


@pytest.mark.slow
def test_a_sum_with_a_custom_vjp_has_a_forward_derivative():
    def total(a):
        return jaxrig.map_sum(lambda x, a: clip_gradient(jnp.sin(a * x)), DATA, args=(a,))

    np.testing.assert_allclose(jax.jacfwd(total)(2.0), np.sum(DATA * np.cos(2 * DATA)))
