"""Newton's method: the quadratic from a Hessian, and the checks that a minimum is real.

The step uses a modified Hessian, in which each eigenvalue is replaced by its absolute value. So it
goes downhill even where the function is not convex.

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
from jaxrig._fitting.solver.quadratics import QRForm
from jaxrig._fitting.solver.state import (
    Bounds,
    Expansion,
    Hessian,
    Refinement,
    SearchState,
    active_bounds,
    relative_error,
    step_range,
    tree_where,
)
from jaxrig._fitting.solver.status import FitStatus
from jaxrig._support.type_aliases import Array

# Distances in standard errors at which the Hessian is checked, and the relative error allowed.
# Rounding spoils the nearer, and a function that is far from quadratic the farther.
# They come in pairs: from a dip in the noise the rise is constant, which one distance may match.
_PROBES = np.outer([0.3, 0.03, 0.003], [1, 0.5]).ravel()
_PROBE_TOLERANCES = np.repeat([0.5, 0.1, 0.02], 2)
_MAX_CANCELLATION = 100  # a direction of the basis with more than this is nearly collinear


class Derivatives(NamedTuple):
    """Half the deviance at a point, and its derivatives."""

    value: Array
    gradient: Array
    product: Array
    """The Hessian times the basis of the `Refinement`."""
    eigenvalue_floor: Array
    """The least eigenvalue of the scaled Hessian that is accurate enough without a second pass."""


def deviance_unit(value: Array, refinement: Refinement) -> jax.Array:
    """Return the `Expansion.unit` of an objective, which is normally 1.

    A function that is tiny throughout is not a log-likelihood, and sets its own scale.
    """
    return jnp.minimum(1, jnp.maximum(refinement.first_deviance, jnp.abs(2 * value)))


@routines.compact
def expand(
    found: Derivatives, search: SearchState, bounds: Bounds, noise: Array | None
) -> tuple[Expansion, Refinement]:
    """Return the expansion at the trial, and the basis in which to compute the next Hessian."""
    last, point = search.refinement, search.trial
    assert last is not None
    deviance, descent, eps = 2 * found.value, -found.gradient, jnp.finfo(point.dtype).eps
    matrix, along = _dot(last.basis.T, found.product), _dot(descent, last.basis)
    matrix = (matrix + matrix.T) / 2
    scale = jnp.sqrt(jnp.abs(linear_algebra.diagonal(matrix)))
    scale = jnp.where(scale == 0, jnp.abs(along), scale)
    scale = jnp.where(last.is_second_pass, last.has_effect, scale)

    is_decoupled = active_bounds(point, descent, bounds) | (scale == 0)
    is_zeroed = (is_decoupled | is_decoupled[:, None]) & ~jnp.eye(len(point), dtype=bool)
    values, vectors = _scaled_eigh(jnp.where(is_zeroed, 0, matrix) + jnp.diag(scale == 0), scale)
    # With every curvature made positive, a step leads away from a saddle.
    sizes = jnp.sqrt(jnp.maximum(jnp.abs(values), linear_algebra.negligible(point.dtype)))
    root = _dot(sizes[:, None] * vectors.T * scale, last.inverse_basis)
    residual = _dot(jnp.where(scale > 0, along / scale, along), vectors) / sizes
    there = Expansion(
        deviance=deviance,
        quadratic=QRForm(root, residual, descent),
        unit=deviance_unit(found.value, last),
        rounding=16 * relative_error(point.dtype, noise) * jnp.abs(deviance),
        hessian=Hessian(matrix, last.basis, last.inverse_basis, scale),
    )

    def whitening() -> tuple[jax.Array, jax.Array]:
        definite = _dot(vectors * jnp.maximum(jnp.abs(values), eps**0.7), vectors.T)
        upper = lax.linalg.cholesky(jnp.where(is_zeroed, 0, definite)).T
        upper *= jnp.where(scale > 0, scale, 1)
        return linear_algebra.invert_upper(upper), upper

    identity = jnp.eye(len(point), dtype=point.dtype)
    is_repeated = ~last.is_second_pass & (jnp.abs(values).min() < found.eigenvalue_floor)
    basis, inverse = lax.cond(is_repeated, whitening, lambda: (identity, identity))
    is_first = search.steps < 0
    first_deviance = jnp.where(is_first, jnp.abs(deviance), last.first_deviance)
    return there, Refinement(basis, inverse, scale > 0, is_repeated, first_deviance)


def is_contradicted(search: SearchState, deviance: Deviance, bounds: Bounds) -> Array:
    """Return whether nearby values contradict the Hessian, along each direction of its basis."""
    here, point, hessian = search.here, search.end, search.here.hessian
    assert hessian is not None
    curvature, (lower, upper) = linear_algebra.diagonal(hessian.matrix), bounds or (None, None)
    errors = jnp.sqrt(here.unit / jnp.where(curvature != 0, jnp.abs(curvature), jnp.inf))
    distances = np.r_[_PROBES, -_PROBES].astype(point.dtype)
    tolerances = np.tile(_PROBE_TOLERANCES, 2).astype(point.dtype)

    def along(line: tuple[jax.Array, ...]) -> Array:
        direction, coordinate, error, curvature = line
        room = step_range(point, direction, bounds)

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
    search: SearchState, is_contradicted: jax.Array, bounds: Bounds
) -> tuple[jax.Array, dict[FitStatus, jax.Array]]:
    """Return a root of the inverse Hessian at a search's end, and the conditions for failure."""
    hessian, descent = search.here.hessian, search.here.quadratic.descent
    assert hessian is not None
    is_held = active_bounds(search.end, descent, bounds) & (descent != 0)
    is_contradicted &= ~is_held
    # Along a flat, curved valley the Hessian reflects only the small distance from the floor.
    # So a contradicted direction that is nearly collinear is taken to be undetermined.
    norms = linear_algebra.column_norms(hessian.inverse_basis)
    is_weak = linear_algebra.column_norms(norms[:, None] * hessian.basis) > _MAX_CANCELLATION
    matrix = _zeroed(hessian.matrix, is_contradicted & is_weak)
    values, vectors = _scaled_eigh(matrix, hessian.scale)
    least = linear_algebra.negligible(matrix.dtype)
    if bounds is not None:
        # Beyond an active bound the function may curve downward. Then drop those parameters.
        alone = _scaled_eigh(_zeroed(matrix, is_held), hessian.scale)
        values, vectors = tree_where(values.min() < -least, alone, (values, vectors))
    root = jnp.sqrt(jnp.where(values > least, values, 0))[:, None] * vectors.T * hessian.scale
    root = _dot(root, hessian.inverse_basis)
    root = linear_algebra.qr_triangle(jnp.vstack([root.T, jnp.zeros_like(descent)]))[:, :-1]
    is_saddle = values.min() < -(least**0.5)
    is_noise = jnp.any(is_contradicted & ~is_weak) & ~search.is_degenerate
    failures = {FitStatus.NOT_A_MINIMUM: is_saddle, FitStatus.STALLED: is_noise}
    return linear_algebra.covariance_root(root), failures


def _dot(a: jax.Array, b: jax.Array) -> jax.Array:
    return jnp.matmul(a, b, precision="highest")


def _zeroed(matrix: jax.Array, is_left_out: jax.Array) -> jax.Array:
    """Return a matrix with these rows and columns set to 0."""
    return jnp.where(is_left_out | is_left_out[:, None], 0, matrix)


def _scaled_eigh(matrix: jax.Array, scale: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Return the eigenvalues and eigenvectors of a matrix in units of `scale`, in any order."""
    divisor = jnp.where(scale == 0, 1, scale)
    return linear_algebra.eigh(matrix / divisor / divisor[:, None])
