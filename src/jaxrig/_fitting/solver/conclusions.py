"""Turns the end of a search into a status, best values and their covariance. It needs no model."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxrig._compile import routines
from jaxrig._fitting.solver import hessians, restarts
from jaxrig._fitting.solver.linear_algebra import covariance_of, diagonal
from jaxrig._fitting.solver.quadratics import Normal, Quadratic
from jaxrig._fitting.solver.search import (
    RUNNING,
    Bounds,
    Search,
    choose,
    first_that_holds,
    on_bound,
)
from jaxrig._fitting.solver.status import FitStatus
from jaxrig._parallel.inputs import Array

_MOST_GAIN = 0.01  # in the root of a parameter's information, from points that are all but certain


class Survey(NamedTuple):
    """What the data and the start show before any step."""

    start: Array
    """Of the free parameters, as are `bounds`."""
    bounds: Bounds
    refusal: Array
    """The status of a fit that must not begin, or else `RUNNING`."""
    allowed_steps: Array
    dof: Array = None
    size: Array = None
    """The scale of the deviance's rounding error, which for counts is their total."""
    estimates_sigma: Array = np.False_
    may_underflow: Array = np.False_
    """Whether Gaussian data are so small that their rounding errors would square to 0."""
    noise: Array = None
    """The relative error of a black box's values. `None` if the derivatives are exact."""


class Solution(NamedTuple):
    """Of the free parameters. What a failure leaves unknown is NaN."""

    point: Array
    stderr: Array
    covariance: Array
    covariance_root: Array
    at_bound: Array
    deviance: Array
    status: Array
    steps: Array
    dof: Array
    has_begun: Array
    has_errors: Array
    is_final: Array
    """Whether the whole solver would agree, if the search was one descent."""


@routines.compact
def with_exact_information(search: Search, exact: Quadratic) -> Search:
    """Put the Fisher information in place of the steps' own, unless empty points dominate it.

    The two differ only by points that together expect less than one event. Those cannot really
    measure anything, though their information is infinite where a mean is 0 and its slope is not.
    """
    own = search.here.quadratic
    is_alike = jnp.all(jnp.abs(exact.lengths - own.lengths) <= _MOST_GAIN * own.lengths)
    here = search.here._replace(quadratic=choose(is_alike, exact, own), is_floored=np.False_)
    return search._replace(here=here)


@routines.compact
def by_information(search: Search, survey: Survey) -> Solution:
    """With the Fisher information as the curvature."""
    # A deviance of nothing shows an exact fit only if the data's rounding would have shown.
    is_lost = survey.may_underflow & (search.here.unit < least_square(search.end))
    root = search.here.quadratic.covariance_root()
    return _solution(search, root, {FitStatus.UNDERFLOW: is_lost}, survey)


@routines.compact
def by_hessian(search: Search, is_contradicted: Array, survey: Survey) -> Solution:
    """With the Hessian as the curvature. `is_contradicted` is as from `hessians`."""
    root, flaws = hessians.covariance_root(search, is_contradicted, survey.bounds)
    return _solution(search, root, flaws, survey)


def least_square(like: Array) -> float:
    """The least square of a residual that is safe from underflow, in this array's type."""
    return 1000 * float(jnp.finfo(like.dtype).tiny)


def _solution(
    search: Search, root: jax.Array, flaws: dict[FitStatus, Array], survey: Survey
) -> Solution:
    deviance, at_bound = search.here.deviance, on_bound(search.end, survey.bounds)
    # A bound can switch a part of the model off, and its other parameters with it.
    # But a start at which nothing has any effect is no fit.
    is_excused = at_bound.any() & jnp.any(search.here.quadratic.lengths != 0)
    is_singular = ~jnp.isfinite(diagonal(root)).all() & ~is_excused
    flaws = flaws | {FitStatus.SINGULAR: is_singular | search.is_fading}
    has_ended = search.status == FitStatus.CONVERGED.value
    status = first_that_holds({code: has_ended & x for code, x in flaws.items()}, search.status)
    status = jnp.where(survey.refusal == RUNNING, status, survey.refusal)

    if survey.dof is not None:
        is_known = (survey.dof > 0) & ~jnp.isinf(root)
        scaled = jnp.where(is_known, root * jnp.sqrt(deviance / survey.dof), jnp.inf)
        root = jnp.where(survey.estimates_sigma, scaled, root)
    has_begun = status < FitStatus.BAD_START.value
    has_converged = status == FitStatus.CONVERGED.value
    has_errors = has_converged | (status == FitStatus.SINGULAR.value)
    covariance = jnp.where(has_errors, covariance_of(root), jnp.nan)
    stderr = jnp.sqrt(diagonal(covariance))

    is_final = ~jnp.asarray(search.needs_review)
    if isinstance(search.here.quadratic, Normal):
        is_final = has_converged & jnp.isfinite(stderr).all()
        is_final &= ~restarts.is_level_on_bound(search, survey.bounds).any()
        is_final |= status > FitStatus.BAD_START.value
    return Solution(
        point=jnp.where(has_begun, search.end, jnp.nan),
        stderr=stderr,
        covariance=covariance,
        covariance_root=jnp.where(has_errors, root, jnp.nan),
        at_bound=at_bound & has_begun,
        deviance=jnp.where(has_begun, deviance, jnp.nan),
        status=status,
        steps=search.steps,
        dof=survey.dof,
        has_begun=has_begun,
        has_errors=has_errors,
        is_final=is_final,
    )
