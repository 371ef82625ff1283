"""Finds where a profile of the deviance crosses its threshold, for many paths at once.

This is root finding for `height = 1`, where

  height = sqrt((profiled deviance - least deviance) / rise).

The height is linear in the position if the deviance is quadratic. So the search steps outward by
the secant method until it has bracketed the crossing, and then narrows the bracket by secants and
bisection. The endpoint is the first crossing: where the profile turns downward, the search checks
whether the local maximum (*peak*) that it has passed lies above the threshold.

The search runs in NumPy, since only the refits take any time.
"""

from typing import NamedTuple, TypeVar

import jax
import numpy as np

from jaxrig._fitting.inference.constrained_fits import Constraint, Paths, Point
from jaxrig._fitting.problems.batch import take

T = TypeVar("T")

_MAX_REFITS = 80
_MAX_GROWTH = 4  # the factor by which one step may multiply the distance so far
_SAFE_STEP = 2  # in units of `Point.scale`; a longer step's penalty may be too weak to act
_MAX_SHORTENINGS = 12
_SHORTEST_STEP_IN_ULPS = 1000
_PEAK_RESOLUTION = 1e-3  # how closely a local maximum is located, relative to the distance
_NEAR_ENOUGH = 0.99  # a height at which noise in an ill-conditioned deviance may end a search
# A profile counts as flat after this many flat steps, if they lead this far in units of the
# quantity's scale or size. After `_MAX_FLAT_STEPS`, it does so at any distance.
_FLAT_STEPS, _FAR = 3, 1e6
_MAX_FLAT_STEPS = 12


class Endpoints(NamedTuple):
    """The result of the search along each path."""

    value: np.ndarray
    """The quantity's value: the bound or infinite if there is no crossing, and NaN on failure."""
    values: np.ndarray
    """The vector of all parameters at the endpoint."""
    lowest: np.ndarray
    """The lowest deviance seen along the path."""


class _Bracket(NamedTuple):
    """The state of the search along each path."""

    inner: Point
    """The farthest point up to which the profile is known to stay below the threshold."""
    height: np.ndarray
    """The height of `inner`."""
    distance: np.ndarray
    """The length of the path to `inner`, with each step in units of the scale at its start."""
    outer: np.ndarray
    """The nearest position that is above the threshold, failed to refit, or lies behind a peak."""
    outer_height: np.ndarray
    """The height at `outer`, which is NaN if that refit failed."""
    trial: np.ndarray
    """The position of the next refit."""
    flat_steps: np.ndarray
    """The number of outward steps in a row that have not changed the height."""
    flat_from: np.ndarray
    """The position at which the height last changed."""


@np.errstate(all="ignore")
def find(constraint: Constraint, paths: Paths) -> Endpoints:
    """Return the endpoint of each path, and the lowest deviance seen."""
    origin, limit, rise = constraint.at_optimum(paths), constraint.limit(paths), paths.optimum.rise
    tolerance = float(np.finfo(origin.values.dtype).eps) ** 0.4
    far = origin.position + _FAR * np.maximum(origin.scale, abs(origin.position))
    zeros, trial = np.zeros(len(rise)), np.minimum(origin.position + origin.scale, limit)
    state = _Bracket(
        origin, zeros, zeros, zeros + np.inf, zeros + np.inf, trial, zeros, origin.position
    )
    state, lowest = jax.tree.map(np.array, (state, origin.deviance))
    has_ended = (rise == 0) | ((rise > 0) & (origin.position >= limit))
    has_settled, rows = np.zeros_like(has_ended), np.flatnonzero((rise > 0) & ~has_ended)

    for refits in range(_MAX_REFITS):
        if not len(rows):
            break
        own, old = take((paths, state), rows)
        found = constraint.refit(own, old.inner, old.trial)
        fraction = (found.deviance - own.optimum.deviance) / own.optimum.rise
        # A refit that failed below the threshold still shows that its point is inside.
        height = np.where(found.has_converged | (fraction < 1), np.sqrt(fraction.clip(0)), np.nan)
        # A penalised refit may overshoot or fall back. Then only its target bounds the endpoint.
        is_between = (old.inner.position < found.position) & (found.position < old.trial)
        is_reached = is_between | (height < 1 + tolerance)
        found = found._replace(position=np.where(is_reached, found.position, old.trial))

        new, is_stuck = _advance(old, found, height, limit[rows], refits, tolerance)
        # Below the optimum every height is 0, but the profile need not be flat.
        change = abs(found.deviance - old.inner.deviance) / own.optimum.rise
        new.flat_steps[(fraction < 0) & (change > tolerance)] = 0
        is_tight = _is_tight(new, tolerance) & ~(height < 1)
        is_end = (abs(height - 1) < tolerance) | (is_tight & (height > 1))
        is_flat = (new.flat_steps >= _FLAT_STEPS) & (new.inner.position > far[rows])
        is_flat |= new.flat_steps >= _MAX_FLAT_STEPS
        _put(state, rows, new._replace(inner=_choose(is_end, found, new.inner)))
        lowest[rows] = np.fmin(lowest[rows], found.deviance)
        has_ended[rows] = is_end | (new.inner.position >= limit[rows])
        has_settled[rows] = is_stuck | is_flat | (new.height > _NEAR_ENOUGH)
        rows = rows[~(has_ended[rows] | is_tight | is_stuck | is_flat)]

    # Far out along a flat profile, a refit may fail merely because something overflows.
    last, flat_from = state.inner.position, state.flat_from
    is_unbounded = (state.flat_steps > 1) & (last - flat_from > flat_from - origin.position)
    is_unbounded |= np.isinf(state.outer) & (last > far)
    settled = constraint.final_position(paths, state.inner)
    position = np.select([has_ended, is_unbounded, has_settled], [last, limit, settled], np.nan)
    return Endpoints((paths.side * position).astype(lowest.dtype), state.inner.values, lowest)


def _advance(
    old: _Bracket,
    found: Point,
    height: np.ndarray,
    limit: np.ndarray,
    refits: int,
    tolerance: float,
) -> tuple[_Bracket, np.ndarray]:
    """Update the bracket with a refit, or retry a bad step. Also return which paths are stuck."""
    inner = old.inner
    step = (found.position - inner.position) / inner.scale
    # If the profile is far below its parabola, a long first step may have jumped over a barrier.
    is_low = (old.distance == 0) & (height < step / 2) & np.isinf(old.outer)
    shorter = inner.position + (old.trial - inner.position) / _MAX_GROWTH
    shortest = _SHORTEST_STEP_IN_ULPS * np.finfo(inner.values.dtype).eps * abs(inner.position)
    is_too_long = is_low & (refits < _MAX_SHORTENINGS) & (shorter - inner.position > shortest)
    safe = inner.position + _SAFE_STEP * inner.scale
    # Under a weak penalty the refit may barely move, which would look like a flat profile.
    least = np.where(old.trial > safe, _PEAK_RESOLUTION, 0)
    has_not_moved = (height < 1) & ~(step > least)
    is_past_peak = has_not_moved & (old.outer_height < 1)
    outer, outer_height = np.where(is_past_peak, np.inf, (old.outer, old.outer_height))
    trial = np.where(is_too_long, shorter, safe)
    again = old._replace(trial=trial, outer=outer, outer_height=outer_height)
    # No peak fits within the shortest step, and looking for one may take only half the refits.
    may_hide_peak = ~is_low & (refits < _MAX_REFITS // 2)
    new = _narrow(old, found, height, may_hide_peak, limit, refits, tolerance)
    is_stuck = has_not_moved & (old.trial <= safe) & ~is_past_peak
    return _choose(is_too_long | has_not_moved, again, new), is_stuck


def _narrow(
    old: _Bracket,
    found: Point,
    height: np.ndarray,
    may_hide_peak: np.ndarray,
    limit: np.ndarray,
    refits: int,
    tolerance: float,
) -> _Bracket:
    """Make a refit one end of the bracket, and choose the next trial by secant or bisection."""
    change, climb = found.position - old.inner.position, height - old.height
    step = change / old.inner.scale
    # If the profile has turned downward, the peak on the way may be above the threshold.
    has_turned = (found.is_falling | (climb < -_PEAK_RESOLUTION)) & ~old.inner.is_falling
    is_behind_peak = has_turned & (step > _PEAK_RESOLUTION * (old.distance + step))
    is_behind_peak &= may_hide_peak
    is_inside, is_flat = (height < 1) & ~is_behind_peak, abs(climb) < 10 * tolerance
    keeps_outer = (found.position < old.outer) & ~(has_turned & (old.outer_height < 1))
    inside = old._replace(
        inner=found,
        height=height,
        distance=old.distance + step,
        outer=np.where(keeps_outer, old.outer, np.inf),
        outer_height=np.where(keeps_outer, old.outer_height, np.inf),
        flat_steps=np.where(is_flat, old.flat_steps + np.isinf(old.outer), 0),
        flat_from=np.where(is_flat, old.flat_from, found.position),
    )
    new = _choose(is_inside, inside, old._replace(outer=found.position, outer_height=height))
    near, far = new.inner.position, new.outer

    secant = found.position + (1 - height) * change / np.maximum(climb, 0)
    # Every fourth step is a bisection, since the secant method can converge slowly.
    is_useful = (near < secant) & (secant < far) & (refits % 4 < 3) & ~(new.outer_height < 1)
    between = np.where(is_useful, secant, (near + far) / 2)
    # Retry the outer end from this nearer start. A refit that failed there may succeed, and one
    # that jumped to another local minimum may stay on the path.
    is_resolved = _is_tight(new, np.where(new.outer_height < 1, _PEAK_RESOLUTION, tolerance))
    between = np.where(is_inside & (np.isnan(new.outer_height) | is_resolved), far, between)
    longest = (_MAX_GROWTH * (1 + new.flat_steps) ** 2 - 1) * new.distance * new.inner.scale
    onward = np.minimum(np.fmin(secant, near + longest), limit)
    return new._replace(trial=np.where(np.isinf(far), onward, between))


def _is_tight(bracket: _Bracket, tolerance: float | np.ndarray) -> np.ndarray:
    """Return whether the bracket's width is within `tolerance` of the distance covered."""
    gap = (bracket.outer - bracket.inner.position) / bracket.inner.scale
    return gap <= tolerance * bracket.distance  # type: ignore[no-any-return]


def _choose(condition: np.ndarray, a: T, b: T) -> T:
    """Return `a` for the paths where `condition` holds and `b` for the rest, leaf by leaf."""

    def choose(a: np.ndarray, b: np.ndarray) -> np.ndarray:
        return a if a is b else np.where(condition, a.T, b.T).T

    return jax.tree.map(choose, a, b)  # type: ignore[no-any-return]


def _put(tree: T, rows: np.ndarray, new: T) -> None:
    """Assign `new` to these rows of each array in `tree`, in place."""
    for whole, part in zip(jax.tree.leaves(tree), jax.tree.leaves(new), strict=True):
        whole[rows] = part
