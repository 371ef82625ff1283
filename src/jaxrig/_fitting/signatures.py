"""A few numbers by which to tell that a model and its data are still those of a fit."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxrig._fitting import callbacks, calls
from jaxrig._fitting.many import Sets, Source, shared_by
from jaxrig._fitting.objective import Objective
from jaxrig._fitting.problems import Estimate, Problem
from jaxrig._fitting.regression import Regression
from jaxrig._fitting.solver.status import FitStatus
from jaxrig._parallel.inputs import Array

_MOST_POINTS = 64
_MOST_SETS = 8


def of(source: Source, estimate: Estimate) -> np.ndarray:
    """For each of a few sets and each of two points, a deviance and then some means."""
    return np.array([_of(*_one_fit(source, estimate, index)) for index in _some(estimate)])


def agree(saved: np.ndarray, fresh: np.ndarray) -> bool:
    """Another machine may round them otherwise."""
    if saved.shape != fresh.shape:
        return False
    sizes = np.abs(np.where(np.isfinite(saved), saved, 0)).max(axis=-2, keepdims=True)
    sizes[..., 1:] = sizes[..., 1:].max(axis=-1, keepdims=True, initial=0)
    tolerance = np.finfo(saved.dtype).eps ** 0.4 * sizes
    return bool(np.isclose(saved, fresh, rtol=0, atol=tolerance, equal_nan=True).all())


def is_unchanged(source: Source, estimate: Estimate) -> bool:
    """Whether the user's model, called now, gives what the frozen one does."""
    problem, points = _one_fit(source, estimate, _some(estimate)[0])
    assert isinstance(problem, Regression)
    now = dataclasses.replace(problem, model=problem.model.again())
    return now.model.is_same_as(problem.model) or agree(_of(problem, points), _of(now, points))


def has_deviances(source: Source, estimate: Estimate) -> bool:
    """Whether the fits' deviances are those of this source, where no signature was saved."""
    fresh = of(source, estimate)
    deviances = np.array([estimate.deviance[index] for index in _some(estimate)], fresh.dtype)
    saved, scale = fresh.copy(), 0.5 if isinstance(shared_by(source), Objective) else 1
    saved[:, 0, 0] = np.where(np.isnan(deviances), fresh[:, 0, 0], scale * deviances)
    return agree(saved, fresh)


def _some(estimate: Estimate) -> list[tuple[int, ...]]:
    """The indices of a few fits from first to last, which have converged if any has."""
    has_converged = np.asarray(estimate.status) == FitStatus.CONVERGED
    indices = np.argwhere(has_converged | ~has_converged.any())
    rows = np.unique(np.linspace(0, len(indices) - 1, _MOST_SETS).astype(int))
    return list(map(tuple, indices[rows].tolist()))


def _one_fit(source: Source, estimate: Estimate, index: Any) -> tuple[Problem, list[np.ndarray]]:
    """With its best point and one nearby, where a part that is switched off has an effect."""
    problem = source[index] if isinstance(source, Sets) else source
    assert isinstance(problem, Problem)
    best, errors = (problem.layout.ravel(x)[index] for x in (estimate.params, estimate.stderr))
    best = np.where(np.isfinite(best), best, problem.start)
    steps = np.where(np.isfinite(errors), errors, 0) + 1e-3 * np.abs(best)
    lower, upper = problem.bounds or (-np.inf, np.inf)
    nearby = np.clip(np.where(best < upper, best + steps, best - steps), lower, upper)
    return problem, [best, nearby.astype(best.dtype)]


def _of(problem: Problem, points: list[np.ndarray]) -> np.ndarray:
    return np.array([calls.once(_sample, problem, point) for point in points])


def _sample(problem: Problem, values: Array) -> jax.Array:
    params = problem.layout.unravel(values)
    if isinstance(problem, Objective):
        return callbacks.forgiving(problem.nll)(params, *problem.arguments)[None]  # type: ignore[no-any-return]
    assert isinstance(problem, Regression)
    mean = callbacks.forgiving(problem.model)(params, problem.x)
    deviance = problem.total(problem.likelihood.at(params).deviance(problem.observed, mean))
    return jnp.r_[deviance, mean.ravel()[:: mean.size // _MOST_POINTS + 1]]
