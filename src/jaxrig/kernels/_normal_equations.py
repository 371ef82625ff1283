"""The two sides of the normal equations of weighted least squares."""

from __future__ import annotations

import jax

from jaxrig._parallel.planning.sizes import round_up
from jaxrig._support.type_aliases import ArrayLike
from jaxrig._triton.launches import Launcher
from jaxrig.kernels import _arrays
from jaxrig.kernels._define import define
from jaxrig.kernels._tuning import Size

_WIDEST = 64
_MIN_FOR_DOT = 16


def normal_equations(J: ArrayLike, r: ArrayLike, weights: ArrayLike) -> tuple[jax.Array, jax.Array]:
    """Compute both sides of the normal equations of weighted least squares, in one pass.

    Args:
        J: the Jacobian or design matrix, shaped (n, p).
        r: the n residuals.
        weights: the diagonal of `W`, or one number for all of it.

    Returns:
        The matrix `J.T @ W @ J` and the vector `J.T @ W @ r`.

    Examples:
        >>> J = jnp.array([[1.0, 0], [1, 1], [1, 2]])
        >>> matrix, vector = jaxrig.kernels.normal_equations(J, [1.0, 3, 5], 1.0)
        >>> jnp.linalg.solve(matrix, vector).round(6).tolist()
        [1.0, 2.0]
    """
    J, r, weights = _arrays.as_operands(J=J, r=r, weights=weights)
    if J.ndim != 2 or r.shape != J.shape[:1] or weights.shape not in (r.shape, ()):
        raise ValueError(
            f"J, r and weights have the shapes {J.shape}, {r.shape} and {weights.shape}, but must "
            "have (n, p), (n,), and (n,) or (). For several at once, use jax.vmap."
        )
    matrix, vector = _kernel(J, r, weights)
    return matrix, vector


def _reference(J: jax.Array, r: jax.Array, weights: jax.Array) -> tuple[jax.Array, jax.Array]:
    weights = weights.astype(J.dtype)
    return _arrays.dot(J.T, weights[..., None] * J), _arrays.dot(J.T, weights * r)


def _launch(
    call: Launcher, J: jax.Array, r: jax.Array, weights: jax.Array, *, TILE: int, PROGRAMS: int
) -> tuple[jax.Array, jax.Array]:
    from jaxrig._triton.handwritten import normal_equations

    n, p = J.shape
    width = min(round_up(p), _WIDEST)
    squares = (-(-p // width)) ** 2
    is_dot = width >= _MIN_FOR_DOT
    block = min(TILE // (width if is_dot else width**2), round_up(n))
    block = max(block, _MIN_FOR_DOT)
    parts, rounds = _arrays.split_blocks(n, block, max(PROGRAMS // squares, 1))
    weights, step = _arrays.with_stride(weights, r.shape)
    matrices, vectors = call(
        J,
        r,
        weights,
        kernel=normal_equations,
        out_type=[jax.ShapeDtypeStruct(shape, J.dtype) for shape in [(parts, p, p), (parts, p)]],
        grid=parts * squares,
        N=n,
        P=p,
        BLOCK=block,
        WIDTH=width,
        ROUNDS=rounds,
        STEP=step,
        DOT=is_dot,
    )
    return matrices.sum(0), vectors.sum(0)


_kernel = define(
    "normal_equations",
    reference=_reference,
    launch=_launch,
    key=[Size("J", 0), Size("J", 1, "exact")],
    candidates={
        "TILE": [2048, 1024],
        "PROGRAMS": [1024],
        "num_warps": [4, 8],
        "num_stages": [2, 3],
    },
)
