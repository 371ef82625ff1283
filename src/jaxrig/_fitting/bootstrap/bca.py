"""Bias-corrected and accelerated (BCa) bootstrap intervals.

An end with the nominal probability `p` below it is the replicates' quantile at

  Phi(z0 + (z0 + z) / (1 - a * (z0 + z))),  where z = Phi^-1(p).

`Phi` is the normal distribution function. The bias `z0` is `Phi^-1` of the fraction of replicates
below the estimate, with ties counting half. The acceleration `a` is a sixth of the skewness
`sum(u**3) / sum(u**2)**1.5` of the jackknife's influence values `u`.
"""

import reprlib
from collections.abc import Sequence
from typing import Any

import numpy as np
import scipy  # which loads `special` only when it is used

from jaxrig._support.errors import warn

_MAX_JACKKNIFE_GROUPS = 2000


def jackknife_groups(count: int) -> np.ndarray:
    """Return the points to leave out in turn: each alone, or in random groups if there are many."""
    size = -(-count // _MAX_JACKKNIFE_GROUPS)
    order = np.random.default_rng(0).permutation(count).astype(np.int32)
    return order[: count - count % size].reshape(-1, size)


def _is_constant(replicates: np.ndarray) -> np.ndarray:
    """Return whether each column holds a single value, to rounding."""
    rounding = 8 * np.finfo(replicates.dtype).eps * np.abs(replicates[:1])
    return np.asarray((abs(replicates - replicates[:1]) <= rounding).all(axis=0))


def interval(
    replicates: np.ndarray,
    estimate: np.ndarray,
    jackknives: Sequence[np.ndarray],
    probabilities: np.ndarray,
    labels: list[str],
) -> np.ndarray:
    """Return the BCa ends of each column, or its percentiles if its jackknife is constant.

    `probabilities` are those of the two ends, and `jackknives` has an array for each sample.
    """
    is_constant = np.all([_is_constant(x) for x in jackknives], axis=0)
    if names := np.array(labels)[is_constant & ~_is_constant(replicates)].tolist():
        warn(
            f"BCa does not hold for {reprlib.repr(names)}: leaving out a point never changes "
            "the estimate, as at a bound or among ties. Percentiles are given in its place."
        )
    corrected = corrected_quantiles(replicates, estimate, jackknives, probabilities)
    ends = np.where(is_constant, np.quantile(replicates, probabilities, axis=0), corrected)
    if np.isnan(ends).any():
        warn("A BCa interval is NaN: its estimate lies beyond all of its replicates.")
    return ends


def corrected_quantiles(
    replicates: np.ndarray,
    estimate: np.ndarray,
    jackknives: Sequence[np.ndarray],
    probabilities: np.ndarray,
) -> Any:
    """Return the BCa ends of each column, or NaN if its estimate lies beyond all its replicates."""
    with np.errstate(all="ignore"):
        bias = scipy.special.ndtri(
            ((replicates < estimate).mean(0) + (replicates <= estimate).mean(0)) / 2
        )
        influence = np.concatenate(
            [(x.sum(0) / len(x) - x) * (len(x) - 1) / len(x) for x in jackknives]
        )
        influence /= np.sqrt((influence**2).sum(0))
        acceleration = np.nan_to_num((influence**3).sum(0) / 6)
        shifted = bias + scipy.special.ndtri(probabilities)[:, None]
        corrected = scipy.special.ndtr(bias + shifted / (1 - acceleration * shifted))
    ends = [
        np.quantile(column, chances) if np.isfinite(chances).all() else np.full(2, np.nan)
        for column, chances in zip(replicates.T, corrected.T, strict=True)
    ]
    return np.transpose(ends)
