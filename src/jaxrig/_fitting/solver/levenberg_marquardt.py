"""One step of the Levenberg-Marquardt method within bounds.

Near the current point, the deviance `D` is modelled by a quadratic in the step `s`:

    D(x + s) = D(x) - 2 g's + s'A s

For a regression, `A = J'J` and `g = J'r`, where the Jacobian `J` and the residuals `r` are weighted
by the expected information. That is Gauss-Newton, or Fisher scoring for counts. For Newton's
method, `hessians` supplies `A`. Each call of `step` then does three things.

1. It accepts or rejects the last trial by the gain ratio `rho`, the actual fall of `D` over the
   predicted one, and updates the damping `lambda` by Nielsen's rule. An accepted step multiplies
   `lambda` by `max(0.1, 1 - (2 rho - 1)^3)`, and rejections in a row by at least 2, 4, 8, ...
2. It tests for convergence by the *decrement* `g'A^-1 g`, which is how far an undamped step would
   lower `D`. That is the squared distance to the minimum in standard errors, once it is divided by
   `Expansion.unit`. So no test depends on the units of the parameters or the data.
3. It solves `(A + lambda M^2) s = g` for the next trial, where the diagonal `M` is from `_metric`.
   Bounds are kept by an active set: a parameter that would cross one stops on it, and the step is
   solved again for the others.

Gauss-Newton steps are repelled by a saddle point, so they reach one only along an exact symmetry.
Every long step is therefore perturbed a little, as in perturbed gradient descent. The short steps
that follow are a power iteration on `1 - (J'J)^-1 H`, and shrink only if the Hessian `H` is
positive definite. So convergence confirms a minimum to second order, with no second derivative, in
every direction in which `J` has a slope. The other directions are left to `restarts`.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxrig._fitting.solver import linear_algebra
from jaxrig._fitting.solver.quadratics import NormalEquations, QRForm, Quadratic
from jaxrig._fitting.solver.state import (
    MISSCALED_FACTOR,
    NEAR_MINIMUM,
    NEGLIGIBLE_FALL,
    RUNNING,
    Bounds,
    Expansion,
    SearchState,
    active_bounds,
    first_status,
    tree_where,
)
from jaxrig._fitting.solver.status import FitStatus
from jaxrig._support.type_aliases import Array

_FIRST_DAMPINGS = 1e-3, 0.3  # from a good start, and from one that misses the data altogether
_MAX_EXTRA_METRIC = 30  # the factor by which `_metric` may exceed Moré's scaling
_NORM_COLLAPSE = 1e-2  # a column of `J` that shrinks by this factor in a step has lost its effect
_LONG_STEP = 10  # the factor by which a step in one parameter counts as out of proportion
_EXACT_GAIN = 1e-6  # a gain ratio this close to 1 shows that the quadratic is exact
_GROSSLY_MISSCALED = 100 * MISSCALED_FACTOR
_LONGEST_SECANT = 0.3  # in standard errors
_SHORTEST_PERTURBED_STEP = 0.1  # in standard errors
# How many steps without progress end a search that is near the minimum, and one that is not.
_PATIENCE_NEAR, _PATIENCE_FAR = 6, 40

# The rest are for black boxes, as multiples of `Expansion.unit`. Finite differences find a minimum
# less precisely, and each step is costly. The tolerance stays below the rise from a perturbation,
# so a saddle point is still noticed.
_BLACK_BOX_TOLERANCES = 1e-8, 1e-3
# An adaptive integrator's result has jumps, which may block the last steps. So a step that gains
# less than the first of these is idle, and a search blocked within the second has converged.
_BLACK_BOX_PROGRESS, _BLACK_BOX_NEAR = 1e-4, 0.25


def step(
    search: SearchState, there: Expansion, bounds: Bounds, max_steps: Array, noise: Array | None
) -> SearchState:
    """Accept or reject the trial, test for convergence, and choose the next trial.

    `there` is the expansion at `search.trial`, and `noise` is as in `Setup`.
    """
    last, search = search, _accept_or_reject(search, there, noise)
    search = _test_convergence(search, bounds, max_steps, noise)
    is_first = jnp.isinf(last.here.deviance)
    quadratic = search.here.quadratic
    damping = _first_damping(search, is_black_box=noise is not None)
    begun = search._replace(damping=damping, first_norms=quadratic.column_norms)
    search = tree_where(is_first, begun, search)
    if isinstance(quadratic, NormalEquations):
        # The final step is never evaluated, so skip the BFGS update on it.
        most = jnp.where(search.is_running, _LONGEST_SECANT**2 * search.here.unit, 0)
        change = last.here.quadratic.descent - quadratic.descent
        quadratic = quadratic.bfgs_updated(search.point - last.point, change, most)
    # After a clean convergence, the final step is so short that it is taken without being tried.
    is_last_step_safe = (search.status == FitStatus.CONVERGED.value) & (search.idle_steps == 0)
    trial = _next_trial(search, quadratic, bounds)
    return search._replace(
        trial=jnp.where(search.is_running | is_last_step_safe, trial, search.point)
    )


def _accept_or_reject(search: SearchState, there: Expansion, noise: Array | None) -> SearchState:
    """Move to the trial or stay, and update the damping and the scaling."""
    here, step, is_first = search.here, search.trial - search.point, jnp.isinf(search.here.deviance)
    old, new = here.quadratic, there.quadratic
    curvature = old.curvature(step)
    predicted = 2 * jnp.sum(old.descent * step) - curvature
    fall, slight = here.deviance - there.deviance, NEGLIGIBLE_FALL * here.unit + here.rounding
    if isinstance(old, QRForm):  # the normal equations leave such a model to QR
        slight += here.cancellation(search.point)
    # Where rounding hides the fall, estimate it from the two gradients by the trapezoid rule.
    is_slight = (predicted < slight) & (jnp.abs(fall) < slight)
    gain = jnp.where(is_slight, jnp.sum((old.descent + new.descent) * step), fall) / predicted
    lands_on_plateau = _lands_on_plateau(search, new, step)
    is_finite = jnp.isfinite(there.deviance) & new.is_finite
    is_better = is_finite & (predicted > 0) & (gain > 1e-4) & ~lands_on_plateau
    # From a stationary start the first step is only the perturbation, which may lead uphill.
    is_only_perturbed = (search.steps == 0) & (jnp.abs(fall) < _perturbation(search) * here.unit)
    is_only_perturbed &= is_finite & (curvature < _perturbation(search) * here.unit)
    gain, is_better = jnp.where(is_only_perturbed, 1, gain), is_better | is_only_perturbed
    # Nothing damps a parameter that has no effect, such as the angle of a round spot. If it gains
    # an effect at the trial, and its step was then far too long, retry with the new scaling.
    gains_effect = _NORM_COLLAPSE * new.column_norms > search.peak_norms
    was_undamped = gains_effect & ((step * new.column_norms) ** 2 > _LONG_STEP**2 * predicted)
    is_retried = is_better & was_undamped.any()
    is_misscaled = _is_misscaled(search, gain, is_better & ~is_retried)
    moves = (is_first & is_finite) | (is_better & ~is_retried & ~is_misscaled)

    # Nielsen's rule, but faster where the quadratic is exact, as it is for a linear model.
    least_factor = jnp.where(jnp.abs(gain - 1) < _EXACT_GAIN, 0.01, 0.1)
    lowered = search.damping * jnp.maximum(least_factor, 1 - (2 * gain - 1) ** 3)
    # A rejection raises the damping at least to where it would halve the undamped step.
    halving = curvature / jnp.sum((_metric(search, jnp.abs(search.point)) * step) ** 2)
    raised = jnp.where(
        is_retried, search.damping, jnp.fmax(search.damping * search.damping_growth, halving)
    )
    eps = jnp.finfo(step.dtype).eps
    has_fallen, beats_prediction = fall > slight, gain > 1.5
    if noise is not None:  # a black box could otherwise creep along a jump for thousands of calls
        has_fallen = fall > slight + _BLACK_BOX_PROGRESS * here.unit
        beats_prediction &= has_fallen
    moved = search._replace(
        point=search.trial,
        here=there,
        min_decrement=jnp.where(has_fallen, jnp.inf, search.min_decrement),
        # Such a step makes progress that the decrement does not show.
        idle_steps=jnp.where(beats_prediction, 0, search.idle_steps),
        is_degenerate=is_slight & (new.curvature(step) < 0.7 * curvature),
    )
    chosen = tree_where(moves, moved, search)
    shrinkage = jnp.where(moves, jnp.fmin(jnp.abs(there.deviance / here.deviance), 1), 1)
    peak_norms = jnp.maximum(search.peak_norms * jnp.sqrt(shrinkage), new.column_norms)
    return chosen._replace(
        steps=search.steps + 1,
        damping=jnp.clip(jnp.where(moves, lowered, raised), eps**4, eps**-4),
        damping_growth=jnp.where(moves, 2, 2 * search.damping_growth),
        peak_norms=jnp.where(moves | is_retried, peak_norms, search.peak_norms),
        is_misscaled=is_misscaled,
    )


def _lands_on_plateau(search: SearchState, new: Quadratic, step: jax.Array) -> jax.Array:
    """Return whether a long step leaves a parameter with no effect, so that it could not return."""
    old = search.here.quadratic
    has_collapsed = new.column_norms < _NORM_COLLAPSE * old.column_norms
    is_far = (_LONG_STEP * step * old.column_norms) ** 2 > jnp.abs(search.here.deviance)
    is_far &= search.trial != 0  # `s**2` has no slope at 0, but that may be its minimum
    is_far |= jnp.abs(step) > jnp.abs(search.point)
    return jnp.any(has_collapsed & is_far)


def _is_misscaled(search: SearchState, gain: jax.Array, is_better: jax.Array) -> Array:
    """Return whether the first step shows that the start is of the wrong order of magnitude.

    Only the QR solver rescales a start. The normal equations would have to give up, so they say so
    only if the whole model is far from the data.
    """
    point = search.point

    def grows_by(factor: float) -> jax.Array:
        return jnp.any((jnp.abs(search.trial) > factor * jnp.abs(point)) & (point != 0))

    found = grows_by(_GROSSLY_MISSCALED) & ~(jnp.abs(gain - 1) < _EXACT_GAIN)
    if isinstance(search.here.quadratic, QRForm):
        found |= grows_by(MISSCALED_FACTOR) & ~is_better
    else:
        found &= search.damping >= _FIRST_DAMPINGS[1]
    return found & (search.steps == 0) & (search.restarts == 0)


def _first_damping(search: SearchState, *, is_black_box: bool) -> jax.Array:
    """Return a damping that rises steeply as the misfit nears the largest term of the model."""
    # An nll has no curve to compare the misfit with. A long step costs a black box little, since
    # no finite differences are taken at a rejected trial.
    if search.here.hessian is not None or is_black_box:
        return jnp.full_like(search.damping, _FIRST_DAMPINGS[0])
    signal = jnp.max((search.point * search.here.quadratic.column_norms) ** 2)
    misfit = jnp.where(signal > 0, search.min_decrement / signal, 0)
    return jnp.clip(_FIRST_DAMPINGS[1] * misfit**4, *_FIRST_DAMPINGS)


def _perturbation(search: SearchState) -> float:
    """Return the length of a step's perturbation in standard errors: 0.0004 in float64."""
    return float(jnp.finfo(search.point.dtype).eps ** 0.22)


def _test_convergence(
    search: SearchState, bounds: Bounds, max_steps: Array, noise: Array | None
) -> SearchState:
    """Set the status from the decrement, and count the steps since that last fell."""
    here, eps = search.here, jnp.finfo(search.point.dtype).eps
    is_free = ~active_bounds(search.point, here.quadratic.descent, bounds)
    decrement = here.quadratic.decrement(bounds and is_free)
    resolution = here.resolution(jnp.where(is_free, search.point, 0))
    near, is_invalid = NEAR_MINIMUM * here.unit + here.rounding, jnp.isinf(here.deviance)
    share = 1 if noise is None else 0.9  # a black box's noise must not pass for progress
    idle_steps = jnp.where(decrement < share * search.min_decrement, 0, search.idle_steps + 1)
    # The final step, which is still to be taken, will shrink the decrement as the last one did.
    shrinkage = jnp.fmax(jnp.minimum(decrement / search.min_decrement, 1), eps**0.15)
    tolerance = here.quadratic.tolerance * here.unit / shrinkage
    if noise is not None:
        unit = jnp.minimum(here.unit, jnp.abs(here.deviance))  # counts of tiny weight lower it
        tolerance = jnp.fmax(tolerance, unit * jnp.clip(100 * noise, *_BLACK_BOX_TOLERANCES))
        near += _BLACK_BOX_NEAR * unit
    # With large residuals, Gauss-Newton overstates the decrement even at the nearest float.
    has_converged = decrement <= tolerance + jnp.minimum(16 * resolution, near)
    has_converged &= (search.steps > 0) & ~is_invalid  # at 0, no step has been perturbed
    is_idle_nearby = (decrement <= near + resolution) & (idle_steps >= _PATIENCE_NEAR)
    is_stuck = (idle_steps >= _PATIENCE_FAR) | jnp.isnan(decrement)
    endings = {
        FitStatus.BAD_START: is_invalid & (search.restarts == 0),
        FitStatus.CONVERGED: has_converged | is_idle_nearby,
        FitStatus.STALLED: is_stuck | is_invalid | search.is_misscaled,
        FitStatus.MAX_STEPS: search.steps >= max_steps,
    }
    return search._replace(
        status=first_status(endings, otherwise=jnp.int32(RUNNING)),
        min_decrement=jnp.minimum(decrement, search.min_decrement),
        idle_steps=idle_steps,
    )


def _metric(search: SearchState, size: jax.Array) -> jax.Array:
    """Return the diagonal scaling `M` of the damping term, given each parameter's typical size.

    Equal relative changes cost the same, which keeps a parameter of little effect from being sent
    far away. The scaling is at least Moré's, `peak_norms`, and at most a multiple of that, which
    lets a parameter near zero move. A size that is mostly an offset, as a date's is, must not raise
    the scaling of the others.
    """
    most_effect = _MAX_EXTRA_METRIC * jnp.sqrt(jnp.abs(search.here.deviance))
    effect = jnp.minimum(jnp.max(size * search.here.quadratic.column_norms), most_effect)
    relative = jnp.fmax(effect / size, search.peak_norms)
    return jnp.minimum(relative, _MAX_EXTRA_METRIC * search.peak_norms)


def _next_trial(search: SearchState, quadratic: Quadratic, bounds: Bounds) -> jax.Array:
    """Return the end of the damped and perturbed step, within the bounds."""
    point, unit = search.point, search.here.unit
    size = jnp.maximum(jnp.abs(point), jnp.abs(search.start))
    penalty = jnp.sqrt(search.damping) * _metric(search, size)
    least_perturbed = _SHORTEST_PERTURBED_STEP**2 * unit + search.here.resolution(point)

    def damped_step(quadratic: Quadratic) -> jax.Array:
        rows = quadratic.damped(penalty)
        root, whitened = rows[:, :-1], rows[:, -1]
        is_long = jnp.sum(whitened**2) > least_perturbed
        is_perturbed = search.is_running & (is_long | (search.steps == 0))
        length = jnp.where(is_perturbed, _perturbation(search) * jnp.sqrt(unit), 0)
        whitened += length * generic_direction(len(point)).astype(point.dtype)
        return linear_algebra.solve_upper(root, whitened[:, None])[:, 0]

    if bounds is None:
        return jnp.add(point, damped_step(quadratic))

    def stop_at_bounds(state: tuple[jax.Array, ...]) -> tuple[jax.Array, ...]:
        """Solve for the free parameters, and move any that cross a bound into the active set."""
        trial, is_free, _ = state
        rest = quadratic.restricted(jnp.where(is_free, 0, trial - point), is_free)
        trial = jnp.where(is_free, point + damped_step(rest), trial)
        has_crossed = (trial < bounds[0]) | (trial > bounds[1])
        return jnp.clip(trial, *bounds), is_free & ~has_crossed, jnp.any(has_crossed & is_free)

    is_free = ~active_bounds(point, quadratic.descent, bounds)
    first: tuple[jax.Array, ...] = point, is_free, jnp.bool_(True)
    return lax.while_loop(lambda state: state[2], stop_at_bounds, first)[0]


def generic_direction(size: int) -> np.ndarray:
    """Return a fixed vector that no symmetry of a model is likely to preserve."""
    return np.random.default_rng(0).uniform(0.2, 1, size)
