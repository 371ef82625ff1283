"""A Levenberg-Marquardt loop within bounds. No test in it depends on anything's units.

Gauss-Newton steps are repelled by a saddle, so they reach one only along an exact symmetry. Every
long step is therefore perturbed a little, as in perturbed gradient descent. The short steps that
follow are a power iteration on `1 - (J'J)^-1 H`, and shrink only if the Hessian `H` is positive
definite. So convergence confirms a minimum to second order, with no second derivative, in every
direction in which `J` has a slope. The other directions are left to `restarts`.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxrig._fitting.solver import linear_algebra
from jaxrig._fitting.solver.quadratics import Normal, Orthogonal, Quadratic
from jaxrig._fitting.solver.search import (
    MISSCALED,
    NEAR,
    RUNNING,
    SLIGHT,
    Bounds,
    Expansion,
    Search,
    choose,
    first_that_holds,
    held,
)
from jaxrig._fitting.solver.status import FitStatus
from jaxrig._parallel.inputs import Array

_FIRST_DAMPINGS = 1e-3, 0.3  # from a good start, and from one that misses the data altogether
_MOST_EXTRA_METRIC = 30
_FASTEST_FADING = 1e-2
_LONGEST_BLIND_STEP = 10
_EXACT_GAIN = 1e-6
_GROSSLY_MISSCALED = 100 * MISSCALED
_LONGEST_SECANT = 0.3  # in standard errors
_SHORTEST_PERTURBED_STEP = 0.1  # in standard errors
# How many steps without progress end a search that is near the minimum, and one that is not.
_PATIENCE_NEAR, _PATIENCE_FAR = 6, 40
# In units of deviance. Finite differences find a minimum less precisely, and each step is costly.
# The least tolerance is still below a perturbation's rise, so a saddle is still noticed.
_BLACK_BOX_TOLERANCES = 1e-8, 1e-3
# An adaptive integrator's result jumps, which may bar the last of the way. So steps that gain less
# than the first of these are idle, and a search that they hold within the second has converged.
_BLACK_BOX_PROGRESS, _BLACK_BOX_NEAR = 1e-4, 0.25


def step(
    search: Search, there: Expansion, bounds: Bounds, max_steps: Array, noise: Array | None = None
) -> Search:
    """Take in the expansion at the trial, and choose the next. `noise` is a black box's."""
    last, search = search, _conclude(_judge(search, there, noise), bounds, max_steps, noise)
    is_first = jnp.isinf(last.here.deviance)
    quadratic = search.here.quadratic
    damping = _first_damping(search, noise)
    begun = search._replace(damping=damping, first_lengths=quadratic.lengths)
    search = choose(is_first, begun, search)
    if isinstance(quadratic, Normal):
        # The final step is never tried, so it skips the BFGS update.
        most = jnp.where(search.is_running, _LONGEST_SECANT**2 * search.here.unit, 0)
        change = last.here.quadratic.descent - quadratic.descent
        quadratic = quadratic.corrected(search.point - last.point, change, most)
    # The last step from a minimum is so short that it need not be tried.
    is_last_step_safe = (search.status == FitStatus.CONVERGED.value) & (search.idle_steps == 0)
    trial = _propose(search, quadratic, bounds)
    return search._replace(
        trial=jnp.where(search.is_running | is_last_step_safe, trial, search.point)
    )


def _judge(search: Search, there: Expansion, noise: Array | None) -> Search:
    """Move to the trial or stay, and change the damping by how well the model foresaw it."""
    here, step, is_first = search.here, search.trial - search.point, jnp.isinf(search.here.deviance)
    old, new = here.quadratic, there.quadratic
    curvature = old.curvature(step)
    foreseen = 2 * jnp.sum(old.descent * step) - curvature
    fall, slight = here.deviance - there.deviance, SLIGHT * here.unit + here.rounding
    if isinstance(old, Orthogonal):  # the normal equations give up on such a model
        slight += here.cancellation(search.point)
    # Near the minimum, slopes still show a change that rounding hides in the deviance.
    is_slight = (foreseen < slight) & (jnp.abs(fall) < slight)
    gain = jnp.where(is_slight, jnp.sum((old.descent + new.descent) * step), fall) / foreseen
    # A parameter that is flung to where it has no effect would never come back.
    has_faded = new.lengths < _FASTEST_FADING * old.lengths
    is_far = (_LONGEST_BLIND_STEP * step * old.lengths) ** 2 > jnp.abs(here.deviance)
    is_far &= search.trial != 0  # where `s**2` has no slope, but which may be its minimum
    is_far |= jnp.abs(step) > jnp.abs(search.point)
    overshoots_to_plateau = jnp.any(has_faded & is_far)
    is_finite = jnp.isfinite(there.deviance) & new.is_finite
    is_better = is_finite & (foreseen > 0) & (gain > 1e-4) & ~overshoots_to_plateau
    # From a stationary start, the perturbation may lead uphill.
    is_only_perturbed = (search.steps == 0) & (jnp.abs(fall) < _perturbation(search) * here.unit)
    is_only_perturbed &= is_finite & (curvature < _perturbation(search) * here.unit)
    gain, is_better = jnp.where(is_only_perturbed, 1, gain), is_better | is_only_perturbed
    # Nothing holds back a parameter that has no effect, as the angle of a round spot has none. If
    # it has one at the trial, by which its step was far too long, the step is chosen again.
    has_woken = _FASTEST_FADING * new.lengths > search.steepest
    was_unchecked = has_woken & ((step * new.lengths) ** 2 > _LONGEST_BLIND_STEP**2 * foreseen)
    is_repeated = is_better & was_unchecked.any()
    is_misscaled = _is_misscaled(search, gain, is_better & ~is_repeated)
    moves = (is_first & is_finite) | (is_better & ~is_repeated & ~is_misscaled)

    # Nielsen's rule, but faster where the model is exact, as a linear one is.
    easing = jnp.where(jnp.abs(gain - 1) < _EXACT_GAIN, 0.01, 0.1)
    eased = search.damping * jnp.maximum(easing, 1 - (2 * gain - 1) ** 3)
    halving = curvature / jnp.sum((_metric(search, jnp.abs(search.point)) * step) ** 2)
    raised = jnp.where(
        is_repeated, search.damping, jnp.fmax(search.damping * search.growth, halving)
    )
    eps = jnp.finfo(step.dtype).eps
    has_fallen, is_timid = fall > slight, gain > 1.5
    if noise is not None:  # it could otherwise creep along a jump for thousands of calls
        has_fallen = fall > slight + _BLACK_BOX_PROGRESS * here.unit
        is_timid &= has_fallen
    moved = search._replace(
        point=search.trial,
        here=there,
        least_predicted_reduction=jnp.where(has_fallen, jnp.inf, search.least_predicted_reduction),
        # A model that is far too timid makes progress that its predictions do not show.
        idle_steps=jnp.where(is_timid, 0, search.idle_steps),
        is_fading=is_slight & (new.curvature(step) < 0.7 * curvature),
    )
    chosen = choose(moves, moved, search)
    shrinkage = jnp.where(moves, jnp.fmin(jnp.abs(there.deviance / here.deviance), 1), 1)
    steepest = jnp.maximum(search.steepest * jnp.sqrt(shrinkage), new.lengths)
    return chosen._replace(
        steps=search.steps + 1,
        damping=jnp.clip(jnp.where(moves, eased, raised), eps**4, eps**-4),
        growth=jnp.where(moves, 2, 2 * search.growth),
        steepest=jnp.where(moves | is_repeated, steepest, search.steepest),
        is_misscaled=is_misscaled,
    )


def _is_misscaled(search: Search, gain: jax.Array, is_better: jax.Array) -> Array:
    """Whether the first step shows that the start is of the wrong order of magnitude.

    The normal equations cannot mend that, so they give up only if the whole model is far off.
    """
    point = search.point

    def grows_by(factor: float) -> jax.Array:
        return jnp.any((jnp.abs(search.trial) > factor * jnp.abs(point)) & (point != 0))

    found = grows_by(_GROSSLY_MISSCALED) & ~(jnp.abs(gain - 1) < _EXACT_GAIN)
    if isinstance(search.here.quadratic, Orthogonal):
        found |= grows_by(MISSCALED) & ~is_better
    else:
        found &= search.damping >= _FIRST_DAMPINGS[1]
    return found & (search.steps == 0) & (search.restarts == 0)


def _first_damping(search: Search, noise: Array | None) -> jax.Array:
    """It rises steeply as the misfit nears the most that any parameter contributes."""
    # An nll has no curve to compare the misfit with. And a bold step costs a black box little,
    # since a rejected one takes no differences.
    if search.here.hessian is not None or noise is not None:
        return jnp.full_like(search.damping, _FIRST_DAMPINGS[0])
    signal = jnp.max((search.point * search.here.quadratic.lengths) ** 2)
    misfit = jnp.where(signal > 0, search.least_predicted_reduction / signal, 0)
    return jnp.clip(_FIRST_DAMPINGS[1] * misfit**4, *_FIRST_DAMPINGS)


def _perturbation(search: Search) -> float:
    """The length of a step's perturbation in standard errors, which is 0.0004 in float64."""
    return float(jnp.finfo(search.point.dtype).eps ** 0.22)


def _conclude(search: Search, bounds: Bounds, max_steps: Array, noise: Array | None) -> Search:
    """Decide from the predicted reduction: how far an undamped step would lower the deviance."""
    here, eps = search.here, jnp.finfo(search.point.dtype).eps
    is_free = ~held(search.point, here.quadratic.descent, bounds)
    predicted_reduction = here.quadratic.reduction(bounds and is_free)
    last_place = here.last_place(jnp.where(is_free, search.point, 0))
    near, is_invalid = NEAR * here.unit + here.rounding, jnp.isinf(here.deviance)
    share = 1 if noise is None else 0.9  # to which it must fall, to count as progress
    idle_steps = jnp.where(
        predicted_reduction < share * search.least_predicted_reduction, 0, search.idle_steps + 1
    )
    # The step that is still to be taken will shrink the predicted reduction as the last one did.
    shrinkage = jnp.fmax(
        jnp.minimum(predicted_reduction / search.least_predicted_reduction, 1), eps**0.15
    )
    tolerance = here.quadratic.tolerance * here.unit / shrinkage
    if noise is not None:
        unit = jnp.minimum(here.unit, jnp.abs(here.deviance))  # which counts of tiny weight lower
        tolerance = jnp.fmax(tolerance, unit * jnp.clip(100 * noise, *_BLACK_BOX_TOLERANCES))
        near += _BLACK_BOX_NEAR * unit
    # With large residuals, Gauss-Newton overstates even the gain from the nearest float.
    is_there = predicted_reduction <= tolerance + jnp.minimum(16 * last_place, near)
    is_there &= (search.steps > 0) & ~is_invalid  # at 0, no step has been perturbed
    is_as_near_as_can_be = (predicted_reduction <= near + last_place) & (
        idle_steps >= _PATIENCE_NEAR
    )
    is_stuck = (idle_steps >= _PATIENCE_FAR) | jnp.isnan(predicted_reduction)
    endings = {
        FitStatus.BAD_START: is_invalid & (search.restarts == 0),
        FitStatus.CONVERGED: is_there | is_as_near_as_can_be,
        FitStatus.STALLED: is_stuck | is_invalid | search.is_misscaled,
        FitStatus.MAX_STEPS: search.steps >= max_steps,
    }
    return search._replace(
        status=first_that_holds(endings, otherwise=jnp.int32(RUNNING)),
        least_predicted_reduction=jnp.minimum(
            predicted_reduction, search.least_predicted_reduction
        ),
        idle_steps=idle_steps,
    )


def _metric(search: Search, size: jax.Array) -> jax.Array:
    """What a unit step in each parameter costs, given each one's typical size.

    Equal relative changes cost the same, which keeps a parameter of little effect from being flung
    far away. The cost is at least Moré's, and at most a multiple of it, which lets a parameter near
    zero move. A size that is mostly an offset, as a date's is, must not raise the others' costs.
    """
    most_effect = _MOST_EXTRA_METRIC * jnp.sqrt(jnp.abs(search.here.deviance))
    effect = jnp.minimum(jnp.max(size * search.here.quadratic.lengths), most_effect)
    relative = jnp.fmax(effect / size, search.steepest)
    return jnp.minimum(relative, _MOST_EXTRA_METRIC * search.steepest)


def _propose(search: Search, quadratic: Quadratic, bounds: Bounds) -> jax.Array:
    point, unit = search.point, search.here.unit
    size = jnp.maximum(jnp.abs(point), jnp.abs(search.start))
    penalty = jnp.sqrt(search.damping) * _metric(search, size)
    least_perturbed = _SHORTEST_PERTURBED_STEP**2 * unit + search.here.last_place(point)

    def damped_step(quadratic: Quadratic) -> jax.Array:
        rows = quadratic.damped(penalty)
        root, whitened = rows[:, :-1], rows[:, -1]
        is_long = jnp.sum(whitened**2) > least_perturbed
        is_perturbed = search.is_running & (is_long | (search.steps == 0))
        length = jnp.where(is_perturbed, _perturbation(search) * jnp.sqrt(unit), 0)
        whitened += length * any_direction(len(point)).astype(point.dtype)
        return linear_algebra.solve_upper(root, whitened[:, None])[:, 0]

    if bounds is None:
        return jnp.add(point, damped_step(quadratic))

    def stop_at_bounds(state: tuple[jax.Array, ...]) -> tuple[jax.Array, ...]:
        """Those that cross a bound stay on it, and in the next pass the rest make up for that."""
        trial, is_free, _ = state
        rest = quadratic.after(jnp.where(is_free, 0, trial - point), is_free)
        trial = jnp.where(is_free, point + damped_step(rest), trial)
        has_crossed = (trial < bounds[0]) | (trial > bounds[1])
        return jnp.clip(trial, *bounds), is_free & ~has_crossed, jnp.any(has_crossed & is_free)

    first: tuple[jax.Array, ...] = point, ~held(point, quadratic.descent, bounds), jnp.bool_(True)
    return lax.while_loop(lambda state: state[2], stop_at_bounds, first)[0]


def any_direction(size: int) -> np.ndarray:
    """A fixed vector that no symmetry of a model is likely to share."""
    return np.random.default_rng(0).uniform(0.2, 1, size)
