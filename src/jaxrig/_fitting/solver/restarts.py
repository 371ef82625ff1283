"""Checks an end of a search that derivatives cannot confirm, and restarts from any lower point.

A parameter that enters as `s**2` has no slope at 0, whether that is a minimum or a maximum. Nor has
the position of a peak whose height is on its bound of 0. There the deviance itself is probed.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxrig._compile import routines
from jaxrig._fitting.solver import levenberg_marquardt, probes
from jaxrig._fitting.solver.quadratics import QRForm
from jaxrig._fitting.solver.state import (
    NEAR_MINIMUM,
    Bounds,
    Expansion,
    Refinement,
    SearchState,
    active_bounds,
    initial_state,
    on_bound,
    tree_where,
)
from jaxrig._fitting.solver.status import FitStatus
from jaxrig._support.type_aliases import Array

_MAX_RESTARTS = 4
_MIN_EXCESS_CURVATURE = 100  # the factor by which a measured curvature must exceed that of `J'J`


class _Suspects(NamedTuple):
    """Masks of the parameters that need a probe."""

    is_flat: jax.Array
    """The parameters along which the deviance has no slope."""
    is_unconfirmed: jax.Array
    """The parameters along whose own axis the deviance may still fall."""
    is_height: jax.Array
    """The parameters that may be the height of a peak that is off, or has left the data."""


@routines.compact
def step(
    search: SearchState,
    there: Expansion,
    refinement: Refinement | None,
    bounds: Bounds,
    max_steps: Array,
    noise: Array | None,
) -> SearchState:
    """Take a Levenberg-Marquardt step, and set `needs_review` if it ends where a probe is needed.

    If the Hessian is to be computed a second time, the search stays at its trial.
    """
    stepped = levenberg_marquardt.step(search, there, bounds, max_steps, noise)
    if isinstance(there.quadratic, QRForm):  # the normal equations leave hard ends to QR
        suspects = _suspects(stepped, bounds)
        has_suspects = suspects.is_unconfirmed.any() | suspects.is_height.any()
        stepped = stepped._replace(needs_review=has_suspects | stepped.is_misscaled)
    if refinement is None:
        return stepped
    return tree_where(refinement.is_second_pass, search, stepped)._replace(refinement=refinement)


def is_weakly_active(search: SearchState, bounds: Bounds) -> Array:
    """Return which parameters rest on a bound with no slope, which may clip a perturbation."""
    point, quadratic = search.point, search.here.quadratic
    if bounds is None:
        return jnp.zeros(point.shape, bool)
    rounding = jnp.finfo(point.dtype).eps ** 0.4 * jnp.sqrt(search.here.unit)
    is_near = jnp.minimum(point - bounds[0], bounds[1] - point) * quadratic.column_norms <= rounding
    return is_near & (jnp.abs(quadratic.descent) <= rounding * quadratic.column_norms)


def _suspects(search: SearchState, bounds: Bounds) -> _Suspects:
    has_stalled = (search.status == FitStatus.STALLED.value) & ~search.is_misscaled
    has_converged = search.status == FitStatus.CONVERGED.value
    is_on_bound = on_bound(search.point, bounds)
    is_flat = (search.here.quadratic.column_norms == 0) | is_weakly_active(search, bounds)
    is_off = probes.has_lost_effect(search)
    is_height = (is_on_bound & has_converged) | ((is_on_bound | is_off) & has_stalled)
    return _Suspects(is_flat, has_stalled | (has_converged & is_flat), is_height & is_off.any())


def review(search: SearchState, deviance: probes.Deviance, bounds: Bounds) -> SearchState:
    """Confirm a search that has ended, or set it running again from a better point."""
    here, (is_flat, is_unconfirmed, is_height) = search.here, _suspects(search, bounds)
    lowest, curvature = probes.line_searches(search, deviance, bounds, is_unconfirmed, is_flat)
    lowest = probes.scan_for_peak(search, deviance, bounds, is_height, lowest)
    rescaled = probes.rescale_amplitudes(search, deviance, bounds)
    start = jnp.where(search.is_misscaled, rescaled, lowest.point)
    if here.hessian is None:
        search = _with_measured_curvature(search, curvature, bounds)

    is_lower = lowest.deviance < here.deviance
    is_no_minimum = is_lower & (search.status == FitStatus.CONVERGED.value)
    status = jnp.where(is_no_minimum, FitStatus.NOT_A_MINIMUM.value, search.status)
    again = initial_state(start, QRForm, has_hessian=bool(here.hessian))
    again = again._replace(
        steps=search.steps, restarts=search.restarts + 1, refinement=search.refinement
    )
    restarts = (is_lower & (search.restarts < _MAX_RESTARTS)) | search.is_misscaled
    return tree_where(restarts, again, search._replace(status=status, needs_review=np.False_))


def _with_measured_curvature(
    search: SearchState, curvature: jax.Array, bounds: Bounds
) -> SearchState:
    """Add the curvature that `J'J` lacks where a parameter's slope vanishes at its minimum.

    Gauss-Newton steps stall there. With the measured curvature, the search may prove to have
    converged.
    """
    here, quadratic = search.here, search.here.quadratic
    least = _MIN_EXCESS_CURVATURE * quadratic.column_norms**2
    is_added = (curvature > least) & (curvature < jnp.inf)
    whole = QRForm.of_triangle(quadratic.damped(jnp.sqrt(jnp.where(is_added, curvature, 0))))
    is_free = ~active_bounds(search.point, quadratic.descent, bounds)
    is_near = whole.decrement(bounds and is_free) <= NEAR_MINIMUM * here.unit + here.rounding
    confirmed = search._replace(
        here=here._replace(quadratic=whole),
        trial=search.point,
        status=np.int32(FitStatus.CONVERGED),
        is_degenerate=np.False_,
    )
    return tree_where(is_added.any() & is_near, confirmed, search)
