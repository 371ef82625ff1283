"""`map` gives what a plain Python loop gives."""

import jax
import jax.numpy as jnp
import numpy as np
import optimistix as optx
import pandas as pd
import pytest
import scipy.stats
from hypothesis import given, settings
from hypothesis import strategies as st

import jaxrig

DTYPES = ["bool", "int8", "uint32", "int64", "bfloat16", "float32", "float64", "complex128"]
TREES = [lambda a, b: a, lambda a, b: (a, b), lambda a, b: {"p": [a], "q": {"r": b, "s": None}}]


def mix(item, scale, offset):
    total = sum(jnp.sum(x.astype(complex)) for x in jax.tree.leaves(item))
    return {"same": item, "total": (total * scale + offset, 7), "none": None}


@pytest.mark.slow
@settings(max_examples=25)
@given(
    length=st.sampled_from([0, 1, 2, 3, 7, 64, 131]),
    tree=st.sampled_from(TREES),
    dtypes=st.tuples(st.sampled_from(DTYPES), st.sampled_from(DTYPES)),
    shape=st.sampled_from([(), (3,), (2, 0), (1, 2)]),
    devices=st.sampled_from([None, 1, 2, 3, 4]),
    batch_size=st.sampled_from(["auto", 1, 5, 1000]),
    seed=st.integers(0, 99),
)
@pytest.mark.parametrize("way", ["auto", "shard_map", "pmap", "queue", "under jit"])
def test_agrees_with_a_loop(way, length, tree, dtypes, shape, devices, batch_size, seed):
    random = np.random.default_rng(seed)
    a, b = (random.integers(0, 100, (length, *shape)).astype(jnp.dtype(t)) for t in dtypes)
    xs, args = tree(a, b), (0.5, random.normal(size=2))

    def call(xs, backend="auto"):
        options = {"backend": backend, "devices": devices, "batch_size": batch_size}
        return jaxrig.map(mix, xs, args=args, **options)

    found = jax.jit(call)(xs) if way == "under jit" else call(xs, way)

    found = jax.tree.map(np.asarray, found)
    assert jax.tree.structure(found["same"]) == jax.tree.structure(xs)
    for got, expected in zip(jax.tree.leaves(found["same"]), jax.tree.leaves(xs), strict=True):
        np.testing.assert_array_equal(got, expected, strict=True)
    totals = [sum(x[i].astype(complex).sum() for x in jax.tree.leaves(xs)) for i in range(length)]
    expected = np.reshape([total * 0.5 + args[1] for total in totals], (length, 2))
    np.testing.assert_allclose(found["total"][0], expected, rtol=1e-14)
    np.testing.assert_array_equal(found["total"][1], np.full(length, 7), strict=True)
    assert found["none"] is None


@pytest.mark.slow
def test_arrays_with_no_elements(backend):
    """jaxlib 0.11.2 crashes if one of them reaches `shard_map`."""
    xs, args = (np.arange(8.0), np.ones((8, 0, 2))), (np.ones(0),)
    fn = lambda x, none: (x[0] + x[1].sum() + none.sum(), x[1])  # noqa: E731
    values, empty = jaxrig.map(fn, xs, args=args, backend=backend, devices=4)
    assert (values.tolist(), empty.shape) == (list(range(8)), (8, 0, 2))
    assert jaxrig.map_sum(fn, xs, args=args, devices=4)[0] == 28


@pytest.mark.slow
def test_a_job_of_many_chunks(backend):
    xs = np.arange(3_000_017 * 4.0).reshape(-1, 4)
    np.testing.assert_array_equal(jaxrig.map(jnp.flip, xs, backend=backend, devices=2), xs[:, ::-1])


@pytest.mark.cpu
def test_results_are_tied_to_no_device(backend):
    result = jaxrig.map(jnp.square, np.arange(7.0), backend=backend, devices=jax.devices()[1:3])
    assert isinstance(result, jax.Array)
    assert not result.committed
    elsewhere = jax.device_put(np.ones(3), jax.devices()[3])
    np.testing.assert_array_equal(result[:3] + elsewhere, [1, 2, 5])


@pytest.mark.cpu
def test_inputs_may_lie_on_any_devices(backend):
    mesh = jax.make_mesh((4,), ("rows",))
    xs = jax.device_put(np.arange(8.0), jax.NamedSharding(mesh, jax.P("rows")))
    other = jax.device_put(np.arange(3.0), jax.devices()[3])

    def fn(x, a, b):
        return x + a.sum() + b.sum()

    for users_mesh in (None, mesh):
        with jax.set_mesh(users_mesh):
            found = jaxrig.map(fn, xs, args=(xs, other), backend=backend, devices=2)
        np.testing.assert_array_equal(found, np.arange(8.0) + 31)


@pytest.mark.slow
def test_keys_go_in_and_come_out(backend):
    keys = jax.random.split(jax.random.key(1), 5)
    found = jaxrig.map(jax.random.split, keys, backend=backend)
    assert (found == jax.vmap(jax.random.split)(keys)).all()


@pytest.mark.parametrize(
    "xs",
    [
        [1, 2.0, 3],
        range(1, 4),
        np.array([1, 2, 3], ">f8"),
        np.array([3.0, 0, 2, 0, 1])[::-2],
        np.ma.array([1.0, 2, 3]),
        pd.Series([1.0, 2, 3], index=[7, 5, 9]),
        pd.Series([1, 2, 3], dtype="Int64"),
        pd.DataFrame({"a": [0, 1, 2], "b": [1.0, 1, 1]}),
        [[1], [2], [3]],
    ],
    ids=lambda xs: type(xs).__name__,
)
def test_arrays_as_people_hold_them(xs):
    weights = pd.Series(np.array([2.0, 8.0]))
    found = jaxrig.map(lambda x, w: x.sum() * w.sum(), xs, args=(weights,))
    np.testing.assert_array_equal(found, [10, 20, 30])


def test_args_that_are_not_numbers_are_static():
    def fn(x, how, options):
        return options["act"](x.astype(options["type"])) * (2 if how == "twice" else 1)

    for how, factor in (("twice", 2), (np.str_("once"), 1)):
        found = jaxrig.map(fn, [1, 2], args=(how, {"act": jnp.negative, "type": np.float32}))
        np.testing.assert_array_equal(found, np.float32([-factor, -2 * factor]), strict=True)


def test_python_numbers_in_args_promote_nothing(backend):
    found = jaxrig.map(jnp.multiply, np.ones(5, np.float32), args=(0.1,), backend=backend)
    np.testing.assert_array_equal(found, np.full(5, 0.1, np.float32), strict=True)


def test_padding_is_made_of_real_items(backend):
    def halvings(x):  # endless for 0 and for NaN
        return jax.lax.while_loop(lambda s: s[0] != 1, lambda s: (s[0] / 2, s[1] + 1), (x, 0))[1]

    with jaxrig.override(debug_nans=True):
        found = jaxrig.map(halvings, 2.0 ** np.arange(5), backend=backend, batch_size=2, devices=2)
    np.testing.assert_array_equal(found, np.arange(5))


def test_a_scan_whose_carry_starts_as_a_constant(backend):
    def cumsum(row):
        return jax.lax.scan(lambda total, x: (total + x,) * 2, 0.0, row)[1]

    xs = np.arange(15.0).reshape(5, 3)
    np.testing.assert_array_equal(jaxrig.map(cumsum, xs, backend=backend), xs.cumsum(axis=1))


def test_callbacks_see_each_item_once(backend):
    seen = []

    def fn(x):
        jax.debug.callback(lambda x: seen.append(int(x)), x)
        return jax.pure_callback(np.negative, jax.typeof(x), x)

    for batch_size in ("auto", 4):
        seen.clear()
        found = jaxrig.map(fn, np.arange(7), backend=backend, batch_size=batch_size)
        np.testing.assert_array_equal(found, -np.arange(7))
        assert sorted(seen) == list(range(7))


@pytest.mark.slow
def test_optimistix(backend):
    t = np.linspace(0, 1, 9)

    def decay_rate(y):
        solver = optx.LevenbergMarquardt(rtol=1e-10, atol=1e-10)
        return optx.least_squares(lambda k, y: jnp.exp(-k * t) - y, solver, 1.0, y).value

    rates = np.linspace(0.5, 3, 7)
    found = jaxrig.map(decay_rate, np.exp(-np.outer(rates, t)), backend=backend)
    np.testing.assert_allclose(found, rates, rtol=1e-8)


@pytest.mark.slow
@pytest.mark.parametrize("batch_size", ["auto", 8])
@pytest.mark.parametrize("inner_batch", [1, 4])
def test_batches_of_lapack_calls_do_not_deadlock(backend, batch_size, inner_batch):
    t = np.linspace(0, 10, 96)
    distance = (t[:, None] - t) ** 2

    def log_density(scale):
        covariance = jnp.exp(-distance / scale) + 0.1 * np.eye(t.size)
        return jax.scipy.stats.multivariate_normal.logpdf(np.sin(t), 0 * t, covariance)

    scales = np.linspace(0.5, 2, 256).reshape(-1, inner_batch)
    found = jaxrig.map(jax.vmap(log_density), scales, backend=backend, batch_size=batch_size)
    covariance = np.exp(-distance / 2) + 0.1 * np.eye(t.size)
    expected = scipy.stats.multivariate_normal.logpdf(np.sin(t), cov=covariance)
    np.testing.assert_allclose(found[-1, -1], expected, rtol=1e-11)


def test_it_needs_no_configuration(fresh):
    fresh("""
        import jax, numpy as np
        before = dict(os.environ), dict(jax.config.values)
        found = jaxrig.map(lambda x: jax.numpy.exp(x).sum(), np.zeros((5000, 500)))
        assert found.dtype == np.float32 and (found == 500).all()
        assert (dict(os.environ), dict(jax.config.values)) == before
    """)
