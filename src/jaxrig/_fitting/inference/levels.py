"""How far the deviance rises at the edge of a confidence region."""

import statistics
from typing import NamedTuple, Self

import numpy as np
import scipy  # which loads `special` only when it is used

from jaxrig._errors import warn
from jaxrig._fitting.bootstrap.replicates import tails
from jaxrig._fitting.display.descriptions import About
from jaxrig._fitting.problems.problem import Estimate
from jaxrig._fitting.solver.status import FitStatus
from jaxrig._parallel.inputs import Array

_NOTABLE_FALL = 0.01  # as a share of the rise


class Optimum(NamedTuple):
    """The best fits, with the rise of the deviance that a level allows."""

    values: np.ndarray
    covariance_root: np.ndarray
    """Scaled so that a quadratic deviance would rise by `rise` over one of its standard errors."""
    deviance: np.ndarray
    rise: np.ndarray
    """NaN if the fit failed."""

    @classmethod
    def of(cls, estimate: Estimate, about: About, level: float, dimensions: int = 1) -> Self:
        deviance, squared = (
            np.asarray(estimate.deviance),
            threshold(estimate, about, level, dimensions),
        )
        rise = (
            squared * deviance / np.asarray(estimate.dof).clip(1)
            if about.estimates_sigma
            else squared
        )
        rise = np.where(np.asarray(estimate.status) == FitStatus.CONVERGED, rise, np.nan)
        root = np.asarray(estimate.covariance_root) * np.sqrt(squared)[..., None, None]
        return cls(about.layout.ravel(estimate.params), root.astype(deviance.dtype), deviance, rise)

    def warn_if_above(self, lowest: np.ndarray, subject: str) -> None:
        """`lowest` has the least deviance that was met in profiling each fit."""
        if np.any(lowest < self.deviance - _NOTABLE_FALL * self.rise):
            warn(
                f"Profiling {subject} met a lower deviance, so the fit is at a local minimum and "
                "the interval is wrong. Fit again from another start."
            )


def threshold(estimate: Estimate, about: About, level: float, dimensions: int = 1) -> Array:
    """The square of the distance, in standard errors, within which `level` lies in 1 or 2 of them.

    With an estimated sigma it follows the F distribution, which is exact for a linear model.
    """
    below, _ = tails(level)
    if about.estimates_sigma:
        return dimensions * scipy.special.fdtri(dimensions, np.asarray(estimate.dof), level)
    return (
        statistics.NormalDist().inv_cdf(below) ** 2 if dimensions == 1 else -2 * np.log(1 - level)
    )
