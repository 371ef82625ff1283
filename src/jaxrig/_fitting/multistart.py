"""Multistart: fits from further starting points, of which the lowest minimum wins.

The points are Richtmyer's quasi-random sequence: the fractional parts of k times the square root of
a prime, with one prime for each parameter. So each parameter's values are evenly spread for any
number of starts, and a longer sequence begins with the points of a shorter one.
"""

import itertools
import math
from typing import Any

import jax
import numpy as np

from jaxrig._fitting import solve
from jaxrig._fitting.options import in_subfolder
from jaxrig._fitting.problems.batch import Batch, bounds_of, unflatten
from jaxrig._fitting.problems.problem import Estimate, Problem
from jaxrig._fitting.problems.regression import Regression
from jaxrig._fitting.solver.status import FitStatus
from jaxrig._inputs import arrays
from jaxrig._support.type_aliases import Array

MAX_STARTS = 10**6

_FACTOR = 10  # the factor by which a start may differ from p0, on a side that has no bound
_WIDE = 100  # between bounds of at least this ratio, the starts are spread on a log scale
_TIE = 1e-3  # deviances tie within this share of the rise over a standard error


def best_of(batch: Batch, count: int) -> Estimate:
    """Return the best estimate of each problem, from its own start and from `count` more."""
    problem = batch.shared
    if not batch.shape:
        further = points(problem, count)
        starts = arrays.library(further).concatenate([problem.start[None], further])
        return _lowest(solve.estimates(Batch(problem, {"start": starts}, (1 + count,))), problem)

    # Each start is a batch of all the sets, so their data are not repeated.
    def of_start(k: int) -> Batch:
        return batch.flat().with_options(lambda options: in_subfolder(options, f"start-{k}"))

    best = solve.estimates(of_start(0))
    for k, fraction in enumerate(_richtmyer(count, len(problem.layout.labels)), 1):
        starts = _starts_at(problem, batch.own, np.tile(fraction, (batch.size, 1)))
        found = solve.estimates(of_start(k).starting_at(starts))
        pair = (_with_count(x, best.status) for x in (best, found))
        best = _lowest(jax.tree.map(lambda *x: arrays.library(x).stack(x), *pair), problem)
    return unflatten(best, batch.shape)  # type: ignore[no-any-return]


def points(problem: Problem, count: int) -> Array:
    """Return the first `count` further starting points of one problem."""
    return _starts_at(problem, {}, _richtmyer(count, len(problem.layout.labels)))


def _richtmyer(count: int, size: int) -> np.ndarray:
    """Return the first `count` points of the sequence, in a unit cube of `size` dimensions."""
    primes = (n for n in itertools.count(2) if all(n % k for k in range(2, math.isqrt(n) + 1)))
    roots = np.sqrt(list(itertools.islice(primes, size)))
    return np.outer(np.arange(1, count + 1), roots) % 1  # type: ignore[no-any-return]


def _starts_at(problem: Problem, own: Any, fractions: np.ndarray) -> Array:
    """Return the starting points that lie at these fractions of each parameter's range."""
    start, (lower, upper) = own.get("start", problem.start), own.get("bounds", bounds_of(problem))
    xp = arrays.library(start, lower, upper)
    has_lower, has_upper, signed = xp.isfinite(lower), xp.isfinite(upper), 2 * fractions - 1
    with np.errstate(all="ignore"):
        is_wide = (lower * upper > 0) & (xp.maximum(upper / lower, lower / upper) >= _WIDE)
        between = xp.where(
            is_wide, lower * (upper / lower) ** fractions, lower + (upper - lower) * fractions
        )
        # Scale the distance from the one bound, or from 0 if there is none.
        origin = xp.where(has_lower, lower, xp.where(has_upper, upper, 0))
        inward = xp.where(has_lower, 1, -1) * _FACTOR**signed
        unscaled = xp.where(has_lower | has_upper, inward, np.pi * signed)  # as suits a phase
        around = origin + xp.where(start == origin, unscaled, (start - origin) * _FACTOR**signed)
        found = xp.clip(xp.where(has_lower & has_upper, between, around), lower, upper)
    return problem.whole(problem.free(found.astype(start.dtype)), start)


def _with_count(found: Estimate, like: Array) -> Estimate:
    """Return the estimate with a `starts_reached` of 1, unless it already has a count."""
    if found.starts_reached is not None:
        return found
    return found._replace(starts_reached=np.ones(like.shape, np.int32))


def _lowest(found: Estimate, problem: Problem) -> Estimate:
    """Return the best estimate along the first axis. A tie goes to the first that converged.

    A failed search that has gone lower wins too, since it shows that no other found the least
    deviance.
    """
    xp = arrays.library(found)
    found = _with_count(jax.tree.map(xp.asarray, found), found.status)
    has_converged = found.status == FitStatus.CONVERGED.value
    is_candidate = xp.isfinite(found.deviance)
    with np.errstate(all="ignore"):
        is_tie = is_candidate & _ties_with_lowest(found, is_candidate, problem)
    winner = (is_tie.astype(int) + (is_tie & has_converged)).argmax(axis=0)
    count = xp.where(is_tie, found.starts_reached, 0).sum(axis=0, dtype=np.int32)
    return jax.tree.map(lambda x: _at(winner, x), found)._replace(starts_reached=count)  # type: ignore[no-any-return]


def _ties_with_lowest(found: Estimate, is_candidate: Array, problem: Problem) -> Array:
    """Return which estimates along the first axis have reached the lowest minimum."""
    xp, eps = arrays.library(found), np.finfo(found.deviance.dtype).eps
    deviances = xp.where(is_candidate, found.deviance, np.inf)
    least = deviances.min(axis=0)
    unit = xp.minimum(1, xp.where(is_candidate, abs(deviances), 0).max(axis=0))
    if isinstance(problem, Regression) and problem.is_gaussian:
        unit = least / xp.maximum(xp.max(found.dof, axis=0), 1)
    # The deviances of exact fits are rounding errors, so those tie only by their parameters.
    values = problem.layout.ravel(found.params)
    best = _at(deviances.argmin(axis=0), values)
    starts = xp.abs(problem.start if problem.start is not None else best)
    is_same = (abs(values - best) <= eps**0.75 * xp.maximum(abs(best), starts)).all(axis=-1)
    return is_same | (deviances <= least + _TIE * unit + 64 * eps * abs(least))


def _at(index: Array, x: Array) -> Array:
    """Return, for each problem, the entry at its index along the first axis."""
    index = index.reshape(1, *index.shape, *[1] * (x.ndim - 1 - index.ndim))
    return arrays.library(index, x).take_along_axis(x, index, 0)[0]
