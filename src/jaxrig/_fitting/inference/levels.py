"""Confidence levels, and the rise in deviance that bounds a confidence region at each.

By Wilks's theorem the rise is a quantile of chi-squared, with a degree of freedom for each quantity
of interest. If sigma was estimated, the F distribution takes its place.
"""

import functools
import math
import statistics
from typing import Any, NamedTuple, Self

import numpy as np
import scipy  # which loads `special` only when it is used

from jaxrig._fitting.metadata import Metadata
from jaxrig._fitting.problems.problem import Estimate
from jaxrig._fitting.solver.status import FitStatus
from jaxrig._support.errors import warn
from jaxrig._support.type_aliases import Array

ONE_SIGMA = 0.6826894921370859

_NOTABLE_FALL = 0.01  # as a fraction of the rise
_CONTINUED_FRACTION_TERMS = 60


class Optimum(NamedTuple):
    """The best fits, with the rise in deviance that a confidence level allows."""

    values: np.ndarray
    covariance_root: np.ndarray
    """A root of the covariance, scaled so that its errors are the half-widths at this level."""
    deviance: np.ndarray
    rise: np.ndarray
    """The rise in deviance at the edge of the region, or NaN if the fit failed."""

    @classmethod
    def of(cls, estimate: Estimate, metadata: Metadata, level: float, dimensions: int = 1) -> Self:
        deviance = np.asarray(estimate.deviance)
        rise = critical = threshold(estimate, metadata, level, dimensions)
        if metadata.estimates_sigma:
            rise = critical * deviance / np.asarray(estimate.dof).clip(1)
        rise = np.where(np.asarray(estimate.status) == FitStatus.CONVERGED, rise, np.nan)
        root = np.asarray(estimate.covariance_root) * np.sqrt(critical)[..., None, None]
        values = metadata.layout.ravel(estimate.params)
        return cls(values, root.astype(deviance.dtype), deviance, rise)

    def warn_if_above(self, lowest: np.ndarray, subject: str) -> None:
        """Warn if the `lowest` deviance seen in profiling a fit is clearly below that fit's own."""
        if np.any(lowest < self.deviance - _NOTABLE_FALL * self.rise):
            warn(
                f"Profiling {subject} met a lower deviance, so the fit is at a local minimum and "
                "the interval is wrong. Fit again from another start."
            )


def threshold(estimate: Estimate, metadata: Metadata, level: float, dimensions: int = 1) -> Array:
    """Return the squared radius, in standard errors, of a confidence region of 1 or 2 dimensions.

    With an estimated sigma it follows the F distribution, which is exact for a linear model.
    """
    below, _ = tails(level)
    if not metadata.estimates_sigma:
        normal = statistics.NormalDist().inv_cdf(below)
        return normal**2 if dimensions == 1 else -2 * math.log(1 - level)
    if np.ndim(dof := np.asarray(estimate.dof)):
        return dimensions * scipy.special.fdtri(dimensions, dof, level)
    if dof <= 0:
        return math.nan
    if dimensions == 1:
        return squared_t(int(dof), float(level))
    return dof * math.expm1(-2 * math.log(1 - level) / dof)


@functools.lru_cache(256)
def squared_t(dof: int, level: float) -> float:
    """Return the squared half-width of Student's central interval, by bisecting its logarithm.

    Importing `scipy.special` for this would take half as long as a first fit.
    """
    low, high = -200.0, 200.0
    for _ in range(64):
        square = math.exp(middle := (low + high) / 2)
        if square < 3 * dof / (dof + 2):  # each form converges quickly on its own side
            is_short = _incomplete_beta(square / dof, 0.5, dof / 2) < level
        else:
            is_short = _incomplete_beta(dof / square, dof / 2, 0.5) > 1 - level
        low, high = (middle, high) if is_short else (low, middle)
    return math.exp(low)


def _incomplete_beta(odds: float, a: float, b: float) -> float:
    """Return the regularised incomplete beta function at `x = odds / (1 + odds)`.

    It is evaluated by the continued fraction of DLMF 8.17.22.
    """
    x, fraction = odds / (1 + odds), 1.0
    for m in range(_CONTINUED_FRACTION_TERMS, 0, -1):
        fraction = 1 + m * (b - m) * x / ((a + 2 * m - 1) * (a + 2 * m)) / fraction
        fraction = (
            1 - (a + m - 1) * (a + b + m - 1) * x / ((a + 2 * m - 2) * (a + 2 * m - 1)) / fraction
        )
    log_beta = math.lgamma(a) + math.lgamma(b) - math.lgamma(a + b)
    return math.exp(-a * math.log1p(1 / odds) - b * math.log1p(odds) - log_beta) / a / fraction


def tails(level: Any) -> np.ndarray:
    """Check `level`, and return the probabilities below the two ends of a central interval."""
    if not 0 < level < 1:
        raise ValueError(f"level={level!r} must be a probability between 0 and 1, such as 0.95.")
    return np.array([(1 - level) / 2, (1 + level) / 2])
