"""Turns the end of a search into a status, best values and their covariance, without the model."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxrig._compile import routines
from jaxrig._fitting.solver import hessians, restarts
from jaxrig._fitting.solver.linear_algebra import covariance_of, diagonal
from jaxrig._fitting.solver.quadratics import NormalEquations, Quadratic
from jaxrig._fitting.solver.state import (
    RUNNING,
    SearchState,
    Setup,
    first_status,
    on_bound,
    tree_where,
)
from jaxrig._fitting.solver.status import FitStatus
from jaxrig._support.type_aliases import Array

_MAX_NORM_CHANGE = 0.01  # the share by which nearly certain points may change a column's norm


class Solution(NamedTuple):
    """The result for the free parameters. Whatever a failure leaves unknown is NaN."""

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
    """Whether the result stands, or must be found again by the QR solver with restarts."""


@routines.compact
def with_exact_information(search: SearchState, exact: Quadratic) -> SearchState:
    """Use the exact Fisher information for the errors, unless empty points dominate it.

    The steps use an information that `Regression.margin` has floored. The two differ only by points
    that together expect less than one event. Those cannot really measure anything, though their
    information is infinite where a mean is 0 and its slope is not.
    """
    own = search.here.quadratic
    is_alike = jnp.all(
        jnp.abs(exact.column_norms - own.column_norms) <= _MAX_NORM_CHANGE * own.column_norms
    )
    here = search.here._replace(quadratic=tree_where(is_alike, exact, own), is_floored=np.False_)
    return search._replace(here=here)


@routines.compact
def from_information(search: SearchState, setup: Setup) -> Solution:
    """Return the solution whose covariance is the inverse of the Fisher information."""
    # A deviance of 0 proves an exact fit only if the data's rounding errors would not underflow.
    has_underflowed = setup.may_underflow & (search.here.unit < min_safe_square(search.end))
    root = search.here.quadratic.covariance_root()
    return _solution(search, root, {FitStatus.UNDERFLOW: has_underflowed}, setup)


@routines.compact
def from_hessian(search: SearchState, is_contradicted: Array, setup: Setup) -> Solution:
    """Return the solution whose covariance is the inverse of the Hessian."""
    root, failures = hessians.covariance_root(search, is_contradicted, setup.bounds)
    return _solution(search, root, failures, setup)


def min_safe_square(like: Array) -> float:
    """Return the least squared residual that is safe from underflow, in this array's type."""
    return 1000 * float(jnp.finfo(like.dtype).tiny)


def _solution(
    search: SearchState, root: jax.Array, failures: dict[FitStatus, Array], setup: Setup
) -> Solution:
    """Build the solution from a root of the covariance, and the conditions for failure."""
    deviance, at_bound = search.here.deviance, on_bound(search.end, setup.bounds)
    # A bound can switch a part of the model off, and leave that part's other parameters
    # undetermined. That is not reported as singular, unless no parameter has any effect.
    is_switched_off = at_bound.any() & jnp.any(search.here.quadratic.column_norms != 0)
    is_singular = ~jnp.isfinite(diagonal(root)).all() & ~is_switched_off
    failures = failures | {FitStatus.SINGULAR: is_singular | search.is_degenerate}
    has_ended = search.status == FitStatus.CONVERGED.value
    status = first_status({code: has_ended & x for code, x in failures.items()}, search.status)
    status = jnp.where(setup.early_status == RUNNING, status, setup.early_status)

    if setup.dof is not None:
        is_known = (setup.dof > 0) & ~jnp.isinf(root)
        scaled = jnp.where(is_known, root * jnp.sqrt(deviance / setup.dof), jnp.inf)
        root = jnp.where(setup.estimates_sigma, scaled, root)
    has_begun = status < FitStatus.BAD_START.value
    has_converged = status == FitStatus.CONVERGED.value
    has_errors = has_converged | (status == FitStatus.SINGULAR.value)
    covariance = jnp.where(has_errors, covariance_of(root), jnp.nan)
    stderr = jnp.sqrt(diagonal(covariance))

    is_final = ~jnp.asarray(search.needs_review)
    if isinstance(search.here.quadratic, NormalEquations):
        is_final = has_converged & jnp.isfinite(stderr).all()
        is_final &= ~restarts.is_weakly_active(search, setup.bounds).any()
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
        dof=setup.dof,
        has_begun=has_begun,
        has_errors=has_errors,
        is_final=is_final,
    )
