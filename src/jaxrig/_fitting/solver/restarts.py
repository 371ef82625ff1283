"""Examines the end of a search where slopes say nothing, and starts again if it can go lower.

A parameter that enters as `s**2` has no slope at 0, whether that is a minimum or a maximum. Nor has
the position of a peak whose height is on its bound of 0. So there the deviance itself is probed.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxrig._compile import routines
from jaxrig._fitting.solver import levenberg_marquardt, probes
from jaxrig._fitting.solver.quadratics import Orthogonal
from jaxrig._fitting.solver.search import (
    NEAR,
    Bounds,
    Expansion,
    Refinement,
    Search,
    begin,
    choose,
    held,
    on_bound,
)
from jaxrig._fitting.solver.status import FitStatus
from jaxrig._parallel.inputs import Array

_MOST_RESTARTS = 4
_LEAST_EXCESS_CURVATURE = 100


class _Doubts(NamedTuple):
    """Which parameters call for a probe."""

    is_flat: jax.Array
    """It has no slope."""
    is_unconfirmed: jax.Array
    """Its own axis may lead lower."""
    is_switch: jax.Array
    """It may be the height of a peak that is switched off, or has left the data."""


@routines.compact
def step(
    search: Search,
    there: Expansion,
    refinement: Refinement | None,
    bounds: Bounds,
    max_steps: Array,
    noise: Array | None = None,
) -> Search:
    """A Levenberg-Marquardt step that marks an end for review. Few need one.

    If the Hessian is to be computed again, the search stays at its trial.
    """
    stepped = levenberg_marquardt.step(search, there, bounds, max_steps, noise)
    if isinstance(there.quadratic, Orthogonal):  # the normal equations give up on such an end
        doubts = _doubts(stepped, bounds)
        has_doubts = doubts.is_unconfirmed.any() | doubts.is_switch.any()
        stepped = stepped._replace(needs_review=has_doubts | stepped.is_misscaled)
    if refinement is None:
        return stepped
    return choose(refinement.is_second_pass, search, stepped)._replace(refinement=refinement)


def is_level_on_bound(search: Search, bounds: Bounds) -> Array:
    """Which parameters rest on a bound with no slope, where a perturbation may have been lost."""
    point, quadratic = search.point, search.here.quadratic
    if bounds is None:
        return jnp.zeros(point.shape, bool)
    rounding = jnp.finfo(point.dtype).eps ** 0.4 * jnp.sqrt(search.here.unit)
    is_near = jnp.minimum(point - bounds[0], bounds[1] - point) * quadratic.lengths <= rounding
    return is_near & (jnp.abs(quadratic.descent) <= rounding * quadratic.lengths)


def _doubts(search: Search, bounds: Bounds) -> _Doubts:
    has_stalled = (search.status == FitStatus.STALLED.value) & ~search.is_misscaled
    has_converged = search.status == FitStatus.CONVERGED.value
    is_on_bound = on_bound(search.point, bounds)
    is_flat = (search.here.quadratic.lengths == 0) | is_level_on_bound(search, bounds)
    is_off = probes.is_off(search)
    is_switch = (is_on_bound & has_converged) | ((is_on_bound | is_off) & has_stalled)
    return _Doubts(is_flat, has_stalled | (has_converged & is_flat), is_switch & is_off.any())


def review(search: Search, deviance: probes.Deviance, bounds: Bounds) -> Search:
    """Confirm a search that has ended, or set it running again from a better point."""
    here, (is_flat, is_unconfirmed, is_switch) = search.here, _doubts(search, bounds)
    lowest, curvature = probes.along_axes(search, deviance, bounds, is_unconfirmed, is_flat)
    lowest = probes.switching_on(search, deviance, bounds, is_switch, lowest)
    start = jnp.where(search.is_misscaled, probes.rescaling(search, deviance, bounds), lowest.point)
    if here.hessian is None:
        search = _with_measured_curvature(search, curvature, bounds)

    is_lower = lowest.deviance < here.deviance
    is_no_minimum = is_lower & (search.status == FitStatus.CONVERGED.value)
    status = jnp.where(is_no_minimum, FitStatus.NOT_A_MINIMUM.value, search.status)
    again = begin(start, Orthogonal, has_hessian=bool(here.hessian))
    again = again._replace(
        steps=search.steps, restarts=search.restarts + 1, refinement=search.refinement
    )
    restarts = (is_lower & (search.restarts < _MOST_RESTARTS)) | search.is_misscaled
    return choose(restarts, again, search._replace(status=status, needs_review=np.False_))


def _with_measured_curvature(search: Search, curvature: jax.Array, bounds: Bounds) -> Search:
    """Add the curvature that `J'J` lacks where a parameter's slope vanishes at its minimum.

    Gauss-Newton steps stall there. With that curvature the search may prove to have converged.
    """
    here, quadratic = search.here, search.here.quadratic
    is_added = (curvature > _LEAST_EXCESS_CURVATURE * quadratic.lengths**2) & (curvature < jnp.inf)
    whole = Orthogonal.of_triangle(quadratic.damped(jnp.sqrt(jnp.where(is_added, curvature, 0))))
    is_free = ~held(search.point, quadratic.descent, bounds)
    is_there = whole.reduction(bounds and is_free) <= NEAR * here.unit + here.rounding
    confirmed = search.with_quadratic(whole)._replace(
        trial=search.point, status=np.int32(FitStatus.CONVERGED), is_fading=np.False_
    )
    return choose(is_added.any() & is_there, confirmed, search)
