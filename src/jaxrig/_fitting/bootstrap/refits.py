"""The parametric and pairs bootstraps of a fit.

New data are made on the device, and resampled points become integer weights. Throughout, a
problem's start is its best fit.
"""

import functools
import math
from collections.abc import Callable
from typing import Any, Literal, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np

from jaxrig._fitting import solve
from jaxrig._fitting.bootstrap.bca import jackknife_groups
from jaxrig._fitting.bootstrap.replicates import Bootstrap
from jaxrig._fitting.inputs.data_layout import DataLayout, Part
from jaxrig._fitting.inputs.spec import Fields
from jaxrig._fitting.options import MapOptions, inherited
from jaxrig._fitting.problems.problem import Estimate
from jaxrig._fitting.problems.regression import Regression
from jaxrig._fitting.solver.linear_algebra import negligible
from jaxrig._fitting.solver.status import FitStatus
from jaxrig._hardware import memory
from jaxrig._inputs import arrays
from jaxrig._inputs.arrays import as_key
from jaxrig._parallel.inputs import Indices
from jaxrig._parallel.meshes import on_device
from jaxrig._parallel.options import as_count, check_choice
from jaxrig._results.settings import provenance
from jaxrig._support.errors import warn
from jaxrig._support.type_aliases import Array, PyTree

Method: TypeAlias = Literal["parametric", "pairs"]
Draw: TypeAlias = Callable[[jax.Array, jax.Array, Regression, Array], Fields]
"""A function of a replicate's number, the key, the problem and one more argument, to its data."""

_NOTABLE_FAILURES = 0.01  # the fraction of refits whose loss can bias the tails of the rest


def bootstrap(
    problem: Regression, best: Estimate, n: int, key: Any, method: Method, options: MapOptions
) -> Bootstrap:
    """Refit `n` simulated or resampled data sets, and return the parameters as a `Bootstrap`."""
    check_choice("method", method, Method)
    n, later = as_count("n", n, least=1), inherited(options)
    points, traits = _unmasked_points(problem), problem.likelihood.traits
    if method == "pairs" and not traits.is_independent:
        raise ValueError('Correlated points cannot be resampled. Use method="parametric".')
    draw, given = (_pairs, points) if method == "pairs" else (parametric, best.deviance)
    params, deviances = refit(draw, Indices(n), (as_key(key), problem, given), options)
    warn_of_failures(deviances)
    every = np.concatenate(points)
    jackknife = functools.partial(
        solve.fit_each,
        _leave_out,
        _converged_params,
        jackknife_groups(len(every)),
        (problem, every),
        later,
    )
    is_test = method == "parametric" and traits.measures_misfit and not traits.estimates_sigma
    return Bootstrap(
        estimate=on_device(problem.layout.in_order(best.params)),
        replicates=on_device(problem.layout.in_order(params)),
        method=method,
        p_value=p_value(float(best.deviance), np.asarray(deviances)) if is_test else None,
        _jackknives=[jackknife] if traits.is_independent else [],
        _name=problem.layout.bare_name,
        _options=later,
        _provenance=provenance(),
        _static=problem.layout.static,
    )


def warn_of_failures(outcomes: Array) -> None:
    if (failed := np.count_nonzero(np.isnan(outcomes))) > _NOTABLE_FAILURES * len(outcomes):
        warn(
            f"{failed:,} of {len(outcomes):,} refits failed and are left out, which may bias the "
            "result. Bound the parameters that the data can drive to infinity."
        )


def _unmasked_points(problem: Regression) -> list[np.ndarray]:
    """Return the indices of each data set's unmasked points, numbered through all the sets."""
    layout = problem.data_layout
    counts = np.ones(layout.shape, bool) if problem.weights is None else problem.weights
    masks = list(map(Part.first, layout.parts, layout.split(counts)))
    firsts = np.cumsum([0, *(mask.size for mask in masks)])
    return [np.flatnonzero(mask) + first for mask, first in zip(masks, firsts, strict=False)]


def refit(
    draw: Draw, indices: Indices, args: tuple[jax.Array, Regression, Array], options: MapOptions
) -> PyTree:
    """Return the parameters and the deviance of the fit to each data set that `draw` makes."""
    _, problem, _ = args
    result_bytes = 2 * (problem.start.nbytes + problem.start.itemsize)  # the parts, and the whole
    memory.require(len(indices) * result_bytes, f"{len(indices):,} refits", "Lower n.")
    return solve.fit_each(draw, _converged_result, indices, args, options)


def p_value(observed: float, simulated: np.ndarray) -> float | None:
    """Return the Monte Carlo p-value `(1 + k) / (1 + n)`, where `k` replicates are as extreme.

    Deviances of counts can tie, so the comparison allows for rounding.
    """
    as_bad = np.count_nonzero(simulated >= observed - negligible(simulated.dtype) * (1 + observed))
    count = np.count_nonzero(np.isfinite(simulated))
    return float((1 + as_bad) / (1 + count)) if count else None


def simulate(key: jax.Array, problem: Regression, deviance: Array) -> PyTree:
    """Draw one data set from the fitted model, in the form of `y`."""
    return problem.data_layout.unpack(_simulated(key, problem, deviance)["y"])


def _simulated(key: jax.Array, problem: Regression, deviance: Array) -> Fields:
    """Draw the problem's fields for one new data set, with NaN at masked points."""
    free = problem.free(problem.start)
    likelihood = problem.likelihood.at(problem.params(free))
    if problem.estimates_sigma:
        likelihood = likelihood.with_sigma(jnp.sqrt(deviance / problem.dof))
    y, measured = likelihood.draw(key, problem.observed, problem.mean(free))
    y = y if problem.weights is None else jnp.where(problem.weights, y, jnp.nan)
    return {"y": y, "likelihood": measured}


def parametric(i: jax.Array, key: jax.Array, problem: Regression, deviance: Array) -> Fields:
    return _simulated(jax.random.fold_in(key, i), problem, deviance)


def _pairs(i: jax.Array, key: jax.Array, problem: Regression, points: list[Array]) -> Fields:
    """Resample each data set's points with replacement, as weights, so that `x` is unchanged."""

    def draw(key: jax.Array, own: Array) -> jax.Array:
        return jnp.asarray(own)[jax.random.randint(key, own.shape, 0, len(own), jnp.int32)]

    key = jax.random.fold_in(key, i)
    keys = jax.random.split(key, len(points)) if len(points) > 1 else [key]
    drawn = jnp.concatenate(list(map(draw, keys, points)))
    weights = jnp.zeros(problem.y.size, jnp.int32).at[drawn].add(1)
    return {"weights": _like_y(weights, problem.data_layout)}


def _leave_out(left_out: Array, problem: Regression, points: Array) -> Fields:
    """Return the weights of one jackknife sample, which drops `points[left_out]`."""
    points = jnp.asarray(points)
    weights = jnp.zeros(problem.y.size, bool).at[points].set(True).at[points[left_out]].set(False)
    return {"weights": _like_y(weights, problem.data_layout)}


def _like_y(weights: jax.Array, layout: DataLayout) -> Array:
    """Lay out a weight for each point like the real form of `y`, twice for a complex point."""
    pieces, first = [], 0
    for part in layout.parts:
        size = math.prod(part.shape)
        pieces.append(part.repeat(weights[first : first + size].reshape(part.shape)))
        first += size
    return layout.join(pieces)


def _converged_result(estimate: Estimate) -> tuple[PyTree, jax.Array]:
    """Return the parameters and the deviance, or NaNs if the fit failed."""
    xp, has_converged = arrays.library(estimate), estimate.status == FitStatus.CONVERGED.value
    found = estimate.params, estimate.deviance
    return jax.tree.map(lambda x: xp.where(has_converged, x.T, np.nan).T, found)  # type: ignore[no-any-return]


def _converged_params(estimate: Estimate) -> PyTree:
    return _converged_result(estimate)[0]
