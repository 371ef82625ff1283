"""The figure of a bootstrap, or of many fits."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from jaxrig._figures import subplots

_MOST_PANELS = 24
_COLUMNS = 4


def draw(
    rows: np.ndarray, labels: list[str], marks: np.ndarray | None, axes: Sequence[Any] | None
) -> Any:
    """One for each column, with a line at its mark and its central 68% shaded."""
    if not len(rows):
        raise ValueError("Every fit or replicate failed, so there is nothing to plot.")
    if axes is None:
        count = min(len(labels), _MOST_PANELS)
        across = min(count, _COLUMNS)
        down = math.ceil(count / across)
        axes = subplots(down, across, figsize=(3.2 * across, 2.6 * down), squeeze=False).ravel()
        for spare in axes[count:]:
            spare.remove()
        axes = axes[:count]
    for i, (ax, label) in enumerate(zip(np.ravel(axes), labels, strict=False)):
        draw_one(rows[:, i], ax)
        if marks is not None:
            ax.axvline(marks[i], color="black", linewidth=1)
        ax.set_xlabel(label, parse_math=False)
    return axes


def draw_one(column: np.ndarray, ax: Any) -> None:
    ax.axvspan(*np.quantile(column, [0.16, 0.84]), color="grey", alpha=0.2, linewidth=0)
    ax.hist(column, edges(column, min(60, math.isqrt(len(column)))), histtype="step")
    ax.set_yticks([])


def edges(column: np.ndarray, bins: int) -> np.ndarray:
    """The edges of equal bins. NumPy's own fail where the values differ only by rounding."""
    low, high = column.min(), column.max()
    least = 1e-12 * abs(high) or 1e-12 * (low == high)
    return np.linspace(low - least, high + least, bins + 1)
