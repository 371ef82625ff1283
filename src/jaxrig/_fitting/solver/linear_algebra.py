"""The dense linear algebra of the solver: QR, Cholesky, triangular solves and eigenvalues.

Small matrices get plain loops, which fuse with the rest of a fit. LAPACK would cost more to call
than a small problem does to solve, and cannot drop a dependent column.

A *triangle* is the `p` by `p + 1` matrix `[R | z]`, where `R` is upper triangular and `|R s - z|`
is least at the same `s` as `|J s - r|`.
"""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxrig._support.type_aliases import Array

T = TypeVar("T")

_MAX_UNROLLED = 4  # iterations
_MIN_FOR_LAPACK = 9  # columns
_MAX_WORK_IN_LOOPS = 10**6  # in rows times columns squared; LAPACK would need XLA's compiler
_MAX_SWEEPS = 30  # of Jacobi's method, which seldom takes ten


def negligible(dtype: Any) -> float:
    """Return the share of a vector's norm that may be nothing but rounding error."""
    return float(jnp.finfo(dtype).eps ** 0.8)


def column_norms(matrix: jax.Array) -> jax.Array:
    """Return the Euclidean norm of each column."""
    return jnp.sqrt(jnp.sum(matrix**2, axis=0))


def matvec(matrix: jax.Array, vector: Array) -> jax.Array:
    """Multiply a matrix by a vector, in a form that XLA fuses with its neighbours."""
    return jnp.sum(matrix * vector, axis=1)


def diagonal(matrix: jax.Array) -> jax.Array:
    """Return the diagonal of a square matrix, as a strided slice."""
    return lax.slice(matrix.ravel(), (0,), (matrix.size,), (len(matrix) + 1,))


def symmetric(matrix: Array) -> jax.Array:
    """Mirror the upper triangle of a matrix, so that a fused program never computes the lower."""
    return jnp.where(jnp.tri(len(matrix), k=-1, dtype=bool), matrix.T, matrix)


def gram(columns: Sequence[jax.Array] | jax.Array) -> jax.Array:
    """Return `[J'J | J'r]`. Columns that come as a list are never stored as one matrix."""
    if isinstance(columns, jax.Array):
        return jnp.matmul(columns[:-1], columns.T, precision="highest")
    places = range(len(columns))
    sums = {
        (i, j): lax.reduce_sum(lax.mul(columns[i], columns[j]), (0,))
        for i in places[:-1]
        for j in places[i:]
    }
    return _stack_scalars([[sums[min(i, j), max(i, j)] for j in places] for i in places[:-1]])


def qr_triangle(columns: Sequence[jax.Array] | jax.Array) -> jax.Array:
    """Return the triangle from a QR factorisation of the `p` columns of `J` and then `r`.

    Each column is given as a row. One that the earlier columns span leaves a row of zeros.
    """
    if not isinstance(columns, jax.Array):
        return _gram_schmidt_unrolled(list(columns))
    size, length = len(columns) - 1, columns.shape[1]
    if not (_MIN_FOR_LAPACK <= size <= length and length * size**2 > _MAX_WORK_IN_LOOPS):
        return _gram_schmidt(columns)
    rows = jnp.linalg.qr(columns.T, mode="r")
    is_spanned = (
        jnp.abs(jnp.diag(rows)[:size]) <= negligible(rows.dtype) * column_norms(rows)[:size]
    )
    found: jax.Array = lax.cond(
        is_spanned.any(), lambda: _gram_schmidt(rows.T), lambda: rows[:size]
    )
    return found


def _gram_schmidt(columns: jax.Array) -> jax.Array:
    """Return the triangle by the modified Gram-Schmidt process."""
    size = len(columns) - 1
    places = jnp.arange(size + 1)

    def project_out(k: Any, state: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        columns, rows = state
        dots = jnp.dot(columns, columns[k], precision="highest")
        is_spanned = dots[k] <= negligible(columns.dtype) ** 2 * jnp.sum(rows[:, k] ** 2)
        inverse = jnp.where(is_spanned, 0, lax.rsqrt(dots[k]))
        row = jnp.where(places >= k, dots * inverse, 0)
        return columns - jnp.outer(row * inverse, columns[k]), rows.at[k].set(row)

    return _fori(size, project_out, (columns, jnp.zeros((size, size + 1), columns.dtype)))[1]


def _gram_schmidt_unrolled(columns: list[jax.Array]) -> jax.Array:
    """Run modified Gram-Schmidt on separate columns, which are never stored as one matrix."""
    rows, zero = list[list[Array]](), np.zeros((), columns[0].dtype)
    for k in range(len(columns) - 1):
        column, *rest = columns
        dots = [lax.dot(column, other, precision="highest") for other in columns]
        is_spanned = dots[0] <= negligible(zero.dtype) ** 2 * sum(row[k] ** 2 for row in rows)
        inverse = lax.select(is_spanned, zero, lax.rsqrt(dots[0]))
        row = [lax.mul(x, inverse) for x in dots]
        shares = (lax.mul(x, inverse) for x in row[1:])
        columns = [
            lax.sub(x, lax.mul(share, column)) for x, share in zip(rest, shares, strict=True)
        ]
        rows.append([*[zero] * k, *row])
    return _stack_scalars(rows)


def _stack_scalars(rows: list[list[Array]]) -> jax.Array:
    """Return `jnp.array(rows)`, in a third of the time that `jnp.array` takes to trace."""
    entries = {id(x): x for row in rows for x in row}
    vectors = {key: lax.expand_dims(x, (0,)) for key, x in entries.items()}
    flat = lax.concatenate([vectors[id(x)] for row in rows for x in row], 0)
    return flat.reshape(len(rows), -1)


def cholesky_triangle(information: jax.Array, descent: jax.Array) -> jax.Array:
    """Return the triangle from `J'J`, of which only the upper half is read, and `J'r`.

    A column of zeros leaves a row of zeros. One that the earlier columns span may leave NaNs.
    """
    size = len(descent)
    if size >= _MIN_FOR_LAPACK:
        is_empty = jnp.diag(information) == 0
        lower = lax.linalg.cholesky(information.T + jnp.diag(is_empty), symmetrize_input=False)
        residual = jax.scipy.linalg.solve_triangular(lower, descent, lower=True)
        return jnp.where(is_empty[:, None], 0, jnp.column_stack([lower.T, residual]))
    rest, rows = jnp.column_stack([information, descent]), []
    for k in range(size):
        rows.append(rest[k] * jnp.where(rest[k, k] > 0, lax.rsqrt(rest[k, k]), 0))
        rest -= jnp.outer(rows[k][:-1], rows[k])
    return jnp.triu(jnp.stack(rows))


def solve_upper(root: jax.Array, right: jax.Array) -> jax.Array:
    """Solve an upper triangular system for each column of `right`. A row of zeros gives zeros."""
    size = len(root)
    if size >= _MIN_FOR_LAPACK:
        is_empty = jnp.diag(root) == 0
        right = jnp.where(is_empty[:, None], 0, right)
        return jax.scipy.linalg.solve_triangular(root + jnp.diag(is_empty), right)

    def substitute(count: Any, solution: jax.Array) -> jax.Array:
        k = size - 1 - count
        rest = right[k] - matvec(solution.T, root[k])
        return solution.at[k].set(jnp.where(root[k, k] == 0, 0, rest / root[k, k]))

    return _fori(size, substitute, jnp.zeros_like(right))


def invert_upper(root: jax.Array) -> jax.Array:
    """Invert an upper triangular matrix. The result is not finite if a diagonal entry is 0."""
    size = len(root)
    if size >= _MIN_FOR_LAPACK:
        return jax.scipy.linalg.solve_triangular(root, jnp.eye(size, dtype=root.dtype))
    places, inverse = jnp.arange(size), jnp.eye(size, dtype=root.dtype)
    for k in reversed(range(size)):  # the constant masks let a fused program skip the zeros
        row = jnp.where(places >= k, inverse[k] / root[k, k], 0)
        above = jnp.where((places < k)[:, None] & (places >= k), jnp.outer(root[:, k], row), 0)
        inverse = jnp.where((places == k)[:, None], row, inverse - above)
    return inverse


def covariance_root(root: jax.Array) -> jax.Array:
    """Return the upper triangular `L` for which `L L'` is the inverse of `R'R`.

    A parameter that `R` leaves undetermined has a row of infinities.
    """
    length = column_norms(root)
    length = jnp.where(length > 0, length, 1)
    is_dropped, identity = jnp.diag(root) == 0, jnp.eye(len(root), dtype=root.dtype)
    inverse = solve_upper(root / length + identity * is_dropped, identity)
    # For each row of zeros in `R`, that column of `inverse` is a null vector of `R`.
    is_moved = jnp.abs(inverse) > negligible(root.dtype) ** 0.5
    is_undetermined = jnp.any(is_moved & is_dropped, axis=1)
    determined = jnp.where(is_dropped, 0, inverse) / length[:, None]
    return jnp.where(is_undetermined[:, None], jnp.inf, determined)


def covariance_of(root: jax.Array) -> jax.Array:
    """Return `L L'` for an upper triangular `L`, with NaN for undetermined covariances."""
    is_undetermined = jnp.isinf(diagonal(root))
    unknown = jnp.where(jnp.eye(len(root), dtype=bool), jnp.inf, jnp.nan)
    if len(root) >= _MIN_FOR_LAPACK:
        product = jnp.matmul(root, root.T, precision="highest")
    else:
        is_upper = ~jnp.tri(len(root), k=-1, dtype=bool)
        product = jnp.sum(jnp.where(is_upper, root[:, None] * root, 0), axis=2)
    return jnp.where(is_undetermined | is_undetermined[:, None], unknown, symmetric(product))


def eigh(matrix: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Return a symmetric matrix's eigenvalues in any order, and its eigenvectors as columns.

    A small matrix takes Jacobi's method, in the round-robin order of Brent and Luk. Each step
    rotates row `i` with row `i + half`, and the rows then change places. So no index is computed.
    """
    size = len(matrix)
    if 30 * size**3 > _MAX_WORK_IN_LOOPS:
        values, vectors = jnp.linalg.eigh(matrix)
        return values, vectors
    half, largest = (size + 1) // 2, jnp.max(jnp.abs(matrix))
    rows = jnp.arange(2 * half)
    is_pivot, is_diagonal = jnp.abs(rows - rows[:, None]) == half, rows == rows[:, None]

    def permute(x: jax.Array) -> jax.Array:
        pieces = x[:1], x[half : half + 1], x[1 : half - 1], x[half + 1 :], x[half - 1 : half]
        return jnp.concatenate(pieces) if half > 1 else x

    def rotate(_: Any, state: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        a, vectors = state
        gap, pivot = diagonal(a[half:, half:] - a[:half, :half]), 2 * diagonal(a[:half, half:])
        hypotenuse = jnp.sqrt(gap**2 + pivot**2)
        tangent = pivot / jnp.where(gap < 0, gap - hypotenuse, gap + hypotenuse)
        tangent = jnp.where(hypotenuse > 0, tangent, 0)[:, None]
        cosine = lax.rsqrt(1 + tangent**2)
        sine = tangent * cosine

        def rotated(x: jax.Array) -> jax.Array:
            top, bottom = x[:half], x[half:]
            return jnp.concatenate([cosine * top - sine * bottom, sine * top + cosine * bottom])

        a = symmetric(jnp.where(is_pivot, 0, rotated(rotated(a).T)))
        return permute(permute(a).T), permute(rotated(vectors))

    def is_unconverged(state: tuple[Any, jax.Array]) -> Array:
        (a, _), sweeps = state
        rest = jnp.max(jnp.abs(symmetric(jnp.where(is_diagonal, 0, a))))
        return (rest > jnp.finfo(a.dtype).eps / 16) & (sweeps < _MAX_SWEEPS)

    def sweep(state: tuple[Any, jax.Array]) -> tuple[Any, jax.Array]:
        return lax.fori_loop(0, 2 * half - 1, rotate, state[0]), state[1] + 1

    scaled = jnp.pad(symmetric(matrix) / jnp.where(largest > 0, largest, 1), (0, size % 2))
    first = scaled, jnp.eye(2 * half, size, dtype=matrix.dtype)
    a, vectors = lax.while_loop(is_unconverged, sweep, (first, jnp.int32(0)))[0]
    return diagonal(a)[:size] * largest, vectors[:size].T


def _fori(count: int, step: Callable[[Any, T], T], state: T) -> T:
    """Run `lax.fori_loop`, unrolled with Python's integers if it is short."""
    if count > _MAX_UNROLLED:
        state = lax.fori_loop(0, count, step, state)
    else:
        for k in range(count):
            state = step(k, state)
    return state
