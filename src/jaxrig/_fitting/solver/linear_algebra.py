"""Least squares by orthogonalisation, which does not square the condition number.

LAPACK would cost more to call than a small problem does to solve, and cannot drop a column.
A *triangle* is `[R | z]`, with `p` rows: `|R s - z|` is least where `|J s - r|` is.
"""

from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax import lax

from jaxrig import kernels

T = TypeVar("T")

_MOST_UNROLLED = 4
_LEAST_FOR_LAPACK = 24
_LEAST_FOR_KERNEL = 2**20
# The normal equations lose as many digits as the largest variance inflation factor has.
_MOST_INFLATION = 1e3


def negligible(dtype: Any) -> float:
    """A share of a vector's length that may be nothing but rounding."""
    return float(jnp.finfo(dtype).eps ** 0.8)


def lengths(matrix: jax.Array) -> jax.Array:
    """The Euclidean norm of each column."""
    return jnp.sqrt(jnp.sum(matrix**2, axis=0))


def times(matrix: jax.Array, vector: jax.Array) -> jax.Array:
    """A product that XLA fuses with its neighbours."""
    return jnp.sum(matrix * vector, axis=1)


def triangle(columns: jax.Array) -> jax.Array:
    """From the `p` columns of `J` and then `r`, each given as a row, by modified Gram-Schmidt.

    A column that the earlier ones span leaves a row of zeros.
    """
    size = len(columns) - 1
    if _LEAST_FOR_LAPACK <= size < columns.shape[1] // 2:
        columns = jnp.linalg.qr(columns.T, mode="r").T
    places = jnp.arange(size + 1)

    def project_out(k: Any, state: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        columns, rows = state
        products = jnp.dot(columns, columns[k], precision="highest")
        is_spanned = products[k] <= negligible(columns.dtype) ** 2 * jnp.sum(rows[:, k] ** 2)
        inverse = jnp.where(is_spanned, 0, lax.rsqrt(products[k]))
        row = jnp.where(places >= k, products * inverse, 0)
        return columns - jnp.outer(row * inverse, columns[k]), rows.at[k].set(row)

    return _repeat(size, project_out, (columns, jnp.zeros((size, size + 1), columns.dtype)))[1]


def large_triangle(columns: jax.Array) -> jax.Array:
    """`triangle` for the data. On a GPU it takes one pass over them, if that loses nothing."""
    if not (columns.size >= _LEAST_FOR_KERNEL and is_on_gpu()):
        return triangle(columns)
    ones = jnp.ones_like(columns[-1])
    information, slope = kernels.normal_equations(columns[:-1].T, columns[-1], ones)
    root = jnp.linalg.cholesky(information).T
    inverse = solve_upper(root, jnp.eye(len(root), dtype=root.dtype))
    inflation = jnp.diag(information) * jnp.sum(inverse**2, axis=1)
    quick = jnp.column_stack([root, slope @ inverse])
    is_accurate = jnp.all(inflation < _MOST_INFLATION)
    found: jax.Array = lax.cond(is_accurate, lambda: quick, lambda: triangle(columns))
    return found


def is_on_gpu() -> bool:
    return jax.default_backend() == "gpu"


def solve_upper(root: jax.Array, right: jax.Array) -> jax.Array:
    """Back-substitution for each column of `right`. A row of zeros gives zeros."""
    size = len(root)

    def substitute(count: Any, solution: jax.Array) -> jax.Array:
        k = size - 1 - count
        rest = right[k] - times(solution.T, root[k])
        return solution.at[k].set(jnp.where(root[k, k] == 0, 0, rest / root[k, k]))

    return _repeat(size, substitute, jnp.zeros_like(right))


def covariance(root: jax.Array) -> jax.Array:
    """The inverse of `R'R`. What `R` leaves undetermined has infinite variance."""
    length = lengths(root)
    length = jnp.where(length > 0, length, 1)
    is_dropped, identity = jnp.diag(root) == 0, jnp.eye(len(root), dtype=root.dtype)
    inverse = solve_upper(root / length + identity * is_dropped, identity)
    # The column of a dropped row is now a direction in which nothing changes.
    is_moved = jnp.abs(inverse) > negligible(root.dtype) ** 0.5
    is_undetermined = jnp.any(is_moved & is_dropped, axis=1)
    kept = jnp.where(is_dropped, 0, inverse) / length[:, None]
    unknown = jnp.where(identity, jnp.inf, jnp.nan)
    return jnp.where(is_undetermined | is_undetermined[:, None], unknown, kept @ kept.T)


def _repeat(count: int, step: Callable[[Any, T], T], state: T) -> T:
    if count > _MOST_UNROLLED:
        state = lax.fori_loop(0, count, step, state)
    else:
        for k in range(count):
            state = step(k, state)
    return state
