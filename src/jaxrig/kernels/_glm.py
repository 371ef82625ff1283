"""The log-likelihood of a generalised linear model."""

from __future__ import annotations

import math
from typing import Any

import jax
import jax.numpy as jnp

from jaxrig._parallel.planning.sizes import round_up
from jaxrig._support.errors import did_you_mean
from jaxrig._support.type_aliases import ArrayLike
from jaxrig._triton.launches import Launcher
from jaxrig.kernels import _arrays
from jaxrig.kernels._define import define
from jaxrig.kernels._tuning import Size

_MAX_COLUMNS = 4096  # a whole row must be in registers, to be read only once


def glm_loglike(beta: ArrayLike, X: ArrayLike, y: ArrayLike, *, family: str) -> jax.Array:
    """Compute the log-likelihood of a generalised linear model, in one pass with its gradient.

    Args:
        beta: the p coefficients.
        X: the design matrix, shaped (n, p). The linear predictor is `X @ beta`.
        y: the n outcomes.
        family: "bernoulli" (logit link), "poisson" (log link) or "gaussian" (unit variance).

    Returns:
        The log-likelihood, constants included. A `y` outside the family's range gives NaN.

    Examples:
        >>> X, y = jnp.ones((3, 2)), jnp.array([1, 0, 1])
        >>> loglike = jaxrig.kernels.glm_loglike(jnp.zeros(2), X, y, family="bernoulli")
        >>> print(f"{jnp.exp(loglike):.3f}")
        0.125
    """
    if not isinstance(family, str) or family not in _FAMILIES:
        raise ValueError(
            f"family={family!r} must be one of {', '.join(map(repr, _FAMILIES))}."
            f"{did_you_mean(str(family).lower(), _FAMILIES)}"
        )
    beta, X, y = _arrays.as_operands(beta=beta, X=X, y=y)
    if X.ndim != 2 or (y.shape, beta.shape) != (X.shape[:1], X.shape[1:]):
        raise ValueError(
            f"beta, X and y have the shapes {beta.shape}, {X.shape} and {y.shape}, but must have "
            "(p,), (n, p) and (n,). For several at once, use jax.vmap."
        )
    value: jax.Array = _kernel(beta, X, y, family=family)
    return value


def _bernoulli(eta: jax.Array, y: jax.Array) -> jax.Array:
    # This avoids abs(eta): each side of 0 is a smooth formula, so derivatives are right at 0 too.
    side = jnp.where(eta > 0, 1, 0).astype(eta.dtype)
    terms = (y - side) * eta - jnp.log1p(jnp.exp((1 - 2 * side) * eta))
    return terms + _arrays.nan_if_negative(y * (1 - y))


def _poisson(eta: jax.Array, y: jax.Array) -> jax.Array:
    log_factorial = jax.lax.lgamma(y + 1) + _arrays.nan_if_negative(y)
    return y * eta - jnp.exp(eta) - log_factorial


def _gaussian(eta: jax.Array, y: jax.Array) -> jax.Array:
    return -0.5 * (jnp.square(y - eta) + math.log(2 * math.pi))


_FAMILIES = {"bernoulli": _bernoulli, "poisson": _poisson, "gaussian": _gaussian}


def _reference(beta: jax.Array, X: jax.Array, y: jax.Array, *, family: str) -> jax.Array:
    eta = _arrays.dot(X.astype(beta.dtype), beta)
    return _FAMILIES[family](eta, y.astype(beta.dtype)).sum()


def _launch(
    call: Launcher,
    beta: jax.Array,
    X: jax.Array,
    y: jax.Array,
    *,
    family: str,
    slopes: bool,
    TILE: int,
    STRIPS: int,
    PROGRAMS: int,
    STAGES: int,
) -> Any:
    from jaxrig._triton.handwritten import glm_loglike

    n, p = X.shape
    if p > _MAX_COLUMNS:
        raise NotImplementedError(f"the kernel takes at most {_MAX_COLUMNS} columns, not {p}")
    # A strip is no narrower than the 32 bytes that memory is read in.
    width = round_up(max(-(-p // STRIPS), min(p, 32 // X.dtype.itemsize)))
    block = min(max(TILE // round_up(p), 1), round_up(n))
    programs, rounds = _arrays.split_blocks(n, block, PROGRAMS)
    shapes = [(programs,), (programs, p) if slopes else (1,)]
    sums, gradients = call(
        beta,
        X,
        y,
        kernel=glm_loglike,
        out_type=[jax.ShapeDtypeStruct(shape, beta.dtype) for shape in shapes],
        grid=programs,
        N=n,
        P=p,
        BLOCK=block,
        WIDTH=width,
        STRIPS=-(-p // width),
        ROUNDS=rounds,
        STAGES=STAGES,
        FAMILY=family,
        SLOPES=slopes,
    )
    return (sums.sum(), gradients.sum(0)) if slopes else sums.sum()


def _example(key: jax.Array, beta: Any, X: Any, y: Any, *, family: str) -> list[jax.Array]:
    keys = jax.random.split(key, 3)
    return [
        jax.random.normal(keys[0], beta.shape, beta.dtype) / math.sqrt(beta.size),
        jax.random.uniform(keys[1], X.shape, jnp.result_type(X.dtype, float), -1, 2),
        jax.random.randint(keys[2], y.shape, 0, 2 if family == "bernoulli" else 20),
    ]


_kernel = define(
    "glm_loglike",
    reference=_reference,
    launch=_launch,
    slopes="beta",
    key=[Size("X", 0), Size("X", 1)],
    candidates={
        "TILE": [2048, 1024, 4096],
        "STRIPS": [4, 8],
        "STAGES": [1, 3],
        "PROGRAMS": [4096],
        "num_warps": [4],
    },
    example=_example,
)
