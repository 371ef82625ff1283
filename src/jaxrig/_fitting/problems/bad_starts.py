"""Explains what is not finite at the start of a fit: at which point, and from which line."""

import logging
from collections.abc import Callable

import jax
import numpy as np

from jaxrig._compile import runners
from jaxrig._fitting.likelihoods.families import value_checks
from jaxrig._fitting.problems.objective import Objective
from jaxrig._fitting.problems.problem import Problem
from jaxrig._fitting.problems.regression import Regression
from jaxrig._fitting.solver.status import FitStatus
from jaxrig._jaxpr.source import cell_of
from jaxrig._nans import api as nans
from jaxrig._results import settings
from jaxrig._support.type_aliases import Array, PyTree

logger = logging.getLogger(__name__)


def raise_as_the_function_does(problem: Problem) -> None:
    """Evaluate the start without hiding a callback's error, which there is likely to be a bug."""
    if problem.cost.is_foreign:
        jax.block_until_ready(runners.call_once(_derivatives, problem))


def describe(problem: Problem) -> str:
    """Return a sentence that locates the NaN or infinity, or "" if no one place is at fault."""
    try:
        found = jax.device_get(runners.call_once(_derivatives, problem))
    except Exception as error:  # whatever the user's callback raises
        return f"The function raised: {_last_line(error)}"
    labels = [problem.layout.labels[i] for i in problem.layout.free]
    if isinstance(problem, Regression):
        return _of_model(problem, labels, found[0], np.asarray(found[1]))
    subjects = "nll", "The derivative of nll by {}", "The second derivative of nll by {} and {}"
    for part, (subject, values) in enumerate(zip(subjects, found, strict=True)):
        if values is not None and (index := _first(~np.isfinite(values))) is not None:
            line = _line(problem, lambda found: found[part][index])  # noqa: B023
            return f"{subject.format(*(labels[i] for i in index))} is {values[index]}{line}."
    return ""


def describe_data(problem: Problem) -> str:
    """Return a sentence that names the first invalid value in a fit's data, or ""."""
    if isinstance(problem, Regression):
        for values in value_checks(problem.likelihood, problem.x, problem.y, problem.weights):
            if sentence := values.describe():
                return f"In this set, {sentence}"
    return ""


DESCRIBERS = {FitStatus.BAD_START.value: describe, FitStatus.BAD_DATA.value: describe_data}


def _of_model(problem: Regression, labels: list[str], mean: Array, slopes: Array) -> str:
    mask = np.asarray(True if problem.weights is None else problem.weights, bool)
    name = problem.data_layout.label
    if (point := _first(~np.isfinite(mean) & mask)) is not None:
        line = _line(problem, lambda found: found[0][point])
        return f"The model gives {mean[point]} for {name(point)}{line}."
    deviances = np.asarray(runners.call_once(_deviances, problem, mean))
    if (point := _first(~np.isfinite(deviances) & mask)) is not None:
        return f"The model gives {mean[point]} for {name(point)}, which is {problem.y[point]}."
    for is_bad in np.isinf(slopes), np.isnan(slopes):  # the solver repairs most NaNs
        if (index := _first(is_bad & mask)) is not None:
            k, point = index[0], index[1:]
            line = _line(problem, lambda found: found[1][k][point])  # noqa: B023
            return f"For {name(point)}, the derivative by {labels[k]} is {slopes[index]}{line}."
    return ""


def _derivatives(problem: Problem) -> PyTree:
    if isinstance(problem, Objective):
        basis = np.eye(len(problem.layout.free), dtype=problem.start.dtype)
        return problem.differentiated(problem.nll, problem.start, problem.arguments, basis)
    assert isinstance(problem, Regression)
    return problem.linearised(problem.model, problem.start, problem.x)


def _deviances(problem: Regression, mean: jax.Array) -> jax.Array:
    return problem.point_deviances(problem.free(problem.start), mean)


def _first(is_bad: Array) -> tuple[int, ...] | None:
    """Return the index of the first true entry, if there is one."""
    places = np.argwhere(is_bad)
    return tuple(places[0].tolist()) if len(places) else None


def _line(problem: Problem, pick: Callable[[PyTree], Array]) -> str:
    """Return a clause that names the user's line from which the picked value comes, or ""."""
    try:
        with settings.allowing_nans():
            report = nans.find_nan(lambda x: pick(_derivatives(x)), (problem,), infs=True)
    except Exception:  # the message is still useful without the line
        logger.info("The replay failed.", exc_info=True)
        return ""
    if not (report and report.file):
        return ""
    return f", from {cell_of(report.file) or report.file}:{report.line}: {report.code}"


def _last_line(error: Exception) -> str:
    """Return an error's own line, since JAX puts a callback's whole traceback in the message."""
    lines = [line for line in str(error).splitlines() if line.strip()]
    return next((line for line in reversed(lines) if "Error: " in line), repr(error)).strip()
