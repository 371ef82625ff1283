"""Newton's method: the quadratic from a Hessian, and the checks that a minimum of one is real.

Forming a Hessian squares the condition number, so that of a line through Julian dates has no digit
left in its weak direction. Such a Hessian is computed a second time, along a basis in which the
first is the identity. The large terms then cancel point by point, before they are squared.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxrig._compile import routines
from jaxrig._fitting.solver import linear_algebra
from jaxrig._fitting.solver.probes import Deviance
from jaxrig._fitting.solver.quadratics import Orthogonal
from jaxrig._fitting.solver.search import (
    Bounds,
    Expansion,
    Hessian,
    Refinement,
    Search,
    choose,
    held,
    relative_error,
    room_along,
)
from jaxrig._fitting.solver.status import FitStatus
from jaxrig._parallel.inputs import Array

# Distances in standard errors at which the Hessian is checked, and the relative error allowed.
# Rounding spoils the nearer, and a function that is far from quadratic the farther.
# They come in pairs, since a dip in the noise gives one rise at any distance, which may match one.
_PROBES = np.outer([0.3, 0.03, 0.003], [1, 0.5]).ravel()
_PROBE_TOLERANCES = np.repeat([0.5, 0.1, 0.02], 2)
_MOST_CANCELLATION = 100  # beyond which a direction of the basis is one of near collinearity


class Derivatives(NamedTuple):
    """Of half the deviance at a point."""

    value: Array
    gradient: Array
    product: Array
    """The Hessian times a basis."""
    least_accurate: Array
    """The least eigenvalue of the scaled Hessian that has enough digits."""


def unit_of(value: Array, refinement: Refinement) -> jax.Array:
    """A function that is tiny throughout is no log-likelihood, and sets its own scale."""
    return jnp.minimum(1, jnp.maximum(refinement.first_deviance, jnp.abs(2 * value)))


@routines.compact
def expand(
    found: Derivatives, search: Search, bounds: Bounds, noise: Array | None = None
) -> tuple[Expansion, Refinement]:
    """The expansion at the trial, and how the next Hessian is to be computed."""
    last, point = search.refinement, search.trial
    assert last is not None
    deviance, descent, eps = 2 * found.value, -found.gradient, jnp.finfo(point.dtype).eps
    matrix, along = _dot(last.basis.T, found.product), _dot(descent, last.basis)
    matrix = (matrix + matrix.T) / 2
    scale = jnp.sqrt(jnp.abs(linear_algebra.diagonal(matrix)))
    scale = jnp.where(scale == 0, jnp.abs(along), scale)
    scale = jnp.where(last.is_second_pass, last.has_effect, scale)

    is_apart = held(point, descent, bounds) | (scale == 0)
    is_zeroed = (is_apart | is_apart[:, None]) & ~jnp.eye(len(point), dtype=bool)
    values, vectors = _spectrum(jnp.where(is_zeroed, 0, matrix) + jnp.diag(scale == 0), scale)
    # With every curvature made positive, a step leads away from a saddle.
    sizes = jnp.sqrt(jnp.maximum(jnp.abs(values), linear_algebra.negligible(point.dtype)))
    root = _dot(sizes[:, None] * vectors.T * scale, last.inverse_basis)
    residual = _dot(jnp.where(scale > 0, along / scale, along), vectors) / sizes
    there = Expansion(
        deviance=deviance,
        quadratic=Orthogonal(root, residual, descent),
        unit=unit_of(found.value, last),
        rounding=16 * relative_error(point.dtype, noise) * jnp.abs(deviance),
        hessian=Hessian(matrix, last.basis, last.inverse_basis, scale),
    )

    def whitening() -> tuple[jax.Array, jax.Array]:
        definite = _dot(vectors * jnp.maximum(jnp.abs(values), eps**0.7), vectors.T)
        upper = lax.linalg.cholesky(jnp.where(is_zeroed, 0, definite)).T
        upper *= jnp.where(scale > 0, scale, 1)
        return linear_algebra.invert_upper(upper), upper

    identity = jnp.eye(len(point), dtype=point.dtype)
    is_repeated = ~last.is_second_pass & (jnp.abs(values).min() < found.least_accurate)
    basis, inverse = lax.cond(is_repeated, whitening, lambda: (identity, identity))
    is_first = search.steps < 0
    first_deviance = jnp.where(is_first, jnp.abs(deviance), last.first_deviance)
    return there, Refinement(basis, inverse, scale > 0, is_repeated, first_deviance)


def is_contradicted(search: Search, deviance: Deviance, bounds: Bounds) -> Array:
    """Whether nearby values contradict the Hessian, along each direction of its basis."""
    here, point, hessian = search.here, search.end, search.here.hessian
    assert hessian is not None
    curvature, (lower, upper) = linear_algebra.diagonal(hessian.matrix), bounds or (None, None)
    errors = jnp.sqrt(here.unit / jnp.where(curvature != 0, jnp.abs(curvature), jnp.inf))
    distances = np.r_[_PROBES, -_PROBES].astype(point.dtype)
    tolerances = np.tile(_PROBE_TOLERANCES, 2).astype(point.dtype)

    def along(line: tuple[jax.Array, ...]) -> Array:
        direction, coordinate, error, curvature = line
        room = room_along(point, direction, bounds)

        def rise_at(distance: jax.Array) -> tuple[jax.Array, jax.Array]:
            end = jnp.clip(point + jnp.clip(distance * error, *room) * direction, lower, upper)
            slope = _dot(here.quadratic.descent, end - point)
            return deviance(end) - here.deviance + 2 * slope, _dot(coordinate, end - point)

        rises, steps = lax.map(rise_at, distances)
        expected = curvature * steps**2
        agrees = jnp.abs(rises - expected) <= tolerances * jnp.abs(expected) + here.rounding
        is_probed = (jnp.abs(expected) > here.rounding)[::2]
        return is_probed.any() & ~(is_probed & agrees[::2] & agrees[1::2]).any()

    return lax.map(along, (hessian.basis.T, hessian.inverse_basis, errors, curvature))


def covariance_root(
    search: Search, is_contradicted: jax.Array, bounds: Bounds
) -> tuple[jax.Array, dict[FitStatus, jax.Array]]:
    """A root of the inverse Hessian at a search's end, and what may be wrong with the minimum."""
    hessian, descent = search.here.hessian, search.here.quadratic.descent
    assert hessian is not None
    is_held = held(search.end, descent, bounds) & (descent != 0)
    is_contradicted &= ~is_held
    # Along a level valley that bends, the Hessian is only what is left of the last step.
    lengths = linear_algebra.lengths(hessian.inverse_basis)
    is_weak = linear_algebra.lengths(lengths[:, None] * hessian.basis) > _MOST_CANCELLATION
    matrix = _without(hessian.matrix, is_contradicted & is_weak)
    values, vectors = _spectrum(matrix, hessian.scale)
    least = linear_algebra.negligible(matrix.dtype)
    if bounds is not None:
        # Beyond a bound the function may curve downward. Then the rest are taken alone.
        alone = _spectrum(_without(matrix, is_held), hessian.scale)
        values, vectors = choose(values.min() < -least, alone, (values, vectors))
    root = jnp.sqrt(jnp.where(values > least, values, 0))[:, None] * vectors.T * hessian.scale
    root = _dot(root, hessian.inverse_basis)
    root = linear_algebra.triangle(jnp.vstack([root.T, jnp.zeros_like(descent)]))[:, :-1]
    is_saddle = values.min() < -(least**0.5)
    is_noise = jnp.any(is_contradicted & ~is_weak) & ~search.is_fading
    flaws = {FitStatus.NOT_A_MINIMUM: is_saddle, FitStatus.STALLED: is_noise}
    return linear_algebra.covariance_root(root), flaws


def _dot(a: jax.Array, b: jax.Array) -> jax.Array:
    return jnp.matmul(a, b, precision="highest")


def _without(matrix: jax.Array, is_left_out: jax.Array) -> jax.Array:
    return jnp.where(is_left_out | is_left_out[:, None], 0, matrix)


def _spectrum(matrix: jax.Array, scale: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The eigenvalues and eigenvectors of a matrix in units of `scale`, in any order."""
    divisor = jnp.where(scale == 0, 1, scale)
    return linear_algebra.eigh(matrix / divisor / divisor[:, None])
