"""Cholesky, LU and triangular solves of matrices with a long side.

They are written as JAX loops, which are traced and then translated in the primitive's place.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

_ZERO = np.int32(0)


def _at(a: jax.Array, *index: Any) -> jax.Array:
    """Return `a[index]`, without the equations that would wrap a negative index around."""
    rest = a.shape[len(index) :]
    starts, sizes = (*index, *[_ZERO] * len(rest)), (*[1] * len(index), *rest)
    return lax.dynamic_slice(a, starts, sizes, allow_negative_indices=False).reshape(rest)


def _set(a: jax.Array, value: jax.Array, *index: Any) -> jax.Array:
    starts = (*index, *[_ZERO] * value.ndim)
    window = lax.expand_dims(value, range(len(index)))
    return lax.dynamic_update_slice(a, window, starts, allow_negative_indices=False)


def _cholesky(a: jax.Array) -> jax.Array:
    """Factorise row by row (Cholesky-Banachiewicz), giving NaNs unless `a` is positive definite."""

    def step(state: tuple[Any, ...], _: None) -> tuple[tuple[Any, ...], None]:
        factor, is_definite, i, j = state
        rest = lax.fori_loop(
            _ZERO, j, lambda k, s: s - _at(factor, i, k) * _at(factor, j, k), _at(a, i, j)
        )
        entry = lax.cond(i == j, lambda: lax.sqrt(rest), lambda: rest / _at(factor, j, j))
        is_definite &= (i != j) | (rest > 0)
        return (_set(factor, entry, i, j), is_definite, i + (i == j), (j + 1) * (i != j)), None

    start = jnp.zeros_like(a), True, _ZERO, _ZERO
    (factor, is_definite, _, _), _ = lax.scan(step, start, length=len(a) * (len(a) + 1) // 2)
    return jnp.where(is_definite, factor, np.nan)


def _lu(a: jax.Array) -> tuple[jax.Array, jax.Array, jax.Array]:
    """Factorise with partial pivoting. Return L and U as one matrix, the pivots and the order."""
    rows, columns = (lax.iota(np.int32, size) for size in a.shape)

    def swapped(x: jax.Array, i: jax.Array, k: jax.Array) -> jax.Array:
        is_i, is_k = (lax.expand_dims(rows == j, range(1, x.ndim)) for j in (i, k))
        return jnp.where(is_k, _at(x, i), jnp.where(is_i, _at(x, k), x))

    def step(state: tuple[Any, Any], k: jax.Array) -> tuple[tuple[Any, Any], jax.Array]:
        a, order = state
        pivot = lax.argmax(jnp.where(rows >= k, abs(_at(a.T, k)), -1), 0, np.int32)
        top, column = _at(a, pivot), swapped(_at(a.T, k), pivot, k)
        scale = jnp.where(_at(top, k) == 0, 1, 1 / _at(top, k))
        a, multiples = swapped(a, pivot, k), (column * scale)[:, None]
        reduced = jnp.where(columns == k, multiples, a - multiples * top)
        is_changed = (rows > k)[:, None] & (columns >= k)
        return (jnp.where(is_changed, reduced, a), swapped(order, pivot, k)), pivot

    (factors, order), pivots = lax.scan(step, (a, rows), rows[: min(a.shape)])
    return factors, pivots, order


def _triangular_solve(
    a: jax.Array,
    b: jax.Array,
    *,
    left_side: bool,
    lower: bool,
    transpose_a: bool,
    unit_diagonal: bool,
    **_: Any,
) -> jax.Array:
    """Solve by forward or back substitution."""
    if transpose_a == left_side:
        a, lower = a.T, not lower

    def step(x: jax.Array, i: jax.Array) -> Any:
        low, high = (_ZERO, i) if lower else (i + 1, np.int32(len(a)))
        row = lax.fori_loop(low, high, lambda k, row: row - _at(a, i, k) * _at(x, k), _at(x, i))
        return _set(x, row if unit_diagonal else row * (1 / _at(a, i, i)), i), None

    x, _ = lax.scan(step, b if left_side else b.T, lax.iota(np.int32, len(a)), reverse=not lower)
    return x if left_side else x.T


def _for_each_matrix(routine: Callable[..., Any]) -> Callable[..., Any]:
    def definition(*matrices: jax.Array, **params: Any) -> Any:
        if matrices[0].ndim == 2:
            return routine(*matrices, **params)
        return lax.map(lambda xs: definition(*xs, **params), matrices)

    return definition


DEFINITIONS = {
    "cholesky": _for_each_matrix(_cholesky),
    "lu": _for_each_matrix(_lu),
    "triangular_solve": _for_each_matrix(_triangular_solve),
}
