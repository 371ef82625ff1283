"""Profile-likelihood (MINOS) intervals and scans.

The profile of a quantity is the least deviance at each of its values, with the other parameters
refitted. Its interval ends where the profile has risen by the amount that `levels` gives.
"""

import math
from typing import Any

import jax
import numpy as np

from jaxrig._fitting.inference import endpoints
from jaxrig._fitting.inference.constrained_fits import (
    Constraint,
    FunctionConstraint,
    ParameterConstraint,
    Paths,
)
from jaxrig._fitting.inference.levels import Optimum
from jaxrig._fitting.inference.predictions import Quantity
from jaxrig._fitting.inputs.parameters import ParameterLayout
from jaxrig._fitting.problems import batch as batches
from jaxrig._fitting.problems.batch import Batch, take
from jaxrig._inputs import arrays, key_order
from jaxrig._parallel.host import progress
from jaxrig._support.type_aliases import Array, PyTree

SCAN_LEVEL = 0.9973002039367398
"""The level of the interval over which a scan runs by default: three sigma."""

_SCAN_POINTS_ON_EACH_SIDE = 20
_MAX_PATHS = 4096  # searched at once, so that their state stays in the cache
_SIDES = np.array([-1, 1], np.int8)


def interval(batch: Batch, optimum: Optimum, target: Any) -> tuple[PyTree, PyTree]:
    """Return the MINOS interval of a parameter, of a function, or for `None` of all parameters."""
    layout = batch.shared.layout
    if target is None:
        return _all_intervals(batch, optimum)
    if callable(target):
        quantity = Quantity.of_params(target, layout, optimum.values)
        if (count := math.prod(quantity.results.shape)) != 1:
            raise ValueError(f"fn gives {count} numbers. Profile one real number at a time.")
        name = repr(getattr(target, "__name__", "fn"))
        low, high = _intervals(
            FunctionConstraint(batch.shared, quantity), batch, optimum, [0], name
        )
    else:
        place = place_of(layout, target, "profile")
        low, high = _intervals(
            ParameterConstraint(batch.shared), batch, optimum, [place], repr(target)
        )
    return low[..., 0][()], high[..., 0][()]


def _all_intervals(batch: Batch, optimum: Optimum) -> tuple[PyTree, PyTree]:
    """Return every parameter's interval. Both ends of a fixed parameter are its value."""
    layout = batch.shared.layout
    ends = _intervals(
        ParameterConstraint(batch.shared), batch, optimum, layout.free, "the parameters"
    )
    trees = (layout.unravel(layout.put_free(x, optimum.values)) for x in ends)
    low, high = (key_order.map_leaves(lambda x: x[()], tree) for tree in trees)
    return low, high


def scan(batch: Batch, optimum: Optimum, name: Any, values: Any) -> tuple[np.ndarray, np.ndarray]:
    """Return the values of one parameter, and its profile above the minimum, for a single fit.

    The scan walks outward on each side, and starts each refit from the one before.
    """
    constraint = ParameterConstraint(batch.shared)
    place = place_of(batch.shared.layout, name, "scan")
    both = paths_of(batch, optimum, np.zeros(2, int), np.full(2, place), _SIDES)
    best, (lower, upper) = optimum.values[place], _SIDES * constraint.limit(both)
    with np.errstate(all="ignore"):
        origin = constraint.at_optimum(both)
    if values is None:
        ends = endpoints.find(constraint, both).value
        fallback = np.clip(best + _SIDES * origin.scale, lower, upper)
        ends = np.where(np.isfinite(ends), ends, fallback)
        values = np.unique(np.linspace(best, ends, 1 + _SCAN_POINTS_ON_EACH_SIDE))
    values = np.array(arrays.as_numbers(values, "values"), best.dtype)
    if len(bad := values[~(np.isfinite(values) & (lower <= values) & (values <= upper))]):
        raise ValueError(
            f"values holds {bad[0]}. Each must be finite, and within the bounds of {name!r}, "
            f"({lower}, {upper})."
        )
    distinct, places = np.unique(values, return_inverse=True)
    deviances = np.full_like(distinct, optimum.deviance)
    for row, side in enumerate(_SIDES):
        path, last = take((both, origin), np.array([row]))
        for k in np.flatnonzero(side * distinct > side * best)[::side]:
            with np.errstate(all="ignore"):
                found = constraint.refit(path, last, side * distinct[k : k + 1])
            deviances[k] = found.deviance[0] if found.has_converged[0] else np.nan
            last = found if found.has_converged[0] else last
    optimum.warn_if_above(np.fmin.reduce(deviances, initial=np.inf), repr(name))
    return values, (deviances - optimum.deviance)[places].reshape(values.shape)


def place_of(layout: ParameterLayout, name: Any, method: str) -> int:
    """Return the index of the free scalar parameter that `name` selects."""
    place = layout.places(name, method)
    if place.size != 1:
        example = layout.labels[place.flat[0]]
        raise ValueError(f"{name!r} is an array. Profile one element, such as {example!r}.")
    if place.item() in layout.fixed:
        raise ValueError(f"{name!r} is fixed, so it has no interval.")
    return int(place.item())


def paths_of(
    batch: Batch, optimum: Optimum, sets: np.ndarray, places: np.ndarray, sides: np.ndarray
) -> Paths:
    """Return a path for each entry of `sets`, which are flat indices into the batch."""
    own = take({name: x for name, x in batch.own.items() if name != "start"}, sets)
    if "bounds" not in own:
        bounds = batches.bounds_of(batch.shared)
        own["bounds"] = tuple(np.broadcast_to(x, (len(sets), len(x))) for x in bounds)
    return Paths(own, take(batches.flatten(optimum, batch.shape), sets), sides, places)


def slices(batch: Batch, count: int) -> list[np.ndarray]:
    """Split `range(count)` into groups of paths that are small enough to search at once."""
    size = min(_MAX_PATHS, batches.rows_at_once(batch.shared, batch.own))
    return np.array_split(np.arange(count), max(1, math.ceil(count / size)))


def _intervals(
    constraint: Constraint, batch: Batch, optimum: Optimum, places: Array, subject: str
) -> Array:
    """Return the lower and upper ends for each fit and place, shaped `(2, *batch, places)`."""
    shape, parts = (batch.size, len(places), 2), []
    with progress.report(math.prod(shape), None) as advance:
        for numbers in slices(batch, math.prod(shape)):
            sets, k, side = np.unravel_index(numbers, shape)
            paths = paths_of(batch, optimum, sets, np.asarray(places)[k], _SIDES[side])
            parts.append(endpoints.find(constraint, paths)._replace(values=None))  # type: ignore[arg-type]
            advance(len(numbers))
    found = jax.tree.map(lambda *x: np.concatenate(x).reshape(*batch.shape, *shape[1:]), *parts)
    optimum.warn_if_above(found.lowest.min(axis=(-2, -1)), subject)
    return np.moveaxis(found.value, -1, 0)
