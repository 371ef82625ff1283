"""Simulated and resampled data for a fit, made on the device, and the fits to them."""

import dataclasses
import functools
from typing import Any, Literal, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np

from jaxrig._fitting import calls
from jaxrig._fitting.bootstrap.replicates import Bootstrap, jackknife_groups
from jaxrig._fitting.calls import MapOptions
from jaxrig._fitting.likelihoods import LIKELIHOODS
from jaxrig._fitting.problems import Estimate
from jaxrig._fitting.regression import Regression
from jaxrig._fitting.reports import provenance
from jaxrig._fitting.solver.linear_algebra import negligible
from jaxrig._fitting.solver.status import FitStatus
from jaxrig._parallel import api as parallel
from jaxrig._parallel.inputs import Array, PyTree
from jaxrig._parallel.options import as_count, check_choice

Method: TypeAlias = Literal["parametric", "pairs"]


def bootstrap(
    problem: Regression, best: Estimate, n: int, key: Any, method: Method, options: MapOptions
) -> Bootstrap:
    """Here and below, the problem starts at the best fit."""
    check_choice("method", method, Method)
    n, later = as_count("n", n, least=1), calls.for_later(options)
    points = np.flatnonzero(
        np.ones(problem.y.shape) if problem.weights is None else problem.weights
    )
    refit, given = (_pairs, points) if method == "pairs" else (_parametric, best.deviance)
    with calls.allowing_nans():
        params, deviances = parallel.replicate(refit, n, key=key, args=(problem, given), **options)
    groups = jackknife_groups(len(points))
    is_test = method == "parametric" and not problem.estimates_sigma
    return Bootstrap(
        estimate=best.params,
        replicates=params,
        method=method,
        p_value=_p_value(float(best.deviance), np.asarray(deviances)) if is_test else None,
        _jackknife=functools.partial(
            parallel.map, _without, groups, args=(problem, points), **later
        ),
        _name=problem.layout.bare_name,
        _options=later,
        _provenance=provenance(),
    )


def _p_value(observed: float, simulated: np.ndarray) -> float | None:
    """The data count as one more replicate, so it is never zero. Counts can tie, to rounding."""
    as_bad = np.count_nonzero(simulated >= observed - negligible(simulated.dtype) * (1 + observed))
    count = np.count_nonzero(np.isfinite(simulated))
    return float((1 + as_bad) / (1 + count)) if count else None


def simulate(key: jax.Array, problem: Regression, deviance: Array) -> jax.Array:
    """Masked points are NaN."""
    sigma = jnp.sqrt(deviance / problem.dof) if problem.estimates_sigma else problem.data[1]
    mean = problem.mean(problem.free(problem.start))
    y = LIKELIHOODS[problem.likelihood].draw(key, mean, sigma)
    return y if problem.weights is None else jnp.where(problem.weights, y, jnp.nan)


def _parametric(key: jax.Array, problem: Regression, deviance: Array) -> tuple[PyTree, jax.Array]:
    return _refit(dataclasses.replace(problem, y=simulate(key, problem, deviance)))


def _pairs(key: jax.Array, problem: Regression, points: Array) -> tuple[PyTree, jax.Array]:
    """`points` are the flat indices of those that count. As weights, they leave `x` alone."""
    drawn = jnp.asarray(points)[jax.random.randint(key, points.shape, 0, len(points), jnp.int32)]
    weights = jnp.zeros(problem.y.size, jnp.int32).at[drawn].add(1)
    return _refit(dataclasses.replace(problem, weights=weights.reshape(problem.y.shape)))


def _without(left_out: Array, problem: Regression, points: Array) -> PyTree:
    points = jnp.asarray(points)
    weights = jnp.zeros(problem.y.size, bool).at[points].set(True).at[points[left_out]].set(False)
    return _refit(dataclasses.replace(problem, weights=weights.reshape(problem.y.shape)))[0]


def _refit(problem: Regression) -> tuple[PyTree, jax.Array]:
    """The parameters and the deviance, which are NaN if it fails."""
    estimate = problem.estimate()
    has_converged = estimate.status == FitStatus.CONVERGED.value
    found = estimate.params, estimate.deviance
    return jax.tree.map(lambda x: jnp.where(has_converged, x, jnp.nan), found)  # type: ignore[no-any-return]
