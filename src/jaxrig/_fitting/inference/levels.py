"""How far the deviance rises at the edge of a confidence region."""

import functools
import math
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
_TERMS = 60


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
    if not about.estimates_sigma:
        normal = statistics.NormalDist().inv_cdf(below)
        return normal**2 if dimensions == 1 else -2 * math.log(1 - level)
    if np.ndim(dof := np.asarray(estimate.dof)):
        return dimensions * scipy.special.fdtri(dimensions, dof, level)
    if dof <= 0:
        return math.nan
    return (
        squared_t(int(dof), float(level))
        if dimensions == 1
        else dof * math.expm1(-2 * math.log(1 - level) / dof)
    )


@functools.lru_cache(256)
def squared_t(dof: int, level: float) -> float:
    """The square of the half-width of Student's central interval, by bisection of its logarithm.

    Importing `scipy.special` for it would take half as long as a first fit.
    """
    low, high = -200.0, 200.0
    for _ in range(64):
        square = math.exp(middle := (low + high) / 2)
        if square < 3 * dof / (dof + 2):  # each fraction converges quickly on its own side
            is_short = _incomplete_beta(square / dof, 0.5, dof / 2) < level
        else:
            is_short = _incomplete_beta(dof / square, dof / 2, 0.5) > 1 - level
        low, high = (middle, high) if is_short else (low, middle)
    return math.exp(low)


def _incomplete_beta(odds: float, a: float, b: float) -> float:
    """The regularised one at `x = odds / (1 + odds)`, by the continued fraction of DLMF 8.17.22."""
    x, fraction = odds / (1 + odds), 1.0
    for m in range(_TERMS, 0, -1):
        fraction = 1 + m * (b - m) * x / ((a + 2 * m - 1) * (a + 2 * m)) / fraction
        fraction = (
            1 - (a + m - 1) * (a + b + m - 1) * x / ((a + 2 * m - 2) * (a + 2 * m - 1)) / fraction
        )
    log_beta = math.lgamma(a) + math.lgamma(b) - math.lgamma(a + b)
    return math.exp(-a * math.log1p(1 / odds) - b * math.log1p(odds) - log_beta) / a / fraction
