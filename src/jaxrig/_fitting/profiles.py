"""Profile-likelihood intervals: where the deviance, minimised over the rest, has risen enough."""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import scipy  # which loads `special` only when it is used
from jax import lax

from jaxrig._errors import warn
from jaxrig._fitting import many
from jaxrig._fitting.bootstrap.replicates import tails
from jaxrig._fitting.descriptions import About
from jaxrig._fitting.many import Source
from jaxrig._fitting.parameters import ParameterLayout
from jaxrig._fitting.problems import Estimate, Problem
from jaxrig._fitting.solver.linear_algebra import lengths
from jaxrig._fitting.solver.search import Search, choose
from jaxrig._fitting.solver.status import FitStatus
from jaxrig._parallel.inputs import Array

MOST_REFITS = 80
LONGEST_STRIDE = 4
_NOTABLE_FALL = 0.01
_MOST_SHORTENINGS = 12
_CREST_RESOLUTION = 1e-3  # as a share of the distance
# A side is open after so many level strides, the last of them so many times the parameter's scale.
_LEVEL_STRIDES, _FAR = 3, 1e6


class Optimum(NamedTuple):
    values: Array
    covariance_root: Array
    """For a deviance that rises by 1 over one standard error."""
    deviance: Array
    rise: Array
    """Of the deviance, at the ends of the interval. NaN if the fit failed."""


class End(NamedTuple):
    end: Array
    values: Array
    """Of every parameter there."""
    lowest: Array
    """Of the deviances that were met."""


class _Refit(NamedTuple):
    """A point of the profile."""

    distance: jax.Array
    """From the optimum."""
    height: jax.Array
    """The root of the rise, scaled to be 1 at the end. NaN if the refit failed."""
    values: jax.Array
    is_falling: jax.Array
    """Whether the profile falls outward here."""


class _Bracket(NamedTuple):
    inner: _Refit
    """The farthest point that is known to be joined to the optimum below the threshold."""
    outer: _Refit
    """The nearest that is above it, has failed, or lies behind a crest of unknown height."""
    drift: jax.Array
    """How the best values change with the distance."""
    distance: jax.Array
    """To try next."""
    level_strides: jax.Array
    end: jax.Array
    lowest: jax.Array
    refits: jax.Array


def ends(
    source: Source, estimate: Estimate, about: About, name: Any, level: float
) -> tuple[Any, Any]:
    layout, optimum = about.layout, optimum_of(estimate, about, level)
    found = jax.device_get(
        many.on_each(source, interval, (optimum,), place_of(layout, name, "profile"))
    )
    warn_of_a_lower_minimum(found.lowest.min(axis=-1), optimum, name)
    return found.end[..., 0][()], found.end[..., 1][()]


def place_of(layout: ParameterLayout, name: Any, method: str) -> int:
    place = layout.places(name, method)
    if place.size != 1:
        example = layout.labels[place.flat[0]]
        raise ValueError(f"{name!r} is an array. Profile one element, such as {example!r}.")
    if place.item() in layout.fixed:
        raise ValueError(f"{name!r} is fixed, so it has no interval.")
    return int(place.item())


def threshold(estimate: Estimate, about: About, level: float, dimensions: int = 1) -> Any:
    """The square of the distance, in standard errors, within which `level` lies."""
    tails(level)
    if about.estimates_sigma:  # F makes it exact for a linear model
        return dimensions * scipy.special.fdtri(dimensions, np.asarray(estimate.dof), level)
    return scipy.special.chdtri(dimensions, 1 - level)


def optimum_of(estimate: Estimate, about: About, level: float, dimensions: int = 1) -> Optimum:
    deviance = np.asarray(estimate.deviance)
    unit = np.ones_like(deviance)
    if about.estimates_sigma:
        unit = (deviance / np.maximum(estimate.dof, 1)).astype(deviance.dtype)  # type: ignore[arg-type]
    rise = threshold(estimate, about, level, dimensions) * unit
    rise = np.where(np.asarray(estimate.status) == FitStatus.CONVERGED, rise, np.nan)
    with np.errstate(all="ignore"):  # an exact fit has a unit of 0
        root = np.asarray(estimate.covariance_root) / np.sqrt(unit)[..., None, None]
    return Optimum(about.layout.ravel(estimate.params), root, deviance, rise)


def warn_of_a_lower_minimum(lowest: Array, optimum: Optimum, name: Any) -> None:
    if np.any(lowest < optimum.deviance - _NOTABLE_FALL * optimum.rise):
        warn(
            f"Profiling {name!r} met a lower deviance, so the fit is at a local minimum and the "
            "interval is wrong. Fit again from another start."
        )


def interval(problem: Problem, optimum: Optimum, place: Array) -> End:
    """Each field has a leading axis for the lower and the upper end."""
    return lax.map(lambda side: end(problem, optimum, place, side), jnp.array([-1, 1]))  # type: ignore[no-any-return]


def holding(problem: Problem, place: Array, value: Array, start: jax.Array) -> Problem:
    """With one parameter held at a value by its bounds."""
    is_held = jnp.arange(len(start)) == place
    lower, upper = problem.bounds or (-jnp.inf, jnp.inf)
    start, lower, upper = (jnp.where(is_held, value, x) for x in (start, lower, upper))
    return dataclasses.replace(problem, start=start, bounds=(lower, upper))


def end(problem: Problem, optimum: Optimum, place: Array, side: jax.Array) -> End:
    """Walk out along the profile on one side, and close in on where it meets the threshold."""
    values = jnp.asarray(optimum.values)
    best, zero = values[place], jnp.zeros((), values.dtype)
    lower, upper = problem.bounds or (values - jnp.inf, values + jnp.inf)
    limit = jnp.where(side > 0, jnp.asarray(upper)[place], jnp.asarray(lower)[place])
    room, tolerance = jnp.abs(limit - best), jnp.finfo(values.dtype).eps ** 0.4
    expected, drift = _by_covariance(optimum, place)
    far = _FAR * jnp.maximum(expected, jnp.abs(best))

    def refit(bracket: _Bracket) -> _Bracket:
        inner, distance = bracket.inner, bracket.distance
        value = jnp.where(distance >= room, limit, best + side * distance)
        # Where parameters are almost collinear, the others must move too for a start to be valid.
        ahead = jnp.clip(inner.values + (distance - inner.distance) * bracket.drift, lower, upper)
        starts = jnp.stack([ahead, inner.values]).at[:, place].set(value)
        deviances = lax.map(lambda start: problem.deviance(problem.free(start)), starts)
        start = starts[jnp.argmin(jnp.where(jnp.isnan(deviances), jnp.inf, deviances))]
        held = holding(problem, place, value, start)
        search = held.solve(problem.max_steps)
        found = _read(search, held, optimum, place, side, distance)

        # A long first stride may have leapt a wall, if the profile is far below its parabola there.
        is_too_long = (inner.distance == 0) & (found.height < distance / expected / 2)
        is_too_long &= (bracket.refits < _MOST_SHORTENINGS) & jnp.isinf(bracket.outer.distance)
        shortened = bracket._replace(distance=distance / LONGEST_STRIDE)
        new = choose(is_too_long, shortened, _narrow(bracket, found, room, tolerance))
        is_tight = _is_tight(new, tolerance) & ~(found.height < 1)
        is_found = (jnp.abs(found.height - 1) < tolerance) | (new.inner.distance >= room)
        is_found |= is_tight & (found.height > 1)
        is_over = is_found | is_tight | ((new.level_strides >= _LEVEL_STRIDES) & (distance > far))
        return new._replace(
            end=jnp.where(is_found, value, jnp.nan),
            inner=choose(is_found, found, new.inner),
            lowest=jnp.fmin(bracket.lowest, search.here.deviance),
            refits=jnp.where(is_over, MOST_REFITS, bracket.refits + 1),
        )

    first = _Bracket(
        inner=_Refit(zero, zero, values, jnp.bool_(False)),
        outer=_Refit(zero + jnp.inf, zero + jnp.inf, values, jnp.bool_(False)),
        drift=side * drift,
        distance=jnp.minimum(expected, room),
        level_strides=jnp.int32(0),
        end=zero + jnp.nan,
        lowest=jnp.asarray(optimum.deviance),
        refits=jnp.where(optimum.rise > 0, 0, MOST_REFITS),
    )
    last = lax.while_loop(lambda bracket: bracket.refits < MOST_REFITS, refit, first)
    # Far out along a level profile, a refit may fail merely because something overflows.
    is_open = jnp.isinf(last.outer.distance) | (last.level_strides >= _LEVEL_STRIDES - 1)
    is_open &= jnp.isnan(last.end) & (last.inner.distance > 0)
    found = jnp.where(optimum.rise == 0, best, jnp.where(is_open, limit, last.end))
    return End(found, last.inner.values, last.lowest)


def _by_covariance(optimum: Optimum, place: Array) -> tuple[jax.Array, jax.Array]:
    """The distance to the end, and the change of the best values with this parameter.

    If the parameter is undetermined, the distance is a share of its value.
    """
    root, size = jnp.asarray(optimum.covariance_root), jnp.abs(jnp.asarray(optimum.values)[place])
    error = lengths(root[place])
    distance = (error * jnp.sqrt(optimum.rise)).astype(root.dtype)
    drift = jnp.matmul(root, root[place] / error, precision="highest") / error
    fallback = jnp.where(size > 0, size / 10, 1)
    is_known = jnp.isfinite(distance) & (distance > 0)
    return jnp.where(is_known, distance, fallback), jnp.where(jnp.isfinite(drift), drift, 0)


def _read(
    search: Search, held: Problem, optimum: Optimum, place: Array, side: Array, distance: Array
) -> _Refit:
    here, nothing = search.here, jnp.zeros_like(held.start)
    rise = (here.deviance - optimum.deviance) / optimum.rise
    has_converged = search.status == FitStatus.CONVERGED.value
    # A refit that failed below the threshold still shows that its value is inside.
    height = jnp.where(has_converged | (rise < 1), jnp.sqrt(jnp.maximum(rise, 0)), jnp.nan)
    descent, length = (
        held.whole(x, nothing)[place] for x in (here.quadratic.descent, here.quadratic.lengths)
    )
    noise = length * jnp.sqrt(here.unit) * jnp.finfo(nothing.dtype).eps ** 0.45
    is_falling = has_converged & (side * descent > noise)
    return _Refit(
        distance, height.astype(nothing.dtype), held.whole(search.end, held.start), is_falling
    )


def _is_tight(bracket: _Bracket, tolerance: Array) -> Array:
    return bracket.outer.distance - bracket.inner.distance <= tolerance * bracket.inner.distance


def _narrow(bracket: _Bracket, found: _Refit, room: jax.Array, tolerance: Array) -> _Bracket:
    """Take in a refit, and choose the next distance by the secant or by halving."""
    inner, outer, distance = bracket.inner, bracket.outer, found.distance
    stride, climb = distance - inner.distance, found.height - inner.height
    # If the profile has turned downward, the crest on the way may be above the threshold.
    has_turned = (found.is_falling | (climb < -_CREST_RESOLUTION)) & ~inner.is_falling
    is_behind_crest = has_turned & (stride > _CREST_RESOLUTION * distance)
    is_behind_crest &= bracket.refits < MOST_REFITS // 2  # in case it falls from the very start
    is_inside = (found.height < 1) & ~is_behind_crest
    is_level = (jnp.abs(climb) < 10 * tolerance) & jnp.isinf(outer.distance)
    beyond = outer._replace(distance=outer.distance + jnp.inf, height=outer.distance + jnp.inf)
    inside = bracket._replace(
        inner=found,
        outer=choose(
            (distance < outer.distance) & ~(has_turned & (outer.height < 1)), outer, beyond
        ),
        drift=(found.values - inner.values) / stride,
        level_strides=jnp.where(is_level, bracket.level_strides + 1, 0),
    )
    new = choose(is_inside, inside, bracket._replace(outer=found))
    near, far = new.inner.distance, new.outer.distance

    secant = distance + (1 - found.height) * stride / jnp.maximum(climb, 0)
    # Every fourth is a halving, since secants can creep.
    is_useful = (
        (near < secant) & (secant < far) & (bracket.refits % 4 < 3) & ~(new.outer.height < 1)
    )
    between = jnp.where(is_useful, secant, (near + far) / 2)
    # From this nearer start, a refit that failed may succeed, or one that jumped may not.
    is_resolved = _is_tight(new, jnp.where(new.outer.height < 1, _CREST_RESOLUTION, tolerance))
    between = jnp.where(is_inside & (jnp.isnan(new.outer.height) | is_resolved), far, between)
    longest = LONGEST_STRIDE * (1 + new.level_strides) ** 2 * distance
    onward = jnp.minimum(jnp.fmin(secant, longest), room)
    return new._replace(distance=jnp.where(jnp.isinf(far), onward, between))
