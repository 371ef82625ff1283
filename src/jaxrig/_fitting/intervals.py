"""Bootstrap intervals, as in Efron and Tibshirani's "An Introduction to the Bootstrap".

Each column of `rows` holds the replicates of one quantity.
"""

from typing import Any, Literal, TypeAlias

import numpy as np
from scipy import special

Method: TypeAlias = Literal["percentile", "basic", "bca"]

ONE_SIGMA = 0.6826894921370859

_MOST_JACKKNIFE_GROUPS = 2000


def tails(level: Any) -> np.ndarray:
    """The probabilities below the two ends."""
    if not 0 < level < 1:
        raise ValueError(f"level={level!r} must be a probability between 0 and 1, such as 0.95.")
    return np.array([(1 - level) / 2, (1 + level) / 2])


def jackknife_groups(count: int) -> np.ndarray:
    """The points to leave out in turn: each alone, or random groups if there are many."""
    size = -(-count // _MOST_JACKKNIFE_GROUPS)
    order = np.random.default_rng(0).permutation(count).astype(np.int32)
    return order[: count - count % size].reshape(-1, size)


def bca(rows: np.ndarray, estimate: np.ndarray, jackknife: np.ndarray, below: np.ndarray) -> Any:
    """NaN for a quantity whose estimate lies beyond all its replicates."""
    with np.errstate(all="ignore"):
        bias = special.ndtri(((rows < estimate).mean(0) + (rows <= estimate).mean(0)) / 2)
        influence = jackknife.sum(0) / len(jackknife) - jackknife
        influence /= np.sqrt((influence**2).sum(0))
        acceleration = np.nan_to_num((influence**3).sum(0) / 6)
        shifted = bias + special.ndtri(below)[:, None]
        corrected = special.ndtr(bias + shifted / (1 - acceleration * shifted))
    ends = [
        np.quantile(column, chances) if np.isfinite(chances).all() else np.full(2, np.nan)
        for column, chances in zip(rows.T, corrected.T, strict=True)
    ]
    return np.transpose(ends)
