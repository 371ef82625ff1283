"""Huber-White ("sandwich") errors, which hold even where the likelihood has the wrong variance.

The covariance is `H^-1 (S'S) H^-1`. `H` is the Hessian of the negative log-likelihood, and `S` has
a row for each point, which is its score. That is what statsmodels calls HC0. Both are computed in
units of the model's own covariance root, where `H` is near the identity and keeps its digits.
"""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxrig._fitting.problems.batch import Batch
from jaxrig._fitting.problems.problem import Estimate, Problem
from jaxrig._fitting.problems.regression import Regression
from jaxrig._fitting.solver import linear_algebra
from jaxrig._inputs import arrays
from jaxrig._support.type_aliases import Array


def require_independent_points(problem: Problem) -> None:
    assert isinstance(problem, Regression)
    if not problem.likelihood.traits.is_independent:
        raise ValueError(
            'errors="sandwich" needs independent points, but these are correlated. Leave it out.'
        )


def with_errors(batch: Batch, estimate: Estimate) -> Estimate:
    """Return the estimate with sandwich errors in place of the model's."""
    layout = batch.shared.layout
    each = layout.ravel(estimate.params), estimate.covariance_root, estimate.deviance
    xp = arrays.library(root := batch.map(_covariance_root, each))
    root = xp.asarray(root)
    # This root is full and may be batched, so the solver's `covariance_of` does not apply.
    is_undetermined = xp.isinf(root).any(axis=-1)
    finite = xp.where(is_undetermined[..., None], 0, root)
    unknown = xp.where(np.eye(len(layout.labels), dtype=bool), np.inf, np.nan)
    is_unknown = is_undetermined[..., None] | is_undetermined[..., None, :]
    covariance = xp.where(is_unknown, unknown, xp.einsum("...ik,...jk->...ij", finite, finite))
    if layout.fixed:  # a fixed parameter's covariances stay 0, even with an undetermined one
        is_fixed = np.isin(np.arange(len(layout.labels)), list(layout.fixed))
        stays_zero = (estimate.covariance == 0) & (is_fixed | is_fixed[:, None])
        covariance = xp.where(stays_zero, 0, covariance)
    covariance = covariance.astype(root.dtype)
    stderr = layout.unravel(xp.sqrt(xp.diagonal(covariance, axis1=-2, axis2=-1)))
    return estimate._replace(stderr=stderr, covariance=covariance, covariance_root=root)


def _covariance_root(
    problem: Regression, values: Array, whole_root: Array, deviance: Array
) -> Array:
    """Return a root of one fit's sandwich covariance, given the root of the model's own."""
    layout, free = problem.layout, problem.free(values)
    problem = dataclasses.replace(problem, start=values)
    model_root = layout.take_free(layout.take_free(whole_root).T).T
    is_undetermined = jnp.isinf(model_root).any(axis=1, keepdims=True)
    basis = jnp.where(is_undetermined, 0, model_root)
    identity = jnp.eye(len(free), dtype=free.dtype)

    # In this basis, `spread` is the triangular root of S'S, and `upper` the Cholesky factor of H.
    slopes = _scores(problem, free)
    scores = jnp.matmul(basis.T, slopes, precision="highest")
    unit = deviance / problem.dof if problem.estimates_sigma else 1
    spread = linear_algebra.qr_triangle(jnp.vstack([scores, jnp.zeros_like(scores[0])]))[:, :-1]
    is_unused = ~basis.any(axis=0)
    errors = jnp.where(is_unused, 1, linear_algebra.column_norms(spread) / unit)
    hessian = _hessian(problem, free, basis * errors) / jnp.outer(errors, errors)
    upper = lax.linalg.cholesky(hessian / unit + identity * is_unused).T
    # On a bound the Hessian need not be positive. The expected information then stands in for it.
    inverse = linear_algebra.invert_upper(jnp.where(jnp.isfinite(upper).all(), upper, identity))
    root = jnp.linalg.multi_dot([basis, inverse, inverse.T, spread.T], precision="highest")
    root /= jnp.where(unit > 0, unit, 1)
    # If an undetermined parameter has an effect, it shares directions that the basis has lost.
    is_lost = (is_undetermined & (slopes != 0)).any()
    root = jnp.where(
        is_undetermined | (problem.dof == 0), jnp.inf, jnp.where(is_lost, jnp.nan, root)
    )
    root = jnp.where(jnp.isnan(model_root), jnp.nan, root)
    for _ in range(2):  # add zero rows, and then zero columns, for the fixed parameters
        root = layout.put_free(root, jnp.zeros_like(values)).T
    return root


def _scores(problem: Regression, free: jax.Array) -> jax.Array:
    """Return each point's score, with a row for each parameter. A complex point counts as one."""
    slopes, data = jnp.asarray(problem.deviance_terms_and_slopes(free)[1]) / 2, problem.data_layout
    parts = zip(data.parts, data.split(slopes), strict=True)
    pieces = [
        (x.sum(axis=-1) if part.is_complex else x).reshape(len(free), -1) for part, x in parts
    ]
    return jnp.concatenate(pieces, axis=1)


def _hessian(problem: Regression, free: jax.Array, basis: jax.Array) -> jax.Array:
    """Return the Hessian in a basis of standard errors, by central differences of the score.

    The basis gives the scale, so the step needs no tuning. The result is NaN on a bound.
    """
    step = 0.03 if problem.box else float(jnp.finfo(free.dtype).eps) ** 0.2  # in standard errors
    lower, upper = problem.free_bounds or (-jnp.inf, jnp.inf)

    def gradient(point: jax.Array) -> jax.Array:
        inside = jnp.clip(point, lower, upper)
        found = jnp.matmul(basis.T, _scores(problem, inside), precision="highest").sum(axis=1)
        return jnp.where((inside == point).all(), found, jnp.nan)

    ahead, behind = jnp.split(lax.map(gradient, free + step * jnp.vstack([basis.T, -basis.T])), 2)
    matrix = (ahead - behind) / (2 * step)
    return (matrix + matrix.T) / 2
