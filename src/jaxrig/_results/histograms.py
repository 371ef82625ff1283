"""Histograms of the parameters of a bootstrap, or of many fits."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from jaxrig._support.display import subplots

_MAX_PANELS = 24
_COLUMNS = 4


def draw(
    rows: np.ndarray, labels: list[str], marks: np.ndarray | None, axes: Sequence[Any] | None
) -> Any:
    """Draw a histogram of each column of `rows`, with a line at its value in `marks`."""
    if not len(rows):
        raise ValueError("Every fit or replicate failed, so there is nothing to plot.")
    if axes is None:
        count = min(len(labels), _MAX_PANELS)
        across = min(count, _COLUMNS)
        down = math.ceil(count / across)
        axes = subplots(down, across, figsize=(3.2 * across, 2.6 * down), squeeze=False).ravel()
        for spare in axes[count:]:
            spare.remove()
        axes = axes[:count]
    for i, (ax, label) in enumerate(zip(np.ravel(axes), labels, strict=False)):
        draw_histogram(rows[:, i], ax)
        if marks is not None:
            ax.axvline(marks[i], color="black", linewidth=1)
        ax.set_xlabel(label, parse_math=False)
    return axes


def draw_histogram(column: np.ndarray, ax: Any) -> None:
    """Draw one histogram, with its central 68% shaded."""
    ax.axvspan(*np.quantile(column, [0.16, 0.84]), color="grey", alpha=0.2, linewidth=0)
    ax.hist(column, bin_edges(column, min(60, math.isqrt(len(column)))), histtype="step")
    ax.set_yticks([])


def bin_edges(column: np.ndarray, bins: int) -> np.ndarray:
    """Return the edges of equal bins. NumPy's own fail where the values differ only by rounding."""
    low, high = column.min(), column.max()
    padding = 1e-12 * abs(high) or 1e-12 * (low == high)
    return np.linspace(low - padding, high + padding, bins + 1)
