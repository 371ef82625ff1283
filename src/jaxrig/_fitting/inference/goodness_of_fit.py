"""The p-value of a fit's deviance, and the information criteria.

The deviance has a chi-squared distribution for Gaussian data with a known sigma. For Poisson data
that holds only at large counts, so the p-value is withheld where a bound on the bias is too high.
"""

from typing import Literal

import jax
import numpy as np
import scipy  # which loads `special` only when it is used

from jaxrig._fitting.likelihoods.families import Poisson
from jaxrig._fitting.likelihoods.joint import families_of
from jaxrig._fitting.metadata import Metadata
from jaxrig._fitting.problems.groups import AnyBatch
from jaxrig._fitting.problems.problem import Estimate
from jaxrig._fitting.problems.regression import Regression
from jaxrig._fitting.solver.status import FitStatus
from jaxrig._inputs import arrays
from jaxrig._support.type_aliases import Array

# The expected deviance of a Poisson count with the mean m is 1, to within min(1, 0.3 / m).
_BIAS_AT_ONE = 0.3
_MAX_BIAS = 0.25  # the bias allowed in the total deviance, in standard deviations of chi-squared


def information_criterion(
    name: Literal["aic", "bic"], estimate: Estimate, metadata: Metadata
) -> Array | None:
    """Return the AIC or the BIC. The BIC is `None` if the number of points is unknown."""
    if name == "bic" and estimate.dof is None:
        return None
    xp, free = arrays.library(estimate.deviance), len(metadata.layout.free)
    deviance = xp.asarray(estimate.deviance)
    points = None if estimate.dof is None else xp.asarray(estimate.dof, deviance.dtype) + free
    with np.errstate(all="ignore"):
        if metadata.estimates_sigma:
            deviance = points * xp.log(deviance / points)
        return deviance + free * (2 if name == "aic" else xp.log(points))


def needs_model(metadata: Metadata) -> bool:
    """Return whether the p-value depends on the expected counts, and so needs the model."""
    return _may_be_chi_squared(metadata) and "poisson" in metadata.likelihoods


def p_value(estimate: Estimate, metadata: Metadata, batch: AnyBatch | None) -> Array | None:
    """Return the p-value: `None` after a failure or with too few counts, or NaN among many."""
    if not _may_be_chi_squared(metadata) or (needs_model(metadata) and batch is None):
        return None
    xp = arrays.library(estimate)
    dof, deviance = xp.asarray(estimate.dof), xp.asarray(estimate.deviance)
    is_known = (xp.asarray(estimate.status) == FitStatus.CONVERGED.value) & (dof > 0)
    if needs_model(metadata):
        assert batch is not None
        values = metadata.layout.ravel(estimate.params)
        bias = batch.for_each_fit(lambda batch, values: batch.map(_bias_bound, (values,)), values)
        is_known &= np.asarray(bias) <= _MAX_BIAS * np.sqrt(2 * dof.clip(0))
    if xp is np and not is_known.ndim and not is_known:
        return None
    special = scipy.special if xp is np else jax.scipy.special
    return xp.where(is_known, special.gammaincc(dof / 2, deviance / 2), np.nan)[()]


def _may_be_chi_squared(metadata: Metadata) -> bool:
    is_trusted = metadata.errors == "model" and not metadata.estimates_sigma
    return is_trusted and metadata.likelihoods <= {"gaussian", "poisson"}


def _bias_bound(problem: Regression, values: Array) -> Array:
    """Return a bound on how far the expected deviance is from the number of points."""
    mean, layout = problem.model(problem.layout.unravel(values), problem.x), problem.data_layout
    pieces = zip(families_of(problem.likelihood), layout.split(mean), strict=True)
    biases = [
        isinstance(family, Poisson) * _BIAS_AT_ONE / x.clip(_BIAS_AT_ONE) for family, x in pieces
    ]
    return problem.total(layout.join(biases))
