"""`map` under `jit`, `grad` and `vmap`, and inside itself."""

import jax
import jax.numpy as jnp
import numpy as np
import optimistix as optx
import pytest

import jaxrig

XS = np.linspace(0.1, 2, 7)
STAGED = [{}, {"backend": "shard_map"}, {"backend": "pmap", "devices": 3, "batch_size": 2}]


@pytest.fixture(params=STAGED, ids=lambda options: options.get("backend", "auto"))
def options(request):
    return request.param


@pytest.mark.slow
@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit], ids=["plain", "jit"])
def test_gradients_reach_items_args_and_closures(options, wrap):
    def total(xs, a, b):
        return jaxrig.map(lambda x, a: jnp.sin(a * x) * jnp.exp(b), xs, args=(a,), **options).sum()

    by_xs, by_a, by_b = wrap(jax.grad(total, (0, 1, 2)))(XS, 1.5, 0.0)
    np.testing.assert_allclose(by_xs, 1.5 * np.cos(1.5 * XS))
    np.testing.assert_allclose(by_a, XS @ np.cos(1.5 * XS))
    np.testing.assert_allclose(by_b, np.sin(1.5 * XS).sum())


@pytest.mark.slow
def test_vmap_and_hessian(options):
    def total(a):
        return jaxrig.map(lambda x, a: jnp.log(a + x), XS, args=(a,), **options).sum()

    at = np.array([1.0, 2.0])
    expected = [-np.sum((a + XS) ** -2) for a in at]
    np.testing.assert_allclose(jax.vmap(jax.hessian(total))(at), expected)


@pytest.mark.slow
def test_padding_does_not_spoil_an_infinite_slope(options):
    slopes = jax.grad(lambda xs: jaxrig.map(jnp.sqrt, xs, **options).sum())(
        np.array([4.0] * 4 + [0])
    )
    np.testing.assert_array_equal(slopes, [0.25] * 4 + [np.inf])


@pytest.mark.slow
def test_custom_derivatives_are_kept_apart(options):
    def with_slope(slope):
        fn = jax.custom_jvp(lambda x: x)
        fn.defjvp(lambda x, dx: (x[0], slope * dx[0]))
        return jax.grad(lambda xs: jaxrig.map(fn, xs, **options).sum())(XS)

    np.testing.assert_array_equal([with_slope(2.0), with_slope(3.0)], [[2] * 7, [3] * 7])


@pytest.mark.slow
def test_gradient_through_optimistix(options):
    def cube_root(y):
        return optx.root_find(lambda x, y: x**3 - y, optx.Newton(1e-12, 1e-12), 1.0, y).value

    slopes = jax.jit(jax.grad(lambda ys: jaxrig.map(cube_root, ys, **options).sum()))(XS)
    np.testing.assert_allclose(slopes, XS ** (-2 / 3) / 3)


@pytest.mark.slow
def test_a_second_gradient_compiles_nothing(options, compilations):
    slope = jax.grad(lambda a: jaxrig.map(jnp.multiply, XS, args=(a,), **options).sum())
    slope(1.0)
    compilations.clear()
    found = slope(2.0)
    assert not compilations
    np.testing.assert_allclose(found, XS.sum())


@pytest.mark.slow
def test_one_program_holds_maps_of_any_lengths():
    @jax.jit
    def chain(xs):
        ys = jaxrig.map(jnp.square, xs, backend="shard_map")
        return jaxrig.map(lambda y, ys: y + ys[::2], ys[:2], args=(ys,), backend="shard_map")

    np.testing.assert_allclose(chain(XS), XS[:2, None] ** 2 + XS[::2] ** 2)


@pytest.mark.cpu
def test_a_large_job_under_jit_uses_every_device():
    lowered = jax.jit(lambda xs: jaxrig.map(jnp.exp, xs)).lower(np.ones((10_000, 100))).as_text()
    assert "manual_computation" in lowered  # a `shard_map`
    assert '"jaxrig"=4' in lowered


def test_queue_is_refused_under_jit():
    with pytest.raises(ValueError, match=r"backend='queue' cannot run under jit.*'shard_map'"):
        jax.jit(lambda: jaxrig.map(jnp.sin, XS, backend="queue"))()


@pytest.mark.parametrize("inner", ["auto", "shard_map", "pmap", "queue"])
def test_nested(backend, inner):
    def row(a):
        return jaxrig.map(lambda x: a * x, XS, backend=inner)

    np.testing.assert_allclose(jaxrig.map(row, XS[:5], backend=backend), np.outer(XS[:5], XS))


@pytest.mark.slow
def test_a_jitted_caller_of_map_works_both_outside_and_nested(backend):
    row = jax.jit(lambda a: jaxrig.map(jnp.multiply, XS, args=(a,), backend="shard_map"))
    np.testing.assert_allclose(row(XS[0]), XS[0] * XS)
    np.testing.assert_allclose(jaxrig.map(row, XS, backend=backend), np.outer(XS, XS))


@pytest.mark.cpu
@pytest.mark.parametrize("kind", [jax.sharding.AxisType.Auto, jax.sharding.AxisType.Explicit])
def test_under_the_users_own_mesh(kind):
    mesh, xs = jax.make_mesh((4,), ("rows",), (kind,)), np.arange(12.0)

    def scaled(xs):
        return jaxrig.map(lambda x, a: a * jnp.sin(x), xs, args=(2.0,), backend="shard_map")

    with jax.set_mesh(mesh):
        sharded = jax.device_put(xs, jax.P("rows"))
        by_hand = jax.shard_map(scaled, in_specs=jax.P("rows"), out_specs=jax.P("rows"))
        found = [jax.jit(scaled)(xs), jax.jit(scaled)(sharded), jax.jit(by_hand)(sharded)]
    found.append(jax.pmap(scaled)(xs.reshape(4, 3)).ravel())
    np.testing.assert_allclose(found, [2 * np.sin(xs)] * 4)
