"""The figure of one fit: its data, curve and band, above its residuals."""

import logging
import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from jaxrig._compile import runners
from jaxrig._fitting.display import captions
from jaxrig._fitting.inference import predictions
from jaxrig._fitting.inference.predictions import Quantity
from jaxrig._fitting.inputs.data_layout import Part
from jaxrig._fitting.likelihoods.correlated import Correlated
from jaxrig._fitting.likelihoods.families import Family, Gaussian
from jaxrig._fitting.likelihoods.joint import families_of
from jaxrig._fitting.metadata import Metadata
from jaxrig._fitting.problems.batch import Batch
from jaxrig._fitting.problems.problem import Estimate
from jaxrig._fitting.problems.regression import Regression
from jaxrig._support.display import subplots

logger = logging.getLogger(__name__)

_CURVE_POINTS = 200  # with fewer data than this, the curve is computed between them
_AS_TEXT = {"parse_math": False, "usetex": False}
_BAND = {"alpha": 0.25, "linewidth": 0}


class _Curve(NamedTuple):
    x: np.ndarray
    mean: np.ndarray
    half_band: np.ndarray


class _Series(NamedTuple):
    """The arrays that are drawn for one data set, with NaN where a value is not known."""

    y: Any
    mean: Any
    half_band: Any
    residuals: Any
    is_kept: Any
    sigma: Any

    def plotting_order(self, along: np.ndarray) -> Any:
        """Return the flat indices of the unmasked points, sorted by their positions."""
        order = np.argsort(along)
        return order[np.ravel(self.is_kept)[order]]


def draw(
    problem: Regression,
    estimate: Estimate,
    metadata: Metadata,
    width: float,
    x: Any,
    axes: Sequence[Any] | None,
) -> Any:
    """Draw a problem whose start is the best fit, with a band of `width` standard errors."""
    layout, model = problem.data_layout, Quantity.of_model(problem)
    mean, error = runners.run_once(model.value_and_error, problem.start, estimate.covariance_root)
    residuals = np.asarray(runners.call_once(predictions.real_residuals, problem, problem.start))
    is_kept = np.ones(layout.shape, bool) if problem.weights is None else problem.weights
    columns = map(layout.split, (problem.y, mean, width * error, residuals, is_kept))
    sigmas = map(_sigma, families_of(problem.likelihood), layout.parts)
    all_series = list(map(_Series, *columns, sigmas))
    names = layout.structure.node_data()[1] if layout.is_joint else [None]
    positions = [
        _positions(x, problem.x, *named) for named in zip(names, layout.parts, strict=True)
    ]
    x_caption = metadata.captions[0] if x is None else captions.of(x)
    y_label = captions.label(metadata.captions[1], "y")
    residual = "residual" if problem.estimates_sigma else "residual / sd"
    if (
        layout.is_plain
        and positions[0] is None
        and len(layout.shape) == 2
        and min(layout.shape) > 1
    ):
        axes = subplots(1, 2, figsize=(9, 3.8)) if axes is None else axes
        return _draw_image(all_series[0], y_label, residual, axes)

    if axes is None:
        axes = subplots(2, 1, sharex=True, height_ratios=(3, 1))
    top, bottom = axes
    bottom.axhline(0, color="grey", linewidth=0.8)
    sets = zip(
        names, layout.parts, families_of(problem.likelihood), all_series, positions, strict=True
    )
    for name, part, family, series, along in sets:
        along = np.arange(math.prod(part.shape)) if along is None else along
        edges = _bin_edges(along, part, family)
        is_models_x = x is None and positions[0] is not None and edges is None
        finer = _smooth_curve(problem, estimate, width, series) if is_models_x else None
        for i, half in enumerate(["real", "imaginary"] if part.is_complex else [None]):
            label = ", ".join(str(word) for word in (name, half) if word is not None)
            own = _Series(*(x[..., i] for x in series)) if half else series
            centres = along if len(along) == own.y.size else (along[1:] + along[:-1]) / 2
            colour = _draw_points(own, centres, label, top, bottom)
            style = {"color": colour} if label else {"color": "C1", "label": "fit"}
            if edges is None:
                _draw_curve(finer or _through_points(own, centres), style, top)
            else:
                _draw_steps(own, edges, style, top)
    top.set_ylabel(y_label, **_AS_TEXT)
    for text in top.legend(frameon=False).get_texts():
        text.set(**_AS_TEXT)
    bottom.set_xlabel(
        "point" if positions[0] is None else captions.label(x_caption, "x"), **_AS_TEXT
    )
    bottom.set_ylabel(residual)
    return axes


def _sigma(family: Family, part: Part) -> np.ndarray:
    """Return the half-length of each point's error bar, or NaN if no sigma was given."""
    if isinstance(family, Correlated):
        return np.asarray(np.sqrt(np.abs(np.diag(family.covariance))))
    is_given = isinstance(family, Gaussian) and family.sigma is not None
    return np.broadcast_to(family.sigma if is_given else np.nan, part.real_shape)  # type: ignore[attr-defined]


def _positions(given: Any, model_x: Any, name: Any, part: Part) -> np.ndarray | None:
    """Return the positions of the points or the edges of their bins, or `None` if unknown.

    They come from the `x` given to `plot`, or else from the model's `x`.
    """
    if name is not None:
        given, model_x = (x.get(name) if isinstance(x, Mapping) else x for x in (given, model_x))

    def lines_up(x: np.ndarray) -> bool:
        are_edges = x.ndim == 1 and (len(x) - 1,) == part.shape and _is_monotonic(x)
        return not np.iscomplexobj(x) and (x.shape == part.shape or are_edges)

    if given is None:
        return np.ravel(model_x) if hasattr(model_x, "shape") and lines_up(model_x) else None
    if not lines_up(given := np.asarray(given)):
        raise ValueError(
            f"x has shape {given.shape}. Give one value for each y{part.path}: "
            f"shape {part.shape}. For a histogram, give the edges of its bins."
        )
    return given.ravel()  # type: ignore[no-any-return]


def _is_monotonic(x: np.ndarray) -> bool:
    return bool((x[1:] > x[:-1]).all() or (x[1:] < x[:-1]).all())


def _bin_edges(along: np.ndarray, part: Part, family: Family) -> np.ndarray | None:
    """Return a histogram's bin edges, if they were given or the counts are evenly spaced."""
    if part.shape == (len(along) - 1,):
        return along
    is_counts = family.counted(None) and len(part.shape) == 1 and len(along) > 2
    if not is_counts or along.dtype.kind not in "iuf" or not _is_monotonic(along):
        return None
    spaces = np.diff(along.astype(float))
    if not np.allclose(spaces, spaces[0], rtol=1e-3, atol=0):
        return None
    return np.append(along - spaces[0] / 2, along[-1] + spaces[0] / 2)


def _through_points(series: _Series, along: np.ndarray) -> _Curve:
    order = series.plotting_order(along)
    return _Curve(along[order], np.ravel(series.mean)[order], np.ravel(series.half_band)[order])


def _smooth_curve(
    problem: Regression, estimate: Estimate, width: float, series: _Series
) -> _Curve | None:
    """Evaluate the model on a finer grid, or return `None` if that changes it at the data."""
    if not problem.data_layout.is_plain or not 1 < len(series.y) == series.y.size < _CURVE_POINTS:
        return None
    coarse = _through_points(series, np.asarray(problem.x))
    if len(coarse.x) < 2 or not np.isfinite(coarse.x).all():
        return None
    # Even steps fill wide gaps, and steps from point to point suit a logarithmic axis.
    indices = np.linspace(0, len(coarse.x) - 1, _CURVE_POINTS)
    between = np.interp(indices, np.arange(len(coarse.x)), coarse.x)
    x = np.unique(np.r_[coarse.x, between, np.linspace(coarse.x[0], coarse.x[-1], _CURVE_POINTS)])
    try:
        model = predictions.model_at(Batch(problem), estimate, x)
        mean, error = runners.run_once(
            model.value_and_error, problem.start, estimate.covariance_root
        )
        again = np.broadcast_to(mean, x.shape)[np.searchsorted(x, coarse.x)]
    except Exception:  # the model may use x as indices, or hold arrays of the data's length
        logger.info("The model fails between the points.", exc_info=True)
        return None
    if not np.allclose(again, coarse.mean, rtol=0, atol=1e-4 * np.ptp(coarse.mean)):
        return None
    return _Curve(*np.broadcast_arrays(x, mean, width * error))


def _draw_points(series: _Series, along: np.ndarray, label: str, top: Any, bottom: Any) -> Any:
    """Draw the data and their residuals, and return their colour."""
    order = series.plotting_order(along)
    y, sigma, residuals = (np.ravel(v)[order] for v in (series.y, series.sigma, series.residuals))
    bars = None if np.isnan(sigma).all() else sigma
    dots = top.errorbar(along[order], y, bars, fmt=".", elinewidth=0.6, label=label or "data")
    bottom.plot(along[order], residuals, ".", color=(colour := dots.lines[0].get_color()))
    return colour


def _draw_curve(curve: _Curve, style: dict[str, Any], top: Any) -> None:
    x, mean, half_band = curve
    top.plot(x, mean, zorder=3, **style)
    if np.isfinite(half_band).all():
        top.fill_between(x, mean - half_band, mean + half_band, color=style["color"], **_BAND)


def _draw_steps(series: _Series, edges: np.ndarray, style: dict[str, Any], top: Any) -> None:
    """Draw a histogram's model and band as steps."""
    mean = np.where(series.is_kept, series.mean, np.nan)
    top.stairs(mean, edges, baseline=None, zorder=3, linewidth=1.5, **style)
    if np.isfinite(series.half_band[series.is_kept]).all():
        low, high = (
            np.append(x, x[-1]) for x in (mean - series.half_band, mean + series.half_band)
        )
        top.fill_between(edges, low, high, step="post", color=style["color"], **_BAND)


def _draw_image(series: _Series, y_label: str, residual: str, axes: Sequence[Any]) -> Any:
    """Draw two-dimensional data and their residuals as two images."""
    left, right = axes
    shown = left.imshow(np.where(series.is_kept, series.y, np.nan), origin="lower")
    left.figure.colorbar(shown, ax=left).set_label(y_label, **_AS_TEXT)
    if np.ptp(series.mean) > 0:
        left.contour(series.mean, levels=4, colors="white", linewidths=0.8)
    left.set_title("data, with contours of the fit")
    most = np.nanmax(np.abs(series.residuals), initial=0) or 1
    shown = right.imshow(series.residuals, origin="lower", cmap="RdBu_r", vmin=-most, vmax=most)
    right.figure.colorbar(shown, ax=right, label=residual)
    right.set_title("residuals")
    return axes
