"""Profile-likelihood intervals of a function of the parameters.

A spring pulls the function toward an anchor, and the fit is run again. Wherever the spring comes to
rest, the deviance is the least that the function's value there allows. So the search walks outward
from one such point to the next. Its steps are in the function's local standard errors, since that
may span many decades.
"""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxrig._fitting import many, profiles
from jaxrig._fitting.descriptions import About
from jaxrig._fitting.many import Source
from jaxrig._fitting.predictions import Quantity
from jaxrig._fitting.problems import Estimate, Problem
from jaxrig._fitting.profiles import LONGEST_STRIDE, MOST_REFITS, Optimum
from jaxrig._fitting.solver import levenberg_marquardt, restarts
from jaxrig._fitting.solver.linear_algebra import lengths, times
from jaxrig._fitting.solver.quadratics import Orthogonal
from jaxrig._fitting.solver.search import Expansion, choose
from jaxrig._fitting.solver.status import FitStatus

_SLACK = 0.1  # the stretch, as a share of a step, that adds 1 to the deviance
_NUDGE = 0.01  # of the last move, by which a refit starts off a saddle or a flat spot
_FIRM_STEP = 3  # a longer step has a softer spring, which may fail to pull
_STIFFEST_STEP = 1e-3
_MOST_LEVEL_STEPS = 12
_NEAR_ENOUGH = 0.99
_MOST_SHORTENINGS = 6
_LEAST_SLOPE = 1e-6  # of the deviance, over a standard error


class _Walk(NamedTuple):
    """At the farthest point known to be inside. A height is the root of the rise: 1 at the end."""

    values: jax.Array
    reached: jax.Array
    height: jax.Array
    force: jax.Array
    """The current estimate of the Lagrange multiplier."""
    move: jax.Array
    """The length of the last one, in the parameters' standard errors."""
    step: jax.Array
    level_from: jax.Array
    """The function's value when the height last changed."""
    level_steps: jax.Array
    end: jax.Array
    """NaN until the deviance has risen enough."""
    has_failed: jax.Array
    lowest: jax.Array
    refits: jax.Array


def ends(
    source: Source, estimate: Estimate, about: About, fn: Callable[..., Any], level: float
) -> tuple[Any, Any]:
    quantity = Quantity.of_params(fn, about.layout)
    if (count := np.prod(quantity.results.shape, dtype=int)) != 1:
        raise ValueError(f"fn gives {count} numbers. Profile one real number at a time.")
    optimum = profiles.optimum_of(estimate, about, level)
    both, lowest = jax.device_get(many.on_each(source, _interval, (optimum,), quantity))
    profiles.warn_of_a_lower_minimum(lowest.min(axis=-1), optimum, getattr(fn, "__name__", "fn"))
    return both[..., 0][()], both[..., 1][()]


def _interval(problem: Problem, optimum: Optimum, quantity: Quantity) -> Any:
    return lax.map(lambda side: _end(problem, optimum, quantity, side), jnp.array([-1, 1]))


def _end(
    problem: Problem, optimum: Optimum, quantity: Quantity, side: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """Returns the endpoint, and the lowest deviance seen."""
    values, root = jnp.asarray(optimum.values), jnp.asarray(optimum.covariance_root)
    root = jnp.where(jnp.isfinite(root), root, 0)
    errors, tolerance = lengths(root.T), jnp.finfo(values.dtype).eps ** 0.4
    lower, upper = problem.bounds or (values - jnp.inf, values + jnp.inf)
    nudge = _NUDGE * times(root, levenberg_marquardt.any_direction(len(root)).astype(root.dtype))

    def measure(values: jax.Array) -> tuple[jax.Array, jax.Array]:
        value, error = quantity.spread(values, optimum.covariance_root)
        return value.reshape(()), error.reshape(())

    def advance(walk: _Walk) -> _Walk:
        ahead, behind = walk.values + walk.move * nudge, walk.values - walk.move * nudge
        start = jnp.clip(jnp.where((lower < ahead) & (ahead < upper), ahead, behind), lower, upper)
        here, error = measure(start)
        base = jnp.where(jnp.isfinite(walk.reached), walk.reached, here)
        error = _first_positive(error, abs(base) / 10, 1)
        slack = _SLACK * error * jnp.maximum(walk.step, _STIFFEST_STEP)
        anchor = base + side * walk.step * error + walk.force * slack**2
        found, deviance, status = _pull(problem, quantity, start, anchor, slack)

        reached, rise = measure(found)[0], (deviance - optimum.deviance) / optimum.rise
        # A refit that failed below the threshold still shows that its point is inside.
        is_known = (status == FitStatus.CONVERGED.value) | (rise < 1)
        height = jnp.where(is_known, jnp.sign(rise) * jnp.sqrt(abs(rise)), jnp.nan)
        is_level = abs(height - walk.height) < tolerance
        secant = side * (reached - base) / error * (1 - height) / abs(height - walk.height)
        onward = walk._replace(
            values=found,
            reached=reached,
            height=height,
            force=(anchor - reached) / slack / slack,
            move=jnp.minimum(
                jnp.max(abs(found - walk.values) / jnp.where(errors, errors, jnp.inf)), 1
            ),
            step=jnp.fmin(abs(secant), LONGEST_STRIDE * walk.step),
            level_from=jnp.where(is_level, walk.level_from, reached),
            level_steps=jnp.where(is_level, walk.level_steps + 1, 0),
        )
        is_inside, is_farther = height < 1, side * (reached - walk.reached) > 0
        share = jnp.clip(jnp.nan_to_num((1 - walk.height) / (height - walk.height)), 0.1, 0.9999)
        again = walk._replace(step=jnp.where(is_inside, _FIRM_STEP, share * walk.step))
        has_leapt = is_inside & is_farther & _may_have_leapt(walk, onward, side * error, optimum)
        again = again._replace(step=jnp.where(has_leapt, walk.step / 3, again.step))
        new = choose(is_inside & is_farther & ~has_leapt, onward, again)

        is_found = abs(height - 1) < tolerance
        is_stuck = is_inside & ~is_farther & (walk.step <= _FIRM_STEP)
        is_at_cliff = ~is_inside & (new.step < tolerance**1.5)
        has_ended = is_found | is_stuck | is_at_cliff | (new.level_steps >= _MOST_LEVEL_STEPS)
        return new._replace(
            end=jnp.where(is_found, reached, jnp.nan),
            has_failed=jnp.isnan(height) | ~has_ended,
            lowest=jnp.fmin(walk.lowest, deviance),
            refits=jnp.where(has_ended, MOST_REFITS, walk.refits + 1),
        )

    best, zero = measure(values)[0], jnp.zeros((), values.dtype)
    first = _Walk(
        values=values,
        reached=best,
        height=zero,
        force=zero,
        move=zero + 1,
        step=jnp.sqrt(optimum.rise).astype(values.dtype),
        level_from=best,
        level_steps=jnp.int32(0),
        end=zero + jnp.nan,
        has_failed=optimum.rise != 0,
        lowest=jnp.asarray(optimum.deviance),
        refits=jnp.where(optimum.rise > 0, 0, MOST_REFITS),
    )
    last = lax.while_loop(lambda walk: walk.refits < MOST_REFITS, advance, first)

    # Short of the threshold, the function has met a bound or a limit of its own, or it has none.
    limit = jnp.where(last.values - lower < tolerance * errors, lower, last.values)
    limit = measure(jnp.where(upper - limit < tolerance * errors, upper, limit))[0]
    limit = side * jnp.fmax(side * limit, side * last.reached)
    is_open = abs(last.reached - last.level_from) > abs(last.level_from - best)
    # Noise in an ill-conditioned deviance can keep the height from ever meeting the tolerance.
    has_failed = last.has_failed & (last.height < _NEAR_ENOUGH)
    limit = jnp.where(is_open, side * jnp.inf, jnp.where(has_failed, jnp.nan, limit))
    return jnp.where(jnp.isnan(last.end), limit, last.end), last.lowest


def _may_have_leapt(last: _Walk, new: _Walk, outward: jax.Array, optimum: Optimum) -> jax.Array:
    """Whether a step may have crossed a crest that is above the threshold.

    It may if the profile has turned downward, or if the first step ends far below the parabola.
    """
    was_falling, is_falling = (walk.force * outward < -_LEAST_SLOPE for walk in (last, new))
    has_turned = (is_falling | (new.height < last.height - _STIFFEST_STEP)) & ~was_falling
    is_too_low = (last.height == 0) & (new.height < last.step / jnp.sqrt(optimum.rise) / 2)
    is_early = last.refits < jnp.where(has_turned, MOST_REFITS // 2, _MOST_SHORTENINGS)
    return (has_turned | is_too_low) & is_early & (last.level_steps == 0)


def _first_positive(*choices: Any) -> Any:
    return jnp.select([(x > 0) & (x < jnp.inf) for x in choices], choices)


def _pull(
    problem: Problem, quantity: Quantity, start: jax.Array, anchor: jax.Array, slack: jax.Array
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """Where the spring comes to rest, the deviance there without it, and the status."""
    problem = dataclasses.replace(problem, start=start)
    expand = problem.expansion()

    def with_spring(free: jax.Array) -> Expansion:
        here, (value, slopes) = expand(free), quantity.linearise(problem.whole(free, start))
        own, stretch, slopes = (
            here.quadratic,
            (anchor - value.ravel()[0]) / slack,
            slopes.ravel() / slack,
        )
        assert isinstance(own, Orthogonal)
        rows = jnp.vstack([jnp.c_[own.root, own.residual], jnp.r_[slopes, stretch]])
        noise = 8 * jnp.finfo(free.dtype).eps * abs(stretch) * (abs(stretch) + abs(anchor) / slack)
        return here._replace(
            deviance=here.deviance + stretch**2,
            quadratic=Orthogonal.of(rows.T)._replace(descent=own.descent + slopes * stretch),
            rounding=here.rounding + noise,
        )

    def deviance(free: jax.Array) -> jax.Array:
        value = quantity.fn(problem.params(free), quantity.x).ravel()[0]
        return problem.deviance(free) + ((anchor - value) / slack) ** 2  # type: ignore[no-any-return]

    limits = problem.free_bounds, problem.max_steps
    search = restarts.run(problem.begin(), with_spring, deviance, *limits)
    return problem.whole(search.point, start), problem.deviance(search.point), search.status
