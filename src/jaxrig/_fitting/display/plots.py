"""The figure of one fit: its data, curve and band, above its residuals."""

import logging
import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from jaxrig._compile import runners
from jaxrig._figures import subplots
from jaxrig._fitting.display import captions
from jaxrig._fitting.display.descriptions import About
from jaxrig._fitting.inference import predictions
from jaxrig._fitting.inference.predictions import Quantity
from jaxrig._fitting.inputs.data_layout import Part
from jaxrig._fitting.likelihoods.correlated import Correlated
from jaxrig._fitting.likelihoods.families import Family, Gaussian
from jaxrig._fitting.likelihoods.joint import families_of
from jaxrig._fitting.problems.batch import Batch
from jaxrig._fitting.problems.problem import Estimate
from jaxrig._fitting.problems.regression import Regression

logger = logging.getLogger(__name__)

_CURVE_POINTS = 200  # with fewer data than this, the curve is computed between them
_AS_TEXT = {"parse_math": False, "usetex": False}
_BAND = {"alpha": 0.25, "linewidth": 0}


class _Curve(NamedTuple):
    x: np.ndarray
    mean: np.ndarray
    half_band: np.ndarray


class _Series(NamedTuple):
    """Of one data set. Each is NaN where it is not known."""

    y: Any
    mean: Any
    half_band: Any
    residuals: Any
    counts: Any
    sigma: Any


def draw(
    problem: Regression,
    estimate: Estimate,
    about: About,
    width: float,
    x: Any,
    axes: Sequence[Any] | None,
) -> Any:
    """At the problem's start, with a band of `width` standard errors."""
    layout, model = problem.data_layout, Quantity.of_model(problem)
    mean, error = runners.run_once(model.spread, problem.start, estimate.covariance_root)
    residuals = np.asarray(runners.call_once(predictions.real_residuals, problem, problem.start))
    counts = np.ones(layout.shape, bool) if problem.weights is None else problem.weights
    columns = map(layout.split, (problem.y, mean, width * error, residuals, counts))
    sigmas = map(_sigma, families_of(problem.likelihood), layout.parts)
    every = list(map(_Series, *columns, sigmas))
    names = layout.structure.node_data()[1] if layout.is_joint else [None]
    places = [_places(x, problem.x, *named) for named in zip(names, layout.parts, strict=True)]
    x_caption, y_caption = about.captions if x is None else (captions.of(x), about.captions[1])
    y_label = captions.label(y_caption, "y")
    residual = "residual" if problem.estimates_sigma else "residual / sd"
    if layout.is_plain and places[0] is None and len(layout.shape) == 2 and min(layout.shape) > 1:
        axes = subplots(1, 2, figsize=(9, 3.8)) if axes is None else axes
        return _image(every[0], y_label, residual, axes)

    if axes is None:
        axes = subplots(2, 1, sharex=True, height_ratios=(3, 1))
    top, bottom = axes
    bottom.axhline(0, color="grey", linewidth=0.8)
    sets = zip(names, layout.parts, families_of(problem.likelihood), every, places, strict=True)
    for name, part, family, series, along in sets:
        along = np.arange(math.prod(part.shape)) if along is None else along
        edges = _edges(along, part, family)
        is_models_x = x is None and places[0] is not None and edges is None
        finer = _finer(problem, estimate, width, series) if is_models_x else None
        for i, half in enumerate(["real", "imaginary"] if part.is_complex else [None]):
            label = ", ".join(str(word) for word in (name, half) if word is not None)
            own = _Series(*(x[..., i] for x in series)) if half else series
            centres = along if len(along) == own.y.size else (along[1:] + along[:-1]) / 2
            colour = _points(own, centres, label, top, bottom)
            style = {"color": colour} if label else {"color": "C1", "label": "fit"}
            if edges is None:
                _curve(finer or _through_points(own, centres), style, top)
            else:
                _steps(own, edges, style, top)
    top.set_ylabel(y_label, **_AS_TEXT)
    for text in top.legend(frameon=False).get_texts():
        text.set(**_AS_TEXT)
    bottom.set_xlabel("point" if places[0] is None else captions.label(x_caption, "x"), **_AS_TEXT)
    bottom.set_ylabel(residual)
    return axes


def _sigma(family: Family, part: Part) -> np.ndarray:
    if isinstance(family, Correlated):
        return np.asarray(np.sqrt(np.abs(np.diag(family.covariance))))
    is_given = isinstance(family, Gaussian) and family.sigma is not None
    return np.broadcast_to(family.sigma if is_given else np.nan, part.real_shape)  # type: ignore[attr-defined]


def _places(given: Any, models: Any, name: Any, part: Part) -> np.ndarray | None:
    """Of the points or of their bins' edges, by the `x` given to `plot`, or else the model's."""
    if name is not None:
        given, models = (x.get(name) if isinstance(x, Mapping) else x for x in (given, models))

    def lines_up(x: np.ndarray) -> bool:
        are_edges = x.ndim == 1 and (len(x) - 1,) == part.shape and _is_monotonic(x)
        return not np.iscomplexobj(x) and (x.shape == part.shape or are_edges)

    if given is None:
        return np.ravel(models) if hasattr(models, "shape") and lines_up(models) else None
    if not lines_up(given := np.asarray(given)):
        raise ValueError(
            f"x has shape {given.shape}. Give one value for each y{part.path}: "
            f"shape {part.shape}. For a histogram, give the edges of its bins."
        )
    return given.ravel()  # type: ignore[no-any-return]


def _is_monotonic(x: np.ndarray) -> bool:
    return bool((x[1:] > x[:-1]).all() or (x[1:] < x[:-1]).all())


def _edges(along: np.ndarray, part: Part, family: Family) -> np.ndarray | None:
    """The edges of a histogram's bins, if they were given or the counts are evenly spaced."""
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
    order = np.argsort(along)
    order = order[np.ravel(series.counts)[order]]
    return _Curve(along[order], np.ravel(series.mean)[order], np.ravel(series.half_band)[order])


def _finer(problem: Regression, estimate: Estimate, width: float, series: _Series) -> _Curve | None:
    """The curve between the points too, if the model gives the same for the points among those."""
    if not problem.data_layout.is_plain or not 1 < len(series.y) == series.y.size < _CURVE_POINTS:
        return None
    coarse = _through_points(series, np.asarray(problem.x))
    if len(coarse.x) < 2 or not np.isfinite(coarse.x).all():
        return None
    # Even steps fill wide gaps, and steps from point to point suit a logarithmic axis.
    shares = np.linspace(0, len(coarse.x) - 1, _CURVE_POINTS)
    between = np.interp(shares, np.arange(len(coarse.x)), coarse.x)
    x = np.unique(np.r_[coarse.x, between, np.linspace(coarse.x[0], coarse.x[-1], _CURVE_POINTS)])
    try:
        model = predictions.model_at(Batch(problem), estimate, x)
        mean, error = runners.run_once(model.spread, problem.start, estimate.covariance_root)
        again = np.broadcast_to(mean, x.shape)[np.searchsorted(x, coarse.x)]
    except Exception:  # it may take x for indices, or hold arrays of the data's length
        logger.info("The model fails between the points.", exc_info=True)
        return None
    if not np.allclose(again, coarse.mean, rtol=0, atol=1e-4 * np.ptp(coarse.mean)):
        return None
    return _Curve(*np.broadcast_arrays(x, mean, width * error))


def _points(series: _Series, along: np.ndarray, label: str, top: Any, bottom: Any) -> Any:
    """Draw the data and their residuals, and return their colour."""
    order = np.argsort(along)
    order = order[np.ravel(series.counts)[order]]
    y, sigma, residuals = (np.ravel(v)[order] for v in (series.y, series.sigma, series.residuals))
    bars = None if np.isnan(sigma).all() else sigma
    dots = top.errorbar(along[order], y, bars, fmt=".", elinewidth=0.6, label=label or "data")
    bottom.plot(along[order], residuals, ".", color=(colour := dots.lines[0].get_color()))
    return colour


def _curve(curve: _Curve, style: dict[str, Any], top: Any) -> None:
    x, mean, half_band = curve
    top.plot(x, mean, zorder=3, **style)
    if np.isfinite(half_band).all():
        top.fill_between(x, mean - half_band, mean + half_band, color=style["color"], **_BAND)


def _steps(series: _Series, edges: np.ndarray, style: dict[str, Any], top: Any) -> None:
    mean = np.where(series.counts, series.mean, np.nan)
    top.stairs(mean, edges, baseline=None, zorder=3, linewidth=1.5, **style)
    if np.isfinite(series.half_band[series.counts]).all():
        low, high = (
            np.append(x, x[-1]) for x in (mean - series.half_band, mean + series.half_band)
        )
        top.fill_between(edges, low, high, step="post", color=style["color"], **_BAND)


def _image(series: _Series, y_label: str, residual: str, axes: Sequence[Any]) -> Any:
    left, right = axes
    shown = left.imshow(np.where(series.counts, series.y, np.nan), origin="lower")
    left.figure.colorbar(shown, ax=left).set_label(y_label, **_AS_TEXT)
    if np.ptp(series.mean) > 0:
        left.contour(series.mean, levels=4, colors="white", linewidths=0.8)
    left.set_title("data, with contours of the fit")
    most = np.nanmax(np.abs(series.residuals), initial=0) or 1
    shown = right.imshow(series.residuals, origin="lower", cmap="RdBu_r", vmin=-most, vmax=most)
    right.figure.colorbar(shown, ax=right, label=residual)
    right.set_title("residuals")
    return axes
