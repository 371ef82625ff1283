"""A Levenberg-Marquardt loop within bounds. No test in it depends on anything's units."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.flatten_util import ravel_pytree

from jaxrig._fitting.solver.linear_algebra import lengths, solve_upper, times, triangle
from jaxrig._fitting.solver.status import FitStatus

Bounds = tuple[jax.Array, jax.Array] | None

_RUNNING = -1
_FIRST_DAMPING = 1e-3
_MOST_EXTRA_METRIC = 100
_FASTEST_FADING = 1e-2
# In units of deviance: a change too small to trust, and a minimum found to a hundredth of a sigma.
_SLIGHT, _NEAR = 1e-6, 1e-4
# How many steps without progress end a search that is near the minimum, and one that is not.
_PATIENCE_NEAR, _PATIENCE_FAR = 6, 40


class Quadratic(NamedTuple):
    """The deviance near a point: a step `s` adds about `|root s - residual|^2 - |residual|^2`."""

    deviance: jax.Array
    root: jax.Array
    residual: jax.Array
    descent: jax.Array
    """Minus half the gradient."""
    unit: jax.Array
    """The rise of the deviance over one standard error."""
    rounding: jax.Array
    """The error of the deviance."""
    hessian: jax.Array | None = None

    @property
    def is_finite(self) -> jax.Array:
        return jnp.isfinite(self.deviance + jnp.sum(0 * self.root) + jnp.sum(0 * self.residual))


class Search(NamedTuple):
    point: jax.Array
    here: Quadratic
    trial: jax.Array
    status: jax.Array
    steps: jax.Array
    damping: jax.Array
    growth: jax.Array
    """The damping's factor at the next rejection."""
    steepest: jax.Array
    """The greatest length that each column of the root has had."""
    least_predicted_reduction: jax.Array
    idle_steps: jax.Array
    is_fading: jax.Array
    """Whether the curvature vanishes as the slope does, so that there is no proper minimum."""


def solve(
    expand: Callable[[jax.Array], Quadratic],
    start: jax.Array,
    bounds: Bounds,
    max_steps: jax.Array | int,
) -> Search:
    """The start is the first trial, so that `expand` is compiled once."""
    expand = jax.jit(expand)
    blank = jax.tree.map(jnp.zeros_like, jax.eval_shape(expand, start))
    zero, count = blank.deviance, jnp.int32(0)

    first = Search(
        point=start,
        here=blank._replace(deviance=zero + jnp.inf),
        trial=start,
        status=count + _RUNNING,
        steps=count - 1,
        damping=zero + _FIRST_DAMPING,
        growth=zero + 2,
        steepest=jnp.zeros_like(start),
        least_predicted_reduction=zero + jnp.inf,
        idle_steps=count,
        is_fading=jnp.bool_(False),
    )
    # Two things cut the overhead of jaxlib 0.10's CPU runtime, which is most of a small fit: the
    # state is one vector, and the small arrays are in a branch, which it runs as a plain sequence.
    packed, unpack = ravel_pytree(first)

    def is_running(packed: jax.Array) -> Any:
        return unpack(packed).status == _RUNNING

    def respond(packed: jax.Array, there: Quadratic) -> Any:
        search = _conclude(_judge(unpack(packed), there), bounds, max_steps)
        return ravel_pytree(search._replace(trial=_propose(search, start, bounds)))[0]

    def advance(packed: jax.Array) -> Any:
        there = expand(unpack(packed).trial)
        return lax.cond(is_running(packed), respond, lambda packed, _: packed, packed, there)

    last: Search = unpack(lax.while_loop(is_running, advance, packed))
    is_last_step_safe = (last.status == FitStatus.CONVERGED.value) & (last.idle_steps == 0)
    return last._replace(point=jnp.where(is_last_step_safe, last.trial, last.point))


def held(point: jax.Array, descent: jax.Array, bounds: Bounds) -> jax.Array:
    """Which parameters are on a bound and pressed against it."""
    if bounds is None:
        return jnp.zeros(point.shape, bool)
    return ((point <= bounds[0]) & (descent <= 0)) | ((point >= bounds[1]) & (descent >= 0))


def _judge(search: Search, there: Quadratic) -> Search:
    """Move to the trial or stay, and change the damping by how well the model foresaw it."""
    here, step, is_first = search.here, search.trial - search.point, search.steps < 0
    curvature = jnp.sum(times(here.root, step) ** 2)
    foreseen = 2 * jnp.sum(here.descent * step) - curvature
    fall, slight = here.deviance - there.deviance, _SLIGHT * here.unit + here.rounding
    # Near the minimum, slopes still show a change that rounding hides in the deviance.
    is_slight = (foreseen < slight) & (jnp.abs(fall) < slight)
    gain = jnp.where(is_slight, jnp.sum((here.descent + there.descent) * step), fall) / foreseen
    # A parameter that is flung to where it has no effect would never come back.
    has_faded = lengths(there.root) < _FASTEST_FADING * lengths(here.root)
    overshoots_to_plateau = jnp.any(has_faded & (jnp.abs(step) > jnp.abs(search.point)))
    if there.hessian is not None:  # nor would one that a bound has put on a crest, as a scale at 0
        overshoots_to_plateau |= jnp.any(
            (there.descent == 0) & (jnp.diag(there.hessian) < 0) & (step != 0)
        )
    moves = there.is_finite & (is_first | ((foreseen > 0) & (gain > 1e-4) & ~overshoots_to_plateau))

    eased = search.damping * jnp.where(is_first, 1, jnp.maximum(0.1, 1 - (2 * gain - 1) ** 3))
    halving = curvature / jnp.sum((_metric(search, search.point) * step) ** 2)
    raised = jnp.fmax(search.damping * search.growth, halving)
    eps = jnp.finfo(step.dtype).eps
    moved = search._replace(
        point=search.trial,
        here=there,
        steepest=jnp.maximum(search.steepest, lengths(there.root)),
        least_predicted_reduction=jnp.where(
            fall > slight, jnp.inf, search.least_predicted_reduction
        ),
        # A model that is far too timid makes progress that its predictions do not show.
        idle_steps=jnp.where(gain > 1.5, 0, search.idle_steps),
        is_fading=is_slight & (jnp.sum(times(there.root, step) ** 2) < 0.7 * curvature),
    )
    chosen: Search = jax.tree.map(lambda new, old: jnp.where(moves, new, old), moved, search)
    return chosen._replace(
        steps=search.steps + 1,
        damping=jnp.clip(jnp.where(moves, eased, raised), eps**4, eps**-4),
        growth=jnp.where(moves, 2, 2 * search.growth),
    )


def _conclude(search: Search, bounds: Bounds, max_steps: jax.Array | int) -> Search:
    """Decide from the predicted reduction: how far an undamped step would lower the deviance."""
    here, residual = search.here, search.here.residual
    is_free = ~held(search.point, here.descent, bounds)
    if bounds is not None:
        residual = triangle(jnp.vstack([(here.root * is_free).T, residual]))[:, -1]
    predicted_reduction, eps = jnp.sum(residual**2), jnp.finfo(residual.dtype).eps
    last_place = jnp.sum((eps * search.point * lengths(here.root) * is_free) ** 2)
    near = _NEAR * here.unit + here.rounding
    idle_steps = jnp.where(
        predicted_reduction < search.least_predicted_reduction, 0, search.idle_steps + 1
    )
    # The step that is still to be taken will shrink the predicted reduction as the last one did.
    shrinkage = jnp.fmax(
        jnp.minimum(predicted_reduction / search.least_predicted_reduction, 1), eps**0.15
    )
    is_there = predicted_reduction <= eps**0.875 * here.unit / shrinkage + jnp.minimum(
        last_place, near
    )
    is_as_near_as_can_be = (predicted_reduction <= near + last_place) & (
        idle_steps >= _PATIENCE_NEAR
    )
    endings = {
        FitStatus.BAD_START: jnp.isinf(here.deviance),
        FitStatus.CONVERGED: is_there | is_as_near_as_can_be,
        FitStatus.STALLED: idle_steps >= _PATIENCE_FAR,
        FitStatus.MAX_STEPS: search.steps >= max_steps,
    }
    return search._replace(
        status=first_that_holds(endings, otherwise=jnp.int32(_RUNNING)),
        least_predicted_reduction=jnp.minimum(
            predicted_reduction, search.least_predicted_reduction
        ),
        idle_steps=idle_steps,
    )


def first_that_holds(cases: dict[FitStatus, jax.Array], otherwise: jax.Array) -> jax.Array:
    for status, holds in reversed(cases.items()):
        otherwise = jnp.where(holds, status.value, otherwise)
    return otherwise


def _metric(search: Search, start: jax.Array) -> jax.Array:
    """What a unit step in each parameter costs.

    Equal relative changes cost the same, which keeps a parameter of little effect from being flung
    far away. The limit lets one that is near zero move.
    """
    size, length = jnp.maximum(jnp.abs(search.point), jnp.abs(start)), lengths(search.here.root)
    relative = jnp.fmax(jnp.max(size * length) / size, length)
    return jnp.minimum(relative, _MOST_EXTRA_METRIC * search.steepest)


def _propose(search: Search, start: jax.Array, bounds: Bounds) -> jax.Array:
    point, here = search.point, search.here
    penalty = jnp.diag(jnp.sqrt(search.damping) * _metric(search, start))

    def damped_step(root: jax.Array, residual: jax.Array) -> jax.Array:
        rows = triangle(jnp.block([[root.T, penalty], [residual, jnp.zeros_like(residual)]]))
        return solve_upper(rows[:, :-1], rows[:, -1:])[:, 0]

    if bounds is None:
        return point + damped_step(here.root, here.residual)

    def stop_at_bounds(state: tuple[jax.Array, ...]) -> tuple[jax.Array, ...]:
        """Those that cross a bound stay on it, and in the next pass the rest make up for that."""
        trial, is_free, _ = state
        left = here.residual - times(here.root, jnp.where(is_free, 0, trial - point))
        trial = jnp.where(is_free, point + damped_step(here.root * is_free, left), trial)
        has_crossed = (trial < bounds[0]) | (trial > bounds[1])
        return jnp.clip(trial, *bounds), is_free & ~has_crossed, jnp.any(has_crossed & is_free)

    first: tuple[jax.Array, ...] = point, ~held(point, here.descent, bounds), jnp.bool_(True)
    return lax.while_loop(lambda state: state[2], stop_at_bounds, first)[0]
