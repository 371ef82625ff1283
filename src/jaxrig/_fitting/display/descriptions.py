"""A fit in words and tables."""

import dataclasses
from collections.abc import Callable, Hashable
from typing import Any

import jax
import numpy as np

from jaxrig import _tables
from jaxrig._fitting.inputs.parameters import ParameterLayout
from jaxrig._fitting.inputs.set_axes import Labels
from jaxrig._fitting.problems.problem import Estimate
from jaxrig._fitting.solver.status import FitStatus
from jaxrig._inputs import arrays
from jaxrig._parallel.inputs import Array
from jaxrig._results import reports

_STRONG_CORRELATION = 0.8
_MOST_CORRELATIONS = 5


@dataclasses.dataclass(frozen=True)
class About:
    """The static part of a `Fit`."""

    layout: ParameterLayout
    likelihood: str | tuple[str, ...] | None
    """Its name, or that of each named data set's. `None` for `minimize`."""
    estimates_sigma: bool
    provenance: dict[str, Any] = dataclasses.field(compare=False)
    labels: Labels | None = dataclasses.field(default=None, compare=False)
    point_dims: tuple[Hashable, ...] = ()
    errors: str = "model"
    starts: int = 0
    """The number of starting points beside `p0`."""
    model_kind: str = dataclasses.field(default="jax", compare=False)
    untraced_line: str | None = dataclasses.field(default=None, compare=False)
    captions: tuple[str | None, str | None] = dataclasses.field(default=(None, None), compare=False)
    """The axis labels of `x` and `y`."""

    @property
    def likelihoods(self) -> set[str | None]:
        return {*self.likelihood} if isinstance(self.likelihood, tuple) else {self.likelihood}


def messages(estimate: Estimate, about: About) -> Any:
    """A string, or an array of them."""
    layout, status = about.layout, np.asarray(estimate.status)
    flags = layout.columns(estimate.at_bound), np.isinf(layout.columns(estimate.stderr))
    cases = np.concatenate([status[..., None].astype(np.int8), *flags], axis=-1)
    distinct, which = np.unique(cases.reshape(-1, cases.shape[-1]), axis=0, return_inverse=True)
    texts = np.array([_message(case, np.array(layout.names)) for case in distinct], object)
    return texts[which.reshape(status.shape)]


def _message(case: np.ndarray, labels: np.ndarray) -> str:
    status, sentences = FitStatus(case[0]), []
    on_bound, undetermined = (", ".join(labels[flags > 0]) for flags in np.split(case[1:], 2))
    if on_bound:
        sentences.append(f"On a bound, where a standard error misleads: {on_bound}.")
    if undetermined:
        why = "" if status == FitStatus.SINGULAR else ", so the covariance is singular"
        sentences.append(f"Undetermined{why}: {undetermined}.")
    return " ".join([status.message, *sentences])


def report(
    estimate: Estimate, about: About, message: Callable[[Any], str], p_value: Callable[[], Any]
) -> tuple[_tables.Rows, list[str]]:
    """`message` gives that of the fit at an index."""
    if not all(holds_numbers(leaf) for leaf in jax.tree.leaves(estimate)):
        return list(estimate._asdict().items()), []
    if np.ndim(estimate.status):
        rows, notes = _of_many(estimate, about, message)
        return rows, [*notes, *_method(estimate, about)]
    notes = [_quality(estimate, about, p_value()), *_by_data_set(estimate, about)]
    notes += [*_correlations(estimate, about), *_method(estimate, about), message(())]
    return _of_one(estimate, about), notes


def holds_numbers(leaf: Any) -> bool:
    """Under `jit` or `jax.tree.map`, a leaf can be anything."""
    is_array = isinstance(leaf, jax.Array | np.ndarray | np.generic)
    return is_array and not isinstance(leaf, jax.core.Tracer)


def _of_one(estimate: Estimate, about: About) -> _tables.Rows:
    layout = about.layout
    columns = map(layout.columns, (estimate.params, estimate.stderr, estimate.at_bound))
    rows = [("parameter", "estimate", "std. error", "")]
    for i, label, value, error, at_bound in zip(
        layout.written, layout.names, *columns, strict=True
    ):
        shown, spread = reports.with_error(value, error)
        rows.append(
            (label, shown, "fixed" if i in layout.fixed else spread, "at bound" * bool(at_bound))
        )
    return rows


def _quality(estimate: Estimate, about: About, p_value: Any) -> str:
    deviance = float(estimate.deviance)
    if about.likelihood is None or estimate.dof is None:
        return f"Deviance (twice nll) {reports.number(deviance, 1)}."
    dof, is_joint = int(estimate.dof), isinstance(about.likelihood, tuple)
    name = "Joint deviance" if is_joint else _statistic(str(about.likelihood), about)
    text = f"{name} {deviance:.6g} on {dof:,} degrees of freedom"
    if not (dof > 0 and deviance >= 0) or (about.likelihoods != {"gaussian"} and p_value is None):
        return f"{text}."
    if about.estimates_sigma:
        return f"{text}: reduced {deviance / dof:.3g}, so sigma is {(deviance / dof) ** 0.5:.3g}."
    chance = "" if p_value is None else f", p-value {float(p_value):.2g}"
    chance = ", p-value below 1e-300" if p_value == 0 else chance
    return f"{text}: reduced {deviance / dof:.3g}{chance}."


def correlation_of(covariance: Array) -> Array:
    """The correlation matrix. It is 0 for a fixed parameter, and NaN for an undetermined one."""
    xp = arrays.library(covariance)
    covariance = xp.asarray(covariance)
    spread = xp.sqrt(xp.diagonal(covariance, axis1=-2, axis2=-1))
    scale = xp.where(spread == 0, 1, xp.where(xp.isinf(spread), np.nan, spread))
    found = covariance / scale[..., None] / scale[..., None, :]
    return xp.where(xp.eye(spread.shape[-1], dtype=bool) & (scale > 0)[..., None], 1, found)


def _correlations(estimate: Estimate, about: About) -> list[str]:
    """A sentence that lists the strongest correlations, if any are strong."""
    layout = about.layout
    covariance = np.asarray(estimate.covariance)[np.ix_(layout.written, layout.written)]
    with np.errstate(all="ignore"):
        values = np.triu(np.nan_to_num(correlation_of(covariance)), 1)
    pairs = np.argwhere(np.abs(values) >= _STRONG_CORRELATION)
    pairs = pairs[np.argsort(-np.abs(values[tuple(pairs.T)]), kind="stable")]
    listed = [
        f"{layout.names[i]} and {layout.names[j]} {values[i, j]:+.3f}"
        for i, j in pairs[:_MOST_CORRELATIONS]
    ]
    listed += [f"{more:,} more"] if (more := len(pairs) - len(listed)) else []
    return [f"Strong correlations: {'; '.join(listed)}."] if listed else []


def _method(estimate: Estimate, about: About) -> list[str]:
    """A sentence on each way in which the fit was not a plain one."""
    notes, subject = [], "nll" if about.likelihood is None else "The model"
    if about.errors == "sandwich":
        notes.append("Errors are Huber-White (sandwich) errors.")
    if estimate.starts_reached is not None and np.size(
        counts := np.asarray(estimate.starts_reached)
    ):
        what = "the lowest minimum, in the median" if counts.ndim else "this minimum"
        notes.append(f"{int(np.median(counts)):,} of {about.starts + 1:,} starts reached {what}.")
    if about.model_kind == "numpy":
        notes.append(f"{subject} was traced through NumPy, so its derivatives are exact.")
    if about.model_kind == "black box":
        notes.append(
            f"{subject} is a black box, with finite differences. It could not be traced at "
            f"{about.untraced_line}"
        )
    return notes


def _statistic(likelihood: str, about: About) -> str:
    if likelihood == "gaussian":
        return "Sum of squares" if about.estimates_sigma else "Chi-squared"
    name = likelihood[0].upper() + likelihood[1:]
    return name if name.endswith("-stat") else f"{name} deviance"


def _by_data_set(estimate: Estimate, about: About) -> list[str]:
    if estimate.deviances is None:
        return []
    kinds = dict(zip(sorted(estimate.deviances), about.likelihood or (), strict=True))
    return [
        f"  {k}: {_statistic(kinds[k], about)} {float(x):.6g}"
        for k, x in estimate.deviances.items()
    ]


def _of_many(
    estimate: Estimate, about: About, message: Callable[[Any], str]
) -> tuple[_tables.Rows, list[str]]:
    layout, status = about.layout, np.asarray(estimate.status)
    is_good = status == FitStatus.CONVERGED
    values, errors, at_bound = (
        layout.ravel(x)[is_good].T for x in (estimate.params, estimate.stderr, estimate.at_bound)
    )
    rows = [("parameter", "median", "16%", "84%", "median error", "at bound")]
    for i in layout.written if is_good.any() else ():
        error, spread = np.median(errors[i]), np.quantile(values[i], [0.5, 0.16, 0.84])
        cells, shown = zip(*(reports.with_error(value, error) for value in spread), strict=True)
        cells += "fixed" if i in layout.fixed else shown[0], f"{at_bound[i].sum():,}"
        rows.append((layout.labels[i], *cells))  # type: ignore[arg-type]
    notes = [f"{is_good.sum():,} of {status.size:,} fits converged."]
    if singular := np.isinf(errors).any(axis=0).sum():
        notes.append(f"In {singular:,} of those, the covariance is singular.")
    for code in map(FitStatus, np.unique(status[~is_good])):
        sets = np.argwhere(status == code)
        first = tuple(sets[0].tolist()) if status.ndim > 1 else int(sets[0, 0])
        why = message(first) if code == FitStatus.BAD_START else code.message
        notes.append(
            f"{len(sets):,} {code.name}, the first at {_place(first, status, about)}: {why}"
        )
    return rows, notes


def _place(index: Any, status: np.ndarray, about: About) -> str:
    """A set by its label, if the sets have one axis and that has labels."""
    dims, coords = about.labels or ((), {})
    if len(dims) == status.ndim == 1 and dims[0] in coords:
        labels = coords[dims[0]][1]
        if labels.shape == status.shape and labels.dtype.kind in "OU":
            return repr(str(labels[index]))
    return f"index {index}"
