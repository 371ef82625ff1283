"""The p-value of a fit's deviance, where that has a chi-squared distribution."""

import jax
import numpy as np
import scipy  # which loads `special` only when it is used

from jaxrig._fitting.display.descriptions import About
from jaxrig._fitting.likelihoods.families import Poisson
from jaxrig._fitting.likelihoods.joint import families_of
from jaxrig._fitting.problems.batch import Batch
from jaxrig._fitting.problems.groups import Groups
from jaxrig._fitting.problems.problem import Estimate
from jaxrig._fitting.problems.regression import Regression
from jaxrig._fitting.solver.status import FitStatus
from jaxrig._inputs import arrays
from jaxrig._parallel.inputs import Array

# The expected deviance of a count with the mean m differs from 1 by less than min(1, 0.3 / m).
_BIAS_AT_ONE = 0.3
_MOST_BIAS = 0.25  # of the whole deviance, in standard deviations of chi-squared


def needs_model(about: About) -> bool:
    """Whether the expected counts decide if the deviance has that distribution."""
    return _is_possible(about) and "poisson" in about.likelihoods


def p_value(estimate: Estimate, about: About, batch: Batch | Groups | None) -> Array | None:
    """The p-value. With a failure or too few counts it is `None`, or NaN among many fits."""
    if not _is_possible(about) or (needs_model(about) and batch is None):
        return None
    xp = arrays.library(estimate)
    dof, deviance = xp.asarray(estimate.dof), xp.asarray(estimate.deviance)
    is_known = (xp.asarray(estimate.status) == FitStatus.CONVERGED.value) & (dof > 0)
    if needs_model(about):
        assert batch is not None
        values = about.layout.ravel(estimate.params)
        bias = batch.for_each_fit(lambda batch, values: batch.map(_bias, (values,)), values)
        is_known &= np.asarray(bias) <= _MOST_BIAS * np.sqrt(2 * dof.clip(0))
    if xp is np and not is_known.ndim and not is_known:
        return None
    special = scipy.special if xp is np else jax.scipy.special
    return xp.where(is_known, special.gammaincc(dof / 2, deviance / 2), np.nan)[()]


def _is_possible(about: About) -> bool:
    is_trusted = about.errors == "model" and not about.estimates_sigma
    return is_trusted and about.likelihoods <= {"gaussian", "poisson"}


def _bias(problem: Regression, values: Array) -> Array:
    """A limit on how far the expected deviance is from the number of points."""
    mean, layout = problem.model(problem.layout.unravel(values), problem.x), problem.data_layout
    pieces = zip(families_of(problem.likelihood), layout.split(mean), strict=True)
    biases = [
        isinstance(family, Poisson) * _BIAS_AT_ONE / x.clip(_BIAS_AT_ONE) for family, x in pieces
    ]
    return problem.total(layout.join(biases))
