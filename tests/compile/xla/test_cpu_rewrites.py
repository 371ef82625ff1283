"""The rewrites under `compiler_tuning` keep the values."""

import jax
import jax.numpy as jnp
import mpmath
import numpy as np
import pytest

import jaxrig
from jaxrig._compile.xla import cpu_rewrites

pytestmark = pytest.mark.cpu

RANDOM = np.random.default_rng(0)
ANGLES = np.concatenate(
    [
        RANDOM.uniform(-7, 7, 6000),
        RANDOM.choice([-1, 1], 2000) * 2.0 ** RANDOM.uniform(-60, 20, 2000),
        RANDOM.integers(1, 600_000, 2000) * (np.pi / 2),  # where reducing the angle cancels most
        np.arange(1, 49) * (np.pi / 4),
    ]
)
SPECIAL = np.resize([0.0, -0.0, 1, -1, np.inf, -np.inf, np.nan, np.finfo(float).tiny], 64)


def tuned(name, xs):
    return np.asarray(jaxrig.map(getattr(jnp, name), xs.reshape(-1, 64), batch_size=2)).ravel()


@pytest.mark.slow
@pytest.mark.parametrize(("name", "xs"), [("sin", ANGLES), ("cos", ANGLES)])
def test_within_two_units_in_the_last_place(name, xs):
    with mpmath.workdps(40):
        errors = [
            float(abs(getattr(mpmath, name)(x) - y)) / np.spacing(abs(y))
            for x, y in zip(xs.tolist(), tuned(name, xs).tolist(), strict=True)
        ]
    assert max(errors) < 2


@pytest.mark.parametrize("name", ["sin", "cos"])
def test_special_values(name):
    with np.errstate(all="ignore"):
        expected = getattr(np, name)(SPECIAL)
    found = tuned(name, SPECIAL)
    np.testing.assert_allclose(found, expected, rtol=3e-16)
    is_zero = expected == 0
    np.testing.assert_array_equal(np.signbit(found[is_zero]), np.signbit(expected[is_zero]))


@pytest.mark.parametrize("name", ["sin", "cos"])
def test_large_angles_are_right_and_leave_their_neighbours_alone(name):
    xs = ANGLES[:128].copy()
    xs[::16] = 10.0 ** np.array([7, 9, 12, 16, 22, 50, 100, 300])
    found = tuned(name, xs)
    np.testing.assert_allclose(found[::16], getattr(np, name)(xs[::16]), rtol=3e-16)
    np.testing.assert_array_equal(found[1::16], tuned(name, ANGLES[:128])[1::16])


def test_the_setting_turns_it_off():
    with jaxrig.override(compiler_tuning=False):
        found = jaxrig.map(jnp.sin, ANGLES.reshape(-1, 64))
    np.testing.assert_array_equal(found.ravel(), jnp.sin(ANGLES))


@pytest.mark.slow
@pytest.mark.parametrize("size", [2, 16])
def test_matrices_and_barriers_inside_loops(backend, size):
    def trace_of_root(x):
        def step(_, total):
            matrix = jax.lax.optimization_barrier(x) ** 2 * jnp.eye(size)
            return total + jnp.trace(jnp.linalg.cholesky(matrix))

        small = jax.lax.fori_loop(0, 3, lambda _, y: jax.lax.optimization_barrier(y) + 1, x)
        return jax.lax.fori_loop(0, 2, step, 0.0) + small

    barriers = str(cpu_rewrites.apply(jax.make_jaxpr(trace_of_root)(1.0).jaxpr)).count("_barrier")
    assert barriers == (3 if size == 16 else 2)
    xs = np.arange(1.0, 6)
    np.testing.assert_allclose(
        jaxrig.map(trace_of_root, xs, backend=backend), (2 * size + 1) * xs + 3
    )


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("size", [8, 300])
def test_products_lose_the_request_for_precision_and_keep_the_precision(dtype, size):
    a, b = np.random.default_rng(0).random((2, size, size)).astype(dtype)
    with jax.default_matmul_precision("highest"):
        assert "HIGHEST" not in str(cpu_rewrites.apply(jax.make_jaxpr(jnp.dot)(a, b).jaxpr))
        found = jaxrig.map(jnp.dot, a, args=(b,))
    np.testing.assert_allclose(found, a.astype(np.longdouble) @ b, rtol=30 * np.finfo(dtype).eps)
