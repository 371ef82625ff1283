"""The figure of one fit: its data, curve and band, above its residuals."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from jaxrig._compile import runners
from jaxrig._figures import subplots
from jaxrig._fitting.inference import predictions
from jaxrig._fitting.inference.predictions import Quantity
from jaxrig._fitting.inputs.data_layout import Part
from jaxrig._fitting.likelihoods.correlated import Correlated
from jaxrig._fitting.likelihoods.families import Family, Gaussian
from jaxrig._fitting.likelihoods.joint import families_of
from jaxrig._fitting.problems.regression import Regression
from jaxrig._parallel.inputs import Array


class _Series(NamedTuple):
    """Of one data set. Each is NaN where it is not known."""

    y: Any
    mean: Any
    half_band: Any
    residuals: Any
    counts: Any
    sigma: Any


def draw(
    problem: Regression, covariance_root: Array, width: float, x: Any, axes: Sequence[Any] | None
) -> Any:
    """At the problem's start, with a band of `width` standard errors."""
    layout = problem.data_layout
    mean, error = runners.run_once(
        Quantity.of_model(problem).spread, problem.start, covariance_root
    )
    residuals = np.asarray(runners.call_once(predictions.real_residuals, problem, problem.start))
    counts = np.ones(layout.shape, bool) if problem.weights is None else problem.weights
    columns = map(layout.split, (problem.y, mean, width * error, residuals, counts))
    sigmas = map(_sigma, families_of(problem.likelihood), layout.parts)
    every = list(map(_Series, *columns, sigmas))
    names = layout.structure.node_data()[1] if layout.is_joint else [None]
    places = [_places(x, problem.x, *named) for named in zip(names, layout.parts, strict=True)]
    unit = "" if problem.estimates_sigma else " / sd"
    if layout.is_plain and places[0] is None and len(layout.shape) == 2 and min(layout.shape) > 1:
        return _image(every[0], unit, subplots(1, 2, figsize=(9, 3.8)) if axes is None else axes)

    if axes is None:
        axes = subplots(2, 1, sharex=True, height_ratios=(3, 1))
    top, bottom = axes
    bottom.axhline(0, color="grey", linewidth=0.8)
    for name, part, series, along in zip(names, layout.parts, every, places, strict=True):
        for i, half in enumerate(["real", "imaginary"] if part.is_complex else [None]):
            label = ", ".join(str(word) for word in (name, half) if word is not None)
            own = _Series(*(x[..., i] for x in series)) if half else series
            _curve(own, np.arange(own.y.size) if along is None else along, label, top, bottom)
    top.set(ylabel="y")
    for text in top.legend(frameon=False).get_texts():
        text.set_parse_math(False)
    bottom.set(xlabel="point" if places[0] is None else "x", ylabel=f"residual{unit}")
    return axes


def _sigma(family: Family, part: Part) -> np.ndarray:
    if isinstance(family, Correlated):
        return np.asarray(np.sqrt(np.abs(np.diag(family.covariance))))
    is_given = isinstance(family, Gaussian) and family.sigma is not None
    return np.broadcast_to(family.sigma if is_given else np.nan, part.real_shape)  # type: ignore[attr-defined]


def _places(given: Any, models: Any, name: Any, part: Part) -> np.ndarray | None:
    """Of the points, by the `x` given to `plot`, or by the model's if that lines up."""
    if name is not None:
        given, models = (x.get(name) if isinstance(x, Mapping) else x for x in (given, models))
    if given is None:
        lines_up = getattr(models, "shape", None) == part.shape and not np.iscomplexobj(models)
        return np.ravel(models) if lines_up else None
    if np.shape(given) != part.shape:
        raise ValueError(
            f"x has shape {np.shape(given)}. Give one value for each y{part.path}: "
            f"shape {part.shape}."
        )
    return np.ravel(given)


def _curve(series: _Series, along: np.ndarray, label: str, top: Any, bottom: Any) -> None:
    order = np.argsort(along)
    order = order[np.ravel(series.counts)[order]]
    x, (y, mean, half_band, residuals, _, sigma) = (
        along[order],
        (np.ravel(v)[order] for v in series),
    )
    bars = None if np.isnan(sigma).all() else sigma
    dots = top.errorbar(x, y, bars, fmt=".", elinewidth=0.6, label=label or "data").lines[0]
    style = {"color": dots.get_color()} if label else {"label": "fit"}
    (line,) = top.plot(x, mean, zorder=3, **style)
    if np.isfinite(half_band).all():
        low, high = mean - half_band, mean + half_band
        top.fill_between(x, low, high, color=line.get_color(), alpha=0.25, linewidth=0)
    bottom.plot(x, residuals, ".", color=dots.get_color())


def _image(series: _Series, unit: str, axes: Sequence[Any]) -> Any:
    left, right = axes
    shown = left.imshow(np.where(series.counts, series.y, np.nan), origin="lower")
    left.figure.colorbar(shown, ax=left, label="y")
    if np.ptp(series.mean) > 0:
        left.contour(series.mean, levels=4, colors="white", linewidths=0.8)
    left.set_title("data, with contours of the fit")
    most = np.nanmax(np.abs(series.residuals), initial=0) or 1
    shown = right.imshow(series.residuals, origin="lower", cmap="RdBu_r", vmin=-most, vmax=most)
    right.figure.colorbar(shown, ax=right, label=f"residual{unit}")
    right.set_title("residuals")
    return axes
