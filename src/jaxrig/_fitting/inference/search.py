"""Finds where a profile of the deviance rises to its threshold, for many paths at once.

The *height* of a point is the square root of its share of the rise. That is 1 at the end, and
linear in the position if the deviance is quadratic. So the search walks outward by secants, and
once it has bracketed the end, closes in by secants and bisection. It runs in NumPy, since only its
refits take any time.
"""

from typing import NamedTuple, TypeVar

import jax
import numpy as np

from jaxrig._fitting.inference.constraints import Constraint, Paths, Point
from jaxrig._fitting.problems.batch import take

T = TypeVar("T")

_MOST_REFITS = 80
_LONGEST_STRIDE = 4  # as a factor of the distance so far
_FIRM_STRIDE = 2  # a longer one has a softer spring, which may fail to pull
_MOST_SHORTENINGS = 12
_SHORTEST_STRIDE_IN_ULPS = 1000
_CREST_RESOLUTION = 1e-3  # as a share of the distance
_NEAR_ENOUGH = 0.99  # a height at which noise in an ill-conditioned deviance may end a search
# A search ends after so many level strides if they reach so far, in the quantity's scale or size.
_LEVEL_STRIDES, _FAR = 3, 1e6
_MOST_LEVEL_STRIDES = 12


class Ends(NamedTuple):
    value: np.ndarray
    """Of the quantity. It is the bound or infinite if the deviance does not rise enough."""
    values: np.ndarray
    """Of every parameter there."""
    lowest: np.ndarray
    """Of the deviances that were met."""


class _Bracket(NamedTuple):
    inner: Point
    """The farthest point that is known to be joined to the optimum below the threshold."""
    height: np.ndarray
    distance: np.ndarray
    """Of that point along the path, with each stride in the scale that it began with."""
    outer: np.ndarray
    """The nearest position that is above it, has failed, or lies behind a crest."""
    outer_height: np.ndarray
    trial: np.ndarray
    level_strides: np.ndarray
    level_from: np.ndarray
    """The position at which the height last changed."""


def ends(constraint: Constraint, paths: Paths) -> Ends:
    with np.errstate(all="ignore"):
        return _ends(constraint, paths)


def _ends(constraint: Constraint, paths: Paths) -> Ends:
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

    for refits in range(_MOST_REFITS):
        if not len(rows):
            break
        own, old = take((paths, state), rows)
        found = constraint.refit(own, old.inner, old.trial)
        share = (found.deviance - own.optimum.deviance) / own.optimum.rise
        # A refit that failed below the threshold still shows that its point is inside.
        height = np.where(found.has_converged | (share < 1), np.sqrt(share.clip(0)), np.nan)
        # A spring that has overshot, or slipped back, bounds the end only by what it was asked.
        is_between = (old.inner.position < found.position) & (found.position < old.trial)
        is_reached = is_between | (height < 1 + tolerance)
        found = found._replace(position=np.where(is_reached, found.position, old.trial))

        new, is_stuck = _advance(old, found, height, limit[rows], refits, tolerance)
        # Below the optimum every height is 0, but the profile need not be level.
        change = abs(found.deviance - old.inner.deviance) / own.optimum.rise
        new.level_strides[(share < 0) & (change > tolerance)] = 0
        is_tight = _is_tight(new, tolerance) & ~(height < 1)
        is_end = (abs(height - 1) < tolerance) | (is_tight & (height > 1))
        is_level = (new.level_strides >= _LEVEL_STRIDES) & (new.inner.position > far[rows])
        is_level |= new.level_strides >= _MOST_LEVEL_STRIDES
        _put(state, rows, new._replace(inner=_choose(is_end, found, new.inner)))
        lowest[rows] = np.fmin(lowest[rows], found.deviance)
        has_ended[rows] = is_end | (new.inner.position >= limit[rows])
        has_settled[rows] = is_stuck | is_level | (new.height > _NEAR_ENOUGH)
        rows = rows[~(has_ended[rows] | is_tight | is_stuck | is_level)]

    # Far out along a level profile, a refit may fail merely because something overflows.
    last, level_from = state.inner.position, state.level_from
    is_open = (state.level_strides > 1) & (last - level_from > level_from - origin.position)
    is_open |= np.isinf(state.outer) & (last > far)
    cases = [has_ended, is_open, has_settled]
    position = np.select(cases, [last, limit, constraint.settled(paths, state.inner)], np.nan)
    return Ends((paths.side * position).astype(lowest.dtype), state.inner.values, lowest)


def _advance(
    old: _Bracket,
    found: Point,
    height: np.ndarray,
    limit: np.ndarray,
    refits: int,
    tolerance: float,
) -> tuple[_Bracket, np.ndarray]:
    """Take in a refit and choose the next. Also says which paths can go no farther."""
    inner = old.inner
    stride = (found.position - inner.position) / inner.scale
    # A long first stride may have leapt a wall, if the profile is far below its parabola there.
    is_low = (old.distance == 0) & (height < stride / 2) & np.isinf(old.outer)
    shorter = inner.position + (old.trial - inner.position) / _LONGEST_STRIDE
    shortest = _SHORTEST_STRIDE_IN_ULPS * np.finfo(inner.values.dtype).eps * abs(inner.position)
    is_too_long = is_low & (refits < _MOST_SHORTENINGS) & (shorter - inner.position > shortest)
    firm = inner.position + _FIRM_STRIDE * inner.scale
    # A soft spring may only creep, which would pass for a level profile.
    least = np.where(old.trial > firm, _CREST_RESOLUTION, 0)
    has_not_moved = (height < 1) & ~(stride > least)
    is_past_crest = has_not_moved & (old.outer_height < 1)
    outer, outer_height = np.where(is_past_crest, np.inf, (old.outer, old.outer_height))
    trial = np.where(is_too_long, shorter, firm)
    again = old._replace(trial=trial, outer=outer, outer_height=outer_height)
    # No crest hides within the shortest stride, and seeking one may take only half the refits.
    may_hide_crest = ~is_low & (refits < _MOST_REFITS // 2)
    new = _narrow(old, found, height, may_hide_crest, limit, refits, tolerance)
    is_stuck = has_not_moved & (old.trial <= firm) & ~is_past_crest
    return _choose(is_too_long | has_not_moved, again, new), is_stuck


def _narrow(
    old: _Bracket,
    found: Point,
    height: np.ndarray,
    may_hide_crest: np.ndarray,
    limit: np.ndarray,
    refits: int,
    tolerance: float,
) -> _Bracket:
    """Make a refit one end of the bracket, and choose the next by the secant or by halving."""
    change, climb = found.position - old.inner.position, height - old.height
    stride = change / old.inner.scale
    # If the profile has turned downward, the crest on the way may be above the threshold.
    has_turned = (found.is_falling | (climb < -_CREST_RESOLUTION)) & ~old.inner.is_falling
    is_behind_crest = has_turned & (stride > _CREST_RESOLUTION * (old.distance + stride))
    is_behind_crest &= may_hide_crest
    is_inside, is_level = (height < 1) & ~is_behind_crest, abs(climb) < 10 * tolerance
    keeps_outer = (found.position < old.outer) & ~(has_turned & (old.outer_height < 1))
    inside = old._replace(
        inner=found,
        height=height,
        distance=old.distance + stride,
        outer=np.where(keeps_outer, old.outer, np.inf),
        outer_height=np.where(keeps_outer, old.outer_height, np.inf),
        level_strides=np.where(is_level, old.level_strides + np.isinf(old.outer), 0),
        level_from=np.where(is_level, old.level_from, found.position),
    )
    new = _choose(is_inside, inside, old._replace(outer=found.position, outer_height=height))
    near, far = new.inner.position, new.outer

    secant = found.position + (1 - height) * change / np.maximum(climb, 0)
    # Every fourth is a halving, since secants can creep.
    is_useful = (near < secant) & (secant < far) & (refits % 4 < 3) & ~(new.outer_height < 1)
    between = np.where(is_useful, secant, (near + far) / 2)
    # From this nearer start, a refit that failed may succeed, or one that jumped may not.
    is_resolved = _is_tight(new, np.where(new.outer_height < 1, _CREST_RESOLUTION, tolerance))
    between = np.where(is_inside & (np.isnan(new.outer_height) | is_resolved), far, between)
    longest = (_LONGEST_STRIDE * (1 + new.level_strides) ** 2 - 1) * new.distance * new.inner.scale
    onward = np.minimum(np.fmin(secant, near + longest), limit)
    return new._replace(trial=np.where(np.isinf(far), onward, between))


def _is_tight(bracket: _Bracket, tolerance: float | np.ndarray) -> np.ndarray:
    gap = (bracket.outer - bracket.inner.position) / bracket.inner.scale
    return gap <= tolerance * bracket.distance  # type: ignore[no-any-return]


def _choose(condition: np.ndarray, a: T, b: T) -> T:
    def choose(a: np.ndarray, b: np.ndarray) -> np.ndarray:
        return a if a is b else np.where(condition, a.T, b.T).T

    return jax.tree.map(choose, a, b)  # type: ignore[no-any-return]


def _put(tree: T, rows: np.ndarray, new: T) -> None:
    for whole, part in zip(jax.tree.leaves(tree), jax.tree.leaves(new), strict=True):
        whole[rows] = part
