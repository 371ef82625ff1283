"""The corner plot: each quantity's histogram on the diagonal, and each pair's density below it."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import scipy  # which loads `ndimage` only when it is used

from jaxrig._results import histograms
from jaxrig._support.display import subplots

MAX_QUANTITIES = 12

_LEVELS = (0.95, 0.68)
_BINS, _SMOOTHING_BINS = 60, 1.5
_MAX_DOTS = 4000
_PANEL_INCHES = 1.9


def draw(columns: Mapping[str, np.ndarray], diverging: np.ndarray, axes: Any) -> Any:
    """Draw a corner plot of labelled columns of draws, with the diverging draws in red."""
    count = len(columns)
    if axes is None:
        side = max(3.2, _PANEL_INCHES * count)
        axes = subplots(count, count, figsize=(side, side), squeeze=False, sharex="col")
    elif np.size(axes) != count**2:
        raise ValueError(f"There are {np.size(axes)} axes. Give a grid of {count} by {count}.")
    grid, labels, values = np.reshape(axes, (count, count)), [*columns], [*columns.values()]
    for (row, column), ax in np.ndenumerate(grid):
        if column > row:
            ax.set_axis_off()
            continue
        if column == row:
            histograms.draw_histogram(values[row], ax)
        else:
            _draw_pair(values[column], values[row], diverging, ax)
        ax.tick_params(labelleft=column == 0, labelbottom=row == count - 1)
        if row == count - 1:
            ax.set_xlabel(labels[column], parse_math=False)
        if column == 0 < row:
            ax.set_ylabel(labels[row], parse_math=False)
    return grid


def _draw_pair(x: np.ndarray, y: np.ndarray, diverging: np.ndarray, ax: Any) -> None:
    """Draw a scatter plot of two quantities, with contours that hold 68% and 95% of the draws."""
    stride = len(x) // _MAX_DOTS or 1
    ax.plot(x[::stride], y[::stride], ".", markersize=1, alpha=0.3, rasterized=True)
    ax.plot(x[diverging], y[diverging], ".", markersize=3, color="red")
    if not (np.ptp(x) and np.ptp(y)):
        return
    counts, *edges = np.histogram2d(x, y, [histograms.bin_edges(v, _BINS) for v in (x, y)])
    density = scipy.ndimage.gaussian_filter(counts, _SMOOTHING_BINS)
    # Weighted by the draws, so that smoothing does not change the share that a contour holds.
    outside = [1 - level for level in _LEVELS]
    heights = np.quantile(density, outside, weights=counts, method="inverted_cdf")
    centres = ((v[1:] + v[:-1]) / 2 for v in edges)
    ax.contour(*centres, density.T, np.unique(heights), colors="black", linewidths=0.8)
