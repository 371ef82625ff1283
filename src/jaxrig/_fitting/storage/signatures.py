"""Signatures: a few numbers that tell whether a model and its data are still those of a fit.

For a few sets, a signature holds the deviance and some of the model's values, at the best fit and
at a point nearby. For `minimize` it holds the `nll` alone.
"""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxrig._compile import runners
from jaxrig._fitting.models import callbacks
from jaxrig._fitting.problems.groups import AnyBatch
from jaxrig._fitting.problems.objective import Objective
from jaxrig._fitting.problems.problem import Estimate, Problem
from jaxrig._fitting.problems.regression import Regression
from jaxrig._fitting.solver.status import FitStatus
from jaxrig._jaxpr.callbacks import of_users
from jaxrig._parallel.frozen import Frozen
from jaxrig._support.type_aliases import Array

_MAX_POINTS = 64
_MAX_SETS = 8
_NOISE = 1e-3  # as a fraction of the deviance, or of its rise over a standard error


def of(batch: AnyBatch, estimate: Estimate) -> np.ndarray:
    """Return the signature of a batch, shaped `(sets, 2 points, deviance and model values)`."""
    return np.array(
        [
            _evaluate(*_problem_and_points(batch, estimate, index))
            for index in _sampled_indices(estimate)
        ]
    )


def agree(saved: np.ndarray, fresh: np.ndarray) -> bool:
    """Return whether two signatures agree, allowing for another machine's rounding."""
    if saved.shape != fresh.shape:
        return False
    sizes = np.abs(np.where(np.isfinite(saved), saved, 0)).max(axis=-2, keepdims=True)
    sizes[..., 1:] = sizes[..., 1:].max(axis=-1, keepdims=True, initial=0)
    tolerance = np.finfo(saved.dtype).eps ** 0.4 * sizes
    return bool(np.isclose(saved, fresh, rtol=0, atol=tolerance, equal_nan=True).all())


def is_unchanged(batch: AnyBatch, estimate: Estimate) -> bool:
    """Return whether the user's model, traced again now, gives what the frozen model does."""
    problem, points = _problem_and_points(batch, estimate, _sampled_indices(estimate)[0])
    assert isinstance(problem, Regression)
    now = dataclasses.replace(problem, model=problem.model.again())
    return now.model.is_same_as(problem.model) or agree(
        _evaluate(problem, points), _evaluate(now, points)
    )


def has_deviances(batch: AnyBatch, estimate: Estimate) -> bool:
    """Return whether a batch reproduces the fits' deviances, for when no signature was saved."""
    fresh = of(batch, estimate)
    saved = fresh.copy()
    saved[:, 0, 0] = _reported_deviances(batch, estimate, fresh)
    return agree(saved, fresh)


def refuse_changed_callbacks(batch: AnyBatch, estimate: Estimate) -> None:
    """Raise if the deviances have moved, since a host callback cannot be frozen with its model."""
    nodes = jax.tree.leaves(batch.shared, lambda node: isinstance(node, Frozen))
    has_callbacks = any(isinstance(x, Frozen) and of_users(x.computation.jaxpr) for x in nodes)
    if not (has_callbacks and np.size(estimate.status)):
        return
    fresh = of(batch, estimate)
    then, (now, nearby) = _reported_deviances(batch, estimate, fresh), fresh[..., 0].T
    with np.errstate(invalid="ignore"):
        rise = np.abs(nearby - now)
        has_moved = np.abs(now - then) > _NOISE * np.clip(np.abs(then), _NOISE**2 * rise, rise)
    # A callback that draws random numbers never repeats its values, and is let through.
    if has_moved.any() and agree(fresh, of(batch, estimate)):
        raise ValueError(
            "A host callback of this fit no longer gives what it gave then: something that it "
            "reads has changed. Restore that, or fit again."
        )


def _reported_deviances(batch: AnyBatch, estimate: Estimate, signature: np.ndarray) -> np.ndarray:
    """Return the sampled fits' deviances on a signature's scale, with its own value for a NaN."""
    reported = np.array(
        [np.asarray(estimate.deviance)[index] for index in _sampled_indices(estimate)],
        signature.dtype,
    )
    scale = 0.5 if isinstance(batch.shared, Objective) else 1
    return np.where(np.isnan(reported), signature[:, 0, 0], scale * reported)


def _sampled_indices(estimate: Estimate) -> list[tuple[int, ...]]:
    """Return the indices of a few evenly spaced fits, which have converged if any fit has."""
    has_converged = np.asarray(estimate.status) == FitStatus.CONVERGED
    indices = np.argwhere(has_converged | ~has_converged.any())
    rows = np.unique(np.linspace(0, len(indices) - 1, _MAX_SETS).astype(int))
    return list(map(tuple, indices[rows].tolist()))


def _problem_and_points(
    batch: AnyBatch, estimate: Estimate, index: Any
) -> tuple[Problem, list[np.ndarray]]:
    """Return one fit's problem, with its best point and a point nearby.

    The second point exposes a part of the model that has no effect at the best fit.
    """
    problem = batch.problem_at(index)
    best, errors = (problem.layout.ravel(x)[index] for x in (estimate.params, estimate.stderr))
    best = np.where(np.isfinite(best), best, problem.start)
    steps = np.where(np.isfinite(errors), errors, 0) + 1e-3 * np.abs(best)
    lower, upper = problem.bounds or (-np.inf, np.inf)
    nearby = np.clip(np.where(best < upper, best + steps, best - steps), lower, upper)
    return problem, [best, nearby.astype(best.dtype)]


def _evaluate(problem: Problem, points: list[np.ndarray]) -> np.ndarray:
    return np.array([runners.call_once(_values_at, problem, point) for point in points])


def _values_at(problem: Problem, values: Array) -> jax.Array:
    params = problem.layout.unravel(values)
    if isinstance(problem, Objective):
        return callbacks.with_nan_on_error(problem.nll)(params, *problem.arguments)[None]  # type: ignore[no-any-return]
    assert isinstance(problem, Regression)
    mean = callbacks.with_nan_on_error(problem.model)(params, problem.x)
    deviance = problem.total(problem.likelihood.at(params).deviance(problem.observed, mean))
    return jnp.r_[deviance, mean.ravel()[:: mean.size // _MAX_POINTS + 1]]
