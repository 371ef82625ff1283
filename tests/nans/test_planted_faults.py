"""Each program marks the line to blame with `# here`, and an earlier cause with `# cause`."""

import inspect

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.sharding import PartitionSpec as P

import jaxrig

FAULTS, HARMLESS = [], []
X = np.array([4.0, 1.0, -1.0, 9.0])


def planted(*args, through=lambda fn: fn, infs=False, **expected):
    def register(fn):
        marks = [pytest.mark.cpu] * fn.__name__.endswith(("under_pmap", "under_shard_map"))
        FAULTS.append(pytest.param(fn, through, args, infs, expected, id=fn.__name__, marks=marks))
        return fn

    return register


def harmless(*args, through=lambda fn: fn):
    return lambda fn: HARMLESS.append(pytest.param(through(fn), args, id=fn.__name__))


def marked(fn, mark):
    lines, first = inspect.getsourcelines(fn)
    return next((first + i for i, line in enumerate(lines) if line.endswith(f"# {mark}\n")), None)


@planted(X, primitive="log", operands=(-1,), index=(2,), hint="log of a negative")
def log_of_a_negative(x):
    y = jnp.log(x)  # here
    return (2 * y).sum()


@planted(X, through=jax.jit, primitive="sqrt", operands=(-3,), hint="sqrt of a negative")
def a_masked_nan_comes_first(x):
    masked = jnp.where(x > 0, jnp.log(x), 0)
    return masked + jnp.sqrt(x**2 - 4)  # here


@planted(X, index=(1, 0), operands=(-5,))
def only_one_row_arrives(x):
    first = jnp.log(x)
    second = jnp.sqrt(jnp.stack([x, -x - 1]))  # here
    return (jnp.stack([first, second[1]]) @ jnp.ones((4, 3)))[1]


@planted(X, primitive="pow", hint="fractional power")
def the_second_use_of_a_library_function(x):
    y = jnp.power(abs(x), 0.5)
    return y + jnp.power(x, 0.5)  # here


@planted(np.array([1.0, 800.0]), primitive="sub", hint="overflows")
def inf_minus_inf(x):
    large = jnp.exp(x)  # cause
    return large - 2 * large  # here


@planted(np.array([1.0, 0.0]), primitive="mul", hint="divides by zero")
def zero_times_inf(x):
    inverse = 1 / x  # cause
    return x * inverse  # here


@planted(np.float32([1, 100]), primitive="div", hint="float64 would hold it")
def an_overflow_of_float32(x):
    weights = jnp.exp(x)  # cause
    return weights / weights.sum()  # here


@planted(np.array([-900.0, -800.0]), primitive="div", operands=(0, 0), hint="underflowed")
def an_underflow(x):
    weights = jnp.exp(x)
    return weights / weights.sum()  # here


@planted(np.array([[1.0, 2], [2, 1]]), primitive="cholesky", hint="not positive definite")
def cholesky(covariance):
    factor = jnp.linalg.cholesky(covariance)  # here
    return jax.scipy.linalg.cho_solve((factor, True), jnp.ones(2))


@planted(X, primitive="cholesky")
def cholesky_beside_a_masked_nan(x):
    matrices = jnp.stack([jnp.diag(jnp.sqrt(x)), jnp.diag(x)])
    return jnp.linalg.cholesky(matrices)[1]  # here


@planted(X, primitive="log")
def through_a_solve(x):
    target = jnp.log(x)  # here
    return jnp.linalg.solve(jnp.eye(4) + 1, target)


@planted(X, primitive="gather", hint="out of bounds")
def an_index_out_of_bounds(x):
    return jnp.take(x, jnp.array([1, 7]))  # here


@planted(X, primitive="log")
def through_a_median(x):
    y = jnp.log(x)  # here
    return jnp.median(y)


@planted(X, through=jax.grad, primitive="log", phase="forward")
def through_the_gradient_of_a_maximum(x):
    y = jnp.log(x)  # here
    return y.max()


@planted(-1.0, primitive="log")
def through_the_condition_of_a_branch(x):
    y = jnp.log(x)  # here
    return lax.cond(jnp.isfinite(y), lambda: y, lambda: jnp.nan)


@planted(-1.0, through=jax.grad, primitive="sqrt", phase="forward")
def in_a_value_that_its_own_derivative_uses(x):
    return jnp.sqrt(x)  # here


@planted(primitive="div", operands=(0, 0), hint="divides by zero")
def a_zero_from_arange():
    x = jnp.arange(3.0)
    return jnp.sin(x) / x  # here


@planted(-1.0, hint="constant")
def a_constant_in_a_branch(x):
    return lax.cond(x > 0, lambda: x, lambda: jnp.nan)  # here


@planted(-1.0, primitive="log")
def in_a_custom_root(x):
    def solve(f, start):
        return jnp.log(x)  # here

    return lax.custom_root(lambda y: jnp.exp(y) - x, 0.0, solve, lambda g, y: y / g(1.0))


@planted(X, through=jax.hessian, phase="backward", hint="does not take")
def the_untaken_branch_in_a_hessian(x):
    root = jnp.sqrt(x)  # here
    return jnp.where(x > 0, root, 0).sum()


@planted(X, primitive=None, hint="constant")
def a_constant(x):
    y = 2 * x
    return jnp.where(x > 0, y, jnp.nan)  # here


@planted({"a": X, "b": np.array([[1, 2], [np.nan, 4]])}, argument="args[0]['b']", index=(1, 0))
def in_the_input(data):
    y = data["b"].T * 2  # here
    return y.sum() + data["a"].sum()


@planted(X, argument="<a captured array>", index=(3,))
def in_a_captured_array(x):
    return x * np.array([1, 1, 1, np.nan])  # here


@planted(X, iteration=(2,), operands=(-1,))
def in_a_scan(xs):
    def step(total, x):
        return total + jnp.log(x), None  # here

    return lax.scan(step, 0.0, jnp.concatenate([xs, -xs]))[0]


@planted(X, iteration=(7,), operands=(-9,))
def in_a_scan_that_forgets(xs):
    def step(_, x):
        return jnp.log(x), None  # here

    return lax.scan(step, 0.0, jnp.concatenate([xs, -abs(xs)]))[0]


@planted(iteration=(30,))
def in_a_scan_that_replaces_one_nan_with_another():
    def step(carry, i):
        carry += jnp.log(9.5 - i)
        fresh = jnp.sqrt(29.5 - i)  # here
        return jnp.where(i == 30, fresh, carry), None

    return lax.scan(step, 0.0, jnp.arange(60.0))[0]


@planted(X, iteration=(2,))
def in_the_outputs_of_a_reversed_scan(xs):
    def step(total, x):
        total += jnp.sqrt(x)  # here
        return total, total

    return lax.scan(step, 0.0, xs, reverse=True)[1]


@planted(np.array([1, 1, np.nan]), argument="args[0]", index=(2,), iteration=(2,))
def in_the_input_of_a_scan(xs):
    def step(total, x):
        return total * x, None  # here

    return lax.scan(step, 1.0, xs)[0]


@planted(np.array([np.nan, 1, np.nan]), argument="args[0]", index=(2,), iteration=(2,))
def in_the_input_of_a_scan_beside_a_masked_one(xs):
    def step(i, x):
        return i + 1, jnp.where(i > 0, x, 0)  # here

    return lax.scan(step, 0, xs)[1].sum()


@planted(np.array([9.0, 9, 2.5, 9]), through=jax.pmap, iteration=(3,), operands=(-0.5,))
def in_a_while_loop_under_pmap(x):
    def step(state):
        x, total = state
        return x - 1, total + jnp.sqrt(x)  # here

    return lax.while_loop(lambda s: s[0] > x - 7, step, (x, 0.0))[1]


@planted(3.5, iteration=(4,), operands=(-0.5,))
def in_a_while_loop(x):
    def step(state):
        x, total = state
        return x - 1, total + jnp.sqrt(x)  # here

    return lax.while_loop(lambda state: state[0] > -10, step, (x, 0.0))[1]


@planted(np.array([50.0, 3.5]), through=jax.vmap, iteration=(4,), index=(1,))
def in_a_batched_while_loop(x):
    def step(state):
        x, total = state
        return x - 1, total + jnp.sqrt(x)  # here

    return lax.while_loop(lambda s: s[0] > x - 7, step, (x, 0.0))[1]


@planted(iteration=(3, 5))
def in_nested_loops():
    def outer(i, total):
        def inner(j, total):
            return total + jnp.log(34.5 - 10 * i - j)  # here

        return lax.fori_loop(0, 10, inner, total)

    return lax.fori_loop(0, 6, outer, 0.0)


@planted(iteration=(17,))
def moving_through_a_buffer():
    def step(i, buffer):
        news = jnp.sqrt(abs(i - 17.0) - 0.5)  # here
        return jnp.roll(buffer, 1).at[0].add(news)

    return lax.fori_loop(0, 200, step, jnp.zeros(7))


@planted(2.0, iteration=(12,))
def from_an_overflow_in_an_earlier_step(x):
    def step(i, state):
        x, total = state
        total += jnp.where(i >= 12, x - 2 * x, 0)  # here
        return x * x, total  # cause

    return lax.fori_loop(0, 20, step, (x, 0.0))[1]


@planted(-1.0, primitive="log")
def in_a_branch(x):
    def positive(x):
        return jnp.sqrt(x)

    def negative(x):
        return jnp.log(x)  # here

    return lax.cond(x > 0, positive, negative, x)


@planted(X, through=lambda fn: jax.vmap(jax.checkpoint(fn)), index=(2,))
def under_vmap_and_remat(x):
    return jnp.log(x)  # here


@planted(X, primitive="log", phase="forward")
def in_custom_derivatives(x):
    @jax.custom_jvp
    def inner(x):
        return jnp.log(x)  # here

    outer = jax.custom_vjp(lambda x: inner(x) + 1)
    inner.defjvps(lambda dot, y, x: dot / x)
    outer.defvjp(lambda x: (outer(x), None), lambda _, bar: (bar,))
    return outer(x)


@planted(np.tile(X, 2), primitive="log", operands=(-1,))
def under_shard_map(x):
    mesh = jax.make_mesh((2, 2), ("i", "j"))

    def block(x):
        y = jnp.log(x)  # here
        return lax.psum(y.sum(keepdims=True), "j")

    spec = P(("i", "j"))
    sharded = jax.device_put(x, jax.NamedSharding(mesh, spec))
    return jax.shard_map(block, mesh=mesh, in_specs=spec, out_specs=P("i"))(sharded)


@planted(X, through=lambda fn: jax.pmap(fn, "i"), iteration=(1,), operands=(-0.5,))
def under_pmap(x):
    def step(total, i):
        return total + lax.pmean(jnp.sqrt(x + 1.5 - i), "i"), None  # here

    return lax.scan(step, 0.0, jnp.arange(3.0))[0]


@planted(X, item=2, iteration=())
def inside_a_map(xs):
    def one(x):
        return jnp.log(x)  # here

    return jaxrig.map(one, xs).sum()


@planted(X, through=jax.grad, phase="backward", primitive="sqrt", hint="does not take")
def the_untaken_branch(x):
    root = jnp.sqrt(x)  # here
    return jnp.where(x > 0, root, 0).sum()


@planted(0.0, through=lambda fn: jax.jit(jax.grad(fn)), phase="backward", hint="does not take")
def the_untaken_branch_of_a_log(x):
    y = jnp.log(x)  # here
    return jnp.where(x > 0, y, 0)


@planted(np.zeros(3), through=jax.grad, phase="backward", primitive="sqrt", hint="infinite at 0")
def a_norm_at_zero(x):
    y = 2 * x
    return jnp.linalg.norm(y)  # here


@planted(0.0, through=jax.value_and_grad, phase="backward", operands=(0,), hint="infinite at 0")
def a_sqrt_at_zero(x):
    square = x * x
    return jnp.sqrt(square)  # here


@planted(X, through=jax.grad, phase="forward", hint="log of a negative")
def a_forward_nan_in_a_gradient(x):
    y = jnp.log(x)  # here
    return (y * y).sum()


@planted(X, through=lambda fn: jax.grad(jax.checkpoint(fn)), phase="forward")
def a_forward_nan_that_remat_recomputes(x):
    y = jnp.log(x)  # here
    return (y * y).sum()


@planted(1.0, through=jax.grad, phase="backward", iteration=(1,), hint="infinite at 0")
def in_the_gradient_of_a_scan(centre):
    def step(total, x):
        return total + jnp.sqrt((x - centre) ** 2), None  # here

    return lax.scan(step, 0.0, X)[0]


@planted(1.0, through=jax.grad, phase="backward", item=1)
def in_the_gradient_of_a_sum(centre):
    def distance(x, centre):
        return jnp.sqrt((x - centre) ** 2)  # here

    return jaxrig.map_sum(distance, X, args=(centre,))


@planted(np.array([1.0, 0]), infs=True, kind="inf", primitive="log", hint="log of 0")
def an_infinity(x):
    masked = jnp.exp(-1 / x)
    return masked + jnp.log(x)  # here


@planted(0.0, through=jax.grad, infs=True, phase="backward", hint="infinite at 0")
def an_infinite_gradient(x):
    return jnp.sqrt(x)  # here


@pytest.mark.slow
@pytest.mark.parametrize(("fn", "through", "args", "infs", "expected"), FAULTS)
def test_the_right_line_is_blamed(fn, through, args, infs, expected):
    report = jaxrig.find_nan(through(fn), args, infs=infs)
    assert (report.file, report.line) == (__file__, marked(fn, "here")), report
    assert (report.cause and report.cause.line) == marked(fn, "cause"), report
    for field, value in expected.items():
        found = getattr(report, field)
        assert value in found if field == "hint" else found == value, report
    assert f"line {report.line}" in str(report)
    assert "# here" in report._repr_html_()


@harmless(X)
def masked_by_where(x):
    return jnp.where(x > 0, jnp.log(x), 0)


@harmless(X, through=jax.grad)
def masked_twice(x):
    return jnp.where(x > 0, jnp.sqrt(jnp.where(x > 0, x, 1)), 0).sum()


@harmless(X, through=jax.jacfwd)
def masked_in_forward_mode(x):
    return jnp.where(x > 0, jnp.sqrt(x), 0)


@harmless(np.array([1, np.nan]))
def skipped_by_nansum(x):
    return jnp.nansum(x)


@harmless(X)
def sliced_away(x):
    return jnp.log(x)[:2]


@harmless(X)
def overwritten(x):
    return jnp.log(x).at[2].set(0)


@harmless(X)
def forgotten_by_a_scan(xs):
    return lax.scan(lambda _, x: (jnp.log(x), None), 0.0, xs)[0]


@harmless(X, through=jax.vmap)
def in_the_other_branch(x):
    return lax.cond(x > 0, jnp.log, jnp.negative, x)


@harmless(np.array([0.0, 1]))
def an_infinity_that_was_not_asked_about(x):
    return jnp.log(x)


@harmless(X)
def only_compared(x):
    return jnp.isnan(jnp.log(x)).sum(), jax.random.key(0), "text"


@pytest.mark.parametrize(("fn", "args"), HARMLESS)
def test_harmless_programs_stay_quiet(fn, args):
    with jaxrig.override(debug_nans=True):
        assert jaxrig.find_nan(fn, args) is None
