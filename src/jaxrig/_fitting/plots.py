"""The figures of `Fit.plot` and `Bootstrap.plot`."""

import math
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from jaxrig._fitting import calls
from jaxrig._fitting.likelihoods import LIKELIHOODS
from jaxrig._fitting.regression import Regression
from jaxrig._parallel.inputs import Array

_MOST_PANELS = 24
_COLUMNS = 4


def _subplots(*shape: int, **options: Any) -> Any:
    try:
        from matplotlib import pyplot
    except ImportError as error:
        raise ImportError("Plotting needs matplotlib: pip install matplotlib") from error
    return pyplot.subplots(*shape, layout="constrained", **options)[1]


def _curves(problem: Regression) -> tuple[Array, Array]:
    (y, sigma), mean = problem.data, problem.mean(problem.free(problem.start))
    return mean, LIKELIHOODS[problem.likelihood].standardise(y, mean, sigma, 1e-30)[1]


def regression(problem: Regression, x: Array | None, axes: Sequence[Any] | None) -> Any:
    """The data and the model at the problem's start, above their residuals."""
    shape = problem.y.shape
    if x is not None and np.shape(x) != shape:
        raise ValueError(f"x has shape {np.shape(x)}. Give one value for each y: shape {shape}.")
    if x is None and getattr(problem.x, "shape", None) == shape:
        x = problem.x
    along = np.arange(problem.y.size) if x is None else np.ravel(x)
    order = np.argsort(along)
    if problem.weights is not None:
        order = order[np.ravel(problem.weights)[order]]
    curves = jax.device_get(calls.once(_curves, problem))
    y, mean, residual = (np.ravel(values)[order] for values in (problem.y, *curves))
    sigma = None if problem.sigma is None else np.broadcast_to(problem.sigma, shape).ravel()[order]

    if axes is None:
        axes = _subplots(2, 1, sharex=True, height_ratios=(3, 1))
    top, bottom = axes
    top.errorbar(along[order], y, sigma, fmt=".", elinewidth=0.6, label="data")
    top.plot(along[order], mean, label="fit", zorder=3)
    top.set(ylabel="y")
    top.legend(frameon=False)
    bottom.axhline(0, color="grey", linewidth=0.8)
    bottom.plot(along[order], residual, ".")
    unit = "" if problem.estimates_sigma else " / sd"
    bottom.set(xlabel="point" if x is None else "x", ylabel=f"residual{unit}")
    return axes


def histograms(
    rows: np.ndarray, labels: list[str], marks: np.ndarray | None, axes: Sequence[Any] | None
) -> Any:
    """One for each column, with a line at its mark and its central 68% shaded."""
    if not len(rows):
        raise ValueError("Every fit or replicate failed, so there is nothing to plot.")
    if axes is None:
        count = min(len(labels), _MOST_PANELS)
        across = min(count, _COLUMNS)
        down = math.ceil(count / across)
        axes = _subplots(down, across, figsize=(3.2 * across, 2.6 * down), squeeze=False).ravel()
        for spare in axes[count:]:
            spare.remove()
        axes = axes[:count]
    for i, (ax, label) in enumerate(zip(np.ravel(axes), labels, strict=False)):
        column = rows[:, i]
        ax.axvspan(*np.quantile(column, [0.16, 0.84]), color="grey", alpha=0.2, linewidth=0)
        ax.hist(column, _edges(column), histtype="step")
        if marks is not None:
            ax.axvline(marks[i], color="black", linewidth=1)
        ax.set_xlabel(label, parse_math=False)
        ax.set_yticks([])
    return axes


def _edges(column: np.ndarray) -> np.ndarray:
    """NumPy's own choice fails where the values differ only by rounding."""
    low, high = column.min(), column.max()
    least = 1e-12 * abs(high) or 1e-12 * (low == high)
    return np.linspace(low - least, high + least, min(60, math.isqrt(len(column))) + 1)
