"""Derivative-free searches for a lower deviance, near the point at which the solver has stopped.

`line_searches` is a coordinate search, `scan_for_peak` is a grid search for a place for a peak that
has been switched off, and `rescale_amplitudes` corrects a start of the wrong magnitude.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxrig._fitting.solver.state import (
    MISSCALED_FACTOR,
    NEAR_MINIMUM,
    NEGLIGIBLE_FALL,
    Bounds,
    SearchState,
    on_bound,
    tree_where,
)
from jaxrig._support.type_aliases import Array

Deviance = Callable[[jax.Array], jax.Array]

_BISECTIONS = 10
# The range of a probe, as multiples of the parameter's size. One that has only been 0 has no size.
_NEAREST, _FARTHEST, _FARTHEST_FROM_ZERO = 1e-30, 1e2, 1e15
# The share of its rise that the deviance keeps at half the distance: 1/4 for a square, and 1/16 for
# a fourth power. A kink keeps more, and the wall of a plateau less.
_SMOOTH_SHARES = 0.05, 0.4

_LOST_EFFECT = 1e-3  # the share of its effect at the start below which a parameter is switched off
# The height of a scanned peak, in standard errors. It lowers the deviance only for a signal of at
# least half as many, so that noise seldom draws a peak away from where it was started.
_TRIAL_HEIGHT = 6
# In widths of the peak: the end of a scan, and where its strides begin to grow.
_LONGEST_SCAN, _EVEN_SCAN = 100, 12
_OVERSHOOT = 30  # the multiple of its Newton step at which an amplitude must raise the deviance


class Lowest(NamedTuple):
    """The point with the lowest deviance seen so far."""

    point: Array
    deviance: Array

    def or_lower(self, point: jax.Array, deviance: jax.Array, search: SearchState) -> "Lowest":
        """Return the new point if it is lower by more than noise, or else the old one."""
        here = search.here
        least_fall = (
            NEGLIGIBLE_FALL * here.unit + 8 * here.rounding + here.cancellation(search.point)
        )
        is_lower = jnp.isfinite(deviance) & (deviance < self.deviance - least_fall)
        return tree_where(is_lower, Lowest(point, deviance), self)


class _Bracket(NamedTuple):
    """The state of a line search: a bracket on the distance at which the deviance rises."""

    near: Array
    far: Array
    far_rise: Array
    last_rise: Array
    probes: Array
    lowest: Lowest


class _Scan(NamedTuple):
    """The state of a scan along one parameter of a peak."""

    distance: Array
    """The distance to try next, in widths of the peak."""
    has_effect: Array
    """Whether the peak was within the data at the last probe."""
    lowest: Lowest


def line_searches(
    search: SearchState,
    deviance: Deviance,
    bounds: Bounds,
    is_pending: jax.Array,
    is_flat: jax.Array,
) -> tuple[Lowest, jax.Array]:
    """Search both ways along each pending parameter, and then along all flat ones together.

    Returns the lowest point, and each parameter's curvature. A curvature is 0 unless the deviance
    rises smoothly on every side that has room.
    """
    count, (lower, upper) = len(search.point), bounds or (-jnp.inf, jnp.inf)
    size = jnp.maximum(jnp.abs(search.point), jnp.abs(search.start))
    size = jnp.where(is_flat & (search.start == 0), 0, size)  # rounding alone may have moved it
    # A product of two parameters that are both 0 changes only if both move, with the right signs.
    inward = jnp.where(search.point < upper, 1, -1) * is_flat
    flipped = jnp.where(jnp.arange(count) == jnp.argmax(is_flat & (lower < search.point)), -1, 1)

    def probe_next(state: tuple[jax.Array, Lowest, jax.Array]) -> tuple[Array, Lowest, Array]:
        is_pending, lowest, curvatures = state
        line, side = jnp.divmod(jnp.argmax(is_pending), 2)
        alone = (jnp.arange(count) == line) * (1 - 2 * side)
        signs = jnp.where(line < count, alone, inward * jnp.where(side, flipped, 1))
        direction = signs * jnp.where(size > 0, size, 1)
        rooms = (jnp.where(signs > 0, upper, lower) - lowest.point) / direction
        rooms = jnp.minimum(rooms, jnp.where(size > 0, _FARTHEST, _FARTHEST_FROM_ZERO))
        farthest = jnp.min(rooms, where=signs != 0, initial=jnp.inf)
        lowest, curvature = _line_search(search, deviance, bounds, lowest, direction, farthest)
        return (
            is_pending.at[line, side].set(False),
            lowest,
            curvatures.at[line, side].set(curvature),
        )

    is_pending = jnp.stack([jnp.append(is_pending, jnp.sum(is_pending & is_flat) > 1)] * 2, axis=1)
    first = (
        is_pending,
        Lowest(search.point, search.here.deviance),
        jnp.zeros(is_pending.shape, size.dtype),
    )
    _, lowest, curvatures = lax.while_loop(lambda state: state[0].any(), probe_next, first)
    return lowest, curvatures[:-1].min(axis=1)


def _line_search(
    search: SearchState,
    deviance: Deviance,
    bounds: Bounds,
    origin: Lowest,
    direction: jax.Array,
    farthest: jax.Array,
) -> tuple[Lowest, jax.Array]:
    """Bisect the logarithm of the distance at which the deviance has risen a little.

    This needs no scale, and its last points fall in whatever dip comes before the rise. Returns the
    lowest point and the curvature, which is infinite if a bound comes before the rise.
    """
    here = search.here
    least_rise = NEAR_MINIMUM * here.unit + 8 * here.rounding

    def probe(bracket: _Bracket) -> _Bracket:
        """Evaluate one distance: first the farthest, then midpoints, and last half of `far`."""
        is_first, is_last = bracket.probes == 0, bracket.probes > _BISECTIONS
        middle = jnp.sqrt(bracket.near) * jnp.sqrt(bracket.far)
        distance = jnp.where(is_first, bracket.far, jnp.where(is_last, bracket.far / 2, middle))
        point = jnp.clip(origin.point + distance * direction, *(bounds or (None, None)))
        rise = (found := deviance(point)) - origin.deviance
        is_far = is_first | ~(is_last | (rise < least_rise))
        has_no_effect = is_first & (jnp.abs(rise) <= here.rounding)
        return _Bracket(
            near=jnp.where(is_far, bracket.near, distance),
            far=jnp.where(is_far, distance, bracket.far),
            far_rise=jnp.where(is_far, rise, bracket.far_rise),
            last_rise=rise,
            probes=jnp.where(has_no_effect, _BISECTIONS + 2, bracket.probes + 1),
            lowest=bracket.lowest.or_lower(point, found, search),
        )

    zero = jnp.zeros_like(farthest)
    first = _Bracket(jnp.minimum(farthest, _NEAREST), farthest, zero, zero, jnp.int32(0), origin)
    last = lax.while_loop(lambda x: (x.probes < _BISECTIONS + 2) & (farthest > 0), probe, first)
    share = last.last_rise / last.far_rise
    is_smooth = (_SMOOTH_SHARES[0] < share) & (share < _SMOOTH_SHARES[1])
    curvature = jnp.where(is_smooth, last.far_rise / jnp.sum((last.far * direction) ** 2), 0)
    has_room = (farthest >= _FARTHEST) | ~(last.far_rise < least_rise)
    return last.lowest, jnp.where(has_room, curvature, jnp.inf)


def rescale_amplitudes(search: SearchState, deviance: Deviance, bounds: Bounds) -> Array:
    """Return a start at which the amplitudes of a far too faint model have the size of the data.

    The other parameters of such a model have so little effect that a joint step sends them far
    away. So each parameter's own Newton step is tried alone. An amplitude lowers the deviance, and
    raises it again if it overshoots, whereas the effect of a width or a position levels off.
    """
    here, point, places = search.here, search.point, jnp.arange(len(search.point))
    steps = here.quadratic.descent / here.quadratic.column_norms / here.quadratic.column_norms

    def moved(shares: jax.Array) -> jax.Array:
        return jnp.clip(jnp.where(shares, point + shares * steps, point), *(bounds or (None, None)))

    def try_next(state: tuple[jax.Array, jax.Array, Lowest]) -> tuple[Array, Array, Lowest]:
        """Try one parameter's step, or last the average of the amplitudes', which is preferred."""
        is_pending, is_amplitude, lowest = state
        k = jnp.argmax(is_pending)
        is_last = k == len(point)
        shares = jnp.where(is_last, is_amplitude / jnp.maximum(is_amplitude.sum(), 1), places == k)
        there, beyond = lax.map(lambda x: deviance(moved(x * shares)), np.array([1, _OVERSHOOT]))
        fall = here.deviance - there
        helps = (fall > here.unit) & (beyond - there > fall / 10)
        is_best = jnp.where(is_last, fall > here.unit, helps & (there < lowest.deviance))
        lowest = tree_where(is_best, Lowest(moved(shares), there), lowest)
        return is_pending.at[k].set(False), is_amplitude | ((places == k) & helps), lowest

    is_pending = search.is_misscaled & jnp.append(
        jnp.abs(steps) > MISSCALED_FACTOR * jnp.abs(point), True
    )
    first = is_pending, jnp.zeros(len(point), bool), Lowest(point, here.deviance)
    return lax.while_loop(lambda state: state[0].any(), try_next, first)[2].point


def has_lost_effect(search: SearchState) -> Array:
    """Return which parameters have lost almost all the effect that they had at the start."""
    return search.here.quadratic.column_norms <= _LOST_EFFECT * search.first_norms


def scan_for_peak(
    search: SearchState, deviance: Deviance, bounds: Bounds, is_height: jax.Array, lowest: Lowest
) -> Lowest:
    """Look for a place where a peak that has lost its effect would lower the deviance.

    For each parameter that may be its height, the peak is put back as it started, but faint. Then
    each of its other parameters is scanned in both directions.
    """
    here, point, start, at_start = search.here, search.point, search.start, search.first_norms
    places, (lower, upper) = jnp.arange(len(point)), bounds or (point - jnp.inf, point + jnp.inf)
    is_reset = has_lost_effect(search) & (lower < upper)
    norms = jnp.where(is_reset, at_start, here.quadratic.column_norms)
    zeros = jnp.where(on_bound(point, bounds), point, jnp.clip(0, lower, upper))
    cost = _TRIAL_HEIGHT**2 * here.unit
    if here.hessian is None:  # among few points, the missing peak itself has inflated the unit
        cost = 1 / (1 / cost + 2 / here.deviance)
    heights = jnp.sqrt(cost) / norms
    raised = zeros + jnp.where((zeros < upper) & (zeros <= start), heights, -heights)
    # A peak's effect, over that of a unit change of its position, is about its width.
    effects = jnp.maximum(heights, jnp.abs(start - zeros)) * at_start

    def scan_next(state: tuple[jax.Array, Lowest]) -> tuple[jax.Array, Lowest]:
        is_pending, lowest = state
        height, k, side = jnp.unravel_index(jnp.argmax(is_pending), is_pending.shape)
        base = jnp.where(places == height, raised, jnp.where(is_reset, start, point))
        width = jnp.where(at_start[k] > 0, effects[height] / at_start[k], base[k] / 20)

        def probe(scan: _Scan) -> _Scan:
            there = jnp.where(places == k, base + (1 - 2 * side) * scan.distance * width, base)
            found = deviance(inside := jnp.clip(there, lower, upper))
            has_effect = (
                jnp.abs(found - here.deviance) > NEGLIGIBLE_FALL * here.unit + here.rounding
            )
            is_outside = ((there < lower) | (there > upper))[k]
            has_left = is_outside | (scan.has_effect & ~has_effect)
            onward = scan.distance + jnp.maximum(1, scan.distance / _EVEN_SCAN)
            lowest = scan.lowest.or_lower(inside, found, search)
            return _Scan(jnp.where(has_left, jnp.inf, onward), has_effect, lowest)

        first = _Scan(side.astype(point.dtype), jnp.bool_(False), lowest)
        last = lax.while_loop(lambda scan: scan.distance <= _LONGEST_SCAN, probe, first)
        return is_pending.at[height, k, side].set(False), last.lowest

    is_pending = (is_height & (lower < upper) & (norms > 0))[:, None] & is_reset
    is_pending = jnp.stack([is_pending & (places[:, None] != places)] * 2, axis=-1)
    return lax.while_loop(lambda state: state[0].any(), scan_next, (is_pending, lowest))[1]
