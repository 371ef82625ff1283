"""A library that calls `map` and `map_sum` knows neither where its arrays lie, nor who calls it."""

import contextlib

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental import checkify
from jax.sharding import AxisType, NamedSharding

import jaxrig

pytestmark = [pytest.mark.cpu, pytest.mark.slow]

XS = np.random.default_rng(0).uniform(1, 2, (90_012, 2))  # enough work to be spread
AUTO, EXPLICIT = AxisType.Auto, AxisType.Explicit

# The shape of the mesh, its kind of axes, the items' spec, and whether the mesh is set.
MESHES = {
    "replicated auto": ((4,), AUTO, (), False),
    "replicated explicit": ((4,), EXPLICIT, (), False),
    "sharded auto": ((4,), AUTO, ("a",), False),
    "sharded explicit": ((4,), EXPLICIT, ("a",), False),
    "three devices": ((3,), AUTO, ("a",), False),
    "set auto": ((2, 2), AUTO, ("b",), True),
    "set explicit": ((2, 2), EXPLICIT, ("b",), True),
    "columns explicit": ((2, 2), EXPLICIT, (None, "b"), False),
}
PLACEMENTS = ["none", "committed", *MESHES]


@contextlib.contextmanager
def placed(name, xs=XS):
    """Yield a parameter and the items."""
    if name not in MESHES:
        yield jax.device_put((1.5, xs), jax.devices()[2] if name == "committed" else None)
        return
    shape, kind, spec, is_set = MESHES[name]
    devices = jax.devices()[::-1][: np.prod(shape)]
    mesh = jax.make_mesh(shape, ("a", "b")[: len(shape)], (kind,) * len(shape), devices=devices)
    shardings = NamedSharding(mesh, jax.P()), NamedSharding(mesh, jax.P(*spec))
    with jax.set_mesh(mesh) if is_set else contextlib.nullcontext():
        yield jax.device_put((1.5, xs), shardings)


def total(a, xs):
    """It closes over `a` and passes it too, and combines a result with the caller's array."""
    stacked = jaxrig.map(lambda x: jnp.sin(a * x), xs)
    return (stacked * xs).sum() + jaxrig.map_sum(lambda x, a: jnp.log(a * x).sum(), xs, args=(a,))


def value(a, xs=XS):
    return (np.sin(a * xs) * xs + np.log(a * xs)).sum()


def slopes(a):
    by_xs = a * np.cos(a * XS) * XS + np.sin(a * XS) + 1 / XS
    return (np.cos(a * XS) * XS**2 + 1 / a).sum(), by_xs


def in_a_loop(a, xs):
    return jax.lax.while_loop(lambda y: y == 0, lambda y: total(a + y, xs), 0 * a)


def in_groups(a, xs):
    return jax.vmap(total, (None, 0))(a, xs.reshape(12, -1, 2))


TRANSFORMATIONS = {
    "none": (total, value(1.5)),
    "jit": (jax.jit(total), value(1.5)),
    "grad": (jax.grad(total, (0, 1)), slopes(1.5)),
    "jit of vmap": (jax.jit(in_groups), np.array([value(1.5, x) for x in XS.reshape(12, -1, 2)])),
    "while_loop": (in_a_loop, value(1.5)),
    "checkify": (
        jax.jit(lambda *args: checkify.checkify(total, checkify.float_checks)(*args)[1]),
        value(1.5),
    ),
}


@pytest.mark.parametrize("transformation", TRANSFORMATIONS)
@pytest.mark.parametrize("placement", PLACEMENTS)
def test_the_table(placement, transformation):
    function, expected = TRANSFORMATIONS[transformation]
    if transformation == "grad" and "explicit" in placement and "set" not in placement:
        function = jax.jit(function)  # outside jit, JAX itself wants that mesh to be set
    with placed(placement) as args:
        found = function(*args)
    for y, right in zip(jax.tree.leaves(found), jax.tree.leaves(expected), strict=True):
        np.testing.assert_allclose(y, right, rtol=1e-9, atol=1e-12)


@pytest.mark.parametrize("placement", [name for name in PLACEMENTS if name != "committed"])
def test_every_device_of_the_program_takes_a_share(placement):
    """Devices that each did all the work would have no sums to exchange."""
    with placed(placement) as (_, xs):
        program = jax.jit(lambda xs: jaxrig.map_sum(jnp.sin, xs)).lower(xs).compile()
    assert "all-reduce" in program.as_text()
    assert "all-gather" not in program.as_text()


def test_one_trace_serves_every_placement():
    traces = []

    @jax.jit
    def function(a, xs):
        traces.append(None)
        return total(a, xs)

    for placement, count in ("none", 4), ("committed", 1):
        with placed(placement) as args:
            assert len(function(*args).devices()) == count
    assert len(traces) == 1


@pytest.mark.parametrize("placement", ["sharded explicit", "replicated explicit", "set explicit"])
def test_results_have_the_types_that_vmap_gives(placement):
    def newton(x):
        return jax.lax.while_loop(
            lambda y: (abs(y * y - x) > 1e-12).any(), lambda y: (y + x / y) / 2, x
        )

    xs = XS[:-1] if placement == "replicated explicit" else XS  # which four do not divide
    with placed(placement, xs) as (_, xs):
        found = jax.jit(lambda xs: jaxrig.map(newton, xs))(xs)
    assert jax.typeof(found) == jax.typeof(xs)
    np.testing.assert_allclose(found, np.sqrt(np.asarray(xs)))


@pytest.mark.parametrize("placement", ["none", "replicated explicit", "set auto"])
def test_a_look_up_in_a_table(placement):
    """JAX expands `searchsorted` only as it lowers, and cannot type a gather on explicit axes."""
    grid = np.linspace(1, 2, 5)
    with placed(placement) as (_, xs):
        found = jax.jit(lambda xs: jaxrig.map(lambda x: jnp.interp(x, grid, grid**2), xs))(xs)
    np.testing.assert_allclose(found, np.interp(XS, grid, grid**2))


def test_under_a_vmap_that_is_laid_over_the_mesh():
    groups = jax.vmap(lambda xs: jaxrig.map_sum(jnp.sin, xs), spmd_axis_name="b")
    with placed("set auto", np.stack([XS, 2 * XS])) as (_, xs):
        np.testing.assert_allclose(jax.jit(groups)(xs), np.sin([XS, 2 * XS]).sum(1))


def test_a_gradient_with_jit_disabled():
    with jax.disable_jit():
        found = jax.grad(lambda xs: jaxrig.map(jnp.sin, xs).sum())(XS[:3])
    np.testing.assert_allclose(found, np.cos(XS[:3]))


def test_a_gradient_outside_jit_leaves_arrays_free_to_meet_committed_ones():
    weight = jax.device_put(2.0, jax.devices()[1])
    slope = jax.grad(lambda a: weight * jaxrig.map_sum(lambda x: jnp.sin(a * x).sum(), XS))(1.5)
    np.testing.assert_allclose(slope - weight, 2 * (XS * np.cos(1.5 * XS)).sum() - 2)


def test_programs_that_must_have_one_device():
    log = []

    @jax.jit
    def with_ordered_effect(a, xs):
        jax.debug.callback(log.append, a, ordered=True)
        return total(a, xs)

    exported = jax.export.export(jax.jit(total))(1.5, XS)
    np.testing.assert_allclose([with_ordered_effect(1.5, XS), exported.call(1.5, XS)], value(1.5))
    jax.effects_barrier()
    assert log == [1.5]


def test_beside_a_call_that_names_its_devices():
    def both(xs):
        return jaxrig.map_sum(jnp.sin, xs, devices=3) + jaxrig.map(jnp.cos, xs).sum(0)

    np.testing.assert_allclose(jax.jit(both)(XS), (np.sin(XS) + np.cos(XS)).sum(0))


def test_collectives_over_the_callers_vmap():
    def shares(a):
        return jaxrig.map(lambda x: a * x / jax.lax.psum(a, "i"), XS)

    found = jax.vmap(shares, axis_name="i")(np.array([1.0, 3.0]))
    np.testing.assert_allclose(found, [XS / 4, 3 * XS / 4])


@pytest.mark.parametrize("call", [jaxrig.map, jaxrig.map_sum])
def test_checkify_reaches_into_fn(call):
    def guarded(x, least):
        checkify.check(x[0] > least, "{x} is too small", x=x[0])
        return jnp.log(x[0] - least - 0.5)

    errors = checkify.user_checks | checkify.nan_checks
    checked = jax.jit(checkify.checkify(lambda least: call(guarded, XS, args=(least,)), errors))
    assert checked(0.0)[0].get() is None
    assert "nan generated by primitive: log" in checked(0.75)[0].get()
    assert float(checked(1.001)[0].get().partition(" is too small")[0]) <= 1.001


def test_checks_outside_fn_leave_it_its_devices():
    def function(a):
        checkify.check(a > 0, "a must be positive")
        return jaxrig.map_sum(lambda x: jnp.sin(a * x), XS)

    error, found = jax.jit(checkify.checkify(function))(-1.0)
    assert "a must be positive" in error.get()
    assert len(found.devices()) == 4
    np.testing.assert_allclose(found, -np.sin(XS).sum(0))


def test_in_a_fresh_process(fresh):
    fresh("""
        import jax, jax.numpy as jnp, numpy as np
        from jax.experimental import checkify
        jaxrig.configure(cpu_devices=2, cache_dir="off")
        xs = np.linspace(0, 1, 200_000)
        total = jax.jit(checkify.checkify(lambda xs: jaxrig.map_sum(jnp.sin, xs)))
        rows = jax.NamedSharding(jax.make_mesh((2,), ("rows",)), jax.P("rows"))
        for where, count in (jax.devices()[1], 1), (None, 2), (rows, 2):
            _, found = total(jax.device_put(xs, where))
            assert np.isclose(found, np.sin(xs).sum()) and len(found.devices()) == count
    """)
